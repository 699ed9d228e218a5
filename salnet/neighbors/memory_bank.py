"""A coreset of normal cells, and the distance from new cells to it."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor

from salnet.kernels.linear import compute_linear_argmin, multiply_quantized
from salnet.neighbors.faiss_process import USE_WORKER
from salnet.utils.imports import isolate_imports

_MAX_PENDING_POINTS = 30_000  # accumulated beyond the capacity before subsampling again
_CORESET_DIMENSIONS = 128
_SELECTED_PER_STEP, _CANDIDATES_PER_STEP = 64, 256
_gpu_lock = threading.Lock()  # faiss's GPU resources are not thread-safe


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """Projected normal cells. Immutable, and free to construct from a module's buffers.

    Attributes:
        projection: [F, d], from cells to points.
        points: [m, d].
        groups: [m], the group of each point's image. Only `exclude_group` needs it.
    """

    projection: Tensor
    points: Tensor
    groups: Tensor | None = None

    @classmethod
    def from_random_projection(
        cls, feature_count: int, dimensions: int, device: torch.device | None = None
    ) -> Self:
        """Return an empty bank with d = min(`feature_count`, `dimensions`)."""
        projection = _build_random_projection(feature_count, dimensions).to(device)
        return cls(projection, projection.new_zeros(0, projection.shape[1]))

    def project(self, cells: Tensor) -> Tensor:
        """Map `cells` [..., F] to points [..., d]."""
        return multiply_quantized(cells, self.projection)

    def add(self, batches: Iterable[tuple[Tensor, Tensor]], capacity: int) -> Self:
        """Return a bank with a coreset of the stored and the new points, in bounded memory.

        Args:
            batches: points [n, d] from `project` and their groups, [n] or scalar, on any device.
            capacity: the maximum number of points to keep.

        Returns:
            A new bank. Stored points that had no group have group -1.
        """
        device = self.points.device
        no_groups = torch.full((len(self.points),), -1, device=device)
        points, groups = [self.points], [no_groups if self.groups is None else self.groups]
        for batch_points, batch_groups in batches:
            points.append(batch_points.to(device))
            groups.append(batch_groups.to(device).expand(len(batch_points)))
            if sum(map(len, points)) > capacity + _MAX_PENDING_POINTS:
                kept_points, kept_groups = _subsample_coreset(points, groups, capacity)
                points, groups = [kept_points], [kept_groups]
        return type(self)(self.projection, *_subsample_coreset(points, groups, capacity))

    def compute_distances(self, cells: Tensor, exclude_group: int | None = None) -> Tensor:
        """Return the distance from each cell to the nearest stored point.

        Args:
            cells: [..., F], not yet projected. Gradients flow to them.
            exclude_group: the query's group, whose points are ignored. If it has all the
                points, every distance is finite but far above any real one.

        Returns:
            Euclidean distances [...].
        """
        queries = self.project(cells)
        if exclude_group is None:
            return compute_nearest_distances(queries, self.points)
        assert self.groups is not None
        other_points = self.points[self.groups != exclude_group]
        if len(other_points):
            return compute_nearest_distances(queries, other_points)
        penalty = 100 * self.points.square().sum(1).mean().sqrt()
        return compute_nearest_distances(queries, self.points) + penalty


def compute_nearest_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return the differentiable distance [...] from `queries` [..., d] to `points` [m, d]."""
    indices = find_nearest(queries.detach().flatten(0, -2), points.detach())
    distances: Tensor = (queries - points[indices.view(queries.shape[:-1])]).norm(dim=-1)
    return distances


def find_nearest(queries: Tensor, points: Tensor) -> Tensor:
    """Return the index [n] of the nearest of `points` [m, d] to each of `queries` [n, d]."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore
    if not is_traced and queries.is_cuda and len(queries) and (search := _load_gpu_search()):
        with _gpu_lock, torch.cuda.device(queries.device):
            return search(queries.float().contiguous(), points.float().contiguous())[1][:, 0]
    # On a CPU this is an integer product, which is faster than faiss.
    return compute_linear_argmin(queries, -2 * points, points.square().sum(1))


@cache
def _load_gpu_search() -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
    """Return faiss's nearest-neighbor search on CUDA tensors, or None if it has no GPU."""
    if USE_WORKER:
        return None
    with isolate_imports():
        import faiss.contrib.torch_utils  # makes knn_gpu take tensors, on torch's current stream
    if not faiss.get_num_gpus():
        return None
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(1 << 27)  # the default is up to 1.5 GiB
    return partial(faiss.knn_gpu, resources, k=1)


def _build_random_projection(feature_count: int, dimensions: int) -> Tensor:
    """Return an orthogonal matrix [F, d], scaled to preserve distances on average."""
    if dimensions >= feature_count:
        return torch.eye(feature_count)
    noise = torch.randn(feature_count, dimensions, generator=torch.Generator().manual_seed(0))
    basis: Tensor = torch.linalg.qr(noise).Q
    return basis.mul((feature_count / dimensions) ** 0.5).contiguous()


def _subsample_coreset(
    point_batches: list[Tensor], group_batches: list[Tensor], capacity: int
) -> tuple[Tensor, Tensor]:
    points, groups = torch.cat(point_batches), torch.cat(group_batches)
    if len(points) <= capacity:
        return points, groups
    projection = _build_random_projection(points.shape[1], _CORESET_DIMENSIONS).to(points)
    indices = _select_farthest_first(points @ projection, capacity)
    return points[indices], groups[indices]


def _select_farthest_first(points: Tensor, count: int) -> Tensor:
    """Return `count` indices into `points` [n, d], with one matrix product for many selections."""
    squared_norms = points.square().sum(1)
    selected = [torch.zeros(1, dtype=torch.int64, device=points.device)]
    distances = torch.full_like(squared_norms, torch.inf)  # squared, to the nearest selected point
    while (missing_count := count - sum(map(len, selected))) > 0:
        latest = selected[-1]
        to_latest = torch.addmm(squared_norms[latest, None], points[latest], points.T, alpha=-2)
        distances = distances.minimum(to_latest.amin(0) + squared_norms).index_fill_(0, latest, -1)
        largest, candidates = distances.topk(min(_CANDIDATES_PER_STEP, len(points)))
        pairwise = torch.cdist(points[candidates], points[candidates]).square().cpu().numpy()
        remaining, indices = largest.cpu().numpy(), []
        for _ in range(min(_SELECTED_PER_STEP, missing_count)):
            index = int(remaining.argmax())
            indices.append(index)
            remaining = remaining.clip(max=pairwise[index])
            remaining[index] = -1
        selected.append(candidates[indices])
    return torch.cat(selected)
