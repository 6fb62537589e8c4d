"""Shorten a record: fold constants, and drop the steps that are repeated or not needed."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from treetensor._compat.recording import operators
from treetensor._compat.recording.operators import aten
from treetensor._compat.recording.record import (
    Buffer,
    Condition,
    Geometry,
    Record,
    Step,
    Unrecordable,
    View,
    all_steps,
    places_in,
)

# Larger results are computed at each call. Keeping them would cost more memory than it saves time.
MAX_KEPT_BYTES = 2**14

Conditions = tuple[Condition, ...]


def simplify(record: Record) -> None:
    """Change `record` in place. Its results, its writes and its draws stay the same."""
    outer = {
        x.buffer for step in all_steps(record.steps) for x in step.reads() if x.buffer.is_outer
    }
    if any(buffer.is_written for buffer in outer):  # on another call, any two may overlap
        for buffer in outer:
            buffer.is_written = True
    record.steps = _Merger(record).merged(record.steps, {})
    needs: dict[Buffer, Conditions] = {x.buffer: () for x in record.outputs}
    record.steps = _needed(record.steps, needs, record.predicates)
    _refuse_unfilled(record)


def _is_operator(step: Step) -> bool:
    return isinstance(step.fn, torch._ops.OpOverload)


def _is_allocation(step: Step) -> bool:
    return _is_operator(step) and operators.traits_of(step.fn).name in operators.ALLOCATORS


def _key(value: Any) -> Hashable:
    """Equal only for arguments that no operator can tell apart, unlike 1 and 1.0."""
    if type(value) in (list, tuple):
        return tuple([_key(x) for x in value])
    return value if type(value) in (int, View) else repr(value)


class _Merger:
    """Runs the steps on constants now, and lets later steps use the results of equal ones."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.returned = {x.buffer for x in record.outputs}
        self.same: dict[Buffer, Buffer] = {}

    def renamed(self, view: View) -> View:
        return View(self.same[view.buffer], view.geometry) if view.buffer in self.same else view

    def merged(self, steps: list[Step], done: dict[Hashable, Step]) -> list[Step]:
        kept: list[Step] = []
        for step in steps:
            if any([x.buffer in self.same for x in step.reads()]):
                step.args, step.kwargs = step.replace_views(self.renamed)
            step.conditions = tuple([(self.renamed(x), value) for x, value in step.conditions])
            if step.body is not None:
                step.body = self.merged(step.body, {})
            elif _is_operator(step) and operators.traits_of(step.fn).is_shaped_like:
                step.args = (_blank_like(step.args[0]), *step.args[1:])
            if not self._is_pure(step) or not (_fold(step) or self._reuse(step, done)):
                kept.append(step)
        return kept

    def _is_pure(self, step: Step) -> bool:
        """Whether its results depend on its arguments alone, and stay as they are."""
        if step.has_effect or step.writes or step.body is not None or _is_allocation(step):
            return False
        made = [x.buffer for x in step.results.values()]
        if any([x.is_written or x in self.returned for x in made]):
            return False
        if any([x in self.record.predicates for x in step.results.values()]):
            return False
        is_written = any([x.buffer.is_written for x in step.reads()])
        return (_is_operator(step) or step.is_check) and not is_written

    def _reuse(self, step: Step, done: dict[Hashable, Step]) -> bool:
        """Whether an earlier step gives the results. A large one is not kept alive for that."""
        if any([x.buffer.size > MAX_KEPT_BYTES for x in step.results.values()]):
            return False
        conditions = step.conditions if step.is_check else ()
        key = step.fn, _key(step.args), _key([*step.kwargs.items()]), conditions
        earlier = done.setdefault(key, step)
        if earlier is step or earlier.results.keys() != step.results.keys():
            return False
        for place, view in step.results.items():
            self.same[view.buffer] = earlier.results[place].buffer
        return True


