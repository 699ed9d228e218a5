"""One pass over the images before training, for errors, fingerprints, duplicates and parts."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import torch

from salnet.data.dataset import Dataset, Sample
from salnet.data.fingerprints import Fingerprint, compute_file_digest, compute_fingerprint
from salnet.data.images.loading import Crop, MaskedImage, Source, apply_roi, get_source_path
from salnet.data.images.roi import WHOLE_IMAGE, Roi
from salnet.data.splits.duplicates import group_duplicates
from salnet.data.splits.groups import join_groups
from salnet.data.splits.parts import find_parts
from salnet.utils.devices import parallel_map
from salnet.utils.errors import ImageError, SalnetError
from salnet.utils.runtime import Runtime
from salnet.utils.storage import compute_code_key, compute_key, read_tensors, write_tensors

# By pixel digest: the least digest among the image's duplicates, and among its part's shots.
type Matches = dict[str, tuple[str, str]]
# Fingerprints by file key, and their matches.
_CACHE_DECODER = msgspec.json.Decoder(tuple[dict[str, Fingerprint], Matches])


def check_images(
    dataset: Dataset, runtime: Runtime, skip_unreadable: bool = False, remedy: str = ""
) -> tuple[Dataset, list[str]]:
    """Fingerprint every image of `dataset`, and merge groups that share a duplicate or a part.

    Args:
        dataset: as loaded.
        runtime: the cache and ranks.
        skip_unreadable: whether to drop unreadable images instead of raising `SalnetError`.
        remedy: appended to that error's advice.

    Returns:
        The readable samples, and an error message for each of the others.
    """
    sources = [apply_roi(sample.source, dataset.roi) for sample in dataset.samples]
    results, matches = _load_or_compute(sources, runtime, dataset.infers_parts)
    errors = list(dict.fromkeys(str(item) for item in results if isinstance(item, ImageError)))
    if errors and not skip_unreadable:
        lines = "\n  ".join([f"{len(errors)} image(s) cannot be read:", *errors])
        raise SalnetError(f"{lines}\nReplace or remove them{remedy}.")
    readable = dataset.with_samples(
        _add_fingerprint(sample, result) if isinstance(result, Fingerprint) else None
        for sample, result in zip(dataset.samples, results, strict=True)
    )
    if dataset.test and not readable.test:
        raise SalnetError(f"None of the test images can be read, such as {dataset.test[0].path}.")
    samples = readable.samples
    parts = [matches[sample.pixel_digest][1] for sample in samples]
    groups = join_groups(samples, parts, with_originals=dataset.infers_parts)
    digests = [matches[sample.pixel_digest][0] for sample in samples]
    grouped = [
        replace(sample, duplicate_group=digest, group=group, source_group=sample.group)
        for sample, digest, group in zip(samples, digests, groups, strict=True)
    ]
    return readable.with_samples(grouped), errors


def add_fingerprints(samples: list[Sample], roi: Roi = WHOLE_IMAGE) -> list[Sample]:
    """Fingerprint `samples` without grouping them. Raises the first `ImageError`."""
    results = parallel_map(compute_fingerprint, [apply_roi(item.source, roi) for item in samples])
    return list(map(_add_fingerprint, samples, results))


def check_unchanged(sample: Sample) -> None:
    """Raise `SalnetError` if the file of `sample` has changed since it was fingerprinted."""
    if (path := get_source_path(sample.source)) and compute_file_digest(path) != sample.digest:
        raise SalnetError(f"{path} changed during the run. Start the run again.")


def _add_fingerprint(sample: Sample, result: Fingerprint | ImageError) -> Sample:
    if isinstance(result, ImageError):
        raise result
    return replace(sample, digest=result.file_digest, fingerprint=result)


def _load_or_compute(
    sources: list[Source], runtime: Runtime, infers_parts: bool
) -> tuple[list[Fingerprint | ImageError], Matches]:
    """Return fingerprints and matches, cached under all the files' content."""
    distributed = runtime.distributed
    keys = distributed.all_gather(list(parallel_map(_compute_file_key, distributed.shard(sources))))
    name = compute_key(compute_code_key("data"), sorted(keys), infers_parts)
    path = runtime.cache_directory / "learned" / name
    stored = distributed.compute_on_rank_zero(lambda: read_tensors(path) if all(keys) else None)
    if stored:
        cached, matches = _CACHE_DECODER.decode(stored["json"].numpy().data)
        results = [cached.get(k) or compute_fingerprint(sources[i]) for i, k in enumerate(keys)]
        if {item.digest for item in results if isinstance(item, Fingerprint)} == matches.keys():
            return results, matches
    compute = partial(compute_fingerprint, with_preview=infers_parts)
    results = runtime.map_sharded(compute, sources, "Checking")
    readable = {index: item for index, item in enumerate(results) if isinstance(item, Fingerprint)}
    matches = _match_images(list(readable.values()), [sources[i] for i in readable], runtime)
    for index, item in readable.items():
        results[index] = readable[index] = replace(item, preview=b"")
    is_unchanged = all(item.file_digest in keys[index] for index, item in readable.items())
    if is_unchanged and all(keys) and distributed.rank == 0:
        cached = {keys[index]: item for index, item in readable.items()}
        content = bytearray(msgspec.json.encode((cached, matches)))
        with suppress(SalnetError):  # the cache may be read-only
            write_tensors(path, {"json": torch.frombuffer(content, dtype=torch.uint8)})
    return results, matches


def _match_images(items: list[Fingerprint], sources: list[Source], runtime: Runtime) -> Matches:
    """Group duplicates, and find parts among one image of each group, if they have previews."""
    groups = group_duplicates(items, sources)
    previews = {item.digest: item.preview for item in items}
    names = sorted({name for name in groups if previews[name]})
    indices = find_parts([previews[name] for name in names], runtime)
    parts = {name: names[index] for name, index in zip(names, indices, strict=True)}
    return {
        item.digest: (group, parts.get(group, group))
        for item, group in zip(items, groups, strict=True)
    }


def _compute_file_key(source: Source) -> str:
    """Return all that determines the pixels of `source`, or "" unless it is a readable file."""
    if isinstance(source, MaskedImage):
        file_key = _compute_file_key(source.source)
        return file_key and f"{file_key} {compute_key(source.roi.text)}"
    with suppress(OSError):
        if (path := get_source_path(source)) and path.is_file():
            box = source.box if isinstance(source, Crop) else None
            return f"{compute_file_digest(path)} {path.suffix!a} {box}"
    return ""
