"""Dense SIFT at one bin size, equal to kornia's. Entries are ordered (row, column, angle)."""

import math
from itertools import product

import torch
import torch.nn.functional as F
from kornia.feature.siftdesc import DenseSIFTDescriptor
from torch import Tensor

from salnet.kernels.dispatch import load_kernels

ANGLES, BINS, LENGTH = 8, 4, 128
CLIP = 0.2  # Lowe's limit on the entries of a unit-length descriptor
# A horizontal flip reverses the columns, and maps the angle t to 180 - t.
MIRROR = [
    (row * BINS + BINS - 1 - column) * ANGLES + (ANGLES // 2 - angle) % ANGLES
    for row, column, angle in product(range(BINS), range(BINS), range(ANGLES))
]
LEFT = [index for index in range(LENGTH) if index // ANGLES % BINS < BINS // 2]
RIGHT = [MIRROR[index] for index in LEFT]
# A uint8 descriptor is ODD_SCALE (left - right) + ODD_OFFSET, then EVEN_SCALE (left + right).
ODD_SCALE, ODD_OFFSET, EVEN_SCALE = 300, 128, 320
_SQRT_EPSILON = 1e-4  # about what one gray level adds to an empty bin
with torch.random.fork_rng([]):  # its layers draw initial weights
    _KORNIA = DenseSIFTDescriptor(ANGLES, BINS)


def compute_orientation_maps(gray: Tensor, fused: bool) -> Tensor:
    """Map `gray` [B, H, W] to gradient histograms [B, H, W, 8]. `fused` allows a kernel at B=1."""
    if fused and (kernels := load_kernels("sift", gray)):
        maps = kernels.compute_orientation_maps(gray[0].contiguous().numpy())
        return torch.from_numpy(maps).view(*gray.shape, ANGLES)
    return _KORNIA.get_gradient_histograms(gray[:, None]).permute(0, 2, 3, 1).contiguous()


def pool_descriptors(
    maps: Tensor, taps: Tensor, step: int, root: bool, fused: bool, quantize: bool = False
) -> Tensor:
    """Pool `maps` [B, H, W, 8] into descriptors [B, D, 128].

    Args:
        maps: contiguous, and large enough for one descriptor.
        taps: the triangular filter, as long as a bin is wide.
        step: pixels between descriptors.
        root: return RootSIFT.
        fused: allow the kernel, which needs B=1.
        quantize: return uint8 descriptors.
    """
    size = len(taps)
    if fused and (kernels := load_kernels("sift", maps)):
        shape = [(length - 3 * size - size % 2) // step + 1 for length in maps.shape[1:3]]
        out = torch.empty(*shape, LENGTH, dtype=torch.uint8 if quantize else torch.float32)
        kernels.pool_descriptors(maps[0].flatten(1).numpy(), taps.numpy(), step, root, out.numpy())
        return out.view(1, -1, LENGTH)
    stride = math.gcd(size, step)  # no descriptor reads the positions in between
    weight, planes = taps.expand(ANGLES, 1, 1, size), maps.permute(0, 3, 1, 2)
    planes = F.conv2d(planes, weight.mT, None, (stride, 1), (size // 2, 0), groups=ANGLES)
    planes = F.conv2d(planes, weight, None, (1, stride), (0, size // 2), groups=ANGLES)
    # Slices, because `unfold` takes five times as long in ONNX Runtime.
    columns, rows = (_list_bin_slices(planes.shape[n], size, step) for n in (3, 2))
    bins = torch.cat([planes.permute(0, 2, 3, 1)[:, :, column] for column in columns], 3)
    bins = torch.cat([bins[:, row] for row in rows], 3).flatten(1, 2)
    descriptors = _normalize(bins, root)
    if not quantize:
        return descriptors
    odd, even = round_folded(fold(descriptors)).chunk(2, -1)
    return torch.cat([odd + ODD_OFFSET, even], -1).byte()


def fold(x: Tensor, odd_scale: float = ODD_SCALE, even_scale: float = EVEN_SCALE) -> Tensor:
    """Split `x` [..., 128] into the half that a flip negates, and the half that it preserves."""
    left, right = x[..., LEFT], x[..., RIGHT]
    return torch.cat([(left - right) * odd_scale, (left + right) * even_scale], -1)


def round_folded(folded: Tensor) -> Tensor:
    """Round `folded` [..., 128] to the values of uint8 descriptors, without ODD_OFFSET."""
    limits = folded.new_tensor([255 - ODD_OFFSET, 255]).repeat_interleave(LENGTH // 2)
    return folded.detach().round().clamp(min=-ODD_OFFSET).minimum(limits)


def _list_bin_slices(length: int, size: int, step: int) -> list[slice]:
    stride = math.gcd(size, step)
    gap = size // stride
    return [slice(n * gap, length - (BINS - 1 - n) * gap, step // stride) for n in range(BINS)]


def _normalize(bins: Tensor, root: bool) -> Tensor:
    clipped = bins.minimum(CLIP * torch.linalg.vector_norm(bins, dim=2, keepdim=True))
    normalized = F.normalize(clipped, 1 if root else 2, dim=2)
    if root and torch.is_grad_enabled() and (bins.requires_grad or torch.compiler.is_compiling()):
        surrogate = (normalized + _SQRT_EPSILON).sqrt()  # whose slope is finite at 0
        return normalized.detach().sqrt() + (surrogate - surrogate.detach())
    return normalized.sqrt_() if root else normalized
