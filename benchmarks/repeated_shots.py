"""Repeated shots of one part: which are joined, whether a requested recall holds, and the cost.

    python benchmarks/repeated_shots.py joins DIRECTORY... [--parts 500] [--harsh]
    python benchmarks/repeated_shots.py recall DATA [--parts 120] [--normal good] [KEY=VALUE...]
    python benchmarks/repeated_shots.py scaling 1000 10000 100000

Each image of the data counts as a different part, and its shots are simulated. DATA is a directory
of classes, or ELPV's labels.csv. KEY=VALUE are settings of `salnet train`.
"""

from common import CPU, load_splits, print_row

import argparse
import io
import time
from collections import Counter
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

from salnet.cli.config import read_settings
from salnet.data.fingerprints import PREVIEW_SIDE
from salnet.data.inputs import build_dataset
from salnet.data.labels.directories import find_images
from salnet.data.splits.parts import find_parts
from salnet.data.validation import check_images
from salnet.methods.registry import resolve_settings
from salnet.training.pipeline import fit_dataset

DEFECTIVE_FRACTION = 0.4


def load_gray_image(path):
    image = Image.open(path).convert("L")
    return image.reduce(2) if max(image.size) > 800 else image


def simulate_shot(image, rng, is_harsh=False):
    """A JPEG with another turn, crop, size, flip, focus, exposure, gamma, lighting and noise."""
    max_angle, noise = (5, 3) if is_harsh else (3, 2)
    image = image.resize((256, 256)) if is_harsh else image
    image = image.rotate(rng.uniform(-max_angle, max_angle), Image.Resampling.BILINEAR)
    left, top, right, bottom = (rng.uniform(0, 0.06, 4) * (2 * image.size)).tolist()
    image = image.crop((left, top, image.width - right, image.height - bottom))
    if rng.random() < 0.25:
        image = image.transpose(int(rng.integers(2)))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.7)))) / 255
    y, x = np.ogrid[-1 : 1 : image.height * 1j, -1 : 1 : image.width * 1j]
    lighting = 1 + rng.uniform(-0.15, 0.15) * x + rng.uniform(-0.15, 0.15) * y
    pixels = 255 * rng.uniform(0.6, 1.3) * lighting * pixels ** rng.uniform(0.8, 1.25)
    pixels = (pixels + rng.normal(0, noise, pixels.shape)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(75, 96)))
    return Image.open(file)


def compute_join_rates(parts, groups):
    """Percentages: of pairs of shots that are joined, and of images joined to another part."""
    same_part, same_group = (np.equal.outer(names, names) for names in (parts, groups))
    pair_count = same_part.sum() - len(parts)
    joined_count = (same_part & same_group).sum() - len(parts)
    mixed = float(100 * (same_group & ~same_part).any(1).mean())
    return float(100 * joined_count / pair_count) if pair_count else "-", mixed


