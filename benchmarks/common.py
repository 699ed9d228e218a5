"""What the benchmarks share. Import this first: it gives every library its best environment."""

import os

# These make a current OpenBLAS use old kernels, which would slow the peers.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":  # a limit on torch holds for the peers too
    os.environ["OPENBLAS_CORETYPE"] = "Haswell"

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from salnet.cli.config import read_settings
from salnet.data.datasets.registry import load_dataset
from salnet.data.splits.splitting import build_splits
from salnet.data.validation import check_images
from salnet.features.cache import TrainingFeatures
from salnet.features.registry import build_extractor
from salnet.utils.files import get_cache_directory
from salnet.utils.runtime import Runtime

CPU = Runtime(torch.device("cpu"), get_cache_directory())


def load_splits(*overrides):
    """The very splits that `salnet train` uses with these settings."""
    settings = read_settings(overrides)
    dataset, _ = check_images(load_dataset(settings.dataset), CPU)
    return build_splits(dataset, settings.dataset, settings.seed)


def fit_features(split, *overrides, device="cpu"):
    extractor = build_extractor(read_settings(["dataset=scene15", *overrides]).features)
    return TrainingFeatures(extractor, split, 0, Runtime(torch.device(device), CPU.cache_directory))


def measure_seconds(function, repeats=1):
    """The best of `repeats` times."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def run_python(*arguments, **environment):
    """Python with these arguments: its seconds, and its largest process's peak memory in GB."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env={**os.environ, **environment}
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def run_training(*overrides, cold=False, output=None, **environment):
    """`salnet train` in a new process: metrics.json, with "predictions", "wall" and "memory"."""
    with tempfile.TemporaryDirectory() as directory:
        output = output or f"{directory}/run"
        if cold:
            environment["SALNET_CACHE"] = f"{directory}/cache"
        wall, memory = run_python(
            "-m", "salnet", "train", *overrides, f"output={output}", **environment
        )
        table = Path(output, "predictions.csv").read_text("utf-8-sig")
        return {
            "predictions": list(csv.DictReader(table.splitlines())),
            **json.loads(Path(output, "metrics.json").read_text()),
            "wall": wall,
            "memory": memory,
        }


def print_row(*cells):
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )
