import csv
from dataclasses import replace
from pathlib import Path

import pytest

from salnet import SalnetError
from salnet.data.dataset import Dataset, Sample
from salnet.data.labels.corrections import apply_corrections

PATHS = ["/set/good/1.png", "/set/good/2.png", "/set/crack/1.png", "/set/dent/3.png"]
SAMPLES = [Sample(Path(p), (k,), mask=Path("m")) for p, k in zip(PATHS, [2, 2, 0, 1], strict=True)]
DATASET = Dataset(["crack", "dent", "good"], SAMPLES[:3], SAMPLES[3:], background=2)


def correct_labels(tmp_path, rows, dataset=DATASET):
    with open(tmp_path / "fix.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return apply_corrections(dataset, str(tmp_path / "fix.csv"))


def list_names(dataset):
    return [";".join(sample.get_label_names(dataset.classes)) for sample in dataset.samples]


def test_apply_corrections_relabels_and_drops_emptied_class(tmp_path):
    dataset = correct_labels(tmp_path, [("2.png", "Dent"), ("crack/1.png", "good")])
    assert list_names(dataset) == ["good", "dent", "good", "dent"]
    assert (dataset.classes, dataset.background, len(dataset.test)) == (["dent", "good"], 1, 1)
    assert dataset.train[2].mask is None


def test_apply_corrections_adds_first_defect_to_good_images(tmp_path):
    good_only = Dataset(["cloth"], [replace(sample, labels=(0,)) for sample in SAMPLES])
    dataset = correct_labels(tmp_path, [(PATHS[1], "tear")], good_only)
    assert list_names(dataset) == ["cloth", "tear", "cloth", "cloth"]
    assert dataset.background == 0


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("1.png", "dent")], "row 2: 1.png is ambiguous: it matches /set/good/1.png, /set/crack"),
        ([("ood/2.png", "dent")], "matches no image"),
        ([("", "dent")], "matches no image"),
        ([("2.png", "godo")], "'godo' is not one of the classes"),
        ([("2.png", "")], "blank"),
        ([("2.png", "dent", "crack")], "more cells"),
        ([("2.png", "dent"), ("good/2.png", "crack")], "row 3: .* earlier row"),
    ],
)
def test_apply_corrections_refuses_invalid_rows(tmp_path, rows, cause):
    with pytest.raises(SalnetError, match=cause):
        correct_labels(tmp_path, rows)


@pytest.mark.parametrize("content", [None, b"file,class\n", b"path,label\n\xff,dent\n"])
def test_apply_corrections_refuses_invalid_file(tmp_path, content):
    if content:
        (tmp_path / "fix.csv").write_bytes(content)
    with pytest.raises(SalnetError, match=r"dataset\.corrections.*fix\.csv"):
        apply_corrections(DATASET, str(tmp_path / "fix.csv"))
