"""Predictions as rows of a CSV file."""

from collections.abc import Sequence

from torch import Tensor

from salnet.data.dataset import Sample, build_targets
from salnet.model.classifier import Classifier
from salnet.model.verdict import Verdict
from salnet.utils.files import format_csv

Row = dict[str, str | float | None]  # flags are bool


def get_rank_columns(rank: int) -> list[str]:
    """Return the columns of the class at `rank`, which counts from 1."""
    return [name + f"_{rank}" * (rank > 1) for name in ("predicted", "score", "probability")]


def get_verdict(row: Row) -> Verdict | None:
    """Return the verdict in `row`, or None if its model has no alarm."""
    return Verdict._make(map(row.get, Verdict._fields)) if "verdict" in row else None


def build_prediction_rows(
    model: Classifier, scores: Tensor, ood_scores: Tensor | None = None, top: int = 1
) -> list[Row]:
    """Return a row for each image, with the `top` best classes of final `scores` [N, K]."""
    ranking = scores.argsort(dim=1, descending=True, stable=True)[:, :top]
    return _build_rows(model, scores.cpu(), ood_scores, ranking)


def build_labelled_rows(
    model: Classifier, samples: list[Sample], scores: Tensor, ood_scores: Tensor | None = None
) -> list[Row]:
    """Return a row for each of N `samples`, with the class of `scores` that accuracy counts."""
    from salnet.report.metrics import predict_classes  # too slow an import for `salnet predict`

    best = predict_classes(scores.cpu(), build_targets(samples, len(model.classes)))
    pairs = zip(samples, _build_rows(model, scores.cpu(), ood_scores, best[:, None]), strict=True)
    return [describe_sample(sample, model.classes) | row for sample, row in pairs]


def describe_sample(sample: Sample, classes: list[str]) -> Row:
    """Return the `path`, any crop's `box`, and the `label` of `sample`."""
    box = {"box": " ".join(str(max(0, edge)) for edge in sample.crop)} if sample.crop else {}
    return {"path": str(sample.path), **box, "label": ";".join(sample.get_label_names(classes))}


def _build_rows(
    model: Classifier, scores: Tensor, ood_scores: Tensor | None, ranking: Tensor
) -> list[Row]:
    """The verdict comes first, since the best class of a flagged image may be the normal one."""
    classes, decision, calibrated = model.classes, model.decision, model.probabilities(scores)
    verdicts = model.build_verdicts(scores, ood_scores) if decision.has_alarm else []
    rows: list[Row] = [{} for _ in scores]
    for image, row in enumerate(rows):
        if verdicts:
            verdict, defect_class, alarm, ood_score = verdicts[image]
            row.update(verdict=verdict, defect_class=defect_class)
        probabilities = [None] * len(classes) if calibrated is None else calibrated[image].tolist()
        for rank, index in enumerate(ranking[image].tolist(), 1):
            values = classes[index], float(scores[image, index]), probabilities[index]
            row |= zip(get_rank_columns(rank), values, strict=True)
        if verdicts:
            row.update(alarm=alarm, flagged=verdict != "pass", ood_score=ood_score)
        row |= zip((f"probability_of_{name}" for name in classes), probabilities, strict=True)
        if decision.multilabel:
            flags = zip(classes, decision.detect_classes(scores[image]).tolist(), strict=True)
            row |= {f"flagged_as_{name}": flag for name, flag in flags if name != model.background}
    return rows


def format_prediction_csv(rows: Sequence[Row]) -> str:
    """Return `rows` as CSV, with the longest one's columns and then any others."""
    longest = max(rows, key=len, default={})
    header = list(dict.fromkeys(column for row in [longest, *rows] for column in row))
    return format_csv(header, ([row.get(column) for column in header] for row in rows))
