"""Data sets and splits for one-class methods, which train on the normal class alone."""

from dataclasses import replace

from salnet.data.dataset import Dataset
from salnet.data.settings import DatasetSettings
from salnet.data.splits.splitting import build_splits
from salnet.utils.errors import SalnetError, format_list

GOOD, ANOMALY = "good", "anomaly"  # default class names
_MIN_GROUPS_TO_SPLIT = 8


def has_one_class(dataset: Dataset) -> bool:
    """Return whether all of `dataset.train` has the same single label."""
    return [len(labels) for labels in {sample.labels for sample in dataset.train}] == [1]


def keep_normal_class(dataset: Dataset) -> Dataset:
    """Relabel `dataset` as normal or "anomaly", and keep only normal training images.

    Without a predefined test split, the anomalous training images become one.
    """
    if dataset.background is None and not has_one_class(dataset):
        raise SalnetError(
            "This model learns from good images alone, but the classes are "
            f"{format_list(dataset.classes)}. Name the good one with dataset.background=NAME, or "
            "in Python with background=."
        )
    normal = dataset.train[0].labels[0] if dataset.background is None else dataset.background
    if (name := dataset.classes[normal]).casefold() == ANOMALY:
        raise SalnetError(f"The class of good images cannot be called {name!r}. Rename it.")
    dataset = dataset.with_samples(
        replace(
            sample,
            labels=(int(sample.labels != (normal,)),),
            label_names=sample.get_label_names(dataset.classes),
            ignored=(),
            boxes=(),
        )
        for sample in dataset.samples
    )
    if not (train := [sample for sample in dataset.train if sample.labels == (0,)]):
        raise SalnetError(f"No training image has just the class {name!r}, to learn from.")
    test = dataset.test or [sample for sample in dataset.train if sample.labels == (1,)]
    return replace(dataset, classes=[name, ANOMALY], train=train, val=[], test=test, background=0)


def build_normal_splits(dataset: Dataset, settings: DatasetSettings, seed: int) -> list[Dataset]:
    """Apply `build_splits` to the normal images, and test on anomalies outside training groups.

    Normal images that are too few to split are both trained and tested on.
    """
    binary = keep_normal_class(dataset)
    anomalies = [] if dataset.test else sorted(binary.test, key=lambda sample: sample.digest)
    is_small = len({sample.group for sample in binary.train}) < _MIN_GROUPS_TO_SPLIT
    if is_small and not dataset.test and settings.train_per_class is None:
        return [replace(binary, test=binary.train + binary.test)]
    normal = replace(binary, classes=binary.classes[:1], test=binary.test if dataset.test else [])
    splits = []
    for split in build_splits(normal, settings, seed):
        train_groups = {sample.group for sample in split.train}
        unseen = [sample for sample in anomalies if sample.group not in train_groups]
        test = split.test + unseen[: settings.test_per_class]
        splits.append(replace(binary, train=split.train, test=test))
    return splits
