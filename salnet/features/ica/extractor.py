"""Responses of filters learned from natural image statistics (Kanan and Cottrell, CVPR 2010)."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, override

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_linear_rgb
from kornia.filters import gaussian_blur2d
from msgspec import Meta
from torch import Tensor

from salnet.data.labels.directories import find_images
from salnet.features.base import FeatureExtractor, FeatureMap, FeatureSettings
from salnet.features.batching import map_by_shape
from salnet.features.cells import Size
from salnet.features.dense.padded import Images, iterate_batches
from salnet.features.dense.pyramid import LevelChoice, Pyramid
from salnet.features.gradients import apply_straight_through, sqrt_with_finite_gradient_
from salnet.features.ica.natural_statistics import fit_filters, fit_generalized_gaussian
from salnet.features.training_images import TrainingImages
from salnet.utils.devices import has_fast_bfloat16
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config, Count

_RGB_TO_LMS = [0.4064, 0.56517, 0.02843, 0.055721, 0.950009, -0.00573, 0.021621, 0.118497, 0.859882]
_COMPRESSION = 200  # a cone's response is ln(1 + 200 x) / ln 201
_PATCH_COUNT = 50_000
_MAX_ASPECT_RATIO = 4  # longer images are squeezed, which bounds the work
_CONTRAST_FLOOR = 0.3  # of a typical response; lower contrast is not amplified
_TABLE_SIZE, _TABLE_RANGE = 2048, 6.0  # tables are uniform in sqrt(response / mean response)


class IcaSettings(FeatureSettings, frozen=True, tag="ica"):
    """Responses of filters learned from image patches by independent component analysis.

    Args:
        filters: the number of filters.
        filter_size: in pixels.
        filter_images: a directory of photographs to learn from. None uses the training images.
        side: the length to which the shorter side is resized.
        stride: pixels between responses.
        lms: use log-compressed cone responses, rather than RGB.
        blur: smooth the image before resizing it.
        pad: compute responses up to the image's edge.
        normalise: divide responses by the local contrast, by each map's maximum, or by nothing.
        levels: of the spatial pyramid for an SVM: 1 to this, or a list.

    Example:
        >>> IcaSettings(filters=64).filter_size
        16
    """

    filters: Annotated[int, Meta(ge=2, le=1024)] = 128
    filter_size: Annotated[int, Meta(ge=2, le=48)] = 16
    filter_images: str | None = None
    side: Annotated[int, Meta(ge=32, le=1024)] = 128
    stride: Count = 2
    lms: bool = True
    blur: bool = False
    pad: bool = True
    normalise: Literal["contrast", "maximum", "none"] = "contrast"
    levels: LevelChoice = (3, 4)


class IcaResponses(FeatureExtractor):
    """Maps each response a to g = P(1 / theta, u), where u = (a / sigma)^theta.

    NBNN reads the map of g, whose rarity is the sum of u. An SVM reads its means in a pyramid.
    """

    settings: IcaSettings
    filters: Tensor  # [d, 3, size, size]
    to_lms: Tensor  # [3, 3]
    channel_means: Tensor  # [3, 1, 1]
    theta: Tensor  # [d]
    sigma: Tensor  # [d]
    table_scale: Tensor  # [d]
    tables: Tensor  # [2, d x table size]: u and g

    def __init__(self, settings: IcaSettings) -> None:
        super().__init__()
        count, size = settings.filters, settings.filter_size
        if count >= 3 * size**2 or size > settings.side // 2:
            raise SalnetError(
                f"features.filter_size={size} must be at most half of features.side, and "
                f"3 x filter_size^2 must exceed features.filters={count}."
            )
        self.settings, self.max_side = settings, _MAX_ASPECT_RATIO * settings.side
        self.map_features = count
        levels = Pyramid(settings.levels, overlap=True).create_levels(count, "ica", None)
        self.levels = [replace(level, standardize=True) for level in levels]
        self.register_buffer("filters", torch.zeros(count, 3, size, size))
        self.register_buffer("to_lms", torch.tensor(_RGB_TO_LMS).view(3, 3), persistent=False)
        self.register_buffer("channel_means", torch.zeros(3, 1, 1))
        for name in ("theta", "sigma", "table_scale"):
            self.register_buffer(name, torch.ones(count))
        self.register_buffer("tables", torch.zeros(2, count * _TABLE_SIZE))

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        if self.settings.filter_images is not None:
            images = images.from_directory(Path(self.settings.filter_images).expanduser())
        patches = images.sample_rows(self._sample_patches, _PATCH_COUNT, self.max_side)
        patch_means = patches.view(len(patches), 3, -1).mean(2)
        self.channel_means.copy_(patch_means.double().mean(0).view(3, 1, 1))
        filters = images.compute_once(
            lambda: fit_filters(patches.to(self.device), self.settings.filters, seed).cpu()
        )
        self.filters.copy_(filters.view_as(self.filters))
        responses = images.sample_rows(self._sample_responses, _PATCH_COUNT, self.max_side)
        theta, sigma = fit_generalized_gaussian(responses)
        mean = responses.double().mean(0).float().clamp(min=1e-12)
        scale = (_TABLE_SIZE / _TABLE_RANGE) ** 2 / mean
        table_inputs = (torch.arange(_TABLE_SIZE) + 0.5) ** 2 / scale[:, None]
        u = (table_inputs / sigma[:, None]) ** theta[:, None]
        self.tables = torch.stack([u, torch.special.gammainc(1 / theta[:, None], u)]).flatten(1)
        self.theta, self.sigma, self.table_scale = theta, sigma, scale
        self.to(self.filters.device)

    @override
    def forward(self, images: Images) -> list[Tensor]:
        return map_by_shape(self._compute_cells, iterate_batches(images, self.device))

    @override
    def compute_feature_maps(self, batch: Tensor, scale: float = 1) -> FeatureMap:
        u, g = self._apply_tables(self.tables, batch, scale)
        return FeatureMap(g, u.sum(3))

    @override
    def compute_scale(self, size: Size) -> float:
        return self.settings.side / min(size)

    @override
    def get_precision_key(self) -> str:
        return f"{self.device.type} {has_fast_bfloat16(self.device)}"

    @override
    def get_config(self) -> Config:
        return {**super().get_config(), "filter_images": None}  # the filters are in the model file

    @override
    def list_external_files(self) -> list[Path]:
        directory = self.settings.filter_images
        return [] if directory is None else find_images(Path(directory).expanduser())

    def preprocess_images(self, batch: Tensor, scale: float = 1) -> Tensor:
        """Return `batch` [B, 1 or 3, H, W] as resized cone responses [B, 3, h, w] in [0, 1]."""
        images = (batch.to(self.device, non_blocking=True) / 255).clamp(0, 1).expand(-1, 3, -1, -1)
        if self.settings.blur:
            images = gaussian_blur2d(images, 5, (1.0, 1.0), "replicate")
        if self.settings.lms:
            linear = rgb_to_linear_rgb(images)
            images = (self.to_lms @ linear.flatten(2)).view_as(linear).clamp_(0, 1)
        shape = batch.shape[2:]
        ratios = [min(length / min(shape), _MAX_ASPECT_RATIO) for length in shape]
        size = [round(scale * self.settings.side * ratio) for ratio in ratios]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
        low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
        images = (images - low) / (high - low).clamp(min=0.02)  # a blank image stays blank
        if self.settings.lms:
            images = (_COMPRESSION * images).log1p() / math.log1p(_COMPRESSION)
        return images

    def _compute_responses(self, batch: Tensor, scale: float = 1) -> Tensor:
        """Return normalised absolute responses [B, h, w, d]."""
        settings, is_uint8 = self.settings, not batch.is_floating_point()
        images = self.preprocess_images(batch, scale) - self.channel_means
        if settings.pad:
            images = F.pad(images, [(settings.filter_size - settings.stride) // 2] * 4, "replicate")
        dtype = torch.bfloat16 if is_uint8 and has_fast_bfloat16(self.device) else torch.float32
        images = images.to(dtype, memory_format=torch.channels_last)
        responses = F.conv2d(images, self.filters.to(dtype), stride=settings.stride)
        responses = responses.abs_().permute(0, 2, 3, 1).float()
        if settings.normalise == "none":
            return responses
        if settings.normalise == "contrast":
            divisor = responses.norm(dim=3, keepdim=True) / settings.filters**0.5 + _CONTRAST_FLOOR
        else:
            divisor = responses.amax((1, 2), keepdim=True).clamp(min=1e-6)
        return responses.div_(divisor) if is_uint8 else responses.div(divisor)

    def _apply_tables(self, tables: Tensor, batch: Tensor, scale: float = 1) -> list[Tensor]:
        """Return each table's values [B, h, w, d], with its slope as the gradient."""
        responses = self._compute_responses(batch, scale).mul_(self.table_scale)
        positions = sqrt_with_finite_gradient_(responses, softening=1).clamp_(max=_TABLE_SIZE - 1)
        offsets = torch.arange(0, tables.shape[1], _TABLE_SIZE, device=self.device).int()
        indices, outputs = positions.int().add_(offsets).flatten(), []
        for table in tables:
            values = table.index_select(0, indices).view(positions.shape)
            if batch.is_floating_point():
                slopes = F.pad(table.view(-1, _TABLE_SIZE).diff(), (0, 1)).flatten()
                surrogate = slopes.index_select(0, indices).view(positions.shape) * positions
                values = apply_straight_through(values, surrogate)
            outputs.append(values)
        return outputs

    def _compute_cells(self, batch: Tensor) -> list[Tensor]:
        (maps,) = self._apply_tables(self.tables[1:], batch)
        stacked, cells = maps.permute(1, 2, 0, 3).flatten(2), []
        for level in self.levels:
            means = level.grid.pool_cells(stacked).unflatten(1, (-1, maps.shape[3])).transpose(0, 1)
            cells.append(F.normalize(sqrt_with_finite_gradient_(means, softening=1e-3), dim=2))
        return cells

    def _sample_patches(self, pixels: Tensor, count: int, generator: torch.Generator) -> Tensor:
        image, size = self.preprocess_images(pixels[None])[0], self.settings.filter_size
        patches = image.unfold(1, size, 1).unfold(2, size, 1).movedim(0, 2)
        return _sample_positions(patches, count, generator)

    def _sample_responses(self, pixels: Tensor, count: int, generator: torch.Generator) -> Tensor:
        return _sample_positions(self._compute_responses(pixels[None])[0], count, generator)


def _sample_positions(values: Tensor, count: int, generator: torch.Generator) -> Tensor:
    rows = torch.randint(values.shape[0], (count,), generator=generator)
    columns = torch.randint(values.shape[1], (count,), generator=generator)
    return values[rows, columns].flatten(1)
