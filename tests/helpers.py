import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

import salnet
from salnet.cli import main
from salnet.data.dataset import Sample
from salnet.data.images.loading import load_image
from salnet.data.validation import add_fingerprints
from salnet.features.training_images import TrainingImages
from salnet.utils.runtime import Runtime

ROOT = Path(__file__).parent.parent
QUICK = ["features=sift", "features.words=32", "features.bin_sizes=[3,4]"]
# For tests that need a model, but not an accurate one.
FEW_STEPS = ["model.solver.uniform_steps=10", "model.solver.steps=5", "model.solver.rounds=2"]
QUICK_NBNN = [
    "model=nbnn",
    "features.filters=12",
    "features.filter_size=6",
    "features.side=48",
    "model.fixations.count=20",
    "model.fixations.components=30",
    "model.fixations.grids=[1,2]",
]
FEATURES, METHODS = (
    sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))
    for group in ("features", "model")
)
# Settings that make a kind quick. One that is not here runs with its defaults.
_FISHER = {"gaussians": 4, "components": 6, "bin_sizes": [4]}
SMALL = {
    "backbone": {"name": "test_vit", "cells": 24},
    "colour": _FISHER,
    "fisher": _FISHER,
    "ica": {"filters": 8, "filter_size": 6, "side": 32},
    "layout": _FISHER,
    "sift": {"words": 16, "levels": 2, "bin_sizes": [4]},
    "nbnn": {"fixations": {"count": 12, "components": 20, "grids": [2]}},
}
SMALL["fusion"] = {"parts": {kind: {"kind": kind, **SMALL[kind]} for kind in ("colour", "sift")}}


def make_striped_image(angle, seed, size=(72, 88)):
    """Noisy colour stripes at `angle` degrees."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(size)
    radians = np.radians(angle + rng.normal(0, 3))
    wave = np.sin(
        (y * np.cos(radians) + x * np.sin(radians)) / rng.uniform(1.5, 2.5) + rng.uniform(0, 6)
    )
    pixels = 128 + wave[..., None] * rng.uniform(40, 80, 3) + rng.normal(0, 12, (*size, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def make_part(seed, is_defective=False):
    """Horizontal stripes, 64 x 96. A defect is a patch of vertical ones at x 48-72, y 16-40."""
    image = make_striped_image(0, seed, (64, 96))
    if is_defective:
        image.paste(make_striped_image(90, seed, (24, 24)), (48, 16))
    return image


def make_stripe_dataset(count, seed=0, size=(48, 64)):
    """Images of level and of upright stripes, and their labels."""
    images = [make_striped_image(90 * (index % 2), [seed, index], size) for index in range(count)]
    return images, [("flat", "tall")[index % 2] for index in range(count)]


def get_small_config(kind, weights=None):
    return {"kind": kind, **SMALL.get(kind, {}), **({"weights": weights} if weights else {})}


def fit_small(features="sift", method="saliency", weights=None, **options):
    """A model of level against upright stripes."""
    images, labels = make_stripe_dataset(24)
    features = get_small_config(features, weights if features == "backbone" else None)
    options |= {"background": "flat"} if method == "anomaly" else {}
    options.setdefault("groups", "none")  # searching for repeated shots takes longer than training
    return salnet.fit(images, labels, features, get_small_config(method), device="cpu", **options)


def make_class_directories(root, counts, seed=0, angles=None):
    """A class folder for each name, each with stripes at an angle of its own."""
    for label, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        angle = angles[label] if angles else 90 * label / max(1, len(counts) - 1)
        for index in range(count):
            size = (72 + 4 * (index % 3), 88 - 7 * (index % 4))
            make_striped_image(angle, [seed, label, index], size).save(root / name / f"{index}.png")
    return root


def build_train_arguments(root, output, *overrides):
    directory = ["dataset=folder", f"dataset.root={root}", "dataset.groups=none"]
    return ["train", *directory, f"output={output}", "trainer.accelerator=cpu", *overrides]


def run_training(root, output, *overrides):
    assert main(build_train_arguments(root, output, *overrides)) == 0
    return Path(output)


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def have_equal_tensors(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(
        torch.equal(first[key].nan_to_num(), second[key].nan_to_num()) for key in first
    )


INVERSE_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def save_with_orientation(image, path, orientation, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.transpose(INVERSE_ORIENTATIONS[orientation]).save(path, exif=exif.tobytes(), **options)
    return path


PHOTO = load_image(data.astronaut(), 160).pixels
PHOTOS = TrainingImages(
    add_fingerprints([Sample.from_source(PHOTO)]), None, 0, Runtime(torch.device("cpu"), Path())
)
