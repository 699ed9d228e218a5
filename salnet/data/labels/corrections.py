"""`dataset.corrections`: a CSV file of labels that replace those in the data."""

import csv
import io
import os
import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

from salnet.data.dataset import Box, Dataset, find_class
from salnet.data.labels.names import is_normal_name
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.progress import console

_FORMULA_ESCAPE = re.compile(r"^'(?='*[\t\n\r ]*[-=+@])")  # the report's corrections.js adds it


def apply_corrections(dataset: Dataset, file: str | None) -> Dataset:
    """Relabel the images that `file` lists, and drop any class that loses all of its images."""
    if file is None:
        return dataset
    corrections = _read_corrections(dataset, Path(file).expanduser())
    console.print(f"Correcting the labels of {len(corrections)} image(s), from {file}.")
    normal = 0 if len(dataset.classes) == 1 else dataset.background
    normal_name = None if normal is None else dataset.classes[normal]
    names = [corrections.get(s.path, s.get_label_names(dataset.classes)) for s in dataset.samples]
    used = {name for sample_names in names for name in sample_names}
    emptied = {dataset.classes[k] for s in dataset.samples for k in s.labels} - used - {normal_name}
    classes = [name for name in dataset.classes if name not in emptied]
    classes += sorted(used.difference(classes))
    indices = {k: classes.index(name) for k, name in enumerate(dataset.classes) if name in classes}
    samples = []
    for sample, sample_names in zip(dataset.samples, names, strict=True):
        labels = tuple(sorted(map(classes.index, sample_names)))
        ignored = tuple(indices[k] for k in sample.ignored if k in indices)
        boxes = tuple(Box(indices[k], *bounds) for k, *bounds in sample.boxes if k in indices)
        mask = None if sample_names == (normal_name,) else sample.mask
        samples.append(replace(sample, labels=labels, ignored=ignored, boxes=boxes, mask=mask))
    background = None if normal is None else indices[normal]
    dataset = replace(dataset, classes=classes, background=background, corrections=corrections)
    return dataset.with_samples(samples)


def _read_corrections(dataset: Dataset, file: Path) -> dict[Path, tuple[str, ...]]:
    """Return class names by image, or raise one error that lists every invalid row."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.DictReader(text, restval="", strict=True)
            columns, rows = reader.fieldnames or [], list(reader)
    except (OSError, UnicodeError, csv.Error) as error:
        raise SalnetError(f"dataset.corrections: cannot read {file} as CSV: {error}") from error
    if not {"path", "label"} <= set(columns):
        raise SalnetError(f"dataset.corrections: {file} must start with the header path,label.")
    paths_by_name = defaultdict(list)
    for sample in dataset.samples:
        paths_by_name[escape_surrogates(sample.path.name)].append(sample.path)
    corrections, errors = dict[Path, tuple[str, ...]](), []
    for number, row in enumerate(rows, 2):
        address, label = (_FORMULA_ESCAPE.sub("", row[column]) for column in ("path", "label"))
        try:
            if None in row:
                raise SalnetError("has more cells than the header. Join several labels with ;")
            path = _match_image(Path(address), paths_by_name[Path(address).name])
            names = _parse_label(label, dataset)
            if corrections.setdefault(path, names) != names:
                raise SalnetError(f"{address} has another label in an earlier row")
        except SalnetError as error:
            errors.append(f"row {number}: {error}")
    if errors:
        raise SalnetError("\n  ".join([f"dataset.corrections: cannot apply {file}:", *errors]))
    return corrections


def _match_image(address: Path, paths: list[Path]) -> Path:
    """Return the one of `paths` that `address` names, in full or by its last components."""
    absolute = [(path, Path(escape_surrogates(os.path.abspath(path)))) for path in paths]
    exact = [path for path, full in absolute if full == Path(os.path.abspath(address))]
    suffix = address.parts
    matches = exact or [path for path, full in absolute if full.parts[-len(suffix) :] == suffix]
    if not matches:
        raise SalnetError(f"{address} matches no image of the data set")
    if matches[1:]:
        raise SalnetError(f"{address} is ambiguous: it matches {format_list(matches, 3)}")
    return matches[0]


def _parse_label(cell: str, dataset: Dataset) -> tuple[str, ...]:
    """Return the classes in `cell`. New names are for the first defects of a good-only data set."""
    classes, names = dataset.classes, set()
    for name in filter(None, chain(*csv.reader(io.StringIO(cell, newline=""), delimiter=";"))):
        if (index := find_class(name, list(map(escape_surrogates, classes)))) is not None:
            names.add(classes[index])
        elif len(classes) == 1 and not is_normal_name(name):
            names.add(name)
        else:
            raise SalnetError(f"{name!r} is not one of the classes: {format_list(classes)}")
    label_counts = (len(sample.labels) for sample in dataset.samples)
    if not names and (dataset.background is not None or set(label_counts) == {1}):
        raise SalnetError(f"the label is blank. The classes are {format_list(classes)}")
    return tuple(sorted(names))


def escape_surrogates(text: object) -> str:
    """Return `text` as salnet's files spell it, with escapes for bytes that are not UTF-8."""
    return str(text).encode(errors="backslashreplace").decode()
