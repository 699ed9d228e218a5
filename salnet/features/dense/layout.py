"""The positions of dense descriptors, cached by image size."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

LENGTH = 128  # of a descriptor


def cache_tensors[T](function: Callable[..., T]) -> Callable[..., T]:
    """Cache the tensors that `function` returns, never as inference, fake or traced tensors."""
    cached = lru_cache(maxsize=32)(torch.inference_mode(False)(function))

    def wrapper(*arguments: Hashable) -> T:
        is_fake = torch.compiler.is_compiling() or type(torch.empty(0)) is not Tensor
        return function(*arguments) if is_fake else cached(*arguments)

    return wrapper


class DescriptorAxis(NamedTuple):
    """The N rows, or columns, of descriptors at all bin sizes. Lengths are in pixels."""

    centers: Tensor  # [N]
    ends: Tensor  # [N]: the shortest image side that contains each
    indices: Tensor  # [D]: each descriptor's index into these


class DescriptorLayout(NamedTuple):
    """The D descriptors of one image size, ordered by bin size, row and column."""

    shapes: list[tuple[int, int]]  # rows and columns at each bin size
    axes: list[DescriptorAxis]  # vertical, horizontal

    def compute_positions(self, sizes: Tensor) -> Tensor:
        """Return y and x [B, D, 2] as fractions of the images' `sizes` [B, 2]."""
        positions = [
            (axis.centers / lengths[:, None]).index_select(1, axis.indices)
            for axis, lengths in zip(self.axes, sizes.unbind(1), strict=True)
        ]
        return torch.stack(positions, 2)


@cache_tensors
def compute_layout(
    height: int, width: int, step: int, bin_sizes: tuple[int, ...], device: torch.device
) -> DescriptorLayout:
    """Return the layout for an image of `height` x `width` pixels."""
    extents = [3 * size + size % 2 for size in bin_sizes]  # between the outer bins' centers
    shapes = [(max(0, (height - n) // step + 1), max(0, (width - n) // step + 1)) for n in extents]
    axes = []
    for dim in (0, 1):
        centers, indices = [], []
        ends: list[int] = []
        for extent, shape in zip(extents, shapes, strict=True):
            lines = torch.arange(len(ends), len(ends) + shape[dim])
            indices.append(lines.unsqueeze(1 - dim).expand(shape).flatten())
            origins = range(0, shape[dim] * step, step)
            centers += [origin + extent / 2 for origin in origins]
            ends += [origin + extent for origin in origins]
        tensors = torch.tensor(centers), torch.tensor(ends), torch.cat(indices)
        axes.append(DescriptorAxis(*[tensor.to(device) for tensor in tensors]))
    return DescriptorLayout(shapes, axes)
