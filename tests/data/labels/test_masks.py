from pathlib import Path

import numpy as np
import pytest
from helpers import make_striped_image, save_with_orientation
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from salnet.data.dataset import Sample
from salnet.data.datasets.registry import load_dataset
from salnet.data.labels.directories import read_tree
from salnet.data.labels.mask_loading import check_masks, load_mask
from salnet.data.scanning import scan_directory
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError

SIZE = (88, 72)


def draw_mask(index=0, color=255, background=0, mode="L", box=None):
    image = Image.new(mode, SIZE, background)
    ImageDraw.Draw(image).rectangle(box or (9 + index, 10, 50, 45), fill=color)
    return image


def draw_photo(index):
    return make_striped_image(30, index, (36, 44))


def draw_palette_mask(palette):
    image = draw_mask(color=1, mode="P")
    image.putpalette(palette)
    return image


def save_images(root, pattern, draw, count=3):
    paths = [root / pattern.format(index) for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(index).save(path)
    return paths


def read_mask(source):
    mask = load_mask(Sample(Path(), (), image=Image.new("L", SIZE), mask=source))
    return None if mask is None else mask.numpy()


def load_directory(root, **settings):
    return load_dataset(DatasetSettings("folder", str(root), **settings))


EXPECTED = np.asarray(draw_mask()) > 0
MASKS = {
    "one.png": draw_mask(color=1),
    "bits.bmp": draw_mask().convert("1"),
    "deep.tif": Image.fromarray(np.asarray(draw_mask(color=3), np.uint16)),
    "float.tif": Image.fromarray(EXPECTED.astype(np.float32)),
    "ringing.jpg": draw_mask(),
    "feathered.png": draw_mask().filter(ImageFilter.GaussianBlur(1)),
    "inverted.png": draw_mask(color=0, background=255),
    "inverted_bits.png": draw_mask(color=0, background=255).convert("1"),
    "inverted.jpg": draw_mask(color=0, background=255),
    "trimap.png": draw_mask(color=1, background=2),
    "on_white.jpg": draw_mask(0, "red", "white", "RGB"),
    "on_brown.jpg": draw_mask(0, "lime", (128, 80, 40), "RGB"),
    "palette.png": draw_palette_mask([255, 255, 255, 128, 0, 0]),
    "blank_palette.png": draw_palette_mask([0] * 6),
    "transparent.png": draw_mask(0, (0, 0, 0, 128), (255, 255, 255, 0), "RGBA"),
    "opaque.png": draw_mask(0, "blue", "white", "RGBA"),
}


@pytest.mark.parametrize("name", MASKS)
def test_load_mask_file_formats(name, tmp_path):
    MASKS[name].save(tmp_path / name)
    tolerance = 0.005 if name.endswith("jpg") or name == "feathered.png" else 0
    assert (read_mask(tmp_path / name) != EXPECTED).mean() <= tolerance


@given(
    st.lists(st.tuples(*[st.integers(2, 255)] * 3), min_size=2, max_size=2, unique=True),
    st.sampled_from([(9, 10, 50, 45), (0, 0, 40, 40), (2, 2, 85, 69), (0, 30, 87, 32)]),
)
def test_load_mask_any_background_color(colors, box):
    mask = read_mask(draw_mask(0, *colors, "RGB", box))
    assert np.array_equal(mask, np.asarray(draw_mask(box=box)) > 0)


@pytest.mark.parametrize("color", [1, 255])
def test_load_mask_large_region_on_black(color):
    image = draw_mask(color=color, box=(0, 0, 60, 71))
    assert np.array_equal(read_mask(image), np.asarray(image) > 0)


@pytest.mark.parametrize("color", ["black", "white", "brown"])
def test_load_mask_blank(color):
    assert read_mask(Image.new("RGB", SIZE, color)) is None


def test_load_mask_arrays_are_not_inverted():
    assert np.array_equal(read_mask(~EXPECTED), ~EXPECTED)
    assert read_mask(np.ones(SIZE[::-1], np.uint8)).all()


def test_load_mask_drawn_without_exif_orientation(tmp_path):
    path = save_with_orientation(Image.new("L", SIZE), tmp_path / "image.png", 6)
    mask = draw_mask().transpose(Image.Transpose.ROTATE_90)
    assert np.array_equal(load_mask(Sample(path, (), mask=mask)), EXPECTED)


def test_load_mask_larger_than_its_image():
    sample = Sample(Path(), (), image=np.zeros((2, 2), np.uint8), mask=np.eye(8))
    assert load_mask(sample).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (draw_mask(0, "red", "white", "RGB", (0, 0, 43, 71)), "background .* is ambiguous"),
        (draw_mask(color=0, background=255, box=(0, 0, 15, 71)), "background .* is ambiguous"),
        (draw_mask(color=0, background=1, box=(5, 5, 9, 9)), "background .* is ambiguous"),
        (draw_mask(box=(0, 0, 87, 68)), "background .* is ambiguous"),
        (draw_mask().resize((50, 50)), "is 50 x 50"),
    ],
)
def test_check_masks_unusable(mask, message):
    with pytest.raises(SalnetError, match=message):
        check_masks([Sample(Path(), (), image=Image.new("L", SIZE), mask=mask)])


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("bad/x{}.jpg", "bad/x{}_mask.png"),
        ("bad/x{}.jpg", "bad/x{}_mask_1.png"),
        ("bad/x{}.jpg", "bad/x{}-gt.jpg"),
        ("bad/x{}.jpg", "bad/X{}_LABEL.BMP"),
        ("bad/x{}.jpg", "bad/x{}.seg.png"),
        ("bad/x{}.jpg", "bad/mask_x{}.png"),
        ("bad/x{}.jpg", "bad/x{}Mask.png"),
        ("bad/x{}.jpg", "bad/Masks/x{}.png"),
        ("bad/x ({}).png", "bad/x ({})_mask.png"),
        ("bad/{}-img.png", "bad/{}-mask.png"),
        ("bad/{}/image.png", "bad/{}/mask.png"),
        ("bad/images/{}.png", "bad/Ground Truth/{}.png"),
        ("bad/scans/{}.png", "bad/annotations/{}.png"),
        ("bad/{}.png", "masks/bad/{}.png"),
        ("bad/x{}.png", "Mask_images/x{}_mask.png"),
    ],
)
@pytest.mark.parametrize("wrapper", ["", "scans_with_GT"])
def test_read_tree_mask_names(image_pattern, mask_pattern, wrapper, tmp_path):
    good = save_images(tmp_path / wrapper, "good/{}.png", draw_photo)
    bad = save_images(tmp_path / wrapper, image_pattern, draw_photo)
    masks = save_images(tmp_path / wrapper, mask_pattern, draw_mask)
    assert read_tree(tmp_path) == (
        {"all": {"bad": bad, "good": good}},
        {"mask(s)": masks},
        {image: (mask,) for image, mask in zip(bad, masks, strict=True)},
    )


