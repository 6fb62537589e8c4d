"""Run a function over plates one element at a time, so that it may branch on values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._errors import PlateError, StructureError
from treetensor._plates.core.frame import Frame
from treetensor._plates.core.plate import Plates, plate_list
from treetensor._plates.core.plated import (
    Plated,
    data_and_axes,
    expand_along,
    frame_of,
    from_labels,
    is_plated,
    make_plated,
    merged_frame,
)
from treetensor._plates.transforms.vmap import (
    LeafCall,
    flatten_call,
    flatten_result,
    inner_frame,
    named_like,
    outer_frame,
    plates_to_map,
)
from treetensor._tree.describe import describe
from treetensor._tree.leaves import show_path
from treetensor._tree.pairing import flatten_like
from treetensor._tree.ties import same_values
from treetensor._tree.walk import Path, paths_of


def loop(fn: Callable[..., Any], plates: Plates | None = None) -> Callable[..., Any]:
    """`vmap` by a Python loop, so `fn` may branch on values. Each element has its own randomness.

    >>> x = tt.tag(torch.tensor([-1.0, 4.0]), "data")
    >>> tt.untag(tt.loop(lambda x: x.sqrt() if x > 0 else -x)(x))
    tensor([1., 2.])
    """
    names = None if plates is None else plate_list(plates)

    def lifted(*args: Any, **kwargs: Any) -> Any:
        leaves, call = flatten_call(fn, args, kwargs)
        return loop_leaves(call, leaves, plates_to_map(leaves, names))

    return named_like(fn, lifted)


def loop_leaves(call: LeafCall, leaves: Sequence[Any], mapped: Frame) -> Any:
    sizes = [plate.size for plate in mapped.axes]
    if 0 in sizes:
        raise PlateError(
            f"A loop over the plates {mapped} has no element to learn the result's shape from. "
            "Use tt.vmap for an empty plate."
        )
    pickers = [_picker(leaf, mapped) for leaf in leaves]
    indices = itertools.product(*[range(size) for size in sizes])
    results = [call([pick(index) for pick in pickers]) for index in indices]
    treedef, *_ = [flatten_result(result, mapped)[1] for result in results]
    columns = zip(*[flatten_like(results[0], treedef, result, is_plated) for result in results])
    return treedef.unflatten(
        [_collect(column, mapped, path) for column, path in zip(columns, paths_of(treedef))]
    )


def _picker(leaf: Any, mapped: Frame) -> Callable[[tuple[int, ...]], Any]:
    """A function from an element's index to its part of `leaf`."""
    if not isinstance(leaf, Plated):
        return lambda index: leaf
    data, axes = data_and_axes(leaf)
    frame = inner_frame(leaf._frame, mapped)
    left = tuple([name for name in axes if name not in mapped.names])
    # unbind has one backward node, where indexing each element would be quadratic.
    pieces: dict[tuple[int, ...], Tensor] = {(): data}
    for i, name in enumerate(axes):
        if name in mapped.names:
            pieces = {
                (*index, j): piece
                for index, whole in pieces.items()
                for j, piece in enumerate(whole.unbind(i - len(axes)))
            }
    used = [i for i, name in enumerate(mapped.names) if name in axes]
    return lambda index: make_plated(pieces[tuple([index[i] for i in used])], frame, left)


def _collect(column: Sequence[Any], mapped: Frame, path: Path) -> Any:
    first = column[0]
    is_array = isinstance(first, (Tensor, Plated))
    for other in column:
        if is_array != isinstance(other, (Tensor, Plated)) or not (
            first.shape == other.shape if is_array else same_values(first, other)
        ):
            raise StructureError(
                f"The elements of {mapped} give different results at {show_path(path)}: "
                f"{describe(first)} and {describe(other)}. Return tensors of one shape."
            )
    if not is_array:
        return first
    frame = merged_frame(column)
    _check_data_plates(column, frame, mapped, path)
    data = torch.stack([expand_along(value, frame.axes)[0] for value in column])
    data = data.reshape([*[plate.size for plate in mapped.axes], *data.shape[1:]])
    labels = [*mapped.names, *[None] * first.ndim, *frame.names]
    return from_labels(data, labels, outer_frame(frame, mapped))


def _check_data_plates(column: Sequence[Any], frame: Frame, mapped: Frame, path: Path) -> None:
    """Repeating a result along a sample plate is harmless, as its weights add up to 1."""
    for value in column:
        missing = [plate.name for plate in frame.beyond(frame_of(value)) if not plate._sample]
        if missing:
            name = missing[0]
            raise PlateError(
                f"At {show_path(path)}, some elements of {mapped} give a result with the data plate "
                f"{name!r} and some without, which would be counted once for each row. Return the "
                "two as separate terms, as in (rows, zero) and (0 * rows, cost); or, if the value "
                "is meant for each row, add torch.zeros_like(rows) to it."
            )
