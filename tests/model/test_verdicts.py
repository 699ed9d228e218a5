"""Invalid frames, and calibration after the weights change."""

import copy

import numpy as np
import pytest
import torch
from helpers import get_small_config, make_striped_image
from PIL import Image, ImageEnhance, ImageFilter
from skimage import data

import salnet
from salnet import SalnetError
from salnet.cli import main

SIZE = (48, 64)
ANGLES = {"good": 0, "crack": 90, "stain": 45}


def make_parts(seed, **counts):
    labels = [name for name, count in counts.items() for _ in range(count)]
    angles = [ANGLES.get(name, 120) for name in labels]
    images = [make_striped_image(angle, [seed, i], SIZE) for i, angle in enumerate(angles)]
    return images, labels


def make_invalid_frames():
    part, rng = make_striped_image(0, 77, SIZE), np.random.default_rng(0)
    return [
        *(Image.new("RGB", part.size, (level,) * 3) for level in (0, 128, 255)),
        Image.fromarray(rng.integers(0, 6, (*SIZE, 3), np.uint8)),
        *(ImageEnhance.Brightness(part).enhance(gain) for gain in (0.2, 3)),
        part.filter(ImageFilter.GaussianBlur(5)),
        Image.fromarray(data.astronaut()).resize(part.size),
    ]


@pytest.fixture(scope="module")
def models():
    images, labels = make_parts(0, good=14, crack=8, stain=8)
    sift, multiple = get_small_config("sift"), [[name] for name in labels]
    multiple[-1] = ["crack", "stain"]
    fixed = {"kind": "svm", "C": 1}
    return {
        "svm": salnet.fit(images, labels, sift, fixed, groups="none", device="cpu"),
        "multilabel": salnet.fit(images, multiple, sift, fixed, groups="none", device="cpu"),
        "nbnn": salnet.fit(
            images, labels, sift, get_small_config("nbnn"), groups="none", device="cpu"
        ),
        "anomaly": salnet.fit(images[:14], features=sift, groups="none", device="cpu"),
    }


@pytest.fixture(params=["svm", "multilabel", "nbnn", "anomaly"])
def model(request, models):
    return copy.deepcopy(models[request.param])


def test_predict_verdicts_on_real_parts(model):
    images, labels = make_parts(1, good=6, crack=3)
    verdicts, scores = model.predict_verdicts(images), model(images)
    assert [item.verdict for item in verdicts[:6]].count("pass") >= 5
    assert all(item.verdict != "pass" for item in verdicts[6:])
    assert all(item.ood_score < 1 for item in verdicts[:6])
    assert [item.verdict != "pass" for item in verdicts] == model.flagged(scores).tolist()
    assert [item.alarm for item in verdicts] == pytest.approx(model.alarm(scores).tolist())
    if "crack" in model.classes:
        assert [item.defect_class for item in verdicts[6:]] == labels[6:]


@pytest.mark.parametrize("threshold", [-3, 50])
def test_predict_verdicts_never_passes_invalid_frames(model, threshold, tmp_path):
    model.set_threshold(value=threshold)
    salnet.save(model, tmp_path / "model.safetensors")
    frames = make_invalid_frames()
    if model.head.kind != "saliency":  # their 16 words or 12 fixations cannot tell objects apart
        frames.pop()
    for tested in (model, salnet.load(tmp_path)):
        verdicts = tested.predict_verdicts(frames)
        assert [item[:2] for item in verdicts] == [("invalid", None)] * len(frames)
        assert tested.flagged(tested(frames)).all()
    assert model.flagged(model.explain(frames).scores).all()
    assert model.decision.multilabel or "good" not in model.predict(frames)


def test_fit_ignores_one_black_training_frame():
    images, labels = make_parts(0, good=14, crack=8)
    black = Image.new("RGB", images[0].size)
    model = salnet.fit([*images, black], [*labels, "good"], get_small_config("sift"), "svm")
    assert model.predict_verdicts([black])[0].verdict == "invalid"


def test_add_makes_frames_valid(models):
    model, frames = copy.deepcopy(models["anomaly"]), make_invalid_frames()
    model.add(frames[6:7], ["good"])
    verdicts = model.predict_verdicts([frames[0], frames[6]])
    assert [item.verdict for item in verdicts] == ["invalid", "pass"]


def test_predict_verdicts_needs_normal_class(example):
    with pytest.raises(SalnetError, match="no normal class"):
        example["model"].predict_verdicts(example["images"])


def test_calibrate_keeps_rate_and_scores(model):
    """All the parts are alike, so no gap between the classes moves the threshold far."""
    images, labels = make_parts(2, good=49)[0], ["good"] * 9 + ["crack"] * 40
    scores = model(images)
    model.calibrate(images, labels, false_alarm_rate=0.4)
    assert torch.equal(model(images), scores)
    detections = model.decision.detect_classes(scores[:9])
    flags = detections[:, 0] if model.decision.multilabel else model.flagged(scores[:9])
    assert flags.sum() == 3  # a new part exceeds the fourth of nine with a probability of 0.4


