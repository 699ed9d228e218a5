import random
import warnings
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from salnet.data.dataset import Dataset, Sample
from salnet.data.settings import DatasetSettings
from salnet.data.splits.splitting import (
    assign_folds,
    build_splits,
    find_conflicting_duplicates,
    find_leaked_samples,
)
from salnet.utils.errors import SalnetError


def build_groups(*groups):
    """A file for each letter of each group: "a" and "b" are classes, and "-" is no label."""
    return [
        Sample(
            Path(f"{g}/{n}"),
            () if letter == "-" else ("ab".index(letter),),
            digest=f"{g}/{n}",
            group=f"{g}",
        )
        for g, letters in enumerate(groups)
        for n, letter in enumerate(letters)
    ]


def split_samples(samples, seed=0, test=(), name="x", **settings):
    dataset = Dataset(["a", "b"], samples, list(test))
    return build_splits(dataset, DatasetSettings(name, **settings), seed)[0]


def count_labels(samples):
    return Counter("ab"[sample.labels[0]] if sample.labels else "-" for sample in samples)


def build_duplicates(duplicates):
    samples = [Sample(Path(f"{n}"), (n % 3,), digest=f"{n}") for n in range(60)]
    return samples + [
        Sample(Path(f"copy{i}"), (label,), digest=f"{n}") for i, (n, label) in enumerate(duplicates)
    ]


DUPLICATES = st.lists(st.tuples(st.integers(0, 59), st.integers(0, 2)), max_size=8)
SEEDS = st.integers(0, 99)


@given(DUPLICATES, SEEDS)
def test_make_splits_duplicates(duplicates, seed):
    dataset = Dataset(["a", "b", "c"], build_duplicates(duplicates))
    splits = build_splits(dataset, DatasetSettings("x", splits=2, train_per_class=9), seed)
    for split in splits:
        assert Counter(s.labels for s in split.train) == {(0,): 9, (1,): 9, (2,): 9}
        assert Counter(split.train + split.test) == Counter(dataset.train)
        assert not {s.digest for s in split.train} & {s.digest for s in split.test}
    assert splits[0].train != splits[1].train


@given(st.lists(st.text("ab", min_size=1, max_size=9), min_size=2, max_size=5), SEEDS)
def test_make_splits_groups(groups, seed):
    groups += [letter for letter in "ab" for _ in range(2 - sum(letter in g for g in groups))]
    samples = build_groups(*groups)
    for name, per_class in product(("x", "folder"), (None, 1)):
        split = split_samples(samples, seed, name=name, train_per_class=per_class)
        assert not {s.group for s in split.train} & {s.group for s in split.test}
        assert set(count_labels(split.train)) == set(count_labels(split.test)) == {"a", "b"}
        assert len(split.train) == (2 if per_class else len(samples) - len(split.test))


@given(SEEDS)
def test_make_splits_dominant_group(seed):
    split = split_samples(build_groups("a" * 16, *"aaaa", "b" * 12, *"b" * 8), seed)
    assert (count_labels(split.train), count_labels(split.test)) == (
        {"a": 16, "b": 15},
        {"a": 4, "b": 5},
    )


def test_make_splits_groups_larger_than_quotas():
    split = split_samples(
        build_groups(*["a" * 7, "b" * 7] * 3), train_per_class=10, test_per_class=2
    )
    assert (count_labels(split.train), count_labels(split.test)) == (
        {"a": 10, "b": 10},
        {"a": 2, "b": 2},
    )


def test_make_splits_order_after_new_duplicate():
    samples = build_groups(*"ab" * 20)
    order = sorted(samples, key=lambda sample: sample.digest)
    random.Random("0 split 0").shuffle(order)
    first, last = order[0], order[-1]
    copy = replace(last, group=first.group)
    split = split_samples([copy if s is last else s for s in samples], test=build_groups("a"))
    assert split.train == [first, copy, *order[1:-1]]


@pytest.mark.parametrize(
    ("settings", "train", "test"),
    [({}, 9, 3), ({"train_per_class": 4}, 4, 8), ({"test_per_class": 2}, 9, 2)],
)
def test_make_splits_unlabelled_images(settings, train, test):
    split = split_samples(build_groups(*"ab-" * 12), **settings)
    assert count_labels(split.train) == dict.fromkeys("ab-", train)
    assert count_labels(split.test) == dict.fromkeys("ab-", test)


def test_make_splits_class_with_one_group():
    with pytest.raises(SalnetError, match="'a' has too few different images"):
        split_samples(build_groups("aaaa", *"bbbb"))


def test_build_splits_defect_class_with_one_group():
    rare = Sample(Path("rare"), (2,), digest="rare", group="rare")
    dataset = Dataset(["a", "b", "c"], [*build_groups(*"ab" * 8), rare], background=0)
    for split in build_splits(dataset, DatasetSettings("folder", splits=8), 0):
        assert rare in split.train and count_labels(split.test) == {"a": 2, "b": 2}


