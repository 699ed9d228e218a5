"""NBNN's head and method on synthetic fixations, against brute force."""

import copy
from types import SimpleNamespace

import msgspec
import pytest
import torch
import torch.nn.functional as F
from helpers import have_equal_tensors

import salnet
from salnet.features.cells import Level
from salnet.features.grid import Grid, GridAxis
from salnet.methods.labels import TrainingLabels
from salnet.methods.nbnn.head import FixationHead
from salnet.methods.nbnn.method import NBNNMethod
from salnet.methods.nbnn.metric import fit_metric
from salnet.methods.nbnn.settings import SearchSettings
from salnet.methods.registry import resolve_settings
from salnet.utils.runtime import Runtime

NO_PENALTIES = {"hubs": False, "balance": False}


def draw_fixations(labels, count=10, signal=1.0):
    appearance = torch.randn(len(labels), count, 14) + signal * torch.eye(14)[labels][:, None]
    return torch.cat([F.normalize(appearance, dim=2), torch.rand(len(labels), count, 2)], 2)


def build_levels(fixations):
    grid = Grid(GridAxis.from_count(1), GridAxis.from_count(fixations.shape[1]))
    return [Level("fixations", grid, 16, "fixations")]


def build_head(fixations, labels, **search):
    head = FixationHead(build_levels(fixations), int(labels.max()) + 1, search, 14)
    is_probe = torch.ones(len(labels), dtype=torch.bool)
    head.store_vectors(head.quantize_fixations(fixations), labels, is_probe, map)
    return head


def build_cells(fixations):
    def read_rows(rows, _):
        return [{"fixations": SimpleNamespace(features=fixations[[row]])} for row in rows]

    return SimpleNamespace(levels=build_levels(fixations), read_rows=read_rows)


@pytest.fixture
def runtime(tmp_path):
    return Runtime(torch.device("cpu"), tmp_path)


def train(fixations, labels, groups, runtime, **search):
    settings, _ = resolve_settings({"kind": "nbnn", "search": search}, "ica")
    training_labels = TrainingLabels.from_targets(2.0 * F.one_hot(labels) - 1, groups, 0)
    method, cells = NBNNMethod(runtime), build_cells(fixations)
    result = method.cross_validate(cells, training_labels, settings)
    return method.fit(cells, result.labels, result.hyperparameters), result


@pytest.mark.parametrize(
    ("matches", "log", "temperature"), [(1, True, None), (1, False, None), (2, False, 0.5)]
)
@pytest.mark.parametrize("search", [{}, {"method": "exact", "shortlist": 2}], ids=str)
def test_compute_evidence_matches_brute_force(matches, log, temperature, search):
    labels = torch.tensor([0, 1, 0, 2, 1, 0])
    stored, queries = draw_fixations(labels), draw_fixations(labels[:3])
    search = {"matches": matches, "log": log, "temperature": temperature, **search}
    head = build_head(stored, labels, alpha=0.5, **NO_PENALTIES, **search)
    squares = (queries[:, :, None, None] - stored).square()
    by_image = (squares[..., :14].sum(-1) + 0.5 * squares[..., 14:].sum(-1)).amin(3)
    nearest = [by_image[..., labels == label].sort().values[..., :matches] for label in range(3)]
    costs = torch.stack([distances.mean(2) for distances in nearest], 1)
    costs = (costs + 1e-4).log() if log else costs
    expected = costs.mean(1, keepdim=True) - costs
    if temperature:
        votes = 3 * (expected / temperature).softmax(1) - 1
        mean = votes.mean(2, keepdim=True)
        expected = temperature * mean.log1p() * votes / mean
    torch.testing.assert_close(10 * head.compute_evidence(queries), expected, atol=0.04, rtol=0)


def test_compute_evidence_of_a_stored_image_with_log():
    labels = torch.tensor([0, 1])
    stored = draw_fixations(labels)
    head = build_head(stored, labels, log=True, matches=1, **NO_PENALTIES)
    vectors = head.vectors.double() * 1.5 / 127
    to_other = torch.cdist(vectors[0], vectors[1]).square().amin(1).float()
    expected = float((to_other / 1e-4 + 1).log().mean()) / 2  # the distance to itself is 0
    assert float(head.compute_evidence(stored)[0, 0].sum()) == pytest.approx(expected, abs=2e-3)


