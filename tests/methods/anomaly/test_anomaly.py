"""The anomaly model, through Python. tests/model/test_contract.py has what all methods share."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    get_small_config,
    have_equal_tensors,
    make_striped_image,
    read_metrics,
    run_training,
)
from PIL import Image
from scipy.optimize import minimize
from sklearn.model_selection import cross_val_score

import salnet
from salnet.features.cells import Cells, Level
from salnet.features.grid import Grid
from salnet.features.registry import build_extractor, parse_feature_settings
from salnet.methods.anomaly.method import AnomalyMethod
from salnet.methods.labels import TrainingLabels
from salnet.sklearn import ImageClassifier
from salnet.training.resolution import select_one_class_scale
from salnet.utils.runtime import Runtime

SIFT = get_small_config("sift") | {"cells": 30}


def draw_cloth(seed, vertical=False):
    """Return noisy stripes of a fixed period and a random phase."""
    generator, coordinates = np.random.default_rng(seed), np.indices((72, 88))[int(vertical)]
    wave = 128 + 60 * np.sin(coordinates / 2 + generator.uniform(0, 6))
    return (wave + generator.normal(0, 12, wave.shape)).clip(0, 255).astype(np.uint8)


TRAIN, TEST = list(map(draw_cloth, range(12))), list(map(draw_cloth, range(20, 30)))


def add_defect(image):
    """Return a copy with vertical stripes in the top right corner."""
    image = image.copy()
    image[:24, 60:] = draw_cloth(0, vertical=True)[:24, 60:]
    return image


def fit(images, *arguments, **options):
    return salnet.fit(images, *arguments, features=SIFT, device="cpu", **options)


@pytest.fixture(scope="module")
def model():
    return fit(TRAIN)


@pytest.fixture
def runtime(tmp_path):
    return Runtime(torch.device("cpu"), tmp_path)


def build_cells(features, thumbnails=None):
    """Wrap `features` [B, 64, F] as the only level, on a grid of 8 x 8."""
    count = len(features)
    return {"cells": Cells(features, [Grid.from_count(8)] * count, [(64, 64)] * count, thumbnails)}


def draw_assemblies(count, seed=0, is_shuffled=False):
    """Return noisy cells [count, 64, 12] of four kinds, at fixed or shuffled positions."""
    generator = torch.Generator().manual_seed(seed)
    kinds = (torch.arange(64) % 4).repeat(count, 1)
    if is_shuffled:
        kinds = torch.rand(count, 64, generator=generator).argsort(1) % 4
    return torch.eye(12)[kinds] + 0.05 * torch.randn(count, 64, 12, generator=generator)


def train_on_cells(features, runtime, groups=None, thumbnails=None, **settings):
    """Return the `SearchResult` and the head for good images' `features` [N, 64, F]."""

    def read_rows(rows, _):
        return [build_cells(features[[row]], thumbnails) for row in rows]

    levels = [Level("cells", Grid.from_count(8), features.shape[2], "cells")]
    cells, method = SimpleNamespace(levels=levels, read_rows=read_rows), AnomalyMethod(runtime)
    targets = torch.tensor([[1.0, -1.0]] * len(features))
    labels = TrainingLabels.from_targets(targets, groups or range(len(features)), 0, background=0)
    search = method.cross_validate(
        cells, labels, salnet.AnomalySettings(**{"bank": 256} | settings)
    )
    return search, method.fit(cells, search.labels, search.hyperparameters)


def test_predict_flags_and_localizes_a_defect(model):
    assert model.classes == ["good", "anomaly"]
    assert model.predict(TEST).count("good") >= 8
    assert set(model.predict([add_defect(image) for image in TEST])) == {"anomaly"}
    row, column = divmod(int(model.explain([add_defect(TEST[0])]).heatmap(0).argmax()), 88)
    assert row < 24 and column >= 60


def test_forward_maximizes_the_pooling_objective(model):
    head, cells = model.head, model.forward_features([add_defect(TEST[0])])
    assert head.layout is None  # cloth is alike everywhere
    points = head.standardize_cells(cells)[0] @ head.projection
    distances = torch.cdist(points.double(), head.bank.double()).amin(1).numpy()
    uniform = np.full(len(distances), 1 / len(distances))
    optimum = minimize(
        lambda weights: head.lam * np.square(weights - uniform).sum() - weights @ distances,
        uniform,
        bounds=[(0, 1)] * len(uniform),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    )
    score = -optimum.fun - float(head.threshold)
    assert head(cells)[0].tolist() == pytest.approx([-score, score], abs=1e-3)


