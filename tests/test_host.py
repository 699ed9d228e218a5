"""Importing and using salnet leaves the host program's state unchanged."""

import json
import os
import random
import threading
import warnings

import pillow_heif
import pytest
from helpers import get_small_config, make_stripe_dataset, run_python
from PIL import Image

import salnet
from salnet.utils.imports import isolate_imports

PROGRAM = """
import gc, json, os, random, signal, sys, threading, warnings
gc.set_threshold(100_000)  # shortens the imports
import numpy as np, torch
from PIL import Image

def get_state():
    return {
        "Pillow's limit": Image.MAX_IMAGE_PIXELS,
        "Pillow's HEIF plugin": "HEIF" in Image.OPEN,
        "warning filters": list(warnings.filters),
        "environment": dict(os.environ),
        "thread count": torch.get_num_threads(),
        "threads": threading.enumerate(),
        "signal handlers": [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)],
        "Python's random state": random.getstate(),
        "NumPy's random state": np.random.get_state()[1].tolist(),
        "torch's random state": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "process group": torch.distributed.is_initialized(),
        "files": os.listdir(),
    }

torch.set_num_threads(2)
images = np.random.default_rng(0).integers(0, 127, (12, 48, 64, 3), np.uint8)
images[::2, ::8] = images[1::2, :, ::8] = 255
initial_state, results, path = get_state(), {}, os.path.join(sys.argv[1], "model.safetensors")

def record_step(step):
    changed = [name for name, value in get_state().items() if value != initial_state[name]]
    results[step] = {"changed": changed, "imported": [*sys.modules]}

import salnet
assert salnet.FusionSettings and salnet.NBNNSettings
salnet.utils.imports.import_object("salnet.features.fixations.extractor:Fixations")
record_step("import")
from salnet.data.images.loading import load_image
assert load_image(os.path.join(sys.argv[1], "image.heic"), 400).size == (48, 64)
record_step("heic")
for step, (features, method) in json.loads(sys.argv[2]).items():
    salnet.save(salnet.fit(images, [0, 1] * 6, features, method, device="cpu"), path)
    explanation = salnet.load(path).explain(images[:2])
    assert salnet.report.overlays.overlay(images[0], explanation, 0).size == (64, 48)
    record_step(step)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def steps(tiny_weights, tmp_path_factory):
    models = {
        "backbone": (get_small_config("backbone", str(tiny_weights)), "saliency"),
        "sift": (get_small_config("sift"), {"kind": "saliency", "C": 1, "lam": 1}),
        "nbnn": (get_small_config("ica"), get_small_config("nbnn")),
    }
    working_directory, model_directory = map(tmp_path_factory.mktemp, ("host", "model"))
    pillow_heif.from_pillow(Image.new("RGB", (64, 48))).save(model_directory / "image.heic")
    result = run_python("-c", PROGRAM, model_directory, json.dumps(models), cwd=working_directory)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)  # fails if anything else was printed


@pytest.mark.parametrize("step", ["import", "heic", "backbone", "sift", "nbnn"])
def test_host_state_is_unchanged(steps, step):
    assert steps[step]["changed"] == []


@pytest.mark.parametrize(
    ("step", "unexpected"),
    [
        ("import", {"timm", "sklearn", "scipy", "faiss", "pytorch_lightning", "numba", "kornia"}),
        ("import", {"tifffile", "imagecodecs", "pillow_heif"}),
        ("backbone", {"kornia"}),
        ("nbnn", {"hydra"}),
    ],
)
def test_unused_libraries_are_not_imported(steps, step, unexpected):
    assert not unexpected & set(steps[step]["imported"])


def test_fit_keeps_changes_from_other_threads(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    images, labels = make_stripe_dataset(12)
    random_states = []

    def change_state():
        os.environ["SET_BY_HOST"] = "1"
        warnings.filterwarnings("ignore", "set by host")
        random.random()
        random_states.append(random.getstate())

    class ObservedImages(list):
        def __iter__(self):
            thread = threading.Thread(target=change_state)
            thread.start()
            thread.join()
            return super().__iter__()

    salnet.fit(ObservedImages(images), labels, get_small_config("sift"), device="cpu")
    assert os.environ["SET_BY_HOST"] == "1"
    assert random.getstate() == random_states[-1]
    assert any(message and message.pattern == "set by host" for _, message, *_ in warnings.filters)


def test_isolate_imports_reverts_only_library_changes(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with isolate_imports():
        os.environ.update(KMP_DUPLICATE_LIB_OK="True", SET_BY_HOST="1")
        random.random()
        state = random.getstate()
    assert (os.environ, random.getstate()) == ({"SET_BY_HOST": "1"}, state)
