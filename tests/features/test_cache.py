"""Cache keys, invalidation and eviction."""

import errno
import math
import os
import shutil

import pytest
import torch
from helpers import get_small_config, make_class_directories, make_striped_image

import salnet
from salnet.cli import main
from salnet.data.dataset import Dataset, Sample
from salnet.data.validation import add_fingerprints
from salnet.features.cache import TrainingFeatures
from salnet.features.encoding import encode
from salnet.features.registry import build_extractor
from salnet.utils.files import write_atomically
from salnet.utils.runtime import Runtime
from salnet.utils.storage import compute_key, evict_entries, read_tensors, write_tensors

SIFT = {"kind": "sift", "words": 8, "bin_sizes": [4]}
ENTRY = {"values": torch.zeros(10_000, dtype=torch.uint8)}


@pytest.fixture
def samples(tmp_path):
    paths = sorted(make_class_directories(tmp_path / "images", {"a": 2, "b": 2}).rglob("*.png"))
    return add_fingerprints([Sample(path, (0,)) for path in paths])


def open_cache(directory, samples, seed=0, extractor=None, **settings):
    extractor = extractor or build_extractor(SIFT | settings)
    runtime = Runtime(torch.device("cpu"), directory)
    return TrainingFeatures(extractor, Dataset(["a"], samples), seed, runtime)


def stack_features(images):
    return torch.stack([image["3"].features for image in images])


def list_entries(directory):
    return sorted([*directory.glob("features/*/*"), *directory.glob("learned/*")])


def test_get_cells_second_run_reads_no_image(samples, tmp_path):
    expected = stack_features(open_cache(tmp_path, samples).get_cells(samples, ""))
    shutil.rmtree(tmp_path / "images")
    actual = stack_features(open_cache(tmp_path, samples).get_cells(samples, ""))
    assert torch.equal(actual, expected)


def test_key_covers_every_input(samples, tmp_path, monkeypatch):
    changes = [{}, {"seed": 1}, {"step": 3}, {"overlap": False}, {"max_side": 50}, {"levels": 2}]
    keys = [open_cache(tmp_path, samples, **change).key for change in changes]
    keys.append(open_cache(tmp_path, samples[1:]).key)
    monkeypatch.setattr("salnet.utils.storage.compute_code_key", lambda *_: "another release")
    keys.append(open_cache(tmp_path, samples).key)
    monkeypatch.setattr(type(build_extractor(SIFT)), "get_precision_key", lambda _: "other")
    keys.append(open_cache(tmp_path, samples).key)
    assert len(set(keys)) == len(keys)


def test_get_cells_edited_image(samples, tmp_path):
    cache = open_cache(tmp_path, samples)
    list(cache.get_cells(samples[:1], ""))
    for sample in samples[:2]:
        make_striped_image(60, 99).save(sample.path)
    (edited,) = add_fingerprints([Sample(samples[0].path, (0,))])
    expected = stack_features(encode(cache.extractor, [edited.path]))
    assert torch.equal(stack_features(cache.get_cells([edited], "")), expected)
    with pytest.raises(salnet.SalnetError, match="changed during the run"):
        list(cache.get_cells(samples[1:2], ""))


def test_training_features_stores_no_codebook_of_edited_image(samples, tmp_path):
    make_striped_image(60, 99).save(samples[0].path)
    with pytest.raises(salnet.SalnetError, match="changed during the run"):
        open_cache(tmp_path, samples)
    assert list_entries(tmp_path) == []


@pytest.mark.parametrize("name", ["old.txt", "new.txt"])
def test_training_features_stores_no_state_of_edited_external_file(name, samples, tmp_path):
    (tmp_path / "old.txt").write_text("original")
    extractor = build_extractor(SIFT)
    extractor.list_external_files = lambda: sorted(tmp_path.glob("*.txt"))
    extractor.fit = lambda *_: (tmp_path / name).write_text("edited")
    with pytest.raises(salnet.SalnetError, match=f"{name} changed during the run"):
        open_cache(tmp_path, samples, extractor=extractor)
    assert list_entries(tmp_path) == []


