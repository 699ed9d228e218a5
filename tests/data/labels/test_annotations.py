import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.draw import polygon2mask

from salnet.data.datasets.registry import load_dataset
from salnet.data.labels.mask_loading import load_mask
from salnet.data.labels.regions import Drawing
from salnet.data.settings import Columns, DatasetSettings
from salnet.utils.errors import SalnetError

HEIGHT, WIDTH = 20, 40
BOX = {"bbox": [4, 2, 6, 3], "segmentation": []}


def save_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (WIDTH, HEIGHT)).save(directory / name)


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return str(path)


def load_export(root, export, **settings):
    save_images(root / "images", "a.png", "b.png", "c.png", "my d.png")
    file = save_json(root / "annotations/export.json", export)
    return load_dataset(DatasetSettings("table", file, **settings))


def get_labels(dataset):
    return {s.path.stem: [dataset.classes[k] for k in s.labels] for s in dataset.train}


def load_masks(dataset):
    return {sample.path.stem: load_mask(sample).tolist() for sample in dataset.train if sample.mask}


def draw_boxes(*boxes, size=(HEIGHT, WIDTH)):
    mask = np.zeros(size, bool)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = True
    return mask.tolist()


def build_coco(*objects, name="{}.png", **fields):
    size = {"height": HEIGHT, "width": WIDTH}
    return {
        "images": [{"id": n, "file_name": name.format(n), "lot": 7, **size} for n in "abc"],
        "categories": [{"id": k, "name": n} for k, n in enumerate(["unused", "crack", "dent"])],
        "annotations": [{"image_id": n, "category_id": k, **shape} for n, k, shape in objects],
        **fields,
    }


def build_task(url, *results, **fields):
    return {"data": {"image": url}, "annotations": [{"result": r, **fields} for r in results]}


def build_result(kind, label, **value):
    size = {"original_height": HEIGHT, "original_width": WIDTH} if value else {}
    return {"type": kind, "from_name": kind, "value": {kind: [label], **value}, **size}


GOOD, BAD = [build_result("choices", "good")], [build_result("choices", "bad")]


def test_load_coco_classes_and_masks(tmp_path):
    export = build_coco(
        ("a", 1, BOX),
        ("a", 1, {"bbox": [0, 0, 0, 0], "segmentation": [[]]}),
        ("b", 2, {"bbox": [0, 0, 40, 20], "segmentation": [[30, 5, 35, 5, 35, 9, 30, 9]]}),
        ("b", 2, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [22, 3, 17, 3, 755]}}),
    )
    dataset = load_export(tmp_path, export, background="good", columns=Columns(group="lot"))
    assert get_labels(dataset) == {"a": ["crack"], "b": ["dent"], "c": ["good"]}
    assert (dataset.classes, dataset.train[0].group) == (["crack", "dent", "good"], "7")
    expected = {"a": draw_boxes((4, 2, 10, 5)), "b": draw_boxes((30, 5, 35, 9), (1, 2, 3, 5))}
    assert load_masks(dataset) == expected
    dataset = load_export(tmp_path, export)
    assert dataset.classes[dataset.background] == "background"


def test_load_coco_multilabel(tmp_path):
    dataset = load_export(tmp_path, build_coco(("a", 1, {}), ("a", 2, {}), ("b", 2, {})))
    assert get_labels(dataset) == {"a": ["crack", "dent"], "b": ["dent"], "c": []}


def test_load_coco_rotated_boxes(tmp_path):
    objects = [
        (name, 1, {"bbox": [12, 8, 16, 4], "attributes": {"rotation": degrees}})
        for name, degrees in (("a", 90.0), ("b", 45.0))
    ]
    masks = load_masks(load_export(tmp_path, build_coco(*objects)))
    assert masks["a"] == draw_boxes((18, 2, 22, 18))
    assert masks["b"][14][24] and not masks["b"][5][24]  # clockwise


