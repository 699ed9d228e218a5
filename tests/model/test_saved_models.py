"""Files of every format version, with the scores from the salnet that wrote them.

`PYTHONPATH=tests python tests/model/test_saved_models.py` adds any that the current format lacks.
"""

import json
from pathlib import Path

import pytest
import torch
from helpers import fit_small, make_striped_image
from safetensors import safe_open

import salnet
from salnet.model.serialization import FORMAT_VERSION

DIRECTORY = Path(__file__).parent / "saved_models"
SCORES = json.loads((DIRECTORY / "scores.json").read_text())


def build_images(name):
    """The scores of "2-screen" are those of every tile; its screen moved them by over 1."""
    size = (256, 4400) if name == "2-screen" else (72, 88)
    return [make_striped_image(angle, 99, size) for angle in (0, 45, 90)]


@pytest.mark.parametrize("name", SCORES)
def test_load_reproduces_saved_scores(name):
    model = salnet.load(DIRECTORY / f"{name}.safetensors")
    others = ["slant", "tall"] if name[0] == "1" else ["anomaly" if "anomaly" in name else "tall"]
    assert model.classes == ["flat", *others]
    expected = torch.tensor(SCORES[name])
    torch.testing.assert_close(model(build_images(name)), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(("name", "key"), [("2-screen", "screen.cut"), ("2-rarity", "rarity.bank")])
def test_load_keeps_normal_class_and_thresholds(name, key):
    with safe_open(DIRECTORY / f"{name}.safetensors", "pt") as file:
        assert any(stored.endswith(key) for stored in file.keys())  # noqa: SIM118
        threshold = float(file.get_tensor("decision.thresholds"))
    model = salnet.load(DIRECTORY / f"{name}.safetensors")
    assert (model.background, float(model.decision.threshold)) == ("flat", threshold)
    if name == "2-rarity":  # trained with this recall
        model.set_threshold(value=5)
        model.set_threshold(recall=0.8)
        assert float(model.decision.threshold) == pytest.approx(threshold)


def test_fixtures_include_current_format():
    assert any(name.startswith(f"{FORMAT_VERSION}-") for name in SCORES)


if __name__ == "__main__":
    for features, method in [("fusion", "saliency"), ("ica", "nbnn"), ("sift", "anomaly")]:
        if (name := f"{FORMAT_VERSION}-{features}-{method}") not in SCORES:
            model = fit_small(features, method, background="flat")
            salnet.save(model, DIRECTORY / f"{name}.safetensors")
            SCORES[name] = model(build_images(name)).tolist()
    rows = ",\n".join(f'  "{name}": {scores}' for name, scores in SCORES.items())
    (DIRECTORY / "scores.json").write_text(f"{{\n{rows}\n}}\n")
