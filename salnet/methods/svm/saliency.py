"""The mathematics of the saliency latent SVM, shared by the head and its solver."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Constraint = Literal["none", "simplex"]
Loss = Literal["squared_hinge", "hinge"]

MAX_FINITE_LAM = 1e30  # torch.compile can guard a comparison with this, but not math.isinf
_NEWTON_STEPS = 20  # each divides excess x support by at least 4, so this exhausts float32
_EXCLUDED_VALUE = -1e30  # below any threshold, yet finite in a sum


def compute_responses(cells: Tensor, weight: Tensor) -> Tensor:
    """Return a [B, K, G] for `cells` [B, G, F] and `weight` [K, G or 1, F]."""
    if weight.shape[1] == 1:  # this order keeps each class's cells adjacent in memory
        responses = weight[:, 0] @ cells.flatten(0, 1).T
        return torch.unflatten(responses, 1, cells.shape[:2]).transpose(0, 1)
    return torch.bmm(cells.transpose(0, 1), weight.permute(1, 2, 0)).permute(1, 2, 0)


def project_to_simplex(values: Tensor, total: int | None = None) -> Tensor:
    """Return the nearest non-negative point to `values` [..., G] that sums to `total`, or to G."""
    total = total or values.shape[-1]
    values = values - values.detach().amax(-1, keepdim=True)
    detached = values.detach()
    threshold = (detached.mean(-1, keepdim=True) - total / values.shape[-1]).clamp(min=-total)
    # A convergence test would break a compiled graph, and stall a GPU.
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    can_stop = values.is_cpu and not (is_traced or torch.compiler.is_compiling())
    previous_size = None
    for _ in range(_NEWTON_STEPS):  # Michelot's algorithm: several times faster than sorting
        excess = (detached - threshold).relu_()
        mass = excess.sum(-1, keepdim=True)
        support_size = excess.sign_().sum(-1, keepdim=True)
        threshold = threshold + ((mass - total) / support_size).clamp(min=0)
        if can_stop and previous_size is not None and torch.equal(support_size, previous_size):
            break
        previous_size = support_size
    if values.requires_grad:
        support = detached > threshold
        threshold = ((values * support).sum(-1, keepdim=True) - total) / support.sum(-1, True)
    return (values - threshold).relu_()


def resize_generic(generic: Tensor, padding: Tensor, total: int) -> Tensor:
    """Return `generic` on the cells [..., n] that are not `padding`, scaled to `total` cells."""
    is_real = ~padding
    resized = F.pad(generic, (0, padding.shape[-1] - generic.shape[-1]), value=1)
    return resized * (is_real * (total / is_real.sum(-1, keepdim=True).clamp(min=1)))


def compute_saliency(
    response: Tensor,
    generic: Tensor,
    lam: float | Tensor,
    constraint: Constraint,
    total: int,
    excluded: Tensor | None = None,
) -> Tensor:
    """Return s* for `response` [..., G]. On the simplex it sums to `total`, outside `excluded`."""
    saliency = generic + response * (0.5 / lam)
    if constraint == "none":
        return saliency
    if excluded is not None:
        saliency = saliency.masked_fill(excluded, _EXCLUDED_VALUE)
    return project_to_simplex(saliency, total)


def compute_cell_evidence(
    response: Tensor, saliency: Tensor, generic: Tensor, lam: float | Tensor
) -> Tensor:
    """Return each cell's term in the score, [..., G]. A tensor `lam` [..., 1] must be finite."""
    if not isinstance(lam, Tensor) and lam > MAX_FINITE_LAM:
        return response * generic
    shift = saliency - generic
    return torch.addcmul(response * saliency, shift, shift * -lam)


def compute_score_bound(
    response: Tensor, generic: Tensor, lam: float, constraint: Constraint
) -> Tensor:
    """Return a cheap upper bound [...] on the summed evidence of `response` [..., G]."""
    if constraint == "simplex" and not math.isinf(lam):
        return generic.shape[-1] * response.amax(-1).float()
    response = response.float()
    return (response * torch.add(generic, response, alpha=0.25 / lam)).sum(-1)


def compute_margin_loss(
    scores: Tensor, targets: Tensor, loss: Loss, smoothing: float = 0
) -> tuple[Tensor, Tensor]:
    """Return the losses and their derivatives in `scores`. `smoothing` rounds the hinge."""
    slack = (1 - targets * scores).relu()
    if loss == "hinge":
        slope = (slack / smoothing).clamp(max=1) if smoothing else slack.sign()
        return slope * (slack - slope * smoothing / 2), -targets * slope
    return slack * slack, -2 * targets * slack


def compute_regularizer(weight: Tensor, generic: Tensor, gamma: float) -> Tensor:
    """Return the penalty [K] on `weight` [K, G or 1, F] and `generic` [K, G]."""
    value = 0.5 * weight.square().sum((1, 2))
    return value if math.isinf(gamma) else value + 0.5 * gamma * (generic - 1).square().sum(-1)
