"""Compare the forms of two trees: a loop's carry before and after a step, or two branches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Transform

from treetensor._compat.pytree import same_structure
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import ARRAYS, NUMBERS, has_roles, is_lifted, show_path
from treetensor._tree.pairing import flatten_like
from treetensor._tree.split import Split
from treetensor._tree.ties import find_ties
from treetensor._tree.walk import Path, is_node, one_level, paths_of, tree_flatten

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
        super().__init__(leaves, self.treedef.unflatten, merge=find_ties)
        self.tracked = [tensor.requires_grad for tensor in self.tensors]

    def has_form_of(self, other: "CarryForm") -> bool:
        """Whether both agree in all but their tensors' values: in plates, ties and constants."""
        if self.positions != other.positions or self.numbers != other.numbers:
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
