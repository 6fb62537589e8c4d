"""The insides of transformers' outputs and caches. Classes are known by name, not by import."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

CacheParts = tuple[list[Any], Any, Callable[[Sequence[Any]], Any]]

_CACHE_MODULE = "transformers.cache_utils"
# The layers whose only state for each row is `keys` and `values`, with the batch first.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_HALVES = ("self_attention_cache", "cross_attention_cache")


def is_output_class(cls: type) -> bool:
    """Whether `cls` derives from `ModelOutput`."""
    return any(
        base.__name__ == "ModelOutput" and base.__module__.startswith("transformers.")
        for base in cls.__mro__
    )


def output_of(cls: Any, fields: dict[str, Any]) -> Any:
    """An output with these fields. The constructor would spread a lone dict over the fields."""
    output = cls.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(output, field.name, None)
    for name, value in fields.items():
        if value is not None:
            object.__setattr__(output, name, value)
            collections.OrderedDict.__setitem__(output, name, value)
    return output


def mended(cls: type, unflatten: Callable[..., Any]) -> Callable[..., Any]:
    """The `unflatten` of an output class, changed to take any child."""

    def unflatten_fields(names: Any, children: Sequence[Any]) -> Any:
        if type(names) is not list or not children or isinstance(children[0], Tensor):
            return unflatten(names, children)
        return output_of(cls, dict(zip(names, children)))

    return unflatten_fields


def is_cache(value: Any) -> bool:
    return any(_is_named(base, "Cache") for base in type(value).__mro__)


def _is_named(cls: type, *names: str) -> bool:
    return cls.__name__ in names and cls.__module__ == _CACHE_MODULE


def cache_parts(cache: Any) -> CacheParts | None:
    """The tensors of a cache, its other state, and a function that copies it with new tensors.

    The result is None for anything but a dynamic cache of plain layers, or a pair of them.
    """
    if _is_named(type(cache), "EncoderDecoderCache"):
        return _pair_parts(cache)
    if not _is_named(type(cache), "DynamicCache") or getattr(cache, "offloading", False):
        return None
    layers = getattr(cache, "layers", None)
    if layers is None or not all(_is_named(type(layer), *_PLAIN_LAYERS) for layer in layers):
        return None
    filled = [i for i, x in enumerate(layers) if x.keys is not None and x.keys.ndim > 1]
    tensors = [tensor for i in filled for tensor in (layers[i].keys, layers[i].values)]
    windows = [
        (getattr(layer, "sliding_window", None), getattr(layer, "cumulative_length", None))
        for layer in layers
    ]

    def rebuild(new: Sequence[Any]) -> Any:
        result = copy.copy(cache)
        result.layers = [copy.copy(layer) for layer in layers]
        for i, keys, values in zip(filled, new[::2], new[1::2]):
            layer = result.layers[i]
            layer.keys, layer.values, layer.device = keys, values, keys.device
            if hasattr(layer, "dtype"):
                layer.dtype = keys.dtype
        return result

    return tensors, (filled, windows), rebuild


def _pair_parts(cache: Any) -> CacheParts | None:
    first, second = [cache_parts(getattr(cache, name)) for name in _HALVES]
    if first is None or second is None:
        return None

    def rebuild(new: Sequence[Any]) -> Any:
        result, count = copy.copy(cache), len(first[0])
        result.is_updated = dict(cache.is_updated)
        result.self_attention_cache = first[2](new[:count])
        result.cross_attention_cache = second[2](new[count:])
        return result

    return first[0] + second[0], (first[1], second[1]), rebuild
