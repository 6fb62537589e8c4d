"""The insides of the tensordict library, which is only ever found in `sys.modules`.

A *collection* is a `TensorDict`, a lazy stack or a tensorclass. An entry that is no tensor is a
`NonTensorData` if it has one value, and a `NonTensorStack` if it has one for each row.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def library() -> Any:
    return sys.modules["tensordict"]


def is_collection_class(cls: type) -> bool:
    base = getattr(sys.modules.get("tensordict"), "TensorDictBase", ())
    return issubclass(cls, base) or getattr(cls, "_is_tensorclass", False) is True


def is_non_tensor(value: Any) -> bool:
    """Whether `value` is a `NonTensorData` or a `NonTensorStack`."""
    return getattr(type(value), "_is_non_tensor", False) is True


def is_per_row(value: Any) -> bool:
    """Whether `value` is a `NonTensorStack`."""
    return is_non_tensor(value) and isinstance(value, library().LazyStackedTensorDict)


def storage(collection: Any) -> Any:
    """The `TensorDict` or lazy stack that holds the entries of a collection."""
    is_tensorclass = not isinstance(collection, library().TensorDictBase)
    return collection._tensordict if is_tensorclass else collection


def lazy_stack_of(collection: Any) -> Any:
    """The lazy stack that holds the entries of a collection, or None if they are dense."""
    inner = storage(collection)
    return inner if isinstance(inner, library().LazyStackedTensorDict) else None


def plain_fields(collection: Any) -> dict[str, Any]:
    """The fields that a tensorclass keeps outside its entries, except those that are None."""
    fields = {} if storage(collection) is collection else collection._non_tensordict
    return {name: value for name, value in fields.items() if value is not None}


def dense(like: Any, entries: dict[str, Any], batch_size: Sequence[int], names: Any) -> Any:
    """A `TensorDict` on the device of `like`. Its constructor would convert a `Plated` entry."""
    inner, base = storage(like), library().TensorDict
    cls: Any = type(inner) if isinstance(inner, base) else base
    return cls._new_unsafe(
        entries, batch_size=torch.Size(batch_size), names=names, device=inner.device
    )


def in_class_of(like: Any, inner: Any) -> Any:
    """`inner` in the tensorclass of `like`, if that is one."""
    if storage(like) is like:
        return inner
    return type(like)._from_tensordict(inner, dict(like._non_tensordict))


def mended(flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> tuple[Any, Any]:
    """A collection's pytree functions, changed so that an entry can be `None`.

    tensordict rebuilds the whole collection as `None` if one child is. It also repeats each
    non-tensor entry in the static data, where it would overwrite a new child.
    """

    def flatten_entries(collection: Any) -> tuple[list[Any], Any]:
        children, context = flatten(collection)[:2]
        if "keys" not in context or not any(is_non_tensor(child) for child in children):
            return children, context
        children = [None if _holds_none(child) else child for child in children]
        free = [k for k, x in zip(context["keys"], children) if x is None or is_per_row(x)]
        return children, _without_entries(context, free)

    def unflatten_entries(context: Any, children: Sequence[Any]) -> Any:
        absent = [key for key, child in zip(context.get("keys", ()), children) if child is None]
        # A copy, because tensordict erases the names in the static data that it is given.
        context = _without_entries(context, absent)
        # Compiled code checks the shape of each child, which another one of them passes.
        stand_in = [*[x for x in children if isinstance(x, torch.Tensor)], False][0]
        collection = unflatten(context, [stand_in if x is None else x for x in children])
        for key in absent:
            inner = storage(collection)
            inner.set(key, library().NonTensorData(data=None, batch_size=inner.batch_size))
        return collection

    return flatten_entries, unflatten_entries


def _holds_none(entry: Any) -> bool:
    return is_non_tensor(entry) and not is_per_row(entry) and entry.data is None


def _without_entries(context: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """A copy of a collection's static data that does not repeat these non-tensor entries."""
    repeated = context.get("non_tensor_data")
    if not keys or type(repeated) is not tuple:
        return dict(context)
    return {**context, "non_tensor_data": tuple([x for x in repeated if x[0] not in keys])}
