"""Batching images of equal shape, so that a GPU launches each kernel once for all of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

type BatchFunction = Callable[[Tensor], Sequence[Tensor]]
_MAX_TRANSFER_PIXELS = 1 << 25


def map_by_shape(
    function: BatchFunction, batches: Sequence[Tensor], max_pixels: int = 1 << 21
) -> list[Tensor]:
    """Apply `function` to `batches` [b, C, H, W], and concatenate each output in their order."""
    results = _apply_by_shape(function, batches, max_pixels, all(x.is_cpu for x in batches))
    return [torch.cat(level) for level in zip(*results, strict=True)]


def transfer_by_shape(
    batches: Sequence[Tensor],
    device: torch.device,
    transform: Callable[[Tensor], Tensor] = lambda batch: batch,
) -> list[Tensor]:
    """Return `transform` of each of `batches` on `device`, with one copy for each shape."""

    def transfer_batch(batch: Tensor) -> list[Tensor]:
        if device.type == "cuda" and batch.is_cpu and not batch.is_floating_point():
            batch = batch.pin_memory()  # a copy from pageable memory may synchronize
        return [transform(batch.to(device, non_blocking=device.type != "cpu"))]

    results = _apply_by_shape(transfer_batch, batches, _MAX_TRANSFER_PIXELS, device.type == "cpu")
    return [outputs[0] for outputs in results]


def _apply_by_shape(
    function: BatchFunction, batches: Sequence[Tensor], max_pixels: int, runs_on_cpu: bool
) -> list[Sequence[Tensor]]:
    if runs_on_cpu or len(batches) == 1:  # merging gains a CPU nothing
        return [function(batch) for batch in batches]
    groups: dict[object, list[int]] = {}
    for index, batch in enumerate(batches):
        groups.setdefault((batch.shape, batch.dtype, batch.device), []).append(index)
    results: dict[int, Sequence[Tensor]] = {}
    for group in groups.values():
        step = max(1, max_pixels // batches[group[0]][:, 0].numel())
        for start in range(0, len(group), step):
            indices = group[start : start + step]
            outputs = function(torch.cat([batches[index] for index in indices]))
            for position, index in enumerate(indices):
                results[index] = [out.unflatten(0, (len(indices), -1))[position] for out in outputs]
    return [results[index] for index in range(len(batches))]
