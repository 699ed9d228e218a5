"""Block-coordinate descent with full-batch L-BFGS: the default solver."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import msgspec
import torch
from torch import Tensor

from salnet.methods.svm.active_set import ActiveSet
from salnet.methods.svm.lbfgs import CHECK_INTERVAL, minimize_batch
from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.saliency import project_to_simplex
from salnet.methods.svm.settings import SolverSettings
from salnet.methods.svm.store import CellStore

_HINGE_SMOOTHINGS = (0.3, 0.03, 0)  # L-BFGS stalls at the corner without this continuation
_MAX_SEARCH_VALUES = 1 << 26  # stored values times dense rounds, for each candidate
_MAX_CAPPED_CELLS = 96  # in an image's active set, among many classes

type Step = tuple[Solution, Tensor]  # a solution, and its objective [K]
type Update = Callable[[Problem, Solution, Hyperparameters], Step]


@dataclass(frozen=True)
class Solver:
    """Updates a `start` of K columns of a `problem`. No update raises a column's objective."""

    settings: SolverSettings
    max_dense_rounds: float = math.inf

    def relax_for_search(self, store: CellStore) -> Self:
        """Return a faster solver. Candidates rank the same long before they converge."""
        settings = msgspec.structs.replace(self.settings, tolerance=10 * self.settings.tolerance)
        value_count = store.image_count * store.cell_count * store.feature_count
        return type(self)(settings, max(1, store.shared * _MAX_SEARCH_VALUES // value_count))

    def solve_linear(
        self, problem: Problem, params: Hyperparameters, start: Solution | None = None
    ) -> Solution:
        """Solve the linear SVM, whose saliency is fixed at 1."""
        store, count, problem = problem.store, problem.targets.shape[1], problem.pool_cells()
        weight = problem.costs.new_zeros(count, problem.store.cell_count, store.feature_count)
        zeros = Solution(weight, weight.new_ones(weight.shape[:2]), weight.new_zeros(count))
        solution = (start or zeros)._replace(generic=zeros.generic)
        descend = partial(self._descend, steps=self.settings.uniform_steps)
        for smoothing in _HINGE_SMOOTHINGS if problem.loss == "hinge" else (0,):
            smoothed = replace(problem, smoothing=smoothing)
            solution, _ = update_in_groups(descend, smoothed, solution, params.linear)
        return solution._replace(generic=weight.new_ones(count, store.cell_count))

    def perturb_start(self, problem: Problem, start: Solution, params: Hyperparameters) -> Solution:
        """Return the initial point, given the linear SVM."""
        return start

    def update_weights(self, problem: Problem, start: Solution, params: Hyperparameters) -> Step:
        """Update w and b. Fixing the positives' saliency gives a convex upper bound."""
        if not is_sparse(problem, params):
            return self._descend(problem, start, params, self.settings.steps)
        end = self._descend_active_set(problem, start, params, update_count=3)
        before, after = (problem.compute_objective(point, params) for point in (start, end))
        return end.where(after <= before, start), after.minimum(before)

    def update_generic(self, problem: Problem, start: Solution, params: Hyperparameters) -> Step:
        """Update s_bar."""
        on_simplex, responses = (
            problem.constraint == "simplex",
            problem.cache_responses(start.weight),
        )

        def evaluate(generic: Tensor) -> tuple[Tensor, Tensor]:
            solution = start._replace(generic=generic)
            value, (_, gradient, _) = problem.evaluate(solution, params, None, responses, True)
            return value, gradient - on_simplex * gradient.mean(1, keepdim=True)

        project = project_to_simplex if on_simplex else torch.clone
        steps, tolerance = max(3, self.settings.steps // 3), self.settings.tolerance
        generic, value = minimize_batch(evaluate, start.generic, steps, tolerance, project)
        return start._replace(generic=generic), value

    def run_round(
        self, problem: Problem, start: Solution, params: Hyperparameters
    ) -> tuple[Solution, dict[str, Tensor]]:
        """Update each free block once. Also return the objective [K] after each, by name."""
        values = {}
        end, values["w"] = update_in_groups(self.update_weights, problem, start, params)
        if math.isfinite(params.gamma):
            end, values["s_bar"] = update_in_groups(self.update_generic, problem, end, params)
        return end, values

    def has_converged(self, history: list[float], params: Hyperparameters) -> bool:
        """Return whether the last round in `history`, the objective by block, gained too little."""
        block_count = 1 + math.isfinite(params.gamma)
        ratio = 1 - self.settings.tolerance * self.settings.steps / CHECK_INTERVAL
        return len(history) > block_count and history[-1] > ratio * history[-1 - block_count]

    def solve_approximately(
        self, problem: Problem, start: Solution, params: Hyperparameters
    ) -> Solution:
        """Run all the rounds, on a small active set if saliency is sparse."""
        if not is_sparse(problem, params):
            for _ in range(int(min(self.settings.rounds, self.max_dense_rounds))):
                start, _ = self.run_round(problem, start, params)
            return start
        support_size = max(4, params.lam * problem.store.cell_count**2)
        max_cells = round(4 * support_size * max(6, len(start.bias)) ** 0.5)  # columns share cells
        ends = [
            self._descend_active_set(group, part, params, self.settings.rounds, max_cells)
            for group, part in problem.split_columns(start)
        ]
        return Solution.concatenate(ends)

    def _descend_active_set(
        self,
        problem: Problem,
        start: Solution,
        params: Hyperparameters,
        update_count: int,
        max_cells: int | None = None,
    ) -> Solution:
        if problem.has_many_classes:  # the exact set would hold every cell
            update_count = min(update_count, 2)
            max_cells = min(max_cells or _MAX_CAPPED_CELLS, _MAX_CAPPED_CELLS)
        active_set = ActiveSet(problem, params.lam, max_cells)
        for _ in range(update_count):
            if not active_set.update(start) and max_cells is None:
                break
            start, _ = self._descend(active_set.build_problem(), start, params, self.settings.steps)
        return start

    def _descend(
        self, problem: Problem, start: Solution, params: Hyperparameters, steps: int
    ) -> Step:
        # The variables are the changes in w and in the mean image's score. Unlike w and b, those
        # are uncoupled, and lack the one steep direction that non-negative features have.
        store, (mean, variance) = problem.store, problem.store.moments
        mean = problem.symmetrize(mean[None], params.symmetric).flatten() * problem.has_bias
        mean *= store.cell_count if store.shared else 1
        bias_scale = 0.2 * math.sqrt(variance * store.cell_count ** (1 + store.shared))
        origin = start.weight.flatten(1)
        fixed_saliency: list[Tensor] = []

        def to_solution(point: Tensor) -> Solution:
            bias = start.bias + bias_scale * point[:, -1] - (point[:, :-1] * mean).sum(1)
            return Solution((origin + point[:, :-1]).view_as(start.weight), start.generic, bias)

        def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
            value, (weight, _, bias) = problem.evaluate(to_solution(point), params, fixed_saliency)
            weight = torch.addcmul(weight.flatten(1), bias[:, None], mean, value=-1)
            return value, torch.cat([weight, bias_scale * bias[:, None]], 1)

        zeros = origin.new_zeros(len(origin), origin.shape[1] + 1)
        point, value = minimize_batch(evaluate, zeros, steps, self.settings.tolerance)
        return to_solution(point), value


def is_sparse(problem: Problem, params: Hyperparameters) -> bool:
    """Return whether saliency, on about lam G^2 cells, is sparse enough for an active set."""
    store = problem.store
    is_movable = store.shared and problem.constraint == "simplex" and math.isinf(params.gamma)
    return is_movable and store.cell_count >= 64 and params.lam * store.cell_count**2 < 50


def update_in_groups(
    update: Update, problem: Problem, start: Solution, params: Hyperparameters
) -> Step:
    """Apply `update` to as many columns of `start` at a time as fit in memory."""
    steps = [update(group, part, params) for group, part in problem.split_columns(start)]
    return Solution.concatenate([end for end, _ in steps]), torch.cat([value for _, value in steps])
