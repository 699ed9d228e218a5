"""An exported model against Python on real images: scores, time, and time from a cold start.

    python benchmarks/exported.py IMAGES RUN [RUN ...] [--count 40] [--processor-time]

IMAGES is a directory. Where a file takes one size, both sides get the images at that size.
"""

from common import print_row

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

import salnet
from salnet.data.labels.directories import find_images

EXAMPLE = Path(__file__).parents[1] / "docs/examples/predict_onnx.py"


def read_clock():
    if not arguments.processor_time:
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def time_call(function, *inputs, **options):
    start_time = read_clock()
    return function(*inputs, **options), read_clock() - start_time


def compare_outputs(model, file, size, paths):
    """Both sides go from an array to scores and maps."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # would slow torch's turn
    session, rows, flip_count = onnxruntime.InferenceSession(file, options), [], 0

    def run_model(pixels):
        explanation = model.explain([pixels])
        return explanation.scores, explanation.compute_class_maps()

    for path in paths:
        image = Image.open(path).convert("RGB")
        pixels = np.array(image.resize(size[::-1]) if size else image).transpose(2, 0, 1)
        (scores, *_), onnx_seconds = time_call(session.run, None, {"images": pixels[None]})
        (expected, _), seconds = time_call(run_model, pixels)
        scores = torch.tensor(scores)
        rows.append([float((scores - expected).abs().max()), 1000 * onnx_seconds, 1000 * seconds])
        is_flipped = model.decision.has_alarm and model.flagged(scores) != model.flagged(expected)
        flip_count += bool(is_flipped or scores.argmax() != expected.argmax())
    errors, onnx_times, times = np.array(rows).T
    print_row("score error: median", "largest", "images over 0.02", "flags or classes changed")
    print_row(
        np.median(errors), errors.max(), f"{(errors > 0.02).sum()} of {len(rows)}", flip_count
    )
    print_row("ONNX Runtime, ms", "Python, ms", "ratio")
    print_row(np.median(onnx_times), np.median(times), np.median(onnx_times / times))


def compare_cold_starts(run, file, path):
    commands = {
        "import torch": ["-c", "import torch"],
        "salnet predict": ["-m", "salnet", "predict", run, path],
        "the ONNX example": [EXAMPLE, file, path, file.with_name("map.bmp")],
    }
    times = {name: [] for name in commands}
    for _ in range(arguments.starts):
        for name, command in commands.items():
            options = {"check": True, "capture_output": True}
            times[name].append(time_call(subprocess.run, [sys.executable, *command], **options)[1])
    print_row("a cold process", "seconds", "over import torch")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print_row(name, median, median / statistics.median(times["import torch"]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path)
parser.add_argument("runs", type=Path, nargs="+")
parser.add_argument("--count", type=int, default=40, help="images, evenly spread")
parser.add_argument("--starts", type=int, default=3, help="cold starts; 0 skips them")
parser.add_argument("--processor-time", action="store_true", help="for one thread of a busy host")
arguments = parser.parse_args()
paths = find_images(arguments.images)
paths = paths[:: max(1, len(paths) // arguments.count)][: arguments.count]
for run in arguments.runs:
    with tempfile.TemporaryDirectory() as directory:
        model, file = salnet.load(run), Path(directory, "model.onnx")
        size = salnet.export(model, file)
        print(f"\n{run}: size {size or 'any'}, {file.stat().st_size / 1e6:.1f} MB")
        compare_outputs(model, file, size, paths)
        if arguments.starts:
            compare_cold_starts(run, file, paths[0])
