"""The `FeatureExtractor` contract: image tensors in, `Cells` out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import msgspec
import torch
from torch import Tensor, nn

from salnet.data.images.bit_depth import PixelScale
from salnet.data.images.loading import DecodedImage, Source, compute_resized_size, load_input
from salnet.data.images.roi import WHOLE_IMAGE, Roi
from salnet.features.cells import Cells, Level, Levels, Size
from salnet.features.grid import Grid
from salnet.features.training_images import TrainingImages
from salnet.utils.settings import Config, KindSettings

type Encoder = Callable[[Sequence[Tensor]], list[Tensor]]


class FeatureSettings(KindSettings, frozen=True):
    """Base class of the `features.*` settings."""


class FeatureMap(NamedTuple):
    """Features at every position of an image, from which NBNN samples fixations."""

    values: Tensor  # [h, w, F]
    rarity: Tensor  # [h, w]: -log P(values), up to a constant

    @classmethod
    def from_gaussian_model(cls, values: Tensor) -> Self:
        """Measure rarity under an isotropic Gaussian fitted to `values` [h, w, F]."""
        squares = (values - values.mean((0, 1))).square()
        return cls(values, 0.5 * squares.sum(2) / squares.mean().clamp(min=1e-12))


class FeatureExtractor(nn.Module):
    """Maps images to one or more levels of cells (patch features).

    A subclass takes its settings, sets `settings`, `levels` and `max_side`, and implements `fit`
    and `forward`. The other members have defaults.
    """

    learns_from_images: ClassVar[bool] = True  # False for pretrained weights
    settings: FeatureSettings
    levels: list[Level]
    max_side: int  # images are decoded at no more than this
    fixed_grid = True  # whether every image has the grids of `levels`
    supports_dynamic_size = False  # whether one traced graph serves every image size
    map_features = 0  # F of `compute_feature_map`, which only the kinds that NBNN supports have
    pixel_scale: PixelScale | None = None  # of images deeper than 8 bits, fitted in training
    typical_size: Size | None = None  # the training images' median height and width
    roi: Roi = WHOLE_IMAGE  # `forward` receives its crop, and grids span that crop

    def fit(self, images: TrainingImages, seed: int) -> None:
        """Fill the module's state, such as a codebook or pretrained weights.

        Args:
            images: the training images.
            seed: for every random choice.
        """
        raise NotImplementedError

    def forward(self, images: Sequence[Tensor] | Tensor) -> list[Tensor]:
        """Compute the cells of a batch.

        Args:
            images: B images [1 or 3, H, W] of any sizes, from 0 to 255. uint8 may take a fast
                path. Floating-point input must pass gradients, and be traceable.

        Returns:
            [B, G, F] for each level, padded with zeros.
        """
        raise NotImplementedError

    def create_encoder(self) -> Encoder:
        """Return `forward` for uint8 images. It need not follow later changes to the weights."""
        return self

    @property
    def device(self) -> torch.device:
        """The device of the module's buffers."""
        return next(self.buffers(), torch.empty(0)).device

    def set_roi(self, roi: Roi) -> None:
        """Set the region of interest of this extractor, and of those that it contains."""
        for module in self.modules():
            if isinstance(module, FeatureExtractor):
                module.roi = roi

    def load_image(self, source: Source) -> DecodedImage:
        """Decode the region of interest of `source` to the uint8 pixels that `forward` takes."""
        return load_input(source, self.roi, self.max_side, self.pixel_scale)

    def compute_decoded_size(self, size: Size) -> Size:
        """Return the size of the pixels from `load_image`, for an image of the original `size`."""
        return compute_resized_size(*self.roi.compute_crop_size(size), self.max_side)

    def get_grids(self, size: Size) -> list[Grid]:
        """Return each level's grid for a decoded image of `size` (height, width)."""
        return [level.grid for level in self.levels]

    def list_scales(self, size: Size) -> Sequence[FeatureSettings]:
        """Return the settings to try on images of `size`, coarse to fine, each at a fixed scale."""
        return [self.settings]

    def compute_scale(self, size: Size) -> float:
        """Return the factor by which the sides of an image of `size` are resized."""
        return compute_resized_size(*size, self.max_side)[0] / size[0]

    def attach_geometry(
        self, features: Sequence[Tensor], sizes: list[Size], thumbnails: Tensor | None = None
    ) -> Levels:
        """Wrap the output of `forward` as `Cells`, for images of the original `sizes`."""
        image_grids = [self.get_grids(self.compute_decoded_size(size)) for size in sizes]
        levels = {}
        for index, level in enumerate(self.levels):
            level_grids = [grids[index] for grids in image_grids]
            max_cells = max([grid.cell_count for grid in level_grids])
            level_features = features[index][:, :max_cells]
            levels[level.name] = Cells(level_features, level_grids, sizes, thumbnails)
        return levels

    def list_external_files(self) -> list[Path]:
        """Return the files, other than training images, that `fit` reads."""
        return []

    def get_precision_key(self) -> str:
        """Return the hardware properties that change the result, for the cache key."""
        return self.device.type

    def get_config(self) -> Config:
        """Return the settings from which `build_extractor` rebuilds this extractor."""
        config: Config = msgspec.to_builtins(self.settings)
        return config

    def fit_map(self, images: TrainingImages, seed: int) -> None:
        """Fit as much state as `compute_feature_map` needs."""
        self.fit(images, seed)

    def compute_feature_map(self, pixels: Tensor, scale: float = 1) -> FeatureMap:
        """Compute dense features of one image [1 or 3, H, W], enlarged by `scale`."""
        raise NotImplementedError

    def compute_feature_maps(self, batch: Tensor, scale: float = 1) -> FeatureMap:
        """Stack `compute_feature_map` over a batch [B, 1 or 3, H, W]."""
        maps = [self.compute_feature_map(pixels, scale) for pixels in batch]
        return FeatureMap(*map(torch.stack, zip(*maps, strict=True)))
