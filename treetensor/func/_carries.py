"""Compare the forms of two trees: a loop's carry before and after a step, or two branches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from treetensor._compat.pytree import same_structure
from treetensor._distributions.last_draw import caching_transforms
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import ARRAYS, NUMBERS, has_roles, is_inexact, is_lifted, show_path
from treetensor._tree.pairing import flatten_like
from treetensor._tree.split import Split, keep_apart
from treetensor._tree.walk import Path, is_node, one_level, paths_of, tree_flatten, tree_leaves

Snapshot = tuple[list[Any], Any, list[Any]]


def is_plated_or_wrapper(value: Any) -> bool:
    return is_lifted(value) or has_roles(value)


def snapshot(tree: Any) -> Snapshot:
    """Record the leaves and the structure of a tree, to compare it with another later.

    Each wrapper gets a snapshot of its own fields, because its lists are allowed to differ.
    """
    leaves, treedef = tree_flatten(tree, is_plated_or_wrapper)
    inner = [snapshot(one_level(leaf)[0]) if has_roles(leaf) else None for leaf in leaves]
    return leaves, treedef, inner


def with_new_containers(tree: Any) -> Any:
    """`tree` with the same leaves, for a function that may assign to the keys of its argument."""
    if isinstance(tree, Tensor):
        return tree
    leaves, treedef = tree_flatten(tree, _is_kept_whole)
    return treedef.unflatten(leaves)


def with_own_tensors(tree: Any) -> Any:
    """A copy of `tree` for a function that may write to its argument."""
    leaves, treedef = tree_flatten(tree, _cannot_be_copied)
    copies: list[Any] = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
    return treedef.unflatten(copies)


def _cannot_be_copied(value: Any) -> bool:
    """A `Plated` takes no writes. A transform finds its cached draw by identity."""
    return is_lifted(value) or (_is_kept_whole(value) and len(caching_transforms([value])) > 0)


def number_dtype(*trees: Any) -> torch.dtype | None:
    """The dtype for Python floats beside these trees, or None if they have no floating tensor."""
    dtypes = [x.dtype for x in tree_leaves(trees) if is_inexact(x)]
    if torch.float64 in dtypes or torch.complex128 in dtypes:
        return torch.float64
    return torch.get_default_dtype() if len(dtypes) > 0 else None


def as_tensor(number: Any, like: Any, floats: torch.dtype | None) -> Tensor:
    """A number in the dtype of `like`. If it needs a wider kind, that has the width of `floats`."""
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    if floats is not None and isinstance(number, (float, complex)) and not is_inexact(zero):
        zero = zero.to(floats)
    return zero + number


def _is_kept_whole(value: Any) -> bool:
    return is_lifted(value) or isinstance(value, (Distribution, Transform))


def first_misfit(
    before: Snapshot, tree: Any, fits: Callable[[Any, Any], bool], problem: str, path: Path = ()
) -> tuple[Path, Any, Any] | None:
    """The path and both leaves where `fits(old, new)` first fails, or None.

    If the structures differ, this raises an error that starts with `problem`.
    """
    leaves, treedef, inner = before
    found, structure = tree_flatten(tree, is_plated_or_wrapper)
    if not same_structure(structure, treedef):
        try:
            old_tree = treedef.unflatten(leaves)
            found = flatten_like(old_tree, treedef, tree, is_plated_or_wrapper, path)
        except StructureError as error:
            raise StructureError(f"{problem}. {error}") from None
    paths = paths_of(treedef) if any(inner) else []
    for i, (old, new, fields) in enumerate(zip(leaves, found, inner)):
        if fields is not None and type(new) is type(old):
            misfit = first_misfit(fields, one_level(new)[0], fits, problem, path + paths[i])
            if misfit is not None:
                return misfit
        elif fields is not None or not fits(old, new):
            return path + paths_of(treedef)[i], old, new
    return None


def check_carry(before: Snapshot, carry: Any, fits: Callable[..., bool], problem: str) -> None:
    """Raise an error if a step changed the structure, a shape or a dtype of the carry."""
    misfit = first_misfit(before, carry, fits, problem)
    if misfit is not None:
        raise StructureError(
            f"{problem} at {show_path(misfit[0])} from {describe(misfit[1])} to "
            f"{describe(misfit[2])}. Give init the shapes and dtypes that a step returns."
        )


def keeps_shape_and_dtype(old: Any, new: Any) -> bool:
    """Whether a leaf kept its form.

    It may gain or lose plates, and a Python number may turn into a 0-D tensor.
    """
    if not isinstance(new, ARRAYS):
        return not isinstance(old, ARRAYS) and not is_node(new)
    if not isinstance(old, ARRAYS):
        return isinstance(old, NUMBERS) and new.ndim == 0
    return bool(old.shape == new.shape and old.dtype == new.dtype)  # type: ignore[union-attr]


class CarryForm(Split):
    """A loop's carry, split. `tracked` tells for each tensor whether it requires grad."""

    def __init__(self, carry: Any) -> None:
        leaves, self.treedef = tree_flatten(carry)
        super().__init__(leaves, self.treedef.unflatten, merge=keep_apart)
        self.tracked = [tensor.requires_grad for tensor in self.tensors]

    def has_form_of(self, other: "CarryForm") -> bool:
        """Whether both agree in all but their tensors' values: in shapes, plates and constants."""
        if self.positions != other.positions:
            return False
        pairs = [*zip(self.tensors, other.tensors), *zip(self.others, other.others)]
        same = all([_has_same_form(a, b) for a, b in pairs])
        return same and same_structure(self.treedef, other.treedef)

    def is_traced_like(self, other: "CarryForm") -> bool:
        """Whether a step does the same with both, so that one trace of it serves for each."""
        return self.has_form_of(other) and self.tracked == other.tracked


def _has_same_form(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device
    if isinstance(a, (*NUMBERS, str)):
        return type(a) is type(b) and a == b
    return a is b
