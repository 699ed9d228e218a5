"""This process's processors under torchrun or SLURM, and its memory allocator."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def get_local_rank() -> int:
    """Return this process's index among the ranks on its node."""
    return _get_integer("LOCAL_RANK" if "LOCAL_RANK" in os.environ else "SLURM_LOCALID")


def count_rank_processors(local_world_size: int = 1) -> int:
    """Count the processors of one of `local_world_size` ranks, or of torchrun's number of them."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    with suppress(OSError, ValueError):  # a container's quota, unless it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    if "SLURM_JOB_ID" in os.environ:  # its tasks may share one affinity mask
        node_count = _get_integer("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1
        task_count = _get_integer("SLURM_NTASKS_PER_NODE") or 1
        limits.append(_get_integer("SLURM_CPUS_PER_TASK") or node_count // task_count)
    return max(1, min(limits) // (_get_integer("LOCAL_WORLD_SIZE") or local_world_size))


def has_launcher_thread_limit() -> bool:
    """Return whether OMP_NUM_THREADS=1 is torchrun's or a cluster's default, not the user's."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    is_torchrun_default = "LOCAL_WORLD_SIZE" in os.environ and not _has_torchrun_inherited_limit()
    return is_torchrun_default or "SLURM_CPUS_PER_TASK" in os.environ


@cache
def _has_torchrun_inherited_limit() -> bool:
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if any(Path(w).name in ("torchrun", "torch.distributed.run") for w in parent.cmdline()):
                return "OMP_NUM_THREADS" in parent.environ()  # as it was when torchrun started
    return False


def _get_integer(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def release_freed_memory() -> None:
    """Return glibc's free pages to the kernel, so that the next stage's peak excludes them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
