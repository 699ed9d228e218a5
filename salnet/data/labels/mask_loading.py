"""Decoding of masks to boolean arrays that are aligned with their images."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from salnet.data.dataset import Mask, Sample
from salnet.data.images.decoding import Raster
from salnet.data.images.loading import Source, get_source_path, open_source
from salnet.data.images.roi import has_aspect_ratio
from salnet.data.labels.regions import Drawing
from salnet.utils.devices import parallel_map
from salnet.utils.errors import SalnetError, format_list

_MAX_LABEL_COUNT = 16  # more levels than this are antialiased edges


def load_mask(sample: Sample) -> Tensor | None:
    """Return the union of the masks of `sample`, bool [H, W], or None if that is empty."""
    sources = sample.mask if isinstance(sample.mask, tuple | list) else [sample.mask]
    if not (masks := [_load_aligned(source, sample) for source in sources if source is not None]):
        return None
    mask = reduce(np.logical_or, masks)
    return torch.from_numpy(np.ascontiguousarray(mask)) if mask.any() else None


def check_masks(samples: Sequence[Sample]) -> None:
    """Raise one `SalnetError` for all the unreadable, ambiguous or misshapen masks of `samples`."""
    masked = [sample for sample in samples if sample.mask is not None]
    if errors := list(filter(None, parallel_map(_get_mask_error, masked))):
        raise SalnetError(f"{len(errors)} mask(s) cannot be used: {format_list(errors, 5)}")


def _get_mask_error(sample: Sample) -> str | None:
    try:
        load_mask(sample)
    except SalnetError as error:
        return str(error)
    return None


def _load_aligned(source: Mask, sample: Sample) -> np.ndarray:
    source = source() > 0 if isinstance(source, Drawing) else source
    name = str(get_source_path(source) or "a mask")
    mask = _binarize_mask(_read_channels(source), name)
    if sample.fingerprint and not sample.crop and has_aspect_ratio(mask, sample.fingerprint.size):
        return _resize_mask(mask, sample.fingerprint.size)
    with open_source(sample.path if sample.crop else sample.source) as image:
        height, width = image.size
    if not has_aspect_ratio(mask, (height, width)):  # some tools ignore the EXIF orientation
        mask = np.asarray(Raster(mask, "L", image.orientation).pixels)
    if not has_aspect_ratio(mask, (height, width)):
        rows, columns = mask.shape
        raise SalnetError(f"{name} is {columns} x {rows}, but its image is {width} x {height}")
    left, top, right, bottom = np.maximum(0, sample.crop or (0, 0, width, height))
    return _resize_mask(mask, (height, width))[top:bottom, left:right]


def _resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    for axis, (old_length, length) in enumerate(zip(mask.shape, size, strict=True)):
        if old_length != length:
            starts = (np.arange(length) + 0.5 * (length > old_length)) * old_length // length
            mask = np.logical_or.reduceat(mask, starts.astype(int), axis)
    return mask


def _read_channels(source: Source) -> np.ndarray:
    """Return [H, W, C]: the alpha channel if it hides part of the image, or else the colours."""
    source = source.numpy(force=True) if isinstance(source, Tensor) else source
    if isinstance(source, np.ndarray) and source.squeeze().ndim == 2:
        return np.atleast_3d(np.nan_to_num(source.squeeze()))
    with open_source(source) as raster:
        pixels = raster.pixels
        if isinstance(pixels, Image.Image) and pixels.mode not in ("L", "LA", "RGB", "RGBA"):
            is_indexed = pixels.mode == "P" and not any(pixels.getpalette() or ())  # no colours
            pixels = pixels if is_indexed else pixels.convert("RGBA" if "P" in pixels.mode else "L")
        values: np.ndarray = np.atleast_3d(np.nan_to_num(np.asarray(pixels)))
    if values.shape[2] in (2, 4):
        alpha = values[..., -1:]
        values = alpha if alpha.min() == 0 < alpha.max() else values[..., :-1]
    return np.subtract(values.max(), values, out=values) if raster.inverted else values


def _binarize_mask(values: np.ndarray, name: str) -> np.ndarray:
    """Return where `values` [H, W, C] differ from the background: black, or the border's colour."""
    if values.dtype == bool or values.min() == values.max() == 1:
        return np.asarray(values.any(2))
    is_lossy = name.lower().endswith((".jpg", ".jpeg", ".webp"))
    background = np.quantile(_get_border(values), 0.5, axis=0, method="lower")
    mask = _threshold_distance(values, background, is_lossy)
    if not background.any():
        return mask
    non_black = _threshold_distance(values, np.zeros_like(background), is_lossy)
    is_plausible = _get_border(mask).mean() <= 0.1 or (non_black.all() and mask.mean() <= 0.35)
    if is_plausible and values.max() > 1:  # 0/1 values are labels, so are never inverted
        return mask
    if non_black.mean() <= 0.75:  # a large region, which reaches the border
        return non_black
    raise SalnetError(f"the background of {name} is ambiguous: use black, or pass a bool array")


def _threshold_distance(values: np.ndarray, color: np.ndarray, is_lossy: bool) -> np.ndarray:
    differences = np.maximum(values, color) - np.minimum(values, color)  # unsigned types wrap
    distance = reduce(np.maximum, differences.transpose(2, 0, 1))
    levels = np.unique(distance[distance > 0])
    # Label maps count up from 1 on black, whereas an antialiased edge spans the range.
    may_be_labels = values.dtype.kind != "f" and not color.any()
    is_soft = len(levels) > _MAX_LABEL_COUNT and (levels[-2] > 127 or not may_be_labels)
    return np.asarray(distance > (distance.max() / 2 if is_lossy or is_soft else 0))


def _get_border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
