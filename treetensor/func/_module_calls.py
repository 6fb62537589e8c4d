"""Run one call of a module on a copy, and collect what it wrote to its tensors.

Buffers are copied for each call. Parameters and arguments are not, so the first call of each kind
runs under a guard, which stops it before it writes to one. It then starts again with a copy.
"""

import contextlib
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from treetensor._compat import in_transform, is_wrapped, run_while_tracing, write_count
from treetensor._compat.dynamo.buffer_assignment import allow_buffer_assignment
from treetensor._compat.names import BUFFERS, FLAT_WEIGHTS, PARAMETERS, UNSAVED
from treetensor._compat.rules import norm_statistics as norms
from treetensor._compat.rules.function_mode import batchable
from treetensor._compat.watched_calls import guarded, noise_rewinder, run_apart
from treetensor._packing.module_copies import ModuleCopier, Spot
from treetensor._packing.object_graph import ObjectGraph
from treetensor._struct.allowed_values import all_plain
from treetensor._tree.leaves import show_path
from treetensor._tree.pairing import tree_map
from treetensor._tree.walk import Path, tree_leaves
from treetensor.func._rehearsal import Leftovers, Rehearsal, made_up, names_in_code, outline

_NOTHING = contextlib.nullcontext()
# Compiled code that has none of these names changes no Python state and no parameter.
_WRITING_NAMES = {
    "add",
    "append",
    "data",
    "detach",
    "no_grad",
    "register_buffer",
    "setattr",
    "update",
}


class RefusedCall(RuntimeError):
    """The module did something that `apply` cannot hand on to the next call."""


