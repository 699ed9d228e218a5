"""`salnet.fit`: the one pipeline, entered from Python."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    QUICK,
    fit_small,
    get_small_config,
    have_equal_tensors,
    make_class_directories,
    make_stripe_dataset,
    make_striped_image,
    run_training,
)
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import salnet

IMAGES, LABELS = make_stripe_dataset(12)
INDICES = [0, 1] * 6
BATCH = torch.from_numpy(np.stack(IMAGES)).permute(0, 3, 1, 2)
HEAD = salnet.SaliencyLatentSVM(4, 3, 2, 0.1)


def fit(images=IMAGES, labels=LABELS, **options):
    defaults = {
        "features": get_small_config("sift"),
        "model": salnet.SVMSettings(C=1),
        "device": "cpu",
    }
    return salnet.fit(images, labels, **defaults | options)


@pytest.fixture(scope="module")
def expected():
    return fit()(IMAGES)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("train_paths")
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (root / label).mkdir(exist_ok=True)
        image.save(root / label / f"{index:02}.png")
    return root


def list_paths(image_directory):
    return sorted(image_directory.glob("*/*.png"), key=lambda path: path.name)


@pytest.mark.parametrize("method", ["saliency", "nbnn"])
def test_fit_matches_train_command(method, tmp_path):
    root = make_class_directories(tmp_path / "set", {"train/a": 9, "train/b": 7, "train/c": 8})
    make_class_directories(root, {"test/a": 1, "test/b": 1, "test/c": 1}, seed=1)
    extra = [
        f"model.fixations.{k}={v}" for k, v in get_small_config(method).get("fixations", {}).items()
    ]
    run = run_training(
        root, tmp_path / "run", f"model={method}", "features=sift", *QUICK, *extra, "seed=3"
    )
    train_paths, test = sorted(root.glob("train/*/*"), reverse=True), sorted(root.glob("test/*/*"))
    features = {"kind": "sift", "words": 32, "bin_sizes": [3, 4]}
    model = salnet.fit(
        train_paths,
        [path.parent.name for path in train_paths],
        features,
        get_small_config(method),
        seed=3,
        cache=False,
    )
    torch.testing.assert_close(model.cpu()(test), salnet.load(run)(test), atol=0.02, rtol=0)


IMAGE_FORMS = {
    "paths": lambda image_directory: (list_paths(image_directory), LABELS),
    "a series of names": lambda image_directory: (
        pd.Series([*map(str, list_paths(image_directory))]),
        LABELS,
    ),
    "an array of names": lambda image_directory: (
        np.array([*map(str, list_paths(image_directory))]),
        LABELS,
    ),
    "arrays": lambda _: ([np.array(image) for image in IMAGES], LABELS),
    "one array": lambda _: (np.stack(IMAGES), LABELS),
    "bytes": lambda _: (BATCH, LABELS),
    "floats": lambda _: (BATCH / 255, LABELS),
    "floats with a gradient": lambda _: ((BATCH / 255).requires_grad_(), LABELS),
    "another order": lambda _: (IMAGES[::-1], LABELS[::-1]),
    "a data set": lambda _: (TensorDataset(BATCH / 255, torch.tensor(INDICES)), None),
    "a data set of images": lambda _: (TensorDataset(BATCH), LABELS),
    "ImageFolder": lambda image_directory: (ImageFolder(image_directory), None),
}


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_fit_with_each_image_form(form, image_directory, expected):
    assert torch.equal(fit(*IMAGE_FORMS[form](image_directory))(IMAGES), expected)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array(LABELS), ["flat", "tall"]),
        (pd.Series(LABELS, index=range(50, 38, -1)), ["flat", "tall"]),
        (pd.Categorical(LABELS), ["flat", "tall"]),
        (pd.DataFrame({"label": LABELS}), ["flat", "tall"]),
        (pd.get_dummies(LABELS), ["flat", "tall"]),
        ([[label] for label in LABELS], ["flat", "tall"]),
        ([2, 10] * 6, ["2", "10"]),
        (torch.tensor(INDICES), ["0", "1"]),
        (np.array(INDICES, bool), ["False", "True"]),
        (np.eye(2)[INDICES], ["0", "1"]),
    ],
)
def test_fit_with_each_label_form(labels, classes, expected):
    model = fit(labels=labels)
    assert model.classes == classes
    assert torch.equal(model(IMAGES), expected)


def test_fit_with_multilabel_targets():
    def make_mixed_image(index):
        halves = [np.array(make_striped_image(angle, index)) for angle in (0, 90)]
        blank = np.array(make_striped_image(45, index))
        return np.hstack([halves[k] if index >> k & 1 else blank for k in range(2)])

    labels = [[], ["flat"], ["tall"], ["flat", "tall"]] * 6
    model = fit([*map(make_mixed_image, range(24))], labels)
    predicted = model.probabilities(model([*map(make_mixed_image, range(40, 44))])) > 0.5
    assert predicted.int().tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]


def test_fit_under_inference_mode_and_autocast(expected):
    with torch.inference_mode(), torch.autocast("cpu"):
        model = fit(cache=False)
    assert torch.equal(model(IMAGES), expected)
    model.requires_grad_()(IMAGES[:1]).sum().backward()


def test_fit_ignores_default_process_group(expected, monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        assert torch.equal(fit(cache=False)(IMAGES), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("features", ["sift", "fisher", "backbone"])
def test_save_after_fine_tuning(features, tiny_weights, tmp_path):
    model = fit_small(features, weights=tiny_weights).requires_grad_().train()
    before, swapped = model(BATCH).detach(), 1 - torch.tensor(INDICES)
    initial_parameters = [parameter.detach().clone() for parameter in model.extractor.parameters()]
    optimiser, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(4):
        losses.append(torch.nn.functional.cross_entropy(model(BATCH), swapped))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]
    if features == "backbone":
        assert not all(map(torch.equal, initial_parameters, model.extractor.parameters()))
    salnet.save(model, tmp_path / "tuned.safetensors")
    tuned, loaded = model.eval()(BATCH).detach(), salnet.load(tmp_path / "tuned.safetensors")(BATCH)
    assert (tuned - loaded).abs().max() < 0.05 * (tuned - before).abs().max() + 0.02
    assert not torch.allclose(loaded, before, atol=1e-3)


def test_fit_depends_on_seed():
    assert not have_equal_tensors(fit(), fit(seed=1))


def test_fit_default_model_with_one_class():
    assert fit(labels=None, model=None).classes == ["good", "anomaly"]
    with pytest.raises(salnet.SalnetError, match="two or more classes"):
        fit(labels=None, model="saliency")


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["good", "missing_ring"], "good"), (["scratch", "OK"], "OK"), (["plain", "ringed"], None)],
)
def test_fit_takes_normal_class_from_names_alone(names, expected, tiny_weights):
    features = get_small_config("backbone", tiny_weights)
    assert fit(labels=names * 6, features=features, model="saliency").background == expected


def test_fit_warns_at_chance(recwarn):
    fit()
    assert not [warning for warning in recwarn if "chance" in str(warning.message)]
    with pytest.warns(UserWarning, match="no better than chance"):
        fit(make_stripe_dataset(24)[0], ["a", "a", "b", "b"] * 6)


def test_fit_warns_of_cpu_fallback(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warnings.warn("old driver", stacklevel=1)
    )
    with pytest.warns(UserWarning, match="CPU.*old driver"):
        fit(device=None)


INVALID_CALLS = {
    "12 images, but 11 labels": lambda _: fit(labels=LABELS[1:]),
    "12 images, but 2 groups": lambda _: fit(groups=[1, 2]),
    "12 images, but 1 masks": lambda _: fit(masks=[None]),
    "learns from good images alone": lambda _: fit(labels=None),
    "labels must be a sequence": lambda _: fit(labels="flat"),
    "label of image 11": lambda _: fit(labels=[*LABELS[1:], None]),
    "two or more classes": lambda _: fit(labels=["flat"] * 12),
    "images|classes": lambda _: fit([], []),
    "gone.png": lambda _: fit([*IMAGES[1:], "gone.png"]),
    "no mean subtracted": lambda _: fit(BATCH / 64 - 2),
    "'surf' is not one of": lambda _: fit(features="surf"),
    "'forest' is not one of": lambda _: fit(model="forest"),
    "features must be a name": lambda _: fit(features=torch.nn.Identity()),
    "features.words=0": lambda _: fit(features=salnet.SiftSettings(words=0)),
    "model.C=-1": lambda _: fit(model=salnet.SaliencySettings(C=-1)),
    "seed must be": lambda _: fit(seed=None),
    "sky": lambda _: fit(background="sky"),
    "abacus": lambda _: fit(device="abacus"),
    "not be a SaliencyLatentSVM": lambda _: salnet.save(HEAD, "head.safetensors"),
    "path must be a str": lambda model: salnet.load(model),
    "class indices, not names": lambda _: salnet.fit_head(torch.rand(12, 4, 3), LABELS),
    r"cells must be \[N, G, F\]": lambda _: salnet.fit_head(torch.rand(12, 3), INDICES),
    "NaN": lambda _: salnet.fit_head(torch.full((12, 4, 3), torch.nan), INDICES),
    "heads must be a SaliencyLatentSVM": lambda model: salnet.BlockCoordinateDescent(model),
    "values from -1.7": lambda model: model(BATCH / 64 - 2),
    "Floats must run from 0 to 1": lambda model: model((BATCH / 64 - 2).requires_grad_()),
    "must come from forward_features": lambda model: model.forward_head(BATCH),
    "scores must be": lambda model: model.probabilities(torch.zeros(1, 9)),
    "cannot take more images": lambda model: model.add(IMAGES, LABELS),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_with_cause(message, sift_model):
    with pytest.raises(salnet.SalnetError, match=message):
        INVALID_CALLS[message](sift_model)


@pytest.mark.parametrize(
    ("method", "changes"), [("anomaly", {"lam": 50}), ("nbnn", {"search": {"alpha": 16}})]
)
def test_load_state_dict_restores_head_settings(method, changes):
    source = fit(model=get_small_config(method) | changes, background="flat")
    target = fit(model=get_small_config(method), background="flat")
    assert not torch.allclose(target(IMAGES), source(IMAGES), atol=1e-3)
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(target(IMAGES), source(IMAGES))
