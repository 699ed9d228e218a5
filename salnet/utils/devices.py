"""Selecting a device, detecting its fast arithmetic, and mapping over threads."""

import errno
import re
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice

import torch

from salnet.utils.errors import SalnetError
from salnet.utils.imports import isolate_imports
from salnet.utils.process import count_rank_processors, has_launcher_thread_limit

with isolate_imports():
    from threadpoolctl import ThreadpoolController

# torch's CPU allocator, CUDA, cuBLAS, faiss and C++ all raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|ALLOC_FAILED|alloc fail|failed to cudaMalloc|bad.alloc"
)
_thread_state = threading.local()


def select_device(
    name: str | torch.device | None = None, gpu_index: int | None = None, training: bool = False
) -> tuple[torch.device, str | None]:
    """Select a device that can run kernels.

    Args:
        name: a device or "gpu", which must work. None or "auto" is a GPU if one works.
        gpu_index: the GPU that "auto" and "gpu" mean. None is torch's current one.
        training: whether to refuse a device that can only predict.

    Returns:
        The device, and the reason if "auto" fell back from a GPU to the CPU.
    """
    gpu = "cuda" if gpu_index is None else f"cuda:{gpu_index}"
    if name is None or name == "auto":
        with warnings.catch_warnings(record=True, action="always") as driver_warnings:
            is_available = torch.cuda.is_available()
        if is_available and not _probe_device(gpu):
            return validate_device(gpu), None
        messages = [str(warning.message) for warning in driver_warnings]
        error = _probe_device(gpu) if is_available else " ".join(messages) or None
        return torch.device("cpu"), error and f"Using the CPU, since the GPU cannot run: {error}"
    is_mac_gpu = sys.platform == "darwin" and re.match("gpu|cuda", str(name))
    if is_mac_gpu or (training and str(name).startswith("mps")):
        raise SalnetError(
            f"Cannot use the device {name}: training needs float64, which a Mac's GPU lacks. "
            "Choose cpu."
        )
    return validate_device(gpu if name == "gpu" else name), None


def validate_device(name: str | torch.device) -> torch.device:
    """Return the device `name` with its index, or raise `SalnetError` if it cannot run."""
    if error := _probe_device(str(name)):
        raise SalnetError(
            f"Cannot use the device {name}: {error} Choose cpu, or install a build of torch and a "
            "driver that support the device."
        )
    return torch.empty(0, device=name).device


@cache
def _probe_device(name: str) -> str | None:
    """Return the error of a test kernel: a GPU that torch has no kernels for is "available"."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(2, 2, device=name)
            if not ones.is_meta:
                (ones @ ones).cpu()  # the copy synchronizes, which raises asynchronous errors
    except Exception as error:  # the type depends on the backend
        return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".") + "."
    return None


@contextmanager
def wrap_out_of_memory_errors() -> Iterator[None]:
    """Convert any library's allocation failure to a `SalnetError` that lists remedies."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)))
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        ):
            raise
        remedy = "Out of memory. Close other programs, use fewer threads (OMP_NUM_THREADS) or ranks"
        if re.search("cuda|cublas|cudnn|gpu", str(error), re.IGNORECASE):
            remedy = "Out of GPU memory. Stop the GPU's other jobs, select the CPU"
        cause = (str(error) or "MemoryError").splitlines()[0][:200]
        raise SalnetError(f"{remedy}, or choose smaller features. ({cause})") from error


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Unlike the feature flags, get_cpu_capability honours ATEN_CPU_CAPABILITY.
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0
) -> Iterator[Result]:
    """Map `function` over `items` in order, in a pool of single-threaded workers.

    One item for each thread scales better than splitting small operations. The calling thread's
    state is never changed, since nothing would restore it while the generator is suspended.

    Args:
        function: called on the workers. A `parallel_map` inside it starts no threads.
        items: consumed lazily, on the calling thread.
        ahead: the minimum number of items to prefetch.

    Yields:
        Each item's result.
    """
    thread_count = torch.get_num_threads()
    if has_launcher_thread_limit() and not hasattr(_thread_state, "is_worker"):
        thread_count = count_rank_processors()
    remaining = iter(items)
    first_items = list(islice(remaining, 2))
    if len(first_items) < 2 or (thread_count == 1 and not ahead):
        yield from map(function, chain(first_items, remaining))
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count, initializer=_init_worker, initargs=(_find_openmp(),))
    try:
        for item in chain(first_items, remaining):
            pending.append(pool.submit(function, item))
            if len(pending) > max(4 * thread_count, ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(openmp: ThreadpoolController) -> None:
    torch.get_num_threads()  # runs torch's lazy per-thread set-up, which would undo the limit
    _thread_state.is_worker = True
    openmp.limit(limits=1)  # torch.set_num_threads is process-wide, and breaks MKL's batched LU


@cache
def _find_openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
