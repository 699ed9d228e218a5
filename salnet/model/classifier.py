"""The `Classifier` contract: images in, scores and explanations out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor, nn

from salnet.data.dataset import Sample, get_fingerprints
from salnet.data.images.loading import Images, Source, to_sources
from salnet.data.inputs import build_dataset
from salnet.data.splits.duplicates import compute_signatures
from salnet.data.validation import add_fingerprints, check_images
from salnet.features.base import FeatureExtractor
from salnet.features.cells import Levels, collate_cells
from salnet.features.encoding import encode, encode_differentiably, raise_if_error
from salnet.methods.base import Head
from salnet.methods.explanation import Explanation
from salnet.methods.mask_postprocessing import MaskPostProcessor
from salnet.model.calibration import compute_state_checksum, fit_new_thresholds, refit_decision
from salnet.model.decision import Decision
from salnet.model.held_out import build_held_out_targets, exclude_training_parts, relabel_samples
from salnet.model.ood import ImageSummaries, OodDetector, record_summaries
from salnet.model.settings import DecisionSettings
from salnet.model.verdict import Verdict, build_verdicts
from salnet.utils.errors import ImageError, SalnetError
from salnet.utils.files import get_cache_directory
from salnet.utils.runtime import Runtime

STALE_CALIBRATION_MESSAGE = (
    "The model's weights have changed since it was calibrated, so it promises no rate. Run salnet "
    "calibrate, or model.calibrate, on labelled images that it has not been trained on."
)


class Classifier(nn.Module):
    """An extractor, a head and a decision. It starts frozen; `requires_grad_()` unfreezes it.

    `images` are always a [B, 1 or 3, H, W] tensor (uint8, or floats from 0 to 1), or a list of B
    tensors, arrays, PIL images or paths of any sizes. If they or the extractor's parameters
    require a gradient, they get one. Otherwise a faster path runs.

    Args:
        extractor: images to cells.
        head: cells to scores.
        decision: scores to probabilities and flags.
        classes: the K names, in the order of the scores.
        training_images: their signatures [N, 100], by which `salnet evaluate` recognizes them.
        mask_postprocessor: heatmaps to masks. None takes the default parameters.
        ood_detector: cells to out-of-distribution scores, if there is a normal class.

    Example:
        >>> model.classes, model(images[:3]).shape, model.predict(images[:2])
        (['flat', 'tall'], torch.Size([3, 2]), ['flat', 'tall'])
    """

    training_images: Tensor | None
    calibrated_checksums: Tensor  # [2]: of the extractor and the head that `decision` describes

    def __init__(
        self,
        extractor: FeatureExtractor,
        head: Head,
        decision: Decision,
        classes: Sequence[str],
        training_images: Tensor | None = None,
        mask_postprocessor: MaskPostProcessor | None = None,
        ood_detector: OodDetector | None = None,
    ) -> None:
        super().__init__()
        self.extractor, self.head, self.decision = extractor, head, decision
        self.classes = list(classes)
        self.mask_postprocessor = mask_postprocessor or MaskPostProcessor()
        self.ood_detector = ood_detector
        self.register_buffer("training_images", training_images)
        self.register_buffer("calibrated_checksums", torch.zeros(2, dtype=torch.int64))

    @property
    def device(self) -> torch.device:
        """The device of the model's tensors."""
        return self.decision.offsets.device

    @property
    def background(self) -> str | None:
        """The name of the normal class, if there is one."""
        return None if self.decision.background is None else self.classes[self.decision.background]

    @property
    def is_calibration_stale(self) -> bool:
        """Whether the weights have changed since training or `calibrate`."""
        return self.compute_checksums().tolist() != self.calibrated_checksums.tolist()

    def compute_checksums(self) -> Tensor:
        """Return the CRC-32 of the extractor's state and of the head's, [2]."""
        checksums = [compute_state_checksum(module) for module in (self.extractor, self.head)]
        return torch.tensor(checksums, device=self.device)

    def forward(self, images: Images) -> Tensor:
        """Compute `forward_head(forward_features(images))`, in bounded memory.

        Args:
            images: B images.

        Returns:
            Scores [B, K].
        """
        if torch.compiler.is_compiling() or self._needs_gradient(images := to_sources(images)):
            return self.forward_head(self.forward_features(images))
        return self.score_images(self.encode(images))

    def forward_features(self, images: Images) -> Levels:
        """Extract cells (patch features).

        Args:
            images: B images.

        Returns:
            Each level's `Cells`, by name: features [B, G, F], boxes [B, G, 4] and padding [B, G].
        """
        if torch.compiler.is_compiling() and isinstance(images, Tensor):
            return encode_differentiably(self.extractor, images)
        if not (sources := to_sources(images)):
            raise SalnetError("There are no images.")
        if self._needs_gradient(sources):
            return encode_differentiably(self.extractor, sources)
        return collate_cells(list(self.encode(sources)), self.device)

    def forward_head(self, cells: Levels) -> Tensor:
        """Score cells, without autocast, since the head is cheap and sums many terms.

        Args:
            cells: of B images, from `forward_features`.

        Returns:
            Scores [B, K].
        """
        names = [level.name for level in self.extractor.levels]
        if not isinstance(cells, dict) or list(cells) != names:
            raise SalnetError(f"cells must come from forward_features, with the levels {names}.")
        with torch.autocast(self.device.type, enabled=False):
            return self.finalize_scores(self.head(cells), cells)

    def finalize_scores(self, scores: Tensor, cells: Levels) -> Tensor:
        """Add the class offsets to the head's `scores` [B, K], and flag invalid `cells`."""
        scores, ood_scores = self.decision.forward(scores), self.compute_ood_scores(cells)
        return scores if ood_scores is None else self.decision.flag_invalid(scores, ood_scores > 1)

    def compute_ood_scores(self, cells: Levels) -> Tensor | None:
        """Return the `Verdict.ood_score` [B] of `cells`, or None without an `ood_detector`."""
        if self.ood_detector is None:
            return None
        # While the extractor trains, its features drift from the detector's references.
        is_tuning = torch.is_grad_enabled() and any(
            parameter.requires_grad for parameter in self.extractor.parameters()
        )
        with torch.autocast(self.device.type, enabled=False):
            return self.ood_detector.forward(cells, pixels_only=is_tuning)

    @torch.no_grad()
    def predict_verdicts(self, images: Images) -> list[Verdict]:
        """Inspect images. The model needs a normal class, or multi-label training data.

        Args:
            images: B images.

        Returns:
            A record for each.
        """
        verdicts = []
        for cells in self.collate_batches(self.encode(images)):
            scores, ood_scores = self.forward_head(cells), self.compute_ood_scores(cells)
            verdicts += self.build_verdicts(scores, ood_scores)
        return verdicts

    def build_verdicts(self, scores: Tensor, ood_scores: Tensor | None) -> list[Verdict]:
        """Return the records of final `scores` [B, K] and `ood_scores` [B]."""
        return build_verdicts(self.decision, self.classes, scores, ood_scores)

    @torch.no_grad()
    def predict(self, images: Images) -> list[str]:
        """Classify images.

        Args:
            images: B images.

        Returns:
            The name of each one's best class, whatever the threshold.
        """
        return [self.classes[index] for index in self(images).argmax(1).tolist()]

    def probabilities(self, scores: Tensor) -> Tensor | None:
        """Calibrate scores.

        Args:
            scores: [B, K].

        Returns:
            Probabilities [B, K], or None if training had too few images to fit them.
        """
        probabilities = self.decision.compute_probabilities(scores)
        return None if self.decision.slope.isnan() else probabilities

    def alarm(self, scores: Tensor) -> Tensor:
        """Compute anomaly scores.

        Args:
            scores: [B, K].

        Returns:
            [B]: the best defect's lead over the normal class or, if multi-label, its threshold.
        """
        return self.decision.alarm(scores)

    def flagged(self, scores: Tensor) -> Tensor:
        """Apply the threshold.

        Args:
            scores: [B, K].

        Returns:
            bool [B]: whether each `alarm` is above it, as an invalid frame's always is.
        """
        return self.decision.flagged(scores)

    def set_threshold(
        self,
        recall: float | None = None,
        false_alarm_rate: float | None = None,
        value: float | None = None,
    ) -> None:
        """Move the threshold or, in a multi-label model, every class's. Give one argument.

        Args:
            recall: to keep, by the held-out scores of training or of the last `calibrate`.
            false_alarm_rate: likewise. Either warns if too few parts have such scores, and raises
                if `is_calibration_stale`.
            value: the threshold itself.
        """
        self.decision.check_alarm()
        if [recall, false_alarm_rate, value].count(None) != 2:
            raise SalnetError("Give just one of recall, false_alarm_rate and value.")
        if value is not None:
            if not isinstance(value, Real) or not math.isfinite(value):
                raise SalnetError(f"value must be a finite number, not {value!r}.")
            self.decision.thresholds.fill_(value)
            self.decision.rates.zero_()
            return
        settings = DecisionSettings.from_argument(DecisionSettings(recall, false_alarm_rate))
        if self.is_calibration_stale:
            raise SalnetError(STALE_CALIBRATION_MESSAGE)
        self.decision.check_held_scores(settings)
        self.decision.fit_thresholds(settings)
        self.decision.warn_of_small_sample(self.classes)

    @torch.no_grad()
    def calibrate(
        self,
        images: object,
        labels: object,
        groups: Sequence[object] | None = None,
        recall: float | None = None,
        false_alarm_rate: float | None = None,
    ) -> None:
        """Refit the probabilities and the threshold on new parts. The weights stay.

        Args:
            images: N images, as for `salnet.fit`. Parts that were in its training set are ignored.
            labels: N of `classes`. Beside the normal class, another name is an unseen defect.
            groups: N names of parts. Repeated shots are found without them.
            recall: the fraction of new defective parts to flag.
            false_alarm_rate: or else, that of normal ones. With neither, the model's last rate is
                kept; failing that, the threshold is at even odds, or 5% for the anomaly model.
        """
        settings = DecisionSettings.from_argument(DecisionSettings(recall, false_alarm_rate))
        dataset = replace(build_dataset(images, labels, groups), roi=self.extractor.roi)
        dataset, _ = check_images(dataset, Runtime(self.device, get_cache_directory()))
        self.calibrate_samples(relabel_samples(dataset, self.classes, self.decision), settings)

    @torch.no_grad()
    def calibrate_samples(self, samples: list[Sample], settings: DecisionSettings) -> None:
        """Run `calibrate` on checked `samples`. One with no label is an unseen defect."""
        samples = exclude_training_parts(samples, self.training_images)
        summaries: list[ImageSummaries] = []
        images, levels = self.encode([sample.source for sample in samples]), self.extractor.levels
        images = record_summaries(images, levels, summaries)
        with torch.autocast(self.device.type, enabled=False):
            scores = torch.cat([self.head(cells) for cells in self.collate_batches(images)]).cpu()
        targets, groups = build_held_out_targets(samples, scores, self.decision)
        checksums = self.compute_checksums()
        is_changed = (checksums != self.calibrated_checksums).tolist()
        decision = refit_decision(self.decision, scores, targets, groups, any(is_changed))
        fit_new_thresholds(decision, settings, self.decision.settings, self.head.is_one_class)
        if self.background is not None and (self.ood_detector is None or is_changed[0]):
            references = ImageSummaries.concatenate(summaries)
            self.ood_detector = OodDetector.from_summaries(levels, references, groups)
        self.decision, self.calibrated_checksums = decision, checksums
        self.to(checksums.device)
        decision.warn_of_small_sample(self.classes)

    @torch.no_grad()
    def explain(self, images: Images) -> Explanation:
        """Score images, and localize the evidence.

        Args:
            images: B images.

        Returns:
            Their scores [B, K], with heatmaps, masks and regions for any class.
        """
        sources = to_sources(images)
        return self.explain_cells(self.forward_features(sources), sources)

    @torch.no_grad()
    def explain_cells(self, cells: Levels, images: Images | None = None) -> Explanation:
        """Return `explain` for `cells` from `forward_features`. Masks follow `images`' edges."""
        with torch.autocast(self.device.type, enabled=False):
            explanation = self.head.explain(cells, self.classes)
        scores = self.finalize_scores(explanation.scores, cells)
        return replace(
            explanation,
            scores=scores,
            bias=self.decision(explanation.bias),
            pixel_scale=self.extractor.pixel_scale,
            roi=self.extractor.roi,
            max_side=self.extractor.max_side,
            sources=None if images is None else to_sources(images),
            background=self.decision.background,
            detections=self.decision.detect_classes(scores),
            mask_postprocessor=self.mask_postprocessor,
        )

    @torch.no_grad()
    def add(self, images: Images, labels: Sequence[str]) -> None:
        """Store more images in an nbnn or anomaly model, without training.

        Args:
            images: N images.
            labels: N class names, old or new.
        """
        if isinstance(labels, str) or len(labels) != len(sources := to_sources(images)):
            raise SalnetError("labels must be a list with one class name for each image.")
        classes = list(dict.fromkeys([*self.classes, *map(str, labels)]))
        indices = torch.tensor([classes.index(str(label)) for label in labels])
        samples = add_fingerprints(list(map(Sample.from_source, sources)), self.extractor.roi)
        summaries: list[ImageSummaries] = []
        self.head.add(
            record_summaries(self.encode(sources), self.extractor.levels, summaries), indices
        )
        if self.ood_detector:
            self.ood_detector.add(ImageSummaries.concatenate(summaries))
        self.decision.add_classes(len(classes) - len(self.classes))
        self.classes = classes
        if self.training_images is not None:  # None: the file predates signatures
            signatures = compute_signatures(get_fingerprints(samples)).to(self.device)
            self.training_images = torch.cat([self.training_images, signatures])

    def encode(self, images: Images) -> Iterator[Levels]:
        """Yield the cells [1, G, F] of each of `images`, by the fast path."""
        return map(raise_if_error, self.try_encode(to_sources(images)))

    def try_encode(self, sources: Iterable[Source]) -> Iterator[Levels | ImageError]:
        """Yield as `encode` does, with the error for any of `sources` that cannot be read."""
        return encode(self.extractor, sources)

    def score_images(self, images: Iterable[Levels]) -> Tensor:
        """Return the scores [B, K] of B `images` from `encode`, computed in batches."""
        empty = self.decision.offsets.new_empty(0, len(self.classes))
        return torch.cat([empty, *map(self.forward_head, self.collate_batches(images))])

    def collate_batches(self, images: Iterable[Levels]) -> Iterator[Levels]:
        """Yield the cells [B, G, F] of `images` from `encode`, on the model's device."""
        return (collate_cells(batch, self.device) for batch in self.iterate_batches(images))

    def iterate_batches[Item](self, items: Iterable[Item]) -> Iterator[list[Item]]:
        """Batch `items`, each an image's cells or a tuple that ends in them, in bounded memory."""
        batch: list[Item] = []
        padded_size, capacity = 0, 1 << (26 if self.device.type == "cuda" else 22)  # in floats
        for item in items:
            image = item[-1] if isinstance(item, tuple) else item
            levels = image.values() if isinstance(image, dict) else []
            shapes = [cells.features.shape for cells in levels]
            size = sum(count * max(len(self.classes), depth) for _, count, depth in shapes)
            if batch and (len(batch) + 1) * max(padded_size, size) > capacity:
                yield batch
                batch, padded_size = [], 0
            batch.append(item)
            padded_size = max(padded_size, size)
        if batch:
            yield batch

    def _needs_gradient(self, sources: list[Source]) -> bool:
        inputs = [*sources, *self.extractor.parameters()] if sources else []
        return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