@pytest.mark.parametrize(
    ("size", "bbox", "expected"),
    [
        ((HEIGHT, WIDTH), [4, 2, 6, 3], (4, 2, 10, 5)),  # stored size, upright box
        ((HEIGHT, WIDTH), [4, 30, 6, 3], (4, 30, 10, 33)),
        ((WIDTH, HEIGHT), [4, 30, 6, 3], (4, 30, 10, 33)),  # both upright
        ((HEIGHT, WIDTH), [30, 2, 6, 3], (15, 30, 18, 36)),  # both stored
    ],
)
def test_load_coco_exif_rotation(tmp_path, size, bbox, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (WIDTH, HEIGHT)).save(tmp_path / "a.jpg", exif=exif)
    image = {"id": "a", "file_name": "a.jpg", "height": size[0], "width": size[1]}
    file = save_json(tmp_path / "result.json", build_coco(("a", 1, {"bbox": bbox}), images=[image]))
    masks = load_masks(load_dataset(DatasetSettings("table", file)))
    assert masks == {"a": draw_boxes(expected, size=(WIDTH, HEIGHT))}


@pytest.mark.parametrize("name", ["table", "folder"])
@pytest.mark.parametrize(
    ("annotations", "images", "subsets"),
    [
        ("{}/_annotations.coco.json", "{}", ["train", "valid", "test"]),  # Roboflow
        ("annotations/instances_{}.json", "images/{}", ["Train", "Validation", "Test"]),  # CVAT
        ("annotations/instances_{}.json", "images/{}", ["default"]),
        ("annotations/instances_{}.json", "{}", ["train2017", "val2017"]),  # COCO
        ("result.json", "images", [""]),
    ],
)
def test_load_dataset_export_directory(tmp_path, name, annotations, images, subsets):
    for subset in subsets:
        save_images(tmp_path / images.format(subset), "a.png", "b.png", "c.png")
        file = save_json(tmp_path / annotations.format(subset), build_coco(("a", 1, BOX)))
    dataset = load_dataset(DatasetSettings(name, str(tmp_path)))
    assert dataset.classes == ["background", "crack"] and list(load_masks(dataset)) == ["a"]
    splits = filter(None, [dataset.train, dataset.val, dataset.test])
    directories = [{sample.path.parent for sample in split} for split in splits]
    assert directories == [{tmp_path / images.format(subset)} for subset in subsets]
    single = load_dataset(DatasetSettings("table", file))
    assert {sample.path.parent for sample in single.train} == directories[-1]


@pytest.mark.parametrize(
    ("directory", "name", "content"),
    [
        ("train/images", "data.yaml", "names: [crack]"),
        ("images", "annotations.xml", "<annotations/>"),
        (".", "a.json", '{"shapes": []}'),
    ],
)
def test_load_folder_unsupported_annotations(tmp_path, directory, name, content):
    save_images(tmp_path / directory, "a.png")
    (tmp_path / name).write_text(content)
    with pytest.raises(SalnetError, match=f"{name}.*COCO"):
        load_dataset(DatasetSettings("folder", str(tmp_path)))


def test_load_folder_ignores_unrelated_files(tmp_path):
    save_images(tmp_path, "flat/a.png", "classes/good/a.png", "classes/dent/b.png")
    save_json(tmp_path / "flat/camera.json", {"exposure": 3})
    save_json(tmp_path / "classes/regions.json", build_coco())
    for name, classes in ("flat", ["good"]), ("classes", ["dent", "good"]):
        assert load_dataset(DatasetSettings("folder", str(tmp_path / name))).classes == classes


def test_load_label_studio_shapes(tmp_path):
    rotated = build_result("rectanglelabels", "crack", x=50, y=10, width=25, height=20, rotation=90)
    polygon = build_result("polygonlabels", "dent", points=[[10, 10], [20, 10], [20, 50], [10, 50]])
    export = [
        build_task("/data/upload/3/0a1b2c3d-my_d.png", [rotated]),
        build_task("a.png", [polygon, build_result("polygonlabels", "dent", points=[])]),
        build_task("s3://bucket/b.png", []),
        build_task("c.png", [build_result("brushlabels", "dent", rle=[1]), polygon]),
    ]
    dataset = load_export(tmp_path, export, background="good")
    assert get_labels(dataset) == {"my d": ["crack"], "a": ["dent"], "b": ["good"], "c": ["dent"]}
    assert load_masks(dataset) == {
        "my d": draw_boxes((16, 2, 20, 12)),
        "a": draw_boxes((4, 2, 8, 10)),
    }


