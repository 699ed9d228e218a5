"""Models from the command line: their run directories, determinism and maps."""

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    FEW_STEPS,
    QUICK,
    QUICK_NBNN,
    have_equal_tensors,
    make_class_directories,
    make_striped_image,
    read_metrics,
    read_rows,
    run_training,
)
from sklearn.metrics import balanced_accuracy_score

import salnet

RECIPES = {
    "sift": QUICK,
    "simplex": [*QUICK, "model.shared_weights=true", "model.constraint=simplex"],
    "backbone": [],
    "nbnn": QUICK_NBNN,
    "nbnn sift": [
        "model=nbnn",
        "features=sift",
        "model.fixations.grids=[2]",
        "model.fixations.count=20",
    ],
    "fusion": [
        "features=fusion",
        "features.parts.fisher=null",
        "features.parts.colour.gaussians=4",
        "features.parts.layout.gaussians=4",
        "features.parts.layout.bin_sizes=[4]",
        "+features@features.parts.ica=ica",
        "features.parts.ica.filters=8",
        "features.parts.ica.filter_size=6",
    ],
    "paper": [
        *QUICK,
        "experiment=paper",
        "features.levels=2",
        *FEW_STEPS,
        "model.compare.baseline.model.C=[0.1,1]",
        "model.lam=[0.1,1]",
        "model.gamma=1",
    ],
    "fisher": [
        "features=fisher",
        "features.bin_sizes=[3]",
        "features.gaussians=8",
        "features.levels=3",
    ],
}


@pytest.fixture(params=RECIPES)
def recipe(request, tiny_backbone):
    return (tiny_backbone if request.param == "backbone" else []) + RECIPES[request.param]


@pytest.fixture(scope="module")
def image_sets(tmp_path_factory):
    return {
        count: make_class_directories(
            tmp_path_factory.mktemp("stripes"), dict.fromkeys(["flat", "slant", "tall"], count)
        )
        for count in (9, 32)
    }


@pytest.fixture
def images(recipe, image_sets):
    return image_sets[32 if "features=backbone" in recipe else 9]  # random weights need more


@pytest.fixture(scope="module")
def runs(sift_run):
    return {tuple(QUICK): sift_run}


@pytest.fixture
def run(recipe, images, runs, tmp_path):
    if tuple(recipe) not in runs:
        runs[tuple(recipe)] = run_training(images, tmp_path / "first", *recipe)
    return runs[tuple(recipe)]


@pytest.fixture
def model(run):
    return salnet.load(run / "model.safetensors")


def test_train_outputs_describe_saved_model(run, model):
    names = {"config.yaml", "metrics.json", "model.safetensors", "predictions.csv", "report.html"}
    assert {file.name for file in run.iterdir()} == {*names, "review.csv", "validation.csv"}
    rows, metrics = read_rows(run / "predictions.csv"), read_metrics(run)
    best = model([row["path"] for row in rows]).max(1)
    truth, predicted = ([row[key] for row in rows] for key in ("label", "predicted"))
    assert [model.classes[index] for index in best.indices] == predicted
    assert best.values.tolist() == pytest.approx([float(row["score"]) for row in rows], abs=2e-3)
    assert metrics["accuracy"] == pytest.approx(balanced_accuracy_score(truth, predicted))
    assert metrics["accuracy"] > 0.75
    assert {"map", "accuracy"} <= metrics["baseline"].keys()
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["versions"]["torch"] in torch.__version__


# These draw every kind of random number. test_processes.py repeats SIFT's training.
@pytest.mark.parametrize("recipe", ["nbnn", "fusion", "paper"], indirect=True)
def test_train_with_cold_cache_is_deterministic(recipe, model, images, tmp_path, monkeypatch):
    monkeypatch.setenv("SALNET_CACHE", str(tmp_path / "cache"))
    assert have_equal_tensors(model, salnet.load(run_training(images, tmp_path / "run", *recipe)))


@pytest.mark.parametrize("size", [(80, 200), (200, 80)])
def test_heatmap_is_aligned_with_image(recipe, model, size):
    original, corner = make_striped_image(90, 5, size), np.s_[size[0] // 2 :, : size[1] // 2]
    pixels = np.array(original)
    pixels[corner] = np.array(make_striped_image(0, 6, size))[corner]
    explanation = model.explain([pixels, original])
    heatmap = explanation.heatmap(0, "flat")
    if "features=backbone" in recipe:  # random weights detect only that something changed
        change = heatmap - explanation.heatmap(1, "flat")
        heatmap = (change - change.median()).abs()
    assert torch.nn.functional.adaptive_avg_pool2d(heatmap[None], 2).argmax() == 2


def test_brightness_of_absent_class_is_low(model, stripes):
    explanation = model.explain(sorted((stripes / "flat").iterdir()))
    present, absent = (
        np.mean([explanation.brightness(index, name).max() for index in range(13)])
        for name in ("flat", "tall")
    )
    assert absent < 0.2 < 0.6 < present
