"""A shortcut beneath Adam's formulas: torch's fused kernel.

It serves an ensemble or a sweep too, whose members it steps as one plain tensor for each leaf.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._compat.list_kernels import add_adam_step, beneath_vmap, can_fuse, has_adam_kernel
from treetensor._plates.core.plated import (
    data_and_axes,
    frame_of,
    from_labels,
    merged_frame,
    plates_first,
)
from treetensor.optim._groups import LeafGroup, multiply_plain


def step_by_kernel(group: LeafGroup, grads: list[Any], lr: float, decay: float) -> list[Any] | None:
    """`-lr * (direction + decay * param)` for each leaf, or None if the kernel cannot do it."""
    beta1, beta2, eps = [group.settings[name] for name in ("beta1", "beta2", "eps")]
    if is_compiling() or not has_adam_kernel(group.dtype, group.device):
        return None
    if not (type(beta1) is type(beta2) is type(eps) is float):
        return None
    means, squares = group.moments
    values = [*grads, *means, *squares, *(group.widened(group.params) if decay else [])]
    stacked = (values, None) if group.fused else _stack_members(values, means)
    counts = None if stacked is None else _common_counts(group.counts)
    if stacked is None or counts is None:
        return None
    size, values, restore = len(grads), [x.contiguous() for x in stacked[0]], stacked[1]
    # The kernel writes in place. One product for all moments is quicker than a clone of each.
    moments = multiply_plain(values[size : 3 * size], 1.0)
    steps = multiply_plain(values[3 * size :] if decay else moments[:size], -lr * decay)
    results = [steps, moments[:size], moments[size:]]
    gate, skip = group.gate, None
    if gate is not None and group.fused and gate.is_open.device == group.device:
        skip = ~gate.is_open
        gate.obeyed.update({id(x): x for x in moments})
    add_adam_step(
        steps, values[:size], results[1], results[2], counts, lr, (beta1, beta2), eps, skip
    )
    steps, *group.moments = results if restore is None else [list(map(restore, x)) for x in results]
    return steps


def _stack_members(
    values: list[Any], moments: list[Any]
) -> tuple[list[Tensor], Callable[[Tensor], Any]] | None:
    """`values` as plain tensors with the members first, and a function that undoes this.

    The result is None unless each of `moments` has all the members, and the kernels can be used.
    """
    if not _compat.is_eager():
        return beneath_vmap(values)
    plates = frame_of(moments[0])
    if plates.is_empty or not can_fuse([data_and_axes(x)[0] for x in values]):
        return None
    if merged_frame(values) != plates or any([frame_of(x) != plates for x in moments]):
        return None

    def restore(tensor: Tensor) -> Any:
        unnamed = [None] * (tensor.ndim - len(plates.names))
        return from_labels(tensor, [*plates.names, *unnamed], plates)

    return [plates_first(x, plates.axes)[0] for x in values], restore


def _common_counts(counts: Any) -> Tensor | None:
    """The vector of step counts that all members have, or None if that is not known."""
    data, axes = data_and_axes(counts)
    if not (axes or _compat.is_wrapped(data)):
        return data
    if axes:
        rows = None if _compat.is_wrapped(data) else data.flatten(1).T
    else:
        found = beneath_vmap([data])
        rows = None if found is None else found[0][0]
    if rows is None or not rows.is_cpu or not len(rows):  # reading would wait for another device
        return None
    return rows[0] if bool((rows == rows[0]).all()) else None
