"""Fitting a `Decision` to the scores of images that the weights have not seen."""

import math
import zlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet.methods.labels import TrainingLabels
from salnet.model.decision import Decision
from salnet.model.settings import DecisionSettings
from salnet.utils.errors import SalnetError
from salnet.utils.imports import isolate_imports

_MIN_CLASS_SIZE = 3  # of two classes, to refit probabilities
_ONE_CLASS_SETTINGS = DecisionSettings(false_alarm_rate=0.05)


def fit_decision(
    scores: Tensor | None, labels: TrainingLabels, with_offsets: bool, prior: Tensor | None = None
) -> Decision:
    """Calibrate a `Decision`, with its thresholds at even odds.

    Args:
        scores: a head's out-of-fold scores [n, K] of the images `labels.is_validated`.
        labels: the training labels.
        with_offsets: whether to correct for small classes, which score low on new images.
        prior: logits [K] to add. Without it, exclusive classes are equally likely.

    Returns:
        The decision, on the CPU. Without `scores`, it is uncalibrated.
    """
    decision = Decision(labels.targets.shape[1], labels.multilabel, labels.background)
    if scores is None:
        return decision
    targets, slope, intercept = labels.targets[labels.is_validated], math.nan, 0.0
    # The only image of a class was scored by a fit that had never seen that class.
    is_singleton = (targets > 0) & (labels.class_sizes <= int(labels.is_training.all()))
    if labels.multilabel:
        slope, intercept = _fit_multilabel_logits(scores, targets)
    elif len((truth := targets[~is_singleton.any(1)].argmax(1)).unique()) > 1:
        basis = labels.class_sizes.clamp(min=1) ** -0.25 * with_offsets
        basis = F.normalize(basis - basis.median(), math.inf, dim=0)
        if with_offsets and labels.background is not None and not basis.any():
            basis[labels.background] = 1  # it is scored by absence, so may be biased at any size
        slope, shift = _fit_logits(scores[~is_singleton.any(1)], basis, truth)
        limit = 4 * float(scores.std())  # or offsets would dominate uninformative scores
        decision.offsets += basis * min(max(shift / slope, -limit), limit)
    if labels.can_validate and not math.isnan(slope):
        decision.prior += 0 if prior is None else prior
        decision.set_logits(slope, intercept)
    if labels.multilabel:  # there, such an image would set its class's threshold
        targets = targets * ~decision.fill_background(is_singleton, False).any(1, keepdim=True)
    decision.store_scores(decision(scores), targets, labels.groups[labels.is_validated])
    return decision


def refit_decision(
    decision: Decision, scores: Tensor, targets: Tensor, groups: Tensor, is_stale: bool
) -> Decision:
    """Calibrate a copy of `decision` on new images, with its thresholds at even odds.

    Args:
        decision: the model's, whose class offsets and prevalence are kept.
        scores: the head's scores [N, K].
        targets: [N, K].
        groups: [N].
        is_stale: whether the old probabilities are void. If not, they serve for too few images.

    Returns:
        The new decision, on the CPU.
    """
    refitted = Decision(scores.shape[1], decision.multilabel, decision.background)
    refitted.prior += decision.prior.cpu()
    refitted.offsets += (decision.offsets - decision.prior / decision.slope.nan_to_num(1)).cpu()
    if not _can_fit_logits(targets, decision.multilabel):
        if not is_stale and not decision.slope.isnan():
            refitted.set_logits(float(decision.slope), float(decision.intercept))
    elif decision.multilabel:
        refitted.set_logits(*_fit_multilabel_logits(refitted(scores), targets))
    else:
        basis = refitted.get_intercept_basis()
        refitted.set_logits(*_fit_logits(refitted(scores), basis, targets.argmax(1)))
    refitted.store_scores(refitted(scores), targets, groups)
    return refitted


def fit_new_thresholds(
    decision: Decision, requested: DecisionSettings, previous: DecisionSettings, is_one_class: bool
) -> None:
    """Keep the `requested` rate or else the `previous` one, in a `refit_decision` result."""
    candidates = [requested, previous, *[_ONE_CLASS_SETTINGS] * is_one_class]
    if settings := next((item for item in candidates if item.error_bound[1]), None):
        decision.check_held_scores(settings)
        decision.fit_thresholds(settings)
    elif not _can_fit_logits(decision.held_targets, decision.multilabel) and decision.has_alarm:
        raise SalnetError(
            f"Probabilities need {_MIN_CLASS_SIZE} images in each of two classes. To set only the "
            "threshold, give a recall or a false-alarm rate."
        )


def compute_state_checksum(module: nn.Module) -> int:
    """Return a CRC-32 of the state of `module`, which is the same on any device."""
    checksum = 0
    for _, tensor in sorted(module.state_dict().items()):
        values = tensor.float() if tensor.is_floating_point() else tensor
        checksum = zlib.crc32(values.cpu().flatten().numpy().data, checksum)
    return checksum


def _can_fit_logits(targets: Tensor, multilabel: bool) -> bool:
    counts = torch.stack([targets > 0, targets < 0]).flatten(1) if multilabel else (targets > 0).T
    return int((counts.sum(1) >= _MIN_CLASS_SIZE).sum()) >= 2


def _fit_multilabel_logits(scores: Tensor, targets: Tensor) -> tuple[float, float]:
    """Each label is a choice between absent, whose logit is 0, and present."""
    pairs, truth = F.pad(scores[targets != 0][:, None], (1, 0)), targets[targets != 0].gt(0)
    return _fit_logits(pairs, torch.arange(2), truth.long(), balance=False)


def _fit_logits(
    scores: Tensor, basis: Tensor, truth: Tensor, balance: bool = True
) -> tuple[float, float]:
    """Return a > 0 and b such that softmax(a `scores` [n, K] + b `basis` [K]) predicts `truth` [n].

    The loss is mostly the Brier score: under the log loss alone a few outliers make the rest
    underconfident, but a little of it keeps a finite on separable scores.
    """
    with isolate_imports():
        from scipy.optimize import minimize

    smoothing, spread = 1 / (len(truth) + 2), float(scores.std().clamp(min=1e-9))  # Platt's targets
    targets = (1 - smoothing) * F.one_hot(truth, len(basis)).double() + smoothing / len(basis)
    scaled, basis = scores.double() / spread, basis.double()
    weights = truth.bincount()[truth].double() ** -int(balance)

    def compute_loss(parameters: list[float]) -> float:
        log_probabilities = (parameters[0] * scaled + parameters[1] * basis).log_softmax(1)
        losses = (log_probabilities.exp() - targets).square() - 0.1 * targets * log_probabilities
        return float(losses.sum(1) @ weights / weights.sum())

    slope, shift = minimize(compute_loss, [1, 0], bounds=[(1e-3, None), (None, None)]).x
    return float(slope) / spread, float(shift)
