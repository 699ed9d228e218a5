"""A linear layer in int16, fused with its input's activation.

Each row gets the smallest scale at which no sum can overflow, so nothing is calibrated on images,
and outlying rows cost the others no precision. Matrices are contiguous float32, with a multiple of
TILE_ROWS rows and of ALIGNMENT columns. `steps` is a row's length over TILE_COLUMNS.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salnet.kernels.cpu import matmul
from salnet.kernels.cpu.compiler import Kernel
from salnet.kernels.cpu.matmul import TILE_COLUMNS, TILE_ROWS, add_products, multiply_tile
from salnet.kernels.cpu.simd import INT16, INT32, Pointer, Vector, emit_loop, simd_function

ALIGNMENT = 32
OVERWRITE, ADD = np.arange(2)
IDENTITY, GELU, SOFTMAX = np.arange(3)  # numba would compile once for each Python literal
_MAX_NORM, _MAX_ENTRY = 46000, 16383  # an inner product fits int32, and a sum of two entries int16
_EXP_LIMIT, _GELU_LIMIT = 14, 5  # beyond these, exp(-x) and the normal tail are below 1e-6


class IntegerLinear:
    """`gain * F.linear(x, weight, bias)`, to about 1e-5 of the product of the rows' norms."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None = None) -> None:
        self._output_count = len(weight)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        self.panels = pack_weights(pad_matrix(weight, ALIGNMENT), pad_matrix(bias[None], 1)[0])
        if gain is not None:
            gains = pad_matrix(gain[None], 1).reshape(len(self.panels), 1, -1)
            self.panels[:, matmul.SCALE :].view(np.float32)[:] *= gains

    def __call__(self, rows: Tensor) -> Tensor:
        """Map `rows` [R, K] to [R, N]."""
        values = pad_matrix(rows, TILE_ROWS)
        out = allocate(1, len(values), len(self.panels) * TILE_COLUMNS)
        apply_linear(values, IDENTITY, self.panels, out, 0, OVERWRITE)
        return torch.from_numpy(out[0, : len(rows), : self._output_count])


def allocate(*shape: int) -> np.ndarray:
    """Return an uninitialized, aligned float32 array of `shape`."""
    buffer: np.ndarray = allocate_aligned(math.prod(shape))
    return buffer.reshape(shape)


def pad_matrix(values: Tensor, row_multiple: int) -> np.ndarray:
    """Copy `values` [..., R, K], zero-padded to multiples of `row_multiple` and ALIGNMENT."""
    *batch, height, width = values.shape
    out = allocate(*batch, height + -height % row_multiple, width + -width % ALIGNMENT)
    out[..., :height, :width] = values.detach().float().numpy()
    out[..., height:, :] = out[..., width:] = 0
    return out


