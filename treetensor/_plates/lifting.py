"""Give `Plated` the methods, operators and functions of a tensor, without writing any of them.

A pointwise function is called once on tensors aligned by broadcasting, which is exact and several
times cheaper than vmap. A function with a `dim` is called on the raw tensor. The rest are mapped.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _torch
from treetensor._errors import PlateError
from treetensor._plates.dims import DIM_KEYWORDS, REDUCTIONS, SCANS, call_with_dim, names_plates
from treetensor._plates.frame import EMPTY
from treetensor._plates.looping import loop_leaves
from treetensor._plates.mapping import bind, choose, map_leaves, stochastic
from treetensor._plates.plated import Names, Plated, align, install, parts, union

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
_POINTWISE_OPERATORS = [
    *[f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")],
    *[f"__{name}__" for name in "eq ne lt le gt ge neg pos abs invert".split()],
]
_POINTWISE = frozenset(
    _POINTWISE_OPERATORS
    + "abs acos add asin atan atan2 bfloat16 bool ceil clamp clamp_max clamp_min clip cos cosh cpu "
    "cuda detach digamma div double elu eq erf erfc erfinv exp expm1 float floor ge gelu gt half "
    "int isfinite isinf isnan le leaky_relu lgamma log log10 log1p log2 log_sigmoid logaddexp "
    "logical_and logical_not logical_or logit long lt maximum minimum mul ne neg ones_like "
    "pin_memory pow reciprocal relu round rsqrt sigmoid sign silu sin sinh softplus sqrt square "
    "sub tan tanh xlogy zeros_like".split()
)
# What would have to give one Python value, or one graph, for all elements.
_UNPLATED = frozenset(
    "__array__ __bool__ __complex__ __contains__ __float__ __index__ __int__ allclose backward "
    "data_ptr equal is_nonzero item numpy register_hook retain_grad tolist untyped_storage".split()
)
_NUMBERS = (int, float, bool)


def _pointwise(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Plated | None:
    """The result by broadcasting, or None where that would differ from a loop."""
    frame, dtype, mixed, scalar = EMPTY, None, False, False
    axes: Names = ()
    operands = []
    for arg in args:
        have = None
        if isinstance(arg, Plated):
            frame = frame.merge(arg._frame)
            arg, have = parts(arg)
            axes = union(axes, have)
        elif isinstance(arg, Tensor):
            have = ()
        elif not isinstance(arg, _NUMBERS):
            return None
        if have is not None:
            mixed = mixed or (dtype is not None and arg.dtype != dtype)
            dtype, scalar = arg.dtype, scalar or arg.ndim == len(have)
        operands.append((arg, have))
    # A 0-D element promotes dtypes more weakly than its raw tensor does.
    if (mixed and scalar) or frame is EMPTY:
        return None
    if kwargs and any([isinstance(value, (Tensor, Plated)) for value in kwargs.values()]):
        return None
    aligned = [x if have is None or not x.ndim else align(x, have, axes) for x, have in operands]
    try:
        return Plated(fn(*aligned, **kwargs), frame, axes)
    except RuntimeError:
        return None  # mapping raises it again, with the elements' shapes in the message


def _call(fn: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs:
        if kwargs.get("inplace"):
            kwargs = {**kwargs, "inplace": False}  # as in nn.ReLU, which returns its result too
        if kwargs.get("out") is not None:
            _refuse_write(f"{name}(out=...)")
    if name in _POINTWISE:
        result = _pointwise(fn, args, kwargs)
    elif name in REDUCTIONS or name in SCANS:
        result = call_with_dim(fn, name, args, kwargs)
    else:
        result = None
        _check_liftable(name, args, kwargs)
    if result is not None:
        return result
    leaves, call = bind(fn, args, kwargs)
    mapped = choose(leaves, None)
    try:
        randomness = "error" if name == "__getitem__" else "different"
        return map_leaves(call, leaves, mapped, randomness, whole=True)
    except RuntimeError as error:
        if not any(text in str(error) for text in ("Batching rule not", "dynamic shape")):
            raise
    return loop_leaves(call, leaves, mapped)


def _check_liftable(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if name in _UNPLATED:
        frame = choose(bind(print, args, kwargs)[0], None)
        raise PlateError(
            f"{name.strip('_')}() needs a plain tensor, but this value has the plates {frame}. "
            "Reduce them, as in x.sum('data'), or take them off with tt.untag(x). To branch on "
            "each element, use torch.where or tt.loop."
        )
    if name == "__setitem__" or name.startswith("__i") or (name[-1] == "_" and name[-2:] != "__"):
        _refuse_write(name)
    if any([names_plates(kwargs.get(key)) for key in DIM_KEYWORDS]):
        raise PlateError(
            f"The dim of {name} cannot name a plate: only reductions, softmax, sorts and "
            "cumulative functions take names. Turn the plate into an axis with tt.untag first."
        )


def _refuse_write(name: str) -> NoReturn:
    raise PlateError(
        f"{name} writes in place, which cannot be done to or from a value with plates. Use the "
        "form that returns a new value, such as x = x + y or torch.where(mask, y, x)."
    )


@_torch.run_while_tracing
def _name(fn: Any) -> str:
    return str(fn.__name__)


def _torch_function(cls: type, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if fn is _torch.all_true:  # how torch.distributions validates
        return fn(parts(args[0])[0])
    name = _name(fn)
    fn, args = _torch.in_written_order(fn, args)
    return _call(fn, name, args, kwargs or {})


def _method(name: str) -> Callable[..., Any]:
    def apply(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    def method(*args: Any, **kwargs: Any) -> Any:
        return _call(apply, name, args, kwargs)

    method.__name__, method.__doc__ = name, f"`Tensor.{name}` on each element."
    return method


def _operator(name: str) -> Callable[..., Any]:
    method = _method(name)

    def operator(self: Plated, other: Any) -> Any:
        # Leave structs and sums of terms to their own reflected operators.
        if isinstance(other, (Plated, Tensor, int, float, complex)):
            return method(self, other)
        return method(self, other.item()) if isinstance(other, np.generic) else NotImplemented

    return operator


def _called_by_distributions() -> bool:
    module = sys._getframe(2).f_globals.get("__name__", "")
    return bool(module.startswith("torch.distributions."))


def _test(name: str) -> Callable[..., Any]:
    method = _method(name)

    def test(self: Plated, *args: Any, **kwargs: Any) -> Any:
        # torch.distributions asks in order to branch, so it needs one answer for all elements.
        if not (args or kwargs or is_compiling()) and _called_by_distributions():
            return getattr(parts(self)[0], name)()
        return method(self, *args, **kwargs)

    return test


def _set_item(self: Plated, mask: Any, value: Any) -> None:
    # torch.distributions patches the tensors that it has just computed, as in kl[p == 0] = 0.
    if not _called_by_distributions():
        _refuse_write("x[index] = value")
    new: Any = torch.where(mask, value, self)  # type: ignore[call-overload]
    self._data, self._frame, self._axes = new._data, new._frame, new._axes


def _length(self: Plated) -> int:
    # torch would take an index that has a length for a tuple of indices.
    if not self.ndim or not (self.dtype.is_floating_point or self.dtype.is_complex):
        raise TypeError("len() is for floating Plated values with an axis. Use x.shape[0].")
    return self.shape[0]


def _iterate(self: Plated) -> Iterator[Plated]:
    if not self.ndim:
        raise TypeError("The elements are 0-D, so there is nothing to iterate over. See tt.loop.")
    return iter(self.unbind(0))


def _size(self: Plated, dim: int | None = None) -> Any:
    return self.shape if dim is None else self.shape[dim]


def _of_raw(name: str) -> property:
    return property(lambda self: getattr(parts(self)[0], name))


def _of_elements(name: str) -> property:
    return property(lambda self: _call(lambda x: getattr(x, name), name, (self,), {}))


def _install_all() -> None:
    for name in dir(Tensor):
        if name in _UNPLATED or (name[0] != "_" and callable(getattr(Tensor, name))):
            install(name, _method(name))
    for name in [*_POINTWISE_OPERATORS, "__matmul__", "__rmatmul__"]:
        unary = name in ("__neg__", "__pos__", "__abs__", "__invert__")
        install(name, _method(name) if unary else _operator(name))
    for name in ("dtype", "device", "layout", "requires_grad", "is_cuda", "is_sparse", "is_nested"):
        install(name, _of_raw(name))
    for name in ("T", "mT", "H", "mH", "real", "imag"):
        install(name, _of_elements(name))
    install("__getitem__", _method("__getitem__"))
    install("__setitem__", _set_item)
    install("__len__", _length)
    install("__iter__", _iterate)
    install("__array_ufunc__", None)
    install("__torch_function__", classmethod(_torch_function))
    install("all", _test("all"))
    install("any", _test("any"))
    install("size", _size)
    install("dim", lambda self: self.ndim)
    install("_call_per_element", lambda _, fn, *args, **kwargs: stochastic(fn)(*args, **kwargs))


_install_all()
