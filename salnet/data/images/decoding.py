"""Decoding a file to its stored values, upright."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from salnet.data.images.formats import MAX_PIXELS, TIFF_MAGIC, open_image, wrap_decode_errors
from salnet.data.images.roi import Roi
from salnet.utils.errors import ImageError
from salnet.utils.imports import isolate_imports

# Decoding at a reduced scale changes the pixels, so only JPEGs larger than this use it.
_DRAFT_PIXELS = 64_000_000
_BYTES_PER_PIXEL = {"WEBP": 16, "JPEG2000": 20, "AVIF": 12, "HEIF": 12}  # while decoding
_TIFF_MODES = {"MINISBLACK": "L", "MINISWHITE": "L", "RGB": "RGB", "PALETTE": "P"}
_LARGE_IMAGE_BYTES, _MAX_BYTES = 120_000_000, 1_200_000_000
_MEDIAN_STEP = 17  # pixels between the samples of an approximate median
_large_image_lock = threading.RLock()  # keeps peak memory independent of the thread count

type _Reserve = Callable[[int, int], None]  # takes the counts of pixels and of bytes to decode


@dataclass
class Raster:
    """A decoded image. The constructor applies `orientation` to `pixels`, in place."""

    pixels: Image.Image | np.ndarray  # an array is [H, W, C]; deep images are always arrays
    mode: str  # Pillow's name for the channels
    orientation: int = 1  # the EXIF value
    inverted: bool = False  # zero is white
    profile: bytes = b""  # ICC
    outside: np.ndarray | None = None  # bool [h, w]: the `pixels` outside the region of interest

    def __post_init__(self) -> None:
        if isinstance(self.pixels, np.ndarray):
            row_step = -1 if self.orientation in (3, 4, 6, 7) else 1
            values = self.pixels[::row_step, :: -1 if self.orientation in (2, 3, 7, 8) else 1]
            self.pixels = values.swapaxes(0, 1) if self.orientation > 4 else values
            self.size = self.pixels.shape[0], self.pixels.shape[1]
        else:
            if self.orientation > 1:
                exif = self.pixels.getexif()
                exif.clear()  # exif_transpose serializes the tags, and raises on malformed ones
                exif[ExifTags.Base.Orientation] = self.orientation
                ImageOps.exif_transpose(self.pixels, in_place=True)
            self.size = self.pixels.height, self.pixels.width
        if not all(self.size):
            raise ValueError("no pixels")

    @classmethod
    def from_image(cls, image: Image.Image, in_place: bool = True) -> Self:
        """Load a PIL `image`, which may be rotated in place if `in_place`."""
        image.load()  # some plugins apply the orientation themselves
        orientation, profile = _get_orientation(image), image.info.get("icc_profile") or b""
        if image.mode.startswith(("I", "F")):
            return cls(np.atleast_3d(np.asarray(image)), "L", orientation)
        image = image if in_place or orientation == 1 else image.copy()
        return cls(image, image.mode, orientation, profile=profile)

    def crop(self, box: tuple[int, int, int, int]) -> None:
        """Keep the pixels in `box` (left, top, right, bottom), clipped to the image."""
        left, top, right, bottom = np.round(box).clip(0, self.size[::-1] * 2).astype(int).tolist()
        if left >= right or top >= bottom:
            raise ValueError(f"no pixels in the box {box}")
        self.size = bottom - top, right - left
        if isinstance(self.pixels, np.ndarray):
            self.pixels = self.pixels[top:bottom, left:right]
        else:
            self.pixels = self.pixels.crop((left, top, right, bottom))

    def apply_roi(self, roi: Roi) -> None:
        """Reduce `pixels` to the crop of `roi`, and erase those outside it. `size` is unchanged."""
        roi.check_size(size := self.size)
        (rows, columns), inside = roi.compute_box(size), roi.compute_crop_mask(size)
        if not inside.any():
            raise ImageError("The region of interest (roi) is smaller than a pixel of the image.")
        self.crop((columns.start, rows.start, columns.stop, rows.stop))
        self.size, self.outside = size, ~inside
        if isinstance(self.pixels, np.ndarray):  # zeros could widen the range of a deep image
            median = np.quantile(self.pixels[inside][::_MEDIAN_STEP], 0.5, axis=0, method="lower")
            self.pixels = np.where(inside[..., None], self.pixels, median)
        else:
            self.pixels.paste(0, mask=Image.fromarray(self.outside))


@contextmanager
def decode_file(
    source: Path | bytes, min_side: int | None = None, max_pixels: int = MAX_PIXELS
) -> Iterator[Raster]:
    """Yield a file's first frame. A very large JPEG may be decoded at `min_side` or more."""

    def reserve_memory(pixel_count: int, byte_count: int) -> None:
        if pixel_count > max_pixels or byte_count > _MAX_BYTES:
            limit = min(max_pixels, pixel_count * _MAX_BYTES // byte_count) // 10**6
            raise Image.DecompressionBombError(f"It exceeds the limit of {limit} megapixels.")
        if byte_count > _LARGE_IMAGE_BYTES:
            stack.enter_context(_large_image_lock)

    path = Path("The image") if isinstance(source, bytes) else source
    with wrap_decode_errors(path), ExitStack() as stack:
        file = io.BytesIO(source) if isinstance(source, bytes) else path.open("rb")
        is_tiff = stack.enter_context(file).read(4) in TIFF_MAGIC
        raster = _decode_tiff(file, reserve_memory) if is_tiff else None
        raster = raster or _decode_image(open_image(file, path), file, min_side, reserve_memory)
        yield raster
        del raster.pixels  # before the lock is released


def is_deep_png(image: ImageFile.ImageFile) -> bool:
    """Whether the unloaded `image` is a 16-bit PNG, whose colors Pillow truncates to 8 bits."""
    return image.format == "PNG" and ";16" in str(image.tile[0].args)


def _get_orientation(image: Image.Image) -> int:
    exif = Image.Image.getexif(image)  # PNG's override would decode the pixels
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _decode_image(
    image: ImageFile.ImageFile, file: BinaryIO, min_side: int | None, reserve_memory: _Reserve
) -> Raster:
    height, width, pixel_count = image.height, image.width, image.height * image.width
    if is_deep_png(image):
        with isolate_imports():
            from imagecodecs import png_decode

        reserve_memory(pixel_count, 2 * len(image.getbands()) * pixel_count)
        file.seek(0)
        values = np.atleast_3d(png_decode(file.read()))
        mode = ("L", "LA", "RGB", "RGBA")[values.shape[2] - 1]
        return Raster(values, mode, _get_orientation(image))
    reserve_memory(pixel_count, _BYTES_PER_PIXEL.get(image.format or "", 4) * pixel_count)
    draft = min_side and pixel_count > _DRAFT_PIXELS and image.draft(None, (min_side, min_side))
    if not draft:
        return Raster.from_image(image)
    raster = Raster.from_image(image.resize(image.size, box=draft[1]))  # the box excludes padding
    raster.size = (width, height) if raster.orientation > 4 else (height, width)
    return raster


def _decode_tiff(file: BinaryIO, reserve_memory: _Reserve) -> Raster | None:
    """Return None for the color spaces and compressions that only Pillow converts."""
    with isolate_imports():
        import tifffile

    file_size = file.seek(0, os.SEEK_END)
    page = tifffile.TiffFile(file, offset=0).pages.first  # the caller closes `file`
    space = getattr(page.photometric, "name", "")
    space = "RGB" if space == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG else space
    mode = "CMYK" if space == "SEPARATED" and page.dtype == np.uint8 else _TIFF_MODES.get(space)
    if mode is None or page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return None
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > file_size:
        raise OSError("the file is truncated")
    reserve_memory(page.imagelength * page.imagewidth, page.nbytes)
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=2**24)[:, 0]
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    values = values.view(np.uint8) if values.dtype == bool else values
    if mode == "P" and page.colormap is not None:
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        values, mode = np.dstack([palette[values[..., 0]], values[..., 1:]]), "RGB"
    elif values.dtype == np.uint8 and page.bitspersample in range(1, 8):
        values *= 255 // (2**page.bitspersample - 1)
    alpha = {1: "a", 2: "A"}.get(next(iter(page.extrasamples), 0), "")  # "a" is premultiplied
    mode = "RGB" if mode == "L" and not alpha and values.shape[2] >= 3 else mode
    mode += "" if mode == "CMYK" else alpha
    orientation = page.tags.valueof("Orientation")
    orientation = int(orientation) if orientation in range(1, 9) else 1
    profile = page.iccprofile or b""
    return Raster(values[..., : len(mode)], mode, orientation, space == "MINISWHITE", profile)
