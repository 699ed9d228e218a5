"""Learning visual words with k-means, and assigning them to floating-point descriptors."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from salnet.features.dense.sift import DenseSift, canonicalize_mirror
from salnet.features.gradients import apply_straight_through
from salnet.features.whitening import compute_mean_and_covariance, compute_whitening
from salnet.kernels.dispatch import is_tracing
from salnet.kernels.words import MIRROR_PENALTY
from salnet.neighbors.kmeans import run_kmeans

type Span = tuple[int, int]  # a range of word indices; it implies their mirror images

# Full whitening, with a power of 0.5, cross-validates worse and amplifies rounding.
_WHITENING_POWER, _VARIANCE_FLOOR = 0.25, 0.05
# Three parts of 512 words are as accurate as 1,000 shared words. Smaller parts are not.
_PART_COUNT, PARTITIONED_SIZE = 3, 1536
_MIN_SAMPLES_PER_WORD = 10
_ALIGNMENT = 32  # of a part's first word, so that no tile of the kernel straddles two parts
_BLOCK_SCORES = {"cpu": 1 << 19, "cuda": 1 << 27}  # on a CPU, a block fits L2
_TRACED_SCORES = 1 << 22  # per image. A trace unrolls the blocks, so they are large
_CANDIDATES, _SHARPNESS = 8, 4  # the last candidate's soft vote is e^-4 of the first's


class Codebook(NamedTuple):
    """A descriptor d is assigned the argmax of `words @ d + bias`."""

    words: Tensor  # [V, F]
    bias: Tensor  # [V]


def can_partition(word_count: int, scale_count: int, mirror: bool) -> bool:
    """Return whether groups of adjacent scales may each have a part of the codebook."""
    is_large = word_count >= PARTITIONED_SIZE and scale_count >= _PART_COUNT
    return mirror and word_count % 2 == 0 and is_large


def partition_codebook(word_count: int, sample_counts: Tensor, mirror: bool) -> list[Span]:
    """Return the span of each scale, from the scales' `sample_counts` [S]."""
    scale_count = len(sample_counts)
    bounds = [scale_count * part // _PART_COUNT for part in range(_PART_COUNT + 1)]
    groups = [range(start, end) for start, end in pairwise(bounds)]
    min_samples = min(int(sample_counts[list(group)].sum()) for group in groups)
    has_samples = min_samples * _PART_COUNT >= _MIN_SAMPLES_PER_WORD * word_count
    if not (has_samples and can_partition(word_count, scale_count, mirror)):
        return [(0, word_count)] * scale_count
    half = word_count // 2
    starts = [half * part // _PART_COUNT // _ALIGNMENT * _ALIGNMENT for part in range(_PART_COUNT)]
    spans = pairwise([*starts, half])
    return [span for span, group in zip(spans, groups, strict=True) for _ in group]


def list_span_words(span: Span, word_count: int, device: torch.device) -> Tensor:
    """Return the indices of the words in `span`, followed by those of their mirror images."""
    indices = torch.arange(*span, device=device)
    is_whole = span == (0, word_count)
    return indices if is_whole else torch.cat([indices, word_count - 1 - indices.flip(0)])


def learn_codebook(
    descriptors: Tensor, size: int, seed: int, device: torch.device, mirror: bool, whiten: bool
) -> Codebook:
    """Cluster `descriptors` [D, 128] into `size` words.

    With `mirror`, word `size` - 1 - i is the mirror image of word i. With `whiten`, words are
    compared by angle after whitening, which is linear and so costs nothing at inference.
    """
    points = descriptors
    if mirror:
        points = canonicalize_mirror(points, DenseSift.mirror(points))
    if whiten:
        flip = DenseSift.mirror if mirror else torch.clone
        mean, covariance = compute_mean_and_covariance(points, flip)
        covariance /= covariance.diagonal().mean().clamp(min=1e-12)
        covariance.diagonal().add_(_VARIANCE_FLOOR)
        matrix = compute_whitening(covariance, power=_WHITENING_POWER, symmetric=True).float()
        points = F.normalize((points - mean) @ matrix, dim=1)
    words = run_kmeans(points, -(-size // 2) if mirror else size, seed, device, spherical=whiten)
    if mirror:
        if size % 2:
            words[-1] = (words[-1] + DenseSift.mirror(words[-1])) / 2
        words = torch.cat([words, DenseSift.mirror(words[: size // 2]).flip(0)])
    bias = -words @ matrix @ mean if whiten else -0.5 * words.square().sum(1)
    if mirror:
        bias[-(size // 2) :] -= MIRROR_PENALTY
    return Codebook(words @ matrix if whiten else words, bias)


def assign_words(descriptors: Tensor, codebook: Codebook) -> Tensor:
    """Return the word indices [...] of `descriptors` [..., F]."""
    if is_tracing():  # the batch size stays symbolic
        blocks = _iterate_scores(descriptors, codebook, _TRACED_SCORES)
        return torch.cat([scores.argmax(-1) for scores in blocks], -1)
    rows = (descriptors.half() if descriptors.is_cuda else descriptors).flatten(0, -2)
    blocks = _iterate_scores(rows, codebook, _BLOCK_SCORES.get(rows.device.type, 1 << 24))
    # NumPy's argmax is vectorized on a CPU, and torch's is not.
    words = [torch.from_numpy(s.numpy().argmax(1)) if s.is_cpu else s.argmax(1) for s in blocks]
    return torch.cat(words).view(descriptors.shape[:-1])


def compute_word_votes(descriptors: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor]:
    """Return the top words [B, D, k] of `descriptors` [B, D, F], and their votes [B, D, k].

    The votes are 1, 0, 0, ..., with the gradient of a softmax over those k scores.
    """
    count = min(_CANDIDATES, len(codebook.words))
    top = [scores.topk(count) for scores in _iterate_scores(descriptors, codebook, _TRACED_SCORES)]
    scores = torch.cat([block.values for block in top], 1)
    spread = (scores[..., :1] - scores[..., -1:]).detach().clamp(min=1e-3)
    hard_votes = (torch.arange(count, device=scores.device) == 0).float()
    votes = apply_straight_through(hard_votes, (scores * (_SHARPNESS / spread)).softmax(2))
    return torch.cat([block.indices for block in top], 1), votes


def _iterate_scores(descriptors: Tensor, codebook: Codebook, max_scores: int) -> Iterator[Tensor]:
    words, bias = codebook.words.to(descriptors.dtype), codebook.bias.to(descriptors.dtype)
    for block in descriptors.split(max(1, max_scores // len(words)), -2):
        yield F.linear(block, words, bias)
