"""The anomaly model, through the command line."""

import pytest
from forking import Program, run_command
from helpers import (
    QUICK,
    build_train_arguments,
    have_equal_tensors,
    make_class_directories,
    read_metrics,
    read_rows,
    run_training,
)
from PIL import Image

import salnet
from salnet.cli import main

ANOMALY = ["model=anomaly", *QUICK]


def read_test_labels(run):
    return sorted(row["label"] for row in read_rows(run / "predictions.csv"))


@pytest.fixture(scope="module")
def mvtec(tmp_path_factory):
    counts = {"train/good": 9, "test/good": 3, "test/bent": 2, "test/turned": 2}
    root = make_class_directories(tmp_path_factory.mktemp("mvtec"), counts, angles=[0, 0, 45, 90])
    for path in [*root.glob("test/bent/*"), *root.glob("test/turned/*")]:
        mask = Image.new("L", Image.open(path).size)
        mask.paste(255, (10, 10, 40, 40))
        directory = root / "ground_truth" / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        mask.save(directory / f"{path.stem}_mask.png")
    return root


def test_train_on_the_mvtec_layout(mvtec, tmp_path, capsys):
    run = run_training(mvtec, tmp_path / "run", *QUICK, "refit=true")
    model = salnet.load(run)
    assert (model.head.kind, model.extractor.settings.kind) == ("anomaly", "sift")
    assert len(model.training_images) == 12  # no defect, even in the refit
    assert read_test_labels(run) == ["bent"] * 2 + ["good"] * 3 + ["turned"] * 2
    assert read_metrics(run)["auroc"] == 1
    assert read_metrics(run)["pixel_auroc"] > 0  # the masks were paired
    assert main(["evaluate", str(run), str(mvtec)]) == 0
    assert "bent, turned as anomaly" in capsys.readouterr().out


def test_train_on_one_image_and_add(tmp_path):
    make_class_directories(tmp_path, {"one": 1, "more": 2})
    run = run_training(tmp_path / "one", tmp_path / "run", *QUICK)
    assert main(["add", str(run), str(tmp_path / "more"), "--output", str(tmp_path / "new")]) == 0
    before, after = salnet.load(run), salnet.load(tmp_path / "new")
    assert after.classes == ["good", "anomaly"]
    assert len(after.head.bank) == len(before.head.bank) + 2 * after.head.level.grid.cell_count


def test_train_without_a_split_tests_every_defect(tmp_path, capsys):
    root = make_class_directories(tmp_path / "images", {"cloth": 12, "bent": 1, "turned": 4})
    assert main(build_train_arguments(root, tmp_path / "run", *ANOMALY)) == 1
    assert "dataset.background" in capsys.readouterr().err
    run = run_training(root, tmp_path / "run", *ANOMALY, "dataset.background=cloth")
    labels = read_test_labels(run)
    assert (labels.count("bent"), labels.count("turned")) == (1, 4)
    assert 0 < labels.count("cloth") == 12 - len(salnet.load(run).training_images)


def test_train_saliency_refuses_an_unseen_test_class(tmp_path, capsys):
    counts = {"train/ok": 2, "train/bent": 2, "test/torn": 1}
    root = make_class_directories(tmp_path / "images", counts)
    assert main(build_train_arguments(root, tmp_path / "run", *QUICK)) == 1
    assert "'torn'" in capsys.readouterr().err


def test_train_on_two_ranks_matches_one(mvtec, tmp_path):
    overrides = [*ANOMALY, "model.bank=50"]
    expected = salnet.load(run_training(mvtec, tmp_path / "one", *overrides))
    arguments = build_train_arguments(mvtec, tmp_path / "two", *overrides, "trainer.devices=2")
    process = Program(run_command, arguments).finish()
    assert process.returncode == 0, process.stderr
    assert all(" s left" in line for line in process.stderr.splitlines()), process.stderr
    assert have_equal_tensors(salnet.load(tmp_path / "two"), expected)