def test_compute_evidence_shortlist_agrees_with_exact():
    labels = torch.arange(500) % 10
    head = build_head(draw_fixations(labels, 50), labels, shortlist=3)
    queries = draw_fixations(torch.arange(100) % 10, 50)
    predictions = head.compute_evidence(queries).sum(2).argmax(1)
    assert len(head.list_centres) > 99
    head = copy.deepcopy(head)  # a faiss index cannot be copied
    head.search = msgspec.structs.replace(head.search, method="exact")
    assert (predictions == head.compute_evidence(queries).sum(2).argmax(1)).float().mean() > 0.95


def test_load_state_dict_replaces_the_index():
    labels = torch.arange(6) % 3
    head, other = [build_head(draw_fixations(labels), labels, shortlist=2) for _ in range(2)]
    queries = draw_fixations(labels)
    head.compute_evidence(queries)
    head.load_state_dict(other.state_dict())
    assert torch.equal(head.compute_evidence(queries), other.compute_evidence(queries))


@pytest.mark.parametrize("sizes", [(200, 4), (200, 40, 4)])
def test_store_vectors_penalties_balance_unequal_classes(sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    expected = torch.arange(300) % len(sizes)
    stored, queries, recalls = draw_fixations(labels, 30), draw_fixations(expected, 30), []
    for search in (NO_PENALTIES, {}):
        scores = build_head(stored, labels, **search).compute_evidence(queries).sum(2)
        recalls.append((scores.argmax(1) == expected).float().view(-1, len(sizes)).mean(0))
    assert recalls[0].min() < 0.2
    assert recalls[1].min() > 0.7


def test_fit_metric_drops_within_class_variation():
    labels, settings = torch.arange(120) % 4, SearchSettings(dimensions=4, alpha=0)
    stored = draw_fixations(labels, 5, signal=4)
    metric = fit_metric(stored, labels, settings, map)
    assert metric[:4].square().sum() > 0.9 * metric.square().sum()
    assert torch.equal(fit_metric(stored[:40], labels[:40], settings, map), torch.eye(14))


def test_fit_metric_ignores_validated_images(runtime):
    labels = torch.arange(180) % 3
    stored = draw_fixations(labels, 5)
    head, result = train(stored, labels, range(180), runtime, dimensions=4)
    assert (head.metric.shape, len(result.oof_scores)) == ((14, 4), 60)
    stored[result.labels.is_validated] = draw_fixations(labels[result.labels.is_validated], 5)
    other_head, _ = train(stored, labels, range(180), runtime, dimensions=4)
    assert torch.equal(head.metric, other_head.metric)


def test_fit_without_cross_validate(runtime):
    labels = torch.arange(30) % 3
    stored = draw_fixations(labels)
    expected, result = train(stored, labels, range(30), runtime)
    head = NBNNMethod(runtime).fit(build_cells(stored), result.labels, result.hyperparameters)
    assert have_equal_tensors(head, expected)


@pytest.mark.parametrize("search", [{}, {"method": "exact"}, {"shortlist": 2}], ids=str)
def test_cross_validate_excludes_the_group(search, runtime):
    groups = torch.arange(24).repeat_interleave(8)  # eight near-duplicates of each part
    labels, search = groups % 4, {**search, **NO_PENALTIES, "temperature": 0.2}
    stored = draw_fixations(torch.arange(24) % 4, 8)[groups] + 0.01 * torch.randn(192, 8, 16)
    _, result = train(stored, labels, groups.tolist(), runtime, **search)
    rows = result.labels.is_validated.nonzero()
    for row, scores in zip(rows[::8], result.oof_scores[::8], strict=True):
        others = groups != groups[row]
        head = build_head(stored[others], labels[others], **search)
        expected = head.compute_evidence(stored[row]).sum(2)[0]
        torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "count", "side"), [("ica", 100, 192), ("sift", 100, None), ("backbone", 32, None)]
)
def test_resolve_settings_fills_defaults_and_is_idempotent(kind, count, side):
    requested = salnet.NBNNSettings(fixations={"scales": [1, 1.5]}, search={"alpha": 0.5})
    settings, features = resolve_settings(requested, kind)
    assert (settings.search.alpha, settings.fixations.count) == (0.5, count)
    assert (features.source["kind"], features.count, features.side) == (kind, count, side)
    assert resolve_settings(msgspec.to_builtins(settings), features.source) == (settings, features)


@pytest.mark.parametrize(
    ("section", "key"), [("search", "alpha"), ("fixations", "count"), ("fixations", "source")]
)
def test_resolve_settings_names_the_invalid_key(section, key):
    with pytest.raises(salnet.SalnetError, match=f"model.{section}.{key}"):
        resolve_settings({"kind": "nbnn", section: {key: -1}}, "ica")
