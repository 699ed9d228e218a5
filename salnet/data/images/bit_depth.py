"""Mapping deep images, of more than 8 bits per channel, to uint8."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import msgspec
import numpy as np

Range = tuple[float, float]  # the values that map to 0 and to 255

_MAX_MAGNITUDE = 1e30  # larger values are no-data markers
_NO_DATA = -9999  # the greatest conventional negative marker
_MAX_OUTLIERS = 16
_OVERSHOOT = 0.1  # left by resampling, as a fraction of the range
_BLOCK_PIXELS = 1_000_000


class PixelScale(msgspec.Struct, frozen=True):
    """A model's ranges for deep images of each type, or None if it was trained on none."""

    integers: Range | None = None
    floats: Range | None = None


class PixelStatistics(NamedTuple):
    """The extreme values of one deep image, excluding hot pixels and no-data markers."""

    is_floating: bool
    low: float
    high: float

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Measure `values` [H, W, C]."""
        extrema = [value for block in split_rows(values) for value in _find_extrema(block)]
        return cls(values.dtype.kind == "f", min(extrema, default=0), max(extrema, default=0))

    def select_range(self, scale: PixelScale | None) -> Range:
        """Return the range in `scale`, else the least standard range that contains the image."""
        if scale and (fitted_range := scale.floats if self.is_floating else scale.integers):
            return fitted_range
        maxima = (1, 255, 4095, 65535) if self.is_floating else (255, 4095, 65535)
        value_range = _find_range(self.low, self.high, maxima, _OVERSHOOT) or (self.low, self.high)
        if scale and self.is_floating and value_range != (0, 1):
            raise ValueError(
                f"its floats run from {self.low:.3g} to {self.high:.3g}, and the model expects 0 "
                "to 1: divide 0-255 values by 255, or train on images of this kind"
            )
        return value_range


def fit_shared_range(statistics: list[PixelStatistics]) -> Range | None:
    """Fit one range to the `statistics` of images that are all integer or all floating-point."""
    if not statistics:
        return None
    low, high = min(item.low for item in statistics), max(item.high for item in statistics)
    maxima = (255, 1023, 4095, 16383, 65535)
    if statistics[0].is_floating:
        standard_range = _find_range(low, high, (1, *maxima), _OVERSHOOT)
    else:
        standard_range = _find_range(low, high, maxima, 0)
    if standard_range and (high == low or high - low >= standard_range[1] / 32):
        return standard_range
    margin = (high - low) / 8  # physical units: stretch, with headroom for unseen values
    return low - margin, high + margin


def rescale_to_uint8(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `values` linearly from `black` to `white` onto uint8. No-data markers become 0."""
    scaled = np.where(abs(values := values.astype(np.float64)) < _MAX_MAGNITUDE, values - black, 0)
    return (scaled * (255 / (white - black or 1))).round().clip(0, 255).astype(np.uint8)


def split_rows(values: np.ndarray) -> list[np.ndarray]:
    """Split `values` [H, W, C] into views small enough to bound float64 temporaries."""
    row_count = max(1, _BLOCK_PIXELS // values.shape[1])
    return np.split(values, range(row_count, len(values), row_count))


def _find_range(low: float, high: float, maxima: Iterable[int], tolerance: float) -> Range | None:
    for maximum in maxima:
        if -tolerance * maximum <= low and high <= (1 + tolerance) * maximum:
            return 0.0, float(maximum)
    return None


def _find_extrema(block: np.ndarray) -> Iterable[float]:
    values = block.astype(np.float64)
    is_marker = ~(abs(values) < _MAX_MAGNITUDE)
    if block.dtype.kind != "f":
        # The type's maximum is a marker if it is far from varied data, and otherwise saturation.
        type_maximum = np.iinfo(block.dtype).max
        unsaturated = block[block != type_maximum]
        is_isolated = (unsaturated > type_maximum // 4).sum() <= _MAX_OUTLIERS
        if unsaturated.size < block.size and is_isolated and len(np.unique(unsaturated)) > 8:
            is_marker |= block == type_maximum
    if len(np.unique(values[values <= _NO_DATA])) <= 3:  # more values are signed data
        is_marker |= values <= _NO_DATA
    values[is_marker] = np.nan
    for sign in (-1, 1):
        eroded = sign * values  # a 2 x 2 erosion removes hot pixels and stuck columns
        eroded = np.minimum(eroded[1:], eroded[:-1]) if len(eroded) > 1 else eroded
        eroded = np.minimum(eroded[:, 1:], eroded[:, :-1]) if eroded.shape[1] > 1 else eroded
        eroded = np.fmax.reduce(eroded, axis=2)
        if (valid := eroded[~np.isnan(eroded)]).size:
            rank = valid.size - 1 - min(_MAX_OUTLIERS, valid.size // 200)
            yield sign * float(np.partition(valid, rank)[rank])
