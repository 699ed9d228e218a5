"""From images to cells, by the fast path or the differentiable one."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import batched

import torch
from torch import Tensor

from salnet.data.images import loading
from salnet.data.images.loading import DecodedImage, Source
from salnet.features.base import Encoder, FeatureExtractor
from salnet.features.cells import Levels
from salnet.features.resizing import downscale
from salnet.features.thumbnails import compute_thumbnails
from salnet.kernels.dispatch import skip_integer_kernels
from salnet.utils.devices import parallel_map
from salnet.utils.errors import ImageError

_GPU_BATCH_SIZE = 64
_MIN_KERNEL_CELLS = 2500  # the integer kernels save about their loading time on this many


def encode_differentiably(extractor: FeatureExtractor, images: Tensor | list[Source]) -> Levels:
    """Compute the float32 cells [B, G, F] of `images` with traceable torch operations."""
    if isinstance(images, Tensor) and torch.compiler.is_compiling():
        batch, sizes = _preprocess(extractor, images), [(images.shape[2], images.shape[3])]
        thumbnails = compute_thumbnails([batch], extractor.roi)
        return extractor.attach_geometry(extractor(batch), sizes, thumbnails)
    pixels, sizes = [], []
    for source in images:
        if isinstance(source, Tensor) and source.is_floating_point():
            image = loading.to_channels_first(source)
            image, size = _preprocess(extractor, image), (image.shape[1], image.shape[2])
        else:
            image, size = extractor.load_image(source)
        pixels.append(image.to(extractor.device, torch.float32))
        sizes.append(size)
    thumbnails = compute_thumbnails([image[None] for image in pixels], extractor.roi)
    # The caller's autocast suits a network, but is too coarse for gradient histograms.
    use_autocast = torch.is_autocast_enabled(device_type := extractor.device.type)
    with torch.autocast(device_type, enabled=use_autocast and not extractor.learns_from_images):
        return extractor.attach_geometry(extractor(pixels), sizes, thumbnails)


def encode(
    extractor: FeatureExtractor, sources: Iterable[Source | DecodedImage], to_host: bool = False
) -> Generator[Levels | ImageError, None, None]:
    """Yield the float16 cells [1, G, F] or the error of each source; on the CPU if `to_host`.

    A `DecodedImage` comes from `extractor.load_image`, and its pixels may have been augmented.
    """
    device, load = extractor.device, partial(_try_load, extractor)
    extract = partial(_extract, extractor, extractor.create_encoder(), to_host)
    if device.type == "cpu":
        yield from parallel_map(lambda source: extract([load(source)])[0], sources)
        return
    # Threads decode ahead, and the caller consumes one batch while the GPU computes the next.
    images = parallel_map(load, sources, ahead=2 * _GPU_BATCH_SIZE)
    results: list[Levels | ImageError] = []
    for batch in batched(images, _GPU_BATCH_SIZE):
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        previous_results, results = results, extract(batch)
        if event:
            event.synchronize()
        yield from previous_results
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    yield from results


def select_kernels(extractor: FeatureExtractor, image_count: int) -> AbstractContextManager[None]:
    """Return the fastest context for a process that encodes only `image_count` images."""
    cell_count = image_count * sum(level.grid.cell_count for level in extractor.levels)
    return skip_integer_kernels() if cell_count < _MIN_KERNEL_CELLS else nullcontext()


def raise_if_error[T](result: T | ImageError) -> T:
    """Return `result`, or raise it if it is an `ImageError`."""
    if isinstance(result, ImageError):
        raise result
    return result


def _preprocess(extractor: FeatureExtractor, pixels: Tensor) -> Tensor:
    """Do as `extractor.load_image` to `pixels` [B?, C, H, W], with traceable operations."""
    roi, scale = extractor.roi, extractor.pixel_scale
    if pixels.is_floating_point():  # values outside the region may be NaN or out of range
        return downscale(loading.scale_pixels(roi.crop(pixels), scale), extractor.max_side)
    return downscale(roi.crop(loading.scale_pixels(pixels, scale)), extractor.max_side)


def _try_load(
    extractor: FeatureExtractor, source: Source | DecodedImage
) -> DecodedImage | ImageError:
    try:
        return source if isinstance(source, DecodedImage) else extractor.load_image(source)
    except ImageError as error:
        return error


def _extract(
    extractor: FeatureExtractor,
    encoder: Encoder,
    to_host: bool,
    batch: Sequence[DecodedImage | ImageError],
) -> list[Levels | ImageError]:
    device = extractor.device
    pixels = [image.pixels for image in batch if isinstance(image, DecodedImage)]
    if not pixels:
        return [error for error in batch if isinstance(error, ImageError)]
    if device.type == "cpu":  # the extractors' non-blocking copies would not wait for a GPU
        pixels = [image.cpu() for image in pixels]
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # The cache's precision, so that training and prediction see identical cells.
        levels = [cells.half() for cells in encoder(pixels)]
        levels.append(compute_thumbnails([image[None] for image in pixels], extractor.roi).half())
    if to_host:
        levels = [cells.to("cpu", non_blocking=device.type == "cuda") for cells in levels]
    features = zip(*[cells.split(1) for cells in levels[:-1]], strict=True)
    thumbnails = iter(levels[-1].split(1))
    return [
        extractor.attach_geometry(next(features), [image.size], next(thumbnails))
        if isinstance(image, DecodedImage)
        else image
        for image in batch
    ]
