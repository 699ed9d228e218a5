"""The second pass on the model's own maps."""

import math

import pytest
import torch
from planting import TensorCells, train_method
from sklearn.metrics import average_precision_score

from salnet.methods.svm.head import SaliencyHead

OPTIONS = {"C": 1 / 144**2, "lam": 1 / 144**2, "gamma": math.inf, "start": "mean", "rarity": False}


def plant_patches(count, height=5, width=5):
    """Return cells, labels and masks. No linear scorer finds 30% of a defect's cells."""
    cells, labels = torch.randn(count, 12, 12, 48), torch.arange(count) % 2
    masks = torch.zeros(count, 12, 12, dtype=torch.bool)
    for row in range(1, count, 2):
        top, left = (int(torch.randint(12 - side, ())) for side in (height, width))
        masks[row, top : top + height, left : left + width] = True
    is_linear = torch.rand(masks.shape) < 0.7
    cells[..., :16] += 3 * (masks & is_linear)[..., None]
    cells[..., 16:] += 3 * ((masks & ~is_linear) * torch.randn(masks.shape).sign())[..., None]
    return cells.flatten(1, 2), labels, masks.flatten(1)


@pytest.fixture(scope="module")
def trainings(tmp_path_factory):
    """The head and the search result, by the value of `refine`."""
    torch.manual_seed(0)
    (cells, labels, _), directory = plant_patches(40), tmp_path_factory.mktemp("cache")
    return {
        refine: train_method(TensorCells(cells), labels, directory, 0, refine=refine, **OPTIONS)[:2]
        for refine in (None, False)
    }


def test_refine_is_selected_and_sharpens_maps(trainings):
    cells, _, masks = plant_patches(30)
    precisions = {}
    for refine, (head, search) in trainings.items():
        assert search.selected_settings["refine"] == {"map": refine is None}
        response = head.explain(TensorCells(cells).get_batch(), []).levels[0].response[:, 1]
        precisions[refine] = average_precision_score(masks.flatten(), response.flatten())
    assert precisions[None] > precisions[False] + 0.03


def test_refine_is_not_selected_for_hairlines(tmp_path):
    cells, labels, _ = plant_patches(24, 1, 10)
    search = train_method(TensorCells(cells), labels, tmp_path, 0, **OPTIONS)[1]
    assert search.selected_settings["refine"] == {"map": False}


def test_refined_oof_scores_match_scores_of_new_images(trainings):
    (head, search), (cells, labels, _) = trainings[None], plant_patches(40)
    scores = head(TensorCells(cells).get_batch())
    for label in (0, 1):
        expected = search.oof_scores[labels == label].mean(0)
        torch.testing.assert_close(scores[labels == label].mean(0), expected, atol=0.25, rtol=0)


def test_refined_head_is_rebuilt_from_config_and_evidence_sums_to_scores(trainings):
    head, cells = trainings[None][0], TensorCells(plant_patches(4)[0])
    rebuilt = SaliencyHead(cells.levels, 2, **head.get_config())
    rebuilt.load_state_dict(head.state_dict())
    explanation = rebuilt.explain(cells.get_batch(), ["good", "defect"])
    evidence = explanation.levels[0].evidence.sum(2) + explanation.bias
    torch.testing.assert_close(evidence, head(cells.get_batch()))
