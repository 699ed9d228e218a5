"""Independent components of image patches, and the distribution of their responses."""

import torch
from torch import Tensor

from salnet.features.whitening import compute_mean_and_covariance, compute_whitening

_MAX_ITERATIONS, _TOLERANCE = 80, 1e-4
_MIN_THETA, _MAX_THETA = 0.2, 4.0


def fit_filters(patches: Tensor, count: int, seed: int) -> Tensor:
    """Return FastICA filters [count, P] of `patches` [n, P], without the first component."""
    mean, covariance = compute_mean_and_covariance(patches)
    whitening = compute_whitening(covariance, ridge=1e-7)[:, -count - 1 : -1].float()
    whitened = (patches - mean) @ whitening
    noise = torch.randn(count, count, generator=torch.Generator().manual_seed(seed))
    rotation = _orthogonalize(noise.to(whitened))
    for _ in range(_MAX_ITERATIONS):
        contrast = (whitened @ rotation.T).tanh_()
        slopes, previous = 1 - contrast.square().mean(0), rotation
        rotation = _orthogonalize(contrast.T @ whitened / len(patches) - slopes[:, None] * rotation)
        if (rotation * previous).sum(1).abs().min() > 1 - _TOLERANCE:
            break
    return rotation @ whitening.T


def fit_generalized_gaussian(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Return theta and sigma [d] of exp(-|f / sigma|^theta), by the moments of |f| [n, d]."""
    mean = magnitudes.double().mean(0).clamp(min=1e-12)
    ratio = mean**2 / magnitudes.double().square().mean(0).clamp(min=1e-24)
    thetas = torch.linspace(_MIN_THETA, _MAX_THETA, 4000, dtype=torch.float64, device=mean.device)
    ratios = (2 * (2 / thetas).lgamma() - (1 / thetas).lgamma() - (3 / thetas).lgamma()).exp()
    theta = thetas[torch.searchsorted(ratios, ratio).clamp(max=len(thetas) - 1)]
    return theta.float(), (mean * ((1 / theta).lgamma() - (2 / theta).lgamma()).exp()).float()


def _orthogonalize(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix)
    return torch.mm(left, right)
