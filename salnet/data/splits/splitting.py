"""Stratified train/test splits and folds that keep each group of images together."""

import hashlib
import random
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from salnet.data.dataset import Dataset, Sample
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.imports import isolate_imports

USER_DATASETS = ("folder", "table")  # the others follow public protocols
_TRAIN_FRACTION = 0.75
_TEST_FRACTION_RANGE = (0.2, 0.3)  # of each class, in a user's data set
_MIN_CODEBOOK_IMAGES = 50
_MIN_VALIDATION_GROUPS = 3  # of each class
_UNLABELLED = -1  # stratified as one more class

type Group = list[Sample]
type Split = tuple[list[Sample], list[Sample]]
type Counts = Mapping[int, int]  # by label


def build_splits(dataset: Dataset, settings: DatasetSettings, seed: int) -> list[Dataset]:
    """Return `settings.splits` copies of `dataset` with a test split, predefined or from `seed`.

    Groups are put in a random order, and train until each class's quota is met. Public protocols
    shuffle them. A user's data set grows, so its groups are ordered by a hash instead.
    """
    if dataset.test and settings.splits > 1 and settings.train_per_class is None:
        raise SalnetError(
            "This data set has its own test images, so there is only one split. "
            "Leave dataset.splits at 1, or set dataset.train_per_class to draw training images."
        )
    sizes, count = _count_labels(dataset.train), settings.train_per_class or 0
    for label, name in enumerate(dataset.classes):
        if 0 < (max_count := sizes[label] - (not dataset.test)) < count:
            raise SalnetError(
                f"The class {name!r} has {sizes[label]} images, too few for "
                f"dataset.train_per_class={count}. Set it to {max_count} or less."
            )
    return [_make_split(dataset, settings, seed, index) for index in range(settings.splits)]


def assign_folds(
    labels: Sequence[Sequence[int]], groups: Sequence[Hashable], fold_count: int, seed: int
) -> list[int]:
    """Return each image's fold, stratified by the rarest of its `labels`, in any input order.

    Images whose `groups` have the same `str` share a fold. With few groups, some folds are empty.
    """
    with isolate_imports():
        from sklearn.model_selection import StratifiedGroupKFold

    sizes = Counter(chain.from_iterable(labels))
    strata = [min(row or [_UNLABELLED], key=lambda k: (sizes[k], k)) for row in labels]
    # scikit-learn requires a class that can fill every fold, so add one.
    strata += [_UNLABELLED - 1] * fold_count
    names = [f"group {group!s}" for group in groups] + [f"filler {i}" for i in range(fold_count)]
    state = random.Random(f"{seed} folds").getrandbits(32)
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=state)
    folds: dict[int, int] = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        for fold, (_, indices) in enumerate(splitter.split(strata, strata, names)):
            folds |= dict.fromkeys(indices.tolist(), fold)
    return [folds[index] for index in range(len(labels))]


def drop_unusable_validation(dataset: Dataset, log: Callable[[str], None]) -> Dataset:
    """Remove training groups from `dataset.val`. If a class is then too rare, `log` and drop it."""
    train_groups = {sample.group for sample in dataset.train}
    val = [sample for sample in dataset.val if sample.group not in train_groups]
    group_labels = {(sample.group, label) for sample in val for label in sample.labels}
    counts = Counter(dataset.classes[label] for _, label in group_labels)
    rare_classes = [name for name in dataset.classes if counts[name] < _MIN_VALIDATION_GROUPS]
    if dataset.val and rare_classes:
        log(
            f"The validation images have fewer than {_MIN_VALIDATION_GROUPS} new ones of "
            f"{format_list(rare_classes, 5)}, so cross-validation chooses the settings instead."
        )
    return replace(dataset, val=[] if rare_classes else val)


def find_leaked_samples(split: Dataset) -> list[Sample]:
    """Return the validation and test samples of `split` that share a group with training."""
    train_groups = {sample.group for sample in split.train}
    return [sample for sample in split.val + split.test if sample.group in train_groups]


