"""`salnet train`."""

import shutil
import sys

import pytest
import torch
import yaml
from helpers import (
    FEW_STEPS,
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
from salnet.cli.run import Run

SIFT = ["features=sift", "features.words=8", "features.bin_sizes=[4]"]
TINY = [*SIFT, "features.levels=1", "model=svm", "model.C=1"]
SALIENCY = [*SIFT, "features.levels=2", "model.C=2", "model.lam=0.5", "model.gamma=7"]
SALIENCY += FEW_STEPS


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_class_directories(tmp_path_factory.mktemp("images"), {"flat": 8, "tall": 8})


@pytest.fixture(scope="module")
def tiny_run(images, tmp_path_factory):
    return run_training(images, tmp_path_factory.mktemp("run"), *TINY)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.root=/no/such/path", "/no/such/path"),
        ("dataset.root=", "dataset.root"),
        ("dataset.train_per_class=8", "'flat' has 8 images"),
        ("dataset.splits=0", "dataset.splits=0"),
        ("dataset=imagenet", "Choose from"),
        ("features.words=0", "features.words=0"),
        ("features.words=60000", "words=60000"),
        ("features.step=1.5", "features.step=1.5"),
        ("features.bin_sizes=[]", "features.bin_sizes"),
        ("features.levels=9", "features.levels=9"),
        ("features.wrods=9", "features.wrods"),
        ("model.lam=-1", "model.lam=-1"),
        ("model.C=nan", "model.C=nan"),
        ("model.C=1,2", "--multirun"),
        ("model.constraint=box", "model.constraint=box"),
        ("trainer.accelerator=abacus", "trainer.accelerator=abacus"),
        ("trainer.logger=paper", "trainer.logger=paper"),
        ("trainer.logger=true", "trainer.logger=True"),
        ("trainer.logger={_target_:no.Such}", "trainer.logger: Error locating target 'no.Such'"),
        ("+features.colour=1", "features.colour is not a setting"),
        ("trainer.devcies=2", "devcies"),
        ("seed=x", "seed=x"),
        ("scene15", "key=value"),
    ],
)
def test_train_names_an_invalid_setting(override, message, images, tmp_path, capsys):
    assert main(build_train_arguments(images, tmp_path / "run", *SIFT, override)) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3


