"""Resizing pixels that are already in memory."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.data.images.loading import compute_resized_size, load_image
from salnet.features.cells import Size
from salnet.features.gradients import apply_straight_through


def downscale(pixels: Tensor, max_side: int) -> Tensor:
    """Fit uint8 `pixels` [C, H, W], or floats [B?, C, H, W] from 0 to 255, to `max_side`."""
    if not pixels.is_floating_point():
        return load_image(pixels, max_side).pixels
    height, width = pixels.shape[-2:]
    if not torch.compiler.is_exporting():  # torch.compile specializes on each size
        height, width = operator.index(height), operator.index(width)
    size = compute_resized_size(height, width, max_side)
    if isinstance(height, int):  # Pillow's `reducing_gap` first averages blocks of pixels
        block = max(1, height // size[0] // 2), max(1, width // size[1] // 2)
        if block != (1, 1) and height % block[0] == width % block[1] == 0:
            pixels = _round_pixels(F.avg_pool2d(pixels, block))
    return resize(pixels, size) if pixels.dim() == 4 else resize(pixels[None], size)[0]


def resize(batch: Tensor, size: Size) -> Tensor:
    """Resize `batch` [B, C, H, W] from 0 to 255 to `size`, with antialiased bicubic filtering."""
    if not isinstance(size[0], torch.SymInt) and size == (batch.shape[2], batch.shape[3]):
        return batch
    if batch.is_cpu and not batch.is_floating_point():
        return F.interpolate(batch, size, mode="bicubic", antialias=True)
    # Round after each axis, as the uint8 kernels do: SIFT amplifies one level in flat regions.
    for pass_size in ((batch.shape[2], size[1]), size):
        batch = _round_pixels(
            F.interpolate(batch.float(), pass_size, mode="bicubic", antialias=True)
        )
    return batch


def _round_pixels(pixels: Tensor) -> Tensor:
    return apply_straight_through((pixels + 0.5).floor().clamp(0, 255), pixels)


def list_finer_counts(start: int, end: int) -> list[int]:
    """Return counts that grow fourfold from `start` to `end`, omitting a last step under 1.5x."""
    count = min(4 * start, end)
    return [count, *list_finer_counts(count, end)] if count >= 1.5 * start else []
