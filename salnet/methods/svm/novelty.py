"""Novelty: an anomaly model of the normal images, which detects unseen kinds of defect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from salnet.features.cells import Level, Levels, collate_cells
from salnet.methods.anomaly.head import AnomalyHead
from salnet.methods.anomaly.method import AnomalyMethod
from salnet.methods.anomaly.settings import AnomalySettings
from salnet.methods.base import TrainingCells
from salnet.methods.explanation import LevelTerms
from salnet.methods.labels import TrainingLabels
from salnet.methods.ranking import compute_average_precision
from salnet.utils.runtime import Runtime

_MAX_REFERENCE_GROUPS = 256
# The rise in a score from the median normal image to the anomaly model's threshold, where an
# SVM's margin is 1. Ties go to the first.
_GAINS = (0.25, 0.5, 1.0, 0.125)


class NoveltyTerm(nn.Module):
    """Adds `slope` [K] * max(0, anomaly score - `baseline`) to the alarm. Kinds keep their order.

    The normal class loses that amount, and the best kind of defect gains it. A kind that trails
    by d gains the fraction exp(-`sharpness` d).
    """

    def __init__(self, anomaly: AnomalyHead, is_normal_class: Tensor) -> None:
        super().__init__()
        self.anomaly, self.is_normal_class = anomaly, nn.Buffer(is_normal_class)
        self.slope = nn.Buffer(torch.zeros(len(is_normal_class)))
        self.baseline = nn.Buffer(torch.zeros(()))
        self.sharpness = nn.Buffer(torch.tensor(4.0))

    @override
    def forward(self, cells: Levels, supervised: Tensor) -> Tensor:
        """Return the amounts [B, K] to add to the `supervised` scores [B, K] of `cells`."""
        return self.scale_scores(self.anomaly(cells)[:, 1], supervised)

    def scale_scores(self, anomaly_scores: Tensor, supervised: Tensor) -> Tensor:
        """Return `forward`, given `anomaly_scores` [B]."""
        return (anomaly_scores - self.baseline).relu()[:, None] * self._compute_slopes(supervised)

    def explain(self, cells: Levels, supervised: Tensor) -> LevelTerms:
        """Return the terms whose evidence sums to `forward`."""
        explanation = self.anomaly.explain(cells, [])
        (level,), slopes = explanation.levels, self._compute_slopes(supervised)[..., None]
        offset, saliency = explanation.bias[1] - self.baseline, level.saliency[:, 1:]
        response = slopes * (level.response[:, 1:] + offset).relu()
        evidence = level.evidence[:, 1:] + offset * saliency / saliency.sum(2, keepdim=True)
        evidence = slopes * evidence * (evidence.sum(2, keepdim=True) > 0)
        zeros = torch.zeros_like(response)  # the saliency maps remain those of the SVMs
        return LevelTerms(level.grids, 1.0, response, zeros, zeros, evidence)

    def _compute_slopes(self, supervised: Tensor) -> Tensor:
        best = supervised.masked_fill(self.is_normal_class, -torch.inf).amax(1, keepdim=True)
        fractions = (self.sharpness * (supervised - best).clamp(max=0)).exp()
        return self.slope * fractions.masked_fill(self.is_normal_class, -1)


class Novelty(NamedTuple):
    """An anomaly model, and its results on images whose group it has not stored."""

    anomaly: AnomalyHead
    scores: Tensor  # [N]
    maps: dict[int, Tensor]  # [n] for each of this rank's images, by row
    is_outlier: Tensor  # [N]: labeled normal, but excluded from the model

    def fit_term(self, oof_scores: Tensor, labels: TrainingLabels) -> tuple[NoveltyTerm, Tensor]:
        """Weigh novelty against the supervised `oof_scores` [n, K]. Also return their sum."""
        assert labels.background is not None
        scores, is_normal = self.scores[labels.is_validated], labels.is_normal[labels.is_validated]
        class_count, defect_count = oof_scores.shape[1], int((~is_normal).sum())
        term = NoveltyTerm(self.anomaly, torch.arange(class_count) == labels.background)
        term.baseline.copy_(self.scores[labels.is_normal].median().clamp(max=-1e-6))

        def add_novelty(gain: float, supervised: Tensor) -> Tensor:
            term.slope.copy_(gain / -term.baseline)
            return supervised + term.scale_scores(scores, supervised)

        # Folds hold only known kinds, so simulate unseen ones: defects that the SVM takes for
        # normal images. Their rate is that of new kinds among the defects after the first.
        unseen_scores, donors = oof_scores.clone(), torch.arange(defect_count) % is_normal.sum()
        unseen_scores[~is_normal] = oof_scores[is_normal][donors]
        unseen_rate = (class_count - 2) / max(1, defect_count - 1)
        # The normal class's column is negated, so that it ranks by the alarm.
        signs = torch.where(term.is_normal_class, -1, 1)
        targets = signs * (labels.targets * ~self.is_outlier[:, None])[labels.is_validated]
        is_scored = labels.is_scored_class | term.is_normal_class

        def score_gain(gain: float) -> float:
            seen, unseen = (
                compute_average_precision(signs * add_novelty(gain, supervised), targets)
                for supervised in (oof_scores, unseen_scores)
            )
            return round(
                float(seen[is_scored].mean().lerp(unseen[labels.background], unseen_rate)), 3
            )

        return term, add_novelty(max(_GAINS, key=score_gain), oof_scores)


def fit_novelty(
    cells: TrainingCells, labels: TrainingLabels, level: Level, runtime: Runtime
) -> Novelty:
    """Fit the anomaly model to `level` of the normal training images, and score all N images."""
    is_reference = labels.is_normal & labels.is_training
    groups = labels.groups[is_reference].unique()  # numbered in a random order
    is_reference &= torch.isin(labels.groups, groups[:_MAX_REFERENCE_GROUPS])
    references = _CellSubset(cells, is_reference.nonzero()[:, 0].tolist(), level)
    targets = torch.tensor([1.0, -1.0]).repeat(len(references.rows), 1)
    reference_labels = TrainingLabels.from_targets(
        targets, labels.groups[is_reference].tolist(), seed=0, background=0
    )
    method = AnomalyMethod(runtime)
    search = method.cross_validate(references, reference_labels, AnomalySettings())
    head = method.fit(references, search.labels, search.hyperparameters)

    rows = runtime.distributed.shard(range(len(is_reference)))
    indices = [index for index, row in enumerate(references.rows) if row in rows]
    held_out = method.explain_training_images(head, references, indices, [])
    other_rows = [row for row in rows if not is_reference[row]]
    images = cells.read_rows(other_rows, "Novelty")
    others = (head.explain(collate_cells([image], runtime.device), []) for image in images)
    scores, maps = [], {}
    ordered_rows = [references.rows[index] for index in indices] + other_rows
    for row, explanation in zip(ordered_rows, chain(held_out, others), strict=True):
        scores.append((row, float(explanation.scores[0, 1])))
        maps[row] = explanation.levels[0].response[0, 1].clone()
    all_scores = [score for _, score in sorted(runtime.distributed.all_gather(scores))]
    is_outlier = torch.zeros_like(is_reference)
    is_outlier[[references.rows[index] for index in search.outlier_rows]] = True
    return Novelty(head, torch.tensor(all_scores), maps, is_outlier)


@dataclass
class _CellSubset:
    """`TrainingCells` with the `rows` and one `level` of `cells`."""

    cells: TrainingCells
    rows: list[int]
    level: Level
    key = ""

    @property
    def levels(self) -> list[Level]:
        return [self.level]

    @property
    def fixed_grid(self) -> bool:
        return self.cells.fixed_grid

    def read_rows(self, rows: Sequence[int], description: str) -> Iterator[Levels]:
        for image in self.cells.read_rows([self.rows[row] for row in rows], description):
            yield {self.level.name: image[self.level.name]}

    def get_excluded_cells(self, level: int) -> None:
        return None
