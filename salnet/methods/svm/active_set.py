"""Solving on the few cells that have saliency.

Near max pooling, scores and gradients depend on a few cells of each image. The solver alternates
between descending on those and adding any that have gained saliency, until none has.
"""

from dataclasses import replace

import torch
from torch import Tensor

from salnet.methods.svm.objective import Problem, Solution

_CANDIDATE_COUNT = 10  # top cells of a pair with a loss, which are kept even without saliency
_MAX_FRACTION = 0.5  # of all cells, beyond which a copy of the active ones saves too little


class ActiveSet:
    """The active cells of `problem`. With `max_cells` in an image, the set is approximate."""

    def __init__(self, problem: Problem, lam: float, max_cells: int | None = None) -> None:
        self._problem, self._lam, self._max_cells = problem, lam, max_cells
        # Each is [B, n], by chunk.
        self._active: dict[int, Tensor] = {}
        self._candidates: dict[int, Tensor] = {}
        self._votes: dict[int, Tensor] = {}

    def update(self, solution: Solution) -> bool:
        """Select the cells that matter at `solution`. Return whether any was missing."""
        problem, is_first = self._problem, not self._active
        missing_count = torch.zeros((), device=problem.store.device)
        for index, (chunk, response) in enumerate(problem.compute_responses(solution.weight)):
            pairs = problem.find_active_pairs(index, chunk, response, solution, self._lam)
            ranked = pairs.response
            if pairs.excluded is not None:
                ranked = ranked.masked_fill(pairs.excluded, -torch.inf)
            top_cells = ranked.topk(min(_CANDIDATE_COUNT, ranked.shape[1]), sorted=False).indices
            saliency = ranked.new_zeros(len(response), ranked.shape[1])
            required = saliency.index_add_(0, pairs.images, pairs.saliency) > 0
            candidates = torch.zeros_like(required)
            candidates[pairs.images[:, None], top_cells] = True
            candidates.scatter_(1, response.max(2).indices, True)  # any pair may gain a loss
            if chunk.padding is not None:
                candidates &= ~chunk.padding
            votes = self._votes[index] = 0.5 * self._votes.get(index, 0) + saliency + candidates
            if not is_first:  # the initial candidates say little about the final ones
                missing_count += (required & ~self._active[index]).sum()
                candidates = self._candidates[index] = candidates | self._candidates.get(
                    index, False
                )
            self._active[index] = required | candidates
            if self._max_cells is not None and self._max_cells < votes.shape[1]:
                top_cells = votes.topk(self._max_cells, sorted=False).indices
                self._active[index] &= torch.zeros_like(required).scatter_(1, top_cells, True)
        return is_first or bool(problem.store.distributed.all_reduce_(missing_count))

    def build_problem(self) -> Problem:
        """Return the problem on the active cells alone."""
        problem, store, masks = self._problem, self._problem.store, self._active.values()
        counts = torch.zeros(store.image_count, device=store.device)
        for rows, mask in zip(store.rows, masks, strict=True):
            counts[rows] = mask.sum(1)
        if store.distributed.all_reduce_(counts).sum() > _MAX_FRACTION * store.sizes.sum():
            return problem
        width, excluded = int(counts.max()), None
        reduced = store.create_reduced(store.cell_count, store.feature_count, width)
        reduced.moments = store.moments
        for (_, cells, _), mask in zip(store.read_chunks(), masks, strict=True):
            reduced.extend(cells[mask].split(mask.sum(1).tolist()))
        if problem.excluded is not None:
            excluded = problem.excluded.new_zeros(store.image_count, width)
            is_real = torch.arange(width, device=store.device) < counts[:, None]
            for rows, mask in zip(store.rows, masks, strict=True):
                excluded[rows][is_real[rows]] = problem.excluded[rows, : mask.shape[1]][mask]
        # The penalty on deviating from a uniform s_bar depends on the number of cells.
        offsets = self._lam * store.cell_count**2 * (1 / store.sizes - 1 / counts)
        if problem.lam_scales is not None:
            offsets *= problem.lam_scales
        return replace(problem, store=reduced, excluded=excluded, offsets=offsets)
