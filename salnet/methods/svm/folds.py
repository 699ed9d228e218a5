"""A level's detectors on every fold, solved together as the columns of one problem."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from salnet.methods.svm.latent_svm import SaliencyLatentSVM
from salnet.methods.svm.level import TrainingLevel
from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.refinement import refine_detectors
from salnet.methods.svm.search_space import FLAT_LAM
from salnet.methods.svm.settings import Start
from salnet.methods.svm.solver import is_sparse, update_in_groups
from salnet.methods.svm.stochastic import create_solver


class OneVsRest:
    """Solves `detectors` [D] on each fold if `use_folds`, and otherwise on all training images."""

    def __init__(self, level: TrainingLevel, detectors: Tensor, use_folds: bool = True) -> None:
        self.level, self.detectors, self._use_folds = level, detectors, use_folds
        solver, masks = create_solver(level.settings.solver), level.labels.fold_masks
        self.solver = solver.relax_for_search(level.store) if use_folds else solver
        self.problem = level.build_problem(detectors, masks if use_folds else masks[:1] & False)
        self._linear_solutions: dict[Hyperparameters, Solution] = {}  # in the Gram basis, if any
        self._solutions: dict[Hyperparameters, Solution] = {}

    def compute_scores(self, params: Hyperparameters) -> Tensor:
        """Return the out-of-fold `Problem.compute_scores`, as [3, validated images, D]."""
        if math.isinf(params.lam):
            problem, solution = self._solve_linear(params.linear)
        elif params.refine:
            problem, solution = self._refine(self.solve(params._replace(refine=False)))
        else:
            problem, solution = self.problem, self.solve(params)
        masks = self.level.labels.fold_masks
        scores = problem.compute_scores(solution, params.lam).unflatten(2, (len(masks), -1))
        return torch.sum(scores * masks.T[..., None], 2)[:, masks.any(0)]

    def solve(self, params: Hyperparameters) -> Solution:
        """Return the solution for `params`, which is approximate unless lam is infinite."""
        if params in self._solutions:
            return self._solutions[params]
        store, basis = self.level.store, self.level.gram_basis
        is_one_round = self.solver.max_dense_rounds == 1 and not store.shared
        is_flat = self.problem.constraint == "none" and params.lam >= FLAT_LAM / store.cell_count
        if math.isinf(params.lam):
            _, solution = self._solve_linear(params.linear)
            solution = basis.expand(solution, params.symmetric) if basis else solution
        elif is_one_round and math.isfinite(params.gamma):  # the first w block ignores gamma
            start = self.solve(params._replace(gamma=math.inf))
            return update_in_groups(self.solver.update_generic, self.problem, start, params)[0]
        elif is_one_round and is_flat:
            return self.solve(params.linear)
        else:
            ends = self.solver.solve_approximately(*self._initialize(params), params)
            solution, count = self.average_starts(ends), self.problem.targets.shape[1]
            for index, name in enumerate(self.level.list_starts(params)):
                columns = slice(index * count, (index + 1) * count)
                self._solutions[params._replace(start=name)] = ends.select(columns)
        self._solutions[params] = solution
        return solution

    def prepare_rounds(self, params: Hyperparameters) -> tuple[Problem, SaliencyLatentSVM]:
        """Return the problem and the initial module for the exact rounds, at a finite lam."""
        problem, start = self._initialize(params)
        is_lbfgs = self.solver.settings.name == "lbfgs"
        if is_lbfgs and self.level.is_peaked(params.lam) and is_sparse(problem, params):
            start = self.solver.solve_approximately(problem, start, params)
        return problem, self.level.build_svm(start, params.lam)

    def _initialize(self, params: Hyperparameters) -> tuple[Problem, Solution]:
        """Return the problem and its initial point, with every column once for each start."""
        starts = [self._compute_start(name, params) for name in self.level.list_starts(params)]
        problem = replace(
            self.problem,
            targets=self.problem.targets.repeat(1, len(starts)),
            costs=self.problem.costs.repeat(1, len(starts)),
            excluded=self.level.excluded if self.level.is_peaked(params.lam) else None,
        )
        return problem, Solution.concatenate(starts)

    def average_starts(self, ends: Solution) -> Solution:
        """Average `ends` over the starts. Each finds some evidence, and their errors differ."""
        count = self.problem.targets.shape[1]
        return Solution._make(tensor.unflatten(0, (-1, count)).mean(0) for tensor in ends)

    def _refine(self, linear: Solution) -> tuple[Problem, Solution]:
        """Return a problem whose cells are the refined responses, and weights that select them."""
        store, labels, scorers = self.level.store, self.level.labels, []
        fold_columns = torch.arange(len(linear.bias)).split(len(self.detectors))
        for columns, is_held_out in zip(fold_columns, labels.fold_masks, strict=True):
            is_training = labels.is_training & ~is_held_out
            scorers.append(refine_detectors(self.level, linear.select(columns), is_training))
        responses = store.create_reduced(store.cell_count, len(linear.bias)).extend(
            torch.cat([scorer.compute_responses(cells) for scorer in scorers], 1)
            for _, cells in store.read_images()
        )
        bias = torch.cat([scorer.solution.bias for scorer in scorers])
        identity = torch.eye(len(bias)).to(bias)[:, None]
        return replace(self.problem, store=responses), Solution(identity, linear.generic, bias)

    def _solve_linear(self, params: Hyperparameters) -> tuple[Problem, Solution]:
        problem, solutions = self.problem, self._linear_solutions
        if basis := self.level.gram_basis:
            problem = replace(problem, store=basis.build_store(params.symmetric), mirror=None)
        if params not in solutions:  # warm-started from the nearest C
            similar = [other for other in solutions if other.symmetric == params.symmetric]
            similar.sort(key=lambda other: abs(math.log(other.C / params.C)))
            start = solutions[similar[0]] if similar else None
            solutions[params] = self.solver.solve_linear(problem, params, start)
        return problem.pool_cells(), solutions[params]

    def _compute_start(self, name: Start, params: Hyperparameters) -> Solution:
        if name == "mean":
            return self.solver.perturb_start(self.problem, self.solve(params.linear), params)
        if name == "rarity":
            problem = replace(self.problem, store=self.level.most_novel_cells)
            weight, generic, bias = self.solver.solve_linear(problem, params)
            return Solution(weight, generic.repeat(1, self.level.store.cell_count), bias)
        # A detector of any defect learns from every kind's images, so it finds the right cells.
        detector = OneVsRest(
            self.level, torch.tensor([self.level.defect_detector]), self._use_folds
        )
        solution = detector.solve(params._replace(start="all"))
        return solution.select(
            torch.arange(len(solution.bias)).repeat_interleave(len(self.detectors))
        )
