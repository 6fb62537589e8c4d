"""Open and close the levels of vmap directly, for speed.

`torch.func.vmap` spends about 30 µs a level on trees and checks that our callers have dealt with
already. It is used only if torch lacks one of the private functions below.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.compiler import is_compiling

from treetensor._compat.fast_paths import optional
from treetensor._compat.interrupts import close_levels
from treetensor._compat.levels import VMAP, is_at_top_level

# A tensor with a label for each axis: the name of a level, or None.
Labelled = tuple[Tensor, list[Any]]
Body = Callable[[list[Tensor]], list[Labelled]]
Levels = Sequence[tuple[str, int]]  # the name and size of each vmap, outermost first

_open, _close, _wrap, _unwrap, _load_rules, _traced_level, _traced_wrap, _traced_unwrap = _ALL = [
    optional("_C._functorch._vmap_increment_nesting"),
    optional("_C._functorch._vmap_decrement_nesting"),
    optional("_C._functorch._add_batch_dim"),
    optional("_C._functorch._unwrap_batched"),
    optional("_functorch.predispatch.lazy_load_decompositions"),
    optional("_functorch.vmap.vmap_increment_nesting"),
    optional("_functorch.predispatch._add_batch_dim"),
    optional("_functorch.predispatch._remove_batch_dim"),
]
_DIRECT = None not in _ALL


def vmap_levels(fn: Body, inputs: Sequence[Labelled], levels: Levels, randomness: str) -> Any:
    """Run `fn` under nested vmaps. Its results may lack the axes along which they are constant."""
    if is_compiling() or not _DIRECT:
        return _one_by_one(fn, inputs, levels, randomness)
    _load_rules()
    opened: list[tuple[str, int]] = []
    depth = _functorch.get_dynamic_layer_stack_depth()
    try:
        for name, size in levels:
            opened.append((name, _open(size, randomness)))
        tensors = []
        for tensor, labels in inputs:
            for name, level in opened:
                if name in labels:
                    tensor = _wrap(tensor, labels.index(name), level)
                    labels.remove(name)
            tensors.append(tensor)
        results = []
        for tensor, labels in fn(tensors):
            for name, level in reversed(opened):
                tensor, dim = _unwrap(tensor, level)
                if dim is not None:
                    labels.insert(dim, name)
            results.append((tensor, labels))
        for _ in opened:
            _close()
    except BaseException:  # Ctrl-C can come between opening a level and noting it
        close_levels(depth)
        raise
    return results


def _one_by_one(fn: Body, inputs: Sequence[Labelled], levels: Levels, randomness: str) -> Any:
    tensors = [tensor for tensor, _ in inputs]
    if not levels:
        return fn(tensors)
    (name, size), found = levels[0], []
    dims = [labels.index(name) if name in labels else None for _, labels in inputs]

    def element(tensors: list[Tensor]) -> list[Tensor]:
        inner = [(x, [y for y in labels if y != name]) for x, (_, labels) in zip(tensors, inputs)]
        found.extend(_one_by_one(fn, inner, levels[1:], randomness))
        return [tensor for tensor, _ in found]

    if _DIRECT:
        _load_rules()
        with _traced_level(size, randomness) as level:
            mapped = [x if d is None else _traced_wrap(x, d, level) for x, d in zip(tensors, dims)]
            outputs = [_traced_unwrap(x, level, size, 0) for x in element(mapped)]
        return [(output, [name, *labels]) for output, (_, labels) in zip(outputs, found)]

    # vmap would expand a result that is constant along the level, so those are kept out of it.
    def varying(tensors: list[Tensor], _: Tensor) -> dict[int, Tensor]:
        return {
            i: x for i, x in enumerate(element(tensors)) if is_compiling() or is_at_top_level(x)
        }

    moved = torch.func.vmap(varying, (dims, 0), 0, randomness)(tensors, torch.empty(size))
    return [(moved[i], [name, *x[1]]) if i in moved else x for i, x in enumerate(found)]


def mapped_alike(tensor: Tensor, other: Tensor) -> bool:
    """Whether each of the innermost vmaps that maps `other` maps `tensor` too."""
    return _vmaps_of(other) <= _vmaps_of(tensor)


def _vmaps_of(tensor: Tensor) -> set[int]:
    found = set()
    while _functorch.is_batchedtensor(tensor):
        found.add(_functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return found


def only_vmaps() -> bool:
    """Whether `beneath_vmaps` would get beneath all running transforms."""
    return _DIRECT and all([x.key() == VMAP for x in _functorch.get_interpreter_stack() or ()])


def beneath_vmaps(fn: Callable[..., Any], *tensors: Tensor) -> Any:
    """Call `fn` with the innermost mapped axes as leading axes, of size 1 where a tensor lacks one.

    `fn` returns a tensor or a tuple of them, and keeps those axes.
    """
    top = _functorch.peek_interpreter_stack()
    if top is None or top.key() != VMAP or not _DIRECT:
        return fn(*tensors)
    pairs = [_unwrap(tensor, top.level()) for tensor in tensors]
    mapped = any([dim is not None for _, dim in pairs])
    level, layer = top.level(), _functorch.pop_dynamic_layer_stack()
    try:
        if mapped:
            tensors = tuple(
                [x[None] if d is None else x.movedim(d, 0) if d else x for x, d in pairs]
            )
        result = beneath_vmaps(fn, *tensors)
    finally:
        if _functorch.get_dynamic_layer_stack_depth() == level - 1:  # Ctrl-C may have closed more
            _functorch.push_dynamic_layer_stack(layer)
    if mapped and isinstance(result, tuple):
        return tuple([_wrap(x, 0, level) for x in result])
    return _wrap(result, 0, level) if mapped else result
