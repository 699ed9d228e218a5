"""Images that a viewer displays identically load identically."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from helpers import make_striped_image, save_with_orientation
from PIL import Image, ImageCms, ImageDraw, ImageOps
from skimage import data

from salnet.data.images.loading import Crop, is_image_file, load_image
from salnet.utils.errors import ImageError

pillow_heif.register_heif_opener()
COLOR = Image.fromarray(data.astronaut()[::4, 100:420:4])
GRAY = COLOR.convert("L")


def compute_error(source, expected):
    pixels, size = load_image(source, 400)
    assert size == (expected.height, expected.width)
    return abs(pixels.permute(1, 2, 0).numpy().astype(int) - np.atleast_3d(expected)).mean()


def make_deep_image(dtype, gain):
    return Image.fromarray((np.array(GRAY, np.float64) * gain).astype(dtype))


def make_png_header(length, bits):
    """A PNG that declares `length` x `length` RGB pixels, and holds almost none."""
    content = b"\x89PNG\r\n\x1a\n"
    header = b"IHDR" + struct.pack(">IIBBBBB", length, length, bits, 2, 0, 0, 0)
    for chunk in (header, b"IDAT" + zlib.compress(bytes(99)), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def draw_discs(*colors):
    image = Image.new("RGBA", (90, 40))
    for index, color in enumerate(colors):
        ImageDraw.Draw(image).ellipse((30 * index + 3, 8, 30 * index + 27, 32), fill=color)
    return image


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg", "heic"])
def test_load_image_applies_orientation(suffix, tmp_path):
    options = {} if suffix == "tif" else {"lossless": True, "quality": 98}
    for orientation in range(2, 9):
        path = save_with_orientation(COLOR, tmp_path / f"a.{suffix}", orientation, **options)
        with Image.open(path) as image:
            for source in (path, image, image):  # the caller's image must not be modified
                assert compute_error(source, COLOR) <= (4 if suffix in ("jpg", "heic") else 0)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("image", "expected"),
    [(GRAY, GRAY), (make_deep_image(np.uint16, 257), GRAY), (COLOR.convert("RGBA"), COLOR)],
)
def test_load_image_crops_after_orientation(suffix, image, expected, tmp_path):
    for orientation in range(2, 9):
        path = save_with_orientation(image, tmp_path / f"a.{suffix}", orientation)
        assert compute_error(path, expected) == compute_error(Image.open(path), expected) == 0
        assert compute_error(Crop(path, (-9, 10, 50, 999)), expected.crop((0, 10, 50, 128))) == 0
    with pytest.raises(ImageError, match="no pixels in the box"):
        load_image(Crop(path, (90, 0, 99, 9)), 400)


def test_load_image_applies_orientation_beside_malformed_tag(tmp_path):
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    COLOR.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=98)
    assert compute_error(tmp_path / "a.jpg", COLOR) < 4


LOSSLESS_FILES = {
    "16.png": (make_deep_image(np.uint16, 257), GRAY),
    "16.tif": (make_deep_image(np.uint16, 257), GRAY),
    "16.pgm": (make_deep_image(np.uint16, 257), GRAY),
    "big-endian.tif": (make_deep_image(">u2", 257), GRAY),
    "12-bit.png": (make_deep_image(np.uint16, 4095 / 255), GRAY),
    "int.tif": (make_deep_image(np.int32, 257), GRAY),
    "unit.tif": (make_deep_image(np.float32, 1 / 255), GRAY),
    "bytes.tif": (make_deep_image(np.float32, 1), GRAY),
    "gray.pgm": (GRAY, GRAY),
    "gray.gif": (GRAY, GRAY),
    "gray-as-color.png": (GRAY.convert("RGB"), GRAY),
    "gray-alpha.png": (GRAY.convert("LA"), GRAY),
    "bits.png": (GRAY.convert("1"), GRAY.convert("1").convert("L")),
    "cmyk.tif": (COLOR.convert("CMYK"), COLOR),
    "palette.png": (COLOR.quantize(), COLOR.quantize().convert("RGB")),
    "opaque.png": (COLOR.convert("RGBA"), COLOR),
    "upper.BMP": (COLOR, COLOR),
}


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_load_image_lossless_format(name, tmp_path):
    image, expected = LOSSLESS_FILES[name]
    image.save(tmp_path / name)
    assert compute_error(tmp_path / name, expected) == 0
    assert compute_error((tmp_path / name).rename(tmp_path / "wrong.JPG"), expected) == 0


def test_load_image_cmyk_jpeg_with_mismatched_profile(tmp_path):
    for profile in (None, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()):
        COLOR.convert("CMYK").save(tmp_path / "a.jpg", quality=98, icc_profile=profile)
        assert compute_error(tmp_path / "a.jpg", COLOR) < 3


@pytest.mark.parametrize(("size", "tolerance"), [((1501, 2003), 0), ((7001, 9203), 1)])
def test_load_image_large_rotated_jpeg(size, tolerance, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GRAY.resize(size, Image.Resampling.NEAREST).save(tmp_path / "a.jpg", exif=exif)
    pixels, original_size = load_image(tmp_path / "a.jpg", 200)
    upright = Image.open(tmp_path / "a.jpg").transpose(Image.Transpose.ROTATE_270)
    expected = np.array(upright.resize((200, pixels.shape[1]), reducing_gap=2.0))
    assert original_size == size
    assert abs(pixels[0].numpy().astype(int) - expected).mean() <= tolerance


def test_load_image_keeps_panorama_detail(sift_model):
    panorama = Image.fromarray(np.tile(make_striped_image(90, 0, (120, 100)), (1, 40, 1)))
    assert 1.1 * 400**2 < load_image(panorama, 400).pixels[0].numel() < 2.01 * 400**2
    explanation = sift_model.explain([panorama])
    assert sift_model.classes[explanation.scores.argmax()] == "tall"
    assert explanation.heatmap(0).shape == (120, 4000)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp", "gif", "ppm", "heic"])
def test_load_image_names_truncated_file(suffix, tmp_path):
    COLOR.save(path := tmp_path / f"cut.{suffix}")
    for fraction in (0.6, 0):
        path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
        with pytest.raises(ImageError, match=f"cut.{suffix}"):
            load_image(path, 400)


@pytest.mark.parametrize(
    ("pillow_limit", "length", "bits", "message"),
    [
        (Image.MAX_IMAGE_PIXELS, 60000, 8, "too large"),
        (None, 17000, 8, "limit of 256 megapixels"),
        (None, 15900, 16, "limit of 200 megapixels"),
    ],
)
def test_load_image_refuses_oversized_header(
    pillow_limit, length, bits, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    (tmp_path / "a.png").write_bytes(make_png_header(length, bits))
    with pytest.raises(ImageError, match=message):
        load_image(tmp_path / "a.png", 400)


@pytest.mark.parametrize("suffix", ["tga", "pcx", "sgi", "qoi", "dds", "dib", "ico"])
def test_is_image_file_detects_content(suffix, tmp_path):
    COLOR.save(tmp_path / f"a.{suffix}", sizes=[COLOR.size])
    path = (tmp_path / f"a.{suffix}").rename(tmp_path / "a.dat")
    assert is_image_file(path)
    assert compute_error(path, COLOR) == 0


OTHER_FILES = {
    "a.eps": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n",
    "a.h5": b"\x89HDF\r\n\x1a\n" + bytes(99),
    "a.mpg": b"\0\0\1\xb3" + b"\x10" * 99,
    "a.pdf": b"%PDF-1.4",
    "cloud.pcd": b"# .PCD v0.7",
    "like-targa.bin": struct.pack("<6H2H2B", 0, 3, 0, 0, 0, 0, 4, 4, 8, 0) + bytes(99),
    "like-pgm.txt": b"P2 30 40 50 are the parts",
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_is_image_file_rejects_other_content(name, tmp_path):
    (tmp_path / name).write_bytes(OTHER_FILES[name])
    assert not is_image_file(tmp_path / name)


def test_load_image_hides_colors_under_transparency():
    alpha, expected = Image.new("L", COLOR.size, 255), COLOR.copy()
    alpha.paste(0, (0, 0, 40, 60))
    expected.paste("white", (0, 0, 40, 60))
    assert compute_error(Image.merge("RGBA", [*COLOR.split(), alpha]), expected) == 0


@pytest.mark.parametrize("name", ["RGBA.png", "LA.png", "P.png", "RGBA.gif", "RGBA.tif", "LA.tif"])
def test_load_image_keeps_drawing_visible(name, tmp_path):
    for colors in ("white", "#f4f4f0", "black", "white black", "white black gray", "red white"):
        draw_discs(*colors.split()).convert(name.split(".")[0]).save(tmp_path / name)
        pixels = load_image(tmp_path / name, 400).pixels.int()
        for index in range(len(colors.split())):
            assert (pixels[:, 20, 30 * index + 15] - pixels[:, 0, 0]).abs().max() > 50


def test_load_image_keeps_content_of_alpha_channel_or_color_key(tmp_path):
    white, black = Image.new("L", GRAY.size, 255), Image.new("L", GRAY.size)
    assert compute_error(Image.merge("LA", [white, GRAY]), GRAY) == 0
    assert compute_error(Image.merge("LA", [black, GRAY]), ImageOps.invert(GRAY)) == 0
    expected = draw_discs("white").convert("RGB")
    expected.save(tmp_path / "a.png", transparency=(0, 0, 0))
    assert compute_error(tmp_path / "a.png", expected) == 0


def test_load_image_composites_cutouts_on_white():
    speckled, outlined, photo = draw_discs("navy"), draw_discs("black"), COLOR.convert("RGBA")
    speckled.paste("white", (60, 5, 63, 8))
    ImageDraw.Draw(outlined).ellipse((5, 10, 25, 30), fill="white")
    photo.paste("white", (0, 0, 80, 20))
    for image in (speckled, outlined, ImageOps.expand(photo, 5)):
        assert torch.all(load_image(image, 400).pixels[:, 0, 0] == 255)
