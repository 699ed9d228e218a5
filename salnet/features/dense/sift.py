"""Multi-scale dense descriptors, of gradients (SIFT) or of colors."""

from collections.abc import Iterator, Sequence
from typing import Annotated, override

import torch
from kornia.feature.siftdesc import get_sift_pooling_kernel
from msgspec import Meta
from torch import Tensor

from salnet.features.base import FeatureExtractor, FeatureSettings
from salnet.features.dense.layout import DescriptorLayout, cache_tensors, compute_layout
from salnet.features.dense.padded import PaddedBatch
from salnet.features.grayscale import to_grayscale
from salnet.features.training_images import TrainingImages
from salnet.kernels import dense_sift
from salnet.kernels.dense_sift import ANGLES, BINS, LENGTH, MIRROR
from salnet.utils.errors import SalnetError
from salnet.utils.settings import Count

BinSizes = Annotated[tuple[Count, ...], Meta(min_length=1)]
MaxSide = Annotated[int, Meta(ge=32, le=4096)]
DEFAULT_BIN_SIZES, DEFAULT_MAX_SIDE = (2, 3, 4, 5, 6, 8, 10), 400


class DenseSettings(FeatureSettings, frozen=True):
    """Settings shared by the features that encode dense descriptors.

    Args:
        step: pixels between descriptors.
        bin_sizes: in pixels, one for each scale. A descriptor is four bins wide.
        max_side: larger images are downscaled to this.
        overlap: enlarge each pyramid cell by half.
        root_sift: take the square root of L1-normalized descriptors.
        mirror: learn clusters in mirror pairs, which `model.symmetric` requires.
    """

    step: Count = 4
    bin_sizes: BinSizes = DEFAULT_BIN_SIZES
    max_side: MaxSide = DEFAULT_MAX_SIDE
    overlap: bool = True
    root_sift: bool = True
    mirror: bool = True


class DenseSift:
    """kornia's `DenseSIFTDescriptor(spatial_bin_size=b, stride=step, padding=0)` for each size b.

    `floor` is added to every gradient bin, so that normalization does not amplify faint noise.
    """

    def __init__(
        self, step: int, bin_sizes: Sequence[int], root: bool = True, floor: float = 0
    ) -> None:
        self.step, self.bin_sizes, self.root, self.floor = step, tuple(bin_sizes), root, floor

    def get_layout(self, pixels: Tensor) -> DescriptorLayout:
        """Return the descriptors' positions in images [..., H, W]."""
        return compute_layout(*pixels.shape[-2:], self.step, self.bin_sizes, pixels.device)

    def compute_descriptors(self, pixels: Tensor) -> Tensor:
        """Return all descriptors [D, 128] of one image [1 or 3, H, W] from 0 to 255."""
        return torch.cat(list(self.iterate_descriptors(PaddedBatch.from_batch(pixels[None]))), 1)[0]

    def iterate_descriptors(self, batch: PaddedBatch, quantize: bool = False) -> Iterator[Tensor]:
        """Yield descriptors [B, D, 128] for each bin size that fits, or else one empty tensor.

        They include positions in the padding. `quantize` selects folded uint8 descriptors.
        """
        maps, fused = self._compute_maps(batch.pixels), is_single_cpu_image(batch.pixels)
        if batch.has_padding:
            maps = maps * batch.compute_mask()[..., None]
        shapes = zip(self.bin_sizes, self.get_layout(batch.pixels).shapes, strict=True)
        bin_sizes = [size for size, (rows, columns) in shapes if rows * columns]
        if not bin_sizes:
            empty = maps.flatten(1)[:, :0, None].expand(-1, -1, LENGTH)
            yield empty.byte() if quantize else empty
        for size in bin_sizes:
            taps = _compute_taps(size, maps.device)
            yield dense_sift.pool_descriptors(maps, taps, self.step, self.root, fused, quantize)

    @staticmethod
    def mirror(descriptors: Tensor) -> Tensor:
        """Return the descriptors [..., 128] of the horizontally flipped patches."""
        return descriptors[..., MIRROR]

    def _compute_maps(self, pixels: Tensor) -> Tensor:
        fused = is_single_cpu_image(pixels)
        maps = dense_sift.compute_orientation_maps(to_grayscale(pixels), fused)
        return maps.add_(self.floor) if self.floor else maps


class DenseColor(DenseSift):
    """Each of the 4 x 4 bins holds a soft histogram over the eight corners of the RGB cube."""

    @override
    @staticmethod
    def mirror(descriptors: Tensor) -> Tensor:
        return torch.unflatten(descriptors, -1, (BINS, BINS, ANGLES)).flip(-2).flatten(-3)

    @override
    def _compute_maps(self, pixels: Tensor) -> Tensor:
        colors = (pixels / 255).clamp_(0, 1).expand(-1, 3, -1, -1)
        red, green, blue = torch.stack([1 - colors, colors], 2).unbind(1)
        corners = red[:, :, None, None] * green[:, None, :, None] * blue[:, None, None, :]
        return corners.flatten(1, 3).permute(0, 2, 3, 1).contiguous()


def is_single_cpu_image(pixels: Tensor) -> bool:
    """Return whether `pixels` [B, C, H, W] is one uint8 image on a CPU, as the kernels require."""
    return not pixels.is_floating_point() and pixels.is_cpu and len(pixels) == 1


def canonicalize_mirror(points: Tensor, mirrored: Tensor) -> Tensor:
    """Pick from `points` or `mirrored` [D, F], so that clusters need only cover a half-space."""
    asymmetry = points - mirrored
    main_axis = torch.linalg.eigh((asymmetry.T @ asymmetry).double()).eigenvectors[:, -1].float()
    main_axis *= main_axis[main_axis.abs().gt(0.05).int().argmax()].sign()
    return torch.where((asymmetry @ main_axis > 0)[:, None], mirrored, points)


def sample_descriptors(
    extractor: FeatureExtractor,
    sift: DenseSift,
    images: TrainingImages,
    setting: str,
    cluster_count: int,
    per_cluster: int,
) -> list[Tensor]:
    """Sample descriptors [n, 128], positions [n, 2] and scale indices [n, 1] from `images`.

    n is about `cluster_count` x `per_cluster`. `setting` names the cluster count in errors.
    """

    def sample_image(pixels: Tensor, count: int, generator: torch.Generator) -> Tensor:
        batch = PaddedBatch.from_batch(pixels[None].to(extractor.device))
        descriptors = sift.compute_descriptors(batch.pixels[0])
        layout = sift.get_layout(batch.pixels)
        (positions,) = layout.compute_positions(batch.sizes)
        scales = torch.repeat_interleave(torch.tensor(layout.shapes).prod(1))[:, None]
        order = torch.randperm(len(scales), generator=generator)[:count]
        return torch.cat([x[order].cpu() for x in (descriptors, positions, scales)], 1)

    rows = images.sample_rows(sample_image, cluster_count * per_cluster, extractor.max_side)
    if len(rows) < cluster_count:
        raise SalnetError(
            f"The training images have {len(rows)} descriptors, too few for "
            f"{setting}={cluster_count}. Reduce {setting} or bin_sizes, or add images."
        )
    return list(rows.split([LENGTH, 2, 1], 1))


@cache_tensors
def _compute_taps(size: int, device: torch.device) -> Tensor:
    return get_sift_pooling_kernel(size).diagonal().sqrt().to(device)  # the kernel is separable
