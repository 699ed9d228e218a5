"""Cell geometry, and conversions between values on cells and on pixels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class GridAxis:
    """Evenly spaced rows or columns of cells. Lengths are fractions of the image's extent."""

    count: int
    cell_size: float
    first_center: float
    step: float

    @classmethod
    def from_count(cls, count: int, cell_size: float | None = None) -> Self:
        """Spread `count` cells from edge to edge. They overlap if `cell_size` > 1 / `count`."""
        size = cell_size or 1 / count
        return cls(count, size, size / 2, (1 - size) / (count - 1) if count > 1 else 1)

    def compute_centers(self) -> Tensor:
        """Return the cells' centers, [count]."""
        return self.first_center + self.step * torch.arange(self.count, dtype=torch.float64)

    def compute_spans(self) -> Tensor:
        """Return the cells' starts and ends, [count, 2]."""
        centers, radius = self.compute_centers(), self.cell_size / 2
        return torch.stack([centers - radius, centers + radius], 1).clamp(0, 1)

    def compute_upsampling_weights(self, length: int) -> Tensor:
        """Return triangular weights [length, count]: linear interpolation, if no cells overlap."""
        start = self.first_center - self.cell_size / 2
        end = start + self.step * (self.count - 1) + self.cell_size
        positions = ((torch.arange(length) + 0.5) / length).clamp(start, end)  # extends to margins
        distances = (positions[:, None] - self.compute_centers()).abs()
        weights = ((self.cell_size + self.step) / 2 - distances).clamp(min=0)
        return (weights / weights.sum(1, keepdim=True)).float()

    def compute_pooling_weights(self, length: int) -> Tensor:
        """Return the fraction of each cell that each of `length` pixels covers, [count, length]."""
        starts, ends = length * self.compute_spans().T[..., None]
        edges = torch.arange(length)
        overlaps = (ends.minimum(edges + 1) - starts.maximum(edges)).clamp(min=0)
        return torch.div(overlaps, overlaps.sum(1, keepdim=True))


@dataclass(frozen=True)
class Grid:
    """G cells in row-major order."""

    rows: GridAxis
    columns: GridAxis

    @classmethod
    def from_count(cls, count: int, cell_size: float | None = None) -> Self:
        """Return `count` x `count` cells, as in `GridAxis.from_count`."""
        return cls(GridAxis.from_count(count, cell_size), GridAxis.from_count(count, cell_size))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.rows.count, self.columns.count

    @property
    def cell_count(self) -> int:
        """G."""
        return self.rows.count * self.columns.count

    def compute_boxes(self) -> Tensor:
        """Return each cell's left, top, right and bottom as fractions of the image, [G, 4]."""
        columns = self.columns.compute_spans().repeat(self.rows.count, 1)
        rows = self.rows.compute_spans().repeat_interleave(self.columns.count, 0)
        return torch.stack([columns, rows], 2).flatten(1).float()

    def pool_cells(self, values: Tensor) -> Tensor:
        """Average `values` [h, w, F] over each cell, giving [G, F]."""
        rows = self.rows.compute_pooling_weights(values.shape[0]).to(values, non_blocking=True)
        columns = self.columns.compute_pooling_weights(values.shape[1]).to(rows, non_blocking=True)
        return torch.einsum("ih,hwf,jw->ijf", rows, values, columns).flatten(0, 1)

    def render_heatmap(self, values: Tensor, size: tuple[int, int]) -> Tensor:
        """Upsample `values` [..., G] to maps [..., H, W] of `size`."""
        rows = self.rows.compute_upsampling_weights(size[0]).to(values)
        columns = self.columns.compute_upsampling_weights(size[1]).to(values)
        return rows @ torch.unflatten(values, -1, self.shape) @ columns.T

    def find_covered_cells(self, mask: Tensor) -> Tensor:
        """Return the cells that overlap `mask` [H, W], bool [G]. An empty mask covers all."""
        covered = mask.cpu().numpy()
        for axis in (self.rows, self.columns):
            radius, centers = max(axis.cell_size, axis.step) / 2, axis.compute_centers().numpy()
            starts = np.floor((centers - radius) * len(covered) + 1e-6).clip(0, len(covered) - 1)
            ends = np.ceil((centers + radius) * len(covered) - 1e-6).clip(starts + 1)
            starts[0], ends[-1] = 0, len(covered)  # border cells include any margin
            spans = zip(starts.astype(int), ends.astype(int), strict=True)
            covered = np.stack([covered[start:end].any(0) for start, end in spans], 1)
        return torch.from_numpy(covered.ravel() | ~covered.any())


def compute_pyramid_weights(count: int) -> list[float]:
    """Return Lazebnik's weights for `count` levels from coarse to fine, such as 1/4, 1/4, 1/2."""
    return [2.0 ** (max(level, 1) - count) for level in range(count)]
