"""An instance's `__dict__`, which the compiler of torch 2.11 reads only by a known name.

A fixed list of names would silently drop any other attribute, so there the names are taken from
the tracer itself.
"""

import inspect
import sys
from typing import Any

from torch.compiler import is_dynamo_compiling

from treetensor._torch.compiler import TORCH_2_11, run_while_tracing


def attributes(obj: Any) -> dict[str, Any]:
    """`vars`, for reading only."""
    state: dict[str, Any] = obj.__dict__
    if not is_dynamo_compiling():
        return state
    if TORCH_2_11:
        return {name: state[name] for name in _traced_names() if name in state}
    # torch 2.16 guards on the names only where it sees items().
    return {name: value for name, value in state.items()}  # noqa: C416


@run_while_tracing
def _traced_names() -> tuple[str, ...]:
    """The names that the caller's `obj` came in with, and those set on it since."""
    dynamo = sys.modules["torch._dynamo"]
    output = dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    traced = output.current_tx.symbolic_locals["obj"].realize()
    effects = output.side_effects
    is_new = isinstance(traced.mutation_type, dynamo.variables.base.AttributeMutationNew)
    if traced.source is not None and not is_new:  # compile again for an object with other names
        source = dynamo.source.AttrSource(traced.source, "__dict__")
        dynamo.guards.install_guard(source.make_guard(dynamo.guards.GuardBuilder.DICT_KEYS_MATCH))
        output.guard_on_key_order.add(source)
    names = dict.fromkeys([*vars(traced.value), *effects.store_attr_mutations.get(traced, ())])
    cls = type(traced.value)
    return tuple(name for name in names if not inspect.ismemberdescriptor(getattr(cls, name, None)))


def discard(obj: Any, name: str) -> None:
    """Remove an attribute, which another thread may have removed already."""
    if not (TORCH_2_11 and is_dynamo_compiling()):
        obj.__dict__.pop(name, None)
    elif name in obj.__dict__:
        delattr(obj, name)
