"""Unwrap a `Plated`, and do arithmetic on a whole one. This package knows it only as `Lifted`."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treetensor._errors import PlateError
from treetensor._tree.leaves import Lifted, is_lifted
from treetensor._tree.registry import NODES

TENSORS: Any = (Tensor, Lifted)  # Any, since a type checker sees no tensor methods on `Lifted`


def raw_of(value: Any) -> Any:
    """The only child of a `Plated`, which is its raw tensor as a rule. Otherwise `value`."""
    return NODES[type(value)].flatten(value)[0][0] if isinstance(value, Lifted) else value


def with_raw(value: Any, tensor: Tensor) -> Any:
    """The raw `tensor`, with the plates of `value` if it has any."""
    if not isinstance(value, Lifted):
        return tensor
    node = NODES[type(value)]
    return node.unflatten(node.flatten(value)[1], [tensor])


def holds_tensor(value: Any) -> bool:
    """Whether `value` is a `Plated` of a tensor. A gradient may be one of None."""
    return is_lifted(value) and isinstance(raw_of(value), Tensor)


def unwrap_non_tensor(value: Any) -> Any:
    """What a `Plated` holds in place of a tensor, such as the gradient None. Otherwise `value`."""
    child = raw_of(value)
    return value if isinstance(child, Tensor) else child


def plate_names(value: Any) -> tuple[str, ...]:
    return tuple([plate.name for plate in value.plates]) if is_lifted(value) else ()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums of a floating or complex dtype: single precision at least."""
    if dtype.is_complex:
        return dtype if dtype == torch.complex128 else torch.complex64
    return dtype if dtype == torch.float64 else torch.float32


def widen(value: Any) -> Any:
    """Cast a narrow floating or complex value to single precision. Leave all else as it is."""
    dtype = value.dtype if isinstance(value, TENSORS) else torch.float32
    if dtype is torch.float32 or not (dtype.is_floating_point or dtype.is_complex):
        return value
    return value if dtype == wide_dtype(dtype) else value.to(wide_dtype(dtype))


def element_mismatch(value: Any, other: Any) -> str | None:
    """Why `other` cannot be paired with `value`, as the end of a sentence. None if it can."""
    if not isinstance(other, TENSORS):
        is_number = isinstance(other, numbers.Number)
        return None if is_number else f"is a {type(other).__name__}, where a tensor was expected"
    if other.shape == value.shape:
        return None
    what = "elements of shape" if is_lifted(other) else "shape"
    return f"has {what} {tuple(other.shape)}, where {tuple(value.shape)} was expected"


class KeptPlates:
    """The plates that a reduction leaves on its result.

    `keep` is one, several, or names. It may be None only for a tree without plates.
    """

    def __init__(self, keep: Any) -> None:
        self.is_left_out = keep is None
        keep = () if keep is None else keep
        several = not isinstance(keep, str) and isinstance(keep, (tuple, list, Iterable))
        self.given = list(keep) if several else [keep]
        self.names = [getattr(plate, "name", plate) for plate in self.given]
        if not all([isinstance(name, str) for name in self.names]):
            raise PlateError(f"keep is {keep!r}. Give plates, or their names.")

    def is_whole(self, value: Any) -> bool:
        """Whether `value` is a `Plated` to reduce by name. With nothing kept, its leaf will do."""
        if not holds_tensor(value):
            return False
        if self.is_left_out:
            names = plate_names(value)
            raise PlateError(
                f"The tree holds a value with the plates {list(names)}, which may be meant to be "
                f"summed or to stay. Pass keep=() for one number, or keep={names!r} for one in "
                "each element."
            )
        return len(self.names) > 0

    def others(self, value: Any) -> tuple[str, ...]:
        """The names of the plates of `value` that are not kept."""
        return tuple([name for name in plate_names(value) if name not in self.names])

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
