"""A clone of SGLang has none of its compiled modules, such as the Rust tree. It borrows those of the installed one."""

import importlib.abc
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec
from typing import Any

from .parts import PACKAGE


class _Lender(importlib.abc.MetaPathFinder):
    """It is asked last, so a module that the clone has built is its own."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        *packages, _module = name.split(".")
        folders = (os.path.join(root, *packages) for root in sys.path) if packages[:1] == [PACKAGE] else ()
        found = (FileFinder(folder, (ExtensionFileLoader, EXTENSION_SUFFIXES)).find_spec(name) for folder in folders)
        return next((spec for spec in found if spec and spec.loader), None)


def borrow() -> None:
    os.environ["SGLANG_RUST_BUILD_MODE"] = "never"  # a build needs minutes, and the network
    sys.meta_path.append(_Lender())
