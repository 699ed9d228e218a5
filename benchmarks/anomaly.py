"""The good-only table: salnet's defaults beside anomalib's PatchCore and AnomalyDINO.

    python benchmarks/anomaly.py SETS [NAME ...] [--rows all 4 1 contaminated] [--peers PYTHON]

SETS holds NAME/{train,test}/<class>/ and NAME_masks/<class>/, with the normal class `good`.
A numbered row trains on that many images. `contaminated` replaces 5% of the training images by
test defects, which leave the test set, and prints the clean model's figures on the same images.
`synthetic` uses no test image: it holds out a quarter of the training images, and adds defects to
copies of them. Each peer runs at several settings, and its best on the test images is printed.
"""

from common import CPU, print_row

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
import warnings
from collections import defaultdict
from functools import cache
from itertools import cycle, product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score
from synthetic_defects import LOGICAL_DEFECTS, STRUCTURAL_DEFECTS, add_synthetic_defect

import salnet
from salnet.data.dataset import Sample
from salnet.data.validation import add_fingerprints
from salnet.features.cache import FeatureCache
from salnet.features.cells import collate_cells
from salnet.report.localization import bin_pixels, compute_pixel_metrics

MAP_SIDE, CONTAMINATION = 256, 0.05
MVTEC_SETS = ["screw", "cable", "capsule", "grid"]  # those in the mean
PEERS = ["PatchCore", "AnomalyDINO"]
DINO_ENCODERS = ["vit_small_patch14_reg4_dinov2", "vit_small_patch14_dinov2"]  # salnet's; its own
COLUMNS = ["AUROC", "pixel AUROC", "AUPRO", "recall", "false alarms", "fit, s", "predict, s"]


def list_peer_settings(model, image_count):
    """Return the published settings of `model`. A few images keep every patch."""
    is_small = image_count <= 16
    if model == "PatchCore":
        settings = [{"size": size, "ratio": 1 if is_small else 0.1} for size in (256, 320)]
    else:
        shared = {"ratio": 1 if is_small else 0.1, "rotation": is_small}
        settings = [
            {"size": size, "masking": masking, "encoder": encoder, **shared}
            for encoder, size, masking in product(DINO_ENCODERS, (448, 672), (True, False))
        ]
    return settings[: options.peer_settings]


def select_evenly(items, count):
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


@cache
def load_mask(path):
    """Return the mask [MAP_SIDE, MAP_SIDE] of the image at `path`, empty if it has no file."""
    root = path.parents[2]
    mask_path = root.with_name(f"{root.name}_masks") / path.parent.name / f"{path.stem}.png"
    if not mask_path.exists():
        return torch.zeros(MAP_SIDE, MAP_SIDE, dtype=torch.bool)
    mask = torch.from_numpy(np.array(Image.open(mask_path).convert("L")) > 0)
    return F.interpolate(mask[None, None].float(), MAP_SIDE, mode="area")[0, 0] > 0.5


@cache
def get_sample(path):
    return add_fingerprints([Sample.from_source(path)])[0]


def compute_metrics(test, scores, maps, flagged=None):
    """Return the percentages in `COLUMNS`, for the `scores` and `maps` of the images at `test`."""
    is_defective = torch.tensor([path.parent.name != "good" for path in test])
    pixels = compute_pixel_metrics(list(map(bin_pixels, maps, map(load_mask, test))))
    rates = [np.nan] * 2
    if flagged is not None:
        rates = [float(flagged[rows].float().mean()) for rows in (is_defective, ~is_defective)]
    localization = [pixels.get(key, np.nan) for key in ("pixel_auroc", "aupro")]
    return [100 * value for value in (roc_auc_score(is_defective, scores), *localization, *rates)]


@cache
def fit_model(train):
    start_time = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = salnet.fit(list(train), cache=not options.timed, device="cpu")
    for warning in caught if options.verbose else ():
        print(warning.message)
    return model, time.perf_counter() - start_time


def run_salnet(train, test):
    """Return the values of `COLUMNS`. Times need `--timed`, which bypasses the feature cache."""
    (model, fit_seconds), start_time = fit_model(tuple(train)), time.perf_counter()
    if options.timed:
        images = model.encode(test)
    else:
        images = FeatureCache(model.extractor, CPU).get_cells(
            list(map(get_sample, test)), "Testing"
        )
    scores, maps = [], []
    for image in images:
        explanation = model.explain_cells(collate_cells([image], CPU.device))
        scores.append(explanation.scores)
        maps.append(explanation.heatmap(0, "anomaly", size=(MAP_SIDE, MAP_SIDE)))
    seconds = [fit_seconds, time.perf_counter() - start_time] if options.timed else [np.nan] * 2
    scores = torch.cat(scores)
    return compute_metrics(test, model.alarm(scores), maps, model.flagged(scores)) + seconds


