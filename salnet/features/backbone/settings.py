"""The settings of a backbone."""

from typing import Annotated

from msgspec import Meta

from salnet.features.backbone import dinov2
from salnet.features.base import FeatureSettings

MAX_CELLS = 1 << 20


class BackboneSettings(FeatureSettings, frozen=True, tag="backbone"):
    """Patch features from a pretrained network.

    Args:
        name: any timm model.
        size: stretch every image to a square with this side. None keeps the aspect ratio.
        cells: if `size` is None, resize each image to about this many cells. None starts at 576,
            and lets cross-validation try more. No image is enlarged beyond the area of a 336-pixel
            square, or of a fixed-size network's input. Large images are tiled.
        layers: the depths, as fractions of the blocks or stages, to concatenate in each cell. They
            need equal strides; the default falls back to the last layer. A repeated depth repeats
            the deepest. Empty reads `forward_features`, even if that gives only class tokens.
        weights: a directory or file with the weights. None downloads them from huggingface.co.
        class_token: add a level for the whole image, which cross-validation weights.
        crop: let the network drop the pixels after its last whole stride. By default, the input
            shrinks to the part that the network sees, or `size` is refused.

    Example:
        >>> BackboneSettings(cells=2304, layers=(0.75, 1)).name
        'vit_small_patch14_reg4_dinov2.lvd142m'
    """

    name: str = dinov2.NAME
    size: Annotated[int, Meta(ge=32, le=2048)] | None = None
    cells: Annotated[int, Meta(ge=4, le=MAX_CELLS)] | None = None
    layers: tuple[Annotated[float, Meta(gt=0, le=1)], ...] = (0.5, 1.0)
    weights: str | None = None
    class_token: bool = True
    crop: bool = False
