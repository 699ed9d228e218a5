"""One level's training data, and its one-vs-rest detectors."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from salnet.features.cells import Size
from salnet.methods.labels import TrainingLabels
from salnet.methods.svm.gram import GramBasis
from salnet.methods.svm.latent_svm import SaliencyLatentSVM
from salnet.methods.svm.novelty import Novelty
from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.search_space import SearchSpace
from salnet.methods.svm.settings import SaliencySettings, Start
from salnet.methods.svm.store import CellStore

MANY_CLASSES = 20  # beyond this, a sample ranks the candidates, and the active set is capped
_MAX_PEAK_CELLS = 10  # saliency spreads over about lam G^2 cells
_START_CELLS = 3  # of each image, for the start "rarity"


@dataclass(frozen=True)
class TrainingLevel:
    """Detector k finds class k, and `defect_detector` finds every image that is not normal."""

    store: CellStore
    labels: TrainingLabels
    space: SearchSpace
    settings: SaliencySettings
    excluded: Tensor | None = None  # [N, n]: the cells outside each image's mask
    multiple_instance: bool = False
    novelty: Novelty | None = None
    shapes: dict[int, Size] = field(default_factory=dict)  # of this rank's grids, by row

    def is_peaked(self, lam: float) -> bool:
        """Return whether a few cells, anywhere, decide an image's score at `lam`."""
        return self.space.is_movable and lam * self.store.cell_count**2 < _MAX_PEAK_CELLS

    def can_refine(self, lam: float) -> bool:
        """Return whether the defect detector's map at `lam` shows where each image's class is."""
        is_exclusive = not self.labels.multilabel and len(self.signs) <= MANY_CLASSES
        return self.is_peaked(lam) and self.labels.background is not None and is_exclusive

    @cached_property
    def is_positive(self) -> Tensor:
        """Which images each detector should find, [N, K + 1]."""
        return torch.cat([self.labels.targets > 0, ~self.labels.is_normal[:, None]], 1)

    @property
    def defect_detector(self) -> int:
        """K, unless the only other class is the normal one."""
        count, background = self.labels.targets.shape[1], self.labels.background
        return 1 - background if count == 2 and background is not None else count

    @cached_property
    def signs(self) -> Tensor:
        """[K]: -1 for the normal class, which has no peak and so negates `defect_detector`."""
        signs = torch.ones(self.labels.targets.shape[1])
        if self.space.is_movable and self.labels.background is not None:
            signs[self.labels.background] = -1
        return signs

    @property
    def detectors(self) -> Tensor:
        """Each class's detector, [K]."""
        return torch.arange(len(self.signs)).where(self.signs > 0, self.defect_detector)

    def list_starts(self, params: Hyperparameters) -> list[Start]:
        """Return the initialisations. From the linear SVM alone, a few cells may never be found."""
        if not self.is_peaked(params.lam) or self.novelty is None:
            return ["mean"]
        return ["mean", "rarity"] if params.start == "all" else [params.start]

    def build_problem(self, detectors: Tensor, fold_masks: Tensor) -> Problem:
        """Return the columns of `detectors` [D] for each of `fold_masks` [folds, N] in turn."""
        store, settings = self.store, self.settings
        targets = torch.where(self.is_positive[:, detectors], 1.0, -1.0).repeat(1, len(fold_masks))
        costs = self.labels.compute_loss_weights(settings.balance)
        costs = torch.cat([costs, costs.amax(1, keepdim=True)], 1)[:, detectors]
        costs = (costs[:, None] * ~fold_masks.T[..., None]).flatten(1)
        return Problem(
            store,
            targets.to(store.device),
            costs.to(store.device),
            self.space.constraint,
            settings.loss,
            settings.bias,
            self.space.mirror,
            self.space.is_movable and len(self.signs) > MANY_CLASSES,
            store.sizes / store.cell_count if self.multiple_instance else None,
        )

    def build_svm(self, solution: Solution, lam: float) -> SaliencyLatentSVM:
        """Return a module on the CPU with the columns of `solution` as its classes."""
        shape = self.store.cell_count, solution.weight.shape[2], len(solution.bias)
        form = self.space.shared, self.space.constraint, self.multiple_instance
        svm = SaliencyLatentSVM(*shape, lam, *form, torch.Generator())
        solution.copy_to(svm)
        return svm

    @cached_property
    def gram_basis(self) -> GramBasis | None:
        """The basis in which the linear SVM is solved, if that is faster."""
        is_useful = self.settings.bias and GramBasis.is_worthwhile(self.store)
        return GramBasis(self.store, self.space.mirror) if is_useful else None

    @cached_property
    def most_novel_cells(self) -> CellStore:
        """Each image as one cell, pooled as though saliency lay on its most novel cells."""
        assert self.novelty is not None
        pooled = self.store.create_reduced(1, self.store.feature_count)
        for row, cells in self.store.read_images():
            novelty = self.novelty.maps[row]
            if self.excluded is not None:
                novelty = novelty.masked_fill(self.excluded[row, : len(cells)], -torch.inf)
            indices = novelty.topk(min(_START_CELLS, int(novelty.isfinite().sum()))).indices
            pooled.extend([self.store.cell_count * cells[indices].float().mean(0, keepdim=True)])
        return pooled
