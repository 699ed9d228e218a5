"""The execution context of training. Nothing in it affects the model."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from salnet.utils.devices import parallel_map
from salnet.utils.distributed import DistributedContext
from salnet.utils.process import release_freed_memory
from salnet.utils.progress import console, track_progress

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


@dataclass(frozen=True)
class Runtime:
    """The device, directories, ranks and progress display of one training run."""

    device: torch.device
    cache_directory: Path  # for features, and for cells that do not fit in memory
    distributed: DistributedContext = field(default_factory=DistributedContext)
    progress: bool = False
    checkpoint_directory: Path | None = None  # lets a killed run resume
    create_trainer: "Callable[..., Trainer] | None" = None  # takes the Trainer's arguments
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def track[Item](self, items: Iterable[Item], description: str, total: int) -> Generator[Item]:
        """Yield `items`, through `track_progress` if `progress` is set."""
        yield from track_progress(items, description, total) if self.progress else items

    def map_sharded[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> list[Result]:
        """Map `function` over `items` on all threads and ranks. Each rank gets every result."""
        shard = self.distributed.shard(items)
        results = self.track(parallel_map(function, shard), description, len(shard))
        return self.distributed.all_gather(list(results))

    def log(self, line: str) -> None:
        """Print `line` if `progress` is set."""
        if self.progress:
            console.print(line)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the block's duration to `stage_seconds[name]`."""
        start = time.perf_counter()
        yield
        release_freed_memory()
        self.stage_seconds[name] = self.stage_seconds.get(name, 0) + time.perf_counter() - start
