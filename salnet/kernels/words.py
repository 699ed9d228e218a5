"""A SIFT codebook in int8, for uint8 descriptors.

If a word scores odd + even on a folded descriptor, its mirror image scores -odd + even. The better
of the two scores |odd| + even, so mirror pairs need half the products.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from salnet.kernels.dense_sift import BINS, EVEN_SCALE, LENGTH, ODD_OFFSET, ODD_SCALE, fold
from salnet.kernels.dispatch import HAS_AVX2

INDEX_BITS = 11
MIRROR_PENALTY = 1e-5  # breaks a symmetric patch's tie within a pair as the kernel does
_TYPICAL_ENTRY = 0.075  # of a unit-length descriptor
_BLOCK_ROWS = 1 << 14  # bounds the memory. A trace unrolls the blocks, so they are large


def can_quantize(words: Tensor, paired: bool) -> bool:
    """Return whether the kernel supports `words` [V, 128], in mirror pairs if `paired`."""
    return HAS_AVX2 and words.is_cpu and len(words) <= (1 + paired) << INDEX_BITS


class QuantizedCodebook(NamedTuple):
    """The N words that the kernel searches: all V, or the first of each mirror pair."""

    weights: Tensor  # [N, 128]: folded, with integer values
    scales: Tensor  # [N]
    bias: Tensor  # [N]
    max_score: Tensor  # a strict upper bound
    word_count: int  # V

    @classmethod
    def from_float(cls, words: Tensor, bias: Tensor, paired: bool) -> Self:
        """Quantize `words` [V, 128] and `bias` [V]. If `paired`, word V - 1 - i mirrors word i."""
        count = -(-len(words) // 2) if paired else len(words)
        centered = (words - words.mean(0))[:count]  # the same ranking, in a smaller range
        folded = fold(centered, 0.5 / ODD_SCALE, 0.5 / EVEN_SCALE)
        # AVX2's products saturate unless the sums of adjacent weights fit int8 too.
        magnitudes = torch.cat([folded, folded[:, ::2] + folded[:, 1::2]], 1).abs().amax(1)
        scales = magnitudes.clamp(min=1e-6) / 127
        weights = (folded / scales[:, None]).round()
        _, even_error = (folded - scales[:, None] * weights).chunk(2, 1)
        bias = bias[:count] + 2 * _TYPICAL_ENTRY * EVEN_SCALE * even_error.sum(1)
        max_score = (1.1 * centered.norm(dim=1) + bias).max() + 0.01
        return cls(weights, scales, bias, max_score, len(words))

    def search(self, descriptors: Tensor, span: tuple[int, int]) -> Tensor:
        """Return the kernel's words [B, D] for float `descriptors` [B, D, 128], traceably."""
        indices = slice(*span)
        odd_words, even_words = (self.weights * self.scales[:, None])[indices].T.chunk(2)
        # A flip keeps each row of bins in place, so one small matrix folds them all.
        folding = fold(torch.eye(LENGTH))[: LENGTH // BINS].unflatten(1, (2, BINS, -1))[:, :, 0]
        is_paired, words = len(self.bias) < self.word_count, []
        for block in descriptors.split(_BLOCK_ROWS, 1):
            rows = torch.unflatten(block, 2, (BINS, -1)).flatten(1, 2)
            odd, even = (
                (rows @ matrix).view(*block.shape[:2], LENGTH // 2) for matrix in folding.unbind(1)
            )
            odd = odd.round().clamp(-ODD_OFFSET, 255 - ODD_OFFSET) @ odd_words
            even = even.round().clamp(max=255) @ even_words + self.bias[indices]
            best = (even + (odd.abs() if is_paired else odd)).argmax(2, keepdim=True)
            is_mirrored = odd.gather(2, best) < (-MIRROR_PENALTY / 2 if is_paired else -torch.inf)
            words.append((self.word_count - 1 - span[0] - best).where(is_mirrored, span[0] + best))
        return torch.cat(words, 1)[..., 0]

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """Return the kernel's reference: words [V, 128] and bias [V] for rounded, folded floats."""
        words, mirror_count = self.weights * self.scales[:, None], self.word_count - len(self.bias)
        odd, even = words[:mirror_count].flip(0).chunk(2, 1)
        bias = torch.cat([self.bias, self.bias[:mirror_count].flip(0) - MIRROR_PENALTY])
        return torch.cat([words, torch.cat([-odd, even], 1)]), bias
