"""Scene-15 from JPEG files and a cold cache: salnet against VLFeat + NumPy + LinearSVC."""

from common import load_splits, print_row, run_training

import time

import faiss
import numpy as np
import peer
import torch
from sklearn.svm import LinearSVC

from salnet.data.dataset import build_targets
from salnet.report.metrics import compute_summary_metrics

# Each level's cells, its weight, and the C that salnet's cross-validation picks for it.
LEVELS = [(slice(0, 1), 0.25, 4), (slice(1, 5), 0.25, 1), (slice(5, 21), 0.5, 0.25)]


def sample(path):
    descriptors = np.concatenate(
        [item for item, _ in peer.compute_dense_sift(peer.read(path), root=True)]
    )
    return descriptors[np.random.default_rng(0).integers(len(descriptors), size=250)]


def run_peer(split):
    """As many samples and k-means steps as salnet takes."""
    paths = [s.path for s in split.train + split.test]
    clusters = faiss.Kmeans(128, 1000, niter=12)
    clusters.train(np.concatenate(peer.map_in_threads(sample, paths[:400])))
    histograms = peer.Histograms(clusters.centroids)
    cells = np.stack(peer.map_in_threads(lambda path: histograms(peer.read(path)), paths))
    labels = [s.labels[0] for s in split.train]

    def fit_level(level):
        item, weight, C = level
        features = cells[:, item].reshape(len(cells), -1)
        svm = LinearSVC(C=C, tol=1e-2).fit(features[: len(labels)], labels)
        return weight * svm.decision_function(features[len(labels) :])

    return torch.from_numpy(sum(peer.map_in_threads(fit_level, LEVELS[::-1])))


(split,) = load_splits("dataset=scene15")
started = time.perf_counter()
scores = run_peer(split)
elapsed = time.perf_counter() - started
figures = compute_summary_metrics(scores, build_targets(split.test, 15))
print_row("job", "seconds", "times the peer's speed", "mAP", "accuracy", "peak GB")
print_row(
    "peer, without its start-up", elapsed, "", 100 * figures["map"], 100 * figures["accuracy"], ""
)
FIXED_SETTINGS = ["model.C=1", "model.lam=4", "model.gamma=100", "model.symmetric=true"]
for name, overrides in (("salnet, settings given", FIXED_SETTINGS), ("salnet, default search", [])):
    item = run_training("dataset=scene15", *overrides, cold=True)
    print_row(
        name,
        item["wall"],
        elapsed / item["wall"],
        100 * item["map"],
        100 * item["accuracy"],
        item["memory"],
    )
