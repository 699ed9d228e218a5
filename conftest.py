"""What the tests and the docstrings' examples share."""

import copy
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

import salnet

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or the idle threads of pytest's workers would spin
gc.set_threshold(100_000)  # the libraries hold a million permanent objects
REAL_DATA = os.environ.get("SALNET_DATA")


def pytest_configure(config):
    if config.option.markexpr != "slow":  # only that suite uses pretrained weights
        os.environ["HF_HUB_OFFLINE"] = "1"  # read once, as timm is imported
        os.environ["OMP_NUM_THREADS"] = "1"  # the workers fill the cores; see `two_threads`
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    if "torch._dynamo" in sys.modules:  # it would take other tests' settings for changing inputs
        torch.compiler.reset()


@pytest.fixture(scope="session", autouse=True)
def temporary_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SALNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SALNET_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture
def two_threads():
    """Run a test on two threads, so that `parallel_map` uses its pool."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA or not Path(REAL_DATA, "scene15").is_dir():
        pytest.skip("SALNET_DATA does not hold the real data sets")
    return Path(REAL_DATA).resolve()


@pytest.fixture(scope="session")
def example(temporary_directories):
    """24 images, 48 x 64, their labels, quick settings, and the model that they give."""
    from helpers import make_stripe_dataset

    images, labels = make_stripe_dataset(24)
    small_sift = salnet.SiftSettings(words=16, levels=2)
    model = salnet.fit(images, labels, features=small_sift, groups="none", device="cpu")
    return {"images": images, "labels": labels, "small_sift": small_sift, "model": model}


@pytest.fixture(autouse=True)
def doctest_names(request, doctest_namespace):
    """A docstring's example gets its own copy of each name that it uses."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    text = "".join(line.source for line in request.node.dtest.examples)
    doctest_namespace.update(
        salnet=salnet, torch=torch, directory=request.getfixturevalue("tmp_path")
    )
    if any(name in text for name in ("images", "labels", "small_sift", "model")):
        doctest_namespace.update(copy.deepcopy(request.getfixturevalue("example")))
