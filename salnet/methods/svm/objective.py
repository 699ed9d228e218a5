"""The training objective of `SaliencyLatentSVM` and its gradients, in one pass over the cells."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.methods.svm.latent_svm import SaliencyLatentSVM
from salnet.methods.svm.saliency import (
    Constraint,
    Loss,
    compute_cell_evidence,
    compute_margin_loss,
    compute_regularizer,
    compute_responses,
    compute_saliency,
    compute_score_bound,
    resize_generic,
)
from salnet.methods.svm.settings import Start
from salnet.methods.svm.store import CellStore, Chunk

MAX_RESPONSES = 1 << 26  # a pass holds about eight copies
_MAX_CAPPED_COLUMNS = 64  # that can share a capped active set
_SPARSE_DENSITY = 2  # non-zero slopes per cell, below which a sparse sum beats a matrix product

type Mirror = Callable[[Tensor], Tensor]  # flips cells or weights [K, G or 1, F] left to right


class Hyperparameters(NamedTuple):
    """One level's values of the `SaliencySettings`. The defaults give a linear SVM."""

    C: float
    lam: float = math.inf
    gamma: float = math.inf
    symmetric: bool = False
    start: Start = "all"
    refine: bool = False

    @property
    def linear(self) -> "Hyperparameters":
        """The linear SVM with the same C and symmetry."""
        return Hyperparameters(self.C, symmetric=self.symmetric)


