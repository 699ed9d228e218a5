"""The demo as a process, several ranks, and runs that are killed."""

import os
import re
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forking import Program, run_command
from helpers import (
    FEW_STEPS,
    QUICK_NBNN,
    ROOT,
    build_train_arguments,
    get_small_config,
    have_equal_tensors,
    make_class_directories,
    read_metrics,
    read_rows,
    run_training,
)
from pytorch_lightning.loggers import Logger

import salnet
from salnet.cli import main

TWO_RANKS = "trainer.devices=2"
TINY = ["features=sift", "features.words=8", "features.bin_sizes=[4]", "features.levels=1"]
TINY += ["model.C=1", "model.gamma=1", "model.lam=[0.1,1]", *FEW_STEPS]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Splits into 15 and 6 images, so that the ranks' shards differ in size."""
    return make_class_directories(tmp_path_factory.mktemp("images"), {"a": 7, "b": 7, "c": 7})


@pytest.fixture(scope="module")
def uninterrupted_run(images, tmp_path_factory):
    return run_training(images, tmp_path_factory.mktemp("run"), *TINY, "features.levels=2")


@pytest.fixture(scope="module")
def uninterrupted_model(uninterrupted_run):
    return salnet.load(uninterrupted_run)


def run_train_script(directory, overrides):
    os.chdir(directory)
    sys.argv = ["train.py", *overrides]
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


def run_demo(directory, *overrides):
    result = Program(run_train_script, directory, overrides).finish()
    assert result.returncode == 0, result.stderr
    assert "baseline" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Done in")
    assert all(" s left" in line for line in result.stderr.splitlines()), result.stderr
    (run,) = (directory / "runs").iterdir()
    return read_metrics(run)


def test_train_script_runs_a_reduced_demo_and_ends_with_its_result(tmp_path):
    reduction = ["dataset.train_per_class=24", "dataset.test_per_class=10", "features.words=64"]
    metrics = run_demo(tmp_path, *reduction)
    assert metrics["accuracy"] > metrics["baseline"]["accuracy"]
    assert metrics["pointing"] > 0.6


@pytest.mark.slow
def test_train_script_runs_the_demo_without_arguments(tmp_path):
    metrics = run_demo(tmp_path)
    assert metrics["accuracy"] > max(0.9, metrics["baseline"]["accuracy"] + 0.1)
    assert metrics["pointing"] > 0.85


def assert_same_predictions(first_run, second_run):
    first, second = (read_rows(run / "predictions.csv") for run in (first_run, second_run))
    assert [row["path"] for row in first] == [row["path"] for row in second]
    expected = pytest.approx([float(row["score"]) for row in second], abs=0.02)
    assert [float(row["score"]) for row in first] == expected


def test_train_on_two_ranks_matches_one_process(images, tmp_path):
    recipe = [*QUICK_NBNN, "model.fixations.edges=0"]  # `fit` on two ranks has edges, below
    arguments = build_train_arguments(images, tmp_path / "two", *recipe, TWO_RANKS)
    result = Program(run_command, arguments, environment={"SALNET_CACHE": str(tmp_path)}).finish()
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("3 classes") == result.stdout.count("report.html") == 1
    assert_same_predictions(tmp_path / "two", run_training(images, tmp_path / "one", *recipe))


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_sweep_runs_once_in_torchruns_environment(images, uninterrupted_run, tmp_path):
    sweep = [*TINY, "features.levels=2", TWO_RANKS, "--multirun", "seed=1,0"]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_free_port()), "GROUP_RANK": "0"}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "test"}
    job |= {"SALNET_CACHE": str(tmp_path / "cache")}
    arguments = build_train_arguments(images, tmp_path, *sweep)
    ranks = [
        Program(run_command, arguments, environment=job | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    first, second = (rank.finish() for rank in ranks)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    assert first.stdout.count("Device: 2 x cpu") == first.stdout.count("Done in") == 2
    assert_same_predictions(tmp_path / "1", uninterrupted_run)


def fail_on_rank(rank, is_killed, other_rank_sleeps):
    """A `trainer.logger` factory, which each rank calls after it has joined the others."""
    if dist.is_initialized() and dist.get_rank() == rank:
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        raise FileNotFoundError("the injected error")
    if dist.is_initialized() and other_rank_sleeps:
        time.sleep(600)  # longer than the timeout of `Program.finish`
    return False


@pytest.mark.parametrize(
    ("rank", "is_killed", "other_rank_sleeps", "message"),
    [
        (0, False, True, "the injected error"),
        (1, False, False, "the injected error"),
        (0, True, True, ""),
        (1, True, False, "lost another rank"),
        (1, True, True, "terminated with code -9"),
    ],
)
def test_train_stops_every_rank_when_one_fails(
    rank, is_killed, other_rank_sleeps, message, images, tmp_path
):
    options = f"rank:{rank},is_killed:{is_killed},other_rank_sleeps:{other_rank_sleeps}"
    logger = f"trainer.logger={{_target_:{__name__}.fail_on_rank,{options}}}"
    arguments = build_train_arguments(images, tmp_path, *TINY, TWO_RANKS, logger)
    result = Program(run_command, arguments).finish()
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "--ntasks-per-node=N"), ({"SLURM_NTASKS_PER_NODE": "4"}, "trainer.devices")],
)
def test_train_explains_a_mismatched_slurm_job(variables, message, images, monkeypatch, capsys):
    job = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    monkeypatch.setattr(os, "environ", {**os.environ, **job, **variables})
    assert main(build_train_arguments(images, images / "run", *TINY, TWO_RANKS)) == 1
    assert message in capsys.readouterr().err


