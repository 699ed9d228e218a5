"""From int8 `queries` [B, T, F] to evidence, ignoring the stored images `excluded` [B, N]."""

from functools import partial

import torch
from torch import Tensor

from salnet.methods.nbnn.settings import SearchSettings
from salnet.neighbors.index import Index
from salnet.utils.devices import parallel_map

_LOG_EPSILON = 1e-4
_SHORTLIST_FIXATIONS, _SHORTLIST_NEIGHBORS = 24, 40
_TIE_BREAK = 1e-3  # the weight of Local NBNN, which ranks the classes outside the shortlist
_BLOCK_IMAGES, _CPU_BLOCK_QUERIES = 64, 2  # so that a product stays in a CPU's cache


class FixationSearch:
    """Searches int8 `vectors` [N, T, F] with `labels` [N], in which one unit is `step` long."""

    def __init__(
        self, vectors: Tensor, labels: Tensor, index: Index, step: float, settings: SearchSettings
    ) -> None:
        self.vectors, self.labels, self.index = vectors, labels, index
        self.step, self.settings = step, settings
        self.class_rows = labels.argsort(stable=True).split(labels.bincount().tolist())
        blocks = vectors.split(_BLOCK_IMAGES)
        self.squared_norms = torch.cat([block.float().square().sum(2) for block in blocks])

    def compute_evidence(self, queries: Tensor, excluded: Tensor) -> Tensor:
        """Return evidence [B, K, T]. A class outside the shortlist counts as its farthest."""
        class_count = len(self.class_rows)
        size = class_count if self.settings.method == "exact" else self.settings.shortlist
        evidence = self.squared_norms.new_zeros(len(queries), class_count, queries.shape[1])
        if class_count > size:
            gains = self._run_local_nbnn(queries[:, :_SHORTLIST_FIXATIONS], excluded)
            evidence[..., :_SHORTLIST_FIXATIONS] = _TIE_BREAK * gains
        shortlist = evidence.sum(2).argsort(dim=1, descending=True, stable=True)[:, :size]
        # Sorting the (query, class) pairs by class lets queries share each class's product.
        order = shortlist.flatten().argsort(stable=True)
        class_queries = (order // shortlist.shape[1]).split(shortlist.flatten().bincount().tolist())
        block_size = _CPU_BLOCK_QUERIES if queries.is_cpu else len(queries)
        tasks = [
            (label, block)
            for label, query_rows in enumerate(class_queries)
            for block in query_rows.split(block_size)
            if len(block)
        ]
        compute = partial(self._compute_distances, queries, excluded)
        distances = torch.cat(list((parallel_map if queries.is_cpu else map)(compute, tasks)))
        terms = self._convert_to_evidence(distances[order.argsort()].unflatten(0, shortlist.shape))
        evidence += terms.amin(1, keepdim=True)
        return evidence.scatter_(1, shortlist[..., None].expand_as(terms), terms)

    def _run_local_nbnn(self, queries: Tensor, excluded: Tensor) -> Tensor:
        """Return each class's lead over the last neighbour [B, K, T] (McCann and Lowe, 2012)."""
        fixation_count = self.vectors.shape[1]
        count = _SHORTLIST_NEIGHBORS + fixation_count * int(excluded.sum(1).max())
        neighbors = self.index.search(queries.flatten(0, 1), count)
        distances, indices = [item.unflatten(0, queries.shape[:2]) for item in neighbors]
        images = indices.clamp(min=0) // fixation_count
        is_valid = (indices >= 0) & ~excluded.gather(1, images.flatten(1)).view_as(images)
        is_valid &= is_valid.cumsum(2) <= _SHORTLIST_NEIGHBORS
        gains = (distances.where(is_valid, 0).amax(2, keepdim=True) - distances).where(is_valid, 0)
        class_gains = gains.new_zeros(*queries.shape[:2], len(self.class_rows))
        class_gains.scatter_reduce_(2, self.labels[images], gains, "amax")
        return torch.mul(class_gains.mT, self.step**2 / queries.shape[1])

    def _compute_distances(
        self, queries: Tensor, excluded: Tensor, task: tuple[int, Tensor]
    ) -> Tensor:
        """Return exact distances [b, T] from b of the queries to one class, or infinity."""
        label, query_rows = task
        points = queries.index_select(0, query_rows).flatten(0, 1).float()
        columns, minima = (-2 * points).T.contiguous(), []
        for rows in self.class_rows[label].split(_BLOCK_IMAGES):
            products = self.vectors.index_select(0, rows).float() @ columns  # exact on integers
            minima.append(products.add_(self.squared_norms[rows][..., None]).amin(1))
        is_excluded = excluded[query_rows, self.class_rows[label][:, None]]
        by_image = (torch.cat(minima) + points.square().sum(1)).view(*is_excluded.shape, -1)
        by_image.masked_fill_(is_excluded[..., None], torch.inf)
        nearest = by_image.topk(min(self.settings.matches, len(by_image)), 0, largest=False).values
        return nearest.nan_to_num(posinf=torch.nan).nanmean(0).nan_to_num(torch.inf)

    def _convert_to_evidence(self, distances: Tensor) -> Tensor:
        _, class_count, fixation_count = distances.shape
        farthest = distances.nan_to_num(posinf=0).amax(1, keepdim=True)
        costs = distances.minimum(farthest) * self.step**2
        costs = (costs + _LOG_EPSILON).log() if self.settings.log else costs
        if not (temperature := self.settings.temperature):
            return (costs.mean(1, keepdim=True) - costs) / fixation_count
        # A uniform vote is 1. Terms are scaled to sum to the log of the mean vote, a log-odds.
        votes = (costs / -temperature).softmax(1) * class_count
        mean = votes.mean(2, keepdim=True).clamp(min=1e-30)
        scale = torch.where((mean - 1).abs() < 1e-4, 1, mean.log() / (mean - 1))
        return (votes - 1) * scale * (temperature / fixation_count)
