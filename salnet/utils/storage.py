"""Checksummed tensor files under content keys, and eviction from the cache directory."""

import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import SalnetError
from salnet.utils.files import write_atomically

Tensors = dict[str, Tensor]
_LIBRARIES = ("torch", "kornia", "numba", "timm", "pillow")
_ENTRY_PATH = re.compile(r"(.*/)(?:learned|features/[0-9a-f]{32})/[0-9a-f]{32}")
# Only these names are ever removed, since the cache directory may hold other files.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.salnet-part")


class CacheLease:
    """One run's use of the cache. Its writes evict no entry used since `start_time`."""

    def __init__(self) -> None:
        self.start_time, self.bytes_until_eviction = time.time(), 0.0


def compute_key(*parts: object) -> str:
    """Return 32 hexadecimal digits that identify `parts`: tensors, JSON, or objects by `repr`."""
    return hashlib.sha256(json.dumps(parts, default=_serialize_part).encode()).hexdigest()[:32]


@cache
def compute_code_key(*subpackages: str) -> str:
    """Return a key of the source in salnet's `subpackages`, and of the library versions."""
    package = Path(__file__).parents[1]
    paths = sorted(path for name in subpackages for path in (package / name).rglob("*.py"))
    return compute_key([path.read_bytes() for path in paths], list(map(version, _LIBRARIES)))


def write_tensors(path: Path, tensors: Tensors, lease: CacheLease | None = None) -> None:
    """Write `tensors` to `path`. If that is a cache entry, keep the cache within its limit."""
    lease = lease or CacheLease()
    content = safetensors.torch.save({k: v.cpu().contiguous() for k, v in tensors.items()})
    content += _compute_checksum(path, content)  # detects a torn write, so fsync is not needed
    try:
        write_atomically(path, content, durable=False)
    except SalnetError:  # another process may have just removed the empty directory
        write_atomically(path, content, durable=False)
    if match := _ENTRY_PATH.fullmatch(path.absolute().as_posix()):
        touch_entry(path)
        lease.bytes_until_eviction -= len(content)
        if lease.bytes_until_eviction < 0:
            limit = get_cache_limit()
            size = evict_entries(Path(match[1]), 0.9 * limit, lease.start_time)
            lease.bytes_until_eviction = 0.1 * max(limit, size)  # amortizes the directory scan


def read_tensors(path: Path) -> Tensors | None:
    """Return the tensors in `path`, or None if it is missing or corrupt."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    touch_entry(path)
    content, checksum = stored[:-4], stored[-4:]
    return safetensors.torch.load(content) if checksum == _compute_checksum(path, content) else None


def load_or_compute(
    path: Path | None,
    compute: Callable[[], Tensors],
    distributed: DistributedContext,
    lease: CacheLease | None = None,
) -> Tensors:
    """Read `path` on rank 0. If that fails, call `compute` on all ranks, and store the result."""
    tensors = distributed.compute_on_rank_zero(lambda: read_tensors(path)) if path else None
    if tensors is None:
        tensors = compute()
        if path and distributed.rank == 0:
            write_tensors(path, tensors, lease)
    return tensors


def touch_entry(path: Path) -> bool:
    """Record a use of `path` in its modification time, and return whether it exists."""
    with suppress(OSError):  # it may be missing or read-only
        os.utime(path, (time.time(),) * 2)  # the leases' clock, not the file server's
    return os.path.exists(path)


def get_cache_limit() -> float:
    """Return the cache's size limit in bytes."""
    text = os.environ.get("SALNET_CACHE_LIMIT_GB") or "20"
    with suppress(ValueError):
        if float(text) >= 0:
            return 1e9 * float(text)
    raise SalnetError(f"SALNET_CACHE_LIMIT_GB must be a number of gigabytes, not {text!r}.")


def evict_entries(cache_directory: Path, max_bytes: float, used_before: float) -> int:
    """Remove least recently used entries down to `max_bytes`, and return the remaining bytes.

    Only entries last used before the time `used_before` are removed.
    """
    directories = [*cache_directory.glob("features/" + 32 * "[0-9a-f]")]
    entries = []
    for directory in [cache_directory / "learned", *directories]:
        with suppress(OSError), os.scandir(directory) as files:  # other processes evict too
            for file in files:
                if _ENTRY_NAME.fullmatch(file.name):
                    with suppress(OSError):
                        entries.append((file.stat().st_mtime, file.stat().st_size, file.path))
    total_size = sum(size for _, size, _ in entries)
    for last_use, size, path in sorted(entries):
        if total_size <= max_bytes or last_use >= used_before:
            break
        total_size -= size
        with suppress(OSError):
            os.unlink(path)
            os.rmdir(os.path.dirname(path))  # fails unless it is empty
    return total_size


def _serialize_part(part: object) -> object:
    if not isinstance(part, Tensor):
        return repr(part)
    content = part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return [part.shape, hashlib.sha256(content.data).hexdigest()]


def _compute_checksum(path: Path, content: bytes) -> bytes:
    name = f"{path.parent.name}/{path.name}".encode()  # so that a misplaced copy fails too
    return zlib.crc32(content, zlib.crc32(name)).to_bytes(4, "little")
