"""The record that a production line acts on."""

from typing import Literal, NamedTuple

from torch import Tensor

from salnet.model.decision import Decision


class Verdict(NamedTuple):
    """The outcome for one image.

    Args:
        verdict: "invalid" if it is unlike all the training images; otherwise "fail" if `alarm` is
            above the threshold, or "pass".
        defect_class: the best defect class if it fails, or else None.
        alarm: the anomaly score.
        ood_score: above 1 if it is invalid. None if the model has no `ood_detector`.

    Example:
        >>> inspector = salnet.fit(images, labels, small_sift, "svm", background="flat")
        >>> black = torch.zeros(3, 48, 64, dtype=torch.uint8)
        >>> [item.verdict for item in inspector.predict_verdicts([*images[:2], black])]
        ['pass', 'fail', 'invalid']
    """

    verdict: Literal["pass", "fail", "invalid"]
    defect_class: str | None
    alarm: float
    ood_score: float | None


def build_verdicts(
    decision: Decision, classes: list[str], scores: Tensor, ood_scores: Tensor | None
) -> list[Verdict]:
    """Return the records of final `scores` [B, K] and `ood_scores` [B]. NaN never passes."""
    alarms, defects = decision.find_best_defects(scores)
    ood_values = [None] * len(scores) if ood_scores is None else ood_scores.tolist()
    threshold, verdicts = float(decision.threshold), []
    for alarm, defect, ood_score in zip(alarms.tolist(), defects.tolist(), ood_values, strict=True):
        if ood_score is not None and not ood_score <= 1:
            verdicts.append(Verdict("invalid", None, alarm, ood_score))
        elif alarm <= threshold:
            verdicts.append(Verdict("pass", None, alarm, ood_score))
        else:
            verdicts.append(Verdict("fail", classes[defect], alarm, ood_score))
    return verdicts
