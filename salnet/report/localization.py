"""Localization metrics: the pointing game, Dice, pixel AUROC, pixel AP and AUPRO."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

from salnet.data.dataset import Sample
from salnet.data.labels.mask_loading import load_mask
from salnet.methods.explanation import Explanation

_POINTING_MARGIN = 0.03  # of the image's longer side
_POINTING_SIDE = 256  # of the map whose peak is compared with boxes
_BIN_COUNT = 512  # for an image's pixels inside its mask, and as many for those outside
_MAX_FALSE_POSITIVE_RATE = 0.3  # of AUPRO, as in MVTec AD


class Localization(NamedTuple):
    """One image's results. They are NaN where it has no box or mask."""

    hits: Tensor  # [K]: 1 or 0 in the pointing game
    dice: float
    pixel_bins: np.ndarray  # [n, 4], from `bin_pixels`


def localize(explanation: Explanation, image: int, sample: Sample, with_good: bool) -> Localization:
    """Compare `image`'s maps with `sample`. `with_good` counts normal images' pixels too."""
    classes, normal = explanation.classes, explanation.background
    is_defective = any(name not in classes for name in sample.label_names)
    is_defective |= any(label != normal for label in sample.labels)
    hits, mask = torch.full((len(classes),), math.nan), load_mask(sample) if is_defective else None
    for label in {*sample.labels} - {normal}:
        hits[label] = _test_peak(explanation, image, label, sample, mask)
    if mask is None and (is_defective or not with_good):
        return Localization(hits, math.nan, np.zeros((0, 4), np.float32))
    defects = [index for index in range(len(classes)) if index != normal]
    values = explanation.heatmap(image, defects[explanation.scores[image, defects].argmax()]).cpu()
    if mask is None:
        return Localization(hits, math.nan, bin_pixels(values, torch.zeros_like(values).bool()))
    predicted = explanation.mask(image)
    overlap, total = (predicted & mask).count_nonzero(), predicted.sum() + mask.sum()
    return Localization(hits, float(2 * overlap / total), bin_pixels(values, mask))


def summarize_localization(images: Sequence[Localization]) -> dict[str, float]:
    """Return those of `pointing`, `dice` and the pixel metrics that `images` can measure."""
    metrics = {}
    if images and not (hits := torch.stack([image.hits for image in images])).isnan().all():
        metrics["pointing"] = float(hits.nanmean(0).nanmean())
    if dice := [image.dice for image in images if not math.isnan(image.dice)]:
        metrics["dice"] = float(np.mean(dice))
        metrics |= compute_pixel_metrics([image.pixel_bins for image in images])
    return metrics


def bin_pixels(values: Tensor, mask: Tensor) -> np.ndarray:
    """Summarize a map in bounded memory, by bins of rank that are finest at its highest values.

    Args:
        values: the map [H, W], on the CPU.
        mask: the true defects, bool [H, W].

    Returns:
        [n, 4]: whether a bin is inside `mask`, its median value, its pixel count, and its weight in
        the PRO curve. That is its share of each connected region or, outside, its pixel count.
    """
    inside, outside = values[mask].numpy(), np.sort(values[~mask].numpy())[::-1]
    regions = ndimage.label(mask.numpy(), np.ones((3, 3)))[0][mask.numpy()]
    order, bins = np.argsort(-inside), []
    shares = np.r_[0, np.cumsum(1 / np.bincount(regions)[regions[order]])]
    for is_inside, ranked in (False, outside), (True, inside[order]):
        edges = np.unique((len(ranked) * np.linspace(0, 1, _BIN_COUNT + 1) ** 3).astype(int))
        medians, counts = ranked[(edges[:-1] + edges[1:]) // 2], np.diff(edges)
        weights = np.diff(shares[edges]) if is_inside else counts
        bins.append(np.column_stack([np.full(len(counts), is_inside), medians, counts, weights]))
    return np.concatenate(bins, dtype=np.float32)


def compute_pixel_metrics(images: Sequence[np.ndarray]) -> dict[str, float]:
    """Return `pixel_auroc`, `pixel_ap` and `aupro` over `images`, each from `bin_pixels`."""
    inside, values, counts, weights = np.concatenate(images, dtype=np.float64).T
    if inside.all() or not inside.any():
        return {}
    limit = _MAX_FALSE_POSITIVE_RATE
    # scikit-learn rescales a partial area, so that it is 0.5 at chance.
    standardized = roc_auc_score(inside, values, sample_weight=weights, max_fpr=limit)
    return {
        "pixel_auroc": float(roc_auc_score(inside, values, sample_weight=counts)),
        "pixel_ap": float(average_precision_score(inside, values, sample_weight=counts)),
        "aupro": float(limit / 2 + (2 * standardized - 1) * (1 - limit / 2)),
    }


def _test_peak(
    explanation: Explanation, image: int, label: int, sample: Sample, mask: Tensor | None
) -> float:
    """Return whether the peak of `label`'s map is near its boxes, or else `mask`, or else NaN."""
    height, width = explanation.sizes[image]
    margin = _POINTING_MARGIN * max(height, width)
    if boxes := [box for box in sample.boxes if box.label == label]:
        values = explanation.heatmap(image, label, size=(_POINTING_SIDE, _POINTING_SIDE))
        y, x = ((n + 0.5) / _POINTING_SIDE for n in divmod(int(values.argmax()), _POINTING_SIDE))
        x_distances = [width * max(box.left - x, x - box.right) for box in boxes]
        y_distances = [height * max(box.top - y, y - box.bottom) for box in boxes]
        return min(map(max, x_distances, y_distances)) <= margin
    if mask is None:
        return math.nan
    peak = torch.tensor(divmod(int(explanation.heatmap(image, label).argmax()), width))
    return bool((mask.nonzero() - peak).abs().amax(1).min() <= round(margin))
