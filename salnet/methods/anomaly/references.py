"""The metric, the memory bank and the layout, fitted so that any fold can be held out."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from salnet.features.cells import Levels
from salnet.methods.anomaly.head import COLOR_CHANNELS, AnomalyHead
from salnet.methods.anomaly.layout import Layout, measure_position_effect, pool_regions
from salnet.methods.base import TrainingCells
from salnet.neighbors.memory_bank import MemoryBank, compute_nearest_distances, find_nearest
from salnet.utils.distributed import DistributedContext

_FOLD_COUNT, _LAYOUT_IMAGES = 10, 512
_COLOR_WEIGHT = 2.0  # standardized features have a norm of about 1
_METRIC_IMAGES, _METRIC_CELLS, _METRIC_NEIGHBORS = 24, 576, 6
_METRIC_QUANTILE = 0.98  # larger residuals may be defects
_LAYOUT_QUANTILE = 0.85  # of held-out images' largest layout distances: the tolerance
_MIN_LAYOUT_GROUPS = 8  # fewer understate how regions vary, which causes false alarms
_POSITION_EFFECTS = 0.4, 0.6  # between these, the layout's weight rises from 0


def fit_projection(head: AnomalyHead, cells: TrainingCells, groups: Tensor, size: int) -> Tensor:
    """Return a projection [2 + F, d] to two colors and at most `size` features.

    It shrinks the directions in which matching cells of different `groups` [N] differ, such as
    their position and phase, and preserves their mean squared distance.
    """
    bank = MemoryBank.from_random_projection(head.level.features, size, head.projection.device)
    rows, generator = list_first_rows(groups)[:_METRIC_IMAGES], torch.Generator().manual_seed(0)
    images, whitening = [], torch.eye(bank.projection.shape[1])
    for image in cells.read_rows(rows, "Training images"):
        features = head.standardize_cells(image)[0, :, COLOR_CHANNELS:]
        indices = torch.randperm(len(features), generator=generator)[:_METRIC_CELLS]
        images.append(bank.project(features[indices]))
    if len(images) > 1:
        parts = []
        for index, points in enumerate(images):
            others = torch.cat((images[index + 1 :] + images[:index])[:_METRIC_NEIGHBORS])
            parts.append(points - others[find_nearest(points, others)])
        residuals = torch.cat(parts).cpu().double()
        norms = residuals.norm(dim=1)
        residuals = residuals[norms <= norms.quantile(_METRIC_QUANTILE)]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals + 1e-9 * whitening)
        shrinkage = 1 + 8 * len(variances) / len(residuals)  # few residuals would be overfitted
        scales = 1 / (variances + shrinkage * variances.mean())
        scales *= variances.sum() / (variances * scales).sum()
        whitening = (axes * scales.sqrt() @ axes.T).float()
    color = _COLOR_WEIGHT * torch.eye(COLOR_CHANNELS).to(bank.projection)
    projection: Tensor = torch.block_diag(color, bank.projection @ whitening.to(color))
    return projection


def list_first_rows(groups: Tensor) -> list[int]:
    """Return the first row of each of `groups` [N], in increasing order."""
    return sorted(np.unique(groups.numpy(), return_index=True)[1].tolist())


class References:
    """The included training images, as sums of points by fold and by their nearest coreset point.

    Each point of the bank is the mean of one such cluster, which cancels the cells' noise.

    Args:
        head: with its projection.
        cells: of N images. None is included at first.
        groups: [N], numbered from 0.
        copies: by row, the cells of transformed copies, which only the bank stores.
        distributed: the ranks.
    """

    def __init__(
        self,
        head: AnomalyHead,
        cells: TrainingCells,
        groups: Tensor,
        copies: dict[int, list[Levels]],
        distributed: DistributedContext,
    ) -> None:
        self.head, self.cells, self.groups, self.distributed = head, cells, groups, distributed
        self._copies = copies
        self._folds, self.is_included = groups % _FOLD_COUNT, torch.zeros(len(groups)).bool()
        self._coreset = self._select_coreset()
        size, dimensions = self._coreset.points.shape
        shape = int(self._folds.max()) + 1, size, dimensions + 1  # the last column counts points
        self._sums = self._coreset.points.new_zeros(shape, dtype=torch.float64)
        rows = distributed.shard(range(len(groups))[:_LAYOUT_IMAGES])
        regions = [
            pool_regions(head.project_cells(image), image[head.level.name])
            for image in cells.read_rows(rows, "Storing regions")
        ]
        self._regions = distributed.all_gather_rows(regions).to(head.projection)

    def include_rows(self, is_included: Tensor) -> None:
        """Add and remove images, so that only those with `is_included` [N] remain."""
        changes, signs = torch.zeros_like(self._sums), is_included.int() - self.is_included.int()
        rows = self.distributed.shard(signs.nonzero()[:, 0].tolist())
        for row, points in self._read_points(rows):
            clusters = find_nearest(points, self._coreset.points)
            values = torch.cat([points, torch.ones_like(points[:, :1])], 1).double()
            changes[self._folds[row]].index_add_(0, clusters, values, alpha=int(signs[row]))
        self._sums += self.distributed.all_reduce_(changes)
        self.is_included = is_included

    def build_bank(self, held_out_fold: int = -1) -> Tensor:
        """Return the clusters' means [m, d], without the images of one fold."""
        assert self._coreset.groups is not None
        sums = self._sums.sum(0) - (self._sums[held_out_fold] if held_out_fold >= 0 else 0)
        # A cluster around one of the fold's points would not exist without it, unless it is common.
        is_common = (self._sums[..., -1] > 0).float().mean(0) > 0.25
        sums = sums[(sums[:, -1] > 0) & (is_common | (self._coreset.groups != held_out_fold))]
        if not len(sums):  # that fold holds every cluster
            return self.build_bank()
        return (sums[:, :-1] / sums[:, -1:]).float()

    def cross_validate(self, is_included: Tensor) -> list[Tensor]:
        """Call `include_rows`, set the head's layout, and return the held-out responses [1, G]."""
        self.include_rows(is_included)
        head, regions = self.head, self._get_regions()
        low, high = _POSITION_EFFECTS
        relevance = min((measure_position_effect(regions) - low) / (high - low), 1)
        relevance *= len(self.groups[is_included].unique()) >= _MIN_LAYOUT_GROUPS
        distances = self._compute_held_out_distances(with_layout=relevance > 0)
        head.layout = None
        if relevance <= 0:
            return distances
        bank_peaks, peaks = torch.stack([item.amax(1) for item in distances])[is_included].T
        layout = Layout.from_regions(regions).cpu()
        bounds = peaks.quantile(_LAYOUT_QUANTILE), 1.1 * peaks.median(), 0.1 * bank_peaks.median()
        layout.tolerance = torch.stack(bounds).max() + 1e-3
        layout.weight = relevance * bank_peaks.median()
        responses = [layout.raise_responses(item[:1], item[1:]) for item in distances]
        head.layout = layout.to(regions.device)
        return responses

    def _get_regions(self, held_out_fold: int = -1) -> Tensor:
        is_kept = (self.is_included & (self._folds != held_out_fold))[: len(self._regions)]
        return self._regions[is_kept] if is_kept.any() else self._regions

    def _compute_held_out_distances(self, with_layout: bool) -> list[Tensor]:
        """Return each image's distances [1 or 2, G] from the other folds' bank and layout."""
        head, results = self.head, []
        shard = self.distributed.shard(self._folds.argsort(stable=True).tolist())
        items = zip(shard, self.cells.read_rows(shard, "Held-out scores"), strict=True)
        for fold, fold_items in groupby(items, lambda item: int(self._folds[item[0]])):
            bank = self.build_bank(fold)
            layouts = [Layout.from_regions(self._get_regions(fold))] if with_layout else []
            for row, image in fold_items:
                points = head.project_cells(image)
                parts = [layout(points, image[head.level.name]) for layout in layouts]
                distances = torch.cat([compute_nearest_distances(points, bank), *parts])
                results.append((row, distances.cpu()))
        by_row = dict(self.distributed.all_gather(results))
        return [by_row[row] for row in range(len(by_row))]

    def _read_points(self, rows: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        for row, image in zip(rows, self.cells.read_rows(rows, "Storing cells"), strict=True):
            for version in [image, *self._copies.get(row, [])]:
                yield row, self.head.project_cells(version)[0]

    def _select_coreset(self) -> MemoryBank:
        """Subsample fixed blocks of images separately, so that the rank count changes nothing."""
        projection, capacity = self.head.projection, self.head.capacity
        empty, points, folds = MemoryBank(projection, projection[:0]), [], []
        for rows in filter(None, self.distributed.get_blocks(len(self._folds))):
            batches = ((batch, self._folds[row]) for row, batch in self._read_points(rows))
            bank = empty.add(batches, capacity)
            assert bank.groups is not None
            points.append(bank.points)
            folds.append(bank.groups)
        gather = self.distributed.all_gather_rows
        return empty.add([(gather(points), gather(folds))], capacity)
