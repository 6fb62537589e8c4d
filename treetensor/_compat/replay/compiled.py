"""Ask the compiler to compute a function's values again in the backward pass.

torch.utils.checkpoint does so by marking the nodes of the graph. It takes no function with side
effects, and a loop around it is unrolled, so the same marks are set here on a plain call.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy

from treetensor._compat.dynamo.compiler import run_while_tracing, tracer


def call_marked(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    start = _count_nodes()
    result = fn(*args, **kwargs)
    _mark_nodes(start)
    return result


@run_while_tracing
def _count_nodes() -> int:
    return len(tracer().output.graph.nodes)


@run_while_tracing
def _mark_nodes(start: int) -> None:
    """A value is kept if a function with a higher id uses it. Inner checkpoints keep their ids."""
    for node in list(tracer().output.graph.nodes)[start:]:
        if node.op != "placeholder" and "recompute" not in node.meta:
            node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=start)
