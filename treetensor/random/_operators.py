"""Two torch operators around the generator, so that every transform and the compiler can call it.

Both take keys with any leading axes, which is how their vmap rules pass on a mapped axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._compat.opaque_operators import define_operator
from treetensor.random import _philox


def draw(key: Tensor, law: str, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    """Numbers of a law of `_philox.fill`."""
    return _DRAW(key, law, shape, dtype, key.device if device is None else torch.device(device))


def draw_seeded(
    key: Tensor, run: int, law: str, shape: Any, dtype: torch.dtype, device: Any, option: Any
) -> Tensor:
    """The draw number `run` of a seeded function. `shape` starts with the key's leading axes."""
    mask, span = (option, 0) if law == "mask" else (None, option or 0)
    run, span = _philox.signed(run), _philox.signed(span)
    return _DRAW(key, law, shape[key.ndim - 1 :], dtype, device, run, span, mask)


def draw_given(key: Tensor, law: str, first: Tensor, second: Tensor | None = None) -> Tensor:
    """One draw for each entry of a law's parameters, which have one shape.

    The law "fold_in" draws a key. The others are those of `_philox.sample`.
    """
    key = key.to("meta") if first.is_meta else key
    second = None if second is None else second.detach().to(key.device)
    return _DRAW_GIVEN(key, law, first.detach().to(key.device), second)


def _draw(
    key: Tensor,
    law: str,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device | None = None,
    run: int | None = None,
    span: int = 0,
    mask: list[float] | None = None,
) -> Tensor:
    if device is not None and device.type == "meta":
        return _draw_shape(key, law, shape, dtype, device)
    keys = key.reshape(-1, 2).tolist()
    purpose, whole = _philox.DIRECT if run is None else _philox.SEEDED, [*key.shape[:-1], *shape]
    option = mask or span % 2**64 or 2**64
    return _philox.fill(purpose, keys, run or 0, law, whole, dtype, option).to(device or key.device)


def _draw_shape(
    key: Tensor, law: str, shape: list[int], dtype: torch.dtype, device: Any = None, *_: Any
) -> Tensor:
    return key.new_empty([*key.shape[:-1], *shape], dtype=dtype, device=device)


def _draw_mapped(info: Any, dims: Any, key: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return _DRAW(key.movedim(dims[0], 0), *rest), 0


def _draw_given(key: Tensor, law: str, first: Tensor, second: Tensor | None) -> Tensor:
    keys = key.reshape(-1, 2).tolist()
    size = len(keys), math.prod(first.shape[key.ndim - 1 :])
    if law == "fold_in":
        drawn = _philox.fold_in(keys, first.cpu().reshape(size).numpy())
    else:
        given = [x.cpu().double().reshape(size).numpy() for x in (first, second) if x is not None]
        drawn = _philox.sample(keys, law, given)
    result = _draw_given_shape(key, law, first, second)
    return result.copy_(torch.from_numpy(drawn).reshape(result.shape))


def _draw_given_shape(key: Tensor, law: str, first: Tensor, second: Tensor | None) -> Tensor:
    if law == "fold_in":
        return key.new_empty([*first.shape, 2])
    return key.new_empty(first.shape, dtype=torch.bool if law == "bernoulli" else first.dtype)


def _draw_given_mapped(info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
    def leading(x: Any, dim: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

    return _DRAW_GIVEN(*map(leading, args, dims)), 0


_SCHEMA = (
    "draw(Tensor key, str law, SymInt[] shape, ScalarType dtype, Device? device=None, "
    "int? run=None, int span=0, float[]? mask=None) -> Tensor"
)
_SCHEMA_GIVEN = "draw_given(Tensor key, str law, Tensor first, Tensor? second) -> Tensor"
_DRAW = define_operator(_SCHEMA, _draw, _draw_shape, _draw_mapped)
_DRAW_GIVEN = define_operator(_SCHEMA_GIVEN, _draw_given, _draw_given_shape, _draw_given_mapped)