def find_conflicting_duplicates(samples: list[Sample]) -> list[Sample]:
    """Return those `samples` that have a duplicate with other labels."""
    labels = defaultdict(set)
    for sample in samples:
        labels[_get_duplicate_key(sample)].add(sample.labels)
    return [sample for sample in samples if len(labels[_get_duplicate_key(sample)]) > 1]


def _get_duplicate_key(sample: Sample) -> Hashable:
    return sample.duplicate_group or sample.digest, sample.crop


def _make_split(dataset: Dataset, settings: DatasetSettings, seed: int, index: int) -> Dataset:
    is_stable, key = settings.name in USER_DATASETS, f"{seed} split {index}"
    groups = _order_groups(dataset.train, key, is_stable)
    untested = _find_untested_classes(dataset, groups)
    if settings.train_per_class is not None:
        train, test = _draw_samples(groups, settings.train_per_class, not dataset.test)
    elif dataset.test:
        train, test = _flatten(groups), []
    else:
        others = [group for group in groups if untested.isdisjoint(_count_labels(group))]
        train, test = _split_groups(others, key if is_stable else None)
        train += _flatten(group for group in groups if untested.intersection(_count_labels(group)))
    test = dataset.test or test
    if settings.test_per_class is not None:
        test_groups = _order_groups(test, f"{seed} test {index}", is_stable)
        test, _ = _draw_samples(test_groups, settings.test_per_class, needs_remainder=False)
    train_counts, test_counts = _count_labels(train), _count_labels(test)
    for label, name in enumerate(dataset.classes):
        if not train_counts[label] or not (dataset.test or test_counts[label] or label in untested):
            raise SalnetError(
                f"The class {name!r} has too few different images to both train and test on: "
                "images of one part stay together. Add images, or remove it. If they show "
                "different parts, set dataset.groups=none."
            )
    return replace(dataset, train=train, test=sorted(test, key=lambda sample: sample.path))


def _find_untested_classes(dataset: Dataset, groups: list[Group]) -> set[int]:
    """Return the kinds of defect that one group holds, if another kind can be tested instead."""
    counts = Counter(label for group in groups for label in _count_labels(group))
    defects = counts.keys() - {dataset.background, _UNLABELLED}
    rare = {label for label in defects if counts[label] == 1}
    return rare if dataset.background is not None and rare != defects else set()


def _order_groups(samples: list[Sample], key: str, is_stable: bool) -> list[Group]:
    """Return the groups in a random order that depends on `key` and content, not on file names."""
    files, groups = defaultdict(list), defaultdict(list)
    for sample in sorted(samples, key=lambda sample: (sample.digest, sample.labels)):
        files[sample.digest].append(sample)
    file_order = list(files.values())
    if not is_stable:  # before grouping, so that one more duplicate moves no other image
        random.Random(key).shuffle(file_order)
    for sample in _flatten(file_order):
        groups[sample.group or sample.digest].append(sample)
    return sorted(groups.values(), key=lambda group: _hash_group(group, key) if is_stable else 0)


def _hash_group(group: Group, key: str) -> float:
    """Return a number in [0, 1), from `key` and the group's name or else its pixels."""
    names = [sample.source_group for sample in group if sample.source_group]
    name = min(names, default=group[0].group or group[0].digest)
    return int.from_bytes(hashlib.sha256(f"{key} {name!a}".encode()).digest()[:6]) / 2**48


