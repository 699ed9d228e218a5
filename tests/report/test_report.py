"""The report of `train` and `evaluate`, in a real browser."""

import base64
import csv
import io
import json
import os
import shlex
import shutil
import sys
from collections import Counter
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_striped_image, read_metrics, read_rows, run_training
from PIL import Image
from playwright.sync_api import sync_playwright

import salnet
from salnet.cli import main
from salnet.data.dataset import Sample
from salnet.data.datasets.registry import load_dataset
from salnet.data.settings import DatasetSettings
from salnet.methods.rendering import apply_colormap
from salnet.report.cards import Card, render_views
from salnet.report.metrics import compute_rate_interval

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
SIFT = ["features=sift", "features.words=16", "features.bin_sizes=[4]"]
SVM = [*SIFT, "features.levels=1", "model=svm", "model.C=10"]
CRACK, DENT = "</script><blink>", "=dent"
MANY_CLASSES = sorted(
    ['<blink>x" onload="y', "[b]{{ z }}", "w" * 80, *map("c{:02}".format, range(29))]
)
COUNT_IDS = ["caught", "missed", "false-alarms", "passed"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)


@pytest.fixture
def open_page(browser):
    """Opens a report, and fails the test on a script error or a request for another file."""
    context, errors = browser.new_context(viewport={"width": 1200, "height": 900}), []
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.is_navigation_request() or errors.append(request))
    page.on("dialog", lambda dialog: dialog.accept())

    def open_file(file):
        page.goto(file.as_uri())
        return page

    yield open_file
    context.close()
    assert errors == []


def train_on_table(directory, rows, *overrides, prefix=""):
    """Each row is the stripes' angle (None for a black frame), a label, a split and a group."""
    with open(directory / "labels.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "group"])
        for index, (angle, *cells) in enumerate(rows):
            image = make_striped_image(angle or 0, index, (48, 64))
            image.point(lambda value, a=angle: 0 if a is None else value).save(
                directory / f"{prefix}{index}.png"
            )
            writer.writerow([f"{prefix}{index}.png", *cells])
    table = "dataset=table", "dataset.groups=null"  # which uses the table's column
    return run_training(directory / "labels.csv", directory / "my run", *table, *overrides)


@pytest.fixture(scope="module")
def inspection_run(tmp_path_factory):
    """Training image 36 is mislabelled. The test set has every type of error."""
    angles = {"good": 0, CRACK: 90, DENT: 45}
    rows = [(angle, label, "train", "") for label, angle in angles.items()] * 12
    rows += [(90, "good", "train", "")]
    tested = {
        "good": [0] * 5 + [90, 90, None],
        CRACK: [90] * 4 + [0, 0, 45],
        DENT: [45, 45, 0, None],
    }
    rows += [(a, k, "test", f"{k}{n // 2}") for k in tested for n, a in enumerate(tested[k])]
    return train_on_table(tmp_path_factory.mktemp("inspection"), rows, *SVM, "decision.recall=0.9")


@pytest.fixture(scope="module")
def multilabel_run(tmp_path_factory):
    labels = {0: "a", 45: "a;b c", 90: "b c"}
    rows = [(angle, label, "train", "") for angle, label in labels.items()] * 6
    rows += [(angle, label, "test", "") for angle in labels for label in labels.values()]
    return train_on_table(tmp_path_factory.mktemp("multilabel"), rows, *SVM)


@pytest.fixture(scope="module")
def many_class_run(tmp_path_factory):
    """Every test image is mislabelled, so the errors exceed the pictures."""
    rows = [(5.6 * k, name, "train", "") for k, name in enumerate(MANY_CLASSES)]
    rows += [(5.6 * k + 90, name, "test", "") for k, name in enumerate(MANY_CLASSES)] * 2
    return train_on_table(tmp_path_factory.mktemp("many"), rows, *SVM, prefix='"><blink>')


@pytest.fixture(scope="module")
def anomaly_run(tmp_path_factory):
    """Long images. A "faint" defect has a mask but no visible sign, and good/12.png has a spot."""
    root = tmp_path_factory.mktemp("anomaly")
    directories = ["train/good"] * 9 + ["test/faint"] * 2 + ["test/spot", "test/good"]
    stripes = np.array(make_striped_image(0, 0, (48, 1000)).convert("L"))
    for index, directory in enumerate(directories):
        pixels = stripes + np.random.default_rng(index).normal(0, 20, stripes.shape)
        if index > 10:
            pixels[:, 600:700] = np.array(make_striped_image(90, index, (48, 100)).convert("L"))
        (root / "set" / directory).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(root / "set" / directory / f"{index}.png")
    (root / "masks/faint").mkdir(parents=True)
    mask = Image.new("L", (1000, 48))
    mask.paste(255, (100, 10, 640, 30))
    mask.save(root / "masks/faint/9.png")
    overrides = [*SIFT, "features.cells=400", "model=anomaly"]
    overrides += [f"dataset.masks={root / 'masks'}"]
    return run_training(root / "set", root / "run", *overrides)


def count_outcomes(truth, flagged):
    truth, flagged = np.asarray(truth), np.asarray(flagged)
    return [int((a & b).sum()) for a in (truth, ~truth) for b in (flagged, ~flagged)]


def read_counts(page):
    return page.evaluate(
        "ids => ids.map(id => +document.getElementById(id).textContent)", COUNT_IDS
    )


def read_table(page, selector):
    rows = page.locator(f"{selector} tr")
    return rows.evaluate_all(
        "rows => rows.map(row => [...row.cells].map(c => c.textContent.trim()))"
    )


def list_paths(page, kind):
    return page.locator(f"[data-kind='{kind}'] .path").all_text_contents()


def decode_picture(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), float)


