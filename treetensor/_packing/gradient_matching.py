"""Pair a gradient with the parameters that it belongs to, by path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._errors import StructureError
from treetensor._packing.object_graph import ObjectGraph, Place
from treetensor._tree.describe import describe
from treetensor._tree.leaves import is_inexact, show_path
from treetensor._tree.ties import same_values
from treetensor._tree.walk import Path


def match_gradient(
    given: ObjectGraph, like: ObjectGraph, slots: Sequence[int | None], packed: Sequence[Place]
) -> tuple[list[Tensor], list[int | None]]:
    """Return the gradient for each slot of `like`, and the slot of each place in `given`.

    Paths match if they are equal or have the same dotted name, so a dict of named gradients matches
    a module. A None in `given` stands for zeros for all the parameters below it.
    """
    exact: dict[Path, int | None] = dict.fromkeys(like.buffers)
    exact |= {place.path: slot for place, slot in zip(like.places, slots)}
    dotted: dict[str, set[int | None]] = {}
    for path, slot in exact.items():
        dotted.setdefault(_dotted(path), set()).add(slot)

    found: dict[int, Place] = {}
    given_slots = []
    for place in given.places:
        options = {exact[place.path]} if place.path in exact else dotted.get(_dotted(place.path))
        if (options is None and is_inexact(place.tensor)) or len(options or ()) > 1:
            raise StructureError(
                f"There is a tensor at {show_path(place.path)}, but like= has no single one there. "
                "Give both the same structure."
            )
        slot = next(iter(options)) if options else None
        if slot is not None:
            _check_gradient(place, found.setdefault(slot, place), packed[slot].tensor)
        given_slots.append(slot)

    none_paths = {_dotted(path) for path in given.none_paths}
    zero_slots = {
        slot
        for place, slot in zip(like.places, slots)
        if slot not in found
        if any(_dotted(place.path[:n]) in none_paths for n in range(len(place.path) + 1))
    }
    for slot, place in enumerate(packed):
        if slot not in found and slot not in zero_slots:
            raise StructureError(
                f"like= has a tensor at {show_path(place.path)}, but the tree has none. Add it, "
                "put None there for zeros, or leave it out with where=."
            )
    tensors = [
        found[slot].tensor if slot in found else torch.zeros_like(place.tensor)
        for slot, place in enumerate(packed)
    ]
    return tensors, given_slots


def _dotted(path: Sequence[Any]) -> str:
    """The name that `named_parameters` would give."""
    return ".".join(map(str, path))


def _check_gradient(place: Place, first: Place, parameter: Tensor) -> None:
    """Refuse a gradient that does not fit its parameter, or differs from that of a tied one."""
    tensor = place.tensor
    same_kind = tensor.is_complex() == parameter.is_complex() and tensor.layout is torch.strided
    if tensor.shape != parameter.shape or not same_kind:
        raise StructureError(
            f"At {show_path(place.path)}, expected a dense tensor like {describe(parameter)}, as "
            f"in like=, found {describe(tensor)}. For a batch of gradients, pack under func.vmap."
        )
    if not same_values(first.tensor, tensor):
        raise StructureError(
            f"In like=, {show_path(first.path)} and {show_path(place.path)} are tied, but they "
            "hold different values here, as the partial derivatives from torch.func.grad do. Use "
            "treetensor.func.grad, which gives the total, or put their sum at both."
        )
