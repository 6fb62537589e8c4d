"""Call any torch function on each element of its plated arguments.

A pointwise function is called once on tensors aligned by broadcasting, which is exact and several
times cheaper than vmap. A function with a `dim` is called on the raw tensor. The rest are mapped.
"""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _torch
from treetensor._distributions.sampling import batchable
from treetensor._errors import PlateError
from treetensor._plates.dims import DIM_KEYWORDS, REDUCTIONS, SCANS, call_with_dim, names_plates
from treetensor._plates.frame import EMPTY
from treetensor._plates.looping import loop_leaves
from treetensor._plates.mapping import bind, choose, map_leaves
from treetensor._plates.plated import Names, Plated, align, parts, union

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
POINTWISE_OPERATORS = [
    *[f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")],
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
_NUMBERS = (int, float, bool)
# Their vmap rules let a 0-D operand widen the result's dtype.
_PROMOTING = frozenset("addcdiv addcmul clamp clip where".split())
# Theirs fail unless the input and the target are mapped alike, which `batchable` sees to.
_LOSSES = frozenset("huber_loss mse_loss smooth_l1_loss".split())
# The keyword that makes each write to its running statistics.
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


class _WriteError(PlateError, TypeError):
    """torch answers a TypeError in `tensor += plated` with NotImplemented, so Python rebinds."""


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


def lifted_call(fn: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs:
        if kwargs.get("inplace"):
            kwargs = {**kwargs, "inplace": False}  # as in nn.ReLU, which returns its result too
        if kwargs.get("out") is not None:
            refuse_write(f"{name}(out=...)")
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
    if name in _PROMOTING:
        leaves = _weaken_scalars(leaves)
    try:
        randomness = "error" if name == "__getitem__" else "different"
        with batchable() if name in _LOSSES else contextlib.nullcontext():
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
        frame = choose(bind(print, args, kwargs)[0], None)
        raise PlateError(
            f"{name.strip('_')}() needs a plain tensor, but this value has the plates {frame}. "
            "Reduce them, as in x.sum('data'), or take them off with tt.untag(x). To branch on "
            "each element, use torch.where or tt.loop."
        )
    if name == "__setitem__" or name.startswith("__i") or (name[-1] == "_" and name[-2:] != "__"):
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


def refuse_write(name: str) -> NoReturn:
    raise _WriteError(
        f"{name} writes in place, which cannot be done to or from a value with plates. Use the "
        "form that returns a new value, such as x = x + y or torch.where(mask, y, x)."
    )


@_torch.run_while_tracing
def _name(fn: Any) -> str:
    return str(fn.__name__)


@_torch.run_while_tracing
def _traced_assignment() -> str:  # to _torch
    """The compiler hands `tensor += x` over as `tensor.add_(x)`. Then this is "add"."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_handle_insert_op_in_graph":
            name = frame.f_locals["self"].fn.__name__
            return name[1:] if name[0] == "i" and "tmp" not in frame.f_locals else ""
    return ""


def torch_function(cls: type, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if fn is _torch.all_true:  # how torch.distributions validates
        return fn(parts(args[0])[0])
    name = _name(fn)
    fn, args = _torch.in_written_order(fn, args)
    if is_compiling() and _traced_assignment() in _ARITHMETIC and isinstance(args[0], Tensor):
        return getattr(args[1], f"__r{_traced_assignment()}__")(args[0])
    if name == "broadcast_tensors":
        args = _adopt_numbers(args)
    return lifted_call(fn, name, args, kwargs or {})


def _adopt_numbers(args: Any) -> list[Any]:
    """Mend `Normal(plated, 1.0)`: torch finds no tensor there to make the number like."""
    like = next(arg for arg in args if isinstance(arg, Plated))
    callers = () if is_compiling() else itertools.islice(traceback.walk_stack(None), 8)
    cast = any([frame.f_code.co_name == "broadcast_all" for frame, _ in callers])

    def adopt(number: Tensor) -> Tensor:
        default = number.dtype == torch.get_default_dtype() and like.dtype.is_floating_point
        return number.to(like.device, like.dtype if cast and default else number.dtype)

    return [adopt(x) if isinstance(x, Tensor) and not x.ndim else x for x in args]
