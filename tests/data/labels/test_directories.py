import os
import shutil
import unicodedata
from collections import Counter

import pytest
from helpers import make_class_directories
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from salnet.data.datasets.registry import load_dataset
from salnet.data.inputs import build_dataset
from salnet.data.labels.directories import read_tree
from salnet.data.scanning import format_excluded_files, scan_directory
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError


def load_directory(root, **settings):
    return load_dataset(DatasetSettings("folder", str(root), **settings))


def count_classes(dataset, part):
    return dict(Counter(dataset.classes[sample.labels[0]] for sample in getattr(dataset, part)))


def test_load_dataset_hidden_nested_and_linked_files(tmp_path):
    root = make_class_directories(tmp_path / "set", {"a": 2, "b": 2})
    image = root / "a/0.png"
    for name in (
        ".DS_Store",
        "a/Thumbs.db",
        "a/._0.png",
        "a/notes.txt",
        "docs/read.md",
        "b/x.pdf",
    ):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("not an image")
    for copy in (
        "__MACOSX/a/0.png",
        ".ipynb_checkpoints/0.png",
        "a/.ipynb_checkpoints/0.png",
        "a/deep/er/1.PNG",
        "a/no-suffix",
    ):
        (root / copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, root / copy)
    (root / "b/linked").symlink_to(make_class_directories(tmp_path / "elsewhere", {"more": 3}))
    (root / "b/file.png").symlink_to(image)
    (root / "b/loop").symlink_to(root / "b")
    (root / "b/up").symlink_to(root)
    assert count_classes(load_directory(root), "train") == {"a": 4, "b": 6}


@pytest.mark.parametrize(
    "names",
    [("train", "val", "test"), ("Train", "validation", "TEST"), ("training", "Valid", "Testing")],
)
@pytest.mark.parametrize("wrapper", ["", "unzipped"])
def test_load_dataset_predefined_split(names, wrapper, tmp_path):
    contents = (
        {"a": 3, "b": 3, "café": 3},
        {"B": 1},
        {"b": 2, unicodedata.normalize("NFD", "café"): 1},
    )
    for name, classes in zip(names, contents, strict=True):
        make_class_directories(tmp_path / wrapper / name, classes)
    dataset = load_directory(tmp_path)
    assert dataset.classes == ["a", "b", "café"]
    assert (count_classes(dataset, "val"), count_classes(dataset, "test")) == (
        {"b": 1},
        {"b": 2, "café": 1},
    )


def test_load_dataset_val_without_test(tmp_path):
    make_class_directories(tmp_path, {"train/a": 2, "train/b": 2, "val/b": 1})
    assert (count_classes(load_directory(tmp_path), "test"), load_directory(tmp_path).val) == (
        {"b": 1},
        [],
    )


def test_load_dataset_class_named_train(tmp_path):
    assert load_directory(make_class_directories(tmp_path, {"bus": 1, "train": 1})).classes == [
        "bus",
        "train",
    ]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ([], "No class directories"),
        (["train/a", "train/b", "test/zebra"], "'zebra'"),
        (["train/a", "train/b", "test"], "no class directories"),
        (["train", "test"], "no class directories"),
        (["train/a", "train/b", "extra"], "beside another directory"),
        (["train/a", "train/b", "unsorted/a", "unsorted/b"], "rename it train, val or test"),
        (["train/images", "valid/images"], "no class directories"),
        (["val/a", "test/a"], "no train directory"),
        (["cats_train", "cats_test", "dogs_train", "dogs_test"], "no class directories"),
        (["alpha/cat", "alpha/dog", "beta/cat", "beta/dog"], "either could be the classes"),
        (["A/cat", "A/dog", "B/dog"], "either could be the classes"),
        ([f"{n}/{name}" for n in range(5) for name in ("cat", "dog")], "either could be"),
        (["test/x", "test/y", "control/x", "control/y"], "beside another directory"),
    ],
)
def test_load_dataset_ambiguous_layout(directories, message, tmp_path):
    with pytest.raises(SalnetError, match=message):
        load_directory(make_class_directories(tmp_path, dict.fromkeys(directories, 1)))


def test_load_dataset_single_class_with_subdirectory(tmp_path):
    assert load_directory(make_class_directories(tmp_path, {"only": 2, "only/sub": 1})).classes == [
        "only"
    ]


def touch_images(root, *directories):
    """An empty image file in each directory: layouts are read from names alone."""
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        (root / directory / "0.png").touch()
    return root


def read_layout(root, known=()):
    return {
        split: {
            name: [image.parent.relative_to(root).as_posix() for image in images]
            for name, images in classes.items()
        }
        for split, classes in read_tree(root, known).parts.items()
    }


@pytest.mark.parametrize(
    "names",
    [
        {"train": "training_set/{}", "test": "test_set/{}"},
        {"train": "seg_train/seg_train/{}", "test": "seg_test/seg_test/{}"},
        {"train": "Train Data/{}", "val": "Validation Data/{}", "test": "TESTDATA/{}"},
        {"train": "trainSet/images/{}", "test": "testset/{}"},
        {"train": "train2017/{}", "val": "val2017/{}"},
        {"train": "1_train/pets/{}", "test": "2_eval/pets/{}"},
        {"train": "train/{}", "val": "eval/{}", "test": "hold-out/{}"},
        {"train": "pets_train_big/{}", "test": "final test/{}"},
        {"train": "Entraînement/{}", "val": "validación/{}", "test": "测试集/{}"},
        {"train": "학습/{}", "test": "テスト/{}"},
        {"train": "training_data/train/{}", "test": "training_data/test/{}"},
        {"train": "{}/train", "val": "{}/valid", "test": "{}/Test set"},
        {"train": "zip/{}/images/train", "test": "zip/{}/images/test"},
    ],
    ids=lambda names: ascii(names["train"]),
)
@pytest.mark.parametrize("classes", [("cat", "dog"), ("bus", "test tube", "train")])
def test_read_tree_split_names(names, classes, tmp_path):
    touch_images(
        tmp_path, *(pattern.format(name) for pattern in names.values() for name in classes)
    )
    expected = {
        split: {name: [pattern.format(name)] for name in classes}
        for split, pattern in names.items()
    }
    assert read_layout(tmp_path) == read_layout(tmp_path, classes) == expected


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (["test tube", "train"], [""]),
        (["invalid", "valid"], ["cam1", "cam2"]),
        (["bad", "good"], ["images"]),
        (["bus", "train"], ["images"]),
        (["bad", "good"], ["bolt", "nut"]),
        (["cat", "dog"], ["day", "night"]),
        (["bus", "train"], ["day", "night"]),
        (["ant", "bee", "cat", "dog"], ["flickr", "own"]),
    ],
)
def test_load_dataset_classes_with_equal_subdirectories(outer, inner, tmp_path):
    touch_images(tmp_path, *(f"{name}/{sub}" for name in outer for sub in inner))
    assert count_classes(load_directory(tmp_path), "train") == dict.fromkeys(outer, len(inner))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [(["part1", "part2"], ["cat", "dog"]), (["monday", "tuesday"], ["bad", "good"])],
)
def test_load_dataset_shards(outer, inner, tmp_path):
    touch_images(tmp_path, *(f"{name}/{sub}" for name in outer for sub in inner))
    assert count_classes(load_directory(tmp_path), "train") == dict.fromkeys(inner, 2)


def test_read_tree_ambiguity_resolved(tmp_path):
    root = touch_images(tmp_path / "train", "p/cat", "p/dog", "q/cat", "q/dog")
    assert list(read_layout(root, ["p", "q"])["all"]) == ["p", "q"]
    assert list(read_layout(root, ["cat", "dog"])["all"]) == ["cat", "dog"]
    assert count_classes(load_directory(tmp_path), "train") == {"p": 2, "q": 2}


def test_scan_directory_excluded_files(tmp_path, capsys):
    touch_images(tmp_path, "", "train", "train/a", "train/b", "test/a", "to_predict")
    (tmp_path / "train/c/deep").mkdir(parents=True)
    for name in ("train/c/deep/x.txt", "train/a/0.map.png", "train/a/Thumbs.db", ".hidden"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "train/b/pipe.png")
    expected = {
        "non-image file(s)": ["train/c/deep/x.txt"],
        "overlay(s) drawn by salnet": ["train/a/0.map.png"],
        "pipe(s) or device(s)": ["train/b/pipe.png"],
        "folder(s) with no image": ["train/c/deep", "train/c"],
    }
    expected = {reason: [tmp_path / name for name in names] for reason, names in expected.items()}
    assert scan_directory(tmp_path).excluded_files == expected
    unlabelled = [tmp_path / name / "0.png" for name in ("", "to_predict", "train")]
    excluded_files = load_directory(tmp_path).excluded_files
    assert excluded_files == expected | {"image(s) in no class folder": unlabelled}
    line = f"Left out 3 image(s) in no class folder: {unlabelled[0]} and 2 more"
    assert line in format_excluded_files(excluded_files, max_count=1)
    assert capsys.readouterr() == ("", "")


def test_load_dataset_normal_class_is_not_a_wrapper(tmp_path):
    assert load_directory(touch_images(tmp_path, "good/monday", "good/tuesday")).classes == ["good"]


def get_background(names, background=None):
    dataset = build_dataset([Image.new("L", (4, 4))] * len(names), names, background=background)
    return None if dataset.background is None else dataset.classes[dataset.background]


@given(
    st.sampled_from(["good", "ok", "normal", "pass", "no defect", "defect free", "non defective"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["", " ", "_", "-"]),
    st.sampled_from(["{}", "0_{}", "{}_images"]),
)
def test_build_dataset_conventional_normal_name(words, change_case, separator, pattern):
    name = pattern.format(change_case(words).replace(" ", separator))
    assert get_background(["crack", name, "not_good", "NOK"]) == name


@pytest.mark.parametrize(
    "name",
    ["not_good", "no good", "abnormal", "nok", "n_ok", "NotOK", "goods", "overpass", "defect"],
)
def test_build_dataset_unconventional_name(name):
    assert get_background(["crack", name]) is None


@pytest.mark.parametrize(
    ("names", "setting", "expected"),
    [
        (["OK", "dent"], None, "OK"),
        (["good", "ok", "dent"], None, None),
        (["good", "ok", "dent"], "OK", "ok"),
        (["good", "plain"], "plain", "plain"),
        (["ok", "peace"], "none", None),
        (["none", "ok"], "none", "none"),
    ],
)
def test_with_background_setting_or_convention(names, setting, expected, tmp_path):
    dataset = load_directory(touch_images(tmp_path, *names), background=setting)
    assert dataset.background == (expected and dataset.classes.index(expected))
    assert get_background(names, setting) == expected


def test_with_background_unknown_class():
    with pytest.raises(SalnetError, match="background=good is not one of the classes: dent, ok"):
        get_background(["ok", "dent"], "good")


def test_load_dataset_public_protocol_has_no_normal_class(tmp_path):
    touch_images(tmp_path, "ant", "normal")
    assert load_dataset(DatasetSettings("caltech101", str(tmp_path))).background is None
