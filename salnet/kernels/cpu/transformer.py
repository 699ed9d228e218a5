"""Replacements for a vision transformer's layers, with int16 products and all else in float32."""

import copy
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from salnet.kernels.cpu import linear
from salnet.kernels.cpu.compiler import Kernel
from salnet.kernels.cpu.linear import ADD, ALIGNMENT, IDENTITY, OVERWRITE, SOFTMAX, apply_linear
from salnet.kernels.cpu.matmul import TILE_COLUMNS, TILE_ROWS

type Array = np.ndarray
type Norm = tuple[Array, Array, float]  # a layer norm's weight, bias and epsilon

_ROW_ZERO = np.int64(0)  # not a literal, for which numba would compile again
_TOKEN_BLOCK, _QUERY_BLOCK = 120, 48  # their hidden layer, and their attention, fit the cache
# By class name, since timm is slow to import.
_OPTIONAL_MODULES = ("Identity", "Dropout", "DropPath", "LayerScale", "ParameterDict")
_REQUIRED_MODULES = {
    "": "Block",
    "attn": "Attention",
    "mlp": "Mlp",
    "mlp.act": "GELU",
    **dict.fromkeys(("norm1", "norm2"), "LayerNorm"),
    **dict.fromkeys(("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"), "Linear"),
}


class IntegerBlock(nn.Module):
    """A timm `Block` for inference. Threads divide its images, or else their tokens and heads."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self._head_count = attention.num_heads
        norms = copy.deepcopy([block.norm1, block.norm2])
        self._norms = [(n.weight.data.numpy(), n.bias.data.numpy(), float(n.eps)) for n in norms]
        qkv_gain = torch.tensor([attention.scale, 1, 1]).repeat_interleave(attention.attn_dim)
        gain1, gain2 = getattr(block.ls1, "gamma", None), getattr(block.ls2, "gamma", None)
        gains = {attention.qkv: qkv_gain, attention.proj: gain1, mlp.fc1: None, mlp.fc2: gain2}
        self._panels = tuple(
            linear.IntegerLinear(layer.weight, layer.bias, gain).panels
            for layer, gain in gains.items()
        )

    @staticmethod
    def supports(block: Any) -> bool:
        """Return whether `block` has exactly the layers that the kernels implement."""
        types = {name: type(module).__name__ for name, module in block.named_modules()}
        return (
            all(types.pop(name, None) == expected for name, expected in _REQUIRED_MODULES.items())
            and all(module_type in _OPTIONAL_MODULES for module_type in types.values())
            and getattr(block.mlp.act, "approximate", "none") == "none"
            and block.norm1.bias is not None
            and block.attn.attn_dim == block.mlp.fc1.in_features
            and block.attn.head_dim % ALIGNMENT == block.mlp.fc1.out_features % ALIGNMENT == 0
            and block.mlp.fc1.weight.dtype == torch.float32
        )

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        images = linear.pad_matrix(tokens, TILE_ROWS)[:, None]
        token_count, thread_count = tokens.shape[1], torch.get_num_threads()
        with ThreadPoolExecutor(thread_count) as pool:
            map_ = pool.map if thread_count > 1 else map
            if len(images) >= thread_count:
                list(map_(lambda x: self._update(x, token_count, 1, map), images))
            else:
                for x in images:
                    self._update(x, token_count, thread_count, map_)
        return torch.from_numpy(images[:, 0, :token_count])

    def _update(self, x: Array, token_count: int, jobs: int, map_: Callable[..., Any]) -> None:
        """Apply the block to `x` [1, T, F] in place, with each step divided into `jobs`."""
        _, length, width = x.shape
        step = math.ceil(length / (TILE_ROWS * jobs)) * TILE_ROWS
        spans = [range(top, min(top + step, length)) for top in range(0, length, step)]
        qkv = linear.allocate(3 * self._head_count, length + ALIGNMENT, width // self._head_count)
        qkv[:, length:] = 0
        attended, panels, (norm1, norm2) = linear.allocate(length, width), self._panels, self._norms
        list(map_(lambda s: _project_qkv(x, s.start, s.stop, norm1, panels[0], qkv), spans))
        list(map_(lambda head: _attend(qkv, head, token_count, attended), range(self._head_count)))
        list(map_(lambda s: _feed_forward(x, s.start, s.stop, norm2, panels, attended), spans))


class IntegerPatchConv(nn.Module):
    """A convolution over disjoint patches. torch's keeps memory for every input shape."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._size = convolution.stride[0]
        self._linear = linear.IntegerLinear(convolution.weight.flatten(1), convolution.bias)

    @staticmethod
    def supports(layer: object) -> bool:
        """Return whether `layer` is such a convolution."""
        return (
            type(layer) is nn.Conv2d
            and layer.kernel_size == layer.stride == (layer.stride[0],) * 2
            and (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1)
        )

    @override
    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self._size, self._size).unfold(3, self._size, self._size)
        rows = patches.movedim(1, 3).flatten(3).flatten(0, 2)
        return torch.unflatten(self._linear(rows), 0, (-1, *patches.shape[2:4])).movedim(3, 1)


