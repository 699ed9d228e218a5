"""The `Dataset` contract: samples with labels, groups, masks and a split."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from salnet.data.fingerprints import Fingerprint
from salnet.data.images.loading import Crop, Source
from salnet.data.images.roi import WHOLE_IMAGE, Roi
from salnet.data.labels.names import find_normal_class
from salnet.data.labels.regions import Drawing
from salnet.utils.errors import SalnetError, format_list

type Mask = Source | Drawing


class Box(NamedTuple):
    """An object's class index, and its bounds as fractions of the image's width and height."""

    label: int
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Sample:
    """One labelled image. `check_images` sets `digest` and the attributes after `mask`.

    Attributes:
        path: the image file. Empty if `image` is set.
        labels: indices into `Dataset.classes`.
        ignored: classes for which the image is neither positive nor negative.
        boxes: its objects, for evaluation only.
        crop: the region of the file to use: left, top, right and bottom, in pixels.
        digest: of the file's bytes.
        group: a part or patient, which never crosses a split or fold. `check_images` merges
            groups that share a duplicate or a part, and replaces the name with a pixel digest.
        image: in-memory pixels, instead of a file.
        mask: where the evidence lies. `load_mask` returns the union of a tuple.
        fingerprint: the size and digests of the decoded image.
        source_group: `group` before `check_images`.
        duplicate_group: a digest shared by duplicates, and by the crops of one file.
        is_borderline: whether relabelling could move it to the test split. Codebooks skip such
            samples, so that cached features stay valid.
        label_names: its classes in the data, if `labels` may have lost a kind of defect.
    """

    path: Path
    labels: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    boxes: tuple[Box, ...] = ()
    crop: tuple[int, int, int, int] | None = None
    digest: str = ""
    group: str = ""
    image: Source | None = field(default=None, compare=False, repr=False)
    mask: Mask | tuple[Mask, ...] | None = field(default=None, compare=False, repr=False)
    fingerprint: Fingerprint | None = field(default=None, compare=False, repr=False)
    source_group: str = ""
    duplicate_group: str = ""
    is_borderline: bool = field(default=False, compare=False)
    label_names: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def from_source(cls, source: Source, labels: tuple[int, ...] = (), group: str = "") -> Self:
        """Wrap `source`, a path or an in-memory image, with its `labels` and `group`."""
        if isinstance(source, str | os.PathLike):
            return cls(Path(source).expanduser(), labels, group=group)
        return cls(Path(), labels, group=group, image=source)

    @property
    def source(self) -> Source:
        """The argument for `load_image`."""
        if self.image is not None:
            return self.image
        return self.path if self.crop is None else Crop(self.path, self.crop)

    @property
    def pixel_digest(self) -> str:
        """A digest of the pixels, equal for a file and its array."""
        return get_fingerprints([self])[0].digest

    def get_label_names(self, classes: Sequence[str]) -> tuple[str, ...]:
        """Return `label_names`, or else the names of `labels` in `classes`."""
        return self.label_names or tuple(classes[label] for label in self.labels)


@dataclass(frozen=True)
class Dataset:
    """Labelled images, with or without a predefined split.

    Attributes:
        classes: the K class names.
        train: the training samples. If `test` is empty, `build_splits` divides them.
        test: the predefined test samples.
        val: samples that select hyperparameters instead of cross-validation.
        excluded_files: the files that are not samples, by reason.
        background: the index of the normal class, if there is one.
        infers_parts: whether `check_images` joins repeated shots of one part.
        roi: the region of interest of every image.
        corrections: the class names that `dataset.corrections` gave, by image.
    """

    classes: list[str]
    train: list[Sample]
    test: list[Sample] = field(default_factory=list)
    val: list[Sample] = field(default_factory=list)
    excluded_files: dict[str, list[Path]] = field(default_factory=dict)
    background: int | None = None
    infers_parts: bool = True
    roi: Roi = WHOLE_IMAGE
    corrections: dict[Path, tuple[str, ...]] = field(default_factory=dict)

    @property
    def samples(self) -> list[Sample]:
        """The training, validation and test samples, in that order."""
        return self.train + self.val + self.test

    def with_samples(self, samples: Iterable[Sample | None]) -> Self:
        """Return a copy whose `samples` are replaced one for one. None removes a sample."""
        remaining, splits = iter(samples), (self.train, self.val, self.test)
        train, val, test = (list(filter(None, islice(remaining, len(split)))) for split in splits)
        return replace(self, train=train, val=val, test=test)

    def with_background(self, name: object, key: str) -> Self:
        """Set the normal class.

        Args:
            name: one of `classes`, in any case, or "none". None keeps the current class, or else
                takes the only conventional name, such as "good" or "ok".
            key: the argument's name, for errors.

        Returns:
            A copy with `background` set.
        """
        if name is None:
            is_set = self.background is not None
            return self if is_set else replace(self, background=find_normal_class(self.classes))
        if (index := find_class(str(name), self.classes)) is None and name != "none":
            raise SalnetError(
                f"{key}={name} is not one of the classes: {format_list(self.classes)}."
            )
        return replace(self, background=index)


def find_class(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of `name` in `classes`, ignoring case unless it matches exactly."""
    if name in classes:
        return classes.index(name)
    folded_classes = [class_name.casefold() for class_name in classes]
    return folded_classes.index(name.casefold()) if name.casefold() in folded_classes else None


def get_fingerprints(samples: Sequence[Sample]) -> list[Fingerprint]:
    """Return the fingerprints of `samples`, which have been through `check_images`."""
    assert all(sample.fingerprint for sample in samples), "the images have not been checked"
    return [sample.fingerprint for sample in samples if sample.fingerprint]


def build_targets(samples: Sequence[Sample], num_classes: int) -> Tensor:
    """Return [N, K] for `samples`: +1 where a class is present, -1 absent, and 0 ignored."""
    targets = torch.full((len(samples), num_classes), -1.0).numpy()
    for row, sample in zip(targets, samples, strict=True):
        row[list(sample.ignored)] = 0
        row[list(sample.labels)] = 1
    return torch.from_numpy(targets)
