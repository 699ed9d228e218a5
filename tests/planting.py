"""Synthetic cells with planted evidence, and training on them through the `Method` contract."""

import math
from dataclasses import dataclass

import torch

import salnet
from salnet.features.cells import Cells, Level
from salnet.features.grid import Grid
from salnet.methods.labels import TrainingLabels
from salnet.methods.svm.latent_svm import encode_one_vs_rest
from salnet.methods.svm.method import SaliencyMethod
from salnet.utils.runtime import Runtime

CPU = torch.device("cpu")


def plant_classes(image_count, positions, strength, cell_count=16, feature_count=12):
    """Return noise [N, G, F] in which one cell among `positions` carries one of three labels."""
    cells, labels = (
        torch.randn(image_count, cell_count, feature_count),
        torch.arange(image_count) % 3,
    )
    indices = torch.tensor(positions)[torch.randint(len(positions), (image_count,))]
    cells[torch.arange(image_count), indices, labels] += strength
    return cells / math.sqrt(feature_count), labels


def plant_defects(class_sizes, strength, cell_count=64, feature_count=48):
    """Return cells, labels and the index of each image's defective cell. Class 0 has none."""
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    cells = torch.randn(len(labels), cell_count, feature_count)
    indices = torch.randint(cell_count, labels.shape)
    cells[torch.arange(len(labels)), indices, labels] += strength * (labels > 0)
    return cells, labels, indices


@dataclass
class TensorCells:
    """`TrainingCells` of one square level: like a backbone's map if `movable`, or else SIFT's."""

    features: torch.Tensor
    movable: bool = True
    mirror: object = None
    excluded: torch.Tensor | None = None
    key, fixed_grid = "", True

    @property
    def levels(self):
        _, cell_count, feature_count = self.features.shape
        options = {"standardize": self.movable, "movable": self.movable, "mirror": self.mirror}
        return [
            Level("map", Grid.from_count(math.isqrt(cell_count)), feature_count, "map", **options)
        ]

    def get_batch(self, rows=slice(None)):
        features = self.features[rows]
        count = len(features)
        return {"map": Cells(features, [self.levels[0].grid] * count, [(1, 1)] * count)}

    def read_rows(self, rows, description):
        return (self.get_batch([row]) for row in rows)

    def get_excluded_cells(self, level):
        return self.excluded


def build_labels(labels, background=None):
    targets = encode_one_vs_rest(labels, int(labels.max()) + 1)
    return TrainingLabels.from_targets(targets, range(len(labels)), 0, background=background)


@torch.no_grad()
def train_method(cells, labels, directory, background=None, checkpoints=None, **settings):
    """Return the head, the search result and the method."""
    method = SaliencyMethod(Runtime(CPU, directory, checkpoint_directory=checkpoints))
    labels = build_labels(labels, background)
    search = method.cross_validate(cells, labels, salnet.SaliencySettings(**settings))
    return method.fit(cells, labels, search.hyperparameters).requires_grad_(False), search, method
