"""Thumbnails, which keep the exposure, color and focus that most features are invariant to."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.data.images.roi import Roi
from salnet.features.batching import map_by_shape
from salnet.features.grayscale import to_grayscale

THUMBNAIL_SIDE, _OVERSAMPLING = 32, 4
_SIZE = (_OVERSAMPLING * THUMBNAIL_SIDE,) * 2


def compute_thumbnails(batches: Sequence[Tensor], roi: Roi) -> Tensor:
    """Map `batches` [b, 1 or 3, H, W] of the crop of `roi`, from 0 to 255, to [B, 4, 32, 32].

    The channels run from 0 to 1: red, green, blue and detail, the luma's mean absolute Laplacian.
    """
    if len({batch.device for batch in batches}) > 1:
        batches = [batch.cpu() for batch in batches]
    resized = map_by_shape(_resize_batch, batches)[0].contiguous().float()
    if (inside := roi.compute_cell_mask(_SIZE)) is not None:  # black would count as contrast
        outside = torch.from_numpy(~inside)[None].to(resized, non_blocking=True)
        is_interior = F.max_pool2d(outside, 5, 1, 2) == 0  # resizing blurs the boundary
        weights = is_interior + 1e-6  # a thin region has no interior
        mean = (resized * weights).sum((2, 3), keepdim=True) / weights.sum()
        resized = resized.where(is_interior, mean)
    luma = F.pad(to_grayscale(resized)[:, None], (1, 1, 1, 1), "replicate")
    neighbors = luma[..., :-2, 1:-1] + luma[..., 2:, 1:-1] + luma[..., 1:-1, :-2]
    detail = (luma[..., 1:-1, 1:-1] - (neighbors + luma[..., 1:-1, 2:]) / 4).abs()
    return F.avg_pool2d(torch.cat([resized / 255, detail], 1), _OVERSAMPLING)


def _resize_batch(batch: Tensor) -> list[Tensor]:
    batch = batch.detach() if batch.is_cpu else batch.detach().float()
    resized = F.interpolate(batch, _SIZE, mode="bilinear", antialias=True)
    resized = resized.round() if resized.is_floating_point() else resized  # as the uint8 kernel
    return [resized.expand(-1, 3, -1, -1)]
