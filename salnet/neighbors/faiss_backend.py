"""faiss calls on NumPy arrays. As a script it is the worker, so it must never import torch."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import faiss
import numpy as np

type Array = np.ndarray
_KMEANS_OPTIONS = {"niter": 12, "min_points_per_centroid": 1, "max_points_per_centroid": 1 << 16}
_BLOCK_ROWS = 1 << 15


class FaissBackend:
    """k-means and one index. A `gpu` argument is a CUDA device index, or None for the CPU."""

    is_alive = True

    def call(self, thread_count: int, method: str, *arguments: object) -> Any:
        """Run `method` on `thread_count` threads, and then restore the host's count."""
        previous_count = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(thread_count)
        try:
            return getattr(self, method)(*arguments)
        finally:
            faiss.omp_set_num_threads(previous_count)

    def run_kmeans(
        self, points: Array, count: int, seed: int, spherical: bool, gpu: int | None
    ) -> Array | None:
        """Return the centroids [count, F] of `points` [n, F]."""
        model = faiss.Kmeans(
            points.shape[1], count, seed=seed, spherical=spherical, **_KMEANS_OPTIONS
        )
        model.index = _move_index(model.index, gpu)  # Kmeans(gpu=1) always takes device 0
        model.train(points)
        return model.centroids

    def build_index(
        self, vectors: Array, centroids: Array, lists: Array, probe_count: int, gpu: int | None
    ) -> None:
        """Index int8 `vectors` [n, F] in the `lists` [n] of `centroids`. One list is flat."""
        self.index: Any = _move_index(faiss.IndexFlatL2(vectors.shape[1]), gpu)
        if gpu is not None or len(centroids) == 1:
            self.index.add(vectors)
            return
        self.index.add(centroids)
        codec = faiss.ScalarQuantizer.QT_8bit_direct_signed
        self.index = faiss.IndexIVFScalarQuantizer(
            self.index, vectors.shape[1], len(centroids), codec, faiss.METRIC_L2, False
        )
        self.index.is_trained, self.index.nprobe = True, probe_count
        for start in range(0, len(vectors), _BLOCK_ROWS):
            block = vectors[start : start + _BLOCK_ROWS].astype(np.float32)
            list_ids = lists[start : start + _BLOCK_ROWS].astype(np.int64)
            self.index.add_core(len(block), faiss.swig_ptr(block), None, faiss.swig_ptr(list_ids))

    def search(self, queries: Array, count: int) -> Any:
        """Return squared distances and indices, both [n, count], for `queries` [n, F]."""
        return self.index.search(queries, count)


_get_gpu_resources = cache(lambda: faiss.StandardGpuResources())  # each takes up to 1.5 GiB


def _move_index(index: faiss.Index, gpu: int | None) -> faiss.Index:
    return index if gpu is None else faiss.index_cpu_to_gpu(_get_gpu_resources(), gpu, index)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    backend, replies = FaissBackend(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # faiss may print
    with suppress(EOFError, BrokenPipeError):  # the parent has exited
        while request := pickle.load(sys.stdin.buffer):
            try:
                reply = backend.call(*request)
            except Exception as error:
                reply = error
            pickle.dump(reply, replies)
            replies.flush()
