"""Fitting the `MaskPostProcessor` to image labels, and to any training masks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from salnet.data.dataset import Sample
from salnet.data.labels.mask_loading import load_mask
from salnet.methods.base import Head, MethodSettings, Trial
from salnet.methods.explanation import Explanation
from salnet.methods.mask_postprocessing import MaskPostProcessor
from salnet.model.decision import Decision

_MAX_IMAGES = 40  # each of positive, negative and masked; training images are in random order
_DEFAULT = MaskPostProcessor()
_BLURS = (0, 0.5, 1, 2)
_THRESHOLDS = (_DEFAULT.threshold, 0.3, 0.4, 0.5, 0.6, 0.66, 0.78, 0.84, 0.9)


def fit_mask_postprocessor(
    trial: Trial[MethodSettings, object], head: Head, decision: Decision, classes: list[str]
) -> MaskPostProcessor:
    """Fit mask parameters to the maps that `head` gives for the training images of `trial`."""
    targets, all_gather = trial.search.labels.targets, trial.method.runtime.distributed.all_gather
    iterate_maps = partial(_iterate_maps, trial, head, decision, classes)
    is_positive = decision.get_alarm_targets(targets) > 0
    # Without normal images, the maps of the classes that an image lacks are the negatives.
    is_negative = (targets < 0).any(1) if is_positive.all() else ~is_positive
    is_negative[trial.search.outlier_rows] = False
    if not is_negative.any():
        return _DEFAULT

    negatives = [_measure_map(*contrast) for _, _, contrast in iterate_maps(is_negative, -1)]
    medians, _, peaks = zip(*all_gather(negatives), strict=True)
    baseline, noise_peaks = float(np.median(medians)), np.quantile(peaks, 0.9, axis=0)
    radius, true_peaks = 0.0, 3 * noise_peaks - 2 * baseline
    if is_positive.any():
        maps = iterate_maps(is_positive, 1)
        positives = [_measure_map(*contrast, baseline) for _, _, contrast in maps]
        _, radii, peaks = zip(*all_gather(positives), strict=True)
        radius, true_peaks = float(np.median(radii)), np.median(peaks, 0)
    min_peaks = noise_peaks + (true_peaks - noise_peaks).clip(0) / 3
    levels = zip(_BLURS, noise_peaks.tolist(), min_peaks.tolist(), strict=True)
    # A hairline's evidence has a radius of up to 2. Half of the excess can be blurred safely.
    ranked = sorted(levels, key=lambda level: abs(level[0] - (radius - 2) / 2))
    candidates = [
        MaskPostProcessor(_DEFAULT.threshold, blur, window, baseline, noise_peak, min_peak)
        for (blur, noise_peak, min_peak), window in product(ranked, (_DEFAULT.guide_window, 0))
    ]

    has_mask = torch.tensor([sample.mask is not None for sample in trial.cells.samples])
    maps = iterate_maps(is_positive & has_mask, 1)
    tables = all_gather([dice for item in maps if (dice := _compute_dice(candidates, *item))])
    if not tables:
        return candidates[0]
    # Another candidate must beat the first by two standard errors.
    gains = np.array(tables) - np.array(tables)[:, :1]
    best = int((gains.mean(0) - 2 * gains.std(0) / len(gains) ** 0.5).argmax())
    candidate, threshold = list(product(candidates, _THRESHOLDS))[best]
    return msgspec.structs.replace(candidate, threshold=threshold)


def _iterate_maps(
    trial: Trial[MethodSettings, object],
    head: Head,
    decision: Decision,
    classes: list[str],
    is_selected: Tensor,
    target: int,
) -> Iterator[tuple[Sample, Explanation, tuple[Tensor, float]]]:
    """Yield this rank's images, each with the contrast of its best class that has `target`."""
    rows = trial.method.runtime.distributed.shard(is_selected.nonzero()[:_MAX_IMAGES, 0].tolist())
    explanations = trial.method.explain_training_images(head, trial.cells, rows, classes)
    for row, explanation in zip(rows, explanations, strict=True):
        sample, extractor = trial.cells.samples[row], trial.cells.extractor
        explanation = replace(explanation, pixel_scale=extractor.pixel_scale, roi=extractor.roi)
        explanation = replace(explanation, background=decision.background, sources=[sample.source])
        is_allowed = decision.fill_background(trial.search.labels.targets[row] == target, False)
        scores = decision(explanation.scores)[0].cpu().where(is_allowed, -torch.inf)
        yield sample, explanation, explanation.compute_contrast(0, int(scores.argmax()))


def _measure_map(
    values: Tensor, cell_size: float, baseline: float = 0
) -> tuple[float, float, list[float]]:
    """Return the median, the inradius in cells at half height, and the peak after each blur."""
    is_high = (values > (values.max() + baseline) / 2).numpy()
    radius = distance_transform_edt(np.pad(is_high, 1)).max() / cell_size
    blurred = [MaskPostProcessor(blur=blur).blur_map(values, cell_size) for blur in _BLURS]
    return float(values.median()), radius, [float(item.max()) for item in blurred]


def _compute_dice(
    candidates: list[MaskPostProcessor],
    sample: Sample,
    explanation: Explanation,
    contrast: tuple[Tensor, float],
) -> list[float]:
    """Return the Dice coefficient of each candidate at each of `_THRESHOLDS`."""
    (values, cell_size), mask = contrast, load_mask(sample)
    if mask is None or not (mask := explanation.roi.crop(mask)).any():  # it is blank
        return []
    truth = F.interpolate(mask[None, None].float(), values.shape, mode="area")[0, 0]
    guide, dice = explanation.load_guide(0, values.shape), []
    for candidate in candidates:
        heights = candidate.normalize_map(candidate.blur_map(values, cell_size), guide, cell_size)
        masks = heights >= torch.tensor(_THRESHOLDS)[:, None, None]
        dice += (2 * (masks * truth).sum((1, 2)) / (masks.sum((1, 2)) + truth.sum())).tolist()
    return dice
