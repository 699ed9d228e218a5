"""Thresholds, masks and regions, from training to prediction."""

import json

import numpy as np
import pytest
import torch
from helpers import build_train_arguments, read_metrics, read_rows, run_training
from PIL import Image
from sklearn.metrics import roc_auc_score

import salnet
from salnet.cli import main

SIZE, PATCH_SIZE = (96, 128), 24
SIFT = {"words": 16, "bin_sizes": [3], "levels": [4]}
SHARED_WEIGHTS = {"shared_weights": True, "constraint": "simplex", "C": 0.001, "lam": 0.0001}


def render_plate(seed, corners=()):
    """Faint horizontal stripes, bold vertical patches at each of `corners`, and its mask."""
    (y, x), mask = np.indices(SIZE), np.zeros(SIZE, bool)
    for top, left in corners:
        mask[top : top + PATCH_SIZE, left : left + PATCH_SIZE] = True
    pixels = np.where(mask, 190 + 50 * np.sin(x), 100 + 20 * np.sin(y))
    pixels += np.random.default_rng(seed).normal(0, 4, SIZE)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Image.fromarray(mask)


@pytest.fixture(scope="module")
def plates(tmp_path_factory):
    """One training image, good/wrong.png, has the wrong label."""
    root, rng = tmp_path_factory.mktemp("plates"), np.random.default_rng(0)
    for directory in ("masks/patch", "images/{}/good", "images/{}/patch"):
        for split in ("train", "test"):
            (root / directory.format(split)).mkdir(parents=True, exist_ok=True)
    for index in range(52):
        split, name = "train" if index < 40 else "test", ("good", "patch")[index % 2]
        image, mask = render_plate(
            index, [rng.integers(4, np.array(SIZE) - PATCH_SIZE - 4)] * (index % 2)
        )
        image.save(root / "images" / split / name / f"{index}.png")
        if name == "patch" and split == "test":
            mask.save(root / "masks/patch" / f"{index}.png")
    render_plate(99, [(30, 50)])[0].save(root / "images/train/good/wrong.png")
    return root


@pytest.fixture(scope="module")
def run(plates):
    arguments = [
        "features=sift",
        "dataset.background=good",
        f"dataset.masks={plates / 'masks'}",
        "decision.recall=0.9",
    ]
    arguments += [f"features.{key}={value}" for key, value in SIFT.items()]
    arguments += [f"model.{key}={value}" for key, value in SHARED_WEIGHTS.items()]
    return run_training(plates / "images", plates / "run", *arguments)


def test_train_metrics_match_its_files(run, plates):
    metrics, rows, model = read_metrics(run), read_rows(run / "predictions.csv"), salnet.load(run)
    is_defective, alarm = (
        [r["label"] == "patch" for r in rows],
        np.array([float(r["alarm"]) for r in rows]),
    )
    flagged = alarm > metrics["decision"]["threshold"]
    assert [row["flagged"] for row in rows] == [str(flag).lower() for flag in flagged]
    assert metrics["auroc"] == pytest.approx(roc_auc_score(is_defective, alarm))
    assert metrics["decision"]["recall"] == pytest.approx(flagged[is_defective].mean())
    assert metrics["decision"]["false_alarm_rate"] == pytest.approx(
        flagged[~np.array(is_defective)].mean()
    )
    for row in rows:
        assert row["probability"] == row[f"probability_of_{row['predicted']}"]

    explanation, true_masks = (
        model.explain([row["path"] for row in rows]),
        np.zeros((len(rows), *SIZE), bool),
    )
    for index in np.flatnonzero(is_defective):
        true_masks[index] = Image.open(plates / "masks/patch" / rows[index]["path"].split("/")[-1])
    masks = np.stack([explanation.mask(n, "patch") for n in range(len(rows))])
    maps = np.stack([explanation.heatmap(n, "patch") for n in range(len(rows))])
    assert masks.any((1, 2)).tolist() == flagged.tolist()
    dice = (
        2
        * (masks & true_masks)[is_defective].sum((1, 2))
        / (masks.sum((1, 2)) + true_masks.sum((1, 2)))[is_defective]
    )
    assert metrics["dice"] == pytest.approx(dice.mean(), abs=0.01) and dice.mean() > 0.5
    exact = roc_auc_score(true_masks.ravel(), maps.ravel())
    assert metrics["pixel_auroc"] == pytest.approx(exact, abs=1e-3) and metrics["pointing"] > 0.8


