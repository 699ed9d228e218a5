"""Bags of dense SIFT words in a spatial pyramid."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, override

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from salnet.features.base import FeatureExtractor, FeatureMap
from salnet.features.cells import Size
from salnet.features.dense import sift
from salnet.features.dense.padded import Images, PaddedBatch, iterate_padded_batches
from salnet.features.dense.pyramid import Pyramid
from salnet.features.dense.sift import DEFAULT_BIN_SIZES, DEFAULT_MAX_SIDE, DenseSift
from salnet.features.gradients import apply_straight_through, sqrt_with_finite_gradient_
from salnet.features.grayscale import to_grayscale
from salnet.features.sift import codebook as codebooks
from salnet.features.sift.cell_map import POINTS_PER_SIDE, SiftMap
from salnet.features.sift.codebook import Codebook, assign_words, compute_word_votes
from salnet.features.sift.settings import MAX_CELLS, SiftSettings
from salnet.features.training_images import TrainingImages
from salnet.kernels.dense_sift import LENGTH, fold, round_folded
from salnet.kernels.dispatch import QuantizedCache, load_kernels
from salnet.kernels.words import QuantizedCodebook, can_quantize

_PYRAMID_KEYS = ("max_side", "levels", "overlap", "mirror", "whiten")
_MIN_MAP_CELLS = 1875  # 800 x 600 pixels
_SAMPLES_PER_WORD = 100
_SQRT_EPSILON = 0.25  # gives an empty bin's root a slope of 1, which is what one vote adds


def build_sift_extractor(settings: SiftSettings) -> FeatureExtractor:
    """Build a map of small cells if `settings.cells` is set, and otherwise a pyramid."""
    return SiftMap(settings) if settings.cells else SiftWords(settings)


class SiftWords(FeatureExtractor):
    """Each cell is the square root of its L1-normalized histogram of words."""

    map_features = LENGTH
    settings: SiftSettings
    words: Tensor  # [V, 128]
    word_bias: Tensor  # [V]
    word_spans: Tensor  # [scales, 2]: the part of the codebook that each scale searches

    def __init__(self, settings: SiftSettings) -> None:
        super().__init__()
        self.settings, self.max_side = settings, settings.max_side or DEFAULT_MAX_SIDE
        bin_sizes, word_count = settings.bin_sizes or DEFAULT_BIN_SIZES, settings.words
        if word_count == "auto":
            word_count = codebooks.PARTITIONED_SIZE
            if not codebooks.can_partition(word_count, len(bin_sizes), settings.mirror):
                word_count = 1000
        self.sift = DenseSift(settings.step, bin_sizes, settings.root_sift)
        self.pyramid = Pyramid(settings.levels, settings.overlap)
        self.levels = self.pyramid.create_levels(
            word_count, "sift", _mirror if settings.mirror else None
        )
        self._spans = [(0, word_count)] * len(bin_sizes)  # `word_spans`, readable in a trace
        self._word_index = QuantizedCache[Any]()
        self.register_buffer("words", torch.zeros(word_count, LENGTH))
        self.register_buffer("word_bias", torch.zeros(word_count))
        self.register_buffer("word_spans", torch.tensor(self._spans))
        self.register_load_state_dict_post_hook(SiftWords._update_spans)  # type: ignore

    @property
    def codebook(self) -> Codebook:
        """The words and their biases, in float32."""
        return Codebook(self.words.float(), self.word_bias.float())

    @override
    def list_scales(self, size: Size) -> list[SiftSettings]:
        settings, defaults = self.settings, SiftSettings()
        if any(getattr(settings, key) != getattr(defaults, key) for key in _PYRAMID_KEYS):
            return [settings]
        count = min(MAX_CELLS, -(-size[0] * size[1] // (POINTS_PER_SIDE * settings.step) ** 2))
        counts = [count >> shift for shift in range(0, count.bit_length(), 2)]
        maps = [replace(settings, cells=n) for n in reversed(counts) if n >= _MIN_MAP_CELLS]
        return [replace(settings, max_side=self.max_side), *maps]

    @override
    def fit(self, images: TrainingImages, seed: int) -> None:
        word_count, mirror = len(self.words), self.settings.mirror
        descriptors, _, scales = sift.sample_descriptors(
            self, self.sift, images, "words", word_count, _SAMPLES_PER_WORD
        )
        scales = scales[:, 0].long()
        sample_counts = scales.bincount(minlength=len(self._spans))
        self._spans = codebooks.partition_codebook(word_count, sample_counts, mirror)
        self.word_spans.copy_(torch.tensor(self._spans))
        spans, distributed = sorted(set(self._spans)), images.runtime.distributed

        def learn_part(span: codebooks.Span) -> Codebook:
            in_part = torch.tensor([other == span for other in self._spans])[scales]
            size = min(word_count, 2 * (span[1] - span[0]))
            options = seed, self.device, mirror, self.settings.whiten
            return codebooks.learn_codebook(descriptors[in_part], size, *options)

        parts = distributed.all_gather(list(map(learn_part, distributed.shard(spans))))
        for span, part in zip(spans, parts, strict=True):
            indices = codebooks.list_span_words(span, word_count, self.device)
            self.words[indices] = part.words.to(self.words)
            self.word_bias[indices] = part.bias.to(self.words)

    @override
    def get_precision_key(self) -> str:
        return "bytes" if self._load_kernels() else super().get_precision_key()

    @override
    def forward(self, images: Images) -> list[Tensor]:
        counts = [self.count_words(batch) for batch in iterate_padded_batches(images, self.device)]
        levels = []
        for cells in self.pyramid.pool(torch.cat(counts)):
            totals = cells.detach().sum(2, keepdim=True).clamp(min=1)
            levels.append(sqrt_with_finite_gradient_(cells, _SQRT_EPSILON) * totals.rsqrt())
        return levels

    def count_words(self, batch: PaddedBatch) -> Tensor:
        """Count each word in each pyramid tile of `batch`: [B, tiles, V]."""
        if batch.pixels.is_floating_point() and torch.is_grad_enabled():
            word_parts, vote_parts = [], []
            for descriptors, indices, part in self._iterate_scales(batch):
                words, votes = compute_word_votes(descriptors, part)
                word_parts.append(indices[words])
                vote_parts.append(votes)
            words, votes = torch.cat(word_parts, 1), torch.cat(vote_parts, 1)
        else:
            words = self.compute_words(batch)[..., None]
            votes = torch.ones(1, device=words.device).expand(words.shape)
        tiles = self.pyramid.assign_tiles(self.sift.get_layout(batch.pixels), batch.sizes)
        bins = torch.add(words, tiles[..., None], alpha=len(self.words))
        counts = votes.new_zeros(words.shape[0], (self.pyramid.tile_count + 1) * len(self.words))
        counts.scatter_add_(1, bins.flatten(1), votes.flatten(1))
        return torch.unflatten(counts, 1, (-1, len(self.words)))[:, :-1]

    def compute_words(self, batch: PaddedBatch) -> Tensor:
        """Return the word [B, D] of each descriptor of `batch`."""
        if sift.is_single_cpu_image(batch.pixels) and (kernels := self._load_kernels()):
            index = self._word_index.get(self.codebook, lambda: kernels.WordIndex(self._quantize()))
            descriptors = self.sift.iterate_descriptors(batch, quantize=True)
            return torch.cat(list(map(index.search, descriptors, self._list_spans(batch))), 1)
        if self._imitates_kernel(batch):
            descriptors, search = self.sift.iterate_descriptors(batch), self._quantize().search
            return torch.cat(list(map(search, descriptors, self._list_spans(batch))), 1)
        scales = self._iterate_scales(batch)
        return torch.cat([indices[assign_words(x, part)] for x, indices, part in scales], 1)

    @override
    def fit_map(self, images: TrainingImages, seed: int) -> None:
        """The map holds descriptors, and needs no codebook."""

    @override
    def compute_feature_map(self, pixels: Tensor, scale: float = 1) -> FeatureMap:
        """Use the first bin size, with the image's shorter side at a third of `max_side`."""
        first = DenseSift(self.sift.step, self.sift.bin_sizes[:1], self.sift.root)
        gray = 255 * to_grayscale(pixels)
        short_side = max(scale * self.max_side / 3, 4 * first.bin_sizes[0])
        size = [round(short_side * min(length / min(gray.shape), 3)) for length in gray.shape]
        gray = F.interpolate(gray[None, None], size, mode="bilinear", antialias=True)[0]
        descriptors = first.compute_descriptors(gray.round().byte())
        return FeatureMap.from_gaussian_model(
            descriptors.unflatten(0, *first.get_layout(gray).shapes)
        )

    def _iterate_scales(self, batch: PaddedBatch) -> Iterator[tuple[Tensor, Tensor, Codebook]]:
        """Yield each scale's descriptors, the indices of its words, and their codebook."""
        rounds = self._imitates_kernel(batch)
        words, bias = self._quantize().dequantize() if rounds else self.codebook
        for x, span in zip(
            self.sift.iterate_descriptors(batch), self._list_spans(batch), strict=True
        ):
            if rounds:
                folded = x @ fold(torch.eye(LENGTH))
                x = apply_straight_through(round_folded(folded), folded)
            indices = codebooks.list_span_words(span, len(words), words.device)
            yield x, indices, Codebook(words[indices], bias[indices])

    def _imitates_kernel(self, batch: PaddedBatch) -> bool:
        """Without the kernel's rounding, 2% of words differ, which moves scores by up to 0.03."""
        return batch.pixels.is_floating_point() and can_quantize(self.words, self.settings.mirror)

    def _list_spans(self, batch: PaddedBatch) -> list[codebooks.Span]:
        """Return the span for each tensor that `DenseSift.iterate_descriptors` yields."""
        scales = zip(self._spans, self.sift.get_layout(batch.pixels).shapes, strict=True)
        return [span for span, (rows, columns) in scales if rows * columns] or self._spans[:1]

    def _quantize(self) -> QuantizedCodebook:
        return QuantizedCodebook.from_float(*self.codebook, self.settings.mirror)

    def _load_kernels(self) -> ModuleType | None:
        return load_kernels("words") if can_quantize(self.words, self.settings.mirror) else None

    def _update_spans(self, _: object) -> None:
        self._spans = [(start, end) for start, end in self.word_spans.tolist()]


def _mirror(histograms: Tensor) -> Tensor:
    return histograms.flip(-1)  # see the order of words in `learn_codebook`
