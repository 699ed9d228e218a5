"""Which scale is selected, given how well each one cross-validates."""

from types import SimpleNamespace

import pytest
import torch

import salnet
from salnet.features.registry import build_extractor
from salnet.methods.base import SearchResult, Trial
from salnet.methods.labels import TrainingLabels
from salnet.methods.ranking import PeakStatistics
from salnet.training.resolution import select_one_class_scale, select_scale
from salnet.utils.runtime import Runtime

SIGNS = 2.0 * (torch.arange(400) % 2) - 1
TARGETS = torch.stack([-SIGNS, SIGNS], 1)
LABELS = TrainingLabels.from_targets(TARGETS, range(400), 0, background=0)
NOISE = torch.randn(400, 1, generator=torch.Generator().manual_seed(0)) * torch.tensor([-1, 1])
PERFECT, GOOD, CHANCE = 0.1, 0.85, 50  # the standard deviation of noise on scores of +1 and -1
PEAKED, POINT, SHORTCUT = PeakStatistics(0, 12), PeakStatistics(0, 3), PeakStatistics(0.2, 12)


def run_selection(select, outcomes, sizes, directory, features=None):
    """Returns the selected trial, and the number of trials."""
    trials = []

    def cross_validate(settings):
        noise, peaks = outcomes[len(trials)]
        search = SearchResult(len(trials), LABELS, TARGETS + noise * NOISE, peaks=peaks)
        trials.append(Trial(None, SimpleNamespace(extractor=build_extractor(settings)), search))
        return trials[-1]

    runtime = Runtime(torch.device("cpu"), directory)
    return select(cross_validate, features or salnet.SiftSettings(), sizes, runtime), len(trials)


@pytest.mark.parametrize(
    ("outcomes", "image_count", "expected_index"),
    [
        pytest.param([(PERFECT, PEAKED)], 10, 0, id="perfect at once"),
        pytest.param([(GOOD, None)], 10, 0, id="evidence covers the image"),
        pytest.param([(CHANCE, None), (CHANCE, None), (PERFECT, PEAKED)], 10, 2, id="tiny defect"),
        pytest.param([(CHANCE, PEAKED)] * 4, 10, 0, id="tie"),
        pytest.param([(GOOD, PEAKED)], 10, 0, id="large defects with wrong labels"),
        pytest.param([(PERFECT, POINT), (PERFECT, PEAKED)], 10, 1, id="defects of one cell"),
        pytest.param([(PERFECT, POINT)] + [(GOOD, PEAKED)] * 3, 10, 0, id="finer is worse"),
        pytest.param([(PERFECT, SHORTCUT), (PERFECT, PEAKED)], 10, 1, id="shortcut"),
        pytest.param([(CHANCE, None)], 20_000, 0, id="over budget"),
    ],
)
def test_select_scale(outcomes, image_count, expected_index, tmp_path):
    trial, trial_count = run_selection(
        select_scale, outcomes, [(2000, 8000)] * image_count, tmp_path
    )
    assert (trial.search.hyperparameters, trial_count) == (expected_index, len(outcomes))


def test_select_scale_result_fixes_the_scale(tmp_path):
    sizes = [(2000, 8000)] * 10
    settings = run_selection(select_scale, [(PERFECT, PEAKED)], sizes, tmp_path)[
        0
    ].cells.extractor.settings
    assert run_selection(select_scale, [(CHANCE, None)], sizes, tmp_path, settings)[1] == 1


@pytest.mark.parametrize("size", [(300, 300), (2000, 4000)])
def test_select_one_class_scale_keeps_a_quarter_of_each_side(size, tmp_path):
    trial, trial_count = run_selection(select_one_class_scale, [(GOOD, None)], [size], tmp_path)
    assert trial_count == 1
    assert 0.25 <= trial.cells.extractor.compute_scale(size) <= (1 if size[0] < 400 else 0.55)
