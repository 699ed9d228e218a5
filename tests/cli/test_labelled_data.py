"""The DATA argument of `evaluate` and `calibrate`."""

import copy
from argparse import Namespace

import pytest
from helpers import make_class_directories

from salnet import SalnetError
from salnet.cli.labelled_data import load_labelled_samples
from salnet.data.dataset import build_targets


@pytest.fixture(scope="module")
def model(sift_model):
    model = copy.deepcopy(sift_model)
    model.classes, model.decision.background = ["good", "crack", "dent"], 0
    return model


def load_samples(model, data, *overrides, groups=None):
    arguments = Namespace(data=data, overrides=list(overrides), groups=groups, masks=None)
    return load_labelled_samples(model, arguments)


@pytest.mark.parametrize(
    ("directories", "overrides", "expected"),
    [
        (["Crack", "good", "rust"], [], ["crack", "good", "rust"]),
        (["OK", "rust"], [], ["good", "rust"]),
        (["crack"], [], ["crack"]),
        (["gut", "rust"], ["dataset.background=gut"], ["good", "rust"]),
        (["good", "ok"], ["dataset.background=ok"], ["good", "good"]),
        (["rust"], ["dataset.background=none"], ["rust"]),
        (["test/good", "test/rust", "train/dent", "train/good"], [], ["good", "rust"]),
    ],
)
def test_load_labelled_samples_matches_names(model, tmp_path, directories, overrides, expected):
    make_class_directories(tmp_path, dict.fromkeys(directories, 1))
    samples = load_samples(model, tmp_path, *overrides)
    assert [sample.label_names for sample in samples] == [(name,) for name in expected]
    targets = model.decision.get_alarm_targets(build_targets(samples, 3))
    assert targets.tolist() == [-1 if name == "good" else 1 for name in expected]


@pytest.mark.parametrize("directories", [["gut", "crack"], ["rust"], ["good", "ok", "crack"]])
def test_load_labelled_samples_refuses_names_that_may_mean_good(model, tmp_path, directories):
    make_class_directories(tmp_path, dict.fromkeys(directories, 1))
    with pytest.raises(SalnetError, match=r"dataset\.background=NAME"):
        load_samples(model, tmp_path)


def test_load_labelled_samples_reads_table_of_test_rows(model, tmp_path):
    make_class_directories(tmp_path, {"images": 4})
    rows = ["0.png,good,a", "1.png,good,a", "2.png,dent,b", "3.png,rust,c"]
    lines = ["path,outcome,piece,split", *(f"{row},test" for row in rows)]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    overrides = ["dataset.columns.label=outcome", "dataset.columns.group=piece"]
    samples = load_samples(model, tmp_path / "labels.csv", *overrides)
    assert [sample.labels for sample in samples] == [(0,), (0,), (2,), ()]
    assert [sample.source_group for sample in samples] == ["a", "a", "b", "c"]
    assert samples[0].group == samples[1].group != samples[2].group


def test_load_labelled_samples_applies_groups_and_corrections(model, tmp_path):
    root = make_class_directories(tmp_path / "data", {"train/ok": 1, "test/ok": 2, "test/rust": 1})
    (tmp_path / "fix.csv").write_text("path,label\ntest/ok/1.png,dent\ntrain/ok/0.png,crack\n")
    samples = load_samples(model, root, f"dataset.corrections={tmp_path}/fix.csv", groups=r"(\d)\.")
    assert [sample.label_names for sample in samples] == [("good",), ("dent",), ("rust",)]
    assert samples[0].group == samples[2].group != samples[1].group


def test_load_labelled_samples_refuses_other_settings(model, stripes):
    with pytest.raises(SalnetError, match="seed=1"):
        load_samples(model, stripes, "seed=1")
