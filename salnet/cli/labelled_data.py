"""The DATA argument of `salnet evaluate` and `salnet calibrate`: a directory or a table."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import msgspec

from salnet.cli.config import read_settings
from salnet.data.dataset import Dataset, Sample, find_class
from salnet.data.datasets.user import find_annotation_files, load_table
from salnet.data.labels.corrections import apply_corrections
from salnet.data.labels.directories import read_tree
from salnet.data.labels.mask_loading import check_masks
from salnet.data.labels.mask_matching import attach_masks
from salnet.data.labels.names import is_normal_name
from salnet.data.scanning import format_excluded_files
from salnet.data.settings import DatasetSettings
from salnet.data.splits.groups import assign_groups
from salnet.data.validation import check_images
from salnet.model.classifier import Classifier
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.files import get_cache_directory
from salnet.utils.progress import console, print_lines
from salnet.utils.runtime import Runtime


def load_labelled_samples(model: Classifier, arguments: Namespace) -> list[Sample]:
    """Return the samples of `load_labelled_dataset`."""
    return load_labelled_dataset(model, arguments).train


def load_labelled_dataset(model: Classifier, arguments: Namespace) -> Dataset:
    """Load and check `arguments.data`: its test split if it has one, or else all of it.

    Args:
        model: whose classes the labels are matched to, by name.
        arguments: from the parent parser of labelled data.

    Returns:
        The images, as `train`. Each has a `group`, and `label_names`, which are the model's class
        names or those of unseen kinds of defect. Its `labels` index the model's classes.
    """
    settings = _read_dataset_settings(arguments)
    dataset = _read_dataset(arguments.data, model, settings)
    split = "test" if dataset.test else "val" if dataset.val else "train"
    samples = dataset.test or dataset.val or dataset.train
    others = dataset.samples[: -len(samples)]  # corrections may name them
    dataset = replace(dataset, train=samples, val=[], test=[], roi=model.extractor.roi)
    dataset = attach_masks(dataset, settings.masks, "--masks")
    normal = _find_normal_class(dataset, model, settings.background)
    dataset = _merge_classes(replace(dataset, val=others), model, normal)
    dataset = _label_unseen_kinds(apply_corrections(dataset, settings.corrections), model)
    dataset = assign_groups(dataset, settings)
    runtime = Runtime(model.device, get_cache_directory(), progress=True)
    remedy = ", or pass dataset.skip_unreadable=true"
    dataset, errors = check_images(dataset, runtime, settings.skip_unreadable, remedy)
    print_lines([*format_excluded_files(dataset.excluded_files), *(f"Skipped {e}" for e in errors)])
    if not dataset.train:
        raise SalnetError(f"No image of {arguments.data} can be read.")
    check_masks(dataset.train)
    origin = f", from the {split} split" if others else ""
    part_count = len({sample.group for sample in dataset.train})
    console.print(f"{len(dataset.train)} images of {part_count} part(s){origin}")
    return dataset


def _read_dataset_settings(arguments: Namespace) -> DatasetSettings:
    if others := [item for item in arguments.overrides if not item.startswith("dataset.")]:
        raise SalnetError(f"Expected dataset.KEY=VALUE, not {format_list(others)}.")
    settings = read_settings(["dataset=table", *arguments.overrides]).dataset
    if settings.roi is not None:
        raise SalnetError("dataset.roi is for training. A model keeps its region of interest.")
    options = {"root": arguments.data, "masks": arguments.masks, "groups": arguments.groups}
    return msgspec.structs.replace(settings, **{k: str(v) for k, v in options.items() if v})


def _read_dataset(root: Path, model: Classifier, settings: DatasetSettings) -> Dataset:
    """Read every split, under the data's own class names."""
    if not root.exists():
        raise SalnetError(f"There is no directory or table {root}.")
    if root.is_file() or find_annotation_files(root):
        return load_table(settings)
    flat_class = None if settings.background in (None, "none") else str(settings.background)
    return read_tree(root, model.classes, flat_class).build_dataset()


def _find_normal_class(dataset: Dataset, model: Classifier, name: object) -> int | None:
    """Return the class of `dataset` that is normal under another name than the model's, if any."""
    if name is not None or dataset.background is not None:
        return dataset.with_background(name, "dataset.background").background
    unknown = [other for other in dataset.classes if find_class(other, model.classes) is None]
    if model.background is None or not unknown:
        return None
    candidates = list(filter(is_normal_name, unknown))
    if len(candidates) + (find_class(model.background, dataset.classes) is not None) != 1:
        raise SalnetError(
            f"The model has no class {format_list(candidates or unknown)}, which could mean "
            f"{model.background} or a new kind of defect. Name the normal class with "
            "dataset.background=NAME, or set dataset.background=none if these are all defects."
        )
    return dataset.classes.index(candidates[0]) if candidates else None


def _merge_classes(dataset: Dataset, model: Classifier, normal: int | None) -> Dataset:
    """Put the model's classes first, and give the `normal` images its normal class, or none."""
    unknown = [name for name in dataset.classes if find_class(name, model.classes) is None]
    classes, background = model.classes + unknown, model.decision.background
    indices = [find_class(name, classes) for name in dataset.classes]
    if model.decision.has_alarm and normal is not None and indices[normal] != background:
        console.print(f"Counting {dataset.classes[normal]} as {model.background or 'no class'}.")
        indices[normal] = background
    samples = []
    for sample in dataset.samples:
        labels = {indices[label] for label in sample.labels} or {background}
        samples.append(replace(sample, labels=tuple(sorted(k for k in labels if k is not None))))
    return replace(dataset.with_samples(samples), classes=classes, background=background)


def _label_unseen_kinds(dataset: Dataset, model: Classifier) -> Dataset:
    """Index the model's classes. An unseen kind is an anomaly, or else ignored by each defect."""
    defects = tuple(k for k, name in enumerate(model.classes) if name != model.background)
    samples, unseen, is_one_class = [], set[str](), model.head.is_one_class
    for sample in dataset.train:
        names = sample.get_label_names(dataset.classes)
        labels = tuple(model.classes.index(name) for name in names if name in model.classes)
        unseen |= set(names).difference(model.classes)
        if unseen and model.background is None:
            raise SalnetError(
                f"The class {min(unseen)!r} (as in {sample.path}) is not among the classes of the "
                f"model: {format_list(model.classes)}. Rename or remove it."
            )
        ignored: tuple[int, ...] = ()
        if names and not labels:
            labels, ignored = (defects, ()) if is_one_class else ((), defects)
        samples.append(replace(sample, labels=labels, ignored=ignored, label_names=names))
    if unseen:
        kind = model.classes[defects[0]] if is_one_class else "unseen kinds of defect"
        console.print(f"Counting {format_list(sorted(unseen))} as {kind}.")
    background = model.decision.background
    return replace(dataset, classes=model.classes, train=samples, val=[], background=background)
