"""The Python API of kvforensics: boot-log forensics and ledger replay for multi-rank SGLang servers.
May import: nothing heavy until a name is used, since the recorder loads this package inside every scheduler."""

from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api import InputError, analyze, compare, diff, history, read_events, reproduce

__all__ = ["InputError", "analyze", "compare", "diff", "history", "read_events", "reproduce"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kvforensics' has no attribute {name!r}")
    from . import api

    return getattr(api, name)
