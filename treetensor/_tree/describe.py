"""A few words for one leaf, from its metadata alone, so that a repr is safe inside transforms."""

import reprlib
from typing import Any

import numpy as np
from torch import Tensor

from treetensor._tree.walk import is_node

_LONGEST = 2000  # characters in the repr of one node


def describe(leaf: Any) -> str:
    """Text such as `float32[8, 3]@cuda:0` for an array, and a short repr for anything else."""
    if isinstance(leaf, Tensor):
        device = "" if leaf.device.type == "cpu" else f"@{leaf.device}"
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}{device}"
    if isinstance(leaf, np.ndarray):
        return f"numpy.{leaf.dtype}{list(leaf.shape)}"
    if isinstance(leaf, (dict, list, tuple)) or not is_node(leaf):
        return _BRIEF.repr(leaf)
    return repr(leaf)


def clipped(text: str) -> str:
    """The inside of a repr. Limits for each level would multiply with the depth."""
    return text if len(text) <= _LONGEST else text[:_LONGEST].rsplit(", ", 1)[0] + ", ..."


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        container = isinstance(x, (dict, list, tuple))
        if isinstance(x, (Tensor, np.ndarray)) or (is_node(x) and not container):
            return describe(x)
        return super().repr1(x, level)


_BRIEF = _Brief()
_BRIEF.maxlist = _BRIEF.maxtuple = 4
_BRIEF.maxdict = 8