def apply_slider_command(page, directory):
    _, *arguments, _ = shlex.split(page.text_content("#command"))
    assert main([*arguments, str(directory / "adjusted.safetensors")]) == 0
    return salnet.load(directory / "adjusted.safetensors")


def save_corrections(page, file):
    with page.expect_download() as download:
        page.press("#save", "Enter")
    download.value.save_as(file)


def read_corrected_labels(root, file, name="table"):
    dataset = load_dataset(DatasetSettings(name, str(root), corrections=str(file)))
    return {str(path): set(names) for path, names in dataset.corrections.items()}


@pytest.mark.parametrize(
    "run", ["inspection_run", "multilabel_run", "many_class_run", "anomaly_run"]
)
def test_render_page_fits_desktop_and_phone(run, request, open_page):
    run = request.getfixturevalue(run)
    page = open_page(run / "report.html")
    assert str(run) in page.text_content("h1") and str(run.parent) in page.text_content("dl")
    assert page.locator("blink").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    page.evaluate("document.querySelectorAll('details').forEach(list => list.open = true)")
    for width in (1200, 320):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.press("#errors .pictures >> nth=0", "Enter")
    assert page.locator("#viewer .layers").first.bounding_box()["width"] == pytest.approx(
        320, abs=20
    )
    assert page.evaluate("viewer.scrollWidth") <= 320


def test_render_page_counts_everything_at_threshold(inspection_run, open_page):
    page, rows = (
        open_page(inspection_run / "report.html"),
        read_rows(inspection_run / "predictions.csv"),
    )
    truth, flagged = [r["label"] != "good" for r in rows], [r["verdict"] != "pass" for r in rows]
    _, missed, false_alarms, _ = counts = count_outcomes(truth, flagged)
    assert min(counts) > 0 and read_counts(page) == counts
    answer = page.text_content("#answer")
    assert f"{missed} of 11 missed" in answer and f"{false_alarms} of 8 falsely" in answer
    assert "2 invalid frames" in answer

    groups = {
        str(inspection_run.parent / r["path"]): r["group"]
        for r in read_rows(inspection_run.parent / "labels.csv")
    }
    defect_groups = [groups[row["path"]] for row in compress(rows, truth)]
    ends = [read_metrics(inspection_run)["decision"][key] for key in ("recall_low", "recall_high")]
    assert ends == pytest.approx(compute_rate_interval([*compress(flagged, truth)], defect_groups))
    assert "{:.1%} to {:.1%}".format(*ends) in answer

    for row in rows:  # undo the escapes for spreadsheets
        row |= {column: row[column].lstrip("'") for column in ("label", "defect_class")}
    expected = Counter(
        (r["label"], ": ".join(filter(None, [r["verdict"], r["defect_class"]]))) for r in rows
    )
    (_, *results), *matrix = read_table(page, "#matrix")
    cells = {
        (label, r): int(n) for label, *row in matrix for r, n in zip(results, row, strict=True) if n
    }
    assert cells == expected
    kinds = {kind: text for kind, text, *_ in read_table(page, "#kinds tbody")}
    assert kinds == {
        CRACK: f"{expected[CRACK, 'pass']} of 7",
        DENT: f"{expected[DENT, 'pass']} of 4",
    }

    conditions = {
        "Misses": lambda row: row["label"] != "good" and row["verdict"] == "pass",
        "False alarms": lambda row: row["label"] == "good" and row["verdict"] != "pass",
        "Invalid frames": lambda row: row["verdict"] == "invalid",
        "Wrong class": lambda row: (
            row["label"] != "good" and row["defect_class"] not in ("", row["label"])
        ),
    }
    for kind, condition in conditions.items():
        assert (
            sorted(list_paths(page, kind))
            == sorted(row["path"] for row in filter(condition, rows))
            != []
        )
    assert page.locator(".card:has(.badge.pass) .map:not(.weak)").count() == 0
    assert page.locator(".card:has(.badge.fail) .map:not(.weak)").count() > 0
    assert list_paths(page, "doubtful")[0] == str(inspection_run.parent / "36.png")


