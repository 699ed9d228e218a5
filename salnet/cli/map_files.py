"""The overlays and masks that `salnet predict` writes. Each replaces only its own image's."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from salnet.methods.rendering import encode_image
from salnet.utils.devices import parallel_map
from salnet.utils.files import write_atomically

_DIGEST_KEY = "salnet source"  # a PNG text chunk


def write_maps(
    renderers: Sequence[Callable[[], Image.Image]],
    sources: list[Path],
    directory: Path,
    suffix: str,
) -> list[Path]:
    """Write each of `renderers`' images in `directory`, named after its source."""
    paths = assign_paths(sources, directory, suffix)

    def write_image(index: int) -> Path:
        metadata = PngInfo()
        metadata.add_text(_DIGEST_KEY, _compute_digest(sources[index]))
        content = encode_image(renderers[index](), "PNG", compress_level=1, pnginfo=metadata)
        write_atomically(paths[index], content, durable=False)
        return paths[index]

    return list(parallel_map(write_image, range(len(sources))))


def assign_paths(sources: list[Path], directory: Path, suffix: str) -> list[Path]:
    """Return `directory/<stem><suffix>` for each of `sources`, numbered if that is another's."""
    paths: list[Path] = []
    owners: dict[str, str | None] = {}  # digests, by name as a case-insensitive file system sees it
    for source in sources:
        digest, path = _compute_digest(source), directory / (source.stem[:60] + suffix)
        numbered_path = directory / f"{source.stem[:48]}-{int(digest[:14], 16)}{suffix}"
        owner = _read_digest(path) if os.path.lexists(path) else digest
        owner = owners.setdefault(unicodedata.normalize("NFD", path.name).casefold(), owner)
        paths.append(path if owner == digest and not numbered_path.exists() else numbered_path)
    return paths


def _compute_digest(source: Path) -> str:
    """Overlays get shared, so they record a digest of the path and not the path itself."""
    path = os.path.normcase(os.path.join(os.path.realpath(source), source.stem))
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def _read_digest(path: Path) -> str | None:
    if path.is_file():
        with suppress(OSError, SyntaxError, ValueError), PngImageFile(path) as image:
            return image.info.get(_DIGEST_KEY)
    return None