class Solution(NamedTuple):
    """The parameters of K columns, or their gradients."""

    weight: Tensor  # [K, G or 1, F]
    generic: Tensor  # [K, G]
    bias: Tensor  # [K]

    @classmethod
    def from_head(cls, head: SaliencyLatentSVM, device: torch.device) -> Self:
        """Return the parameters of `head` on `device`."""
        parameters = head.weight, head.generic_saliency, head.bias
        return cls(*[parameter.detach().to(device, torch.float32) for parameter in parameters])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the columns of `parts`."""
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts, strict=True)))

    def select(self, columns: slice | Tensor) -> Self:
        """Return the `columns`."""
        return type(self)(self.weight[columns], self.generic[columns], self.bias[columns])

    def where(self, mask: Tensor, other: Self) -> Self:
        """Return these columns where `mask` [K] is true, and those of `other` elsewhere."""
        masks = mask[:, None, None], mask[:, None], mask
        return type(self)(*map(torch.where, masks, self, other))

    def copy_to(self, head: SaliencyLatentSVM) -> None:
        """Overwrite the parameters of `head`."""
        for target, value in zip(
            (head.weight, head.generic_saliency, head.bias), self, strict=True
        ):
            target.detach().copy_(value)


class Pairs(NamedTuple):
    """P (image, column) pairs of a chunk, the positives first, with values [P, n] on cells."""

    images: Tensor
    columns: Tensor
    positive_count: int
    response: Tensor
    saliency: Tensor
    generic: Tensor
    excluded: Tensor | None
    lam: float | Tensor

    def sum_evidence(self) -> Tensor:
        """Return the scores [P] without the bias."""
        return compute_cell_evidence(self.response, self.saliency, self.generic, self.lam).sum(-1)


@dataclass(frozen=True)
class Problem:
    """K independent one-vs-rest problems, the columns, on the same cells."""

    store: CellStore
    targets: Tensor  # [N, K], +1 or -1
    costs: Tensor  # [N, K]: the weight of each loss term, 0 for a held-out image
    constraint: Constraint = "none"
    loss: Loss = "squared_hinge"
    has_bias: bool = True
    mirror: Mirror | None = None
    has_many_classes: bool = False  # that together give every cell saliency
    lam_scales: Tensor | None = None  # [N]: n / G, for the multiple-instance form
    excluded: Tensor | None = None  # [N, n]: cells without saliency where the image is positive
    offsets: Tensor | None = None  # [N], added to the scores
    smoothing: float = 0  # of the hinge

    @property
    def max_columns(self) -> int:
        """The columns that are solved at once. L-BFGS holds about twenty copies of the weights."""
        store = self.store
        weight_count = store.feature_count * (1 if store.shared else store.cell_count)
        limit = min(
            (1 << 22 if store.device.type == "cpu" else 1 << 24) // weight_count,
            MAX_RESPONSES // max(store.chunk_size * store.cell_count, store.image_count),
        )
        return max(1, min(limit, _MAX_CAPPED_COLUMNS) if self.has_many_classes else limit)

    def split_columns(self, solution: Solution) -> Iterator[tuple[Self, Solution]]:
        """Yield the problem and `solution` in equal groups of at most `max_columns`."""
        count = len(solution.bias)
        size = math.ceil(count / math.ceil(count / self.max_columns))
        for first in range(0, count, size):
            columns = slice(first, first + size)
            part = replace(self, targets=self.targets[:, columns], costs=self.costs[:, columns])
            yield self if size == count else part, solution.select(columns)

    def pool_cells(self) -> Self:
        """Return the equivalent problem of the linear SVM, on one cell if weights are shared."""
        if not self.store.shared or self.store.cell_count == 1:
            return self
        return replace(self, store=self.store.pooled, excluded=None, has_many_classes=False)

    def symmetrize(self, weight: Tensor, symmetric: bool) -> Tensor:
        """Average `weight` [K, G or 1, F] with its mirror image, if `symmetric`."""
        return weight.lerp(self.mirror(weight), 0.5) if self.mirror and symmetric else weight

    def compute_responses(self, weight: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """Yield each chunk with its responses [B, K, n] to `weight` [K, G or 1, F]."""
        weight = weight.transpose(0, 1).to(self.store.dtype).contiguous().transpose(0, 1)
        for chunk in self.store.read_chunks():
            yield chunk, compute_responses(chunk.cells, weight)

    def compute_objective(self, solution: Solution, params: Hyperparameters) -> Tensor:
        """Return the objective [K] at `solution`."""
        groups = self.split_columns(solution)
        return torch.cat([problem.evaluate(part, params)[0] for problem, part in groups])

    def compute_scores(self, solution: Solution, lam: float) -> Tensor:
        """Return scores, and the peaks' heights and half-height areas, [3, N, K], on the CPU.

        They are computed only where `costs` is 0.
        """
        results = []
        for problem, part in self.split_columns(solution):
            result = self.costs.new_zeros(3, *problem.costs.shape)
            for chunk, response in problem.compute_responses(part.weight):
                indices = (problem.costs[chunk.rows] == 0).nonzero()
                pairs = problem.build_pairs(chunk, response, part, lam, indices)
                maps = self.store.cell_count * pairs.response
                maps = maps if pairs.excluded is None else maps.where(~pairs.excluded, math.nan)
                maps = maps - maps.nanmean(1, keepdim=True)
                scores = pairs.sum_evidence() + part.bias[pairs.columns]
                heights = maps.nan_to_num(0).amax(1)
                values = scores, heights, (maps > heights[:, None] / 2).sum(1)
                result[:, chunk.rows][:, pairs.images, pairs.columns] = torch.stack(values)
            results.append(result)
        return self.store.distributed.all_reduce_(torch.cat(results, 2)).cpu()

    def evaluate(
        self,
        solution: Solution,
        params: Hyperparameters,
        fixed_saliency: list[Tensor] | None = None,
        responses: list[tuple[Chunk, Tensor]] | None = None,
        for_generic: bool = False,
    ) -> tuple[Tensor, Solution]:
        """Compute the objective and its gradient.

        Args:
            solution: K columns.
            params: C, lam, gamma and the symmetry.
            fixed_saliency: the positives' saliency in each chunk. An empty list is filled.
            responses: from `cache_responses`, while w is unchanged.
            for_generic: differentiate in s_bar, and not in w and b.

        Returns:
            The objective [K], and the gradient, which is zero for the other block.
        """
        block = solution.generic if for_generic else solution.weight
        # Double precision makes these sums independent of how chunks are divided between ranks.
        totals = block.new_zeros(len(block), 2 + block[0].numel(), dtype=torch.float64)
        block_total = totals[:, 2:].view(block.shape)
        chunks = responses or self.compute_responses(solution.weight)
        for index, (chunk, response) in enumerate(chunks):
            pairs = self.find_active_pairs(index, chunk, response, solution, params.lam)
            if fixed_saliency is not None:
                if len(fixed_saliency) == index:
                    fixed_saliency.append(pairs.saliency[: pairs.positive_count].clone())
                pairs.saliency[: pairs.positive_count] = fixed_saliency[index]
            scores = pairs.sum_evidence() + solution.bias[pairs.columns]
            if self.offsets is not None:
                scores += self.offsets[chunk.rows][pairs.images]
            targets = self.targets[chunk.rows][pairs.images, pairs.columns]
            terms = torch.stack(compute_margin_loss(scores, targets, self.loss, self.smoothing), 1)
            terms *= self.costs[chunk.rows][pairs.images, pairs.columns, None]
            # Unlike index_add_, index_put_ adds in a fixed order on a GPU too.
            totals[:, :2].index_put_((pairs.columns,), terms.double(), accumulate=True)
            if for_generic:
                slopes = 2 * pairs.lam * terms[:, 1:] * (pairs.saliency - pairs.generic)
                block_total.index_put_((pairs.columns,), slopes.double(), accumulate=True)
            else:
                slopes = terms[:, 1:] * pairs.saliency
                block_total += self._compute_weight_gradient(slopes, pairs, response, chunk.cells)
        self.store.distributed.all_reduce_(totals)

        value = params.C * totals[:, 0].float()
        value += compute_regularizer(solution.weight, solution.generic, params.gamma)
        gradient, zero = params.C * block_total.float(), torch.zeros_like(solution.bias)
        if for_generic:
            gradient += params.gamma * (solution.generic - 1)
            return value, Solution(zero[:, None, None], gradient, zero)
        gradient = self.symmetrize(gradient + solution.weight, params.symmetric)
        bias_gradient = params.C * self.has_bias * totals[:, 1].float()
        return value, Solution(gradient, zero[:, None], bias_gradient)

    def cache_responses(self, weight: Tensor) -> list[tuple[Chunk, Tensor]] | None:
        """Return `compute_responses` without the cells, or None if that takes too much memory."""
        if self.targets.numel() * self.store.cell_count > MAX_RESPONSES:
            return None
        chunks = self.compute_responses(weight)
        return [(chunk._replace(cells=torch.empty(0)), response) for chunk, response in chunks]

    def find_active_pairs(
        self, chunk_index: int, chunk: Chunk, response: Tensor, solution: Solution, lam: float
    ) -> Pairs:
        """Return the pairs of `chunk` that may have a loss, given its `response` [B, K, n]."""
        positives, is_negative, negatives = self._labeled_pairs[chunk_index]
        # Most negatives are far beyond the margin, but counting the others would stall a GPU.
        if response.is_cpu and (chunk.padding is None or not math.isinf(lam)):
            bound = compute_score_bound(response, solution.generic, lam, self.constraint)
            negatives = (is_negative & (bound + solution.bias > -1)).nonzero()
        indices = torch.cat([positives, negatives])
        return self.build_pairs(chunk, response, solution, lam, indices, len(positives))

    @cached_property
    def _labeled_pairs(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        signs = [self.targets[rows] * self.costs[rows] for rows in self.store.rows]
        return [((sign > 0).nonzero(), sign < 0, (sign < 0).nonzero()) for sign in signs]

    def build_pairs(
        self,
        chunk: Chunk,
        response: Tensor,
        solution: Solution,
        lam: float,
        indices: Tensor,
        positive_count: int = 0,
    ) -> Pairs:
        """Infer saliency for the pairs `indices` [P, 2] of the `response` [B, K, n] of `chunk`."""
        images, columns = indices.unbind(1)
        width, total = response.shape[2], self.store.cell_count
        response, generic = response[images, columns].float(), solution.generic[:, :width][columns]
        excluded = None
        if chunk.padding is not None:
            excluded = chunk.padding[images]
            generic = resize_generic(generic, excluded, total)
        if self.excluded is not None:
            excluded = (
                torch.zeros_like(response, dtype=torch.bool) if excluded is None else excluded
            )
            excluded[:positive_count] |= self.excluded[chunk.rows][images[:positive_count], :width]
        if math.isinf(lam):
            return Pairs(images, columns, positive_count, response, generic, generic, excluded, lam)
        lams = lam if self.lam_scales is None else lam * self.lam_scales[chunk.rows][images, None]
        saliency = compute_saliency(response, generic, lams, self.constraint, total, excluded)
        return Pairs(images, columns, positive_count, response, saliency, generic, excluded, lams)

    def _compute_weight_gradient(
        self, slopes: Tensor, pairs: Pairs, response: Tensor, cells: Tensor
    ) -> Tensor:
        """Return [K, G or 1, F], from the loss's `slopes` [P, n] in the responses of `pairs`."""
        slopes, width, shared = slopes.to(cells.dtype), cells.shape[1], self.store.shared
        if (
            shared
            and cells.is_cpu
            and slopes.count_nonzero() < _SPARSE_DENSITY * width * len(cells)
        ):
            order = pairs.columns.argsort(stable=True)
            sorted_indices, cell_indices = slopes[order].nonzero(as_tuple=True)
            pair_indices = order[sorted_indices]
            return F.embedding_bag(
                pairs.images[pair_indices] * width + cell_indices,
                cells.flatten(0, 1),
                torch.searchsorted(pairs.columns[pair_indices], torch.arange(response.shape[1])),
                mode="sum",
                per_sample_weights=slopes[pair_indices, cell_indices],
            )[:, None]
        dense_slopes = torch.zeros_like(response)
        dense_slopes[pairs.images, pairs.columns] = slopes
        if shared:
            return (dense_slopes.transpose(0, 1).flatten(1) @ cells.flatten(0, 1))[:, None]
        return torch.bmm(dense_slopes.permute(2, 1, 0), cells.transpose(0, 1)).transpose(0, 1)
