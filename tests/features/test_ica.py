"""ICA features against known sources and direct formulas."""

import math

import pytest
import torch
from helpers import PHOTO, PHOTOS
from scipy import special, stats

from salnet.features.ica.natural_statistics import fit_filters, fit_generalized_gaussian
from salnet.features.registry import build_extractor


def test_fit_filters_recovers_known_sources():
    sources = torch.distributions.Laplace(0.0, 1.0).sample((20000, 6))
    basis = torch.linalg.qr(torch.randn(7, 7)).Q
    brightness = 30 * torch.randn(20000, 1)  # the first component, which is dropped
    patches = sources @ torch.randn(6, 6) @ basis[1:] + brightness * basis[0]
    responses = patches @ fit_filters(patches, 6, 0).T
    correlations = torch.cat([sources, responses], 1).T.corrcoef()[:6, 6:].abs()
    assert correlations.amax(1).min() > 0.99


@pytest.mark.parametrize(("theta", "sigma"), [(0.5, 0.1), (1, 2), (2, 0.7)])
def test_fit_generalized_gaussian_recovers_known_parameters(theta, sigma):
    draws = stats.gennorm.rvs(theta, scale=sigma, size=(200000, 1), random_state=0)
    parameters = fit_generalized_gaussian(torch.from_numpy(draws).abs())
    assert [float(value) for value in parameters] == pytest.approx([theta, sigma], rel=0.05)


def test_compute_feature_maps_matches_the_direct_formula():
    settings = {"filters": 8, "filter_size": 5, "stride": 1, "pad": False, "normalise": "none"}
    ica = build_extractor({"kind": "ica", **settings})
    ica.fit(PHOTOS, 0)
    image = ica.preprocess_images(PHOTO[None])[0] - ica.channel_means
    u = (torch.conv2d(image, ica.filters).abs().permute(1, 2, 0) / ica.sigma) ** ica.theta
    expected = torch.from_numpy(special.gammainc(1 / ica.theta.numpy(), u.numpy()))
    (values,), (rarity,) = ica.compute_feature_maps(PHOTO[None])
    assert (values - expected).abs().mean() < 0.01
    assert ((rarity - u.sum(2)).abs() / u.sum(2)).median() < 0.02


def test_preprocess_images_follows_the_published_curve():
    ramp = torch.arange(256, dtype=torch.uint8).expand(1, 1, 256, -1)
    linear = ((128 / 255 + 0.055) / 1.055) ** 2.4
    expected = math.log(1 + 200 * linear) / math.log(201)
    cones = build_extractor({"kind": "ica", "side": 256}).preprocess_images(ramp)
    assert cones[0, :, 0, 128].tolist() == pytest.approx([expected] * 3, abs=1e-3)
