"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from typing import Any

import torch
from torch.compiler import is_compiling

from treetensor._compat.list_kernels import add_adam_step, has_adam_kernel
from treetensor._errors import StructureError
from treetensor._plates.core.plated import is_plated
from treetensor._tree.describe import describe
from treetensor._tree.lifted_values import raw_of
from treetensor._tree.walk import tree_leaves
from treetensor.optim._groups import (
    LeafGroup,
    at_step,
    is_zero,
    multiply_plain,
    safe_sqrt,
    step_groups,
    sweep_of,
)
from treetensor.optim._leaves import ParamLeaves, check_counts
from treetensor.optim._members import common_counts, stack_members
from treetensor.optim._optimizer import Optimizer, check_state, register_optimizer
from treetensor.optim._rates import Rate, Scalar, checked_rate, checked_scalar

_STATE_KEYS = ("count", "leaf_counts", "exp_avg", "exp_avg_sq")


class Adam(Optimizer):
    """What `adam` and `adamw` return.

    A leaf with no gradient skips a step, so each has its own count for the bias correction. These
    are one vector, in the order of the leaves of `exp_avg`, which is quicker than a tree of them.
    """

    def __init__(self, lr: Rate, betas: Any, eps: Scalar, weight_decay: Rate) -> None:
        if not (isinstance(betas, (tuple, list)) and len(betas) == 2):
            raise ValueError(f"betas is {describe(betas)}. Give a pair, such as (0.9, 0.999).")
        self._keep(
            lr=checked_rate(lr, "lr"),
            beta1=checked_scalar(betas[0], "betas[0]", limit=1),
            beta2=checked_scalar(betas[1], "betas[1]", limit=1),
            eps=checked_scalar(eps, "eps"),
            weight_decay=checked_rate(weight_decay, "weight_decay"),
        )

    def init(self, params: Any) -> Any:
        leaves = ParamLeaves(params)
        count = leaves.zero_counts()
        sweep = sweep_of(at_step(self._settings, count, leaves))
        counts = leaves.zero_counts(len(leaves.positions))
        return dict(zip(_STATE_KEYS, (count, counts, leaves.zeros(sweep), leaves.zeros(sweep))))

    def update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        check_state(state, _STATE_KEYS, self)
        leaves = ParamLeaves(params)
        gradients = leaves.read_gradients(grads)
        moments = [leaves.read(state[key], "state") for key in _STATE_KEYS[2:]]
        count = check_counts(state, "count", ())
        counts = _counts_in_order(state, moments[0], leaves.uniform)
        moves = [gradients[number] is not None for number in leaves.numbers]
        counts = counts + (1 if all(moves) else torch.tensor(moves, device=counts.device))
        ranks = leaves.per_tensor(list(range(len(moves))))  # where each tensor has its count

        def step(group: LeafGroup) -> list[list[Any]]:
            whole = len(group.positions) == len(moves)
            own = counts if whole else counts[[ranks[i] for i in group.positions]]
            own = own if own.device == group.device else own.to(group.device)
            return _step_by_kernel(group, own) or _step(group, own)

        settings = at_step(self._settings, count, leaves)
        updates, *moments = step_groups(step, leaves, gradients, moments, settings)
        return updates, dict(zip(_STATE_KEYS, (count + 1, counts, *moments)))


def _counts_in_order(state: dict[str, Any], means: list[Any], uniform: bool) -> Any:
    """The count of each of `means`. The parameters may list their keys in another order."""
    counts = check_counts(state, "leaf_counts", (len(means),))
    held = tree_leaves(state["exp_avg"], None if uniform else is_plated)
    if len(held) > len(means):
        raise StructureError(
            f"The state at path ('exp_avg',) has {len(held)} leaves, but {len(means)} parameters "
            "are trained. Pass the state that init made for these parameters."
        )
    if all([x is y for x, y in zip(held, means)]):
        return counts
    ranks = {x: rank for rank, x in enumerate(held)}
    return counts[[ranks[x] for x in means]]


def _step_by_kernel(group: LeafGroup, counts: Any) -> list[list[Any]] | None:
    """The step by torch's fused kernel, or None if that cannot take this group."""
    settings = group.settings
    if is_compiling() or not has_adam_kernel(raw_of(group.grads[0])):
        return None
    if not all([type(settings[name]) is float for name in ("beta1", "beta2", "eps")]):
        return None
    lr, decay = settings["lr"], settings["weight_decay"]
    # The kernel takes numbers. Any other rate is applied to its result.
    kernel_lr = lr if type(lr) is float else 1.0
    shrink = -kernel_lr * decay if type(decay) is float else 0.0
    columns = [group.grads, *group.moments, *([group.widened(group.params)] if shrink else [])]
    values = [x for column in columns for x in column]
    size, restore = len(group.grads), None
    if not group.fused:
        stacked = stack_members(values, group.moments[0])
        if stacked is None:
            return None
        values, restore = stacked
    counts = common_counts(counts)
    if counts is None:
        return None
    values = [x.contiguous() for x in values]
    grads, moments, params = values[:size], values[size : 3 * size], values[3 * size :]
    # The kernel writes in place. One product for all moments is quicker than a clone of each.
    moments = multiply_plain(moments, 1.0)
    updates = multiply_plain(params, shrink) if shrink else list(map(torch.zeros_like, grads))
    results = [updates, moments[:size], moments[size:]]
    betas = settings["beta1"], settings["beta2"]
    add_adam_step(updates, grads, results[1], results[2], counts, kernel_lr, betas, settings["eps"])
    if restore is not None:
        results = [list(map(restore, column)) for column in results]
    if type(decay) is not float:
        results[0] = group.add(results[0], group.widened(group.params), -kernel_lr * decay)
    if type(lr) is not float:
        results[0] = group.scale(results[0], lr)
    return results


