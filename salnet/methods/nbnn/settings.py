"""The `model.*` settings of NBNN."""

from typing import Annotated, Literal

import msgspec

from salnet.features.fixations.settings import WindowSettings
from salnet.methods.base import MethodSettings
from salnet.utils.settings import Config, Count, PositiveOrInfinite, Settings

# The defaults that depend on the kind of feature.
FEATURE_DEFAULTS: dict[str, dict[str, Config]] = {
    "ica": {"fixations": {"edges": 1.0, "colour": 0.35}, "search": {"temperature": 0.12}},
    # A backbone's cells have a global receptive field, so position and layout matter little.
    "backbone": {
        "fixations": {"count": 32, "sampling": "uniform", "window": 0.5, "grids": [1]},
        "search": {"alpha": 0.1},
        "features": {"size": 336, "layers": [1]},
    },
    "sift": {"features": {"step": 2, "bin_sizes": [4]}},
}


class SearchSettings(Settings, frozen=True):
    """The `model.search.*` settings.

    Args:
        method: "shortlist" lets an approximate index select classes; "exact" compares all.
        shortlist: the number of classes to select.
        visits: the number of inverted lists that a query reads.
        matches: a class's distance D is the mean over this many of its nearest images.
        alpha: the weight of position against appearance.
        dimensions: of a projection learned from the labels, or None for none.
        log: sum log D, as the paper does, rather than D.
        temperature: of a softmax of -D, by which each fixation votes. None sums D itself.
        hubs: penalise stored fixations that are near to other classes.
        balance: penalise large classes.
    """

    method: Literal["shortlist", "exact"] = "shortlist"
    shortlist: Annotated[int, msgspec.Meta(ge=2)] = 10
    visits: Count = 16
    matches: Annotated[int, msgspec.Meta(ge=1, le=8)] = 2
    alpha: Annotated[float, msgspec.Meta(ge=0, le=16)] = 2.0
    dimensions: Count | None = 200
    log: bool = False
    temperature: PositiveOrInfinite | None = None
    hubs: bool = True
    balance: bool = True


class NBNNSettings(MethodSettings, frozen=True, tag="nbnn"):
    """Naive Bayes nearest neighbour over fixations. Omitted keys take the features' defaults.

    Args:
        fixations: keys of `WindowSettings`.
        search: keys of `SearchSettings`.
        baseline: whether the command line also tests uniformly sampled fixations.

    Example:
        >>> settings = NBNNSettings(fixations={"count": 10, "grids": [2]}, search={"alpha": 0.5})
        >>> salnet.fit(images, labels, features="sift", model=settings).predict(images[:2])
        ['flat', 'tall']
    """

    fixations: Config = msgspec.field(default_factory=dict)
    search: Config = msgspec.field(default_factory=dict)
    baseline: bool = True


class ResolvedSettings(MethodSettings, frozen=True, tag="nbnn"):
    """`NBNNSettings` after validation, with every default filled in."""

    fixations: WindowSettings
    search: SearchSettings
    baseline: bool
