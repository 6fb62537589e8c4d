"""Call a function under the recorder, and keep what is needed to give its result again."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treetensor._axes.rows import Rows
from treetensor._compat.recording.memory import Aliases
from treetensor._compat.recording.program import Program
from treetensor._compat.recording.python_reads import watching_reads
from treetensor._compat.recording.record import Unrecordable
from treetensor._compat.recording.recorder import Recorder, StartAgain
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.walk import tree_leaves
from treetensor.func._jit import text
from treetensor.func._jit.signature import Call, marked_plates, static_numbers
from treetensor.func._jit.snapshot import ATOMS, Snapshot
from treetensor.func._jit.surroundings import Surroundings, static_data


class Result:
    """How to build a result from the leaves of the arguments and the outputs of a record.

    Attributes:
        plans: For each leaf, its number among those, a list that holds it, or how to make a box.
        outputs: The tensors that the record must give. They are dropped once it has been made.
    """

    def __init__(self, flat: Any, given: list[Any], outer: dict[int, Any]) -> None:
        leaves, self.treedef = flat
        self.outputs: list[Tensor] = []
        numbers = {id(x): i for i, x in enumerate(given)}

        def number_of(value: Any) -> int:
            if id(value) not in numbers:
                numbers[id(value)] = len(given) + len(self.outputs)
                self.outputs.append(value)
            return numbers[id(value)]

        def plan_of(leaf: Any) -> Any:
            if type(leaf) is Rows:
                return (text.plan_of(leaf, number_of),)
            is_new = isinstance(leaf, Tensor) and id(leaf) not in outer
            return number_of(leaf) if is_new or id(leaf) in numbers else [leaf]

        self.plans = [plan_of(x) for x in leaves]

    def build(self, given: list[Any], outputs: list[Tensor]) -> Any:
        values = given + outputs
        return self.treedef.unflatten(
            [
                values[x]
                if type(x) is int
                else x[0]
                if type(x) is list
                else text.follow(x[0], values)
                for x in self.plans
            ]
        )


@dataclasses.dataclass
class Version:
    """What to do for one signature, while the function's surroundings stay as they are.

    Attributes:
        program, result: Without them, the function is called.
        problem: Why there are none, if that deserves a warning.
        draws: The plates of draws that the result has from the arguments. Each draw has its own.
        texts: The lists of wrappers that the function read, as text, by their number as leaves.
    """

    snapshot: Snapshot
    program: Program | None = None
    result: Result | None = None
    problem: str | None = None
    numbers: list[Any] = dataclasses.field(default_factory=list)
    draws: list[Any] = dataclasses.field(default_factory=list)
    texts: dict[int, str] = dataclasses.field(default_factory=dict)

    def misfit(self, call: Call) -> str | None:
        """What differs in a call of the same signature, apart from the values of tensors."""
        if self.numbers and self.numbers != static_numbers(call.treedef):
            return "the type of a static field changes"
        if self.draws and not {*map(id, self.draws)} <= {*map(id, marked_plates(call.treedef))}:
            return "it returns values of a draw that is made outside it. Jit the draw too"
        for i, contents in self.texts.items():
            if repr(call.leaves[i].value) != contents:
                return f"it reads a list in {call.show(i)}, and that changes"
        return None


def first_run(fn: Callable[..., Any], call: Call, backend: str | None) -> tuple[Any, Version]:
    """The result of `fn`, and the version that stands for this run."""
    try:
        surroundings = Surroundings(_roots(fn, call), _home_of(fn))
        aliases = Aliases(call.tensors, surroundings.of_class(Tensor))
    except Unrecordable as problem:
        result = fn(*call.args, **call.kwargs)
        return result, Version(
            Snapshot().take(), problem=str(problem) if _could_gain(tree_leaves(result)) else None
        )
    version = Version(surroundings.snapshot, numbers=static_numbers(call.treedef))
    states = surroundings.random_states()
    for is_tentative in (True, False):
        recorder = Recorder(aliases.tensors, surroundings.of_class(torch.Generator))
        recorder.is_tentative, recorder.context = is_tentative, surroundings
        given = _given_leaves(call, aliases, version.texts)
        try:
            result, (leaves, treedef) = _run(fn, call.treedef, given, aliases, recorder)
            break
        except StartAgain:
            recorder.generators.rewind_to_start()
    if _could_gain(leaves) and surroundings.snapshot.first_change() is None:
        try:
            if surroundings.random_states() != states:
                raise Unrecordable("draws from Python's or NumPy's generator. Draw with torch")
            _check_result(leaves, treedef, surroundings)
            parts = Result((leaves, treedef), given, surroundings.found)
            reachable = [*aliases.tensors, *surroundings.of_class(Tensor)]
            record, closed_over = recorder.finish(parts.outputs, reachable)
            if record.generators and surroundings.may_seed():
                raise Unrecordable("seeds torch's generator. Draw inside random.seeded")
            parts.outputs, returned = [], {*map(id, marked_plates(treedef))}
            version.draws = [
                x for x in marked_plates(call.treedef) if x.kind == "sample" and id(x) in returned
            ]
            version.program, version.result = (
                Program(record, call.tensors, closed_over, backend),
                parts,
            )
        except Unrecordable as problem:
            version.problem = str(problem)
    version.texts = dict(version.texts)  # the reads from here on are not the function's
    restored = [aliases.restore(x) if isinstance(x, Tensor) else x for x in leaves]
    is_same = all([x is y and type(x) is not Rows for x, y in zip(restored, leaves)])
    return result if is_same else treedef.unflatten(restored), version


def _home_of(fn: Callable[..., Any]) -> str | None:
    """The module of a function that someone wrote to be jitted, even in an installed package."""
    fn = inspect.unwrap(fn)
    return (
        fn.__module__
        if inspect.isfunction(fn) and not str(fn.__module__).startswith("torch.")
        else None
    )


def _roots(fn: Callable[..., Any], call: Call) -> dict[str, Any]:
    others = [(i, x) for i, x in enumerate(call.leaves) if not isinstance(x, (Tensor, *ATOMS))]
    if inspect.isfunction(fn) and others and call.args and others[0][1] is call.args[0]:
        fn = types.MethodType(fn, others.pop(0)[1])  # so that only the attributes it uses count
    roots = {call.show(i): x for i, x in others if not text.is_text(x)}
    return {**roots, "a static field": tuple(static_data(call.treedef)), "the function": fn}


def _could_gain(leaves: list[Any]) -> bool:
    """A result that has a graph or no values is no job for a record."""
    return not any([isinstance(x, Tensor) and (x.requires_grad or x.is_meta) for x in leaves])


def _given_leaves(call: Call, aliases: Aliases, texts: dict[int, str]) -> list[Any]:
    """The leaves of the arguments, as the function is to get them."""

    def note_read(position: int, rows: Rows) -> None:
        texts[position] = repr(rows.value)

    tensors = iter(aliases.tensors)
    leaves: list[Any] = [next(tensors) if isinstance(x, Tensor) else x for x in call.leaves]
    return [
        text.watched(x, functools.partial(note_read, i, x)) if text.is_text(x) else x
        for i, x in enumerate(leaves)
    ]


def _run(fn: Any, treedef: Any, leaves: list[Any], aliases: Aliases, recorder: Recorder) -> Any:
    """The result, and its leaves and structure."""
    torch.clear_autocast_cache()  # a cast from the cache would look like a tensor from outside
    try:
        with watching_reads(recorder), recorder:
            given = treedef.unflatten(leaves)
            before = text.flatten_with_boxes(given)
            result = fn(*given[0], **given[1])
            flat, after = text.flatten_with_boxes(result), text.flatten_with_boxes(given)
    finally:
        is_reshaped = aliases.pass_on_writes()
    if is_reshaped or before[1] != after[1] or not all(map(_is_unchanged, before[0], after[0])):
        raise StructureError(
            "The function of func.jit changed a dict, list or other node among its arguments, or "
            "the shape of a tensor in place, which later calls could not repeat. Change a copy, "
            "and return it."
        )
    return result, flat


def _is_unchanged(before: Any, after: Any) -> bool:
    if type(before) is not Rows or type(after) is not Rows:
        return before is after
    return not before._opened or after.value == (before._result or before.value)


def _check_result(leaves: list[Any], treedef: Any, before: Surroundings) -> None:
    """Each replay returns the same objects beside its tensors, so none may be new and mutable."""
    others = [x for x in leaves if not isinstance(x, (Tensor, Rows, *ATOMS))]
    others = [x for x in others if id(x) not in before.found]
    inside = Surroundings({"its result": (*others, *static_data(treedef))}).of_class(Tensor)
    if any([id(x) not in before.found for x in inside]):
        raise Unrecordable("returns tensors inside an object that is no node. Register its class")
    for leaf in others:
        if not (callable(leaf) or type(leaf).__module__.startswith(("treetensor.", "torch.dist"))):
            raise Unrecordable(f"returns {describe(leaf)}, which is no node. Return tensors")
