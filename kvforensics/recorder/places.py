"""Finds SGLang's classes and functions by their path below `srt`, and replaces functions."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def find(package: str, path: str) -> Any:
    """None if this release lacks it."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(f"{package}.srt.{module}"), name, None)
    except Exception:
        return None


def replace_everywhere(package: str, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Other modules have imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and vars(module).get(function.__name__) is function:
            vars(module)[function.__name__] = replacement
