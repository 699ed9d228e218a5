"""One range per dtype, on every path."""

import numpy as np
import pytest
import torch
from helpers import get_small_config, make_stripe_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import salnet
from salnet.data.images.loading import PixelScale, load_image, validate_pixels

IMAGES, LABELS = make_stripe_dataset(12)
BATCH = torch.from_numpy(np.stack(IMAGES[:2])).permute(0, 3, 1, 2).contiguous()
WITH_DARK_FRAME = torch.stack([BATCH[0] // 200, BATCH[1]])
SIFT = get_small_config("sift") | {"max_side": 56}


@pytest.fixture(scope="module")
def model():
    return salnet.fit(IMAGES, LABELS, SIFT, "svm", device="cpu")


@given(
    st.sampled_from(["f2", "f4", ">f8", "u1", "i2", "u2", "i4", "u4", "i8"]),
    st.sampled_from([1, 15, 255]),
    st.booleans(),
    st.sampled_from([20, 400]),
)
def test_load_image_range_depends_only_on_dtype(dtype, maximum, channels_last, max_side):
    pixels = np.random.default_rng(0).integers(0, maximum + 1, (30, 40, 3), np.uint8)
    values = (pixels / 255 if "f" in dtype else pixels).astype(dtype)
    actual = load_image(values if channels_last else values.transpose(2, 0, 1), max_side)
    assert torch.equal(actual.pixels, load_image(Image.fromarray(pixels), max_side).pixels)


OUT_OF_RANGE = {
    "batch": WITH_DARK_FRAME.float(),
    "half": WITH_DARK_FRAME.half(),
    "list": list(WITH_DARK_FRAME.double()),
    "array": WITH_DARK_FRAME.permute(0, 2, 3, 1).float().numpy(),
    "differentiable": WITH_DARK_FRAME.float().requires_grad_(),
    "PIL floats": [Image.fromarray(image[0].float().numpy()) for image in WITH_DARK_FRAME],
    "dim": BATCH / 100,
    "normalized": BATCH / 127.5 - 1,
    "NaN": torch.full((1, 3, 9, 9), torch.nan),
    "12-bit": WITH_DARK_FRAME.int() * 16,
    "int64": BATCH.long() * 16,
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_forward_refuses_out_of_range_values(name, model):
    with pytest.raises(salnet.SalnetError, match="by 255"):
        model(OUT_OF_RANGE[name])


def test_fit_refuses_floats_to_255():
    images = torch.from_numpy(np.stack(IMAGES)).float()
    for inputs in (images, torch.utils.data.TensorDataset(images)):
        with pytest.raises(salnet.SalnetError, match="by 255"):
            salnet.fit(inputs, LABELS, SIFT, device="cpu")


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.rand(1, 5, 9, 9), r"shape \[5, 9, 9\]"),
        (torch.rand(1, 3, 0, 9), r"shape \[3, 0, 9\]"),
        (torch.rand(3, 9, 9), "single image in a list"),
        ([7], "not int"),
        (None, "not NoneType"),
    ],
)
def test_forward_refuses_other_shapes_and_types(images, message, model):
    with pytest.raises(salnet.SalnetError, match=message):
        model(images)


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_model_follows_eager_range(tracer, model):
    if tracer == "compile":
        traced = torch.compile(model, fullgraph=True, backend="eager")
    else:
        traced = torch.export.export(model, (BATCH / 255,)).module()
    torch.testing.assert_close(traced(BATCH / 255), model(BATCH), atol=0.02, rtol=0.02)
    for images in (WITH_DARK_FRAME.float(), BATCH / 127.5 - 1, BATCH * torch.nan):
        with pytest.raises(RuntimeError, match="255" if tracer == "compile" else "assertion"):
            traced(images)


def test_traced_model_applies_pixel_scale(model, monkeypatch):
    monkeypatch.setattr(model.extractor, "pixel_scale", PixelScale(integers=(0, 4095)))
    counts = (BATCH * (4095 / 255)).round().int()
    assert torch.equal(model(counts), model(BATCH))
    traced = torch.export.export(model, (counts,)).module()
    torch.testing.assert_close(traced(counts), model(BATCH), atol=0.02, rtol=0.02)


def test_validate_pixels_passes_gradients_unrounded():
    image = torch.full((4, 5, 3), 0.301, requires_grad=True)
    pixels = validate_pixels(image)
    pixels.sum().backward()
    torch.testing.assert_close(pixels, torch.full((3, 4, 5), 76.755))
    assert (image.grad == 255).all()
