"""Stochastic gradient descent, with momentum and weight decay."""

from typing import Any

from treetensor.optim._groups import LeafGroup
from treetensor.optim._leafwise import Formulas, Leafwise, add_decay, checked_rates, descend
from treetensor.optim._optimizer import Optimizer
from treetensor.optim._rates import Rate
from treetensor.optim._settings import Scalar, as_node, checked_flag, checked_scalar, is_zero


def _add_momentum(group: LeafGroup, directions: list[Any]) -> list[Any]:
    decay = group.settings["momentum"]
    if is_zero(decay):
        return directions
    buffers = group.add(group.scale(group.moments[0], decay), directions)
    group.moments = [buffers]
    return group.add(directions, buffers, decay) if group.settings["nesterov"] else buffers


@as_node
class Momentum(Leafwise):
    _formulas: Formulas = (_add_momentum,)

    def _moments(self) -> tuple[str, ...]:
        return () if is_zero(self._settings["momentum"]) else ("momentum_buffer",)


@as_node
class SGD(Momentum):
    _formulas = (add_decay, _add_momentum, descend)


def _checked(decay: Scalar, name: str, nesterov: bool) -> dict[str, Any]:
    decay = checked_scalar(decay, name)
    if checked_flag(nesterov, "nesterov") and is_zero(decay):
        raise ValueError("nesterov=True needs a momentum. Give one above 0, such as 0.9.")
    return {"momentum": decay, "nesterov": nesterov}


def momentum(decay: Scalar, nesterov: bool = False) -> Optimizer:
    """Make the part of a `chain` that adds a share of the last direction to the gradient.

    Args:
        decay: That share.
        nesterov: Whether to use Nesterov's momentum.

    Returns:
        An `Optimizer` to put before `scale_by_lr`, with the state of `sgd`.

    >>> part, ones = tt.optim.momentum(0.5), [torch.ones(1)]
    >>> _, state = part.update(ones, part.init(ones), ones)
    >>> part.update(ones, state, ones)[0]
    [tensor([1.5000])]
    """
    return Momentum(**_checked(decay, "decay", nesterov))


def sgd(
    lr: Rate, momentum: Scalar = 0.0, nesterov: bool = False, weight_decay: Rate = 0.0
) -> Optimizer:
    """Make an optimizer that takes the steps of `torch.optim.SGD`.

    Args:
        lr: The learning rate, in any form that `scale_by_lr` takes.
        momentum: The share of the last direction that is kept.
        nesterov: Whether to use Nesterov's momentum, which needs `momentum`.
        weight_decay: The multiple of a parameter to add to its gradient, in any form of `lr`.

    Returns:
        An `Optimizer`. Its state is a dict of `count` and, with momentum, `momentum_buffer`.

    >>> opt = tt.optim.sgd({"w": 0.5, "b": 0.25})
    >>> params = {"w": torch.ones(1), "b": torch.ones(1)}
    >>> updates, state = opt.update(params, opt.init(params), params)
    >>> tt.apply_updates(params, updates)
    {'w': tensor([0.5000]), 'b': tensor([0.7500])}
    """
    rates, rest = checked_rates(lr, weight_decay), _checked(momentum, "momentum", nesterov)
    return SGD(lr=rates["lr"], **rest, weight_decay=rates["weight_decay"])
