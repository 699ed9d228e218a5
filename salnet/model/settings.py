"""The `decision.*` settings."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import torch
from msgspec import Meta
from torch import Tensor

from salnet.methods.labels import TrainingLabels
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.settings import Positive, Settings, parse_settings, to_config

Rate = Annotated[float, Meta(gt=0, lt=1)]
BACKGROUND_REMEDY = "Name it in training: background= in Python, or dataset.background=NAME."


class DecisionSettings(Settings, frozen=True):
    """When to flag an image, and how common the classes are.

    Args:
        recall: the fraction of new defective images that should be flagged.
        false_alarm_rate: or else, the fraction of normal images that may be.
        prevalence: each class's frequency in use, by name; omitted ones divide the rest evenly.
            One number is that of all defects, and "training" takes the training images'. None is
            equal frequencies or, for multi-label data, "training".

    Example:
        >>> DecisionSettings(false_alarm_rate=0.01, prevalence={"crack": 0.02}).error_bound
        (-1, 0.01)
    """

    recall: Rate | None = None
    false_alarm_rate: Rate | None = None
    prevalence: dict[str, Positive] | Rate | Literal["training"] | None = None

    def __post_init__(self) -> None:
        if self.recall and self.false_alarm_rate:
            raise SalnetError("Give decision.recall or decision.false_alarm_rate, not both.")

    @classmethod
    def from_argument(cls, decision: "DecisionSettings | Mapping[str, object] | None") -> Self:
        """Return the validated settings that the `decision` argument of `salnet.fit` means."""
        if not isinstance(decision, DecisionSettings | Mapping | None):
            raise SalnetError("decision must be a DecisionSettings, or a dictionary of its keys.")
        return parse_settings(to_config(decision or {}, "decision"), cls, "decision")

    @property
    def error_bound(self) -> tuple[int, float]:
        """The target whose errors are bounded (+1 defective, -1 normal), and their rate, or 0."""
        return (1, 1 - self.recall) if self.recall else (-1, self.false_alarm_rate or 0)

    def validate(self, classes: list[str], labels: TrainingLabels, is_one_class: bool) -> None:
        """Raise `SalnetError`, before training, if `labels` cannot support these settings."""
        key = "decision.recall" if self.recall else "decision.false_alarm_rate"
        if self.recall and is_one_class:
            raise SalnetError(
                f"{key} needs defective training images, and this model learns from good ones "
                "alone. Set decision.false_alarm_rate."
            )
        if self.error_bound[1] and not labels.multilabel and labels.background is None:
            raise SalnetError(f"{key} needs a normal class. {BACKGROUND_REMEDY}")
        if self.prevalence is not None and (is_one_class or not labels.can_validate):
            raise SalnetError(
                "decision.prevalence needs probabilities, which take a model that learns from "
                "two or more classes, with 6 training images in each."
            )
        self.compute_log_prior(classes, labels)

    def compute_log_prior(self, classes: list[str], labels: TrainingLabels) -> Tensor:
        """Return what `prevalence` adds to the logits of the K `classes`, [K]."""
        prevalence, background = self.prevalence, labels.background
        observed = (labels.class_sizes.double() + 0.5) / (labels.is_training.sum() + 1)
        if prevalence is None:
            return torch.zeros(len(classes))
        if isinstance(prevalence, str):
            by_name = dict(zip(classes, observed.tolist(), strict=True))
        elif isinstance(prevalence, dict):
            by_name = prevalence
        elif labels.multilabel:
            by_name = {name: prevalence for k, name in enumerate(classes) if k != background}
        elif background is None:
            raise SalnetError(f"decision.prevalence needs a normal class. {BACKGROUND_REMEDY}")
        else:
            by_name = {classes[background]: 1 - prevalence}
        if unknown := format_list(name for name in by_name if name not in classes):
            raise SalnetError(
                f"decision.prevalence: {unknown} is not among {format_list(classes)}."
            )
        rates = observed.new_tensor([by_name.get(name, math.nan) for name in classes])
        if labels.multilabel:
            logits = observed.where(rates.isnan(), rates).logit() - observed.logit()
        else:
            logits = rates.where(~rates.isnan(), (1 - rates.nansum()) / rates.isnan().sum()).log()
            logits -= logits.mean()
        if not logits.isfinite().all():
            raise SalnetError("decision.prevalence must stay below 1, to leave some for the rest.")
        return logits.float()