def test_load_label_studio_unlabelled_tasks(tmp_path):
    export = [
        build_task("a.png", GOOD),
        build_task("b.png"),
        build_task("https://bucket.example/images/c.png?signed=1", GOOD, was_cancelled=True),
        build_task("my d.png", []),
    ]
    dataset = load_export(tmp_path, export, background="good", blank_label="good")
    assert get_labels(dataset) == {"a": ["good"]}
    assert len(dataset.excluded_files["image(s) with no label"]) == 3


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("/data/local-files/?d=line2/x%20y.png", "line2/x y.png"),
        ("/data/local-files?d=parts%5Cline2%5Cx%20y.png", "line2/x y.png"),
        ("http://localhost:8080/data/local-files/?d=line2%2Fx%20y.png", "line2/x y.png"),
        ("/data/local-files/?d=line3/x%20y.png", None),
        ("/data/upload/1/0a1b2c3d-z.png", "images/0a1b2c3d-z.png"),
        ("upload/1/0a1b2c3d-z.png", "images/0a1b2c3d-z.png"),
        ("/storage-data/uploaded/?filepath=upload%2F1%2F0a1b2c3d-z.png", "images/0a1b2c3d-z.png"),
        ("/data/upload/1/ffffffff-z.png", "z.png"),
        ("/data/upload/1/ffffffff-x_y.png", None),  # two candidates
        ("20240101-z.png", None),
    ],
)
def test_load_label_studio_addresses(tmp_path, address, expected):
    save_images(tmp_path, "x y.png", "images/x y.png", "line2/x y.png")
    save_images(tmp_path, "z.png", "images/0a1b2c3d-z.png")
    settings = DatasetSettings("table", save_json(tmp_path / "e.json", [build_task(address, GOOD)]))
    if expected is None:
        with pytest.raises(SalnetError, match=r"dataset\.images|could be any of"):
            load_dataset(settings)
    else:
        assert load_dataset(settings).train[0].path == tmp_path / expected


def test_load_label_studio_disagreeing_annotators(tmp_path):
    export = [build_task("a.png", GOOD, GOOD), build_task("b.png", GOOD, BAD)]
    with pytest.raises(SalnetError, match=r"task 2: b\.png is 'bad' here, but 'good'"):
        load_export(tmp_path, export)
    export[1]["annotations"][1]["ground_truth"] = True
    assert get_labels(load_export(tmp_path, export)) == {"a": ["good"], "b": ["bad"]}


@pytest.mark.parametrize(
    ("export", "message"),
    [
        ([{"image": "a.png", "choice": "good"}], "JSON-MIN"),
        ([build_task("a.png", [])], "No image .* has a label"),
        ([build_task(f"upload/1/0000000{n}-a.png", GOOD) for n in range(2)], "task 2: both"),
        (build_coco(), "No image .* has a label"),
        (build_coco(("a", 1, BOX), info={"contributor": "Label Studio"}), "JSON export"),
        (build_coco(("a", 1, BOX), name="/data/upload/1/0a1b2c3d-{}.png"), "JSON export"),
        (build_coco(("a", 9, {})), "image a: the category 9"),
        (build_coco(("a", 1, {}), ("z", 1, {})), "image_id z: names no image"),
        (build_coco(("a", 1, {"segmentation": {"size": [2, 2], "counts": [1]}})), "do not add up"),
    ],
)
def test_load_export_invalid_input(tmp_path, export, message):
    with pytest.raises(SalnetError, match=message):
        load_masks(load_export(tmp_path, export))


def test_load_export_ambiguous_group_field(tmp_path):
    export = build_coco(("a", 1, BOX))
    export["images"][0]["lot"] = 8
    with pytest.raises(SalnetError, match="group='lot'"):
        load_export(tmp_path, export)


def test_drawing_compressed_run_lengths():
    mask = Drawing("", HEIGHT, WIDTH, runs=["f0=70N20D<0c?N`E"])()  # encoded by pycocotools
    assert mask.tolist() == draw_boxes((1, 2, 4, 15), (3, 0, 6, 3), (30, 19, 31, 20))


@given(st.integers(0, 999))
def test_drawing_polygon_matches_scikit_image(seed):
    points = np.random.default_rng(seed).uniform(-10, 210, (3, 2))
    mask = Drawing("", 200, 200, [points.ravel().tolist()])() > 0
    expected = polygon2mask((200, 200), points[:, ::-1] - 0.5)
    perimeter = np.linalg.norm(points - np.roll(points, 1, 0), axis=1).sum()
    assert (mask != expected).sum() <= perimeter