def test_evaluate_matches_the_training_metrics(run, plates, tmp_path, capsys):
    arguments = [run, plates / "images", "--masks", plates / "masks", "--json", tmp_path / "f.json"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    evaluated, metrics = json.loads((tmp_path / "f.json").read_text()), read_metrics(run)
    for key in ("auroc", "pointing", "dice", "pixel_auroc", "decision"):
        assert evaluated[key] == pytest.approx(metrics[key], abs=0.01)
    assert "Dice" in capsys.readouterr().out


def test_train_validates_every_image_and_ranks_the_wrong_label_first(run):
    rows, (first, *rest) = read_rows(run / "validation.csv"), read_rows(run / "review.csv")
    assert len(rows) == 1 + len(rest) == 41
    assert np.mean([row["flagged"] == "true" for row in rows if row["label"] == "patch"]) >= 0.9
    assert first["path"].endswith("wrong.png") and first["suggested"] == "patch"


def test_predict_writes_masks_and_boxes(run, tmp_path):
    for name, corners in {"a": [], "b": [(8, 8), (64, 96)]}.items():
        render_plate(7, corners)[0].save(tmp_path / f"{name}.png")
    outputs = {"--csv": "o.csv", "--regions": "r.json", "--masks": "m"}
    arguments = [word for option, name in outputs.items() for word in (option, tmp_path / name)]
    assert main(["predict", *map(str, [run, tmp_path, "--to-label", *arguments])]) == 0
    coco, rows = json.loads((tmp_path / "r.json").read_text()), read_rows(tmp_path / "o.csv")
    assert coco["categories"] == [{"id": 2, "name": "patch"}] and len(coco["images"]) == 2
    boxes = sorted(item["bbox"] for item in coco["annotations"] if item["image_id"] == 2)
    centres = [[top + height / 2, left + width / 2] for left, top, width, height in boxes]
    assert len(coco["annotations"]) == 2
    assert np.abs(np.array(centres) - [(20, 20), (76, 108)]).max() < PATCH_SIZE / 3
    empty, mask = (np.array(Image.open(tmp_path / "m" / f"{name}.png")) for name in "ab")
    assert mask.shape == SIZE and not empty.any()
    assert sum(mask[y : y + h, x : x + w].sum() for x, y, w, h in boxes) == mask.sum() > 0
    rows.sort(key=lambda row: abs(float(row["alarm"])))
    assert rows == read_rows(tmp_path / "o.csv")


def test_threshold_gives_every_flagged_image_a_mask(run, tmp_path, capsys):
    command = ["threshold", str(run), "--value", "-100", "--output", str(tmp_path / "low")]
    assert main(command) == 0 and "false alarms 100.0%" in capsys.readouterr().out
    assert main(command) == 1 and "already exists" in capsys.readouterr().err
    model = salnet.load(tmp_path / "low")
    explanation = model.explain([render_plate(5)[0], torch.zeros(1, 40, 40)])
    assert model.predict([render_plate(5)[0]]) == ["good"]
    for image in (0, 1):
        assert (
            explanation.mask(image).any()
            and len(explanation.regions(image))
            and not explanation.mask(image, 0).any()
        )
        assert torch.equal(explanation.heatmap(image), explanation.heatmap(image, "patch"))
        assert explanation.brightness(image).max() > 0.5


def test_fit_learns_mask_postprocessing_from_training_masks():
    """Masks that mark only a patch's middle cannot be guessed from the images."""
    rng = np.random.default_rng(1)
    corners = [[rng.integers(4, np.array(SIZE) - PATCH_SIZE - 4)] * (n % 2) for n in range(24)]
    images, labels = (
        [render_plate(seed, patches)[0] for seed, patches in enumerate(corners)],
        ["good", "patch"] * 12,
    )
    cores = np.zeros((24, *SIZE), bool)
    for core, patches in zip(cores, corners, strict=True):
        for top, left in patches:
            core[top + 6 : top + 18, left + 6 : left + 18] = True
    sift, dice_scores = salnet.SiftSettings(**SIFT), []
    for masks in (None, [*cores[:12], *[None] * 12]):
        explanation = salnet.fit(
            images,
            labels,
            sift,
            salnet.SaliencySettings(**SHARED_WEIGHTS),
            groups="none",
            masks=masks,
            background="good",
        ).explain(images[13::2])
        predicted = np.stack([explanation.mask(n) for n in range(6)])
        dice_scores.append(
            2 * (predicted & cores[13::2]).sum() / (predicted.sum() + cores[13::2].sum())
        )
    assert dice_scores[1] > dice_scores[0] + 0.05


def test_evaluate_and_threshold_on_an_anomaly_model(plates, tmp_path, capsys):
    good = sorted((plates / "images/train/good").glob("[0-9]*"))
    sift = salnet.SiftSettings(words=16, cells=192)  # cells as fine as pointing's tolerance
    model = salnet.fit(good, features=sift, decision={"false_alarm_rate": 0.05})
    salnet.save(model, tmp_path / "model.safetensors")
    arguments = [tmp_path, plates / "images", "--masks", plates / "masks", "--json", tmp_path / "f"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    metrics = json.loads((tmp_path / "f").read_text())
    assert min(metrics["auroc"], metrics["pointing"]) > 0.9 and metrics["dice"] > 0.3
    assert main(["threshold", str(tmp_path), "--recall=0.9", f"--output={tmp_path / 'new'}"]) == 1
    assert "no held-out scores of defective" in capsys.readouterr().err


def test_train_pairs_masks_with_images_or_names_the_mismatch(plates, tmp_path, capsys):
    def get_error():
        arguments = ["features=sift", "dataset.background=good", f"dataset.masks={directory}"]
        assert main(build_train_arguments(plates / "images", tmp_path / "run", *arguments)) == 1
        return capsys.readouterr()

    directory = tmp_path / "masks"
    assert str(directory) in get_error().err
    (directory / "Patch").mkdir(parents=True)
    render_plate(0, [(0, 0)])[1].save(directory / "Patch/other.png")
    assert "other.png" in get_error().err
    render_plate(0, [(0, 0)])[1].save(directory / "Patch/1_mask.png")
    Image.new("L", (50, 50), 255).save(directory / "Patch/41.png")
    output = get_error()
    assert "other.png" in output.out
    assert "41.png is 50 x 50" in output.err
