"""Fisher vectors of dense SIFT or color descriptors, in a spatial pyramid."""

from collections.abc import Iterator
from typing import Annotated, Literal, override

import torch
from msgspec import Meta
from torch import Tensor

from salnet.features.base import FeatureExtractor
from salnet.features.dense import sift
from salnet.features.dense.padded import Images, PaddedBatch, iterate_padded_batches
from salnet.features.dense.pyramid import LevelChoice, Pyramid
from salnet.features.dense.sift import BinSizes, DenseColor, DenseSettings, DenseSift
from salnet.features.fisher.mixture import GaussianMixture
from salnet.features.training_images import TrainingImages
from salnet.features.whitening import compute_mean_and_covariance, compute_whitening
from salnet.kernels.dense_sift import LENGTH
from salnet.utils.devices import has_fast_bfloat16

_SAMPLES_PER_GAUSSIAN = 500
_COUNT_MULTIPLE = 64  # of a tile's points, since oneDNN caches a kernel for each shape
_GROUP_POINTS = 4096  # small tiles are batched up to this, to amortize the calls
_POSITION_SCALE = 12**0.5  # gives a uniform fraction unit variance
Components = Annotated[int, Meta(ge=1, le=LENGTH)]
Gaussians = Annotated[int, Meta(ge=2, le=4096, multiple_of=2)]
ContrastFloor = Annotated[float, Meta(ge=0, le=1)]
Descriptor = Literal["sift", "colour"]


class FisherSettings(DenseSettings, frozen=True, tag="fisher"):
    """Fisher vectors of dense descriptors. `DenseSettings` has the other keys.

    Args:
        descriptor: "sift", or "colour" for soft histograms over the corners of the RGB cube.
        components: principal components per descriptor. Its position adds two dimensions.
        gaussians: the size of the mixture, an even number.
        levels: the highest pyramid level, or a list. Level l has 2^(l-1) cells per side.
        equalise: give every Gaussian's block of a vector the same norm.
        contrast_floor: added to each SIFT gradient bin, for pixel values from 0 to 1.

    Example:
        >>> FisherSettings(gaussians=64).components
        78
    """

    descriptor: Descriptor = "sift"
    components: Components = 78
    gaussians: Gaussians = 256
    levels: LevelChoice = 2
    equalise: bool = True
    contrast_floor: ContrastFloor = 0.001


class ColourSettings(FisherSettings, frozen=True, tag="colour"):
    """`FisherSettings` with defaults for color descriptors.

    Example:
        >>> ColourSettings().descriptor
        'colour'
    """

    descriptor: Descriptor = "colour"
    bin_sizes: BinSizes = (2, 4, 8)
    components: Components = 30
    gaussians: Gaussians = 64
    contrast_floor: ContrastFloor = 0.0


class LayoutSettings(FisherSettings, frozen=True, tag="layout"):
    """`FisherSettings` with defaults for objects that fill the image.

    Example:
        >>> LayoutSettings().levels
        (3,)
    """

    bin_sizes: BinSizes = (4, 6, 8, 12, 16)
    components: Components = 46
    gaussians: Gaussians = 64
    contrast_floor: ContrastFloor = 0.003
    levels: LevelChoice = (3,)


