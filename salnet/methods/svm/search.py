"""Selecting each level's hyperparameters, and the levels' weights, by cross-validation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from salnet.features.cells import Level
from salnet.methods.labels import TrainingLabels
from salnet.methods.ranking import PeakStatistics, compute_average_precision, compute_ranking_score
from salnet.methods.svm.folds import OneVsRest
from salnet.methods.svm.level import MANY_CLASSES, TrainingLevel
from salnet.methods.svm.objective import Hyperparameters
from salnet.methods.svm.refinement import measure_elongation

_MIN_GAIN = 5e-4  # in mAP, for a candidate to replace the best one
_PERFECT_SCORE = 0.996  # ends the search
_AREA_PENALTY = 0.002  # breaks ties in favor of the map with the narrower peak
_MAX_REFINED_ERROR = 1.2  # the factor by which sharper maps may raise 1 - mAP, which is noisy
_MAX_ELONGATION = 2.5  # of evidence to refine: a hairline, thinner than a cell, would only widen
_WHOLE_IMAGE_PENALTY = 0.08  # in mAP, for giving a defect map no weight
_GROUP_WEIGHTS = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0)


class LevelResult(NamedTuple):
    """One model's hyperparameters on one level, and its out-of-fold results."""

    params: Hyperparameters
    peaks: PeakStatistics
    scores: Tensor  # [validated images, K]


