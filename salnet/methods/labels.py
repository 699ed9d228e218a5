"""The training targets, and their cross-validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from salnet.data.splits.splitting import assign_folds

FOLD_COUNT = 3
_MIN_CLASS_SIZE = 2 * FOLD_COUNT  # of the median class; below it, cross-validation is mostly noise


@dataclass(frozen=True)
class TrainingLabels:
    """The labels of N images for K classes."""

    targets: Tensor  # [N, K]: +1 present, -1 absent, 0 ignored
    groups: Tensor  # [N]: equal for duplicates, and for images of one part or patient
    is_training: Tensor  # [N]: False for validation images, which only select hyperparameters
    fold_masks: Tensor  # [folds, N]: the images that each fold holds out
    is_scored_class: Tensor  # [K]: the classes with enough images to rank hyperparameters
    background: int | None = None  # the normal class

    @classmethod
    def from_targets(
        cls,
        targets: Tensor,
        groups: Sequence[object],
        seed: int,
        validation_count: int = 0,
        background: int | None = None,
    ) -> Self:
        """Assign grouped folds or, if the last `validation_count` rows exist, hold out those."""
        group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
        is_present = targets > 0
        is_training = torch.arange(len(targets)) < len(targets) - validation_count
        if validation_count:
            fold_masks, is_scored = ~is_training[None], is_present[~is_training].any(0)
        else:
            labels = [row.nonzero()[:, 0].tolist() for row in is_present]
            folds = torch.tensor(assign_folds(labels, groups, FOLD_COUNT, seed))
            fold_masks = folds == torch.arange(FOLD_COUNT)[:, None]
            is_scored = (fold_masks.float() @ is_present.float() > 0).all(0)
            sizes = is_present.sum(0)
            if background is not None and (sizes > 1).sum() > 1:  # ignore one-image kinds of defect
                sizes = sizes[sizes > 1]
            is_scored &= sizes.median() >= _MIN_CLASS_SIZE
        indices = torch.tensor([group_indices[group] for group in groups])
        return cls(targets, indices, is_training, fold_masks, is_scored, background)

    @property
    def can_validate(self) -> bool:
        """Whether out-of-fold scores suffice to select hyperparameters and fit probabilities."""
        return bool(self.is_scored_class.any())

    @cached_property
    def class_sizes(self) -> Tensor:
        """The number of training images in each class, [K]."""
        return (self.targets[self.is_training] > 0).sum(0).float()

    @cached_property
    def multilabel(self) -> bool:
        """Whether the classes are independent, rather than mutually exclusive."""
        return bool(((self.targets > 0).sum(1) != 1).any() or (self.targets == 0).any())

    @cached_property
    def is_normal(self) -> Tensor:
        """Which images are of the normal class or, if there is none, of no class: [N]."""
        if self.background is None:
            return (self.targets < 0).all(1)
        return self.targets[:, self.background] > 0

    @property
    def is_validated(self) -> Tensor:
        """Which images get an out-of-fold score, [N]."""
        return self.fold_masks.any(0)

    def compute_loss_weights(self, balance: bool) -> Tensor:
        """Return the weight of each loss term, [N, K]. `balance` favours small classes."""
        weights = self.targets.abs() * self.is_training[:, None]
        if not balance or self.multilabel:
            return weights
        sizes = self.class_sizes.clamp(min=1)
        return weights * (sizes.mean() / sizes).sqrt()[self.targets.argmax(1), None]
