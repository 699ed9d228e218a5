import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import salnet
from salnet import DecisionSettings, SalnetError
from salnet.methods.labels import TrainingLabels
from salnet.model.calibration import fit_decision
from salnet.model.decision import Decision

CLASSES = ["good", "crack", "stain"]


def sample_scores(counts, gap=1.5):
    """Gaussian scores, `gap` higher for the true class, so the logits are `gap` * scores."""
    truth = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    present = torch.eye(len(counts))[truth]
    return torch.randn(present.shape) + gap * present, 2 * present - 1


def sample_multilabel_scores(count):
    targets = torch.randn(count, 3).sign()
    return torch.randn(count, 3) + targets * torch.tensor([0.3, 1, 2]), targets


def build_labels(targets, background=0):
    all_rows, all_classes = (torch.ones(size, dtype=torch.bool) for size in targets.shape)
    groups = torch.arange(len(targets))
    return TrainingLabels(targets, groups, all_rows, all_rows[None], all_classes, background)


@pytest.mark.parametrize(("key", "rate"), [("recall", 0.9), ("false_alarm_rate", 0.1)])
def test_fit_thresholds_keeps_rate_on_new_images(key, rate):
    """The empirical quantile of 24 images would miss by about 3 points."""
    scores, targets = sample_scores([24, 12, 12], gap=0.5)
    decision = fit_decision(scores, build_labels(targets), False)
    new_scores, new_targets = sample_scores([3000] * 3, gap=0.5)
    new_scores, rates = new_scores[(new_targets[:, 0] < 0) == (key == "recall")], []
    for _ in range(300):
        decision.held_scores = sample_scores([24, 12, 12], gap=0.5)[0]
        decision.fit_thresholds(DecisionSettings(**{key: rate}))
        rates.append(decision.flagged(new_scores).double().mean())
    assert 0 < (np.mean(rates) - rate) * (1 if key == "recall" else -1) < 0.05


@pytest.mark.parametrize("shot_counts", [[10] * 12, [1, 30] * 10])
def test_fit_thresholds_keeps_recall_on_new_parts(shot_counts):
    """Counting images instead gives 85%. The scores are uniform, so the recall is 1 - threshold."""
    groups = torch.arange(len(shot_counts)).repeat_interleave(torch.tensor(shot_counts))
    decision, recalls = Decision(2, False, 0), []
    for _ in range(400):
        alarms = torch.rand(len(shot_counts))[groups] + 1e-4 * torch.rand(len(groups))
        targets = torch.tensor([[-1, 1]]).expand(len(groups), 2)
        decision.store_scores(torch.stack([0 * alarms, alarms], 1), targets, groups)
        decision.fit_thresholds(DecisionSettings(recall=0.9))
        recalls.append(1 - float(decision.threshold))
    assert 0.89 < np.mean(recalls) < 0.94


@given(st.integers(1, 60), st.integers(1, 5), st.floats(0.01, 0.9))
def test_fit_thresholds_is_unchanged_by_copies_of_each_part(count, copy_count, rate):
    alarms, thresholds = torch.randn(count), []
    for groups in (torch.arange(count), torch.arange(count).repeat(copy_count)):
        scores = torch.stack([0 * alarms, alarms], 1)[groups]
        decision = Decision(2, False, 0)
        decision.store_scores(scores, torch.tensor([[1, -1]]).expand_as(scores), groups)
        decision.fit_thresholds(DecisionSettings(false_alarm_rate=rate))
        thresholds.append(float(decision.threshold))
    assert thresholds[0] == thresholds[1]
    assert (alarms > thresholds[0]).sum() == max(0, int(rate * (count + 1) + 1e-9) - 1)


