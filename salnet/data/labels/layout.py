"""Classification of directories as classes, splits or wrappers, by their names."""

import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from salnet.data.labels.names import is_normal_name, parse_split_name, parse_word_set, split_words
from salnet.utils.errors import SalnetError, format_list

LAYOUT = "DIR/<class>/<images>, or DIR/{train,val,test}/<class>/<images>"
_SHARD_WORDS = parse_word_set("part fold batch chunk shard subset partition session lot set split")
_VIEW_WORDS = _SHARD_WORDS | parse_word_set(
    "images day night indoor outdoor left right front back rear top bottom side cam camera view"
)
_ADVICE = "If they are the classes, move them into a new directory named train."

type ImagesByClass = dict[str, list[Path]]


@dataclass
class Directory:
    """A directory, with the images under it at any depth, and the subdirectories that hold them."""

    path: Path
    images: list[Path] = field(default_factory=list)
    children: dict[str, Self] = field(default_factory=dict)

    @classmethod
    def from_images(cls, images: list[Path], root: Path) -> Self:
        """Build the tree of the `images` under `root`."""
        tree, depth = cls(root, images), len(root.parts)
        for image in images:
            directory = tree
            for part in image.parts[depth:-1]:
                # macOS stores accents decomposed, and other systems composed.
                if (name := unicodedata.normalize("NFC", part)) not in directory.children:
                    directory.children[name] = cls(directory.path / part)
                directory = directory.children[name]
                directory.images.append(image)
        return tree

    @property
    def is_nested(self) -> bool:
        """Whether most of the images are in subdirectories."""
        return 2 * sum(len(child.images) for child in self.children.values()) > len(self.images)

    @property
    def has_classes(self) -> bool:
        """Whether the subdirectories can be classes, unlike views such as "cam1" and "cam2"."""
        return self.is_nested and not _have_word(self.children, _VIEW_WORDS)


def parse_layout(root: Directory, known_classes: Collection[str]) -> dict[str, ImagesByClass]:
    """Return the classes of each of "train", "val" and "test" under `root`, or only of "all".

    A directory named in `known_classes`, which is in lower case, is a class.
    """
    if not root.children:
        raise SalnetError(f"No class directories with images in {root.path}. Expected {LAYOUT}.")
    wrapped = _get_wrapped(root, known_classes)
    if wrapped and (not _are_splits(root.children) or _are_splits(wrapped.children)):
        return parse_layout(wrapped, known_classes)
    children = {name: _unwrap(child, known_classes) for name, child in root.children.items()}
    if all(_are_splits(child.children) for child in children.values()):  # <class>/<split>/
        splits = _merge_directories(
            (parse_split_name(split_name)[0] or "", name, directory)
            for name, child in children.items()
            for split_name, directory in child.children.items()
        )
        if len(splits) > 1:
            return splits
    if splits := _parse_splits(root.path, children, known_classes):
        return splits
    if _are_shards(root.path, children, known_classes):
        return _merge_directories(
            ("all", *item) for child in children.values() for item in child.children.items()
        )
    return {"all": {name: child.images for name, child in root.children.items()}}


def _get_wrapped(directory: Directory, known_classes: Collection[str]) -> Directory | None:
    """Return the only subdirectory of `directory`, unless that is a class."""
    if len(directory.children) != 1:
        return None
    [child] = directory.children.values()
    if _has_class_name(directory.children, known_classes):
        return child if _has_class_name(child.children, known_classes) else None
    return child if child.is_nested else None


def _unwrap(directory: Directory, known_classes: Collection[str]) -> Directory:
    wrapped = _get_wrapped(directory, known_classes)
    return _unwrap(wrapped, known_classes) if wrapped else directory


def _has_class_name(names: Iterable[str], known_classes: Collection[str]) -> bool:
    return any(name.casefold() in known_classes or is_normal_name(name) for name in names)


def _have_word(names: Iterable[str], words: frozenset[str]) -> bool:
    return all(words.intersection(split_words(name)) for name in names)


def _are_splits(names: Collection[str]) -> bool:
    return bool(names) and all(parse_split_name(name)[0] for name in names)


def _merge_directories(entries: Iterable[tuple[str, str, Directory]]) -> dict[str, ImagesByClass]:
    """Collect (split, class, directory) entries. "eval" is the test split, unless there is one."""
    entries = list(entries)
    eval_split = "val" if any(split == "test" for split, _, _ in entries) else "test"
    splits: dict[str, ImagesByClass] = {}
    for split, name, directory in entries:
        classes = splits.setdefault(eval_split if split == "eval" else split, {})
        classes.setdefault(name, []).extend(directory.images)
    return splits


def _parse_splits(
    path: Path, children: dict[str, Directory], known_classes: Collection[str]
) -> dict[str, ImagesByClass]:
    """Read <split>/<class>/. The result is empty if "train" or "test tube" is a class instead."""
    splits, qualifiers = {}, set()
    for name, child in children.items():
        split, other_words = parse_split_name(name)
        is_class = name.casefold() in known_classes
        if split and (not is_class or _has_class_name(child.children, known_classes)):
            splits[name] = split
            qualifiers.add(other_words)
    # Names that differ only in the split, such as seg_train and seg_test, are never classes.
    is_certain = len(qualifiers) < len(splits) or len(splits) == len(children) == 1
    if not is_certain and not any(children[name].has_classes for name in splits):
        return {}
    # Beside two splits, a directory without classes is unlabelled, as MVTec AD 2's test_private is.
    labelled_splits = {splits[name] for name in splits if set(children[name].children) - {"images"}}
    for name, child in children.items():
        if name in splits and splits[name] not in labelled_splits:
            raise SalnetError(f"{child.path} has no class directories. Expected {LAYOUT}.")
        if name not in splits and (child.children or len(set(splits.values())) < 2):
            raise SalnetError(
                f"{path} holds splits ({format_list(splits)}) beside another directory of images "
                f"({name}). Move that away, or rename it train, val or test. {_ADVICE}"
            )
    return _merge_directories(
        (split, *item) for name, split in splits.items() for item in children[name].children.items()
    )


def _are_shards(path: Path, children: dict[str, Directory], known_classes: Collection[str]) -> bool:
    """Return whether `children`, such as part1 and part2, each hold some of the same classes."""
    name_sets = [set(map(str.casefold, child.children)) for child in children.values()]
    inner_names = max(name_sets, key=len)
    if len(children) < 2 or len(inner_names) < 2 or _has_class_name(children, known_classes):
        return False
    for child, names in zip(children.values(), name_sets, strict=True):
        if not child.has_classes or 2 * len(names & inner_names) <= len(names):
            return False
    outer_words = {word for name in children for word in split_words(name) if word.isalpha()}
    are_numbered = all(len(word) == 1 or word in _SHARD_WORDS for word in outer_words)
    has_shard_names = are_numbered and _have_word(children, _SHARD_WORDS)
    if has_shard_names or _has_class_name(inner_names, known_classes):
        return True
    if len(children) > 3 and not are_numbered:  # too many for splits
        return False
    raise SalnetError(
        f"The directories of {path} ({format_list(children)}) hold the same subdirectories "
        f"({format_list(sorted(inner_names), 5)}), so either could be the classes. If the former "
        f"are splits, rename them train, val and test. {_ADVICE}"
    )