def test_slider_command_applies_its_position(inspection_run, open_page, tmp_path):
    page, rows = (
        open_page(inspection_run / "report.html"),
        read_rows(inspection_run / "predictions.csv"),
    )
    saved = read_counts(page)
    for index, keys in enumerate([["End"], ["ArrowLeft"] * 4]):
        for key in keys:
            page.press("#slider", key)
        model = apply_slider_command(page, tmp_path / str(index))
        flagged = model.flagged(model([row["path"] for row in rows]))
        counts = count_outcomes([row["label"] != "good" for row in rows], flagged)
        assert read_counts(page) == counts != saved
        assert f"recall {counts[0] / 11:.1%}" in page.get_attribute("#slider", "aria-valuetext")
    page.press("#reset", "Enter")
    assert read_counts(page) == saved


def test_slider_matches_its_counts_after_back(multilabel_run, open_page):
    page = open_page(multilabel_run / "report.html")
    page.select_option("#curve", "b c")
    page.press("#slider", "Home")
    page.goto("about:blank")
    page.go_back()
    restored = read_counts(page), page.text_content("#command")
    page.dispatch_event("#slider", "input")
    assert (read_counts(page), page.text_content("#command")) == restored


def test_slider_multilabel_moves_one_class(multilabel_run, open_page, tmp_path):
    page, rows = (
        open_page(multilabel_run / "report.html"),
        read_rows(multilabel_run / "predictions.csv"),
    )
    for name in ("a", "b c"):
        page.select_option("#curve", name)
        truth = [name in row["label"].split(";") for row in rows]
        assert read_counts(page) == count_outcomes(
            truth, [r[f"flagged_as_{name}"] == "true" for r in rows]
        )
    page.press("#slider", "End")
    before, after = salnet.load(multilabel_run), apply_slider_command(page, tmp_path)
    assert after.decision.thresholds[0] == before.decision.thresholds[0]
    assert not after.decision.detect_classes(after([row["path"] for row in rows]))[:, 1].any()


def test_viewer_steps_and_corrects_by_keyboard(inspection_run, open_page, tmp_path):
    page = open_page(inspection_run / "report.html")
    paths = page.locator("#errors .path").all_text_contents()
    page.press("#errors .pictures >> nth=0", "Enter")
    for key, index in [("1", 0), ("ArrowLeft", -1), ("ArrowRight", 0), ("ArrowRight", 1)]:
        page.keyboard.press(key)
        assert page.text_content("#viewer .path") == paths[index]
    page.keyboard.press("Escape")
    page.wait_for_selector("#errors .card:nth-child(2) .pictures:focus")
    page.locator("[data-kind=doubtful] .editor").first.get_by_text(DENT).click()
    page.reload()
    save_corrections(page, tmp_path / "corrections.csv")
    corrections = read_corrected_labels(
        inspection_run.parent / "labels.csv", tmp_path / "corrections.csv"
    )
    assert corrections == {paths[0]: {"good"}, str(inspection_run.parent / "36.png"): {DENT}}
    assert f"'{DENT}" in {row["label"] for row in read_rows(tmp_path / "corrections.csv")}


def test_corrections_multilabel_toggles_classes(multilabel_run, open_page, tmp_path):
    page, rows = (
        open_page(multilabel_run / "report.html"),
        read_rows(multilabel_run / "predictions.csv"),
    )
    card = page.locator("#errors .card:has([aria-pressed=false])").first
    path = card.locator(".path").text_content()
    card.locator("[aria-pressed=false]").click()
    save_corrections(page, tmp_path / "corrections.csv")
    corrections = read_corrected_labels(
        multilabel_run.parent / "labels.csv", tmp_path / "corrections.csv"
    )
    assert corrections == {path: {"a", "b c"}}
    wrong = [
        r["path"]
        for r in rows
        if r["label"] != ";".join(n for n in ("a", "b c") if r[f"flagged_as_{n}"] == "true")
    ]
    assert sorted(list_paths(page, "Misses") + list_paths(page, "Wrong class")) == wrong
    partly_found = [r for r in rows if r["label"] == "a;b c" and r["flagged_as_b c"] == "true"]
    expected = sum(row["flagged_as_a"] == "false" for row in partly_found)
    assert read_metrics(multilabel_run)["confusion"]["a"]["fail, without this label"] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs arbitrary bytes in file names")