def run_peer(model, settings, train, test):
    task = {"model": model, "map_side": MAP_SIDE, **settings, "train": train, "test": test}
    task_path, result_path = scratch / "task.json", scratch / "result.pt"
    task_path.write_text(json.dumps(task, default=str))
    command = [options.peers, Path(__file__).with_name("anomaly_peers.py"), task_path, result_path]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    scores, maps, seconds = torch.load(result_path)
    return compute_metrics(test, scores, maps) + seconds


def write_synthetic_defects(name, good):
    """Return the paths of a defective copy of each of the `good` images."""
    kinds, paths = cycle(STRUCTURAL_DEFECTS + LOGICAL_DEFECTS), []
    for index, (path, kind) in enumerate(zip(good, kinds, strict=False)):
        image, mask = add_synthetic_defect(Image.open(path), kind, index)
        paths.append(scratch / name / "test" / kind / f"{index}.png")
        mask_path = scratch / f"{name}_masks" / kind / f"{index}.png"
        for content, output_path in (image, paths[-1]), (Image.fromarray(mask), mask_path):
            output_path.parent.mkdir(parents=True, exist_ok=True)
            content.save(output_path, compress_level=1)
    return paths


def list_tasks(name, row):
    """Return each draw's training and test paths, by the title of its line."""
    root, generators = options.sets / name, [random.Random(seed) for seed in range(options.draws)]
    train = select_evenly(sorted(root.glob("train/good/*")), options.train_count)
    test = select_evenly(sorted(root.glob("test/*/*")), options.test_count)
    if row == "all":
        return {row: [(train, test)]}
    if row == "synthetic":
        held_out = train[3::4]
        train = [path for path in train if path not in held_out]
        return {row: [(train, held_out + write_synthetic_defects(name, held_out))]}
    if row != "contaminated":
        return {row: [(generator.sample(train, int(row)), test) for generator in generators]}
    tasks, count = defaultdict(list), round(CONTAMINATION * len(train))
    for generator in generators:
        defects = generator.sample([path for path in test if path.parent.name != "good"], count)
        remaining = [path for path in test if path not in defects]
        tasks["clean"].append((train, remaining))
        tasks[row].append((generator.sample(train, len(train) - count) + defects, remaining))
    return tasks


def print_result(name, title, model, values):
    print_row(name, title, model, *("" if np.isnan(x) else f"{x:.1f}" for x in values))
    results[title, model.split()[0]][name] = values


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sets", type=Path)
parser.add_argument("names", nargs="*", default=[*MVTEC_SETS, "juice_bottle", "bottle", "ksdd"])
parser.add_argument("--rows", nargs="+", default=["all", "4", "1", "contaminated"])
parser.add_argument("--draws", type=int, default=3)
parser.add_argument("--train-count", type=int, help="use only this many, evenly spaced")
parser.add_argument("--test-count", type=int, help="likewise")
parser.add_argument("--peers", help="a Python that has anomalib")
parser.add_argument("--peer-models", nargs="+", choices=PEERS, default=PEERS)
parser.add_argument("--peer-settings", type=int, help="try only this many settings of each peer")
parser.add_argument("--timed", action="store_true", help="time salnet, without its feature cache")
parser.add_argument("--verbose", action="store_true", help="print warnings, which name outliers")
options, results = parser.parse_intermixed_args(), defaultdict(dict)

print_row("set", "training images", "model", *COLUMNS)
with tempfile.TemporaryDirectory() as directory:
    scratch = Path(directory)
    if options.timed:  # imports are timed for neither side
        salnet.fit(torch.rand(1, 3, 64, 64), cache=False)
    for name in options.names:
        fit_model.cache_clear()
        for row in options.rows:
            for title, tasks in list_tasks(name, row).items():
                print_result(name, title, "salnet", np.mean([run_salnet(*t) for t in tasks], 0))
                has_peers = options.peers and row != "contaminated"
                for peer in options.peer_models if has_peers else ():
                    trials = {
                        str(settings): np.mean([run_peer(peer, settings, *t) for t in tasks], 0)
                        for settings in list_peer_settings(peer, len(tasks[0][0]))
                    }
                    best = max(trials, key=lambda key: trials[key][0])
                    print_result(name, title, f"{peer} {best}", trials[best])
for (title, model), by_name in list(results.items()):
    if by_name.keys() >= set(MVTEC_SETS):
        print_result("mean", title, model, np.mean([by_name[name] for name in MVTEC_SETS], 0))
