"""ONNX Runtime and the example script, against the model's predictions."""

import copy
import json
import runpy
import sys

import imagecodecs
import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import torch
from helpers import ROOT, fit_small, make_stripe_dataset, run_python, save_with_orientation
from PIL import Image

import salnet
from salnet.cli import main
from salnet.data.images.loading import PixelScale, load_image

EXAMPLE = ROOT / "docs/examples/predict_onnx.py"
IMAGES = make_stripe_dataset(4, seed=5)[0]
ROI = np.indices((48, 64)).sum(0) > 20
ROI[:, -8:] = False


def run_onnx(session, images):
    outputs = session.run(None, {"images": np.stack(images).transpose(0, 3, 1, 2)})
    names = [info.name for info in session.get_outputs()]
    return dict(zip(names, map(torch.tensor, outputs), strict=True))


def read_metadata(session):
    metadata = session.get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in metadata.items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


@pytest.fixture(scope="module")
def model():
    model = fit_small("fusion", "svm", background="flat", roi=ROI)
    model.extractor.pixel_scale = PixelScale(integers=(0, 4095), floats=(200, 455))
    model.set_threshold(value=float(model.alarm(model(IMAGES)).min()) - 0.1)  # flags good images
    return model


@pytest.fixture(scope="module")
def onnx_path(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    salnet.save(model, directory / "model.safetensors")
    assert main(["export", str(directory), str(directory / "model.onnx")]) == 0
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def session(onnx_path):
    return onnxruntime.InferenceSession(onnx_path)


@pytest.mark.parametrize("count", [1, 4])
def test_export_outputs_equal_model(model, session, count):
    outputs, explanation = run_onnx(session, IMAGES[:count]), model.explain(IMAGES[:count])
    assert list(outputs)[:5] == ["scores", "probabilities", "maps", "alarm", "flagged"]
    assert_close(outputs["scores"], explanation.scores)
    assert_close(outputs["probabilities"], model.probabilities(explanation.scores))
    assert_close(outputs["alarm"], model.alarm(explanation.scores))
    assert outputs["flagged"].all()
    heatmap = explanation.heatmap(count - 1, "tall", size=outputs["maps"].shape[2:])
    assert_close(outputs["maps"][-1, 1], heatmap)


def test_export_verdicts_equal_model(model, session):
    images = [*IMAGES[:2], Image.new("RGB", IMAGES[0].size)]
    outputs, expected = run_onnx(session, images), model.predict_verdicts(images)
    names = read_metadata(session)["verdicts"]
    assert [names[index] for index in outputs["verdict"]] == ["fail", "fail", "invalid"]
    assert [item.verdict for item in expected] == ["fail", "fail", "invalid"]
    assert outputs["defect_class"].tolist() == [1, 1, -1]
    assert_close(outputs["ood_score"][:2], torch.tensor([item.ood_score for item in expected[:2]]))


def test_export_ignores_pixels_outside_roi(model, session, tmp_path):
    first, second = (
        run_onnx(session, [np.where(ROI[..., None], IMAGES[0], np.array(other))])
        for other in IMAGES[1:3]
    )
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert (first["maps"][..., -1] == first["maps"].amin((2, 3))[..., None]).all()
    with pytest.raises(salnet.SalnetError, match="aspect ratio"):
        salnet.export(model, tmp_path / "model.onnx", (64, 64))


def test_export_metadata_has_no_local_path(model, onnx_path, session):
    metadata = read_metadata(session)
    assert (metadata["classes"], metadata["background"]) == (["flat", "tall"], "flat")
    assert (metadata["size"], metadata["calibrated"]) == ([48, 64], True)
    assert metadata["threshold"] == float(model.decision.threshold)
    assert metadata["settings"]["features"]["kind"] == "fusion"
    assert str(ROOT).encode() not in onnx_path.read_bytes()
    assert {path.name for path in onnx_path.parent.iterdir()} == {"model.onnx", "model.safetensors"}


def test_export_dynamic_size_anomaly_model(tiny_weights, tmp_path):
    features = {"kind": "backbone", "name": "test_vit", "size": 48, "weights": tiny_weights}
    features["layers"] = [0.2]  # one block, which exports quickly
    model = salnet.fit(make_stripe_dataset(12)[0][::2], features=features, device="cpu")
    (path := tmp_path / "model.onnx").touch()
    assert salnet.export(model, path) is None
    session = onnxruntime.InferenceSession(path)
    assert not read_metadata(session)["calibrated"]
    for size in [(48, 64), (20, 30), (500, 190), (30, 700)]:
        images = make_stripe_dataset(2, seed=3, size=size)[0]
        outputs, scores = run_onnx(session, images), model(images)
        assert_close(outputs["scores"], scores)
        assert_close(outputs["probabilities"], scores.softmax(1))
        assert torch.equal(outputs["flagged"], model.flagged(scores))


def test_export_keeps_old_file_if_outputs_differ(model, onnx_path, monkeypatch):
    content, shifted_model = onnx_path.read_bytes(), copy.deepcopy(model)
    shifted_model.decision.offsets += 0.1
    stale_program = type("Program", (), {"model_proto": onnx.load(onnx_path)})
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: None)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: stale_program)
    with pytest.raises(salnet.SalnetError, match="scores differ"):
        salnet.export(shifted_model, onnx_path)
    assert onnx_path.read_bytes() == content