def test_get_cells_recomputes_corrupt_entries(samples, tmp_path):
    expected = stack_features(open_cache(tmp_path, samples).get_cells(samples, ""))
    first, second, third, fourth, codebook = list_entries(tmp_path)
    shutil.copy(first, second)
    first.write_bytes(b"")
    third.write_bytes(third.read_bytes()[:-40] + bytes(9) + third.read_bytes()[-31:])
    fourth.write_bytes(fourth.read_bytes()[:-9])
    codebook.write_bytes(b"corrupt")
    actual = stack_features(open_cache(tmp_path, samples).get_cells(samples, ""))
    assert torch.equal(actual, expected)


def test_get_cells_survives_eviction_by_another_process(samples, tmp_path):
    cache = open_cache(tmp_path, samples)
    expected = stack_features(cache.get_cells(samples, ""))
    images = cache.get_cells(samples, "")
    first = next(images)
    shutil.rmtree(tmp_path / "features")
    assert torch.equal(stack_features([first, *images]), expected)


def test_write_tensors_evicts_least_recently_used_entries_only(tmp_path, monkeypatch):
    paths = [tmp_path / "features" / compute_key(index) / compute_key() for index in range(3)]
    paths += [tmp_path / "learned" / compute_key(index) for index in range(2)]
    foreign_paths = [
        tmp_path / "learned/notes.txt",
        tmp_path / "features" / compute_key(),
        tmp_path / compute_key(),
    ]
    for timestamp, path in enumerate([*foreign_paths, *paths]):
        write_tensors(path, ENTRY)
        os.utime(path, (timestamp, timestamp))
    read_tensors(paths[0])
    monkeypatch.setenv("SALNET_CACHE_LIMIT_GB", "35e-6")
    write_tensors(tmp_path / "learned" / compute_key("new"), ENTRY)
    assert [path.exists() for path in paths] == [True, False, False, False, True]
    assert not paths[1].parent.exists()
    assert all(path.exists() for path in foreign_paths)


def test_write_tensors_survives_concurrent_clear(tmp_path, monkeypatch):
    def clear_then_replace(source, destination):
        monkeypatch.undo()
        evict_entries(tmp_path, -1, math.inf)
        os.replace(source, destination)

    monkeypatch.setattr(os, "replace", clear_then_replace)
    write_tensors(path := tmp_path / "features" / compute_key() / compute_key(), ENTRY)
    assert os.replace is not clear_then_replace
    assert read_tensors(path).keys() == ENTRY.keys()


def test_get_cells_over_limit_keeps_entries_of_same_run(samples, tmp_path, monkeypatch):
    list(open_cache(tmp_path, samples).get_cells(samples, ""))
    monkeypatch.setenv("SALNET_CACHE_LIMIT_GB", "0")
    cache = open_cache(tmp_path, samples)
    list(cache.get_cells(samples[:2], ""))
    list(cache.build_variant({"words": 10}).get_cells(samples, ""))
    assert len(list_entries(tmp_path)) == 2 + 2 + 4  # two codebooks, and the cells that were used


def test_fit_over_limit_keeps_only_its_entries(stripes, tmp_path, monkeypatch):
    monkeypatch.setenv("SALNET_CACHE_LIMIT_GB", "1e-9")
    paths = [*sorted(stripes.glob("flat/*"))[:6], *sorted(stripes.glob("tall/*"))[:6]]
    for words in (8, 10):
        features = get_small_config("sift") | {"words": words}
        salnet.fit(paths, [0] * 6 + [1] * 6, features, "svm", device="cpu", cache=tmp_path)
        (directory,) = (tmp_path / "features").iterdir()
        assert len(list(directory.iterdir())) == len(paths)


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_write_tensors_invalid_limit(limit, tmp_path, monkeypatch):
    monkeypatch.setenv("SALNET_CACHE_LIMIT_GB", limit)
    with pytest.raises(salnet.SalnetError, match="SALNET_CACHE_LIMIT_GB"):
        write_tensors(tmp_path / "learned" / compute_key(), ENTRY)


def test_write_atomically_full_disk_keeps_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(salnet.SalnetError, match="file: No space left"):
        write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_cache_command_clears_only_entries(samples, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SALNET_CACHE", str(tmp_path))
    list(open_cache(tmp_path, samples, words=500).get_cells(samples, ""))
    (tmp_path / "features/notes.txt").write_text("keep")
    assert (main(["cache"]), main(["cache", "--clear"]), main(["cache"])) == (0, 0, 0)
    sizes = [float(line.split(": ")[1].split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert sizes[0] == sizes[1] > sizes[2] == 0
    assert (tmp_path / "features/notes.txt").exists()
    assert all(sample.path.exists() for sample in samples)
