"""The reparameterisation estimator."""

import dataclasses

from torch import Tensor
from torch.distributions import ContinuousBernoulli, Distribution, TransformedDistribution

from treetensor._compat.samplers import correct_continuous_bernoulli
from treetensor.estimators import _kinds as kinds
from treetensor.estimators._nodes import estimator_node
from treetensor.estimators._protocol import check_count
from treetensor.estimators._variables import coordinates, is_discrete


@estimator_node
@dataclasses.dataclass(frozen=True)
class Pathwise:
    """Average over `n` reparameterised samples. Unbiased where the cost is smooth in the draw.

    Args:
        n: The number of samples.

    Raises:
        ValueError: If `n` is not an int of 1 or more.

    >>> from treetensor.estimators import Pathwise
    >>> def loss(mean):
    ...     z = tt.sample("z", torch.distributions.Normal(mean, 1.0), Pathwise(4))
    ...     return tt.expectation(3 * z.value, z)
    >>> func.grad(loss)(torch.tensor(0.0))
    tensor(3.)
    """

    __module__ = "treetensor.estimators"
    outcome_kind = kinds.PATHWISE

    n: int = 1

    def __post_init__(self) -> None:
        check_count(self, "n")

    @property
    def sample_count(self) -> int:
        """The number of samples."""
        return self.n

    def draw(self, dist: Distribution) -> tuple[Tensor, Tensor]:
        """Take `n` samples through which gradients flow.

        Args:
            dist: A plain distribution whose batch axes are the plates.

        Returns:
            The outcomes, shaped `(n, *batch, *event)`, and their log-probabilities, `(n, *batch)`.

        Raises:
            ValueError: If `dist` is discrete or has no `rsample`.
        """
        if not is_reparameterised(dist):
            raise ValueError(
                f"Pathwise needs a continuous distribution with rsample, which "
                f"{type(coordinates(dist)[0]).__name__} is not. Use ScoreFunction or Enumerate, "
                "or GumbelSoftmax if a biased gradient will do."
            )
        value = dist.rsample((self.n,))
        base = coordinates(dist)[0]
        if isinstance(base, ContinuousBernoulli):
            value = correct_continuous_bernoulli(base, value)
        return value, dist.log_prob(value)

    def weights(self, dist: Distribution, value: Tensor, log_prob: Tensor) -> Tensor:
        """Weight each sample by `1 / n`.

        Args:
            dist: The distribution that was passed to `draw`.
            value: The outcomes that `draw` returned.
            log_prob: Their log-probabilities.

        Returns:
            A tensor that broadcasts to `(n, *batch)`.
        """
        return log_prob.new_full((), 1 / self.n)


def is_reparameterised(dist: Distribution) -> bool:
    """Whether `dist` has `rsample` and is continuous, also beneath any transforms."""
    base = coordinates(dist)[0]
    while isinstance(base, TransformedDistribution) and not is_discrete(base):
        base = coordinates(base.base_dist)[0]
    return dist.has_rsample and not is_discrete(base)
