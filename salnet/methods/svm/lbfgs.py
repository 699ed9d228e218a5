"""L-BFGS for many independent problems at once."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY_SIZE = 6
CHECK_INTERVAL = 5  # steps between convergence tests, each of which synchronises the device


def minimize_batch(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    point: Tensor,
    steps: int,
    tolerance: float,
    project: Callable[[Tensor], Tensor] = lambda point: point,
) -> tuple[Tensor, Tensor]:
    """Minimise K non-negative functions from `point` [K, P]. Return the points and values.

    `evaluate` returns values [K] and gradients [K, P], and is called once a step. A row whose
    trial is no better keeps its point and shortens its next step, so no value ever rises.
    """
    value, gradient = evaluate(point)
    # The first step aims at 90% of the value; 1 is the Newton step of the regulariser alone.
    scale = (0.1 * value[:, None].float() / _dot(gradient, gradient)).nan_to_num(0).clamp(max=1)
    step_size, checked_value = torch.ones_like(scale), value
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY_SIZE)
    for step in range(1, steps + 1):
        direction, alphas = gradient.clone(), []  # the two-loop recursion
        for point_change, gradient_change, rho in reversed(history):
            alphas.append(rho * _dot(point_change, direction))
            direction.addcmul_(gradient_change, alphas[-1], value=-1)
        direction *= scale
        for point_change, gradient_change, rho in history:
            direction.addcmul_(point_change, alphas.pop() - rho * _dot(gradient_change, direction))
        trial = project(torch.addcmul(point, direction, step_size, value=-1))
        trial_value, trial_gradient = evaluate(trial)

        point_change, gradient_change = trial - point, trial_gradient - gradient
        curvature = _dot(point_change, gradient_change)
        is_convex = curvature > 1e-20
        history.append((point_change, gradient_change, torch.where(is_convex, 1 / curvature, 0)))
        scale = torch.where(is_convex, curvature / _dot(gradient_change, gradient_change), scale)

        improved = (trial_value < value)[:, None]
        point, gradient = trial.where(improved, point), trial_gradient.where(improved, gradient)
        value = trial_value.where(improved[:, 0], value)
        step_size = torch.where(improved, (3 * step_size).clamp(max=1), 0.4 * step_size)
        if step % CHECK_INTERVAL == 0:
            decrease = (checked_value - value) / checked_value.clamp(min=1e-30)
            if decrease.square().mean().sqrt() < tolerance and improved.float().mean() > 0.1:
                break
            checked_value = value
    return point, value


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)
