"""Ranking metrics of `scores` [N, K] against `targets` [N, K]: +1 present, -1 absent, 0 ignored."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor


def compute_average_precision(scores: Tensor, targets: Tensor) -> Tensor:
    """Return scikit-learn's AP for all classes at once, [K]: NaN without positives or negatives."""
    negated_scores, order = scores.detach().cpu().T.neg().contiguous().sort()
    ranked_targets = targets.T.gather(1, order)
    is_positive = (ranked_targets > 0).double()
    last_tied = torch.searchsorted(negated_scores, negated_scores, right=True) - 1
    precision = is_positive.cumsum(1) / (ranked_targets != 0).cumsum(1).clamp(min=1)
    average = (precision.gather(1, last_tied) * is_positive).sum(1) / is_positive.sum(1)
    return average.where((ranked_targets < 0).any(1), math.nan)


class PeakStatistics(NamedTuple):
    """The quality of out-of-fold maps, measured without masks.

    A shortcut such as a batch's lighting can rank images well, but shows in every cell. Only a
    defect raises a peak above the rest of the map, and only in the defective images.
    """

    penalty: float  # mAP to subtract, because peaks rise as far without a class as with it
    area: float  # in cells above half a true peak's height: the lower quartile

    @classmethod
    def from_maps(cls, heights: Tensor, areas: Tensor, targets: Tensor) -> Self:
        """Summarize each map's peak above its mean, and that peak's area, both [N, K]."""
        ranking_error = (1 - compute_average_precision(heights, targets)).nanmean().nan_to_num(0)
        area = areas[targets > 0].quantile(0.25) if (targets > 0).any() else math.inf
        return cls(0.25 * float(ranking_error), float(area))


def compute_ranking_score(scores: Tensor, targets: Tensor) -> float:
    """Return mAP plus a small reward for class separation, which breaks ties."""
    masks = torch.stack([targets > 0, targets < 0]).float()
    means = (scores * masks).sum(1) / masks.sum(1)
    variances = ((scores - means[:, None]).square() * masks).sum(1) / masks.sum(1)
    separation = (means[0] - means[1]) / (variances.sum(0) + 1e-9).sqrt()
    reward = 0.003 * separation.clamp(0, 20).log1p()
    return float((compute_average_precision(scores, targets) + reward).nanmean())


def is_at_chance(scores: Tensor, targets: Tensor) -> bool:
    """Return whether the mean AUROC is under 0.85, and fails a Mann-Whitney test at p = 0.01."""
    excesses, variances = [], []
    for class_scores, class_targets in zip(scores.T.cpu(), targets.T, strict=True):
        positives = class_scores[class_targets > 0]
        negatives = class_scores[class_targets < 0].sort().values
        # The only image of a class was scored by a fit that had never seen that class.
        if len(positives) > 1 and (pair_count := len(positives) * len(negatives)):
            wins = torch.searchsorted(negatives, positives).sum()
            wins_and_ties = torch.searchsorted(negatives, positives, right=True).sum()
            excesses.append(float(wins + wins_and_ties) / (2 * pair_count) - 0.5)
            variances.append((len(positives) + len(negatives) + 1) / (12 * pair_count))
    # Exclusive classes have one degree of freedom fewer than their number.
    variance = sum(variances) * len(variances) / max(1, len(variances) - 1)
    return sum(excesses) < min(2.33 * math.sqrt(variance), 0.35 * len(excesses))
