"""Conversion of the rows of a table or an annotation export to a `Dataset`."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from salnet.data.dataset import Dataset, Sample
from salnet.data.labels.image_paths import fold_case
from salnet.data.labels.names import is_normal_name, parse_split_name
from salnet.data.labels.regions import Drawing
from salnet.data.labels.table_labels import Labels
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.progress import console


@dataclass(slots=True)
class Row:
    """One image's record. `location`, such as "row 7", identifies it in error messages."""

    location: str
    address: str
    labels: Labels = None
    group: str = ""
    split: str = ""
    masks: tuple[Drawing | Path, ...] = ()
    error: str = ""
    path: str = ""


def build_table_dataset(rows: list[Row], source: Path, settings: DatasetSettings) -> Dataset:
    """Validate the resolved `rows` of the file or directory `source`, and index their classes."""
    if settings.groups is not None and settings.columns.group not in (None, "none"):
        raise SalnetError("Set dataset.groups or dataset.columns.group, not both.")
    unique_rows = _merge_rows(rows, source, settings.skip_unreadable)
    names = _name_classes(Counter(row.labels for row in unique_rows), source, settings)
    classes = sorted(set().union(*names.values()))
    indices = {key: tuple(sorted(map(classes.index, value))) for key, value in names.items()}
    splits: dict[str | None, list[Sample]] = {"train": [], "val": [], "test": [], "eval": []}
    for row in unique_rows:
        if row.labels is not None:
            group, mask = fold_case(row.group), row.masks or None
            sample = Sample(Path(row.path), indices[row.labels], group=group, mask=mask)
            splits[_parse_split(row.split) or "train"].append(sample)
    splits["val" if splits["test"] else "test"] += splits["eval"]
    train, val, test, _ = splits.values()
    excluded = {
        "missing file(s)": [Path(row.address) for row in rows if not row.path],
        "image(s) with no label": [Path(row.path) for row in unique_rows if row.labels is None],
    }
    excluded = {reason: paths for reason, paths in excluded.items() if paths}
    background = indices[()][0] if indices.get(()) else None
    return Dataset(classes, train, test or val, val if test else [], excluded, background)


def _merge_rows(rows: list[Row], source: Path, skip_missing: bool) -> list[Row]:
    """Return one row for each file, or raise one error that lists every invalid row."""
    has_split = any(row.split for row in rows)
    first_rows: dict[str, Row] = {}
    errors = []
    for row in rows:
        error = row.error
        if not (row.path or error or (skip_missing and row.address)):
            error = f"there is no file {row.address}" if row.address else "names no image"
        elif has_split and not error and not _parse_split(row.split):
            error = f"the split is {row.split!r}, not train, val or test"
        elif row.path and not error and (first := first_rows.setdefault(row.path, row)) is not row:
            first.masks += row.masks
            current, previous = _format_row(row), _format_row(first)
            if fold_case(current) != fold_case(previous):
                error = f"{row.address} is {current!r} here, but {previous!r} in {first.location}"
        if error:
            errors.append(f"{row.location}: {error}")
    if not any(row.path or row.error for row in rows):
        raise SalnetError(
            f"No image of {source} exists: {format_list(row.address for row in rows)}. Set their "
            "directory with dataset.images=DIR, or their column with dataset.columns.path."
        )
    if errors:
        raise SalnetError(
            "\n  ".join([f"{len(errors)} error(s) in {source}:", *errors])
            + "\nEach image needs one row. dataset.skip_unreadable=true excludes missing files."
        )
    return list(first_rows.values())


@cache
def _parse_split(name: str) -> str | None:
    return parse_split_name(fold_case(name))[0]


def _format_row(row: Row) -> str:
    labels = ["no label"] if row.labels is None else sorted(row.labels, key=fold_case)
    return ", ".join(filter(None, [*labels, row.group, _parse_split(row.split)]))


def _name_classes(
    counts: Counter[Labels], source: Path, settings: DatasetSettings
) -> dict[Labels, set[str]]:
    """Map each distinct label tuple in `counts` to classes, in their most frequent spelling."""
    frequencies = Counter(name for labels in counts.elements() for name in labels or ())
    keys = {name: fold_case(name).rstrip(".") for name in frequencies}
    ranked = sorted(frequencies, key=lambda name: (frequencies[name], -len(name), name))
    spellings = {keys[name]: unicodedata.normalize("NFC", name) for name in ranked}
    classes: dict[Labels, set[str]] = {
        labels: {spellings[keys[name]] for name in labels} for labels in counts if labels
    }
    background = settings.background
    normal_name = "background" if background is None else str(background)
    normal_class = spellings.get(fold_case(normal_name))
    summary = f"The labels in {source} are: {format_list(sorted(spellings.values())) or 'none'}."
    # A new name for the normal class would make a defect of a label such as "OK".
    is_new = normal_class == settings.blank_label if normal_class else () in counts
    if is_new and any(is_normal_name(name) for name in spellings.values() if name != normal_class):
        raise SalnetError(f"{summary} Set dataset.background to the normal one, not {normal_name}.")
    if () in counts:
        is_multilabel = background is None and any(len(names) > 1 for names in classes.values())
        classes[()] = set() if is_multilabel else {normal_class or normal_name}
    elif None in counts and not normal_class and (background is not None or len(spellings) < 2):
        raise SalnetError(
            f"{summary} {counts[None]} image(s) are blank or unlabelled. Set dataset.background "
            "to one of the labels, or dataset.blank_label=NAME if a blank cell denotes a class."
        )
    if variants := [name for name in frequencies if name != spellings[keys[name]]]:
        console.print(f"Merging the label(s) {format_list(variants)} with another spelling.")
    return classes
