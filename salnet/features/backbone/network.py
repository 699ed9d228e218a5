"""Building any timm network, and reading cells from whatever form its output takes."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from salnet.features.backbone import dinov2
from salnet.features.backbone.geometry import GeometryTracer, MapAxis, get_axis
from salnet.features.backbone.settings import BackboneSettings
from salnet.features.cells import Size
from salnet.features.grid import Grid, GridAxis
from salnet.utils.errors import SalnetError
from salnet.utils.imports import isolate_imports

type Network = Any  # timm's models have no common base class
_PROBE_SIZE = 224  # a multiple of every common stride
_SIZE_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)  # how models refuse a size


@dataclass(frozen=True)
class Readout:
    """Selects the outputs of a network that form its cells."""

    stages: tuple[int, ...] = ()  # indices for `forward_intermediates`
    use_output: bool = True  # append the map from `forward_features`
    has_class_token: bool = False
    prefix_count: int = 0  # class and register tokens before that map

    @property
    def layer_count(self) -> int:
        """The number of maps that are concatenated."""
        return len(self.stages) + self.use_output

    def __call__(self, network: Network, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token or else the last map's mean [B, 1, E], and cells [B, G, F]."""
        output, maps = self.run_network(network, images)
        tokens = _to_tokens(network, output)
        if self.use_output:
            maps.append(tokens[:, self.prefix_count :])
        pooled = (tokens[:, :1] if self.has_class_token else maps[-1]).mean(1, keepdim=True)
        return pooled, torch.cat(maps, 2)

    def run_network(self, network: Network, images: Tensor) -> tuple[object, list[Tensor]]:
        """Return the deepest output, and each stage's map [B, G, F]."""
        if not self.stages:
            return network.forward_features(images), []
        stop_early = not self.use_output and not self.has_class_token
        options = {"stop_early": stop_early, "intermediates_only": stop_early}
        is_vit = is_plain_transformer(network)  # its tokens need no transposed copy
        layout = {"output_fmt": "NLC"} if is_vit else {}
        indices = sorted(set(self.stages))
        result = network.forward_intermediates(
            images, indices=indices, norm=True, **options, **layout
        )
        maps = [x if is_vit else x.flatten(2).mT for x in (result if stop_early else result[1])]
        maps = [maps[indices.index(stage)] for stage in self.stages]
        return maps[-1] if stop_early else result[0], maps


@dataclass(frozen=True)
class NetworkSpec:
    """The input sizes that a network accepts, and the cells that it produces."""

    options: dict[str, object]  # for `timm.create_model`
    size: int  # of a square input, in pixels
    readout: Readout
    axis: MapAxis  # of that square's map
    pooled_features: int
    map_features: int
    dynamic_size: bool = False

    def count_pixels(self, cells: int) -> int:
        """Return the input length that produces `cells` cells."""
        return self.size + round((cells - self.axis.cells) * self.axis.stride)

    def count_cells(self, pixels: int) -> int:
        """Invert `count_pixels`."""
        return self.axis.cells + round((pixels - self.size) / self.axis.stride)

    def read_tile(self, network: Network, pixels: Tensor, shape: Size) -> tuple[Tensor, Tensor]:
        """Return the pooled feature [B, 1, E] and the map [B, *shape, F] of normalized `pixels`."""
        if not self.dynamic_size:  # pad with the mean color
            pixels = F.pad(pixels, (0, self.size - pixels.shape[3], 0, self.size - pixels.shape[2]))
        pooled, cells = self.readout(network, pixels)
        padded_shape = shape if self.dynamic_size else (self.axis.cells, self.axis.cells)
        return pooled, cells.unflatten(1, padded_shape)[:, : shape[0], : shape[1]]

    def compute_grid(self, shape: Size) -> Grid:
        """Return the grid of a map with `shape` rows and columns."""
        axes = []
        for cells in shape:
            pixels = self.count_pixels(cells)
            step = self.axis.stride / pixels
            axes.append(GridAxis(cells, step, self.axis.offset / pixels, step))
        return Grid(*axes)


class _SkipInitialization(TorchFunctionMode):
    """Replaces random initialization, which dominates the time to build a network, with zeros."""

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__.endswith(("uniform_", "normal_", "erfinv_")):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))


def is_plain_transformer(network: Network) -> bool:
    """Return whether `network` is timm's `VisionTransformer` or salnet's, and not a subclass."""
    return type(network).__name__ == "VisionTransformer"


def create_network(name: str, options: dict[str, Any], **source: Any) -> Network:
    """Create the network without its classifier, with zero weights unless `source` loads some."""
    if name == dinov2.NAME and "dynamic_img_size" in options and not source:
        with _SkipInitialization():
            return dinov2.VisionTransformer().eval()
    with isolate_imports():
        import timm
    with torch.random.fork_rng([]), _SkipInitialization():
        try:
            return timm.create_model(name, num_classes=0, **options, **source).eval()
        except TypeError:  # convolutional networks have no size options
            return timm.create_model(name, num_classes=0, **source).eval()