def test_corrections_round_trip_any_name(inspection_run, open_page, tmp_path, monkeypatch):
    """The second report's file also keeps the corrections that it was made with."""
    monkeypatch.chdir(tmp_path)
    labels = ['a;"b', "'@c,\r\nd", os.fsdecode(b"\xff\xc3\xa9")]
    for index, name in enumerate(["good", *labels]):
        Path("=set", name).mkdir(parents=True)
        make_striped_image(0, index, (48, 64)).save(Path("=set", name, f" {name}.png"))
    paths = [f"=set/{name}/ {name}.png" for name in labels]
    Path("first.csv").write_text("path,label\n good.png,good\n")
    assert main(["threshold", str(inspection_run), "--value=99", "--output=passes_all"]) == 0
    command = ["evaluate", "passes_all", "=set", "dataset.corrections=first.csv"]
    assert main([*command, "--report", "page.html"]) == 0
    page = open_page(tmp_path / "page.html")
    for card in page.locator("[data-kind=Misses] .card").all():
        label = json.loads(card.get_attribute("data-image"))["labels"][0]
        escaped = [name.encode(errors="backslashreplace").decode() for name in labels]
        choices = json.loads(page.get_attribute("#corrections", "data-settings"))["classes"]
        card.locator(".editor button").nth(choices.index(escaped[escaped.index(label) - 1])).click()
    save_corrections(page, "second.csv")
    expected = {path: {labels[index - 1]} for index, path in enumerate(paths)}
    assert read_corrected_labels("=set", "second.csv", "folder") == expected | {
        "=set/good/ good.png": {"good"}
    }
    assert all(row["path"].startswith("'=") for row in read_rows("second.csv"))


def test_render_page_with_many_classes(many_class_run, open_page, tmp_path):
    page = open_page(many_class_run / "report.html")
    names = page.locator("#class-list summary b:visible")
    assert names.all_text_contents() == MANY_CLASSES
    assert page.evaluate("document.documentElement.scrollHeight") < 8000
    assert (many_class_run / "report.html").stat().st_size < 2e6
    assert "64 of 64 wrong" in page.text_content("#answer")
    assert page.locator("#errors .card").count() == 48
    assert len(set(list_paths(page, "Wrong class"))) == 64
    page.fill("#filter", "7")
    assert names.all_text_contents() == ["c07", "c17", "c27"]

    page.press("#errors .pictures >> nth=0", "Enter")
    path, field = page.text_content("#viewer .path"), page.locator("#viewer input")
    field.press_sequentially("c11")
    field.press("Enter")
    page.click("#close")
    save_corrections(page, tmp_path / "corrections.csv")
    table = many_class_run.parent / "labels.csv"
    assert read_corrected_labels(table, tmp_path / "corrections.csv") == {path: {"c11"}}


def test_render_page_anomaly_run_has_kinds_and_unusual_images(anomaly_run, open_page):
    page = open_page(anomaly_run / "report.html")
    rows = read_rows(anomaly_run / "predictions.csv")
    misses = Counter(row["label"] for row in rows if row["verdict"] == "pass")
    expected = [["faint", f"{misses['faint']} of 2"], ["spot", "0 of 1"]]
    assert [row[:2] for row in read_table(page, "#kinds tbody")] == expected
    text = page.text_content("main")
    assert "Most unusual training images" in text
    assert not any(word in text for word in ("Doubtful", "baseline", "Generic"))


def test_render_views_crops_around_mask_or_else_peak(anomaly_run):
    path = anomaly_run.parent / "set/test/good/12.png"
    explanation, pixels = salnet.load(anomaly_run).explain([path]), np.array(Image.open(path))
    crops = []
    for mask in (None, anomaly_run.parent / "masks/faint/9.png"):
        card = Card(Sample(path, (1,), mask=mask), ("spot",), map_classes=["anomaly"])
        crops.append(render_views(card, explanation, None)[-1])
    left = round(1000 * crops[0].box[0])
    peak = int(explanation.heatmap(0, "anomaly").argmax()) % 1000
    assert left + 200 == pytest.approx(np.clip(peak, 200, 800), abs=5)
    assert abs(decode_picture(crops[0].photo) - pixels[:, left : left + 400]).mean() < 10
    _, columns = np.nonzero(decode_picture(crops[1].outline))
    assert columns.min() > 0 and np.ptp(columns) == pytest.approx(540, abs=5)


def test_apply_colormap_lightness_is_monotonic():
    lightness = list(apply_colormap(torch.linspace(0, 1, 32)[None]).convert("L").tobytes())
    assert lightness == sorted(set(lightness))
