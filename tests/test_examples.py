"""The examples in docs/, and those that the first release's manual gave."""

import re
import runpy
import shutil
from functools import reduce

import pytest
import torch
import yaml
from helpers import ROOT, get_small_config
from PIL import Image
from skimage import data

import salnet
from salnet.cli import main


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs a script, and gives the decimal numbers that it printed."""

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "docs/examples" / name), run_name="__main__")
        return [float(item) for item in re.findall(r"\b\d\.\d\d+", capsys.readouterr().out)]

    return run


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_lightning_finetune_example_lowers_loss(run_example, tiny_weights, tmp_path):
    for name in ("brick", "grass", "gravel"):
        (tmp_path / "set" / name).mkdir(parents=True)
        for index in range(8):
            patch = getattr(data, name)()[60 * index :, 50 * index :][:60, : 60 + 4 * index]
            Image.fromarray(patch).save(tmp_path / f"set/{name}/{index}.png")
    paths = sorted(tmp_path.glob("set/*/*"))
    model = salnet.fit(
        paths, [path.parent.name for path in paths], get_small_config("backbone", tiny_weights)
    )
    salnet.save(model, first := tmp_path / "first.safetensors")
    arguments = first, tmp_path / "set", tmp_path / "tuned.safetensors", "--learning-rate=1e-4"
    losses = run_example("lightning_finetune.py", *arguments)
    assert len(losses) == 3 and losses[-1] < losses[0]
    before, after = salnet.load(first), salnet.load(tmp_path / "tuned.safetensors")
    assert not all(map(torch.equal, before.extractor.parameters(), after.extractor.parameters()))
    truth = torch.arange(3).repeat_interleave(8)
    old, new = (torch.nn.functional.cross_entropy(item(paths), truth) for item in (before, after))
    assert new < old


@pytest.mark.parametrize(
    "overrides",
    [
        "dataset=scene15 dataset.splits=3 experiment=paper",
        "dataset=scene15 trainer.num_nodes=2 trainer.devices=4 output=run",
        "dataset=folder dataset.root=DIR features=backbone features.name=resnet18.a1_in1k",
        "dataset=voc2007 features=backbone features.size=448 features.weights=DIR",
        "dataset=scene15 features=fusion features.parts.colour=null",
        "dataset=scene15 features=fusion +features@features.parts.backbone=backbone",
        "dataset=caltech101 model=nbnn features=backbone model.search.method=exact",
        "dataset=caltech101 experiment=kanan features.filter_images=BSDS500 model.baseline=false",
        "dataset=flowers102 dataset.train_per_class=null dataset.test_per_class=9 refit=true",
        "dataset=ppmi dataset.task=binary dataset.skip_unreadable=true overwrite=true seed=1",
        "features.max_side=800 features.overlap=false features.whiten=false features.mirror=false",
        "features=fisher features.equalise=false features.contrast_floor=0",
        "model.C=[1,2] model.lam=1 model.gamma=3 model.solver.rounds=2 model.balance=false",
        "model.constraint=simplex model.shared_weights=true model.symmetric=false",
        "trainer.logger={_target_:pytorch_lightning.loggers.WandbLogger} trainer.max_epochs=3",
        "--multirun model=saliency,svm features=layout,colour,ica",
    ],
)
def test_show_resolves_documented_overrides(overrides, capsys):
    assert main(["train", *overrides.split(), "--show"]) == 0
    config = next(yaml.safe_load_all(capsys.readouterr().out))
    for key, value in re.findall(r"(?:^| )(\w+\.[\w.]+|seed|refit)=([^ {]+)", overrides):
        assert reduce(dict.get, key.split("."), config) == yaml.safe_load(value)


def test_explanation_has_documented_methods(sift_run, stripes, tmp_path):
    model, images = salnet.load(sift_run / "model.safetensors"), sorted(stripes.glob("*/0.png"))
    explanation = model.explain([*map(str, images)])
    assert model.probabilities(explanation.scores).shape == (3, 3)
    for kind in ("response", "saliency", "generic", "evidence"):
        assert explanation.heatmap(0, "flat", kind=kind).shape == (72, 88)
    assert (
        explanation.heatmap(0, 1, "saliency", (9, 8)).shape
        == explanation.brightness(0, 1, (9, 8)).shape
    )
    assert (
        len(explanation.saliency(0, "flat"))
        == len(explanation.generic("flat"))
        == len(explanation.boxes)
        == 21
    )
    assert salnet.report.overlays.overlay(images[0], explanation, 0, "flat").size == (88, 72)


def test_cache_clear_keeps_foreign_files(sift_run, tmp_path, monkeypatch, capsys):
    cache = shutil.copytree(
        salnet.utils.files.get_cache_directory() / "learned", tmp_path / "learned"
    ).parent
    monkeypatch.setenv("SALNET_CACHE", str(cache))
    (cache / "notes.txt").write_text("mine")
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    assert str(cache) in capsys.readouterr().out
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["notes.txt"]
