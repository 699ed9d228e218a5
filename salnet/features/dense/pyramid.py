"""Spatial pyramids, pooled from the disjoint tiles into which the cells' edges cut an image."""

from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from salnet.features.cells import Level
from salnet.features.dense.layout import DescriptorLayout
from salnet.features.grid import Grid, compute_pyramid_weights

_LevelIndex = Annotated[int, Meta(ge=1, le=4)]
LevelChoice = _LevelIndex | Annotated[tuple[_LevelIndex, ...], Meta(min_length=1)]
_OVERLAP = 1.5  # the paper enlarges each cell by half


class Pyramid(nn.Module):
    """Level l has 2^(l - 1) cells per side. `levels` lists the levels, or is the highest."""

    edges: Tensor  # between tiles, as fractions of a side
    membership: Tensor  # [cells of all levels, tiles]

    def __init__(self, levels: int | Sequence[int], overlap: bool) -> None:
        super().__init__()
        self._levels = range(1, levels + 1) if isinstance(levels, int) else sorted(set(levels))
        counts, growth = [2 ** (level - 1) for level in self._levels], _OVERLAP if overlap else 1
        self.grids = [Grid.from_count(count, min(1, growth / count)) for count in counts]
        edges = (
            torch.cat([grid.rows.compute_spans() for grid in self.grids]).round(decimals=9).unique()
        )
        centers, membership = (edges[1:] + edges[:-1]) / 2, []
        for grid in self.grids:
            start, end = grid.rows.compute_spans().T[..., None]
            inside = ((start < centers) & (centers < end)).float()
            membership.append(torch.kron(inside, inside))
        self._tile_widths: list[float] = edges.diff().tolist()
        self.tile_count = len(centers) ** 2
        self.register_buffer("edges", edges[1:-1].float(), persistent=False)
        self.register_buffer("membership", torch.cat(membership), persistent=False)

    def create_levels(
        self, features: int, group: str, mirror: Callable[[Tensor], Tensor] | None
    ) -> list[Level]:
        """Return a `Level` for each grid, with these fields."""
        weights = compute_pyramid_weights(len(self.grids))
        return [
            Level(str(level), grid, features, group, weight, mirror=mirror)
            for level, grid, weight in zip(self._levels, self.grids, weights, strict=True)
        ]

    def assign_tiles(self, layout: DescriptorLayout, sizes: Tensor) -> Tensor:
        """Return each descriptor's tile [B, D] in images of `sizes` [B, 2]; padding is last."""
        terms, strides = [], (len(self._tile_widths), 1)
        for axis, lengths, stride in zip(layout.axes, sizes.split(1, 1), strides, strict=True):
            index = torch.bucketize(axis.centers / lengths, self.edges, right=True)
            term = torch.where(axis.ends <= lengths, stride * index, self.tile_count)
            terms.append(term.index_select(1, axis.indices))
        return (terms[0] + terms[1]).clamp_(max=self.tile_count)

    def compute_max_counts(self, height: int, width: int, step: int) -> list[int]:
        """Return an upper bound on each tile's points from any lattice with this `step`."""
        row_counts = [int(fraction * height / step + 0.01) + 1 for fraction in self._tile_widths]
        column_counts = [int(fraction * width / step + 0.01) + 1 for fraction in self._tile_widths]
        return [rows * columns for rows in row_counts for columns in column_counts]

    def pool(self, tiles: Tensor) -> list[Tensor]:
        """Sum `tiles` [B, tiles, F] into each level's cells [B, G, F]."""
        return list((self.membership @ tiles).split([grid.cell_count for grid in self.grids], 1))
