"""The region of interest, outside which no pixel affects a model."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from salnet.utils.errors import ImageError

type Size = tuple[int, int]  # height and width


@dataclass(frozen=True, eq=False)
class Roi:
    """A mask for images of its aspect ratio, at any resolution.

    Extractors and heads see only the crop: the region's bounding box, black outside the region.
    An `Explanation` pastes their maps back into the whole image.

    Args:
        mask: bool [H, W], true inside the region. None is the whole image.
        bounds: the start and stop of its rows, and of its columns.
        text: the mask as a PNG file in Base64, for model files and cache keys.
    """

    mask: np.ndarray | None = None
    bounds: tuple[tuple[int, int], ...] = ()
    text: str | None = None

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Wrap `mask`, bool [H, W], which is not empty."""
        image, file = Image.fromarray(mask), io.BytesIO()
        image.save(file, "PNG")
        left, top, right, bottom = image.getbbox() or (0, 0, 0, 0)
        return cls(mask, ((top, bottom), (left, right)), base64.b64encode(file.getvalue()).decode())

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """Rebuild the region that has this `text`."""
        if text is None:
            return cls()
        image = Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"])
        return cls.from_mask(np.asarray(image.convert("L")) > 0)

    def check_size(self, size: Size) -> None:
        """Raise `ImageError` unless an image of `size` has the mask's aspect ratio."""
        if self.mask is not None and not has_aspect_ratio(self.mask, size):
            raise ImageError(
                f"The image is {size[1]} x {size[0]}, but the region of interest (roi) is "
                f"{self.mask.shape[1]} x {self.mask.shape[0]}, which is another aspect ratio."
            )

    def compute_box(self, size: Size) -> list[slice]:
        """Return the crop's rows and columns in an image of `size`, by the pixels' centers."""
        if self.mask is None:
            return [slice(0, length) for length in size]
        box = []
        for bounds, length, mask_length in zip(self.bounds, size, self.mask.shape, strict=True):
            start, stop = (math.ceil(bound * length / mask_length - 0.5) for bound in bounds)
            box.append(slice(min(start, length - 1), max(stop, min(start + 1, length))))
        return box

    def compute_crop_size(self, size: Size) -> Size:
        """Return the crop's height and width in an image of `size`."""
        rows, columns = self.compute_box(size)
        return rows.stop - rows.start, columns.stop - columns.start

    def compute_crop_mask(self, size: Size) -> np.ndarray:
        """Return which pixels of the crop of an image of `size` are in the region, bool [h, w]."""
        assert self.mask is not None
        rows, columns = (
            (2 * np.arange(span.start, span.stop) + 1) * mask_length // (2 * length)
            for span, length, mask_length in zip(
                self.compute_box(size), size, self.mask.shape, strict=True
            )
        )
        return np.asarray(self.mask[rows][:, columns])

    def compute_cell_mask(self, shape: Size) -> np.ndarray | None:
        """Return which of the crop's `shape` cells overlap the region, or None without a mask."""
        if self.mask is None:
            return None
        covered = self.mask[tuple(slice(*bounds) for bounds in self.bounds)]
        for count in shape:  # each pass transposes
            edges = [index * len(covered) / count for index in range(count + 1)]
            spans = [slice(int(edges[i]), math.ceil(edges[i + 1])) for i in range(count)]
            covered = np.stack([covered[span].any(0) for span in spans], 1)
        return covered

    def crop(self, values: Tensor) -> Tensor:
        """Return the crop [..., h, w] of `values` [..., H, W], with zeros outside the region."""
        if self.mask is None:
            return values
        size = values.shape[-2], values.shape[-1]
        self.check_size(size)
        inside = torch.from_numpy(self.compute_crop_mask(size)).to(values.device)
        rows, columns = self.compute_box(size)
        return values[..., rows, columns].where(inside, values.new_zeros(()))

    def paste(self, values: Tensor, size: Size, fill: float | Tensor = 0) -> Tensor:
        """Invert `crop` for an image of `size`, with `fill` outside the region."""
        if self.mask is None:
            return values
        rows, columns = self.compute_box(size)
        margins = columns.start, size[1] - columns.stop, rows.start, size[0] - rows.stop
        inside = F.pad(torch.from_numpy(self.compute_crop_mask(size)), margins)
        return F.pad(values, margins).where(inside.to(values.device), fill)

    def to_image_fractions(self, points: Tensor, size: Size) -> Tensor:
        """Map y and x [..., 2] from fractions of the crop to fractions of an image of `size`."""
        if self.mask is None:
            return points
        origin = points.new_tensor([span.start for span in self.compute_box(size)])
        pixels = origin + points * points.new_tensor(self.compute_crop_size(size))
        return pixels / points.new_tensor(size)


WHOLE_IMAGE = Roi()


def has_aspect_ratio(mask: np.ndarray, size: Size) -> bool:
    """Compare aspect ratios to 1%, plus the rounding of the smaller image's sides."""
    error = abs(mask.shape[0] * size[1] - mask.shape[1] * size[0])
    return bool(error <= 0.01 * mask.shape[0] * size[1] + max(*mask.shape, *size))
