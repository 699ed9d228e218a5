"""Sharding work between the ranks of a process group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from salnet.utils.errors import SalnetError


class DistributedContext:
    """The ranks of `group`. With None, this process works alone, even inside a default group."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.world_size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    @staticmethod
    def from_default_group() -> "DistributedContext":
        """Return the context of torch's default process group, if one is initialized."""
        return DistributedContext(dist.group.WORLD if dist.is_initialized() else None)

    def get_blocks(self, total: int) -> list[range]:
        """Return this rank's rows out of `total`, as adjacent blocks.

        Where possible, the boundaries are the same for any world size, so that float64 sums over
        the blocks, and hence the model, are too.
        """
        block_count = 2 if total < 512 else 4 if total < 4096 else 8
        if block_count % self.world_size:
            block_count = self.world_size
        bounds = [total * index // block_count for index in range(block_count + 1)]
        per_rank = block_count // self.world_size
        indices = range(self.rank * per_rank, (self.rank + 1) * per_rank)
        return [range(bounds[index], bounds[index + 1]) for index in indices]

    def shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's slice of `items`. In rank order, the slices hold each item once."""
        blocks = self.get_blocks(len(items))
        return items[blocks[0].start : blocks[-1].stop]

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.world_size > 1:
            with self._wrap_errors():
                dist.all_reduce(tensor, group=self._group)
        return tensor

    def all_gather[Item](self, items: list[Item]) -> list[Item]:
        """Concatenate every rank's `items`, in rank order."""
        if self.world_size == 1:
            return items
        shards: list[list[Item]] = [[]] * self.world_size
        with self._wrap_errors():
            dist.all_gather_object(shards, items, self._group)
        return [item for shard in shards for item in shard]

    def all_gather_rows(self, rows: list[Tensor]) -> Tensor:
        """Concatenate every rank's tensors [n, ...] on the CPU, without pickling them."""
        if self.world_size == 1:
            return torch.cat(rows).cpu()
        row_counts = self.all_gather([sum(map(len, rows))])
        shape, dtype = self.all_gather([(row.shape[1:], row.dtype) for row in rows[:1]])[0]
        gathered = torch.empty(sum(row_counts), *shape, dtype=dtype)
        for rank, shard in enumerate(gathered.split(row_counts)):
            if rank == self.rank and rows:
                shard.copy_(torch.cat(rows))
            buffer = shard.cuda() if dist.get_backend(self._group) == "nccl" else shard
            with self._wrap_errors():
                dist.broadcast(buffer.view(-1).view(torch.uint8), None, self._group, group_src=rank)
            shard.copy_(buffer)
        return gathered

    def compute_on_rank_zero[Result](self, compute: Callable[[], Result]) -> Result:
        """Call `compute` on rank 0 alone, and return its result on every rank."""
        return self.all_gather([compute()] if self.rank == 0 else [])[0]

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise SalnetError(
                f"Rank {self.rank} lost another rank. If that one printed no error, it was killed, "
                f"perhaps out of memory. Run again to resume. ({str(error).splitlines()[0]})"
            ) from error
