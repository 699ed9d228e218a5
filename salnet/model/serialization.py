"""The model file: tensors and a JSON config in one safetensors file, with no executable code."""

import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch

from salnet import __version__
from salnet.data.images.bit_depth import PixelScale
from salnet.data.images.roi import Roi
from salnet.features.cells import Size
from salnet.features.registry import build_extractor
from salnet.methods.base import Head
from salnet.methods.mask_postprocessing import MaskPostProcessor
from salnet.methods.registry import get_method_type
from salnet.model.classifier import Classifier
from salnet.model.decision import Decision
from salnet.model.migrations import migrate
from salnet.model.ood import OodDetector
from salnet.utils.devices import validate_device
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.files import write_atomically
from salnet.utils.settings import Config
from salnet.utils.storage import Tensors

FORMAT_VERSION = 4
FILE_NAME = "model.safetensors"


def save(model: Classifier, path: str | os.PathLike[str]) -> None:
    """Write everything that prediction needs to one file, atomically.

    Args:
        model: what `salnet.fit` or `salnet.load` returned, fine-tuned or not.
        path: the file to write.

    Example:
        >>> salnet.save(model, directory / "model.safetensors")
    """
    if not isinstance(model, Classifier):
        raise SalnetError(
            f"model must come from salnet.fit or salnet.load, not be a {type(model).__name__}. "
            "For any other module, save its state_dict() with torch."
        )
    tensors = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    metadata = {"format_version": str(FORMAT_VERSION), "salnet_version": __version__}
    metadata["salnet"] = json.dumps(get_model_config(model))
    metadata["checksum"] = compute_checksum(tensors, metadata)
    write_atomically(Path(path).expanduser(), safetensors.torch.save(tensors, metadata))


def get_model_config(model: Classifier) -> Config:
    """Return everything in `model` except its tensors, as JSON."""
    return {
        "kind": model.head.kind,
        "classes": model.classes,
        "multilabel": model.decision.multilabel,
        "background": model.decision.background,
        "features": model.extractor.get_config(),
        "pixel_scale": msgspec.to_builtins(model.extractor.pixel_scale),
        "roi": model.extractor.roi.text,
        "typical_size": model.extractor.typical_size,
        "head": model.head.get_config(),
        "outline": msgspec.to_builtins(model.mask_postprocessor),
    }


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Classifier:
    """Read a model that this or any earlier release saved.

    Args:
        path: a model file, or a run directory.
        device: where to put the model.

    Returns:
        The model, frozen and in evaluation mode.

    Example:
        >>> salnet.save(model, directory / "model.safetensors")
        >>> salnet.load(directory).classes
        ['flat', 'tall']
    """
    if not isinstance(path, str | os.PathLike):
        raise SalnetError(f"path must be a str or a Path, not {type(path).__name__}.")
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    metadata, tensors = _read_file(path)
    version = int(metadata["format_version"])
    try:
        model = _build_model(version, metadata["salnet"], tensors)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:  # the checksum was valid
        if version < FORMAT_VERSION:  # no newer salnet wrote it
            raise SalnetError(f"Cannot load {path}: {error}") from error
        reason = " ".join(str(error).split()).split(". ")[0].rstrip(".")
        raise SalnetError(
            f"Cannot load {path}: {reason}. It was written by salnet "
            f"{metadata.get('salnet_version', '(version not recorded)')}, and this is "
            f"{__version__}. Upgrade salnet and its dependencies."
        ) from error
    return model.eval().requires_grad_(False).to(validate_device(device))


def _build_model(version: int, config_json: str, tensors: Tensors) -> Classifier:
    if version > FORMAT_VERSION:
        raise SalnetError(f"it has the newer format {version}, above {FORMAT_VERSION}")
    config: dict[str, Any]
    config, tensors = migrate(version, json.loads(config_json), tensors)
    extractor, classes = build_extractor(config["features"]), config["classes"]
    extractor.pixel_scale = msgspec.convert(config["pixel_scale"], PixelScale | None)
    extractor.typical_size = msgspec.convert(config["typical_size"], Size | None)
    extractor.set_roi(Roi.from_text(config["roi"]))
    head_type: Callable[..., Head] = get_method_type(config["kind"]).head_type
    head = head_type(extractor.levels, len(classes), **config["head"])
    oof_count, signatures = len(tensors["decision.held_scores"]), tensors.get("training_images")
    decision = Decision(len(classes), config["multilabel"], config["background"], oof_count)
    postprocessor = msgspec.convert(config["outline"], MaskPostProcessor)
    detector = None
    if (basis := tensors.get("ood_detector.basis")) is not None:
        detector = OodDetector(extractor.levels, basis, tensors["ood_detector.statistics"])
    model = Classifier(extractor, head, decision, classes, signatures, postprocessor, detector)
    model.load_state_dict(tensors)
    if not model.calibrated_checksums.any():  # a migrated file is taken as calibrated
        model.calibrated_checksums = model.compute_checksums()
    unknown_keys = _list_unknown_keys(config, get_model_config(model))
    if unknown_keys and version == FORMAT_VERSION:  # ignoring one could change the scores
        raise SalnetError(f"unknown key {format_list(unknown_keys)}")
    return model


def _list_unknown_keys(stored: object, known: object, prefix: str = "") -> list[str]:
    if isinstance(stored, list) and isinstance(known, list):
        stored, known = dict(enumerate(stored)), dict(enumerate(known))
    if not isinstance(stored, dict) or not isinstance(known, dict):
        return []
    keys = [f"{prefix}{key}" for key in stored if key not in known]
    for key, value in known.items():
        keys += _list_unknown_keys(stored.get(key), value, f"{prefix}{key}.")
    return keys


def _read_file(path: Path) -> tuple[dict[str, str], Tensors]:
    try:
        with path.open("rb") as raw_file:
            header_start = raw_file.read(9)[8:]
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "salnet" not in metadata or not metadata.get("format_version", "").isdecimal():
                raise SalnetError(f"{path} is not a salnet model: another program wrote it.")
            if int(metadata["format_version"]) > FORMAT_VERSION:  # its checksum may differ too
                return metadata, {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise SalnetError(f"Cannot open the model {path}: {error.strerror or error}.") from None
    except safetensors.SafetensorError:
        if header_start in (b"{", b""):
            raise SalnetError(f"{path} is truncated or damaged. Copy it again.") from None
        raise SalnetError(f"{path} is not a salnet model: it is not a safetensors file.") from None
    if metadata.pop("checksum", None) != compute_checksum(tensors, metadata):
        raise SalnetError(f"{path} is damaged: it fails its checksum. Copy it again.")
    return metadata, tensors


def compute_checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    """Return the CRC-32 of `tensors` and `metadata`. Format 1's covers tensor values only."""
    names, checksum = sorted(tensors), 0
    if metadata["format_version"] != "1":
        shapes = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
        checksum = zlib.crc32(json.dumps([metadata, shapes], sort_keys=True).encode())
    for name in names:
        checksum = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
