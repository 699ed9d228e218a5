"""Each loader on a small tree in its data set's real layout."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from helpers import (
    FEW_STEPS,
    QUICK,
    ROOT,
    make_class_directories,
    make_striped_image,
    read_metrics,
    read_rows,
)
from scipy.io import savemat

from salnet.cli import main
from salnet.data.dataset import Box
from salnet.data.datasets.registry import DATASETS, load_dataset
from salnet.data.images.loading import load_image
from salnet.data.settings import DatasetSettings
from salnet.data.splits.splitting import build_splits
from salnet.data.validation import check_images
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime


def load_public(name, root, **settings):
    return load_dataset(DatasetSettings(name, str(root), **settings))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def format_annotation(width, height, objects):
    boxes = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}{boxes}</annotation>"


def test_load_scene15_predefined_split(tmp_path):
    make_class_directories(
        tmp_path, {f"data/{part}/Scene{n}": 1 for part in ("train", "test") for n in range(15)}
    )
    dataset = load_public("scene15", tmp_path)
    assert (len(dataset.classes), len(dataset.train), dataset.test) == (15, 30, [])


@pytest.mark.slow
def test_load_scene15_real_data(real_data, tmp_path):
    dataset = load_public("scene15", real_data / "scene15")
    dataset, _ = check_images(dataset, Runtime(torch.device("cpu"), tmp_path))
    for split in build_splits(
        dataset, DatasetSettings("scene15", splits=2, train_per_class=100), 0
    ):
        assert (len(split.train), len(split.test)) == (1500, 2985)
        assert not {s.digest for s in split.train} & {s.digest for s in split.test}


@pytest.fixture
def voc(tmp_path):
    """Diagonal stripes, with flat ones at the left, tall ones at the right, or both."""
    root = tmp_path / "VOCdevkit/VOC2007"
    (root / "JPEGImages").mkdir(parents=True)
    regions = {"flat": (0, (1, 1, 40, 40)), "tall": (90, (61, 41, 100, 80))}
    lists = {}
    for index in range(48):
        image, present = (
            make_striped_image(45, index, (80, 100)),
            [["flat"], ["tall"], list(regions)][index % 3],
        )
        for name, (angle, box) in regions.items():
            mark = 0 if (index, name) == (0, "tall") else 1 if name in present else -1
            lists.setdefault(f"{name}_{'train' if index < 36 else 'val'}", []).append(
                f"{index} {mark:2}"
            )
            if name in present:
                image.paste(make_striped_image(angle, index, (40, 40)), (box[0] - 1, box[1] - 1))
        image.save(root / f"JPEGImages/{index}.jpg")
        write_text(
            root / f"Annotations/{index}.xml",
            format_annotation(100, 80, [(n, regions[n][1]) for n in present]),
        )
    for name, lines in lists.items():
        write_text(root / f"ImageSets/Main/{name}.txt", "\r\n".join(lines))
    return tmp_path


def test_load_voc2007_labels_and_boxes(voc):
    dataset = load_public("voc2007", voc)
    assert Counter(sample.labels for sample in dataset.test) == {(0,): 4, (1,): 4, (0, 1): 4}
    assert (dataset.train[0].ignored, dataset.train[0].boxes) == ((1,), (Box(0, 0, 0, 0.4, 0.5),))


def test_train_voc2007_pointing(voc):
    overrides = ["model.shared_weights=true", "model.constraint=simplex", "features.levels=[4]"]
    assert (
        main(
            [
                "train",
                "dataset=voc2007",
                f"dataset.root={voc}",
                f"output={voc}/run",
                *QUICK,
                *overrides,
            ]
        )
        == 0
    )
    metrics = read_metrics(voc / "run")
    assert min(metrics["map"], metrics["pointing"]) > 0.95
    assert "pointing" in metrics["baseline"]
    assert {row["label"] for row in read_rows(voc / "run/predictions.csv")} == {
        "flat",
        "tall",
        "flat;tall",
    }


def save_images(root, *names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        make_striped_image(0, index).save(root / name, "JPEG")


def get_labels(dataset, part):
    return {s.path.name: [dataset.classes[k] for k in s.labels] for s in getattr(dataset, part)}


def test_load_caltech101_background_class(tmp_path):
    top = "caltech101/101_ObjectCategories"
    save_images(
        tmp_path, f"{top}/ant/1.jpg", f"{top}/Faces/2.jpg", f"{top}/BACKGROUND_Google/3.jpg"
    )
    write_text(tmp_path / "caltech101/Annotations/ant/annotation_0001.mat", "")
    write_text(tmp_path / f"{top}/BACKGROUND_Google/tmp", "")
    for root in (tmp_path, tmp_path / top):
        assert get_labels(load_public("caltech101", root), "train") == {
            "1.jpg": ["ant"],
            "2.jpg": ["Faces"],
        }


def test_load_caltech256_clutter_and_nested_files(tmp_path):
    names = ["056.dog/1.jpg", "056.dog/greg/2.jpg", "198.spider/3.jpg", "257.clutter/4.jpg"]
    save_images(tmp_path / "256_ObjectCategories", *names)
    write_text(tmp_path / "256_ObjectCategories/198.spider/RENAME2", "#!/bin/sh")
    assert get_labels(load_public("caltech256", tmp_path), "train") == {
        "1.jpg": ["dog"],
        "3.jpg": ["spider"],
    }


def test_load_flowers102_one_based_labels(tmp_path):
    root = tmp_path / "flowers-102"
    save_images(root, *(f"jpg/image_{index:05}.jpg" for index in range(1, 5)))
    savemat(root / "imagelabels.mat", {"labels": np.array([[2, 1, 2, 1]], np.uint8)})
    savemat(root / "setid.mat", {"trnid": [[1]], "valid": [[2]], "tstid": [[4, 3]]})
    official = load_public("flowers102", tmp_path)
    assert get_labels(official, "train") == {"image_00001.jpg": ["002"], "image_00002.jpg": ["001"]}
    assert get_labels(official, "test") == {"image_00004.jpg": ["001"], "image_00003.jpg": ["002"]}
    assert len(load_public("flowers102", tmp_path, train_per_class=1).train) == 4


def test_load_ar_neutral_shots(tmp_path):
    save_images(
        tmp_path, "M-001-01.bmp", "m-001-5.bmp", "w/W-001-01.bmp", "w/W-001-26.bmp", "logo.jpg"
    )
    dataset = load_public("ar", tmp_path)
    assert get_labels(dataset, "train") == {"M-001-01.bmp": ["M-001"], "W-001-01.bmp": ["W-001"]}
    assert get_labels(dataset, "test") == {"m-001-5.bmp": ["M-001"], "W-001-26.bmp": ["W-001"]}
    (tmp_path / "w/W-001-01.bmp").unlink()
    with pytest.raises(SalnetError, match=r"no neutral shot \(01\) of W-001"):
        load_public("ar", tmp_path)


def test_load_willow_person_crops(tmp_path):
    root = tmp_path / "any name"
    save_images(root, "JPEGImages/a.jpg", "JPEGImages/b.jpg")
    objects = [("horse", (1, 1, 9, 9)), ("person", (21, 11, 40, 50)), ("person", (1, 41, 40, 72))]
    for image in "ab":
        write_text(root / f"Annotations/{image}.xml", format_annotation(88, 72, objects))
    lists = {"trainval": ("a 1 1\na 2 -1\n", "a 1 -1\na 2  1\n"), "test": ("b 2 1\n", "b 2 -1\n")}
    for part, (riding, running) in lists.items():
        write_text(root / f"ImageSets/Action/Riding_{part}.txt", riding)
        write_text(root / f"ImageSets/Action/Running_{part}.txt", running)
        write_text(root / f"ImageSets/Action/{part}.txt", "a")
    dataset = load_public("willow", tmp_path)
    assert [(s.labels, s.crop) for s in dataset.train] == [
        ((0,), (15, 0, 45, 60)),
        ((1,), (-10, 32, 50, 80)),
    ]
    assert load_image(dataset.test[0].source, 400).size == (40, 50)
    arguments = [f"dataset.root={tmp_path}", f"output={tmp_path}/run"]
    assert main(["train", "dataset=willow", *arguments, *QUICK, *FEW_STEPS]) == 0
    assert [row["box"] for row in read_rows(tmp_path / "run/predictions.csv")] == ["0 32 50 80"]


def test_load_ppmi_tasks(tmp_path):
    # Both instruments look the same, so only the binary tasks can be solved.
    for seed, (instrument, part) in enumerate(product(("flute", "harp"), ("train", "test"))):
        directories = [f"{pose}_instrument/{instrument}/{part}" for pose in ("play", "with")]
        make_class_directories(tmp_path / "norm_image", dict.fromkeys(directories, 7), seed)
    assert load_public("ppmi", tmp_path, task="harp").classes == ["play harp", "with harp"]
    dataset = load_public("ppmi", tmp_path, task="classes")
    assert Counter((s.labels, s.ignored) for s in dataset.test) == {((k,), ()): 7 for k in range(4)}
    arguments = [f"dataset.root={tmp_path}", "dataset.task=binary", f"output={tmp_path}/binary"]
    assert main(["train", "dataset=ppmi", *arguments, *QUICK, *FEW_STEPS]) == 0
    metrics = read_metrics(tmp_path / "binary")
    assert [metrics["map"], metrics["accuracy"]] == pytest.approx([1, 1])
    rows = read_rows(tmp_path / "binary/predictions.csv")
    assert [row["predicted"] for row in rows] == [row["label"] for row in rows]


@pytest.mark.parametrize(
    "name", ["scene15", "voc2007", "willow", "ppmi", "caltech101", "caltech256", "flowers102", "ar"]
)
def test_load_dataset_empty_directory(name, tmp_path):
    with pytest.raises(SalnetError, match="Expected DIR/"):
        load_public(name, tmp_path)


def test_datasets_match_configuration_files():
    assert set(DATASETS) == {path.stem for path in (ROOT / "conf/dataset").glob("*.yaml")}
