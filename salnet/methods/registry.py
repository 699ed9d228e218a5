"""The methods. Each is imported on first use."""

from typing import cast

from salnet.features.base import FeatureSettings
from salnet.methods.base import Method, MethodSettings
from salnet.utils.errors import SalnetError
from salnet.utils.imports import import_object
from salnet.utils.settings import SettingsLike, to_config

# kind: the `Method` subclass, under salnet.methods
METHODS = {
    "anomaly": "anomaly.method:AnomalyMethod",
    "nbnn": "nbnn.method:NBNNMethod",
    "saliency": "svm.method:SaliencyMethod",
    "svm": "svm.method:UniformSVMMethod",
}


def get_method_type(kind: str) -> type[Method[MethodSettings, object]]:
    """Return the `Method` subclass that is registered as `kind`."""
    if kind not in METHODS:
        raise SalnetError(f"model: {kind!r} is not one of {', '.join(METHODS)}.")
    method_type = import_object(f"salnet.methods.{METHODS[kind]}")
    return cast(type[Method[MethodSettings, object]], method_type)


def is_one_class(settings: MethodSettings) -> bool:
    """Return whether the method of `settings` learns from the normal class alone."""
    return get_method_type(settings.kind).head_type.is_one_class


def resolve_settings(
    model: SettingsLike, features: SettingsLike
) -> tuple[MethodSettings, FeatureSettings]:
    """Validate a method's settings, and return them with those of the features that it reads."""
    model_config, feature_config = to_config(model, "model"), to_config(features, "features")
    method_type = get_method_type(str(model_config.get("kind")))
    return method_type.parse_settings(model_config, {"kind": None} | feature_config)
