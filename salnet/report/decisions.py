"""The recall and false-alarm rate of a model's thresholds on labelled images."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from salnet.model.classifier import Classifier
from salnet.model.decision import BinaryTask
from salnet.model.settings import DecisionSettings
from salnet.report.metrics import Metrics, compute_rate_interval
from salnet.utils.errors import format_list

_RATES = [("recall", "recall"), ("false_alarm_rate", "false alarms")]  # keys and titles


def summarize_decision(
    model: Classifier, scores: Tensor, targets: Tensor, groups: Sequence[str] | None = None
) -> Metrics:
    """Return one split's `decision` for `scores` and `targets` [N, K]. `groups` adds intervals."""
    summary: Metrics = {}
    for index, threshold, values, task_targets in model.decision.list_tasks(scores, targets):
        rates = {"threshold": float(threshold)}
        for key, is_counted in ("recall", task_targets > 0), ("false_alarm_rate", task_targets < 0):
            flags = values[is_counted] > threshold
            rates[key] = float(flags.double().mean())
            if groups is not None:
                counted_groups = list(compress(groups, is_counted.tolist()))
                interval = compute_rate_interval(flags.tolist(), counted_groups)
                rates[f"{key}_low"], rates[f"{key}_high"] = interval
        if index is None:
            summary |= rates
        else:
            summary.setdefault("per_class", {})[model.classes[index]] = rates
    return summary


def average_decisions(splits: Sequence[Metrics]) -> Metrics:
    """Average the rates and interval ends of `splits`. Thresholds are the first's, as saved."""
    mean = dict(splits[0])
    for key, first in splits[0].items():
        values = [split[key] for split in splits]
        if isinstance(first, dict):
            mean[key] = average_decisions(values)
        elif key != "threshold":
            mean[key] = float(torch.tensor(values, dtype=torch.float64).nanmean())
    return mean


def compute_curve(task: BinaryTask, is_invalid: Tensor, max_count: int) -> Metrics:
    """Count what `task` flags at its own threshold and at most `max_count` others, ascending.

    A flagged image that `is_invalid` [N] stays flagged at any threshold.
    """
    values, targets = task.values.double().numpy(), task.targets.numpy()
    threshold = float(task.threshold)
    distinct = np.unique(values[targets != 0])
    edges = np.r_[distinct[0] - 0.01, distinct, distinct[-1] + 0.01]
    stops = np.unique(np.linspace(0, len(distinct), max_count).round().astype(int))
    thresholds = np.union1d(((edges[:-1] + edges[1:]) / 2)[stops].round(6), threshold)
    values = np.where(is_invalid.numpy() & (values > threshold), np.inf, values)
    curve = {"class_index": task.class_index, "thresholds": thresholds.tolist()}
    for key, target in ("caught", 1), ("false_alarms", -1):
        ranked = np.sort(values[targets == target])
        curve[key] = (len(ranked) - ranked.searchsorted(thresholds, "right")).tolist()
    return curve | {"saved": int(thresholds.searchsorted(threshold))}


def format_shortfall(summary: Metrics | None, settings: DecisionSettings) -> str:
    """Return a warning if a whole interval in `summary` misses the rate in `settings`, or ""."""
    key, title = _RATES[0 if settings.recall else 1]
    by_class, shortfalls = summary.get("per_class", {"": summary}) if summary else {}, []
    for name, rates in by_class.items():
        low, high = rates[f"{key}_low"], rates[f"{key}_high"]
        if high < (settings.recall or 0) or low > (settings.false_alarm_rate or 1):
            shortfalls.append(_format_rate(rates, key) + f" for {name}" * bool(name))
    if not shortfalls:
        return ""
    rate, option = settings.recall or settings.false_alarm_rate, key.replace("_", "-")
    return (
        f"The threshold misses its target: {title} {format_list(shortfalls, 5)} on these test "
        f"images, where {rate:.1%} was requested. They may differ from the images that set it, or "
        "those may repeat a part. Name each image's part with dataset.groups, or set the threshold "
        f"on new parts: salnet calibrate MODEL DATA --{option} {rate:g} --output NEW"
    )


def format_decision(summary: Metrics | None, subject: str) -> list[str]:
    """Return a line for each threshold in `summary`, measured on `subject`; none if over 12."""
    by_class, lines = summary.get("per_class", {"": summary}) if summary else {}, []
    for name, rates in by_class.items():
        measured = [(key, title) for key, title in _RATES if not math.isnan(rates[key])]
        parts = [f"{title} {_format_rate(rates, key)}" for key, title in measured]
        line = f"Threshold{name and ' of '}{name} {rates['threshold']:.3f}"
        lines.append(f"{line}: {', '.join(parts)} on {subject}." if parts else f"{line}.")
    return lines if len(lines) <= 12 else []


def _format_rate(rates: Metrics, key: str) -> str:
    low, high = rates.get(f"{key}_low"), rates.get(f"{key}_high")
    return f"{rates[key]:.1%}" + ("" if low is None else f" (95% interval {low:.1%} to {high:.1%})")
