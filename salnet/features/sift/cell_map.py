"""A map of small SIFT cells, for defects that are tiny relative to the image."""

import math
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.data.images.loading import compute_resized_size
from salnet.features.base import FeatureExtractor, FeatureMap
from salnet.features.cells import Level, Size
from salnet.features.dense.padded import Images, PaddedBatch, iterate_batches
from salnet.features.dense.sift import DenseSift
from salnet.features.gradients import sqrt_with_finite_gradient_
from salnet.features.grayscale import to_grayscale
from salnet.features.grid import Grid, GridAxis
from salnet.features.resizing import resize
from salnet.features.sift.settings import SiftSettings
from salnet.features.training_images import TrainingImages
from salnet.kernels.dense_sift import BINS, LENGTH
from salnet.neighbors.kmeans import run_kmeans

POINTS_PER_SIDE = 4  # descriptor positions along a cell's side
_TILE_CELLS = 32  # per side
_CONTRAST_FLOOR, _SHARPNESS, _SQRT_EPSILON = 0.001, 30, 1e-3
_SPOT_SIZES, _SURROUND_SIZE = (1, 3), 9  # in points
_SAMPLED_IMAGES, _SAMPLED_WINDOWS, _SAMPLES_PER_WORD = 64, 16, 200


class SiftMap(FeatureExtractor):
    """Each cell holds a soft histogram of words, and the evidence that a histogram would lose.

    That is its descriptors' maximum distance from a word, and its extremes of brightness and
    contrast against the surround. Tiles have margins, so tiling does not change the cells.
    """

    fixed_grid = False
    settings: SiftSettings
    words: Tensor  # [V, 128]

    def __init__(self, settings: SiftSettings) -> None:
        super().__init__()
        assert settings.cells is not None
        self.settings, self._max_cells, step = settings, settings.cells, settings.step
        bin_sizes = settings.bin_sizes or (2, 4)
        word_count = 32 if settings.words == "auto" else settings.words
        self.sift = DenseSift(step, bin_sizes, settings.root_sift, _CONTRAST_FLOOR)
        self._cell_size = POINTS_PER_SIDE * step
        # In points. It contains the receptive fields of a cell's descriptors and surrounds.
        self._margin = max(_SURROUND_SIZE // 2, math.ceil((2 * max(bin_sizes) + 2) / step)) + 1
        side_cells = round(settings.cells**0.5)
        # Twice the side keeps enough pixels at any aspect ratio: `load_image` spares panoramas.
        self.max_side = settings.max_side or 2 * self._cell_size * (side_cells + 1)
        self.map_features = features = word_count + len(bin_sizes) + 2 * (2 * len(_SPOT_SIZES) + 1)
        grid = Grid.from_count(side_cells)
        self.levels = [
            Level("map", grid, features, "map", standardize=True, by_channel=True, movable=True)
        ]
        self.register_buffer("words", torch.zeros(word_count, LENGTH))

    @override
    def get_grids(self, size: Size) -> list[Grid]:
        axes = []
        for length in self._compute_input_size(*size):
            fraction = self._cell_size / length
            axes.append(GridAxis(self._count_cells(length), fraction, fraction / 2, fraction))
        return [Grid(*axes)]

    @override
    def compute_scale(self, size: Size) -> float:
        return self._compute_input_size(*compute_resized_size(*size, self.max_side))[0] / size[0]

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        def sample_image(pixels: Tensor, count: int, generator: torch.Generator) -> Tensor:
            batch, shape = self._resize(pixels[None].to(self.device))
            corners = torch.tensor(shape) * torch.rand(_SAMPLED_WINDOWS, 2, generator=generator)
            parts = []
            for top, left in corners.long().tolist():
                window = self._crop(batch, range(top, top + 2), range(left, left + 2))
                parts += [x.flatten(0, 2) for x in self._compute_descriptors(window)]
            rows = torch.cat(parts)
            return rows[torch.randint(len(rows), (count,), generator=generator)]

        count, row_count = len(self.words), len(self.words) * _SAMPLES_PER_WORD
        rows = images.sample_rows(sample_image, row_count, self.max_side, _SAMPLED_IMAGES)
        self.words.copy_(images.compute_once(lambda: run_kmeans(rows, count, seed, self.device)))

    @override
    def forward(self, images: Images) -> list[Tensor]:
        maps = [self._compute_map(x).flatten(1, 2) for x in iterate_batches(images, self.device)]
        max_cells = max([cells.shape[1] for cells in maps])
        return [torch.cat([F.pad(cells, (0, 0, 0, max_cells - cells.shape[1])) for cells in maps])]

    @override
    def compute_feature_map(self, pixels: Tensor, scale: float = 1) -> FeatureMap:
        """Ignore `scale`, since the settings fix the resolution."""
        return FeatureMap.from_gaussian_model(self._compute_map(pixels[None])[0])

    def _count_cells(self, length: int) -> int:
        return -(-length // self._cell_size)

    def _compute_input_size(self, height: int, width: int) -> Size:
        scale = min(1, self._cell_size * math.sqrt(self._max_cells / (height * width)))
        return max(1, round(scale * height)), max(1, round(scale * width))

    def _resize(self, batch: Tensor) -> tuple[Tensor, Size]:
        """Return `batch` [B, C, H, W] at the input size, and its map's rows and columns."""
        height, width = self._compute_input_size(*batch.shape[2:])
        return resize(batch, (height, width)), (self._count_cells(height), self._count_cells(width))

    def _compute_map(self, batch: Tensor) -> Tensor:
        """Return the cells [B, rows, columns, F] of `batch` [B, C, H, W]."""
        batch, (row_count, column_count) = self._resize(batch)
        bands = []
        for rows in _split_into_tiles(row_count):
            tiles = (self._crop(batch, rows, part) for part in _split_into_tiles(column_count))
            bands.append(torch.cat([self._compute_cells(tile) for tile in tiles], 2))
        return torch.cat(bands, 1)

    def _crop(self, batch: Tensor, rows: range, columns: range) -> Tensor:
        """Return the pixels of these cells and a margin, with reflection at the image's edges."""
        margin = self._margin * self.sift.step
        for dim, cells in ((2, rows), (3, columns)):
            start, end = cells.start * self._cell_size, cells.stop * self._cell_size
            period = 2 * batch.shape[dim]
            indices = torch.arange(start - margin, end + margin, device=batch.device) % period
            batch = batch.index_select(dim, indices.minimum(period - 1 - indices))
        return batch

    def _compute_descriptors(self, tile: Tensor) -> list[Tensor]:
        """Return each bin size's descriptors [B, h, w, 128] at the points of `tile`."""
        step, shapes = self.sift.step, self.sift.get_layout(tile).shapes
        height, width = (length // step - 2 * self._margin for length in tile.shape[2:])
        scales, maps = self.sift.iterate_descriptors(PaddedBatch.from_batch(tile)), []
        for size, shape, x in zip(self.sift.bin_sizes, shapes, scales, strict=True):
            first = self._margin - (BINS - 1) * size // (2 * step)  # nearest to the first point
            maps.append(x.unflatten(1, shape)[:, first : first + height, first : first + width])
        return maps

    def _compute_cells(self, tile: Tensor) -> Tensor:
        words = self.words.float()
        bias = -0.5 * words.square().sum(1)  # a score is a constant minus half the squared distance
        scores = [F.linear(x, words, bias) for x in self._compute_descriptors(tile)]
        votes = torch.stack([(_SHARPNESS * x).softmax(3) for x in scores]).mean(0)
        distances = torch.stack([-x.amax(3) for x in scores], 3)
        histograms = sqrt_with_finite_gradient_(_group_by_cell(votes).mean((2, 4)), _SQRT_EPSILON)
        extremes = _group_by_cell(torch.cat([distances, self._compute_tones(tile)], 3)).amax((2, 4))
        return torch.cat([histograms, extremes], 3)

    def _compute_tones(self, tile: Tensor) -> Tensor:
        """Return the surround's brightness and contrast, and each spot's signed differences."""
        gray = to_grayscale(tile)[:, None]
        dy, dx = F.pad(gray.diff(dim=2), (0, 0, 0, 1)), F.pad(gray.diff(dim=3), (0, 1))
        brightness = F.avg_pool2d(gray, self.sift.step)
        contrast = F.avg_pool2d(dy.abs() + dx.abs(), self.sift.step)
        points, means = torch.cat([brightness, (contrast + _CONTRAST_FLOOR).log()], 1), []
        for size in (_SURROUND_SIZE, *_SPOT_SIZES):
            trim = self._margin - size // 2
            means.append(F.avg_pool2d(points[..., trim:-trim, trim:-trim], size, 1))
        spots = torch.cat([spot - means[0] for spot in means[1:]], 1)
        return torch.cat([means[0], spots, -spots], 1).permute(0, 2, 3, 1)


def _split_into_tiles(count: int) -> list[range]:
    return [range(start, min(start + _TILE_CELLS, count)) for start in range(0, count, _TILE_CELLS)]


def _group_by_cell(points: Tensor) -> Tensor:
    """Reshape [B, h, w, F] to [B, rows, POINTS_PER_SIDE, columns, POINTS_PER_SIDE, F]."""
    return torch.unflatten(points.unflatten(2, (-1, POINTS_PER_SIDE)), 1, (-1, POINTS_PER_SIDE))
