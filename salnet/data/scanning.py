"""Recursive listing of a directory's images, masks and excluded files."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from salnet.data.images.formats import is_image_file
from salnet.data.labels.mask_matching import MasksByImage, find_masks
from salnet.utils.errors import SalnetError, format_list

MAP_SUFFIX = ".map.png"
_SYSTEM_NAMES = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|\$recycle\.bin|system volume information|(eh)?thumbs\.db|"
    r"desktop\.ini|icon\r|lost\+found",
    re.IGNORECASE,
)

type ExcludedFiles = dict[str, list[Path]]  # by reason, worded to follow a count


class Scan(NamedTuple):
    """The sorted images under a directory, and its other files."""

    images: list[Path]
    excluded_files: ExcludedFiles
    masks: MasksByImage


def scan_directory(directory: Path) -> Scan:
    """List `directory` recursively, following links and ignoring hidden and system files."""
    excluded: ExcludedFiles = defaultdict(list)
    paths = _walk_directory(directory, frozenset(), excluded)
    masks, masks_by_image = find_masks(paths, directory)
    excluded["mask(s)"] = sorted(masks)
    images = [path for path in paths if path not in masks]
    return Scan(images, {key: files for key, files in excluded.items() if files}, masks_by_image)


def format_excluded_files(excluded: ExcludedFiles, max_count: int = 3) -> list[str]:
    """Return a line for each reason in `excluded`, with the first `max_count` paths."""
    return [
        f"Left out {len(paths)} {reason}: {format_list(paths, max_count)}"
        for reason, paths in excluded.items()
    ]


def _walk_directory(
    directory: Path, ancestors: frozenset[Path], excluded: ExcludedFiles
) -> list[Path]:
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        excluded["link(s) leading back up"].append(directory)
        return []
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise SalnetError(f"Cannot open the directory {directory}: {error.strerror}.") from error
    images = []
    for entry in entries:
        path = directory / entry.name
        if _SYSTEM_NAMES.fullmatch(entry.name):
            continue
        if entry.is_dir():
            images += _walk_directory(path, ancestors | {real_path}, excluded)
        # Reading a pipe would block. A broken link counts as an image, so that it is reported.
        elif not entry.is_file() and os.path.exists(entry):
            excluded["pipe(s) or device(s)"].append(path)
        elif entry.name.lower().endswith(MAP_SUFFIX):
            excluded["overlay(s) drawn by salnet"].append(path)
        elif is_image_file(path):
            images.append(path)
        else:
            excluded["non-image file(s)"].append(path)
    if ancestors and not images:
        excluded["folder(s) with no image"].append(directory)
    return images
