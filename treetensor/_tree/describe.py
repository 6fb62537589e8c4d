"""Short descriptions of leaves. They read no tensor's values, so they work inside transforms."""

import reprlib
from typing import Any

import numpy as np
from torch import Tensor

from treetensor._tree.walk import is_node

_MAX_CHARS = 2000  # characters in the repr of one node


def describe(leaf: Any) -> str:
    """Text such as `float32[8, 3]@cuda:0` for an array, and a short repr for anything else."""
    if isinstance(leaf, Tensor):
        device = "" if leaf.device.type == "cpu" else f"@{leaf.device}"
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}{device}"
    if isinstance(leaf, np.ndarray):
        return f"numpy.{leaf.dtype}{list(leaf.shape)}"
    if isinstance(leaf, (dict, list, tuple)) or not is_node(leaf):
        return _SHORT_REPR.repr(leaf)
    return repr(leaf)


def clipped(text: str) -> str:
    """Shorten the text inside a node's repr, ending at a comma.

    The limit is on the whole text, because a limit for each level would multiply with the depth.
    """
    return text if len(text) <= _MAX_CHARS else text[:_MAX_CHARS].rsplit(", ", 1)[0] + ", ..."


class _ShortRepr(reprlib.Repr):
    """A repr of limited length that shows each array by its dtype and shape."""

    def repr1(self, x: Any, level: int) -> str:
        container = isinstance(x, (dict, list, tuple))
        if isinstance(x, (Tensor, np.ndarray)) or (is_node(x) and not container):
            return describe(x)
        return super().repr1(x, level)


_SHORT_REPR = _ShortRepr()
_SHORT_REPR.maxlist = _SHORT_REPR.maxtuple = 4
_SHORT_REPR.maxdict = 8
