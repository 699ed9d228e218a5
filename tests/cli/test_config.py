"""Which features and model a command line selects."""

import pytest
import yaml

from salnet import SalnetError
from salnet.cli import main
from salnet.cli.config import expand_sweep, read_settings, select_one_class_model


@pytest.mark.parametrize(
    ("command", "features", "model", "one_class_model"),
    [
        ("dataset=folder", "backbone", "saliency", "anomaly"),
        ("dataset=table features.cells=100", "backbone", "saliency", "anomaly"),
        ("dataset=folder features=sift features.words=8", "sift", "saliency", "anomaly"),
        ("dataset=folder model.bank=50", "backbone", "anomaly", "anomaly"),
        ("dataset=folder model=saliency", "backbone", "saliency", "saliency"),
        ("dataset=table model=svm", "backbone", "svm", "svm"),
        ("model=nbnn dataset=folder", "ica", "nbnn", "nbnn"),
        ("dataset=folder features=fisher model=anomaly", "fisher", "anomaly", "anomaly"),
        ("dataset=folder experiment=paper", "sift", "saliency", "saliency"),
        ("dataset=table experiment=kanan", "ica", "nbnn", "nbnn"),
        ("dataset=scene15 model=saliency", "sift", "saliency", "saliency"),
    ],
)
def test_read_settings_selects_kinds(command, features, model, one_class_model):
    settings = read_settings(command.split())
    assert (settings.features["kind"], settings.model["kind"]) == (features, model)
    one_class = select_one_class_model(settings, command.split())
    assert (one_class.features, one_class.model["kind"]) == (settings.features, one_class_model)
    assert "bank" not in command or one_class.model["bank"] == 50


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dataset=folder features.words=8", "features.words.*add features=sift"),
        ("dataset=table features.bin_sizes=[4] model.bank=9", "add features=sift"),
        ("dataset=folder model=saliency model.bank=9", "model.bank is not a setting of saliency"),
        ("dataset=folder model.bank=0", "model.bank=0"),
    ],
)
def test_read_settings_names_a_key_of_another_kind(command, message):
    with pytest.raises(SalnetError, match=message):
        read_settings(command.split())


def test_expand_sweep_leaves_paths_whole():
    expected = [["seed=0", "output=a,b"], ["seed=1", "output=a,b"]]
    assert expand_sweep(["seed=0,1", "output=a,b"]) == expected


def test_show_prints_the_demos_tuned_settings(capsys):
    assert main(["train", "--show", "seed=4"]) == 0
    settings = yaml.safe_load(capsys.readouterr().out)
    assert (settings["seed"], settings["features"]["words"]) == (4, 300)
