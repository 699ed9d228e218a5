"""Generated images, each with one small shape among clutter."""

import math
import random
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

from salnet.data.dataset import Box, Dataset, Sample
from salnet.data.datasets.download import fill_atomically
from salnet.data.fingerprints import compute_file_digest
from salnet.data.settings import DatasetSettings
from salnet.utils.files import get_cache_directory

CLASSES = ["cross", "ring", "square", "triangle"]
_IMAGES_PER_CLASS = 100
_SIDE_LENGTH, _RADIUS = 160, 11  # of an image and of a shape, in pixels
_OVERSAMPLING = 3


def load_demo(settings: DatasetSettings) -> Dataset:
    """Return the images, which are rendered into the cache on first use. `settings` is unused."""
    root = get_cache_directory() / "demo" / compute_file_digest(Path(__file__))[:8]
    samples, extent = [], 2 * _RADIUS / _SIDE_LENGTH
    for label, name in enumerate(CLASSES):
        for index in range(_IMAGES_PER_CLASS):
            rng = random.Random(f"place {name} {index}")
            left, top = (
                rng.uniform(3, _SIDE_LENGTH - 2 * _RADIUS - 3) / _SIDE_LENGTH for _ in "xy"
            )
            box = Box(label, left, top, left + extent, top + extent)
            samples.append(Sample(root / name / f"{index:03}.png", (label,), boxes=(box,)))
    fill_atomically(root, partial(_save_images, samples))
    return Dataset(CLASSES, samples)


def _save_images(samples: list[Sample], root: Path) -> None:
    for sample in samples:
        (directory := root / sample.path.parent.name).mkdir(exist_ok=True)
        rng = random.Random(f"{sample.labels} {sample.path.name}")
        _render_image(sample.boxes[0], rng).save(directory / sample.path.name)


def _render_image(box: Box, rng: random.Random) -> Image.Image:
    length, radius, width = (_OVERSAMPLING * size for size in (_SIDE_LENGTH, _RADIUS, 2))
    background = rng.randint(150, 220)
    image = Image.new("L", (length, length), background)
    draw = ImageDraw.Draw(image)
    # The clutter consists of the shapes' parts, so that counting strokes does not classify.
    for _ in range(rng.randint(25, 60)):
        x, y, color = rng.uniform(0, length), rng.uniform(0, length), rng.randint(20, 110)
        angle = rng.choice([0, 60, 90, 120, rng.uniform(0, 180)])
        if rng.random() < 0.3:
            bounds = (x - radius, y - radius, x + radius, y + radius)
            draw.arc(bounds, 2 * angle, 2 * angle + rng.uniform(60, 150), color, width)
        else:
            dx, dy = radius * math.cos(math.radians(angle)), radius * math.sin(math.radians(angle))
            draw.line((x - dx, y - dy, x + dx, y + dy), color, width)

    left, top, right, bottom = corners = tuple(length * edge for edge in box[1:])
    x, y, color = (left + right) / 2, (top + bottom) / 2, rng.randint(20, 110)
    draw.rectangle(corners, fill=background)
    match CLASSES[box.label]:
        case "cross":
            draw.line((left, y, right, y), color, width)
            draw.line((x, top, x, bottom), color, width)
        case "ring":
            draw.ellipse(corners, outline=color, width=width)
        case "square":
            draw.rectangle(corners, outline=color, width=width)
        case "triangle":
            draw.polygon([(x, top), (right, bottom), (left, bottom)], outline=color, width=width)
    return image.filter(ImageFilter.GaussianBlur(1)).reduce(_OVERSAMPLING)
