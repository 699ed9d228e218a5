"""Word assignment with x86 byte instructions.

Each word is a row of int32: its weights, four to an element; its sum's initial value; and its key's
scale, bias and index. A key is the positive float32 scale * sum + bias, with the index in its low
bits, so the minimum key identifies the best word.
"""

from functools import partial
from itertools import product

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from salnet.kernels.cpu import simd
from salnet.kernels.cpu.compiler import CPU_FEATURES, Kernel
from salnet.kernels.cpu.simd import FLOAT32, INT8, INT16, Pointer, Vector, emit_loop, simd_function
from salnet.kernels.dense_sift import LENGTH, ODD_OFFSET
from salnet.kernels.words import INDEX_BITS, QuantizedCodebook

type Array = np.ndarray

_QUADS = LENGTH // 4
_INITIAL, _SCALE, _BIAS, _INDEX, _ROW_LENGTH = range(_QUADS, _QUADS + 5)
_LANES = 16 if "avx512vnni" in CPU_FEATURES else 8
_TILE_ROWS, _TILE_WORDS = _LANES // 2, 2 * _LANES  # a tile's sums take half of the registers


class WordIndex:
    """A quantized codebook, packed for the kernel."""

    def __init__(self, codebook: QuantizedCodebook) -> None:
        weights, self._word_count = codebook.weights, codebook.word_count
        self._paired = len(weights) < codebook.word_count
        footer = [
            (-ODD_OFFSET * weights[:, : LENGTH // 2].sum(1)).int(),
            (-codebook.scales).view(torch.int32),
            (codebook.max_score - codebook.bias).view(torch.int32),
            torch.arange(len(weights), dtype=torch.int32),
        ]
        table = torch.cat([weights.to(torch.int8).view(torch.int32), torch.stack(footer, 1)], 1)
        table = torch.cat([table, table[-1:].expand(-len(table) % _TILE_WORDS, -1)])
        self._table = table.numpy()
        self._tiles = table.unflatten(0, (-1, _TILE_WORDS)).mT.contiguous().numpy()

    def search(self, descriptors: Tensor, span: tuple[int, int]) -> Tensor:
        """Return the word [...] of uint8 `descriptors` [..., 128], in `span` or its mirror."""
        quads = descriptors.numpy().reshape(-1, LENGTH).view(np.int32)
        count = len(quads)
        if count < _TILE_ROWS:
            quads = np.pad(quads, ((0, _TILE_ROWS), (0, 0)))
        tiles = self._tiles[span[0] // _TILE_WORDS : -(-span[1] // _TILE_WORDS)]
        words = _search(quads, self._table, tiles, self._paired, self._word_count - 1)
        return torch.from_numpy(words[:count].reshape(descriptors.shape[:-1]))


@Kernel
def _search(quads: Array, table: Array, tiles: Array, paired: bool, last_word: int) -> Array:
    """Search `tiles` for descriptors `quads` [D, 32], where D is at least _TILE_ROWS."""
    count, keys = len(quads), np.empty((_TILE_ROWS, _LANES), np.int32)
    words, odd_sums = np.empty(count, np.int32), np.empty(count, np.int32)
    for start in range(0, count, _TILE_ROWS):
        first = min(start, count - _TILE_ROWS)  # the last rows overlap the previous ones
        keys[:] = 2**31 - 1
        for tile in range(len(tiles)):
            _update_keys(quads, first, tiles, tile, np.int32(-1 if paired else 1), keys)
        _store_words(keys, words, first)
    for row in range(count if paired else 0):
        _store_odd_sum(quads, row, table, words[row], odd_sums)
    for row in range(count if paired else 0):
        words[row] = last_word - words[row] if odd_sums[row] < 0 else words[row]
    return words


@simd_function
def _update_keys(
    quads: Pointer, first: Vector, tiles: Pointer, tile: Vector, sign: Vector, keys: Pointer
) -> None:
    """Lower `keys` [_TILE_ROWS, _LANES] by one tile. An odd sum s counts as max(s, sign * s)."""
    descriptors, table = quads + first * _QUADS, tiles + tile * (_ROW_LENGTH * _TILE_WORDS)
    positions = list(product(range(_TILE_ROWS), (0, _LANES)))

    def load_field(field: int | Vector, word: int) -> Vector:
        return (table + field * _TILE_WORDS + word).load(_LANES)

    def add_step(first_quad: int, step: Vector, *sums: Vector) -> list[Vector]:
        quad = step + first_quad
        return [
            _add_products(total, (descriptors + quad + row * _QUADS).load(), load_field(quad, word))
            for total, (row, word) in zip(sums, positions, strict=True)
        ]

    half = first.broadcast(_QUADS // 2)  # unrolled, these loops would run out of registers
    sums = [load_field(_INITIAL, word) for _, word in positions]
    sums = [odd.maximum(odd * sign) for odd in emit_loop(half, partial(add_step, 0), *sums)]
    sums = emit_loop(half, partial(add_step, _QUADS // 2), *sums)
    minima = [(keys + row * _LANES).load(_LANES) for row in range(_TILE_ROWS)]
    for total, (row, word) in zip(sums, positions, strict=True):
        scale, bias = load_field(_SCALE, word).view(FLOAT32), load_field(_BIAS, word).view(FLOAT32)
        key = (total.astype(FLOAT32) * scale + bias).view(total.dtype) & (-1 << INDEX_BITS)
        minima[row] = minima[row].minimum(key | load_field(_INDEX, word))
    keys.store(simd.concatenate(minima))


@simd_function
def _store_words(keys: Pointer, out: Pointer, first: Vector) -> None:
    minima = keys.load(_TILE_ROWS * _LANES)
    while minima.lanes > _TILE_ROWS:
        lanes = range(minima.lanes)
        minima = minima.shuffle(lanes[::2]).minimum(minima.shuffle(lanes[1::2]))
    (out + first).store(minima & ((1 << INDEX_BITS) - 1))


@simd_function
def _store_odd_sum(quads: Pointer, row: Vector, table: Pointer, word: Vector, out: Pointer) -> None:
    descriptor, weights = quads + row * _QUADS, table + word * _ROW_LENGTH
    sums = weights.load(_LANES).broadcast(0)
    for quad in range(0, _QUADS // 2, _LANES):
        sums = _add_products(sums, (descriptor + quad).load(_LANES), (weights + quad).load(_LANES))
    (out + row).store(sums.sum() + (weights + _INITIAL).load())


def _add_products(sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
    """Add to each int32 lane the four products of the matching bytes."""
    unsigned = sums.broadcast(unsigned)
    if CPU_FEATURES & {"avx512vnni", "avxvnni"}:
        return sums.call(f"x86.avx512.vpdpbusd.{32 * sums.lanes}", unsigned, signed)
    pairs = unsigned.view(INT8, 32).call(  # saturates above 255 x 128
        "x86.avx2.pmadd.ub.sw", signed.view(INT8, 32), result_type=ir.VectorType(INT16, 16)
    )
    return sums + pairs.call("x86.avx2.pmadd.wd", pairs.broadcast(1), result_type=sums.value.type)
