"""A Gaussian mixture's moments, with each point added only to the components near it."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from salnet.kernels.cpu.compiler import Kernel, jit
from salnet.kernels.cpu.simd import Pointer, Vector, emit_loop, simd_function
from salnet.kernels.moments import LANES

_MAX_LOGIT_GAP = 9  # posteriors below 1e-4 of a point's largest are skipped


@Kernel
def add_moments(logits: np.ndarray, powers: np.ndarray, sets: np.ndarray, out: np.ndarray) -> None:
    """Implement `salnet.kernels.moments.add_moments` for float32 arrays."""
    _, gaussian_count, width = out.shape
    nearby, weights = np.empty(gaussian_count, np.int64), np.empty(gaussian_count, np.float32)
    for n in range(len(powers)):
        max_key = np.int32(-(2**31))
        for m in range(gaussian_count):  # LLVM vectorizes an integer maximum, but not a float one
            max_key = max(max_key, _to_sortable(np.float32(logits[n, m]).view(np.int32)))
        max_logit = np.int32(_to_sortable(max_key)).view(np.float32)
        count, total = 0, np.float32(0)
        for first in range(0, gaussian_count, 32):
            mask = np.uint32(0)
            for m in range(min(32, gaussian_count - first)):
                is_near = logits[n, np.uint64(first + m)] >= max_logit - np.float32(_MAX_LOGIT_GAP)
                mask = np.uint32(mask | np.uint32(is_near) << np.uint32(m))
            while mask:
                nearby[count] = first + trailing_zeros(mask)  # type: ignore[call-arg]
                count, mask = count + 1, np.uint32(mask & (mask - np.uint32(1)))
        for k in range(count):
            weights[k] = math.exp(logits[n, nearby[k]] - max_logit)
            total += weights[k]
        for k in range(count):
            offset = (sets[n] * gaussian_count + nearby[k]) * width
            _add_scaled(out, offset, powers, n * width, weights[k] / total, width // LANES)


# Maps a float's bits to an integer that sorts as the float does. It is its own inverse.
_to_sortable = jit(lambda bits: np.int32(bits ^ (bits >> 31 & (2**31 - 1))), inline="always")


@simd_function
def _add_scaled(
    out: Pointer, offset: Vector, values: Pointer, start: Vector, weight: Vector, steps: Vector
) -> None:
    def add_step(step: Vector) -> list[Vector]:
        target = out + offset + step * LANES
        target.store(target.load(LANES) + (values + start + step * LANES).load(LANES) * weight)
        return []

    emit_loop(steps, add_step)
