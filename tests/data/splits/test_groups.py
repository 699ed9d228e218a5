import numpy as np
import pytest
import torch
from PIL import Image

from salnet.data.datasets.registry import load_dataset
from salnet.data.inputs import build_dataset
from salnet.data.settings import DatasetSettings
from salnet.data.splits.normal_only import build_normal_splits
from salnet.data.splits.splitting import (
    assign_folds,
    build_splits,
    find_conflicting_duplicates,
    find_leaked_samples,
)
from salnet.data.validation import check_images
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime


def load_images(root, names, groups=None):
    """Write noise images, which are identical where the names agree after a "="."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng([*name.split("=")[-1].encode()]).integers(0, 255, (16, 16))
        Image.fromarray(noise.astype(np.uint8)).save(root / f"{name}.png")
    return load_dataset(DatasetSettings("folder", str(root), groups=groups))


def test_join_groups_with_duplicates(tmp_path):
    names = [f"{k}/p{part}_{n}" for k in ("bad", "good") for part in range(8) for n in range(2)]
    names += ["good/P0_=duplicate", "good/p1_=duplicate"]
    dataset = load_images(tmp_path / "p99_", names, r"/([pP]\d+)_")
    dataset, _ = check_images(dataset, Runtime(torch.device("cpu"), tmp_path))
    samples = dataset.train
    assert {sample.source_group for sample in samples} == {f"p{part}" for part in range(8)}
    assert len({sample.group for sample in samples}) == 7
    assert find_conflicting_duplicates(samples) == []
    splits = build_splits(dataset, DatasetSettings("folder", splits=20), 0)
    one_class = dataset.with_background("good", "")
    splits += build_normal_splits(one_class, DatasetSettings("folder", train_per_class=8), 0)
    for split in splits:
        train, test = ({s.source_group for s in part} for part in (split.train, split.test))
        assert not train & test and ("p0" in test) == ("p1" in test)
        assert not find_leaked_samples(split)
    folds = assign_folds([s.labels for s in samples], [s.group for s in samples], 3, 0)
    assert len({(s.source_group, fold) for s, fold in zip(samples, folds, strict=True)}) == 8


def test_join_groups_roboflow_augmentations(tmp_path):
    names = [f"{'ab'[n % 2]}/p{n % 4}_jpg.rf.{n:032x}" for n in range(12)]
    from_directory = load_images(tmp_path / "parts", names)
    paths = [sample.path for sample in from_directory.train]
    for dataset in from_directory, build_dataset(paths, [path.parent.name for path in paths]):
        samples = check_images(dataset, Runtime(torch.device("cpu"), tmp_path))[0].train
        assert len({sample.group for sample in samples}) == 4
        assert len({(sample.group, sample.path.name[:2]) for sample in samples}) == 4


def test_assign_groups_augmentations_of_test_images(tmp_path):
    names = ["train/a/x_jpg.rf.01", "train/a/y_jpg.rf.02", "train/b/z", "test/a/x_jpg.rf.03"]
    dataset = load_images(tmp_path, names)
    assert [sample.path.stem for sample in dataset.train] == ["y_jpg.rf.02", "z"]
    assert list(dataset.excluded_files.values()) == [[tmp_path / "train/a/x_jpg.rf.01.png"]]


def test_assign_groups_crossing_predefined_split(tmp_path):
    names = ["train/a/ann_1", "train/b/bob_1", "train/b/cy_1", "test/a/cy_2", "test/b/ann_2"]
    with pytest.raises(SalnetError, match=r"2 group.*: ann, cy\."):
        load_images(tmp_path, names, "([a-z]+)_")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("(", "no regular"), (r"p\d", "parentheses"), (r"p(\d)", r"1 path\(s\): b/other.png")],
)
def test_assign_groups_invalid_pattern(tmp_path, pattern, message):
    with pytest.raises(SalnetError, match=message):
        load_images(tmp_path, ["a/p1", "b/other"], pattern)


def test_assign_groups_optional_match(tmp_path):
    dataset = load_images(tmp_path, ["a/p1", "b/other"], r"p(\d)|$")
    assert [sample.group for sample in dataset.train] == ["1", ""]
