"""Fisher vectors against a direct computation with scikit-learn's mixture."""

import copy

import numpy as np
import pytest
import sklearn.mixture
import torch
from helpers import PHOTO, PHOTOS

from salnet.features.dense.padded import PaddedBatch
from salnet.features.fisher.mixture import GaussianMixture
from salnet.features.registry import build_extractor


@pytest.fixture(scope="module", params=[("sift", True), ("sift", False), ("colour", True)])
def extractor(request):
    settings = dict(zip(("descriptor", "equalise"), request.param, strict=True))
    settings |= {"bin_sizes": [3, 5], "gaussians": 16, "components": 20, "contrast_floor": 0.001}
    extractor = build_extractor({"kind": "fisher", **settings})
    extractor.fit(PHOTOS, 0)
    return extractor


def compute_fisher_vector(points, mixture, equalize):
    weights, means, variances = (
        x.double().numpy() for x in (mixture.weights, mixture.means, mixture.variances)
    )
    model = sklearn.mixture.GaussianMixture(len(weights), covariance_type="diag")
    model.weights_, model.means_, model.precisions_cholesky_ = weights, means, variances**-0.5
    posteriors = model.predict_proba(points)[..., None]
    residuals = (points[:, None] - means) / np.sqrt(variances)
    first = (posteriors * residuals).sum(0)
    second = (posteriors * (residuals**2 - 1)).sum(0) / np.sqrt(2)
    vector = np.hstack([first, second]) / np.sqrt(weights)[:, None]
    vector = np.sign(vector) * np.sqrt(np.abs(vector))
    if equalize:
        fade = np.sqrt(np.minimum(posteriors.sum(0), 1))
        vector *= fade / (np.linalg.norm(vector, axis=1, keepdims=True) + 1e-30)
    return vector.ravel() / np.linalg.norm(vector)


def test_forward_matches_direct_computation(extractor):
    pixels, sift = PHOTO[:, 10:, :131], extractor.descriptor
    positions = sift.get_layout(pixels).compute_positions(torch.tensor([[150, 131]]))[0]
    components = (sift.compute_descriptors(pixels) - extractor.centre) @ extractor.axes
    points, (y, x) = torch.cat([components, (positions - 0.5) * 12**0.5], 1).double(), positions.T
    for level, cells in zip(extractor.levels, extractor([pixels]), strict=True):
        for (left, top, right, bottom), cell in zip(
            level.grid.compute_boxes(), cells[0], strict=True
        ):
            inside = points[(left <= x) & (x < right) & (top <= y) & (y < bottom)].numpy()
            expected = compute_fisher_vector(inside, extractor.mixture, extractor.settings.equalise)
            assert cell.numpy() @ expected > 0.995


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 0.05), (True, 0.2)])
def test_padded_batch_matches_single_images(extractor, monkeypatch, bfloat16, tolerance):
    monkeypatch.setattr("salnet.features.fisher.extractor.has_fast_bfloat16", lambda _: bfloat16)
    images = [PHOTO[:, :90, :131], PHOTO[:1, 20:, 60:], PHOTO[:, :2, :2], PHOTO[:, 30:, :100]]
    levels = extractor.compute_cells(PaddedBatch.from_images(images, PHOTO.device))
    for actual, expected in zip(levels, extractor(images), strict=True):
        assert (actual - expected).norm(dim=2).max() < tolerance  # of unit vectors


def test_forward_on_accelerator_synchronizes_once(extractor, monkeypatch):
    reads, tolist = [], torch.Tensor.tolist

    def record_read(tensor):
        reads.append(tensor.is_meta)
        return [50] * len(tensor) if tensor.is_meta else tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", record_read)
    levels = copy.deepcopy(extractor).to("meta")([PHOTO[:, :50, :70], PHOTO[:1, :64, :33], PHOTO])
    assert [(level.is_meta, len(level)) for level in levels] == [(True, 3)] * 2
    assert sum(reads) == 1


def test_mirror_cells_matches_flipped_image(extractor):
    dense = build_extractor({**extractor.get_config(), "step": 1})  # samples the same patches
    dense.load_state_dict(extractor.state_dict())
    cells = dense([PHOTO, PHOTO.flip(2)])[1]
    assert (dense.levels[1].mirror_cells(cells[:1]) * cells[1]).sum(2).min() > 0.97
    assert (cells[0] * cells[1]).sum(1).max() < 0.8


@pytest.mark.parametrize(("count", "length", "spread"), [(2, 3, 1), (70, 8, 1), (32, 20, 300)])
def test_compute_sparse_moments_matches_dense(count, length, spread):
    mixture = GaussianMixture(count, length)
    mixture.means.normal_()
    mixture.variances.uniform_(0.2, 6)
    points, sets = spread * torch.randn(2, 1100, length), torch.arange(2).repeat_interleave(1100)
    actual = mixture.compute_sparse_moments([(points.flatten(0, 1), sets)], 2, torch.float32)
    expected = mixture.compute_moments([(points[None], torch.ones(1, 2, 1100))], torch.float32)
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_gaussian_mixture_fit_recovers_parameters():
    means, deviations = torch.tensor([[-2.0, 0], [2, 1]]), torch.tensor([[0.5, 1], [0.7, 0.3]])
    labels = (torch.rand(20000) < 0.3).long()
    mixture = GaussianMixture(2, 2)
    mixture.fit(means[labels] + deviations[labels] * torch.randn(20000, 2), 0)
    order = mixture.means[:, 0].argsort()
    actual = mixture.means[order], mixture.variances[order].sqrt(), mixture.weights[order]
    expected = means, deviations, torch.tensor([0.7, 0.3])
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


def test_color_descriptor_separates_equal_luma():
    descriptor = build_extractor("colour").descriptor
    colors = torch.tensor([[200, 0, 0], [0, 102, 0]], dtype=torch.uint8)
    red, green = colors[..., None, None].expand(2, 3, 40, 40)
    assert (descriptor.compute_descriptors(red) * descriptor.compute_descriptors(green)).sum(
        1
    ).max() < 0.5
