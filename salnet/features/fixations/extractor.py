"""Fixations: whitened windows on another extractor's feature map, with their positions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.base import FeatureExtractor
from salnet.features.batching import map_by_shape, transfer_by_shape
from salnet.features.cells import Cells, Level, Levels, Size
from salnet.features.dense.padded import Images, has_floating_images
from salnet.features.fixations import windows
from salnet.features.fixations.settings import FixationSettings
from salnet.features.fixations.word_maps import ColorWords, EdgeWords
from salnet.features.grayscale import to_grayscale
from salnet.features.grid import Grid, GridAxis
from salnet.features.registry import build_extractor
from salnet.features.training_images import TrainingImages
from salnet.features.whitening import compute_whitening
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config

_SAMPLE_COUNT, _MAX_PER_IMAGE = 12_000, 500
_WORD_MAP_SIDE, _SALIENCY_SIDE = 128, 32
_MAX_ASPECT_RATIO = 4  # longer images are squeezed, which bounds the work


class _MapSpec(NamedTuple):
    prefix: str  # of its `centre` and `axes` buffers
    weight: float
    window_length: int
    component_count: int


class _PointCells(Cells):
    @property
    @override
    def boxes(self) -> Tensor:
        return self.features[..., [-1, -2, -1, -2]]  # the centre of each window


class Fixations(FeatureExtractor):
    """Gives the levels "fixations" [T, F + 2] and "sampling", a saliency map [32 x 32, 1].

    A fixation is a unit vector of its window's principal components on each map, followed by the
    window's centre as fractions y and x. Fixed Sobol `draws` make the positions repeatable.
    """

    settings: FixationSettings
    draws: Tensor  # [T, 2]

    def __init__(self, settings: FixationSettings) -> None:
        super().__init__()
        self.source = build_extractor(settings.source)
        if not self.source.map_features:
            raise SalnetError("The nbnn model needs ica, sift or backbone features.")
        self.settings, self.max_side = settings, self.source.max_side
        draws = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(settings.count)
        self.register_buffer("draws", draws)
        length = self.source.map_features * sum(count**2 for count in settings.grids)
        self._maps = [_MapSpec("", 1.0, length, min(length, settings.components))]
        self._word_maps: dict[str, EdgeWords | ColorWords] = {}
        for name, weight in (("edges", settings.edges), ("colour", settings.colour)):
            if weight:
                words = self._word_maps[name] = EdgeWords() if name == "edges" else ColorWords()
                length = words.word_count * max(settings.grids) ** 2
                count = min(length, math.ceil(words.component_fraction * settings.components))
                self._maps.append(_MapSpec(f"{name}_", weight, length, count))
        self.partners = nn.ModuleDict(self._word_maps)
        for prefix, _, length, count in self._maps:
            self.register_buffer(f"{prefix}centre", torch.zeros(length))
            self.register_buffer(f"{prefix}axes", torch.zeros(length, count))
        grid = Grid(GridAxis.from_count(1), GridAxis.from_count(settings.count))
        feature_count = sum(spec.component_count for spec in self._maps) + 2
        self.levels = [
            Level("fixations", grid, feature_count, "fixations"),
            Level("sampling", Grid.from_count(_SALIENCY_SIDE), 1, "sampling"),
        ]

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        self.source.fit_map(images, seed)
        count = min(_SAMPLE_COUNT, _MAX_PER_IMAGE * len(images.samples))
        for words in self._word_maps.values():
            sample = partial(self._sample_descriptors, words)
            rows = images.sample_rows(sample, count, self.max_side)
            words.load_state_dict(images.compute_once(partial(words.fit_state, rows, seed)))
        samples = images.sample_rows(self._sample_windows, count, self.max_side)
        parts = samples.split([spec.window_length for spec in self._maps], 1)
        for (prefix, _, _, component_count), part in zip(self._maps, parts, strict=True):
            mean, axes = images.compute_once(partial(fit_pca, part, component_count, self.device))
            self.get_buffer(f"{prefix}centre").copy_(mean)
            self.get_buffer(f"{prefix}axes").copy_(axes)

    @override
    def forward(self, images: Images) -> list[Tensor]:
        if torch.compiler.is_compiling():
            raise SalnetError(
                "An nbnn model cannot be exported or compiled, since it searches with faiss. "
                "Use `salnet predict`, or train model=saliency."
            )
        if has_floating_images(images):
            raise SalnetError(
                "An nbnn model has no gradient, so it takes no floating-point images. Pass uint8 "
                "images, or train model=saliency."
            )
        resize = partial(self._resize_images, shorter_side=self.settings.side)
        batches = transfer_by_shape([image[None] for image in images], self.device, resize)
        return map_by_shape(self._compute_levels, batches)

    @override
    def compute_scale(self, size: Size) -> float:
        return math.nan  # windows are fractions of the image, at any scale

    @override
    def get_precision_key(self) -> str:
        return self.source.get_precision_key()

    @override
    def get_config(self) -> Config:
        return {**super().get_config(), "source": self.source.get_config()}

    @override
    def attach_geometry(
        self, features: Sequence[Tensor], sizes: list[Size], thumbnails: Tensor | None = None
    ) -> Levels:
        levels = super().attach_geometry(features, sizes, thumbnails)
        return levels | {"fixations": _PointCells(**vars(levels["fixations"]))}

    def _compute_levels(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        pooled, positions, saliency = self._pool_maps(batch, self.draws)
        parts = []
        for (prefix, weight, _, _), values in zip(self._maps, pooled, strict=True):
            mean, axes = self.get_buffer(f"{prefix}centre"), self.get_buffer(f"{prefix}axes")
            parts.append(weight * F.normalize((values - mean) @ axes, dim=2))
        fixations = torch.cat([F.normalize(torch.cat(parts, 2), dim=2), positions], 2)
        return fixations, F.adaptive_avg_pool2d(saliency, _SALIENCY_SIDE).flatten(1)[..., None]

    def _pool_maps(self, batch: Tensor, draws: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return each map's unit windows [B, T, length], positions [B, T, 2], and the saliency."""
        settings, shape, saliency_maps = self.settings, (len(batch), len(draws)), []
        pooled = [draws.new_empty(*shape, spec.window_length) for spec in self._maps]
        positions, grayscale = draws.new_empty(*shape, 2), to_grayscale(batch)
        word_maps = self._word_maps.values()
        votes = [word_map(self._resize_images(batch, _WORD_MAP_SIDE)) for word_map in word_maps]
        for index, scale in enumerate(settings.scales):
            values, rarity = self.source.compute_feature_maps(batch, scale)
            saliency_maps.append(windows.compute_saliency_map(settings.sampling, rarity, grayscale))
            fraction, (height, width) = min(settings.window / scale, 1), rarity.shape[1:]
            if (inside := self.roi.compute_cell_mask((height, width))) is not None:
                saliency_maps[-1] *= torch.from_numpy(inside).to(rarity)
            size = max(1, round(fraction * min(height, width)))
            interior = saliency_maps[-1][:, size // 2 :, size // 2 :]  # windows stay inside the map
            interior = interior[:, : height - size + 1, : width - size + 1]
            slots = slice(index, None, len(settings.scales))
            corners = windows.sample_positions(interior, draws[: len(draws[slots])])
            rows, columns = (corners + size / 2).unbind(2)
            positions[:, slots] = centers = torch.stack([rows / height, columns / width], 2)
            means = windows.pool_windows(values, corners, size, settings.grids)
            pooled[0][:, slots] = means.flatten(2)
            for output, words in zip(pooled[1:], votes, strict=True):
                histograms = windows.pool_triangular(words, centers, fraction, max(settings.grids))
                output[:, slots] = histograms.flatten(2).sqrt_()  # the Hellinger kernel
        return [F.normalize(item, dim=2) for item in pooled], positions, saliency_maps[0]

    def _resize_images(self, batch: Tensor, shorter_side: int | None) -> Tensor:
        batch = batch.to(self.device, non_blocking=not self.draws.is_cpu)
        if shorter_side is None:
            return batch
        shape = batch.shape[2:]
        ratios = [min(length / min(shape), _MAX_ASPECT_RATIO) for length in shape]
        size = [shorter_side * round(8 * ratio) // 8 for ratio in ratios]
        return F.interpolate(batch.float(), size, mode="bilinear", antialias=True).round_().byte()

    def _sample_descriptors(
        self, words: EdgeWords | ColorWords, pixels: Tensor, count: int, generator: torch.Generator
    ) -> Tensor:
        batch = self._resize_images(pixels[None], _WORD_MAP_SIDE)
        rows = words.compute_descriptors(batch).flatten(0, 2)
        return rows[torch.randint(len(rows), (count,), generator=generator)]

    def _sample_windows(self, pixels: Tensor, count: int, generator: torch.Generator) -> Tensor:
        draws = torch.rand(count, 2, generator=generator).to(self.device)
        pooled, _, _ = self._pool_maps(self._resize_images(pixels[None], self.settings.side), draws)
        return torch.cat(pooled, 2)[0].half()


def fit_pca(samples: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the mean and whitening axes [F, count] of `samples` [n, F], by subspace iteration."""
    centered = samples.to(device, torch.float32, copy=True)
    mean, generator = centered.mean(0), torch.Generator().manual_seed(0)
    centered -= mean
    basis = torch.randn(len(mean), min(count + 50, len(mean)), generator=generator).to(device)
    for _ in range(3):
        basis = torch.linalg.qr(centered.T @ (centered @ basis)).Q
    projected = centered @ basis
    whitening = compute_whitening(projected.T @ projected / len(projected), floor=1e-5)
    return mean.cpu(), (basis @ whitening[:, -count:]).cpu()
