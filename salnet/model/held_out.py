"""The labelled images that calibrate a trained model."""

import warnings
from dataclasses import replace
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.data.dataset import Dataset, Sample, build_targets, find_class, get_fingerprints
from salnet.data.labels.names import is_normal_name
from salnet.data.splits.duplicates import match_signatures
from salnet.model.decision import Decision
from salnet.utils.errors import SalnetError, format_list


def relabel_samples(dataset: Dataset, classes: list[str], decision: Decision) -> list[Sample]:
    """Index the labels of `dataset` by a model's `classes`. An unseen kind of defect gets none."""
    indices = [find_class(name, classes) for name in dataset.classes]
    unknown = [name for name, index in zip(dataset.classes, indices, strict=True) if index is None]
    has_normal = decision.background is not None and decision.background in indices
    if unknown and (decision.multilabel or not has_normal or any(map(is_normal_name, unknown))):
        raise SalnetError(
            f"The label(s) {format_list(unknown)} are not among the model's classes: "
            f"{format_list(classes)}. Rename them. An unseen kind of defect needs a single-label "
            "model, and images of its normal class among these."
        )
    if not decision.multilabel and any(len(sample.labels) != 1 for sample in dataset.train):
        raise SalnetError("This model takes exactly one label for each image.")
    labels = [[indices[label] for label in sample.labels] for sample in dataset.train]
    return [
        replace(sample, labels=tuple(index for index in row if index is not None))
        for sample, row in zip(dataset.train, labels, strict=True)
    ]


def exclude_training_parts(samples: list[Sample], signatures: Tensor | None) -> list[Sample]:
    """Return the `samples` of parts with no image among a model's `signatures` [N, 100]."""
    if signatures is None:
        return samples
    is_match = match_signatures(signatures, get_fingerprints(samples))
    seen_groups = {sample.group for sample in compress(samples, is_match)}
    unseen = [sample for sample in samples if sample.group not in seen_groups]
    if not unseen:
        raise SalnetError(
            "The model was trained on all of these parts, so a rate that holds on them would not "
            "hold on new ones. Calibrate it on other images."
        )
    if count := len(samples) - len(unseen):
        warnings.warn(f"Ignored {count} image(s) of parts in the training set.", stacklevel=4)
    return unseen


def build_held_out_targets(
    samples: list[Sample], scores: Tensor, decision: Decision
) -> tuple[Tensor, Tensor]:
    """Return the targets [N, K] and group indices [N] of `samples`, whose `scores` are [N, K].

    A defect of an unseen kind counts as the defect class that it scores best.
    """
    targets, indices = build_targets(samples, scores.shape[1]), dict[str, int]()
    if not decision.multilabel:
        best_defects = decision.fill_background(scores, -torch.inf).argmax(1)
        truth = targets.argmax(1).where((targets > 0).any(1), best_defects)
        targets = 2.0 * F.one_hot(truth, scores.shape[1]) - 1
    groups = [indices.setdefault(sample.group, len(indices)) for sample in samples]
    return targets, torch.tensor(groups)
