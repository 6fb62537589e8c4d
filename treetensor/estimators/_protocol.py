"""What an estimator is: outcomes, and differentiable weights that reduce them."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor
from torch.distributions import Distribution


@runtime_checkable
class Estimator(Protocol):
    """Two pure methods on plain tensors. A plate of outcomes is reduced to `sum(weights * cost)`.

    The batch axes of `dist` are the plates, one independent variable for each entry. The axes of
    a joint variable are event axes: `dist` is then an `Independent`.

    >>> class Reinforce:
    ...     def draw(self, dist):
    ...         value = dist.sample((4,))
    ...         return value, dist.log_prob(value)
    ...     def weights(self, dist, value, log_prob):
    ...         return tt.magic_box(log_prob) / 4
    >>> tt.sample("z", torch.distributions.Poisson(3.0), Reinforce()).plate.size
    4
    """

    def draw(self, dist: Distribution) -> tuple[Tensor, Tensor]:
        """Outcomes of shape `(n, *batch, *event)`, and their log-probabilities, `(n, *batch)`."""
        ...

    def weights(self, dist: Distribution, value: Tensor, log_prob: Tensor) -> Tensor:
        """The weight of each outcome: a tensor that broadcasts to `(n, *batch)`."""
        ...


def check_count(estimator: Any, name: str) -> None:
    count = getattr(estimator, name)
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(
            f"{type(estimator).__name__} needs an int of 1 or more as {name}, not {count!r}."
        )


def magic_box(log_prob: Any) -> Any:
    """DiCE's operator, exp(l - stop_gradient(l)): it is 1, and its derivative is the score.

    >>> func.grad(lambda x: tt.magic_box(3 * x))(torch.tensor(5.0))
    tensor(3.)
    """
    return (log_prob - log_prob.detach()).exp()
