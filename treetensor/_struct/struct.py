"""TensorStruct: a nested dict that acts like one tensor.

It is one flat list of values and a shared layout, so an operation is a single loop over the list.
Values that are not plain tensors go through the tree functions, which know what their axes mean.
"""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from treetensor import _compat
from treetensor._axes.indexing import index_array, tree_index, unstack
from treetensor._axes.slots import KEEP, common_size, slots_along
from treetensor._errors import StructureError
from treetensor._struct import fast_paths, leafwise, row_writes
from treetensor._struct.allowed_values import TENSORS, admit, all_plain, without_caches
from treetensor._struct.key_layout import KeyLayout, load_layout
from treetensor._struct.store import Store, as_keys, has_key, owner_of, take_apart
from treetensor._tree.describe import clipped, describe
from treetensor._tree.leaves import show_path
from treetensor._tree.registry import Node, qualified_name, register
from treetensor._tree.select import tree_at
from treetensor._tree.walk import tree_flatten

Shape = int | Sequence[int] | dict[str, Any]
Device = str | torch.device
Struct = TypeVar("Struct", bound="TensorStruct")

_TENSOR_ATTRIBUTES = frozenset(name for name in dir(Tensor) if not name.startswith("_"))
_TENSOR_METHODS = frozenset(name for name in _TENSOR_ATTRIBUTES if callable(getattr(Tensor, name)))
_MAX_KEYS = 12  # the most keys of one dict that a repr shows


class _PropertyError(StructureError, AttributeError):
    """A struct lacks a tensor property. It is an `AttributeError` too, so `hasattr` works."""


def _factory(init_fn: Callable[..., Tensor], content: str) -> Any:
    """Make a class method such as `zeros`, which calls `build` with `init_fn`."""

    def factory(
        cls: type["TensorStruct"],
        shape: Shape,
        prefix_shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
    ) -> Any:
        return cls.build(init_fn, shape, prefix_shape, dtype, device)

    factory.__name__ = init_fn.__name__
    factory.__doc__ = f"Make a struct of {content}. See `build` for arguments, result and errors."
    return classmethod(factory)


