"""What an estimator is: outcomes, and differentiable weights that reduce them."""

import math
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor
from torch.distributions import Distribution

from treetensor._plates.core.plate import Plate
from treetensor._plates.core.plated import Plated, widened
from treetensor._tree.describe import describe

T = TypeVar("T", bound=Any)


@runtime_checkable
class Estimator(Protocol):
    """What `sample` needs of an estimator: two pure methods on plain tensors.

    `draw` chooses the outcomes and `weights` weights them. `expectation` then reduces their plate
    to `sum(weights * cost)`.

    The batch axes of `dist` are the plates, with one independent variable for each entry. The axes
    of a joint variable are event axes: `dist` is then an `Independent`. Its parameters are float32
    at least, and `sample` rounds the outcomes back to the dtype of the model.

    `draw` may return its noise as a third item, which `weights` then gets as a fourth argument.

    An estimator needs no base class. `sample` asks for these members, all of them optional:

    - `outcome_kind`: a string that says which calls may reduce the outcomes. The default is
      `"weighted"`, and the manual's page on estimators lists the others.
    - `sample_count`: how many samples `draw` takes, so that too large a draw is refused early.
    - `control_variate(outcomes)`: a plated term of mean 0 that is summed over the outcomes and
      added to the cost, or None. `outcomes` has the draw's `plate`, and its `value`, `log_prob`,
      `weight` and `noise` as plated values.
    - `leave_one_out_plate(outcomes)`: the name of a data plate whose other elements' mean cost is
      each element's baseline, or None.

    >>> class Reinforce:
    ...     def draw(self, dist):
    ...         value = dist.sample((4,))
    ...         return value, dist.log_prob(value)
    ...     def weights(self, dist, value, log_prob):
    ...         return tt.magic_box(log_prob) / 4
    >>> tt.sample("z", torch.distributions.Poisson(3.0), Reinforce()).plate.size
    4
    """

    def draw(self, dist: Distribution) -> tuple[Any, ...]:
        """Choose the outcomes at which the cost is evaluated.

        Args:
            dist: A plain distribution whose batch axes are the plates.

        Returns:
            The outcomes, shaped `(n, *batch, *event)`, and their log-probabilities, `(n, *batch)`.
                Any noise follows as a third item.
        """

    def weights(self, dist: Distribution, value: Tensor, log_prob: Tensor) -> Tensor:
        """Compute the differentiable weight of each outcome.

        Args:
            dist: The distribution that was passed to `draw`.
            value: The outcomes that `draw` returned.
            log_prob: Their log-probabilities.

        Returns:
            A tensor that broadcasts to `(n, *batch)`.
        """


class Outcomes(NamedTuple):
    """The results of `draw` and `weights` with their plates, for an estimator's optional methods.

    Attributes:
        plate: The draw's sample plate.
        noise: The third result of `draw`, or None. Each tensor in it began with `(n, *batch)`.
    """

    plate: Plate
    value: Plated
    log_prob: Plated
    weight: Plated
    noise: Any


def check_count(estimator: Any, name: str, least: int = 1) -> None:
    """Refuse an estimator whose attribute `name` is not an int of `least` or more."""
    count = getattr(estimator, name)
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        raise ValueError(
            f"{type(estimator).__name__} needs an int of {least} or more as {name}, not {count!r}."
        )


def check_scalar(estimator: Any, name: str, positive: bool) -> None:
    """Refuse an estimator whose attribute `name` is neither a finite number nor a 0-D tensor."""
    value, lowest = getattr(estimator, name), 0 if positive else -math.inf
    if isinstance(value, Tensor) and value.ndim == 0:
        return
    if not (isinstance(value, (int, float)) and lowest < value < math.inf):
        raise ValueError(
            f"{name} must be a {'positive' if positive else 'finite'} number or 0-D tensor, not "
            f"{describe(value)}. To try several at once, map the whole loss with func.vmap."
        )


def magic_box(log_prob: T) -> T:
    """Apply DiCE's operator, `exp(log_prob - log_prob.detach())`.

    Args:
        log_prob: Log-probabilities, as a tensor or a plated value.

    Returns:
        Ones in the shape of `log_prob`, whose derivative is that of `log_prob`: the score. They
            are float32 at least.

    >>> func.grad(lambda x: tt.magic_box(3 * x))(torch.tensor(5.0))
    tensor(3.)
    """
    log_prob = widened(log_prob)
    return (log_prob - log_prob.detach()).exp()
