"""Data sets whose labels are directory names."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from salnet.data.dataset import Dataset, Sample, find_class
from salnet.data.labels.layout import Directory, ImagesByClass, parse_layout
from salnet.data.labels.mask_matching import MasksByImage
from salnet.data.scanning import ExcludedFiles, scan_directory
from salnet.utils.errors import SalnetError, format_list


class Tree(NamedTuple):
    """The images under a directory, by split and class."""

    parts: dict[str, ImagesByClass]  # "train", "val" and "test", or only "all"
    excluded_files: ExcludedFiles
    masks: MasksByImage

    def build_dataset(self, classes: list[str] | None = None) -> Dataset:
        """Label the images with `classes`, by default those of every split. "all" is "train"."""
        classes = classes or sorted(merge_splits(self))
        splits: dict[str, list[Sample]] = {"train": [], "test": [], "val": []}
        for split, images_by_class in self.parts.items():
            for name, images in images_by_class.items():
                if (label := find_class(name, classes)) is None:
                    raise SalnetError(
                        f"The class {name!r} (as in {images[0]}) is not among the classes of the "
                        f"train directory: {format_list(classes)}. Rename or remove its directory."
                    )
                samples = [Sample(path, (label,), mask=self.masks.get(path)) for path in images]
                splits["train" if split == "all" else split] += samples
        return Dataset(classes, splits["train"], splits["test"], splits["val"], self.excluded_files)


def find_images(directory: Path) -> list[Path]:
    """Return the sorted images under `directory`."""
    return scan_directory(directory).images


def read_tree(root: Path, known_classes: Sequence[str] = (), flat: str | None = None) -> Tree:
    """Scan a directory of classes or of splits.

    Args:
        root: the directory, perhaps with wrapper directories inside.
        known_classes: a model's classes. Such a name is neither a wrapper nor a split.
        flat: the class of the images if `root` has no subdirectories. None refuses that.
    """
    images, excluded, masks = scan_directory(root)
    if flat is not None and {image.parent for image in images} == {root}:
        return Tree({"all": {flat: images}}, excluded, masks)
    folded_classes = set(map(str.casefold, known_classes))
    tree = Tree(parse_layout(Directory.from_images(images, root), folded_classes), excluded, masks)
    if unlabelled := set(images).difference(*merge_splits(tree).values()):
        excluded["image(s) in no class folder"] = sorted(unlabelled)
    return tree


def merge_splits(tree: Tree, rename: Callable[[str], str] = str) -> ImagesByClass:
    """Pool the splits of `tree`, with `rename` applied to each class name."""
    merged: ImagesByClass = {}
    for images_by_class in tree.parts.values():
        for name, images in images_by_class.items():
            merged.setdefault(rename(name), []).extend(images)
    return merged
