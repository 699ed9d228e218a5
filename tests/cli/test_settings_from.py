"""Training again after labels change, with and without `settings_from`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK,
    build_train_arguments,
    have_equal_tensors,
    make_class_directories,
    read_metrics,
    read_rows,
    run_training,
)

import salnet
from salnet.cli import main
from salnet.cli.config import read_settings

TINY = ["features=sift", "features.words=8", "features.bin_sizes=[4]", "features.levels=1"]
TINY += ["model=svm", "model.C=[1,10]"]


def read_test_paths(run):
    return {row["path"] for row in read_rows(run / "predictions.csv")}


def assert_same_scores(first_run, second_run, images):
    first, second = (salnet.load(run)(images) for run in (first_run, second_run))
    torch.testing.assert_close(first, second, atol=0.02, rtol=0)


def test_train_reuses_cached_features_after_relabelling(tmp_path, monkeypatch):
    root = make_class_directories(tmp_path / "images", {"a": 66, "b": 66})
    recipe = [*TINY, "dataset.groups=none"]
    monkeypatch.setenv("SALNET_CACHE", str(tmp_path / "warm"))
    tested = read_test_paths(run_training(root, tmp_path / "first", *recipe))
    cached = {path: path.stat().st_ino for path in tmp_path.glob("warm/features/*/*")}
    for path in tested & set(map(str, root.glob("a/[1-4]*"))):
        Path(path).rename(root / "b" / f"moved {Path(path).name}")
    warm = run_training(root, tmp_path / "second", *recipe)
    assert any(Path(path).parent.name == "a" for path in read_test_paths(warm) - tested)
    assert cached == {path: path.stat().st_ino for path in tmp_path.glob("warm/features/*/*")}
    monkeypatch.setenv("SALNET_CACHE", str(tmp_path / "cold"))
    cold = run_training(root, tmp_path / "third", *recipe)
    assert have_equal_tensors(salnet.load(warm), salnet.load(cold))


@pytest.mark.parametrize("features", ["sift", "backbone", "fusion"])
def test_settings_from_reproduces_a_run(features, stripes, sift_run, tiny_backbone, tmp_path):
    parts = ["colour=null", "layout=null", "fisher.gaussians=2", "fisher.components=4"]
    fusion = ["features=fusion", "model=svm", *(f"features.parts.{part}" for part in parts)]
    recipe = {"sift": QUICK, "backbone": tiny_backbone, "fusion": fusion}[features]
    first = sift_run if features == "sift" else run_training(stripes, tmp_path / "a, b", *recipe)
    second = run_training(stripes, tmp_path / "second", *recipe, f"settings_from={first}")
    overrides = read_metrics(first)["overrides"]
    assert read_metrics(second)["overrides"] == overrides
    assert {"sift": "features.", "backbone": "model.lam=", "fusion": "{fisher "}[features] in str(
        overrides
    )
    assert read_test_paths(second) == read_test_paths(first)
    assert_same_scores(first, second, sorted(stripes.glob("*/1.png")))
    assert read_settings([*recipe, f"settings_from={first}", "model.C=7"]).model["C"] == 7


def test_settings_from_without_a_scale_uses_the_coarsest(tmp_path, capsys):
    """As in metrics.json of salnet 0.3. These classes are identical, which invites finer scales."""
    root = make_class_directories(tmp_path / "images", {"a": 8, "b": 8}, angles=(0, 0))
    recipe = [*TINY[:3], "model=svm", "seed=3"]
    first = run_training(root, tmp_path / "first", *recipe, "features.levels=1")
    (first / "metrics.json").write_text(json.dumps({"overrides": ["model.C=1"]}))
    capsys.readouterr()
    second = run_training(root, tmp_path / "second", *recipe[:-1], f"settings_from={first}")
    assert "Trying a finer" not in capsys.readouterr().out
    assert read_test_paths(second) == read_test_paths(first)


@pytest.fixture(scope="module", params=["refit=false", "refit=true"])
def earlier_run(request, stripes, tmp_path_factory):
    return run_training(stripes, tmp_path_factory.mktemp("earlier"), *TINY, request.param)


def test_settings_from_keeps_the_split_under_another_seed(earlier_run, stripes, tmp_path):
    run = run_training(stripes, tmp_path, *TINY, f"settings_from={earlier_run}", "seed=5")
    assert read_test_paths(run) == read_test_paths(earlier_run)
    assert read_metrics(run)["split_seed"] == 0


def test_settings_from_never_tests_on_earlier_training_images(
    earlier_run, stripes, tmp_path, capsys
):
    recipe = [*TINY, f"settings_from={earlier_run}"]
    run = run_training(stripes, tmp_path / "run", *recipe, "dataset.train_per_class=3")
    assert read_test_paths(run) <= read_test_paths(earlier_run)
    assert "Excluding" in capsys.readouterr().out
    root = make_class_directories(tmp_path / "images", {"train/flat": 3, "train/tall": 3}, seed=9)
    (root / "test/flat").mkdir(parents=True)
    trained = set(stripes.glob("flat/*")) - set(map(Path, read_test_paths(earlier_run)))
    shutil.copy(min(trained), root / "test/flat/renamed.png")
    assert main(build_train_arguments(root, tmp_path / "refused", *recipe)) == 1
    assert "every test image" in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides", [None, ["output=elsewhere"], ["model.C=${seed}"], ["features.weights=other"]]
)
def test_settings_from_accepts_only_search_results(overrides, tmp_path):
    if overrides:
        content = json.dumps({"overrides": overrides, "split_seed": 0})
        (tmp_path / "metrics.json").write_text(content)
    with pytest.raises(salnet.SalnetError, match=r"settings_from=.* is not a finished run"):
        read_settings([f"settings_from={tmp_path}"])
