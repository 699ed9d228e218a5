"""Re-encoded and resized images are duplicates. Similar images are not."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_striped_image, save_with_orientation
from PIL import Image, ImageDraw, ImageFilter
from skimage import data

from salnet.data.dataset import Dataset, Sample
from salnet.data.fingerprints import compute_fingerprint
from salnet.data.images.loading import Crop
from salnet.data.splits.duplicates import compute_signatures, group_duplicates, match_signatures
from salnet.data.validation import check_images
from salnet.utils.runtime import Runtime

PHOTOS = [Image.fromarray(p[::2, ::2]) for p in (data.astronaut(), data.camera(), data.coffee())]


def reencode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return Image.open(file)


def scale_image(image, factor):
    return image.resize((round(factor * image.width), round(factor * image.height)))


def compute_groups(images):
    return group_duplicates([compute_fingerprint(image) for image in images], images)


TRANSFORMS = {
    "jpeg": lambda image: reencode_image(image, "JPEG", quality=50),
    "webp": lambda image: reencode_image(image, "WEBP"),
    "rgb": lambda image: reencode_image(image.convert("RGB"), "JPEG"),
    "half": lambda image: reencode_image(scale_image(image, 0.5), "JPEG", quality=85),
    "double": lambda image: scale_image(image, 2),
    "small": lambda image: scale_image(image, 0.3),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_group_copies_reencoded_or_rescaled(name):
    copies = [TRANSFORMS[name](photo) for photo in PHOTOS]
    groups = compute_groups(PHOTOS + copies)
    assert groups[:3] == groups[3:] and len(set(groups)) == 3
    assert compute_groups((PHOTOS + copies)[::-1]) == groups[::-1]
    signatures = compute_signatures([compute_fingerprint(photo) for photo in PHOTOS[:2]])
    assert match_signatures(signatures, [compute_fingerprint(copy) for copy in copies]) == [
        True,
        True,
        False,
    ]


def draw_ellipse(image, box, color):
    ImageDraw.Draw(image := image.copy()).ellipse(box, fill=color)
    return image


def add_noise(seed, scene):
    noise = np.random.default_rng(seed).normal(0, 4, (160, 240))
    return (scene + noise).clip(0, 255).astype(np.uint8)


PAGE, GREY = Image.new("RGB", (200, 200), "white"), np.asarray(PHOTOS[1], np.uint16)
SIMILAR_IMAGES = {
    "stripes": [make_striped_image(45, seed) for seed in range(20)],
    "noise": [add_noise(seed, 128) for seed in range(6)],
    "one camera": [add_noise(seed, np.linspace(30, 220, 240)) for seed in range(6)],
    "positions": [draw_ellipse(PAGE, (x, 50, x + 8, 58), "black") for x in range(20, 40, 2)],
    "colors": [draw_ellipse(PAGE, (50, 50, 90, 90), color) for color in ("#f00", "#008200")],
    "a defect": [PHOTOS[1], draw_ellipse(PHOTOS[1], (200, 20, 203, 23), 150)],
    "dark and lit": [GREY, GREY * 16],
}


@pytest.mark.parametrize("name", SIMILAR_IMAGES)
def test_group_copies_similar_images(name):
    assert len(set(compute_groups(SIMILAR_IMAGES[name]))) == len(SIMILAR_IMAGES[name])


def test_fingerprint_any_source_type(tmp_path):
    path, array = save_with_orientation(PHOTOS[0], tmp_path / "a.png", 6), np.array(PHOTOS[0])
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    fingerprints = [
        compute_fingerprint(form) for form in (path, Image.open(path), array, tensor, tensor / 255)
    ]
    assert (
        len({(item.digest, item.thumbnail) for item in pickle.loads(pickle.dumps(fingerprints))})
        == 1
    )
    assert fingerprints[0].file_digest != fingerprints[1].file_digest == fingerprints[1].digest
    array[-1, -1, 0] ^= 1
    assert compute_fingerprint(array).digest != fingerprints[0].digest


def test_check_images_crops_and_duplicates(tmp_path):
    for name, image in zip("abcde", [*PHOTOS, scale_image(PHOTOS[2], 0.5), PAGE], strict=True):
        image.save(tmp_path / f"{name}.bmp")
    a, b, c, d, e = sorted(tmp_path.iterdir())
    train = [Sample(a, (0,), crop=(0, 0, 50, 50)), Sample(a, (0,), crop=(60, 60, 99, 99))]
    train += [Sample(b, (0,), group="Ann"), Sample(c, (0,), group="Ann"), Sample(d, (0,))]
    dataset = Dataset(["x"], train, [Sample(e, (0,))], excluded_files={"masks": [Path("m.png")]})
    checked, _ = check_images(dataset, Runtime(torch.device("cpu"), tmp_path))
    groups = [sample.group for sample in checked.train + checked.test]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 2, 5]
    assert checked.train[0].fingerprint == compute_fingerprint(Crop(a, (0, 0, 50, 50)))
    assert checked.excluded_files == dataset.excluded_files


def capture_frames(count, noise=2.0):
    """Different parts under a fixed camera: one textured scene, with gain and sensor noise."""
    scene = np.asarray(PHOTOS[0].filter(ImageFilter.GaussianBlur(0.7)))
    rng = np.random.default_rng(0)
    frames = [
        scene * rng.uniform(0.99, 1.01) + rng.normal(0, noise, scene.shape) for _ in range(count)
    ]
    return [Image.fromarray(frame.round().clip(0, 255).astype(np.uint8)) for frame in frames]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(("count", "noise"), [(6, 3), (20, 0.5)])
def test_group_copies_fixed_camera(suffix, count, noise, tmp_path):
    paths = [tmp_path / f"{index}.{suffix}" for index in range(count)]
    for frame, path in zip(capture_frames(count, noise), paths, strict=True):
        frame.save(path)
    assert len(set(compute_groups(paths))) == count


@pytest.mark.parametrize("name", ["rgb", "half", "double"])
@pytest.mark.parametrize("duplicate_count", [1, 3, 16])
def test_group_copies_fixed_camera_with_duplicates(name, duplicate_count):
    frames = capture_frames(16)
    groups = compute_groups(
        frames + [TRANSFORMS[name](frame) for frame in frames[:duplicate_count]]
    )
    assert len(set(groups)) == 16 and groups[16:] == groups[:duplicate_count]


def test_group_copies_many_jpeg_qualities(tmp_path):
    for quality in range(60, 100, 5):
        PHOTOS[0].save(tmp_path / f"{quality}.jpg", quality=quality)
    assert len(set(compute_groups(sorted(tmp_path.iterdir())))) == 1


def test_match_signatures_fixed_camera():
    fingerprints = [compute_fingerprint(frame) for frame in capture_frames(16)]
    matches = match_signatures(compute_signatures(fingerprints[:8]), fingerprints)
    assert matches == [True] * 8 + [False] * 8
