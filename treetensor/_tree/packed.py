"""In a `PackedSequence` only `data` is content. The other tensors say how it is packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treetensor._errors import StructureError
from treetensor._tree.leaves import show_path
from treetensor._tree.walk import Path, tree_leaves


def is_packed(value: Any) -> bool:
    return type(value) is PackedSequence


def packing_error(path: Path) -> StructureError:
    return StructureError(
        f"The two PackedSequences at {show_path(path)} are packed differently. Give both the "
        "same lengths in the same order, as `packed._replace(data=new)` does."
    )


def packing_positions(tree: Any, leaves: Sequence[Any]) -> dict[int, int | None]:
    """The positions among a tree's `leaves` of the tensors that say how sequences are packed.

    Each maps to the position of the data whose device it follows, or to None for `batch_sizes`,
    which stays on the CPU.
    """
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.dtype is torch.int64 and leaf.ndim == 1:
            break
    else:
        return {}
    found: dict[int, int | None] = {}
    position = 0
    for part in tree_leaves(tree, is_packed):
        if type(part) is not PackedSequence:
            position += 1
            continue
        data = position
        position += len(tree_leaves(part.data))
        for i in range(len(tree_leaves(part[1:]))):
            found[position] = data if i else None
            position += 1
    return found
