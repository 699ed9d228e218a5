"""Make a folder data set with rare classes whose defects cover under 1% of each image.

    python benchmarks/defects.py PHOTOS OUT
    python train.py dataset=folder dataset.root=OUT features=backbone

The backgrounds are crops of any photographs, and no photograph is in both train and test.
"""

import argparse
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

from salnet.data.labels.directories import find_images

SIDE, OVERSAMPLING = 320, 3
COUNTS = {"good": 200, "scratch": 40, "hole": 24, "stain": 16, "crack": 12}  # in each of two parts


def draw_defect_mask(kind, rng):
    side_length, radius = SIDE * OVERSAMPLING, rng.uniform(8, 14) * OVERSAMPLING
    mask = Image.new("L", (side_length, side_length))
    draw = ImageDraw.Draw(mask)
    x, y = (rng.uniform(0.08, 0.92) * side_length for _ in range(2))
    angle = rng.uniform(0, math.pi)
    dx, dy = 1.6 * radius * math.cos(angle), 1.6 * radius * math.sin(angle)
    if kind == "scratch":
        draw.line((x - dx, y - dy, x + dx, y + dy), 255, 2 * OVERSAMPLING)
    elif kind == "crack":
        steps = [(x + dx * t / 3, y + dy * t / 3) for t in range(-3, 4)]
        draw.line([(a + rng.gauss(0, 9), b + rng.gauss(0, 9)) for a, b in steps], 255, 5)
    elif kind != "good":
        radius *= 0.6 if kind == "hole" else 1
        draw.ellipse(
            (x - radius, y - radius, x + radius, y + radius), 255 if kind == "hole" else 190
        )
    return mask.filter(ImageFilter.GaussianBlur(9 if kind == "stain" else 1)).reduce(OVERSAMPLING)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    photos, rng = find_images(arguments.photos), random.Random(0)
    colors = {"scratch": "#f0f0f0", "stain": "#7a4a10"}
    for part, backgrounds in (("train", photos[::2]), ("test", photos[1::2])):
        for kind, count in COUNTS.items():
            (arguments.out / part / kind).mkdir(parents=True)
            for index in range(count):
                photo = Image.open(rng.choice(backgrounds)).convert("RGB")
                side_length = min(photo.size) * rng.uniform(0.7, 1)
                left, top = (rng.uniform(0, length - side_length) for length in photo.size)
                image = photo.resize(
                    (SIDE, SIDE), box=(left, top, left + side_length, top + side_length)
                )
                image.paste(colors.get(kind, "#101010"), mask=draw_defect_mask(kind, rng))
                image.save(arguments.out / part / kind / f"{index}.jpg", quality=92)


if __name__ == "__main__":
    main()
