"""Tensor methods, operators and torch functions, applied to the leaves of structs.

Nothing here is written for one operation: the call is repeated for each tensor, with each struct
among the arguments replaced by what it holds in that place.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from treetensor import _compat
from treetensor._axes.joining import cat, stack
from treetensor._axes.slots import KEEP, Slot, Slots, concat_slots, leaf_columns, slots_along
from treetensor._compat.names import ARITHMETIC
from treetensor._compat.operators import in_written_order
from treetensor._errors import StructureError
from treetensor._struct.allowed_values import TENSORS, all_plain, fresh
from treetensor._struct.fast_paths import FUSED, fused
from treetensor._struct.store import Store
from treetensor._tree.leaves import has_own_axes, is_lifted, show_path
from treetensor._tree.registry import NODES
from treetensor._tree.ties import same_values, tie_key
from treetensor._tree.walk import Path

_BINARY = [*ARITHMETIC, "matmul"]
_OTHERS = ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]
_JOINS = {"stack": stack, "cat": cat, "concat": cat, "concatenate": cat}
# These leave each entry where it is, so Python data that lies beside the rows stays true.
_KEEP_ROWS = frozenset(
    {"to", "cpu", "cuda", "type", "float", "double", "half", "bfloat16", "pin_memory", "apply"}
    | {"clone", "contiguous", "detach", "detach_", "requires_grad_", "share_memory_"}
)
# These change a tensor object and not its storage, so each of two tied views needs the call.
_ON_OBJECT = frozenset(
    {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_"}
    | {"swapdims_", "as_strided_", "resize_", "resize_as_", "set_"}
)


def call(
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    keep_struct: bool = False,
) -> Any:
    """`fn(*args, **kwargs)` for each tensor of the structs among the arguments."""
    structs = [x for arg in (*args, *kwargs.values()) for x in _parts(arg) if isinstance(x, Store)]
    # Beside a struct with keys, a bare one is the tensor that it holds.
    first = ([struct for struct in structs if not struct._is_bare()] or structs)[0]
    layout, bare = first._layout, first._is_bare()
    writes = len(args) > 0 and _compat.is_write(name)
    if writes and not bare and args[0] is not first:
        raise TypeError(f"{name} would write all of a TensorStruct into one tensor. Pick a key.")
    aligned = [
        s._values() * layout.size if s._is_bare() else layout.arrange(s._layout, s._values())
        for s in structs
    ]
    found: Sequence[Any] = list(zip(*aligned))
    paths: Sequence[Path] = layout.paths
    rebuild: Callable[[Sequence[Any]], list[Any]] = list
    if not all(all_plain(values) for values in aligned):
        slots, rebuild = concat_slots([_open(name, c, p) for c, p in zip(found, paths)], list)
        found, paths = [slot.values for slot in slots], [slot.path for slot in slots]
    target = args[0] if writes or (args and kwargs.get("inplace")) else kwargs.get("out")
    written = [i for i, struct in enumerate(structs) if struct is target]
    if written:
        leads = _leads(name, found, paths, written[0])
        once = list(dict.fromkeys(leads))
        done = _run(name, fn, args, kwargs, [found[i] for i in once], [paths[i] for i in once])
        by_lead = dict(zip(once, done))
        results = [by_lead[i] for i in leads]
    else:
        results = _run(name, fn, args, kwargs, found, paths)
    if writes and args[0] is first and (keep_struct or not bare):
        first._replace([fresh(value) for value in first._values()])
        return first
    if bare and not keep_struct and results:
        return results[0] if isinstance(aligned[0][0], TENSORS) else rebuild(results)[0]
    return _collect(name, first, results, rebuild)


def torch_function(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A torch function, called with structs among its arguments."""
    name = _compat.name_of(func)
    if name in _JOINS and args and "out" not in kwargs:
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        if not any(isinstance(x, Store) and x._is_bare() for x in args[0]):
            return _JOINS[name](args[0], dim)
    func, args = in_written_order(func, args)
    return call(name, func, args, kwargs)


def _parts(arg: Any) -> Sequence[Any]:
    return arg if type(arg) in (list, tuple) else (arg,)


def _leads(name: str, found: Sequence[Any], paths: Sequence[Path], written: int) -> list[int]:
    """For each place, the one place at which its tensor is written, as some may be tied."""
    targets = [column[written] for column in found]
    keys = [
        i if not isinstance(x, Tensor) else x if name in _ON_OBJECT else tie_key(x)
        for i, x in enumerate(targets)
    ]
    leads: dict[Any, int] = {}
    for i, key in enumerate(keys):
        lead = leads.setdefault(key, i)
        if lead == i:
            continue
        pairs = [pair for j, pair in enumerate(zip(found[lead], found[i])) if j != written]
        if not all(same_values(a, b) for a, b in pairs):
            raise StructureError(
                f"The tensors at {show_path(paths[lead])} and {show_path(paths[i])} are tied, but their "
                f"operands for {name} differ. Make them equal, or write to s.clone(), whose "
                "tensors are separate."
            )
        if targets[i].requires_grad and not targets[lead].requires_grad:
            leads[key] = i  # autograd must see the write
    return [leads[key] for key in keys]