def test_calibrate_corrects_biased_probabilities(models):
    model, (images, labels) = copy.deepcopy(models["svm"]), make_parts(2, good=8, crack=8)
    model.head.svms[0].bias.data[model.classes.index("good")] += 100
    assert not model.flagged(model(images)).all()
    model.calibrate(images, labels)
    new_images, _ = make_parts(6, good=3, crack=3)
    assert model.flagged(model(new_images)).tolist() == [False] * 3 + [True] * 3
    predicted = model.probabilities(model(new_images)).argmax(1).tolist()
    assert [model.classes[index] for index in predicted] == ["good"] * 3 + ["crack"] * 3


@pytest.mark.parametrize("part", ["head", "extractor"])
def test_set_threshold_refuses_changed_weights_until_calibrated(models, part, tmp_path):
    model = copy.deepcopy(models["svm"])
    model.set_threshold(recall=0.8)
    assert not model.double().float().is_calibration_stale
    if part == "head":
        for parameter in model.head.parameters():
            parameter.data.mul_(0.3).add_(0.01 * torch.randn_like(parameter))
    else:
        model.extractor.words.copy_(model.extractor.words.roll(1, 0))
    salnet.save(model, tmp_path / "model.safetensors")
    model = salnet.load(tmp_path)
    with pytest.raises(SalnetError, match="calibrate"):
        model.set_threshold(recall=0.9)
    images, labels = make_parts(3, good=10, crack=7, stain=7)
    model.calibrate(images, labels)  # at the model's last rate
    assert not model.is_calibration_stale
    assert model.decision.settings.recall == 0.8
    assert model.flagged(model(images[10:])).sum() >= 12
    assert all(item.ood_score < 1 for item in model.predict_verdicts(make_parts(4, good=4)[0]))
    model.set_threshold(recall=0.9)
    assert model.flagged(model(images[10:])).all()


def test_calibrate_counts_groups_and_unseen_kinds(models):
    model, (images, labels) = copy.deepcopy(models["svm"]), make_parts(2, good=4, dent=20)
    with pytest.warns(UserWarning, match="take 9 .* are 4 outside"):
        model.calibrate(images, labels, [0] * 4 + [1, 2, 3, 4] * 5, recall=0.9)
    assert model.flagged(model(images[4:])).all()


def test_calibrate_ignores_training_parts(models):
    model, (seen, _) = copy.deepcopy(models["anomaly"]), make_parts(0, good=14)
    with pytest.raises(SalnetError, match="trained on all"):
        model.calibrate(seen, ["good"] * 14)
    with pytest.warns(UserWarning, match="Ignored 14"):
        model.calibrate(seen + make_parts(5, good=20)[0], ["good"] * 34)
    assert len(model.decision.held_scores) == 20


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["ok", "good", "crack"] * 2, {}, "ok are not among"),
        ([0, 1] * 3, {}, "0, 1 are not among"),
        (["good"] * 6, {"recall": 0.9}, "no held-out scores of defective"),
        (["good"] * 6, {}, "give a recall or a false-alarm rate"),
        (["good"] * 5, {}, "6 images, but 5 labels"),
        ([["crack", "stain"], ["good"]] * 3, {}, "exactly one label"),
        (["good", "crack"] * 3, {"recall": 0.9, "false_alarm_rate": 0.1}, "not both"),
    ],
)
def test_calibrate_rejects_bad_input_and_changes_nothing(models, labels, options, message):
    model = copy.deepcopy(models["svm"])
    decision = model.decision
    with pytest.raises(SalnetError, match=message):
        model.calibrate(make_parts(2, good=6)[0], labels, **options)
    assert model.decision is decision


def test_calibrate_command_reads_table_with_groups(models, tmp_path, capsys):
    model, (images, labels) = copy.deepcopy(models["svm"]), make_parts(2, good=6, crack=6, dent=6)
    for parameter in model.head.parameters():
        parameter.data.mul_(0.3)
    tuned, output = (str(tmp_path / f"{name}.safetensors") for name in ("tuned", "new"))
    salnet.save(model, tuned)
    rows = ["path,label,group"]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        image.save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{label},{index // 3}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    options = ["--recall", "0.9", "--output", output]
    assert main(["threshold", tuned, *options]) == 1
    assert "salnet calibrate" in capsys.readouterr().err
    assert main(["calibrate", tuned, str(tmp_path / "labels.csv"), *options]) == 0
    assert "are 4 outside" in " ".join(capsys.readouterr().out.split())
    calibrated = salnet.load(output)
    assert not calibrated.is_calibration_stale
    assert calibrated.flagged(calibrated(images[6:])).all()
