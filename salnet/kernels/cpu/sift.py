"""Dense SIFT, fused so that each descriptor is built in the cache.

Loops run from 0 over whole slices, and constants are float32, so that LLVM vectorizes them.
"""

import math

import numpy as np
from numpy import float32

from salnet.kernels.cpu import simd
from salnet.kernels.cpu.compiler import Kernel, jit
from salnet.kernels.cpu.simd import INT8, INT32, Pointer, Vector, emit_loop, simd_function
from salnet.kernels.dense_sift import CLIP, EVEN_SCALE, LEFT, ODD_OFFSET, ODD_SCALE, RIGHT

type Array = np.ndarray

_BLOCK = 64  # floats that are filtered at once, in registers
_GROUP = 8  # descriptors that take each step together, so that their latencies overlap
# A polynomial in t^2 for atan(t) / t on [0, 1], in orientation bins. Its error is 2e-6 of a bin.
_ATAN = tuple(
    float32(coefficient * 4 / math.pi)
    for coefficient in (-0.01172120, 0.05265332, -0.11643287, 0.19354346, -0.33262347, 0.99997726)
)


@Kernel
def compute_orientation_maps(gray: Array) -> Array:
    """Return kornia's gradient histograms of `gray` [H, W], as [H, W x 8]."""
    height, width = gray.shape
    maps = np.zeros((height, width * 8), float32)
    padded = np.empty(width + 2, float32)
    angles, magnitudes = np.empty(width, float32), np.empty(width, float32)
    for y in range(height):
        above, below, row = gray[max(y - 1, 0)], gray[min(y + 1, height - 1)], gray[y]
        for x in range(width):
            padded[x + 1] = row[x]
        padded[0], padded[width + 1] = row[0], row[width - 1]
        for x in range(width):
            dx = float32(0.5) * (padded[x + 2] - padded[x])
            dy = float32(0.5) * (below[x] - above[x])
            ratio = min(abs(dx), abs(dy)) / max(abs(dx), abs(dy), float32(1e-20))
            angle = float32(0)
            for coefficient in _ATAN:
                angle = angle * ratio * ratio + coefficient
            angle = float32(1) if ratio > float32(0.999999) else angle * ratio
            angle = float32(2) - angle if abs(dy) > abs(dx) else angle
            angle = float32(4) - angle if dx < 0 else angle
            angles[x] = float32(8) - angle if dy < 0 else angle
            magnitudes[x] = math.sqrt(dx * dx + dy * dy)
        out = maps[y]
        for x in range(width):
            lower_bin = np.uint32(angles[x])
            upper_weight = (angles[x] - float32(lower_bin)) * magnitudes[x]
            out[np.uint32(8 * x + (lower_bin & 7))] = magnitudes[x] - upper_weight
            out[np.uint32(8 * x + ((lower_bin + 1) & 7))] = upper_weight
    return maps


@Kernel
def pool_descriptors(maps: Array, taps: Array, step: int, root: bool, out: Array) -> None:
    """Fill float32 or uint8 `out` [rows, columns, 128] from `maps`, at the bin size len(`taps`)."""
    size, half = len(taps), len(taps) // 2
    height, width = maps.shape
    pitch = (width + 8) // _BLOCK * _BLOCK + _BLOCK
    line = np.zeros(pitch + 8 * size, float32)
    # A ring buffer: each row of descriptors reads four pooled rows, mostly computed already.
    slot_count = 3 * size + 1
    pooled, slot_rows = np.empty(slot_count * pitch, float32), np.full(slot_count, -1)
    starts, raw = np.empty(4, np.int64), np.empty((_GROUP, 128), float32)
    limits, factors = np.empty(_GROUP, float32), np.empty(_GROUP, float32)
    row_count, column_count, _ = out.shape
    for row in range(row_count):
        for bin_row in range(4):
            y = row * step + bin_row * size
            starts[bin_row] = y % slot_count * pitch
            if slot_rows[y % slot_count] != y:  # filter vertically, then horizontally
                slot_rows[y % slot_count] = y
                first, last = max(0, half - y), min(size, height + half - y)
                top = (y - half + first) * width
                _filter(maps, top, width, taps[first:last], line, 8 * half, width)
                _filter(line, 0, 8, taps, pooled, starts[bin_row], pitch)
        for first in range(0, column_count, _GROUP):
            count = min(_GROUP, column_count - first)
            for n in range(count):
                _gather_bins(pooled, starts, 8 * step * (first + n), 8 * size, raw, limits, n)
            for n in range(count):
                _clip_bins(raw, limits, float32(root), factors, n)
            for n in range(count):
                _store_descriptor(raw, factors, n, out, row * column_count + first + n)


@jit(inline="always")  # type: ignore[untyped-decorator]
def _filter(x: Array, start: int, gap: int, taps: Array, out: Array, at: int, count: int) -> None:
    """Set out[at + i] to the sum over t of taps[t] * x[start + t * gap + i], for i < `count`."""
    for block in range(count // _BLOCK):
        _filter_block(x, start + _BLOCK * block, gap, taps, len(taps), out, at + _BLOCK * block)
    flat = x.reshape(-1)
    for i in range(count - count % _BLOCK, count):
        out[at + i] = 0
        for tap in range(len(taps)):
            out[at + i] += taps[tap] * flat[start + tap * gap + i]


@simd_function
def _filter_block(
    x: Pointer, start: Vector, gap: Vector, taps: Pointer, count: Vector, out: Pointer, at: Vector
) -> None:
    def add_tap(tap: Vector, total: Vector) -> list[Vector]:
        return [total + (x + start + tap * gap).load(_BLOCK) * (taps + tap).load()]

    (out + at).store(emit_loop(count, add_tap, x.load(_BLOCK).broadcast(0))[0])


@simd_function
def _gather_bins(
    maps: Pointer, starts: Pointer, x: Vector, gap: Vector, raw: Pointer, limits: Pointer, n: Vector
) -> None:
    """Copy the 4 x 4 bins from column `x` to row `n` of `raw`, and store their clipping limit."""
    rows = [maps + (starts + row).load() + x for row in range(4)]
    bins = simd.concatenate([(row + gap * column).load(8) for row in rows for column in range(4)])
    (raw + n * 128).store(bins)
    (limits + n).store((bins * bins).sum().sqrt() * CLIP)


@simd_function
def _clip_bins(raw: Pointer, limits: Pointer, root: Vector, factors: Pointer, n: Vector) -> None:
    """Clip row `n` of `raw`, square it unless `root` is 1, and store the reciprocal of its sum."""
    bins = (raw + n * 128).load(128).minimum((limits + n).load())
    bins *= bins * (root.broadcast(1) - root) + root
    (raw + n * 128).store(bins)
    total = bins.sum() + 1e-20
    (factors + n).store(total.broadcast(1) / total)


@simd_function
def _store_descriptor(raw: Pointer, factors: Pointer, n: Vector, out: Pointer, at: Vector) -> None:
    entries = ((raw + n * 128).load(128) * (factors + n).load()).sqrt()
    if out.dtype == INT8:
        left, right = entries.shuffle(LEFT), entries.shuffle(RIGHT)
        odd = (left - right) * ODD_SCALE + (ODD_OFFSET + 0.5)
        even = (left + right) * EVEN_SCALE + 0.5
        entries = simd.concatenate([odd, even]).astype(INT32).maximum(0).minimum(255).astype(INT8)
    (out + at * 128).store(entries)
