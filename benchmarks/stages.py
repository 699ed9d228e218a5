"""Each costly stage beside its peer, on the same threads. Name some stages to run only those."""

from common import CPU, fit_features, load_splits, measure_seconds, print_row, run_python

import sys
import tempfile
from itertools import product
from pathlib import Path

import faiss
import numpy as np
import peer
import torch
from kornia.feature import DenseSIFTDescriptor
from sklearn.svm import LinearSVC

import salnet
from salnet.data.dataset import build_targets
from salnet.data.images.loading import load_image
from salnet.features.dense.padded import PaddedBatch
from salnet.features.encoding import encode
from salnet.features.fixations.windows import pool_windows
from salnet.features.grayscale import to_grayscale
from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.solver import Solver
from salnet.methods.svm.store import CellStore, MemoryBudget
from salnet.utils.devices import parallel_map

(SPLIT,) = load_splits("dataset=scene15")
IMAGES = [load_image(sample.path, 400).pixels for sample in SPLIT.test[::25]]
GRAYSCALES = [to_grayscale(pixels).numpy() for pixels in IMAGES]


def time_per_item(function, items, mapper=parallel_map):
    """Milliseconds an item, after warming up."""
    list(mapper(function, items[:2]))
    return 1000 * measure_seconds(lambda: list(mapper(function, items)), 2) / len(items)


def time_encoding(extractor, images):
    return time_per_item(None, images, lambda _, items: encode(extractor, items))


def print_comparison(stage, rival, salnet_time, peer_time):
    print_row(stage, rival, salnet_time, peer_time, peer_time / salnet_time)


def sift():
    subset = SPLIT.train[::10]
    model = salnet.fit(
        [s.path for s in subset], [s.labels[0] for s in subset], "sift", device="cpu"
    )
    extractor, stage = model.extractor, "SIFT, images to scores"
    salnet_time = time_per_item(None, IMAGES, lambda _, items: model(items))
    words = extractor.words.numpy()
    # The peer is timed on plain SIFT, which spares it the square roots, and stops at histograms.
    shared = words[:1000]  # as many as cross-validate about as well when every scale has them all
    peer_time = time_per_item(peer.Histograms(shared, root=False), GRAYSCALES, peer.map_in_threads)
    print_comparison(stage, "VLFeat + NumPy", salnet_time, peer_time)
    in_parts = peer.Histograms(words, False, 2 * extractor.word_spans.numpy())
    peer_time = time_per_item(in_parts, GRAYSCALES, peer.map_in_threads)
    print_comparison(
        stage, "VLFeat + NumPy, dividing the words between scales too", salnet_time, peer_time
    )
    if "--quick" in sys.argv:
        return

    modules = [DenseSIFTDescriptor(spatial_bin_size=b, stride=4, padding=0) for b in peer.BIN_SIZES]
    index = faiss.IndexFlatL2(128)
    index.add(shared)

    @torch.no_grad()
    def kornia_and_faiss(grayscale):
        maps = [
            module(torch.from_numpy(grayscale)[None, None])[0].flatten(1).T for module in modules
        ]
        return index.search(torch.cat(maps).numpy(), 1)

    peer_time = min(
        time_per_item(kornia_and_faiss, GRAYSCALES[:8], mapper)
        for mapper in (map, peer.map_in_threads)
    )
    print_comparison(stage, "kornia + faiss", salnet_time, peer_time)
    # Two images at once take the plain float32 path.
    same = [
        extractor.compute_words(PaddedBatch.from_batch(pixels[None]))[0]
        == extractor.compute_words(PaddedBatch.from_batch(pixels.expand(2, -1, -1, -1)))[0]
        for pixels in IMAGES[::10]
    ]
    print(f"Words equal to exact assignment: {torch.cat(same).float().mean():.2%}")


def fisher():
    extractor = fit_features(SPLIT, "features=fisher").extractor
    mixture = extractor.mixture
    learned = (extractor.centre, extractor.axes, mixture.means, mixture.variances, mixture.weights)
    arrays = [np.ascontiguousarray(tensor) for tensor in learned]
    peer_time = time_per_item(
        lambda grayscale: peer.compute_fisher_vector(grayscale, *arrays),
        GRAYSCALES[::5],
        peer.map_in_threads,
    )
    print_comparison(
        "image to Fisher vectors", "VLFeat", time_encoding(extractor, IMAGES[::5]), peer_time
    )


