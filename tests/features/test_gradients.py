"""The differentiable path: the fast path's cells, with gradients, in a traceable graph."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import PHOTO, PHOTOS
from PIL import Image
from skimage import data
from torch._subclasses import FakeTensorMode
from torchvision.transforms.functional import pil_to_tensor

from salnet.features.gradients import apply_straight_through
from salnet.features.registry import build_extractor
from salnet.features.resizing import downscale, list_finer_counts
from salnet.utils.errors import SalnetError

FISHER = {"bin_sizes": [3, 4], "gaussians": 8, "components": 12}
CONFIGS = {
    "sift": {"kind": "sift", "words": 32, "bin_sizes": [3, 4]},
    "map": {"kind": "sift", "words": 8, "cells": 100},
    "fisher": {"kind": "fisher", **FISHER},
    "colour": {"kind": "colour", **FISHER},
    "ica": {"kind": "ica", "filters": 4, "filter_size": 3, "side": 32, "levels": 2},
}
CONFIGS["fusion"] = {
    "kind": "fusion",
    "parts": {
        "words": {**CONFIGS["sift"], "max_side": 64},
        "map": {**CONFIGS["map"], "cells": 12},
        "plain": {**CONFIGS["fisher"], "root_sift": False, "equalise": False, "contrast_floor": 0},
    },
}
BATCH = torch.stack([PHOTO[:, 5:77, 40:120], PHOTO[:, 70:142, 10:90]])


@pytest.fixture(scope="module")
def extractors():
    extractors = {name: build_extractor(config) for name, config in CONFIGS.items()}
    for extractor in extractors.values():
        extractor.fit(PHOTOS, 0)
    return extractors


@pytest.fixture(params=CONFIGS)
def extractor(request, extractors):
    return extractors[request.param]


def compute_scores(extractor, images, seed=0):
    """A random linear function of each image's cells."""
    cells = torch.cat([level.flatten(1) for level in extractor(images)], 1)
    return cells @ torch.randn(cells.shape[1], generator=torch.Generator().manual_seed(seed))


def compute_gradient(extractor, images, seed=0):
    images = images.float().requires_grad_()
    return torch.autograd.grad(compute_scores(extractor, images, seed).sum(), images)[0]


