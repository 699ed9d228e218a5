"""Training NBNN: storing the fixations of every training image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple, override

import torch
from msgspec import structs
from torch import Tensor

from salnet.features.fixations.settings import FixationSettings
from salnet.features.registry import expand_feature_config
from salnet.methods.base import Method, SearchResult, TrainingCells, Trial
from salnet.methods.explanation import compute_colour_range
from salnet.methods.labels import TrainingLabels
from salnet.methods.nbnn.explanation import render_evidence
from salnet.methods.nbnn.head import FixationHead
from salnet.methods.nbnn.metric import fit_metric
from salnet.methods.nbnn.settings import FEATURE_DEFAULTS, NBNNSettings, ResolvedSettings
from salnet.utils.devices import parallel_map
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config, parse_settings

_MAX_VALIDATED_IMAGES = 600
_BATCH_SIZE, _PEAK_MAP_SIZE = 32, (16, 16)
_SUMMARY_KEYS = ("count", "sampling", "window", "components")


class NBNNHyperparameters(NamedTuple):
    """The settings, and the colour range that cross-validation measures."""

    settings: ResolvedSettings
    colour_range: Tensor  # [K, 2]


class NBNNMethod(Method[ResolvedSettings, NBNNHyperparameters]):
    """Naive Bayes nearest neighbour over fixations."""

    settings_type, head_type = NBNNSettings, FixationHead
    _stored_settings: ResolvedSettings | None = None

    @classmethod
    @override
    def parse_settings(
        cls, model: Config, features: Config
    ) -> tuple[ResolvedSettings, FixationSettings]:
        requested = structs.asdict(parse_settings(model, NBNNSettings, "model"))
        defaults = FEATURE_DEFAULTS.get(str(features["kind"]), {})
        merged = {key: defaults.get(key, {}) | requested[key] for key in ("fixations", "search")}
        settings = parse_settings(requested | merged, ResolvedSettings, "model")
        windows, source = settings.fixations, defaults.get("features", {}) | features
        if features["kind"] == "ica" and "side" not in merged["fixations"]:
            ica_side = expand_feature_config(features)["side"]
            windows = structs.replace(windows, side=round(ica_side * max(1, *windows.scales)))
        fixations = FixationSettings(source, **structs.asdict(windows))
        return structs.replace(settings, fixations=windows), fixations

    @override
    def cross_validate(
        self, cells: TrainingCells, labels: TrainingLabels, settings: ResolvedSettings
    ) -> SearchResult[NBNNHyperparameters]:
        if labels.multilabel:
            raise SalnetError("The nbnn model needs one label per image. Use the saliency model.")
        is_validated = labels.fold_masks[0] & (labels.class_sizes[labels.targets.argmax(1)] > 2)
        is_validated &= is_validated.cumsum(0) <= _MAX_VALIDATED_IMAGES
        labels = replace(labels, fold_masks=is_validated[None])
        fixations = self._store_fixations(cells, labels, settings)
        is_scored = is_validated if labels.can_validate else torch.ones_like(is_validated)
        rows = is_scored.nonzero()[:_MAX_VALIDATED_IMAGES, 0]
        with self.runtime.time_stage("training"):
            scores, peaks = self._score_without_group(fixations, rows.tolist(), labels)
        summary = {key: getattr(settings.fixations, key) for key in _SUMMARY_KEYS}
        return SearchResult(
            NBNNHyperparameters(settings, compute_colour_range(peaks, labels.targets[rows])),
            labels,
            scores if labels.can_validate else None,
            summary={"nbnn": summary | structs.asdict(settings.search)},
        )

    @override
    def fit(
        self, cells: TrainingCells, labels: TrainingLabels, hyperparameters: NBNNHyperparameters
    ) -> FixationHead:
        if hyperparameters.settings != self._stored_settings:
            self._store_fixations(cells, labels, hyperparameters.settings)
        self._head.colour_range.copy_(hyperparameters.colour_range)
        return self._head

    @override
    def list_baselines(
        self, trial: Trial[ResolvedSettings, NBNNHyperparameters], settings: ResolvedSettings
    ) -> dict[str, Trial[ResolvedSettings, NBNNHyperparameters]]:
        if settings.fixations.sampling == "uniform":
            return {"baseline": trial}
        if not settings.baseline:
            return {}
        cells = trial.cells.build_variant({"sampling": "uniform"}, relearn=False)
        search = SearchResult(trial.search.hyperparameters, trial.search.labels)
        return {"baseline": Trial(NBNNMethod(self.runtime), cells, search)}

    def _store_fixations(
        self, cells: TrainingCells, labels: TrainingLabels, settings: ResolvedSettings
    ) -> Tensor:
        """Build the head, and return all fixations. Validated images fit no metric or penalty."""
        distributed, classes = self.runtime.distributed, labels.targets.argmax(1)
        with self.runtime.time_stage("training features"):
            images = cells.read_rows(distributed.shard(range(len(classes))), "Training images")
            fixations = distributed.all_gather_rows([item["fixations"].features for item in images])
        with self.runtime.time_stage("training"):
            is_probe, rows, mapper = ~labels.is_validated, labels.is_training, self._map_classes
            metric = fit_metric(fixations[is_probe], classes[is_probe], settings.search, mapper)
            search = structs.asdict(settings.search)
            head = FixationHead(cells.levels, labels.targets.shape[1], search, metric.shape[1])
            head.to(self.runtime.device).metric.copy_(metric)
            vectors = torch.cat(list(map(head.quantize_fixations, fixations.split(_BATCH_SIZE))))
            head.store_vectors(vectors[rows], classes[rows], is_probe[rows], mapper)
        self._head, self._stored_settings = head, settings
        return fixations

    def _map_classes(
        self, function: Callable[[int], Tensor], classes: Sequence[int]
    ) -> list[Tensor]:
        shard = self.runtime.distributed.shard(classes)
        results = self.runtime.track(parallel_map(function, shard), "Comparing classes", len(shard))
        return self.runtime.distributed.all_gather(list(results))

    def _score_without_group(
        self, fixations: Tensor, rows: list[int], labels: TrainingLabels
    ) -> tuple[Tensor, Tensor]:
        """Return the leave-one-group-out scores of `rows` and their maps' peaks, both [n, K]."""
        distributed, scores, peaks = self.runtime.distributed, [], []
        for batch in map(list, batched(distributed.shard(rows), _BATCH_SIZE)):
            excluded = labels.groups[batch, None] == labels.groups[labels.is_training]
            evidence = self._head.compute_evidence(fixations[batch], excluded).cpu()
            scores.append(evidence.sum(2))
            for terms, positions in zip(evidence, fixations[batch, :, -2:].float(), strict=True):
                peaks.append(render_evidence(terms, positions, _PEAK_MAP_SIZE).amax((1, 2))[None])
        return distributed.all_gather_rows(scores), distributed.all_gather_rows(peaks)
