"""The terms that sum to a score, and the heatmaps and masks that localize them."""

import html
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args, override

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from salnet.data.images.bit_depth import PixelScale
from salnet.data.images.loading import Source, load_input
from salnet.data.images.roi import WHOLE_IMAGE, Roi
from salnet.features.cells import Size
from salnet.features.grid import Grid
from salnet.methods.mask_postprocessing import MaskPostProcessor, find_regions
from salnet.methods.rendering import blend_heatmap, load_gray_photo, to_data_url
from salnet.utils.errors import SalnetError, format_list

MapKind = Literal["response", "saliency", "generic", "evidence"]
_MAX_PREVIEWS = 8
_ROI_OVERSAMPLING = 2  # class map values for each cell's side, to follow the region's boundary


@dataclass(frozen=True)
class Explanation:
    """What `model.explain(images)` returns. A notebook displays its first maps.

    In every method, `image` is an index into that call's images, and `label` is a class's name
    or index. Its default is the class that the image is flagged as, or else the predicted one.

    Example:
        >>> explanation = model.explain(images[:2])
        >>> total = explanation.evidence(0, "flat").sum() + explanation.bias[0]
        >>> bool(torch.isclose(total, explanation.scores[0, 0], atol=1e-4))
        True
    """

    classes: list[str]
    scores: Tensor  # [B, K]
    bias: Tensor  # [K]
    sizes: list[Size]  # each image's original height and width
    colour_range: Tensor  # [K, 2]: the values of the default map at brightness 0 and 1
    _: KW_ONLY  # a head leaves the rest to `Classifier.explain_cells`
    pixel_scale: PixelScale | None = None
    roi: Roi = WHOLE_IMAGE  # grids, positions and `_render_map` span its crop
    max_side: int | None = None  # the extractor's, so that masks can reuse an `Upload`'s pixels
    sources: Sequence[Source] | None = None  # the images, whose edges masks follow
    background: int | None = None  # the normal class
    detections: Tensor | None = None  # [B, K], from `Decision.detect_classes`
    mask_postprocessor: MaskPostProcessor = field(default_factory=MaskPostProcessor)

    def __init_subclass__(cls) -> None:
        """Keep the short repr: `@dataclass` generates one only if the class has none."""
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        classes = format_list(map(repr, self.classes), 5)
        return f"{type(self).__name__}(images={len(self.sizes)}, classes=[{classes}])"

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(repr(self))}</p>"]
        for image, source in enumerate((self.sources or [])[:_MAX_PREVIEWS]):
            url = to_data_url(self.draw_map(source, image, None, 224))
            name = html.escape(self.classes[self.get_class_index(image, None)])
            content = f'<img src="{url}" alt="Map"><figcaption>{image}: {name}</figcaption>'
            parts.append(f'<figure style="display:inline-block;margin:4px">{content}</figure>')
        return "".join(parts)

    def evidence(self, image: int, label: str | int) -> Tensor:
        """Return the terms [n] that, with `bias`, sum to the score of `image` for `label`."""
        raise NotImplementedError

    def unplaced(self, image: int, label: str | int | None = None) -> float:
        """Return the evidence for `label` from `image` as a whole, which maps spread evenly."""
        return 0.0

    def heatmap(
        self,
        image: int,
        label: str | int | None = None,
        kind: MapKind = "response",
        size: Size | None = None,
    ) -> Tensor:
        """Render a map that is aligned with the original image.

        Args:
            image: an index.
            label: a class.
            kind: "response", the score if the whole image looked like each position; "evidence",
                each position's term in the score; "saliency" or "generic", its weight.
            size: H and W. None takes the image's.

        Returns:
            [H, W]. Outside a region of interest it is constant: 0, or below every response.
        """
        if kind not in get_args(MapKind):
            raise SalnetError(f"kind must be one of {', '.join(get_args(MapKind))}, not {kind!r}.")
        if isinstance(size, int):
            raise SalnetError(f"size must be (height, width), not {size}.")
        class_index, size = self.get_class_index(image, label), size or self.sizes[image]
        values = self._render_map(image, class_index, kind, self.roi.compute_crop_size(size))
        return self._paste_map(values, class_index, kind, size)

    def brightness(
        self, image: int, label: str | int | None = None, size: Size | None = None
    ) -> Tensor:
        """Return `heatmap(image, label, size=size)` from 0 to 1, on the class's fixed scale.

        A flagged image's map that would lack contrast is stretched from its median to its peak.
        """
        class_index, size = self.get_class_index(image, label), size or self.sizes[image]
        values = self._render_map(image, class_index, "response", self.roi.compute_crop_size(size))
        low, high = self.colour_range[class_index]
        scaled = ((values - low) / (high - low)).clamp_(0, 1)
        is_flagged = self.background is not None and class_index in self.get_detected_classes(image)
        is_faint = is_flagged and scaled.max() - scaled.min() < 0.5
        return self.roi.paste(stretch_map(values) if is_faint else scaled, size)

    def draw_map(
        self, source: Source, image: int, label: str | int | None, max_side: int
    ) -> Image.Image:
        """Draw `brightness` over `source` in gray. With no `label`, a passed image stays gray."""
        photo = load_gray_photo(source, max_side, self.pixel_scale)
        values = self.brightness(image, label, photo.size[::-1])
        has_passed = self.background is not None and not self.get_detected_classes(image)
        return photo if has_passed and label is None else blend_heatmap(photo, values)

    def mask(self, image: int, label: str | int | None = None) -> Tensor:
        """Segment the evidence in `image` for `label`, by default for every flagged class.

        Returns:
            bool [H, W] on the CPU: empty for an image that is not flagged, never for its classes.
        """
        requested, detected = self.get_class_index(image, label), self.get_detected_classes(image)
        size, processor = self.sizes[image], self.mask_postprocessor
        mask = torch.zeros(size, dtype=torch.bool)
        # Defect classes are easily confused, so a strong peak suffices for an undetected one.
        may_be_confused = bool(detected) and self.background not in (None, requested)
        for class_index in detected if label is None else [requested]:
            if class_index in detected or may_be_confused:
                values, cell_size = self.compute_contrast(image, class_index)
                values = processor.blur_map(values, cell_size)
                if class_index in detected or values.max() > (processor.noise_peak or 0):
                    guide = self.load_guide(image, values.shape)
                    values = processor.normalize_map(values, guide, cell_size)
                    values = _resize_map(values, self.roi.compute_crop_size(size))
                    values = self.roi.paste(values, size, -math.inf)
                    mask |= values >= min(processor.threshold, float(values.max()))
        return mask

    def regions(self, image: int, label: str | int | None = None) -> Tensor:
        """Find a bounding box for each connected part of `mask(image, label)`.

        Returns:
            [R, 5], best first: left, top, right and bottom (both exclusive), and the map's peak.
        """
        if not (mask := self.mask(image, label)).any():
            return torch.zeros(0, 5)
        area = math.prod(self.roi.compute_crop_size(self.sizes[image]))
        cell_size = round(math.sqrt(area / math.prod(self._get_resolution(image))))
        return find_regions(mask, self.heatmap(image, label).cpu(), cell_size // 2)

    def get_detected_classes(self, image: int) -> list[int]:
        """Return the classes that `image` is flagged as or, without an alarm, predicted as."""
        return [] if self.detections is None else self.detections[image].nonzero()[:, 0].tolist()

    def get_class_index(self, image: int, label: str | int | None) -> int:
        """Validate `image` and `label`, and return the label's index in `classes`."""
        if isinstance(image, str) or not -len(self.sizes) <= image < len(self.sizes):
            raise SalnetError(f"image must be an index below {len(self.sizes)}, not {image!r}.")
        if label is None:
            scores = self.scores[image].tolist()
            candidates = self.get_detected_classes(image) or range(len(scores))
            return max(candidates, key=lambda index: scores[index])
        if isinstance(label, str) and label in self.classes:
            return self.classes.index(label)
        if isinstance(label, str) or not 0 <= label < len(self.classes):
            raise SalnetError(f"{label!r} is not one of the classes: {format_list(self.classes)}.")
        return int(label)

    def compute_contrast(self, image: int, class_index: int) -> tuple[Tensor, float]:
        """Return a class's lead [h, w] over the normal class in the crop, and a cell's side."""
        height, width = self.roi.compute_crop_size(self.sizes[image])
        cell_count = math.prod(self._get_resolution(image))
        area = min(height * width, max(64**2, cell_count, min(25 * cell_count, 1 << 21)))
        scale = math.sqrt(area / (height * width))
        size = max(1, round(scale * height)), max(1, round(scale * width))
        values = self._render_map(image, class_index, "response", size)
        values -= self.unplaced(image, class_index)
        if (normal := self.background) is not None:
            values -= self._render_map(image, normal, "response", size) - self.unplaced(
                image, normal
            )
        return values.float().cpu(), math.sqrt(area / cell_count)

    def load_guide(self, image: int, size: Sequence[int]) -> Tensor | None:
        """Return the crop of `image` in gray at `size`, from 0 to 1, or None without `sources`."""
        if self.sources is None:
            return None
        source, max_side = self.sources[image], self.max_side or max(size)
        pixels = load_input(source, self.roi, max_side, self.pixel_scale).pixels.cpu()
        resized = F.interpolate(pixels[None], tuple(size), mode="bicubic", antialias=True)
        return resized[0].float().mean(0) / 255

    def _paste_map(self, values: Tensor, index: int | slice, kind: MapKind, size: Size) -> Tensor:
        """Return the crop's maps `values` [..., h, w] in a whole image of `size`."""
        if self.roi.mask is None:
            return values
        if kind == "response":
            lowest = values.amin((-2, -1)).minimum(self.colour_range[index, 0]).clamp(max=0)
            return self.roi.paste(values, size, lowest[..., None, None])
        if kind == "evidence":  # keep the mean, which is the sum of the terms
            inside = self.roi.paste(torch.ones_like(values), size)
            pasted = self.roi.paste(values, size) * (inside.numel() / values.numel())
            return pasted + inside * (values.mean() - pasted.mean()) / inside.mean().clamp(min=1e-9)
        return self.roi.paste(values, size)

    def _get_resolution(self, image: int) -> Size:
        return 16, 16

    def _render_map(self, image: int, class_index: int, kind: MapKind, size: Size, /) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class LevelTerms:
    """One level's values on its cells, each [B, K, G]."""

    grids: list[Grid]  # of each image
    weight: float | Tensor  # of this level's score in the sum
    response: Tensor  # the score if every cell were that one
    saliency: Tensor  # s*
    generic: Tensor  # s_bar
    evidence: Tensor  # before `weight`

    def get_values(self, kind: MapKind, image: int | None, class_index: int | slice) -> Tensor:
        """Return the values of `image`, unpadded. None selects a whole batch with one grid."""
        values: Tensor = getattr(self, kind)[slice(None) if image is None else image, class_index]
        return values[..., : self.grids[image or 0].cell_count]


@dataclass(frozen=True)
class CellExplanation(Explanation):
    """An explanation whose terms are cells: each level's in turn, as in `cell_boxes`."""

    levels: list[LevelTerms]

    def cell_boxes(self, image: int) -> Tensor:
        """Return each cell's left, top, right and bottom as fractions of `image`, [cells, 4]."""
        boxes = torch.cat([level.grids[image].compute_boxes() for level in self.levels])
        corners = self.roi.to_image_fractions(boxes.view(-1, 2, 2).flip(2), self.sizes[image])
        return corners.flip(2).flatten(1)

    @property
    def boxes(self) -> Tensor:
        """The `cell_boxes` that all the images share."""
        if any(len(set(level.grids)) > 1 for level in self.levels):
            raise SalnetError("These images differ in shape and in cells. Use cell_boxes(image).")
        return self.cell_boxes(0)

    def saliency(self, image: int, label: str | int) -> Tensor:
        """Return the latent saliency s* of `image` for `label`, [cells]."""
        index = self.get_class_index(image, label)
        return torch.cat([level.get_values("saliency", image, index) for level in self.levels])

    def generic(self, label: str | int) -> Tensor:
        """Return the generic saliency s_bar of `label` on the first image's cells, [cells]."""
        index = self.get_class_index(0, label)
        return torch.cat([level.get_values("generic", 0, index) for level in self.levels])

    @override
    def evidence(self, image: int, label: str | int) -> Tensor:
        return torch.cat(self._list_evidence(image, label))

    @override
    def unplaced(self, image: int, label: str | int | None = None) -> float:
        return float(sum(terms for terms in self._list_evidence(image, label) if len(terms) == 1))

    def compute_class_maps(self) -> Tensor:
        """Return the default maps [B, K, h, w] of same-sized images, at the finest level's size."""
        size = self._get_resolution(0)
        if self.roi.mask is not None:  # the same density over the whole image
            (height, width), crop_size = self.sizes[0], self.roi.compute_crop_size(self.sizes[0])
            density = min(1, _ROI_OVERSAMPLING * math.sqrt(math.prod(size) / math.prod(crop_size)))
            size = math.ceil(density * height), math.ceil(density * width)
        values = self._render_map(None, slice(None), "response", self.roi.compute_crop_size(size))
        return self._paste_map(values, slice(None), "response", size)

    def _list_evidence(self, image: int, label: str | int | None) -> list[Tensor]:
        index = self.get_class_index(image, label)
        return [level.weight * level.get_values("evidence", image, index) for level in self.levels]

    @override
    def _get_resolution(self, image: int) -> Size:
        rows, columns = zip(*(level.grids[image].shape for level in self.levels), strict=True)
        return max(8, *rows), max(8, *columns)

    @override
    def _render_map(
        self, image: int | None, index: int | slice, kind: MapKind, size: Size, /
    ) -> Tensor:
        levels = self.levels
        if kind in ("saliency", "generic"):  # a single cell's weight is always 1
            levels = [level for level in levels if level.grids[image or 0].cell_count > 1] or levels
        total = self.scores.new_zeros(*levels[0].get_values(kind, image, index).shape[:-1], *size)
        for level in levels:
            grid = level.grids[image or 0]
            scale = level.weight * (grid.cell_count if kind == "evidence" else 1)  # mean = sum
            total += grid.render_heatmap(scale * level.get_values(kind, image, index), size)
        return total


def _resize_map(values: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(values[None, None], tuple(size), mode="bilinear")[0, 0]


def stretch_map(values: Tensor) -> Tensor:
    """Scale `values` [H, W] from 0 at their median to 1 at their peak."""
    peak = values.max()
    return (1 - (peak - values) / (peak - values.median()).clamp(min=1e-4)).clamp_(0, 1)


def compute_colour_range(peaks: Tensor, targets: Tensor) -> Tensor:
    """Return ranges [K, 2] that draw absent classes dark, from training maps' `peaks` [N, K]."""
    low = peaks.where(targets < 0, torch.nan).nanquantile(0.75, 0).nan_to_num(0)
    high = peaks.where(targets > 0, torch.nan).nanquantile(0.9, 0).nan_to_num(0)
    return torch.stack([low, high.maximum(low + 1e-3)], 1)
