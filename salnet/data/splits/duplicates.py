"""Detection of re-encoded and resized duplicates."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import combinations

import numpy as np
import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor

from salnet.data.fingerprints import THUMBNAIL_SIDE, Fingerprint, fit_pixel_scale
from salnet.data.images.conversion import Uint8Converter
from salnet.data.images.loading import Source, get_source_path, open_source
from salnet.utils.imports import isolate_imports

_PROJECTION_COUNT = 44
_INDEXED_DIMENSIONS = 12  # a k-d tree is fast in few dimensions
_NEIGHBOR_COUNT = 12
_MIN_FRAME_NEIGHBORS = 4  # so many similar images indicate a fixed camera
_MAX_MISMATCHES = 4  # pixel comparisons an image, so that the cost is linear
_COMPARISON_SIDE = 768
_TILE_SIDE = 8

type Pair = tuple[int, int]


def group_duplicates(fingerprints: Sequence[Fingerprint], sources: Sequence[Source]) -> list[str]:
    """Return, for each image, the least digest among its duplicates and the crops of its file.

    `sources` are the same images as `fingerprints`. Similar ones are decoded again to compare.
    """
    with isolate_imports():
        from scipy.cluster.hierarchy import DisjointSet

    rows = {item.digest: row for row, item in enumerate(fingerprints)}
    digests, pixel_scale = sorted(rows), fit_pixel_scale(fingerprints)
    unique_sources = [sources[rows[digest]] for digest in digests]

    @lru_cache(128)
    def load_pixels(index: int) -> Image.Image:
        with open_source(unique_sources[index]) as raster:
            height, width = (min(length, _COMPARISON_SIDE) for length in raster.size)
            return Uint8Converter(raster, pixel_scale).resize(height, width)

    components, digests_by_file, mismatches = DisjointSet(digests), dict[str, str](), Counter[int]()
    for item in fingerprints:
        components.merge(item.digest, digests_by_file.setdefault(item.file_digest, item.digest))
    unique = [fingerprints[rows[digest]] for digest in digests]
    for i, j in _list_candidates(unique, unique_sources, load_pixels):
        if mismatches[i] < _MAX_MISMATCHES and not components.connected(digests[i], digests[j]):
            if _are_duplicates(load_pixels(i), load_pixels(j)):
                components.merge(digests[i], digests[j])
            else:
                mismatches[i] += 1
    names = {components[digest]: digest for digest in reversed(digests)}
    return [names[components[item.digest]] for item in fingerprints]


def compute_signatures(fingerprints: Sequence[Fingerprint]) -> Tensor:
    """Return uint8 [N, 100] for `match_signatures`. No image can be reconstructed from it."""
    ordered = sorted(fingerprints, key=lambda item: item.digest)
    digests = np.frombuffer(bytes.fromhex("".join(item.digest[:16] for item in ordered)), np.uint8)
    embeddings = _embed_images(ordered).astype("<f2").view(np.uint8)
    return torch.from_numpy(np.hstack([digests.reshape(-1, 8), embeddings]))


def match_signatures(signatures: Tensor, fingerprints: Sequence[Fingerprint]) -> list[bool]:
    """Return whether each of `fingerprints` is, or duplicates, an image in `signatures` [N, 100].

    An image that resembles many, as under a fixed camera, matches only if its pixels are equal.
    """
    if not len(signatures) or not fingerprints:
        return [False] * len(fingerprints)
    rows = signatures.cpu().numpy()
    digests = {row[:8].tobytes().hex() for row in rows}
    stored, queries = rows[:, 8:].copy().view("<f2").astype(np.float32), _embed_images(fingerprints)
    neighbors, distances = _search_neighbors(stored, queries)
    side_length = np.minimum(stored[neighbors[:, 0], -1], queries[:, -1])
    contrast = np.linalg.norm(queries[:, 1:-1], axis=1)
    radius = np.minimum(0.12 * contrast, 0.4 + 2 * contrast / side_length)
    is_match = (distances[:, 0] < radius) & (distances[:, _MIN_FRAME_NEIGHBORS - 1] > 3 * radius)
    return [item.digest[:16] in digests or bool(is_match[i]) for i, item in enumerate(fingerprints)]


def _list_candidates(
    fingerprints: list[Fingerprint], sources: list[Source], load: Callable[[int], Image.Image]
) -> list[Pair]:
    """Return the pairs of indices whose pixels must be compared.

    Pixels cannot tell sensor noise from compression noise. But a camera writes all its frames in
    one size and encoding, whereas a duplicate changes either. So many similar images in one format
    are distinct frames, and each can duplicate only its mutual nearest neighbour in another format.
    """
    pairs = _find_similar_pairs(fingerprints)
    formats = {i: (fingerprints[i].size, _read_encoding(sources[i])) for i in set().union(*pairs)}
    neighbor_counts = Counter(first for first, second in pairs if formats[first] == formats[second])
    frames = {index for index, count in neighbor_counts.items() if count >= _MIN_FRAME_NEIGHBORS}
    camera_images = set().union(*(pair for pair in pairs if not frames.isdisjoint(pair)))
    candidates = [pair for pair in pairs if not camera_images.issuperset(pair)]
    indices_by_format = defaultdict(list)
    for index in sorted(camera_images):
        indices_by_format[formats[index]].append(index)
    load_vector = cache(lambda i: np.array(load(i).convert("F").resize((64, 64))).ravel())
    for first, second in combinations(indices_by_format.values(), 2):
        if not frames.isdisjoint(first + second):
            vectors = (np.stack(list(map(load_vector, indices))) for indices in (first, second))
            candidates += [(first[i], second[j]) for i, j in _match_mutual_neighbors(*vectors)]
    return candidates


def _find_similar_pairs(fingerprints: list[Fingerprint]) -> list[Pair]:
    """Return the pairs of indices whose thumbnails agree, with each image's nearest first."""
    if len(fingerprints) < 2:
        return []
    thumbnails, embeddings = _stack_thumbnails(fingerprints), _embed_images(fingerprints)
    neighbors, distances = _search_neighbors(embeddings, embeddings)
    contrast = np.linalg.norm(embeddings[:, 1:-1], axis=1, keepdims=True)
    # Resampling moves edges by a fraction of a pixel, which matters more in a small image.
    blur = 5 / np.minimum(embeddings[neighbors, -1], embeddings[:, -1:])
    is_near = distances < np.minimum(0.5 * contrast, 1.3 + blur * contrast)
    pairs = []
    for index, rank in np.argwhere(is_near).tolist():
        neighbor = int(neighbors[index, rank])
        max_error = abs(thumbnails[neighbor].astype(np.int16) - thumbnails[index]).max()
        if neighbor != index and max_error <= 6 + 3 * blur[index, rank] * np.ptp(thumbnails[index]):
            pairs.append((index, neighbor))
    return pairs


