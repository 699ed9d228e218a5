"""Polygon and run-length annotations, rasterized on demand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from salnet.data.images.decoding import Raster
from salnet.data.images.formats import MAX_PIXELS
from salnet.utils.errors import SalnetError


@dataclass
class Drawing:
    """The shapes on the image `name`: polygons (x, y, x, y, ...) and COCO run lengths."""

    name: str
    height: int
    width: int
    polygons: Sequence[Sequence[float]] = ()
    runs: Sequence[Sequence[int] | str] = ()
    orientation: int = 1  # the EXIF orientation to apply after rasterizing

    def __call__(self) -> np.ndarray:
        """Rasterize the union of the shapes as uint8 [H, W]."""
        if min(self.height, self.width) < 1 or self.height * self.width > MAX_PIXELS:
            raise SalnetError(f"{self.name} has the invalid size {self.width} x {self.height}")
        image = Image.new("L", (self.width, self.height))
        for polygon in self.polygons:
            points = np.reshape(polygon, (-1, 2))
            # Pillow fills both boundary pixels, so the right and bottom edges move in by one.
            lower = np.floor(points.min(0) + 0.5)
            upper = np.maximum(lower, np.floor(points.max(0) - 0.5))
            vertices = np.floor(points).clip(lower, upper).ravel().tolist()
            ImageDraw.Draw(image).polygon(vertices, fill=1, outline=1)
        mask = np.array(image)
        for counts in self.runs:
            lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
            if sum(lengths) != mask.size or min(lengths) < 0:
                raise SalnetError(f"the run lengths of {self.name} do not add up to its size")
            mask |= np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(self.width, -1).T
        return np.asarray(Raster(mask, "L", self.orientation).pixels)


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's signed varints. pycocotools returns uninitialized memory for short input."""
    lengths: list[int] = []
    value = shift = 0
    for character in text:
        continues, digit = divmod(ord(character) - 48, 32)
        value, shift = value + (digit << shift), shift + 5
        if not continues:
            value -= (digit >= 16) << shift
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))  # delta-encoded
            value = shift = 0
    return lengths