@torch.no_grad()
def build_network(settings: BackboneSettings) -> tuple[Network, NetworkSpec]:
    """Return an uninitialized network for `settings`, and its specification."""
    name = settings.name
    if name == dinov2.NAME and settings.size is None:
        network, spec = _build_at_size(settings, 2 * dinov2.PATCH_SIZE, dynamic_size=True)
        return network, replace(spec, dynamic_size=True)
    with isolate_imports():
        import timm
    # A prefix such as hf-hub: would let a model file choose what is downloaded.
    if ":" in name or not timm.is_model(name):
        raise SalnetError(f"features.name={name} is not a timm model. See timm.list_models().")
    try:
        config: Any = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag
        raise SalnetError(f"features.name={name}: {error}") from error
    if settings.size is None:
        with suppress(*_SIZE_ERRORS):
            network, spec = _build_at_size(settings, _PROBE_SIZE, dynamic_size=True)
            columns = 2 * spec.axis.cells + 1
            strip = torch.zeros(1, 3, spec.count_pixels(2), spec.count_pixels(columns))
            if spec.readout(network, strip)[1].shape[1] == 2 * columns:
                return network, replace(spec, dynamic_size=True)
    try:
        return _build_at_size(settings, settings.size or config.input_size[-1], dynamic_size=False)
    except _SIZE_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise SalnetError(
            f"features.name={name} gives no feature map with features.size={settings.size} and "
            f"features.layers={list(settings.layers)}: {reason}\n"
            f"Its pretraining size is {config.input_size[-1]}."
        ) from error


def list_stages(network: Network, layers: tuple[float, ...]) -> tuple[list[int], list[float]]:
    """Return the stage indices for `layers`, and the depths that cannot join the deepest one."""
    if not (hasattr(network, "feature_info") and hasattr(network, "forward_intermediates")):
        return [], [depth for depth in layers if depth < 1]
    strides = [stage["reduction"] for stage in network.feature_info]
    indices = {depth: max(1, round(depth * len(strides))) - 1 for depth in layers}
    stride = strides[max(indices.values(), default=-1)]
    dropped = [depth for depth in layers if strides[indices[depth]] != stride]
    stages = sorted({indices[depth] for depth in layers if depth not in dropped})
    return stages + stages[-1:] * (len(layers) - len(set(layers))), dropped


def _build_at_size(
    settings: BackboneSettings, size: int, dynamic_size: bool, may_shrink: bool = True
) -> tuple[Network, NetworkSpec]:
    """Build the network for a square of `size`, or for the part of it that the network sees."""
    options: dict[str, object] = {"dynamic_img_size": True} if dynamic_size else {"img_size": size}
    network = create_network(settings.name, options)
    stem = getattr(getattr(network, "patch_embed", None), "proj", None)
    has_patches = isinstance(stem, nn.Conv2d) and stem.kernel_size == stem.stride
    if stem and has_patches and settings.size and not settings.crop and size % stem.stride[0]:
        stride = stem.stride[0]
        raise ValueError(f"it needs a multiple of {stride}, such as {size - size % stride}.")
    image = torch.zeros(1, 3, size, size)
    with GeometryTracer(image):
        readout, output, maps = _probe_network(network, image, settings.layers)
    axis = get_axis(maps[-1]).merge(math.isqrt(maps[-1].shape[1]))
    if may_shrink and not settings.crop and axis.extent < size:
        return _build_at_size(settings, axis.extent, dynamic_size, may_shrink=False)
    features = (_to_tokens(network, output) if readout.has_class_token else maps[-1]).shape[2]
    return network, NetworkSpec(options, size, readout, axis, features, torch.cat(maps, 2).shape[2])


def _probe_network(
    network: Network, image: Tensor, layers: tuple[float, ...]
) -> tuple[Readout, object, list[Tensor]]:
    """Return the readout for `layers`, and the output and maps that it reads from `image`."""
    stages, _ = list_stages(network, layers)
    if stages and stages[-1] < len(network.feature_info) - 1:
        readout = Readout(tuple(stages), use_output=False)
        return readout, *readout.run_network(network, image)
    readout = Readout(tuple(stages[:-1]))
    output, maps = readout.run_network(network, image)
    tokens = _to_tokens(network, output)
    # Not every family declares its extra tokens, but the map's count is a square.
    count, is_map = tokens.shape[1], isinstance(output, Tensor) and output.dim() == 4
    declared = 0 if is_map else getattr(network, "num_prefix_tokens", 0)
    prefix_count = count - math.isqrt(count - declared) ** 2
    names = [name for name, _ in network.named_parameters(recurse=False)]
    has_token = not is_map and any(name.startswith("cls_token") for name in names)
    if layers and has_token and count <= 2 and not declared:  # only class tokens, as in PiT
        readout = Readout(tuple(stages), use_output=False, has_class_token=True)
        return readout, *readout.run_network(network, image)
    if prefix_count > max(declared, has_token):
        raise ValueError("its output is not a square map")
    readout = Readout(readout.stages, True, has_token and prefix_count > 0, prefix_count)
    return readout, output, [*maps, tokens[:, prefix_count:]]


def _to_tokens(network: Network, output: Any) -> Tensor:
    if isinstance(output, list | tuple):  # several branches, of which the last is the deepest
        output = output[-1]
    tokens: Tensor = output
    if tokens.dim() == 3:
        return tokens
    channels_last = getattr(network, "output_fmt", "NCHW") == "NHWC"
    return tokens.flatten(1, 2) if channels_last else tokens.flatten(2).mT
