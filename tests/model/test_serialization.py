"""Model files that are damaged, foreign, or from a newer salnet."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import salnet
from salnet.model.serialization import FORMAT_VERSION, compute_checksum


@pytest.fixture
def path(example, tmp_path):
    salnet.save(example["model"], tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def rewrite_file(path, keys=(), value=None, tensors=None, update_checksum=True, **changes):
    """Set the config entry at `keys` to `value`, add `tensors`, and change metadata."""
    metadata = read_metadata(path) | changes
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | (tensors or {})
    if keys:
        section = config = json.loads(metadata["salnet"])
        for key in keys[:-1]:
            section = section[key]
        section[keys[-1]] = value
        metadata["salnet"] = json.dumps(config)
    if update_checksum:
        del metadata["checksum"]
        metadata["checksum"] = compute_checksum(tensors, metadata)
    save_file(tensors, path, metadata)


def test_save_records_version(path):
    assert read_metadata(path)["salnet_version"] == salnet.__version__


@pytest.mark.parametrize(
    ("changes", "unknown"),
    [
        ({"format_version": str(FORMAT_VERSION + 1)}, f"newer format {FORMAT_VERSION + 1}"),
        ({"format_version": "99", "update_checksum": False}, "newer format 99"),
        ({"keys": ["gamut"], "value": [1, 2]}, "gamut"),
        ({"keys": ["kind"], "value": "forest"}, "forest"),
        ({"keys": ["features", "kind"], "value": "wavelets"}, "wavelets"),
        ({"keys": ["features", "whitening"], "value": True}, "features.whitening"),
        ({"keys": ["head", "dropout"], "value": 0.5}, "dropout"),
        ({"keys": ["head", "svms", 0, "margin"], "value": 2}, "margin"),
        ({"keys": ["outline", "erosion"], "value": 2}, "erosion"),
        ({"keys": ["pixel_scale"], "value": {"gamma": 2}}, "gamma"),
        ({"tensors": {"decision.ood_limit": torch.ones(1)}}, "decision.ood_limit"),
        ({"tensors": {"guard.bank": torch.ones(2, 3)}}, "guard.bank"),
    ],
)
def test_load_newer_file_names_unknown_entry_and_version(path, changes, unknown):
    rewrite_file(path, salnet_version="9.1", **changes)
    with pytest.raises(salnet.SalnetError) as error:
        salnet.load(path)
    message = str(error.value).replace(str(path), "")
    for expected in (unknown, "salnet 9.1", salnet.__version__, "Upgrade salnet"):
        assert expected in message
    assert "damaged" not in message and "experiment" not in message


def test_load_newer_file_without_unknown_entries(path):
    rewrite_file(path, salnet_version="9.1")
    assert salnet.load(path).classes == ["flat", "tall"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-999] + bytes(999)), "checksum"),
        (lambda path: torch.save({"a": torch.ones(1)}, path), "not a salnet model"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not a salnet model"),
        (lambda path: rewrite_file(path, ["classes", 0], "b", update_checksum=False), "checksum"),
        (lambda path: rewrite_file(path, format_version="1", update_checksum=False), "checksum"),
        (lambda path: rewrite_file(path, ["features"], {"kind": "os.path"}), "is not one of"),
        (
            lambda path: rewrite_file(path, ["features"], {"kind": "backbone", "name": "hf-hub:a"}),
            "not a timm model",
        ),
    ],
)
def test_load_invalid_file_names_cause(path, corrupt, message):
    corrupt(path)
    with pytest.raises(salnet.SalnetError, match=message):
        salnet.load(path)
