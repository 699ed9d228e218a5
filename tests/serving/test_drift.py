"""`DriftMonitor`, on cells whose thumbnails have chosen statistics."""

import copy
import re

import pytest
import torch

import salnet
from salnet.features.cells import Cells
from salnet.model.ood import compute_image_statistics
from salnet.report.drift import DriftMonitor


def draw_batch(count, brightness=0.5, tint=0.1, width=96, alarm=-3.0, defect_fraction=0.0):
    """Return cells and scores. Brightness has a deviation of 0.04, and alarms one of 1."""
    levels = brightness + 0.04 * torch.randn(count, 1, 1, 1)
    thumbnails = (levels + tint * torch.tensor([1, 0, -1, 0]).view(4, 1, 1)).expand(-1, -1, 2, 2)
    thumbnails = thumbnails * torch.tensor([1, 1, 1, 0]).view(4, 1, 1)
    alarms = alarm + torch.randn(count) + 6 * (torch.rand(count) < defect_fraction)
    cells = {"map": Cells(torch.zeros(count, 1, 1), [], [(64, width)] * count, thumbnails)}
    return cells, torch.stack([alarms, torch.zeros(count)], 1)


@pytest.fixture(scope="module")
def model(inspection_file):
    """Its references are 200 images from `draw_batch`, of which 30% are defective."""
    torch.manual_seed(0)
    model, (cells, scores) = salnet.load(inspection_file), draw_batch(200, defect_fraction=0.3)
    model.ood_detector.statistics = compute_image_statistics(cells)
    model.decision.held_scores = scores
    model.decision.held_targets = scores[:, :1].sign() * torch.tensor([1, -1])
    model.set_threshold(value=0)
    return model


def collect_warnings(model, *batches, window=10_000):
    monitor = DriftMonitor(model, window)
    for batch in batches:
        monitor.add(*batch)
    return monitor.format_warnings()


@pytest.mark.parametrize("defect_fraction", [0, 0.3, 0.8])
def test_format_warnings_is_empty_for_any_batch_size_and_defect_share(model, defect_fraction):
    for count in [*range(1, 30), 100, 5000]:
        assert collect_warnings(model, draw_batch(count, defect_fraction=defect_fraction)) == []
    assert collect_warnings(model) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"brightness": 0.4}, "brightness of 10[0-3] .*brightness of 12[6-9] "),
        ({"brightness": 0.6}, "brightness of 15[2-5] .*brightness of 12[6-9] "),
        ({"tint": 0}, "200 of 200 images have no color, but training's had color"),
        ({"width": 128}, "width of 128 pixels, but training's had a width of 96 pixels"),
        ({"alarm": -1}, r"alarm score of -1\..*alarm score of -[23]\."),
        ({"alarm": 5}, r"alarm score of [45]\..*alarm score of -[23]\."),
    ],
)
def test_format_warnings_names_the_statistic_and_both_values(model, change, expected):
    (warning,) = collect_warnings(model, draw_batch(200, **change))
    assert re.search(expected, warning)


def test_format_warnings_detects_a_third_of_a_batch(model):
    (warning,) = collect_warnings(model, draw_batch(20), draw_batch(10, width=48))
    assert "10 of 30 images have a width of 48" in warning


def test_format_warnings_covers_only_the_window(model):
    normal, gray = draw_batch(50), draw_batch(50, tint=0)
    assert collect_warnings(model, gray, normal, window=40) == []
    assert "40 of the last 40 images" in collect_warnings(model, normal, gray, window=40)[0]


def test_format_warnings_is_empty_without_references(model):
    model = copy.deepcopy(model)
    model.ood_detector = None
    assert collect_warnings(model, draw_batch(50, tint=0)) == []
