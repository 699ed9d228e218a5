"""Public data sets with one label an image."""

import re
from itertools import chain, product
from pathlib import Path

from scipy.io.matlab import MatReadError, loadmat

from salnet.data.dataset import Dataset, Sample
from salnet.data.datasets.download import locate_dataset
from salnet.data.labels.directories import Tree, find_images, merge_splits, read_tree
from salnet.data.labels.layout import ImagesByClass
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError, format_list


def load_scene15(settings: DatasetSettings) -> Dataset:
    """Load Scene-15 (Lazebnik, Schmid and Ponce; Fei-Fei and Perona; Oliva and Torralba)."""
    layout = "DIR/<class>/*.jpg with 15 classes (bedroom, MITcoast, ...)"
    tree = read_tree(root := locate_dataset(settings, layout))
    images = merge_splits(tree, lambda name: re.sub("^(MIT|CAL|PAR)", "", name).lower())
    if len(images) != 15:
        raise SalnetError(f"{root} has the classes {format_list(images)}. Expected {layout}.")
    return tree._replace(parts={"all": images}).build_dataset()


def load_caltech(settings: DatasetSettings) -> Dataset:
    """Load Caltech-101 (Fei-Fei, Fergus and Perona) or Caltech-256 (Griffin, Holub and Perona)."""
    top = f"{settings.name.removeprefix('caltech')}_ObjectCategories"
    root = locate_dataset(settings, f"DIR/{top}/<class>/*.jpg")
    tree = read_tree(next(chain(root.glob(top), root.glob(f"[!_]*/{top}")), root))
    images = {  # the archive has nested files, such as 056.dog/greg
        name.split(".", 1)[-1]: [path for path in paths if path.parent.name == name]
        for name, paths in merge_splits(tree).items()
        if name not in ("BACKGROUND_Google", "257.clutter")
    }
    return tree._replace(parts={"all": images}).build_dataset()


def load_flowers102(settings: DatasetSettings) -> Dataset:
    """Load Flowers-102 (Nilsback and Zisserman), split officially unless `train_per_class`."""
    layout = "DIR/{jpg/image_NNNNN.jpg,imagelabels.mat,setid.mat}"
    root = locate_dataset(settings, layout, "imagelabels.mat").parent
    labels = _read_integers(root / "imagelabels.mat", "labels")
    classes = [f"{label:03}" for label in range(1, max(labels) + 1)]
    samples = [
        Sample(root / f"jpg/image_{i:05}.jpg", (label - 1,)) for i, label in enumerate(labels, 1)
    ]
    if settings.train_per_class is not None:
        return Dataset(classes, samples)
    train, val, test = (
        [samples[image_id - 1] for image_id in _read_integers(root / "setid.mat", key)]
        for key in ("trnid", "valid", "tstid")
    )
    return Dataset(classes, train + val, test)


def load_ppmi(settings: DatasetSettings) -> Dataset:
    """Load PPMI (Yao and Fei-Fei). In the binary task, each class ignores other instruments."""
    layout = "DIR/norm_image/{play_instrument,with_instrument}/<instrument>/{train,test}/*.jpg"
    playing = locate_dataset(settings, layout, "play_instrument")
    instruments = sorted(path.name for path in playing.glob("[!.]*/"))
    if settings.task not in (tasks := ["classes", "binary", *instruments]):
        raise SalnetError(f"dataset.task={settings.task} is not one of {format_list(tasks)}.")
    instruments = [name for name in instruments if name == settings.task] or instruments
    pairs = list(product(instruments, ("play", "with")))
    dataset = Dataset([f"{pose} {instrument}" for instrument, pose in pairs], [])
    for label, (instrument, pose) in enumerate(pairs):
        others = tuple(index for index, (name, _) in enumerate(pairs) if name != instrument)
        ignored = others if settings.task == "binary" else ()
        for split, samples in {"train": dataset.train, "test": dataset.test}.items():
            images = find_images(playing.with_name(f"{pose}_instrument") / instrument / split)
            samples.extend(Sample(path, (label,), ignored) for path in images)
    return dataset


def load_ar(settings: DatasetSettings) -> Dataset:
    """Load the AR faces (Martinez and Benavente). Neutral shots train unless `train_per_class`."""
    layout = "DIR/M-001-01.bmp and so on (sex, person, shot)"
    images: ImagesByClass = {}
    neutral_shots = set()
    for path in find_images(root := locate_dataset(settings, layout)):
        if match := re.fullmatch(r"([MW])-(\d+)-(\d+)", path.stem.upper()):
            images.setdefault(f"{match[1]}-{int(match[2]):03}", []).append(path)
            neutral_shots |= {path} if int(match[3]) == 1 else set()
    if not images:
        raise SalnetError(f"No AR faces in {root}. Expected {layout}.")
    dataset = Tree({"all": images}, {}, {}).build_dataset()
    if settings.train_per_class is not None:
        return dataset
    if missing := [person for person, paths in images.items() if neutral_shots.isdisjoint(paths)]:
        raise SalnetError(
            f"{root} has no neutral shot (01) of {format_list(missing, 5)}. Add it, or pass "
            "dataset.train_per_class=1 to train on a random shot."
        )
    train = [sample for sample in dataset.train if sample.path in neutral_shots]
    test = [sample for sample in dataset.train if sample.path not in neutral_shots]
    return Dataset(dataset.classes, train, test)


def _read_integers(path: Path, key: str) -> list[int]:
    try:
        return [int(value) for value in loadmat(str(path))[key].ravel()]
    except (OSError, ValueError, KeyError, IndexError, MatReadError) as error:
        raise SalnetError(f"Cannot read {key!r} from {path}: {error}.") from error
