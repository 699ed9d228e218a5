"""A diagonal Gaussian mixture, and the Fisher vectors of point sets."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.gradients import sqrt_with_finite_gradient_
from salnet.kernels.moments import LANES, add_moments
from salnet.neighbors.kmeans import run_kmeans

_EM_STEPS = 12
_VARIANCE_FLOOR = 0.01  # keeps a Gaussian from collapsing onto flat patches
_SQRT_EPSILON = 1e-3  # far below what one point adds to a sum
_CPU_BLOCK, _GPU_BLOCK = 1024, 1 << 16  # points; on a CPU, their posteriors fit L2


class GaussianMixture(nn.Module):
    """M Gaussians over D-dimensional points, whose variance should be near 1."""

    means: Tensor
    variances: Tensor
    weights: Tensor

    def __init__(self, gaussian_count: int, length: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(gaussian_count, length))
        self.register_buffer("variances", torch.ones(gaussian_count, length))
        self.register_buffer("weights", torch.full((gaussian_count,), 1 / gaussian_count))

    def fit(self, points: Tensor, seed: int, signs: Tensor | None = None) -> None:
        """Run EM on `points` [n, D]. With `signs` [D], Gaussian M - 1 - i mirrors Gaussian i."""
        count, device = len(self.means) // (1 if signs is None else 2), self.means.device
        means = run_kmeans(points, count, seed, device).to(device)
        self.means.copy_(means if signs is None else torch.cat([means, means.flip(0) * signs]))
        self.variances.fill_(0.5)
        group = points.to(device)[None, None], torch.ones(1, 1, len(points), device=device)
        for _ in range(_EM_STEPS):
            moments = self.compute_moments([group], torch.float32)[0, 0]
            first, second, mass = moments.split(points.shape[1], -1)
            if signs is not None:  # add every point's mirror image
                first = first + first.flip(0) * signs
                second, mass = second + second.flip(0), mass + mass.flip(0)
            mass = mass + 1e-3
            self.means.copy_(first / mass)
            self.variances.copy_((second / mass - self.means**2).clamp(min=_VARIANCE_FLOOR))
            self.weights.copy_(mass[:, 0] / mass.sum())

    def compute_moments(
        self, groups: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype
    ) -> Tensor:
        """Return each set's posterior-weighted sums of x, x^2 and 1: [B, S, M, 2D + 1].

        Each of `groups` holds t sets of points [B, t, n, D], and a validity mask [B or 1, t, n].
        """
        coefficients, totals = self._compute_coefficients(dtype), []
        block_size = _CPU_BLOCK if self.means.is_cpu else _GPU_BLOCK
        for points, mask in groups:
            total = self.means.new_zeros(*points.shape[:2], *coefficients.T.shape)
            ones = mask[..., None].to(points.dtype).expand(*points.shape[:3], 2)
            points, ones = (points * ones[..., :1]).flatten(0, 1), ones.flatten(0, 1)
            if total.shape[0] == 1 and total.shape[1] == 1:  # mm is faster than bmm on a CPU
                points, ones = points[0], ones[0]
            for x, one in zip(
                points.split(block_size, -2), ones.split(block_size, -2), strict=True
            ):
                powers = torch.cat([x, x * x, one], -1).to(dtype)
                logits = powers @ coefficients
                # The floor avoids subnormal posteriors, which are very slow.
                logits = logits.sub_(logits.detach().amax(-1, keepdim=True)).clamp_(min=-30)
                total += (logits.softmax(-1).mT @ powers).view_as(total)
            totals.append(total)
        return torch.cat(totals, 1)[..., :-1]

    def compute_sparse_moments(
        self, parts: Iterable[tuple[Tensor, Tensor]], set_count: int, dtype: torch.dtype
    ) -> Tensor:
        """Return moments [1, S, M, 2D + 1] from `parts`: points [n, D] and set indices [n]."""
        coefficients = self._compute_coefficients(dtype)
        width, padding = len(coefficients), -len(coefficients) % LANES
        totals = self.means.new_zeros(set_count, len(self.means), width + padding)
        for points, sets in parts:
            for x, indices in zip(points.split(_CPU_BLOCK), sets.split(_CPU_BLOCK), strict=True):
                powers = torch.cat([x, x * x, x.new_ones(len(x), 2 + padding)], 1)
                logits = powers[:, :width] @ coefficients
                add_moments(logits.float(), powers.float(), indices, totals)
        return totals[None, ..., : width - 1]

    def compute_fisher_vectors(self, moments: Tensor, equalize: bool) -> Tensor:
        """Map `moments` [..., M, 2D + 1] to improved Fisher vectors [..., 2MD] (Perronnin, 2010).

        `equalize` gives every Gaussian's block the same norm, so that no texture dominates.
        """
        first, second, mass = moments.split(self.means.shape[1], -1)
        shift = first - mass * self.means
        spread = (second - self.means * (first + shift)) / self.variances - mass
        gradient = torch.stack([shift * self.variances.rsqrt(), spread / math.sqrt(2)], -2)
        gradient *= (self.weights.rsqrt()[:, None] * (mass > 1e-4))[..., None]
        roots = sqrt_with_finite_gradient_(gradient.abs(), _SQRT_EPSILON) * gradient.detach().sign()
        roots = roots.flatten(-2)
        if equalize:  # a Gaussian with less than one point fades out, instead of becoming noise
            fade = sqrt_with_finite_gradient_(mass.clamp(max=1), _SQRT_EPSILON)
            roots = F.normalize(roots, dim=-1) * fade
        return F.normalize(roots.flatten(-2), dim=-1)

    def _compute_coefficients(self, dtype: torch.dtype) -> Tensor:
        """Return the matrix [2D + 2, M] that maps a point's x, x^2, 1 and 1 to its logits."""
        precisions, log_variances = 1 / self.variances, self.variances.log()
        bias = self.weights.log() - 0.5 * (self.means**2 * precisions + log_variances).sum(1)
        # Shifting all of a point's logits keeps the largest near 0, where bfloat16 is precise
        # enough. The bias is split into two terms for the same reason.
        bias = (bias + 0.25 * self.means.shape[1] + 0.5 * log_variances.sum(1).mean())[:, None]
        coarse = bias.to(dtype).float()
        terms = [self.means * precisions, 0.25 - 0.5 * precisions, coarse, bias - coarse]
        return torch.cat(terms, 1).to(dtype).T.contiguous()
