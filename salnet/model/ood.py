"""Out-of-distribution detection: frames that are unlike every training image."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.cells import Cells, Level, Levels

STATISTIC_NAMES = ("brightness", "contrast", "sharpness", "colorfulness", "height", "width")
MAX_REFERENCES = 2048
_MAX_STATISTICS, _MAX_DIMENSIONS, _MAX_RANK, _FOLD_COUNT = 512, 1024, 128, 5
_QUALITY_MARGIN = 0.5  # of the training images' lowest exposure, contrast or sharpness
_DISTANCE_MARGIN = 1.25  # times their largest held-out distance
_MAX_TAIL = 1.6  # times the 90th percentile, so that a few extreme defects do not set that distance
_MIN_DISTANCE = 0.15  # of the cells' spread, so that gross defects fail and are not invalid
_SMALL_SAMPLE_MARGIN = 3  # divided by the part count: a few parts understate the variation
_RIDGE = 0.1  # of an image's mean squared distance from the center


class ImageSummaries(NamedTuple):
    """What an `OodDetector` learns from, for n images."""

    embeddings: Tensor  # [n, d]: the mean cell
    spreads: Tensor  # [n]: the cells' root-mean-square distance from it
    statistics: Tensor  # [n, 6]

    @classmethod
    def from_cells(cls, cells: Levels, levels: list[Level]) -> Self:
        """Summarize the `cells` [1, G, F] of one image, from an extractor with `levels`."""
        level = cells[_select_level(levels)]
        spread = level.features.float().var(1, correction=0).sum(1).sqrt()
        summary = _compute_embeddings(level), spread, compute_image_statistics(cells)
        return cls(*(tensor.cpu() for tensor in summary))

    @classmethod
    def concatenate(cls, images: Iterable[Self]) -> Self:
        """Concatenate `images`."""
        return cls(*map(torch.cat, zip(*images, strict=True)))


class OodDetector(nn.Module):
    """Scores frames, which are invalid above 1. It has no hyperparameter to search.

    The score is the larger of two ratios. A lower bound from training, over the frame's exposure,
    contrast or sharpness, detects dark, saturated, blank and defocused frames. The regularized
    Mahalanobis distance of its mean cell, over a limit, detects other objects.

    Args:
        levels: the extractor's. The largest is read.
        basis: [r, d], such that I - basis^T basis is the precision matrix, up to a factor.
        statistics: [n, 6], of a sample of the training images, for detecting drift.
    """

    basis: Tensor

    def __init__(self, levels: list[Level], basis: Tensor, statistics: Tensor) -> None:
        super().__init__()
        self.level_name = _select_level(levels)
        self.basis, self.statistics = nn.Buffer(basis), nn.Buffer(statistics)
        self.center = nn.Buffer(torch.zeros(basis.shape[1]))
        self.distance_limit = nn.Buffer(torch.ones(()))
        self.quality_bounds = nn.Buffer(torch.zeros(4))

    @classmethod
    def from_summaries(cls, levels: list[Level], images: ImageSummaries, groups: Tensor) -> Self:
        """Fit a detector to n training `images`, whose parts are `groups` [n]."""
        center, basis = _fit_gaussian(images.embeddings)
        detector = cls(levels, basis, images.statistics[:_MAX_STATISTICS].clone())
        # The most extreme images are ignored, since a training set may hold a bad frame too.
        rank = 1 + (len(groups) >= 10) + len(groups) // 200
        lowest_quality = _compute_quality(images.statistics).kthvalue(rank, dim=0).values
        distances = _cross_validate(images.embeddings, groups)
        largest_distance = min(distances.topk(rank).values[-1], _MAX_TAIL * distances.quantile(0.9))
        limit = max(_DISTANCE_MARGIN * largest_distance, _MIN_DISTANCE * images.spreads.median())
        limit = limit * (1 + _SMALL_SAMPLE_MARGIN / len(groups.unique()))
        detector.center.copy_(center)
        detector.distance_limit.copy_(limit.clamp(min=1e-6))
        detector.quality_bounds.copy_(_QUALITY_MARGIN * lowest_quality)
        return detector

    def forward(self, cells: Levels, pixels_only: bool = False) -> Tensor:
        """Return the scores [B] of a batch of `cells`. `pixels_only` ignores their features."""
        level = cells[self.level_name]
        distances = _compute_distances(_compute_embeddings(level) - self.center, self.basis)
        scores = distances * (not pixels_only) / self.distance_limit
        if level.thumbnails is None:
            return scores
        quality = _compute_quality(_compute_pixel_statistics(level.thumbnails))
        return scores.maximum((self.quality_bounds / quality.clamp(min=1e-4)).amax(1))

    def add(self, images: ImageSummaries) -> None:
        """Make `images` valid too, by a rank-one update for each that is near the limit."""
        for offset in images.embeddings.to(self.center) - self.center:
            distance = _compute_distances(offset[None], self.basis)
            if distance > self.distance_limit / _DISTANCE_MARGIN:
                residual = offset - self.basis @ offset @ self.basis
                self.basis = torch.cat([self.basis, residual[None] / distance])
        lowest_quality = _compute_quality(images.statistics).amin(0).to(self.center)
        self.quality_bounds.clamp_(max=_QUALITY_MARGIN * lowest_quality)


def record_summaries(
    images: Iterable[Levels], levels: list[Level], summaries: list[ImageSummaries]
) -> Iterator[Levels]:
    """Yield each of `images`, after appending its summary to `summaries`."""
    for cells in images:
        summaries.append(ImageSummaries.from_cells(cells, levels))
        yield cells


def compute_image_statistics(cells: Levels) -> Tensor:
    """Return the `STATISTIC_NAMES` [B, 6] of the images from which `cells` were extracted."""
    level = next(iter(cells.values()))
    assert level.thumbnails is not None
    statistics = _compute_pixel_statistics(level.thumbnails)
    return torch.cat([statistics, statistics.new_tensor(level.sizes)], 1)


def _compute_pixel_statistics(thumbnails: Tensor) -> Tensor:
    colors, detail = thumbnails.float().flatten(2).split([3, 1], 1)
    gray = colors.mean(1, keepdim=True)
    deviations = [gray, (gray - gray.mean(2, keepdim=True)).abs(), detail, (colors - gray).abs()]
    return torch.stack([values.mean((1, 2)) for values in deviations], 1)


def _compute_quality(statistics: Tensor) -> Tensor:
    """Return [B, 4], which fall to 0 in dark, saturated, blank and defocused frames."""
    brightness = statistics[:, :1].clamp(1e-4, 1 - 1e-4)
    odds = brightness / (1 - brightness)
    return torch.cat([odds, 1 / odds, statistics[:, 1:3]], 1)


def _select_level(levels: list[Level]) -> str:
    return max(levels, key=lambda level: level.grid.cell_count * level.features).name


def _compute_embeddings(level: Cells) -> Tensor:
    """Return each image's mean cell [B, d]. A long one is folded, by summing its segments."""
    means = level.features.detach().float().sum(1) / (~level.padding).sum(1, keepdim=True)
    dimensions = min(means.shape[1], _MAX_DIMENSIONS)
    padded = F.pad(means, (0, -means.shape[1] % dimensions))
    return torch.unflatten(padded, 1, (-1, dimensions)).sum(1)


def _fit_gaussian(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center [d] and the `OodDetector.basis` [r, d] of `embeddings` [n, d]."""
    center = embeddings.mean(0)
    _, values, directions = torch.linalg.svd(embeddings - center, full_matrices=False)
    ridge = _RIDGE * values.square().sum() / len(embeddings) + 1e-12
    basis: Tensor = (values / (values.square() + ridge).sqrt())[:, None] * directions
    return center, basis[: min(_MAX_RANK, len(center) // 2)].contiguous()


def _compute_distances(offsets: Tensor, basis: Tensor) -> Tensor:
    return (offsets.square().sum(1) - (offsets @ basis.T).square().sum(1)).clamp(min=0).sqrt()


def _cross_validate(embeddings: Tensor, groups: Tensor) -> Tensor:
    """Return the out-of-fold distances [n], which are 0 if there is only one group."""
    folds = groups.unique(return_inverse=True)[1] % _FOLD_COUNT
    distances = torch.zeros(len(folds))
    for fold in folds.unique() if folds.any() else []:
        center, basis = _fit_gaussian(embeddings[folds != fold])
        distances[folds == fold] = _compute_distances(embeddings[folds == fold] - center, basis)
    return distances