@pytest.mark.parametrize("bank", [128, 4096])
def test_cross_validate_holds_out_whole_groups(bank, runtime):
    features = draw_assemblies(6, is_shuffled=True)
    features[:2, 9, 11] += 3  # only the first group has such a cell
    search, head = train_on_cells(features, runtime, "aabbcc", bank=bank)
    held_out, in_sample = (
        scores[:, 1] + head.threshold for scores in (search.oof_scores, head(build_cells(features)))
    )
    assert held_out[:2].min() > 3 * max(held_out[2:].max(), in_sample[:2].max())


@pytest.mark.parametrize("defect", ["foreign cell", "misplaced cell"])
def test_cross_validate_excludes_identical_defects(defect, runtime):
    features = draw_assemblies(41)
    features[[3, 17, 30, 40], 9] = torch.eye(12)[11 if defect == "foreign cell" else 2]
    search, head = train_on_cells(features[:40], runtime)
    assert search.outlier_rows == [3, 17, 30]
    assert (len(search.oof_scores), int(search.labels.is_training.sum())) == (37, 37)
    assert head(build_cells(features[40:]))[0, 1] > 0
    assert (head(build_cells(draw_assemblies(200, 1)))[:, 1] > 0).float().mean() < 0.1
    assert train_on_cells(features[:40], runtime, outlier_fraction=0)[0].outlier_rows == []


def test_cross_validate_keeps_a_clean_set_and_a_common_variant(runtime):
    features = draw_assemblies(40)
    assert train_on_cells(features, runtime)[0].outlier_rows == []
    features[::4, 9] += torch.eye(12)[11]
    search, head = train_on_cells(features, runtime)
    assert len(search.outlier_rows) <= 1
    assert head(build_cells(features[::4]))[:, 1].median() < 0


def test_explain_localizes_a_missing_part_until_it_is_added(runtime):
    _, head = train_on_cells(draw_assemblies(12), runtime)
    features = draw_assemblies(1, seed=1)
    features[0, 21] = features[0, 20]  # a cell that is normal elsewhere
    cells = build_cells(features)
    explanation = head.explain(cells, ["good", "anomaly"])
    evidence, score = explanation.evidence(0, 1), head(cells)[0, 1]
    assert (int(evidence.argmax()), bool(score > 0)) == (21, True)
    torch.testing.assert_close(evidence.sum() + explanation.bias[1], score)
    head.add(iter([cells]), torch.zeros(1))
    assert head(cells)[0, 1] < 0


def test_forward_flags_a_part_of_another_product(runtime):
    features = draw_assemblies(62)
    features[1::2, :24:2, 10] += 1  # the second product differs in twelve cells
    _, head = train_on_cells(features[:60], runtime)
    mixed = features[60:61].clone()
    mixed[0, 2] = features[61, 2]
    scores = head(build_cells(torch.cat([mixed, features[60:]])))[:, 1]
    assert scores[0] > max(0, scores[1:].max()) + 0.5 * head.threshold


def test_cross_validate_ignores_position_if_parts_move(runtime):
    assert train_on_cells(draw_assemblies(12, is_shuffled=True), runtime)[1].layout is None


def test_explain_localizes_a_wrong_color(runtime):
    features, gray = draw_assemblies(13, is_shuffled=True), torch.full((1, 4, 32, 32), 0.5)
    _, head = train_on_cells(features[:12], runtime, thumbnails=gray)
    stained = gray.clone()
    stained[0, 0, 4:8, 24:28] = 0.9  # the cell in row 1 and column 6
    explanation = head.explain(build_cells(features[12:], stained), ["good", "anomaly"])
    assert int(explanation.evidence(0, 1).argmax()) == 14
    assert explanation.scores[0, 1] > max(0, head(build_cells(features[12:], gray))[0, 1] + 0.2)


def test_fit_names_an_outlier_and_keeps_it_out_of_the_threshold():
    with pytest.warns(UserWarning, match=r"Excluded 1 .*images\[12\]"):
        model = fit([*TRAIN, add_defect(TEST[0])], decision={"false_alarm_rate": 0.1})
    assert model.flagged(model([add_defect(image) for image in TEST])).all()


