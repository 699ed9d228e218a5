"""Soft assignments [B, h, w, words] of uint8 images [B, 1 or 3, H, W] to edge and colour words."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.dense.layout import LENGTH, cache_tensors
from salnet.features.dense.padded import PaddedBatch
from salnet.features.grayscale import to_grayscale
from salnet.features.whitening import compute_mean_and_covariance, compute_whitening
from salnet.neighbors.kmeans import run_kmeans
from salnet.utils.imports import isolate_imports

_STRIDE = 4
_EDGE_DIMENSIONS, _EDGE_SHARPNESS, _COLOR_SIGMA = 64, 16, 0.05
_LOG_OFFSET = 2 / 255  # bounds the amplification of noise in dark regions


class EdgeWords(nn.Module):
    """Words of dense SIFT, after illumination normalisation."""

    word_count, component_fraction = 128, 1.0
    centre: Tensor
    axes: Tensor
    codebook: Tensor

    def __init__(self) -> None:
        super().__init__()
        with isolate_imports():  # loads kornia, which NBNN on a backbone does not need
            from salnet.features.dense.sift import DenseSift
        self._sift = DenseSift(_STRIDE, (4,), floor=0.006)
        self.register_buffer("centre", torch.zeros(LENGTH))
        self.register_buffer("axes", torch.zeros(LENGTH, _EDGE_DIMENSIONS))
        self.register_buffer("codebook", torch.zeros(self.word_count, _EDGE_DIMENSIONS))

    def compute_descriptors(self, batch: Tensor) -> Tensor:
        """Return the SIFT descriptors [B, h, w, 128] of `batch`."""
        detail = F.pad(normalize_illumination(to_grayscale(batch)[:, None]), [6] * 4, "replicate")
        pixels = detail.add_(1).mul_(127.5).round_().byte()
        (descriptors,) = self._sift.iterate_descriptors(PaddedBatch.from_batch(pixels))
        return torch.unflatten(descriptors, 1, self._sift.get_layout(pixels).shapes[0])

    def fit_state(self, descriptors: Tensor, seed: int) -> dict[str, Tensor]:
        """Return a state dict, on the CPU, fitted to `descriptors` [n, 128]."""
        mean, covariance = compute_mean_and_covariance(descriptors)
        axes = compute_whitening(covariance, floor=1e-4, power=0.25)[:, -_EDGE_DIMENSIONS:].float()
        points = F.normalize((descriptors - mean) @ axes, dim=1)
        codebook = run_kmeans(points, self.word_count, seed, self.axes.device, spherical=True)
        return {"centre": mean, "axes": axes, "codebook": codebook}

    @override
    def forward(self, batch: Tensor) -> Tensor:
        points = F.normalize((self.compute_descriptors(batch) - self.centre) @ self.axes, dim=3)
        return (points @ self.codebook.T).mul_(_EDGE_SHARPNESS).softmax(3)


class ColorWords(nn.Module):
    """Words of opponent colour."""

    word_count, component_fraction = 64, 1 / 3
    codebook: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("codebook", torch.zeros(self.word_count, 3))

    def compute_descriptors(self, batch: Tensor) -> Tensor:
        """Return the opponent colours [B, 2h, 2w, 3] of `batch`."""
        red, green, blue = F.avg_pool2d(batch / 255, _STRIDE // 2).expand(-1, 3, -1, -1).unbind(1)
        return torch.stack([(red + green + blue) / 4, red - green, (red + green) / 2 - blue], 3)

    def fit_state(self, descriptors: Tensor, seed: int) -> dict[str, Tensor]:
        """Return a state dict, on the CPU, fitted to `descriptors` [n, 3]."""
        return {"codebook": run_kmeans(descriptors, self.word_count, seed, self.codebook.device)}

    @override
    def forward(self, batch: Tensor) -> Tensor:
        logits = self.compute_descriptors(batch) @ self.codebook.T
        logits = logits.sub_(0.5 * self.codebook.square().sum(1)).div_(_COLOR_SIGMA**2)
        return F.avg_pool2d(logits.softmax(3).movedim(3, 1), 2).movedim(1, 3)


def normalize_illumination(images: Tensor) -> Tensor:
    """Map `images` [B, 1, H, W] from [0, 1] to detail in [-1, 1], after Tan and Triggs (2010)."""
    logs, blurred = (images + _LOG_OFFSET).log_(), []
    for sigma in (1, 2):  # on one small channel, two products are faster than a convolution
        left, right = [_build_blur_matrix(size, sigma, images.device) for size in images.shape[2:]]
        blurred.append(left @ logs @ right.T)
    detail = blurred[0] - blurred[1]
    return detail.div_(2 * detail.abs().mean((2, 3), keepdim=True) + 1e-3).tanh_()


@cache_tensors
def _build_blur_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    positions = torch.arange(size, device=device) / sigma
    gaps = (positions[:, None] - positions).abs()
    return F.normalize(torch.where(gaps < 3, (-0.5 * gaps**2).exp(), 0), 1, dim=1)
