"""Stochastic gradient descent, with momentum and weight decay."""

from typing import Any

from treetensor._tree.describe import describe
from treetensor.optim._groups import LeafGroup, at_step, is_zero, step_groups, sweep_of
from treetensor.optim._leaves import ParamLeaves, check_counts
from treetensor.optim._optimizer import Optimizer, check_state, register_optimizer
from treetensor.optim._rates import Rate, Scalar, checked_rate, checked_scalar


class SGD(Optimizer):
    """What `sgd` returns."""

    def __init__(self, lr: Rate, momentum: Scalar, nesterov: bool, weight_decay: Rate) -> None:
        self._keep(lr=lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)

    def init(self, params: Any) -> Any:
        leaves = ParamLeaves(params)
        count = leaves.zero_counts()
        sweep = sweep_of(at_step(self._settings, count, leaves))
        if is_zero(self._settings["momentum"]):
            return {"count": count}
        return {"count": count, "momentum_buffer": leaves.zeros(sweep)}

    def update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        keys = () if is_zero(self._settings["momentum"]) else ("momentum_buffer",)
        check_state(state, ("count", *keys), self)
        leaves, count = ParamLeaves(params), check_counts(state, "count", ())
        gradients = leaves.read_gradients(grads)
        buffers = [leaves.read(state[key], "state") for key in keys]
        settings = at_step(self._settings, count, leaves)
        updates, *buffers = step_groups(_step, leaves, gradients, buffers, settings)
        return updates, {"count": count + 1, **dict(zip(keys, buffers))}


def _step(group: LeafGroup) -> list[list[Any]]:
    settings, direction, moments = group.settings, group.grads, []
    if not is_zero(settings["weight_decay"]):
        direction = group.add(direction, group.widened(group.params), settings["weight_decay"])
    if group.moments:
        momentum = settings["momentum"]
        buffers = group.add(group.scale(group.moments[0], momentum), direction)
        direction = group.add(direction, buffers, momentum) if settings["nesterov"] else buffers
        moments = [buffers]
    return [group.scale(direction, -settings["lr"]), *moments]


def sgd(
    lr: Rate, momentum: Scalar = 0.0, nesterov: bool = False, weight_decay: Rate = 0.0
) -> Optimizer:
    """Make an optimizer that takes the steps of `torch.optim.SGD`.

    Args:
        lr: The learning rate: a number, a tensor, a `Plated`, a prefix of the parameters that holds
            these, or a function from the step count (an int64 tensor, from 0) to any of them.
        momentum: The share of the last direction that is kept.
        nesterov: Whether to use Nesterov's momentum.
        weight_decay: The multiple of a parameter that is added to its gradient. It may have any
            form of `lr`.

    Returns:
        An `Optimizer`. Its state is a dict of `count` and, with momentum, `momentum_buffer`.

    Raises:
        ValueError: If a setting is negative or not finite, or `nesterov` has no momentum.
        TypeError: If a rate is a bool or no number.
        StructureError: From `init` and `update`, if the gradients, the state or a prefix do not
            match the parameters.

    >>> from treetensor import optim
    >>> opt = optim.sgd({"w": 0.5, "b": 0.25})
    >>> params = {"w": torch.ones(1), "b": torch.ones(1)}
    >>> updates, state = opt.update(params, opt.init(params), params)
    >>> tt.apply_updates(params, updates)
    {'w': tensor([0.5000]), 'b': tensor([0.7500])}
    """
    momentum = checked_scalar(momentum, "momentum")
    if not isinstance(nesterov, bool):
        raise TypeError(
            f"nesterov is {describe(nesterov)}. Give True or False, and pass weight_decay by name."
        )
    if nesterov and is_zero(momentum):
        raise ValueError("nesterov=True needs a momentum. Give one above 0, such as 0.9.")
    return SGD(
        checked_rate(lr, "lr"), momentum, nesterov, checked_rate(weight_decay, "weight_decay")
    )


register_optimizer(SGD)
