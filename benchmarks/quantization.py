"""How far int8 linear layers would move a backbone model's cells and scores, in simulation.

    python benchmarks/quantization.py IMAGES RUN [RUN ...] [--count 8]

Weights have a scale for each output channel. Smoothing divides each input channel by the square
root of its range over its weights' range (SmoothQuant), calibrated on other images of IMAGES.
Rotation spreads outliers over blocks of channels, with a Hadamard matrix (QuaRot).
"""

from common import print_row

import argparse
import copy
from functools import partial
from pathlib import Path

import torch
from scipy.linalg import hadamard
from torch import nn

import salnet
from salnet.data.labels.directories import find_images
from salnet.features.encoding import encode_differentiably

VARIANTS = {  # smoothing, rotation size, and the inputs' bits and values per scale (0: a token's)
    "a scale for each token": (False, 1, 8, 0),
    "smoothed": (True, 1, 8, 0),
    "smoothed, 7-bit inputs (AVX2 saturates at 8)": (True, 1, 7, 0),
    "smoothed, a scale for each 32 inputs": (True, 1, 8, 32),
    "smoothed and rotated": (True, 128, 8, 0),
}


def round_to_bits(values, bits, block_size=0):
    blocks = values.unflatten(-1, (-1, block_size or values.shape[-1]))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return ((blocks / scales).round() * scales).flatten(-2)


def list_layers(model):
    return [layer for layer in model.extractor.modules() if isinstance(layer, nn.Linear)]


def compute_outputs(model, paths):
    cells = encode_differentiably(model.extractor, paths)
    return cells["map"].features, model.forward_head(cells)


def measure_input_ranges(model, paths):
    ranges, model = {}, copy.deepcopy(model)

    def record_range(index, _, inputs):
        ranges[index] = inputs[0].abs().amax((0, 1)).clamp(min=ranges.get(index, 1e-6))

    for index, layer in enumerate(list_layers(model)):
        layer.register_forward_pre_hook(partial(record_range, index))
    compute_outputs(model, paths)
    return ranges


def quantize_model(model, ranges, is_smoothed, rotation_size, bits, block_size):
    rotation = torch.tensor(hadamard(rotation_size)) / rotation_size**0.5

    def rotate_channels(values):
        return (values.unflatten(-1, (-1, rotation_size)) @ rotation).flatten(-2)

    def round_inputs(factors, _, inputs):
        return round_to_bits(rotate_channels(inputs[0] / factors), bits, block_size)

    model = copy.deepcopy(model)
    for index, layer in enumerate(list_layers(model)):
        factors = (ranges[index] / layer.weight.abs().amax(0)).sqrt() if is_smoothed else 1
        layer.weight.copy_(round_to_bits(rotate_channels(layer.weight * factors), 8))
        layer.register_forward_pre_hook(partial(round_inputs, factors))
    return model


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path)
parser.add_argument("runs", type=Path, nargs="+")
parser.add_argument("--count", type=int, default=8, help="images, evenly spread")
arguments = parser.parse_args()
all_paths = find_images(arguments.images)
paths = all_paths[:: max(1, len(all_paths) // (arguments.count + 2))]
calibration_paths, paths = paths[:2], paths[2:][: arguments.count]
print_row("model", "int8", "cells' error over their spread", "scores' median error", "largest")
for run in arguments.runs:
    model = salnet.load(run)
    ranges = measure_input_ranges(model, calibration_paths)
    expected_cells, expected_scores = compute_outputs(model, paths)
    spread = (expected_cells - expected_cells.mean((0, 1))).norm()
    for name, variant in VARIANTS.items():
        cells, scores = compute_outputs(quantize_model(model, ranges, *variant), paths)
        errors = (scores - expected_scores).abs().amax(1)
        cell_error = (cells - expected_cells).norm() / spread
        print_row(run.stem, name, *map(float, (cell_error, errors.median(), errors.max())))
