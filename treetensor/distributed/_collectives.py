"""all_reduce, broadcast and all_gather for trees.

The arrays travel in flat buffers: one for each dtype where they are added, and one of bytes where
they are only copied. Python data travels as JSON. Whatever can fail on one rank alone runs inside
`Channel.agree` or after the last collective, so that no rank is left waiting.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from treetensor._axes.joining import cat
from treetensor._errors import FormatError, PlateError, StructureError
from treetensor._io import from_json, schema, to_json
from treetensor._io.arrays import bytes_of, record_of, unpack
from treetensor._io.encode import array_key
from treetensor._plates.core.plated import frame_of, is_plated
from treetensor._tree.ties import same_values
from treetensor._tree.walk import tree_leaves
from treetensor.distributed._channel import CALL, Channel, Offer
from treetensor.distributed._tree_parts import TreeParts, fingerprint

# The name of each in dist.ReduceOp, for numbers and for bools.
_OPS = {
    "sum": ("SUM", "MAX"),
    "mean": ("SUM", None),
    "prod": ("PRODUCT", "MIN"),
    "min": ("MIN", "MIN"),
    "max": ("MAX", "MAX"),
}
# The dtypes that can be reduced, and what the backends take in their place.
_WIRE = {
    dtype: dtype
    for dtype in (
        *(torch.uint8, torch.int8, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    )
} | {torch.bool: torch.uint8, torch.int16: torch.int32}


def all_reduce(tree: Any, op: str = "sum", group: Any = None) -> Any:
    """Combine each tensor with its counterparts on the other ranks, in one collective per dtype.

    `op` is `"sum"`, `"mean"`, `"prod"`, `"min"` or `"max"`. The results are detached. Python
    numbers and other data are constants: they must agree, and pass through.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> tt.distributed.all_reduce({"w": torch.ones(2), "name": "a"}, "mean")
    {'w': tensor([1., 1.]), 'name': 'a'}
    >>> dist.destroy_process_group()
    """
    channel = Channel(group)

    def prepare() -> tuple[Offer, Any]:
        if op not in _OPS:
            raise ValueError(f"op must be one of {list(_OPS)}, not {op!r}.")
        parts = TreeParts(_whole(tree, "all_reduce"))
        tensors = [_reducible(array, op, place) for place, array in parts.arrays.items()]
        outline = _outline(parts, f"all_reduce(op={op!r})")
        outline |= {place: fingerprint(value) for place, value in parts.data.items()}
        return Offer(outline, _ties(parts)), (parts, tensors)

    ties, (parts, tensors) = channel.agree(prepare)
    # Tensors that are tied on some ranks only are reduced apart.
    firsts: dict[tuple[int, ...], int] = {}
    sources = [firsts.setdefault(tie, i) for i, tie in enumerate(zip(*ties))]
    buckets: dict[torch.dtype, list[int]] = {}
    for i in firsts.values():
        buckets.setdefault(tensors[i].dtype, []).append(i)
    device, arrays, results = channel.device_for(tensors), list(parts.arrays.values()), {}
    for dtype, members in buckets.items():
        flat = torch.cat([tensors[i].reshape(-1).to(device) for i in members])
        pieces = _reduce(flat, op, channel).split([tensors[i].numel() for i in members])
        for i, piece in zip(members, pieces):
            # A copy, since views of one buffer would see each other's writes as their own.
            result = piece.view(tensors[i].shape).to(tensors[i].device, dtype, copy=True)
            results[i] = result.numpy() if isinstance(arrays[i], np.ndarray) else result
    return parts.build(parts.data | {place: results[i] for place, i in zip(parts.arrays, sources)})


def _whole(tree: Any, call: str) -> Any:
    """Refuse a plate that may be sharded: its element i is another row on each rank."""
    for leaf in tree_leaves(tree, is_plated):
        for plate in frame_of(leaf).plates:
            if plate.total is not None:
                raise PlateError(
                    f"{call} would pair up the rows of the plate {plate.name!r} across ranks, but "
                    "it has a total, as a shard does, so they may be different rows. Sum it first, "
                    f"or gather the rows with all_gather(tt.untag(x, {plate.name!r}))."
                )
    return tree


def _reducible(array: Any, op: str, place: str) -> Tensor:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biufc":
        array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if array.dtype not in _WIRE:
        fix = "Cast it, or leave it out"
    elif op == "mean" and not (array.is_floating_point() or array.is_complex()):
        fix = "Cast it to a floating dtype, or split it off with tt.partition"
    elif array.is_complex() and op not in ("sum", "mean"):
        fix = "Complex tensors have only a sum and a mean"
    else:
        tensor: Tensor = array.detach()
        return tensor
    raise StructureError(f"Cannot take the {op} of the {array.dtype} array at {place}. {fix}.")


def _reduce(flat: Tensor, op: str, channel: Channel) -> Tensor:
    name: Any = _OPS[op][flat.dtype is torch.bool]
    # The sum of float16 values may overflow where their mean does not.
    wide = op == "mean" and flat.dtype is torch.float16
    flat = flat.to(torch.float32 if wide else _WIRE[flat.dtype])
    if len(flat):
        dist.all_reduce(flat, getattr(dist.ReduceOp, name), channel.group)
    return flat.div_(channel.size) if op == "mean" else flat


def broadcast(tree: Any, src: int = 0, group: Any = None) -> Any:
    """The tree of the global rank `src`, on each rank: tensors, ties, token lists and constants.

    Each rank passes a tree of the same structure, shapes and dtypes, whose devices the result
    keeps. Parameters come back as new parameters.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> tt.distributed.broadcast({"w": torch.ones(2), "step": 7})
    {'w': tensor([1., 1.]), 'step': 7}
    >>> dist.destroy_process_group()
    """
    channel = Channel(group)
    ranks = channel.ranks

    def prepare() -> tuple[Offer, Any]:
        if src not in ranks:
            raise ValueError(f"src must be one of the group's ranks {ranks}, not {src!r}.")
        return _parcel(TreeParts(tree), f"broadcast(src={src})", channel, shapes=True)

    notes, (parts, flat) = channel.agree(prepare)
    theirs = notes[ranks.index(src)]
    if sum(theirs["sizes"]) != len(flat):  # ties differ, or the widths of NumPy strings
        flat = flat.new_empty(sum(theirs["sizes"]))
    if len(flat):
        dist.broadcast(flat, src, group)
    return parts.build(_unpacked(parts, theirs, flat))


def all_gather(tree: Any, group: Any = None) -> Any:
    """The trees of all ranks joined along the batch, as `tt.cat` joins them, on each rank.

    Parts may be uneven or empty, and token lists follow. The results are detached.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> tt.distributed.all_gather({"ids": torch.arange(2)})
    {'ids': tensor([0, 1])}
    >>> dist.destroy_process_group()
    """
    channel = Channel(group)
    notes, (parts, flat) = channel.agree(
        lambda: _parcel(
            TreeParts(_whole(tree, "all_gather")), "all_gather()", channel, shapes=False
        )
    )
    flats = channel.gather(flat, [sum(theirs["sizes"]) for theirs in notes])
    trees = [parts.build(_unpacked(parts, *pair)) for pair in zip(notes, flats)]
    with torch.no_grad():
        joined = TreeParts(cat(trees))
    return joined.build(joined.data | _tied_again(joined.arrays, list(parts.arrays), notes))


def _tied_again(arrays: dict[str, Any], places: list[str], notes: list[Any]) -> dict[str, Any]:
    """Joined arrays, with those as one object that were tied on each rank that had any data."""
    firsts: dict[Any, Any] = {}
    results = {place: x.detach() if isinstance(x, Tensor) else x for place, x in arrays.items()}
    for i, place in enumerate(places):
        ties = [(theirs["ties"][i], theirs["sizes"]) for theirs in notes]
        key = tuple(tie if sizes[tie] else None for tie, sizes in ties)
        first = firsts.setdefault(key, results[place])
        # A wrapper may hold one tensor in two fields that have different batch axes.
        if any(tie is not None for tie in key) and same_values(first, results[place]):
            results[place] = first
    return results


def _outline(parts: TreeParts, call: str, shapes: bool = True) -> dict[str, str]:
    arrays = {place: _describe(array, shapes) for place, array in parts.arrays.items()}
    return {CALL: call} | parts.outline | arrays


def _describe(array: Any, shapes: bool) -> str:
    size = f"shape {tuple(array.shape)}" if shapes else f"{array.ndim} axes"
    if isinstance(array, Tensor):
        return f"a {array.device.type} {schema.dtype_name(array.dtype)} tensor of {size}"
    return (
        f"a NumPy {array.dtype.kind if array.dtype.kind in 'SU' else array.dtype} array of {size}"
    )


def _ties(parts: TreeParts) -> list[int]:
    """For each array, its position among the distinct ones."""
    positions: dict[Any, int] = {}
    return [positions.setdefault(array_key(x), len(positions)) for x in parts.arrays.values()]


def _parcel(parts: TreeParts, call: str, channel: Channel, shapes: bool) -> tuple[Offer, Any]:
    """A tree as notes and one buffer of bytes, from which another rank can build it."""
    outline, ties, data = _outline(parts, call, shapes), _ties(parts), {}
    for place, value in sorted(parts.data.items()):
        # Code cannot travel, so each rank keeps its own.
        outline[place] = fingerprint(value) if callable(value) else "Python data"
        try:
            data[place] = None if callable(value) else to_json(value)
        except FormatError as error:
            raise FormatError(f"Cannot send the data at {place}. Within it: {error}") from None
    distinct = list(dict(zip(ties, parts.arrays.values())).values())
    device = channel.device_for(distinct)
    pieces = [bytes_of(array).to(device) for array in distinct]
    notes = {
        "ties": ties,
        "records": [record_of(array) for array in distinct],
        "sizes": [piece.numel() for piece in pieces],
        "data": data,
    }
    flat = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *pieces])
    return Offer(outline, notes), (parts, flat)


def _unpacked(parts: TreeParts, notes: Any, flat: Tensor) -> dict[str, Any]:
    """The values of another rank's parcel by place, on the devices of this rank's."""
    pieces: Sequence[Tensor] = flat.split(notes["sizes"])
    arrays: dict[int, Any] = {}
    for tie, own in zip(notes["ties"], parts.arrays.values()):
        if tie not in arrays:
            block = pieces[tie].to(own.device if isinstance(own, Tensor) else "cpu", copy=True)
            (arrays[tie],) = unpack([notes["records"][tie] | {"block": ""}], {"": block})
    values = {place: arrays[tie] for place, tie in zip(parts.arrays, notes["ties"])}
    for place, text in notes["data"].items():
        values[place] = parts.data[place] if text is None else from_json(text)
    return values