@Kernel
def _normalize(values: Array, norm: Norm) -> Array:
    weight, bias, epsilon = norm
    out: Array = linear.allocate_aligned(values.size).reshape(values.shape)
    width = values.shape[1]
    for row in range(len(values)):
        total = squares = np.float32(0)
        for i in range(width):
            total += values[row, i]
        mean = total / np.float32(width)
        for i in range(width):
            squares += (values[row, i] - mean) * (values[row, i] - mean)
        factor = np.float32(1 / math.sqrt(squares / width + epsilon))
        for i in range(width):
            out[row, i] = (values[row, i] - mean) * factor * weight[i] + bias[i]
    return out


@Kernel
def _project_qkv(x: Array, start: int, stop: int, norm: Norm, panels: Array, qkv: Array) -> None:
    """Fill tokens `start` to `stop` of `qkv` [3 x heads, T, D] from `x` [1, T, F]."""
    for top in range(start, stop, _TOKEN_BLOCK):
        normalized = _normalize(x[0, top : min(top + _TOKEN_BLOCK, stop)], norm)
        apply_linear(normalized, IDENTITY, panels, qkv, top, OVERWRITE)


@Kernel
def _attend(qkv: Array, head: int, token_count: int, out: Array) -> None:
    """Fill one head's columns of `out` [T, F]. Queries are prescaled, and padding is finite."""
    head_count, depth = len(qkv) // 3, qkv.shape[2]
    length = token_count + -token_count % ALIGNMENT
    values, mask = np.zeros((depth, length), np.float32), np.zeros(length, np.float32)
    for first in range(0, token_count, ALIGNMENT):
        source = qkv[2 * head_count + head, first : min(first + ALIGNMENT, token_count)]
        for i in range(depth):
            for token in range(len(source)):
                values[i, np.uint64(first + token)] = source[token, i]
    mask[token_count:] = -1e7
    key_panels = linear.pack_weights(qkv[head_count + head, :length], mask)
    value_panels = linear.pack_weights(values, np.zeros(depth, np.float32))
    logits = linear.allocate_aligned(_QUERY_BLOCK * length).reshape(1, -1, length)
    attended = linear.allocate_aligned(_QUERY_BLOCK * depth).reshape(1, -1, depth)
    for top in range(0, len(out), _QUERY_BLOCK):
        count = min(_QUERY_BLOCK, len(out) - top)
        queries = qkv[head, top : top + count]
        apply_linear(queries, IDENTITY, key_panels, logits, _ROW_ZERO, OVERWRITE)
        apply_linear(logits[0, :count], SOFTMAX, value_panels, attended, _ROW_ZERO, OVERWRITE)
        for row in range(count):
            target = out[top + row, head * depth :]
            for i in range(depth):
                target[i] = attended[0, row, i]


@Kernel
def _feed_forward(
    x: Array, start: int, stop: int, norm: Norm, panels: tuple[Array, ...], attended: Array
) -> None:
    """Add the projection of `attended`, and then the MLP, to tokens `start` to `stop` of `x`."""
    _, projection, fc1, fc2 = panels
    for top in range(start, stop, _TOKEN_BLOCK):
        end = min(top + _TOKEN_BLOCK, stop)
        size = (end - top) * len(fc1) * TILE_COLUMNS
        hidden = linear.allocate_aligned(size).reshape(1, end - top, -1)
        apply_linear(attended[top:end], IDENTITY, projection, x, top, ADD)
        apply_linear(_normalize(x[0, top:end], norm), IDENTITY, fc1, hidden, _ROW_ZERO, OVERWRITE)
        apply_linear(hidden[0], linear.GELU, fc2, x, top, ADD)
