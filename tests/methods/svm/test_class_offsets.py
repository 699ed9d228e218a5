"""The probabilities and class offsets that are fitted to an SVM's out-of-fold scores."""

import pytest
import torch
from planting import build_labels

from salnet.methods.labels import TrainingLabels
from salnet.model.calibration import fit_decision


def test_fit_decision_recovers_slope_and_intercept():
    scores = torch.randn(8000, 4)
    single = build_labels(torch.multinomial((3 * scores).softmax(1), 1)[:, 0])
    targets = 2 * (2 * scores - 1).sigmoid().bernoulli() - 1
    multiple = fit_decision(scores, TrainingLabels.from_targets(targets, range(8000), 0), False)
    assert float(fit_decision(scores, single, False).slope) == pytest.approx(3, abs=0.15)
    assert [float(multiple.slope), float(multiple.intercept)] == pytest.approx([2, -1], abs=0.1)


@pytest.mark.parametrize(("period", "background", "shift"), [(25, None, 2), (2, 0, 1)])
def test_fit_decision_offsets_rare_or_normal_class(period, background, shift):
    labels = (torch.arange(10000) % period == 0).long()
    margin = torch.randn(10000) + 2 * labels - 1 - shift  # the balanced threshold is -shift
    scores = torch.stack([-margin, margin], 1) / 2
    offsets = fit_decision(scores, build_labels(labels, background), True).offsets
    assert float(offsets[1] - offsets[0]) == pytest.approx(shift, abs=0.1)
