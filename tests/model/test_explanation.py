import base64
import copy
import io
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image

import salnet
from salnet.data.dataset import Box, Sample
from salnet.methods.explanation import Explanation
from salnet.methods.mask_postprocessing import MaskPostProcessor, find_regions
from salnet.report.localization import localize, summarize_localization
from salnet.report.overlays import overlay, render_verdict


@dataclass(frozen=True)
class FixedExplanation(Explanation):
    """One flagged image, whose defect map is `values` and whose normal map is 0."""

    values: torch.Tensor

    def _render_map(self, image, class_index, kind, size):
        return torch.nn.functional.interpolate(class_index * self.values[None, None], size)[0, 0]


def explain_map(values, **parameters):
    scores, sizes = torch.tensor([[0.0, 1]]), [tuple(values.shape)]
    ranges = scores.expand(2, 2)
    explanation = FixedExplanation(["ok", "dent"], scores, torch.zeros(2), sizes, ranges, values)
    processor = MaskPostProcessor(**parameters)
    return replace(explanation, background=0, detections=scores > 0, mask_postprocessor=processor)


def test_repr_of_dataclass_subclass_is_short():
    explanation = explain_map(torch.rand(9, 9))
    assert repr(explanation) == "FixedExplanation(images=1, classes=['ok', 'dent'])"
    assert len(repr(replace(explanation, classes=list(map(str, range(1000)))))) < 99


def test_repr_html_shows_overlays_and_escapes_names(example):
    model, images = copy.deepcopy(example["model"]), example["images"]
    model.classes = ['<script>"', "<blink>"]
    explanation = model.explain(images)
    html = explanation._repr_html_()
    assert "<script" not in html and "<blink" not in html
    assert "1: &lt;blink&gt;" in html
    contents = re.findall('base64,([^"]+)', html)
    assert len(contents) == 8
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(contents[1]))), float)
    expected = np.array(overlay(images[1], explanation, 1))
    assert abs(picture - expected).mean() < 8
    assert "images=2" in model.explain_cells(model.forward_features(images[:2]))._repr_html_()


def test_overlay_leaves_a_passed_image_gray():
    explanation = replace(explain_map(torch.rand(9, 9)), detections=torch.zeros(1, 2))
    photo = Image.new("RGB", (9, 9), (90, 90, 90))
    assert overlay(photo, explanation, 0).tobytes() == photo.tobytes()
    assert overlay(photo, explanation, 0, "dent").tobytes() != photo.tobytes()


def test_render_verdict_distinguishes_any_class_names():
    explanation, photo = explain_map(torch.rand(9, 9)), Image.new("L", (9, 9))
    names = ["傷", "汚", "скол", "rayé", "$^$", "a\nb", "\udce9", "\U0001f4a5", "x" * 5000]
    verdicts = [salnet.Verdict("fail", name, 1.0, 0.5) for name in names]
    images = [render_verdict(photo, explanation, 0, verdict, 0) for verdict in verdicts]
    assert len({image.tobytes() for image in images}) == len(names)
    assert max(image.width for image in images) < 1000


def test_render_verdict_fits_the_caption_in_2048_pixels():
    verdict, explanation = salnet.Verdict("pass", None, -1.0, 0.5), explain_map(torch.rand(9, 9))
    assert render_verdict(Image.new("L", (40, 2100)), explanation, 0, verdict, 0).height == 2048


@pytest.mark.parametrize(
    "arguments", [("flat",), (1,), (0, 3), (0, "dog"), (0, 0, "heat"), (0, 0, "response", 9)]
)
def test_heatmap_rejects_invalid_arguments(example, arguments):
    with pytest.raises(salnet.SalnetError):
        example["model"].explain(example["images"][:1]).heatmap(*arguments)


@pytest.mark.parametrize(("second_peak", "region_count"), [(0.25, 1), (0.5, 2)])
def test_regions_include_secondary_peak_above_min_peak(second_peak, region_count):
    values = torch.zeros(64, 64)
    values[4:12, 8:20], values[40:50, 30:36] = 1, second_peak
    regions = explain_map(values, baseline=0, noise_peak=0.2, min_peak=0.4).regions(0).tolist()
    assert regions == [[8, 4, 20, 12, 1], [30, 40, 36, 50, second_peak]][:region_count]


def test_mask_follows_image_edges():
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    truth = ((y - 32).abs() < 9) & ((x - 32).abs() < 9)
    explanation = explain_map((-((y - 32) ** 2 + (x - 32) ** 2) / 200).exp(), threshold=0.65)
    guided = replace(explanation, sources=[255 * truth.to(torch.uint8)])
    assert (guided.mask(0) != truth).sum() < 0.5 * (explanation.mask(0) != truth).sum()


def test_mask_is_empty_only_if_not_flagged():
    explanation = explain_map(torch.zeros(20, 30))
    assert explanation.mask(0).any()
    assert not replace(explanation, detections=torch.zeros(1, 2)).mask(0, "dent").any()


def test_find_regions_joins_nearby_parts():
    regions = find_regions(torch.tensor([[1, 0, 1, 0, 0, 0, 1]]) > 0, torch.arange(7.0)[None], 2)
    assert regions.tolist() == [[6, 0, 7, 1, 6], [0, 0, 3, 1, 2]]


@pytest.mark.parametrize("annotation", ["box", "mask"])
@pytest.mark.parametrize(
    ("row", "column", "is_hit"), [(30, 50, 1), (15, 50, 1), (13, 50, 0), (30, 85, 1), (30, 87, 0)]
)
def test_localize_pointing_margin_is_three_percent(annotation, row, column, is_hit):
    values, mask = torch.zeros(100, 200), np.zeros((100, 200), np.uint8)
    values[row, column], mask[20:40, 40:80] = 1, 255
    fields = {"boxes": (Box(1, 0.2, 0.2, 0.4, 0.4),)} if annotation == "box" else {"mask": mask}
    sample = replace(Sample.from_source(mask, (1,)), **fields)
    assert localize(explain_map(values), 0, sample, False).hits[1] == is_hit


def test_summarize_localization_matches_brute_force():
    mask = np.zeros((60, 64), np.uint8)
    mask[10:30, 20:50] = 255
    truth = torch.tensor(mask > 0)
    values = truth + 0.5 * torch.randn(60, 64)
    explanation, sample = explain_map(values), replace(Sample.from_source(mask, (1,)), mask=mask)
    metrics = summarize_localization([localize(explanation, 0, sample, True)])
    predicted = explanation.mask(0)
    dice = 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())
    auroc = (values[truth][:, None] > values[~truth]).double().mean()
    assert (metrics["dice"], metrics["pixel_auroc"]) == pytest.approx(
        (float(dice), float(auroc)), abs=1e-3
    )
