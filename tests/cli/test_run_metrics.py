"""What a run reports, on data that invites a misleading result."""

import json
import shutil

import pytest
import torch
from helpers import (
    get_small_config,
    have_equal_tensors,
    make_class_directories,
    make_striped_image,
    read_metrics,
    read_rows,
    run_training,
)
from PIL import Image

import salnet
from salnet.cli import main

SIFT = ["features=sift", "features.words=16", "features.bin_sizes=[4]"]
TINY = [*SIFT, "features.levels=1", "model=svm"]


def test_train_ignores_a_validation_split_that_lacks_a_class(tmp_path):
    root = make_class_directories(tmp_path / "images", {"train/good": 10, "train/bad": 6})
    make_class_directories(root, {"test/good": 3, "test/bad": 3}, seed=1)
    expected = salnet.load(run_training(root, tmp_path / "without", *TINY))
    make_class_directories(root, {"val/good": 4}, seed=2)
    run = run_training(root, tmp_path / "run", *TINY)
    assert have_equal_tensors(salnet.load(run), expected)
    assert read_metrics(run)["accuracy"] == 1


def test_train_reports_no_metric_for_test_images_of_one_class(tmp_path, capsys):
    root = make_class_directories(tmp_path / "images", {"train/flat": 6, "train/tall": 6})
    make_class_directories(root, {"val/flat": 4}, seed=2)
    metrics = read_metrics(run_training(root, tmp_path / "run", *TINY))
    output = capsys.readouterr().out
    assert "No test image has the class tall" in output.replace("'", "")
    assert "100" not in output.replace(str(tmp_path), "")
    assert [metrics[key] for key in ("map", "accuracy", "calibration_error")] == [None] * 3


@pytest.mark.parametrize("model", ["svm", "anomaly"])
@pytest.mark.parametrize(("defect_angle", "is_at_chance"), [(0, True), (90, False)])
def test_train_ends_with_a_warning_at_chance(model, defect_angle, is_at_chance, tmp_path, capsys):
    counts = {"train/good": 9, "train/bad": 9, "test/good": 7, "test/bad": 7}
    root = make_class_directories(tmp_path / "images", counts, angles=[0, defect_angle] * 2)
    recipe = TINY if model == "svm" else [*SIFT, "model=anomaly"]
    run = run_training(root, tmp_path / "run", *recipe, "dataset.background=good")
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert ("no better than chance" in last_line) == is_at_chance
    assert last_line.startswith("Done") != is_at_chance
    assert read_metrics(run)["at_chance"] == is_at_chance


def test_refit_keeps_the_test_metrics_and_reports_the_saved_threshold(tmp_path):
    root = make_class_directories(tmp_path / "images", {"good": 12, "bad": 12})
    recipe = [*TINY, "dataset.background=good", "decision.recall=0.8"]
    tested = run_training(root, tmp_path / "tested", *recipe)
    refitted = run_training(root, tmp_path / "refitted", *recipe, "refit=true")
    assert read_rows(refitted / "predictions.csv") == read_rows(tested / "predictions.csv")
    model, decision = salnet.load(refitted), read_metrics(refitted)["decision"]
    assert read_metrics(refitted)["refit"]
    assert len(model.training_images) == 24
    assert decision["threshold"] == float(model.decision.threshold) != decision["tested_threshold"]
    assert decision["tested_threshold"] == read_metrics(tested)["decision"]["threshold"]


@pytest.mark.parametrize("method", ["saliency", "nbnn"])
def test_predict_returns_the_likeliest_class_however_rare(method):
    angles = [0] * 60 + [10] * 7
    images = [make_striped_image(angle, seed, (40, 40)) for seed, angle in enumerate(angles)]
    settings = get_small_config("sift"), get_small_config(method)
    model = salnet.fit(images, angles, *settings, groups="none")
    new_images = [make_striped_image(seed % 11, 100 + seed, (40, 40)) for seed in range(44)]
    likeliest = [model.classes[k] for k in model.probabilities(model(new_images)).argmax(1)]
    assert model.predict(new_images) == likeliest
    assert 10 < likeliest.count("10") < 34


def test_fit_recognises_a_class_of_three_among_three_hundred():
    angles = [0] * 300 + [18] * 3
    images = [make_striped_image(angle, seed, (48, 48)) for seed, angle in enumerate(angles)]
    features = salnet.SiftSettings(words=32, bin_sizes=[3, 4], levels=2)
    model = salnet.fit(images, angles, features, groups="none")
    for angle in (0, 18):
        new_images = [make_striped_image(angle, 400 + seed, (48, 48)) for seed in range(20)]
        assert model.predict(new_images).count(str(angle)) >= 17


def test_evaluate_counts_training_images_and_their_copies(sift_run, stripes, tmp_path, capsys):
    tested = {row["path"] for row in read_rows(sift_run / "predictions.csv")}
    trained = [path for path in sorted(stripes.glob("flat/*")) if str(path) not in tested]
    root = make_class_directories(tmp_path / "images", {"flat": 2, "tall": 3}, seed=8)
    shutil.copy(trained[0], root / "flat/same.png")
    shutil.copy(min(tested), root / "flat/only tested.png")
    Image.open(trained[1]).save(root / "flat/again.jpg", quality=90)
    assert main(["evaluate", str(sift_run), str(root), "--json", str(tmp_path / "out.json")]) == 0
    assert "trained on 2 of them" in capsys.readouterr().out
    seen = json.loads((tmp_path / "out.json").read_text())["copies_of_training_images"]
    assert seen == [str(root / "flat/again.jpg"), str(root / "flat/same.png")]


def test_heatmap_includes_the_class_tokens_contribution(stripes, tiny_backbone, tmp_path):
    run = run_training(stripes, tmp_path, *tiny_backbone, "model.level_weights={whole:0.8,map:0.2}")
    model, images = salnet.load(run), [stripes / "flat/0.png"]
    full = model.explain(images)
    score = float(full.scores[0, 0] - full.bias[0])
    assert float(full.heatmap(0, "flat", "evidence").mean()) == pytest.approx(score, rel=0.03)
    model.head.level_weights[[level.name for level in model.extractor.levels].index("whole")] = 0
    ablated = model.explain(images)
    token_score = score - float(ablated.scores[0, 0] - ablated.bias[0])
    assert full.unplaced(0, "flat") == pytest.approx(token_score, abs=1e-4)
    assert token_score > 0.5 * score > 0.1
    offset = full.heatmap(0, "flat") - ablated.heatmap(0, "flat")
    torch.testing.assert_close(offset, torch.full_like(offset, token_score), atol=1e-4, rtol=0)
