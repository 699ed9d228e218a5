"""The settings of dense SIFT words."""

from typing import Annotated, Literal

from msgspec import Meta

from salnet.features.dense.pyramid import LevelChoice
from salnet.features.dense.sift import BinSizes, DenseSettings, MaxSide

MAX_CELLS = 1 << 20


class SiftSettings(DenseSettings, frozen=True, tag="sift"):
    """Dense SIFT words, in a spatial pyramid or a map. `DenseSettings` has the other keys.

    Args:
        max_side: larger images are downscaled to this. None starts with the pyramid at 400, and
            lets cross-validation try `cells` on large images.
        bin_sizes: None is 2, 3, 4, 5, 6, 8 and 10, or 2 and 4 with `cells`.
        cells: replace the pyramid with a map of about this many small cells at most, in the image's
            aspect ratio. It ignores `levels`, `overlap`, `mirror` and `whiten`, so changing any of
            those keeps the pyramid, as `max_side` does.
        words: the codebook size. With `mirror` and at least three bin sizes, an even size of 1,536
            or more is partitioned between three groups of bin sizes. "auto" is 1,536 where that is
            partitioned, 32 with `cells`, and otherwise 1,000.
        levels: the highest pyramid level, or a list. Level l has 2^(l-1) cells per side.
        whiten: compare words by angle after partial whitening, instead of by Euclidean distance.

    Example:
        >>> SiftSettings(words=200).step
        4
    """

    max_side: MaxSide | None = None  # type: ignore[assignment]
    bin_sizes: BinSizes | None = None  # type: ignore[assignment]
    cells: Annotated[int, Meta(ge=4, le=MAX_CELLS)] | None = None
    words: Annotated[int, Meta(ge=2, le=65536)] | Literal["auto"] = "auto"
    levels: LevelChoice = 3
    whiten: bool = True
