"""Sampling positions on a feature map, and pooling windows around them."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.features.fixations.settings import Sampling
from salnet.utils.imports import isolate_imports

_BLUR_SIGMA = 4.5 / 128  # the authors' value, as a fraction of the shorter side


def compute_saliency_map(sampling: Sampling, rarity: Tensor, grayscale: Tensor) -> Tensor:
    """Return sampling weights [B, h, w] of mean 1, from -log P(f) and the images [B, H, W]."""
    if sampling == "uniform":
        return torch.ones_like(rarity)
    with isolate_imports():
        from kornia import feature, filters
    low, high = rarity.amin((1, 2), keepdim=True), rarity.amax((1, 2), keepdim=True)
    _, height, width = rarity.shape
    if sampling == "inverse":
        weights = (rarity - high).exp()
    elif sampling == "corners":  # Shi and Tomasi's interest points
        corners = feature.gftt_response(F.pad(grayscale[:, None], (3, 3, 3, 3), "replicate"))
        weights = F.adaptive_max_pool2d(corners[:, 0, 3:-3, 3:-3], (height, width)).clamp(min=1e-12)
    else:  # as in the authors' code, no position is more than e times as likely as another
        stretched = ((rarity - low) / (high - low).clamp(min=1e-3))[:, None]
        sigma = _BLUR_SIGMA * min(height, width)
        size = 2 * round(sigma) + 1
        weights = filters.gaussian_blur2d(stretched, size, (sigma, sigma), "replicate")[:, 0].exp()
    return weights / weights.mean((1, 2), keepdim=True)


def sample_positions(weights: Tensor, draws: Tensor) -> Tensor:
    """Return rows and columns [B, T, 2]: the inverse CDF of `weights` [B, h, w] at `draws` < 1."""
    weights = weights.double() + 1e-30
    row_cdf = weights.sum(2).cumsum(1)
    rows = torch.searchsorted(row_cdf, draws[:, 0] * row_cdf[:, -1:])
    column_cdf = weights.take_along_dim(rows[..., None], 1).cumsum(2)
    columns = torch.searchsorted(column_cdf, draws[:, 1:] * column_cdf[..., -1:])[..., 0]
    return torch.stack([rows, columns], 2)


def pool_windows(values: Tensor, corners: Tensor, size: int, grids: Sequence[int]) -> Tensor:
    """Return cell means [B, T, cells, d] of `values` [B, h, w, d], from top left `corners`."""
    integral = F.pad(values, (0, 0, 1, 0, 1, 0))
    for axis in (2, 1):
        if values.is_cpu:  # adding whole slices is over twice as fast as cumsum
            for previous, current in pairwise(integral.movedim(axis, 0).numpy()):
                current += previous
        else:
            integral.cumsum_(axis)
    images, cells = torch.arange(len(values), device=values.device).view(-1, 1, 1, 1), []
    for count in grids:
        edges = (torch.arange(count + 1, device=values.device) * size / count).round().long()
        rows, columns = (corners[..., None] + edges).unbind(2)
        sums = integral[images, rows[..., None], columns[..., None, :]].diff(dim=2).diff(dim=3)
        areas = edges.diff().outer(edges.diff()).clamp(min=1)
        cells.append((sums / areas[..., None]).flatten(2, 3))
    return torch.cat(cells, 2)


def pool_triangular(values: Tensor, centers: Tensor, window: float, count: int) -> Tensor:
    """Like `pool_windows`, with SIFT's triangular weights. `centers` and `window` are fractions."""
    cell_size, weights = window * min(values.shape[1:3]) / count, []
    offsets = (torch.arange(count, device=values.device) - (count - 1) / 2) * cell_size
    for axis, length in enumerate(values.shape[1:3]):
        cell_centers = centers[..., axis, None] * length + offsets
        gaps = torch.arange(length, device=values.device) + 0.5 - cell_centers[..., None]
        weights.append(F.normalize((1 - gaps.abs() / max(cell_size, 1)).clamp(min=0), 1, dim=3))
    row_weights, column_weights = weights
    rows = row_weights.flatten(1, 2) @ values.flatten(2)
    rows = rows.view(*row_weights.shape[:3], *values.shape[2:])
    return (column_weights[:, :, None] @ rows).flatten(2, 3)
