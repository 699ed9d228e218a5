"""Converting a raster to opaque 8-bit grayscale or RGB."""

import io

import numpy as np
from PIL import Image, ImageCms

from salnet.data.images.bit_depth import PixelScale, PixelStatistics, rescale_to_uint8, split_rows
from salnet.data.images.decoding import Raster

_MIN_CONTRAST = 32  # gray levels between a visible stroke and the matte


class Uint8Converter:
    """Converts `raster` to `image`, of mode L or RGB, with the model's `scale` for deep values."""

    def __init__(self, raster: Raster, scale: PixelScale | None) -> None:
        self.statistics: PixelStatistics | None = None  # None for 8 bits
        image = raster.pixels
        if isinstance(image, np.ndarray):
            values = image if image.dtype == np.uint8 else self._rescale(image, raster.mode, scale)
            if raster.inverted:
                values = values ^ np.array([255 * (band not in "Aa") for band in raster.mode], "u1")
            image = Image.frombytes(raster.mode, values.shape[1::-1], values.tobytes())
        if image.has_transparency_data:
            overlay = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
            image = Image.new("RGB", image.size, (_select_matte(overlay),) * 3)
            image.paste(overlay, mask=overlay)
        elif image.mode == "CMYK" and raster.profile[16:20] == b"CMYK":
            profiles = io.BytesIO(raster.profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
        elif image.mode not in ("L", "RGB"):
            image = image.convert("L" if image.mode == "1" else "RGB")
        if raster.outside is not None:
            image.paste(0, mask=Image.fromarray(raster.outside))
        self.image = image

    def resize(self, height: int, width: int) -> Image.Image:
        """Return `image` at `height` x `width`."""
        return self.image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2.0)

    def _rescale(self, values: np.ndarray, mode: str, scale: PixelScale | None) -> np.ndarray:
        colors, alpha = np.dsplit(values, [len(mode.rstrip("Aa"))])
        self.statistics = PixelStatistics.from_values(colors)
        black, white = self.statistics.select_range(scale)
        colors = np.vstack([rescale_to_uint8(block, black, white) for block in split_rows(colors)])
        if not alpha.size:
            return colors
        alpha_statistics = PixelStatistics(self.statistics.is_floating, 0, float(np.nanmax(alpha)))
        return np.dstack([colors, rescale_to_uint8(alpha, *alpha_statistics.select_range(None))])


def _select_matte(image: Image.Image) -> int:
    """Return the gray level to composite RGBA over: white, unless that hides the outline."""
    area, outline = np.zeros((2, 256))  # histograms over gray levels, weighted by opacity
    for block in split_rows(np.asarray(image.convert("LA"))):
        area += np.bincount(block[..., 0].ravel(), block[..., 1].ravel(), 256)
        for gray, alpha in (block.transpose(2, 0, 1), block.T):
            step = np.diff(alpha.astype(np.int16), axis=0)
            inner_gray = np.where(step > 0, gray[1:], gray[:-1])
            outline += np.bincount(inner_gray[step != 0], abs(step[step != 0]), 256)
    if not outline.any():
        return 255
    # For each matte, the fractions of the area and of the outline that it would hide.
    is_hidden = abs(np.arange(256) - np.arange(256)[:, None]) < _MIN_CONTRAST
    hidden_area, hidden_outline = is_hidden @ area / area.sum(), is_hidden @ outline / outline.sum()
    # Every stroke of a drawing matters, whereas a photograph's highlights may touch its border.
    is_drawing = max(np.sort(area)[-8:].sum() / area.sum(), hidden_area[[0, 255]].sum()) > 0.8
    if min(hidden_area[255], hidden_outline[255]) < (0.04 if is_drawing else 0.5):
        return 255
    return min((0, 128, 64, 192), key=lambda matte: round(float(hidden_outline[matte]) / 0.04))
