"""Take the tensors out of the arguments and results of a call, and put new ones back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._errors import StructureError
from treetensor._tree.leaves import is_inexact, is_lifted, show_path
from treetensor._tree.registry import NODES
from treetensor._tree.ties import find_ties
from treetensor._tree.walk import flatten_checked, one_level, paths_of, tree_flatten, tree_leaves

Argnums = int | tuple[int, ...]
Merge = Callable[[Sequence[Tensor]], tuple[list[Tensor], list[int]]]

_COUNTER, _AVERAGES = "num_batches_tracked", ("running_mean", "running_var")


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor)


def raw_of(leaf: Any) -> Any:
    """The tensor inside a plated value. Any other leaf is returned as it is."""
    return tree_leaves(leaf)[0] if is_lifted(leaf) else leaf


def with_raw(leaf: Any, tensor: Tensor) -> Any:
    """`tensor`, with the plates of `leaf` if it has any."""
    return tree_flatten(leaf)[1].unflatten([tensor]) if is_lifted(leaf) else tensor


def by_identity(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """`find_ties` for tensors that only pass through: two views may differ in their history."""
    positions: dict[Tensor, int] = {}
    slots = [positions.setdefault(tensor, len(positions)) for tensor in tensors]
    return list(positions), slots


def separately(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    return list(tensors), list(range(len(tensors)))


class SplitTree:
    """A tree as the `tensors` that `pick` chooses and `merge` tells apart, and its other leaves."""

    def __init__(
        self, flat: tuple[list[Any], Any], pick: Callable[[Any], bool], merge: Merge
    ) -> None:
        leaves, self.treedef = flat
        self.positions = [i for i, leaf in enumerate(leaves) if pick(leaf)]
        self.tensors, self.slots = merge([leaves[i] for i in self.positions])
        self.others = list(leaves)
        for position in self.positions:
            self.others[position] = None

    def leaves(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        leaves = list(self.others if others is None else others)
        for position, slot in zip(self.positions, self.slots):
            leaves[position] = tensors[slot]
        return leaves

    def fill(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> Any:
        return self.treedef.unflatten(self.leaves(tensors, others))

    def derivative(self, tensors: Sequence[Any]) -> Any:
        """The tree with `tensors` in it, and None for all that has no derivative."""
        return mark_derivative(self.fill(tensors, [None] * len(self.others)))


def mark_derivative(tree: Any) -> Any:
    """Tell the nodes of a tree that was just built that they hold derivatives."""
    for leaf in tree_leaves(tree, _wants_mark):
        mark = NODES[type(leaf)].derivative if _wants_mark(leaf) else None
        if mark is not None:
            mark(leaf)
            mark_derivative(list(one_level(leaf)[0].values()))
    return tree


def _wants_mark(value: Any) -> bool:
    return (
        not is_tensor(value) and type(value) in NODES and NODES[type(value)].derivative is not None
    )


class FlatCall:
    """A call as a function of two lists: the `primals` to differentiate, and the `fixed` tensors.

    The fixed ones go through torch.func too, since it lets no function write to a tensor that it
    captured, as batch normalisation does to its counter.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums
    ) -> None:
        self.fn, self.single = fn, isinstance(argnums, int)
        self.argnums = _positions(argnums, len(args))
        self.variables = [_variables(args[i], i) for i in self.argnums]
        _check_variables(self.variables, self.argnums)
        rest = list(args)
        for i, split in zip(self.argnums, self.variables):
            rest[i] = split.others
        self.rest = SplitTree(tree_flatten((rest, kwargs)), is_tensor, by_identity)
        self.primals = or_dummy([x for split in self.variables for x in split.tensors])
        self.fixed = self.rest.tensors

    def __call__(self, primals: Sequence[Tensor], fixed: Sequence[Tensor]) -> Any:
        args, kwargs = self.rest.fill(fixed)
        for i, split, tensors in zip(self.argnums, self.variables, self.per_argument(primals)):
            args[i] = split.fill(tensors, args[i])
        return self.fn(*args, **kwargs)

    def per_argument(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """Divide a list that follows `primals` among the differentiated arguments."""
        parts, start = [], 0
        for split in self.variables:
            parts.append(values[start : start + len(split.tensors)])
            start += len(split.tensors)
        return parts

    def as_argnums(self, trees: Sequence[Any]) -> Any:
        return trees[0] if self.single else tuple(trees)

    def derivative(self, values: Sequence[Tensor]) -> Any:
        parts = zip(self.variables, self.per_argument(values))
        return self.as_argnums([split.derivative(part) for split, part in parts])


def _positions(argnums: Argnums, count: int) -> list[int]:
    if not count:
        raise StructureError("There is nothing to differentiate by. Pass it by position.")
    given = (argnums,) if isinstance(argnums, int) else argnums
    if not (isinstance(given, tuple) and given and all(isinstance(i, int) for i in given)):
        raise TypeError(f"argnums must be an int or a non-empty tuple of ints, not {argnums!r}.")
    if not all(-count <= i < count for i in given):
        raise StructureError(
            f"argnums={argnums} is out of range for {count} positional arguments. "
            "Pass what is differentiated by position."
        )
    positions = [i % count for i in given]
    if len(set(positions)) < len(positions):
        raise StructureError(f"argnums={argnums} names an argument twice. Name each once.")
    return positions


def _variables(argument: Any, number: int) -> SplitTree:
    leaves, treedef = flatten_checked(argument)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.nn.Module) and list(leaf.parameters()):
            raise StructureError(
                f"Argument {number} holds a {type(leaf).__name__} at {show_path(paths_of(treedef)[i])}, "
                "and a module is no node, so its parameters would get no derivative. Pass "
                "dict(module.named_parameters()) and use torch.func.functional_call, or pass the "
                "vector from tt.flatten_params(module)."
            )
    fixed = _running_statistics(leaves, treedef)
    return SplitTree(
        (leaves, treedef), lambda leaf: is_inexact(leaf) and leaf not in fixed, find_ties
    )


