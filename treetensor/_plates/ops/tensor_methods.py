"""Give `Plated` the methods and operators of a tensor, without writing any of them.

torch.distributions branches on values and writes through masks. Where it is the caller, those
calls are given the meaning that it needs. So are torch.nn's writes to its own temporaries.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._compat import callers, is_write
from treetensor._compat.callers import called_from
from treetensor._compat.names import ARITHMETIC
from treetensor._plates.core.plated import Plated, data_and_axes, install
from treetensor._plates.core.writes import refuse_write
from treetensor._plates.ops.fast_paths import binary
from treetensor._plates.ops.lifted_calls import (
    POINTWISE_OPERATORS,
    UNPLATED,
    lifted_call,
    torch_function,
)
from treetensor._plates.transforms.vmap import stochastic


def _method(name: str) -> Callable[..., Any]:
    def apply(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    def method(*args: Any, **kwargs: Any) -> Any:
        return lifted_call(apply, name, args, kwargs)

    method.__name__, method.__doc__ = name, f"`Tensor.{name}` on each element."
    return method


def _operator(name: str) -> Callable[..., Any]:
    method, quick = _method(name), name in POINTWISE_OPERATORS

    def operator(self: Plated, other: Any) -> Any:
        result = binary(name, self, other) if quick else None
        if result is not None:
            return result
        # Leave structs and sums of terms to their own reflected operators.
        if isinstance(other, (Plated, Tensor, int, float, complex)):
            return method(self, other)
        return method(self, other.item()) if isinstance(other, np.generic) else NotImplemented

    return operator


def _rebind(self: Plated, new: Any) -> Plated:
    self._data, self._frame, self._axes = new._data, new._frame, new._axes
    return self


def _write(name: str) -> Callable[..., Any]:
    pure = _method(name[:-1])

    def write(self: Plated, *args: Any, **kwargs: Any) -> Plated:
        # Layers fill tensors that they have just made, as in zeros_like(mask).masked_fill_(...).
        if not called_from(callers.FILL_NEW_TENSOR):
            refuse_write(name)
        return _rebind(self, pure(self, *args, **kwargs).to(self.dtype))

    write.__name__, write.__doc__ = name, f"`Tensor.{name}` on each element."
    return write


def _test(name: str) -> Callable[..., Any]:
    method = _method(name)

    def test(self: Plated, *args: Any, **kwargs: Any) -> Any:
        # torch.distributions asks in order to branch, so it needs one answer for all elements.
        if not (args or kwargs) and called_from(callers.BRANCH_ON_VALUES):
            return getattr(data_and_axes(self)[0], name)()
        return method(self, *args, **kwargs)

    return test


def _is_mask(index: Any) -> bool:
    return isinstance(index, (Plated, Tensor)) and index.dtype == torch.bool


_index = _method("__getitem__")


def _get_item(self: Plated, index: Any) -> Any:
    # In torch.distributions, x[mask] is always on its way to a write under the same mask.
    if _is_mask(index) and called_from(callers.READ_THROUGH_MASK):
        return self
    return _index(self, index)


def _set_item(self: Plated, mask: Any, value: Any) -> None:
    # torch.distributions patches the tensors that it has just computed, as in kl[p == 0] = 0.
    if not _is_mask(mask) or not called_from(callers.WRITE_THROUGH_MASK):
        refuse_write("x[index] = value")
    mask = mask.reshape([*mask.shape, *[1] * (self.ndim - mask.ndim)])
    _rebind(self, torch.where(mask, value, self))  # type: ignore[call-overload]


def _length(self: Plated) -> int:
    # torch would take an index that has a length for a tuple of indices.
    if not self.ndim or not (self.dtype.is_floating_point or self.dtype.is_complex):
        raise TypeError(
            "This Plated has no len(), which is for floating values with an axis: use x.shape[0]. "
            "If you called torch.as_tensor or torch.tensor, a Plated cannot become a plain tensor "
            "that way: pass it on as it is, use x.to(...), or take its plates off with tt.untag(x)."
        )
    return self.shape[0]


def _iterate(self: Plated) -> Iterator[Plated]:
    if not self.ndim:
        raise TypeError("The elements are 0-D, so there is nothing to iterate over. See tt.loop.")
    return iter(self.unbind(0))


def _size(self: Plated, dim: int | None = None) -> Any:
    return self.shape if dim is None else self.shape[dim]


def _of_raw(name: str) -> property:
    return property(lambda self: getattr(data_and_axes(self)[0], name))


def _of_elements(name: str) -> property:
    return property(lambda self: lifted_call(lambda x: getattr(x, name), name, (self,), {}))


def _install_all() -> None:
    for name in dir(Tensor):
        if name in UNPLATED or (name[0] != "_" and callable(getattr(Tensor, name))):
            has_pure_form = is_write(name) and hasattr(Tensor, name[:-1])
            install(name, _write(name) if has_pure_form else _method(name))
    for name in [*POINTWISE_OPERATORS, "__matmul__", "__rmatmul__"]:
        unary = name in ("__neg__", "__pos__", "__abs__", "__invert__")
        install(name, _method(name) if unary else _operator(name))
    # `x += y` makes a new value either way, but torch 2.11's compiler needs the method.
    for name in (*ARITHMETIC, "matmul"):
        install(f"__i{name}__", _operator(f"__{name}__"))
    for name in ("dtype", "device", "layout", "requires_grad", "is_cuda", "is_sparse", "is_nested"):
        install(name, _of_raw(name))
    for name in ("T", "mT", "H", "mH", "real", "imag"):
        install(name, _of_elements(name))
    install("data", property(lambda self: self.detach()))
    install("__getitem__", _get_item)
    install("__setitem__", _set_item)
    install("__len__", _length)
    install("__iter__", _iterate)
    install("__array_ufunc__", None)
    install("__torch_function__", classmethod(torch_function))
    install("all", _test("all"))
    install("any", _test("any"))
    install("size", _size)
    for name in ("dim", "ndimension"):
        install(name, lambda self: self.ndim)
    install("numel", lambda self: self.shape.numel())
    install("is_floating_point", lambda self: self.dtype.is_floating_point)
    install("is_complex", lambda self: self.dtype.is_complex)
    install("_call_per_element", lambda _, fn, *args, **kwargs: stochastic(fn)(*args, **kwargs))


_install_all()
