"""Compilation with numba, and its disk cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pickle import UnpicklingError
from typing import Any, ClassVar

import numba
from numba.core.codegen import get_host_cpu_features
from numba.extending import typeof_impl

from salnet.utils.storage import compute_code_key

_override = vars(numba.config)["CPU_FEATURES"]  # None unless the environment sets it
_flags = get_host_cpu_features() if _override is None else _override
CPU_FEATURES = {flag[1:] for flag in _flags.split(",") if flag.startswith("+")}

jit: Any = partial(numba.njit, nogil=True, fastmath=True, error_model="numpy")


class Kernel:
    """Decorator that compiles a function on first use, for calls from Python or other kernels.

    A cache that is unwritable, full or damaged costs only the compilation time.
    """

    _use_disk_cache: ClassVar[bool] = True

    def __init__(self, function: Callable[..., Any]) -> None:
        # numba names cache files after the function, and does not track the files that it calls.
        function.__qualname__ += f"_{compute_code_key('kernels')[:12]}"
        self._cached = self._uncached = jit(function)
        with suppress(RuntimeError):  # no writable cache directory
            self._cached = jit(function, cache=True)

    @property
    def dispatcher(self) -> Any:
        """The numba function."""
        return self._cached if Kernel._use_disk_cache else self._uncached

    def __call__(self, *arguments: object) -> Any:
        """Run the compiled function on `arguments`."""
        try:
            return self.dispatcher(*arguments)
        except (OSError, EOFError, ValueError, UnpicklingError, numba.NumbaError):
            Kernel._use_disk_cache = False
            return self.dispatcher(*arguments)


typeof_impl.register(Kernel, lambda kernel, _: numba.typeof(kernel.dispatcher))