def _match_mutual_neighbors(first: np.ndarray, second: np.ndarray) -> list[Pair]:
    with isolate_imports():
        from sklearn.metrics import pairwise_distances_argmin

    forward = pairwise_distances_argmin(first, second)
    backward = pairwise_distances_argmin(second, first)
    return [(i, j) for i, j in enumerate(forward) if backward[j] == i]


def _read_encoding(source: Source) -> Hashable:
    """Return a JPEG's quantization tables, or else the file's suffix."""
    path = get_source_path(source)
    with suppress(OSError, SyntaxError):  # Pillow's error for another format
        if path:
            with JpegImagePlugin.JpegImageFile(path) as image:
                return str(image.quantization)
    return path.suffix if path else str(getattr(source, "quantization", ""))


def _stack_thumbnails(fingerprints: Iterable[Fingerprint]) -> np.ndarray:
    content = b"".join(item.thumbnail for item in fingerprints)
    return np.frombuffer(content, np.uint8).reshape(-1, THUMBNAIL_SIDE**2)


def _embed_images(fingerprints: Sequence[Fingerprint]) -> np.ndarray:
    """Return [N, 46]: brightness, random projections of the halved thumbnail, and side length.

    Distances approximate the thumbnails' RMS difference. Model files store these rows, so the
    projections come from a fixed hash.
    """
    side_length = THUMBNAIL_SIDE // 2
    blocks = _stack_thumbnails(fingerprints).reshape(-1, side_length, 2, side_length, 2)
    pixels = blocks.mean((2, 4), np.float32).reshape(len(blocks), -1)
    mean, sign_count = pixels.mean(1, keepdims=True), side_length**2 * _PROJECTION_COUNT
    bits = np.frombuffer(hashlib.shake_128(b"salnet").digest(sign_count), np.uint8) % 2
    signs = 2 * bits.reshape(-1, _PROJECTION_COUNT).astype(np.float32) - 1
    side_lengths = np.sqrt(np.prod([item.size for item in fingerprints], 1), dtype=np.float32)
    return np.column_stack([mean / 2, (pixels - mean) @ signs / sign_count**0.5, side_lengths])


