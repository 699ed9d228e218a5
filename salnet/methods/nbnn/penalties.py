"""Distance penalties for stored fixations, measured with probes from the other classes."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from salnet.utils.devices import has_fast_bfloat16

_HUB_PROBES, _SIZE_PROBES = 32_000, 2_000
_NEAREST_CLASSES = 3  # over which a fixation's distance to other classes is averaged
_SAME_CLASS_WEIGHT = 0.15  # of its distance to other images of its class
_BLOCK_ROWS, _BLOCK_SIZE = 256, 1 << 21

type ClassMapper = Callable[[Callable[[int], Tensor], Sequence[int]], Iterable[Tensor]]


def compute_hub_penalties(
    vectors: Tensor, labels: Tensor, is_probe: Tensor, map_classes: ClassMapper
) -> Tensor:
    """Return penalties [N, T] for hubs in `vectors` [N, T, F], probing with images `is_probe`."""
    class_count, fixation_count = int(labels.max()) + 1, vectors.shape[1]
    candidates = [
        vectors[(labels == label) & is_probe].transpose(0, 1).flatten(0, 1)
        for label in range(class_count)
    ]
    # Every class has equally many probes, or large classes would be nearer.
    probe_count = max(1, min(_HUB_PROBES // class_count, *map(len, candidates)))
    probes = _augment_points(torch.cat([item[:probe_count] for item in candidates]), is_left=True)
    chunks = probes.split(probe_count * max(1, _BLOCK_SIZE // (_BLOCK_ROWS * probe_count)))

    def compute_class_penalties(label: int) -> Tensor:
        points, means = _augment_points(vectors[labels == label].flatten(0, 1), is_left=False), []
        for block in points.split(_BLOCK_ROWS):
            by_class = torch.cat([_reduce_min(item @ block.T, probe_count) for item in chunks])
            by_class[label] = torch.inf
            nearest = by_class.topk(min(_NEAREST_CLASSES, class_count - 1), 0, largest=False)
            means.append(nearest.values.mean(0))
        to_others = torch.cat(means)
        probe_images = is_probe[labels == label].nonzero().repeat(fixation_count, 1)[:probe_count]
        point_images = torch.arange(len(points), device=points.device) // fixation_count
        to_same = probes[label * probe_count :][:probe_count] @ points.T
        to_same = to_same.masked_fill_(probe_images == point_images, torch.inf).amin(0).float()
        to_same = to_same.where(to_same.isfinite(), to_others)
        return -(to_others + _SAME_CLASS_WEIGHT * to_same).cpu()

    penalties = vectors.new_empty(vectors.shape[:2], dtype=torch.float32)
    for label, values in enumerate(map_classes(compute_class_penalties, range(class_count))):
        penalties[labels == label] = values.view(-1, fixation_count).to(penalties)
    return penalties


def compute_size_penalties(vectors: Tensor, labels: Tensor, match_count: int) -> Tensor:
    """Return penalties [N]: minus the distance to the largest class, cut to each class's size."""
    class_sizes, fixation_count = labels.bincount(), vectors.shape[1]
    in_largest = labels == class_sizes.argmax()
    others = vectors[~in_largest].flatten(0, 1)
    order = torch.randperm(len(others), generator=torch.Generator().manual_seed(0))
    probes, minima = _augment_points(others[order[:_SIZE_PROBES]], is_left=False), []
    for block in vectors[in_largest].split(max(1, _BLOCK_SIZE // (fixation_count * len(probes)))):
        points = _augment_points(block.flatten(0, 1), is_left=True)
        minima.append(_reduce_min(points @ probes.T, fixation_count))
    by_image, distances = torch.cat(minima), torch.zeros(len(class_sizes), device=labels.device)
    for size in class_sizes.unique().tolist():
        nearest = by_image.unfold(0, size, size).topk(min(match_count, size), largest=False)
        distances[class_sizes == size] = nearest.values.mean()
    return -distances[labels]


def _augment_points(points: Tensor, is_left: bool) -> Tensor:
    """Append two columns, so that a left point times a right one is their squared distance."""
    points = points.float()
    squares = points.square().sum(1, keepdim=True)
    ones = torch.ones_like(squares)
    augmented = torch.cat([-2 * points, squares, ones] if is_left else [points, ones, squares], 1)
    return augmented.bfloat16() if has_fast_bfloat16(points.device) else augmented


def _reduce_min(distances: Tensor, rows_per_group: int) -> Tensor:
    return torch.unflatten(distances, 0, (-1, rows_per_group)).amin(1).float()
