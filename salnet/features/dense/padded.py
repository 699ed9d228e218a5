"""Images of mixed sizes in one tensor, so that a GPU launches each operation once for all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from salnet.features.batching import transfer_by_shape

type Images = Sequence[Tensor] | Tensor  # each [1 or 3, H, W], from 0 to 255
_MAX_PIXELS = 1 << 22  # per batch, with padding; its descriptors then take under 1 GB
_SIZE_MULTIPLE = 16  # limits the number of distinct layouts and convolution plans


class PaddedBatch(NamedTuple):
    """A batch with each image in the top left corner."""

    pixels: Tensor  # [B, 1 or 3, H, W]
    sizes: Tensor  # [B, 2]: each image's height and width; [1, 2] without padding
    has_padding: bool

    @classmethod
    def from_batch(cls, pixels: Tensor) -> Self:
        """Wrap a batch [B, 1 or 3, H, W] that needs no padding."""
        sizes = torch.tensor([list(pixels.shape[2:])]).to(pixels.device, non_blocking=True)
        return cls(pixels, sizes, False)

    @classmethod
    def from_images(cls, images: Images, device: torch.device) -> Self:
        """Pad uint8 `images`, and send them to `device` in one asynchronous copy."""
        channels, height, width = _compute_padded_shape(images)
        pin, source = device.type == "cuda", images[0].device
        shape = len(images), height, width, channels  # channels last, as decoders return them
        pixels = torch.empty(
            shape, dtype=torch.uint8, device=source, pin_memory=pin and source.type == "cpu"
        ).permute(0, 3, 1, 2)
        for target, image in zip(pixels, images, strict=True):
            _, rows, columns = image.shape
            target[:, :rows, :columns] = image
            # Replicating the edge keeps the gradients of the last row and column unchanged.
            target[:, rows : rows + 1, :columns] = image[:, -1:]
            target[:, :rows, columns : columns + 1] = image[:, :, -1:]
        sizes = torch.tensor([image.shape[1:] for image in images], pin_memory=pin)
        return cls(pixels.to(device, non_blocking=True), sizes.to(device, non_blocking=True), True)

    def compute_mask(self) -> Tensor:
        """Return which pixels are not padding, [B, H, W]."""
        height, width = self.pixels.shape[2:]
        rows = torch.arange(height, device=self.sizes.device) < self.sizes[:, :1]
        columns = torch.arange(width, device=self.sizes.device) < self.sizes[:, 1:]
        return rows[:, :, None] & columns[:, None, :]


def iterate_padded_batches(images: Images, device: torch.device) -> Iterator[PaddedBatch]:
    """Yield `images` in order, on `device`. Only uint8 images for an accelerator are padded."""
    if device.type == "cpu" or has_floating_images(images):
        yield from [PaddedBatch.from_batch(batch) for batch in iterate_batches(images, device)]
        return
    _, height, width = _compute_padded_shape(images)
    if len(images) == 1 or len(images) * height * width <= _MAX_PIXELS:
        yield PaddedBatch.from_images(images, device)
    else:
        yield from iterate_padded_batches(images[: len(images) // 2], device)
        yield from iterate_padded_batches(images[len(images) // 2 :], device)


def iterate_batches(images: Images, device: torch.device) -> list[Tensor]:
    """Return uint8 or float32 batches on `device`: a floating tensor whole, or single images."""
    if isinstance(images, Tensor) and images.is_floating_point():
        batches = [images]
    else:
        batches = [image[None] for image in images]
    return transfer_by_shape(batches, device, lambda x: x.float() if x.is_floating_point() else x)


def has_floating_images(images: Images) -> bool:
    """Return whether `images` need the differentiable path, without reading a batch's length."""
    tensors = [images] if isinstance(images, Tensor) else images
    return any(tensor.is_floating_point() for tensor in tensors)


def _compute_padded_shape(images: Images) -> tuple[int, int, int]:
    channels, height, width = (max(image.shape[dim] for image in images) for dim in range(3))
    return channels, height + -height % _SIZE_MULTIPLE, width + -width % _SIZE_MULTIPLE
