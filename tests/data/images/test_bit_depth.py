"""Deep images load as their 8-bit originals do, on one scale per data set."""

import imagecodecs
import msgspec
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from salnet.data.fingerprints import compute_fingerprint, fit_pixel_scale
from salnet.data.images.bit_depth import PixelScale
from salnet.data.images.loading import load_image

RGB = data.astronaut()[::8, 100:420:8]
GRAY = RGB[..., 0]
PALETTE = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
DISC = 255 * (np.hypot(*(np.indices(GRAY.shape) - 20)) < 15).astype(np.uint8)
WHITE_DISC = np.dstack([np.full_like(RGB, 255), DISC])


def to_counts(pixels, bits=16):
    return np.round(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def compute_errors(source, expected, scale=None):
    pixels = load_image(source, 400, scale).pixels.permute(1, 2, 0).numpy()
    return abs(pixels.astype(int) - np.atleast_3d(expected))


def fit_scale(*images):
    return fit_pixel_scale([compute_fingerprint(image) for image in images])


TIFFS = {
    "white is zero": (to_counts(255 - GRAY), GRAY, {"photometric": "miniswhite"}),
    "12-bit white is zero": (to_counts(255 - GRAY, 12), GRAY, {"photometric": "miniswhite"}),
    "1-bit white is zero": (DISC == 0, DISC, {"photometric": "miniswhite"}),
    "planar": (to_counts(RGB).transpose(2, 0, 1), RGB, {"photometric": "rgb", "planarconfig": 2}),
    "12-bit": (to_counts(RGB, 12), RGB, {"compression": "lzw", "predictor": True}),
    "float": (RGB.astype(np.float32) / 255, RGB, {"photometric": "rgb", "byteorder": ">"}),
    "half": ((GRAY / 255).astype(np.float16), GRAY, {"bigtiff": True}),
    "signed": (to_counts(GRAY, 12).astype("i2"), GRAY, {"compression": "zstd", "tile": (16, 16)}),
    "palette": (GRAY, PALETTE[GRAY], {"colormap": to_counts(PALETTE).T}),
    "pages": (to_counts(np.stack([GRAY, DISC])), GRAY, {"photometric": "minisblack"}),
    "rotated": (np.rot90(to_counts(RGB)), RGB, {"extratags": [(274, "H", 1, 6)]}),
    "alpha": (to_counts(WHITE_DISC), DISC, {"extrasamples": ["unassalpha"]}),
    "premultiplied": (to_counts(np.dstack([GRAY] * 4)), GRAY, {"extrasamples": ["assocalpha"]}),
    "extra channel": (to_counts(np.dstack([RGB, DISC])), RGB, {"extrasamples": ["unspecified"]}),
}


@pytest.mark.parametrize("name", TIFFS)
def test_load_image_scientific_tiff(name, tmp_path):
    values, expected, options = TIFFS[name]
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert not compute_errors(tmp_path / "a.tif", expected).any()


@pytest.mark.parametrize(
    ("values", "expected"), [(to_counts(RGB, 12), RGB), (to_counts(WHITE_DISC), DISC)]
)
def test_load_image_deep_color_png(values, expected, tmp_path):
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    with Image.open(path) as image:
        assert not compute_errors(path, expected).any()
        assert not compute_errors(image, expected).any()


def test_load_image_deep_image_of_several_megapixels():
    expected = np.tile(GRAY, (20, 40))
    pixels = load_image(Image.fromarray(to_counts(expected, 12)), 2000).pixels
    assert np.array_equal(pixels[0], expected)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_fit_pixel_scale_keeps_dark_frames_dark(bits):
    lit, dark = to_counts(GRAY, bits), to_counts(GRAY // 16, bits)
    dark[:, 7] = 60000  # a stuck column
    scale = msgspec.convert(msgspec.to_builtins(fit_scale(dark, lit, GRAY, GRAY / 255)), PixelScale)
    for source in (dark, torch.from_numpy(dark), Image.fromarray(dark)):
        assert not compute_errors(source, GRAY // 16, scale)[:, 8:].any()
    assert compute_errors(lit, GRAY, scale).max() == compute_errors(GRAY, GRAY, scale).max() == 0


def test_fit_pixel_scale_separates_floats_and_integers():
    floats = Image.fromarray(GRAY.astype(np.float32) / 255)
    assert fit_scale(to_counts(GRAY, 12), floats) == PixelScale((0, 4095), (0, 1))
    assert fit_scale(GRAY) is None


@pytest.mark.parametrize(("gain", "offset"), [(1e-5, 0), (0.1, 273), (257, -32768)])
def test_fit_pixel_scale_stretches_physical_units(gain, offset):
    frames = [Image.fromarray(GRAY.astype(np.float32) * gain / k + offset) for k in (1, 2)]
    lit, dim = (load_image(frame, 400, fit_scale(*frames)).pixels.float().std() for frame in frames)
    assert lit > 0.7 * GRAY.std()
    assert 0.48 < dim / lit < 0.52


@given(st.integers(0, 63), st.integers(0, 39), st.integers(4096, 65535), st.integers(1, 3))
def test_load_image_ignores_hot_pixels(row, column, value, size):
    values = to_counts(GRAY, 12)
    values[row : row + size, column : column + size] = value
    assert np.count_nonzero(compute_errors(Image.fromarray(values), GRAY)) <= size**2


@pytest.mark.parametrize("marker", [-9999, np.nan, 3.4e38])
def test_load_image_ignores_no_data_pixel(marker):
    values = GRAY.astype(np.float32) / 255
    values[0, 0] = marker
    assert np.count_nonzero(compute_errors(Image.fromarray(values), GRAY)) == 1


@pytest.mark.parametrize(("dtype", "marker"), [("u2", 65535), ("i2", -32768), ("i2", -9999)])
def test_fit_pixel_scale_ignores_no_data_margin(dtype, marker):
    values = to_counts(GRAY, 12).astype(dtype)
    values[:20] = marker
    assert fit_scale(values) == PixelScale((0, 4095))


def test_fit_pixel_scale_keeps_saturated_background_white():
    backlit = np.where(DISC, 14, 255).astype(np.uint8)
    image = Image.fromarray(to_counts(backlit))
    for scale in (None, fit_scale(image)):
        assert not compute_errors(image, backlit, scale).any()
