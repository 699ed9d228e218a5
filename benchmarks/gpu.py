"""Every CUDA test and benchmark. It needs Scene-15, and downloads nothing.

Backbones get random weights, which are as quick as real ones. `--rehearse` runs it all on a CPU,
at a size too small to mean anything. Name some parts to run only those. Only pytest, hypothesis and
scikit-image are needed of the `dev` group, and neither imagecodecs nor python-calamine.
"""

from common import fit_features, load_splits, measure_seconds, print_row, run_training

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import timm
import torch
import torch.nn.functional as F
from kornia.feature import DenseSIFTDescriptor
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg, read_file

import salnet
from salnet.data.images.loading import load_image
from salnet.features.encoding import encode
from salnet.features.grayscale import to_grayscale

ROOT, SIDE, BATCH, CARD_BYTES = Path(__file__).parents[1], 336, 64, 16 * 10**9


def measure_throughput(function, images):
    """Images a second, after a pass that warms everything up."""

    def run_to_completion():
        function(images)
        torch.get_device_module(DEVICE).synchronize()

    return len(images) / measure_seconds(run_to_completion, 1 if REHEARSAL else 3)


def fit(images, labels, **options):
    return salnet.fit(images, labels, device=DEVICE, cache=False, **options)


@cache
def load_scene15():
    return load_splits(*DATA)[0]


def list_images():
    return [sample.path for sample in load_scene15().test + load_scene15().train][
        : 8 if REHEARSAL else 2000
    ]


def sample_training_images():
    """Paths and labels: ten images a class or, to rehearse, three of two classes."""
    classes, each = (2, 3) if REHEARSAL else (15, 10)
    by_class = [[s.path for s in load_scene15().train if s.labels[0] == k] for k in range(classes)]
    return zip(*((path, k) for k, item in enumerate(by_class) for path in item[:each]), strict=True)


def build_backbone_settings(**settings):
    if not (file := Path(SCRATCH, "model.safetensors")).exists():
        save_file(timm.create_model(NETWORK, num_classes=0).state_dict(), file)
    return salnet.BackboneSettings(name=NETWORK, weights=str(file), **settings)


def run_tests():
    """Only the files that hold them, since others import packages that these do not need."""
    files = [file for file in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in file.read_text()]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-n0", "-m", "cuda", *files], cwd=ROOT, check=True
    )


def time_histograms():
    extractor = fit_features(
        load_scene15(), *["features.words=32"] * REHEARSAL, device=DEVICE
    ).extractor
    images = [load_image(path, extractor.max_side).pixels for path in list_images()]
    modules = [
        DenseSIFTDescriptor(spatial_bin_size=size, stride=extractor.sift.step, padding=0).to(DEVICE)
        for size in extractor.sift.bin_sizes
    ]

    @torch.no_grad()
    def kornia_and_cdist(images):
        """The peer at its best: batches of one size, TF32 products, and no pyramid."""
        by_size = defaultdict(list)
        for pixels in images:
            by_size[pixels.shape].append(pixels)
        for batch in (
            subset for same_size in by_size.values() for subset in torch.stack(same_size).split(16)
        ):
            grayscales = to_grayscale(batch.to(DEVICE, non_blocking=True))[:, None]
            counts = grayscales.new_zeros(len(grayscales), len(extractor.words))
            for module in modules:
                words = torch.cdist(module(grayscales).flatten(2).mT, extractor.words[None]).argmin(
                    2
                )
                counts.scatter_add_(1, words, counts.new_ones(1).expand(words.shape))

    print_row("decoded image to histograms", "images a second", "times the peer's speed")
    torch.set_float32_matmul_precision("high")
    peer_throughput = measure_throughput(kornia_and_cdist, images[::4])
    torch.set_float32_matmul_precision("highest")
    print_row("kornia + cdist", round(peer_throughput), "")
    throughput = measure_throughput(lambda batch: list(encode(extractor, batch)), images)
    print_row("salnet", round(throughput), throughput / peer_throughput)