def _run(
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    found: Sequence[Sequence[Any]],
    paths: Sequence[Path],
) -> list[Any]:
    rest = args[1:]
    alone = len(args) > 0 and isinstance(args[0], Store)
    results: list[Any] = []
    try:
        for column in found:
            if alone and len(column) == 1:
                results.append(fn(column[0], *rest, **kwargs))
                continue
            values = list(reversed(column))
            given = [_fill(arg, values) for arg in args]
            results.append(fn(*given, **{key: _fill(arg, values) for key, arg in kwargs.items()}))
    except Exception as error:
        error.add_note(f"Raised by {name} at {show_path(paths[len(results)])} of a TensorStruct.")
        raise
    return results


def _fill(arg: Any, values: list[Any]) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)([values.pop() if isinstance(x, Store) else x for x in arg])
    return values.pop() if isinstance(arg, Store) else arg


def _open(name: str, column: Sequence[Any], path: Path) -> Slots:
    """The tensors within the matching values of some structs, and how to put results back."""
    first = column[0]
    if all(isinstance(value, TENSORS) for value in column):
        return [Slot(path, column, None)], lambda results: results[0]
    if any(isinstance(x, TENSORS) or (x is None) != (first is None) for x in column):
        raise StructureError(
            f"The structs differ at {show_path(path)}: found "
            f"{' and '.join([type(value).__name__ for value in column])}. Give them the same "
            "structure; tt.apply_updates takes None for an update."
        )
    node = NODES[type(first)] if has_own_axes(first) else None
    if node is not None and node.rows is not None and name not in _KEEP_ROWS:
        _check_roles(name, first, path)
    inner = is_lifted if node is not None else has_own_axes
    found, paths, treedef = leaf_columns(column, inner, path)
    slots, rebuild = concat_slots(
        [
            _open(name, c, p) if isinstance(c[0], TENSORS) or inner(c[0]) else constant(c[0])
            for c, p in zip(found, paths)
        ],
        treedef.unflatten,
    )

    def checked(results: Sequence[Any]) -> Any:
        if node is not None and node.rank is not None:
            _check_events(name, slots, results, node.rank(first))
        return rebuild(results)

    return slots, checked


def constant(value: Any) -> Slots:
    """No slots, and a rebuild that gives `value`."""
    return [], lambda _: value


def _check_roles(name: str, wrapper: Any, path: Path) -> None:
    """An operation that moves rows reaches only the tensors whose first axis is the batch."""
    for slot in slots_along([wrapper], 0, KEEP, path)[0]:
        if slot.axis is not None and (slot.axis or not isinstance(slot.values[0], TENSORS)):
            raise StructureError(
                f"The field at {show_path(slot.path)} could not follow its rows through {name}. Use "
                "indexing, tt.stack, tt.cat or tt.tree_where; or s.apply(fn), if no row moves."
            )


def _check_events(name: str, slots: Sequence[Slot], results: Sequence[Any], rank: int) -> None:
    """A distribution's parameters must keep their event axes, and share the others."""
    batch = None
    for slot, result in zip(slots, results):
        if not isinstance(result, TENSORS):
            return
        before, after = tuple(slot.values[0].shape), tuple(result.shape)  # type: ignore[union-attr]
        batch = after[: len(after) - len(before) + rank] if batch is None else batch
        if batch + before[rank:] != after:
            raise StructureError(
                f"{name} turns the parameter at {show_path(slot.path)} from shape {before} to {after}, "
                f"but only the {rank} batch axes of its distribution may change. Count them from 0."
            )


def _collect(name: str, first: Store, results: list[Any], rebuild: Callable[..., Any]) -> Any:
    """One result from those of all tensors."""
    # A tensor compared with None or a string gives a plain bool.
    foreign = name in ("__eq__", "__ne__") and any(type(result) is bool for result in results)
    if foreign or name in ("equal", "allclose") or name.startswith("is_"):
        return all(results)  # a dict of bools would be true whatever it held
    if name == "apply" or all(isinstance(result, TENSORS) for result in results):
        return first._new(first._layout, rebuild(results))
    if not all(isinstance(x, tuple) and x and isinstance(x[0], TENSORS) for x in results):
        return first._layout.nest(rebuild(results))
    counts = [len(result) for result in results]
    if min(counts) != max(counts):
        raise StructureError(
            f"{name} gives {min(counts)} pieces for one tensor of the struct and {max(counts)} "
            "for another. Use an axis along which they all have one size."
        )
    pieces = [first._new(first._layout, rebuild(piece)) for piece in zip(*results)]
    return type(results[0])(pieces)


def _operator(name: str, fn: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Store, *other: Any) -> Any:
        result = fused(name, self, *other) if name in FUSED and _compat.is_eager() else None
        if result is None:
            return call(name, fn, (*other, self) if reflected else (self, *other), {})
        return result

    method.__name__ = name
    return method


def add_operators(cls: type) -> None:
    for name in [*_BINARY, *_OTHERS, *(f"i{name}" for name in _BINARY)]:
        setattr(cls, f"__{name}__", _operator(f"__{name}__", getattr(operator, f"__{name}__")))
    for name in _BINARY:
        method = _operator(f"__r{name}__", getattr(operator, f"__{name}__"), reflected=True)
        setattr(cls, f"__r{name}__", method)
