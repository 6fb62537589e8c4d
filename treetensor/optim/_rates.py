"""Find the learning rate and the decay of each leaf."""

import math
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from treetensor._compat.pytree import match_exactly
from treetensor._errors import StructureError
from treetensor._plates.core.plated import Plated
from treetensor._tree.describe import describe
from treetensor._tree.pairing import pair_with_prefix
from treetensor._tree.walk import is_node, show_leaf_path, tree_flatten, tree_leaves
from treetensor.optim._leaves import ParamLeaves
from treetensor.optim._settings import find_problem

Rate = Any  # a Scalar, a prefix tree of them, or a function from the step count to either


def checked_rate(rate: Rate, name: str, wait: bool = True) -> Rate:
    """`rate` with its numbers as floats. A schedule is checked at each step, by what it returns."""
    if _is_schedule(rate):
        return rate
    entries, treedef = tree_flatten(rate, _is_entry)
    for i, entry in enumerate(entries):
        if _is_schedule(entry) or (entry is None and rate is not None):
            continue
        problem = find_problem(entry, math.inf, wait)
        if problem is not None:
            where = "" if entry is rate else f" at {show_leaf_path(treedef, i)}"
            raise problem[0](f"{name}{where} is {describe(entry)}. {problem[1]}")
        if not isinstance(entry, (Tensor, Plated)):
            entries[i] = float(entry)
    return treedef.unflatten(entries)


def _is_schedule(value: Any) -> bool:
    # The compiler cannot ask whether a symbolic number is callable.
    return not isinstance(value, (float, int, Tensor)) and callable(value)


def _is_entry(value: Any) -> bool:
    return value is None or isinstance(value, Plated) or _is_schedule(value)


def _at_count(rate: Rate, count: Any) -> Rate:
    """`rate` with the value of each schedule in its place."""
    if _is_schedule(rate):
        return _at_count(rate(count), count)
    entries, treedef = tree_flatten(rate, _is_entry)
    return treedef.unflatten([_at_count(x, count) if _is_schedule(x) else x for x in entries])


class LeafRates:
    """The learning rate or the weight decay of each leaf, at one step.

    Attributes:
        values: The rates, as floats, tensors or `Plated`.
        choices: Where each trained tensor has its rate in `values`. None if one is for all.
    """

    def __init__(self, rate: Rate, name: str, count: Any, params: ParamLeaves) -> None:
        self.choices: list[int] | None = None
        if type(rate) is float and 0 <= rate < math.inf:
            self.values: list[Any] = [rate]
            return
        rate = checked_rate(_at_count(rate, count), name, wait=False)
        if isinstance(rate, Plated) or not is_node(rate):
            self.values = [rate]
        else:
            self._spread(rate, name, params)
        self.values = [x.reshape(()) if _has_one_entry(x) else x for x in self.values]
        if self.choices is not None or _has_axes(self.values[0]):
            rates = [self.values[self.choice(i)] for i in range(len(params.positions))]
            _check_rates(rates, name, params)

    def _spread(self, prefix: Any, name: str, params: ParamLeaves) -> None:
        values, treedef = tree_flatten(prefix, _is_entry)
        # Equal numbers get one position, so that their leaves are stepped together.
        firsts: dict[float, int] = {}
        merge = not is_compiling()
        positions = [
            firsts.setdefault(x, i) if merge and type(x) is float else i
            for i, x in enumerate(values)
        ]
        prefix = treedef.unflatten(positions)
        choices = match_exactly(params.treedef, prefix)
        if choices is None or not all([type(choice) is int for choice in choices]):
            pairs = pair_with_prefix(params.without_plates(), prefix, f"values of {name}")[0]
            choices = [choice for _, part, choice in pairs for _ in tree_leaves(part)]
        self.values, self.choices = values, [choices[i] for i in params.positions]

    def choice(self, position: int) -> int:
        return 0 if self.choices is None else self.choices[position]


def _check_rates(rates: list[Any], name: str, params: ParamLeaves) -> None:
    for i, rate in zip(params.positions, rates):
        if rate is None:
            raise StructureError(
                f"{name} is None for the parameter at {params.show(i)}. Give 0.0 for none."
            )
        if _has_axes(rate) and rate.shape != params.leaves[i].shape:
            raise StructureError(
                f"{name} is {describe(rate)}, but the parameter at {params.show(i)} is "
                f"{describe(params.leaves[i])}. Give one value, or one for each entry. For a "
                "sweep, make the axis a plate with tt.tag."
            )


def _has_axes(value: Any) -> bool:
    return isinstance(value, (Tensor, Plated)) and value.ndim > 0


def _has_one_entry(value: Any) -> bool:
    return _has_axes(value) and math.prod(value.shape) == 1
