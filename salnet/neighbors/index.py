"""Nearest-neighbour search over int8 vectors, with faiss."""

import threading
from typing import Any

import torch
from torch import Tensor

from salnet.neighbors.faiss_process import open_faiss, select_faiss_gpu
from salnet.neighbors.kmeans import run_kmeans
from salnet.neighbors.memory_bank import find_nearest

_MAX_NEIGHBORS = 2048  # faiss's limit on a GPU
_MIN_INVERTED_SIZE = 20_000  # vectors, below which a flat index is as fast
_VECTORS_PER_LIST, _SAMPLES_PER_LIST, _MAX_LISTS = 200, 30, 4096


def build_inverted_lists(vectors: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Return `centroids` [lists, F], new if there is one, and the list [n] of `vectors` [n, F]."""
    if len(centroids) == 1 and len(vectors) >= _MIN_INVERTED_SIZE:
        count = min(len(vectors) // _VECTORS_PER_LIST, _MAX_LISTS)
        order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
        sample = vectors[order[: _SAMPLES_PER_LIST * count]]
        centroids = run_kmeans(sample, count, 0, vectors.device).to(vectors.device)
    assignments = [find_nearest(block.float(), centroids) for block in vectors.split(1 << 15)]
    return centroids, torch.cat(assignments).to(torch.int16)


class Index:
    """Searches int8 `vectors` [n, F] in `probe_count` of their inverted lists, or all on a GPU."""

    def __init__(self, vectors: Tensor, centroids: Tensor, lists: Tensor, probe_count: int) -> None:
        self._vectors, self._lists, self._probe_count = vectors, (centroids, lists), probe_count
        self._backend: Any = None
        self._lock = threading.Lock()

    def search(self, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return squared distances and indices [n, <= count], nearest first. -1 is no neighbour."""
        thread_count = torch.get_num_threads()
        with self._lock:
            if self._backend is None or not self._backend.is_alive:  # Ctrl-C ends a worker
                backend, gpu = open_faiss(), select_faiss_gpu(self._vectors.device)
                arrays = [item.numpy(force=True) for item in (self._vectors, *self._lists)]
                backend.call(thread_count, "build_index", *arrays, self._probe_count, gpu)
                self._backend = backend
        count = min(count, len(self._vectors), _MAX_NEIGHBORS)
        result = self._backend.call(thread_count, "search", queries.numpy(force=True), count)
        distances, indices = [torch.from_numpy(array).to(queries.device) for array in result]
        return distances, indices
