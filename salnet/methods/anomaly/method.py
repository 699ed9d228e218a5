"""Training the anomaly model, and setting its threshold from held-out scores."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import override

import msgspec
import torch
from torch import Tensor

from salnet.methods.anomaly.head import AnomalyHead
from salnet.methods.anomaly.outliers import exclude_outliers
from salnet.methods.anomaly.references import References, fit_projection
from salnet.methods.anomaly.rotation import build_rotated_copies, compare_with_copies
from salnet.methods.anomaly.settings import AnomalySettings
from salnet.methods.base import Head, Method, SearchResult, TrainingCells
from salnet.methods.explanation import CellExplanation
from salnet.methods.labels import TrainingLabels
from salnet.methods.standardization import fit_standardizers

_STANDARDIZER_IMAGES = 64
_THRESHOLD_QUANTILE, _MIN_THRESHOLD = 0.95, 0.01
_SINGLE_GROUP_FACTOR = 1.3  # other parts differ from an image more than its rotated copies do
_TAIL_FACTOR = 2.5  # in an exponential tail, quantiles 0.5 to 0.95 span this times 0.5 to 0.8
_THRESHOLD_MARGIN = 0.4  # divided by the group count: small samples understate normal variation


class AnomalyMethod(Method[AnomalySettings, AnomalyHead]):
    """One-class anomaly detection. Cross-validation yields the head itself, which `fit` copies."""

    settings_type, head_type = AnomalySettings, AnomalyHead
    _responses: list[Tensor]  # each training image's, held out: [1, G]

    @override
    def cross_validate(
        self, cells: TrainingCells, labels: TrainingLabels, settings: AnomalySettings
    ) -> SearchResult[AnomalyHead]:
        with self.runtime.time_stage("training features"):
            head, groups = self._build_head(cells, labels, settings), labels.groups
            copies = build_rotated_copies(head, cells, groups)
            references = References(head, cells, groups, copies, self.runtime.distributed)
        with self.runtime.time_stage("training"):
            if len(groups.unique()) > 1:
                self._responses = exclude_outliers(references, settings.outlier_fraction)
            else:
                references.include_rows(torch.ones(len(groups), dtype=torch.bool))
                self._responses = compare_with_copies(head, cells, len(groups), copies[0])
            head.bank, is_inlier = references.build_bank(), references.is_included
        scores = torch.cat([head.score_distances(item) for item in self._responses])[is_inlier]
        threshold = _compute_threshold(scores, len(groups[is_inlier].unique()))
        dark = float(torch.stack([item.max() for item in self._responses]).median())
        bright = 1.5 * max(dark, threshold)
        head.threshold.fill_(threshold)
        head.colour_range.copy_(torch.tensor([[-bright, -dark], [dark, bright]]))
        labels = replace(labels, is_training=is_inlier, fold_masks=is_inlier[None])
        return SearchResult(
            head,
            replace(labels, is_scored_class=torch.zeros(2, dtype=torch.bool)),
            torch.stack([threshold - scores, scores - threshold], 1),
            summary={"anomaly": msgspec.structs.asdict(settings)},
            outlier_rows=(~is_inlier).nonzero()[:, 0].tolist(),
        )

    @override
    def fit(
        self, cells: TrainingCells, labels: TrainingLabels, hyperparameters: AnomalyHead
    ) -> AnomalyHead:
        return copy.deepcopy(hyperparameters)

    @override
    def explain_training_images(
        self, head: Head, cells: TrainingCells, rows: Sequence[int], classes: list[str]
    ) -> Iterator[CellExplanation]:
        assert isinstance(head, AnomalyHead)
        for row, image in zip(rows, cells.read_rows(rows, "Masks"), strict=True):
            responses = self._responses[row].to(head.bank)
            yield head.explain_distances(responses, image[head.level.name], classes)

    def _build_head(
        self, cells: TrainingCells, labels: TrainingLabels, settings: AnomalySettings
    ) -> AnomalyHead:
        """Return a head with only its standardizer and projection fitted."""
        head = AnomalyHead(cells.levels, 2, settings.dimensions, settings.lam, settings.bank)
        rows = range(len(labels.targets))[:_STANDARDIZER_IMAGES]
        standardizers = fit_standardizers(cells, rows, [head.level.name], self.runtime)
        head.standardiser = standardizers[cells.levels.index(head.level)]
        head.to(self.runtime.device).requires_grad_(False)
        head.projection = fit_projection(head, cells, labels.groups, settings.dimensions)
        return head


def _compute_threshold(oof_scores: Tensor, group_count: int) -> float:
    if group_count == 1:
        return max(float(oof_scores.min()), _MIN_THRESHOLD) * _SINGLE_GROUP_FACTOR
    quantile = float(oof_scores.quantile(_THRESHOLD_QUANTILE, interpolation="higher"))
    # Undetected defects can fill the top 5%, so extrapolate a bound from lower quantiles.
    median, upper = oof_scores.quantile(torch.tensor([0.5, 0.8])).tolist()
    bound = median + (_TAIL_FACTOR + 20 / group_count) * (upper - median)
    return max(min(quantile, bound), _MIN_THRESHOLD) * (1 + _THRESHOLD_MARGIN / group_count)
