"""Test results: one model's on one split, and their summary over splits."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from salnet.data.dataset import Sample, build_targets
from salnet.features.cells import Levels, collate_cells
from salnet.methods.ranking import compute_average_precision
from salnet.model.classifier import Classifier
from salnet.report.decisions import average_decisions, summarize_decision
from salnet.report.localization import Localization, localize, summarize_localization
from salnet.report.metrics import Metrics, compute_class_accuracy, compute_summary_metrics


class ScoredImages(NamedTuple):
    """One model's results on N images."""

    partial: dict[str, Tensor]  # scores [N, K] by part of the head; the last is the whole model's
    ood_scores: Tensor | None  # [N]
    localizations: list[Localization]  # empty if no image has a box or a mask

    @property
    def scores(self) -> Tensor:
        """The whole model's scores, [N, K]."""
        return list(self.partial.values())[-1]

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`."""
        names = batches[0].partial
        partial = {name: torch.cat([batch.partial[name] for batch in batches]) for name in names}
        ood_scores = [batch.ood_scores for batch in batches if batch.ood_scores is not None]
        localizations = [image for batch in batches for image in batch.localizations]
        return cls(partial, torch.cat(ood_scores) if ood_scores else None, localizations)


@torch.no_grad()
def score_samples(
    models: Sequence[Classifier], samples: Sequence[Sample], images: Iterable[Levels], masks: bool
) -> list[list[ScoredImages]]:
    """Score the cells `images` by model, then by batch. `masks`: whether any rank has a mask."""
    results: list[list[ScoredImages]] = [[] for _ in models]
    for batch in models[0].iterate_batches(zip(samples, images, strict=True)):
        batch_samples, batch_images = zip(*batch, strict=True)
        cells = collate_cells(batch_images, models[0].device)
        for model, batches in zip(models, results, strict=True):
            parts = model.head.compute_partial_scores(cells).items()
            partial = {name: model.finalize_scores(scores, cells).cpu() for name, scores in parts}
            ood_scores = model.compute_ood_scores(cells)
            batches.append(
                ScoredImages(partial, None if ood_scores is None else ood_scores.cpu(), [])
            )
            if masks or any(sample.boxes for sample in batch_samples):
                explanation = model.explain_cells(cells, [item.source for item in batch_samples])
                for image, sample in enumerate(batch_samples):
                    batches[-1].localizations.append(localize(explanation, image, sample, masks))
    return results


class SplitResult(NamedTuple):
    """One model's results on one split."""

    scored: ScoredImages  # without localizations
    targets: Tensor
    metrics: dict[str, float]
    decision: Metrics  # {"decision": ...}, or empty without an alarm

    @classmethod
    def from_scores(cls, model: Classifier, scored: ScoredImages, samples: list[Sample]) -> Self:
        """Measure what `model` has `scored` against the labels of `samples`."""
        scores, targets = scored.scores, build_targets(samples, len(model.classes))
        metrics, decision = compute_summary_metrics(scores, targets), {}
        if model.decision.has_alarm:
            truth, metrics["auroc"] = model.decision.get_alarm_targets(targets), math.nan
            if truth.min() < 0 < truth.max():
                metrics["auroc"] = roc_auc_score(truth[truth != 0], model.alarm(scores)[truth != 0])
            decision = summarize_decision(model, scores, targets, [item.group for item in samples])
        metrics |= summarize_localization(scored.localizations)
        return cls(
            scored._replace(localizations=[]), targets, metrics, decision and {"decision": decision}
        )


def summarize_splits(splits: Sequence[SplitResult], classes: list[str]) -> Metrics:
    """Return one model's section of metrics.json, from its `splits`."""
    pairs = [(split.scored.scores, split.targets) for split in splits]
    precision = torch.stack([compute_average_precision(*pair) for pair in pairs]).mean(0).tolist()
    accuracy = torch.stack([compute_class_accuracy(*pair) for pair in pairs]).mean(0).tolist()
    return {
        **_average_metrics([split.metrics for split in splits]),
        **average_decisions([split.decision for split in splits]),
        "splits": [split.metrics | split.decision for split in splits],
        "levels": {
            name: _average_metrics(
                [
                    compute_summary_metrics(item.scored.partial[name], item.targets)
                    for item in splits
                ]
            )
            for name in splits[0].scored.partial
            if all(name in split.scored.partial for split in splits)
        },
        "per_class": {
            name: {"ap": precision[k], "accuracy": accuracy[k]} for k, name in enumerate(classes)
        },
    }


def _average_metrics(splits: Sequence[dict[str, float]]) -> Metrics:
    means, spread = {}, {}
    for key in dict.fromkeys(key for split in splits for key in split):
        values = torch.tensor([split[key] for split in splits if key in split], dtype=torch.float64)
        means[key] = float(values.mean())
        spread[key] = float(values.std()) if len(values) > 1 else 0.0
    return {**means, "spread": spread}