def _blank_like(view: View) -> View:
    """A constant with the form of `view`, so that its values need not be computed or kept."""
    geometry, device = view.geometry, view.buffer.device
    if math.prod(geometry.shape) * geometry.dtype.itemsize > MAX_KEPT_BYTES:
        return view
    blank = torch.empty_strided(*geometry[:2], dtype=geometry.dtype, device=device)
    return Buffer.constant(blank)


def _fold(step: Step) -> bool:
    """Make the results constants if all arguments are. A check of constants always holds."""
    if not all([x.buffer.is_constant for x in step.reads()]):
        return False
    if any([x.buffer.size > MAX_KEPT_BYTES for x in step.results.values()]):
        return False
    if step.results:
        args, kwargs = step.replace_views(View.fixed_value)
        results: dict[Any, Tensor] = dict(places_in(step.fn(*args, **kwargs)))
        if any([Geometry.of(results[at]) != x.geometry for at, x in step.results.items()]):
            return False
        for place, view in step.results.items():
            view.buffer.tensor = results[place]
    return True


def _common(first: Conditions, second: Conditions) -> Conditions:
    """The conditions that hold wherever either of these do."""
    count = next((i for i, (a, b) in enumerate(zip(first, second)) if a != b), len(second))
    return first[:count]


def _needed(
    steps: list[Step], needs: dict[Buffer, Conditions], predicates: dict[View, Condition]
) -> list[Step]:
    """The steps that are needed, each with the conditions under which it is.

    `needs` has those conditions for each buffer that later steps read. A branch's steps are needed
    only if its predicate picks it, and so are those of its backward pass.
    """

    def need(view: View, conditions: Conditions) -> None:
        needs[view.buffer] = _common(needs.get(view.buffer, conditions), conditions)

    kept = []
    unmade: set[Buffer] = set()  # a step cannot depend on a predicate that is computed after it
    for step in reversed(steps):
        unmade.update([x.buffer for x in step.results.values()])
        changed = [x.buffer for x in (*step.results.values(), *step.writes)]
        reasons = [needs[x] for x in changed if x in needs]
        is_seen = any([x.buffer.is_outer for x in step.writes]) or step.body is not None
        if step.has_effect or step.is_check or is_seen:
            reasons.append(step.conditions)
        if not reasons:
            continue
        conditions = reasons[0]
        for reason in reasons:
            conditions = _common(conditions, reason)
        known = next((i for i, (x, _) in enumerate(conditions) if x.buffer in unmade), None)
        step.conditions = conditions = conditions[:known]
        for i, (predicate, _) in enumerate(conditions):
            need(predicate, conditions[:i])
        if step.body is not None:
            inner: dict[Buffer, Conditions] = {x.buffer: () for x in step.writes}
            step.body = _needed(step.body, inner, predicates)
            for buffer in inner:
                need(buffer.root, conditions)
        if step.fn is aten.where.self and step.args[0] in predicates:
            predicate, value = predicates[step.args[0]]
            step.fn, step.args = pick, (predicate, *step.args[1:][:: 1 if value else -1])
            need(predicate, conditions)
            need(step.args[1], (*conditions, (predicate, True)))
            need(step.args[2], (*conditions, (predicate, False)))
        else:
            for view in step.reads():
                need(view, conditions)
        kept.append(step)
    return kept[::-1]


def pick(predicate: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Marks a `where` that computes only the argument that it picks."""
    return torch.where(predicate, first, second)


def _refuse_unfilled(record: Record) -> None:
    """An empty tensor that is read, though no operator filled it, was filled by other code."""
    unfilled = set()
    read = [x.buffer for x in record.outputs]
    for step in all_steps(record.steps):
        if _is_allocation(step):
            unfilled.update([x.buffer for x in step.results.values() if x.buffer.size])
        elif not (_is_operator(step) and operators.traits_of(step.fn).is_shaped_like):
            read += [x.buffer for x in step.reads()]
    if any([x in unfilled and not x.is_written for x in read]):
        raise Unrecordable(
            "reads a new tensor that no operator has filled, as an extension's result is. Make "
            "that call an operator with torch.library.custom_op"
        )
