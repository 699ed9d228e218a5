"""The `model.*` settings of the SVMs."""

import math
from typing import Annotated, Literal

import msgspec

from salnet.features.registry import expand_feature_config
from salnet.methods.base import MethodSettings
from salnet.methods.svm.saliency import Constraint, Loss
from salnet.utils.settings import Config, Count, Positive, PositiveOrInfinite, Settings

Start = Literal["all", "mean", "rarity", "any"]
_NON_EMPTY = msgspec.Meta(min_length=1)
FiniteValues = Positive | Annotated[list[Positive], _NON_EMPTY] | dict[str, Positive] | None
UnboundedValues = (
    PositiveOrInfinite
    | Annotated[list[PositiveOrInfinite], _NON_EMPTY]
    | dict[str, PositiveOrInfinite | None]  # metrics.json spells infinity as None
    | None
)


class SolverSettings(Settings, frozen=True):
    """The optimiser's settings.

    Args:
        name: "lbfgs", or the paper's "stochastic" steps.
        rounds: of the w block followed by the generic map's block.
        steps: in a w block.
        uniform_steps: the maximum number of L-BFGS steps for the linear SVM.
        tolerance: stop once five steps lower the objective by less than this fraction.

    Example:
        >>> SaliencySettings(solver=SolverSettings(rounds=8)).solver.steps
        15
    """

    name: Literal["lbfgs", "stochastic"] = "lbfgs"
    rounds: Count = 4
    steps: Count = 15
    uniform_steps: Count = 200
    tolerance: Positive = 1e-3


class Comparison(Settings, frozen=True):
    """The `features.*` and `model.*` keys in which a linear baseline differs from the model."""

    features: dict[str, object] = msgspec.field(default_factory=dict)
    model: dict[str, object] = msgspec.field(default_factory=dict)


class SaliencySettings(MethodSettings, frozen=True, tag="saliency"):
    """The saliency latent SVM. `SaliencyLatentSVM` states the objective.

    Args:
        C: a number, a list of candidates, a number for each level's name, or None to search.
        lam: likewise; infinity gives a linear SVM.
        gamma: likewise; infinity keeps the generic map uniform.
        shared_weights: one w for every cell. None: true for a backbone, otherwise false.
        constraint: "none" or "simplex". None: "simplex" for a backbone, otherwise "none".
        symmetric: weights that are invariant to a left-right flip. None: cross-validated.
        start: the initialisation near max pooling: "mean" (the linear SVM), "rarity" (the most
            novel cells), "any" (a detector of any defect) or "all" (the average of the results
            of the first two). None: cross-validated.
        refine: with a normal class and near max pooling, train a hidden layer on the model's own
            maps, which sharpens them. None: cross-validated.
        level_weights: the weight of each level's score, by its name. None: cross-validated.
        rarity: with a normal class, add an anomaly model's score, for unseen kinds of defect.
        loss: "squared_hinge" or "hinge".
        bias: whether each class has one.
        balance: weight and offset small classes, to equalise the classes' recall.
        solver: see `SolverSettings`.
        compare: more baselines for the command line's table, as in conf/experiment/paper.yaml.

    Example:
        >>> fitted = salnet.fit(images, labels, features=small_sift, model=SaliencySettings(lam=2))
    """

    C: FiniteValues = None
    lam: UnboundedValues = None
    gamma: UnboundedValues = None
    shared_weights: bool | None = None
    constraint: Constraint | None = None
    symmetric: bool | dict[str, bool] | None = None
    start: Start | dict[str, Start] | None = None
    refine: bool | dict[str, bool] | None = None
    level_weights: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e6)]] | None = None
    rarity: bool = True
    loss: Loss = "squared_hinge"
    bias: bool = True
    balance: bool = True
    solver: SolverSettings = SolverSettings()
    compare: dict[str, Comparison] = msgspec.field(default_factory=dict)

    @property
    def searched_keys(self) -> list[str]:
        """The keys that the search selects for each level."""
        saliency_keys = ["lam", "gamma", "refine"] if self.kind == "saliency" else []
        return ["C", *saliency_keys, "symmetric", "start", "level_weights"]

    @property
    def needs_fixed_grid(self) -> bool:
        """Whether every image must have the same cells."""
        gamma = list(self.gamma.values()) if isinstance(self.gamma, dict) else self.gamma
        learns_generic = set(gamma if isinstance(gamma, list) else [gamma]) - {None, math.inf}
        return self.shared_weights is False or self.constraint == "none" or bool(learns_generic)

    def adapt_features(self, features: Config) -> Config:
        """Return the `features.*` keys with the grid and the levels that these settings need."""
        names_pyramid_level = any(
            isinstance(value, dict) and any(name.isdigit() for name in value)
            for value in msgspec.structs.astuple(self)
        )
        if not features["kind"] or not (self.needs_fixed_grid or names_pyramid_level):
            return features
        config = expand_feature_config(features)
        if self.needs_fixed_grid and config.get("size", 0) is None:
            features = features | {"size": 336}
        if config.get("max_side", 0) is None and not config.get("cells"):
            features = features | {"max_side": 400}  # SIFT's finer scales have no pyramid
        return features


class SVMSettings(SaliencySettings, frozen=True, tag="svm"):
    """The SVM with uniform saliency. Args are those of `SaliencySettings`, less lam and gamma.

    Example:
        >>> fitted = salnet.fit(images, labels, features=small_sift, model=SVMSettings(C=1))
    """

    lam: None = None
    gamma: None = None
