"""The paper's solver: its Algorithms 1 and 2, in mini-batches."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self, override

import torch
from torch import Tensor

from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.saliency import project_to_simplex
from salnet.methods.svm.settings import SolverSettings
from salnet.methods.svm.solver import Solver, Step
from salnet.methods.svm.store import CellStore

_BATCH_COUNT = 8
_RATE_FACTORS = (1, 4, 0.25)  # times the l0 that would halve one batch's objective

type BatchObjective = Callable[[Solution], tuple[Tensor, Solution]]


class StochasticSolver(Solver):
    """Sub-gradient steps of l0 / t, with each column's l0 selected by trial in the first epoch."""

    @override
    def relax_for_search(self, store: CellStore) -> Self:
        return type(self)(self.settings, 2)  # the gain of s_bar shows only in the next w block

    @override
    def has_converged(self, history: list[float], params: Hyperparameters) -> bool:
        return False  # a rejected round says nothing about the next

    @override
    def perturb_start(self, problem: Problem, start: Solution, params: Hyperparameters) -> Solution:
        noise = torch.randn(start.weight.shape, generator=torch.Generator().manual_seed(0))
        scale = 0.01 * start.weight.square().mean((1, 2), keepdim=True).sqrt()
        noise = problem.symmetrize(noise.to(scale), params.symmetric)
        return start._replace(weight=start.weight + scale * noise)

    @override
    def update_weights(self, problem: Problem, start: Solution, params: Hyperparameters) -> Step:
        objectives: list[BatchObjective] = []
        for batch in _split_batches(problem):
            objectives.append(partial(batch.evaluate, params=params, fixed_saliency=[]))
            objectives[-1](start)  # fixes the positives' saliency
        return self._run_sgd(problem, start, params, objectives, max_rate=1)

    @override
    def update_generic(self, problem: Problem, start: Solution, params: Hyperparameters) -> Step:
        objectives: list[BatchObjective] = []
        for batch in _split_batches(problem):
            cached = batch.cache_responses(start.weight)
            evaluate = partial(batch.evaluate, params=params, responses=cached, for_generic=True)
            objectives.append(evaluate)
        return self._run_sgd(problem, start, params, objectives, max_rate=1 / params.gamma)

    def _run_sgd(
        self,
        problem: Problem,
        start: Solution,
        params: Hyperparameters,
        objectives: list[BatchObjective],
        max_rate: float,
    ) -> Step:
        def run_steps(point: Solution, rate: Tensor, steps: range) -> Step:
            for step in steps:  # the images are already in random order
                _, gradient = objectives[step % _BATCH_COUNT](point)
                generic = point.generic - rate[:, None] / step * gradient.generic
                point = Solution(
                    point.weight - rate[:, None, None] / step * gradient.weight,
                    project_to_simplex(generic) if problem.constraint == "simplex" else generic,
                    point.bias - rate / step * gradient.bias,
                )
            return point, problem.compute_objective(point, params).nan_to_num(math.inf)

        value, gradient = objectives[1](start)
        squared_norm = sum(part.square().reshape(len(value), -1).sum(1) for part in gradient)
        base_rate = (0.5 * value / squared_norm).nan_to_num(0).clamp(max=max_rate)
        steps = range(1, self.settings.steps + 1)
        best, best_rate, best_value = start, base_rate, torch.full_like(value, math.inf)
        for factor in _RATE_FACTORS:
            trial, value = run_steps(start, factor * base_rate, steps[:_BATCH_COUNT])
            best = trial.where(value < best_value, best)
            best_rate = torch.where(value < best_value, factor * base_rate, best_rate)
            best_value = value.minimum(best_value)
        end, after = run_steps(best, best_rate, steps[_BATCH_COUNT:])
        before = problem.compute_objective(start, params)
        return end.where(after < before, start), after.minimum(before)


def _split_batches(problem: Problem) -> list[Problem]:
    """Return disjoint samples of the images, each of whose objectives estimates the whole."""
    stores = [problem.store.select_strided(index, _BATCH_COUNT) for index in range(_BATCH_COUNT)]
    return [replace(problem, store=store, costs=problem.costs * _BATCH_COUNT) for store in stores]


def create_solver(settings: SolverSettings) -> Solver:
    """Return the solver that `settings` names."""
    return StochasticSolver(settings) if settings.name == "stochastic" else Solver(settings)