def _split_groups(groups: list[Group], hash_key: str | None) -> Split:
    """Split all the samples. With a `hash_key`, quotas follow the hashes, so that few move."""
    samples = _flatten(groups)
    sizes = _count_labels(samples)
    preferred = {label: round(_TRAIN_FRACTION * size) for label, size in sizes.items()}
    if hash_key:
        low_groups = [group for group in groups if _hash_group(group, hash_key) < _TRAIN_FRACTION]
        preferred = _count_labels(_flatten(low_groups))
    quotas, minimums = {}, {}
    for label, size in sizes.items():
        min_test, max_test = (max(1, round(size * fraction)) for fraction in _TEST_FRACTION_RANGE)
        minimums[label] = size - max_test
        quotas[label] = min(max(preferred[label], size - max_test), size - min_test)
    # A group that holds most of a class trains, unless it holds all of it.
    large_groups, small_groups = list[Group](), list[Group]()
    for group in groups:
        counts = _count_labels(group)
        dominated = [label for label, count in counts.items() if count < sizes[label] < 2 * count]
        quotas |= {label: max(quotas[label], counts[label]) for label in dominated}
        (large_groups if dominated else small_groups).append(group)
    selected, remainder = _select_groups(large_groups + small_groups, quotas)
    _move_groups(remainder, selected, minimums)
    _move_groups(selected, remainder, dict.fromkeys(sizes, 1))
    train, test = _flatten(selected), _flatten(remainder)
    # Relabelling moves only groups near the boundary, and none from the first half.
    settled = {sample.digest for sample in samples[: len(samples) // 2]}
    if hash_key and sum(sample.digest in settled for sample in train) >= _MIN_CODEBOOK_IMAGES:
        train = [replace(sample, is_borderline=sample.digest not in settled) for sample in train]
    return train, test


def _draw_samples(groups: list[Group], count: int, needs_remainder: bool) -> Split:
    """Return `count` samples of each class, and the samples of the groups that were not used."""
    quotas = Counter(dict.fromkeys(sorted(_count_labels(_flatten(groups))), count))
    selected, remainder = _select_groups(groups, quotas)
    _move_groups(remainder, selected, quotas, min_size=2, can_empty=not needs_remainder)
    if needs_remainder:
        _move_groups(selected, remainder, dict.fromkeys(quotas, 1))
    drawn = []
    for sample in _flatten(selected):
        if any(quotas[label] > 0 for label in _count_labels([sample])):
            drawn.append(sample)
            quotas.subtract(_count_labels([sample]))
    return drawn, _flatten(remainder)


def _select_groups(groups: list[Group], quotas: Counts) -> tuple[list[Group], list[Group]]:
    """Return the groups that fit `quotas`, taken in order, and the others."""
    capacity, selected, remainder = Counter(quotas), [], []
    for group in groups:
        counts = _count_labels(group)
        if all(count <= capacity[label] for label, count in counts.items()):
            selected.append(group)
            capacity.subtract(counts)
        else:
            remainder.append(group)
    return selected, remainder


def _move_groups(
    source: list[Group],
    target: list[Group],
    minimums: Counts,
    min_size: int = 1,
    can_empty: bool = False,
) -> None:
    """Move the smallest groups from `source` until `target` has `minimums` samples of each class.

    Unless `target` lacks the class, a group must have `min_size`, and empty no class of `source`.
    """
    source_counts, target_counts = _count_labels(_flatten(source)), _count_labels(_flatten(target))
    for label, minimum in minimums.items():
        while target_counts[label] < minimum and source_counts[label]:
            candidates = []
            for index, group in enumerate(source):
                counts = _count_labels(group)
                emptied = [] if can_empty else [k for k in counts if counts[k] == source_counts[k]]
                is_allowed = not target_counts[label] or (len(group) >= min_size and not emptied)
                if label in counts and label not in emptied and is_allowed:
                    candidates.append((len(emptied), len(group), index))
            if not candidates:
                break
            target.append(source.pop(min(candidates)[2]))
            target_counts.update(_count_labels(target[-1]))
            source_counts.subtract(_count_labels(target[-1]))


def _count_labels(samples: Iterable[Sample]) -> Counter[int]:
    return Counter(label for sample in samples for label in sample.labels or [_UNLABELLED])


def _flatten(groups: Iterable[Group]) -> list[Sample]:
    return list(chain.from_iterable(groups))
