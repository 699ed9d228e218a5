"""The settings of fixations."""

from typing import Annotated, Literal

import msgspec

from salnet.features.base import FeatureSettings
from salnet.utils.settings import Config, Count, Settings

Sampling = Literal["sun", "inverse", "corners", "uniform"]
Weight = Annotated[float, msgspec.Meta(ge=0, le=100)]
Scale = Annotated[float, msgspec.Meta(ge=0.5, le=4)]


class WindowSettings(Settings, frozen=True, kw_only=True):
    """The `model.fixations.*` settings.

    Args:
        edges: the weight of the window on a map of SIFT words. The source's weight is 1.
        colour: likewise, on a map of colour words.
        side: resize the shorter side to this, and the longer to a multiple of an eighth of it,
            so that images batch together. None keeps their size.
        count: fixations per image.
        sampling: sun (the authors' saliency), inverse (1 / P(f)), corners or uniform.
        scales: enlargements of the image, between which the fixations are divided.
        window: its side, as a fraction of the feature map's shorter side.
        grids: cells per side of each pooling grid in a window.
        components: principal components per map. Colour has a third as many.
    """

    edges: Weight = 0.0
    colour: Weight = 0.0
    side: Annotated[int, msgspec.Meta(ge=32, le=4096)] | None = None
    count: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100
    sampling: Sampling = "sun"
    scales: Annotated[tuple[Scale, ...], msgspec.Meta(min_length=1)] = (1.0,)
    window: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.56
    grids: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] = (1, 2, 4)
    components: Annotated[int, msgspec.Meta(ge=2, le=2046)] = 300


class FixationSettings(
    WindowSettings, FeatureSettings, frozen=True, tag="fixations", tag_field="kind"
):
    """Windows on the feature map of `source`, which is of the kind ica, sift or backbone."""

    source: Config = msgspec.field(default_factory=lambda: {"kind": "ica"})
