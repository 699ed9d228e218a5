"""Pairing of mask files with images, by name."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from glob import glob
from pathlib import Path
from statistics import median

from salnet.data.dataset import Dataset
from salnet.data.images.formats import is_image_file
from salnet.data.images.loading import load_image
from salnet.data.labels.names import IMAGE_WORDS, Words, parse_word_set, split_words
from salnet.utils.errors import ImageError, SalnetError, format_list

_MASK_WORDS = parse_word_set(
    "mask masks msk maske masken masque masques mascara mascaras segmask gtmask gt gts ground "
    "truth truths groundtruth groundtruths label labels lbl labelmap labelmaps seg segs segm "
    "segmented segmentation segmentations segmentationclass ann anno annot annotation annotations "
    "trimap trimaps matte mattes roi rois manual targets"
)
_ROLE_WORDS = _MASK_WORDS | IMAGE_WORDS
_LAYOUT = "<class>/<image stem>.png"

type MasksByImage = dict[Path, tuple[Path, ...]]


def attach_masks(dataset: Dataset, directory: str | Path | None, key: str) -> Dataset:
    """Give `dataset` the masks in `directory`, or no masks for "none". `key` names the setting."""
    if directory is None:
        return dataset
    if str(directory) == "none":
        return dataset.with_samples(replace(sample, mask=None) for sample in dataset.samples)
    if not (root := Path(directory).expanduser()).is_dir():
        raise SalnetError(f"{key}: there is no directory {root}. Expected one of {_LAYOUT}.")
    images = {item.path: [dataset.classes[i] for i in item.labels] for item in dataset.samples}
    real_images = {image.resolve() for image in images}  # masks may lie beside them
    paths = [root / name for name in sorted(glob("**", root_dir=root, recursive=True))]
    files = [path for path in paths if path.is_file() and path.resolve() not in real_images]
    matches = _match_masks(filter(is_image_file, files), root, images)
    if ambiguous := next((mask for mask in matches if len(matches[mask]) > 1), None):
        raise SalnetError(
            f"{key}: {ambiguous} could belong to any of {format_list(matches[ambiguous], 3)}. Give "
            "the masks the images' directories, such as train/<class> and test/<class>."
        )
    if not (masks := _group_by_image(matches)):
        content = format_list(matches, 3) or "none"
        raise SalnetError(f"{key}: no mask matches an image as {_LAYOUT}. {root} has {content}.")
    unmatched = [mask for mask in matches if not matches[mask]]
    excluded = dataset.excluded_files | (
        {"mask(s) that match no image": unmatched} if unmatched else {}
    )
    samples = [replace(item, mask=masks.get(item.path, item.mask)) for item in dataset.samples]
    return replace(dataset.with_samples(samples), excluded_files=excluded)


def find_masks(paths: Sequence[Path], root: Path) -> tuple[set[Path], MasksByImage]:
    """Return the masks among the image files `paths` under `root`, and each image's masks.

    A mask has more words such as "mask" or "gt" in its path than the images do. Classes can have
    such names too, so the files must also be piecewise constant.
    """
    depth = len(root.parts)
    word_counts = {path: sum(map(_count_mask_words, path.parts[depth:])) for path in paths}
    min_count = min(word_counts.values(), default=0)
    images = [path for path in paths if word_counts[path] == min_count]
    candidates = defaultdict(list)
    for path in paths:
        if word_counts[path] > min_count:
            candidates[path.parent, path.suffix, word_counts[path]].append(path)
    if not candidates:
        return set(), {}
    flatness = {key: _measure_flatness(files) for key, files in candidates.items()}
    flat_files = {file for key in candidates if flatness[key] > 0.6 for file in candidates[key]}
    matches = _match_masks(sorted(flat_files), root, dict.fromkeys(set(paths) - flat_files, ()))
    masks, unpaired_flatness = set[Path](), max(0.6, _measure_flatness(images) + 0.25)
    for key, files in candidates.items():
        has_pair = any(len(matches.get(file, ())) == 1 for file in files)
        masks.update(files if has_pair or flatness[key] > unpaired_flatness else ())
    return masks, _group_by_image(matches)


def _group_by_image(matches: dict[Path, list[Path]]) -> MasksByImage:
    masks: MasksByImage = {}
    for mask, images in matches.items():
        if len(images) == 1:
            masks[images[0]] = (*masks.get(images[0], ()), mask)
    return masks


def _match_masks(
    masks: Iterable[Path], root: Path, images: Mapping[Path, Sequence[str]]
) -> dict[Path, list[Path]]:
    """Return the images that each mask under `root` can belong to, given each image's classes.

    The stems must match, and the mask's directories must be among the image's, or name its class.
    """
    # Ancestors of all the images do not distinguish them, even if one has a class's name.
    common_path = Path(os.path.commonpath([image.absolute().parent for image in images] or [root]))
    index: dict[tuple[object, Words], set[Path]] = defaultdict(set)
    for image, classes in images.items():
        names = [*image.absolute().parts[len(common_path.parts) : -1], *classes]
        for scope in [(), *map(_remove_role_words, names)]:
            index[image.stem.casefold(), scope].add(image)
            index[_remove_role_words(image.stem), scope].add(image)
    ignored = {(), *set(map(_remove_role_words, common_path.parts)) - {scope for _, scope in index}}
    matches: dict[Path, list[Path]] = {}
    for mask in masks:
        directories = map(_remove_role_words, mask.relative_to(root).parent.parts)
        scopes = [(), *(scope for scope in directories if scope not in ignored)]
        queries = [(mask.stem.casefold(), scopes), (_remove_role_words(mask.stem), scopes)]
        if _MASK_WORDS.intersection(split_words(mask.stem)[-2:-1]):  # x_mask_2
            queries.append((_remove_role_words(mask.stem)[:-1], scopes))
        if len(scopes) > 1:  # MVTec LOCO: <class>/<image stem>/000.png
            queries.append((scopes[-1], scopes[:-1]))
        for stem, required in queries:
            matches[mask] = sorted(set.intersection(*(index[stem, scope] for scope in required)))
            if matches[mask]:
                break
    return matches


@lru_cache(4096)
def _remove_role_words(name: str) -> Words:
    return tuple(word for word in split_words(name) if word not in _ROLE_WORDS)


@lru_cache(4096)
def _count_mask_words(name: str) -> int:
    return sum(word in _MASK_WORDS for word in split_words(name))


def _measure_flatness(paths: Sequence[Path]) -> float:
    """Return the fraction of pixels that equal their neighbour, as a median over a few files."""
    fractions = []
    for path in paths[:: 1 + len(paths) // 4]:
        with suppress(ImageError):  # `check_images` reports it
            pixels = load_image(path, 1024).pixels
            fractions.append(float((pixels == pixels.roll(1, 2)).float().mean()))
    return median(fractions or [0])
