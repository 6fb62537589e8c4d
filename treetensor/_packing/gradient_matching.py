"""Pair a gradient with the parameters that it belongs to, by path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._errors import StructureError
from treetensor._packing.object_graph import ObjectGraph, Place
from treetensor._tree.describe import describe
from treetensor._tree.leaves import is_inexact, show_path
from treetensor._tree.walk import Path


def match_gradient(
    given: ObjectGraph, like: ObjectGraph, numbers: Sequence[int | None], packed: Sequence[Place]
) -> tuple[list[Tensor], list[int | None]]:
    """Return the gradient for each number of `like`, and the number of each place in `given`.

    Paths match if they are equal or have the same dotted name, so a dict of named gradients matches
    a module. A None in `given` stands for zeros for all the parameters below it.
    """
    exact: dict[Path, int | None] = dict.fromkeys(like.buffers)
    exact |= {place.path: number for place, number in zip(like.places, numbers)}
    dotted: dict[str, set[int | None]] = {}
    for path, number in exact.items():
        dotted.setdefault(_dotted(path), set()).add(number)

    found: dict[int, Place] = {}
    given_numbers = []
    for place in given.places:
        options = {exact[place.path]} if place.path in exact else dotted.get(_dotted(place.path))
        if (options is None and is_inexact(place.tensor)) or len(options or ()) > 1:
            raise StructureError(
                f"There is a tensor at {show_path(place.path)}, but like= has no single one there. "
                "Give both the same structure."
            )
        number = next(iter(options)) if options else None
        if number is not None:
            _check_gradient(place, found.setdefault(number, place), packed[number].tensor)
        given_numbers.append(number)

    none_paths = {_dotted(path) for path in given.none_paths}
    zero_numbers = {
        number
        for place, number in zip(like.places, numbers)
        if number not in found
        if any(_dotted(place.path[:n]) in none_paths for n in range(len(place.path) + 1))
    }
    for number, place in enumerate(packed):
        if number not in found and number not in zero_numbers:
            raise StructureError(
                f"like= has a tensor at {show_path(place.path)}, but the tree has none. Add it, "
                "put None there for zeros, or leave it out with where=."
            )
    tensors = [
        found[number].tensor if number in found else torch.zeros_like(place.tensor)
        for number, place in enumerate(packed)
    ]
    return tensors, given_numbers


def _dotted(path: Sequence[Any]) -> str:
    """The name that `named_parameters` would give."""
    return ".".join(map(str, path))


def _check_gradient(place: Place, first: Place, parameter: Tensor) -> None:
    """Refuse a gradient that does not fit its parameter, or a second one for a shared parameter."""
    tensor = place.tensor
    same_kind = tensor.is_complex() == parameter.is_complex() and tensor.layout is torch.strided
    if tensor.shape != parameter.shape or not same_kind:
        raise StructureError(
            f"At {show_path(place.path)}, expected a dense tensor like {describe(parameter)}, as "
            f"in like=, found {describe(tensor)}. For a batch of gradients, pack under func.vmap."
        )
    if place is not first and not (parameter.is_leaf and tensor is first.tensor is parameter.grad):
        raise StructureError(
            f"In like=, {show_path(first.path)} and {show_path(place.path)} hold one tensor, so "
            "each gradient there may be a part or the total. Put the total at one of them and None "
            "at the other, or differentiate by the vector from flatten_params."
        )
