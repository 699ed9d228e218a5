"""The training pipeline entered at the cells, for features that the caller already has."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from salnet.features.cells import Cells, Level, Levels
from salnet.features.grid import Grid, GridAxis
from salnet.methods.labels import TrainingLabels
from salnet.methods.svm.latent_svm import Bags, SaliencyLatentSVM, encode_one_vs_rest, list_bags
from salnet.methods.svm.method import SaliencyMethod
from salnet.methods.svm.saliency import Constraint
from salnet.methods.svm.settings import SaliencySettings
from salnet.model.calibration import fit_decision
from salnet.training.pipeline import use_training_mode
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime
from salnet.utils.settings import parse_settings, to_config, validate_seed

type Candidates = float | Sequence[float] | None


def fit_head(
    cells: Bags,
    labels: Tensor | ArrayLike,
    *,
    padding: Tensor | None = None,
    shared_weights: bool = True,
    constraint: Constraint = "simplex",
    multiple_instance: bool | None = None,
    C: Candidates = None,
    lam: Candidates = None,
    gamma: Candidates = None,
    seed: int = 0,
) -> SaliencyLatentSVM:
    """Train a head on features, selecting its hyperparameters by cross-validation.

    Args:
        cells: a tensor or array [N, G, F], or a list of N bags [n, F] of any sizes.
        labels: class indices [N], or a table [N, K] that is above 0 where a class is present.
        padding: bool [N, G], true for cells that only fill the batch.
        shared_weights: as for `SaliencyLatentSVM`.
        constraint: likewise.
        multiple_instance: likewise. None is true for a list or with `padding`, unless another
            argument needs the same cells in every bag.
        C: a number, a list of candidates, or None for the default list. It applies to cells that
            are scaled to a unit mean square.
        lam: a number, a list of candidates, or None.
        gamma: likewise.
        seed: for the folds.

    Returns:
        A head on the cells' device, which takes cells unscaled, as they are here.

    Example:
        >>> bags = [torch.randn(5 + index % 4, 8) for index in range(40)]
        >>> fit_head(bags, torch.arange(40) % 2)(bags).shape
        torch.Size([40, 2])
    """
    with use_training_mode():
        config = {"C": C, "lam": lam, "gamma": gamma, "shared_weights": shared_weights}
        config = to_config(config | {"constraint": constraint}, "fit_head")
        settings, bags = parse_settings(config, SaliencySettings), list_bags(cells, padding)
        if multiple_instance is None:
            is_dense = (
                isinstance(cells, Tensor | np.ndarray) and cells.ndim == 3 and padding is None
            )
            multiple_instance = not is_dense and not settings.needs_fixed_grid
        targets = _encode_labels(labels, len(bags))
        training_labels = TrainingLabels.from_targets(
            targets, range(len(bags)), validate_seed(seed)
        )
        # Only shared weights on the simplex can absorb the cells' mean into the bias.
        bag_cells = _BagCells(bags, multiple_instance, shared_weights and constraint == "simplex")
        runtime = Runtime(bags[0].device, Path(tempfile.gettempdir()))
        method = SaliencyMethod(runtime, multiple_instance)
        search = method.cross_validate(bag_cells, training_labels, settings)
        head = method.fit(bag_cells, training_labels, search.hyperparameters)
        offsets = fit_decision(search.oof_scores, training_labels, search.needs_offsets).offsets

        svm, standardizer = head.svms[0], head.standardisers[0]
        svm.weight.mul_(standardizer.scale)
        svm.bias.add_(offsets.to(svm.bias) - svm.num_cells * svm.weight[:, 0] @ standardizer.centre)
        return svm


class _BagCells:
    """`TrainingCells` of one level, in which each bag is a row of cells."""

    key = ""

    def __init__(self, bags: list[Tensor], multiple_instance: bool, center: bool) -> None:
        if not all(bag.isfinite().all() for bag in bags):
            raise SalnetError("cells contains NaN or infinite values.")
        self._bags, sizes = bags, {len(bag) for bag in bags}
        self.fixed_grid = len(sizes) == 1 and not multiple_instance
        shape = _build_row_grid(max(sizes)), bags[0].shape[1]
        self.levels = [Level("cells", *shape, "", standardize=True, center=center, movable=True)]

    def get_excluded_cells(self, level: int) -> None:
        return None

    def read_rows(self, rows: Sequence[int], description: str) -> Iterator[Levels]:
        for bag in map(self._bags.__getitem__, rows):
            yield {"cells": Cells(bag[None].float(), [_build_row_grid(len(bag))], [(1, 1)])}


def _build_row_grid(cell_count: int) -> Grid:
    return Grid(GridAxis.from_count(1), GridAxis.from_count(cell_count))


def _encode_labels(labels: Tensor | ArrayLike, bag_count: int) -> Tensor:
    try:
        table = labels.cpu() if isinstance(labels, Tensor) else torch.tensor(np.array(labels))
    except (TypeError, ValueError):
        raise SalnetError(
            "labels must be class indices, not names: a head has no names. "
            "numpy.unique(labels, return_inverse=True) gives the indices."
        ) from None
    if table.dim() not in (1, 2) or len(table) != bag_count:
        raise SalnetError(
            f"labels must be [N] or [N, K] for N={bag_count}, not {list(table.shape)}."
        )
    if table.dim() == 1 and (len(table.unique()) < 2 or (table != table.long().abs()).any()):
        raise SalnetError("labels must hold at least two classes, numbered from 0.")
    return encode_one_vs_rest(table, int(table.max()) + 1)
