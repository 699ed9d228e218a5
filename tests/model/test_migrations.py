"""Earlier formats' implicit settings and tensors. test_saved_models.py checks whole files."""

import pytest
import torch

from salnet.features.registry import build_extractor
from salnet.model.migrations import migrate


def migrate_features(features, tensors=None, version=2):
    config = {"kind": "saliency", "classes": ["a", "b"], "multilabel": False, "features": features}
    config |= {"head": {}, "arguments": {"heads": []}}
    tensors = {"calibration": torch.ones(3)} if version == 1 else tensors or {}
    config, tensors = migrate(version, config, tensors)
    return config["features"], tensors


@pytest.mark.parametrize(("cells", "word_count"), [(None, 1000), (500, 32)])
def test_migrate_null_words(cells, word_count):
    tensors = {"extractor.words": torch.zeros(word_count, 128)}
    features, tensors = migrate_features({"kind": "sift", "words": None, "cells": cells}, tensors)
    assert len(build_extractor(features).words) == word_count
    assert ("extractor.word_spans" in tensors) == (cells is None)


@pytest.mark.parametrize(("bin_sizes", "scale_count"), [(None, 7), ([3, 4], 2)])
@pytest.mark.parametrize("prefix", ["", "source.", "parts.1."])
def test_migrate_missing_word_spans(bin_sizes, scale_count, prefix):
    sift = {"kind": "sift", "words": 8, "bin_sizes": bin_sizes}
    features = {
        "": sift,
        "source.": {"kind": "fixations", "source": sift},
        "parts.1.": {"kind": "fusion", "parts": {"a": None, "b": {"kind": "ica"}, "c": sift}},
    }[prefix]
    _, tensors = migrate_features(features, {f"extractor.{prefix}words": torch.zeros(8, 128)})
    assert tensors[f"extractor.{prefix}word_spans"].tolist() == [[0, 8]] * scale_count


def test_migrate_keeps_existing_word_spans():
    spans = torch.tensor([[0, 2], [2, 4]])
    tensors = {"extractor.words": torch.zeros(8, 128), "extractor.word_spans": spans}
    _, tensors = migrate_features({"kind": "sift", "words": 8, "bin_sizes": [3, 4]}, tensors)
    assert tensors["extractor.word_spans"] is spans


@pytest.mark.parametrize(
    ("version", "keys", "crop", "layers"),
    [
        (1, {}, True, ()),
        (2, {"legacy": True, "layers": [1.0]}, True, ()),  # a format 1 model, saved again
        (2, {"legacy": False, "layers": [1.0]}, False, (1,)),
    ],
)
def test_migrate_backbone(version, keys, crop, layers):
    features = {"kind": "backbone", "name": "test_convnext", "size": 95, **keys}
    backbone = build_extractor(migrate_features(features, version=version)[0])
    assert (backbone.settings.crop, backbone.settings.layers) == (crop, layers)
    assert backbone.levels[-1].grid.compute_boxes().max() == pytest.approx(64 / 95 if crop else 1)


def test_migrate_format_1_fisher_defaults():
    parts = {"a": {"kind": "fisher"}, "b": {"kind": "fisher", "equalise": True}}
    features, _ = migrate_features({"kind": "fusion", "parts": parts}, version=1)
    assert [part["equalise"] for part in features["parts"].values()] == [False, True]
    assert features["parts"]["b"]["contrast_floor"] == 0


@pytest.mark.parametrize(("layers", "copies"), [([0.5, 1], 2), ([0.3, 0.6, 1], 3)])
def test_migrate_head_trained_on_repeated_layer(layers, copies):
    features = {"kind": "backbone", "name": "test_vit2", "size": 64, "layers": layers}
    tensors = {"extractor.network.fc_norm.weight": torch.ones(64)}
    distinct = tensors | {"head.standardisers.1.centre": torch.randn(64 * copies)}
    assert migrate_features(dict(features), distinct)[0]["layers"] == layers
    repeated = tensors | {"head.standardisers.1.centre": torch.randn(64).repeat(copies)}
    backbone = build_extractor(migrate_features(features, repeated)[0])
    for parameter in backbone.parameters():
        parameter.normal_(std=0.1)
    cells = backbone(torch.randint(255, (1, 3, 64, 64), dtype=torch.uint8))[-1]
    assert cells.std() > 0
    torch.testing.assert_close(cells, cells[..., :64].repeat(1, 1, copies))
