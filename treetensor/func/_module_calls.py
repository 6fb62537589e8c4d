"""Run one call of a module on a copy, and collect what it wrote to its buffers."""

import contextlib
import operator
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from treetensor._compat import in_transform, write_count
from treetensor._compat.dynamo.buffer_assignment import allow_buffer_assignment
from treetensor._compat.names import BUFFERS
from treetensor._compat.rules import norm_statistics as norms
from treetensor._compat.rules.function_mode import batchable
from treetensor._packing.module_copies import ModuleCopier
from treetensor._tree.leaves import show_path
from treetensor._tree.walk import Path, tree_leaves

_NOTHING = contextlib.nullcontext()


class ModuleCaller:
    """A module with its training modes fixed, and with numbered places for its tensors.

    Attributes:
        paths: The path of each tensor.
        holders: For each buffer's number, the submodules that hold it, as (position, name).
        scratch: The numbers of the tensors that a call may write to, and so gets copies of.
        averages: The numbers of the running means and variances that a call updates.
        counters: The numbers of the counters beside those.
        numbers: To notice a changed Python number in a submodule of a user's class: its position,
            the names of its numbers, a function that reads them, and their first values.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor], paths: Sequence[Path]) -> None:
        self.copier, self.paths = ModuleCopier(module, tensors), list(paths)
        number_of = {id(tensor): i for i, tensor in enumerate(tensors)}
        self.holders: dict[int, list[tuple[int, str]]] = {}
        self.averages: list[int] = []
        self.counters: list[int] = []
        self.numbers: list[Any] = []
        renormalised = []
        values = self.copier.build(tensors)
        for at, *_ in self.copier.modules:
            part = values[at]
            for name, buffer in getattr(part, BUFFERS).items():
                if id(buffer) in number_of:
                    self._add_buffer(number_of[id(buffer)], at, name, part.training)
            if renormalises(part):
                renormalised.append(number_of[id(part.weight)])
            names = [name for name, x in vars(part).items() if type(x) in (int, float, bool)]
            if names != ["training"] and getattr(nn, type(part).__name__, None) is not type(part):
                read = operator.attrgetter(*names, "training")
                self.numbers.append((at, names, read, read(part)))
        self.is_recurrent = any([isinstance(x, nn.RNNBase) for x in module.modules()])
        self.with_buffers = sorted({at for places in self.holders.values() for at, _ in places})
        self.scratch = sorted({*self.holders, *renormalised})
        self.fixed = [i for i in range(len(tensors)) if i not in self.scratch]
        self.attributes = [x for x in self.copier.plan.constants if isinstance(x, Tensor)]

    def _add_buffer(self, number: int, at: int, name: str, training: bool) -> None:
        self.holders.setdefault(number, []).append((at, name))
        if training and name in (*norms.AVERAGES, norms.COUNTER):
            (self.counters if name == norms.COUNTER else self.averages).append(number)

    def run(self, tensors: list[Tensor], args: Any, kwargs: Any) -> tuple[Any, list[Tensor], Any]:
        """The output, all tensors after the call, and the copies that the buffers started as."""
        mapped = len(self.scratch) > 0 and norms.in_vmap()
        # Under `batchable`, a buffer's copy gains the mapped axes of whatever is written to it,
        # and recurrent layers avoid their fused kernels, which have no compiled gradient.
        traces_recurrent = self.is_recurrent and is_compiling() and in_transform()
        with batchable() if mapped or traces_recurrent else _NOTHING:
            own = self._with_copies(tensors, mapped, (args, kwargs))
            watched = [*[own[i] for i in self.fixed], *self.attributes]
            counts = [] if is_compiling() else list(map(write_count, watched))
            values = self.copier.build(own)
            for at in self.with_buffers if is_compiling() else ():
                allow_buffer_assignment(values[at])
            try:
                output = values[self.copier.plan.root](*args, **kwargs)
            except RuntimeError as error:
                # Running statistics are provided for, so only another buffer can be the cause.
                if mapped and not {*self.averages, *self.counters}.issuperset(self.scratch):
                    error.add_note(_SHARED_STATE)
                raise
        if not is_compiling():
            self._check_unwritten(counts, list(map(write_count, watched)))
            self._check_numbers(values)
        after = list(own)
        for number, holders in self.holders.items():
            for at, name in holders:
                buffer = values[at].__dict__[BUFFERS].get(name)
                if buffer is not own[number]:
                    after[number] = self._checked_buffer(buffer, number)
        return output, after, own

    def _with_copies(self, tensors: list[Tensor], mapped: bool, inputs: Any) -> list[Tensor]:
        own, averages = list(tensors), self.averages if mapped else []
        if averages:
            leaves = tree_leaves(inputs) if is_compiling() else []
            others = [x for x in (*tensors, *leaves) if isinstance(x, Tensor)]
            zero = norms.mapped_zero(tensors[averages[0]], others)
        for i in self.scratch:
            own[i] = norms.writable_copy(own[i], zero) if i in averages else own[i].clone()
        return own

    def _checked_buffer(self, buffer: Any, number: int) -> Tensor:
        if not isinstance(buffer, Tensor):
            raise RuntimeError(
                f"The module removed its buffer at {show_path(self.paths[number])}, so the state "
                "would change its keys. Call the module once before func.pure, to settle them."
            )
        return buffer

    def _check_unwritten(self, before: list[int], after: list[int]) -> None:
        if before == after:
            return
        i = next(i for i, (old, new) in enumerate(zip(before, after)) if old != new)
        what = "a tensor that is a plain attribute"
        if i < len(self.fixed):
            what = f"the parameter at {show_path(self.paths[self.fixed[i]])}"
        raise RuntimeError(
            f"The module wrote in place to {what}, which apply does not copy, so that tensor has "
            "changed. Hold what the module updates by itself in a buffer: see register_buffer."
        )

    def _check_numbers(self, values: list[Any]) -> None:
        """Warn, not raise: a counter that is forgotten looks just like a harmless cache."""
        for at, names, read, before in self.numbers:
            changed = [name for name, x, y in zip(names, before, read(values[at])) if x is not y]
            if changed and read(values[at]) != before:
                warnings.warn(
                    f"{type(values[at]).__name__} changed its attribute {changed[0]!r}, which "
                    "apply forgets after the call. If later calls need it, hold it in a buffer.",
                    stacklevel=4,
                )


def renormalises(module: nn.Module) -> bool:
    """Whether a call of `module` rescales the rows of its own weight."""
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None


_SHARED_STATE = (
    "If the module writes through a view of a buffer, give each element a state of its own: map "
    "over tt.stack([state] * n), or tag that."
)
