"""`jit`. `_compat.recording` records and replays, and this package decides when a record holds."""

from treetensor.func._jit.transform import jit

__all__ = ["jit"]