def _search_neighbors(stored: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest rows of `stored`, and their distances, infinite if large."""
    with isolate_imports():
        from scipy.spatial import KDTree

    tree, keys = KDTree(stored[:, :_INDEXED_DIMENSIONS]), queries[:, :_INDEXED_DIMENSIONS]
    distances, indices = tree.query(keys, _NEIGHBOR_COUNT, eps=1, distance_upper_bound=4)
    indices %= len(stored)  # the tree marks a missing neighbour with len(stored)
    hits = np.nonzero(np.isfinite(distances))
    distances[hits] = np.linalg.norm(stored[indices[hits], :-1] - queries[hits[0], :-1], axis=1)
    order = distances.argsort(axis=1, kind="stable")
    return np.take_along_axis(indices, order, 1), np.take_along_axis(distances, order, 1)


def _are_duplicates(first: Image.Image, second: Image.Image) -> bool:
    """Return whether compression and resampling explain the difference in every tile."""
    # Halving the smaller image removes most of the resampling filter's effect.
    width, height = np.maximum(_TILE_SIDE, np.minimum(first.size, second.size) // 2).tolist()
    tiles = np.stack([_split_tiles(image, width, height) for image in (first, second)])
    luma, difference = tiles[:, 0], tiles[0] - tiles[1]
    contrast = np.ptp(luma, axis=(2, 3)).max(0)
    if (abs(difference[0]).max((1, 2)) > 8 + 0.3 * contrast).any():
        return False  # a defect, or a displacement
    if (abs(difference.mean((2, 3))) > np.array([[5], [12], [12]]) + 0.1 * contrast).any():
        return False  # a stain, or another colour
    # Two exposures have independent noise. Row and column means hold shading and straight edges.
    noise = luma - luma.mean(2, keepdims=True)
    noise -= noise.mean(3, keepdims=True)
    variance, covariance = noise.var((2, 3)).min(0), (noise[0] * noise[1]).mean((1, 2))
    is_independent = (covariance < 0.5 * variance)[variance > 0.3]
    return bool(is_independent.sum() <= 0.45 * len(is_independent))


def _split_tiles(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Return YCbCr tiles [3, T, 8, 8] of `image`, resized to about `width` x `height`."""
    columns, rows = width // _TILE_SIDE, height // _TILE_SIDE
    image = image.resize((columns * _TILE_SIDE, rows * _TILE_SIDE), Image.Resampling.BILINEAR)
    values = np.asarray(image.convert("YCbCr"), np.float32)
    tiles = values.reshape(rows, _TILE_SIDE, columns, _TILE_SIDE, 3).transpose(4, 0, 2, 1, 3)
    return tiles.reshape(3, -1, _TILE_SIDE, _TILE_SIDE)
