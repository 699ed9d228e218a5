"""Late fusion of several kinds of feature. Each keeps its levels, and so its saliency."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import msgspec
from torch import Tensor, nn

from salnet.data.images.loading import compute_resized_size
from salnet.features.base import FeatureExtractor, FeatureSettings
from salnet.features.cells import Size
from salnet.features.grid import Grid
from salnet.features.registry import build_extractor
from salnet.features.resizing import downscale
from salnet.features.training_images import TrainingImages
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config


class FusionSettings(FeatureSettings, frozen=True, tag="fusion"):
    """Several kinds of feature, whose scores are weighted by cross-validation.

    Args:
        parts: each part's settings, as an object or a dict, by name. None omits a part.

    Example:
        >>> list(FusionSettings().parts)
        ['colour', 'layout', 'fisher']
    """

    parts: dict[str, dict[str, Any] | None] = msgspec.field(
        default_factory=lambda: {kind: {"kind": kind} for kind in ("colour", "layout", "fisher")}
    )


class Fusion(FeatureExtractor):
    """The levels of all the parts, in order."""

    def __init__(self, settings: FusionSettings) -> None:
        super().__init__()
        self.settings, self.levels = settings, []
        self._parts = {
            name: build_extractor(msgspec.to_builtins(config), f"features.parts.{name}")
            for name, config in settings.parts.items()
            if config is not None
        }
        if not self._parts:
            raise SalnetError("features.parts is empty. Give at least one kind of feature.")
        parts = self._parts.values()
        self.parts, self.max_side = nn.ModuleList(parts), max(part.max_side for part in parts)
        self.fixed_grid = all(part.fixed_grid for part in parts)
        self.supports_dynamic_size = all(part.supports_dynamic_size for part in parts)
        for name, part in self._parts.items():
            has_groups = len({level.group for level in part.levels}) > 1
            for level in part.levels:
                group = f"{name} {level.group}" if has_groups else name
                self.levels.append(replace(level, name=f"{name} {level.name}", group=group))

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        for part in self._parts.values():
            part.fit(images, seed)

    @override
    def forward(self, images: Sequence[Tensor] | Tensor) -> list[Tensor]:
        resized: dict[int, Sequence[Tensor] | Tensor] = {}
        for max_side in {part.max_side for part in self._parts.values()}:
            if isinstance(images, Tensor) and images.is_floating_point():
                resized[max_side] = downscale(images, max_side)
            else:
                resized[max_side] = [downscale(pixels, max_side) for pixels in images]
        return [cells for part in self._parts.values() for cells in part(resized[part.max_side])]

    @override
    def get_grids(self, size: Size) -> list[Grid]:
        grids = []
        for part in self._parts.values():
            grids += part.get_grids(compute_resized_size(*size, part.max_side))
        return grids

    @override
    def get_precision_key(self) -> str:
        return ", ".join(part.get_precision_key() for part in self._parts.values())

    @override
    def get_config(self) -> Config:
        parts = {name: part.get_config() for name, part in self._parts.items()}
        return {"kind": "fusion", "parts": parts}