def run_until_rename(arguments, target_substring, rename_count):
    """Run `salnet`, and SIGKILL it before its `rename_count`th rename to a matching path."""
    renames = []

    def audit(event, values):
        if event == "os.rename" and target_substring in str(values[1]):
            renames.append(values)
            if len(renames) == rename_count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    return run_command(arguments)


def list_cached_features(cache):
    return {path: path.stat().st_ino for path in cache.glob("features/*/[!.]*")}


@pytest.mark.parametrize(
    ("target_substring", "rename_count"),
    [("features/", 11), ("rounds", 2), ("run/predictions.csv", 1)],
    ids=["extracting", "training", "saving"],
)
def test_train_resumes_a_killed_run_to_the_same_model(
    target_substring, rename_count, images, uninterrupted_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("SALNET_CACHE", str(tmp_path / "cache"))
    arguments = build_train_arguments(images, tmp_path / "run", *TINY, "features.levels=2")
    killed = Program(run_until_rename, arguments, target_substring, rename_count).finish()
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    cached = list_cached_features(tmp_path / "cache")
    replaced_paths, replace_file = [], os.replace

    def record_replace(source, target):
        replaced_paths.append(Path(target))
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", record_replace)
    assert main(arguments) == 0
    assert have_equal_tensors(salnet.load(tmp_path / "run"), uninterrupted_model)
    assert len(cached) >= 10
    assert cached.items() <= list_cached_features(tmp_path / "cache").items()
    searches = {path for path in replaced_paths if ".unfinished" in path.parts}
    searches = {path for path in searches if not re.search("rounds|partial|staged", str(path))}
    assert bool(searches) == (target_substring == "features/")  # a finished one is not repeated
    assert not list(tmp_path.glob("run/.*"))


class TerminatingLogger(Logger):
    name, version = "terminating", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        os.kill(os.getpid(), signal.SIGTERM)


def test_train_fails_on_sigterm_during_a_round(images, tmp_path):
    logger = f"trainer.logger={{_target_:{__name__}.TerminatingLogger}}"
    arguments = build_train_arguments(images, tmp_path, *TINY, "features.levels=2", logger)
    result = Program(run_command, arguments).finish()
    assert result.returncode == 1
    assert "Stopped by SIGTERM" in result.stderr


def test_concurrent_runs_share_an_empty_cache(images, uninterrupted_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SALNET_CACHE", str(tmp_path / "cache"))
    outputs, recipe = [tmp_path / "a", tmp_path / "b"], [*TINY, "features.levels=2"]
    jobs = [Program(run_command, build_train_arguments(images, path, *recipe)) for path in outputs]
    assert [job.finish().returncode for job in jobs] == [0, 0]
    assert all(have_equal_tensors(salnet.load(path), uninterrupted_model) for path in outputs)


def fit_on_rank(rank, inputs, directory):
    store = dist.FileStore(str(directory / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    cache = directory / str(rank)
    model = salnet.fit(*inputs, device="cpu", cache=cache, process_group=dist.group.WORLD)
    salnet.save(model, cache / "model.safetensors")
    dist.barrier()


@pytest.mark.parametrize(
    ("features", "method"),
    [
        ("sift", {"kind": "saliency", "C": 1, "gamma": 1}),
        ("fisher", {"kind": "svm", "C": 1}),
        ("ica", get_small_config("nbnn")),
    ],
    ids=["sift", "fisher", "nbnn"],
)
def test_fit_gives_identical_models_on_two_ranks(features, method, images, tmp_path):
    paths = sorted(images.glob("*/*.png"))
    labels = [path.parent.name for path in paths]
    inputs = paths, labels, get_small_config(features), method
    ranks = [Program(fit_on_rank, rank, inputs, tmp_path) for rank in (0, 1)]
    assert [rank.finish().stderr for rank in ranks] == ["", ""]
    first, second = (salnet.load(tmp_path / rank) for rank in "01")
    assert have_equal_tensors(first, second)
    assert all(len(list_cached_features(tmp_path / rank)) < 15 for rank in "01")
    if features != "ica":  # the command's test compares NBNN with one process
        expected = salnet.fit(*inputs, device="cpu")(paths)
        torch.testing.assert_close(first(paths), expected, atol=0.02, rtol=0)
