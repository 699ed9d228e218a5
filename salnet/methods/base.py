"""The `Method` contract: cells and labels in, a `Head` out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from salnet.features.base import FeatureSettings
from salnet.features.cache import TrainingFeatures
from salnet.features.cells import Level, Levels, collate_cells
from salnet.features.registry import parse_feature_settings
from salnet.methods.explanation import Explanation
from salnet.methods.labels import TrainingLabels
from salnet.methods.ranking import PeakStatistics
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime
from salnet.utils.settings import Config, KindSettings, parse_settings


class MethodSettings(KindSettings, frozen=True):
    """Base class of the `model.*` settings."""


class Head(nn.Module):
    """Maps cells to evidence, and evidence to scores.

    A subclass is constructed as `HeadType(levels, class_count, **get_config())`.
    """

    kind: ClassVar[str]  # the registry key of its method
    part_name: ClassVar[str] = "levels"  # what the keys of `compute_partial_scores` are
    has_generic_maps: ClassVar[bool] = False
    is_one_class: ClassVar[bool] = False  # learns from class 0 alone; class 1 is everything else
    colour_range: Tensor  # [K, 2]: the map values that are drawn darkest and brightest

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("colour_range", torch.tensor([[-1.0, 1.0]]).repeat(class_count, 1))

    def forward(self, cells: Levels) -> Tensor:
        """Return the scores [B, K] of each level's cells [B, G, F]."""
        raise NotImplementedError

    def explain(self, cells: Levels, classes: list[str]) -> Explanation:
        """Return the scores with the terms that sum to them, for the K names in `classes`."""
        raise NotImplementedError

    def compute_partial_scores(self, cells: Levels) -> dict[str, Tensor]:
        """Return scores [B, K] of parts of the head, by name. The last is the whole head's."""
        return {"all": self(cells)}

    def get_config(self) -> Config:
        """Return the constructor's arguments after `levels` and `class_count`, as JSON."""
        return {}

    def add(self, cells: Iterator[Levels], labels: Tensor) -> None:
        """Store N more images, whose class indices `labels` [N] may include new classes."""
        raise SalnetError(
            "This model cannot take more images without training; nbnn and anomaly can."
        )


class TrainingCells(Protocol):
    """The cells of N training images: `TrainingFeatures`, or the tensors given to `fit_head`."""

    key: str  # identifies the features, for checkpoints

    @property
    def levels(self) -> list[Level]:
        """The levels that every image has."""

    @property
    def fixed_grid(self) -> bool:
        """Whether every image has the grids of `levels`."""

    def read_rows(self, rows: Sequence[int], description: str, /) -> Iterator[Levels]:
        """Yield the cells [1, G, F] of each image in `rows`. `description` labels the progress."""

    def get_excluded_cells(self, level: int) -> Tensor | None:
        """Return the cells outside each image's mask, bool [N, G], or None without masks."""


@dataclass(frozen=True)
class SearchResult[Hyperparameters]:
    """What `Method.cross_validate` returns.

    Attributes:
        hyperparameters: the argument of `Method.fit`.
        labels: the training labels, with the folds that the method used.
        oof_scores: out-of-fold scores [n, K] of the images `labels.is_validated`, if there are any.
        needs_offsets: whether small classes score low, which the `Decision` then corrects.
        peaks: set if a few cells decide the score, so that a finer scale may pay.
        summary: the selected values by part of the head, for metrics.json.
        selected_settings: the `model.*` keys that reproduce the result without a search.
        outlier_rows: images labelled normal that look defective, so the method did not learn from
            them. In `labels`, they are neither training nor validated images.
    """

    hyperparameters: Hyperparameters
    labels: TrainingLabels
    oof_scores: Tensor | None = None
    needs_offsets: bool = False
    peaks: PeakStatistics | None = None
    summary: dict[str, Config] = field(default_factory=dict)
    selected_settings: dict[str, Config] = field(default_factory=dict)
    outlier_rows: list[int] = field(default_factory=list)


class Method[S: MethodSettings, Hyperparameters](ABC):
    """A way to train a head.

    An instance serves one set of cells and labels, so `fit` may reuse work from `cross_validate`.

    Args:
        runtime: the device, ranks and progress display.
    """

    settings_type: ClassVar[type[MethodSettings]]
    head_type: ClassVar[type[Head]]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.objective: dict[str, list[float]] = {}  # after each block of the last `fit`, by level

    @classmethod
    def parse_settings(
        cls, model: Config, features: Config
    ) -> tuple[MethodSettings, FeatureSettings]:
        """Validate the user's keys. An override may adapt the features to the method.

        Args:
            model: the `model.*` keys that were given.
            features: the `features.*` keys that were given.

        Returns:
            The method's settings, and those of the features that it reads.
        """
        return parse_settings(model, cls.settings_type, "model"), parse_feature_settings(features)

    @abstractmethod
    def cross_validate(
        self, cells: TrainingCells, labels: TrainingLabels, settings: S
    ) -> SearchResult[Hyperparameters]:
        """Select hyperparameters, and score images with fits that did not see them.

        Args:
            cells: of N images.
            labels: their targets [N, K] and folds.
            settings: the user's.

        Returns:
            The hyperparameters and the out-of-fold scores.
        """

    @abstractmethod
    def fit(
        self, cells: TrainingCells, labels: TrainingLabels, hyperparameters: Hyperparameters
    ) -> Head:
        """Train on all the images `labels.is_training`.

        Args:
            cells: of N images.
            labels: from the `SearchResult`.
            hyperparameters: from the `SearchResult`.

        Returns:
            A trained head, on the runtime's device.
        """

    def fit_colour_range(self, head: Head, cells: TrainingCells, labels: TrainingLabels) -> Tensor:
        """Return the `colour_range` [K, 2] of a head whose maps will be drawn."""
        return head.colour_range

    def explain_training_images(
        self, head: Head, cells: TrainingCells, rows: Sequence[int], classes: list[str]
    ) -> Iterator[Explanation]:
        """Explain each image in `rows`. A method that memorises images must exclude each one."""
        for image in cells.read_rows(rows, "Masks"):
            yield head.explain(collate_cells([image], self.runtime.device), classes)

    def list_baselines(
        self, trial: "Trial[S, Hyperparameters]", settings: S
    ) -> "dict[str, Trial[S, Hyperparameters]]":
        """Return the models that `salnet train` tests beside `trial`, by name."""
        return {}


@dataclass(frozen=True, eq=False)
class Trial[S: MethodSettings, Hyperparameters]:
    """A method that has been cross-validated on one set of features, and is ready to `fit`."""

    method: Method[S, Hyperparameters]
    cells: TrainingFeatures
    search: SearchResult[Hyperparameters]
