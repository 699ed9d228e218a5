"""Saving a run, with an error or a kill at each file operation in turn."""

import errno
import io
import itertools
import os
import subprocess
import sys
from contextlib import suppress

import pytest
from helpers import ROOT

import salnet
from salnet.cli.run_directory import RunDirectory
from salnet.utils.errors import SalnetError
from salnet.utils.files import write_atomically

TEXT_NAMES = ["metrics.json", "predictions.csv", "config.yaml", "report.html"]
FILE_NAMES = ["model.safetensors", *TEXT_NAMES]
OPERATIONS = [(io, "open"), *((os, n) for n in ("fsync", "replace", "unlink", "mkdir", "rmdir"))]


@pytest.fixture(autouse=True)
def mock_model_files(monkeypatch):
    monkeypatch.setattr(salnet, "save", lambda text, path: write_atomically(path, text))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def save_run(path, version, overwrite=False, names=TEXT_NAMES):
    directory = RunDirectory(path, overwrite, key=version)
    with directory.lock():
        directory.save(version, dict.fromkeys(names, version))


def read_versions(path):
    return {(path / name).read_text() if (path / name).exists() else None for name in FILE_NAMES}


def save_with_failure(path, failing_step, failure):
    """Save the version "new", and return whether `failing_step` was reached."""
    steps = itertools.count()

    def inject_failure(operation):
        def call(*arguments, **options):
            step = next(steps)
            if step == failing_step or (step > failing_step and failure != "transient"):
                raise SystemExit if failure == "kill" else OSError(errno.ENOSPC, "No space left")
            return operation(*arguments, **options)

        return call

    directory = RunDirectory(path, overwrite=True, key="new")
    with suppress(SalnetError, OSError, SystemExit), directory.lock():  # noqa: SIM117
        with pytest.MonkeyPatch.context() as patch:
            for module, name in OPERATIONS:
                patch.setattr(module, name, inject_failure(getattr(module, name)))
            directory.save("new", dict.fromkeys(TEXT_NAMES, "new"))
    return next(steps) > failing_step


@pytest.mark.parametrize("failure", ["transient", "persistent", "kill"])
def test_save_never_loses_or_mixes_runs(failure, tmp_path):
    outcomes = set()
    for step in itertools.count():
        path = tmp_path / str(step)
        save_run(path, "old", names=[*TEXT_NAMES, "review.csv"])
        user_files = [path / "notes.txt", path / "logs/0.csv"]
        for file in user_files:
            write_atomically(file, "user's")
        has_failed = save_with_failure(path, step, failure)
        assert read_versions(path) - {None} == {(path / "model.safetensors").read_text()}
        assert (None in read_versions(path)) != (path / "metrics.json").exists()
        with pytest.raises(SalnetError, match="already holds"):
            RunDirectory(path, overwrite=False, key="another")
        (version,) = read_versions(path)
        assert (path / "review.csv").exists() == (version == "old")
        outcomes.add(version)
        save_run(path, "newer", overwrite=True)
        assert read_versions(path) == {"newer"}
        assert {file.name for file in path.iterdir()} == {*FILE_NAMES, "notes.txt", "logs"}
        assert [file.read_text() for file in user_files] == ["user's"] * 2
        if not has_failed:
            break
    assert outcomes == {"old", "new"}


@pytest.mark.parametrize("failure", ["transient", "kill"])
def test_save_can_be_repeated_after_an_interrupted_first_save(failure, tmp_path):
    for step in itertools.count():
        path = tmp_path / str(step)
        has_failed = save_with_failure(path, step, failure)
        if not (path / "metrics.json").exists():  # the test of docs/examples/train.sbatch
            save_run(path, "new")
        assert read_versions(path) == {"new"}
        if not has_failed:
            break
    assert step > 20


def test_lock_refuses_a_second_run(tmp_path):
    first, second = RunDirectory(tmp_path, False), RunDirectory(tmp_path, False)
    with first.lock():
        with pytest.raises(SalnetError, match="Another run"), second.lock():
            pass
        first.save("first", {})
    with pytest.raises(SalnetError, match="already holds"), second.lock():
        pass


def test_run_directory_refuses_a_directory_with_a_files_name(tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(SalnetError, match="is a directory"):
        RunDirectory(tmp_path, overwrite=True)


@pytest.mark.skipif(sys.platform == "win32", reason="runs bash")
def test_job_script_exports_its_processors_and_skips_a_finished_run(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$SRUN_CPUS_PER_TASK" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_PER_TASK": "6"}
    job["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    command = ["bash", ROOT / "docs/examples/train.sbatch"]
    assert subprocess.check_output(command, cwd=tmp_path, env=job).startswith(b"6 ")
    save_run(tmp_path / "runs/slurm-7", "old")
    assert not subprocess.check_output(command, cwd=tmp_path, env=job)
