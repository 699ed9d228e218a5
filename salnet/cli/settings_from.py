"""`settings_from=RUN`: reusing a finished run's search, without testing on the images it saw."""

import csv
import re
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Annotated

import msgspec

import salnet
from salnet.data.dataset import Dataset, get_fingerprints
from salnet.data.splits.duplicates import match_signatures
from salnet.training.result import FitResult
from salnet.utils.errors import SalnetError
from salnet.utils.progress import console

# A run directory may come from anyone, and other overrides could name files or code.
_OVERRIDE = r"^(features\.[\w.]+=[\d.]+|model\.\w+=[-+\w.,:{} ]+)\Z"


class EarlierRun(msgspec.Struct):
    """What a later run reads of metrics.json."""

    overrides: list[Annotated[str, msgspec.Meta(pattern=_OVERRIDE)]]
    split_seed: int = -1
    refit: bool = False


def read_earlier_run(run: str) -> EarlierRun:
    """Read the run directory `run`."""
    directory = Path(run).expanduser()
    try:
        earlier = msgspec.json.decode((directory / "metrics.json").read_bytes(), type=EarlierRun)
        if earlier.split_seed < 0:  # salnet 0.3 did not record it
            config = msgspec.yaml.decode((directory / "config.yaml").read_bytes())
            earlier.split_seed = config["seed"]
    except (OSError, KeyError, msgspec.DecodeError) as error:
        raise SalnetError(f"settings_from={run} is not a finished run: {error}") from error
    return earlier


def format_overrides(result: FitResult, inherited: list[str]) -> list[str]:
    """Return overrides that reproduce `result` with no search, given those that it `inherited`."""
    keys = [*re.findall(r"features\.(\w+)=", " ".join(inherited)), *result.selected_scale]
    scale = {key: getattr(result.model.extractor.settings, key) for key in keys}
    overrides = [f"features.{key}={value}" for key, value in scale.items() if value is not None]
    for key, values in result.search.selected_settings.items():
        by_level = ",".join(f"{level}:{value}" for level, value in values.items())
        overrides.append(f"model.{key}={{{by_level}}}")
    return overrides


def exclude_seen_images(splits: list[Dataset], run: str) -> list[Dataset]:
    """Return `splits` without the test images that the search of `run` trained on."""
    directory, tested_paths, filtered_splits = Path(run).expanduser(), set(), []
    signatures = salnet.load(directory, "cpu").training_images
    if signatures is None:
        raise SalnetError(f"settings_from={run}: its model does not record its training images.")
    if read_earlier_run(run).refit:  # the saved model saw the test images, but the search did not
        with open(directory / "predictions.csv", encoding="utf-8", newline="") as file:
            tested_paths = {Path(row["path"]).resolve() for row in csv.DictReader(file)}
    for split in splits:
        matches = match_signatures(signatures, get_fingerprints(split.test))
        seen_paths = {sample.path for sample in compress(split.test, matches)}
        seen_paths = {path for path in seen_paths if path.resolve() not in tested_paths}
        test = [sample for sample in split.test if sample.path not in seen_paths]
        if not test:
            raise SalnetError(f"settings_from={run} was trained on every test image. Leave it out.")
        if seen_paths:
            console.print(f"Excluding {len(seen_paths)} test image(s) that {run} was trained on.")
        filtered_splits.append(replace(split, test=test))
    return filtered_splits
