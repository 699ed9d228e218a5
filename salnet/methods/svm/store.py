"""One level's training cells, stored where the solver reads them fastest."""

import copy
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from salnet.utils.devices import has_fast_bfloat16
from salnet.utils.distributed import DistributedContext

_MAX_FLOAT32_VALUES = 1 << 22  # larger stores hold bfloat16, which halves the memory traffic
_MAX_HOST_BYTES = 1 << 30  # beyond this, the page cache decides what stays in memory


class MemoryBudget:
    """Keeps tensors on `device` while they fit, and then in files in `spill_directory`."""

    def __init__(self, device: torch.device, spill_directory: Path | None = None) -> None:
        self.device, self.spill_directory = device, spill_directory
        if device.type == "cuda":
            self.free_bytes = torch.cuda.mem_get_info(device)[0] // 2
        else:
            self.free_bytes = min(_MAX_HOST_BYTES, psutil.virtual_memory().available // 4)

    def allocate(self, tensor: Tensor) -> tuple[Tensor, mmap.mmap | None]:
        """Return the stored `tensor`, and its memory map if it was spilled."""
        if tensor.nbytes <= self.free_bytes:
            self.free_bytes -= tensor.nbytes
            return tensor.to(self.device), None
        with tempfile.TemporaryFile(dir=self.spill_directory) as file:
            file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape), mapping


class Chunk(NamedTuple):
    """Consecutive images of a `CellStore`."""

    rows: slice  # among all N images
    cells: Tensor  # [B, n, F]
    padding: Tensor | None  # [B, n], unless every image has G cells


class CellStore:
    """This rank's shard of the cells of N training images, in chunks.

    Args:
        shape: N, G and F.
        shared: whether weights are shared, in which case an image need not have G cells.
        budget: where the chunks go.
        distributed: the ranks that divide the images.
        max_cells: the largest number of cells in an image, if that is far from G.
        is_rounded: whether the cells have only bfloat16's precision anyway.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        shared: bool,
        budget: MemoryBudget,
        distributed: DistributedContext,
        max_cells: int | None = None,
        is_rounded: bool = False,
    ) -> None:
        self.image_count, self.cell_count, self.feature_count = shape
        self.shared, self.distributed = shared, distributed
        self.device, self._budget = budget.device, budget
        image_values = (max_cells or self.cell_count) * self.feature_count
        is_small = self.image_count * image_values <= _MAX_FLOAT32_VALUES and not is_rounded
        self._storage_dtype = torch.float32 if is_small else torch.bfloat16
        self.dtype = self._storage_dtype if has_fast_bfloat16(self.device) else torch.float32
        # A converted chunk stays under 32 MB, above which glibc maps fresh pages every time.
        chunk_values = 1 << 24 if self.dtype == self._storage_dtype else 7 << 20
        blocks = distributed.get_blocks(self.image_count)
        if self.device.type == "cuda":  # kernel launches dominate
            chunk_values, blocks = 1 << 28, [range(blocks[0].start, blocks[-1].stop)]
        self.chunk_size = min(self.image_count, max(1, chunk_values // image_values))
        self.rows = [
            slice(start, min(start + self.chunk_size, block.stop))
            for block in blocks
            for start in block[:: self.chunk_size]
        ]
        self._chunks: list[tuple[Tensor, Tensor | None, mmap.mmap | None]] = []
        self._pending: list[Tensor] = []
        self._local_sizes = torch.zeros(self.image_count, dtype=torch.int64, device=self.device)

    def create_reduced(
        self, cell_count: int, feature_count: int, max_cells: int | None = None
    ) -> "CellStore":
        """Return an empty store, with shared weights, for a smaller form of the same images."""
        budget = MemoryBudget(self.device, self._budget.spill_directory)
        budget.free_bytes //= 3
        shape = self.image_count, cell_count, feature_count
        is_rounded = self.dtype == torch.bfloat16 and not self.shared
        return CellStore(shape, True, budget, self.distributed, max_cells, is_rounded)

    def extend(self, images: Iterable[Tensor]) -> Self:
        """Append the cells [n, F] of this rank's next `images`."""
        for image in images:
            self._pending.append(image.to(self._storage_dtype))
            rows = self.rows[len(self._chunks)]
            if len(self._pending) == rows.stop - rows.start:
                sizes = torch.tensor([len(cells) for cells in self._pending], device=self.device)
                self._local_sizes[rows] = sizes
                # Per-cell weights read one cell of every image at once, so those are adjacent.
                cells, mapping = self._budget.allocate(pad_sequence(self._pending, self.shared))
                cells = cells if self.shared else cells.transpose(0, 1)
                padding = torch.arange(cells.shape[1], device=self.device) >= sizes[:, None]
                is_padded = (sizes != self.cell_count).any()
                self._chunks.append((cells, padding if is_padded else None, mapping))
                self._pending = []
        return self

    def select_strided(self, first: int, step: int) -> Self:
        """Return a view of the images first, first + step, and so on."""
        view = copy.copy(self)
        view.rows, view._chunks = [], []
        for rows, (cells, padding, mapping) in zip(self.rows, self._chunks, strict=True):
            offset = (first - rows.start) % step
            view.rows.append(slice(rows.start + offset, rows.stop, step))
            padding = None if padding is None else padding[offset::step]
            view._chunks.append((cells[offset::step], padding, mapping))
        return view

    def read_chunks(self, cell_indices: slice | list[int] = slice(None)) -> Iterator[Chunk]:
        """Yield the chunks on `device` in `dtype`, with only the cells `cell_indices`."""
        for rows, (cells, padding, mapping) in zip(self.rows, self._chunks, strict=True):
            yield Chunk(rows, cells[:, cell_indices].to(self.device).to(self.dtype), padding)
            if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
                mapping.madvise(mmap.MADV_DONTNEED)  # leave the pages to the page cache

    def read_images(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the row and the cells [n, F] of each of this rank's images."""
        for rows, cells, _ in self.read_chunks():
            for index, size in enumerate(self._local_sizes[rows].tolist()):
                yield rows.start + index, cells[index, :size]

    @cached_property
    def sizes(self) -> Tensor:
        """The number of cells in each image, [N]."""
        return self.distributed.all_reduce_(self._local_sizes.clone())

    @cached_property
    def moments(self) -> tuple[Tensor, float]:
        """The mean [G or 1, F], shaped like the weights, and a cell's total variance about it."""
        shape = 1 if self.shared else self.cell_count, self.feature_count
        total = torch.zeros(shape, dtype=torch.float64, device=self.device)
        square_sum, count = total.new_zeros(()), self.sizes.sum()
        for chunk in self.read_chunks():
            for values in map(Tensor.float, chunk.cells.chunk(8)):  # small enough to reuse memory
                total += values.sum((0, 1) if self.shared else 0)
                square_sum += torch.linalg.vector_norm(values, dim=2).double().square().sum()
        mean = self.distributed.all_reduce_(total) * len(total) / count
        variance = self.distributed.all_reduce_(square_sum) / count - mean.square().sum(1).mean()
        return mean.float(), max(float(variance.float()), 1e-12)

    @cached_property
    def pooled(self) -> "CellStore":
        """Each image as G times its mean cell: all that shared weights see at uniform saliency."""
        # Preallocated: small results between the large temporaries would fragment the heap.
        means = torch.empty(self.image_count, 1, self.feature_count, device=self.device)
        for row, cells in self.read_images():
            means[row] = self.cell_count * cells.float().mean(0)
        local_means = means[self.rows[0].start : self.rows[-1].stop] if self.rows else means[:0]
        return self.create_reduced(1, self.feature_count).extend(local_means)