class ModuleCaller:
    """A module with its training modes fixed, and with numbered places for its tensors.

    Attributes:
        paths: The path of each tensor. The first `trained` are those of `params`.
        overlapping: The numbers of the tensors that share memory with another in the original.
        holders: For each number of the state, the submodules that hold it, as (position, name of
            the dict, name of the tensor).
        registries: For the position of a dict of parameters or buffers, that of its submodule.
        scratch: The numbers of the tensors that a call gets copies of. `fixed` has the others.
        averages: The numbers of the running means and variances that a call updates.
        counters: The numbers of the counters beside those.
        written_inputs: For each kind of call that has run, which of its tensors it writes to.
        expected: The changes to a copy that `collect` deals with, or that torch's own layers make.
        harmless: The changes to Python state that were found not to matter, with their method.
        leftovers: The values of those changes, by mode, method and names. All modes share it.
        unread: The pairs of a method and a key of `leftovers` that it was found not to read.
        caches: The numbers of the buffers that a call has resized, and noted so in an attribute.
    """

    def __init__(
        self,
        graph: ObjectGraph,
        tensors: Sequence[Tensor],
        paths: Sequence[Path],
        trained: int,
        overlapping: Collection[int],
    ) -> None:
        self.copier, self.paths = ModuleCopier(graph, tensors), list(paths)
        self.trained, self.overlapping = trained, overlapping
        number_of = {id(tensor): i for i, tensor in enumerate(tensors)}
        self.holders: dict[int, list[tuple[int, str, str]]] = {}
        self.registries: dict[int, int] = {}
        self.averages: list[int] = []
        self.counters: list[int] = []
        self.written_inputs: dict[Any, set[int]] = {}
        self.harmless: set[Any] = set()
        self.leftovers: dict[Any, Leftovers] = {}
        self.unread: set[Any] = set()
        self.caches: set[int] = set()
        self.code_names: dict[Any, set[str]] = {}
        values = self.copier.build(tensors)
        position = {id(value): at for at, value in enumerate(values)}
        self.classes = {type(values[at]) for at, *_ in self.copier.objects}
        built = list(enumerate(values))[len(self.copier.plan.constants) :]
        modules = {at: x for at, x in built if isinstance(x, nn.Module)}
        self.expected: set[Spot] = set()
        buffers = set()
        for at, part in modules.items():
            for registry in (PARAMETERS, BUFFERS):
                held = getattr(part, registry)
                self.registries[position[id(held)]] = at
                for name, tensor in held.items():
                    number = number_of.get(id(tensor), -1)
                    if number >= trained:
                        self.holders.setdefault(number, []).append((at, registry, name))
                        self.expected.add((position[id(held)], name))
                    if number >= trained and registry == BUFFERS:
                        buffers.add(number)
                        if part.training and name in (*norms.AVERAGES, norms.COUNTER):
                            (self.counters if name == norms.COUNTER else self.averages).append(
                                number
                            )
        self.modes = bytes(bool(part.training) for part in modules.values())
        self.training = any(self.modes)
        self.recurrent = [at for at, part in modules.items() if isinstance(part, nn.RNNBase)]
        self.expected |= {(at, name) for at in self.recurrent for name in FLAT_WEIGHTS}
        weights = [x for at in self.recurrent for x in modules[at].parameters()]
        self.recurrent_weights = sorted({number_of[id(x)] for x in weights if id(x) in number_of})
        self.with_buffers = [
            at
            for at, part in modules.items()
            if getattr(part, BUFFERS) and at not in self.copier.for_compiler
        ]
        self.attributes = [x for x in self.copier.plan.constants if isinstance(x, Tensor)]
        self._copy_these(buffers)

    def _copy_these(self, numbers: Collection[int]) -> None:
        self.scratch = sorted(numbers)
        self.fixed = [i for i in range(len(self.paths)) if i not in numbers]

    def run(self, method: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        """The output, all tensors after the call, and the copies that they started as."""
        run = self._run_traced if is_compiling() else self._run_eagerly
        return run(method, tensors, args, kwargs)

    def _run_eagerly(self, method: Any, tensors: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
        leaves = args if not kwargs and all_plain(args) else tree_leaves((args, kwargs))
        inputs = [x for x in leaves if isinstance(x, Tensor)]
        # A cast or `contiguous` returns the argument itself only if it has nothing to do.
        forms = [(x.dtype, x.layout is torch.strided and x.is_contiguous()) for x in inputs]
        flags = [x for x in leaves if type(x) is bool]
        kind = _key_of(method), torch.is_grad_enabled(), *kwargs, *forms, *flags
        written = self.written_inputs.get(kind)
        # A write through `.data` moves no version counter, so only the guard can notice it.
        careful = written is None or "data" in self._names(method)
        rewind, written = noise_rewinder() if careful else None, written or set()
        while True:
            fixed, given = self.fixed, (args, kwargs)
            if written:
                copies = {id(inputs[i]): inputs[i].clone() for i in written}
                given = tree_map(lambda x, copies=copies: copies.get(id(x), x), given)
            watched = [*[tensors[i] for i in fixed], *self.attributes, *inputs]
            counts = list(map(write_count, watched))
            guard: Any = guarded(watched) if rewind else _NOTHING
            with guard as touched:
                *result, changes = self._run_copy(method, tensors, *given)
            if not (rewind and touched):
                break
            written = written | self._learn(touched, fixed, written)
            rewind()
        if counts != (now := list(map(write_count, watched))):
            self.written_inputs.pop(kind, None)
            self._refuse_write([x == y for x, y in zip(counts, now)].index(False), fixed, True)
        self.written_inputs[kind] = written
        for writer in list(self.leftovers):
            if (kind[0], writer) not in self.unread and writer[:2] != (self.modes, kind[0]):
                self._check_unread(writer, method, tensors, (args, kwargs))
        if changes and (_key_of(method), *changes) not in self.harmless:
            self._judge(changes, method, tensors, (args, kwargs))
        return result

    def _names(self, method: Any) -> set[str]:
        if _key_of(method) not in self.code_names:
            self.code_names[_key_of(method)] = names_in_code(self.classes, method)
        return self.code_names[_key_of(method)]

    def _learn(self, touched: list[int], fixed: list[int], written: set[int]) -> set[int]:
        """Copy the frozen parameters among `touched` from now on, and return the arguments."""
        first_input = len(fixed) + len(self.attributes)
        inputs = {i - first_input for i in touched if i >= first_input} - written
        if not inputs:
            for i in touched:
                if i >= len(fixed) or fixed[i] < self.trained:
                    self._refuse_write(i, fixed, False)
            self._copy_these({*self.scratch, *[fixed[i] for i in touched]})
        return inputs

    def _refuse_write(self, i: int, fixed: list[int], is_done: bool) -> None:
        what, fix = "an argument", "Pass a clone."
        if i < len(fixed):
            what = f"the parameter at {show_path(self.paths[fixed[i]])}"
            fix = "Freeze it, so that it is part of the state, or change it after each update."
        elif i < len(fixed) + len(self.attributes):
            what, fix = "a tensor that is a plain attribute", "Hold it in a buffer."
        done = " Earlier calls did not, so it was not guarded, and has changed." if is_done else ""
        raise RefusedCall(f"The module writes in place to {what}.{done} {fix}")

    def _run_copy(
        self, method: Any, tensors: Any, args: Any, kwargs: Any, traced: bool = False
    ) -> Any:
        """What `run` returns, and the changes to Python state, each with its name."""
        copier = self.copier
        mapped = len(self.scratch) > 0 and norms.in_vmap()
        # Under `batchable`, a buffer's copy gains the mapped axes of whatever is written to it,
        # and recurrent layers avoid the fused kernels that a transform cannot use.
        with batchable() if mapped or (self.recurrent and in_transform()) else _NOTHING:
            own = self.with_copies(tensors, (args, kwargs) if mapped else None)
            values = self.build(own)
            counts = copier.reference_counts(values) if copier.is_cyclic and not traced else None
            before = None if traced else copier.contents(values)
            flags = [] if traced else [x.requires_grad for x in tensors]
            try:
                output = self.invoke(values, method, args, kwargs)
            except RuntimeError as error:
                # Running statistics are provided for, so only another buffer can be the cause.
                if mapped and not {*self.averages, *self.counters}.issuperset(self.scratch):
                    error.add_note(_SHARED_STATE)
                if "requires_grad_()" in str(error) or "requires_grad flags" in str(error):
                    raise RefusedCall(_FREEZES) from error
                raise
            finally:
                for x, flag in zip(tensors, flags):
                    if x.requires_grad != flag and x.is_leaf:  # the tensor is the caller's
                        x.requires_grad = flag
        changes = {} if before is None else self._changes(values, before, own)
        after = self.collect(values, own)
        del before
        if counts is not None:
            copier.release(values, counts)
        return output, after, own, changes

    def with_copies(self, tensors: list[Tensor], mapped_inputs: Any = None) -> list[Tensor]:
        """`tensors`, with copies of those that a call may write to."""
        own, averages = list(tensors), [] if mapped_inputs is None else self.averages
        if averages:
            leaves = tree_leaves(mapped_inputs) if is_compiling() else []
            others = [x for x in (*tensors, *leaves) if isinstance(x, Tensor)]
            zero = norms.mapped_zero(tensors[averages[0]], others)
        for i in self.scratch:
            own[i] = norms.writable_copy(own[i], zero) if i in averages else own[i].clone()
        return own

    def build(self, own: list[Tensor]) -> list[Any]:
        """A copy of the module. On a GPU, a recurrent layer moves its weights into one buffer.

        So it gets copies of them. A transform's tensors have no address, and stay where they are.
        """
        weights = [] if is_compiling() else [i for i in self.recurrent_weights if own[i].is_cuda]
        wrapped = any([is_wrapped(own[i]) for i in weights])
        given = own
        if weights and not wrapped:
            given = [x.clone() if i in weights else x for i, x in enumerate(own)]
        values = self.copier.build(given)
        for at in self.recurrent if wrapped else ():
            values[at].__dict__["flatten_parameters"] = _do_nothing
        for at in self.with_buffers if is_dynamo_compiling() else ():
            allow_buffer_assignment(values[at])
        return values

    def invoke(self, values: list[Any], method: Any, args: Any, kwargs: Any) -> Any:
        target = values[self.copier.plan.root]
        if callable(method):
            return method(target, *args, **kwargs)
        for name in () if method is None else method.split("."):
            target = getattr(target, name)
        return target(*args, **kwargs)

    def collect(self, values: list[Any], own: list[Tensor]) -> list[Tensor]:
        """The tensors that the copy holds now, given those that it was built around."""
        after = list(own)
        for number, holders in self.holders.items():
            for at, registry, name in holders:
                new = values[at].__dict__[registry].get(name)
                if new is own[number] or (number in self.recurrent_weights and own[number].is_cuda):
                    continue
                others = [values[x].__dict__[y].get(z) for x, y, z in holders]
                if not isinstance(new, Tensor) or any([x is not new for x in others]):
                    raise RefusedCall(
                        f"The module removed or untied {show_path(self.paths[number])}, so the "
                        "state would change its keys. Call the module once before func.pure."
                    )
                if number not in self.caches or new.shape == own[number].shape:
                    after[number] = new
        return after

    def _changes(self, values: list[Any], before: Any, own: list[Tensor]) -> dict[Spot, str]:
        """The Python state that a call has changed. It refuses what is sure to be lost."""
        for i in self.overlapping:
            if i in self.scratch and write_count(own[i]):
                raise RefusedCall(
                    f"The module writes to {show_path(self.paths[i])}, which shares memory with "
                    "another of its tensors. Take that view in forward, or clone it."
                )
        changes: dict[Spot, str] = {}
        spots = self.copier.changes(values, before)
        for at, key in [spot for spot in spots if spot not in self.expected]:
            owner = values[self.registries.get(at, at)]
            name = f"{type(owner).__name__}.{key}"
            if at in self.registries and key not in getattr(owner, UNSAVED):
                raise RefusedCall(
                    f"The module has set {name}, a trained parameter or a tensor that it did not "
                    "have, so it would be lost. Call the module once before func.pure, to settle "
                    "its tensors, and freeze a parameter that each call replaces."
                )
            if isinstance(owner, (dict, list, set, deque)):
                changes[at, None] = self.copier.names.get(at, f"a {type(owner).__name__}")
            else:
                changes[at, key] = name
                if isinstance(values[at], nn.Module) and not in_transform():
                    _cut_history(vars(owner), key)
        # An attribute may say what a table holds, and no later call may find the new table beside
        # the old attribute. So a resized table is forgotten too, if the trial calls allow that.
        for held, key in sorted(self.expected.intersection(spots)) if changes else ():
            at = self.registries.get(held, -1)
            beside = [name for place, name in changes if place == at]
            if not beside or (new := values[held].get(key)) is None:
                continue
            if new.shape != before[held][key].shape:
                if not all([isinstance(getattr(values[at], x, None), Tensor) for x in beside]):
                    self.caches |= {i for i in self.holders if own[i] is before[held][key]}
                    changes[held, key] = f"{type(values[at]).__name__}.{key}"
            elif key in getattr(values[at], UNSAVED):
                raise RefusedCall(_NEW_TABLE.format(changes[at, beside[0]], key))
        return changes

    def _judge(self, changes: dict[Spot, str], method: Any, tensors: Any, inputs: Any) -> None:
        names = ", ".join(list(dict.fromkeys(changes.values()))[:5])
        try:
            left = run_apart(lambda: Rehearsal(self, method, tensors, inputs).leftovers(changes))
        except Exception as error:
            raise RuntimeError(_PYTHON_STATE.format(names, "may read")) from error
        if left is None:
            raise RefusedCall(_PYTHON_STATE.format(names, "would read"))
        self.harmless.add((_key_of(method), *changes))
        if left:
            self.leftovers[self.modes, _key_of(method), names] = left

    def _check_unread(self, writer: Any, method: Any, tensors: Any, inputs: Any) -> None:
        left, reads = self.leftovers[writer], False
        with contextlib.suppress(Exception):  # this call cannot be tried, and has changed nothing
            reads = run_apart(lambda: Rehearsal(self, method, tensors, inputs).reads(left))
        if reads:
            raise RefusedCall(_OTHER_METHOD.format(writer[2]))
        self.unread.add((_key_of(method), writer))

    def _run_traced(self, method: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Compiled code cannot be watched, so a call on made-up values stands in for it."""
        refusal: str | None = ""
        if self._may_write(method):
            refusal = self._try_out(method, outline(tensors), outline(args), outline(kwargs))
        if not refusal:  # the compiler removes the copies that nothing writes to
            result = self._run_copy(method, tensors, _cloned(args), _cloned(kwargs), True)[:3]
        if refusal is None:  # by now the dynamic sizes that must fit the weights are known
            refusal = self._try_out(method, outline(tensors), outline(args), outline(kwargs))
        if refusal:
            raise RefusedCall(refusal)
        return result

    @run_while_tracing
    def _may_write(self, method: Any) -> bool:
        return bool(self.leftovers) or not _WRITING_NAMES.isdisjoint(self._names(method))

    @run_while_tracing
    def _try_out(self, method: Any, *outlines: Any) -> str | None:
        """The message of a refusal, or "", or None if made-up values do not suit the module."""
        rewind = noise_rewinder()
        try:
            run_apart(lambda: self._run_eagerly(method, *made_up(outlines)))
        except RefusedCall as refusal:
            return str(refusal)
        except Exception:
            return None
        finally:
            rewind()
        return ""


def _cut_history(attributes: dict[str, Any], name: str) -> None:
    """A checkpoint's graph holds its module, so a module that holds the graph is never freed."""
    value = attributes.get(name)
    if isinstance(value, Tensor) and value.grad_fn is not None:
        attributes[name] = value.detach().requires_grad_()
        attributes[name].register_hook(_refuse_gradient)


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "A gradient has reached a tensor that the module left in an attribute, as from a reentrant "
        "checkpoint. Use use_reentrant=False, or pass the tensor as an argument or a result."
    )


def _cloned(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_cloned(x) for x in value])
    if type(value) is dict:
        return {key: _cloned(x) for key, x in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def _key_of(method: Any) -> Any:
    """What stays the same for a function that is defined anew at each step."""
    method = getattr(method, "func", method)
    return getattr(method, "__code__", type(method)) if callable(method) else method


def _do_nothing() -> None:
    pass


_PYTHON_STATE = (
    "The module changed {}, which its next call {}, but only tensors in the state carry over. "
    "Hold it in a buffer: see register_buffer. If only the first call sets it, call the module "
    "once before func.pure."
)
_OTHER_METHOD = (
    "Another method or mode of the module changed {}, which this call would read, but only tensors "
    "in the state carry over. Hold it in a buffer, or make both calls in one function, as in "
    "apply.method(lambda module, x: module.loss(module.encode(x)))."
)
_NEW_TABLE = (
    "The module changed {} together with its table {!r}, but only the table would carry over. "
    "Configure a table that suits all inputs. For dynamic rotary embeddings, that is a larger "
    "max_position_embeddings or a fixed rope_type, such as 'linear' or 'yarn'."
)
_FREEZES = (
    "The module sets requires_grad, as peft's disable_adapter does, which torch does not allow "
    "here. Make this call outside the transform and pass its result in, or use detach instead."
)
_SHARED_STATE = (
    "If the module writes through a view of a buffer, give each element a state of its own: map "
    "over tt.stack([state] * n), or tag that."
)
