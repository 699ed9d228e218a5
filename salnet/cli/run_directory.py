"""The run directory: locked during a run, and never left with the files of two runs."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

import salnet
from salnet.model.classifier import Classifier
from salnet.model.serialization import FILE_NAME
from salnet.utils.errors import SalnetError
from salnet.utils.files import write_atomically

_TABLES = ("predictions.csv", "validation.csv", "review.csv")
# In the order of installation, so that metrics.json marks a complete run.
_FILE_NAMES = (FILE_NAME, *_TABLES, "config.yaml", "report.html", "metrics.json")


class RunDirectory:
    """A directory that may receive a run. Construction completes any interrupted `save` there.

    Args:
        path: the directory, which need not exist.
        overwrite: whether a finished run there may be replaced.
        key: identifies the settings, since a command may always repeat its own interrupted save.
    """

    def __init__(self, path: Path, overwrite: bool, key: str = "") -> None:
        self.path, self.scratch = path, path / ".unfinished"
        self._staged = self.scratch / f"staged-{key}"
        self._overwrite = overwrite or self._staged.exists()
        for staged in list(self.scratch.glob("staged-*")):
            with suppress(Timeout), FileLock(self.scratch / "lock", blocking=False):
                self._install(staged)
        self._check_files()

    def _check_files(self) -> None:
        for file in (self.path / name for name in _FILE_NAMES):
            if file.is_dir():
                raise SalnetError(f"{file} is a directory. Choose another output=DIR.")
            if file.exists() and not self._overwrite:
                remedy = "Choose another output=DIR, or pass overwrite=true."
                raise SalnetError(f"{self.path} already holds {file.name}. {remedy}")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the directory. If the block succeeds, delete its scratch files."""
        lock = FileLock(self.scratch / "lock", blocking=False)
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise SalnetError(f"Another run is using {self.path}. Choose another output.") from None
        except OSError as error:
            raise SalnetError(f"Cannot write to output={self.path}: {error.strerror}.") from error
        try:
            self._check_files()  # another run may have finished since construction
            yield
        finally:
            lock.release()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def save(self, model: Classifier, texts: Mapping[str, str]) -> None:
        """Write `model`, and `texts` by file name, and only then replace the previous run."""
        partial = self.scratch / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        salnet.save(model, partial / FILE_NAME)
        for name, text in texts.items():
            write_atomically(partial / name, text)
        self._install(partial.replace(self._staged))

    def _install(self, staged: Path) -> None:
        """Idempotent. At every step, the visible files all belong to the visible model."""
        if (staged / FILE_NAME).exists():
            for name in reversed(_FILE_NAMES[1:]):
                (self.path / name).unlink(missing_ok=True)
        for name in _FILE_NAMES:
            if (staged / name).exists():
                (staged / name).replace(self.path / name)
        staged.rmdir()
