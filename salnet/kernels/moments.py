"""Posterior-weighted sums for Fisher vectors."""

from torch import Tensor

from salnet.kernels.dispatch import load_kernels

LANES = 16


def add_moments(logits: Tensor, powers: Tensor, sets: Tensor, out: Tensor) -> None:
    """Add each point's `powers` [n, F], times `logits.softmax(1)` [n, M], to `out` [S, M, F].

    `sets` [n] holds each point's index into `out`. F is a multiple of LANES.
    """
    if kernels := load_kernels("moments", logits, powers):
        kernels.add_moments(logits.numpy(), powers.numpy(), sets.numpy(), out.numpy())
    else:
        out.index_add_(0, sets, logits.softmax(1)[:, :, None] * powers[:, None])