def _check_variables(variables: list[SplitTree], argnums: list[int]) -> None:
    """Numbers beside tensors are constants. With no tensor, they were meant as the variables."""
    if any(len(s.tensors) > 0 or any(is_tensor(x) for x in s.others) for s in variables):
        return
    for number, split in zip(argnums, variables):
        for i, leaf in enumerate(split.others):
            if isinstance(leaf, (float, complex, np.ndarray, np.inexact)):
                raise StructureError(
                    f"Argument {number} holds no floating tensor, and the {type(leaf).__name__} at "
                    f"{show_path(paths_of(split.treedef)[i])} has no derivative. Pass torch.tensor(x)."
                )


def _running_statistics(leaves: list[Any], treedef: Any) -> set[Tensor]:
    """The averages beside a batch norm's counter, by which torch refuses to differentiate."""
    if not any(is_tensor(x) and x.dtype == torch.int64 for x in leaves):
        return set()
    named = {".".join([str(key) for key in path]): x for path, x in zip(paths_of(treedef), leaves)}
    layers = [name.removesuffix(_COUNTER) for name in named if name.endswith(_COUNTER)]
    found = [named.get(layer + name) for layer in layers for name in _AVERAGES]
    return {x for x in found if isinstance(x, Tensor)}


class FlatResult:
    """Runs a call inside torch.func, and keeps what is no tensor in its result for afterwards."""

    output: SplitTree
    aux: SplitTree

    def __init__(self, call: FlatCall, has_aux: bool) -> None:
        self.call, self.has_aux = call, has_aux

    def run(self, primals: Sequence[Tensor], fixed: Sequence[Tensor]) -> tuple[Any, Any]:
        """The function's output, and its aux."""
        result = self.call(primals, fixed)
        if not self.has_aux:
            return result, None
        if not (isinstance(result, tuple) and len(result) == 2):
            raise StructureError(
                f"With has_aux=True the function must return (output, aux), but it returned a "
                f"{type(result).__name__}. Return a pair, or remove has_aux."
            )
        return result

    def flat(self, primals: Sequence[Tensor], fixed: Sequence[Tensor]) -> tuple[Any, Any]:
        """The outputs that have derivatives, and all other tensors of the result."""
        output, aux = self.run(primals, fixed)
        self.output = SplitTree(flatten_checked(output), is_inexact, separately)
        return or_dummy(self.output.tensors), self.keep((self.output.others, aux))

    def keep(self, aux: Any) -> list[Tensor]:
        self.aux = SplitTree(flatten_checked(aux), is_tensor, by_identity)
        return self.aux.tensors

    def restore(self, outputs: Sequence[Tensor], kept: Sequence[Tensor]) -> tuple[Any, Any]:
        """The inverse of `flat`."""
        others, aux = self.aux.fill(kept)
        return self.output.fill(outputs, others), aux


def or_dummy(tensors: list[Tensor]) -> list[Tensor]:
    """torch.func fails on inputs or outputs that have not one entry among them."""
    return tensors if any(x.numel() > 0 for x in tensors) else [*tensors, torch.zeros(())]


def dense(primals: Sequence[Tensor]) -> list[Tensor]:
    """Forward mode writes a tangent in its primal's layout, which a broadcast tensor can't hold."""
    return [x.contiguous() if x.layout is torch.strided and 0 in x.stride() else x for x in primals]


def named_after(fn: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """functools.wraps would copy the marks of a compiled `fn`, and so bypass the transform."""
    if not torch.compiler.is_compiling():
        for name in ("__name__", "__qualname__", "__doc__"):
            if hasattr(fn, name):
                setattr(wrapper, name, getattr(fn, name))
    return wrapper
