"""Scene-15 from a cold cache on two processes, and at ten times the size.

Name `processes` or `images` to run only that.
"""

from common import print_row, run_training

import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from salnet.utils.devices import parallel_map
from salnet.utils.files import get_data_directory

# What each crop takes off the left, top, right and bottom. Each is also flipped.
CROPS = [(0, 0, 0, 0), (8, 8, 0, 0), (0, 8, 8, 0), (8, 0, 0, 8), (0, 0, 8, 8)]


def processes():
    """Three pairs of runs, since one run's time varies by a tenth."""
    print_row(
        "seconds: one process of one thread", "two", "ratio", "without starting Python", "mAP"
    )
    for _ in range(3):
        one, two = (
            run_training(
                "dataset=scene15", f"trainer.devices={count}", cold=True, OMP_NUM_THREADS="1"
            )
            for count in (1, 2)
        )
        inside = one["seconds"]["total"] / two["seconds"]["total"]
        both = " and ".join(f"{100 * item['map']:.3f}" for item in (one, two))
        print_row(one["wall"], two["wall"], one["wall"] / two["wall"], inside, both)


def write_variants(source, directory):
    (directory := directory / source.parent.name).mkdir(exist_ok=True)
    with Image.open(source) as image:
        for index, border in enumerate(CROPS):
            cropped = ImageOps.crop(image, border)
            for side_length, variant in (("l", cropped), ("r", ImageOps.mirror(cropped))):
                variant.save(directory / f"{source.stem}-{index}{side_length}.jpg", quality=90)


def images():
    """Variants of one image fall on both sides of the split, so accuracy means nothing here."""
    with tempfile.TemporaryDirectory() as directory:
        sources = sorted((get_data_directory() / "scene15").rglob("*.jpg"))
        list(parallel_map(lambda source: write_variants(source, Path(directory)), sources))
        larger = ["dataset=folder", f"dataset.root={directory}", "dataset.train_per_class=1000"]
        small, large = run_training("dataset=scene15", cold=True), run_training(*larger, cold=True)
    print_row("images", "seconds", "peak GB", "seconds by stage")
    for count, item in ((len(sources), small), (2 * len(CROPS) * len(sources), large)):
        print_row(
            count, item["wall"], item["memory"], {k: round(v) for k, v in item["seconds"].items()}
        )


for part in (processes, images):
    if part.__name__ in sys.argv or len(sys.argv) == 1:
        part()
