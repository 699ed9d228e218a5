"""Conversion of the Python arguments of `salnet.fit` to a `Dataset`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import cast

import numpy as np
import torch
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset

from salnet.data.dataset import Dataset, Sample
from salnet.data.images.loading import Images, Source, to_sources, validate_pixels
from salnet.data.splits.normal_only import GOOD
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.imports import isolate_imports


def build_dataset(
    images: object,
    labels: object,
    groups: object = None,
    masks: object = None,
    background: object = None,
) -> Dataset:
    """Validate the like-named arguments of `salnet.fit`, and return them as training samples."""
    sources, dataset_labels = read_images(images)
    if not sources:
        raise SalnetError("There are no images.")
    class_names: list[str] = []
    if labels is None and dataset_labels is not None:
        labels, class_names = dataset_labels, list(getattr(images, "classes", ()))
    elif labels is None:
        labels = [GOOD if background is None else str(background)] * len(sources)
    rows, classes, _ = parse_labels(labels)
    infers_parts = not (isinstance(groups, str) and groups == "none")
    has_names = infers_parts and groups is not None
    group_names = _to_list(groups, "groups") if has_names else [None] * len(sources)
    mask_sources = [None] * len(sources) if masks is None else list(cast(Iterable[Source], masks))
    for name, values in (("labels", rows), ("groups", group_names), ("masks", mask_sources)):
        if len(values) != len(sources):
            raise SalnetError(f"There are {len(sources)} images, but {len(values)} {name}.")

    class_indices = {label: index for index, label in enumerate(classes)}
    samples = []
    for source, row, group, mask in zip(sources, rows, group_names, mask_sources, strict=True):
        indices = tuple(sorted({class_indices[label] for label in row}))
        sample = Sample.from_source(source, indices, "" if _is_missing(group) else f"given {group}")
        samples.append(replace(sample, mask=mask))
    names_by_label: dict[object, str] = dict(enumerate(class_names))
    dataset = Dataset([str(names_by_label.get(label, label)) for label in class_indices], samples)
    _check_classes(dataset)
    return replace(dataset, infers_parts=infers_parts).with_background(background, "background")


def parse_labels(labels: object) -> tuple[list[list[object]], list[object], bool]:
    """Return each image's labels, the classes, and whether `labels` is a 0/1 table [N, K].

    The classes are a table's columns, or else the sorted numbers and then the sorted strings.
    """
    entries = _to_list(labels)
    shape: tuple[int, ...] = getattr(labels, "shape", ())
    rows = [_to_list(entry) if _is_sequence(entry) else [entry] for entry in entries]
    if len(shape) == 2 and shape[1] > 1:
        if not all(value in (0, 1) for row in rows for value in row):
            raise SalnetError("labels of shape [N, K] must hold only 0 and 1. Or pass N lists.")
        columns: list[object] = list(getattr(labels, "columns", range(shape[1])))
        return [list(compress(columns, row)) for row in rows], columns, True
    for index, (entry, row) in enumerate(zip(entries, rows, strict=True)):
        if any(_is_missing(label) or not isinstance(label, str | Real) for label in row):
            raise SalnetError(f"The label of image {index} is {entry!r}, not a string or a number.")
    classes = {label for row in rows for label in row}
    return rows, sorted(classes, key=lambda label: (isinstance(label, str), label)), False


def _is_sequence(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _to_list(values: object, argument: str = "labels") -> list[object]:
    if not _is_sequence(values):
        raise SalnetError(f"{argument} must be a sequence, with one entry an image.")
    items = values.to_numpy() if hasattr(values, "to_numpy") else cast(Iterable[object], values)
    return [item.tolist() if hasattr(item, "tolist") else item for item in items]


def _is_missing(value: object) -> bool:
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


def read_images(images: object) -> tuple[list[Source], object]:
    """Return one source an image, and a torch `Dataset`'s labels. Its transforms run once."""
    if not isinstance(images, TorchDataset):
        return to_sources(cast(Images, images)), None
    with isolate_imports():
        from torchvision.datasets import ImageFolder

    items = cast(ImageFolder, images)  # untyped, as any other Dataset is
    if type(items) is ImageFolder and items.transform is items.target_transform is None:
        return [path for path, _ in items.samples], items.targets  # decoded on demand
    is_stream, sources, labels = isinstance(items, IterableDataset), [], list[np.ndarray]()
    for item in items if is_stream else map(items.__getitem__, range(len(items))):
        image, *targets = item if isinstance(item, tuple | list) else [item]
        if isinstance(image, torch.Tensor) and image.is_floating_point():
            image = validate_pixels(image.detach()).round().clamp(0, 255).byte()
        sources.append(image)
        labels += targets[:1]
    shapes = {getattr(label, "shape", ()) for label in labels}
    if [len(shape) for shape in shapes] == [1]:
        return sources, np.stack(labels)  # multi-hot rows
    return sources, labels or None


def _check_classes(dataset: Dataset) -> None:
    classes = dataset.classes
    if len(set(classes)) < len(classes):
        raise SalnetError(f"Labels with the same text differ in type: {format_list(classes)}.")
    if not classes:
        raise SalnetError("No image has a label. If all the images are good, pass labels=None.")
    for index, name in enumerate(classes):
        if len(classes) > 1 and len({index in sample.labels for sample in dataset.train}) < 2:
            raise SalnetError(
                f"Every image has the class {name!r}, or none does. A list in labels names an "
                "image's classes; pass a 0/1 table as an array."
            )
