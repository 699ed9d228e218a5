"""Drift: differences between the images that a model is given and those it was trained on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from salnet.features.cells import Levels
from salnet.model.classifier import Classifier
from salnet.model.ood import STATISTIC_NAMES, compute_image_statistics

_SIGNIFICANCE = 2e-4  # of each one-sided test
# A fraction of the training values, and the fraction of new values that must fall in that tail.
_TAILS = ((0, 0.25), (0.2, 0.6))
_MIN_COUNT = 5  # fewer images may be repeated shots of one unusual part
# Relative to training's median. Brightness and sharpness vary this much within one data set.
_MIN_CHANGES = {"height": 0.01, "width": 0.01, "brightness": 0.1, "sharpness": 0.2}
_GRAY_TOLERANCE = 1e-5


class Comparison(NamedTuple):
    """One statistic of the recent images, against training's."""

    name: str
    median: float  # of the images that have drifted or, if none has, of all
    training_median: float
    drifted_count: int


class DriftMonitor:
    """Compares the last `window` images that `model` scored with its training images."""

    def __init__(self, model: Classifier, window: int) -> None:
        decision, self._threshold = model.decision, float(model.decision.threshold)
        self._references: dict[str, Tensor] = {}
        if model.ood_detector:
            alarms = model.alarm(decision.held_scores)
            is_good = decision.get_alarm_targets(decision.held_targets) < 0
            self._references = _name_statistics(model.ood_detector.statistics.cpu())
            self._references["alarm"] = alarms[is_good & (alarms <= self._threshold)].cpu()
        self._model, self._count = model, 0
        self._values = torch.empty(window, len(STATISTIC_NAMES) + 1)  # a ring buffer

    def add(self, cells: Levels, scores: Tensor) -> None:
        """Record a batch of `cells`, with their final `scores` [B, K]."""
        if self._references:
            alarms = self._model.alarm(scores)[:, None]
            for row in torch.cat([compute_image_statistics(cells), alarms], 1).cpu():
                self._values[self._count % len(self._values)] = row
                self._count += 1

    def compare_statistics(self) -> list[Comparison]:
        """Test each statistic. There are none for a model without an `ood_detector`."""
        values = self._values[: self._count]
        # The share of defects may differ from training's, so only passed images' alarms are
        # compared, unless hardly any pass.
        passed = values[values[:, -1] <= self._threshold, -1]
        recent = _name_statistics(values[:, :-1])
        recent["alarm"] = passed if len(passed) >= len(values) // 20 else values[:, -1]
        return [
            _compare_values(name, recent[name], reference)
            for name, reference in self._references.items()
            if len(reference) and len(recent[name])
        ]

    def format_warnings(self) -> list[str]:
        """Return a sentence for each statistic that has drifted."""
        total = min(self._count, len(self._values))
        return [
            f"Drift: {count} of {'the last ' * (total < self._count)}{total} images have "
            f"{_describe(name, median)}, but training's had {_describe(name, training_median)}."
            for name, median, training_median, count in self.compare_statistics()
            if count
        ]


def _name_statistics(statistics: Tensor) -> dict[str, Tensor]:
    columns = dict(zip(STATISTIC_NAMES, statistics.T, strict=True))
    has_color = columns["colorfulness"].gt(_GRAY_TOLERANCE).float()
    return {"color": has_color} | {name: columns[name] for name in _MIN_CHANGES}


def _describe(name: str, value: float) -> str:
    if name == "color":
        return "color" if value else "no color"
    if name in ("height", "width"):
        return f"a {name} of {value:.0f} pixels"
    if name == "alarm":
        return f"an alarm score of {value:.3f}"
    return f"a {name} of {255 * value:.3g} gray levels"


def _compare_values(name: str, values: Tensor, reference: Tensor) -> Comparison:
    """Test whether too many `values` [m] are in a tail of `reference` [n]."""
    training_median, drifted = float(reference.median()), values[:0]
    # Images that the model was trained on have lower alarms than held-out ones, which is no drift.
    for sign in (1,) if name == "alarm" else (1, -1):
        for tail, min_fraction in _TAILS:
            rank = math.floor(tail * len(reference))
            outliers = values[sign * values > (sign * reference).topk(rank + 1).values[-1]]
            change = abs(float(outliers.median()) - training_median)
            if (
                len(outliers) >= max(_MIN_COUNT, min_fraction * len(values), len(drifted))
                and change > _MIN_CHANGES.get(name, 0) * training_median
                and _compute_p_value(len(outliers), len(values), rank, len(reference))
                < _SIGNIFICANCE
            ):
                drifted = outliers
    median = (drifted if len(drifted) else values).median()
    return Comparison(name, float(median), training_median, len(drifted))


def _compute_p_value(count: int, total: int, rank: int, reference_count: int) -> float:
    """Return the chance that `count` of `total` values exceed all but `rank` reference values.

    This is the precedence test. If both samples come from one distribution, the number of reference
    values above the `count`-th highest new value is negative hypergeometric.
    """
    above = torch.arange(reference_count + 1.0, dtype=torch.float64)
    below = reference_count - above
    log_weights = (above + count).lgamma() - (above + 1).lgamma()
    log_weights += (below + total - count + 1).lgamma() - (below + 1).lgamma()
    return float(log_weights.softmax(0)[: rank + 1].sum())
