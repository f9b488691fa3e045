"""Real allocators, buffers and a radix tree on a torch device."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch asks for it; nothing here uses it
    from kvforensics.replay.engine.core import Audit, Engine, Layout

__all__ = ["Audit", "Engine", "Layout"]
