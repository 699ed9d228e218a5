"""Running faiss in this process, or in a worker where it cannot share one with torch."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from salnet.utils.errors import SalnetError
from salnet.utils.imports import import_object

# On macOS and Windows, faiss and torch each load an OpenMP runtime, and two in a process crash.
USE_WORKER = sys.platform != "linux"
_BACKEND = "salnet.neighbors.faiss_backend:FaissBackend"


def open_faiss() -> Any:
    """Return a new `FaissBackend`, or a worker with the same `call` and `is_alive`."""
    backend_type: Any = _Worker if USE_WORKER else import_object(_BACKEND)
    return backend_type()


def select_faiss_gpu(device: torch.device) -> int | None:
    """Return the CUDA device index on which faiss serves `device`, or None for the CPU."""
    return (device.index or 0) if device.type == "cuda" and _has_gpu() else None


def get_faiss_warning(device: torch.device) -> str | None:
    """Return a warning if faiss has run on the CPU although `device` is a GPU."""
    if device.type != "cuda" or not _has_gpu.cache_info().currsize or _has_gpu():
        return None
    return (
        "faiss finds no GPU, so k-means and neighbour searches ran on the CPU. "
        "Only the faiss-gpu package, for Linux on x86-64, can use one."
    )


@cache
def _has_gpu() -> bool:
    faiss: Any = None if USE_WORKER else import_object("faiss")
    return bool(faiss and faiss.get_num_gpus())


class _Worker:
    """A plain subprocess, since multiprocessing would import the user's script, and so torch."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("faiss_backend.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
        )
        self._stop = weakref.finalize(self, _kill_process, self._process)
        self._lock = threading.Lock()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None  # also False after a fork

    def call(self, *request: object) -> Any:
        with self._lock:
            try:
                pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
                reply = pickle.load(self._process.stdout)
            except BaseException as error:
                self._stop()  # or the next request would get this one's reply
                if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise SalnetError("The faiss worker exited, perhaps out of memory.") from error
                raise
        if isinstance(reply, Exception):
            raise reply
        return reply


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # closes the pipes, and waits
        process.kill()