class LevelSearch:
    """A coordinate search on `level`, which calls `on_candidate` for each non-linear candidate."""

    def __init__(self, level: TrainingLevel, on_candidate: Callable[[], object]) -> None:
        self._level, self._on_candidate = level, on_candidate
        self._targets = level.labels.targets[level.labels.is_validated]
        classes = level.labels.is_scored_class.nonzero()[:, 0]
        if len(classes) > MANY_CLASSES:  # the problems are independent, so a sample serves
            classes = classes[torch.linspace(0, len(classes) - 1, MANY_CLASSES).long()]
        is_sampled = len(level.signs) > MANY_CLASSES and len(classes) > 0
        detectors = level.detectors[classes] if is_sampled else level.detectors
        self._classes, self._folds = classes, OneVsRest(level, detectors.unique())
        self._tables: dict[Hyperparameters, Tensor] = {}  # of `compute_scores`, [3, n, K + 1]

    def run(self) -> list[LevelResult]:
        """Return the results of the linear SVM and of the saliency model."""
        level, space = self._level, self._level.space
        linear, best = space.default.linear, space.default
        if level.labels.can_validate:
            linear = self._search_coordinate(linear, "symmetric", space.symmetric)
            linear = self._search_coordinate(linear, "C", space.C)
            best = linear if space.lam == [math.inf] else self._search_saliency(linear)
        if level.can_refine(best.lam):
            refined, should_refine = best._replace(refine=True), space.refine
            if should_refine is None and level.labels.can_validate:
                should_refine = self._is_refinement_safe(best, refined)
            best = refined if should_refine else best
        for params in (linear, best):
            self._record_candidate(params)
        remaining = level.detectors[~torch.isin(level.detectors, self._folds.detectors)].unique()
        batch_size = max(1, 2 * self._folds.problem.max_columns // len(level.labels.fold_masks))
        for first in range(0, len(remaining), batch_size):
            folds = OneVsRest(level, remaining[first : first + batch_size])
            for params in dict.fromkeys([linear, best]):
                self._record_scores(folds, params)
        return [self._get_result(linear), self._get_result(best)]

    def _is_refinement_safe(self, params: Hyperparameters, refined: Hyperparameters) -> bool:
        if measure_elongation(self._level, self._folds.solve(params)) > _MAX_ELONGATION:
            return False
        error, refined_error = (1 - self._compute_mean_ap(item) for item in (params, refined))
        return refined_error < _MAX_REFINED_ERROR * error + 1 - _PERFECT_SCORE

    def _search_saliency(self, linear: Hyperparameters) -> Hyperparameters:
        level, space, lams = self._level, self._level.space, self._level.space.lam
        if level.excluded is not None:  # dense saliency cannot be confined to a mask
            lams = list(filter(level.is_peaked, lams)) or lams
        best = space.default._replace(C=linear.C, lam=lams[0], symmetric=linear.symmetric)
        if space.constraint == "none":
            best = self._search_coordinate(best, "lam", lams)
        elif len(lams) > 1:
            # Either end may be best. A few cells need a smaller C than their average does.
            small_c = min(linear.C, space.C[max(0, space.C.index(space.default.C) - 1)])
            lams = lams if level.is_peaked(lams[0]) else lams[1:]
            peaked = best._replace(C=small_c, lam=lams[max(0, len(lams) - 2)])
            peaked = self._search_coordinate(peaked, "lam", lams)
            best = peaked if best.lam in lams or self._is_better(peaked, best) else best
        if space.start is None and len(starts := level.list_starts(best)) > 1:
            starts += ["any"] if level.defect_detector > 1 else []
            candidate = max([best._replace(start=start) for start in starts], key=self._score)
            best = candidate if self._is_better(candidate, best) else best
        if self._score(best) > _PERFECT_SCORE:
            return best
        if best.lam != space.lam[0] or len(space.lam) == 1:  # or the linear SVM's C still suits
            best = self._search_coordinate(best, "C", space.C)
        return self._search_coordinate(best, "gamma", space.gamma)

    def _search_coordinate(
        self, start: Hyperparameters, name: str, values: Sequence[Any]
    ) -> Hyperparameters:
        """Step the field `name` along `values`, forwards or else backwards, while that helps."""
        best, index = start, values.index(getattr(start, name))
        self._score(start)
        for direction in (values[index + 1 :], values[:index][::-1]):
            for value in direction:
                if not self._is_better(candidate := best._replace(**{name: value}), best):
                    break
                best = candidate
            if best != start:
                break
        return best

    def _is_better(self, params: Hyperparameters, best: Hyperparameters) -> bool:
        return self._score(params) > self._score(best) + _MIN_GAIN

    def _score(self, params: Hyperparameters) -> float:
        self._record_candidate(params)
        _, peaks, scores = self._get_result(params)
        if not self._level.space.is_movable or params == params.linear:
            return compute_ranking_score(scores[:, self._classes], self._targets[:, self._classes])
        penalty = 0 if self._level.labels.background is None else peaks.penalty
        penalty += _AREA_PENALTY * math.log((1 + peaks.area) / self._level.store.cell_count**0.5)
        return self._compute_mean_ap(params) - penalty

    def _compute_mean_ap(self, params: Hyperparameters) -> float:
        self._record_candidate(params)
        precisions = compute_average_precision(self._get_result(params).scores, self._targets)
        return float(precisions[self._classes].nanmean())

    def _record_candidate(self, params: Hyperparameters) -> None:
        if params not in self._tables:
            self._record_scores(self._folds, params)
            if params != params.linear:
                self._on_candidate()

    def _record_scores(self, folds: OneVsRest, params: Hyperparameters) -> None:
        image_count, class_count = self._targets.shape
        table = self._tables.setdefault(params, torch.zeros(3, image_count, class_count + 1))
        table[..., folds.detectors] = folds.compute_scores(params)

    def _get_result(self, params: Hyperparameters) -> LevelResult:
        level = self._level
        scores, heights, areas = self._tables[params][..., level.detectors]
        classes = self._classes[(level.signs[self._classes] > 0) & level.space.is_movable]
        peaks = PeakStatistics.from_maps(
            heights[:, classes], areas[:, classes], self._targets[:, classes]
        )
        return LevelResult(params, peaks, scores * level.signs)


def select_level_weights(
    levels: list[Level], scores: Tensor, labels: TrainingLabels, has_defect_map: bool
) -> Tensor:
    """Return weights [L] that sum to 1 for out-of-fold `scores` [n, K, L].

    The last group's weight is never 0. If it is a defect map, the others are penalised: they may
    only recognise the batches that the normal images came from.
    """
    groups = list(dict.fromkeys(level.group for level in levels))
    mixing = torch.zeros(len(groups), len(levels))
    for index, level in enumerate(levels):
        mixing[groups.index(level.group), index] = level.weight
    group_scores, targets = scores @ mixing.T, labels.targets[labels.is_validated]

    def score_weights(weights: Tensor) -> float:
        penalty = (
            has_defect_map * _WHOLE_IMAGE_PENALTY * float(1 - weights[-1] / weights.sum()) ** 2
        )
        return compute_ranking_score(group_scores @ weights, targets) - penalty

    weights = torch.ones(len(groups))
    for index in 2 * list(range(len(groups) - 1)) if labels.can_validate else []:
        candidates = weights.repeat(len(_GROUP_WEIGHTS), 1)
        candidates[:, index] = torch.tensor(_GROUP_WEIGHTS)
        weights = max(candidates, key=score_weights)
    return weights / weights.sum() @ mixing
