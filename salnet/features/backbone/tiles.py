"""Cutting a large map into overlapping tiles. Lengths are in cells."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from salnet.features.cells import Size

_MAX_SIDE = 37  # DINOv2's pretraining size. Attention makes larger tiles cost more per cell
_OVERLAP = 4


class Tile(NamedTuple):
    """A window of a map, with its blending weights [h, w]."""

    rows: slice
    columns: slice
    weights: Tensor


def list_tiles(shape: Size, fixed_side: int | None, device: torch.device) -> list[Tile]:
    """Cover a map of `shape` with equal tiles, or return none if it fits in one.

    `fixed_side` is the only tile size that the network accepts, if it has one.
    """
    max_length = fixed_side or _MAX_SIDE**2 // min(*shape, _MAX_SIDE)  # a strip has the same area
    if max(shape) <= max_length:
        return []
    rows, columns = (_split_axis(cells, max_length, not fixed_side, device) for cells in shape)
    return [Tile(y, x, wy.outer(wx)) for (y, wy), (x, wx) in product(rows, columns)]


def _split_axis(
    cells: int, max_length: int, may_shrink: bool, device: torch.device
) -> list[tuple[slice, Tensor]]:
    """Spread the fewest windows evenly. Weights fade at the edges, where cells lack context."""
    overlap = min(_OVERLAP, max_length // 4)
    count = max(1, math.ceil((cells - overlap) / (max_length - overlap)))
    length = math.ceil((cells + (count - 1) * overlap) / count) if may_shrink else max_length
    length = min(cells, length)
    starts = [index * (cells - length) // max(1, count - 1) for index in range(count)]
    offsets = torch.stack([torch.arange(-start, cells - start, device=device) for start in starts])
    weights = (offsets + 1).minimum(length - offsets).clamp(0, 2 * _OVERLAP)
    weights = weights / weights.sum(0)
    windows = [slice(start, start + length) for start in starts]
    return [(window, weights[index, window]) for index, window in enumerate(windows)]
