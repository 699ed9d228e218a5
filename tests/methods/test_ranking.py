"""Ranking metrics against scikit-learn and SciPy."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from sklearn.metrics import average_precision_score

from salnet.methods.ranking import compute_average_precision, is_at_chance


def make_scores(seed, count, separation):
    signs = 2.0 * (torch.arange(count) % 2) - 1
    scores = separation * signs + torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return torch.stack([scores, -scores], 1), torch.stack([signs, -signs], 1)


@given(st.integers(0, 1000), st.integers(4, 60))
def test_compute_average_precision_with_ties(seed, count):
    scores, targets = make_scores(seed, count, 0.5)
    expected = average_precision_score(targets > 0, scores.round(), average=None)
    assert compute_average_precision(scores.round(), targets).numpy() == pytest.approx(expected)


@given(st.integers(0, 1000), st.integers(24, 200), st.floats(0, 0.6))
def test_is_at_chance_matches_mann_whitney(seed, count, separation):
    scores, targets = make_scores(seed, count, separation)
    options = {"alternative": "greater", "method": "asymptotic", "use_continuity": False}
    p_value = mannwhitneyu(scores[1::2, 0], scores[::2, 0], **options).pvalue
    if abs(p_value - 0.01) > 5e-4:
        assert is_at_chance(scores, targets) == (p_value > 0.01)


def test_is_at_chance_with_constant_scores():
    assert is_at_chance(torch.zeros(40, 2), make_scores(0, 40, 0)[1])


def test_is_at_chance_with_perfect_ranking_of_few_images():
    assert not is_at_chance(*make_scores(0, 6, 100))


def test_is_at_chance_ignores_class_with_single_image():
    scores, targets = make_scores(0, 20, 100)
    single = torch.where(torch.arange(20) == 0, 1.0, -1.0)[:, None]
    assert not is_at_chance(torch.cat([scores, -single], 1), torch.cat([targets, single], 1))
