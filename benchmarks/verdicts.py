"""Invalid frames, their cost, and the recall that `calibrate` gives after fine-tuning.

    python benchmarks/verdicts.py invalid DIR DIR... [--features sift]
    python benchmarks/verdicts.py calibrate DIR
    python benchmarks/verdicts.py time DIR

Each DIR has train/ and test/, with a class named good or normal.
"""

from common import CPU, measure_seconds, print_row

import argparse
import copy
import random
import warnings
from dataclasses import replace
from statistics import mean

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter

import salnet
from salnet.data.datasets.registry import load_dataset
from salnet.data.settings import DatasetSettings
from salnet.data.validation import check_images
from salnet.features.cache import TrainingFeatures
from salnet.features.cells import collate_cells
from salnet.features.encoding import encode
from salnet.features.registry import build_extractor
from salnet.model.calibration import refit_decision
from salnet.training.pipeline import fit_ood_detector


def load_split(directory):
    """Return random samples of the training and the test images."""
    dataset = load_dataset(DatasetSettings("folder", directory))
    train, test = (sample_images(x, ARGUMENTS.max_images) for x in (dataset.train, dataset.test))
    return check_images(replace(dataset, train=train, test=test), CPU)[0]


def build_bad_frames(sample):
    """Blank, noisy black, dark, saturated and defocused versions of the image of `sample`."""
    image = Image.open(sample.path).convert("RGB")
    noise = np.random.default_rng(0).integers(0, 8, (image.height, image.width), np.uint8)
    return [
        *(Image.new("RGB", image.size, (level,) * 3) for level in (0, 128, 255)),
        Image.fromarray(noise),
        *(ImageEnhance.Brightness(image).enhance(gain) for gain in (0.1, 0.25, 6)),
        image.filter(ImageFilter.GaussianBlur((image.width * image.height) ** 0.5 / 50)),
    ]


def measure_invalid(splits):
    """The detector alone, so a frame that it misses may still fail on its alarm."""
    print_row("set", "good invalid", "defective invalid", "bad frames valid", "foreign valid")
    for name, split in splits.items():
        extractor = build_extractor(FEATURES)
        cells = TrainingFeatures(extractor, split, 0, CPU)
        groups = torch.tensor(np.unique([s.group for s in split.train], return_inverse=True)[1])
        detector = fit_ood_detector(cells, torch.arange(len(groups)), groups, CPU)
        good = [sample for sample in split.test if sample.labels == (split.background,)]
        defective = [sample for sample in split.test if sample.labels != (split.background,)]
        others = [other for other in splits.values() if other is not split]
        foreign = [sample for other in others for sample in sample_images(other.test, 10)]
        bad_frames = [frame for sample in good[:2] for frame in build_bad_frames(sample)]
        counts = []
        for images, expects_invalid in [
            (cells.get_cells(good, ""), False),
            (cells.get_cells(defective, ""), False),
            (encode(extractor, bad_frames), True),
            (cells.get_cells(foreign, ""), True),
        ]:
            is_invalid = [bool(detector(image) > 1) for image in images]
            counts.append(f"{is_invalid.count(not expects_invalid)} of {len(is_invalid)}")
        print_row(name, *counts)


def sample_images(samples, count):
    return random.Random(0).sample(samples, min(count, len(samples)))


def fit_model(split, **options):
    paths = [sample.path for sample in split.train]
    labels = [split.classes[sample.labels[0]] for sample in split.train]
    return salnet.fit(paths, labels, FEATURES, **options), paths, labels


def measure_calibration(split):
    """Four steps of Adam on the head. Then half the test parts calibrate, and half test."""
    model, paths, labels = fit_model(split, decision={"recall": 0.9})
    optimizer = torch.optim.Adam(model.head.requires_grad_().parameters(), 1e-3)
    for start in range(0, 32, 8):
        targets = torch.tensor([model.classes.index(name) for name in labels[start : start + 8]])
        torch.nn.functional.cross_entropy(model(paths[start : start + 8]), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.requires_grad_(False)
    cells = TrainingFeatures(model.extractor, split, 0, CPU)
    defective = [sample for sample in split.test if sample.labels != (split.background,)]
    images = list(cells.get_cells(defective, ""))
    print_row("threshold", "recall")
    print_row("training's", float(model.flagged(model.score_images(images)).double().mean()))
    scores = torch.cat([model.head(collate_cells([image], model.device)) for image in images])
    targets = 2.0 * torch.eye(len(model.classes))[[sample.labels[0] for sample in defective]] - 1
    groups = torch.tensor(np.unique([s.group for s in defective], return_inverse=True)[1])
    recalls = []
    for seed in range(500):
        order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(seed))
        rows = order[groups] % 2 == 0
        decision = refit_decision(model.decision, scores[rows], targets[rows], groups[rows], True)
        decision.fit_thresholds(salnet.DecisionSettings(recall=0.9))
        recalls.append(float(decision.flagged(decision(scores[~rows])).double().mean()))
    print_row("calibrated, mean of 500 halvings", mean(recalls))


def measure_overhead(split):
    model, paths = fit_model(split)[0], [sample.path for sample in split.test[:16]]
    unchecked = copy.deepcopy(model)
    unchecked.ood_detector = None
    supervised = copy.deepcopy(unchecked)
    supervised.head.novelty = None
    functions = model.predict_verdicts, unchecked, supervised
    rounds = [[measure_seconds(lambda f=f: f(paths)) for f in functions] for _ in range(4)]
    verdict_seconds, unchecked_seconds, supervised_seconds = np.min(rounds, 0)
    print_row("with the check for invalid frames", verdict_seconds / unchecked_seconds)
    print_row("with the embedded anomaly model", unchecked_seconds / supervised_seconds)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["invalid", "calibrate", "time"])
parser.add_argument("directories", nargs="+", metavar="DIR")
parser.add_argument("--features", choices=["backbone", "sift"], default="backbone")
parser.add_argument("--max-images", type=int, default=1000, help="of each split")
ARGUMENTS = parser.parse_args()
FEATURES = (
    {"kind": "backbone", "cells": 576} if ARGUMENTS.features == "backbone" else {"kind": "sift"}
)
warnings.simplefilter("ignore")
SPLITS = {directory: load_split(directory) for directory in ARGUMENTS.directories}
if ARGUMENTS.part == "invalid":
    measure_invalid(SPLITS)
else:
    for split in SPLITS.values():
        (measure_calibration if ARGUMENTS.part == "calibrate" else measure_overhead)(split)
