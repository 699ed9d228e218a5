"""Device selection and `parallel_map`, with mock GPUs and launchers."""

import os
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from salnet.utils.devices import (
    has_fast_bfloat16,
    parallel_map,
    select_device,
    wrap_out_of_memory_errors,
)
from salnet.utils.errors import SalnetError


def test_select_device_probes_an_unsupported_gpu_once(monkeypatch):
    probed_devices = []

    def fail_kernel(*shape, device):
        probed_devices.append(device)
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_kernel)
    monkeypatch.setattr(sys, "platform", "linux")
    device, reason = select_device(gpu_index=91)  # probes are cached, so no other test uses it
    assert device.type == "cpu"
    assert "no kernel image" in reason
    for name in ("cuda:91", "gpu", torch.device("cuda:91")):
        with pytest.raises(SalnetError, match=r"no kernel image.*Choose cpu"):
            select_device(name, gpu_index=91)
    assert probed_devices == ["cuda:91"]


def test_select_device_reports_an_old_driver_but_not_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("too old", stacklevel=1))
    assert "too old" in select_device()[1]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device() == (torch.device("cpu"), None)


@pytest.mark.parametrize("name", ["gpu", "mps", "cuda"])
def test_select_device_refuses_to_train_on_a_mac_gpu(name, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SalnetError, match="Mac's GPU"):
        select_device(name, training=True)


@pytest.mark.parametrize(
    ("capability", "extension", "expected"),
    [
        ("AVX512", "avx512_bf16", True),
        ("AVX512", "avx512_vnni", False),
        ("AVX2", "avx512_bf16", False),  # as under ATEN_CPU_CAPABILITY=avx2
        ("AVX2", "avx512_vnni", False),
    ],
)
def test_has_fast_bfloat16_needs_aten_and_cpu(capability, extension, expected, monkeypatch):
    capabilities = torch.cpu.get_capabilities()
    assert extension in capabilities or "avx2" not in capabilities
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {extension: True})
    cpu = torch.device("cpu")
    assert has_fast_bfloat16(cpu) == expected


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("allocate", "message"),
    [
        (lambda: torch.empty(1 << 58), "Out of memory"),
        (lambda: np.empty(1 << 58), "Out of memory"),
        (lambda: raise_error(MemoryError()), "Out of memory"),
        (lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory.")), "Out of GPU memory"),
        (lambda: raise_error(RuntimeError("StandardGpuResources: alloc fail")), "Out of GPU"),
    ],
)
def test_wrap_out_of_memory_errors_converts_allocation_failures(allocate, message):
    with pytest.raises(SalnetError, match=message), wrap_out_of_memory_errors():
        allocate()


def test_wrap_out_of_memory_errors_propagates_other_errors():
    with pytest.raises(RuntimeError, match="size"), wrap_out_of_memory_errors():
        torch.ones(2) + torch.ones(3)


def mock_twelve_processors(monkeypatch, variables):
    environment = {"OMP_NUM_THREADS": "1", **dict(pair.split("=") for pair in variables.split())}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(Path, "read_text", lambda _: "max 100000")  # no cgroup quota
    monkeypatch.setattr(torch, "get_num_threads", lambda: int(environment["OMP_NUM_THREADS"]))


def count_pool_threads(expected_count):
    barrier = threading.Barrier(expected_count, timeout=20)

    def get_thread_ids(_):
        barrier.wait()
        if torch.get_num_threads() == 1:  # a nested map must add no threads
            return set(parallel_map(lambda _: threading.get_ident(), range(3)))
        return {threading.get_ident()}

    return len(set().union(*parallel_map(get_thread_ids, range(3 * expected_count))))


@pytest.mark.parametrize(
    ("variables", "thread_count"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=4", 3),
        ("LOCAL_WORLD_SIZE=16", 1),
        ("LOCAL_WORLD_SIZE=2 OMP_NUM_THREADS=2", 2),
        ("SLURM_JOB_ID=1 SLURM_CPUS_PER_TASK=5 SLURM_NTASKS_PER_NODE=2", 5),
        ("SLURM_JOB_ID=1 SLURM_CPUS_PER_TASK=8 LOCAL_WORLD_SIZE=2", 4),
    ],
)
def test_parallel_map_uses_this_ranks_processors(variables, thread_count, monkeypatch):
    with monkeypatch.context() as patch:
        mock_twelve_processors(patch, variables)
        suspended = parallel_map(abs, range(99), ahead=2)
        counts = [count_pool_threads(thread_count)]
        next(suspended)
        counts.append(count_pool_threads(thread_count))
    assert counts == [thread_count] * 2


def test_parallel_map_limits_its_workers_but_never_the_caller(two_threads):
    first, second = (parallel_map(lambda _: torch.get_num_threads(), range(9), 2) for _ in range(2))
    assert next(first) == next(second) == 1
    assert torch.get_num_threads() == 2  # suspended
    assert list(first) == list(second) == [1] * 8
    assert torch.get_num_threads() == 2  # finished in the order that they started
