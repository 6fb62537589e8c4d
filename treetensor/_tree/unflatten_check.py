"""Refuse a user's `unflatten` that computes from its children.

Stock torch.func would give such a value the gradient 0, and every derivative and update is rebuilt
by the same function, which would change it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from treetensor._compat.interrupts import run_under
from treetensor._compat.pytree import tree_leaves
from treetensor._errors import StructureError


def checked_unflatten(flatten: Any, unflatten: Any) -> Callable[[Any, Sequence[Any]], Any]:
    """`unflatten`, which is watched until it has once stored floating tensors as they are."""
    passed = False

    def checked(aux: Any, children: Sequence[Any]) -> Any:
        nonlocal passed
        children = tuple(children)
        given = set() if is_compiling() or passed else _floating(children)
        if not given:
            return unflatten(aux, children)
        watch = _Watch(given)
        node = run_under(watch, unflatten, aux, children)
        # Making a parameter cuts the graph, and is no call that a mode can see.
        made = [x for x in tree_leaves(flatten(node)[0]) if isinstance(x, torch.nn.Parameter)]
        if _floating([*watch.computed.values(), *made]) - given:
            raise StructureError(
                f"The unflatten of {type(node).__name__} keeps a tensor that it computed from its "
                "children, which would make derivatives wrong. Only store the children, without "
                "calling __init__ if need be, and compute the rest in a property."
            )
        passed = True
        return node

    return checked


def _floating(tree: Any) -> set[int]:
    tensors = [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
    return {id(x) for x in tensors if x.is_floating_point() or x.is_complex()}


class _Watch(TorchFunctionMode):
    """Notes the tensors that are computed from the `given` ones, for as long as they live."""

    def __init__(self, given: set[int]) -> None:
        self.given = given
        self.computed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _floating((args, kwargs)) & {*self.given, *self.computed}:
            self.computed.update({id(x): x for x in tree_leaves(result) if isinstance(x, Tensor)})
        return result
