"""Groups of images, such as those of one part or patient, which never cross a split or a fold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from salnet.data.dataset import Dataset, Sample
from salnet.data.labels.image_paths import fold_case
from salnet.data.labels.names import split_words
from salnet.data.settings import DatasetSettings
from salnet.data.splits.splitting import USER_DATASETS
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.imports import isolate_imports

ID_SUFFIX = "(u?id|no|nr|num|number|name|code)"
_GROUP_HEADER = re.compile(
    "(.* )?(patient|subject|participant|person|animal|case|study|exam|visit|session|series|lesion|"
    "specimen|sample|slide|serial|s ?n|part|piece|workpiece|unit|item|lot|batch|panel|board|wafer|"
    f"module|coil|roll|video|sequence|mrn|pid) ?{ID_SUFFIX}?"
)
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+")


def check_group_columns(
    columns: Mapping[str, Sequence[object]], groups: Sequence[str] = ()
) -> None:
    """Raise if one of the unused `columns` may group images, unless `groups` already does."""
    names = [name for name in columns if _GROUP_HEADER.fullmatch(" ".join(split_words(name)))]
    names = [name for name in names if _has_repeats(columns[name])]
    if names and not _has_repeats(groups):
        raise SalnetError(
            f"Images that share a value of {format_list(names)} may belong on one side of the "
            f"split. Set dataset.columns.group={names[0]!r}, or dataset.columns.group=none."
        )


def assign_groups(dataset: Dataset, settings: DatasetSettings) -> Dataset:
    """Name groups by `settings.groups`, and check that none crosses the split of `dataset`."""
    if settings.groups == "none":
        ungrouped = dataset.with_samples(replace(sample, group="") for sample in dataset.samples)
        return replace(ungrouped, infers_parts=False)
    dataset = replace(dataset, infers_parts=settings.name in USER_DATASETS)
    splits = [dataset.train, dataset.val, dataset.test]
    if settings.groups is not None:
        root = Path(settings.root or "").expanduser()
        paths = [sample.path for split in splits for sample in split]
        names = iter(_match_groups(settings.groups, paths, root.parent if root.is_file() else root))
        splits = [[replace(sample, group=next(names)) for sample in split] for split in splits]
    train, val, test = ({sample.group for sample in split} - {""} for split in splits)
    if divided := train & val | train & test | val & test:
        raise SalnetError(
            f"{len(divided)} group(s) cross the predefined split: {format_list(sorted(divided))}. "
            "Keep each in one split, or let salnet split a table with dataset.columns.split=none."
        )
    held_out = {_get_original_name(sample) for sample in splits[1] + splits[2]} - {""}
    leaked = [sample.path for sample in splits[0] if _get_original_name(sample) in held_out]
    splits[0] = [sample for sample in splits[0] if _get_original_name(sample) not in held_out]
    excluded_files = dataset.excluded_files | (
        {"augmentation(s) of held-out images": leaked} if leaked else {}
    )
    return replace(
        dataset, train=splits[0], val=splits[1], test=splits[2], excluded_files=excluded_files
    )


def join_groups(
    samples: Sequence[Sample], digests: Sequence[str], with_originals: bool
) -> list[str]:
    """Return the smallest digest in `digests` that each sample's group or original links it to."""
    with isolate_imports():
        from scipy.cluster.hierarchy import DisjointSet
    components, first_digests = DisjointSet(digests), dict[tuple[int, str], str]()
    for sample, digest in zip(samples, digests, strict=True):
        original_name = _get_original_name(sample) if with_originals else ""
        for kind, name in enumerate([sample.group, original_name]):
            if name:
                components.merge(digest, first_digests.setdefault((kind, name), digest))
    smallest = {components[digest]: digest for digest in sorted(digests, reverse=True)}
    return [smallest[components[digest]] for digest in digests]


def _has_repeats(values: Sequence[object]) -> bool:
    present = [str(value) for value in values if value not in ("", None)]
    return 1 < len(set(present)) < len(present)


def _get_original_name(sample: Sample) -> str:
    """Return the stem that Roboflow's augmentations of one image share, or ""."""
    return match[1] if (match := _ROBOFLOW_NAME.fullmatch(sample.path.name)) else ""


def _match_groups(pattern: str, paths: list[Path], root: Path) -> list[str]:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise SalnetError(f"dataset.groups={pattern} is no regular expression: {error}.") from None
    if not regex.groups:
        raise SalnetError(f"dataset.groups={pattern} needs parentheses around the group's name.")
    texts = [path.as_posix().removeprefix(f"{root.as_posix()}/") for path in paths]
    matches = [regex.search(text) or regex.search(f"/{text}") for text in texts]
    if unmatched := [text for text, match in zip(texts, matches, strict=True) if not match]:
        raise SalnetError(
            f"dataset.groups={pattern} does not match {len(unmatched)} path(s): "
            f"{format_list(unmatched, 5)}. If those belong to no group, end the pattern with |$."
        )
    return [fold_case(next(filter(None, match.groups()), "")) for match in matches if match]
