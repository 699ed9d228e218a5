"""What each region of a good image holds, which reveals missing and misplaced parts."""

from typing import Self, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.cells import Cells

_REGIONS_PER_SIDE, _MAX_DIMENSIONS, _COMPONENT_COUNT = 8, 192, 8
_RIDGE = 0.1  # times the regions' mean squared residual


class Layout(nn.Module):
    """A model of the mean points [N, R, d] of good images' R regions.

    `components` explain how regions vary together, as between products, so that a part of the wrong
    product leaves a residual. Each region's residual has a Gaussian, whose `precision` is the
    inverse of I + scatter / ridge: it shrinks only the directions in which good images vary.
    """

    mean: Tensor  # [R, d]
    precision: Tensor  # [R, d, d]
    tolerance: Tensor  # a high distance for a good image
    weight: Tensor  # the response at `tolerance`

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        shape = _REGIONS_PER_SIDE**2, min(dimensions, _MAX_DIMENSIONS)
        self.mean = nn.Buffer(torch.zeros(shape))
        self.components = nn.Buffer(torch.zeros(_COMPONENT_COUNT, self.mean.numel()))
        self.precision = nn.Buffer(torch.zeros(*shape, shape[1]))
        self.tolerance = nn.Buffer(torch.zeros(()))
        self.weight = nn.Buffer(torch.zeros(()))

    @classmethod
    def from_regions(cls, regions: Tensor) -> Self:
        """Fit all but `tolerance` and `weight` to `regions` [N, R, d] from `pool_regions`."""
        layout = cls(regions.shape[2]).to(regions.device)
        layout.mean = regions.mean(0)
        deviations = (regions - layout.mean).flatten(1)
        variances, axes = torch.linalg.eigh(deviations.double() @ deviations.double().T)
        count = min(_COMPONENT_COUNT, len(regions) // 4, int((variances > 1e-6).sum()))
        layout.components[:count] = F.normalize(axes.flip(1)[:, :count].T.float() @ deviations)
        residuals = layout._compute_residuals(regions)
        ridge = _RIDGE * residuals.square().sum(2).mean() + 1e-8
        matrix = residuals.mT @ residuals / ridge + torch.eye(regions.shape[2]).to(regions)
        layout.precision = torch.cholesky_inverse(torch.linalg.cholesky(matrix)).contiguous()
        return layout

    @override
    def forward(self, points: Tensor, cells: Cells) -> Tensor:
        """Return the Mahalanobis distance [B, G] of the region around each of `points`."""
        residuals = self._compute_residuals(pool_regions(points, cells))
        squares = (residuals @ self.precision * residuals).sum(2).T
        distances = squares.clamp(min=1e-12).sqrt()
        return (_compute_region_overlaps(cells).to(points) * distances[:, None]).sum(2)

    def raise_responses(self, responses: Tensor, distances: Tensor) -> Tensor:
        """Return the larger of `responses` [B, G] and the rescaled `distances` from `forward`."""
        ratios = distances / self.tolerance
        # Below the tolerance, the falloff is cubic, so that normal regions do not show in the map.
        terms = self.weight * ratios * ratios.clamp(max=1).square()
        # Likewise below the image's peak, since a defect disturbs the features of every region.
        return responses.maximum(terms * (ratios / ratios.amax(1, True).clamp(min=1e-6)) ** 3)

    def add(self, regions: Tensor) -> None:
        """Bring one image's `regions` [1, R, d] within `tolerance`, by Sherman-Morrison updates."""
        residuals = self._compute_residuals(regions)
        directions = residuals @ self.precision
        divisors = (self.tolerance / 2).square() + directions @ residuals.mT
        self.precision = self.precision - directions.mT @ directions / divisors

    def _compute_residuals(self, regions: Tensor) -> Tensor:
        """Return what `mean` and `components` leave of `regions` [B, R, d], as [R, B, d]."""
        deviations = (regions - self.mean).flatten(1)
        residuals = deviations - deviations @ self.components.T @ self.components
        return residuals.view(-1, *self.mean.shape).transpose(0, 1)


def pool_regions(points: Tensor, cells: Cells) -> Tensor:
    """Average the leading dimensions of `points` [B, G, d] over each region, giving [B, R, d]."""
    overlaps = _compute_region_overlaps(cells).to(points).mT
    return overlaps @ points[..., :_MAX_DIMENSIONS] / overlaps.sum(2, True).clamp(min=1e-6)


def measure_position_effect(regions: Tensor) -> float:
    """Return the fraction of the variance of `regions` [N > 1, R, d] that position explains."""
    within = regions.var(0).sum(1).mean()
    between = regions.mean(0).var(0).sum() - within / len(regions)
    return float(between / (between + within + 1e-12))


def compute_overlaps(cells: Cells, bin_count: int) -> Tensor:
    """Return the fraction of each cell in each equal row and column, [2, B, G, `bin_count`]."""
    boxes: Tensor = bin_count * cells.boxes[..., None]
    edges = torch.arange(bin_count).to(boxes)
    lengths = (boxes[:, :, 2:].minimum(edges + 1) - boxes[:, :, :2].maximum(edges)).relu()
    fractions = lengths / lengths.sum(3, keepdim=True).clamp(min=1e-6)  # padding has no area
    return torch.stack([fractions[:, :, 1], fractions[:, :, 0]])


def _compute_region_overlaps(cells: Cells) -> Tensor:
    rows, columns = compute_overlaps(cells, _REGIONS_PER_SIDE)
    return torch.flatten(rows[..., None] * columns[:, :, None], 2)
