"""The one conversion from a file, a PIL image, an array or a tensor to pixels."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from salnet.data.images.bit_depth import PixelScale as PixelScale
from salnet.data.images.conversion import Uint8Converter
from salnet.data.images.decoding import Raster, decode_file, is_deep_png
from salnet.data.images.formats import is_image_file as is_image_file
from salnet.data.images.formats import wrap_decode_errors
from salnet.data.images.roi import WHOLE_IMAGE, Roi
from salnet.utils.errors import SalnetError

_EXPECTED = "Expected [B, 1 or 3, H, W], as uint8 or as floats from 0 to 1"
_DEEP_DTYPES = (torch.uint16, torch.int16, torch.uint32, torch.int32)
_FLOAT_RANGE = (-0.2, 1.2)  # augmentation and resampling overshoot 0 to 1


@dataclass(frozen=True)
class Crop:
    """Part of an image file: left, top, right and bottom in pixels, clipped to the image."""

    path: Path
    box: tuple[int, int, int, int]


@dataclass(frozen=True)
class MaskedImage:
    """An image that decodes to the crop of `roi`, and keeps its whole size. See `apply_roi`."""

    source: "Source"
    roi: Roi


@dataclass(frozen=True)
class Upload:
    """An image file in memory, which is refused above `max_pixels`."""

    content: bytes
    max_pixels: int
    decoded: "DecodedImage | None" = None  # the cached result of `load_input`


Source = Tensor | np.ndarray | Image.Image | str | os.PathLike[str] | Crop | MaskedImage | Upload
Images = Source | Sequence[Source]


class DecodedImage(NamedTuple):
    """An upright image at its `compute_resized_size`."""

    pixels: Tensor  # [1 or 3, H, W], from 0 to 255
    size: tuple[int, int]  # height and width before resizing


def to_sources(images: Images) -> list[Source]:
    """Return one entry per image, for `images` that are a batch, an iterable or one image."""
    if isinstance(images, np.ndarray) and images.ndim == 1 and images.dtype.kind in "OU":
        return list(images.tolist())  # paths or images, from scikit-learn's splitters
    if isinstance(images, Tensor | np.ndarray) and images.ndim != 4:
        raise SalnetError(
            f"images has shape {list(images.shape)}. {_EXPECTED}. Put a single image in a list."
        )
    if isinstance(images, Image.Image | str | os.PathLike | Crop):
        return [images]
    if not isinstance(images, Iterable):
        raise SalnetError(f"images must be a list or a tensor, not {type(images).__name__}.")
    return list(images)


def load_image(source: Source, max_side: int, scale: PixelScale | None = None) -> DecodedImage:
    """Decode `source` to uint8, resized for `max_side`, with the model's `scale` if it is deep."""
    if isinstance(source, Tensor | np.ndarray):
        source = _quantize_pixels(source, scale)
        if max(source.shape[1:]) <= max_side:  # it stays on its device
            return DecodedImage(source, (source.shape[1], source.shape[2]))
    with open_source(source, 4 * max_side) as raster:
        height, width = raster.size if raster.outside is None else raster.outside.shape
        image = Uint8Converter(raster, scale).resize(*compute_resized_size(height, width, max_side))
    pixels = torch.from_numpy(np.atleast_3d(np.array(image)))
    return DecodedImage(pixels.permute(2, 0, 1), raster.size)


def load_input(source: Source, roi: Roi, max_side: int, scale: PixelScale | None) -> DecodedImage:
    """Decode the `roi` of `source` for a model, which never infers the range of floats."""
    if isinstance(source, Upload) and source.decoded:
        return source.decoded
    return load_image(apply_roi(source, roi), max_side, scale or PixelScale())


def apply_roi(source: Source, roi: Roi) -> Source:
    """Return a source that holds only the pixels of `source` that are inside `roi`."""
    return source if roi.mask is None else MaskedImage(source, roi)


def load_roi(source: Source | None, key: str) -> Roi:
    """Read a region of interest: the pixels that are neither black nor transparent.

    Args:
        source: an image, or None for the whole image.
        key: the argument's name, for errors.
    """
    if source is None:
        return WHOLE_IMAGE
    path = get_source_path(source)
    try:
        with open_source(source) as raster:
            pixels = raster.pixels
            values = pixels if isinstance(pixels, np.ndarray) else np.array(pixels.convert("RGBA"))
    except SalnetError as error:
        raise SalnetError(f"{key}: {error}") from error
    colors, alpha = np.dsplit(values, [3 if values.shape[2] > 2 else 1])
    levels = colors.max() - colors.min(2) if raster.inverted else colors.max(2)
    is_lossy = path and path.suffix.lower() in (".jpg", ".jpeg", ".webp")  # noise around edges
    mask = (levels > (levels.max() / 2 if is_lossy else 0)) & alpha.all(2)
    if not mask.any():
        raise SalnetError(
            f"{key}: every pixel of {path or 'the image'} is black or transparent, so the region "
            "of interest is empty. Draw the region in white."
        )
    return Roi.from_mask(mask)


def compute_resized_size(height: int, width: int, max_side: int) -> tuple[int, int]:
    """Scale `height` and `width`, which may be symbolic, down to fit `max_side`.

    A panorama longer than 4:1 keeps up to twice the pixels of a square of `max_side`.
    """
    minimum, maximum = torch.sym_min, torch.sym_max
    area_scale = max_side * (2 / (width * height)) ** 0.5
    panorama_scale = minimum(max_side / (4 * minimum(width, height)), area_scale)
    scale: Any = minimum(1.0, maximum(max_side / maximum(width, height), panorama_scale))
    return maximum(1, round(height * scale)), maximum(1, round(width * scale))


