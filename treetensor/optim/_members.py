"""Step the members of an ensemble or a sweep as one plain tensor for each leaf.

That lets the fused kernel serve them, where a mapped step would pass over each leaf many times.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from treetensor import _compat
from treetensor._compat.list_kernels import beneath_vmap, can_fuse
from treetensor._plates.core.plated import (
    data_and_axes,
    frame_of,
    from_labels,
    merged_frame,
    plates_first,
)


def stack_members(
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


def common_counts(counts: Any) -> Tensor | None:
    """The vector of step counts that all members have, or None if that is not known."""
    data, axes = data_and_axes(counts)
    if not (axes or _compat.is_wrapped(data)):
        return data
    if _compat.values_hidden():
        return None
    if axes:
        rows = None if _compat.is_wrapped(data) else data.flatten(1).T
    else:
        found = beneath_vmap([data])
        rows = None if found is None else found[0][0]
    if rows is None or not rows.is_cpu or not len(rows):  # reading would wait for another device
        return None
    return rows[0] if bool((rows == rows[0]).all()) else None
