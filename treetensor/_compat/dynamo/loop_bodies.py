"""Trace the step of a loop down to torch's primitives, and check that a loop can repeat it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., Sequence[Any]]


class UnfitStep(Exception):
    """The step cannot be run by a loop operator."""


def fresh(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Copies, since the operators take no shared memory and no change of strides."""
    return tuple([x.clone(memory_format=torch.contiguous_format) for x in tensors])


def repeatable_graph(step: Step, args: Sequence[Any], may_draw: bool = False) -> Any:
    """The step as a graph of torch's primitives. It must be safe to run a second time."""
    plain = tuple([x.detach() if isinstance(x, Tensor) else x for x in args])
    graph = torch._higher_order_ops.utils.materialize_as_graph(
        lambda *args: fresh(step(*args)), plain
    )
    for node in graph.graph.nodes:
        tags = getattr(node.target, "tags", ())
        if _indexes_without_mask(node):
            continue
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            raise UnfitStep(f"{node.target} reads the values of a tensor")
        if not may_draw and torch.Tag.nondeterministic_seeded in tags and _draws(node):
            raise UnfitStep(f"{node.target} draws random numbers")
        if _updates_statistics(node):
            raise UnfitStep(f"{node.target} writes to running averages")
    return graph


def _indexes_without_mask(node: Any) -> bool:
    """All indexing is marked as giving a shape that depends on values, but only masks do."""
    is_index = node.target is torch.ops.aten.index.Tensor
    return is_index and all(i is None or i.meta["val"].dtype != torch.bool for i in node.args[1])


def _arguments_by_name(node: Any) -> dict[str, Any]:
    declared = node.target._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, node.args)}
    return {
        **{argument.name: argument.default_value for argument in declared},
        **given,
        **node.kwargs,
    }


def _draws(node: Any) -> bool:
    """Attention is marked as random even without dropout."""
    return bool(_arguments_by_name(node).get("dropout_p") != 0)


def _updates_statistics(node: Any) -> bool:
    """Batch norm does not declare this write."""
    arguments = _arguments_by_name(node) if hasattr(node.target, "_schema") else {}
    is_forward = "momentum" in arguments and arguments.get("training", False)
    return bool(is_forward and arguments.get("running_mean") is not None)