# Patterns of the good training images, good test images, defective images and their masks.
BENCHMARKS = {
    "MVTec AD": (
        "train/good/{}.png",
        "test/good/{}.png",
        "test/cut/{}.png",
        "ground_truth/cut/{}_mask.png",
    ),
    "MVTec AD 2": (
        "train/good/{}_regular.png",
        "test_public/good/{}_regular.png",
        "test_public/bad/{}_regular.png",
        "test_public/ground_truth/bad/{}_regular_mask.png",
    ),
    "MVTec LOCO": (
        "train/good/00{}.png",
        "test/good/00{}.png",
        "test/logical_anomalies/00{}.png",
        "ground_truth/logical_anomalies/00{}/000.png",
        "ground_truth/logical_anomalies/00{}/001.png",
    ),
}


@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.parametrize("wrapper", ["", "can"])
def test_load_dataset_mvtec(name, wrapper, tmp_path):
    root, patterns = tmp_path / wrapper, BENCHMARKS[name]
    train, good, defective = (save_images(root, pattern, draw_photo) for pattern in patterns[:3])
    masks = [save_images(root, pattern, draw_mask) for pattern in patterns[3:]]
    val = save_images(root, "validation/good/{}.png", draw_photo)
    private = save_images(root, "test_private/{}_regular.png", draw_photo)
    private += save_images(root, "test_private_mixed/{}_mixed.png", draw_photo)
    dataset = load_directory(tmp_path)
    assert (dataset.classes, dataset.background) == (["good", defective[0].parent.name], 0)
    assert [sample.path for sample in dataset.train + dataset.val] == train + val
    assert {sample.path: (sample.labels, sample.mask) for sample in dataset.test} == {
        **dict.fromkeys(good, ((0,), None)),
        **{image: ((1,), tuple(paths)) for image, *paths in zip(defective, *masks, strict=True)},
    }
    assert dataset.excluded_files["image(s) in no class folder"] == private


