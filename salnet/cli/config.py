"""From command-line overrides to validated settings, through Hydra and conf/."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from msgspec.structs import replace
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import salnet
from salnet.cli.settings_from import read_earlier_run
from salnet.data.settings import DatasetSettings
from salnet.features.registry import expand_feature_config
from salnet.methods.registry import resolve_settings
from salnet.model.settings import DecisionSettings
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Config, Settings, parse_settings

# These values bypass Hydra's grammar, which rejects commas, brackets, accents and a leading ~.
_LITERAL = re.compile(
    r"\+*(dataset\.(?:root|masks|background|groups|images|sheet|label_separator|blank_label)"
    r"|dataset\.corrections|dataset\.columns\.\w+(?!=\[)|output|settings_from"
    r"|features(?:\.\w+)*\.(?:weights|filter_images))=(.*)",
    re.S,
)
# conf/ omits the defaults, so Hydra needs ++ to add these keys. The settings classes check them.
_VALUE_KEY = re.compile(r"^\+?(?=(\w+\.[\w.]+|seed|overwrite|refit)=)")


class RunSettings(Settings, frozen=True):
    """The keys of `salnet train`, which docs/usage.md describes."""

    dataset: DatasetSettings
    features: Config
    model: Config
    trainer: dict[str, Any]
    decision: DecisionSettings = DecisionSettings()
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    output: str | None = None
    overwrite: bool = False
    refit: bool = False
    settings_from: str | None = None


def read_settings(overrides: Sequence[str]) -> RunSettings:
    """Apply `overrides` to conf/, and return the settings with every default filled in."""
    settings = _compose_settings(overrides)
    try:
        method, features = resolve_settings(settings.model, settings.features)
    except SalnetError as error:
        is_anomaly = _has_key_of(settings.model, salnet.AnomalySettings, salnet.SaliencySettings)
        if is_anomaly and not _selects_model(overrides):
            return read_settings(["model=anomaly", *overrides])
        is_sift = _has_key_of(settings.features, salnet.SiftSettings, salnet.BackboneSettings)
        if is_sift and settings.features["kind"] == "backbone":
            raise SalnetError(f"{error} For SIFT's settings, add features=sift.") from error
        raise
    source = getattr(features, "source", features)  # a method may wrap the requested features
    return replace(
        settings, features=expand_feature_config(source), model=msgspec.to_builtins(method)
    )


def select_one_class_model(settings: RunSettings, overrides: Sequence[str]) -> RunSettings:
    """Return `settings` with `model=anomaly`, unless their `overrides` select a model."""
    if _selects_model(overrides):
        return settings
    anomaly_settings = read_settings(["model=anomaly", *overrides])
    return replace(settings, model=anomaly_settings.model, features=anomaly_settings.features)


def _selects_model(overrides: Sequence[str]) -> bool:
    return any(re.match(r"\+*(model(\.kind)?|experiment)=", override) for override in overrides)


def _has_key_of(config: Mapping[str, object], kind: type[Settings], other: type[Settings]) -> bool:
    return any(
        key in config and key not in other.__struct_fields__ for key in kind.__struct_fields__
    )


def _compose_settings(overrides: Sequence[str]) -> RunSettings:
    literals = {m[1]: _unquote(m[2]) for m in map(_LITERAL.fullmatch, overrides) if m}
    if run := literals.get("settings_from"):
        list_keys = {item.partition("=")[0] for item in overrides if "=[" in item}
        earlier = read_earlier_run(run).overrides  # Hydra cannot merge a list into one of its dicts
        overrides = [*(o for o in earlier if o.partition("=")[0] not in list_keys), *overrides]
    others = [_VALUE_KEY.sub("++", item) for item in overrides if not _LITERAL.fullmatch(item)]
    package = Path(salnet.__file__).parent  # conf/ is inside a wheel, and beside it in a checkout
    directory = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
    with _wrap_hydra_errors(), initialize_config_dir(str(directory), version_base="1.3"):
        values: Any = OmegaConf.to_container(compose("config", others), resolve=True)
    for key, value in literals.items():
        *groups, name = key.split(".")
        section = values
        for group in groups:
            section = section.setdefault(group, {})
        section[name] = value
    return parse_settings(msgspec.to_builtins(values, str_keys=True), RunSettings)


def _unquote(value: str) -> str | None:
    """Hydra's users quote a second time."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    return None if value in ("", "null") else value


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Return the overrides of each run that `overrides`, in --multirun syntax, describe."""
    choices = []
    for override in overrides:
        with _wrap_hydra_errors():
            is_literal = _LITERAL.fullmatch(override)
            parsed = None if is_literal else OverridesParser.create().parse_override(override)
            if parsed and parsed.is_sweep_override():
                key = parsed.get_key_element()
                choices.append([f"{key}={value}" for value in parsed.sweep_string_iterator()])
            else:
                choices.append([override])
    return [list(combination) for combination in itertools.product(*choices)]


@contextmanager
def _wrap_hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        message = str(error).splitlines()[0].rstrip(".")
        remedy = "Settings are written key=value, and --show lists them."
        if isinstance(error, MissingConfigException) and error.options:
            message, remedy = message.partition(": ")[2], f"Choose from {', '.join(error.options)}."
        elif message.startswith("Ambiguous value"):
            remedy = "Write a list as [1,2], or add --multirun to run each value."
        raise SalnetError(f"{message}. {remedy}") from error