def svm():
    cells = torch.cat(
        [
            image["3"].features.float()
            for image in fit_features(SPLIT).get_cells(SPLIT.train, "Cells")
        ]
    )
    targets, flat, C = build_targets(SPLIT.train, 15), cells.flatten(1).double(), 0.25

    def objective(weight, bias):
        slack = (1 - targets * (flat @ weight.double().flatten(1).T + bias)).relu()
        return float(0.5 * weight.square().sum() + C * slack.square().sum())

    results = []

    def solve():
        store = CellStore(cells.shape, False, MemoryBudget(cells.device), CPU.distributed).extend(
            cells
        )
        problem = Problem(store, targets, targets.abs())
        results.append(Solver(salnet.SolverSettings()).solve_linear(problem, Hyperparameters(C)))

    def liblinear():
        """Classes are shared between the threads, and tol is as loose as it can usefully be."""
        fits = peer.map_in_threads(
            lambda y: LinearSVC(C=C, tol=0.1).fit(flat.numpy(), y), targets.T.numpy()
        )
        weight, bias = (
            torch.tensor(np.concatenate([getattr(f, a) for f in fits]))
            for a in ("coef_", "intercept_")
        )
        results.append(Solution(weight, None, bias))

    print_comparison(
        "uniform SVM, level 3",
        "LinearSVC",
        1000 * measure_seconds(solve),
        1000 * measure_seconds(liblinear),
    )
    print(
        "Objectives, salnet's and then the peer's:",
        *(f"{objective(s.weight, s.bias):.2f}" for s in results),
    )


def ica():
    extractor = fit_features(SPLIT, "features=ica").extractor
    corners = torch.randint(28, (100, 2))

    def fixations(pixels):
        return pool_windows(
            extractor.compute_feature_maps(pixels[None]).values, corners[None], 36, (1, 2, 4)
        )

    def direct(pixels):
        image = torch.nn.functional.pad(
            extractor.preprocess_images(pixels[None])[0] - extractor.channel_means,
            [7] * 4,
            "replicate",
        )
        a = torch.conv2d(image, extractor.filters, stride=2).abs().permute(1, 2, 0)
        u = (
            a / (a.square().mean(2, keepdim=True).sqrt() + 0.3) / extractor.sigma
        ) ** extractor.theta
        return pool_windows(
            torch.special.gammainc(1 / extractor.theta, u)[None], corners[None], 36, (1, 2, 4)
        ), u.sum(2)

    print_comparison(
        "ICA fixations",
        "conv2d + gammainc",
        time_per_item(fixations, IMAGES[:40]),
        time_per_item(direct, IMAGES[:40]),
    )


def head():
    cells = torch.randn(256, 256, 384) / 384**0.5

    def time_forward_backward(module, pool):
        inputs = [*module.parameters(), *[cells] * cells.requires_grad]
        return 1000 * measure_seconds(
            lambda: torch.autograd.grad(pool(module(cells)).sum(), inputs), 9
        )

    for lam, to_input in product((1e-5, 1e-3), (False, True)):
        cells.requires_grad_(to_input)
        module = salnet.SaliencyLatentSVM(256, 384, 20, lam, True, "simplex")
        module.weight.data.normal_(std=0.05)  # the scale of trained weights
        peer_time = time_forward_backward(torch.nn.Linear(384, 20), lambda scores: scores.amax(1))
        stage = f"head, forward and backward, lam = {lam:g}" + ", to its input" * to_input
        print_comparison(
            stage, "linear + max", time_forward_backward(module, torch.clone), peer_time
        )


def start_up():
    def best(*arguments):
        return 1000 * min(run_python(*arguments)[0] for _ in range(3))

    with tempfile.TemporaryDirectory() as directory:
        small = ["dataset.train_per_class=6", "dataset.test_per_class=1"]
        run_python("-m", "salnet", "train", "dataset=scene15", *small, f"output={directory}")
        predict = best("-m", "salnet", "predict", Path(directory), SPLIT.test[0].path)
    peer_time = best("-c", "import torch")
    print_comparison("salnet --help", "import torch", best("-m", "salnet", "--help"), peer_time)
    print_comparison("salnet predict, one image", "import torch", predict, peer_time)


print_row("stage", "peer", "salnet, ms", "peer, ms", "times as fast")
for stage in (sift, fisher, svm, ica, head, start_up):
    if stage.__name__ in sys.argv or len(sys.argv) == 1:
        stage()
