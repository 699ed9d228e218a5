"""`fit_head` and `SaliencyMethod`: what the search selects, and the models that result."""

import math

import numpy as np
import pytest
import torch
from helpers import have_equal_tensors
from planting import CPU, TensorCells, build_labels, plant_classes, plant_defects, train_method
from sklearn.metrics import average_precision_score

import salnet
from salnet.features.cells import Level
from salnet.features.grid import Grid
from salnet.methods.registry import resolve_settings
from salnet.methods.svm.method import SaliencyMethod
from salnet.methods.svm.search import select_level_weights
from salnet.utils.runtime import Runtime

LINEAR = {"rarity": False, "refine": False}


def compute_map(scores, labels):
    return average_precision_score(torch.nn.functional.one_hot(labels), scores.detach())


def compute_pointing_accuracy(head, cells, labels, indices):
    response = head.explain(TensorCells(cells).get_batch(), []).levels[0].response
    return float((response[torch.arange(len(cells)), labels].argmax(1) == indices).float().mean())


@pytest.mark.parametrize("constraint", ["none", "simplex"])
def test_fit_head_beats_linear_svm_where_evidence_moves(constraint):
    cells, labels = plant_classes(450, range(16), 6)
    salient, linear = (
        salnet.fit_head(cells[:150], labels[:150], constraint=constraint, lam=lam)
        for lam in (None, math.inf)
    )
    assert math.isfinite(salient.lam)
    baseline = compute_map(linear(cells[150:]), labels[150:])
    assert compute_map(salient(cells[150:]), labels[150:]) > baseline + 0.1


def test_fit_head_averages_where_evidence_is_everywhere():
    cells, labels = torch.randn(300, 16, 12), torch.arange(300) % 3
    cells[torch.arange(300), :, labels] += 0.5
    assert salnet.fit_head(cells, labels).lam > 0.01


def test_fit_head_is_invariant_to_scale_offset_and_array_type():
    cells, labels = plant_classes(90, range(16), 6)
    shifted, options = (300 * cells + 1000).double().numpy(), {"lam": 0.01, "gamma": math.inf}
    expected = salnet.fit_head(cells, labels, C=0.004, **options)(cells)
    actual = salnet.fit_head(shifted, labels.numpy(), C=0.004, **options)(shifted)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


def test_fit_head_localizes_where_every_candidate_ranks_perfectly():
    """The evidence also shifts every other cell, as attention does."""
    cells, labels, indices = plant_defects([30, 30], 8, 64, 32)
    cells[:, :, 0] += 1.5 * labels[:, None]
    head = salnet.fit_head(cells[10:50], labels[10:50])
    assert head.response(cells[50:])[:, 1].argmax(1).tolist() == indices[50:].tolist()


def plant_bags(count, min_size, max_size):
    bags = [torch.randn(size, 10) for size in torch.randint(min_size, max_size, (count,)).tolist()]
    for bag in bags[1::2]:
        bag[0, 3] += 7
    return [bag.numpy() for bag in bags], np.arange(count) % 2


def test_fit_head_on_bags_returns_multiple_instance_form():
    head = salnet.fit_head(*plant_bags(60, 3, 90))
    bags, labels = plant_bags(100, 1, 150)
    assert (head(bags).argmax(1).numpy() == labels).mean() > 0.9
    repeated = [np.tile(bag[::-1], (3, 1)) for bag in bags]
    torch.testing.assert_close(head(repeated), head(bags), atol=1e-3, rtol=0)
    assert [name for name, _ in head.named_parameters()] == ["weight", "bias"]


def test_fit_head_with_padding_equals_list_of_bags():
    bags, labels = plant_bags(20, 3, 9)
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, bags)), True, math.nan)
    head = salnet.fit_head(padded, labels, padding=padded.isnan().all(2), C=0.1, lam=0.1)
    assert have_equal_tensors(head, salnet.fit_head(bags, labels, C=0.1, lam=0.1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cells": [np.ones((2, 3)), np.ones((0, 3))]}, "empty"),
        ({"cells": [np.ones((2, 3)), np.ones((2, 4))]}, r"\[2, 3\], \[2, 4\]"),
        ({"cells": np.ones((2, 3))}, r"\[N, G, F\]"),
        ({"cells": np.full((2, 2, 3), np.nan)}, "NaN"),
        ({"cells": None}, "NoneType"),
        ({"cells": [np.ones((2, 3)), np.ones((1, 3))], "shared_weights": False}, "shared_weights"),
        ({"multiple_instance": True, "gamma": 1}, "gamma"),
        ({"padding": torch.ones(2, 2)}, "padding"),
        ({"labels": ["a", "b"]}, "class indices"),
        ({"labels": [0, 1, 0]}, "N=2"),
        ({"labels": [1, 1]}, "two classes"),
    ],
)
def test_fit_head_names_invalid_argument(arguments, message):
    with pytest.raises(salnet.SalnetError, match=message):
        salnet.fit_head(**{"cells": np.ones((2, 2, 3)), "labels": [0, 1]} | arguments)


