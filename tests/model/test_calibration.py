"""`fit_decision` on scores whose true probabilities are known."""

import pytest
import torch
import torch.nn.functional as F

from salnet.methods.labels import TrainingLabels
from salnet.model.calibration import fit_decision
from salnet.report.metrics import compute_calibration_error


def calibrate(scores, targets):
    return fit_decision(scores, TrainingLabels.from_targets(targets, range(len(targets)), 0), False)


def sample_scores(count, outlier_rate):
    targets = 2.0 * F.one_hot(torch.arange(count) % 30) - 1
    signal = torch.where(torch.rand(count, 1) < outlier_rate, -2.0, 3.0)
    return torch.randn(count, 30) + signal * (targets > 0), targets


@pytest.mark.parametrize("outlier_rate", [0, 0.04])
def test_fit_decision_is_robust_to_outliers(outlier_rate):
    """The log loss alone has an error of 0.07 with these outliers."""
    decision = calibrate(*sample_scores(1500, outlier_rate))
    scores, targets = sample_scores(9000, outlier_rate)
    assert compute_calibration_error(scores, decision.compute_probabilities(scores), targets) < 0.04


def test_fit_decision_on_separable_scores_is_not_certain():
    targets = 2.0 * F.one_hot(torch.arange(20) % 2) - 1
    scores = targets + 0.1 * torch.randn(20, 2)
    confidence = calibrate(scores, targets).compute_probabilities(scores).amax(1)
    assert 0.95 < confidence.mean() < 0.995


def test_fit_decision_on_inverted_scores_gives_even_odds():
    targets = 2.0 * F.one_hot(torch.arange(60) % 2) - 1
    probabilities = calibrate(-targets, targets).compute_probabilities(targets)
    assert (probabilities - 0.5).abs().max() < 0.01


@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_fit_decision_recovers_multilabel_logits(scale):
    scores = torch.randn(2000, 4)
    expected = (2 * scores - 3).sigmoid()
    decision = calibrate(scale * scores, 2 * expected.bernoulli() - 1)
    assert (decision.compute_probabilities(scale * scores) - expected).abs().max() < 0.04
    assert (decision.thresholds / scale).tolist() == pytest.approx([1.5] * 4, abs=0.1)
