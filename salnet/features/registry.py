"""The kinds of feature. Each is imported on first use."""

from collections.abc import Callable
from typing import Any, cast

import msgspec
import torch

from salnet.features.base import FeatureExtractor, FeatureSettings
from salnet.utils.errors import SalnetError
from salnet.utils.imports import import_object
from salnet.utils.settings import SettingsLike, parse_settings, to_config

# kind: (module under salnet.features, settings class, extractor class or factory function)
FEATURES = {
    "backbone": ("backbone.extractor", "BackboneSettings", "Backbone"),
    "colour": ("fisher.extractor", "ColourSettings", "FisherVectors"),
    "fisher": ("fisher.extractor", "FisherSettings", "FisherVectors"),
    "fixations": ("fixations.extractor", "FixationSettings", "Fixations"),
    "fusion": ("fusion", "FusionSettings", "Fusion"),
    "ica": ("ica.extractor", "IcaSettings", "IcaResponses"),
    "layout": ("fisher.extractor", "LayoutSettings", "FisherVectors"),
    "sift": ("sift.extractor", "SiftSettings", "build_sift_extractor"),
}


def parse_feature_settings(features: SettingsLike, key: str = "features") -> FeatureSettings:
    """Validate a kind's name, settings or keys. `key` names the argument in errors."""
    config = to_config(features, key)
    if (kind := str(config.get("kind"))) not in FEATURES:
        raise SalnetError(f"{key}: {kind!r} is not one of {', '.join(FEATURES)}.")
    module, settings_name, _ = FEATURES[kind]
    settings_type = import_object(f"salnet.features.{module}:{settings_name}")
    return parse_settings(config, cast(type[FeatureSettings], settings_type), key)


def build_extractor(features: SettingsLike, key: str = "features") -> FeatureExtractor:
    """Build a frozen extractor that has yet to be fitted or loaded."""
    settings = parse_feature_settings(features, key)
    module, _, factory_name = FEATURES[settings.kind]
    factory = import_object(f"salnet.features.{module}:{factory_name}")
    with torch.random.fork_rng([]):  # layers draw initial weights from the global generator
        extractor = cast(Callable[[FeatureSettings], FeatureExtractor], factory)(settings)
    return extractor.eval().requires_grad_(False)


def expand_feature_config(features: SettingsLike, key: str = "features") -> dict[str, Any]:
    """Return validated settings as JSON, with every default filled in."""
    config: dict[str, Any] = msgspec.to_builtins(parse_feature_settings(features, key))
    for name, part in config.get("parts", {}).items():
        config["parts"][name] = part and expand_feature_config(part, f"{key}.parts.{name}")
    return config
