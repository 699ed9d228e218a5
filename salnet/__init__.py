"""Weakly supervised image classification, localisation and anomaly detection."""

import lazy_loader

from salnet.utils.imports import isolate_imports

__version__ = "0.5.0"

# __init__.pyi lists the public names. Each is imported on first use.
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with isolate_imports():
        return _import_attribute(name)