@pytest.mark.parametrize("name", ["model.safetensors", "notes.onnx"])
def test_export_replaces_only_onnx_files(model, tmp_path, name):
    salnet.save(model, tmp_path / "model.safetensors")
    (tmp_path / "notes.onnx").write_text("hi")  # a valid protocol buffer
    content = (tmp_path / name).read_bytes()
    with pytest.raises(salnet.SalnetError, match="not an ONNX file"):
        salnet.export(model, tmp_path / name)
    assert (tmp_path / name).read_bytes() == content


def test_export_errors_name_remedy(model, tmp_path, monkeypatch):
    saved_models, path = ROOT / "tests/model/saved_models", tmp_path / "model.onnx"
    for candidate, size, message in [
        (model, 64, "height, width"),
        (model, (0, 64), "height, width"),
        (salnet.load(saved_models / "1-sift.safetensors"), None, "--size H W"),
        (salnet.load(saved_models / "1-nbnn.safetensors"), (48, 64), "saliency"),
    ]:
        with pytest.raises(salnet.SalnetError, match=message):
            salnet.export(candidate, path, size)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(salnet.SalnetError, match="onnx extra"):
        salnet.export(model, path)
    assert not path.exists()


def test_example_runs_without_torch(onnx_path, tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(torch=None, salnet=None, onnx=None)"
        "; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
    )
    IMAGES[1].resize((70, 52)).save(tmp_path / "in.png")
    result = run_python("-c", script, EXAMPLE, onnx_path, "in.png", "map.png", cwd=tmp_path)
    assert result.stdout.startswith("tall "), result.stderr
    red = np.array(Image.open(tmp_path / "map.png"))[..., 0]
    assert red.mean() > np.array(IMAGES[1])[..., 0].mean() + 10


@pytest.fixture(scope="module")
def deep_files(tmp_path_factory):
    directory, pixels = tmp_path_factory.mktemp("deep"), np.array(IMAGES[0])
    counts = pixels.astype(np.uint16) * 16
    gray = Image.fromarray(counts[..., 0])
    IMAGES[0].save(directory / "8-bit.png")
    Image.fromarray(counts[..., 0] // 16).save(directory / "dark.png")
    Image.fromarray(pixels[..., 0] + np.float32(200)).save(directory / "float.tif")
    for suffix in ("png", "tif"):
        save_with_orientation(gray, directory / f"rotated.{suffix}", 6)
    imagecodecs.imwrite(directory / "color.png", counts)
    tifffile.imwrite(directory / "color.tif", np.rot90(counts), extratags=[(274, "H", 1, 6)])
    planes = counts.transpose(2, 0, 1)
    tifffile.imwrite(directory / "planar.tif", planes, photometric="rgb", planarconfig="separate")
    tifffile.imwrite(directory / "inverted.tif", 4095 - planes[0], photometric="miniswhite")
    return sorted(directory.iterdir())


def test_example_equals_salnet(
    model, onnx_path, session, deep_files, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda _: session)
    for path in deep_files:
        monkeypatch.setattr(sys, "argv", ["", str(onnx_path), str(path), str(tmp_path / "map.png")])
        example = runpy.run_path(EXAMPLE)
        name, score, verdict = capsys.readouterr().out.split()
        scores = model([path])
        assert (name, verdict) == (
            *model.predict([path]),
            model.predict_verdicts([path])[0].verdict,
        )
        assert float(score) == pytest.approx(float(scores.max()), abs=0.02), path.name
        for scale in (model.extractor.pixel_scale, None)[: 1 if "float" in path.name else 2]:
            pixels = example["load_image"](path, msgspec.to_builtins(scale))
            expected = load_image(path, 400, scale).pixels.permute(1, 2, 0).numpy()
            assert (np.array(pixels) == expected).all(), path.name
