"""The feature map of a pretrained network."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self, override

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from salnet.data.images.loading import compute_resized_size
from salnet.features.backbone.network import build_network, create_network, list_stages
from salnet.features.backbone.precision import get_inference_network, select_precision
from salnet.features.backbone.settings import MAX_CELLS, BackboneSettings
from salnet.features.backbone.tiles import Tile, list_tiles
from salnet.features.base import Encoder, FeatureExtractor, FeatureMap
from salnet.features.batching import map_by_shape, transfer_by_shape
from salnet.features.cells import Level, Size
from salnet.features.grid import Grid
from salnet.features.resizing import list_finer_counts
from salnet.features.training_images import TrainingImages
from salnet.kernels.dispatch import QuantizedCache, is_tracing
from salnet.utils.devices import parallel_map
from salnet.utils.errors import SalnetError
from salnet.utils.imports import isolate_imports
from salnet.utils.settings import Config

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_MIN_AREA = 336**2  # smaller images are enlarged to this
_GPU_BATCH_CELLS = 64 * 576


class Backbone(FeatureExtractor):
    """A timm network's feature map, and its class token or else the map's mean.

    uint8 images run in reduced precision where that is faster. Floating images run in float32 and
    pass gradients. The network stays in eval mode, so that cells never depend on the batch.
    """

    learns_from_images = False
    settings: BackboneSettings
    mean: Tensor
    std: Tensor

    def __init__(self, settings: BackboneSettings) -> None:
        super().__init__()
        self.network, spec = build_network(settings)
        self.settings, self.spec, self._max_cells = settings, spec, settings.cells or 576
        self.fixed_grid = self.supports_dynamic_size = settings.size is not None
        self.map_features = spec.map_features
        self._inference_cache = QuantizedCache[nn.Module]()
        for name in ("mean", "std"):
            values = torch.tensor(self.network.pretrained_cfg[name])
            self.register_buffer(name, 255 * values.view(3, 1, 1))
        side_cells = spec.axis.cells if self.fixed_grid else round(self._max_cells**0.5)
        # Twice the side keeps enough pixels at any aspect ratio: `load_image` spares panoramas.
        self.max_side = 2 * (settings.size or spec.count_pixels(side_cells + 1))
        grid, by_channel = spec.compute_grid((side_cells, side_cells)), spec.readout.layer_count > 1
        map_level = partial(Level, standardize=True, movable=True, by_channel=by_channel)
        self.levels = [
            Level("whole", Grid.from_count(1), spec.pooled_features, "whole", standardize=True),
            map_level("map", grid, spec.map_features, "map"),
        ][0 if settings.class_token else 1 :]

    @override
    def get_grids(self, size: Size) -> list[Grid]:
        grid = self.spec.compute_grid(self._compute_map_shape(*size))
        return [level.grid for level in self.levels[:-1]] + [grid]

    @override
    def list_scales(self, size: Size) -> list[BackboneSettings]:
        if self.fixed_grid or self.settings.cells:
            return [self.settings]
        native_cells = min(MAX_CELLS, math.ceil(size[0] * size[1] / self.spec.axis.stride**2))
        counts = [self._max_cells, *list_finer_counts(self._max_cells, native_cells)]
        return [replace(self.settings, cells=count) for count in counts]

    @override
    def compute_scale(self, size: Size) -> float:
        shape = self._compute_map_shape(*compute_resized_size(*size, self.max_side))
        return math.sqrt(math.prod(map(self.spec.count_pixels, shape)) / math.prod(size))

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        with isolate_imports():
            from huggingface_hub import try_to_load_from_cache

        name, layers = self.settings.name, self.settings.layers
        _, dropped = list_stages(self.network, layers)
        if dropped and layers != BackboneSettings().layers:
            raise SalnetError(
                f"features.layers={list(layers)}: {name} has no map with the deepest one's stride "
                f"at the depths {dropped}. Remove them."
            )
        source: dict[str, object] = {"pretrained": True}
        files: list[object] = list(self.list_external_files())
        if not files and (hub_id := self.network.pretrained_cfg.get("hf_hub_id")):
            files = [try_to_load_from_cache(hub_id.rstrip("/"), _WEIGHT_FILES[0])]  # no request
        if files and isinstance(files[0], str | Path):
            source["pretrained_cfg_overlay"] = {"file": str(files[0]), "custom_load": False}
        try:
            pretrained = create_network(name, self.spec.options, **source)
        except Exception as error:  # the hub's client and the file readers share no base class
            reason = str(error).partition("\n")[0]
            raise SalnetError(
                f"Cannot load the weights of {name}: {reason}\nWithout access to huggingface.co, "
                "set features.weights to a directory with that network's model.safetensors."
            ) from error
        self.network.load_state_dict(pretrained.state_dict())

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.eval()
        return self

    @override
    def forward(self, images: Sequence[Tensor] | Tensor) -> list[Tensor]:
        if isinstance(images, Tensor) and images.is_floating_point():
            return self._compute_levels(self.network, self.mean.dtype, [images])  # any B, if traced
        if any(image.is_floating_point() for image in images):
            return self._compute_levels(self.network, self.mean.dtype, [x[None] for x in images])
        return self.create_encoder()(list(images))

    @override
    def create_encoder(self) -> Encoder:
        precision = select_precision(self.network)
        network = get_inference_network(self.network, precision, self._inference_cache)
        dtype = torch.bfloat16 if precision == "bfloat16" else self.mean.dtype
        compute = torch.no_grad()(partial(self._compute_levels, network, dtype))
        return lambda images: compute([image[None] for image in images])

    @override
    def compute_feature_map(self, pixels: Tensor, scale: float = 1) -> FeatureMap:
        """Ignore `scale`, since the settings fix the resolution."""
        cells = self([pixels])[-1][0].unflatten(0, self._compute_map_shape(*pixels.shape[1:]))
        return FeatureMap.from_gaussian_model(cells)

    @override
    def get_precision_key(self) -> str:
        return f"{self.device.type} {select_precision(self.network)}"

    @override
    def get_config(self) -> Config:
        return {**super().get_config(), "weights": None}  # the model file contains them

    @override
    def list_external_files(self) -> list[Path]:
        if self.settings.weights is None:
            return []
        path = Path(self.settings.weights).expanduser()
        for file in [path] + [path / name for name in _WEIGHT_FILES]:
            if file.is_file():
                return [file]
        raise SalnetError(f"features.weights: {path} has no {' or '.join(_WEIGHT_FILES)}.")

    def _compute_map_shape(self, height: int, width: int) -> Size:
        if self.fixed_grid:
            return self.spec.axis.cells, self.spec.axis.cells
        # torch.compile then specializes on the size. A symbolic tiling takes minutes to compile.
        height, width = operator.index(height), operator.index(width)
        area = max(height * width, _MIN_AREA, self.spec.size**2)
        cells = min(self._max_cells, area / self.spec.axis.stride**2)
        rows, columns = math.sqrt(cells * height / width), math.sqrt(cells * width / height)
        return max(2, round(min(rows, cells / 2))), max(2, round(min(columns, cells / 2)))

    def _compute_levels(
        self, network: nn.Module, dtype: torch.dtype, batches: list[Tensor]
    ) -> list[Tensor]:
        inputs = transfer_by_shape(batches, self.device, self._resize_batch)
        max_cells = max([math.prod(self._compute_map_shape(*x.shape[2:])) for x in batches])
        max_pixels = _GPU_BATCH_CELLS * round(self.spec.axis.stride) ** 2
        read = partial(self._read_images, network, dtype, max_cells)
        levels = map_by_shape(read, inputs, max_pixels)
        # Convolutional activations are unbounded, and cells are cached in float16.
        return [
            cells.to(self.mean.dtype).clamp_(-6e4, 6e4) for cells in levels[-len(self.levels) :]
        ]

    def _resize_batch(self, batch: Tensor) -> Tensor:
        size = list(map(self.spec.count_pixels, self._compute_map_shape(*batch.shape[2:])))
        resized = F.interpolate(batch.to(self.mean.dtype), size, mode="bicubic", antialias=True)
        return resized.expand(-1, 3, -1, -1)

    def _read_images(
        self, network: nn.Module, dtype: torch.dtype, max_cells: int, pixels: Tensor
    ) -> list[Tensor]:
        """Return the pooled features [B, 1, E] and the padded cells [B, `max_cells`, F]."""
        pixels = (pixels - self.mean).div_(self.std).to(dtype)
        spec, (height, width) = self.spec, pixels.shape[2:]
        shape = spec.count_cells(operator.index(height)), spec.count_cells(operator.index(width))
        inside = self.roi.compute_cell_mask(shape)
        if tiles := list_tiles(shape, None if spec.dynamic_size else spec.axis.cells, self.device):
            tiles = [t for t in tiles if inside is None or inside[t.rows, t.columns].any()]
            cells = self.mean.new_zeros(pixels.shape[0], *shape, spec.map_features)
            pooled = self._blend_tiles(network, pixels, tiles, cells)
        else:
            pooled, cells = spec.read_tile(network, pixels, shape)
        if inside is not None:  # the mean is never a peak, and leaves average pooling unchanged
            mask = torch.from_numpy(inside).to(self.device, non_blocking=True)[..., None]
            total = (cells.to(self.mean.dtype) * mask).sum((1, 2), keepdim=True)
            cells = cells.where(mask, total / mask.sum())
        return [pooled, F.pad(cells.flatten(1, 2), (0, 0, 0, max_cells - shape[0] * shape[1]))]

    def _blend_tiles(
        self, network: nn.Module, pixels: Tensor, tiles: list[Tile], out: Tensor
    ) -> Tensor:
        """Add the weighted `tiles` to `out` [B, h, w, F], and return their mean pooled feature."""
        # A CPU is as fast on single tiles. A GPU needs batches, and a trace unrolls every pass.
        tile_cells = tiles[0].weights.numel() * (1 if is_tracing() else len(pixels))
        size = 1 if out.is_cpu and not is_tracing() else max(1, _GPU_BATCH_CELLS // tile_cells)
        groups = [tiles[start : start + size] for start in range(0, len(tiles), size)]
        read = partial(self._read_tiles, network, pixels)
        in_threads = out.is_cpu and network is not self.network
        results = parallel_map(torch.no_grad()(read), groups) if in_threads else map(read, groups)
        pooled_parts = []
        for group, (pooled, cells) in zip(groups, results, strict=True):
            pooled_parts.append(pooled)
            for tile, tile_map in zip(group, cells.unbind(), strict=True):
                out[:, tile.rows, tile.columns] += tile.weights[..., None] * tile_map
        return torch.cat(pooled_parts).to(out.dtype).mean(0)

    def _read_tiles(self, network: nn.Module, pixels: Tensor, tiles: list[Tile]) -> list[Tensor]:
        """Return the pooled features [T, B, 1, E] and the maps [T, B, h, w, F] of `tiles`."""
        rows, columns = tiles[0].weights.shape
        height, width = self.spec.count_pixels(rows), self.spec.count_pixels(columns)
        stride, crops = self.spec.axis.stride, []
        for tile in tiles:
            top, left = round(tile.rows.start * stride), round(tile.columns.start * stride)
            crops.append(pixels[..., top : top + height, left : left + width])
        outputs = self.spec.read_tile(network, torch.cat(crops), (rows, columns))
        return [output.unflatten(0, (len(tiles), -1)) for output in outputs]
