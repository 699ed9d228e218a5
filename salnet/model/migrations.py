"""Conversion of earlier model formats to the current one, with unchanged scores."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from salnet.utils.storage import Tensors

type Json = dict[str, Any]

# The values that format 1 implied for the settings that it lacked.
_FORMAT_1_DEFAULTS: dict[str, Json] = {
    "backbone": {"legacy": True, "layers": [1]},
    "fisher": {"equalise": False, "contrast_floor": 0},
}


def migrate(version: int, config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    """Convert the `config` and `tensors` of a file in format `version` to the current format."""
    for step in (_migrate_from_1, _migrate_from_2, _migrate_from_3)[version - 1 :]:
        config, tensors = step(config, tensors)
    return config, tensors


def _migrate_from_3(config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    if rarity := config["head"].pop("rarity", None):
        _migrate_rarity(rarity, config["head"], tensors)
    tensors |= {
        "calibrated_checksums": torch.zeros(2, dtype=torch.int64),
        "decision.held_groups": torch.arange(len(tensors.get("decision.held_scores", []))),
        "decision.rates": torch.zeros(2, dtype=torch.float64),
    }
    if config["kind"] == "anomaly":  # it ignored the two color channels
        tensors["head.projection"] = F.pad(tensors["head.projection"], (0, 0, 2, 0))
    return {**config, "roi": None}, tensors


def _migrate_rarity(rarity: Json, head: Json, tensors: Tensors) -> None:
    """Convert the last level to a `NoveltyTerm`."""
    svm_lam, index = float(head["svms"].pop()["lam"]), len(head["svms"])
    cell_count = tensors[f"head.svms.{index}.generic_saliency"].shape[1]
    scale = cell_count * float(tensors[f"head.standardisers.{index}.scale"])
    lam, size = svm_lam * cell_count**2 / scale, rarity["size"]
    sizes = {"dimensions": rarity["dimensions"], "capacity": size, "stored": size}
    head |= {"novelty": {"lam": lam, **sizes}, "novelty_level": rarity["level"]}
    standardizer = f"head.standardisers.{rarity['level']}"
    # Fine-tuning moves the level's own weights from 1, and its biases from 0.
    weight, bias = (tensors[f"head.svms.{index}.{name}"].flatten() for name in ("weight", "bias"))
    signs, level_weight = tensors["head.signs"][:, index], tensors["head.level_weights"][index]
    tensors["decision.offsets"] = tensors["decision.offsets"] + level_weight * signs * bias
    novelty = {
        "anomaly.standardiser.centre": tensors[f"{standardizer}.centre"],
        "anomaly.standardiser.scale": tensors[f"{standardizer}.scale"],
        "anomaly.projection": F.pad(tensors.pop("head.rarity.projection"), (0, 0, 2, 0)),  # color
        "anomaly.bank": tensors.pop("head.rarity.bank"),
        "anomaly.threshold": tensors.pop("head.rarity.usual"),
        "anomaly.colour_range": torch.zeros(2, 2),
        "anomaly._extra_state": torch.tensor(lam, dtype=torch.float64),
        "is_normal_class": signs < 0,
        "slope": scale * level_weight * weight,
        "baseline": torch.tensor(0.0),
        "sharpness": torch.tensor(0.0),
    }
    tensors |= {f"head.novelty.{name}": value for name, value in novelty.items()}
    tensors |= {name: tensors[name][..., :index] for name in ("head.signs", "head.level_weights")}
    for name in list(tensors):
        if name.startswith((f"head.svms.{index}.", f"head.standardisers.{index}.")):
            del tensors[name]


def _migrate_from_2(config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    tensors = {name: value for name, value in tensors.items() if not name.startswith("screen.")}
    for index, svm in enumerate(config["head"].get("svms", [])):
        state = [float(svm["lam"]), svm["constraint"] == "simplex"]
        tensors[f"head.svms.{index}._extra_state"] = torch.tensor(state, dtype=torch.float64)
    if config["kind"] == "anomaly":
        tensors["head._extra_state"] = torch.tensor(config["head"]["lam"], dtype=torch.float64)
    elif config["kind"] == "nbnn":
        search = json.dumps(config["head"]["search"]).encode()
        tensors["head._extra_state"] = torch.tensor(list(search), dtype=torch.uint8)
    for prefix, features in _iterate_extractors(config["features"]):
        if features["kind"] == "backbone":
            _migrate_backbone(features, prefix, tensors)
        elif features["kind"] == "sift":
            if features.get("words", "auto") is None:
                features["words"] = len(tensors[f"{prefix}words"])
            if not features.get("cells"):  # without spans, all scales shared the codebook
                scale_count = len(features.get("bin_sizes") or range(7))
                spans = torch.tensor([(0, len(tensors[f"{prefix}words"]))] * scale_count)
                tensors.setdefault(f"{prefix}word_spans", spans)
    return {"background": None, "typical_size": None, "outline": {}, **config}, tensors


def _migrate_backbone(features: Json, prefix: str, tensors: Tensors) -> None:
    features["crop"] = features.pop("legacy", False)
    if features["crop"] and features.get("layers") == [1]:
        features["layers"] = []  # `forward_features`, which is only a class token in PiT
    if "layers" in features:
        features["layers"] = list(dict.fromkeys(features["layers"]))  # repeats were ignored
    # In int16, a transformer without a final norm repeated its deepest layer in place of others.
    if (weight := tensors.get(f"{prefix}network.fc_norm.weight")) is not None:
        for name, center in tensors.items():
            if name.startswith("head.") and name.endswith(".centre"):
                first, *others = center.flatten().split(len(weight))
                if others and first.any() and torch.equal(first, others[0]):
                    features["layers"] = [max(features.get("layers", [1]))] * (1 + len(others))


def _migrate_from_1(config: Json, old_tensors: Tensors) -> tuple[Json, Tensors]:
    slope, intercept = old_tensors.pop("calibration")[:2]
    tensors = {
        name if name.startswith("extractor.") else f"head.{name.replace('heads.', 'svms.')}": value
        for name, value in old_tensors.items()
    }
    class_count, multilabel = len(config["classes"]), config["multilabel"]
    # A softmax's intercepts were the training set's prior, which the scores never included.
    intercept = (intercept * multilabel).nan_to_num(0)
    threshold = -(intercept / slope).nan_to_num(0, 0, 0)
    tensors |= {
        "decision.offsets": torch.zeros(class_count),
        "decision.prior": torch.zeros(class_count),
        "decision.slope": slope,
        "decision.intercept": intercept,
        "decision.thresholds": torch.zeros(class_count if multilabel else 1) + threshold,
        "decision.held_scores": torch.zeros(0, class_count),
        "decision.held_targets": torch.zeros(0, class_count, dtype=torch.int8),
    }
    head = config["arguments"]
    if config["kind"] == "saliency":
        head = {"svms": head["heads"]}
        _migrate_levels(head["svms"], tensors)
    for _, features in _iterate_extractors(config["features"]):
        features.update(_FORMAT_1_DEFAULTS.get(features["kind"], {}) | features)
    return {**config, "head": head, "pixel_scale": None}, tensors


def _migrate_levels(svms: list[Json], tensors: Tensors) -> None:
    counts = [tensors[f"head.svms.{n}.generic_saliency"].shape[1] for n in range(len(svms))]
    for level, cell_count in enumerate(counts):
        center, scale = (f"head.standardisers.{level}.{name}" for name in ("centre", "scale"))
        tensors[scale] = tensors[scale] * torch.ones_like(tensors[center])
        if svms[level]["shared_weights"]:  # format 2 moved a factor of G from the scale
            tensors[f"head.svms.{level}.weight"] *= cell_count
            tensors[scale] /= cell_count
        if cell_count == 1 < max(counts):
            # Format 2's maps include this level, whose scores lie near -1 and +1.
            evidence = torch.tensor([-1.0, 1.0]) - tensors[f"head.svms.{level}.bias"][:, None]
            tensors["head.colour_range"] += tensors["head.level_weights"][level] * evidence


def _iterate_extractors(features: Json, prefix: str = "extractor.") -> Iterator[tuple[str, Json]]:
    """Yield the state_dict prefix and the config of `features`, and of each nested extractor."""
    yield prefix, features
    if "source" in features:
        yield from _iterate_extractors(features["source"], f"{prefix}source.")
    for index, part in enumerate(filter(None, features.get("parts", {}).values())):
        yield from _iterate_extractors(part, f"{prefix}parts.{index}.")