def _step(group: LeafGroup, counts: Any) -> list[list[Any]]:
    """The step from operations that can be mapped, differentiated and compiled."""
    settings = group.settings
    lr, decay = group.factor(settings["lr"]), settings["weight_decay"]
    beta1, beta2, eps = [_on(settings[name], group.device) for name in ("beta1", "beta2", "eps")]
    # 1 - 0.999 ** count has few right digits in float32, which is the widest dtype of MPS.
    counts = counts.to(torch.float32 if group.device.type == "mps" else torch.float64)
    root = (1 - beta2**counts).sqrt()
    # The update is mean / (sqrt(square) + floor) * gain. Both bias corrections are folded into each
    # leaf's floor and gain, which saves passes over its entries.
    floors, gains = group.factor(eps * root), group.factor(root / (beta1**counts - 1))
    per_entry = not isinstance(lr, float) and lr.ndim > 0
    gains = gains if per_entry else gains * lr
    shrink = None if is_zero(decay) else -lr * group.factor(decay)
    weight1, weight2, beta2 = [group.factor(x) for x in (1 - beta1, 1 - beta2, beta2)]
    results: list[list[Any]] = [[], [], []]
    columns = group.params, group.grads, *group.moments, floors.unbind(), gains.unbind()
    for param, grad, mean, square, floor, gain in zip(*columns):
        if group.dtype.is_complex:  # as in torch, each part has its own second moment
            grad, mean, square = [
                torch.view_as_real(x.resolve_conj()) for x in (grad, mean, square)
            ]
        mean = torch.lerp(mean, grad, weight1)
        square = _add_scaled(square * beta2, grad * grad, weight2)
        update = mean / (safe_sqrt(square) + floor) * gain
        if group.dtype.is_complex:
            update, mean, square = [torch.complex(*x.unbind(-1)) for x in (update, mean, square)]
        if per_entry:
            update = update * lr
        if shrink is not None:
            update = _add_scaled(update, group.widened([param])[0], shrink)
        for result, value in zip(results, (update, mean, square)):
            result.append(value)
    return results


def _on(setting: Any, device: torch.device) -> Any:
    return setting if isinstance(setting, float) else setting.to(device)


def _add_scaled(value: Any, other: Any, factor: Any) -> Any:
    if isinstance(factor, float):
        return torch.add(value, other, alpha=factor)
    return value + other * factor


def adam(lr: Rate, betas: tuple[Scalar, Scalar] = (0.9, 0.999), eps: Scalar = 1e-8) -> Optimizer:
    """Make an optimizer that takes the steps of `torch.optim.Adam`.

    Args:
        lr: The learning rate: a number, a tensor, a `Plated`, a prefix of the parameters that holds
            these, or a function from the step count (an int64 tensor, from 0) to any of them.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: What is added to the denominator.

    Returns:
        An `Optimizer`. Its state is a dict of `count`, `leaf_counts`, `exp_avg` and `exp_avg_sq`.

    Raises:
        ValueError: If a setting is negative or not finite, or `betas` is no pair of values below 1.
        TypeError: If a setting is a bool or no number.
        StructureError: From `init` and `update`, if the gradients, the state or a prefix do not
            match the parameters.

    >>> from treetensor import optim
    >>> opt = optim.adam(tt.tag(torch.tensor([0.1, 0.01]), "rate"))
    >>> params = {"w": torch.ones(3)}
    >>> updates, state = opt.update({"w": torch.ones(3)}, opt.init(params), params)
    >>> updates
    {'w': Plated(float32[3], plates={'rate': 2})}
    """
    return Adam(lr, betas, eps, 0.0)


def adamw(
    lr: Rate,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.01,
) -> Optimizer:
    """Make an optimizer that takes the steps of `torch.optim.AdamW`.

    Args:
        lr: The learning rate: a number, a tensor, a `Plated`, a prefix of the parameters that holds
            these, or a function from the step count (an int64 tensor, from 0) to any of them.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: What is added to the denominator.
        weight_decay: Each step also takes `lr * weight_decay` times a parameter off it. It may have
            any form of `lr`.

    Returns:
        An `Optimizer`, with the state of `adam`.

    Raises:
        ValueError: If a setting is negative or not finite, or `betas` is no pair of values below 1.
        TypeError: If a setting is a bool or no number.
        StructureError: From `init` and `update`, if the gradients, the state or a prefix do not
            match the parameters.

    >>> from treetensor import optim
    >>> opt = optim.adamw(0.1, weight_decay={"w": 0.5, "b": 0.0})
    >>> params = {"w": torch.ones(1), "b": torch.ones(1)}
    >>> opt.update(params, opt.init(params), params)[0]
    {'w': tensor([-0.1500]), 'b': tensor([-0.1000])}
    """
    return Adam(lr, betas, eps, weight_decay)


register_optimizer(Adam)
