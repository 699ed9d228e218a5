"""Heatmaps and verdicts, drawn over the images that they explain."""

import math
from functools import lru_cache
from pathlib import Path

import torch
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from salnet.data.images.loading import Source
from salnet.methods.explanation import Explanation
from salnet.methods.rendering import blend_heatmap, load_gray_photo
from salnet.model.verdict import Verdict
from salnet.utils.imports import isolate_imports

_MAX_SIDE = 2048
_MAX_TITLE_LENGTH = 60
_CAPTION_COLORS = {"pass": "#303030", "fail": "#a01010", "invalid": "#805000"}
_OUTLINE_COLOR = "cyan"


def overlay(
    source: Source,
    explanation: Explanation,
    image: int,
    label: str | int | None = None,
    max_side: int = _MAX_SIDE,
) -> Image.Image:
    """Draw a class's default map over a gray copy of its image.

    Args:
        source: the image, in any form that the model takes.
        explanation: what `model.explain` returned.
        image: the image's index in that call.
        label: a class's name or index. None is the flagged or predicted class, and draws no map on
            an image that passes.
        max_side: of the result, in pixels.

    Returns:
        An RGB image.
    """
    return explanation.draw_map(source, image, label, max_side)


def render_verdict(
    source: Source, explanation: Explanation, image: int, verdict: Verdict, threshold: float
) -> Image.Image:
    """Draw an image above a caption with its verdict. Only a failed one gets a map and an outline.

    Args:
        source: the image, in any form that the model takes.
        explanation: what `model.explain` returned.
        image: the image's index in that call.
        verdict: its record from `model.predict_verdicts`.
        threshold: `model.decision.threshold`.

    Returns:
        An RGB image of at most 2,048 pixels a side, with the photo in its top left corner.
    """
    photo = load_gray_photo(source, _MAX_SIDE, explanation.pixel_scale)
    font_size = max(14, round(math.sqrt(photo.width * photo.height) / 36))
    if verdict.verdict == "fail":
        photo = blend_heatmap(photo, explanation.brightness(image, None, photo.size[::-1]))
        mask = Image.fromarray(explanation.mask(image).numpy()).convert("L")
        mask = mask.resize(photo.size, Image.Resampling.BOX)
        dilated = mask.filter(ImageFilter.BoxBlur(font_size // 7)).point([0] + [255] * 255)
        photo.paste(_OUTLINE_COLOR, mask=ImageChops.subtract(dilated, mask))
    caption = _render_caption(verdict, threshold, font_size)
    size = max(photo.width, caption.width), photo.height + caption.height
    sheet = Image.new("RGB", size, _CAPTION_COLORS[verdict.verdict])
    sheet.paste(photo)
    sheet.paste(caption, (0, photo.height))
    sheet.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return sheet


def describe_verdict(verdict: Verdict, threshold: float) -> tuple[str, str]:
    """Return `verdict` with its kind of defect, and the score that decided it with its limit."""
    if verdict.verdict == "invalid":
        return "INVALID: unlike the training images", f"ood_score {verdict.ood_score:.2f} > 1"
    if verdict.verdict == "pass":
        return "PASS", f"alarm {verdict.alarm:.3f} <= threshold {threshold:.3f}"
    return f"FAIL: {verdict.defect_class}", f"alarm {verdict.alarm:.3f} > threshold {threshold:.3f}"


def _render_caption(verdict: Verdict, threshold: float, em: int) -> Image.Image:
    """Draw `describe_verdict` and, for a failure, the legend. `em` is the font size in pixels."""
    title, detail = describe_verdict(verdict, threshold)
    title = title[:_MAX_TITLE_LENGTH] + "…" * (len(title) > _MAX_TITLE_LENGTH)
    title_path, title = _select_font(title)
    title_font = ImageFont.truetype(title_path, 1.3 * em)
    font, has_legend = ImageFont.load_default(em), verdict.verdict == "fail"
    width = max(22 * em, title_font.getlength(title), font.getlength(detail)) + 2 * em
    size = round(width), (6 if has_legend else 4) * em
    draw = ImageDraw.Draw(caption := Image.new("RGB", size, _CAPTION_COLORS[verdict.verdict]))
    draw.text((em, 0.4 * em), title, font=title_font)
    draw.text((em, 2.3 * em), detail, font=font)
    if has_legend:
        ramp = torch.linspace(0, 1, 4 * em).expand(em, -1)
        caption.paste(blend_heatmap(Image.new("RGB", (4 * em, em), "gray"), ramp), (em, 4 * em))
        draw.text((5.5 * em, 3.9 * em), "weak to strong evidence", font=font)
        draw.rectangle((18 * em, 4 * em, 19 * em, 5 * em), None, _OUTLINE_COLOR, em // 7)
        draw.text((19.5 * em, 3.9 * em), "region", font=font)
    return caption


@lru_cache
def _select_font(text: str) -> tuple[str, str]:
    """Return an installed font that has every glyph of `text`, or else escape the missing ones."""
    with isolate_imports():
        from matplotlib import font_manager, ft2font

    default = font_manager.findfont("DejaVu Sans")  # bundled with matplotlib
    installed = sorted(entry.fname for entry in font_manager.fontManager.ttflist)
    for path in [default, *(path for path in installed if "LastResort" not in path)]:
        if Path(path).is_file() and all(map(ft2font.FT2Font(path).get_char_index, map(ord, text))):
            return path, text
    glyphs = ft2font.FT2Font(default).get_charmap()
    return default, "".join(char if ord(char) in glyphs else ascii(char)[1:-1] for char in text)
