"""The fastest peer: VLFeat's dense SIFT (Debian's libvlfeat-dev), NumPy and scikit-learn.

Each piece has its best settings: the flat window, filters reused between images of one size,
blocks that fit the cache, and one image a thread.
"""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

BIN_SIZES, STEP = (2, 3, 4, 5, 6, 8, 10), 4
THREADS = torch.get_num_threads()
POINTER, SIZE = ctypes.c_void_p, ctypes.c_uint64


class Filter(ctypes.Structure):
    """The start of VlDsiftFilter, whose accessors are inline and so not in the library."""

    _fields_ = (
        ("geometry", ctypes.c_int * 13),
        ("flat_window", ctypes.c_int),
        ("window_size", ctypes.c_double),
        ("count", ctypes.c_int),
        ("length", ctypes.c_int),
        ("frames", ctypes.POINTER(ctypes.c_double)),
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


vl = ctypes.CDLL("libvl.so.1")
vl.vl_dsift_new_basic.restype = ctypes.POINTER(Filter)
vl.vl_dsift_process.argtypes = (ctypes.POINTER(Filter), POINTER)
vl.vl_fisher_encode.argtypes = (
    POINTER,
    ctypes.c_uint32,
    POINTER,
    SIZE,
    SIZE,
    POINTER,
    POINTER,
    POINTER,
    SIZE,
    ctypes.c_int,
)
_own = threading.local()


def map_in_threads(function, items):
    def limited():
        threadpool_limits(1, "openmp")

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(THREADS, initializer=limited) as pool:
        return list(pool.map(function, items))


def read(path):
    return np.asarray(Image.open(path).convert("L"), np.float32) / 255


def compute_dense_sift(grayscale, root=False):
    """Each scale's descriptors [D, 128] and their y and x as fractions [D, 2]."""
    if getattr(_own, "shape", None) != grayscale.shape:
        for old in getattr(_own, "filters", ()):
            vl.vl_dsift_delete(old)
        _own.shape = grayscale.shape
        _own.filters = [
            vl.vl_dsift_new_basic(*grayscale.shape[::-1], STEP, size) for size in BIN_SIZES
        ]
    for pointer in _own.filters:
        pointer.contents.flat_window = 1
        vl.vl_dsift_process(pointer, grayscale.ctypes.data)
        results = pointer.contents
        descriptors = np.ctypeslib.as_array(results.descriptors, (results.count, 128))
        positions = (
            np.ctypeslib.as_array(results.frames, (results.count, 4))[:, 1::-1] / grayscale.shape
        )
        if root:
            descriptors /= descriptors @ np.ones((128, 1), np.float32) + 1e-9
            np.sqrt(descriptors, out=descriptors)
        yield descriptors, positions


class Histograms:
    """Overlapping levels 1 to 3, counted once in the tiles that the cells' edges make.

    `parts` gives each scale the first of its words, and the one past its last.
    """

    def __init__(self, words, root=True, parts=None):
        self.size, self.root = len(words), root
        parts = [(0, len(words))] * len(BIN_SIZES) if parts is None else parts
        self.parts = [(a, words[a:b].T.copy(), -0.5 * (words[a:b] ** 2).sum(1)) for a, b in parts]
        sides = {n: min(1, 1.5 / n) for n in (1, 2, 4)}
        spans = [
            np.linspace(0, 1 - side_length, n)[:, None] + [0, side_length]
            for n, side_length in sides.items()
        ]
        self.edges = np.unique(np.concatenate(spans).round(9))
        middles = (self.edges[1:] + self.edges[:-1]) / 2
        strips = [(s[:, :1] < middles) & (middles < s[:, 1:]) for s in spans]
        self.covers = np.concatenate([np.kron(s, s) for s in strips]).astype(np.float32)

    def __call__(self, grayscale):
        size, bins = self.size, []
        scales = zip(compute_dense_sift(grayscale, self.root), self.parts, strict=True)
        for (descriptors, positions), (first, columns, bias) in scales:
            scores = np.empty((256, len(bias)), np.float32)
            words = np.empty(len(descriptors), np.int64)
            for start in range(0, len(words), len(scores)):
                block = descriptors[start : start + len(scores)]
                out = np.matmul(block, columns, out=scores[: len(block)])
                out += bias
                out.argmax(1, out=words[start : start + len(block)])
            y, x = np.searchsorted(self.edges[1:-1], positions, "right").T
            bins.append((y * (len(self.edges) - 1) + x) * size + first + words)
        counts = np.bincount(np.concatenate(bins), minlength=self.covers.shape[1] * size)
        cells = self.covers @ counts.reshape(-1, size).astype(np.float32)
        return np.sqrt(cells / cells.sum(1, keepdims=True).clip(1))


def compute_fisher_vector(grayscale, centre, axes, means, variances, weights):
    """One vector for the whole image, which is less work than a pyramid of them."""
    scales = [
        np.hstack([(d - centre) @ axes, (p - 0.5) * 12**0.5], dtype=np.float32)
        for d, p in compute_dense_sift(grayscale, True)
    ]
    points, vector = np.concatenate(scales), np.empty(2 * means.size, np.float32)
    as_float, improved = 1, 3
    mixture = (means.ctypes.data, *means.shape[::-1], variances.ctypes.data, weights.ctypes.data)
    vl.vl_fisher_encode(
        vector.ctypes.data, as_float, *mixture, points.ctypes.data, len(points), improved
    )
    return vector
