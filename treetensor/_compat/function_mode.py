"""Make torch's own code work under vmap, by rewriting the few calls that cannot be batched.

torch's samplers fill an unmapped buffer in place, its densities write through boolean masks, and
its checks branch on values. A `TorchFunctionMode` sees those calls without replacing anything in
torch, and lasts only as long as the transform that opened it. It also applies `vmap_rules`,
`shared_operands`, `vmap_autocast` and `recurrent`.

A rewrite gives what the call would give for each element, whoever makes it. The exceptions change
a call's meaning, and so serve only the functions of torch that `callers` lists.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from treetensor._compat import callers, levels, samplers
from treetensor._compat.callers import called_from
from treetensor._compat.fast_paths import current_function_mode
from treetensor._compat.names import RANDOM_CALLS, all_true, is_write
from treetensor._compat.nested_vmap import beneath_vmaps
from treetensor._compat.recurrent import RECURRENT
from treetensor._compat.scalar_operands import device_for_scalars
from treetensor._compat.shared_operands import SHARING_RULES, broadcast_cross_entropy
from treetensor._compat.traced_dropout import allow_dynamic_dropout
from treetensor._compat.vmap_autocast import (
    AUTOCAST_FUNCTIONS,
    any_autocast,
    call_with_casts,
    replace_tensors,
    tensors_in,
)
from treetensor._compat.vmap_rules import RULES, apply_rule, apply_sharing_rule, mapped_like

_NOTHING = contextlib.nullcontext()
_UNFLATTEN = Tensor.unflatten
_ALLOCATORS = {torch.empty, Tensor.new, Tensor.new_empty, Tensor.clone}


def batchable(over_outcomes: bool = False) -> contextlib.AbstractContextManager[Any]:
    """A context in which the code of torch.distributions can be mapped by vmap.

    `over_outcomes` says that the map runs over the outcomes of a draw.
    """
    if is_compiling():
        allow_dynamic_dropout()
    elif not over_outcomes and type(current_function_mode()) is _Batchable:
        return _NOTHING
    return _Batchable(over_outcomes)


def maps_outcomes() -> bool:
    """Whether the code runs inside `batchable(over_outcomes=True)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any([type(x) is _Batchable and x.over_outcomes for x in modes])


def is_batchable() -> bool:
    """Whether the code runs inside `batchable()`."""
    return any(type(x) is _Batchable for x in torch.overrides._get_current_function_mode_stack())


class _Batchable(TorchFunctionMode):
    # The buffers and copies made in this mode, by id: a weak reference, and the level then.
    _made: Any = None

    def __init__(self, over_outcomes: bool) -> None:
        self.over_outcomes = over_outcomes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._made and args and id(args[0]) in self._made:
            self._prepare_write(getattr(func, "__name__", ""), args)
        if func is _UNFLATTEN:  # under a mode, the compiler cannot trace its call to super()
            func = torch.unflatten
        try:
            if func not in _SPECIAL:
                return func(*args, **kwargs) if kwargs else func(*args)
            if func in _ALLOCATORS:
                return self._allocate(func, args, kwargs or {})
            if func in AUTOCAST_FUNCTIONS:
                return _call(func, args, kwargs or {})
            # No helper may stand between this method and a rewrite that asks who called.
            result = _REWRITES[func](func, args, kwargs or {})
            return func(*args, **(kwargs or {})) if result is NotImplemented else result
        except RuntimeError:
            moved = _with_scalars_moved(func, args, kwargs or {})
            if moved is None:
                raise
        return _call(func, *moved)

    def _allocate(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.new and len(args) == 2 and isinstance(args[1], torch.Size):
            func = Tensor.new_empty  # Tensor.new would drop the mapped axes
        tensor = func(*args, **kwargs)  # an outer mode records it first
        if not is_compiling():
            if self._made is None:  # nested modes share one record, as a swap allows no other
                outer = torch.overrides._get_current_function_mode_stack()
                self._made = next((x._made for x in outer if type(x) is _Batchable), {})
            self._made[id(tensor)] = weakref.ref(tensor), levels.current_level()
        elif func in (torch.empty, Tensor.new_empty) and levels.draws_differ():
            # Compiled code cannot swap a tensor later, so there a buffer gets its axes at once.
            return _no_noise(tensor).new_empty(tensor.shape, dtype=tensor.dtype)
        return tensor

    def _prepare_write(self, name: str, args: Any) -> None:
        """Give a new tensor the mapped axes of what is written to it. vmap would raise instead.

        Swapping its contents is safe only while no view of it exists and its level is running.
        """
        if not is_write(name) or self._made[id(args[0])][0]() is not args[0]:
            return
        target, *sources = [arg for arg in args if isinstance(arg, Tensor)]
        if name in RANDOM_CALLS and levels.draws_differ():
            sources.append(_no_noise(target))
        sources = [source for source in sources if levels.is_mapped(source)]
        level = self._made[id(target)][1]
        if sources and level == levels.current_level() and not levels.shares_memory(target):
            wider = mapped_like(target, *sources)
            if levels.physical(wider).ndim > levels.physical(target).ndim:
                del self._made[id(target)]  # torch swaps no tensor that has a weak reference
                torch.utils.swap_tensors(target, wider)
                self._made[id(target)] = weakref.ref(target), level


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if func in AUTOCAST_FUNCTIONS and any_autocast():
        return call_with_casts(_call_rewritten, func, args, kwargs)
    return _call_rewritten(func, args, kwargs)


def _call_rewritten(func: Any, args: Any, kwargs: Any) -> Any:
    result = _REWRITES[func](func, args, kwargs) if func in _REWRITES else NotImplemented
    return func(*args, **kwargs) if result is NotImplemented else result


def _with_scalars_moved(func: Any, args: Any, kwargs: Any) -> Any:
    """The arguments of a call, with mapped 0-D CPU tensors on the others' device. Or None."""
    name = getattr(func, "__name__", "")
    tensors = [x for x in tensors_in([*args, *kwargs.values()]) if isinstance(x, Tensor)]
    device = device_for_scalars(name, tensors)
    if device is None or kwargs.get("out") is not None or (is_write(name) and tensors[0].is_cpu):
        return None
    return replace_tensors(
        lambda x: x.to(device) if x.is_cpu and not x.ndim and levels.is_mapped(x) else x,
        args,
        kwargs,
    )


def _no_noise(like: Tensor) -> Tensor:
    """A draw of no numbers. It has the axes along which draws differ, and uses no randomness."""
    return torch.rand(0, device=like.device)


def _is_mapped_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and levels.is_mapped(index)


def _read_masked(func: Any, args: Any, kwargs: Any) -> Any:
    """A mapped mask would give each element its own shape, so all entries are kept."""
    keep_all = _is_mapped_mask(args[1]) and called_from(callers.READ_THROUGH_MASK)
    return args[0] if keep_all else NotImplemented


def _write_masked(func: Any, args: Any, kwargs: Any) -> Any:
    """vmap cannot write through a mapped mask, but it can fill or choose by one."""
    target, mask, value = args
    if not _is_mapped_mask(mask) or mask.shape != target.shape[: mask.ndim]:
        return NotImplemented
    mask = mask.reshape(mask.shape + (1,) * (target.ndim - mask.ndim))
    if isinstance(value, (int, float)):
        target.masked_fill_(mask, value)
    elif called_from(callers.READ_THROUGH_MASK):
        target.copy_(torch.where(mask, value, target))
    else:
        return NotImplemented
    return None


def _reduce(func: Any, args: Any, kwargs: Any) -> Any:
    """Where torch goes on to branch on the result, reduce over the mapped axes too."""
    if len(args) > 1 or kwargs:
        return apply_rule(func, args, kwargs) if func in RULES else NotImplemented
    if called_from(callers.REDRAW_SINGULAR):
        return False
    if (
        func is Tensor.all
        and called_from(callers.DETECT_CAUSAL_MASK)
        and isinstance(args[0], Tensor)
    ):
        return False if levels.is_mapped(args[0]) else NotImplemented
    over_all = called_from(callers.BRANCH_ON_VALUES) and levels.is_mapped(args[0])
    return func(levels.physical(args[0])) if over_all else NotImplemented


def _truth_value(func: Any, args: Any, kwargs: Any) -> Any:
    """An attention mask that differs between elements is kept, even if it masks nothing."""
    keep = levels.is_mapped(args[0]) and called_from(callers.DROP_FULL_MASK)
    return False if keep else NotImplemented


def _clamp(func: Any, args: Any, kwargs: Any) -> Any:
    """`clamp_` has no batching rule, so vmap would loop and warn."""
    if len(args) > 1 or list(kwargs) != ["min"]:
        return NotImplemented
    return args[0].clamp_min_(kwargs["min"])


def _normalize(func: Any, args: Any, kwargs: Any) -> Any:
    """Spectral norm calls this with `out=`, which vmap does not take."""
    out = kwargs.get("out")
    if type(out) is not Tensor or not levels.is_mapped(out):
        return NotImplemented
    return out.copy_(func(*args, **{**kwargs, "out": None}))


def _isclose(func: Any, args: Any, kwargs: Any) -> Any:
    """`isclose` has no batching rule either."""
    if [type(arg) for arg in args] != [Tensor, Tensor] or set(kwargs) - {"atol"}:
        return NotImplemented
    (a, b), atol = args, kwargs.get("atol", 1e-8)
    if is_compiling() or a.dtype != b.dtype or not a.is_floating_point() or atol < 0:
        return NotImplemented
    distance = (a - b).abs()
    return (a == b) | (distance.isfinite() & (distance <= atol + (1e-5 * b).abs()))


def _one_hot(func: Any, args: Any, kwargs: Any) -> Any:
    """Under vmap of grad, `one_hot` raises when it reads its indices to check their range."""
    count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    if is_compiling() or not args or type(args[0]) is not Tensor or args[0].dtype != torch.int64:
        return NotImplemented
    if type(count) is not int or count < 1 or not levels.is_mapped(args[0]):
        return NotImplemented
    hot = args[0][..., None] == torch.arange(count, device=args[0].device)
    if hot.is_cpu and not all_true(hot.any(-1)):  # elsewhere, reading it would stall the device
        raise RuntimeError(f"one_hot needs class values from 0 to {count - 1}.")
    return hot.long()


def _binomial(func: Any, args: Any, kwargs: Any) -> Any:
    """The batching rule of `binomial` sizes the result by the count alone."""
    if len(args) != 2 or kwargs:
        return NotImplemented
    return func(args[0] + torch.zeros_like(args[1]), args[1])


def _gamma(func: Any, args: Any, kwargs: Any) -> Any:
    """The derivative of a gamma draw has no batching rule, so vmap would loop."""
    if is_compiling() or len(args) != 1 or not args[0].requires_grad:
        return NotImplemented
    return samplers.gamma(args[0], **kwargs)


def _cross_entropy(func: Any, args: Any, kwargs: Any) -> Any:
    """vmap would split this kernel of `Bernoulli.log_prob` into a dozen, at four times the cost."""
    others = [value for key, value in kwargs.items() if key != "reduction"]
    if kwargs.get("reduction") != "none" or any([x is not None for x in others]):
        return NotImplemented
    if [type(arg) for arg in args] != [Tensor, Tensor] or args[0].shape != args[1].shape:
        return NotImplemented
    if is_compiling():
        return (1 - args[1]) * args[0] + F.softplus(-args[0], threshold=40)
    return beneath_vmaps(functools.partial(broadcast_cross_entropy, func), *args)


def _linear_cross_entropy(func: Any, args: Any, kwargs: Any) -> Any:
    """In chunks, its sum and mean have no gradient, as a mapped tensor denies `requires_grad`.

    The loss of each row has one. Without chunks, its two steps need the rules of this mode.
    """
    tensors = tensors_in([*args, *kwargs.values()])
    if len(args) != 3 or not all([isinstance(x, Tensor) for x in tensors]):
        return NotImplemented
    (x, matrix, target), bias = args, kwargs.get("linear_bias")
    weight, reduction = kwargs.get("weight"), kwargs.get("reduction", "mean")
    ignored, smoothing = kwargs.get("ignore_index"), kwargs.get("label_smoothing", 0.0)
    if not any([levels.is_mapped(tensor) for tensor in tensors]):
        return NotImplemented
    is_valid = x.ndim == 2 or (x.ndim == 1 and matrix.ndim == 2)
    if not is_valid or matrix.ndim < 2 or (ignored is not None and target.is_floating_point()):
        return NotImplemented
    if bias is not None and bias.shape != matrix.shape[:-1]:
        return NotImplemented
    ignored = -100 if ignored is None else ignored
    can_chunk = matrix.ndim == 2 and not smoothing and target.dtype == torch.int64
    if kwargs.get("options") is None or not can_chunk:
        bias = None if bias is None else bias.flatten()
        logits = _call(F.linear, (x, matrix.flatten(0, -2), bias), {})
        logits = logits.reshape(*x.shape[:-1], *matrix.shape[:-1])
        options = {"weight": weight, "ignore_index": ignored, "label_smoothing": smoothing}
        return _call(F.cross_entropy, (logits, target), {**options, "reduction": reduction})
    if reduction not in ("mean", "sum"):
        return NotImplemented
    losses = func(*args, **{**kwargs, "reduction": "none"})
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "mean":
        counted = target != ignored
        weights = counted if weight is None else weight[(target * counted)[None]] * counted
        total = total / weights.sum(dtype=total.dtype)
    return total.to(losses.dtype)


def _left_aligned(func: Any, args: Any, kwargs: Any) -> Any:
    """`TransformerEncoder` asks this before it makes a nested tensor, which cannot be mapped."""
    is_mapped = any([isinstance(x, Tensor) and levels.is_mapped(x) for x in args])
    return False if is_mapped else NotImplemented


def _data(func: Any, args: Any, kwargs: Any) -> Any:
    """vmap refuses `.data`, which `Geometric` reads to word an error."""
    return NotImplemented if is_compiling() or not levels.is_mapped(args[0]) else args[0].detach()


def _format(func: Any, args: Any, kwargs: Any) -> Any:
    """Show the values of all elements, so that a failed validation can finish its message."""
    if is_compiling() or args[1] or not levels.is_mapped(args[0]):
        return NotImplemented
    with levels.without_transforms():
        return str(levels.physical(args[0]).detach())


_REWRITES: dict[Any, Callable[[Any, Any, Any], Any]] = {
    **dict.fromkeys(RULES, apply_rule),
    **dict.fromkeys(SHARING_RULES, apply_sharing_rule),
    **dict.fromkeys([Tensor.all, Tensor.any, Tensor.max, Tensor.min], _reduce),
    **RECURRENT,
    Tensor.__getitem__: _read_masked,
    Tensor.__setitem__: _write_masked,
    Tensor.__bool__: _truth_value,
    Tensor.clamp_: _clamp,
    F.normalize: _normalize,
    F.one_hot: _one_hot,
    torch.binomial: _binomial,
    torch._standard_gamma: _gamma,
    torch.isclose: _isclose,
    F.binary_cross_entropy_with_logits: _cross_entropy,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    Tensor.__format__: _format,
    torch._nested_tensor_from_mask_left_aligned: _left_aligned,
}
if hasattr(F, "linear_cross_entropy"):  # from torch 2.13
    _REWRITES[F.linear_cross_entropy] = _linear_cross_entropy
_SPECIAL = {*_REWRITES, *_ALLOCATORS, *AUTOCAST_FUNCTIONS}
# The functions that a lifted call must run under this mode.
MENDED = frozenset(
    [func.__name__ for func in (*RULES, *SHARING_RULES, *RECURRENT)]
    + ["__matmul__", "linear_cross_entropy", "_nested_tensor_from_mask_left_aligned"]
)
