"""What the settings mean for one level: its form of SVM, and the candidate hyperparameters."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from salnet.features.cells import Level
from salnet.methods.svm.objective import Hyperparameters, Mirror
from salnet.methods.svm.saliency import Constraint
from salnet.methods.svm.settings import FiniteValues, SaliencySettings, Start, UnboundedValues
from salnet.utils.errors import SalnetError

FLAT_LAM = 64  # times 1 / G: unconstrained saliency then barely changes the linear SVM


@dataclass(frozen=True)
class SearchSpace:
    """Ordered candidates. The search starts at `default`, which also serves without one."""

    shared: bool
    constraint: Constraint
    mirror: Mirror | None
    symmetric: list[bool]
    C: list[float]  # ascending
    lam: list[float]  # descending, from nearly uniform saliency
    gamma: list[float]  # descending
    start: Start | None
    refine: bool | None
    default: Hyperparameters

    @property
    def is_movable(self) -> bool:
        """Whether saliency can concentrate on a few cells, anywhere in the image."""
        return self.shared and self.constraint == "simplex" and self.lam != [math.inf]

    @classmethod
    def from_settings(
        cls, settings: SaliencySettings, level: Level, levels: list[Level], fixed_grid: bool
    ) -> Self:
        """Resolve `settings` for `level`, which is one of `levels`."""
        _check_level_names(settings, [other.name for other in levels])
        name, count = level.name, level.grid.cell_count
        shared = level.movable if settings.shared_weights is None else settings.shared_weights
        constraint = settings.constraint or ("simplex" if level.movable else "none")
        # A C that suits a map is G^2 times too small for the class token beside it.
        is_class_token = count == 1 and not level.mirror and any(other.movable for other in levels)
        requested = None if is_class_token and not isinstance(settings.C, dict) else settings.C
        squared_norm = count**2 if shared else count  # of an image, as the weights see it
        c_values, C = _resolve(requested, name, [4.0**n / squared_norm for n in range(-2, 6)], 3)
        if constraint == "simplex":
            lams, lam_index = np.geomspace(4 / count, 0.5 / count**2, 5).tolist(), 2
            gammas = [math.inf, 1 / count**3]
        else:
            lams, lam_index = [value / count for value in (FLAT_LAM, 8, 2, 0.5)], 0
            gammas = [value / count for value in (1000, 30, 3)]
        lams, lam = _resolve(settings.lam, name, lams, lam_index)
        gammas, gamma = _resolve(settings.gamma, name, gammas, 0)
        if count == 1 or settings.kind == "svm":  # one cell has no map to learn
            lams, lam, gammas, gamma = [math.inf], math.inf, [math.inf], math.inf
        if level.movable and not fixed_grid:
            if settings.needs_fixed_grid:
                raise SalnetError(
                    "shared_weights=False, constraint='none' and a finite gamma need the same "
                    "cells in every image."
                )
            gammas, gamma = [math.inf], math.inf
        mirror = level.mirror_cells if level.mirror else None
        symmetric = _get_level_value(settings.symmetric, name) if mirror else False
        symmetries = [False, True] if symmetric is None else [symmetric]
        start: Start | None = _get_level_value(settings.start, name)
        refine = _get_level_value(settings.refine, name)
        default = Hyperparameters(C, lam, gamma, symmetries[0], start or "all")
        return cls(
            shared, constraint, mirror, symmetries, c_values, lams, gammas, start, refine, default
        )


def _get_level_value[T](setting: T | dict[str, T] | None, level_name: str) -> T | None:
    return setting.get(level_name) if isinstance(setting, dict) else setting


def _resolve(
    setting: FiniteValues | UnboundedValues, level_name: str, defaults: list[float], index: int
) -> tuple[list[float], float]:
    """Return the candidates in the order of `defaults`, and the initial one."""
    if isinstance(setting, dict):
        setting = (setting[level_name] or math.inf) if level_name in setting else None
    if setting is None:
        return defaults, defaults[index]
    values = setting if isinstance(setting, list) else [setting]
    values = sorted(values, reverse=defaults[0] > defaults[-1])
    return values, values[(len(values) - 1) // 2]


def _check_level_names(settings: SaliencySettings, names: list[str]) -> None:
    for key in settings.searched_keys:
        setting = getattr(settings, key)
        if isinstance(setting, dict) and (unknown := setting.keys() - names):
            raise SalnetError(
                f"model.{key}: {min(unknown)!r} is not a level of these features, which have "
                f"{', '.join(names)}. With settings_from, give the earlier run's features= too."
            )