def test_load_dataset_visa(tmp_path):
    save_images(tmp_path, "candle/Data/Images/Normal/00{}.JPG", draw_photo)
    save_images(tmp_path, "candle/Data/Images/Anomaly/00{}.JPG", draw_photo)
    masks = save_images(tmp_path, "candle/Data/Masks/Anomaly/00{}.png", lambda i: draw_mask(i, 1))
    dataset = load_directory(tmp_path)
    assert (dataset.classes, dataset.background) == (["Anomaly", "Normal"], 1)
    assert [sample.mask for sample in dataset.train] == [(mask,) for mask in masks] + [None] * 3
    assert not any(sample.mask for sample in load_directory(tmp_path, masks="none").train)


def test_load_dataset_masks_setting(tmp_path):
    images = save_images(tmp_path, "images/train/cut/{}.png", draw_photo)
    save_images(tmp_path, "images/test/cut/{}.png", draw_photo)
    masks = save_images(tmp_path, "outlines/train/Cut/{}_mask.png", draw_mask, count=4)
    dataset = load_directory(tmp_path / "images", masks=str(tmp_path / "outlines"))
    assert {sample.path: sample.mask for sample in dataset.samples if sample.mask} == {
        image: (mask,) for image, mask in zip(images, masks[:3], strict=True)
    }
    assert dataset.excluded_files == {"mask(s) that match no image": masks[3:]}
    with pytest.raises(SalnetError, match="could belong to any of"):
        load_directory(tmp_path / "images", masks=str(tmp_path / "outlines/train"))


def test_load_dataset_root_named_like_a_class(tmp_path):
    images = save_images(tmp_path, "crack/crack/{}.png", draw_photo, count=2)
    save_images(tmp_path, "crack/good/{}.png", draw_photo)
    save_images(tmp_path, "outlines/crack/{}.png", draw_mask)
    dataset = load_directory(tmp_path / "crack", masks=str(tmp_path / "outlines"))
    assert [sample.path for sample in dataset.samples if sample.mask] == images


def test_scan_directory_unpaired_masks(tmp_path):
    images = save_images(tmp_path, "bad/images/shot{}.png", draw_photo)
    masks = save_images(tmp_path, "bad/masks/m{}.png", draw_mask)
    assert scan_directory(tmp_path) == (images, {"mask(s)": masks}, {})


@pytest.mark.parametrize(
    ("draw", "patterns"),
    [
        (draw_mask, ["a/{}.png", "b/{}.png", "label/{}.png"]),
        (draw_mask, ["a/a_{}.png", "a/a_{}_2.png", "a/a_{}_flipped.png", "a/a_{}.jpg"]),
        (draw_mask, ["mask/{}.png", "no_mask/{}.png"]),
        (draw_mask, ["good/{}.png", "missing_label/{}.png"]),
        (draw_photo, ["mask/{}.png", "no_mask/{}.png", "hat/{}.png"]),
        (draw_photo, ["faces/{}.jpg", "faces/{}_mask.jpg", "faces/{}.png"]),
    ],
)
def test_scan_directory_images_that_resemble_masks(draw, patterns, tmp_path):
    paths = [path for pattern in patterns for path in save_images(tmp_path, pattern, draw)]
    assert scan_directory(tmp_path) == (sorted(paths), {}, {})


def test_scan_directory_drawings_with_masks(tmp_path):
    images = save_images(tmp_path, "photo/{}.png", draw_photo)
    images += save_images(tmp_path, "sketch/{}.png", draw_mask)
    save_images(tmp_path, "sketch/{}_mask.png", draw_mask)
    assert scan_directory(tmp_path).images == images
