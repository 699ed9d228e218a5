"""Each cell's distance to the memory bank and to the layout, pooled by saliency."""

from collections.abc import Iterator
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.features.cells import Cells, Level, Levels
from salnet.methods.anomaly.layout import Layout, compute_overlaps, pool_regions
from salnet.methods.base import Head
from salnet.methods.explanation import CellExplanation, LevelTerms
from salnet.methods.standardization import Standardizer
from salnet.methods.svm.saliency import compute_cell_evidence, compute_saliency
from salnet.neighbors.memory_bank import MemoryBank, compute_nearest_distances
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config

COLOR_CHANNELS = 2  # red less green, and their mean less blue


class AnomalyHead(Head):
    """Scores the finest level's cells against those of good images.

    `projection` maps a cell's color and features to a point. Its response a is its distance to
    the nearest of the `stored` points of `bank`, or its region's from `layout` if that is larger.
    The anomaly score is the maximum over the simplex of `s . a - lam |s - 1 / G|^2 - threshold`,
    and the normal class scores its negative. `capacity` is `AnomalySettings.bank`.
    """

    kind, is_one_class = "anomaly", True
    projection: Tensor  # [2 + F, d]
    bank: Tensor  # [stored, d]

    def __init__(
        self,
        levels: list[Level],
        class_count: int,
        dimensions: int,
        lam: float,
        capacity: int,
        stored: int = 0,
        has_layout: bool = False,
    ) -> None:
        super().__init__(class_count)
        self.level = max(levels, key=lambda level: level.grid.cell_count)
        if self.level.grid.cell_count < 2:
            raise SalnetError(
                "The anomaly model compares patches, but these features have one cell per image. "
                "Use backbone features, or more features.levels."
            )
        self.lam, self.capacity = lam, capacity
        self.standardiser = Standardizer(self.level.features)
        self.threshold = nn.Parameter(torch.tensor(0.0))
        self.projection = nn.Buffer(torch.zeros(COLOR_CHANNELS + self.level.features, dimensions))
        self.bank = nn.Buffer(torch.zeros(stored, dimensions))
        self.layout = Layout(dimensions) if has_layout else None

    @property
    def memory_bank(self) -> MemoryBank:
        """A view of the buffers."""
        return MemoryBank(self.projection, self.bank)

    @override
    def get_config(self) -> Config:
        stored, dimensions = self.bank.shape
        sizes = {"dimensions": dimensions, "capacity": self.capacity, "stored": stored}
        return {"lam": self.lam, "has_layout": self.layout is not None, **sizes}

    @override
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.lam, dtype=torch.float64)

    @override
    def set_extra_state(self, state: Tensor) -> None:
        self.lam = float(state)

    @override
    def forward(self, cells: Levels) -> Tensor:
        responses, padding = self._compute_responses(cells), cells[self.level.name].padding
        return _stack_classes(self.score_distances(responses, padding) - self.threshold)

    @override
    def explain(self, cells: Levels, classes: list[str]) -> CellExplanation:
        responses = self._compute_responses(cells)
        return self.explain_distances(responses, cells[self.level.name], classes)

    @override
    def add(self, cells: Iterator[Levels], labels: Tensor) -> None:
        if labels.any():
            raise SalnetError(
                "This model learns from good images alone, so it takes only its normal class. "
                "Train the saliency model to learn from defects too."
            )
        self.bank = self.memory_bank.add(map(self._add_to_layout, cells), self.capacity).points

    def standardize_cells(self, cells: Levels) -> Tensor:
        """Return the colors and standardized features [B, G, 2 + F] of the finest level."""
        level_cells = cells[self.level.name]
        features = self.standardiser.forward(level_cells.features.to(self.projection))
        if level_cells.thumbnails is None:
            return F.pad(features, (COLOR_CHANNELS, 0))
        red, green, blue = level_cells.thumbnails[:, :3].to(features).unbind(1)
        chroma = torch.stack([red - green, (red + green) / 2 - blue], 1)
        rows, columns = compute_overlaps(level_cells, red.shape[1]).to(features)[:, :, None]
        return torch.cat([(rows @ chroma * columns).sum(3).mT, features], 2)

    def project_cells(self, cells: Levels) -> Tensor:
        """Return the points [B, G, d] of the finest level of `cells`."""
        return self.memory_bank.project(self.standardize_cells(cells))

    def score_distances(self, distances: Tensor, padding: Tensor | None = None) -> Tensor:
        """Pool `distances` [B, G] to anomaly scores [B], without subtracting `threshold`."""
        padding = torch.zeros_like(distances, dtype=torch.bool) if padding is None else padding
        return self._pool_distances(distances, padding)[1].sum(1)

    def explain_distances(
        self, distances: Tensor, cells: Cells, classes: list[str]
    ) -> CellExplanation:
        """Return the explanation of the `distances` [B, G] of `cells`."""
        is_valid = ~cells.padding.to(distances.device)
        weights, evidence = self._pool_distances(distances, ~is_valid)
        saliency = (weights * is_valid.sum(1, keepdim=True))[:, None].expand(-1, 2, -1)
        generic = is_valid.to(weights)[:, None].expand(-1, 2, -1)
        response, evidence = _stack_classes(distances * is_valid), _stack_classes(evidence)
        terms = LevelTerms(cells.grids, 1.0, response, saliency, generic, evidence)
        bias = torch.stack([self.threshold, -self.threshold])
        scores = evidence.sum(2) + bias
        return CellExplanation(classes, scores, bias, cells.sizes, self.colour_range, [terms])

    def _add_to_layout(self, image: Levels) -> tuple[Tensor, Tensor]:
        """Update `layout`, and return the points of `image` as a batch for the memory bank."""
        points = self.project_cells(image)
        if self.layout is not None:
            self.layout.add(pool_regions(points, image[self.level.name]))
        return points[0], torch.tensor(-1)

    def _compute_responses(self, cells: Levels) -> Tensor:
        points = self.project_cells(cells)
        distances = compute_nearest_distances(points, self.bank)
        if self.layout is None:
            return distances
        return self.layout.raise_responses(distances, self.layout(points, cells[self.level.name]))

    def _pool_distances(self, distances: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        uniform = (~padding).to(distances) / (~padding).sum(1, keepdim=True)
        weights = compute_saliency(distances, uniform, self.lam, "simplex", 1, padding)
        return weights, compute_cell_evidence(distances, weights, uniform, self.lam)


def _stack_classes(anomaly_values: Tensor) -> Tensor:
    return torch.stack([-anomaly_values, anomaly_values], 1)
