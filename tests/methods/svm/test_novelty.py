"""The anomaly model inside the supervised one: unseen kinds raise the alarm, and nothing else."""

import pytest
import torch
from planting import CPU, TensorCells, plant_defects, train_method
from sklearn.metrics import roc_auc_score

import salnet
from salnet.methods.labels import TrainingLabels
from salnet.methods.svm.method import SaliencyMethod
from salnet.model.calibration import fit_decision
from salnet.utils.runtime import Runtime

FIXED = {"C": 1 / 64**2, "lam": 1 / 64**2, "gamma": float("inf"), "start": "all", "refine": False}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """Five images of each kind, which are too few to select hyperparameters."""
    torch.manual_seed(0)
    cells, labels, _ = plant_defects([45, 5, 5], 16)
    return train_method(TensorCells(cells), labels, tmp_path_factory.mktemp("cache"), 0)[0]


def test_forward_flags_unseen_kind(head):
    cells, labels, _ = plant_defects([30, 0, 0, 30], 16)
    is_flagged = head(TensorCells(cells).get_batch()).argmax(1) > 0
    assert (
        is_flagged[labels == 0].float().mean() < 0.1 < 0.9 < is_flagged[labels > 0].float().mean()
    )
    supervised = head.compute_partial_scores(TensorCells(cells).get_batch())["map"]
    assert (supervised[labels > 0].argmax(1) > 0).float().mean() < 0.5


def test_forward_takes_kind_from_supervised_scores(head):
    batch = TensorCells(plant_defects([10, 10, 10, 30], 16)[0]).get_batch()
    supervised = head.compute_partial_scores(batch)["map"]
    assert torch.equal(head(batch)[:, 1:].argmax(1), supervised[:, 1:].argmax(1))


def test_explain_localizes_unseen_kind_and_sums_to_scores(head):
    cells, labels, indices = plant_defects([10, 0, 0, 10], 16)
    batch = TensorCells(cells).get_batch()
    explanation = head.explain(batch, ["good", "a", "b"])
    evidence = torch.tensor(
        [[explanation.evidence(i, k).sum() for k in range(3)] for i in range(20)]
    )
    torch.testing.assert_close(evidence + explanation.bias, head(batch), atol=1e-4, rtol=0)
    maps = explanation.compute_class_maps().flatten(2)[torch.arange(20), head(batch).argmax(1)]
    assert torch.equal(maps.argmax(1)[labels > 0], indices[labels > 0])


def test_cross_validate_keeps_novelty_that_known_kinds_do_not_need(tmp_path):
    """The known kind is no farther from the normal cells than they are from each other."""
    cells, labels, _ = plant_defects([45, 15], 0)
    cells[labels > 0, :, 1] += 1
    unseen, kinds, _ = plant_defects([30, 0, 30], 16)
    aurocs = []
    for rarity in (True, False):
        head, *_ = train_method(TensorCells(cells), labels, tmp_path, 0, rarity=rarity, **FIXED)
        aurocs.append(roc_auc_score(kinds > 0, head(TensorCells(unseen).get_batch())[:, 1]))
    assert aurocs[0] > 0.95 > 0.8 > aurocs[1]


def test_forward_flags_kind_that_was_mislabeled_as_normal(tmp_path):
    cells, labels, _ = plant_defects([45, 9, 2], 30)
    head, *_ = train_method(TensorCells(cells), labels % 2, tmp_path, 0, **FIXED)
    new_cells, kinds, _ = plant_defects([20, 0, 20], 30)
    batch = TensorCells(new_cells).get_batch()
    novelty = head.compute_partial_scores(batch)["rarity"][:, 1]
    assert novelty[kinds > 0].min() > 5 * novelty[kinds == 0].max()


def test_cross_validate_counts_single_image_kinds_as_defects(tmp_path):
    cells, labels, _ = plant_defects([24, 9, 1, 1, 1], 16)
    head, search, _ = train_method(TensorCells(cells), labels, tmp_path, 0, **FIXED)
    assert search.labels.can_validate
    assert roc_auc_score(labels > 0, -search.oof_scores[:, 0]) > 0.99
    assert head(TensorCells(cells).get_batch()).argmax(1)[-3:].all()


@torch.no_grad()
def test_multilabel_alarm_flags_unseen_kind_without_adding_labels(tmp_path):
    cells, labels, _ = plant_defects([45, 12, 12], 16)
    targets = 2.0 * torch.nn.functional.one_hot(labels) - 1
    cells[-4:, 0, 1], targets[-4:, 1] = 16, 1  # these have both kinds
    training_labels = TrainingLabels.from_targets(targets, range(len(cells)), 0, background=0)
    method, settings = SaliencyMethod(Runtime(CPU, tmp_path)), salnet.SaliencySettings(**FIXED)
    search = method.cross_validate(TensorCells(cells), training_labels, settings)
    head = method.fit(TensorCells(cells), training_labels, search.hyperparameters)
    decision = fit_decision(search.oof_scores, training_labels, search.needs_offsets)
    test_cells, kinds, _ = plant_defects([20, 20, 0, 20], 16)
    detected = decision.detect_classes(decision(head(TensorCells(test_cells).get_batch())))
    assert decision.multilabel
    assert detected[kinds == 0].any(1).float().mean() < 0.1
    assert detected[kinds == 3].any(1).float().mean() > 0.9
    assert detected[kinds == 1].tolist() == [[False, True, False]] * 20