def decode_on_device(paths):
    return decode_jpeg([read_file(path) for path in paths], "RGB", DEVICE)


def time_files():
    """Both sides give the network the same pixels."""
    model, paths = (
        fit(*sample_training_images(), features=build_backbone_settings(size=SIDE)),
        list_images(),
    )
    network = timm.create_model(NETWORK, num_classes=15, img_size=SIDE).to(DEVICE).eval()

    def resized(images):
        return torch.cat([F.interpolate(i[None], (SIDE, SIDE), mode="bicubic") for i in images])

    @torch.inference_mode()
    @torch.autocast(DEVICE, torch.bfloat16)
    def timm_loop(batches):
        return [network(item.to(DEVICE, non_blocking=True) / 127.5 - 1) for item in batches]

    def on_device(paths):
        return (decode_on_device(paths[n : n + BATCH]) for n in range(0, len(paths), BATCH))

    loader = DataLoader(
        paths,
        BATCH,
        num_workers=torch.get_num_threads(),
        collate_fn=lambda paths: resized(decode_jpeg(read_file(path), "RGB") for path in paths),
        pin_memory=not REHEARSAL,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    pipelines = {
        "timm, DataLoader and autocast": lambda _: timm_loop(loader),
        "salnet": model,
        "timm, decoding on the card": lambda item: timm_loop(
            resized(image.float() for image in batch) for batch in on_device(item)
        ),
        "salnet, decoding on the card": lambda item: model.score_images(
            cells for batch in on_device(item) for cells in model.encode(batch)
        ),
    }
    print_row("backbone, JPEG files to scores", "images a second", "times the first row's speed")
    rates = []
    for name, pipeline in pipelines.items():
        rates.append(measure_throughput(pipeline, paths))
        print_row(name, round(rates[-1]), rates[-1] / rates[0])


def time_one_image():
    paths, _ = sample_training_images()
    model = fit(paths, None, features=build_backbone_settings(cells=576))
    image = load_image(paths[0], SIDE).pixels

    def inspect_image():
        cells = model.forward_features([image])
        explanation = model.explain_cells(cells)
        verdicts = model.build_verdicts(explanation.scores, model.compute_ood_scores(cells))
        return verdicts, explanation.compute_class_maps().cpu()

    print_row("one decoded image to a verdict and map", "ms")
    print_row("salnet, without a CUDA graph", 1000 * measure_seconds(inspect_image, 20))


def count_launches():
    """On the meta device, which needs no card, and where reading a value would raise an error."""

    class OperatorCounter(TorchDispatchMode):
        launch_count = blocking_count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs := kwargs or {}))
            if getattr(result, "is_meta", False) and not operator.is_view:
                self.launch_count += 1
                is_upload = operator is torch.ops.aten._to_copy.default and args[0].is_cpu
                self.blocking_count += is_upload and not kwargs.get("non_blocking")
            return result

    def count_operators(model, images):
        with patch("torch.autocast", lambda *_, **__: nullcontext()), OperatorCounter() as counter:
            model.forward_head(model.forward_features(images))
        return counter.launch_count, counter.blocking_count

    paths, labels = sample_training_images()
    same_size = [torch.zeros(3, 256, 256, dtype=torch.uint8)] * 16
    mixed_sizes = [image[:, :, : 240 + index] for index, image in enumerate(same_size)]
    print_row("operators, blocking copies", "2 images", "16 images", "16 images of 16 sizes")
    kinds = {"SIFT": salnet.SiftSettings(words=32), "backbone": build_backbone_settings(cells=576)}
    for name, features in kinds.items():
        model = fit(paths, labels, features=features).to("meta")
        batches = same_size, mixed_sizes, same_size[:2], same_size, mixed_sizes  # 2 fill the caches
        print_row(name, *[count_operators(model, images) for images in batches][2:])


