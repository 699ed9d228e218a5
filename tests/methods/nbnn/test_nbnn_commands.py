"""NBNN on images, through the command line."""

import pytest
import torch
from helpers import (
    QUICK_NBNN,
    make_class_directories,
    make_striped_image,
    read_metrics,
    run_training,
)

import salnet
from salnet.cli import main


@pytest.fixture(scope="module")
def run(stripes, tmp_path_factory):
    return run_training(stripes, tmp_path_factory.mktemp("nbnn"), *QUICK_NBNN)


def test_add_with_a_new_class(run, tmp_path, capsys):
    make_class_directories(tmp_path / "new", {"backslant": 3, "flat": 1}, seed=9, angles=(135, 0))
    output = tmp_path / "more.safetensors"
    arguments = ["add", str(run), str(tmp_path / "new"), "--output", str(output)]
    assert main(arguments) == 0
    before, after = salnet.load(run), salnet.load(output)
    assert after.classes == [*before.classes, "backslant"]
    assert len(after.head.labels) == len(before.head.labels) + 4
    assert torch.equal(before.extractor.source.filters, after.extractor.source.filters)
    scores = after([make_striped_image(angle, 77) for angle in (0, 45, 90, 135)])
    assert scores.argmax(1).tolist() == [0, 1, 2, 3]
    assert after.probabilities(scores).shape == (4, 4)
    assert main(arguments) == 1
    assert "already exists" in capsys.readouterr().err


def test_add_with_a_missing_file_changes_nothing(run):
    model = salnet.load(run)
    with pytest.raises(salnet.SalnetError, match="missing"):
        model.add([make_striped_image(0, 0), "missing.png"], ["new", "new"])
    assert (len(model.classes), len(model.head.labels)) == (3, 28)


def test_explain_locates_fixations(run):
    explanation = salnet.load(run).explain([make_striped_image(0, 0, (60, 150))])
    positions = explanation.fixations(0)
    assert positions.shape == (20, 2)
    assert ((positions > 0) & (positions < torch.tensor([60, 150]))).all()
    assert float(explanation.heatmap(0, kind="saliency").mean()) == pytest.approx(1, abs=0.05)


def test_train_reports_fixation_counts_and_filters(run):
    assert list(read_metrics(run)["levels"]) == ["1", "2", "5", "10", "20"]
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "Learned filters" in page
    assert '<text x="200.0" y="111">20</text>' in page


def test_train_on_one_grayscale_image_per_class(stripes, tmp_path):
    for path in make_class_directories(tmp_path / "set", {"a": 4, "b": 4, "c": 4}).rglob("*.png"):
        angle = 60 * "abc".index(path.parent.name)
        make_striped_image(angle, int(path.stem)).convert("L").save(path)
    overrides = [*QUICK_NBNN, "dataset.train_per_class=1", "model.baseline=false"]
    color_variation = []
    for name, extra in [("training", []), ("external", [f"features.filter_images={stripes}"])]:
        output = run_training(tmp_path / "set", tmp_path / name, *overrides, *extra)
        assert read_metrics(output)["accuracy"] > 0.7  # chance is a third
        color_variation.append(salnet.load(output).extractor.source.filters.std(1).mean())
    assert color_variation[1] > 10 * color_variation[0]  # only filter_images has colour


def test_train_with_the_literal_recipe(stripes, tmp_path):
    overrides = [*QUICK_NBNN[1:], "model.fixations.scales=[1,1.5]", "model.baseline=false"]
    output = run_training(stripes, tmp_path, "experiment=kanan", *overrides)
    assert read_metrics(output)["accuracy"] > 0.75
