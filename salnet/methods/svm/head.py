"""One saliency latent SVM for each level of cells, with a weighted sum of their scores."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, cast, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.cells import Cells, Level, Levels
from salnet.features.grid import compute_pyramid_weights
from salnet.methods.anomaly.head import AnomalyHead
from salnet.methods.base import Head
from salnet.methods.explanation import CellExplanation, LevelTerms
from salnet.methods.standardization import Standardizer
from salnet.methods.svm.latent_svm import SaliencyLatentSVM
from salnet.methods.svm.novelty import NoveltyTerm
from salnet.methods.svm.refinement import append_hidden
from salnet.methods.svm.saliency import Constraint
from salnet.utils.settings import Config


class SVMConfig(TypedDict):
    """One level's entry in a model file."""

    lam: str  # JSON has no infinity
    shared_weights: bool
    constraint: Constraint
    hidden_size: NotRequired[int]


class SaliencyHead(Head):
    """`svms` describes each level. `novelty` describes an `AnomalyHead` of `novelty_level`."""

    kind, has_generic_maps = "saliency", True

    def __init__(
        self,
        levels: list[Level],
        class_count: int,
        svms: Sequence[SVMConfig] = (),
        novelty: dict[str, Any] | None = None,
        novelty_level: int = 0,
    ) -> None:
        super().__init__(class_count)
        self._groups = {level.name: level.group for level in levels}
        self.standardisers = cast(list[Standardizer], nn.ModuleList())
        self.svms = cast(list[SaliencyLatentSVM], nn.ModuleList())
        self.hidden_layers = nn.ParameterDict()  # [H, F], by the index of a refined level
        self.level_weights: Tensor = nn.Buffer(torch.ones(0))  # [L]
        self.signs: Tensor = nn.Buffer(torch.ones(class_count, 0))  # [K, L]: -1 negates a detector
        self.novelty: NoveltyTerm | None = None
        if novelty:
            anomaly = AnomalyHead([levels[novelty_level]], 2, **novelty)
            self.novelty = NoveltyTerm(anomaly, torch.zeros(class_count).bool())
        for index, (level, config) in enumerate(zip(levels, svms, strict=False)):
            if hidden_size := config.get("hidden_size", 0):
                self.hidden_layers[str(index)] = torch.zeros(hidden_size, level.features)
            shape = level.grid.cell_count, level.features + hidden_size, class_count
            form = float(config["lam"]), config["shared_weights"], config["constraint"]
            svm = SaliencyLatentSVM(*shape, *form, generator=torch.Generator())
            self.add_level(svm, 1, torch.ones(class_count), level.features)

    def add_level(
        self, svm: SaliencyLatentSVM, weight: float, signs: Tensor, feature_count: int
    ) -> Standardizer:
        """Append `svm` with its `weight` and `signs` [K]. Return its standardiser, the identity."""
        self.svms.append(svm)
        self.standardisers.append(Standardizer(feature_count))
        self.level_weights = F.pad(self.level_weights, (0, 1), value=weight)
        self.signs = torch.cat([self.signs, signs[:, None]], 1)
        return self.standardisers[-1]

    @override
    def get_config(self) -> Config:
        svms = [
            SVMConfig(
                lam=repr(svm.lam), shared_weights=svm.shared_weights, constraint=svm.constraint
            )
            for svm in self.svms
        ]
        for index, hidden in self.hidden_layers.items():
            svms[int(index)]["hidden_size"] = len(hidden)
        if self.novelty is None:
            return {"svms": svms}
        level = list(self._groups).index(self.novelty.anomaly.level.name)
        return {"svms": svms, "novelty": self.novelty.anomaly.get_config(), "novelty_level": level}

    @override
    def forward(self, cells: Levels) -> Tensor:
        scores = (self._compute_level_scores(cells) * self.level_weights).sum(2)
        return scores + self.novelty.forward(cells, scores) if self.novelty else scores

    @override
    def compute_partial_scores(self, cells: Levels) -> dict[str, Tensor]:
        scores, parts = self._compute_level_scores(cells), dict[str, list[int]]()
        names, total_name = list(self._groups), "all"
        for index, group in enumerate(self._groups.values()):
            parts.setdefault(group, []).append(index)
        if len(parts) == 1 and not self.novelty:  # each level alone, then 1+2, 1+2+3 and so on
            parts = {name: [index] for index, name in enumerate(names)}
            parts |= {"+".join(names[:n]): list(range(n)) for n in range(2, len(names) + 1)}
            total_name = "+".join(names)
        partial_scores = {
            name: scores[..., indices] @ scores.new_tensor(compute_pyramid_weights(len(indices)))
            for name, indices in parts.items()
        }
        total = (scores * self.level_weights).sum(2)
        if self.novelty:
            partial_scores["rarity"] = self.novelty(cells, total)
        return partial_scores | {total_name: total + partial_scores.get("rarity", 0)}

    @override
    def explain(self, cells: Levels, classes: list[str]) -> CellExplanation:
        terms, weights = [], self.level_weights.clone()  # later edits must not change the result
        for index, (level, features, padding) in enumerate(self._list_inputs(cells)):
            svm, signs = self.svms[index], self.signs[:, index, None]
            response, saliency, generic, evidence = svm.compute_terms(features, padding)
            response, evidence = svm.num_cells * signs * response, signs * evidence
            terms.append(
                LevelTerms(level.grids, weights[index], response, saliency, generic, evidence)
            )
        bias = (torch.stack([svm.bias for svm in self.svms], 1) * self.signs) @ weights
        scores = sum((term.weight * term.evidence.sum(2) for term in terms), bias)
        if self.novelty:
            terms.append(self.novelty.explain(cells, scores))
            scores = scores + terms[-1].evidence.sum(2)
        return CellExplanation(classes, scores, bias, level.sizes, self.colour_range, terms)

    def _compute_level_scores(self, cells: Levels) -> Tensor:
        """Return [B, K, L]."""
        inputs = zip(self.svms, self._list_inputs(cells), strict=True)
        scores = [svm(features, padding) for svm, (_, features, padding) in inputs]
        return torch.stack(scores, 2) * self.signs

    def _list_inputs(self, cells: Levels) -> list[tuple[Cells, Tensor, Tensor | None]]:
        """Return each SVM's cells, their standardised features, and their padding if any."""
        inputs = []
        for index, level in enumerate(cells.values()):
            is_nominal = [grid.cell_count == self.svms[index].num_cells for grid in level.grids]
            padding = None if all(is_nominal) else level.padding
            features = self.standardisers[index](level.features)
            if str(index) in self.hidden_layers:
                features = append_hidden(features, self.hidden_layers[str(index)])
            inputs.append((level, features, padding))
        return inputs