@pytest.mark.parametrize(
    ("counts", "overrides", "message"),
    [
        ({}, [], "images"),
        ({"a": 4, "b": 1}, [], "'b' has too few"),
        ({"good": 4}, ["model=saliency"], "two or more classes"),
    ],
)
def test_train_refuses_too_few_classes_or_images(counts, overrides, message, tmp_path, capsys):
    (tmp_path / "images").mkdir()
    root = make_class_directories(tmp_path / "images", counts)
    assert main(build_train_arguments(root, tmp_path / "run", *overrides)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_train_falls_back_from_an_unsupported_gpu(images, tmp_path, monkeypatch, capsys):
    create_ones = torch.ones

    def fail_on_gpu(*shape, **options):
        if options.get("device") == "cuda:93":
            raise RuntimeError("CUDA error: no kernel image is available")
        return create_ones(*shape, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_on_gpu)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(Run, "execute", lambda run: None)
    arguments = build_train_arguments(images, tmp_path, *TINY, "trainer.devices=[93]")
    assert main([*arguments, "trainer.accelerator=auto"]) == 0
    assert "Using the CPU, since the GPU cannot run: CUDA error" in capsys.readouterr().out
    assert main([*arguments, "trainer.accelerator=cuda"]) == 1
    assert "trainer.accelerator=cuda: Cannot use the device cuda:93" in capsys.readouterr().err


def test_train_lists_or_skips_unreadable_images(images, tiny_run, tmp_path, capsys):
    root = shutil.copytree(images, tmp_path / "images")
    (root / "flat/empty.jpg").touch()
    (root / "tall/cut.png").write_bytes((root / "tall/0.png").read_bytes()[:999])
    assert main(build_train_arguments(root, tmp_path / "run", *TINY)) == 1
    error = capsys.readouterr().err
    assert all(part in error for part in ("empty.jpg", "cut.png", "dataset.skip_unreadable=true"))
    run = run_training(root, tmp_path / "run", *TINY, "dataset.skip_unreadable=true")
    assert len(read_metrics(run)["skipped"]) == 2
    assert have_equal_tensors(salnet.load(run), salnet.load(tiny_run))


def test_train_overwrites_only_on_request_and_on_success(images, tiny_run, tmp_path, capsys):
    run, project = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "project"
    project.mkdir()
    (project / "config.yaml").write_text("user's")
    assert main(build_train_arguments(images, run, *TINY, "features.words=60000", "overwrite=true"))
    for output in (run, project):
        assert main(build_train_arguments(images, output, *TINY, "seed=1")) == 1
        assert "overwrite=true" in capsys.readouterr().err
    assert (project / "config.yaml").read_text() == "user's"
    assert have_equal_tensors(salnet.load(run), salnet.load(tiny_run))
    run_training(images, run, *TINY, "seed=1", "overwrite=true")
    assert not have_equal_tensors(salnet.load(run), salnet.load(tiny_run))


def test_train_takes_paths_literally(images, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "é x,[1]=(2) ${y}'s \\ ~"
    shutil.copytree(images, tmp_path / name)
    run_training(f"~/{name}", f"~/{name} run", *TINY)
    config = yaml.safe_load((tmp_path / f"{name} run/config.yaml").read_text())
    assert config["dataset"]["root"] == f"~/{name}"


def test_train_uses_explicit_hyperparameters_on_every_split(images, tmp_path):
    metrics = read_metrics(run_training(images, tmp_path, *SALIENCY, "dataset.splits=2"))
    assert [metrics["settings"]["2"][key] for key in ("C", "lam", "gamma")] == [2, 0.5, 7]
    assert len(metrics["splits"]) == 2
    assert {"1", "1+2"} <= metrics["levels"].keys() & metrics["baseline"]["levels"].keys()


def test_train_keeps_features_and_flags_when_a_second_class_arrives(
    tiny_backbone, tmp_path, capsys
):
    recipe = [override for override in tiny_backbone if override != "features=backbone"]
    for counts, kind in [({"good": 9}, "anomaly"), ({"good": 9, "bent": 9}, "saliency")]:
        root = make_class_directories(tmp_path / "images", counts)
        run = run_training(root, tmp_path / kind, *recipe)
        config = yaml.safe_load((run / "config.yaml").read_text())
        assert (config["features"]["kind"], config["model"]["kind"]) == ("backbone", kind)
        assert "flagged" in read_rows(run / "predictions.csv")[0]
    assert "dataset.background=" not in capsys.readouterr().out


def test_train_says_how_to_name_the_normal_class(images, tmp_path, capsys):
    run = run_training(images, tmp_path, *TINY)
    assert "dataset.background=" in capsys.readouterr().out
    assert "flagged" not in read_rows(run / "predictions.csv")[0]


def test_train_ignores_the_test_images(tmp_path):
    models = []
    for seed in (1, 2):
        root = make_class_directories(tmp_path / f"images{seed}", {"train/a": 6, "train/b": 6})
        make_class_directories(root, {"test/a": seed, "test/b": 3}, seed)
        run = run_training(root, tmp_path / f"run{seed}", *SIFT, *FEW_STEPS, "features.levels=2")
        models.append(salnet.load(run))
    assert have_equal_tensors(*models)


def test_train_uses_a_validation_split_and_reports_leaked_copies(tmp_path, capsys):
    for seed, split in enumerate(("train", "val", "test")):
        make_class_directories(tmp_path / "images" / split, {"a": 4, "b": 4}, seed)
    copy = shutil.copy(tmp_path / "images/train/a/0.png", tmp_path / "images/test/a/copy.png")
    run = run_training(tmp_path / "images", tmp_path / "run", *TINY)
    assert "8 training, 8 validation, 9 test" in capsys.readouterr().out
    assert read_metrics(run)["copies_of_training_images"] == [str(copy)]
    assert not read_metrics(run)["at_chance"]  # though 8 validation images cannot be significant
    assert all(row["probability"] for row in read_rows(run / "predictions.csv"))


def test_train_gives_no_probability_for_three_images_per_class(tmp_path):
    root = make_class_directories(tmp_path / "images", {"a": 3, "b": 3})
    run = run_training(root, tmp_path / "run", "features=sift")
    assert (read_metrics(run)["accuracy"], read_metrics(run)["at_chance"]) == (1, False)
    assert [row["probability"] for row in read_rows(run / "predictions.csv")] == ["", ""]


def test_train_separates_classes_that_are_mirror_images(tmp_path):
    root = make_class_directories(tmp_path / "images", {"left": 8, "right": 8}, angles=(45, -45))
    run = run_training(root, tmp_path / "run", *QUICK, "features.levels=1", "model=svm")
    assert read_metrics(run)["accuracy"] == 1


def test_train_names_conflicting_labels_and_unlabelled_images(images, tmp_path, capsys):
    root = shutil.copytree(images, tmp_path / "images")
    for name in ("tall/twice.png", "unlabelled.png"):
        shutil.copy(root / "flat/0.png", root / name)
    conflicts = read_metrics(run_training(root, tmp_path / "run", *TINY))["conflicting_labels"]
    assert conflicts == [str(root / "flat/0.png"), str(root / "tall/twice.png")]
    output = capsys.readouterr().out
    assert "twice.png" in output
    assert "unlabelled.png" in output


def test_train_checks_images_alike_from_a_warm_and_a_cold_cache(images, tmp_path, monkeypatch):
    root, inputs = shutil.copytree(images, tmp_path / "images"), []
    monkeypatch.setattr(Run, "execute", lambda run: inputs.append((run.splits, run.metrics)))
    for cache in ("warm", "warm", "edit", "warm", "cold"):
        if cache == "edit":
            shutil.copy(root / "flat/0.png", root / "tall/0.png")
        else:
            monkeypatch.setenv("SALNET_CACHE", str(tmp_path / cache))
            run_training(root, tmp_path / "run", *TINY)
    assert inputs[0] == inputs[1] != inputs[2] == inputs[3]
    assert len(inputs[2][1]["conflicting_labels"]) == 2


def test_sweep_logs_rounds_and_ignores_lightnings_limits(images, tmp_path, capsys):
    limits = ["trainer.max_epochs=0", "trainer.precision=bf16-mixed", "trainer.strategy=ddp_spawn"]
    run_training(images, tmp_path, "-m", *SALIENCY, *limits, "trainer.logger=csv,tensorboard")
    assert "Ignoring trainer.max_epochs" in capsys.readouterr().out
    (log,) = (tmp_path / "0").rglob("metrics.csv")
    assert any(row["objective/2/w"] for row in read_rows(log))
    assert any((tmp_path / "1").rglob("events.out.tfevents.*"))
    expected = salnet.load(run_training(images, tmp_path / "plain", *SALIENCY))
    assert have_equal_tensors(salnet.load(tmp_path / "0"), expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("features.levels=2,9", "features.levels=9"),
        ("trainer.logger=csv,tensorbord", "tensorbord"),
        ("trainer.devices=1,2", "cannot vary trainer.devices"),
    ],
)
def test_sweep_is_validated_before_its_first_run(override, message, images, tmp_path, capsys):
    assert main(build_train_arguments(images, tmp_path / "runs", "-m", *SIFT, override)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def executed_seeds(monkeypatch):
    """Runs only write metrics.json. Seed 1's first is interrupted once saved, but not counted."""
    seeds = []

    def execute(run):
        seeds.append(run.settings.seed)
        run.directory.path.mkdir(parents=True, exist_ok=True)
        (run.directory.path / "metrics.json").write_text(str(run.settings.seed))
        if seeds[-1] == 1 and seeds.count(1) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "execute", execute)
    return seeds


@pytest.mark.parametrize("output", ["sweep", "null"])
def test_sweep_resumes_where_it_stopped(output, images, executed_seeds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = build_train_arguments(images, output, "-m", *TINY, "seed=0,1,2")
    assert (main(arguments), main(arguments), executed_seeds) == (130, 0, [0, 1, 1, 2])
    assert sorted(path.parent.name for path in tmp_path.rglob("metrics.json")) == ["0", "1", "2"]
    assert not list(tmp_path.rglob(".unfinished*"))
    if output == "sweep":  # a finished sweep is not overwritten
        assert (main(arguments), len(executed_seeds)) == (1, 4)


def test_sweep_does_not_resume_over_another_sweep(images, executed_seeds, tmp_path):
    arguments = build_train_arguments(images, tmp_path, "-m", *TINY)
    assert main([*arguments, "seed=1,0"]) == 130
    assert main([*arguments, "seed=2,3", "overwrite=true"]) == 0
    assert main([*arguments, "seed=1,0"]) == 1
    assert (tmp_path / "0/metrics.json").read_text() == "2"