def test_train_names_an_outlier(tmp_path, capsys):
    paths = [tmp_path / f"train/good/{index}.png" for index in range(13)]
    paths.append(tmp_path / "test/good/0.png")
    for path, image in zip(paths, [add_defect(TEST[0]), *TRAIN, TEST[1]], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    features = [f"features.{key}={value}" for key, value in SIFT.items() if key != "kind"]
    run = run_training(tmp_path, tmp_path / "run", "features=sift", *features)
    assert read_metrics(run)["excluded_outliers"] == [str(paths[0])]
    assert "Excluded 1 training image" in capsys.readouterr().out
    section = (run / "report.html").read_text("utf-8").partition("Excluded from training: 1")[2]
    assert str(paths[0]) in section.partition("Most unusual")[0]


def test_fit_stores_any_rotation_only_if_good_images_turn():
    def draw_stripes(angle, seed):
        return Image.fromarray(draw_cloth(seed)).resize((176, 144)).rotate(angle).crop(box)

    box = 40, 24, 136, 120
    turning = fit([draw_stripes(angle, angle) for angle in (0, 90, 180, 270)])
    upright = fit([draw_stripes(0, seed) for seed in range(4)])
    diagonal = [draw_stripes(45, seed) for seed in range(10, 14)]
    assert turning.head(turning.forward_features(diagonal))[:, 1].mean() < 0
    assert upright.head(upright.forward_features(diagonal))[:, 1].min() > 0


@pytest.mark.parametrize("images", [TRAIN[:1], TRAIN[:1] * 3, TRAIN[:2]], ids=["1", "copies", "2"])
def test_fit_on_one_or_two_images(images, tiny_weights):
    model = salnet.fit(images, features=get_small_config("backbone", tiny_weights), device="cpu")
    assert model.predict(TEST).count("good") >= 7
    assert model([draw_cloth(0, vertical=True)])[0, 1] > model(images)[:, 1].max()


def test_fit_on_a_blank_image(tiny_weights):
    blank = torch.zeros(3, 40, 40, dtype=torch.uint8)
    model = salnet.fit([blank], features=get_small_config("backbone", tiny_weights), device="cpu")
    assert model.predict([blank, TEST[0]]) == ["good", "anomaly"]


def test_fit_uses_only_the_normal_class(model):
    images = [*TRAIN[::-1], make_striped_image(90, 0), make_striped_image(45, 0)]
    labels = ["cloth"] * 12 + ["a", "b"]
    assert have_equal_tensors(fit(images, labels, model="anomaly", background="cloth"), model)
    with pytest.raises(salnet.SalnetError, match="background"):
        fit(images, labels, model="anomaly")


def test_fit_on_one_class_selects_anomaly_by_default():
    assert fit(TRAIN[:2], [7, 7]).classes == ["7", "anomaly"]
    with pytest.raises(salnet.SalnetError, match="anomaly"):
        fit(TRAIN[:2], [7, 7], model="svm")
    with pytest.raises(salnet.SalnetError, match="Rename"):
        fit(TRAIN[:2], ["anomaly"] * 2)


def test_add_makes_an_image_normal_within_capacity():
    model, image = fit(TRAIN, model=salnet.AnomalySettings(bank=100)), add_defect(TEST[0])
    assert model.predict([image]) == ["anomaly"]
    with pytest.raises(salnet.SalnetError, match="good images alone"):
        model.add([image], ["crack"])
    model.add([image], ["good"])
    assert model.predict([image]) == ["good"]
    assert (model.classes, len(model.head.bank)) == (["good", "anomaly"], 100)


def test_image_classifier_returns_the_callers_labels():
    labels = [1, 0] * 8  # the normal class sorts last
    images = [draw_cloth(seed, vertical=not is_good) for seed, is_good in enumerate(labels)]
    estimator = ImageClassifier(get_small_config("sift"), "anomaly", device="cpu", background=1)
    for scoring in ("roc_auc", "accuracy"):
        assert cross_val_score(estimator, images, labels, cv=2, scoring=scoring).mean() > 0.8
    estimator = ImageClassifier(get_small_config("sift"), device="cpu").fit(images[::2], [1] * 8)
    assert estimator.predict(images[:2]).tolist() == [1, "anomaly"]
    assert estimator.fit(images[::2]).predict(images[:2]).tolist() == ["good", "anomaly"]


@pytest.mark.parametrize(
    ("size", "image_count", "cells", "minimum", "maximum"),
    [
        ((500, 500), 9, None, 0.5, 1),
        ((2000, 8000), 9, None, 0.25, 0.5),
        ((2000, 8000), 5000, None, 0, 0.25),  # over the budget
        ((2000, 8000), 9, 100, 0, 0.05),
    ],
)
def test_select_one_class_scale_by_image_size(size, image_count, cells, minimum, maximum, runtime):
    def build_trial(settings):
        return SimpleNamespace(cells=SimpleNamespace(extractor=build_extractor(settings)))

    features = parse_feature_settings({"kind": "backbone", "name": "test_vit", "cells": cells})
    trial = select_one_class_scale(build_trial, features, [size] * image_count, runtime)
    assert minimum <= trial.cells.extractor.compute_scale(size) <= maximum
