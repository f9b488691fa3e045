"""SGLang's modules and their names, by their path below `srt`."""

import importlib
from typing import Any

from ...recorder.places import find

PACKAGE = "sglang"


def module(path: str) -> Any:
    return importlib.import_module(f"{PACKAGE}.srt.{path}")


def part(path: str) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(module(owner), name)


def replace(path: str, **replacements: Any) -> None:
    """Attributes of a class or a module, where this release has them."""
    owner = find(PACKAGE, path) or _module_if_there(path)
    for name, replacement in replacements.items():
        if hasattr(owner, name):
            setattr(owner, name, replacement)


def _module_if_there(path: str) -> Any:
    try:
        return module(path)
    except ImportError:
        return None


def nothing(*_: Any, **__: Any) -> None:
    pass
