"""Deferred imports that leave the host program's state unchanged."""

import os
import pkgutil
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Set on import by scikit-learn, threadpoolctl, torch._dynamo and Lightning.
_LIBRARY_VARIABLES = (
    "KMP_DUPLICATE_LIB_OK",
    "KMP_INIT_AT_FORK",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
    "USE_LIBUV",
)


@contextmanager
def isolate_imports() -> Iterator[None]:
    """Revert the import side effects of third-party libraries. Wrap only import statements."""
    unset_variables = [name for name in _LIBRARY_VARIABLES if name not in os.environ]
    initial_state, expected = random.getstate(), random.Random()
    expected.setstate(initial_state)
    expected.getrandbits(24)  # rich draws this once, on import
    try:
        with warnings.catch_warnings():
            yield
    finally:
        if random.getstate() == expected.getstate():  # any other draw is the host's
            random.setstate(initial_state)
        for name in unset_variables:
            os.environ.pop(name, None)


def import_object(qualified_name: str) -> object:
    """Import `package.module:name` under `isolate_imports`."""
    with isolate_imports():
        return pkgutil.resolve_name(qualified_name)
