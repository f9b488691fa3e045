"""A seeded multi-rank scheduler that knows the truth and prints the fork's lossy log.

It shares no logic with kvforensics, so agreement between the two is evidence.
"""

from .faults import FAULTS
from .run import Run, Truth, simulate

__all__ = ["FAULTS", "Run", "Truth", "simulate"]
