"""Naive Bayes nearest neighbour over fixations (Kanan and Cottrell, CVPR 2010)."""

import math
from collections.abc import Iterator
from typing import override

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.cells import Level, Levels
from salnet.methods.base import Head
from salnet.methods.nbnn.explanation import FixationExplanation
from salnet.methods.nbnn.penalties import ClassMapper, compute_hub_penalties, compute_size_penalties
from salnet.methods.nbnn.search import FixationSearch
from salnet.methods.nbnn.settings import SearchSettings
from salnet.neighbors.index import Index, build_inverted_lists
from salnet.utils.devices import parallel_map
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config, parse_settings

_CPU_BATCH, _GPU_BATCH = 32, 256
_ALIGNMENT = 16  # faiss uses SIMD on codes of a multiple of this length
_PARTIAL_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500)


class FixationHead(Head):
    """Stores the fixations of `images` images, projected to `dimensions`, in `lists` lists.

    A class's distance from a fixation (appearance w, position v) is the minimum over its stored
    fixations (g, l) of `D = |w - g|^2 + alpha |v - l|^2 + penalty`. The evidence is the mean D of
    the compared classes minus the class's D or, with a temperature, a softmax vote.
    """

    kind, part_name = "nbnn", "fixations"
    metric: Tensor  # [F, dimensions]
    vectors: Tensor  # int8 [N, T, length]: appearance, position, zeros, the root of the penalty
    labels: Tensor  # [N]
    list_centres: Tensor  # [lists, length]
    list_of: Tensor  # [N x T]

    def __init__(
        self,
        levels: list[Level],
        class_count: int,
        search: Config,
        dimensions: int,
        images: int = 0,
        lists: int = 1,
    ) -> None:
        super().__init__(class_count)
        self.search = parse_settings(search, SearchSettings, "model.search")
        count, length = levels[0].grid.cell_count, _ALIGNMENT * ((dimensions + 2) // _ALIGNMENT + 1)
        self.register_buffer("metric", torch.eye(levels[0].features - 2, dimensions))
        self.register_buffer("vectors", torch.zeros(images, count, length, dtype=torch.int8))
        self.register_buffer("labels", torch.zeros(images, dtype=torch.int64))
        self.register_buffer("list_centres", torch.zeros(lists, length))
        self.register_buffer("list_of", torch.zeros(images * count, dtype=torch.int16))
        self._searcher: FixationSearch | None = None

    @override
    def __getstate__(self) -> dict[str, object]:
        return {**nn.Module.__getstate__(self), "_searcher": None}

    @override
    def get_config(self) -> Config:
        sizes = {"images": len(self.labels), "lists": len(self.list_centres)}
        search = msgspec.to_builtins(self.search)
        return {"search": search, "dimensions": self.metric.shape[1], **sizes}

    @override
    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(msgspec.json.encode(self.search)), dtype=torch.uint8)

    @override
    def set_extra_state(self, state: Tensor) -> None:
        self.search = msgspec.json.decode(bytes(state.tolist()), type=SearchSettings)
        self._searcher = None

    @property
    def _step(self) -> float:
        return max(1.5, 0.5 * math.sqrt(self.search.alpha)) / 127

    @override
    def forward(self, cells: Levels) -> Tensor:
        return self.compute_evidence(cells["fixations"].features).sum(2)

    @override
    def compute_partial_scores(self, cells: Levels) -> dict[str, Tensor]:
        evidence = self.compute_evidence(cells["fixations"].features)
        total = evidence.shape[2]
        counts = [count for count in _PARTIAL_COUNTS if count < total] + [total]
        return {str(count): evidence[..., :count].sum(2) * (total / count) for count in counts}

    @override
    def explain(self, cells: Levels, classes: list[str]) -> FixationExplanation:
        fixations, sampling = cells["fixations"].features, cells["sampling"]
        terms = self.compute_evidence(fixations)
        scores, bias, positions = terms.sum(2), terms.new_zeros(len(classes)), fixations[..., -2:]
        return FixationExplanation(
            classes, scores, bias, sampling.sizes, self.colour_range, positions, terms, sampling
        )

    @override
    def add(self, cells: Iterator[Levels], labels: Tensor) -> None:
        new_vectors = [self.quantize_fixations(image["fixations"].features) for image in cells]
        labels = torch.cat([self.labels, labels.to(self.labels)])
        new_class_count = int(labels.max()) + 1 - len(self.colour_range)
        new_ranges = self.colour_range.median(0).values.expand(new_class_count, 2)
        self.colour_range = torch.cat([self.colour_range, new_ranges])
        is_probe = torch.ones_like(labels, dtype=torch.bool)
        self.store_vectors(torch.cat([self.vectors, *new_vectors]), labels, is_probe, parallel_map)

    def quantize_fixations(self, fixations: Tensor) -> Tensor:
        """Return `fixations` [..., F + 2] as int8 vectors whose squared distances give D."""
        fixations = fixations.to(self.metric)
        appearance = F.normalize(fixations[..., :-2] @ self.metric, dim=-1)
        points = torch.cat([appearance, (fixations[..., -2:] - 0.5) * self.search.alpha**0.5], -1)
        padded = F.pad(points, (0, self.vectors.shape[2] - points.shape[-1]))
        return (padded / self._step).round_().clamp_(-127, 127).to(torch.int8)

    def store_vectors(
        self, vectors: Tensor, labels: Tensor, is_probe: Tensor, map_classes: ClassMapper
    ) -> None:
        """Store `vectors` [N, T, length] with `labels` [N], and fit their penalties and lists."""
        search, device = self.search, self.labels.device
        labels, is_probe = labels.to(device), is_probe.to(device)
        self.vectors, self.labels = vectors.to(device), labels
        points = self.vectors[..., : self.metric.shape[1] + 2]
        penalties = torch.zeros(vectors.shape[:2], device=device)
        if search.hubs:
            penalties += compute_hub_penalties(points, labels, is_probe, map_classes)
        if search.balance:
            penalties += compute_size_penalties(points, labels, search.matches)[:, None]
        # A query's last entry is 0, so the square of the stored entry adds to the distance.
        self.vectors[..., -1] = (penalties - penalties.min()).sqrt_().round_().clamp_(max=127)
        self.list_of = self.list_of.new_zeros(penalties.numel())
        if search.method == "shortlist" and len(self.colour_range) > search.shortlist:
            lists = build_inverted_lists(self.vectors.flatten(0, 1), self.list_centres)
            self.list_centres, self.list_of = lists
        self._searcher = None

    def compute_evidence(self, fixations: Tensor, excluded: Tensor | None = None) -> Tensor:
        """Return [B, K, T] for `fixations` [B, T, F + 2], without the images `excluded` [B, N]."""
        if fixations.requires_grad and torch.is_grad_enabled():
            raise SalnetError("NBNN's search has no gradient. Use no_grad(), or model=saliency.")
        searcher = self._searcher
        if not searcher or searcher.labels is not self.labels or searcher.settings != self.search:
            vectors = self.vectors.flatten(0, 1)
            index = Index(vectors, self.list_centres, self.list_of, self.search.visits)
            searcher = FixationSearch(self.vectors, self.labels, index, self._step, self.search)
            self._searcher = searcher
        if excluded is None:
            excluded = self.labels.new_zeros(len(fixations), len(self.labels), dtype=torch.bool)
        batch_size = _CPU_BATCH if self.metric.is_cpu else _GPU_BATCH
        queries = self.quantize_fixations(fixations).split(batch_size)
        masks = excluded.to(self.labels.device).split(batch_size)
        return torch.cat(list(map(searcher.compute_evidence, queries, masks)))