class FisherVectors(FeatureExtractor):
    """Encodes points: each descriptor's principal components, followed by its y and x."""

    settings: FisherSettings
    centre: Tensor  # [128]
    axes: Tensor  # [128, components]
    signs: Tensor  # [components + 2]: the effect of a horizontal flip on a point

    def __init__(self, settings: FisherSettings) -> None:
        super().__init__()
        self.settings, self.max_side, length = settings, settings.max_side, settings.components + 2
        self.descriptor = (DenseSift if settings.descriptor == "sift" else DenseColor)(
            settings.step, settings.bin_sizes, settings.root_sift, settings.contrast_floor
        )
        self.pyramid = Pyramid(settings.levels, settings.overlap)
        self.mixture = GaussianMixture(settings.gaussians, length)
        mirror = self._mirror if settings.mirror else None
        self.levels = self.pyramid.create_levels(2 * settings.gaussians * length, "fisher", mirror)
        self.register_buffer("centre", torch.zeros(LENGTH))
        self.register_buffer("axes", torch.zeros(LENGTH, settings.components))
        self.register_buffer("signs", torch.ones(length))

    @property
    def _fast_dtype(self) -> torch.dtype:
        return torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        count = self.settings.gaussians
        descriptors, positions, _ = sift.sample_descriptors(
            self, self.descriptor, images, "gaussians", count, _SAMPLES_PER_GAUSSIAN
        )
        self.load_state_dict(images.compute_once(lambda: self._learn(descriptors, positions, seed)))

    @override
    def get_precision_key(self) -> str:
        return f"{self.device.type} {self._fast_dtype}"

    @override
    def forward(self, images: Images) -> list[Tensor]:
        batches = [self.compute_cells(x) for x in iterate_padded_batches(images, self.device)]
        return [torch.cat(cells) for cells in zip(*batches, strict=True)]

    def compute_cells(self, batch: PaddedBatch) -> list[Tensor]:
        """Return each level's cells [B, G, F] for `batch`."""
        dtype = torch.float32 if batch.pixels.is_floating_point() else self._fast_dtype
        layout = self.descriptor.get_layout(batch.pixels)
        counts = [rows * columns for rows, columns in layout.shapes if rows * columns] or [0]
        tiles = self.pyramid.assign_tiles(layout, batch.sizes)
        positions = layout.compute_positions(batch.sizes).split(counts, 1)
        scales = zip(self.descriptor.iterate_descriptors(batch), positions, strict=True)
        points = (self._project(descriptors, yx, dtype) for descriptors, yx in scales)
        if sift.is_single_cpu_image(batch.pixels) and not batch.has_padding:
            parts = zip((x[0] for x in points), tiles[0].split(counts), strict=True)
            moments = self.mixture.compute_sparse_moments(parts, self.pyramid.tile_count, dtype)
        else:
            groups = self._group_by_tile(torch.cat(list(points), 1), tiles, batch.pixels)
            moments = self.mixture.compute_moments(groups, dtype)
        sums = [x.unflatten(2, moments.shape[2:]) for x in self.pyramid.pool(moments.flatten(2))]
        return [self.mixture.compute_fisher_vectors(x, self.settings.equalise) for x in sums]

    def _learn(self, descriptors: Tensor, positions: Tensor, seed: int) -> dict[str, Tensor]:
        descriptors, positions = descriptors.to(self.device), positions.to(self.device)
        mirror = self.descriptor.mirror if self.settings.mirror else torch.clone
        center, covariance = compute_mean_and_covariance(descriptors, mirror)
        axes = compute_whitening(covariance, floor=1e-4)[:, -self.settings.components :]
        self.centre.copy_(center)
        self.axes.copy_(axes)
        points = self._project(descriptors, positions, torch.float32)
        if self.settings.mirror:  # the covariance is flip-invariant, so each axis is even or odd
            parity = torch.where((mirror(axes.T) * axes.T).sum(1) < 0, -1.0, 1.0)
            self.signs.copy_(torch.cat([parity, parity.new_tensor([1, -1])]))
            points = sift.canonicalize_mirror(points, points * self.signs)
        self.mixture.fit(points, seed, self.signs if self.settings.mirror else None)
        return {name: value.cpu() for name, value in self.state_dict().items()}

    def _project(self, descriptors: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        components = (descriptors - self.centre).to(dtype) @ self.axes.to(dtype)
        positions = ((positions - 0.5) * _POSITION_SCALE).to(dtype)
        return torch.cat([components, positions.expand(*components.shape[:-1], 2)], -1)

    def _group_by_tile(
        self, points: Tensor, tiles: Tensor, pixels: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the points [B, t, n, F] of t tiles at a time, and their validity mask."""
        batch_size, point_count, _ = points.shape
        counts = tiles.new_zeros(len(tiles), self.pyramid.tile_count + 1)
        counts = counts.scatter_add(1, tiles, torch.ones_like(tiles))[:, :-1]
        if pixels.is_floating_point():  # a trace cannot read `counts`, so it uses an upper bound
            step, scale_count = self.settings.step, len(self.settings.bin_sizes)
            bounds = self.pyramid.compute_max_counts(pixels.shape[2], pixels.shape[3], step)
            max_counts = [min(bound * scale_count, point_count) for bound in bounds]
            order = tiles.argsort()
        else:
            max_counts, order = counts.amax(0).tolist(), tiles.to(torch.int16).argsort(stable=True)
        image_starts = point_count * torch.arange(batch_size, device=points.device)[:, None]
        tile_starts = counts.cumsum(1) - counts
        group_size = max(1, _GROUP_POINTS // max(_COUNT_MULTIPLE, *max_counts))
        for first in range(0, len(max_counts), group_size):
            group = slice(first, first + group_size)
            length = max(max_counts[group])
            offsets = torch.arange(length + -length % _COUNT_MULTIPLE, device=points.device)
            ranks = (tile_starts[:, group, None] + offsets).clamp(max=point_count - 1)
            rows = order.gather(1, ranks.flatten(1)) + image_starts
            gathered = points.flatten(0, 1).index_select(0, rows.flatten())
            mask = offsets < counts[:, group, None]
            yield gathered.unflatten(0, (batch_size, *ranks.shape[1:])), mask

    def _mirror(self, vectors: Tensor) -> Tensor:
        signs = torch.stack([self.signs, torch.ones_like(self.signs)]).to(vectors)
        return (torch.unflatten(vectors, -1, (-1, *signs.shape)).flip(-3) * signs).flatten(-3)
