"""How often `salnet predict` reports drift on batches like training's, and on altered ones.

python benchmarks/drift.py MODEL DIR

DIR has a subdirectory for each class, of images that MODEL was not trained on. Batches are drawn
from them with replacement, so a small DIR overstates the false alarms of large batches.
"""

from common import print_row

import sys
from collections import Counter
from pathlib import Path

import torch
from PIL import Image, ImageFilter

import salnet
from salnet.features.cells import Cells
from salnet.report.drift import DriftMonitor

BATCH_COUNTS = {5: 100, 10: 100, 100: 100, 10_000: 3}  # by batch size
DEFECT_FRACTIONS = 0, 0.05, 0.5
ALTERED_COUNT = 20
ALTERATIONS = {
    "20% darker": lambda image: image.point(lambda value: 0.8 * value),
    "10% smaller": lambda image: image.resize([round(0.9 * side) for side in image.size]),
    "gray": lambda image: image.convert("L"),
    "defocused": lambda image: image.filter(ImageFilter.GaussianBlur(max(image.size) / 200)),
}


def score_images(model, images):
    """Return the thumbnails, sizes and scores of `images`."""
    batches = []
    for cells in model.collate_batches(model.encode(images)):
        level = next(iter(cells.values()))
        batches.append((level.thumbnails, torch.tensor(level.sizes), model.forward_head(cells)))
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]


def list_drifted_statistics(model, scored, indices):
    monitor = DriftMonitor(model, len(indices))
    for chunk in indices.split(1000):
        thumbnails, sizes, scores = (tensor[chunk] for tensor in scored)
        monitor.add({"image": Cells(torch.empty(0), [], sizes.tolist(), thumbnails)}, scores)
    return [item.name for item in monitor.compare_statistics() if item.drifted_count]


def main(model_path, directory):
    model, paths = salnet.load(model_path), sorted(Path(directory).glob("*/*"))
    is_good = torch.tensor([path.parent.name == model.background for path in paths])
    scored, generator = score_images(model, paths), torch.Generator().manual_seed(0)
    print_row("defects", *(f"batches of {size}" for size in BATCH_COUNTS), "statistics")
    for fraction in DEFECT_FRACTIONS:
        weights = torch.where(is_good, (1 - fraction) / is_good.sum(), fraction / (~is_good).sum())
        rates, names = [], Counter()
        for size, count in BATCH_COUNTS.items():
            batches = weights.expand(count, -1).multinomial(size, True, generator=generator)
            results = [list_drifted_statistics(model, scored, indices) for indices in batches]
            rates.append(f"{sum(map(bool, results))}/{count}")
            names.update(name for result in results for name in result)
        print_row(f"{fraction:.0%}", *rates, dict(names))
    rows = is_good.float().multinomial(ALTERED_COUNT, generator=generator)
    originals = [Image.open(paths[row]).convert("RGB") for row in rows]
    for name, alter in ALTERATIONS.items():
        altered = score_images(model, list(map(alter, originals)))
        print_row(name, *list_drifted_statistics(model, altered, torch.arange(ALTERED_COUNT)))


if __name__ == "__main__":
    main(*sys.argv[1:])
