"""The user's own data: class directories, a table of labels, or an annotation tool's export."""

import re
from dataclasses import replace
from pathlib import Path

from salnet.data.dataset import Dataset, find_class
from salnet.data.datasets.download import locate_dataset
from salnet.data.labels.annotations import read_export
from salnet.data.labels.directories import merge_splits, read_tree
from salnet.data.labels.layout import LAYOUT
from salnet.data.labels.names import find_normal_class, parse_split_name
from salnet.data.labels.rows import build_table_dataset
from salnet.data.labels.table_columns import read_table
from salnet.data.settings import DatasetSettings
from salnet.data.splits.normal_only import GOOD
from salnet.utils.errors import SalnetError, format_list

_FORMATS = "CSV, TSV, Excel, Parquet, COCO JSON or Label Studio JSON"
# Roboflow; CVAT and COCO; VisA.
_LAYOUTS = ["_annotations.coco.json", "*/_annotations.coco.json", "_classes.csv", "*/_classes.csv"]
_LAYOUTS += ["annotations/instances_*.json", "split_csv/1cls.csv"]
_NON_CLASS = re.compile(r"(?i)[._].*|(jpeg)?images?|imgs?|annotations?|labels?|masks?|data|default")
_TABLE_NAME = re.compile(r"(?i).*(label|annot|class|train).*\.(csv|tsv|xlsx?|ods|parquet)")
_EXPORT_CONTENT = re.compile(rb'"(annotations|annotation_id|shapes)"|<annotation')


def load_folder(settings: DatasetSettings) -> Dataset:
    """Load the directory `settings.root`, of classes, of splits, or with annotation files."""
    if settings.root is None:
        raise SalnetError(f"dataset=folder needs dataset.root=DIR, laid out as {LAYOUT}.")
    if find_annotation_files(root := locate_dataset(settings, LAYOUT)):
        return load_table(settings)
    has_background = settings.background is not None
    tree = read_tree(root, flat=str(settings.background) if has_background else GOOD)
    if len(tree.parts) == 1:  # a lone split is divided, whatever its name
        return tree._replace(parts={"all": merge_splits(tree)}).build_dataset()
    if "train" not in tree.parts:
        raise SalnetError(f"{root} has no train directory. Expected {LAYOUT}.")
    classes = sorted(tree.parts["train"])
    if has_background or len(classes) == 1 or find_normal_class(classes) is not None:
        # The other splits may hold kinds of defect that training lacks.
        classes += sorted(name for name in merge_splits(tree) if find_class(name, classes) is None)
    dataset = tree.build_dataset(classes)
    return dataset if dataset.test else replace(dataset, test=dataset.val, val=[])


def load_table(settings: DatasetSettings) -> Dataset:
    """Load the file `settings.root`, or the annotation files in that directory."""
    root = Path(settings.root or "").expanduser()
    files = [root] if root.is_file() else find_annotation_files(root) if settings.root else []
    if not files:
        raise SalnetError(f"dataset=table needs dataset.root=FILE, in {_FORMATS}, not {root}.")
    subsets = [file.parent.name if file.name[0] == "_" else file.stem for file in files]
    has_split = len(files) > 1 and any(parse_split_name(name)[0] == "train" for name in subsets)
    rows = []
    for file, subset in zip(files, subsets, strict=True):
        for row in (read_export if file.suffix.lower() == ".json" else read_table)(file, settings):
            row.location += f" of {subset}" if len(files) > 1 else ""
            row.split = subset if has_split and settings.columns.split is None else row.split
            rows.append(row)
    if files[0].suffix.lower() == ".json" and not any(row.labels for row in rows):
        raise SalnetError(f"No image in {root} has a label.")
    return build_table_dataset(rows, root, settings)


def find_annotation_files(root: Path) -> list[Path]:
    """Return the files that label the images under `root`; none if it has class directories."""
    for pattern in _LAYOUTS:
        if files := sorted(root.glob(pattern)):
            return files
    paths = [path for path in sorted([*root.glob("*"), *root.glob("*/*")]) if path.name[0] != "."]
    names = {path.name for path in paths if path.is_dir()}
    if any(not _NON_CLASS.fullmatch(name) and not parse_split_name(name)[0] for name in names):
        return []
    files = [path for path in paths if path.is_file() and _is_annotation_file(path)]
    if len(files) > 1 or any(file.suffix in (".xml", ".yaml") for file in files):
        raise SalnetError(
            f"{root} has annotation files ({format_list(files, 5)}) and no class directories. Set "
            f"dataset=table and dataset.root=FILE, in {_FORMATS}."
        )
    return files


def _is_annotation_file(path: Path) -> bool:
    if path.suffix in (".json", ".xml"):
        return bool(_EXPORT_CONTENT.search(path.read_bytes()))
    return path.name == "data.yaml" or bool(_TABLE_NAME.fullmatch(path.name))
