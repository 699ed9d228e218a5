"""One contract for every pair of features and method in conf/."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    FEATURES,
    METHODS,
    fit_small,
    get_small_config,
    have_equal_tensors,
    make_stripe_dataset,
    make_striped_image,
)
from PIL import Image

import salnet

UNSUPPORTED = {(kind, "nbnn") for kind in FEATURES if kind not in ("backbone", "ica", "sift")}
PAIRS = [(f, m) for f in FEATURES for m in METHODS if (f, m) not in UNSUPPORTED]
# Tracing is slow, and an extractor's graph is independent of the head's. Each is traced once.
EXPORTED = [(f, m) for f, m in PAIRS if f == "sift" or m in ("saliency", "nbnn")]
EXPORTED.remove(("layout", "saliency"))  # a preset of fisher
EXPORTED.remove(("colour", "saliency"))  # a part of fusion


def make_tinted_dataset(count, seed=0):
    """The classes differ in colour too, so that features of any kind can separate them."""
    images, labels = make_stripe_dataset(count, seed)
    tints = {"flat": Image.new("RGB", (64, 48), "red"), "tall": Image.new("RGB", (64, 48), "blue")}
    return [Image.blend(x, tints[y], 0.2) for x, y in zip(images, labels, strict=True)], labels


IMAGES, _ = make_tinted_dataset(4, seed=7)
BATCH = torch.from_numpy(np.stack(IMAGES)).permute(0, 3, 1, 2).contiguous()
MIXED_SIZES = [
    make_striped_image(0, 3),
    make_striped_image(90, 4, (120, 40)),
    make_striped_image(45, 5, (40, 150)),
]


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.fixture(params=PAIRS, ids="-".join)
def pair(request):
    return request.param


@pytest.fixture
def model(pair, models, tiny_weights):
    if pair not in models:
        features, method = pair
        config = get_small_config(method)
        if method in ("saliency", "svm") and features not in ("backbone", "sift"):
            # test_models.py runs their searches
            config |= {"C": 1, "solver": {"uniform_steps": 20, "rounds": 1}}
            config |= {"lam": 1, "gamma": 1} if method == "saliency" else {}
        features = get_small_config(features, tiny_weights if features == "backbone" else None)
        background = "flat" if method == "anomaly" else None
        images, labels = make_tinted_dataset(24)
        models[pair] = salnet.fit(
            images, labels, features, config, background=background, device="cpu"
        )
    return models[pair]


def assert_close(actual, expected, tolerance=2e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("features", "method"), sorted(UNSUPPORTED))
def test_fit_unsupported_pair_names_supported_features(features, method):
    with pytest.raises(salnet.SalnetError, match=r"needs .*sift"):
        fit_small(features, method)


def test_fit_returns_frozen_model_that_generalizes(pair, model):
    assert not model.training
    assert not any(parameter.requires_grad for parameter in model.parameters())
    scores = model(IMAGES)
    probabilities = model.probabilities(scores)
    if model.head.is_one_class:  # it has seen no tall image to calibrate with
        assert probabilities is None
        if pair[0] not in ("colour", "fusion"):  # with those it reads color cells alone
            assert scores[1::2, 1].mean() > scores[::2, 1].mean()
        return
    assert model.predict(IMAGES) == ["flat", "tall"] * 2
    assert torch.equal(probabilities.argmax(1), scores.argmax(1))
    assert_close(probabilities.sum(1), torch.ones(4))


def test_forward_equals_forward_head_and_sum_of_evidence(model):
    scores, cells = model(MIXED_SIZES), model.forward_features(MIXED_SIZES)
    assert_close(model.forward_head(cells), scores, 1e-5)
    for level in cells.values():
        assert level.boxes.shape == (*level.features.shape[:2], 4)
        assert level.padding.shape == level.features.shape[:2]
    explanation = model.explain_cells(cells)
    assert_close(explanation.scores, scores, 1e-4)
    totals = [[explanation.evidence(i, name).sum() for name in model.classes] for i in range(3)]
    assert_close(torch.tensor(totals) + explanation.bias, scores, 1e-4)


def test_forward_is_invariant_to_input_type_and_batch(model, tmp_path, two_threads):
    image, path = make_striped_image(45, 1, (50, 90)), tmp_path / "image.png"
    image.save(path)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    in_list = model([*MIXED_SIZES[1:], str(path), np.array(image), pixels / 255])[2:]
    in_tensor = model(pixels.expand(2, -1, -1, -1))
    assert_close(torch.cat([in_list, in_tensor]), model([image]).expand(5, -1))


def test_explain_blank_and_tiny_images_is_finite(model):
    images = [torch.zeros(3, 80, 80), torch.ones(1, 1, 1), torch.rand(3, 2, 99)]
    explanation = model.explain([*images, Image.new("L", (5, 7))])
    assert explanation.scores.isfinite().all()
    for index, size in enumerate([(80, 80), (1, 1), (2, 99), (7, 5)]):
        heatmap = explanation.heatmap(index)
        assert heatmap.shape == explanation.mask(index).shape == size
        assert heatmap.isfinite().all()
    assert len(repr(explanation)) < 80


def test_save_load_and_copy_preserve_scores(model, tmp_path):
    expected = model(IMAGES[:1])
    salnet.save(model, tmp_path / "model.safetensors")
    loaded = salnet.load(tmp_path / "model.safetensors")
    assert have_equal_tensors(model, loaded)
    assert (loaded.classes, loaded.mask_postprocessor) == (model.classes, model.mask_postprocessor)
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(IMAGES[:1]), expected)


def test_forward_passes_gradient_or_raises(pair, model):
    pixels = (BATCH[:2] / 255).requires_grad_()
    if pair[1] == "nbnn":
        with pytest.raises(salnet.SalnetError, match="gradient"):
            model(pixels)
        return
    scores = torch.nn.Sequential(torch.nn.Identity(), model)(pixels)
    assert_close(scores.detach(), model(BATCH[:2]), 0.05)
    (gradient,) = torch.autograd.grad(scores[0, 1] - scores[0, 0], pixels)
    assert gradient.isfinite().all()
    assert gradient[0].any() and not gradient[1].any()


@pytest.mark.parametrize("pair", EXPORTED, ids="-".join)
def test_export_preserves_scores_or_raises(pair, model):
    if pair[1] == "nbnn":
        with pytest.raises(salnet.SalnetError, match=pair[1]):
            torch.export.export(model, (BATCH[:2],))
        return
    exported = torch.export.export(model, (BATCH[:2],)).module()
    assert_close(exported(BATCH[2:]), model(BATCH[2:]), 0.05)
