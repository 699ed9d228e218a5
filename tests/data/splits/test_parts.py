"""Repeated shots of one part share a group. Different parts that look alike do not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_striped_image
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage import data

from salnet.data.dataset import Dataset
from salnet.data.datasets.registry import load_dataset
from salnet.data.inputs import build_dataset
from salnet.data.settings import DatasetSettings
from salnet.data.splits.groups import assign_groups
from salnet.data.splits.splitting import find_leaked_samples
from salnet.data.validation import check_images
from salnet.utils.runtime import Runtime

SIDE = 144


def render_texture(seed):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), 1.5)
    return noise / noise.std()


def render_part(seed):
    """A texture that all parts share, and a fainter one of the part's own."""
    return 120 + 18 * render_texture(10**6) + 12 * render_texture(seed)


def capture_shot(pixels, seed):
    """`pixels` with another turn, crop, size, flip, exposure and noise."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(np.float32(pixels)).rotate(rng.uniform(-2, 2), Image.BICUBIC)
    left, top, right, bottom = rng.integers(3, 9, 4).tolist()
    values = np.rot90(image.crop((left, top, SIDE - right, SIDE - bottom)), rng.integers(4))
    values = (values if rng.integers(2) else values.T).clip(0) / 255
    values = 255 * rng.uniform(0.5, 1.2) * values ** rng.uniform(0.8, 1.25)
    return (values + rng.normal(0, 2, values.shape)).clip(0, 255).astype(np.uint8)


PARTS = [0, 0, 0, 1, 1, *range(2, 12)]
SHOTS = [capture_shot(render_part(part), seed) for seed, part in enumerate(PARTS)]


def list_first_indices(names):
    return [names.index(name) for name in names]


@pytest.fixture
def runtime(tmp_path):
    return Runtime(torch.device("cpu"), tmp_path / "cache")


def compute_groups(dataset, runtime):
    dataset = dataset if isinstance(dataset, Dataset) else build_dataset(dataset, None)
    return [sample.group for sample in check_images(dataset, runtime)[0].samples]


def test_check_images_repeated_shots_in_any_order(runtime):
    groups = compute_groups(SHOTS, runtime)
    assert list_first_indices(groups) == list_first_indices(PARTS)
    assert compute_groups(SHOTS[::-1], runtime) == groups[::-1]


def test_check_images_more_shots_than_candidates(runtime):
    parts = [0] * 17 + list(range(1, 70))
    shots = [capture_shot(120 + 20 * render_texture(part), i) for i, part in enumerate(parts)]
    assert list_first_indices(compute_groups(shots, runtime)) == list_first_indices(parts)


def test_check_images_shots_across_given_groups(runtime):
    names = ["a", "b", "c", "d", None, "c", *[None] * 9]
    groups = compute_groups(build_dataset(SHOTS, None, names), runtime)
    assert list_first_indices(groups) == [0, 0, 0, 3, 3, 0, *range(6, 15)]


def test_find_leaked_samples_shot_of_training_part(runtime):
    samples = build_dataset(SHOTS, None).train
    split, _ = check_images(Dataset(["good"], samples[1:-1], [samples[0], samples[-1]]), runtime)
    assert find_leaked_samples(split) == split.test[:1]


def draw_mark(seed):
    """One of five marks, anywhere on a noisy background."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.normal(200, 3, (SIDE, SIDE)).astype(np.uint8))
    center = rng.uniform(55, 85, 2).tolist()
    ImageDraw.Draw(image).regular_polygon((*center, 16), 3 + seed % 5, outline=0, width=3)
    return image


DIFFERENT_PARTS = {
    "fixed camera": [capture_shot(render_part(0), seed) for seed in range(12)],
    "two products": [capture_shot(120 + 20 * render_texture(i % 2), i) for i in range(16)],
    "stripes": [make_striped_image(90 * (seed % 2), seed) for seed in range(16)],
    "marks": [draw_mark(seed) for seed in range(20)],
    "blank": [np.full((1 + index, 3), 20 * index, np.uint8) for index in range(6)],
}


@pytest.mark.parametrize("name", DIFFERENT_PARTS)
def test_check_images_similar_parts(name, runtime):
    assert len(set(compute_groups(DIFFERENT_PARTS[name], runtime))) == len(DIFFERENT_PARTS[name])


def test_check_images_rare_kind_of_part(runtime):
    """Eight of 40 parts share a strip of their texture."""
    textures = [120 + 20 * render_texture(seed) for seed in range(40)]
    for texture in textures[:8]:
        texture[56:84] = 120 + 45 * render_texture(40)[56:84]
    images = [texture.clip(0, 255).astype(np.uint8) for texture in textures]
    assert len(set(compute_groups(images, runtime))) == len(images)


def test_check_images_chain_of_overlapping_frames(runtime):
    surface = data.gravel()
    frames = [surface[:SIDE, left : left + SIDE] for left in range(0, 240, 12)]
    _, sizes = np.unique(compute_groups(frames, runtime), return_counts=True)
    assert 1 < sizes.max() <= len(frames) / 5


def test_check_images_groups_none_and_public_protocols(tmp_path, runtime):
    for index, shot in enumerate(SHOTS):
        (directory := tmp_path / "parts" / "ab"[index > 7]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(shot).save(directory / f"{index:02}.png")
    settings = DatasetSettings("folder", str(tmp_path / "parts"))
    dataset = load_dataset(settings)
    grouped = dataset.with_samples(replace(sample, group="lot") for sample in dataset.samples)
    for _ in ("computed", "cached"):
        assert list_first_indices(compute_groups(dataset, runtime)) == list_first_indices(PARTS)
        for ungrouped in (
            assign_groups(grouped, DatasetSettings("table", groups="none")),
            assign_groups(dataset, DatasetSettings("scene15")),
            build_dataset(SHOTS, None, "none"),
        ):
            assert len(set(compute_groups(ungrouped, runtime))) == len(SHOTS)
