"""Read the dependencies of draws and terms from their plates.

Each draw gets a bit, parents lower than children, so the draws that a term depends on are one
int and the last of them is its highest bit. That keeps a rollout of n steps linear, although its
terms carry n**2 / 2 plates between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from treetensor._errors import PlateError
from treetensor._inference.draw import Draw
from treetensor._plates.core.frame import EMPTY, Frame, check_size
from treetensor._plates.core.plate import Plate, unify
from treetensor._plates.core.plated import (
    Names,
    Plated,
    align,
    data_and_axes,
    make_plated,
    merge_names,
)
from treetensor._plates.core.size_one_plates import SizeOnePlates, set_bits
from treetensor._tree.describe import describe
from treetensor._tree.leaves import show_path
from treetensor._tree.walk import tree_flatten, tree_paths


class Factor:
    """A scalar for each element of some plates. It has an axis for those along which it varies."""

    __slots__ = ("axes", "data", "draws", "plates")

    def __init__(self, data: Tensor, axes: Names, draws: int, plates: Names) -> None:
        self.data, self.axes, self.draws, self.plates = data, axes, draws, plates

    def like(self, data: Tensor) -> Factor:
        return Factor(data, self.axes, self.draws, self.plates)


class DrawGraph:
    """The draws of one call, and the one plate that each name stands for in it."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self.plates: dict[str, Plate] = {}
        for draw in draws:
            if not isinstance(draw, Draw):
                raise TypeError(
                    f"Expected the draws that tt.sample returned, but found {describe(draw)}. "
                    "Pass each as an argument of its own, as in (cost, *draws)."
                )
            if draw.plate.name in self.plates:
                raise PlateError(
                    f"Two draws are named {draw.plate.name!r}. Give each its own name, and pass "
                    "each once."
                )
            self.plates[draw.plate.name] = draw.plate
        self._number(list(draws))
        parents = [self._read(draw.log_prob._frame)[0] for draw in draws]
        given = (1 << len(draws)) - 1
        if any([(mask & given) >> i > 1 for i, mask in enumerate(parents)]):
            self._number([draws[i] for i in _parents_first([mask & given for mask in parents])])

    def _number(self, draws: list[Draw]) -> None:
        self.draws = draws
        # The names of the sample plates: the given draws, then any that the terms bring.
        self.names: list[str] = []
        self.bits: dict[str, int] = {}
        self.residents: dict[str, int] = {}  # for each data plate, the draws that live in it
        self.single = 0  # the draws that have one outcome
        self._recent: tuple[SizeOnePlates, int, Names] | None = None
        for draw in draws:
            self._add(draw.plate)

    def _add(self, plate: Plate) -> None:
        bit = self.bits[plate.name] = 1 << len(self.names)
        self.names.append(plate.name)
        if plate.size == 1:
            self.single |= bit
        for home in plate._links:
            self.residents[home] = self.residents.get(home, 0) | bit

    def _note(self, plates: Sequence[Plate], draws: int, data: Names) -> tuple[int, Names]:
        for plate in plates:
            name = plate.name
            self.plates[name] = unify(self.plates.get(name, plate), plate)
            if not plate._sample:
                data = merge_names(data, (name,))
                continue
            if name not in self.bits:
                self._add(plate)
            draws |= self.bits[name]
        return draws, data

    def _read(self, frame: Frame) -> tuple[int, Names]:
        """The draws and the data plates of a frame."""
        units, draws = frame.units, 0
        data: Names = ()
        if units.mask:
            # Neighbouring steps of a rollout share a log, and differ in a few plates.
            seen, removed = 0, []
            if self._recent is not None and self._recent[0].log is units.log:
                recent, draws, data = self._recent
                seen = recent.mask
                removed = [plate.name for plate in recent.plates(~units.mask)]
            for name in removed:
                draws &= ~self.bits.get(name, 0)
            data = tuple([name for name in data if name not in removed])
            draws, data = self._note(units.plates(~seen), draws, data)
            self._recent = units, draws, data
        return self._note(frame.axes, draws, data)

    def factor(self, value: Tensor | Plated, what: str) -> Factor:
        data, axes = data_and_axes(value)
        if data.ndim != len(axes):
            raise PlateError(
                f"{what} must be a scalar for each element, but has shape {tuple(value.shape)}. "
                "Sum its positional axes, or tag them as plates."
            )
        draws, plates = self._read(value._frame if isinstance(value, Plated) else EMPTY)
        self.check_homes(draws, plates, what)
        return Factor(data, axes, draws, plates)

    def check_homes(self, draws: int, plates: Names, what: str) -> None:
        for home, residents in self.residents.items():
            if draws & residents and home not in plates:
                raise PlateError(
                    f"{what} has the plate of the draw {self.last(draws & residents)!r}, but not "
                    f"the plate {home!r} that this draw lives in, so the rows' weights would be "
                    f"mixed up. Keep {home!r} on it: it is summed afterwards."
                )

    def last(self, draws: int) -> str:
        return self.names[draws.bit_length() - 1]

    def check_given(self) -> None:
        if len(self.names) > len(self.draws):
            missing = self.names[len(self.draws) :]
            raise PlateError(
                f"The cost depends on the sample plates {missing[:8]}, but their draws were not "
                "given. Pass every draw after the cost."
            )

    def terms(self, tree: Any) -> list[Factor]:
        """The terms of a cost: tensors, plated values and numbers, in any tree."""
        factors = []
        leaves = [tree] if isinstance(tree, Plated) else tree_flatten(tree, _is_term)[0]
        dtype = None
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, (int, float)):
                dtype = dtype or self._float_type(leaves)
                leaf = torch.tensor(float(leaf), dtype=dtype)
            try:
                if not isinstance(leaf, (Tensor, Plated)):
                    raise PlateError(
                        f"A term is {describe(leaf)}. Pass tensors, plated values or numbers; "
                        "for a draw, its .value or .log_prob."
                    )
                factor = self.factor(leaf, "A term")
            except PlateError as error:
                raise PlateError(
                    f"At {show_path(tree_paths(tree, _is_term)[i])}: {error}"
                ) from None
            if not (factor.data.is_floating_point() or factor.data.is_complex()):
                dtype = dtype or self._float_type(leaves)
                factor = factor.like(factor.data.to(dtype))
            factors.append(factor)
        return factors

    def _float_type(self, terms: list[Any]) -> torch.dtype:
        """The dtype for numbers and integer terms, which must not cost the others precision."""
        values = [*terms, *[draw.log_prob for draw in self.draws]]
        dtypes = [data_and_axes(x)[0].dtype for x in values if isinstance(x, (Tensor, Plated))]
        return torch.float64 if torch.float64 in dtypes else torch.float32

    def combine(self, fn: Any, a: Factor, b: Factor) -> Factor:
        axes = merge_names(a.axes, b.axes)
        if len(axes) > max(len(a.axes), len(b.axes)):
            self.check_size(axes)
        data = fn(align(a.data, a.axes, axes), align(b.data, b.axes, axes))
        return Factor(data, axes, a.draws | b.draws, merge_names(a.plates, b.plates))

    def check_size(self, axes: Sequence[str]) -> None:
        check_size([self.plates[name] for name in axes])

    def sum(self, factor: Factor, name: str) -> Factor:
        data, axes = factor.data, factor.axes
        if name in axes:
            data = data.sum(axes.index(name))
        elif self.plates[name].size != 1:
            data = data * self.plates[name].size
        return self.without(factor, name, data)

    def without(self, factor: Factor, name: str, data: Tensor) -> Factor:
        axes = tuple([other for other in factor.axes if other != name])
        plates = tuple([other for other in factor.plates if other != name])
        return Factor(data, axes, factor.draws & ~self.bits.get(name, 0), plates)

    def scaled_sum(self, factor: Factor, name: str) -> Factor:
        """The sum over a data plate, times `total / size`."""
        plate, total = self.plates[name], self.sum(factor, name)
        if plate.total is None or plate.size == 0:
            return total
        return total.like(total.data * (plate.total / plate.size))

    def value(self, factor: Factor) -> Any:
        names = [*factor.plates, *[self.names[i] for i in set_bits(factor.draws)]]
        return make_plated(
            factor.data, Frame.of([self.plates[name] for name in names]), factor.axes
        )


def _is_term(value: Any) -> bool:
    return isinstance(value, (Plated, Draw, Distribution))


def _parents_first(parents: list[int]) -> list[int]:
    order: list[int] = []
    done = 0
    for start in range(len(parents)):
        trail, open_ = [start], 1 << start
        while trail and not done >> start & 1:
            waiting = parents[trail[-1]] & ~done & ~(1 << trail[-1])
            if waiting & open_:
                raise PlateError(
                    "The draws depend on each other in a circle. Is a name used twice?"
                )
            if waiting:
                trail.append(waiting.bit_length() - 1)
                open_ |= 1 << trail[-1]
            else:
                order.append(trail.pop())
                done |= 1 << order[-1]
    return order
