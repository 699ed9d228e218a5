"""Identifying image files, and the limits on their size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError

from salnet.utils.errors import ImageError
from salnet.utils.imports import isolate_imports

MAX_PIXELS = 256_000_000
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# EPS runs Ghostscript, IPTC may wrap an EPS, and Pillow only identifies the rest.
_UNSUPPORTED_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_FORMATS_WITH_SIGNATURE = {"JPEG", "PNG", "BMP", "WEBP", "GIF", "HEIF", "AVIF", "JPEG2000"}
# Rarer formats share their suffixes with other files (.pcd, .fit, .bw), so content decides.
_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .tif .tiff .bmp .webp .gif .pbm .pgm .ppm .pnm .pfm "  # noqa: SIM905
    ".heic .heics .heif .heifs .hif .avif .avifs .jp2 .j2k .j2c .jpc .jpf .jpx "
    ".tga .pcx .ico .sgi .qoi .dds .psd".split()
)


def is_image_file(path: Path) -> bool:
    """Whether the suffix or, failing that, the content of `path` is an image's."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not os.path.isfile(path):  # opening a pipe would block
        return False
    with suppress(ImageError), wrap_decode_errors(path), path.open("rb") as file:
        if file.read(4) not in TIFF_MAGIC:
            image = open_image(file, path)
            if image.format not in _FORMATS_WITH_SIGNATURE:  # the header may match by chance
                image.load()
        return True
    return False


@contextmanager
def wrap_decode_errors(name: object) -> Iterator[None]:
    """Convert any exception from a decoder to an `ImageError` that starts with `name`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name}: too large; resize it. {error}") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name}: empty, damaged or not an image") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise ImageError(f"{name}: cannot be read ({reason})") from error


def open_image(file: BinaryIO, path: Path) -> ImageFile.ImageFile:
    """Read the header of `file`, opened from `path`, without registering a plugin in Pillow."""
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(8)[4:] != b"ftyp":
            raise
        with isolate_imports():
            from pillow_heif import HeifImageFile

        file.seek(0)
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    if image.format == "TGA" and path.suffix.lower() not in _SUFFIXES:
        file.seek(-18, os.SEEK_END)  # TGA has no signature, only an optional footer
        if file.read(16) != b"TRUEVISION-XFILE":
            raise UnidentifiedImageError
    if image.format in _UNSUPPORTED_FORMATS:
        raise UnidentifiedImageError
    return image