def time_whole_job():
    print_row("Scene-15 from JPEG files, search included", "seconds", "mAP", "seconds by stage")
    job = run_training(
        *DATA, *["features.words=32"] * REHEARSAL, f"trainer.accelerator={DEVICE}", cold=True
    )
    stages = {stage: round(elapsed, 1) for stage, elapsed in job["seconds"].items()}
    print_row("salnet", job["wall"], 100 * job["map"], stages)


def time_methods():
    (paths, labels), new = sample_training_images(), list_images()[:500]
    ica = {"kind": "ica", **({"filters": 8, "filter_size": 6, "side": 32} if REHEARSAL else {})}
    large = [
        F.interpolate(load_image(path, 400).pixels[None], (1000, 2000), mode="bilinear")[0]
        for path in paths[:20]
    ]
    tiled = build_backbone_settings(cells=2000 if REHEARSAL else 10_000)
    jobs = {
        "ICA": (paths, labels, new, {"features": ica}),
        "NBNN": (paths, labels, new, {"features": ica, "model": "nbnn"}),
        "anomaly": (paths, None, new, {"features": build_backbone_settings()}),
        "tiles, 2,000 x 1,000": (large, labels[:20], large, {"features": tiled}),
    }
    print_row("method", "training images", "seconds to train", "images a second")
    for name, (images, training_labels, test_images, options) in jobs.items():
        started = time.perf_counter()
        model = fit(images, training_labels, **options)
        print_row(
            name, len(images), time.perf_counter() - started, measure_throughput(model, test_images)
        )


def time_many_classes():
    """A class is six parts of one photograph. Ballast leaves the card only 16 GB free."""
    photos = [load_image(path, 400).pixels for path in list_images()[:1000]]
    corners = [(top, left) for top in (0, 100) for left in (0, 50, 100)]
    images = [item[:, y : y + 100, x : x + 100] for item in photos for y, x in corners]
    labels, peak = [index // len(corners) for index in range(len(images))], ""
    if not REHEARSAL:
        torch.cuda.empty_cache()
        spare = max(0, torch.cuda.mem_get_info()[0] - CARD_BYTES)
        _ballast = torch.empty(spare, dtype=torch.uint8, device=DEVICE)
        torch.cuda.reset_peak_memory_stats()
    features = salnet.SiftSettings(words=32) if REHEARSAL else "sift"
    elapsed = measure_seconds(lambda: fit(images, labels, features=features))
    if not REHEARSAL:
        peak = (torch.cuda.max_memory_allocated() - spare) / 1e9
    print_row("SIFT, search included", "images", "seconds", "torch's peak GB")
    print_row(f"{len(photos)} classes", len(images), elapsed, peak)


PARTS = {
    "tests": run_tests,
    "histograms": time_histograms,
    "from_files": time_files,
    "one_image": time_one_image,
    "launches": count_launches,
    "whole_job": time_whole_job,
    "methods": time_methods,
    "many_classes": time_many_classes,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--rehearse", action="store_true")
arguments = parser.parse_args()
REHEARSAL, DEVICE = arguments.rehearse, "cpu" if arguments.rehearse else "cuda"
NETWORK = "test_vit" if REHEARSAL else salnet.BackboneSettings().name
DATA = ["dataset=scene15", *["dataset.train_per_class=3", "dataset.test_per_class=1"] * REHEARSAL]
if unknown_parts := set(arguments.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown_parts)}")
if not REHEARSAL and not torch.cuda.is_available():
    raise SystemExit("There is no GPU here. --rehearse runs on the CPU.")

print("A rehearsal" if REHEARSAL else torch.cuda.get_device_name(), flush=True)
failed = []
with tempfile.TemporaryDirectory() as SCRATCH:
    for name in arguments.parts or PARTS:
        try:
            print(f"{name} took {measure_seconds(PARTS[name]):.0f} s\n", flush=True)
        except (Exception, SystemExit):  # time on a card is too scarce to lose the other parts
            traceback.print_exc()
            failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
