"""Digests, thumbnails and pixel statistics, from one full decoding of each image."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from salnet.data.images.bit_depth import PixelScale, PixelStatistics, fit_shared_range, split_rows
from salnet.data.images.conversion import Uint8Converter
from salnet.data.images.loading import Source, get_source_path, open_source
from salnet.utils.errors import ImageError

THUMBNAIL_SIDE, PREVIEW_SIDE = 32, 128
_MAX_FLOAT_SIDE = 2048  # a larger image is reduced first, to bound the memory


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """A summary of an image, of about a kilobyte without `preview`."""

    digest: str  # of the upright, full-size pixels
    file_digest: str  # of the file's bytes; `digest` if there is no file
    size: tuple[int, int]  # upright height and width
    thumbnail: bytes = field(repr=False)  # grey, THUMBNAIL_SIDE squared
    statistics: PixelStatistics | None  # None for 8 bits
    preview: bytes = field(default=b"", repr=False)  # gray, PREVIEW_SIDE squared, to find parts


def compute_fingerprint(source: Source, with_preview: bool = False) -> Fingerprint | ImageError:
    """Decode `source` in full. An error is returned, so that callers can list all of them."""
    path, file_digest = get_source_path(source), None
    if path and os.path.isfile(path):  # first, so that a file replaced meanwhile is detected
        with suppress(OSError):  # decoding reports it
            file_digest = compute_file_digest(path)
    try:
        with open_source(source) as raster:
            converter, size = Uint8Converter(raster, None), raster.size
            hasher, statistics = hashlib.sha256(repr(size).encode()), converter.statistics
            if statistics:  # hash the stored values, since the scale is not yet known
                hasher.update(repr((statistics.is_floating, raster.inverted)).encode())
                for strip in split_rows(np.asarray(raster.pixels)):
                    hasher.update(np.ascontiguousarray(strip, np.float64).data)
            else:
                hasher.update(converter.image.tobytes())
            image = converter.resize(2 * THUMBNAIL_SIDE, 2 * THUMBNAIL_SIDE).convert("L")
            preview = _compute_preview(converter) if with_preview else b""
    except ImageError as error:
        return error
    # Two steps alias less than one, so duplicates of any size have the same thumbnail.
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    digest = hasher.hexdigest()[:32]
    return Fingerprint(
        digest, file_digest or digest, size, thumbnail.tobytes(), statistics, preview
    )


def compute_file_digest(path: Path) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def fit_pixel_scale(fingerprints: Iterable[Fingerprint]) -> PixelScale | None:
    """Return one scale for those `fingerprints` that are deeper than 8 bits, if there are any."""
    statistics = [item.statistics for item in fingerprints if item.statistics]
    integers = fit_shared_range([item for item in statistics if not item.is_floating])
    floats = fit_shared_range([item for item in statistics if item.is_floating])
    return PixelScale(integers, floats) if statistics else None


def _compute_preview(converter: Uint8Converter) -> bytes:
    """Return `Fingerprint.preview`, stretched before rounding to keep a dark exposure's detail."""
    x_factor, y_factor = (1 + length // _MAX_FLOAT_SIDE for length in converter.image.size)
    image = converter.image.reduce((x_factor, y_factor)).convert("F")
    pixels = np.asarray(image.resize((PREVIEW_SIDE, PREVIEW_SIDE), reducing_gap=2.0))
    return bytes(np.rint(255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8))
