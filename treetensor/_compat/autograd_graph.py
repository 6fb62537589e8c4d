"""Read the graph that autograd recorded during a call: which parts were there before it."""

import contextlib
import contextvars
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.utils import checkpoint

# Each thread numbers the nodes that it makes.
next_node_number = torch.autograd._get_sequence_nr


class CallGraph:
    """The graph of some lists of `results` of a call, whose first node had the number `start`.

    Attributes:
        own: The ids of the leaves that belong to the call: those given, and those that it made.
        outside: The nodes that depend on a tensor by which the caller may differentiate.
    """

    def __init__(self, start: int, own: Collection[int], *results: Sequence[Tensor]) -> None:
        self.own, self.made = set(own), range(start, next_node_number())
        self.nodes: list[Any] = list({x.grad_fn for part in results for x in part} - {None})
        self.outside: set[Any] = set()
        ends = self._walk()
        if ends:
            self._spread(ends, [id(x) for part in results for x in part])

    def _walk(self) -> list[Any]:
        """Fill `nodes`, and return the other leaves, and the old nodes at which the walk ended."""
        nodes, seen, ends = self.nodes, {None, *self.nodes}, []
        # A node that looks old may be from a device's thread, so some history is read too.
        limit = 10 * len(self.made) + len(self.own) + 200
        for node in nodes:  # grows as it is read
            children = node.next_functions
            if not children:
                if id(getattr(node, "variable", None)) not in self.own:
                    ends.append(node)
            elif len(nodes) > limit and not self._is_new(node):
                ends.append(node)
            else:
                for child, _ in children:
                    if child not in seen:
                        seen.add(child)
                        nodes.append(child)
        return ends

    def _is_new(self, node: Any) -> bool:
        return node._sequence_nr() in self.made

    def _spread(self, ends: list[Any], results: list[int]) -> None:
        """Put the `ends` that are not the call's own into `outside`, and all that uses them."""
        users: dict[Any, list[Any]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for child, _ in node.next_functions:
                users.get(child, []).append(node)
        pending = []
        for node in ends:
            is_leaf = hasattr(node, "variable")
            if is_leaf and any(map(self._is_new, users[node])) and _is_dropped(node, results):
                self.own.add(id(node.variable))
            else:
                pending.append(node)
        while pending:
            node = pending.pop()
            if node not in self.outside:
                self.outside.add(node)
                pending += users[node]

    def reaches_outside(self, result: Tensor) -> bool:
        if result.grad_fn is None:
            return result.requires_grad and id(result) not in self.own
        return result.grad_fn in self.outside

    def custom_edges(self) -> list[GradientEdge]:
        """The inputs of the call's autograd functions, whose backward passes may be any code."""
        kinds = {x for x in set(map(type, self.nodes)) if _is_custom(x)}
        custom = [x for x in self.nodes if type(x) in kinds and self._is_new(x)] if kinds else []
        return [GradientEdge(*edge) for x in custom for edge in x.next_functions if edge[0]]


def _is_custom(kind: Any) -> bool:
    """Whether nodes of this class run an autograd function that is not ours."""
    is_function = issubclass(kind, BackwardCFunction)
    return is_function and not kind._forward_cls.__module__.startswith("treetensor.")


def _is_dropped(leaf: Any, results: list[int]) -> bool:
    """Whether no Python object holds the tensor of a leaf node, but for the lists of results.

    A tensor does not say when it was made. But nobody can ask for the gradient by such a one.
    """
    if isinstance(leaf.variable, torch.nn.Parameter):  # a scripted module holds its own in C++
        return False
    with torch.enable_grad():
        model: Any = torch.zeros((), requires_grad=True).clone().grad_fn
    unheld = _references(model.next_functions[0][0])
    return _references(leaf) <= unheld + results.count(id(leaf.variable))


def _references(leaf: Any) -> int:
    return sys.getrefcount(leaf.variable)


_CHECK_INPUTS = checkpoint.check_backward_validity
_UNRECORDED: contextvars.ContextVar[list[bool]] = contextvars.ContextVar("unrecorded")


def _check_inputs(inputs: Any) -> None:
    if not any([isinstance(x, Tensor) and x.requires_grad for x in inputs]):
        _UNRECORDED.get([]).append(True)
    _CHECK_INPUTS(inputs)


@contextlib.contextmanager
def unrecorded_checkpoints() -> Iterator[list[bool]]:
    """Gives a list that gains an entry for each reentrant checkpoint that leaves no node.

    One whose inputs need no gradient leaves none, whatever its function closes over.
    """
    found: list[bool] = []
    token = _UNRECORDED.set(found)
    try:
        checkpoint.check_backward_validity = _check_inputs
        yield found
    finally:
        checkpoint.check_backward_validity = _CHECK_INPUTS
        _UNRECORDED.reset(token)
