"""Surrogate gradients for operations whose true gradient is zero or infinite."""

import torch
from torch import Tensor


def apply_straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `surrogate`."""
    if not torch.is_grad_enabled():  # keeps the surrogate out of exported graphs
        return value
    return value.detach() + (surrogate - surrogate.detach())


def sqrt_with_finite_gradient_(values: Tensor, softening: float) -> Tensor:
    """Return sqrt(`values`), perhaps in place, with the gradient at `values + softening`."""
    if not (values.requires_grad or torch.compiler.is_compiling()):
        return values.sqrt_()
    return apply_straight_through(values.sqrt(), (values + softening).sqrt())
