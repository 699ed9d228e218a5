"""Conversion to ITU-R 601 luma."""

from torch import Tensor


def to_grayscale(pixels: Tensor) -> Tensor:
    """Convert `pixels` [..., 1 or 3, H, W] from 0 to 255 to luma [..., H, W] from 0 to 1."""
    if pixels.shape[-3] == 1:
        return pixels.squeeze(-3) / 255
    red, green, blue = pixels.float().unbind(-3)
    return (299 * red).add_(green, alpha=587).add_(blue, alpha=114).div_(1000).div_(255)
