"""The linear SVM in the span of the training images, where features far outnumber images."""

import math

import torch
from torch import Tensor

from salnet.methods.svm.objective import Mirror, Solution
from salnet.methods.svm.store import CellStore

_MAX_IMAGES = 6000  # whose Gram matrix takes 144 MB
_SLICE_WIDTH = 2048  # features in one product; the products are summed in float32
_RIDGE = {torch.float32: 1e-5, torch.bfloat16: 2e-3}  # covers rounding, and duplicate images


class GramBasis:
    """An orthonormal basis of the centred images in `store`. The SVM must have a bias."""

    def __init__(self, store: CellStore, mirror: Mirror | None) -> None:
        self._store, self._mirror = store, mirror
        # Images split into even and odd parts under the mirror. Symmetric weights see the first.
        grams = torch.zeros(2 if mirror else 1, *[store.image_count] * 2, device=store.device)
        indices = torch.arange(store.cell_count)
        mirrored_indices = indices.view(math.isqrt(len(indices)), -1).flip(1) if mirror else indices
        for index, mirrored_index in enumerate(mirrored_indices.flatten().tolist()):
            if index <= mirrored_index:  # the mirrored cell's parts have the same products
                parts = self._gather_parts(index, mirrored_index).unbind(1)
                for gram, part in zip(grams, parts, strict=True):
                    self._accumulate_gram(gram, part, 1 + (index < mirrored_index))
        store.distributed.all_reduce_(grams).cumsum_(0)
        factors = [_compute_cholesky(gram, _RIDGE[store.dtype]) for gram in grams]
        self._factors = {True: factors[0], False: factors[-1]}  # by `symmetric`

    @staticmethod
    def is_worthwhile(store: CellStore) -> bool:
        """Return whether the basis has at most half the dimensions of the weights of `store`."""
        limit = min(_MAX_IMAGES, store.cell_count * store.feature_count // 2)
        return not store.shared and store.image_count <= limit

    def build_store(self, symmetric: bool) -> CellStore:
        """Return the images' coordinates, as one cell each."""
        coordinates = self._store.distributed.shard(self._factors[symmetric][:, None].unbind())
        return self._store.create_reduced(1, self._store.image_count).extend(coordinates)

    def expand(self, solution: Solution, symmetric: bool) -> Solution:
        """Convert a `solution` on `build_store(symmetric)` to one on the cells."""
        store, factor, coordinates = self._store, self._factors[symmetric], solution.weight[:, 0]
        dual = torch.linalg.solve_triangular(factor, coordinates, upper=False, left=False)
        dual = (dual - dual.mean(1, keepdim=True)).to(store.dtype)
        weight = factor.new_empty(len(dual), store.cell_count, store.feature_count)
        for index in range(store.cell_count):
            total = torch.zeros_like(weight[:, index], dtype=torch.float64)
            for rows, cells, _ in store.read_chunks(slice(index, index + 1)):
                total += dual[:, rows] @ cells[:, 0]
            weight[:, index] = store.distributed.all_reduce_(total)
        if symmetric and self._mirror:
            weight.lerp_(self._mirror(weight), 0.5)
        bias = solution.bias - weight.flatten(1) @ store.moments[0].flatten()
        return Solution(weight, weight.new_ones(weight.shape[:2]), bias)

    def _gather_parts(self, index: int, mirrored_index: int) -> Tensor:
        """Return one cell of all the images [N, 1, F], or its even and odd parts [N, 2, F]."""
        store, mirror = self._store, self._mirror
        shape = store.image_count, 2 if mirror else 1, store.feature_count
        parts = torch.zeros(shape, dtype=store.dtype, device=store.device)
        for rows, cells, _ in store.read_chunks([index, mirrored_index]):
            parts[rows, 0] = cells[:, 0]
            if mirror:
                parts[rows, 0].lerp_(mirror(cells[:, 1:])[:, 0], 0.5)
                parts[rows, 1] = cells[:, 0] - parts[rows, 0]
        return store.distributed.all_reduce_(parts)

    def _accumulate_gram(self, gram: Tensor, vectors: Tensor, multiplicity: int) -> None:
        """Add this rank's rows of the lower triangle of the products of `vectors` [N, F]."""
        distributed, size = self._store.distributed, 256 if gram.is_cpu else 4096
        for piece in vectors.split(_SLICE_WIDTH, 1):
            piece = (piece - piece.mean(0, dtype=torch.float32)).to(piece.dtype).contiguous()
            for start in range(0, len(gram), size)[distributed.rank :: distributed.world_size]:
                products = piece[start : start + size] @ piece[: start + size].T
                gram[start : start + size, : start + size].add_(products, alpha=multiplicity)


def _compute_cholesky(gram: Tensor, min_ridge: float) -> Tensor:
    ridge = min_ridge * gram.diagonal().mean().clamp(min=1e-6)
    while True:
        gram.diagonal().add_(ridge)
        factor: Tensor
        factor, error = torch.linalg.cholesky_ex(gram)
        if not error:
            return factor
        ridge *= 3