@Kernel
def pack_weights(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Quantize `weight` [N, K] and pack it with `bias` [N] into panels for `multiply_tile`."""
    rows, corrections, scales = quantize_rows(weight, IDENTITY)
    pairs = rows.view(np.int32)
    buffer = allocate_aligned(len(weight) * (pairs.shape[1] + 3))
    panels: np.ndarray = buffer.view(np.int32).reshape(
        len(weight) // TILE_COLUMNS, -1, TILE_COLUMNS
    )
    for panel in range(len(panels)):
        first = panel * TILE_COLUMNS
        for step in range(pairs.shape[1]):
            for i in range(TILE_COLUMNS):
                panels[panel, step, i] = pairs[np.uint64(first + i), step]
        for i in range(TILE_COLUMNS):
            panels[panel, matmul.CORRECTION, i] = corrections[first + i]
            panels[panel, matmul.SCALE, i] = np.float32(scales[first + i]).view(np.int32)
            panels[panel, matmul.BIAS, i] = np.float32(bias[first + i]).view(np.int32)
    return panels


@Kernel
def apply_linear(
    values: np.ndarray, activation: int, panels: np.ndarray, out: np.ndarray, top: int, mode: int
) -> None:
    """Compute `activation(values) @ weight.T + bias` into `out` [groups, T, N / groups].

    The result starts at row `top`. `mode` is OVERWRITE or ADD. An activation overwrites `values`.
    """
    rows, corrections, scales = quantize_rows(values, activation)
    (_, length, width), steps = out.shape, values.shape[1] // 4
    for index in range(len(panels)):
        panel, (group, left) = panels[index], divmod(index * TILE_COLUMNS, width)
        origin = (group * length + top) * width + left
        for tile in range(len(values) // TILE_ROWS):
            multiply_tile(rows, corrections, scales, panel, out, steps, width, tile, origin, mode)


@Kernel
def allocate_aligned(size: int) -> np.ndarray:
    """Return `size` uninitialized float32 that start on a cache line."""
    buffer = np.empty(size + 16, np.float32)
    start = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[start : start + size]


@Kernel
def quantize_rows(values: np.ndarray, activation: int) -> tuple[np.ndarray, ...]:
    """Apply `activation` to `values` [R, K] in place. Return int16 rows, corrections and scales."""
    count, steps = len(values), values.shape[1] // TILE_COLUMNS
    rows = allocate_aligned(values.size // 2).view(np.int16).reshape(values.shape)
    corrections = np.empty(count, np.int32)
    scales, totals = np.empty(count, np.float32), np.empty(count, np.float32)
    for first in range(0, count, 6):  # 6 rows stay in L1, and overlap their latencies
        group = range(first, min(first + 6, count))
        for row in group if activation == SOFTMAX else range(0):
            _find_maximum(values, totals, row, steps)
        for row in group:
            if activation == SOFTMAX:
                _scan_softmax(values, scales, totals, row, steps)
            elif activation == GELU:
                _scan_gelu(values, scales, totals, row, steps)
            else:
                _scan_identity(values, scales, totals, row, steps)
        for row in group:
            _round_row(values, scales, rows, corrections, row, steps)
            scales[row] /= totals[row]
    return rows, corrections, scales


def _approximate(function: Callable[[float], float], limit: float, x: Vector) -> Vector:
    """Evaluate a decaying `function` on [0, `limit`] to 1e-5, as a polynomial's eighth power."""
    inputs = np.linspace(0, limit, 100)
    outputs = np.array([function(point) for point in inputs])
    leading, *coefficients = np.polyfit(inputs, outputs**0.125, 5, w=outputs**0.5).tolist()
    value = x.broadcast(leading)
    for coefficient in coefficients:
        value = value * x + coefficient
    for _ in range(3):
        value *= value
    return value


def _apply_gelu(x: Vector) -> Vector:
    magnitude = x.call(f"fabs.v{x.lanes}f32").minimum(_GELU_LIMIT)
    tail = _approximate(lambda x: math.erfc(x / math.sqrt(2)) / 2, _GELU_LIMIT, magnitude)
    return x.maximum(0) - magnitude * tail


def _scan_row(
    activation: Any, values: Pointer, scales: Pointer, totals: Pointer, row: Vector, steps: Vector
) -> None:
    """Activate a row and store its scale. `totals` gets a softmax's denominator, or else 1."""
    max_logit, softmax = (totals + row).load(), activation == SOFTMAX

    def add_step(step: Vector, squares: Vector, sum_or_max: Vector) -> list[Vector]:
        address = values + (row * steps + step) * TILE_COLUMNS
        x = address.load(TILE_COLUMNS)
        if softmax:
            gap = (x.broadcast(max_logit) - x).minimum(_EXP_LIMIT)
            address.store(x := _approximate(lambda x: math.exp(-x), _EXP_LIMIT, gap))
        elif activation == GELU:
            address.store(x := _apply_gelu(x))
        return [squares + x * x, sum_or_max + x if softmax else sum_or_max.maximum(x * x)]

    initial = values.load(TILE_COLUMNS).broadcast(1e-20)
    squares, sum_or_max = emit_loop(steps, add_step, initial, initial)
    max_square = max_logit.broadcast(1.001) if softmax else sum_or_max.reduce(Vector.maximum)
    (scales + row).store((max_square / _MAX_ENTRY**2).maximum(squares.sum() / _MAX_NORM**2).sqrt())
    (totals + row).store(sum_or_max.sum() if softmax else max_logit.broadcast(1))


_scan_identity, _scan_gelu, _scan_softmax = (
    simd_function(partial(_scan_row, activation)) for activation in (IDENTITY, GELU, SOFTMAX)
)


@simd_function
def _find_maximum(values: Pointer, maxima: Pointer, row: Vector, steps: Vector) -> None:
    def add_step(step: Vector, maximum: Vector) -> list[Vector]:
        return [maximum.maximum((values + (row * steps + step) * TILE_COLUMNS).load(TILE_COLUMNS))]

    initial = (values + row * steps * TILE_COLUMNS).load(TILE_COLUMNS)
    (maxima + row).store(emit_loop(steps, add_step, initial)[0].reduce(Vector.maximum))


@simd_function
def _round_row(
    values: Pointer, scales: Pointer, out: Pointer, corrections: Pointer, row: Vector, steps: Vector
) -> None:
    scale = (scales + row).load()
    factor = scale.broadcast(1) / scale

    def add_step(step: Vector, correction: Vector) -> list[Vector]:
        offset = (row * steps + step) * TILE_COLUMNS
        # At this magnitude, the low bits of a float32 are the nearest integer.
        shifted = (values + offset).load(TILE_COLUMNS) * factor + 1.5 * 2**23
        integers = shifted.view(INT32).astype(INT16)
        (out + offset).store(integers)
        next_pairs = [TILE_COLUMNS if lane & 2 else lane + 2 for lane in range(TILE_COLUMNS)]
        partners = integers.shuffle(next_pairs, integers.broadcast(0))
        return [add_products(correction, integers, partners)]

    zeros = values.load(TILE_COLUMNS // 2).view(INT32).broadcast(0)
    (corrections + row).store(emit_loop(steps, add_step, zeros)[0].sum() * -1)
