"""Selecting the image scale that a task needs, coarse to fine."""

import math
from collections.abc import Callable

from salnet.data.images.loading import compute_resized_size
from salnet.features.base import FeatureExtractor, FeatureSettings
from salnet.features.cells import Size
from salnet.features.registry import build_extractor
from salnet.methods.base import MethodSettings, SearchResult, Trial
from salnet.methods.ranking import PeakStatistics, compute_average_precision
from salnet.utils.runtime import Runtime

MAX_FEATURE_VALUES = 1 << 31  # over all training cells: 2.8 million cells of the default backbone
_GOOD_SKILL = 0.75  # mAP, rescaled to run from 0 at chance to 1
_MAX_PEAK_PENALTY = 0.1  # above this, the scores follow something other than the maps' peaks
_MIN_RESOLVED_AREA = 7  # in cells. A point covers up to four, and leaks into their neighbors
_MIN_GAIN = 0.02  # of a finer scale, which slows every later prediction
_MAX_LOSS = 0.05  # of a finer scale that resolves the defects better
_NO_PEAKS = PeakStatistics(penalty=0, area=math.inf)
_MIN_ONE_CLASS_SCALE = 0.25

type CrossValidator = Callable[[FeatureSettings], Trial[MethodSettings, object]]


def select_scale(
    cross_validate: CrossValidator, features: FeatureSettings, sizes: list[Size], runtime: Runtime
) -> Trial[MethodSettings, object]:
    """Return the trial at the scale that the evidence needs, for training images of `sizes`.

    Defects that are no larger than a cell call for a finer scale even if they cross-validate well,
    since slightly smaller ones would be missed. Larger ones do not, even if some labels are wrong.
    """
    median_size = _get_median_size(sizes)
    coarsest, *finer_scales = build_extractor(features).list_scales(median_size)
    best = cross_validate(coarsest)
    last_scale = _format_scale(best, median_size)
    for scale in finer_scales:
        skill, peaks = _compute_skill(best.search), best.search.peaks or _NO_PEAKS
        is_unresolved = peaks.area < _MIN_RESOLVED_AREA
        is_poor = skill < _GOOD_SKILL or peaks.penalty > _MAX_PEAK_PENALTY
        if math.isnan(skill) or not (is_unresolved or is_poor):
            break
        if not _check_budget(build_extractor(scale), sizes, runtime):
            break
        runtime.log(f"Tried {last_scale}. Trying a finer one.")
        trial = cross_validate(scale)
        last_scale = _format_scale(trial, median_size)
        gain = _compute_skill(trial.search) - skill
        has_defects = best.search.labels.background is not None
        gain += has_defects * (peaks.penalty - (trial.search.peaks or peaks).penalty)
        if gain > (-_MAX_LOSS if has_defects and is_unresolved else _MIN_GAIN):
            best = trial
        del trial  # its method holds all the cells in memory
    runtime.log(f"Using {_format_scale(best, median_size)}.")
    return best


def select_one_class_scale(
    cross_validate: CrossValidator, features: FeatureSettings, sizes: list[Size], runtime: Runtime
) -> Trial[MethodSettings, object]:
    """Return the trial at the coarsest scale of at least 0.25: one class cannot rank scales."""
    median_size, extractor = _get_median_size(sizes), build_extractor(features)
    selected, *finer_scales = extractor.list_scales(median_size)
    for scale in finer_scales:
        if extractor.compute_scale(median_size) >= _MIN_ONE_CLASS_SCALE:
            break
        if not _check_budget(extractor := build_extractor(scale), sizes, runtime):
            break
        selected = scale
    trial = cross_validate(selected)
    runtime.log(f"Using {_format_scale(trial, median_size)}.")
    return trial


def _get_median_size(sizes: list[Size]) -> Size:
    return sorted(sizes, key=math.prod)[len(sizes) // 2]


def _compute_skill(search: SearchResult[object]) -> float:
    """NaN if there are too few images to cross-validate."""
    if search.oof_scores is None or not search.labels.can_validate:
        return math.nan
    targets = search.labels.targets[search.labels.is_validated]
    chance = (targets > 0).sum(0) / targets.abs().sum(0)
    precision = compute_average_precision(search.oof_scores, targets)
    return float(((precision - chance) / (1 - chance))[search.labels.is_scored_class].nanmean())


def _check_budget(extractor: FeatureExtractor, sizes: list[Size], runtime: Runtime) -> bool:
    value_count = 0
    for size in sizes:
        grids = extractor.get_grids(compute_resized_size(*size, extractor.max_side))
        for grid, level in zip(grids, extractor.levels, strict=True):
            value_count += grid.cell_count * level.features
    if value_count > MAX_FEATURE_VALUES:
        runtime.log("A finer scale is over the budget. Set features.cells to try one.")
    return value_count <= MAX_FEATURE_VALUES


def _format_scale(trial: Trial[MethodSettings, object], size: Size) -> str:
    scale = trial.cells.extractor.compute_scale(size)
    return f"scale {scale:.2g} on images of {size[1]} x {size[0]}"
