"""The one path from images to records, for `salnet predict` and `salnet serve`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import cast

from PIL import Image
from torch import Tensor

from salnet.data.images.loading import Source
from salnet.features.cells import Levels, Size, collate_cells
from salnet.methods.explanation import Explanation
from salnet.model.classifier import Classifier
from salnet.report.drift import DriftMonitor
from salnet.report.overlays import overlay, render_verdict
from salnet.report.predictions import Row, build_prediction_rows, get_verdict
from salnet.utils.errors import ImageError

REJECTION: Row = {"verdict": "invalid", "flagged": True}  # accompanies an error, which is no pass


@dataclass(frozen=True)
class Prediction:
    """One image's results. The methods need an `explanation`."""

    source: Source
    size: Size
    row: Row
    scores: Tensor  # [K]
    threshold: float
    explanation: Explanation | None
    index: int  # of the image in `explanation`

    def render_overlay(self) -> Image.Image:
        """Draw the verdict or, without one, the predicted class's map."""
        assert self.explanation is not None
        if (verdict := get_verdict(self.row)) is None:
            return overlay(self.source, self.explanation, self.index)
        return render_verdict(self.source, self.explanation, self.index, verdict, self.threshold)

    def render_mask(self) -> Image.Image:
        """Return the mask at the image's size, with 255 inside it."""
        assert self.explanation is not None
        return Image.fromarray(self.explanation.mask(self.index).numpy()).convert("L")

    def find_regions(self) -> Iterator[tuple[int, list[int], float]]:
        """Yield each region's class, box (left, top, width, height) and score, unless invalid."""
        assert self.explanation is not None
        is_invalid = self.row.get("verdict") == "invalid"
        for label in [] if is_invalid else self.explanation.get_detected_classes(self.index):
            for *edges, score in self.explanation.regions(self.index, label).tolist():
                left, top, right, bottom = map(int, edges)
                yield label, [left, top, right - left, bottom - top], round(score, 6)


class Predictor:
    """Scores images with `model`, and monitors the last `drift_window` of them for drift."""

    def __init__(self, model: Classifier, drift_window: int, explains: bool, top: int = 1) -> None:
        self.model, self.explains, self.top = model, explains, min(top, len(model.classes))
        self.drift = DriftMonitor(model, drift_window)

    def predict(
        self, images: Sequence[Source | ImageError], low_latency: bool = False
    ) -> Iterator[list[Prediction | ImageError]]:
        """Yield batches of results, in order. With `low_latency`, a CPU yields each at once."""
        encoded = self.model.try_encode(item for item in images if not isinstance(item, ImageError))
        pairs = ((item, item if isinstance(item, ImageError) else next(encoded)) for item in images)
        is_unbatched = low_latency and self.model.device.type == "cpu"
        for batch in batched(pairs, 1) if is_unbatched else self.model.iterate_batches(pairs):
            readable = [(item, cells) for item, cells in batch if isinstance(cells, dict)]
            predictions = self._score_batch(cast(list[tuple[Source, Levels]], readable))
            yield [next(predictions) if isinstance(cells, dict) else cells for _, cells in batch]

    def _score_batch(self, pairs: list[tuple[Source, Levels]]) -> Iterator[Prediction]:
        model, (sources, images) = self.model, zip(*pairs, strict=True)
        cells = collate_cells(images, model.device)
        explanation = model.explain_cells(cells, sources) if self.explains else None
        scores = model.forward_head(cells) if explanation is None else explanation.scores
        rows = build_prediction_rows(model, scores, model.compute_ood_scores(cells), self.top)
        sizes, threshold = next(iter(cells.values())).sizes, float(model.decision.threshold)
        self.drift.add(cells, scores)
        for index, fields in enumerate(zip(sources, sizes, rows, scores, strict=True)):
            yield Prediction(*fields, threshold, explanation, index)
