"""The training images' out-of-fold scores, and the label errors that they suggest."""

import math
from itertools import compress

import torch.nn.functional as F

from salnet.report.cards import Card
from salnet.report.outcomes import Outcomes
from salnet.report.predictions import Row, describe_sample, format_prediction_csv
from salnet.training.result import FitResult

_FILE_NAMES = ("validation.csv", "review.csv")
_UNUSUAL_COUNT = 8


def review_training(result: FitResult) -> tuple[dict[str, str], dict[str, list[Card]]]:
    """Return validation.csv and review.csv by name, and the report's lists of training images."""
    model, search, classes = result.model, result.search, result.model.classes
    excluded, defects = result.outliers, [name for name in classes if name != model.background][:1]
    cards = [Card(s, s.get_label_names(classes), None, defects, defects) for s in excluded]
    lists = {"excluded": cards}
    if search.oof_scores is None:
        return dict.fromkeys(_FILE_NAMES, "path,label\r\n"), lists
    samples = list(compress(result.cells.samples, search.labels.is_validated.tolist()))
    outcomes = Outcomes(model, samples, model.decision(search.oof_scores))
    rows, review, cards = outcomes.build_rows(), list[Row](), []
    for row, scores in zip(rows, outcomes.scores.tolist(), strict=True):
        row |= zip((f"score_of_{name}" for name in classes), scores, strict=True)
    for index, suggested, doubt in _rank_label_issues(outcomes, result):
        sample, names = samples[index], ";".join(classes[label] for label in suggested)
        review.append(describe_sample(sample, classes) | {"suggested": names, "doubt": doubt})
        if sample in excluded:
            continue
        if not model.head.is_one_class and doubt > 0.5:
            note = f"looks like {names or 'no class'}, doubt {doubt:.2f}"
            cards.append(Card.from_outcome(outcomes, index, note))
        elif model.head.is_one_class and len(cards) < _UNUSUAL_COUNT:
            # The model has stored this image, so its map would be empty.
            cards.append(Card.from_outcome(outcomes, index)._replace(map_classes=[]))
    if model.head.is_one_class or search.labels.can_validate:
        lists["unusual" if model.head.is_one_class else "doubtful"] = cards
    rows.sort(key=lambda row: str(row["path"]))
    texts = format_prediction_csv(rows), format_prediction_csv(review)
    return dict(zip(_FILE_NAMES, texts, strict=True)), lists


def _rank_label_issues(outcomes: Outcomes, result: FitResult) -> list[tuple[int, list[int], float]]:
    """Return each row, its suggested classes, and the probability that its label is wrong."""
    labels, decision, targets = result.search.labels, result.model.decision, outcomes.targets
    logits = float(decision.slope.nan_to_num(1)) * outcomes.scores + float(decision.intercept)
    if not decision.slope.isnan():  # these images have the prevalence of training, not that of use
        logits += labels.class_sizes.clamp(min=1).log() * (not decision.multilabel)
        logits -= decision.prior.cpu()
    if decision.multilabel:
        doubts = (-targets * logits).where(targets != 0, -math.inf).amax(1)
        suggested = (logits > 0) & (targets != 0)
    else:
        others = logits.where(targets < 0, -math.inf)
        doubts = others.logsumexp(1) - logits[targets > 0]
        suggested = F.one_hot(others.argmax(1), targets.shape[1])
    return [
        (row, suggested[row].nonzero()[:, 0].tolist(), float(doubts[row].sigmoid()))
        for row in doubts.argsort(descending=True, stable=True).tolist()
    ]
