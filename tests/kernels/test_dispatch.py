"""Kernel selection, and the caches of compiled code and of quantized weights."""

import importlib
import os
import pickle
import runpy

import pytest
import torch
from helpers import ROOT, run_python

from salnet.kernels.dispatch import QuantizedCache, load_kernels


@pytest.mark.parametrize(
    "options", [{"requires_grad": True}, {"dtype": torch.float64}, {"device": "meta"}]
)
def test_load_kernels_selects_reference(options):
    assert load_kernels("sift", torch.ones(1))
    assert load_kernels("sift", torch.ones(1), torch.ones(1, **options)) is None


def test_load_kernels_without_avx2_imports_neither_numba_nor_timm():
    program = """
import sys, torch
from salnet.features.backbone import Backbone, BackboneSettings
from salnet.kernels.linear import multiply_quantized
backbone = Backbone(BackboneSettings(cells=4))
backbone(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
print(multiply_quantized(torch.ones(1, 3), torch.ones(3, 1)).item())
print("numba" in sys.modules, "timm" in sys.modules)
"""
    result = run_python("-c", program, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"})
    assert result.stdout.split() == ["3.0", "False", "False"], result.stderr


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compile_double():
    """Define a kernel as a new process would, with a fresh `Kernel` class."""

    def double(value):
        return 2 * value

    return runpy.run_path(str(ROOT / "salnet/kernels/cpu/compiler.py"))["Kernel"](double)


@pytest.mark.parametrize("failure", [None, "unwritable", "replaced", "damaged"])
def test_kernel_survives_cache_failure(cache_directory, failure):
    if failure == "unwritable":
        cache_directory.touch()
    kernel = compile_double()
    if failure == "replaced":
        cache_directory.rename(cache_directory.with_name("moved"))
        cache_directory.touch()
    assert kernel(2) == 4
    if failure == "damaged":
        (index,) = cache_directory.rglob("*.nbi")
        index.write_bytes(b"\x80")
    kernel = compile_double()
    assert kernel(3) == 6
    assert bool(kernel.dispatcher.stats.cache_hits) == (failure is None)


def test_kernel_recompiles_after_any_kernel_file_changes(cache_directory, monkeypatch):
    compile_double()(1)
    storage = importlib.import_module("salnet.utils.storage")
    monkeypatch.setattr(storage, "compute_code_key", lambda *_: "edited")
    kernel = compile_double()
    assert kernel(1) == 2 and not kernel.dispatcher.stats.cache_hits


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.data.neg_(),
        lambda x: x.data.copy_(x.flip(0)),
        lambda x: x.numpy().__setitem__((17, 5), 0),
        lambda x: setattr(x, "data", x.view(30, 40)),
    ],
)
def test_quantized_cache_rebuilds_only_after_edit(edit):
    cache, tensors = QuantizedCache(), [torch.randn(40, 30) for _ in range(50)]
    value = cache.get(tensors, object)
    assert cache.get(tensors, object) is value
    edit(tensors[-1])
    assert cache.get(tensors, object) is not value


def test_quantized_cache_pickles_empty():
    cache = QuantizedCache()
    cache.get([], lambda: 1)
    assert pickle.loads(pickle.dumps(cache)).get([], lambda: 2) == 2
