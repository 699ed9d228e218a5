"""Classification metrics of `scores` [N, K] against `targets`: +1 present, -1 absent, 0 ignored."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from salnet.methods.ranking import compute_average_precision

type Metrics = dict[str, Any]  # a section of metrics.json


def predict_classes(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each image's best class [N] in `scores`, among those that `targets` do not ignore."""
    has_no_class = (targets <= 0).all(1, keepdim=True)  # such as an unseen kind of defect
    return scores.where((targets != 0) | has_no_class, -math.inf).argmax(1)


def is_correct(scores: Tensor, targets: Tensor) -> Tensor:
    """Return whether each image's best class in `scores` is among its `targets`, [N]."""
    return targets.gather(1, predict_classes(scores, targets)[:, None])[:, 0] > 0


def compute_class_accuracy(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the fraction [K] of each class in `targets` for which `scores` are correct."""
    is_present = (targets > 0).double()
    return is_correct(scores, targets).double() @ is_present / is_present.sum(0)


def compute_summary_metrics(scores: Tensor, targets: Tensor) -> dict[str, float]:
    """Return the mAP and mean class accuracy of `scores`; NaN if `targets` have only one class."""
    precision = float(compute_average_precision(scores, targets).nanmean())
    accuracy = float(compute_class_accuracy(scores, targets).nanmean())
    return {"map": precision, "accuracy": math.nan if math.isnan(precision) else accuracy}


def compute_calibration_error(scores: Tensor, probabilities: Tensor, targets: Tensor) -> float:
    """Return the expected calibration error of the best class's `probabilities`, over 15 bins."""
    confidence = probabilities.gather(1, predict_classes(scores, targets)[:, None])[:, 0]
    errors = confidence - is_correct(scores, targets).float()
    return float((15 * confidence).long().clamp(max=14).bincount(errors).abs().sum() / len(errors))


def compute_rate_interval(events: Sequence[bool], groups: Sequence[object]) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval of the rate of N `events`, correlated in `groups`.

    The design effect comes from the variance between groups. With few groups or events, it
    shrinks towards the worst case, in which each group counts as one image.
    """
    if not groups:
        return math.nan, math.nan
    from scipy.special import betaincinv  # slow to import, and prediction does not need it

    indices = np.unique(np.array(groups), return_inverse=True)[1]
    sizes, counts, rate = np.bincount(indices), np.bincount(indices, events), np.mean(events)
    effect = max_effect = sizes @ sizes / len(events)
    if len(sizes) > 1 and 0 < rate < 1:
        observed = np.var(counts - rate * sizes, ddof=1) / (sizes.mean() * rate * (1 - rate))
        weight = int(min((counts > 0).sum(), (counts < sizes).sum()))
        effect = np.average([np.clip(observed, 1, max_effect), max_effect], weights=[weight, 0.5])
    successes, failures = len(events) / effect * rate, len(events) / effect * (1 - rate)
    low = betaincinv(successes, failures + 1, 0.025) if successes else 0
    return float(low), float(betaincinv(successes + 1, failures, 0.975) if failures else 1)


def to_json_safe(metrics: Metrics) -> Metrics:
    """Return a copy of `metrics` with None for NaN and infinity, which JSON lacks."""
    return dict(json.loads(json.dumps(metrics), parse_constant=lambda _: None))
