"""Heatmaps and images as PIL images, for notebooks, map files and the report."""

import base64
import io
from functools import cache

import torch
from PIL import Image
from torch import Tensor

from salnet.data.images.bit_depth import PixelScale
from salnet.data.images.loading import Source, load_image
from salnet.utils.imports import isolate_imports


@cache
def _load_palette() -> bytes:
    with isolate_imports():
        from matplotlib import colormaps

    return bytes(colormaps["inferno"](range(256), bytes=True)[:, :3].tobytes())


def apply_colormap(values: Tensor) -> Image.Image:
    """Render `values` [H, W], from 0 to 1, in a perceptually ordered color map."""
    image = Image.fromarray((256 * values).clamp(0, 255).to("cpu", torch.uint8).numpy())
    image.putpalette(_load_palette())
    return image.convert("RGB")


def load_photo(source: Source, max_side: int, scale: PixelScale | None) -> Image.Image:
    """Decode `source` as `load_image` does."""
    pixels = load_image(source, max_side, scale).pixels
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).squeeze(2).numpy())


def load_gray_photo(source: Source, max_side: int, scale: PixelScale | None) -> Image.Image:
    """Decode `source` in gray, with no side above `max_side`, even in a panorama."""
    photo = load_photo(source, max_side, scale).convert("L")
    photo.thumbnail((max_side, max_side))
    return photo.convert("RGB")


def blend_heatmap(photo: Image.Image, values: Tensor) -> Image.Image:
    """Draw `values` [H, W], from 0 to 1, over an RGB `photo` of that size."""
    return Image.blend(photo, apply_colormap(values), 0.5)


def encode_image(image: Image.Image, image_format: str, **options: object) -> bytes:
    """Return the bytes of `image.save(file, image_format, **options)`."""
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def to_data_url(image: Image.Image, image_format: str = "JPEG", **options: object) -> str:
    """Return `encode_image` as a data URL."""
    content = base64.b64encode(encode_image(image, image_format, **options))
    return f"data:image/{image_format.lower()};base64,{content.decode()}"