# DDP and FSDP look for tensors only in dataclasses, and rebuild those by `dataclasses.replace`.
# So the flattened struct serves as the fields, which also exposes the tensors of distributions.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class TensorStruct(Store):
    """A nested dict of tensors that is indexed, written and computed with like one tensor.

    A str, or a tuple of them, picks a key. Any other index, and any tensor method, operator or
    torch function, applies to each tensor.

    Args:
        data: A nested dict with str keys, whose values are tensors or nodes of tensors, such as
            distributions. One tensor on its own makes a *bare* struct, which has no keys.

    Raises:
        TypeError: If a key is not a str, or a value is not a tensor or a node of tensors.
        StructureError: If the dict contains itself, or is more than 100 levels deep.

    >>> s = tt.TensorStruct({"obs": {"x": torch.zeros(4, 2)}, "reward": torch.zeros(4)})
    >>> s[0] = {"obs": {"x": torch.ones(2)}, "reward": 5.0}
    >>> s[:2]
    TensorStruct({'obs': {'x': float32[2, 2]}, 'reward': float32[2]})
    >>> (s + 1).sum(0)["reward"]
    tensor(9.)
    """

    __module__ = "treetensor"
    __slots__ = ()
    __array_ufunc__ = None  # makes a NumPy scalar on the left call our reflected operator

    _leaves: list[Any]
    _treedef: Any

    def __init__(self, data: Any = None, *, _leaves: Any = (), _treedef: Any = None) -> None:
        if _treedef is not None:
            self._hold(*take_apart(_treedef.unflatten(_leaves)))
            return
        if not isinstance(data, (dict, Store, *TENSORS)):
            raise TypeError(
                f"A TensorStruct is made from a dict or one tensor, not a {type(data).__name__}."
            )
        self._hold(*take_apart(dict(data) if isinstance(data, dict) else data, admit))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)

    @classmethod
    def build(
        cls,
        init_fn: Callable[..., Tensor],
        shape: Shape,
        prefix_shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
    ) -> Any:
        """Make a struct with one new tensor for each shape.

        Args:
            init_fn: Makes a tensor, as `init_fn((*prefix_shape, *shape), dtype=dtype,
                device=device)`.
            shape: An int, a tuple of ints, or a nested dict of those.
            prefix_shape: The leading axes that all tensors share.
            dtype: The dtype of the tensors.
            device: The device of the tensors.

        Returns:
            A struct with the keys of `shape`, or a plain tensor if `shape` is not a dict.

        Raises:
            TypeError: If a shape is not an int or a tuple of ints, or a key is not a str.
        """
        layout, shapes = take_apart(shape, _as_shape)
        prefix = _as_shape(prefix_shape, ("prefix_shape",))
        values = [init_fn((*prefix, *sizes), dtype=dtype, device=device) for sizes in shapes]
        return values[0] if layout.outline is None else cls._new(layout, values)

    zeros = _factory(torch.zeros, "zeros")
    ones = _factory(torch.ones, "ones")
    empty = _factory(torch.empty, "uninitialised tensors")
    randn = _factory(torch.randn, "standard normal draws")

    @classmethod
    def from_module(cls, module: torch.nn.Module) -> Self:
        """Collect the parameters and buffers of a module, without copying them.

        Args:
            module: The module to read.

        Returns:
            A struct that is nested by submodule. A shared parameter or buffer appears once.
        """
        data: dict[str, Any] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            *parents, last = name.split(".")
            level = data
            for key in parents:
                level = level.setdefault(key, {})
            level[last] = tensor
        return cls(data)

    def data(self) -> Any:
        """Convert the struct to plain containers.

        Returns:
            A new nested dict of the values, or the tensor of a bare struct.
        """
        return self._layout.nest(self.values())

    def to_dict(self, flat: bool = True) -> dict[str, Any]:
        """Convert the struct to a dict.

        Args:
            flat: Whether to join nested keys with dots, as `torch.func.functional_call` takes them.

        Returns:
            A new dict of the values, which is nested if `flat` is false.

        Raises:
            StructureError: If the struct is bare, or two values would get the same dotted name.
        """
        if self._is_bare():
            raise StructureError("A struct of one bare tensor has no keys. Use s.data().")
        if not flat:
            return dict(self.data())
        named: dict[str, Any] = {}
        for path, value in zip(self._layout.paths, self.values()):
            name = ".".join(path)
            if name in named:
                raise StructureError(
                    f"Two values would be named {name!r}, one of them at {show_path(path)}. Rename "
                    "a key that has a dot, or pass flat=False."
                )
            named[name] = value
        return named

    def values(self) -> list[Any]:
        """List the values at all levels.

        Returns:
            The values, depth first and in the order of insertion.
        """
        return [without_caches(value) for value in self._values()]

    def tensors(self) -> list[Any]:
        """List the values at all levels.

        Returns:
            The same as `values`.
        """
        return self.values()

    def keys(self) -> list[str | tuple[str, ...]]:
        """List the keys of the values at all levels.

        Returns:
            The key of each of `values`: a str at the top level, and a tuple of them below it.
        """
        return [path[0] if len(path) == 1 else tuple(path) for path in self._layout.paths]

    def items(self) -> list[tuple[Any, Any]]:
        """List the values at all levels with their keys.

        Returns:
            A (key, value) pair for each of `keys`.
        """
        return list(zip(self.keys(), self.values()))

    def common_size(self, dim: int) -> int:
        """Read the size of an axis from the first tensor. Unlike `len`, it checks no other.

        Args:
            dim: The axis.

        Returns:
            The size along `dim` of the first tensor that has axes.

        Raises:
            StructureError: If `dim` is out of range for that tensor, or there is none.
        """
        for path, value in zip(self._layout.paths, self._values()):
            size = common_size(slots_along([value], dim, KEEP, path)[0][:1])
            if size is not None:
                return size
        raise StructureError(f"The struct has no tensor with an axis {dim}.")

    def apply(self, fn: Callable[[Any], Any], keep_struct: bool = False) -> Any:
        """Call a function on each tensor.

        Args:
            fn: Takes one tensor. It must not move the rows of a wrapper, whose lists stay as they
                are.
            keep_struct: Whether a bare struct gives a struct too.

        Returns:
            A struct of the results. A bare struct gives the result itself, unless `keep_struct`.

        Raises:
            StructureError: If `fn` changes the event axes of a distribution's parameters.
        """
        return leafwise.call("apply", fn, (self,), {}, keep_struct)

    @property
    def at(self) -> "_At[Self]":
        """Write without changing this struct, as in `s.at[index].set(rows)` or `.add(rows)`.

        Returns:
            An object to index, by keys or as a tensor. Its `set` and `add` return a new struct.
        """
        return _At(self, ())

    def __contains__(self, key: Any) -> bool:
        value = self
        for part in key if isinstance(key, tuple) and key else (key,):
            if not (isinstance(part, str) and has_key(value, part)):
                return False
            value = value._child(part)
        return True

    @overload
    def __getitem__(self, index: str | tuple[str, ...]) -> Any: ...
    @overload
    def __getitem__(self, index: Any) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        keys = as_keys(index)
        if keys is not None:
            return owner_of(self, keys)._child(keys[-1])
        if not (index is None or index is ... or isinstance(index, _INDEX_TYPES)):
            raise StructureError(
                f"A TensorStruct is indexed by keys or as a tensor is, not by a "
                f"{type(index).__name__}."
            )
        layout, values = self._layout, self._values()
        rows = fast_paths.index_plain(values, index) if _compat.is_eager() else None
        if rows is not None:
            return self._new(layout, rows)
        parts = index if isinstance(index, tuple) else (index,)
        return self._new(layout, [_index(x, parts, path) for x, path in zip(values, layout.paths)])

    def __setitem__(self, index: Any, value: Any) -> None:
        keys = as_keys(index)
        if keys is None:
            row_writes.write(self, index, value)
        else:
            owner_of(self, keys)._rebind(keys[-1], value, keys)

    def __len__(self) -> int:
        values = self._values()
        for path, value in zip(self._layout.paths, values):
            if isinstance(value, TENSORS) and not value.ndim:
                raise StructureError(
                    f"The tensor at {show_path(path)} is 0-D, so the struct has no rows. "
                    "len(s.keys()) counts its values."
                )
        if values and all_plain(values) and all(x.shape[0] == values[0].shape[0] for x in values):
            return len(values[0])
        return common_size(slots_along([self], 0, KEEP)[0]) or 0

    def __iter__(self) -> Iterator[Self]:
        return iter(unstack(self) if len(self) else [])

    def __bool__(self) -> bool:
        raise StructureError(
            "A TensorStruct has no single truth value. Use len(s), `s is not None`, "
            "torch.equal(s, t) or tt.tree_allclose(s, t)."
        )

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_METHODS:

            def apply_method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                return getattr(tensor, name)(*args, **kwargs)

            def method(*args: Any, keep_struct: bool = False, **kwargs: Any) -> Any:
                return leafwise.call(name, apply_method, (self, *args), kwargs, keep_struct)

            return method
        if name in ("_leaves", "_treedef"):
            return tree_flatten(self)[name == "_treedef"]
        if name not in _TENSOR_ATTRIBUTES:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        if self._is_bare():
            return getattr(self._values()[0], name)
        raise _PropertyError(
            f"Each tensor of a TensorStruct has its own .{name}. Use s[key].{name}, or "
            f"tt.tree_map(lambda x: x.{name}, s.data())."
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return leafwise.torch_function(func, args, kwargs or {})

    @classmethod
    def _join_tensors(cls, structs: list[Any], join: Callable[..., Tensor], dim: int) -> Any:
        """Join structs of plain tensors quickly, or return None to leave it to the general code."""
        return fast_paths.join_plain(structs, join, dim) if _compat.is_eager() else None

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self.data()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._hold(*take_apart(state["data"]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({clipped(_show(self._layout, self._values()))})"

    if TYPE_CHECKING:  # add_operators defines these

        def __add__(self, other: Any) -> Self: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __mod__ = __pow__ = __matmul__ = __and__ = __or__ = __xor__ = __add__
        __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = __rand__ = __ror__ = __rxor__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __lshift__ = __rshift__ = __add__

        def __neg__(self) -> Self: ...

        __abs__ = __invert__ = __pos__ = __neg__


class _At(Generic[Struct]):
    """What `s.at` and `s.at[index]` return: a struct, and the index to write at."""

    def __init__(self, struct: Struct, index: Any) -> None:
        self._struct, self._index = struct, index

    def __getitem__(self, index: Any) -> "_At[Struct]":
        if not (isinstance(self._index, tuple) and not self._index):
            raise TypeError("s.at takes one index. Write s.at[key].set(s[key].at[index].set(v)).")
        return _At(self._struct, index)

    def set(self, value: Any) -> Struct:
        """Return a new struct with `value` at the index."""
        struct, keys = self._struct, as_keys(self._index)
        if keys is None:
            return row_writes.updated(struct, self._index, value, add=False)
        owner = owner_of(struct, keys)
        layout, values = owner._layout.children[keys[-1]][2], owner._conform(keys[-1], value, keys)
        new = values[0] if layout.outline is None else struct._new(layout, values)
        return tree_at(struct, keys, new)

    def add(self, value: Any) -> Struct:
        """Return a new struct with `value` added at the index, as often as a row is named."""
        if as_keys(self._index) is None:
            return row_writes.updated(self._struct, self._index, value, add=True)
        value = self._struct._new(*take_apart(value)) if isinstance(value, dict) else value
        return self.set(self._struct[self._index] + value)


_INDEX_TYPES = (int, slice, tuple, list, range, np.ndarray, np.integer, torch.SymInt, *TENSORS)


def _index(value: Any, parts: tuple[Any, ...], path: Any) -> Any:
    if isinstance(value, TENSORS):
        return index_array(value, parts, path)
    try:
        return tree_index(value, parts)
    except (IndexError, StructureError) as error:
        error.add_note(f"Raised within the value at {show_path(path)} of a TensorStruct.")
        raise


def _as_shape(shape: Any, path: Any) -> tuple[Any, ...]:
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not all(isinstance(size, (numbers.Integral, torch.SymInt)) for size in sizes):
        raise TypeError(
            f"A shape is an int or a tuple of ints, but {show_path(path)} has {shape!r}."
        )
    return sizes


def _show(layout: KeyLayout, values: list[Any]) -> str:
    if layout.outline is None:
        return describe(values[0])
    shown = list(layout.children.items())[:_MAX_KEYS]
    parts = [f"{key!r}: {_show(part, values[start:stop])}" for key, (start, stop, part) in shown]
    hidden = len(layout.children) - len(shown)
    return "{" + ", ".join(parts + [f"... {hidden} more"] * bool(hidden)) + "}"


def _register(cls: type[TensorStruct]) -> None:
    """Make `cls` a node whose children are all its values, and whose static data is the layout."""

    def unflatten(layout: KeyLayout, children: Any) -> TensorStruct:
        values = list(children)
        if len(values) != layout.size:
            raise StructureError(f"The struct takes {layout.size} values, not {len(values)}.")
        return cls._new(layout, values)

    node = Node(
        cls,
        qualified_name(cls),
        flatten=lambda struct: (struct._values(), struct._layout),
        unflatten=unflatten,
        keys=lambda layout: layout.paths,
        dump=lambda layout: layout.outline,
        load=load_layout,
        level=lambda struct: struct._level(),
    )
    register(node)


leafwise.add_operators(TensorStruct)
_register(TensorStruct)
