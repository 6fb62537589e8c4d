"""Gives each of our node classes the two hooks by which a notebook shows it.

treescope is slow to import and optional, so the module that uses it is loaded at first display.
"""

import importlib
import importlib.util
import types
from typing import Any

from treetensor._display.outline import outline
from treetensor._display.table import table
from treetensor._inference.draw import Draw
from treetensor._plates.core.multi_frame_tensor import MultiFrameTensor
from treetensor._plates.core.plated import Plated
from treetensor._struct.struct import TensorStruct
from treetensor._wrapper.wrapper import TensorWrapper

_FOLDING = "treetensor._display.folding"


def _repr_html(tree: Any) -> str:
    """The HTML that a notebook shows: a folding tree, or a table if treescope is missing."""
    if importlib.util.find_spec("treescope") is None:
        return table(outline(tree))
    return importlib.import_module(_FOLDING).page(outline(tree))


def _treescope_repr(tree: Any, path: str | None, subtree_renderer: Any) -> Any:
    """What treescope shows for one of our nodes.

    The children are not handed to `subtree_renderer`, which would show every one of them.
    """
    return importlib.import_module(_FOLDING).part(outline(tree), path)


for _cls in (TensorStruct, TensorWrapper, Plated, MultiFrameTensor, Draw):
    # A property, because treescope shows a second copy of anything with a method of this name.
    _cls._repr_html_ = property(lambda self: types.MethodType(_repr_html, self))  # type: ignore[union-attr]
    _cls.__treescope_repr__ = _treescope_repr  # type: ignore[union-attr]
