"""What the kinds of feature have in common: settings, fusion, grids, whitening and sampling."""

import weakref

import numpy as np
import pytest
import torch
from helpers import PHOTO, PHOTOS, get_small_config, make_class_directories
from scipy.linalg import fractional_matrix_power
from sklearn.decomposition import PCA

import salnet
from salnet.features.grid import Grid
from salnet.features.registry import build_extractor
from salnet.features.whitening import compute_mean_and_covariance, compute_whitening


@pytest.mark.parametrize("name", ["Sift", "Fisher", "Layout", "Colour", "Ica"])
def test_build_extractor_kind_gives_default_settings(name):
    extractor, expected = build_extractor(name.lower()), getattr(salnet, f"{name}Settings")()
    assert extractor.settings == expected == build_extractor(extractor.get_config()).settings


def test_fusion_default_levels():
    assert [(level.name, level.features) for level in build_extractor("fusion").levels] == [
        ("colour 1", 2 * 64 * 32),
        ("colour 2", 2 * 64 * 32),
        ("layout 3", 2 * 64 * 48),
        ("fisher 1", 40960),
        ("fisher 2", 40960),
    ]


def test_build_extractor_nested_settings_objects():
    sift = salnet.SiftSettings(words=8)
    fusion = build_extractor(salnet.FusionSettings({"a": sift, "b": None, "c": {"kind": "layout"}}))
    assert [part.settings for part in fusion.parts] == [sift, salnet.LayoutSettings()]
    assert build_extractor({"kind": "fixations", "source": sift}).source.settings == sift


def test_fusion_grids_follow_each_part_size():
    cell_map = {"kind": "sift", "words": 8, "cells": 400, "max_side": 64}
    parts = {"pyramid": get_small_config("sift"), "map": cell_map}
    fusion = build_extractor({"kind": "fusion", "parts": parts})
    fusion.fit(PHOTOS, 0)
    counts = [grid.cell_count for grid in fusion.get_grids((100, 160))]
    assert counts == [level.shape[1] for level in fusion([PHOTO[:, :100]])]
    assert not fusion.fixed_grid


def test_find_covered_cells_diagonal_and_empty_masks():
    mask = torch.eye(4, dtype=torch.bool)
    assert Grid.from_count(2).find_covered_cells(mask).tolist() == [True, False, False, True]
    assert Grid.from_count(2).find_covered_cells(torch.zeros_like(mask)).all()


def test_compute_whitening_equals_scikit_learn_and_scipy():
    points = torch.randn(200, 5, dtype=torch.float64) @ torch.randn(5, 5, dtype=torch.float64)
    mean, covariance = compute_mean_and_covariance(points)
    expected = PCA(whiten=True).fit_transform(points.numpy())[:, ::-1] * (200 / 199) ** 0.5
    whitened = (points - mean) @ compute_whitening(covariance)
    np.testing.assert_allclose(whitened.abs(), abs(expected), 1e-6)
    partial = compute_whitening(covariance, power=0.25, symmetric=True)
    np.testing.assert_allclose(partial, fractional_matrix_power(covariance.numpy(), -0.25), 1e-6)


@pytest.mark.parametrize(
    ("options", "expected"), [({"floor": 0.04}, [0.5, 0.1]), ({"ridge": 3}, [300**-0.5, 0.05])]
)
def test_compute_whitening_singular_covariance(options, expected):
    matrix = compute_whitening(torch.tensor([0.0, 100]).diag(), **options)
    assert matrix.diagonal().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [0, 3])
def test_sample_rows_releases_results(tmp_path, row_count, two_threads):
    references, alive_counts, seeds = [], [], []

    def sample_image(pixels, count, generator):
        assert count == 3  # 100 / 40, rounded up
        alive_counts.append(sum(reference() is not None for reference in references))
        seeds.append(seed := generator.initial_seed())
        rows = torch.full((row_count, 2), seed % 1000, dtype=torch.float16)
        references.append(weakref.ref(rows))
        return rows

    images = PHOTOS.from_directory(make_class_directories(tmp_path, {"a": 42}))
    rows = images.sample_rows(sample_image, 100, 32, max_images=40)
    assert len(set(seeds)) == 40
    assert rows.tolist() == [[seed % 1000] * 2 for seed in sorted(seeds) for _ in range(row_count)]
    assert max(alive_counts) <= 4 * torch.get_num_threads() + 3
