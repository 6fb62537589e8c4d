"""Ask the compiler to compute a function's values again in the backward pass.

torch.utils.checkpoint does so by marking the nodes of the graph. It takes no function with side
effects, and a loop around it is unrolled, so the same marks are set here on a plain call.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from treetensor._compat.dynamo.compiler import run_while_tracing, tracer
from treetensor._compat.levels import write_count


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
            # The backward pass would read such a buffer with its later values.
            is_kept = any([_is_written_buffer(x) for x in node.all_input_nodes])
            policy = CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
            node.meta.update(recompute=policy, ac_graph_id=start)


def _is_written_buffer(node: Any) -> bool:
    """Whether `node` is an input of the graph, or a view of one, that the graph writes to."""
    value = node.meta.get("example_value")
    if not isinstance(value, Tensor) or write_count(value) == 0:
        return False
    return node.op in ("placeholder", "get_attr") or (
        value._base is not None and not value.requires_grad
    )
