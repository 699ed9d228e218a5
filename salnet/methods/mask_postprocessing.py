"""Thresholding heatmaps into masks. SciPy and kornia are slow to import, so are deferred."""

import msgspec
import numpy as np
import torch
from torch import Tensor

from salnet.utils.imports import isolate_imports


class MaskPostProcessor(msgspec.Struct, frozen=True):
    """The mask parameters of a model. Lengths are in cells, and `name` is the key in its file.

    Args:
        threshold: a mask holds the pixels that rise this fraction from `baseline` to their peak.
        blur: the Gaussian's sigma. It steadies broad evidence, but would erase a hairline.
        guide_window: of the guided filter that moves the map's edges to the image's. 0 is off.
        baseline: the typical value without evidence. None takes each map's median.
        noise_peak: a value that maps without evidence seldom reach.
        min_peak: a secondary peak above this gets its own threshold.
    """

    threshold: float = msgspec.field(default=0.72, name="share")
    blur: float = 0
    guide_window: float = msgspec.field(default=3, name="snap")
    baseline: float | None = msgspec.field(default=None, name="floor")
    noise_peak: float | None = msgspec.field(default=None, name="stray")
    min_peak: float | None = msgspec.field(default=None, name="sure")

    def blur_map(self, values: Tensor, cell_size: float) -> Tensor:
        """Blur a map [h, w] whose cells are `cell_size` pixels wide."""
        with isolate_imports():
            from scipy.ndimage import gaussian_filter

        sigma, median = self.blur * cell_size, float(values.median())
        return torch.tensor(gaussian_filter(values.numpy(), sigma, mode="constant", cval=median))

    def normalize_map(self, blurred: Tensor, guide: Tensor | None, cell_size: float) -> Tensor:
        """Scale a map [h, w] from 0 at the baseline to 1 at each peak, along `guide`'s edges."""
        with isolate_imports():
            from kornia.filters import guided_blur
            from scipy import ndimage

        values = blurred
        window = min(int(self.guide_window * cell_size) | 1, 2 * min(blurred.shape) - 1)
        if guide is not None and self.guide_window:
            inputs = guide[None, None], blurred[None, None]
            values = guided_blur(*inputs, window, 1e-3, separable=True)[0, 0]
        baseline, peaks = self.baseline, torch.full_like(values, float(values.max()))
        if baseline is None or baseline >= values.max():
            baseline = float(values.median())
        if self.noise_peak is not None and self.min_peak is not None:
            components, _ = ndimage.label((blurred > self.noise_peak).numpy())
            for index, box in enumerate(ndimage.find_objects(components), 1):
                inside = torch.tensor(components[box] == index)
                peak = values[box][inside].max()
                if blurred[box][inside].max() > self.min_peak and peak > baseline:
                    peaks[box][inside] = peak
        return 1 - (peaks - values) / (peaks - baseline).clamp(min=1e-4)  # 1 all over a flat map


def find_regions(mask: Tensor, values: Tensor, min_gap: int) -> Tensor:
    """Return `Explanation.regions` for `mask` [H, W], joining parts under `min_gap` apart."""
    with isolate_imports():
        from scipy import ndimage

    (top, bottom), (left, right) = (mask.numpy().any(axis).nonzero()[0][[0, -1]] for axis in (1, 0))
    mask, values = (item[top : bottom + 1, left : right + 1] for item in (mask, values))
    dilated = ndimage.maximum_filter(mask.numpy(), max(1, min_gap))
    components = ndimage.label(dilated, np.ones((3, 3)))[0] * mask.numpy()
    boxes = [
        [x.start, y.start, x.stop, y.stop, float(values[y, x][components[y, x] == index].max())]
        for index, (y, x) in enumerate(ndimage.find_objects(components), 1)
    ]
    origin = torch.tensor([left, top, left, top, 0])
    return torch.tensor(sorted(boxes, key=lambda box: -box[4])) + origin
