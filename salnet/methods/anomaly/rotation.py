"""Rotated copies of the training images, which stand in for those that a small set lacks."""

import torch
from torch import Tensor

from salnet.features.cache import TrainingFeatures
from salnet.features.cells import Levels
from salnet.features.encoding import encode, raise_if_error
from salnet.methods.anomaly.head import AnomalyHead
from salnet.methods.anomaly.references import list_first_rows
from salnet.methods.base import TrainingCells
from salnet.neighbors.memory_bank import compute_nearest_distances
from salnet.utils.imports import isolate_imports

_MAX_COPIES, _MAX_COPIES_PER_IMAGE = 32, 7
_SMALL_ANGLES = (3.0, -3.0)  # degrees
_TEST_IMAGES = 6
_MAX_RATIO = 1.2  # of scores after and before a quarter turn, if parts turn freely


def build_rotated_copies(
    head: AnomalyHead, cells: TrainingCells, groups: Tensor
) -> dict[int, list[Levels]]:
    """Return copies of each group's first row: at any angle, unless parts share an orientation."""
    rows = list_first_rows(groups)
    count = min(_MAX_COPIES // len(rows), _MAX_COPIES_PER_IMAGE)
    if not count or not isinstance(cells, TrainingFeatures):
        return {}
    angles = [360 * (index + 1) / (count + 1) for index in range(count)]
    if len(rows) > 1 and _measure_rotation_effect(head, cells, rows[:_TEST_IMAGES]) > _MAX_RATIO:
        angles = list(_SMALL_ANGLES) if count > 1 else []
    return {row: _encode_rotated(cells, row, angles) for row in rows if angles}


def compare_with_copies(
    head: AnomalyHead, cells: TrainingCells, image_count: int, copies: list[Levels]
) -> list[Tensor]:
    """Return each image's distances [1, G] from `copies`, in place of held-out distances."""
    points = torch.cat([head.project_cells(copy)[0] for copy in copies])
    images = cells.read_rows(range(image_count), "Held-out scores")
    return [compute_nearest_distances(head.project_cells(image), points).cpu() for image in images]


def _measure_rotation_effect(head: AnomalyHead, cells: TrainingFeatures, rows: list[int]) -> float:
    """Return the factor by which a quarter turn raises the scores of `rows` against each other."""
    images = [head.project_cells(image)[0] for image in cells.read_rows(rows, "Training images")]
    totals = head.projection.new_zeros(2)
    for index, row in enumerate(rows):
        rotated = head.project_cells(_encode_rotated(cells, row, [90])[0])[0]
        others = torch.cat(images[:index] + images[index + 1 :])
        distances = compute_nearest_distances(torch.stack([rotated, images[index]]), others)
        totals += head.score_distances(distances)
    return float(totals[0] / totals[1].clamp(min=1e-6))


def _encode_rotated(cells: TrainingFeatures, row: int, angles: list[float]) -> list[Levels]:
    with isolate_imports():
        from kornia.geometry.transform import rotate

    image = cells.extractor.load_image(cells.samples[row].source)
    batch = image.pixels.cpu().float().expand(len(angles), -1, -1, -1)
    batch = rotate(batch, torch.tensor(angles).float(), padding_mode="reflection").round().byte()
    copies = [image._replace(pixels=pixels) for pixels in batch]
    return list(map(raise_if_error, encode(cells.extractor, copies)))