@pytest.mark.parametrize(("background", "signs"), [(0, [-1, 1, 1]), (None, [1, 1, 1])])
def test_cross_validate_takes_normal_class_only_from_labels(background, signs, tmp_path):
    cells, labels, _ = plant_defects([60, 24, 12], 9, 36, 16)
    head, search, _ = train_method(TensorCells(cells), labels, tmp_path, background)
    assert search.labels.background == background
    assert head.signs[:, 0].tolist() == signs
    assert compute_map(search.oof_scores, labels) > 0.9


def test_cross_validate_localizes_despite_batch_shortcut(tmp_path):
    """Defective parts were photographed in another light, which ranks them perfectly."""
    (cells, labels, _), test = plant_defects([30, 12], 9, 121), plant_defects([0, 30], 9, 121)
    cells[..., 40:] += labels[:, None, None]
    searched, averaged = (
        train_method(TensorCells(cells), labels, tmp_path, 0, lam=lam, **LINEAR)[0]
        for lam in (None, math.inf)
    )
    assert compute_pointing_accuracy(searched, *test) > 0.9
    assert compute_pointing_accuracy(averaged, *test) < 0.5


def test_masks_confine_map_and_invalidate_checkpoints(tmp_path):
    """Every defective part also has a sticker, which is more salient than the defect."""
    train, test = plant_defects([24, 12], 6), plant_defects([0, 30], 6)
    for cells, labels, indices in (train, test):
        cells[torch.arange(len(cells)), indices - 1, 5] += 12 * labels
    cells, labels, indices = train
    accuracies = []
    for shift in (0, 1):  # the masks mark the defect, and then the sticker
        excluded = (torch.arange(64) != (indices[:, None] - shift) % 64) & (labels > 0)[:, None]
        masked = TensorCells(cells, excluded=excluded)
        head, *_ = train_method(masked, labels, tmp_path, 0, tmp_path, **LINEAR)
        accuracies.append(compute_pointing_accuracy(head, *test))
    assert accuracies[0] > 0.9 > 0.1 > accuracies[1]


def test_checkpoints_resume_only_same_cells(tmp_path):
    options = {"checkpoints": tmp_path, "C": 0.01, "lam": 0.01, "gamma": math.inf}
    (cells, labels), (other_cells, _) = (plant_classes(30, range(16), 6) for _ in range(2))
    first, resumed, other = (
        train_method(TensorCells(features), labels, tmp_path, **options)
        for features in (cells, cells, other_cells)
    )
    assert have_equal_tensors(first[0], resumed[0])
    assert first[1].hyperparameters == resumed[1].hyperparameters
    assert len(list(tmp_path.glob("*/rounds.ckpt"))) == 2
    assert not torch.equal(first[1].oof_scores, other[1].oof_scores)


@pytest.mark.parametrize("start", ["all", "any"])
@torch.no_grad()
def test_fit_without_cross_validate_gives_same_head(start, tmp_path):
    cells, labels, _ = plant_defects([18, 9, 9], 12, 16, 8)
    options = {"C": 0.01, "lam": 0.01, "gamma": math.inf, "start": start, "refine": start == "any"}
    expected, search, _ = train_method(TensorCells(cells), labels, tmp_path, 0, **options)
    method = SaliencyMethod(Runtime(CPU, tmp_path))
    head = method.fit(TensorCells(cells), search.labels, search.hyperparameters)
    assert have_equal_tensors(head, expected)


def test_fit_localizes_many_classes_on_capped_active_set(tmp_path):
    train, test = (plant_defects([0, *[size] * 22], 12, 121, 24) for size in (6, 2))
    options = {"C": 4 / 121**2, "lam": 2 / 121**2, "gamma": math.inf}
    head, search, method = train_method(TensorCells(train[0]), train[1] - 1, tmp_path, **options)
    assert compute_pointing_accuracy(head, test[0], test[1] - 1, test[2]) > 0.9
    is_correct = search.oof_scores.argmax(1) == train[1] - 1
    assert is_correct.float().mean() > 0.8
    assert is_correct.view(22, 6).any(1).all()  # including the classes that did not rank candidates
    assert method.objective["map"] == sorted(method.objective["map"], reverse=True)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ({}, None),
        ({"gamma": math.inf}, None),
        ({"gamma": {"whole": None, "map": math.inf}}, None),
        ({"gamma": [1, math.inf]}, 336),
        ({"shared_weights": False}, 336),
        ({"constraint": "none"}, 336),
    ],
)
def test_resolve_settings_fixes_grid_where_needed(model, size):
    assert resolve_settings({"kind": "saliency", **model}, "backbone")[1].size == size


def test_select_level_weights_penalizes_whole_image_beside_defect_map():
    labels = build_labels(torch.arange(400) % 2)
    levels = [Level(name, Grid.from_count(1), 1, name) for name in ("whole", "map")]

    def get_whole_image_weight(map_noise, has_defect_map):
        noise = torch.randn(400, 1, 2, generator=torch.manual_seed(0))
        scores = labels.targets[..., None] * (1 + noise * torch.tensor([0.2, map_noise]))
        return select_level_weights(levels, scores, labels, has_defect_map)[0]

    assert get_whole_image_weight(0.8, False) > 0.6 > 0.4 > get_whole_image_weight(0.8, True)
    assert get_whole_image_weight(5, True) > 0.6
