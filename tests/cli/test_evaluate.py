"""`salnet evaluate`: unseen kinds, warnings, parts and the comparison of two models."""

import copy
import json
import shutil

import pytest
from helpers import make_class_directories, read_rows
from scipy.stats import binomtest

import salnet
from salnet.cli import main


@pytest.fixture(scope="module")
def model(stripes):
    paths = sorted([*stripes.glob("flat/*"), *stripes.glob("tall/*")])
    labels = [{"flat": "good", "tall": "crack"}[path.parent.name] for path in paths]
    features = salnet.SiftSettings(words=16, bin_sizes=[4], levels=1)
    return salnet.fit(paths, labels, features, {"kind": "svm", "C": 10}, decision={"recall": 0.9})


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The model flags "crack" and "rust", but "stain" looks good."""
    counts = {"good": 6, "crack": 4, "rust": 2, "stain": 6}
    return make_class_directories(tmp_path_factory.mktemp("new"), counts, 7, [0, 90, 90, 0])


def run_evaluate(model, data, directory, *arguments):
    salnet.save(model, directory / "model.safetensors")
    arguments = [directory, data, *arguments, "--json", directory / "out.json"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    return json.loads((directory / "out.json").read_text())


def test_evaluate_counts_unseen_kinds_and_leads_with_shortfall(model, images, tmp_path, capsys):
    outputs = ["--csv", tmp_path / "out.csv", "--report", tmp_path / "out.html"]
    metrics = run_evaluate(model, images, tmp_path, *outputs)
    assert metrics["decision"]["recall"] == 0.5
    kinds = {kind: (entry["missed"], entry["unseen"]) for kind, entry in metrics["by_kind"].items()}
    assert kinds == {"stain": (6, True), "crack": (0, False), "rust": (0, True)}
    assert metrics["confusion"]["rust"] == {"fail: crack": 2}
    rows = [row for row in read_rows(tmp_path / "out.csv") if row["label"] == "rust"]
    assert [(row["verdict"], row["predicted"]) for row in rows] == [("fail", "crack")] * 2
    output, page = capsys.readouterr().out, (tmp_path / "out.html").read_text("utf-8")
    remedy = "salnet calibrate MODEL DATA --recall 0.9"
    assert output.index(remedy) < output.index("AUROC")
    assert page.index(remedy) < page.index("6 of 12 missed")


def test_evaluate_warns_of_stale_calibration(model, images, tmp_path, capsys):
    tuned = copy.deepcopy(model)
    next(tuned.head.parameters()).mul_(2)
    for candidate in (model, tuned):
        run_evaluate(candidate, images, tmp_path)
        assert ("weights have changed" in capsys.readouterr().out) == (candidate is tuned)


def test_evaluate_compare_tests_by_part(model, images, tmp_path, capsys):
    """The old model flags everything. A part is three consecutive images of one class."""
    old = copy.deepcopy(model)
    old.set_threshold(value=-100)
    salnet.save(old, tmp_path / "old.safetensors")
    rows = [
        f"{path},{path.parent.name},{path.parent.name}{int(path.stem) // 3}"
        for path in images.glob("*/*")
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    arguments = [
        "--compare",
        tmp_path / "old.safetensors",
        "--csv",
        tmp_path / "out.csv",
        "--report",
        tmp_path / "out.html",
    ]
    comparison = run_evaluate(model, tmp_path / "labels.csv", tmp_path, *arguments)["comparison"]
    assert {change["part"] for change in comparison["changes"]} == {
        "good0",
        "good1",
        "stain0",
        "stain1",
    }
    assert comparison["tests"] == {
        "all": {"changed": 4, "better": 2, "worse": 2, "p": 1},
        "defective": {"changed": 2, "better": 0, "worse": 2, "p": binomtest(0, 2).pvalue},
        "normal": {"changed": 2, "better": 2, "worse": 0, "p": binomtest(2, 2).pvalue},
    }
    changed = {
        r["path"] for r in read_rows(tmp_path / "out.csv") if r["verdict"] != r["old_verdict"]
    }
    assert changed == {change["path"] for change in comparison["changes"]}
    assert "(stain): fail -> pass, in part stain1" in capsys.readouterr().out
    assert (tmp_path / "out.html").read_text("utf-8").count("old model: fail") == 12


def test_evaluate_compare_without_normal_class(
    sift_model, sift_run, model, stripes, tmp_path, capsys
):
    swapped = copy.deepcopy(sift_model)
    swapped.classes = sift_model.classes[::-1]
    tests = run_evaluate(swapped, stripes, tmp_path, "--compare", sift_run)["comparison"]["tests"]
    assert tests == {"all": {"changed": 25, "better": 0, "worse": 25, "p": pytest.approx(2**-24)}}
    assert "the new model is worse" in capsys.readouterr().out
    salnet.save(model, tmp_path / "model.safetensors")
    assert main(["evaluate", str(sift_run), str(stripes), "--compare", str(tmp_path)]) == 1
    assert "normal class in both" in capsys.readouterr().err


def test_evaluate_shows_joined_parts(model, images, tmp_path):
    root = shutil.copytree(images / "good", tmp_path / "data/good").parent
    shutil.copy(root / "good/0.png", root / "good/again.png")
    metrics = run_evaluate(model, root, tmp_path, "--report", tmp_path / "out.html")
    assert metrics["part_count"] == 6
    page = (tmp_path / "out.html").read_text("utf-8")
    section = page.partition('<section id="parts">')[2].partition("</section>")[0]
    assert section.count('class="path"') == 2 and "again.png" in section
    assert "Misses unknown" in page


def test_evaluate_refuses_to_overwrite_its_table(sift_run, tmp_path, capsys):
    (table := tmp_path / "labels.csv").write_text("path,label\n")
    assert main(["evaluate", str(sift_run), str(table), "--csv", str(table)]) == 1
    assert "would overwrite" in capsys.readouterr().err
