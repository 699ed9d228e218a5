"""Finding defects among the images that are labelled good."""

import math

import torch
from torch import Tensor

from salnet.methods.anomaly.layout import pool_regions
from salnet.methods.anomaly.references import References, list_first_rows
from salnet.neighbors.memory_bank import MemoryBank, compute_nearest_distances

_MIN_GROUP_COUNT = 9  # fewer do not show how much good images vary
_REFERENCE_CELLS, _MAX_ROUNDS = 1024, 3
_MIN_SPREAD = 0.1  # of the median score
_MAX_SPREADS = 3  # about 1% of good images lie further above the median


def exclude_outliers(references: References, fraction: float) -> list[Tensor]:
    """Include in `references` all images but the outliers, which are at most about `fraction`.

    Suspects are scored without each other, and are included again if they then look normal.

    Returns:
        Every image's held-out responses [1, G].
    """
    groups = references.groups
    is_inlier = torch.ones(len(groups), dtype=torch.bool)
    if not fraction or len(groups.unique()) < _MIN_GROUP_COUNT:
        return references.cross_validate(is_inlier)
    max_count = min(math.ceil(fraction * len(groups)) + 1, (len(groups) - 6) // 4)
    peaks = _compare_with_majority(references)
    is_inlier[_standardize(peaks, max_count).amax(1).topk(max_count).indices] = False
    for round_index in range(_MAX_ROUNDS):
        responses = references.cross_validate(is_inlier)
        scores = torch.cat([references.head.score_distances(item) for item in responses])
        spreads, rows = _standardize(scores, max_count).topk(max_count)
        is_outlier = torch.zeros_like(is_inlier).index_put_((rows,), spreads > _MAX_SPREADS)
        is_inlier = ~is_outlier | is_inlier if round_index else ~is_outlier
        if is_inlier.equal(references.is_included):
            break
    return responses


def _compare_with_majority(references: References) -> Tensor:
    """Return each image's scores [N, 2] for its cells and for its regions.

    Similar defects hide each other from a nearest-neighbor search. So each cell and each region
    takes the median of its distances to single images of other groups.
    """
    head, cells, groups = references.head, references.cells, references.groups
    rows, name, by_group = list_first_rows(groups)[:_MIN_GROUP_COUNT], head.level.name, {}
    empty = MemoryBank(head.projection, head.projection[:0])
    for row, image in zip(rows, cells.read_rows(rows, "Training images"), strict=True):
        points = head.project_cells(image)
        bank = empty.add([(points[0], groups[row])], _REFERENCE_CELLS)
        by_group[int(groups[row])] = bank.points, pool_regions(points, image[name])
    shard, peaks = references.distributed.shard(range(len(groups))), []
    for row, image in zip(shard, cells.read_rows(shard, "Finding outliers"), strict=True):
        points = head.project_cells(image)
        others = [item for group, item in by_group.items() if group != groups[row]]
        banks, regions = zip(*others[: _MIN_GROUP_COUNT - 1], strict=True)
        distances = torch.stack([compute_nearest_distances(points, bank) for bank in banks])
        offsets = (pool_regions(points, image[name]) - torch.cat(regions)).norm(dim=2)
        score = head.score_distances(distances.median(0).values)
        peaks.append(torch.stack([score[0], offsets.median(0).values.max()])[None])
    return references.distributed.all_gather_rows(peaks)


def _standardize(scores: Tensor, max_count: int) -> Tensor:
    """Divide `scores` [N, ...] by their spread just below any outliers, since the tail is heavy."""
    median, high_score = scores.median(0).values, scores.topk(max_count + 3, 0).values[-1]
    return (scores - median) / (high_score - median).maximum(_MIN_SPREAD * median + 1e-3)