def measure_joins(arguments):
    print_row("data", "images", "shots joined, %", "parts mixed, %", "CPU ms an image")
    for directory in arguments.directories:
        rng = np.random.default_rng(1)
        paths = rng.permutation(find_images(directory))[: arguments.parts]
        originals = list(enumerate(map(load_gray_image, paths)))
        shots = [
            (part, simulate_shot(image, rng, arguments.harsh))
            for part, image in originals[: arguments.parts // 5]
            for _ in range(1 + part % 5)
        ]
        for items in [shots] if arguments.harsh else [originals, shots]:
            parts, images = zip(*items, strict=True)
            started = time.process_time()
            samples = check_images(build_dataset(images, None), CPU)[0].train
            milliseconds = 1e3 * (time.process_time() - started) / len(images)
            rates = compute_join_rates(parts, [sample.group for sample in samples])
            name = f"{directory}, {'shots' if items is shots else 'as published'}"
            print_row(name, len(images), *rates, milliseconds)


def write_shots(arguments, output_directory):
    """Write two to four shots of each part, as <class>/<part>_<shot>.png."""
    if arguments.data.is_file():
        rows = map(str.split, arguments.data.read_text().splitlines())
        labels = {arguments.data.parent / row[0]: float(row[1]) >= 0.5 for row in rows}
    else:
        labels = {p: p.parent.name != arguments.normal for p in find_images(arguments.data)}
    rng, defective_count = np.random.default_rng(0), round(DEFECTIVE_FRACTION * arguments.parts)
    remaining = Counter({True: defective_count, False: arguments.parts - defective_count})
    for part, path in enumerate(rng.permutation(sorted(labels))):
        remaining[labels[path]] -= 1
        if remaining[labels[path]] >= 0:
            directory = output_directory / ("defect" if labels[path] else "good")
            directory.mkdir(exist_ok=True)
            image = load_gray_image(path)
            for index in range(2 + part % 3):
                simulate_shot(image, rng).save(directory / f"{part}_{index}.png", compress_level=1)


def evaluate_split(split, settings):
    """Test recall, false alarms, out-of-fold AUROC and test AUROC."""
    method, features = resolve_settings(settings.model, settings.features)
    result = fit_dataset(split, features, method, settings.seed, CPU, settings.decision)
    model, decision = result.model, result.model.decision
    scores = model.score_images(result.cells.get_cells(split.test, "Testing"))
    is_defective = np.array([sample.labels != (split.background,) for sample in split.test])
    flagged = model.flagged(scores).numpy()
    held_targets = decision.get_alarm_targets(decision.held_targets) > 0
    return (
        flagged[is_defective].mean(),
        flagged[~is_defective].mean(),
        roc_auc_score(held_targets, model.alarm(decision.held_scores)),
        roc_auc_score(is_defective, model.alarm(scores)),
    )


def measure_recall(arguments):
    with TemporaryDirectory() as directory:
        write_shots(arguments, Path(directory))
        overrides = ["dataset=folder", f"dataset.root={directory}", "dataset.splits=20"]
        overrides += ["decision.recall=0.9", *arguments.overrides]
        splits, settings = load_splits(*overrides), read_settings(overrides)
        samples, rows = splits[0].samples, []
        parts = [sample.path.stem.partition("_")[0] for sample in samples]
        rates = compute_join_rates(parts, [sample.group for sample in samples])
        print_row("images", len(samples), "shots joined, parts mixed, %", *rates)
        print_row("split", "recall", "false alarms", "out-of-fold AUROC", "test AUROC")
        for index, split in enumerate(splits):
            rows.append([100 * float(value) for value in evaluate_split(split, settings)])
            print_row(index, *rows[-1])
        print_row("mean", *map(mean, zip(*rows, strict=True)))


def measure_scaling(arguments):
    """Each generated texture has two shots, with independent noise and a shift."""
    print_row("images", "shots joined, %", "parts found", "CPU ms an image")
    for image_count in arguments.counts:
        rng, previews = np.random.default_rng(0), []
        for _ in range(image_count // 2):
            texture = gaussian_filter(rng.normal(128, 160, (PREVIEW_SIDE + 4,) * 2), 1.5)
            for left, top in rng.integers(0, 5, (2, 2)):
                pixels = texture[top : top + PREVIEW_SIDE, left : left + PREVIEW_SIDE]
                pixels = pixels + rng.normal(0, 8, pixels.shape)
                previews.append(pixels.clip(0, 255).astype(np.uint8).tobytes())
        started = time.process_time()
        parts = np.array(find_parts(previews, CPU))
        milliseconds = 1e3 * (time.process_time() - started) / len(parts)
        joined = float(100 * (parts[::2] == parts[1::2]).mean())
        print_row(len(parts), joined, len(set(parts)), milliseconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    joins, recall, scaling = map(commands.add_parser, ("joins", "recall", "scaling"))
    joins.add_argument("directories", type=Path, nargs="+")
    joins.add_argument("--parts", type=int, default=500, help="of which a fifth get shots")
    joins.add_argument("--harsh", action="store_true", help="256 pixels, more noise and turn")
    joins.set_defaults(measure=measure_joins)
    recall.add_argument("data", type=Path)
    recall.add_argument("overrides", nargs="*")
    recall.add_argument("--parts", type=int, default=120)
    recall.add_argument("--normal", default="good", help="the class of good images")
    recall.set_defaults(measure=measure_recall)
    scaling.add_argument("counts", type=int, nargs="+")
    scaling.set_defaults(measure=measure_scaling)
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