def validate_pixels(image: Tensor | np.ndarray, scale: PixelScale | None = None) -> Tensor:
    """Return `image` as [1 or 3, H, W]: uint8 unchanged, other types through `scale_pixels`."""
    pixels = to_channels_first(image)
    return pixels if pixels.dtype == torch.uint8 else scale_pixels(pixels, scale)


def scale_pixels(pixels: Tensor, scale: PixelScale | None) -> Tensor:
    """Map `pixels` of any shape to float32 from 0 to 255, differentiably and traceably.

    The range depends on the dtype, never on the values. Floats run from 0 to 1. Integers run from
    0 to 255, except that 16- and 32-bit ones take the range in the model's `scale`, if it has one.
    """
    values = pixels.float()
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        _check_range(values, *_FLOAT_RANGE)
        return (255 * values).clamp(0, 255)
    if pixels.dtype in _DEEP_DTYPES and scale and scale.integers:
        black, white = scale.integers
        return ((values - black) * (255 / (white - black or 1))).round().clamp(0, 255)
    if pixels.dtype != torch.uint8:
        _check_range(values, 0, 255)
    return values


def get_source_path(source: Source) -> Path | None:
    """Return the file that `source` names, if it is a path or a `Crop`."""
    source = source.source if isinstance(source, MaskedImage) else source
    name = source.path if isinstance(source, Crop) else source
    return Path(os.path.expanduser(name)) if isinstance(name, str | os.PathLike) else None


@contextmanager
def open_source(source: Source, min_side: int | None = None) -> Iterator[Raster]:
    """Yield the stored values of `source`. For `min_side`, see `decode_file`."""
    if isinstance(source, MaskedImage):
        image, roi = source.source, source.roi
        if isinstance(image, Tensor | np.ndarray):
            image = to_channels_first(image)
            if image.is_floating_point():  # values outside the region may be NaN or out of range
                image = roi.paste(roi.crop(image), (image.shape[1], image.shape[2]))
        with open_source(image) as raster:  # a reduced JPEG would mix pixels across the boundary
            raster.apply_roi(roi)
            yield raster
    elif isinstance(source, Tensor | np.ndarray):
        pixels = to_channels_first(source)
        pixels = pixels if pixels.dtype in _DEEP_DTYPES else _quantize_pixels(pixels, None)
        yield Raster(pixels.cpu().numpy().transpose(1, 2, 0), "L" if len(pixels) == 1 else "RGB")
    elif isinstance(source, Upload):
        with decode_file(source.content, min_side, source.max_pixels) as raster:
            yield raster
    elif path := get_source_path(source) or _get_unloaded_path(source):
        with decode_file(path, None if isinstance(source, Crop) else min_side) as raster:
            if isinstance(source, Crop):
                raster.crop(source.box)
            yield raster
    elif isinstance(source, Image.Image):
        with wrap_decode_errors(getattr(source, "filename", "") or "A PIL image"):
            yield Raster.from_image(source, in_place=False)
    else:
        raise SalnetError(f"Expected a tensor, a PIL image or a path, not {type(source).__name__}.")


def _check_range(values: Tensor, minimum: float, maximum: float) -> None:
    low, high = values.detach().aminmax()
    is_valid = (low >= minimum) & (high <= maximum)  # false for NaN
    if __debug__ and torch.compiler.is_dynamo_compiling():  # which turns assert into an operator
        assert is_valid, "Pixels must be floats from 0 to 1 or integers from 0 to 255."
    elif torch.compiler.is_compiling():
        torch.sym_constrain_range((~is_valid).long().item(), max=0)
    elif not is_valid:
        raise SalnetError(
            f"An image has values from {low:.3g} to {high:.3g}. Floats must run from 0 to 1, with "
            "no NaN and no mean subtracted: divide 0-255 values by 255. Integers must run from 0 "
            "to 255, unless they and the training images are 16- or 32-bit."
        )


def _get_unloaded_path(image: Source) -> Path | None:
    """Return the file of a lazily opened PIL image that Pillow may misread."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.tell():
        return None
    is_affected = image.format == "TIFF" or is_deep_png(image)
    path = Path(os.fsdecode(image.filename))
    return path if is_affected and path.is_file() else None


def _quantize_pixels(image: Tensor | np.ndarray, scale: PixelScale | None) -> Tensor:
    pixels = validate_pixels(image, scale).detach()
    return pixels.round().byte() if pixels.is_floating_point() else pixels


def to_channels_first(image: Tensor | np.ndarray) -> Tensor:
    """Return `image` as a tensor [1 or 3, H, W]."""
    if isinstance(image, np.ndarray):
        if image.dtype.kind not in "buif":
            raise SalnetError(f"An image has dtype {image.dtype}. {_EXPECTED}.")
        image = torch.from_numpy(image.astype(image.dtype.newbyteorder("="), order="C"))
    shape = list(image.shape)
    if image.dim() == 2:
        image = image[None]
    elif image.dim() == 3 and shape[0] not in (1, 3) and shape[2] in (1, 3):
        image = image.permute(2, 0, 1)
    if image.dim() != 3 or len(image) not in (1, 3) or not image.numel():
        raise SalnetError(f"An image has shape {shape}. {_EXPECTED}.")
    return image
