"""The report's cards: an image with its result, its maps and its known mask."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from scipy import ndimage

from salnet.data.dataset import Sample
from salnet.data.images.bit_depth import PixelScale
from salnet.data.labels.mask_loading import load_mask
from salnet.methods.explanation import Explanation, stretch_map
from salnet.methods.rendering import apply_colormap, load_photo, to_data_url
from salnet.model.verdict import Verdict
from salnet.report.outcomes import Outcomes

MAX_SIDE = 640  # of a whole image; a longer one also gets a crop
_CROP_SIDE = 400  # at least, in the image's own pixels
_OUTLINE_COLOR = (0, 255, 102)


class Card(NamedTuple):
    """One image to show."""

    sample: Sample
    labels: tuple[str, ...]
    record: Verdict | None = None
    detected: Sequence[str] = ()
    map_classes: Sequence[str] = ()
    note: str = ""
    max_side: int = MAX_SIDE

    @classmethod
    def from_outcome(cls, outcomes: Outcomes, row: int, note: str = "") -> Self:
        """Describe image `row`, with maps of the classes on which it and its labels disagree."""
        model, labels = outcomes.model, outcomes.label_names[row]
        detected, verdict = outcomes.get_detected_names(row), outcomes.get_verdict(row)
        ranking = outcomes.scores[row].argsort(descending=True).tolist()
        names = [model.classes[index] for index in ranking if index != model.decision.background]
        missing = [name for name in names if name in labels and name not in detected]
        spurious = [name for name in names if name in detected and name not in labels]
        map_classes = missing[:1] + spurious[:1] or detected[:1] or names[:1]
        map_classes = [] if verdict == "invalid" else map_classes
        record = outcomes.verdicts[row] if verdict else None
        return cls(outcomes.samples[row], labels, record, detected, map_classes, note)


class View(NamedTuple):
    """A photo or a crop, with data URLs of the layers that the page stacks."""

    photo: str
    maps: dict[str, str]  # by class
    outline: str | None  # of the known mask
    size: tuple[int, int]  # width and height
    box: list[float]  # left, top, right and bottom, as fractions of the image


def render_views(
    card: Card, explanation: Explanation | None, scale: PixelScale | None
) -> list[View]:
    """Draw `card`, the only image in `explanation`, which is None if it has no `map_classes`."""
    photo = load_photo(card.sample.source, card.max_side, scale)
    photo.thumbnail((4 * card.max_side, 4 * card.max_side))  # a panorama keeps its short side
    if explanation is None:
        return [_encode_view(photo, {}, None, [0, 0, 1, 1])]
    size, maps = photo.size[::-1], {}
    for name in card.map_classes:  # on its class's scale, an undetected map would be dark
        if explanation.classes.index(name) in explanation.get_detected_classes(0):
            maps[name] = explanation.brightness(0, name, size)
        else:
            maps[name] = stretch_map(explanation.heatmap(0, name, size=size))
    images = {name: apply_colormap(values) for name, values in maps.items()}
    mask = None if (loaded := load_mask(card.sample)) is None else loaded.numpy()
    views = [_encode_view(photo, images, mask, [0, 0, 1, 1])]
    if max(full_size := explanation.sizes[0]) > MAX_SIDE == card.max_side:
        values = explanation.heatmap(0, card.map_classes[0], size=size)
        peak = (np.array(divmod(int(values.argmax()), photo.width)) + 0.5) / size * full_size
        points = peak[None] if mask is None else np.argwhere(mask)
        top, left, bottom, right = _enclose_points(points, np.array(full_size)).tolist()
        box = left, top, right, bottom
        crop = load_photo(card.sample.source, max(full_size), scale).crop(box)
        crop.thumbnail((MAX_SIDE, MAX_SIDE))
        fractions = box / np.tile(full_size[::-1], 2)
        extent = (fractions * np.tile(photo.size, 2)).tolist()
        images = {name: image.resize(crop.size, box=extent) for name, image in images.items()}
        mask = None if mask is None else mask[top:bottom, left:right]
        views.append(_encode_view(crop, images, mask, fractions.tolist()))
    return views


def _enclose_points(points: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return a square's top, left, bottom and right, around `points` [n, 2] and within `size`."""
    low, high = points.min(0), points.max(0) + 1
    sides = np.minimum(size, max(_CROP_SIDE, int(1.1 * (high - low).max())))
    corner = ((low + high - sides) / 2).clip(0, size - sides).astype(int)
    return np.concatenate([corner, corner + sides])


def _encode_view(
    photo: Image.Image, maps: dict[str, Image.Image], mask: np.ndarray | None, box: list[float]
) -> View:
    urls = {name: to_data_url(image.reduce(2)) for name, image in maps.items()}
    outline = None if mask is None else _encode_outline(mask, photo.size)
    return View(to_data_url(photo, quality=85), urls, outline, photo.size, box)


def _encode_outline(mask: np.ndarray, size: tuple[int, int]) -> str:
    """Draw a line just outside `mask`, so that it hides none of the defect."""
    inside = np.array(Image.fromarray(mask).convert("F").resize(size, Image.Resampling.BOX)) > 0
    width = 1 + min(size) // 200
    outer, inner = (ndimage.maximum_filter(inside, 2 * n * width + 1) for n in (2, 1))
    line = Image.fromarray((outer & ~inner).astype(np.uint8))
    line.putpalette([0, 0, 0, *_OUTLINE_COLOR])
    return to_data_url(line, "PNG", transparency=0)
