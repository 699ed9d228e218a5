"""Validating settings against their types, with errors that name the key."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any

import msgspec

from salnet.utils.errors import SalnetError

type Config = dict[str, object]  # settings as JSON: only at the boundary with users and files
Count = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
PositiveOrInfinite = Annotated[float, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base class of all settings: immutable, typed, and the only source of defaults."""


class KindSettings(Settings, frozen=True, tag_field="kind"):
    """Settings of a kind of feature or method. Subclasses give their registry key as `tag`."""

    @property
    def kind(self) -> str:
        """The registry key."""
        return str(self.__struct_config__.tag)


type SettingsLike = str | Settings | Mapping[str, object]  # a kind's name, settings, or their keys


def to_config(settings: SettingsLike, key: str) -> dict[str, Any]:
    """Return `settings` as JSON with a `kind`. `key` names the argument in errors."""
    if not isinstance(settings, str | Settings | Mapping):
        raise SalnetError(f"{key} must be a name or settings, not {type(settings).__name__}.")
    values = {"kind": settings} if isinstance(settings, str) else settings
    return dict(msgspec.to_builtins(values, str_keys=True, enc_hook=_encode_value))


def _encode_value(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy values; paths


def validate_seed(seed: object) -> int:
    """Return `seed` as an int, or raise `SalnetError` if it is out of range."""
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**31:
        raise SalnetError(f"seed must be an integer from 0 to 2^31 - 1, not {seed!r}.")
    return int(seed)


def parse_settings[S](values: Mapping[str, object], settings_type: type[S], key: str = "") -> S:
    """Convert `values` to `settings_type`. Errors name the invalid setting, prefixed by `key`."""
    try:
        return msgspec.convert(values, settings_type)
    except msgspec.ValidationError as error:
        message, _, location = str(error).partition(" - at `$")
    names = re.findall(r"\.(\w+)", location)
    setting = ".".join([key, *names]).lstrip(".")
    if unknown := re.search(r"unknown field `(.*)`", message):
        scope = f"of {values['kind']}" if "kind" in values else "here"
        raise SalnetError(f"{setting}.{unknown[1]} is not a setting {scope}.".lstrip("."))
    value: object = values
    for name in names:
        value = value.get(name) if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping):
        setting += f"={value}"
    raise SalnetError(f"{setting}: {message.replace('`', '')}.")