def test_format_sample_warning_counts_parts():
    scores, targets = sample_scores([40, 40])
    decision = Decision(2, False, 0)
    decision.store_scores(scores, targets, torch.arange(80) // 10)
    assert "are 4 outside" in decision.format_sample_warning(DecisionSettings(0.95), CLASSES)


def test_fit_thresholds_moves_into_gap_between_classes():
    alarms = torch.cat([torch.arange(1.0, 40), torch.tensor([20.0, 50])])
    targets = torch.tensor([[1.0, -1]] * 39 + [[-1, 1]] * 2)
    decision = fit_decision(torch.stack([0 * alarms, alarms], 1), build_labels(targets), False)
    decision.fit_thresholds(DecisionSettings(false_alarm_rate=0.05))
    assert decision.threshold == (38 + 50) / 2


def test_fit_thresholds_multilabel_keeps_each_recall():
    scores, targets = sample_multilabel_scores(2000)
    decision = fit_decision(scores, build_labels(targets, None), False)
    decision.fit_thresholds(DecisionSettings(recall=0.9))
    scores, targets = sample_multilabel_scores(20000)
    detected = decision.detect_classes(scores)
    recall = (detected & (targets > 0)).sum(0) / (targets > 0).sum(0)
    assert recall.tolist() == pytest.approx([0.9] * 3, abs=0.03)
    assert torch.equal(decision.flagged(scores), detected.any(1))


@pytest.mark.parametrize(("recall", "required_count"), [(0.95, 19), (0.99, 99)])
def test_format_sample_warning_counts_images(recall, required_count):
    warnings = []
    for count in (required_count - 1, required_count):
        scores, targets = sample_scores([40, count])
        decision = fit_decision(scores, build_labels(targets), False)
        warnings.append(decision.format_sample_warning(DecisionSettings(recall=recall), CLASSES))
    assert f"take {required_count}" in warnings[0]
    assert f"are {required_count - 1} outside the class good" in warnings[0]
    assert warnings[1] == ""


@pytest.mark.parametrize(
    ("prevalence", "frequencies"),
    [
        (None, [1 / 3] * 3),
        (0.1, [0.9, 0.05, 0.05]),
        ({"crack": 0.6}, [0.2, 0.6, 0.2]),
        ({"good": 7, "crack": 2, "stain": 1}, [0.7, 0.2, 0.1]),
        ("training", [0.6, 0.2, 0.2]),
    ],
)
def test_compute_probabilities_follows_bayes_rule(prevalence, frequencies):
    scores, targets = sample_scores([3000, 1000, 1000])
    labels = build_labels(targets)
    prior = DecisionSettings.from_argument({"prevalence": prevalence}).compute_log_prior(
        CLASSES, labels
    )
    decision = fit_decision(scores, labels, False, prior)
    probabilities = decision.compute_probabilities(decision(scores))
    expected = (1.5 * scores + torch.tensor(frequencies).log()).softmax(1)
    assert (probabilities - expected).abs().max() < 0.04
    assert torch.equal(decision.flagged(decision(scores)), probabilities.argmax(1) != 0)


@pytest.mark.parametrize(
    ("decision", "background", "message"),
    [
        ({"recall": 0.9}, None, "background="),
        ({"prevalence": 0.1}, None, "dataset.background"),
        ({"recall": 95}, "flat", "decision.recall=95"),
        ({"recall": 0.9, "false_alarm_rate": 0.1}, "flat", "not both"),
        ({"prevalence": {"flta": 0.9}}, None, "flta is not among"),
        ({"prevalence": {"flat": 1}}, None, "below 1"),
        (0.9, None, "DecisionSettings"),
    ],
)
def test_fit_rejects_invalid_decision(example, decision, background, message):
    with pytest.raises(SalnetError, match=message):
        salnet.fit(example["images"], example["labels"], background=background, decision=decision)


def test_set_threshold_after_load_and_export(example, tmp_path):
    images, labels, sift = (example[name] for name in ("images", "labels", "small_sift"))
    with pytest.warns(UserWarning, match="take 19"):
        model = salnet.fit(images, labels, sift, background="flat", decision={"recall": 0.95})
    salnet.save(model, tmp_path / "model.safetensors")
    loaded = salnet.load(tmp_path)
    assert loaded.decision.threshold == model.decision.threshold != 0
    model.set_threshold(false_alarm_rate=0.4)
    loaded.set_threshold(false_alarm_rate=0.4)
    assert loaded.decision.threshold == model.decision.threshold

    class Alarm(torch.nn.Module):
        def forward(self, scores):
            return loaded.alarm(scores), loaded.flagged(scores)

    loaded.set_threshold(value=0.5)
    alarm, flagged = torch.export.export(Alarm(), (torch.zeros(2, 2),)).module()(torch.eye(2))
    assert (alarm.tolist(), flagged.tolist()) == ([-1, 1], [False, True])
    for arguments in ({}, {"recall": 0.9, "value": 1}, {"recall": 0}, {"value": float("nan")}):
        with pytest.raises(SalnetError):
            loaded.set_threshold(**arguments)
    with pytest.raises(SalnetError, match="no alarm"):
        copy.deepcopy(example["model"]).set_threshold(value=0)
