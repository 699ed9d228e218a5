"""Training again after a few images move to another class's folder, against the first run.

python benchmarks/retraining.py [FOLDER] [--images N] [--features sift backbone] [KEY=VALUE ...]

It trains again twice: by the same command, and with the first run's settings.
FOLDER holds class folders, and is only read. By default it is Scene-15.
"""

from common import print_row, run_training

import argparse
import random
import shutil
import tempfile
from pathlib import Path

from salnet.data.labels.directories import find_images
from salnet.utils.files import get_data_directory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("given", nargs="*", metavar="FOLDER or KEY=VALUE")
parser.add_argument("--images", type=int, default=1500)
parser.add_argument("--moved", type=int, default=5)
parser.add_argument("--features", nargs="+", default=["sift", "backbone"])
arguments = parser.parse_intermixed_args()
overrides = [word for word in arguments.given if "=" in word]
source = next((Path(w) for w in arguments.given if "=" not in w), get_data_directory() / "scene15")

print_row("features", "images", "run", "seconds", "of the first run's", "mAP", "seconds by stage")
for features in arguments.features:
    with tempfile.TemporaryDirectory() as directory:
        paths, root = sorted(find_images(source)), Path(directory, "images")
        random.Random(0).shuffle(paths)
        copies = [root / p.parent.name / f"{n}{p.suffix}" for n, p in enumerate(paths)]
        copies = copies[: arguments.images]
        for path, copy in zip(paths, copies, strict=False):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        command = ["dataset=folder", f"dataset.root={root}", f"features={features}", *overrides]
        first = run_training(
            *command, output=f"{directory}/first", SALNET_CACHE=f"{directory}/cache"
        )
        for copy in copies[: arguments.moved]:
            copy.rename(next(p.parent for p in copies if p.parent != copy.parent) / copy.name)
        again = run_training(*command, SALNET_CACHE=f"{directory}/cache")
        kept = run_training(
            *command, f"settings_from={directory}/first", SALNET_CACHE=f"{directory}/cache"
        )
    for name, item in {"first": first, "again": again, "with settings_from": kept}.items():
        stages = {stage: round(elapsed, 1) for stage, elapsed in item["seconds"].items()}
        ratio = item["wall"] / first["wall"]
        print_row(features, len(copies), name, item["wall"], ratio, 100 * item["map"], stages)
