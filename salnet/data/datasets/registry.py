"""The data sets. Each loader is imported on first use."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from salnet.data.dataset import Dataset
from salnet.data.images.loading import load_roi
from salnet.data.labels.corrections import apply_corrections
from salnet.data.labels.mask_matching import attach_masks
from salnet.data.settings import DatasetSettings
from salnet.data.splits.groups import assign_groups
from salnet.data.splits.splitting import USER_DATASETS
from salnet.utils.errors import SalnetError
from salnet.utils.imports import import_object

# name: loader under salnet.data.datasets
DATASETS = {
    "ar": "public:load_ar",
    "caltech101": "public:load_caltech",
    "caltech256": "public:load_caltech",
    "demo": "demo:load_demo",
    "flowers102": "public:load_flowers102",
    "folder": "user:load_folder",
    "ppmi": "public:load_ppmi",
    "scene15": "public:load_scene15",
    "table": "user:load_table",
    "voc2007": "voc:load_voc2007",
    "willow": "voc:load_willow",
}


def load_dataset(settings: DatasetSettings) -> Dataset:
    """Load the data set that `settings` names, with its masks, groups and normal class."""
    if settings.name not in DATASETS:
        raise SalnetError(f"dataset: {settings.name!r} is not one of {', '.join(DATASETS)}.")
    loader = import_object(f"salnet.data.datasets.{DATASETS[settings.name]}")
    roi = load_roi(settings.roi, "dataset.roi")
    dataset = replace(cast(Callable[[DatasetSettings], Dataset], loader)(settings), roi=roi)
    if not dataset.train:
        remedy = "Set dataset.columns.split=none."
        raise SalnetError(f"No row of {settings.root} is for training. {remedy}")
    dataset = assign_groups(attach_masks(dataset, settings.masks, "dataset.masks"), settings)
    if settings.background is not None or settings.name in USER_DATASETS:  # not a public protocol
        dataset = dataset.with_background(settings.background, "dataset.background")
    return apply_corrections(dataset, settings.corrections)
