"""The microkernel of the int16 matrix product on x86.

Most processors add faster than they multiply, and use Winograd's inner product, which halves the
multiplications: a1 b1 + a2 b2 = (a1 + b2)(a2 + b1) - a1 a2 - b1 b2, where 1 and 2 are adjacent
pairs of int16. The last two terms, the corrections, are precomputed. The result is exact.
"""

from itertools import product

from salnet.kernels.cpu.compiler import CPU_FEATURES
from salnet.kernels.cpu.simd import FLOAT32, INT16, INT32, Pointer, Vector, emit_loop, simd_function

_LANES = 16 if "avx512bw" in CPU_FEATURES else 8
_VNNI = ("avx512vnni" if _LANES == 16 else "avxvnni") in CPU_FEATURES
# With VNNI it takes more instructions, for which only AMD (identified by SSE4a) has the units.
_WINOGRAD = not _VNNI or "sse4a" in CPU_FEATURES
TILE_ROWS, TILE_COLUMNS = 3 if _WINOGRAD and _LANES == 8 else 6, 2 * _LANES  # fills the registers
# With VNNI, Winograd's form on every row would leave the multipliers idle a third of the time.
_WINOGRAD_ROWS = (4 if _VNNI and _LANES == 16 else TILE_ROWS) * _WINOGRAD
CORRECTION, SCALE, BIAS = range(-3, 0)  # the last rows of a panel
_TILE = list(product(range(TILE_ROWS), (0, _LANES)))
_PREFETCH_STEP = 2 * TILE_COLUMNS * TILE_ROWS // 96  # 96 rows prefetch all of the next panel


@simd_function
def multiply_tile(
    rows: Pointer, corrections: Pointer, scales: Pointer, panel: Pointer, out: Pointer, *at: Vector
) -> None:
    """Compute one TILE_ROWS x TILE_COLUMNS tile of float32 `out` [R, N].

    Args:
        rows: int16 [R, K].
        corrections: int32 [R].
        scales: float32 [R].
        panel: int32 [K / 2 + 3, TILE_COLUMNS]: each column's pairs of int16, its CORRECTION, and
            the bits of its float32 SCALE and BIAS.
        out: [R, N].
        *at: K / 4; N; the tile's index down the panel; the first tile's offset in `out`; and 1 to
            add to `out`, or 0 to overwrite it.
    """
    step_count, width, tile, origin, accumulate = at
    top, panel_end = tile * TILE_ROWS, panel + (step_count * 2 + 3) * TILE_COLUMNS

    def load_factors(step: Vector, row: int, column: int, pair: int) -> tuple[Vector, Vector]:
        weights = (panel + (step * 2 + pair) * TILE_COLUMNS + column).load(_LANES)
        inputs = (rows + (top + row) * step_count * 4 + step * 4 + 2 * pair).load(2).view(INT32, 1)
        return weights.broadcast(inputs).view(INT16, 2 * _LANES), weights.view(INT16, 2 * _LANES)

    def add_step(step: Vector, *sums: Vector) -> list[Vector]:
        (panel_end + (tile * step_count + step) * _PREFETCH_STEP).prefetch()
        updated = []
        for (row, column), total in zip(_TILE, sums, strict=True):
            a1, b1 = load_factors(step, row, column, 0)
            a2, b2 = load_factors(step, row, column, 1)
            if row < _WINOGRAD_ROWS:
                updated.append(add_products(total, a1 + b2, a2 + b1))
            else:
                updated.append(add_products(add_products(total, a1, b1), a2, b2))
        return updated

    def load_footer(row: int) -> dict[int, Vector]:
        return {n: (panel_end + (row * TILE_COLUMNS + n)).load(_LANES) for n in (0, _LANES)}

    def add_output(_: Vector, *values: Vector) -> list[Vector]:
        return [value + target.load(_LANES) for value, target in zip(values, targets, strict=True)]

    targets = [out + (top + row) * width + origin + column for row, column in _TILE]
    for target in targets:
        target.prefetch()
    correction = load_footer(CORRECTION)
    sums = [
        (correction[column] + (corrections + top + row).load()) * int(row < _WINOGRAD_ROWS)
        for row, column in _TILE
    ]
    sums = emit_loop(step_count, add_step, *sums)
    scale, bias = load_footer(SCALE), load_footer(BIAS)
    values = []
    for (row, column), total in zip(_TILE, sums, strict=True):
        scaled = total.astype(FLOAT32) * (scales + top + row).load() * scale[column].view(FLOAT32)
        values.append(scaled + bias[column].view(FLOAT32))
    for target, value in zip(targets, emit_loop(accumulate, add_output, *values), strict=True):
        target.store(value)


def add_products(sums: Vector, a: Vector, b: Vector) -> Vector:
    """Add to each int32 lane of `sums` the two products of the matching int16 of `a` and `b`."""
    if _VNNI:
        name = f"x86.avx512.vpdpwssd.{32 * _LANES}"
        return sums.call(name, a.view(INT32, _LANES), b.view(INT32, _LANES))
    name = "x86.avx512.pmaddw.d.512" if _LANES == 16 else "x86.avx2.pmadd.wd"
    return sums + a.call(name, b, result_type=sums.value.type)
