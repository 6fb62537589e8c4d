"""Lion (Chen et al., 2023)."""

from typing import Any

from treetensor.optim._groups import LeafGroup
from treetensor.optim._leafwise import Leafwise, add_decay, checked_rates, descend
from treetensor.optim._optimizer import Optimizer
from treetensor.optim._rates import Rate
from treetensor.optim._settings import Scalar, as_node, checked_betas


def _take_sign(group: LeafGroup, grads: list[Any]) -> list[Any]:
    mixed = group.average(group.moments[0], grads, group.settings["beta1"])
    group.moments = [group.average(group.moments[0], grads, group.settings["beta2"])]
    # torch's sign of NaN is 0, which would stop a leaf for ever in silence. 0 * NaN shows.
    return group.add([x.sgn() for x in mixed], mixed, 0.0)


@as_node
class Lion(Leafwise):
    _formulas = (_take_sign, add_decay, descend)

    def _moments(self) -> tuple[str, ...]:
        return ("exp_avg",)


def lion(
    lr: Rate, betas: tuple[Scalar, Scalar] = (0.9, 0.99), weight_decay: Rate = 1e-3
) -> Optimizer:
    """Make an optimizer that takes the steps of optax's `lion`: each entry moves by `lr`.

    Args:
        lr, weight_decay: As in `adamw`.
        betas: The weights of the running mean in the direction, and in the next running mean.

    Returns:
        An `Optimizer`. Its state is a dict of `count` and `exp_avg`.

    >>> opt, params = tt.optim.lion(0.5), [torch.zeros(2)]
    >>> opt.update([torch.tensor([3.0, -7.0])], opt.init(params), params)[0]
    [tensor([-0.5000,  0.5000])]
    """
    return Lion(**checked_rates(lr, weight_decay), **checked_betas(betas))
