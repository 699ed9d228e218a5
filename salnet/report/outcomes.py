"""What a model does with labelled images at its threshold. Every count in a report is from here."""

from collections import Counter, defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.data.dataset import Sample, build_targets
from salnet.model.classifier import Classifier
from salnet.report.metrics import Metrics, compute_rate_interval, is_correct, predict_classes
from salnet.report.predictions import Row, build_labelled_rows


class Outcomes:
    """The results of `model` on N `samples`, from its final `scores` [N, K] and `ood_scores` [N].

    Attributes:
        verdicts: N records, or none if the model has no alarm.
        detected: bool [N, K]: the classes that are flagged or, without an alarm, predicted.
        alarm_targets: [N]: +1 if an image should be flagged, -1 if not, and otherwise 0.
    """

    def __init__(
        self,
        model: Classifier,
        samples: list[Sample],
        scores: Tensor,
        ood_scores: Tensor | None = None,
    ) -> None:
        self.model, self.samples, self.scores, self.ood_scores = model, samples, scores, ood_scores
        self.targets = build_targets(samples, len(model.classes))
        self.label_names = [sample.get_label_names(model.classes) for sample in samples]
        decision = model.decision
        if decision.has_alarm:
            self.verdicts = model.build_verdicts(scores, ood_scores)
            self.detected = decision.detect_classes(scores)
        else:
            self.verdicts = []
            self.detected = F.one_hot(predict_classes(scores, self.targets), scores.shape[1]).bool()
        self.alarm_targets = decision.get_alarm_targets(self.targets) * decision.has_alarm
        self.is_flagged = self.detected.any(1)
        self.is_invalid = (
            torch.zeros_like(self.is_flagged) if ood_scores is None else ood_scores > 1
        )

    def get_verdict(self, row: int) -> str:
        """Return "pass", "fail" or "invalid" for image `row`, or "" without an alarm."""
        return self.verdicts[row].verdict if self.verdicts else ""

    def get_detected_names(self, row: int) -> list[str]:
        """Return the names of image `row`'s `detected` classes. An invalid frame has none."""
        indices = [] if self.is_invalid[row] else self.detected[row].nonzero()[:, 0].tolist()
        return [self.model.classes[index] for index in indices]

    def build_rows(self) -> list[Row]:
        """Return the rows of predictions.csv."""
        return build_labelled_rows(self.model, self.samples, self.scores, self.ood_scores)

    def find_errors(self) -> dict[str, list[int]]:
        """Return the rows of each type of error, worst first. Only invalid frames are in two."""
        scores, present, decision = self.scores, self.targets > 0, self.model.decision
        rival_lead = scores.amax(1) - scores.where(present, -torch.inf).amax(1)
        if not decision.has_alarm:
            is_wrong = ~is_correct(scores, self.targets) & present.any(1)
            return {"Wrong class": _rank_rows(rival_lead, is_wrong)}
        alarms, should_flag = decision.alarm(scores), self.alarm_targets > 0
        is_disputed = decision.fill_background(self.detected != present, False) & (
            self.targets != 0
        )
        is_wrong = is_disputed.any(1) & should_flag & self.is_flagged & ~self.is_invalid
        return {
            "Misses": _rank_rows(-alarms, should_flag & ~self.is_flagged),
            "False alarms": _rank_rows(alarms, (self.alarm_targets < 0) & self.is_flagged),
            "Invalid frames": _rank_rows(alarms, self.is_invalid),
            "Wrong class": _rank_rows(rival_lead, is_wrong),
        }

    def summarize(self) -> Metrics:
        """Return the `confusion`, `by_kind` and `invalid_frames` entries of metrics.json."""
        confusion: dict[str, Counter[str]] = defaultdict(Counter)
        model, rows_by_kind = self.model, defaultdict(list)
        prefix = "fail: " if self.verdicts else ""
        for row, labels in enumerate(self.label_names):
            detected = self.get_detected_names(row)
            for label in labels or ["no class"]:
                # An image's other correct classes are no confusion.
                names = [name for name in detected if name == label or name not in labels]
                remainder = "fail, without this label" if detected else self.get_verdict(row)
                confusion[label].update([prefix + name for name in names] or [remainder])
                has_threshold = model.decision.multilabel and label in model.classes  # its own
                if self.alarm_targets[row] > 0 and label != model.background and not has_threshold:
                    rows_by_kind[label].append(row)
        by_kind = {kind: self._summarize_kind(kind, rows) for kind, rows in rows_by_kind.items()}
        ranking = sorted(by_kind, key=lambda kind: (by_kind[kind]["recall"], kind))
        return {
            "confusion": {label: dict(confusion[label]) for label in sorted(confusion)},
            "by_kind": {kind: by_kind[kind] for kind in ranking},
            "invalid_frames": [str(self.samples[i].path) for i in self.is_invalid.nonzero()[:, 0]],
        }

    def _summarize_kind(self, kind: str, rows: list[int]) -> Metrics:
        flags, groups = self.is_flagged[rows].tolist(), [self.samples[row].group for row in rows]
        low, high = compute_rate_interval(flags, groups)
        return {
            "images": len(rows),
            "parts": len(set(groups)),
            "missed": flags.count(False),
            "recall": sum(flags) / len(flags),
            "recall_low": low,
            "recall_high": high,
            "unseen": kind not in self.model.classes,
        }


def _rank_rows(severity: Tensor, is_selected: Tensor) -> list[int]:
    order = severity.argsort(descending=True, stable=True)
    return order[is_selected[order]].tolist()
