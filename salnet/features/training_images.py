"""The images that an extractor learns from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from salnet.data.dataset import Sample
from salnet.data.images.loading import PixelScale, apply_roi, load_image
from salnet.data.images.roi import WHOLE_IMAGE, Roi
from salnet.data.labels.directories import find_images
from salnet.data.validation import add_fingerprints, check_unchanged
from salnet.utils.devices import parallel_map
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime
from salnet.utils.storage import compute_key


@dataclass(frozen=True)
class TrainingImages:
    """Fingerprinted `samples`, ordered and seeded by their pixels and `seed`."""

    samples: Sequence[Sample]
    scale: PixelScale | None
    seed: int
    runtime: Runtime
    roi: Roi = WHOLE_IMAGE

    def sample_rows(
        self,
        function: Callable[[Tensor, int, torch.Generator], Tensor],
        row_count: int,
        max_side: int,
        max_images: int = 400,
    ) -> Tensor:
        """Sample equally many rows from each image, dividing the images between the ranks.

        Args:
            function: takes an image's uint8 pixels [1 or 3, H, W], the number of rows to draw
                from it, and its own generator. It returns that many rows at most.
            row_count: the number of rows to draw in all, before rounding up.
            max_side: larger images are downscaled to this.
            max_images: the size of the random subset of images to read.

        Returns:
            The concatenated rows, on the CPU of every rank.
        """
        samples = sorted(self.samples, key=self._get_seed)[:max_images]
        shard, per_image = self.runtime.distributed.shard(samples), -(-row_count // len(samples))

        def sample_image(sample: Sample) -> Tensor:
            pixels = load_image(apply_roi(sample.source, self.roi), max_side, self.scale).pixels
            check_unchanged(sample)  # the result is cached under the sample's digest
            generator = torch.Generator().manual_seed(self._get_seed(sample))
            return function(pixels, per_image, generator).cpu()

        # Copy each result into one buffer. Retained, they would fragment the heap.
        buffer, blocks, results = bytearray(), [], parallel_map(sample_image, shard)
        for rows in self.runtime.track(results, "Sampling features", len(shard)):
            buffer += rows.numpy().tobytes()
            blocks = [rows]
        if buffer:
            blocks = [torch.frombuffer(buffer, dtype=rows.dtype).view(-1, *rows.shape[1:])]
        return self.runtime.distributed.all_gather_rows(blocks)

    def compute_once[T](self, function: Callable[[], T]) -> T:
        """Call `function` on one rank, and return its result on all."""
        return self.runtime.distributed.compute_on_rank_zero(function)

    def from_directory(self, directory: Path) -> Self:
        """Return the images under `directory`, with the same seed and ranks."""
        if not (paths := find_images(directory)):
            raise SalnetError(f"There are no images in {directory}.")
        samples = add_fingerprints([Sample.from_source(path) for path in paths])
        return replace(self, samples=samples, scale=None, roi=WHOLE_IMAGE)

    def _get_seed(self, sample: Sample) -> int:
        return int(compute_key(self.seed, sample.pixel_digest)[:15], 16)
