"""Call any torch function on each element of its plated arguments.

Pointwise functions, those with a `dim` and a few that torch.distributions leans on are called once
on the raw tensors. The rest are mapped.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._compat import is_write
from treetensor._compat.callers import CONVERT_NUMBERS, called_from
from treetensor._compat.function_mode import batchable
from treetensor._compat.names import ARITHMETIC
from treetensor._compat.operators import in_written_order, traced_assignment
from treetensor._compat.vmap_rules import MENDED
from treetensor._errors import PlateError
from treetensor._plates.core.plated import Plated, data_and_axes
from treetensor._plates.core.writes import refuse_write
from treetensor._plates.ops.dim_functions import (
    DIM_KEYWORDS,
    REDUCTIONS,
    SCANS,
    call_with_dim,
    names_plates,
)
from treetensor._plates.ops.fast_paths import FAST_PATHS, pointwise
from treetensor._plates.transforms.loop import loop_leaves
from treetensor._plates.transforms.vmap import flatten_call, map_leaves, plates_to_map

POINTWISE_OPERATORS = [
    *[f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")],
    *[f"__{name}__" for name in "eq ne lt le gt ge neg pos abs invert".split()],
]
_POINTWISE = frozenset(
    POINTWISE_OPERATORS
    + "abs acos add asin atan atan2 bfloat16 bool ceil clamp clamp_max clamp_min clip cos cosh cpu "
    "cuda detach digamma div double elu eq erf erfc erfinv exp expm1 float floor ge gelu gt half "
    "int isclose isfinite isinf isnan le leaky_relu lgamma log log10 log1p log2 log_sigmoid "
    "logaddexp logical_and logical_not logical_or logit long lt maximum minimum mul ne neg "
    "ones_like pin_memory pow reciprocal relu round rsqrt sigmoid sign silu sin sinh softplus "
    "sqrt square sub tan tanh xlogy zeros_like".split()
)
# What would have to give one Python value, or one graph, for all elements.
UNPLATED = frozenset(
    "__array__ __bool__ __complex__ __contains__ __float__ __index__ __int__ allclose backward "
    "data_ptr equal is_nonzero item numpy register_hook retain_grad tolist untyped_storage".split()
)
# Their vmap rules let a 0-D operand widen the result's dtype.
_PROMOTING = frozenset("addcdiv addcmul clamp clip where".split())
# The keyword that makes each write to its running statistics.
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


def lifted_call(fn: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs:
        if kwargs.get("inplace"):
            kwargs = {**kwargs, "inplace": False}  # as in nn.ReLU, which returns its result too
        if kwargs.get("out") is not None:
            refuse_write(f"{name}(out=...)")
    if name in _POINTWISE:
        result = pointwise(fn, args, kwargs)
    elif name in FAST_PATHS:
        result = FAST_PATHS[name](fn, args, kwargs)
    elif name in REDUCTIONS or name in SCANS:
        result = call_with_dim(fn, name, args, kwargs)
    else:
        result = None
        _check_liftable(name, args, kwargs)
    if result is not None:
        return result
    leaves, call = flatten_call(fn, args, kwargs)
    mapped = plates_to_map(leaves, None)
    if name in _PROMOTING:
        leaves = _weaken_scalars(leaves)
    try:
        randomness = "error" if name == "__getitem__" else "different"
        with batchable() if name in MENDED else contextlib.nullcontext():
            return map_leaves(call, leaves, mapped, randomness, whole=True)
    except (RuntimeError, IndexError) as error:
        # A loop runs what vmap cannot, and raises a true error as one element would. But it
        # would also repeat a write to a plain tensor.
        writes = any([text in str(error) for text in ("inplace", "in-place", "in place")])
        empty = any([plate.size == 0 for plate in mapped.axes])
        if writes or empty or isinstance(error, torch.OutOfMemoryError):
            raise
    return loop_leaves(call, leaves, mapped)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else int(dtype.is_floating_point)


def _weaken_scalars(leaves: list[Any]) -> list[Any]:
    """Give each 0-D operand the dtype that torch would promote it to beside the others."""
    arrays = [x for x in leaves if isinstance(x, (Tensor, Plated))]
    strong = [x.dtype for x in arrays if x.ndim and x.dtype != torch.bool]
    if not strong:
        return leaves
    dtype = functools.reduce(torch.promote_types, strong)

    def is_weak(x: Any) -> bool:
        if not isinstance(x, (Tensor, Plated)) or x.ndim or x.dtype in (dtype, torch.bool):
            return False
        return _category(x.dtype) <= _category(dtype)

    return [x.to(dtype) if is_weak(x) else x for x in leaves]


def _check_liftable(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if name in UNPLATED:
        frame = plates_to_map(flatten_call(print, args, kwargs)[0], None)
        raise PlateError(
            f"{name.strip('_')}() needs a plain tensor, but this value has the plates {frame}. "
            "Reduce them, as in x.sum('data'), or take them off with tt.untag(x). To branch on "
            "each element, use torch.where or tt.loop."
        )
    if is_write(name):
        refuse_write(name)
    if name in _NORMS and kwargs.get(_NORMS[name]):
        mean = args[1] if len(args) > 1 else kwargs.get("running_mean")
        if mean is not None:
            raise PlateError(
                f"{name} would write each element's statistics to the same running statistics. "
                "Call .eval(), pass track_running_stats=False, or treat the plates as its batch "
                "with tt.make_left_broadcastable(module)."
            )
    if any([names_plates(kwargs.get(key)) for key in DIM_KEYWORDS]):
        raise PlateError(
            f"The dim of {name} cannot name a plate: only reductions, softmax, sorts and "
            "cumulative functions take names. Turn the plate into an axis with tt.untag first."
        )


def torch_function(cls: type, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if fn is _compat.all_true:  # how torch.distributions validates
        return fn(data_and_axes(args[0])[0])
    name = _compat.name_of(fn)
    if name == "broadcast_tensors":
        args = _adopt_numbers(args, made_by_torch=called_from(CONVERT_NUMBERS))
    if not is_compiling():
        return lifted_call(fn, name, args, kwargs or {})
    fn, args = in_written_order(fn, args)
    if is_write(name) and isinstance(args[0], Tensor) and traced_assignment() in ARITHMETIC:
        return getattr(args[1], f"__r{traced_assignment()}__")(args[0])
    with _compat.export_resumed():
        return lifted_call(fn, name, args, kwargs or {})


def _adopt_numbers(args: Any, made_by_torch: bool) -> list[Any]:
    """Mend `Normal(plated, 1.0)`: torch finds no tensor there to make the number like."""
    like = data_and_axes(next(arg for arg in args if isinstance(arg, Plated)))[0]

    def adopt(number: Tensor) -> Tensor:
        if number.dtype == like.dtype and number.device == like.device:
            return number
        cast = number.dtype == torch.get_default_dtype() != like.dtype and made_by_torch
        return number.to(like.device, like.dtype if cast and like.dtype.is_floating_point else None)

    return [adopt(x) if isinstance(x, Tensor) and not x.ndim else x for x in args]
