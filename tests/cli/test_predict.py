"""`salnet predict` and `salnet evaluate` on files."""

import json
import shutil
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import (
    make_class_directories,
    make_part,
    make_striped_image,
    read_rows,
    save_with_orientation,
)
from PIL import Image

import salnet
from salnet.cli import main


def run_on_cpu(*arguments):
    return main([*map(str, arguments), "--device", "cpu"])


@pytest.fixture
def parts(tmp_path):
    """The paths of an unreadable, a good, a defective and a black image."""
    paths = [tmp_path / f"{name}.png" for name in "abcd"]
    paths[0].touch()
    images = make_part(100), make_part(101, True), Image.new("RGB", (96, 64))
    for path, image in zip(paths[1:], images, strict=True):
        image.save(path)
    return paths


def test_predict_csv_starts_with_the_verdict(inspection_file, parts, tmp_path):
    outputs = "--csv", tmp_path / "out.csv", "--regions", tmp_path / "regions.json"
    assert run_on_cpu("predict", inspection_file, *parts, *outputs) == 1
    rows = read_rows(tmp_path / "out.csv")
    assert list(rows[0])[:4] == ["path", "verdict", "defect_class", "predicted"]
    assert [(row["verdict"], row["defect_class"], row["flagged"]) for row in rows] == [
        ("invalid", "", "true"),
        ("pass", "", "false"),
        ("fail", "dent", "true"),
        ("invalid", "", "true"),
    ]
    expected = [item.ood_score for item in salnet.load(inspection_file).predict_verdicts(parts[1:])]
    assert [float(row["ood_score"]) for row in rows[1:]] == pytest.approx(expected, rel=1e-3)
    annotations = json.loads((tmp_path / "regions.json").read_text())["annotations"]
    assert {annotation["image_id"] for annotation in annotations} == {3}


def test_predict_line_of_a_flagged_image_does_not_read_good(
    inspection_file, parts, tmp_path, capsys
):
    model = salnet.load(inspection_file)
    model.set_threshold(value=-100)
    salnet.save(model, tmp_path / "strict.safetensors")
    assert model.predict(parts[1:2]) == ["good"]
    assert run_on_cpu("predict", tmp_path / "strict.safetensors", parts[1], parts[3]) == 0
    flagged, black = capsys.readouterr().out.replace(str(tmp_path), "").splitlines()
    assert "FAIL: dent" in flagged and "-100" in flagged and "good" not in flagged
    assert "INVALID" in black and "dent" not in black


def test_predict_warns_once_of_a_stale_calibration(inspection_file, parts, tmp_path, capsys):
    assert run_on_cpu("predict", inspection_file, *parts[1:]) == 0
    assert capsys.readouterr().err == ""
    model = salnet.load(inspection_file)
    next(model.head.parameters()).mul_(1.01)
    salnet.save(model, tmp_path / "tuned.safetensors")
    assert run_on_cpu("predict", tmp_path / "tuned.safetensors", *parts[1:]) == 0
    assert capsys.readouterr().err.count("salnet calibrate") == 1


def test_predict_colors_only_a_failed_part(inspection_file, parts, tmp_path):
    assert run_on_cpu("predict", inspection_file, *parts[1:], "--maps", tmp_path) == 0
    passed, failed, invalid = (
        np.array(Image.open(path.with_suffix(".map.png"))) for path in parts[1:]
    )
    assert (passed[:64, :96] == np.array(make_part(100).convert("L"))[..., None]).all()
    assert not invalid[:64, :96].any()
    rows, columns = (failed[:64, :96] == (0, 255, 255)).all(2).nonzero()  # the outline
    assert abs(rows.mean() - 28) < 8 and abs(columns.mean() - 60) < 8
    for image in (passed, failed, invalid):
        assert (image[64:] == 255).all(2).any()  # the caption's text


def test_predict_csv_matches_the_python_api(sift_run, sift_model, stripes, tmp_path):
    assert (
        run_on_cpu("predict", sift_run, stripes, "--csv", tmp_path / "new/out.csv", "--top", 2) == 0
    )
    rows = read_rows(tmp_path / "new/out.csv")
    assert len(rows) == 37
    scores = sift_model([row["path"] for row in rows])
    for row, image_scores, probabilities in zip(
        rows, scores, sift_model.probabilities(scores), strict=True
    ):
        for suffix, label in zip(("", "_2"), image_scores.argsort(descending=True), strict=False):
            assert row[f"predicted{suffix}"] == sift_model.classes[label]
            assert float(row[f"score{suffix}"]) == pytest.approx(
                float(image_scores[label]), abs=1e-4
            )
            assert float(row[f"probability{suffix}"]) == pytest.approx(
                float(probabilities[label]), abs=1e-4
            )


