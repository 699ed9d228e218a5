"""The data and cache directories, atomic writes and CSV."""

import csv
import errno
import io
import os
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import platformdirs

from salnet.utils.errors import SalnetError


def get_data_directory() -> Path:
    """Return $SALNET_DATA, or the platform's default."""
    return Path(os.getenv("SALNET_DATA") or platformdirs.user_data_dir("salnet")).expanduser()


def get_cache_directory() -> Path:
    """Return $SALNET_CACHE, or the platform's default."""
    return Path(os.getenv("SALNET_CACHE") or platformdirs.user_cache_dir("salnet")).expanduser()


def write_atomically(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Replace `path` with all of `content`, or leave it unchanged. `durable` calls fsync."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.salnet-part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if os.path.exists(temporary_path):
            temporary_path.unlink()
        remedy = "Choose another path."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space there: `salnet cache --clear` may help."
        elif path.is_relative_to(get_cache_directory()):
            remedy = "Set SALNET_CACHE to another directory."
        raise SalnetError(f"Cannot write {path}: {error.strerror}. {remedy}") from error


def check_writable(path: Path) -> None:
    """Create the parent directory of `path`, and raise `SalnetError` if it cannot be written."""
    if path.is_dir():
        raise SalnetError(f"Cannot write {path}: it is a directory. Give a file name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        reason = "it is a file, not a directory" if error.errno == errno.EEXIST else error.strerror
        raise SalnetError(f"Cannot write in {path.parent}: {reason}.") from error


def format_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Return `header` and `rows` as CSV, escaping text that a spreadsheet would evaluate."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(_format_cell, row) for row in rows)
    return text.getvalue()


def _format_cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else f"{value:.6f}"
