"""NBNN's section of the report."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from salnet.data.dataset import Sample
from salnet.methods.explanation import Explanation
from salnet.methods.nbnn.explanation import FixationExplanation
from salnet.methods.rendering import apply_colormap, blend_heatmap, load_gray_photo, to_data_url
from salnet.model.classifier import Classifier

_EXAMPLE_COUNT, _THUMBNAIL_SIDE = 6, 176
_DARK_SALIENCY = 0.6  # relative to uniform; the colour scale spans 1 from here


def build_section(
    model: Classifier,
    samples: list[Sample],
    explain: Callable[[Sequence[Sample]], Explanation],
    figures: dict[str, Any],
) -> dict[str, object]:
    """Return the variables of nbnn.html.jinja, for the test `samples` and their `figures`."""
    samples = samples[:: max(1, len(samples) // _EXAMPLE_COUNT)][:_EXAMPLE_COUNT]
    explanation, examples = explain(samples), []
    assert isinstance(explanation, FixationExplanation)
    for index, sample in enumerate(samples):
        photo = load_gray_photo(sample.source, _THUMBNAIL_SIDE, explanation.pixel_scale)
        saliency = explanation.heatmap(index, kind="saliency", size=(photo.height, photo.width))
        overlay = blend_heatmap(photo, (saliency - _DARK_SALIENCY).clamp(0, 1))
        label = explanation.get_class_index(index, None)
        _draw_fixations(photo, explanation, index, label)
        examples.append((model.classes[label], to_data_url(overlay), to_data_url(photo)))
    filters_url = None
    if (filters := model.extractor.state_dict().get("source.filters")) is not None:
        scaled = 0.5 + 0.5 * filters / filters.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
        grid = make_grid(scaled, math.ceil(math.sqrt(4 * len(filters))), 1, pad_value=1)
        filters_url = to_data_url(to_pil_image(grid), "PNG")
    accuracies = [(count, level["accuracy"]) for count, level in figures["levels"].items()]
    curve = [(count, 100 * accuracy) for count, accuracy in accuracies if not math.isnan(accuracy)]
    return {"examples": examples, "filters": filters_url, "curve": curve}


def _draw_fixations(
    photo: Image.Image, explanation: FixationExplanation, index: int, label: int
) -> None:
    evidence, brightest = explanation.evidence(index, label), explanation.colour_range[label, 1]
    colors = apply_colormap(
        (len(evidence) * evidence / brightest.clamp(min=1e-6)).clamp(0, 1)[None]
    )
    draw = ImageDraw.Draw(photo)
    positions = explanation.roi.to_image_fractions(explanation.positions[index], photo.size[::-1])
    for fixation, (y, x) in enumerate(positions.tolist()):
        draw.circle((x * photo.width, y * photo.height), 3, colors.getpixel((fixation, 0)), "black")