def test_find_duplicates_crops_and_groups():
    one, copy, other = build_groups("abb")
    one, copy = replace(one, duplicate_group="same"), replace(copy, duplicate_group="same")
    assert find_leaked_samples(Dataset(["a", "b"], [one], [copy, replace(other, group="1")])) == [
        copy
    ]
    assert find_conflicting_duplicates([one, copy, other]) == [one, copy]
    assert not find_conflicting_duplicates(
        [replace(one, crop=(0, 0, 5, 5)), replace(copy, crop=(5,) * 4)]
    )


@given(DUPLICATES, SEEDS)
def test_assign_folds_duplicates_in_any_order(duplicates, seed):
    samples = build_duplicates(duplicates)
    labels, groups = [s.labels for s in samples], [s.digest for s in samples]
    folds = assign_folds(labels, groups, 3, seed)
    assert len(set(zip(groups, folds, strict=True))) == 60
    sizes = Counter(zip(labels, folds, strict=True))
    assert len(sizes) == 9
    assert max(sizes.values()) - min(sizes.values()) <= 1 + len(duplicates)
    assert assign_folds(labels[::-1], groups[::-1], 3, seed) == folds[::-1]


def test_assign_folds_rare_labels():
    labels = [(0, 1)] * 3 + [()] * 3 + [(0,)] * 30
    assignments = [assign_folds(labels, range(36), 3, seed) for seed in range(-1, 4)]
    assert all(set(folds[:3]) == set(folds[3:6]) == {0, 1, 2} for folds in assignments)
    assert len(set(map(tuple, assignments))) == 5


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1, 1], list(range(30)), [0] * 7 + [1, 2]])
def test_assign_folds_small_classes(labels):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folds = assign_folds([[label] for label in labels], range(len(labels)), 3, 0)
    sizes = [folds.count(fold) for fold in range(3)]
    assert (max(sizes) - min(sizes) <= 1, caught) == (True, [])


def build_samples(sizes, prefix=""):
    return [
        Sample(Path(f"{prefix}{k}-{n}"), (k,), digest=f"{prefix}{k}-{n}")
        for k, size in enumerate(sizes)
        for n in range(size)
    ]


def get_test_paths(samples, seed, name="folder", **settings):
    classes = sorted({str(k) for sample in samples for k in sample.labels})
    split = build_splits(Dataset(classes, samples), DatasetSettings(name, **settings), seed)
    return {str(sample.path) for sample in split[-1].test}


@pytest.mark.parametrize("sizes", [[378, 52], [43] * 10])
def test_make_splits_added_or_relabelled_images(sizes):
    samples = build_samples(sizes)
    for seed in range(6):
        before = get_test_paths(samples, seed)
        extended = samples + build_samples([20 // len(sizes)] * len(sizes), "new")
        relabelled = [replace(s, labels=(1,)) for s in samples[:10]] + samples[10:]
        for changed in (extended, relabelled):
            assert len(before & get_test_paths(changed, seed)) >= 0.95 * len(before)
    assert len(before & get_test_paths(samples, 99)) < 0.5 * len(before)
    assert len(before & get_test_paths(samples, seed, splits=2)) < 0.5 * len(before)


@given(st.lists(st.integers(2, 60), min_size=2, max_size=5), SEEDS)
def test_make_splits_test_fraction(sizes, seed):
    counts = Counter(int(name[0]) for name in get_test_paths(build_samples(sizes), seed))
    for k, size in enumerate(sizes):
        assert max(1, 0.2 * size - 0.51) <= counts[k] <= max(1, 0.3 * size + 0.51)


@given(SEEDS)
def test_make_splits_named_group_with_new_images(seed):
    def build_parts(prefix):
        return [
            Sample(
                Path(f"{g}"),
                (k,),
                digest=f"{prefix}{g}/{k}",
                group=f"{prefix}{g}",
                source_group=f"{g}",
            )
            for g, k in product(range(20), range(2))
        ]

    assert get_test_paths(build_parts("old"), seed, "table") == get_test_paths(
        build_parts("new"), seed, "table"
    )


def test_make_splits_public_protocols():
    samples = build_samples([8, 8])
    assert get_test_paths(samples, 0, "demo") == {"0-0", "0-5", "1-4", "1-6"}
    split = get_test_paths(samples, 3, "scene15", train_per_class=4, test_per_class=2, splits=2)
    assert split == {"0-2", "0-6", "1-2", "1-3"}


@given(SEEDS)
def test_make_splits_multilabel_test_fraction(seed):
    rng = random.Random(seed)
    samples = [
        Sample(Path(f"{index}"), (0,) if index % 12 else (0, rng.choice([1, 2])), digest=f"{index}")
        for index in range(240)
    ]
    test_paths = get_test_paths(samples, seed)
    for label in range(3):
        paths = {str(sample.path) for sample in samples if label in sample.labels}
        assert 0 < len(paths & test_paths) <= 0.3 * len(paths) + 0.51
