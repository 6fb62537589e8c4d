"""Arithmetic on a `Plated` as a whole. This package knows it only as `Lifted`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treetensor._errors import PlateError
from treetensor._tree.leaves import Lifted, is_lifted
from treetensor._tree.registry import NODES
from treetensor._tree.values import mismatch, widen_floats

TENSORS = (Tensor, Lifted)


def inside(value: Any) -> Any:
    """The only child of a `Plated`, which is its raw tensor as a rule. Otherwise `value`."""
    return NODES[type(value)].flatten(value)[0][0] if is_lifted(value) else value


def holds_tensor(value: Any) -> bool:
    """Whether `value` is a `Plated` of a tensor. A gradient may be one of None."""
    return is_lifted(value) and isinstance(inside(value), Tensor)


def widen(value: Any) -> Any:
    """`widen_floats`, for a `Plated` too."""
    if not is_lifted(value):
        return widen_floats(value)
    dtype = value.dtype
    if dtype.is_complex and dtype.itemsize < 8:
        return value.to(torch.complex64)
    return value.float() if dtype.is_floating_point and dtype.itemsize < 4 else value


def element_mismatch(value: Any, other: Any) -> str | None:
    """`mismatch`, which compares the elements where either is a `Plated`."""
    if not is_lifted(other):
        return mismatch(value, other)
    if other.shape == value.shape:
        return None
    return f"has elements of shape {tuple(other.shape)}, where {tuple(value.shape)} was expected"


class KeptPlates:
    """The plates that a reduction leaves on its result. `keep` is one, several, or names."""

    def __init__(self, keep: Any) -> None:
        several = not isinstance(keep, str) and isinstance(keep, (tuple, list, Iterable))
        self.given = list(keep) if several else [keep]
        self.names = [getattr(plate, "name", plate) for plate in self.given]
        if not all([isinstance(name, str) for name in self.names]):
            raise PlateError(f"keep is {keep!r}. Give plates, or their names.")

    def is_whole(self, value: Any) -> bool:
        """Whether `value` is a `Plated` to reduce by name. With nothing kept, its leaf will do."""
        return len(self.names) > 0 and holds_tensor(value)

    def others(self, value: Any) -> tuple[str, ...]:
        """The names of the plates of `value` that are not kept."""
        plates = value.plates if is_lifted(value) else ()
        return tuple([plate.name for plate in plates if plate.name not in self.names])

    def sum(self, value: Any) -> Any:
        """The sum of a tensor or a `Plated` over all but the kept plates."""
        others = self.others(value)
        return value.sum().sum(others) if others else value.sum()

    def checked(self, total: Any) -> Any:
        """`total`, which must have each kept plate."""
        sizes = {plate.name: plate.size for plate in total.plates} if is_lifted(total) else {}
        for plate, name in zip(self.given, self.names):
            if name not in sizes:
                raise PlateError(
                    f"keep names the plate {name!r}, which no value in the tree has. Check the "
                    f"name, or add the plate with tt.tag(tree, {name!r})."
                )
            if not isinstance(plate, str) and plate.size != sizes[name]:
                raise PlateError(
                    f"keep has {plate!r}, but in the tree that plate has size {sizes[name]}. Make "
                    "them agree, or give the name alone."
                )
        return total
