"""The feature cache: fitted extractors, and each image's cells."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import median_low
from weakref import WeakValueDictionary

import msgspec
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from salnet.data.dataset import Dataset, Sample, get_fingerprints
from salnet.data.fingerprints import compute_file_digest
from salnet.data.labels.mask_loading import load_mask
from salnet.data.validation import check_unchanged
from salnet.features.base import FeatureExtractor
from salnet.features.cells import Level, Levels
from salnet.features.encoding import encode, raise_if_error
from salnet.features.registry import build_extractor
from salnet.features.training_images import TrainingImages
from salnet.utils import storage
from salnet.utils.devices import parallel_map
from salnet.utils.errors import SalnetError
from salnet.utils.runtime import Runtime

# By the id of a Runtime, so that all the scales and baselines of one run share a lease.
_leases: WeakValueDictionary[int, storage.CacheLease] = WeakValueDictionary()


class FeatureCache:
    """The cells that a fitted `extractor` computes, stored by the digest of each image's pixels."""

    def __init__(self, extractor: FeatureExtractor, runtime: Runtime) -> None:
        self.extractor, self._runtime = extractor, runtime
        self._lease = _leases.setdefault(id(runtime), storage.CacheLease())
        self.key = _compute_extractor_key(extractor, dict(extractor.state_dict()))

    def get_cells(
        self, samples: Sequence[Sample], description: str, keep: bool = True
    ) -> Iterator[Levels]:
        """Yield the cells [1, G, F] of `samples`. Missing ones are computed; `keep` stores them."""
        directory = self._runtime.cache_directory / "features" / self.key
        paths = [directory / sample.pixel_digest for sample in samples]
        is_missing = [not storage.touch_entry(path) for path in paths]
        sources = (sample.source for sample in compress(samples, is_missing))
        with closing(encode(self.extractor, sources, to_host=True)) as results:
            for index, sample in self._runtime.track(enumerate(samples), description, len(samples)):
                if is_missing[index]:
                    levels = raise_if_error(next(results))
                elif tensors := storage.read_tensors(paths[index]):
                    height, width = tensors.pop("size").tolist()
                    thumbnails = tensors.pop("thumbnails")
                    features = [tensors[str(level)] for level in range(len(tensors))]
                    yield self.extractor.attach_geometry(features, [(height, width)], thumbnails)
                    continue
                else:  # corrupt, or evicted by another process
                    (result,) = encode(self.extractor, [sample.source], to_host=True)
                    levels = raise_if_error(result)
                if keep:
                    check_unchanged(sample)
                    tensors = {str(i): cells.features for i, cells in enumerate(levels.values())}
                    first = next(iter(levels.values()))
                    assert first.thumbnails is not None
                    tensors |= {
                        "size": torch.tensor(first.sizes[0]),
                        "thumbnails": first.thumbnails,
                    }
                    storage.write_tensors(paths[index], tensors, self._lease)
                yield levels


class TrainingFeatures(FeatureCache):
    """Fits `extractor` to the training images of `dataset`, or restores it, and serves cells."""

    def __init__(
        self, extractor: FeatureExtractor, dataset: Dataset, seed: int, runtime: Runtime
    ) -> None:
        lease = _leases.setdefault(id(runtime), storage.CacheLease())
        self._dataset, self.samples, self._seed = dataset, dataset.train + dataset.val, seed
        extractor.typical_size = median_low(item.size for item in get_fingerprints(dataset.train))
        extractor.set_roi(dataset.roi)
        samples = [sample for sample in dataset.train if not sample.is_borderline] or dataset.train
        images = TrainingImages(samples, extractor.pixel_scale, seed, runtime, dataset.roi)
        with runtime.time_stage("prepare features"):
            if extractor.to(runtime.device).learns_from_images:
                file_digests = _digest_external_files(extractor)
                digests = sorted(sample.pixel_digest for sample in samples)
                digests += [digest for _, digest in file_digests]
                key = _compute_extractor_key(extractor, seed, digests)
                path = runtime.cache_directory / "learned" / key
                fit = partial(_fit_extractor, extractor, images, file_digests)
                state = storage.load_or_compute(path, fit, runtime.distributed, lease)
                extractor.load_state_dict(state)
            else:
                extractor.fit(images, seed)
            super().__init__(extractor, runtime)

    @property
    def levels(self) -> list[Level]:
        """The extractor's levels."""
        return self.extractor.levels

    @property
    def fixed_grid(self) -> bool:
        """Whether every image has the grids of `levels`."""
        return self.extractor.fixed_grid

    def read_rows(self, rows: Sequence[int], description: str) -> Iterator[Levels]:
        """Yield the cells of `samples` at `rows`. Validation images follow the training images."""
        return self.get_cells([self.samples[row] for row in rows], description)

    def get_excluded_cells(self, level: int) -> Tensor | None:
        """Return the cells of `level` outside each image's mask, bool [N, G], if any has one."""
        if all(sample.mask is None for sample in self.samples):
            return None
        rows = parallel_map(partial(self._find_excluded_cells, level), self.samples)
        return pad_sequence(list(rows), batch_first=True)

    def build_variant(
        self, changes: Mapping[str, object], relearn: bool = True
    ) -> "TrainingFeatures":
        """Apply `changes` to the extractor's settings, keeping its state unless `relearn`."""
        extractor = build_extractor(msgspec.to_builtins(self.extractor.settings) | dict(changes))
        extractor.pixel_scale = self.extractor.pixel_scale
        if relearn:
            return TrainingFeatures(extractor, self._dataset, self._seed, self._runtime)
        extractor.set_roi(self.extractor.roi)
        extractor.to(self._runtime.device).load_state_dict(self.extractor.state_dict())
        variant = copy.copy(self)
        FeatureCache.__init__(variant, extractor, self._runtime)
        return variant

    def _find_excluded_cells(self, level: int, sample: Sample) -> Tensor:
        size = self.extractor.compute_decoded_size(get_fingerprints([sample])[0].size)
        grid = self.extractor.get_grids(size)[level]
        if (mask := load_mask(sample)) is None:
            return torch.zeros(grid.cell_count, dtype=torch.bool)
        return ~grid.find_covered_cells(self.extractor.roi.crop(mask))


def _compute_extractor_key(extractor: FeatureExtractor, *inputs: object) -> str:
    code_key = storage.compute_code_key("data", "kernels", "neighbors", "features")
    config = extractor.get_config() | {"max_side": extractor.max_side}  # explicit or derived
    if extractor.roi.text:
        config["roi"] = extractor.roi.text
    precision = extractor.get_precision_key()
    return storage.compute_key(code_key, config, extractor.pixel_scale, precision, inputs)


def _digest_external_files(extractor: FeatureExtractor) -> list[tuple[Path, str]]:
    parts = [part for part in extractor.modules() if isinstance(part, FeatureExtractor)]
    paths = [path for part in parts for path in part.list_external_files()]
    return [(path, compute_file_digest(path)) for path in paths]


def _fit_extractor(
    extractor: FeatureExtractor, images: TrainingImages, file_digests: list[tuple[Path, str]]
) -> storage.Tensors:
    extractor.fit(images, images.seed)
    if changed := set(file_digests) ^ set(_digest_external_files(extractor)):
        raise SalnetError(f"{min(changed)[0]} changed during the run. Start the run again.")
    return {name: value.cpu() for name, value in extractor.state_dict().items()}
