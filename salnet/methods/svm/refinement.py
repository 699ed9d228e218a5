"""The second pass: a nonlinear cell scorer, trained on pseudo-masks from the model's own maps."""

from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.methods.mask_postprocessing import MaskPostProcessor
from salnet.methods.svm.level import TrainingLevel
from salnet.methods.svm.objective import Solution
from salnet.utils.imports import isolate_imports

_HIDDEN_SIZE, _ROUNDS = 32, 2
_STEPS, _BATCH_SIZE, _LEARNING_RATE = 200, 512, 3e-3
_MAX_IMAGES = 256  # each of normal and defective
_TOP_CELLS, _TOP_NORMAL_CELLS, _RANDOM_CELLS = 64, 20, 32  # sampled from an image
_MASK_RAMP = (0.45, 0.85)  # the fractions of a map's height at which a pseudo-mask is 0 and 1
_BLUR_RAMP = (0.4, 0.7)  # the fractions of a peak that survive a blur, for no blur and full blur
_NETWORK_WEIGHT, _LOGITS_PER_MARGIN = 0.6, 2  # in the mean with the linear response


class CellScorer(NamedTuple):
    """D detectors that are linear in `append_hidden(cells, hidden)`."""

    hidden: Tensor  # [H, F]
    solution: Solution  # with weights [D, 1, F + H]

    def compute_responses(self, cells: Tensor) -> Tensor:
        """Return [n, D] for `cells` [n, F]."""
        return append_hidden(cells.float(), self.hidden) @ self.solution.weight[:, 0].T


def append_hidden(cells: Tensor, hidden: Tensor) -> Tensor:
    """Append rectified projections on `hidden` [H, F] to `cells` [..., F]."""
    return torch.cat([cells, F.linear(cells, hidden).relu()], -1)


def refine_detectors(level: TrainingLevel, linear: Solution, is_training: Tensor) -> CellScorer:
    """Add a hidden layer to the `linear` solution for all of the level's D detectors.

    Args:
        level: with a normal class and exclusive classes.
        linear: was fitted to the images `is_training` [N].
        is_training: the images that may be read.

    Returns:
        The weighted mean of `linear` and the network, on the cells' device.
    """
    detectors, is_normal = level.detectors.unique(), level.labels.is_normal
    is_selected = torch.zeros_like(is_training)
    for is_member in (is_normal, ~is_normal):
        is_selected[(is_training & is_member).nonzero()[:_MAX_IMAGES]] = True
    linear = Solution._make(tensor.to(level.store.device) for tensor in linear)
    scorer = CellScorer(linear.weight.new_zeros(0, level.store.feature_count), linear)
    for _ in range(_ROUNDS):
        cells, masks, rows = _sample_cells(level, scorer, is_selected, detectors)
        targets = masks[:, None] * level.is_positive[rows][:, detectors]
        hidden, weight, bias = _train_network(cells.to(linear.bias), targets.to(linear.bias))
        weight = _NETWORK_WEIGHT / _LOGITS_PER_MARGIN / level.store.cell_count * weight[:, None]
        weight = torch.cat([(1 - _NETWORK_WEIGHT) * linear.weight, weight], 2)
        bias = linear.bias.lerp(bias / _LOGITS_PER_MARGIN, _NETWORK_WEIGHT)
        scorer = CellScorer(hidden, Solution(weight, linear.generic, bias))
    return scorer


def measure_elongation(level: TrainingLevel, linear: Solution) -> float:
    """Return the median length over width of the defects' evidence, above half of its height."""
    weight = linear.weight[level.detectors.unique().tolist().index(level.defect_detector), 0]
    ratios = []
    for row, cells in level.store.read_images():
        if not level.labels.is_normal[row]:
            response = (cells.float() @ weight.to(cells.device)).view(level.shapes[row]).cpu()
            positions = (response >= (response.max() + response.median()) / 2).nonzero().float()
            covariance = positions.T.cov(correction=0) + torch.eye(2) / 12  # a cell's own
            minor, major = torch.linalg.eigvalsh(covariance).tolist()
            ratios.append((major / minor) ** 0.5)
    return float(median(level.store.distributed.all_gather(ratios)))


def _sample_cells(
    level: TrainingLevel, scorer: CellScorer, is_selected: Tensor, detectors: Tensor
) -> list[Tensor]:
    """Return cells [m, F] of all ranks, their pseudo-mask values [m], and their rows [m]."""
    column, samples = detectors.tolist().index(level.defect_detector), []
    for row, cells in level.store.read_images():
        if not is_selected[row]:
            continue
        response = scorer.compute_responses(cells)[:, column].cpu()
        response = level.store.cell_count * (response - response.median())
        if level.excluded is not None and not level.labels.is_normal[row]:
            response = response.masked_fill(level.excluded[row, : len(cells)].cpu(), 0)
        heights = _normalize_heights(response.view(level.shapes[row])).flatten()
        count = _TOP_NORMAL_CELLS if level.labels.is_normal[row] else _TOP_CELLS
        top = heights.topk(min(count, len(cells) // 4 + 1)).indices.sort().values
        generator = torch.Generator().manual_seed(row)
        indices = torch.cat([top, torch.randperm(len(cells), generator=generator)[:_RANDOM_CELLS]])
        mask = _apply_ramp(heights[indices], *_MASK_RAMP)
        samples.append((cells[indices], mask, torch.full_like(indices, row)))
    gather = level.store.distributed.all_gather_rows
    return [gather([sample[part] for sample in samples]) for part in range(3)]


def _normalize_heights(response: Tensor) -> Tensor:
    """Scale a map [h, w] to a peak of 1. Blur fills in broad evidence, but would widen a point."""
    blurred = MaskPostProcessor(blur=1).blur_map(response, cell_size=1)
    surviving = blurred.max() / response.max().clamp(min=1e-6)
    response = response.lerp(blurred, _apply_ramp(surviving, *_BLUR_RAMP))
    return response / response.max().clamp(min=1e-6)


def _apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)


def _train_network(cells: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit logits to `targets` [m, D]. Return the layers' weights [H, F] and [D, H], and a bias."""
    generator, scale = torch.Generator().manual_seed(0), cells.shape[1] ** 0.5

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(cells)

    hidden = draw_normal(_HIDDEN_SIZE, cells.shape[1]) / (2 * scale)
    weight = draw_normal(targets.shape[1], _HIDDEN_SIZE) / (2 * _HIDDEN_SIZE**0.5)
    bias = targets.mean(0).logit(1e-3)
    # Noise as large as the features keeps the network from memorizing the masks' errors.
    noise = draw_normal(_BATCH_SIZE, cells.shape[1])
    with torch.enable_grad(), isolate_imports():
        optimizer = torch.optim.Adam([item.requires_grad_() for item in (hidden, weight, bias)])
        for step in range(_STEPS):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEPS)
            batch = torch.randint(len(cells), (_BATCH_SIZE,), generator=generator)
            activations = F.linear(noise.add(cells[batch], alpha=scale), hidden).relu()
            logits = F.linear(activations, weight, bias)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, targets[batch]).backward()
            optimizer.step()
    return scale * hidden.detach(), weight.detach(), bias.detach()
