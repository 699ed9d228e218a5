"""SIFT's map of small cells, and the scales at which it is tried."""

import numpy as np
import pytest
import torch
from helpers import PHOTO, PHOTOS
from hypothesis import given
from hypothesis import strategies as st

import salnet
from salnet.data.images.loading import compute_resized_size
from salnet.features.registry import build_extractor
from salnet.methods.registry import resolve_settings


def build_sift(**settings):
    return build_extractor({"kind": "sift", **settings})


def fit_map(**settings):
    extractor = build_sift(**{"cells": 10_000, "words": 8, **settings})
    extractor.fit(PHOTOS, 0)
    return extractor


@pytest.fixture(scope="module")
def coarse_map():
    return fit_map(cells=40)


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        ((256, 256), []),
        ((500, 667), []),
        ((600, 800), [1875]),
        ((2000, 8000), [3906, 15625, 62500]),
    ],
)
def test_list_scales_rises_to_native_resolution(size, counts):
    pyramid, *maps = build_sift().list_scales(size)
    assert (pyramid.max_side, pyramid.cells) == (400, None)
    assert [settings.cells for settings in maps] == counts
    scales = [build_extractor(settings).compute_scale(size) for settings in maps]
    assert scales == pytest.approx([0.25, 0.5, 1][3 - len(counts) :], rel=0.01)


@pytest.mark.parametrize("settings", [{"max_side": 400}, {"cells": 2000}, {"levels": 4}])
def test_list_scales_keeps_explicit_settings(settings):
    extractor = build_sift(**settings)
    assert extractor.list_scales((2000, 8000)) == [extractor.settings]


@pytest.mark.parametrize("model", [{"C": {"1": 2}}, {"shared_weights": False}])
def test_list_scales_keeps_pyramid_for_pyramid_model(model):
    extractor = build_extractor(resolve_settings({"kind": "saliency", **model}, "sift")[1])
    assert (extractor.max_side, len(extractor.list_scales((2000, 8000)))) == (400, 1)


def test_max_side_limits_map():
    assert build_sift(cells=10_000, max_side=500).compute_scale((1000, 2000)) == 0.25


@pytest.mark.parametrize("settings", [{}, {"step": 1, "bin_sizes": [3, 7]}, {"step": 5}])
def test_cells_are_independent_of_tile_boundaries(settings):
    extractor = fit_map(**settings)
    cell_size = 4 * extractor.settings.step
    pixels = torch.randint(256, (1, 45 * cell_size, 45 * cell_size), dtype=torch.uint8)
    cropped = pixels[:, 20 * cell_size :, 20 * cell_size :]  # fits one tile
    tiled, single = (extractor.compute_feature_map(x).values for x in (pixels, cropped))
    torch.testing.assert_close(tiled[26:, 26:], single[6:, 6:], atol=1e-4, rtol=0)


@given(st.integers(1, 300), st.integers(1, 300))
def test_get_grids_matches_forward(coarse_map, height, width):
    size = compute_resized_size(height, width, coarse_map.max_side)
    (grid,), (cells,) = coarse_map.get_grids(size), coarse_map([torch.zeros(1, *size).byte()])
    assert cells.shape[1] == grid.cell_count and cells.isfinite().all()
    boxes = grid.compute_boxes()
    assert (boxes[:, 2:] - boxes[:, :2]).prod(1).sum() == pytest.approx(1, abs=1e-5)


def test_forward_pads_mixed_batch_with_zeros(coarse_map):
    small = PHOTO[:1, :20, :40]
    actual, expected = coarse_map([PHOTO, small])[0][1], coarse_map([small])[0][0]
    assert torch.equal(actual[:6], expected) and not actual[6:].any()


@pytest.mark.parametrize("cell_count", [10_000, 30])
def test_features_are_centered_on_cell(cell_count):
    extractor = fit_map(cells=cell_count)
    pixels = (255 * torch.rand(8, 1, 120, 150)).requires_grad_()
    (grid,), (cells,) = extractor.get_grids((120, 150)), extractor(pixels)
    index = 2 * grid.columns.count + 3
    center = grid.compute_boxes()[index].view(2, 2).mean(0)
    for part in cells[:, index].split([8, 2, 10], 1):
        (gradient,) = torch.autograd.grad(part, pixels, torch.randn_like(part), retain_graph=True)
        energy = gradient.abs().sum((0, 1))
        profiles = energy.sum(0), energy.sum(1)
        measured = [(torch.arange(len(p)) + 0.5) @ p / p.sum() / len(p) for p in profiles]
        assert (torch.stack(measured) - center).abs().max() < 0.2 * grid.columns.step


def create_texture(seed, has_spot):
    """Return noise, optionally with a flat 12-pixel disc of equal brightness, and its position."""
    generator = np.random.default_rng(seed)
    pixels, (y, x) = generator.normal(0, 14, (320, 1536)), np.ogrid[:320, :1536]
    position = generator.integers(6, [314, 1530])
    pixels[(y - position[0]) ** 2 + (x - position[1]) ** 2 < 36 * has_spot] = 0
    return (pixels + generator.uniform(110, 140)).clip(0, 255).astype(np.uint8), position


def test_fit_locates_flat_spot_in_large_image():
    images, positions = zip(*(create_texture(seed, seed % 2) for seed in range(24)), strict=True)
    labels = ["good", "spot"] * 12
    method = {"kind": "saliency", "rarity": False, "refine": False}  # the features are under test
    model = salnet.fit(images[:18], labels[:18], "sift", method, "none", device="cpu", cache=False)
    assert model.predict(images[18:]) == labels[18:]
    for image, position in zip(images[19::2], positions[19::2], strict=True):
        heatmap = model.explain([image]).heatmap(0, "spot")
        assert np.abs(divmod(int(heatmap.argmax()), heatmap.shape[1]) - position).max() <= 16
