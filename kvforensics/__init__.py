"""Boot-log forensics and ledger replay for multi-rank SGLang servers.

The names below are imported on first use, since the recorder loads this package inside every scheduler process.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvforensics.api import InputError, analyze, diff, history, read_events, reproduce

__all__ = ["InputError", "analyze", "diff", "history", "read_events", "reproduce"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kvforensics' has no attribute {name!r}")
    from kvforensics import api

    return getattr(api, name)
