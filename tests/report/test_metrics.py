import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from torchmetrics.functional.classification import multiclass_calibration_error

from salnet import DecisionSettings
from salnet.model.decision import BinaryTask
from salnet.report import metrics
from salnet.report.decisions import average_decisions, compute_curve, format_shortfall
from salnet.report.metrics import compute_rate_interval


def test_metrics_match_other_libraries():
    scores = 2 * torch.randn(500, 4)
    labels = torch.multinomial(torch.tensor([8.0, 1, 2, 3]), 500, True)
    targets, predicted = 2.0 * F.one_hot(labels) - 1, scores.argmax(1)
    accuracy = metrics.compute_summary_metrics(scores, targets)["accuracy"]
    assert accuracy == pytest.approx(balanced_accuracy_score(labels, predicted))
    error = metrics.compute_calibration_error(scores, scores.softmax(1), targets)
    expected = float(multiclass_calibration_error(scores.softmax(1), labels, 4, 15))
    assert error == pytest.approx(expected, abs=1e-5)


def test_summary_metrics_skips_class_without_images():
    assert metrics.compute_summary_metrics(torch.eye(3)[:2], 2 * torch.eye(3)[:2] - 1) == {
        "map": 1,
        "accuracy": 1,
    }


def test_to_json_safe_replaces_only_non_finite_numbers():
    content = {"NaN": [math.nan, -math.inf, 0.1, "Infinity", "\udcff"]}
    assert metrics.to_json_safe(content) == {"NaN": [None, None, 0.1, "Infinity", "\udcff"]}


@pytest.mark.parametrize("count", [0, 1, 7, 19, 20])
@pytest.mark.parametrize("copy_count", [1, 5])
def test_compute_rate_interval_counts_duplicates_once(count, copy_count):
    groups = list(range(20)) * copy_count
    interval = compute_rate_interval([group < count for group in groups], groups)
    assert interval == pytest.approx(binomtest(count, 20).proportion_ci())


def test_compute_rate_interval_counts_single_group_once():
    assert compute_rate_interval([True] * 50, ["a"] * 50) == pytest.approx((0.025, 1))


@pytest.mark.parametrize(
    ("group_count", "size", "correlation", "rate", "max_coverage"),
    [
        (200, 1, 0.1, 0.05, 0.985),
        (40, 8, 0.001, 0.3, 0.985),
        (40, 8, 0.1, 0.95, 0.99),
        (40, 8, 0.5, 0.3, 0.98),
        (11, 60, 0.1, 0.3, 0.99),
        (11, 60, 0.5, 0.3, 0.98),
        (10, 8, 0.5, 0.95, 1),
        (3, 30, 0.5, 0.3, 0.99),
    ],
)
def test_compute_rate_interval_coverage(group_count, size, correlation, rate, max_coverage):
    rng, concentration, is_covered = np.random.default_rng(0), 1 / correlation - 1, []
    for _ in range(800):
        groups = np.repeat(np.arange(group_count), rng.integers(1, 2 * size, group_count))
        rates = rng.beta(rate * concentration, (1 - rate) * concentration, group_count)
        events = rng.random(len(groups)) < rates[groups]
        low, high = compute_rate_interval(events.tolist(), groups.tolist())
        is_covered.append(low <= rate <= high)
    assert 0.92 <= np.mean(is_covered) <= max_coverage


@given(
    images=st.lists(st.tuples(st.integers(-9, 9), st.integers(-1, 1))),
    first_target=st.sampled_from([-1, 1]),
    threshold=st.integers(-20, 20),
    max_count=st.sampled_from([2, 5, 1000]),
)
def test_compute_curve_matches_direct_counts(images, first_target, threshold, max_count):
    values, targets = torch.tensor([(0.0, first_target), *images]).T
    task = BinaryTask(None, torch.tensor(threshold / 2), values, targets)
    curve = compute_curve(task, torch.zeros(len(values), dtype=torch.bool), max_count)
    thresholds = curve["thresholds"]
    assert thresholds[curve["saved"]] == threshold / 2
    assert thresholds == sorted(thresholds)
    for key, target in (("caught", 1), ("false_alarms", -1)):
        assert curve[key] == [int((values[targets == target] > t).sum()) for t in thresholds]
        assert (curve[key][0], curve[key][-1]) == (int((targets == target).sum()), 0)
    assert min(max_count, len(values[targets != 0].unique())) <= len(thresholds) <= max_count + 1


def test_compute_curve_always_flags_invalid_frames():
    task = BinaryTask(None, torch.tensor(0.0), torch.tensor([-1, 0.5, 2]), torch.tensor([1, -1, 1]))
    curve = compute_curve(task, torch.tensor([False, True, False]), 100)
    assert set(curve["false_alarms"]) == {1}
    assert set(curve["caught"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("settings", "is_short"),
    [
        ({}, False),
        ({"recall": 0.8}, False),
        ({"recall": 0.81}, True),
        ({"false_alarm_rate": 0.1}, False),
        ({"false_alarm_rate": 0.09}, True),
    ],
)
def test_format_shortfall_needs_whole_interval_to_miss(settings, is_short):
    rates = {"recall": 0.7, "recall_low": 0.6, "recall_high": 0.8}
    rates |= {"false_alarm_rate": 0.2, "false_alarm_rate_low": 0.1, "false_alarm_rate_high": 0.3}
    for summary in (rates, {"per_class": {"dent": rates}}):
        assert bool(format_shortfall(summary, DecisionSettings(**settings))) == is_short


def test_average_decisions_skips_nan_and_keeps_first_threshold():
    splits = [{"threshold": k, "recall": rate} for k, rate in enumerate([0.5, 1, math.nan])]
    mean = average_decisions([{**split, "per_class": {"threshold": split}} for split in splits])
    expected = {"threshold": 0, "recall": 0.75}
    assert mean == {**expected, "per_class": {"threshold": expected}}


@given(st.integers(0, 9999), st.sampled_from([0, 1, 6]))
def test_summary_metrics_map_matches_sklearn_with_ties_and_ignored_images(seed, decimals):
    torch.manual_seed(seed)
    scores, targets = torch.randn(60, 3).round(decimals=decimals), torch.randint(-1, 2, (60, 3))
    columns = zip(scores.T, targets.T, strict=True)
    expected = np.mean([average_precision_score(y[y != 0], s[y != 0]) for s, y in columns])
    assert metrics.compute_summary_metrics(scores, targets.float())["map"] == pytest.approx(
        expected
    )
