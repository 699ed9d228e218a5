"""The `Decision` contract: scores in, probabilities and flags out, for every method alike."""

import math
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.model.settings import BACKGROUND_REMEDY, DecisionSettings
from salnet.utils.errors import SalnetError, format_list

_INVALID_MARGIN = 0.5  # above the threshold, of an invalid frame's alarm


class BinaryTask(NamedTuple):
    """One threshold, and the N images that it is applied to."""

    class_index: int | None  # None for the alarm
    threshold: Tensor
    values: Tensor  # [N]: an image is flagged if its value is above the threshold
    targets: Tensor  # [N]: +1 if it should be flagged, -1 if not, 0 if ignored


class Decision(nn.Module):
    """Calibrates a head's scores, and thresholds them. `fit_decision` fits one.

    Final scores are the head's plus `offsets`, and logits are `slope` * scores + `intercept`.
    The intercept goes to all classes if `multilabel`. Otherwise it is 0 after training, and
    `calibrate` may give one to the defect classes.

    Args:
        class_count: K.
        multilabel: whether the classes are independent, each with a threshold.
        background: the index of the normal class, if there is one.
        oof_count: N, the number of out-of-fold scores that are kept for `fit_thresholds`.
    """

    offsets: Tensor  # [K]: corrects for small classes, and includes `prior`
    prior: Tensor  # [K]: the logits that prevalence adds
    slope: Tensor  # NaN if training had too few images to calibrate
    intercept: Tensor
    thresholds: Tensor  # [1], of the alarm; if `multilabel`, [K], of the scores
    held_scores: Tensor  # [N, K]: final out-of-fold scores
    held_targets: Tensor  # [N, K]: +1 present, -1 absent, 0 ignored
    held_groups: Tensor  # [N]: equal for images of one part
    rates: Tensor  # [2]: the recall and the false-alarm rate that `thresholds` keep, or 0

    def __init__(
        self, class_count: int, multilabel: bool, background: int | None = None, oof_count: int = 0
    ) -> None:
        super().__init__()
        self.multilabel, self.background = multilabel, background
        self.register_buffer("offsets", torch.zeros(class_count))
        self.register_buffer("prior", torch.zeros(class_count))
        self.register_buffer("slope", torch.tensor(math.nan))
        self.register_buffer("intercept", torch.tensor(0.0))
        self.register_buffer("thresholds", torch.zeros(class_count if multilabel else 1))
        self.register_buffer("held_scores", torch.zeros(oof_count, class_count))
        self.register_buffer("held_targets", self.held_scores.to(torch.int8))
        self.register_buffer("held_groups", torch.arange(oof_count))
        self.register_buffer("rates", torch.zeros(2, dtype=torch.float64))

    @property
    def has_alarm(self) -> bool:
        """Whether images can be flagged, which takes a normal class or `multilabel`."""
        return self.multilabel or self.background is not None

    @property
    def threshold(self) -> Tensor:
        """The alarm's threshold. A multi-label alarm has each class's subtracted already."""
        return self.thresholds.new_zeros(()) if self.multilabel else self.thresholds[0]

    @property
    def settings(self) -> DecisionSettings:
        """The recall or false-alarm rate that `thresholds` were fitted to, if any."""
        recall, false_alarm_rate = (round(rate, 7) for rate in self.rates.tolist())  # as float32
        return DecisionSettings(recall or None, false_alarm_rate or None)

    def check_alarm(self) -> None:
        """Raise `SalnetError` unless `has_alarm`."""
        if not self.has_alarm:
            raise SalnetError(f"This model has no normal class, so no alarm. {BACKGROUND_REMEDY}")

    def forward(self, scores: Tensor) -> Tensor:
        """Return the final scores [B, K], which other methods take, of a head's `scores` [B, K]."""
        return scores + self.offsets.to(scores.device)

    def flag_invalid(self, scores: Tensor, is_invalid: Tensor) -> Tensor:
        """Raise the best defect in `scores` [B, K] above the threshold where `is_invalid` [B]."""
        alarm, best = self.find_best_defects(scores)
        shortfall = (self.threshold.relu() + _INVALID_MARGIN - alarm).relu() * is_invalid
        return scores.scatter_add(1, best[:, None], shortfall[:, None])

    def get_intercept_basis(self) -> Tensor:
        """Return [K]: 1 for the classes whose logits get `intercept`, and otherwise 0."""
        basis = torch.ones_like(self.offsets)
        return basis if self.multilabel else self.fill_background(basis, 0)

    def compute_probabilities(self, scores: Tensor) -> Tensor:
        """Apply the calibration or, if there is none, a slope of 1.

        Args:
            scores: final scores [B, K].

        Returns:
            Probabilities [B, K], which sum to 1 unless `multilabel`.
        """
        self._check_shape(scores)
        slope, intercept = self.slope.nan_to_num(1), self.intercept * self.get_intercept_basis()
        logits = slope.to(scores.device) * scores + intercept.to(scores.device)
        return logits.sigmoid() if self.multilabel else logits.softmax(-1)

    def alarm(self, scores: Tensor) -> Tensor:
        """Compute anomaly scores. It raises `SalnetError` unless `has_alarm`.

        Args:
            scores: final scores [B, K].

        Returns:
            [B]: the best defect's lead over the normal class or, if `multilabel`, its threshold.
        """
        return self.find_best_defects(scores)[0]

    def find_best_defects(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `alarm` [B] of `scores` [B, K], and the class [B] that it comes from."""
        self.check_alarm()
        alarm, indices = self.fill_background(self._compute_margins(scores), -math.inf).max(-1)
        return alarm, indices

    def flagged(self, scores: Tensor) -> Tensor:
        """Return whether the alarm of `scores` [B, K] is above `threshold` or NaN, bool [B]."""
        return ~(self.alarm(scores) <= self.threshold.to(scores.device))

    def detect_classes(self, scores: Tensor) -> Tensor:
        """Apply the thresholds.

        Args:
            scores: final scores [B, K].

        Returns:
            bool [B, K]: the classes that are flagged or, with no alarm, predicted.
        """
        margins = self.fill_background(self._compute_margins(scores), -math.inf)
        if self.multilabel:
            return margins > 0
        is_best = F.one_hot(margins.argmax(-1), len(self.offsets)).bool()
        return is_best & self.flagged(scores)[..., None] if self.has_alarm else is_best

    def compute_uncertainty(self, scores: Tensor) -> Tensor:
        """Return values [B] that rise from 0 to 1 as `scores` [B, K] near a decision boundary."""
        margins = self._compute_margins(scores)
        if self.multilabel:
            distances = self.fill_background(margins.abs(), math.inf).amin(-1)
        else:
            distances = -margins.topk(2).values.diff()[..., 0]
        return 2 * (-float(self.slope.nan_to_num(1)) * distances).sigmoid()

    def get_alarm_targets(self, targets: Tensor) -> Tensor:
        """Reduce `targets` [N, K] to [N]: +1 if an image should be flagged, -1 if not, else 0."""
        alarm_targets = self.fill_background(targets, -1).amax(-1)
        if self.background is None:
            return alarm_targets
        # An unseen kind of defect is ignored by every class but the normal one.
        return alarm_targets.where(alarm_targets != 0, -targets[..., self.background])

    def fill_background(self, values: Tensor, fill_value: float) -> Tensor:
        """Return `values` [..., K] with `fill_value` for the normal class, if there is one."""
        if self.background is None:
            return values
        indices = torch.arange(len(self.offsets), device=values.device)
        return values.masked_fill(indices == self.background, fill_value)

    def list_tasks(self, scores: Tensor, targets: Tensor) -> list[BinaryTask]:
        """Reduce labelled scores to one binary task for each threshold.

        Args:
            scores: [N, K].
            targets: [N, K].

        Returns:
            On the CPU: the alarm's task and then, if `multilabel`, each defect class's.
        """
        scores, targets, thresholds = scores.cpu(), targets.cpu(), self.thresholds.cpu()
        alarm, alarm_targets = self.alarm(scores), self.get_alarm_targets(targets)
        return [BinaryTask(None, self.threshold.cpu(), alarm, alarm_targets)] + [
            BinaryTask(index, thresholds[index], scores[:, index], targets[:, index])
            for index in range(len(self.offsets))
            if self.multilabel and index != self.background
        ]

    def set_logits(self, slope: float, intercept: float) -> None:
        """Calibrate an uncalibrated decision: apply `prior`, and put `thresholds` at even odds."""
        self.slope.fill_(slope)
        self.intercept.fill_(intercept)
        self.thresholds -= intercept / slope
        self.offsets += self.prior / slope

    def store_scores(self, scores: Tensor, targets: Tensor, groups: Tensor) -> None:
        """Keep held-out final `scores`, `targets` [N, K] and `groups` [N], if there is an alarm."""
        count = len(scores) if self.has_alarm else 0
        self.held_scores, self.held_targets = scores[:count].float(), targets[:count].to(torch.int8)
        self.held_groups = groups[:count].clone()

    def fit_thresholds(self, settings: DecisionSettings) -> None:
        """Set `thresholds` from the out-of-fold scores, so as to keep a rate on new parts.

        Args:
            settings: the recall or false-alarm rate. With neither, nothing changes.
        """
        sign, error_rate = settings.error_bound
        for index, _, values, targets in self._list_oof_tasks() if error_rate else []:
            if (targets == sign).any():
                bounded, others = -sign * values[targets == sign], -sign * values[targets == -sign]
                groups = self.held_groups.cpu()[targets == sign]
                threshold = _compute_conformal_threshold(bounded, groups, others, error_rate)
                self.thresholds[index or 0] = -sign * threshold
                self.rates.zero_()[int(sign < 0)] = settings.recall or error_rate

    def check_held_scores(self, settings: DecisionSettings) -> None:
        """Raise `SalnetError` if no held-out image can keep the rate in `settings`."""
        sign, _ = settings.error_bound
        if not any((task.targets == sign).any() for task in self._list_oof_tasks()):
            raise SalnetError(
                f"There are no held-out scores of {'defective' if sign > 0 else 'good'} images to "
                "keep that rate by. Calibrate the model on such images."
            )

    def warn_of_small_sample(self, classes: list[str]) -> None:
        """Warn if too few parts support the fitted rate. `classes` are the K names."""
        if warning := self.format_sample_warning(self.settings, classes):
            warnings.warn(warning, stacklevel=3)

    def format_sample_warning(self, settings: DecisionSettings, classes: list[str]) -> str:
        """Check that enough parts have held-out scores to keep a rate.

        Args:
            settings: the recall or false-alarm rate.
            classes: the K names.

        Returns:
            A warning with the number that the rate requires, or else "".
        """
        sign, error_rate = settings.error_bound
        if not error_rate:
            return ""
        required_count, shortages = math.ceil(1 / error_rate - 1 - 1e-9), []
        relation = "with" if (sign > 0) == self.multilabel else "outside"
        for task in self._list_oof_tasks():
            count = len(self.held_groups.cpu()[task.targets == sign].unique())
            if count < required_count:
                index = self.background if task.class_index is None else task.class_index
                shortages.append(f"{count} {relation} the class {classes[index or 0]}")
        warning = (
            f"Too few parts to promise a {'recall' if sign > 0 else 'false-alarm rate'} of "
            f"{settings.recall or error_rate:g}: it would take {required_count} with held-out "
            f"scores, and there are {format_list(shortages, 5)}. The threshold follows the worst "
            "of them, if any."
        )
        return warning if shortages else ""

    def add_classes(self, count: int) -> None:
        """Append `count` classes. Any new class invalidates the out-of-fold scores."""
        if count:
            self.offsets = F.pad(self.offsets, (0, count))
            self.prior = F.pad(self.prior, (0, count))
            no_scores = self.held_scores.new_zeros(0, len(self.offsets))
            self.store_scores(no_scores, no_scores, self.held_groups)

    def _list_oof_tasks(self) -> list[BinaryTask]:
        return self.list_tasks(self.held_scores, self.held_targets)[int(self.multilabel) :]

    def _compute_margins(self, scores: Tensor) -> Tensor:
        """Each class's lead over its threshold, or else over the normal class."""
        self._check_shape(scores)
        if self.multilabel:
            return scores - self.thresholds.to(scores.device)
        return scores if self.background is None else scores - scores[..., self.background, None]

    def _check_shape(self, scores: Tensor) -> None:
        if scores.shape[-1] != len(self.offsets):
            raise SalnetError(f"scores must be [B, {len(self.offsets)}], not {list(scores.shape)}.")


def _compute_conformal_threshold(
    scores: Tensor, groups: Tensor, other_scores: Tensor, error_rate: float
) -> float:
    """Return a value that, on average, at most `error_rate` of a new part's scores exceed.

    This is conformal risk control. Each of the n `groups` of `scores` has a weight of 1, and the
    weight above the value is at most `error_rate` (n + 1) - 1, or else 0. The value then moves
    halfway to the next of the other class's `other_scores`, which loses none of them.
    """
    _, indices, sizes = groups.unique(return_inverse=True, return_counts=True)
    scores, order = scores.sort(descending=True)
    weights_above = (1 / sizes.double())[indices[order]].cumsum(0)[:-1]
    bound = scores[(weights_above <= error_rate * (len(sizes) + 1) - 1 + 1e-9).sum()]
    higher = other_scores[other_scores > bound]
    midpoint = (bound + higher.min()) / 2 if len(higher) else bound
    return float(midpoint.maximum(bound.nextafter(torch.tensor(math.inf))))
