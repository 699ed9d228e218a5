"""The result of training."""

from dataclasses import dataclass, field

from salnet.data.dataset import Sample
from salnet.features.cache import TrainingFeatures
from salnet.methods.base import SearchResult
from salnet.model.classifier import Classifier
from salnet.utils.settings import Config


@dataclass(frozen=True, eq=False)
class FitResult:
    """A trained model, with what reports need of its training."""

    model: Classifier
    cells: TrainingFeatures
    search: SearchResult[object]
    objective: dict[str, list[float]]  # after each block, by level
    selected_scale: Config = field(default_factory=dict)  # the `features.*` keys that fix it
    baselines: dict[str, "FitResult"] = field(default_factory=dict)

    @property
    def outliers(self) -> list[Sample]:
        """The images labelled normal that training excluded, since they look defective."""
        return [self.cells.samples[row] for row in self.search.outlier_rows]
