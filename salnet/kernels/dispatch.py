"""The choice between a kernel and its torch reference, and the cache of quantized weights."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import batched
from types import ModuleType
from typing import Literal, cast

import torch
import xxhash
from torch import Tensor

from salnet.utils.devices import parallel_map
from salnet.utils.imports import import_object

type KernelModule = Literal["linear", "moments", "sift", "transformer", "words"]
HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_PORTABLE_MODULES = ("moments", "sift")  # the others use x86 instructions
_INTEGER_MODULES = ("linear", "transformer")  # these equal float32 to about 0.001
_skip_integer_kernels = threading.Event()


def load_kernels(name: KernelModule, *tensors: Tensor) -> ModuleType | None:
    """Return `salnet.kernels.cpu.<name>`, or None if `tensors` need the torch reference.

    Kernels need a CPU, and no gradients, tracing or float64. numba is imported on first use.
    """
    if is_tracing() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return None
    if name in _INTEGER_MODULES and are_integer_kernels_skipped():
        return None
    if all(tensor.is_cpu and tensor.dtype != torch.float64 for tensor in tensors):
        return _import_kernels(name)
    return None


@contextmanager
def skip_integer_kernels() -> Iterator[None]:
    """Compute in float32 in all threads, for a job too short to repay loading numba."""
    _skip_integer_kernels.set()
    try:
        yield
    finally:
        _skip_integer_kernels.clear()


def are_integer_kernels_skipped() -> bool:
    """Return whether `skip_integer_kernels` is in effect."""
    return _skip_integer_kernels.is_set()


def is_tracing() -> bool:
    """Return whether torch is recording a graph, so that tensor values cannot be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore


@cache
def _import_kernels(name: str) -> ModuleType | None:
    # NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can exclude instructions that the processor has.
    features = "salnet.kernels.cpu.compiler:CPU_FEATURES"
    if name in _PORTABLE_MODULES or (
        HAS_AVX2 and "avx2" in cast(set[str], import_object(features))
    ):
        return cast(ModuleType, import_object(f"salnet.kernels.cpu.{name}:"))
    return None


class QuantizedCache[T]:
    """A value derived from tensors, and rebuilt when they change. Copies and pickles are empty.

    CPU tensors are compared by a hash of their bytes, since version counters miss writes through
    `.data` and NumPy. On other devices that would synchronize, so their values are not compared.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry: tuple[object, T] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return QuantizedCache, ()

    def get(self, tensors: Sequence[Tensor], build: Callable[[], T]) -> T:
        """Return the cached result of `build()`, which must depend only on `tensors`."""
        hashes = list(parallel_map(_hash_tensors, batched(tensors, 24)))
        key = hashes, [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        with self._lock:
            if self._entry is None or self._entry[0] != key:
                self._entry = key, build()
            return self._entry[1]


def _hash_tensors(tensors: Sequence[Tensor]) -> list[int]:
    buffers = [tensor.detach().ravel().view(torch.uint8) for tensor in tensors if tensor.is_cpu]
    return [xxhash.xxh3_64_intdigest(buffer.numpy().data) for buffer in buffers]
