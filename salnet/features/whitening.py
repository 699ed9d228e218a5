"""PCA and ZCA whitening."""

from collections.abc import Callable

import torch
from torch import Tensor


def compute_whitening(
    covariance: Tensor,
    floor: float = 0,
    ridge: float = 0,
    power: float = 0.5,
    symmetric: bool = False,
) -> Tensor:
    """Return [F, F]: the eigenvectors of `covariance`, ascending, over their eigenvalues**`power`.

    `floor` bounds the eigenvalues and `ridge` is added to them, both as fractions of the largest.
    `symmetric` rotates back to the original axes (ZCA).
    """
    variances, axes = torch.linalg.eigh(covariance)
    largest = float(variances[-1])
    scaled: Tensor = axes * (variances + ridge * largest).clamp(floor * largest + 1e-12) ** -power
    return scaled @ axes.T if symmetric else scaled


def compute_mean_and_covariance(
    points: Tensor, mirror: Callable[[Tensor], Tensor] = torch.clone
) -> tuple[Tensor, Tensor]:
    """Return the mean [F] and float64 covariance [F, F] of `points` [N, F] and their `mirror`."""
    mean = points.mean(0)
    mean = (mean + mirror(mean)) / 2
    centered = points - mean
    covariance = (centered.T @ centered).double() / len(points)
    return mean, (covariance + mirror(mirror(covariance).T)) / 2