def test_predict_marks_unreadable_files_and_continues(sift_run, stripes, tmp_path, capsys):
    (tmp_path / "empty.png").touch()
    paths = [
        stripes / "tall/0.png",
        tmp_path / "empty.png",
        tmp_path / "gone.png",
        stripes / "flat/0.png",
    ]
    assert (
        run_on_cpu(
            "predict", sift_run, *paths, "--csv", tmp_path / "out.csv", "--maps", tmp_path / "maps"
        )
        == 1
    )
    rows = read_rows(tmp_path / "out.csv")
    assert [row["predicted"] for row in rows] == ["tall", "", "", "flat"]
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]
    assert "gone.png" in capsys.readouterr().err
    # Both good inputs are named 0.png.
    assert len({(tmp_path / row["map"]).read_bytes() for row in (rows[0], rows[3])}) == 2


def test_predict_writes_upright_overlays_beside_unchanged_inputs(sift_run, tmp_path, capsys):
    pixels = np.array(make_striped_image(90, 0, (90, 200)))
    pixels[:, :150] = np.array(make_striped_image(0, 0, (90, 150)))
    original_bytes = save_with_orientation(
        Image.fromarray(pixels), tmp_path / "a.png", 6
    ).read_bytes()
    for _ in range(2):
        assert run_on_cpu("predict", sift_run, tmp_path, "--maps", tmp_path) == 0
        assert capsys.readouterr().out.split()[:2] == [str(tmp_path / "a.png"), "flat"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.map.png", "a.png"]
    assert (tmp_path / "a.png").read_bytes() == original_bytes
    overlay = np.array(Image.open(tmp_path / "a.map.png").convert("L"))
    assert overlay.shape == (90, 200)
    assert overlay[:, :50].mean() > overlay[:, -30:].mean() + 20


def test_predict_csv_escapes_formulas(sift_run, stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", '@a,"b"\n.png', "é.png"]
    for name in names:
        shutil.copy(stripes / "flat/0.png", name)
    assert run_on_cpu("predict", sift_run, *names, "--csv", "out.csv") == 0
    assert [row["path"] for row in read_rows("out.csv")] == [
        f"'{names[0]}",
        f"'{names[1]}",
        names[2],
    ]


def test_predict_csv_cannot_replace_an_image(sift_run, stripes, tmp_path, capsys):
    image = shutil.copy(stripes / "flat/0.png", tmp_path)
    for arguments in ([image, "--csv", image], ["--csv", image, stripes / "tall/0.png"]):
        assert run_on_cpu("predict", sift_run, *arguments) == 1
        assert "would overwrite" in capsys.readouterr().err
    Image.open(image).verify()


def test_evaluate_matches_classes_by_name(sift_run, tmp_path, capsys):
    make_class_directories(tmp_path / "images", {"tall": 3}, seed=5, angles=[90])
    assert (
        run_on_cpu("evaluate", sift_run, tmp_path / "images", "--json", tmp_path / "out.json") == 0
    )
    assert json.loads((tmp_path / "out.json").read_text())["accuracy"] == 1
    make_class_directories(tmp_path / "images", {"zebra": 1})
    assert run_on_cpu("evaluate", sift_run, tmp_path / "images") == 1
    assert "'zebra'" in capsys.readouterr().err


def test_predict_reports_a_fallback_to_the_cpu_on_stderr(sift_run, stripes, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("too old", stacklevel=1))
    assert main(["predict", str(sift_run), str(stripes / "flat/0.png")]) == 0
    assert capsys.readouterr().err == "Using the CPU, since the GPU cannot run: too old\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_predict_escapes_a_non_utf8_name(sift_run, stripes, tmp_path, capsys):
    image = shutil.copy(stripes / "flat/0.png", tmp_path / "caf\udce9.png")
    assert run_on_cpu("predict", sift_run, image) == 0
    assert "caf\\udce9.png  flat" in capsys.readouterr().out
