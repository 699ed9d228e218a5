"""Public data sets in the PASCAL VOC format."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from salnet.data.dataset import Box, Dataset, Sample
from salnet.data.datasets.download import locate_dataset
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError

_BOUND_TAGS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")

type Flags = dict[tuple[str, int], dict[int, list[int]]]  # labels, by (image, person) and flag
type Bounds = tuple[float, float, float, float]  # left, top, right and bottom, in pixels from 0


def load_voc2007(settings: DatasetSettings) -> Dataset:
    """Load PASCAL VOC 2007 (Everingham, Van Gool, Williams, Winn and Zisserman)."""
    layout = "DIR/VOCdevkit/VOC2007/{JPEGImages,Annotations,ImageSets/Main}"
    lists = locate_dataset(settings, layout, "ImageSets/Main")
    splits = ("trainval", "test") if any(lists.glob("*_test.txt")) else ("train", "val")
    dataset = Dataset(classes := _list_classes(lists, splits[0]), [])
    for split, samples in zip(splits, (dataset.train, dataset.test), strict=True):
        for (image, _), flags in _read_flags(lists, classes, split).items():
            width, height, objects = _read_annotation(lists.parents[1] / f"Annotations/{image}.xml")
            boxes = tuple(
                Box(classes.index(name), left / width, top / height, right / width, bottom / height)
                for name, (left, top, right, bottom) in objects
                if name in classes and width * height
            )
            path = lists.parents[1] / f"JPEGImages/{image}.jpg"
            samples.append(Sample(path, tuple(flags[1]), tuple(flags[0]), boxes))
    return dataset


def load_willow(settings: DatasetSettings) -> Dataset:
    """Load Willow actions (Delaitre, Laptev and Sivic), with each person's box grown by half."""
    layout = "DIR/{JPEGImages,Annotations,ImageSets/Action/<class>_{trainval,test}.txt}"
    lists = locate_dataset(settings, layout, "ImageSets/Action")
    dataset = Dataset(_list_classes(lists, "trainval"), [])
    for split, samples in {"trainval": dataset.train, "test": dataset.test}.items():
        for (image, person), flags in _read_flags(lists, dataset.classes, split).items():
            if flags[1]:
                crop = _read_person_crop(lists.parents[1] / f"Annotations/{image}.xml", person)
                path = lists.parents[1] / f"JPEGImages/{image}.jpg"
                samples.append(Sample(path, tuple(flags[1]), crop=crop))
    return dataset


def _list_classes(lists: Path, split: str) -> list[str]:
    if not (names := sorted(path.name for path in lists.glob(f"[!.]*_{split}.txt"))):
        raise SalnetError(f"{lists} has no <class>_{split}.txt files.")
    return [name.removesuffix(f"_{split}.txt") for name in names]


def _read_flags(lists: Path, classes: list[str], split: str) -> Flags:
    """Read the image lists of `split`. A flag is 1 for present, 0 difficult, and -1 absent."""
    flags: Flags = defaultdict(lambda: defaultdict(list))
    for label, name in enumerate(classes):
        path = lists / f"{name}_{split}.txt"
        try:
            for line in filter(str.strip, path.read_text("utf-8-sig").splitlines()):
                image, *person, flag = line.split()
                flags[image, int(person[0]) if person else 0][int(flag)].append(label)
        except (OSError, ValueError) as error:
            raise SalnetError(f"{path} is not a readable image list: {error}.") from error
    return flags


def _read_annotation(path: Path) -> tuple[float, float, list[tuple[str, Bounds]]]:
    """Return the image's width and height, and each object's class and bounds."""
    try:
        root, objects = ElementTree.parse(path).getroot(), []
        for element in root.findall("object"):
            left, top, right, bottom = (float(element.findtext(tag, "")) for tag in _BOUND_TAGS)
            name = element.findtext("name", "").strip()
            objects.append((name, (left - 1, top - 1, right, bottom)))
        width, height = (float(root.findtext(f"size/{tag}", "0")) for tag in ("width", "height"))
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise SalnetError(f"{path} is not a readable VOC annotation: {error}.") from error
    return width, height, objects


def _read_person_crop(path: Path, person: int) -> tuple[int, int, int, int]:
    people = [bounds for name, bounds in _read_annotation(path)[2] if name == "person"]
    if not 1 <= person <= len(people):
        raise SalnetError(f"The lists name person {person} of {path}, which has {len(people)}.")
    left, top, right, bottom = people[person - 1]
    x, y = (right - left) / 4, (bottom - top) / 4
    return math.floor(left - x), math.floor(top - y), math.ceil(right + x), math.ceil(bottom + y)
