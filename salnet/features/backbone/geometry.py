"""The positions of a network's cells in its input, traced through one forward pass.

timm's `feature_info` has each map's stride, but not its offset: a padded convolution centers its
first cell on the first pixel, a patch stem half a stride further in, and many networks mix both.
"""

import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, NamedTuple, override

from torch import Tensor
from torch.overrides import TorchFunctionMode

_POOLING_ARGUMENTS = ("input", "kernel_size", "stride", "padding")
_RESAMPLING_ARGUMENTS = {
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation"),
    "avg_pool2d": _POOLING_ARGUMENTS,
    "max_pool2d": (*_POOLING_ARGUMENTS, "dilation"),
    "pad": ("input", "pad"),
    "interpolate": ("input",),
}
_ATTENTION = ("matmul", "__matmul__", "bmm", "einsum", "scaled_dot_product_attention")


class MapAxis(NamedTuple):
    """The cells along one side of a feature map. Lengths are in input pixels."""

    cells: int
    offset: float  # the center of the first cell
    stride: float

    @property
    def extent(self) -> int:
        """The number of pixels that the cells cover. The network drops any others."""
        return round(self.cells * self.stride + max(0, 2 * self.offset - self.stride))

    def rescale(self, cells: int, factor: float) -> "MapAxis":
        """Return the axis of `cells` cells that are `factor` times as wide."""
        return MapAxis(cells, self.offset + (factor - 1) * self.stride / 2, factor * self.stride)

    def merge(self, cells: int) -> "MapAxis":
        """Return the axis after patch merging to `cells`, as in Swin, which pads odd sides."""
        ratio = self.cells / cells
        return self.rescale(cells, ratio if self.stride == 1 else 2 ** round(math.log2(ratio)))


class GeometryTracer(TorchFunctionMode):
    """Attaches a `MapAxis` to every tensor that is computed from `image` [1, 3, S, S]."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        vars(image)["axis"] = MapAxis(image.shape[-1], 0.5, 1)

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        result = func(*args, **kwargs)
        inputs = [x for x in _iterate_tensors([*args, *kwargs.values()]) if "axis" in vars(x)]
        if not inputs:
            return result
        axis = _combine_axes(inputs[:1] if name in _ATTENTION else inputs)  # follow the queries
        if name in _RESAMPLING_ARGUMENTS:
            arguments = dict(zip(_RESAMPLING_ARGUMENTS[name], args, strict=False)) | kwargs
            axis = _resample_axis(axis, name, arguments, result.shape[-1])
        elif name == "__getitem__" and isinstance(args[1], tuple):
            strided = [s for s in args[1] if isinstance(s, slice) and (s.step or 1) > 1]
            if len(strided) == 2:
                offset, step = axis.offset + (strided[1].start or 0) * axis.stride, strided[1].step
                axis = MapAxis(math.ceil(axis.cells / step), offset, step * axis.stride)
        for tensor in _iterate_tensors(result):
            vars(tensor)["axis"] = axis
        return result


def get_axis(tensor: Tensor) -> MapAxis:
    """Return the axis that `GeometryTracer` attached to `tensor`."""
    axis: MapAxis = vars(tensor)["axis"]
    return axis


def _combine_axes(inputs: list[Tensor]) -> MapAxis:
    """Average parallel branches, ignoring gates, class tokens and padded maps."""
    _, largest = max((tensor.numel(), get_axis(tensor)) for tensor in inputs)
    offsets = [
        a.offset for a in map(get_axis, inputs) if a.stride == largest.stride and a.offset > 0
    ]
    return MapAxis(largest.cells, fmean(offsets or [largest.offset]), largest.stride)


def _resample_axis(axis: MapAxis, name: str, arguments: dict[str, Any], cells: int) -> MapAxis:
    shape = arguments["input"].shape
    if len(shape) != 4 or shape[0] != 1 or shape[2] != shape[3] or shape[3] == cells:
        return axis
    axis = axis.merge(shape[3])
    if name == "interpolate":
        return axis.rescale(cells, axis.cells / cells)
    if name == "pad":
        return MapAxis(cells, axis.offset - arguments["pad"][0] * axis.stride, axis.stride)
    kernel = _get_width(arguments["weight"].shape if name == "conv2d" else arguments["kernel_size"])
    stride = _get_width(arguments.get("stride") or (1 if name == "conv2d" else kernel))
    radius = _get_width(arguments.get("dilation", 1)) * (kernel - 1) / 2
    shift = radius - _get_width(arguments.get("padding", 0))
    return MapAxis(cells, axis.offset + shift * axis.stride, stride * axis.stride)


def _get_width(value: Any) -> int:
    return int(value[-1] if isinstance(value, tuple | list) else value)


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_tensors(item)
