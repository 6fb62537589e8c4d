"""Take the tensors out of the arguments and results of a call, and put new ones back."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ParamSpec

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor._axes.tensordict_slots import holds_lazy_stack
from treetensor._errors import StructureError
from treetensor._tree.leaves import is_inexact, show_path
from treetensor._tree.packed import packing_positions
from treetensor._tree.registry import NODES
from treetensor._tree.ties import find_ties, memory_key, untie
from treetensor._tree.walk import flatten_checked, one_level, paths_of, tree_flatten, tree_leaves

P = ParamSpec("P")
Argnums = int | tuple[int, ...]
Merge = Callable[[Sequence[Tensor]], tuple[list[Tensor], list[int]]]

_NORM_COUNTER, _NORM_AVERAGES = "num_batches_tracked", ("running_mean", "running_var")


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor)


def _merge_identical(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Like `find_ties`, but merge tensors only if they are one object.

    This is for tensors that are only passed on. Two identical views may differ in their autograd
    history, so one cannot replace the other.
    """
    positions: dict[Tensor, int] = {}
    numbers = [positions.setdefault(tensor, len(positions)) for tensor in tensors]
    return list(positions), numbers


def _merge_none(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Like `find_ties`, but keep all tensors apart."""
    return list(tensors), list(range(len(tensors)))


class SplitTree:
    """A tree, split into some of its tensors and everything else.

    `pick` chooses the leaves to take out, and `merge` decides which of them count as one tensor.

    Attributes:
        tensors: The distinct tensors that were taken out.
        positions: The position of each leaf that was taken out, among all leaves.
        tensor_numbers: For each of those leaves, its position in `tensors`.
        others: All leaves, with None in place of those that were taken out.
        packing: The positions of the leaves that say how a `PackedSequence` is packed. Its
            derivative has them too.
    """

    def __init__(
        self, flat: tuple[list[Any], Any], pick: Callable[[Any], bool], merge: Merge
    ) -> None:
        leaves, self.treedef = flat
        self.positions = [i for i, leaf in enumerate(leaves) if pick(leaf)]
        self.tensors, self.tensor_numbers = merge([leaves[i] for i in self.positions])
        self.others = list(leaves)
        self.packing: Collection[int] = ()
        for position in self.positions:
            self.others[position] = None

    def leaves(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        """All leaves, with new `tensors` put in, and new `others` if they are given."""
        leaves = list(self.others if others is None else others)
        for position, number in zip(self.positions, self.tensor_numbers):
            leaves[position] = tensors[number]
        for position in self.packing:
            if leaves[position] is None:
                leaves[position] = self.others[position]
        return leaves

    def fill(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> Any:
        """The tree, with new `tensors` put in, and new `others` if they are given."""
        return self.treedef.unflatten(self.leaves(tensors, others))

    def derivative(self, tensors: Sequence[Any]) -> Any:
        """The tree with `tensors` in it, and None for all that has no derivative."""
        return self.fill_derivative(untie(tensors[: len(self.tensors)], self.tensors))

    def fill_derivative(self, tensors: Sequence[Any]) -> Any:
        """Like `derivative`, for tensors that are known to share no memory."""
        tree = self.fill(tensors, [None] * len(self.others))
        if is_compiling() or self.treedef.num_nodes > len(self.others) + 1:
            return mark_derivative(tree)
        return mark_derivative(tree) if _has_derivative_hook(tree) else tree  # it is the only node


def mark_derivative(tree: Any) -> Any:
    """Tell the nodes of a tree that was just built that they hold derivatives."""
    for leaf in tree_leaves(tree, _has_derivative_hook):
        mark = NODES[type(leaf)].derivative if _has_derivative_hook(leaf) else None
        if mark is not None:
            mark(leaf)
            mark_derivative(list(one_level(leaf)[0].values()))
    return tree


def _has_derivative_hook(value: Any) -> bool:
    node = None if _is_tensor(value) else NODES.get(type(value))
    return node is not None and node.derivative is not None


class FlatCall:
    """One call of a user's function, recast as a function of two flat lists of tensors.

    Attributes:
        variables: A `SplitTree` for each argument that is differentiated.
        primals: The tensors to differentiate by.
        fixed: All other tensors of the arguments. They go through torch.func too, because it
            forbids writing to a captured tensor, and batch normalisation writes to its counter.
        output: The output of the last `run_flat`, as a `SplitTree`.
        aux: What was last given to `split_aux`, as a `SplitTree`.
    """

    def __init__(
        self, fn: Callable, args: Sequence[Any], kwargs: dict, argnums: Argnums, has_aux: bool
    ) -> None:
        self.fn, self.has_aux, self.single = fn, has_aux, isinstance(argnums, int)
        self.argnums = _checked_argnums(argnums, len(args))
        self.variables = [_split_argument(args[i], i) for i in self.argnums]
        _check_variables(self.variables, self.argnums)
        rest = list(args)
        for i, split in zip(self.argnums, self.variables):
            rest[i] = split.others
        self.rest = SplitTree(tree_flatten((rest, kwargs)), _is_tensor, _merge_identical)
        self.primals = or_dummy([x for split in self.variables for x in split.tensors])
        self.fixed = self.rest.tensors
        self._blocks: dict[Hashable, Tensor] = {}

    def run(self, primals: Sequence[Tensor], fixed: Sequence[Tensor]) -> tuple[Any, Any]:
        """Call the function with these tensors, and return its output and its aux (or None)."""
        args, kwargs = self.rest.fill(fixed)
        for i, split, tensors in zip(self.argnums, self.variables, self._divide(primals)):
            args[i] = split.fill(tensors, args[i])
        result = self.fn(*args, **kwargs)
        if not self.has_aux:
            return result, None
        if not (isinstance(result, tuple) and len(result) == 2):
            raise StructureError(
                f"With has_aux=True the function must return (output, aux), but it returned a "
                f"{type(result).__name__}. Return a pair, or remove has_aux."
            )
        return result

    def run_flat(self, primals: Sequence[Tensor], fixed: Sequence[Tensor]) -> tuple[Any, Any]:
        """Like `run`, but return lists: the outputs that have derivatives, and other tensors."""
        output, aux = self.run(primals, fixed)
        flat = flatten_checked(output)
        self.output = SplitTree(flat, is_inexact, _merge_none)
        self.output.packing = packing_positions(output, flat[0])
        return or_dummy(self.output.tensors), self.split_aux((self.output.others, aux))

    def split_aux(self, aux: Any) -> list[Tensor]:
        """Return the tensors of `aux` for torch.func to pass out, and remember the rest."""
        self.aux = SplitTree(flatten_checked(aux), _is_tensor, _merge_identical)
        return self.aux.tensors

    def restore_result(self, outputs: Sequence[Tensor], kept: Sequence[Tensor]) -> tuple[Any, Any]:
        """Rebuild the output and the aux from the two lists that `run_flat` returned."""
        others, aux = self.aux.fill(kept)
        return self.output.fill(outputs, others), aux

    def dense_primals(self) -> list[Tensor]:
        """The primals, with a copy in place of each broadcast tensor.

        Forward mode stores a tangent with its primal's strides, so no entries may share memory.
        """
        return [x.contiguous() if _is_broadcast(x) else x for x in self.primals]

    def per_argument(self, blocks: Sequence[Tensor]) -> list[Sequence[Any]]:
        """Divide one output's Jacobian blocks among the arguments, tied to no earlier block."""
        if blocks[0].ndim > self.primals[0].ndim:
            _check_no_lazy_stack(self.variables)
        if is_compiling():
            return self._divide([block.clone() for block in blocks])
        own = []
        for block in blocks:
            key = memory_key(block)
            own.append(block.clone() if key in self._blocks else block)
            self._blocks.setdefault(key, block)
        return self._divide(own)

    def _divide(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """Divide a list with one value for each primal among the differentiated arguments."""
        parts, start = [], 0
        for split in self.variables:
            parts.append(values[start : start + len(split.tensors)])
            start += len(split.tensors)
        return parts

    def as_argnums(self, trees: Sequence[Any]) -> Any:
        """One tree if `argnums` was an int, and a tuple of trees if it was a tuple."""
        return trees[0] if self.single else tuple(trees)

    def derivative(self, values: Sequence[Tensor]) -> Any:
        """Arrange one derivative for each primal like the differentiated arguments."""
        parts = zip(self.variables, self._divide(untie(values)))
        return self.as_argnums([split.fill_derivative(part) for split, part in parts])


def _check_no_lazy_stack(variables: list[SplitTree]) -> None:
    """Refuse a Jacobian by a lazy stack, whose stack axis would come before the output's axes."""
    if any(holds_lazy_stack(split.fill(split.tensors)) for split in variables):
        raise StructureError(
            "A lazy stack cannot hold a Jacobian, whose first axes are those of the output. "
            "Differentiate by `td.contiguous()`."
        )


def _checked_argnums(argnums: Argnums, count: int) -> list[int]:
    """`argnums` as a list of distinct, non-negative positions among `count` arguments."""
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


def _split_argument(argument: Any, number: int) -> SplitTree:
    """Take the tensors to differentiate by out of the argument at position `number`."""
    leaves, treedef = flatten_checked(argument)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.nn.Module) and list(leaf.parameters()):
            raise StructureError(
                f"Argument {number} holds a {type(leaf).__name__} at "
                f"{show_path(paths_of(treedef)[i])}, and a module is no node, so its parameters "
                "would get no derivative. Split it with func.pure(module), which does the job of "
                "torch.func.functional_call, or pass the vector from tt.flatten_params(module)."
            )
    fixed = _running_statistics(leaves, treedef)
    split = SplitTree((leaves, treedef), lambda x: is_inexact(x) and x not in fixed, find_ties)
    split.packing = packing_positions(argument, leaves)
    return split


def _check_variables(variables: list[SplitTree], argnums: list[int]) -> None:
    """Refuse to differentiate by Python or NumPy floats alone.

    Beside tensors they are constants. Without any tensor, the user must have meant them as the
    variables, and would get only None back.
    """
    if any(len(s.tensors) > 0 or any(_is_tensor(x) for x in s.others) for s in variables):
        return
    for number, split in zip(argnums, variables):
        for i, leaf in enumerate(split.others):
            if isinstance(leaf, (float, complex, np.ndarray, np.inexact)):
                raise StructureError(
                    f"Argument {number} holds no floating tensor, and the {type(leaf).__name__} at "
                    f"{show_path(paths_of(split.treedef)[i])} has no derivative. "
                    "Pass torch.tensor(x)."
                )


def _running_statistics(leaves: list[Any], treedef: Any) -> set[Tensor]:
    """Find the running means and variances of batch norms, by the counter beside them.

    torch refuses to differentiate by these, so they are treated as constants.
    """
    if not any([isinstance(x, Tensor) and x.dtype == torch.int64 for x in leaves]):
        return set()
    named = {".".join([str(key) for key in path]): x for path, x in zip(paths_of(treedef), leaves)}
    layers = [name.removesuffix(_NORM_COUNTER) for name in named if name.endswith(_NORM_COUNTER)]
    found = [named.get(layer + name) for layer in layers for name in _NORM_AVERAGES]
    return {x for x in found if isinstance(x, Tensor)}


def _is_broadcast(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and 0 in tensor.stride()


def or_dummy(tensors: list[Tensor]) -> list[Tensor]:
    """Add a dummy scalar if the tensors have no entries at all, since torch.func fails on that."""
    return tensors if any(x.numel() > 0 for x in tensors) else [*tensors, torch.zeros(())]


def named_after(fn: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Give `wrapper` the name and docstring of `fn`.

    `functools.wraps` would also copy the attributes that mark a compiled `fn`. torch.compile would
    then call `fn` directly, and skip the transform.
    """
    if not torch.compiler.is_compiling():
        for name in ("__name__", "__qualname__", "__doc__"):
            if hasattr(fn, name):
                setattr(wrapper, name, getattr(fn, name))
    return wrapper
