"""Calls whose batching rules in torch are wrong or fail, written in ways that vmap gets right.

Each rule takes the function and its arguments under torch's names. It gives what the plain call
would, or NotImplemented where torch's own rule is right. Its docstring says what goes wrong without
it, and `tests/compat/test_workarounds.py` fails once torch has mended that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# torch's parser also takes NumPy's names.
_KEYWORDS = {"a": "input", "axis": "dim", "keepdims": "keepdim", "x": "input", "x1": "input"}


def apply_rule(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply the rule of `func`. A `Plated` operand comes back here once it has been mapped."""
    if kwargs.get("out") is not None or any([_is_node(x) for x in (*args, *kwargs.values())]):
        return NotImplemented
    named = {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    return RULES[func](func, *args, **named)


def _is_node(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(type(value), "__torch_function__")


def mapped_like(tensor: Tensor, *others: Tensor) -> Tensor:
    """`tensor`, with the mapped axes of `others` too."""
    for other in others:
        tensor = tensor + other.new_zeros((), dtype=tensor.dtype)
    return tensor


def _loss(func: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These fail where the two tensors are mapped by different vmaps."""
    return func(mapped_like(input, target), mapped_like(target, input), *args, **kwargs)


def _cross_entropy(func: Any, input: Tensor, target: Tensor, **kwargs: Any) -> Any:
    """Smoothing writes through a mask of the labels into a tensor made from the logits."""
    if not kwargs.get("label_smoothing"):
        return NotImplemented
    return func(mapped_like(input, target), target, **kwargs)


def _index_select(func: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    """A 0-D index would be expanded to the size of the axis."""
    return NotImplemented if index.ndim else func(input, dim, index[None])


def _index_copy(func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if index.ndim and source.ndim:
        return NotImplemented
    source = source[None] if input.ndim and not source.ndim else source
    return func(input, dim, index if index.ndim else index[None], source)


def _index_fill(func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """Every element would get the first one's value, and a mapped index would cut its gradient."""
    if not isinstance(value, Tensor) or value.ndim:
        return func(mapped_like(input, index), dim, index, value)
    shape = [1] * input.ndim
    if shape:
        shape[dim] = input.shape[dim]
    mask = func(index.new_zeros(shape, dtype=torch.bool), dim, index, True)
    return torch.where(mask, value.to(input.device, input.dtype), input)


def _select_scatter(func: Any, input: Tensor, src: Tensor, dim: int, index: int) -> Any:
    """The gradient of `src` would be lost."""
    if input.select(dim, index).shape != src.shape:
        return NotImplemented
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


def _lu_solve(func: Any, LU: Tensor, pivots: Tensor, B: Tensor, **kwargs: Any) -> Any:
    """The pivots would be broadcast along other axes than the factors."""
    if min(LU.ndim, B.ndim) < 2 or pivots.shape != LU.shape[:-1]:
        return NotImplemented
    batch = torch.broadcast_tensors(LU[..., :0, :0], B[..., :0, :0])[0].shape[:-2]
    return func(
        mapped_like(LU, pivots, B).expand(*batch, -1, -1),
        mapped_like(pivots, LU, B).expand(*batch, -1),
        mapped_like(B, LU, pivots).expand(*batch, -1, -1),
        **kwargs,
    )


def _solve(func: Any, A: Tensor, B: Tensor, **kwargs: Any) -> Any:
    """Where the ranks differ, a mapped axis would meet a batch axis."""
    if A.ndim == B.ndim or min(A.ndim, B.ndim) < 2 or A.shape[:-1] == B.shape:
        return NotImplemented
    rank = max(A.ndim, B.ndim)
    return func(A[(None,) * (rank - A.ndim)], B[(None,) * (rank - B.ndim)], **kwargs)


def _roll(func: Any, input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    """A 0-D value would be rolled along the mapped axis."""
    return NotImplemented if input.ndim or dims != () else func(input[None], shifts)[0]


def _extreme(func: Any, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """With no dim, keepdim would keep one axis at most."""
    if dim is not None or not keepdim:
        return NotImplemented
    return func(input.reshape([-1, *[1] * (input.ndim - 1)]), dim=0, keepdim=input.ndim > 0)


def _truth(func: Any, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """An empty tuple would reduce every axis, where torch reduces none."""
    if isinstance(dim, (tuple, list)) and len(dim) == 0:
        return func(input[None], 0)
    return NotImplemented


_METHODS: dict[str, Callable[..., Any]] = {
    "all": _truth,
    "aminmax": _extreme,
    "any": _truth,
    "argmax": _extreme,
    "argmin": _extreme,
    "index_copy": _index_copy,
    "index_fill": _index_fill,
    "index_select": _index_select,
    "roll": _roll,
    "select_scatter": _select_scatter,
}
RULES: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: _cross_entropy,
    F.huber_loss: _loss,
    F.mse_loss: _loss,
    F.smooth_l1_loss: _loss,
    torch.linalg.lu_solve: _lu_solve,
    torch.linalg.solve: _solve,
    **{getattr(owner, name): rule for owner in (torch, Tensor) for name, rule in _METHODS.items()},
}
MENDED = frozenset(func.__name__ for func in RULES)