def test_forward_floats_match_uint8_in_any_container(extractor):
    gray = PHOTO[:1, :45, :131]
    expected = extractor([*BATCH, gray])
    mixed = extractor([BATCH[0].double().requires_grad_(), BATCH[1], gray.half()])
    for fast, listed, batched in zip(expected, mixed, extractor(BATCH.float()), strict=True):
        assert listed.dtype == batched.dtype == torch.float32
        assert F.cosine_similarity(fast, listed, 2)[fast.any(2)].mean() > 0.98
        torch.testing.assert_close(fast[:2].norm(dim=2), listed[:2].norm(dim=2), atol=0, rtol=0.05)
        assert F.cosine_similarity(fast[:2, : batched.shape[1]], batched, 2).mean() > 0.98
        torch.testing.assert_close(listed[0, : batched.shape[1]], batched[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize(("words", "mirror"), [(201, True), (200, False)])
def test_forward_floats_assign_same_words_as_uint8(words, mirror):
    extractor = build_extractor({"kind": "sift", "words": words, "mirror": mirror, "levels": 1})
    extractor.fit(PHOTOS, 0)
    fast, differentiable = (extractor([pixels])[0].square() for pixels in (PHOTO, PHOTO.float()))
    assert (fast - differentiable).abs().sum() / 2 < 0.002 * fast.sum()


def test_gradient_step_moves_fast_path(extractor):
    for seed in range(3):
        step = compute_gradient(extractor, BATCH, seed).sign()
        batches = [(BATCH + sign * step).clamp(0, 255).byte() for sign in (-1, 0, 1)]
        lower, original, higher = (compute_scores(extractor, batch, seed) for batch in batches)
        assert (lower < original).all() and (original < higher).all()


@pytest.mark.parametrize("kind", ["fisher", "colour"])
def test_gradient_equals_finite_differences(extractors, kind):
    images = BATCH * 0.9 + 5 + torch.rand(BATCH.shape)  # integers are nondifferentiable points
    gradient = compute_gradient(extractors[kind], images)
    step = 0.002 * gradient.sign() * torch.rand(BATCH.shape)
    lower, higher = (compute_scores(extractors[kind], images + sign * step) for sign in (-1, 1))
    expected = (gradient * step).sum((1, 2, 3))
    torch.testing.assert_close((higher - lower) / 2, expected, rtol=0.05, atol=0)


def test_gradient_is_finite_on_flat_and_tiny_images(extractor):
    images = BATCH[:1].repeat(5, 1, 1, 1).float()
    images[0], images[1], images[2, :, :50] = 0, 255, 77
    images[3] = 1.2 * images[3] - 30  # an optimizer's overshoot
    images[4] = 100 + 1e-5 * torch.randn(images.shape[1:])
    gradient = compute_gradient(extractor, images)
    assert gradient.isfinite().all() and gradient[2].any()
    assert compute_gradient(extractor, BATCH[:, :, :5, :7]).isfinite().all()


def test_export_dynamic_batch_keeps_gradient(extractors):
    parts = {name: CONFIGS[name] for name in ("sift", "map", "colour", "ica")}
    fusion = build_extractor({"kind": "fusion", "parts": parts})
    for part, name in zip(fusion.parts, parts, strict=True):
        part.load_state_dict(extractors[name].state_dict())
    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(fusion, (BATCH.float(),), dynamic_shapes=shapes).module()
    for images in (BATCH[:1].float(), BATCH[[1, 0, 1]].float()):
        torch.testing.assert_close(exported(images), fusion(images), atol=1e-3, rtol=0)
    torch.testing.assert_close(compute_gradient(exported, BATCH), compute_gradient(fusion, BATCH))


def test_compile_full_graph_keeps_gradient(extractors):
    compiled = torch.compile(extractors["fusion"], fullgraph=True, backend="eager")
    expected = compute_gradient(extractors["fusion"], BATCH)
    torch.testing.assert_close(compute_gradient(compiled, BATCH), expected)


@pytest.mark.parametrize(("mode", "bin_size"), [(torch.inference_mode, 11), (FakeTensorMode, 13)])
def test_gradient_after_first_call_in_other_mode(mode, bin_size):
    extractor = build_extractor({**CONFIGS["sift"], "bin_sizes": [bin_size]})
    extractor.words.normal_()
    with mode() if mode is torch.inference_mode else mode(allow_non_fake_inputs=True):
        extractor(torch.ones(1, 3, 72, 80))
    assert compute_gradient(extractor, BATCH).any()


def test_backward_saves_no_descriptor_by_word_matrix():
    extractor = build_extractor({**CONFIGS["sift"], "words": 2000, "levels": 1, "step": 4})
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        extractor(PHOTO[None].float().requires_grad_())
    descriptor_count = 2 * (PHOTO.shape[1] // 4 - 4) ** 2  # a lower bound, for two bin sizes
    assert 0 < max(sizes) < descriptor_count * 2000 / 4


def test_forward_sees_edited_codebook(extractors):
    extractor = pickle.loads(pickle.dumps(extractors["sift"]))
    original = extractor([PHOTO])[0]
    extractor.words.data.neg_()
    assert (extractor([PHOTO])[0] * original).sum() < 0.9
    extractor.word_bias.data[[3, -4]] += 50
    assert extractor([PHOTO])[0][0, 0, [3, -4]].norm() == pytest.approx(1)


def test_pickle_after_forward(extractor):
    expected = extractor(BATCH)
    torch.testing.assert_close(pickle.loads(pickle.dumps(extractor))(BATCH), expected)


@pytest.mark.parametrize("images", [BATCH.float(), [BATCH[0], BATCH[1].double()]])
def test_fixations_refuse_floats(images):
    with pytest.raises(SalnetError, match="no gradient"):
        build_extractor({"kind": "fixations", "source": CONFIGS["ica"]})(images)


@pytest.mark.parametrize(
    ("size", "mean_tolerance"),
    [((70, 90), 0.3), ((200, 80), 0.3), ((480, 384), 0.3), ((403, 390), 1.5), ((20, 512), 0.3)],
)
def test_downscale_matches_pillow(size, mean_tolerance):
    image = Image.fromarray(data.astronaut()[: size[0], : size[1]])
    actual = downscale(pil_to_tensor(image).float(), 64)
    expected = pil_to_tensor(image.resize(actual.shape[:0:-1], reducing_gap=2.0))
    assert torch.equal(downscale(pil_to_tensor(image), 64), expected)
    assert (actual - expected).abs().mean() < mean_tolerance
    assert downscale(torch.full((2, 3, *size), 77.0), 64).eq(77).all()


def test_apply_straight_through_passes_surrogate_gradient():
    value = torch.tensor(1.3, requires_grad=True)
    rounded = apply_straight_through(value.round(), 2 * value)
    assert (rounded, *torch.autograd.grad(rounded, value)) == (1, 2)


@pytest.mark.parametrize(("end", "expected"), [(1000, [400, 1000]), (500, [400]), (140, [])])
def test_list_finer_counts_omits_small_last_step(end, expected):
    assert list_finer_counts(100, end) == expected
