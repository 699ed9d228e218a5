"""A region of interest: pixels outside it affect nothing, and maps show nothing there."""

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    get_small_config,
    have_equal_tensors,
    make_stripe_dataset,
    run_training,
)
from PIL import Image, ImageDraw

import salnet
from salnet.data.images.loading import load_roi
from salnet.features.registry import build_extractor

SIZE = (96, 128)
IMAGES, LABELS = make_stripe_dataset(12, size=SIZE)


def draw_ring(scale=1):
    image = Image.new("L", (SIZE[1], SIZE[0]))
    ImageDraw.Draw(image).ellipse((37, 9, 120, 80), outline=255, width=25)
    return np.array(image).repeat(scale, 0).repeat(scale, 1) > 0


RING = draw_ring()


def replace_outside(images, mask=RING, maximum=256):
    arrays = np.stack(images)
    noise = np.random.default_rng(0).integers(maximum, size=arrays.shape).astype(arrays.dtype)
    return list(np.where(mask[..., None], arrays, noise))


def fit_model(features, method, weights=None, images=IMAGES):
    features = get_small_config(features, weights if features == "backbone" else None)
    method = get_small_config(method)
    return salnet.fit(images, LABELS, features, method, background="flat", device="cpu", roi=RING)


@pytest.fixture(
    scope="module",
    params=[("backbone", "anomaly"), ("fusion", "saliency"), ("ica", "nbnn")],
    ids="-".join,
)
def model(request, tiny_weights):
    return fit_model(*request.param, tiny_weights)


@pytest.mark.parametrize("scale", [1, 8])
def test_scores_ignore_outside_pixels(model, scale):
    images = [image.resize((scale * SIZE[1], scale * SIZE[0])) for image in IMAGES[:2]]
    scores = model(images)
    assert torch.equal(model(replace_outside(images, draw_ring(scale))), scores)
    assert not torch.equal(model(replace_outside(images, ~draw_ring(scale))), scores)


def test_gradient_is_zero_outside(model):
    if model.head.kind == "nbnn":
        pytest.skip("NBNN has no gradient")
    pixels = torch.tensor(np.stack(IMAGES[:2])).movedim(3, 1) / 255
    expected = model(pixels)
    pixels = pixels.where(torch.tensor(RING), torch.nan).requires_grad_()
    assert torch.equal(model(pixels.detach()), expected)
    scores = model(pixels)
    scores[:, 1].sum().backward()
    torch.testing.assert_close(scores, expected, atol=0.02, rtol=0)
    assert pixels.grad[:, :, RING].any() and not pixels.grad[:, :, ~RING].any()


def test_explanation_shows_nothing_outside(model):
    model.set_threshold(value=-100)
    explanation = model.explain(IMAGES[1:2])
    heatmap, mask = explanation.heatmap(0, 1), explanation.mask(0)
    assert heatmap.shape == SIZE and heatmap[~RING].max() <= heatmap[RING].min()
    assert mask[RING].any() and not mask[~RING].any()
    assert torch.equal(model.explain(replace_outside(IMAGES[1:2])).mask(0), mask)
    assert not explanation.brightness(0, 1)[~RING].any()
    for kind in ("evidence", "saliency", "generic"):
        assert not explanation.heatmap(0, 1, kind)[~RING].any()
    regions = explanation.regions(0)[:, :4].reshape(-1, 2)
    assert (regions >= torch.tensor([37, 9])).all() and (regions <= torch.tensor([121, 81])).all()
    if model.head.kind == "nbnn":
        rows, columns = explanation.fixations(0).long().T
        assert RING[rows, columns].mean() > 0.9
    else:
        boxes = explanation.cell_boxes(0) * torch.tensor([128, 96, 128, 96])
        assert boxes[:, :2].amin(0).tolist() == pytest.approx([37, 9])
        assert boxes[:, 2:].amax(0).tolist() == pytest.approx([121, 81])
        total = explanation.heatmap(0, 1, "evidence").mean()
        torch.testing.assert_close(total, explanation.evidence(0, 1).sum(), atol=0.02, rtol=0.05)


def test_load_restores_roi(model, tmp_path):
    salnet.save(model, tmp_path / "model.safetensors")
    assert torch.equal(salnet.load(tmp_path)(replace_outside(IMAGES[:2])), model(IMAGES[:2]))
    with pytest.raises(salnet.SalnetError, match=r"96 x 96.*128 x 96.*aspect ratio"):
        model([IMAGES[0].resize((96, 96))])


def test_predict_verdicts_detects_saturated_frame(model):
    assert model.predict_verdicts([np.full(SIZE, 255, np.uint8)])[0].verdict == "invalid"
    assert (
        model.forward_features([np.full(SIZE, 255, np.uint8)]).popitem()[1].thumbnails[0, 0].min()
        > 0.95
    )


def test_fit_ignores_outside_pixels_of_deep_images():
    images = [np.array(image).astype(np.uint16) + 20_000 for image in IMAGES]
    first = fit_model("sift", "anomaly", images=images)
    second = fit_model("sift", "anomaly", images=replace_outside(images, maximum=65536))
    assert have_equal_tensors(first, second)
    assert first.extractor.pixel_scale == second.extractor.pixel_scale
    assert first.extractor.pixel_scale.integers[0] > 19_000


def test_backbone_skips_tiles_outside():
    corners = np.zeros((256, 4096), bool)
    corners[:, 100:300] = corners[40:, -300:-100] = True
    backbone = build_extractor(
        {"kind": "backbone", "name": "test_vit", "cells": 8192, "layers": [0.2]}
    )
    backbone.set_roi(load_roi(corners, "roi"))
    tile_cells = []
    with backbone.network.patch_embed.register_forward_hook(
        lambda module, inputs, patches: tile_cells.append(patches.shape[1:3].numel())
    ):
        cells = backbone([backbone.load_image(corners).pixels.float()])[-1]
    assert 0 < sum(tile_cells) < 0.8 * cells.shape[1]


def test_train_saves_roi(tmp_path):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "data" / label / f"{index}.png")
    Image.fromarray(draw_ring(2)).save(path := tmp_path / "roi.png")
    run = run_training(tmp_path / "data", tmp_path / "run", *QUICK, f"dataset.roi={path}")
    model = salnet.load(run)
    assert torch.equal(model(replace_outside(IMAGES[:2])), model(IMAGES[:2]))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("labels.png", RING.astype(np.uint8)),
        ("deep.png", RING.astype(np.uint16)),
        ("lossy.jpg", 255 * RING.astype(np.uint8)),
        ("blue.png", np.uint8([0, 0, 1]) * RING[..., None]),
        ("opaque.png", 255 * np.dstack([RING] * 3 + [RING | True]).astype(np.uint8)),
        ("transparent.png", 255 * np.dstack([RING | True] * 3 + [RING]).astype(np.uint8)),
    ],
)
def test_load_roi_reads_any_encoding(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    assert (load_roi(tmp_path / name, "roi").mask == RING).all()


@pytest.mark.parametrize(
    ("roi", "message"),
    [
        (np.zeros(SIZE, bool), "roi: .* empty"),
        (RING.T, "aspect ratio"),
        ("missing.png", "roi: missing.png"),
    ],
)
def test_fit_refuses_bad_roi(roi, message):
    with pytest.raises(salnet.SalnetError, match=message):
        salnet.fit(IMAGES, LABELS, "sift", roi=roi)
