"""Sampling, pooling and whitening of fixations, against independent references."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import PHOTO, PHOTOS
from scipy import ndimage

from salnet.features.batching import map_by_shape
from salnet.features.fixations import extractor as fixations
from salnet.features.fixations import windows
from salnet.features.fixations.word_maps import normalize_illumination
from salnet.features.registry import build_extractor


@pytest.fixture(scope="module")
def extractor():
    source = {"kind": "ica", "filters": 8, "filter_size": 4, "side": 48}
    settings = {"edges": 1, "colour": 0.5, "side": 128, "components": 12, "count": 9, "grids": [2]}
    extractor = build_extractor({"kind": "fixations", "source": source, **settings})
    extractor.fit(PHOTOS, 0)
    return extractor


def test_sample_positions_follows_the_weights():
    weights = torch.rand(3, 4) + 0.1
    (positions,) = windows.sample_positions(
        weights[None], torch.quasirandom.SobolEngine(2).draw(4096)
    )
    frequencies = (4 * positions[:, 0] + positions[:, 1]).bincount() / 4096
    torch.testing.assert_close(frequencies, weights.flatten() / weights.sum(), atol=0.003, rtol=0)


def test_sample_positions_at_the_largest_draw():
    draws = torch.ones(1, 2).nextafter(torch.zeros(()))
    assert windows.sample_positions(torch.ones(1, 3, 4), draws).tolist() == [[[2, 3]]]


@pytest.mark.parametrize("sampling", ["sun", "inverse", "corners"])
def test_saliency_map_peaks_on_a_rare_patch(sampling):
    image = torch.zeros(1, 40, 60)
    image[:, 8:12, 44:48] = 1
    saliency = windows.compute_saliency_map(sampling, 20 * image, image)
    row, column = divmod(int(saliency.argmax()), 60)
    assert max(abs(row - 9.5), abs(column - 45.5)) < 4
    assert (saliency.max() / saliency.min() <= math.e + 1e-3) == (sampling == "sun")


@pytest.mark.parametrize("is_cpu", [True, False])
def test_pool_windows_matches_adaptive_pooling(is_cpu, monkeypatch):
    values = torch.rand(30, 40, 3)
    window = values[5:21, 17:33].permute(2, 0, 1)
    expected = torch.cat([F.adaptive_avg_pool2d(window, n).flatten(1).T for n in (1, 2, 4)])
    batch, corners = torch.stack([1 - values, values]), torch.tensor([[[0, 0]], [[5, 17]]])
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    pooled = windows.pool_windows(batch, corners, 16, (1, 2, 4))
    torch.testing.assert_close(pooled[1, 0], expected, atol=1e-4, rtol=0)


def test_pool_triangular_matches_a_convolution():
    values = torch.rand(2, 20, 30, 3)
    centers = torch.tensor([[[0.5, 0.5]], [[9 / 20, 18 / 30]]])
    taps = torch.tensor([1.0, 3, 5, 7, 7, 5, 3, 1]) / 32  # a cell is 4 wide, with a support of 8
    window = values[1, 3:15, 12:24].permute(2, 0, 1)[:, None]
    expected = F.conv2d(window, taps.outer(taps)[None, None], stride=4).flatten(1).T
    torch.testing.assert_close(windows.pool_triangular(values, centers, 0.4, 2)[1, 0], expected)


def test_normalize_illumination_matches_a_difference_of_gaussians():
    image = 0.3 + 0.7 * torch.rand(40, 60)
    logs = (image + 2 / 255).log().numpy()
    fine, coarse = [ndimage.gaussian_filter(logs, sigma, radius=3 * sigma - 1) for sigma in (1, 2)]
    detail = normalize_illumination(image[None, None])[0, 0]
    ratios = (detail.atanh() / torch.from_numpy(fine - coarse))[6:-6, 6:-6]
    assert (ratios / ratios.median() - 1).abs().median() < 1e-3


def test_normalize_illumination_in_a_deep_shadow():
    image = 0.3 + 0.7 * torch.rand(1, 1, 40, 60)
    lit = normalize_illumination(image)
    image[..., 30:] *= 0.1
    shaded = normalize_illumination(image)
    assert F.cosine_similarity(shaded[..., 36:].flatten(), lit[..., 36:].flatten(), 0) > 0.98
    assert shaded[..., 36:].std() > 0.8 * shaded[..., :24].std()


def test_fit_pca_whitens_the_principal_axes():
    samples = torch.randn(2000, 120) * torch.logspace(0, -2, 120) + 3
    original = samples.clone()
    mean, axes = fixations.fit_pca(samples, 5, torch.device("cpu"))
    assert torch.equal(samples, original)
    torch.testing.assert_close(((samples - mean) @ axes).T.cov(), torch.eye(5), atol=0.01, rtol=0)
    principal_axes = torch.linalg.eigh(samples.T.cov()).eigenvectors[:, -5:]
    assert (principal_axes.T @ axes).norm() > 0.999 * axes.norm()


def test_forward_weights_each_map(extractor):
    appearance = extractor([PHOTO])[0][0, :, :-2]
    norms = torch.stack([part.norm(dim=1) for part in appearance.split([12, 12, 4], 1)], 1)
    torch.testing.assert_close(norms, torch.tensor([1, 1, 0.5]).expand(9, 3) / 1.5)


def test_forward_batched_as_on_a_gpu(extractor, monkeypatch):
    images = [PHOTO, PHOTO.flip(1), PHOTO.flip(2)]
    expected, _ = extractor(images)
    monkeypatch.setattr(fixations, "map_by_shape", lambda call, batches: call(torch.cat(batches)))
    batched, _ = extractor(images)
    torch.testing.assert_close(batched[..., -2:], expected[..., -2:])
    assert F.cosine_similarity(batched[..., :-2], expected[..., :-2], 2).min() > 0.99


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 900), (1, 300, 7)])
def test_forward_on_blank_and_thin_images(extractor, shape):
    levels = extractor([torch.zeros(shape, dtype=torch.uint8)])
    assert all(level.isfinite().all() for level in levels)


def test_map_by_shape_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    batches, batch_sizes = [torch.full((1, 1, 4, 4 + n % 2), n) for n in range(5)], []

    def get_corners(batch):
        batch_sizes.append(len(batch))
        return [batch[:, 0, 0, 0]]

    assert map_by_shape(get_corners, batches)[0].tolist() == [0, 1, 2, 3, 4]
    assert batch_sizes == [3, 2]
