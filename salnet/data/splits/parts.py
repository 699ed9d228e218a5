"""Detection of repeated shots of one part.

Similar keypoints propose candidates, which are aligned. A candidate shows the same part if it
predicts the image's fine detail after all that the less similar candidates predict is removed.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from salnet.data.splits.alignment import KEYPOINT_COUNT, align_details, describe_surface
from salnet.utils.devices import parallel_map
from salnet.utils.imports import isolate_imports
from salnet.utils.runtime import Runtime

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LEAF_SIZE = 4096  # descriptors that are compared exhaustively
_VOTE_COUNT = 8  # of each descriptor
# The last ranks show other parts, even if this one has many shots.
_CANDIDATE_RANKS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 14, 19, 28, 40, 50, 60])
_MIN_REFERENCE_COUNT = 3  # candidates that are taken to be other parts
_MAX_PART_FRACTION, _MAX_PART_SIZE_RANGE = 0.2, (3, 40)  # a larger cluster is a kind of part
# The threshold of the partial correlation rises with the correlation of the next candidate.
_THRESHOLD_RANGE, _THRESHOLD_SLOPE = (0.1, 0.52), 2
_MIN_Z_SCORE = 9  # of a correlation, so that a few shared marks are not enough
# Many loosely similar candidates are often a rare kind of part, and so need a higher z-score.
_MANY_SHOTS, _LOOSE_CORRELATION, _LOOSE_Z_SCORE = 5, 0.75, 15


def find_parts(previews: Sequence[bytes], runtime: Runtime) -> list[int]:
    """Return, for each of `previews`, the least index among the shots of its part."""
    with isolate_imports():
        from scipy.cluster.hierarchy import DisjointSet

    if (image_count := len(previews)) <= _MIN_REFERENCE_COUNT + 1:
        return list(range(image_count))
    surfaces = runtime.map_sharded(describe_surface, previews, "Describing parts")
    votes = _count_votes(np.vstack([item.descriptors for item in surfaces]))
    max_size = int(np.clip(_MAX_PART_FRACTION * image_count, *_MAX_PART_SIZE_RANGE))
    max_count = int((max_size - 1 > _CANDIDATE_RANKS).sum())  # of candidates that can be shots

    def match_image(index: int) -> list[tuple[float, int, int]]:
        ranking = _rank_images(votes, index)
        candidates = ranking[_CANDIDATE_RANKS[len(ranking) > _CANDIDATE_RANKS]]
        details = align_details(surfaces[index], [surfaces[other] for other in candidates])
        shots = _select_shots(details, max_count)
        return [(correlation, index, int(candidates[row])) for correlation, row in shots]

    matches = runtime.map_sharded(match_image, range(image_count), "Matching parts")
    parts = DisjointSet(range(image_count))
    # The best matches are joined first, and no chain of them grows beyond max_size.
    for _, first, second in sorted((match for row in matches for match in row), reverse=True):
        if parts.subset_size(first) + parts.subset_size(second) <= max_size:
            parts.merge(first, second)
    return [min(parts.subset(index)) for index in range(image_count)]


def _select_shots(details: np.ndarray, max_count: int) -> list[tuple[float, int]]:
    """Return the correlation and index of up to `max_count` of `details[1:]` that match row 0."""
    gram = (details @ details.T).astype(np.float64)
    order = np.argsort(-gram[0, 1:], kind="stable")
    correlations, ascending = gram[0, 1:][order], [*(order[::-1] + 1), 0]
    # The Cholesky factor's last row has the image's component along each candidate, orthogonal
    # to the less similar ones. The ridge allows for identical rows.
    regularized = gram[np.ix_(ascending, ascending)] + 1e-3 * np.eye(len(gram))
    components = np.linalg.cholesky(regularized)[-1, ::-1]
    partial_correlations = (components / np.sqrt(np.cumsum(components**2)))[1:]
    low, high = _THRESHOLD_RANGE
    thresholds = np.clip(low + _THRESHOLD_SLOPE * correlations[1:], low, high)
    z_scores = correlations / (np.linalg.norm(details[order + 1] * details[0], axis=1) + 1e-9)
    is_loose = (np.arange(len(order)) >= _MANY_SHOTS) & (correlations < _LOOSE_CORRELATION)
    is_significant = z_scores > np.where(is_loose, _LOOSE_Z_SCORE, _MIN_Z_SCORE)
    is_shot = (partial_correlations[:-1] > thresholds) & is_significant[:-1]
    # Shots of the part predict each other, so only the least similar of them must pass.
    passing = np.flatnonzero(is_shot[: min(max_count, len(order) - _MIN_REFERENCE_COUNT)])
    return [(gram[0, i + 1], i) for i in order[: passing.max(initial=-1) + 1]]


def _count_votes(descriptors: np.ndarray) -> "csr_array":
    """Return sparse, symmetric [N, N]: how many similar `descriptors` two images have."""
    with isolate_imports():
        from scipy.sparse import csr_array

    def search_leaf(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        leaf = torch.from_numpy(descriptors[rows]).float()
        distances, nearest = torch.cdist(leaf, leaf).topk(_VOTE_COUNT + 1, largest=False)
        weights = 1 - distances[:, :-1] / (distances[:, -1:] + 1e-6)
        return rows[nearest[:, :-1].numpy()] // KEYPOINT_COUNT, weights.numpy()

    shape, image_count = (len(descriptors), _VOTE_COUNT), len(descriptors) // KEYPOINT_COUNT
    images, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
    leaves = list(_split_leaves(descriptors, np.arange(len(descriptors))))
    for rows, result in zip(leaves, parallel_map(search_leaf, leaves), strict=True):
        images[rows], weights[rows] = result
    offsets = np.arange(0, images.size + 1, KEYPOINT_COUNT * _VOTE_COUNT, dtype=np.int32)
    votes = csr_array((weights.ravel(), images.ravel(), offsets), (image_count, image_count))
    return votes + votes.T


def _split_leaves(descriptors: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Halve `rows` along their principal axis, until each leaf is small enough."""
    if len(rows) <= _LEAF_SIZE:
        yield rows
        return
    _, axes = np.linalg.eigh(np.cov(descriptors[rows[:: len(rows) // _LEAF_SIZE]].T))
    order = np.argsort(descriptors[rows] @ axes[:, -1].astype(np.float32), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _split_leaves(descriptors, half)


def _rank_images(votes: "csr_array", index: int) -> np.ndarray:
    """Return the other images by descending `votes` from image `index`, and some without any."""
    row = slice(*votes.indptr[index : index + 2])
    voted = votes.indices[row][np.argsort(-votes.data[row], kind="stable")]
    others = np.setdiff1d(np.arange(min(votes.shape[0], _CANDIDATE_RANKS[-1] + 2)), voted)
    ranking = np.append(voted, others)
    return np.asarray(ranking[ranking != index])
