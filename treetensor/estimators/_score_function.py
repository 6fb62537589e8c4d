"""The score function estimator in DiCE's form (Foerster et al., 2018), and its baselines."""

import dataclasses

from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution

from treetensor._errors import PlateError
from treetensor._plates.core.plate import Plate
from treetensor._plates.core.plated import Plated
from treetensor.estimators._cached_draws import sample_through_caches
from treetensor.estimators._protocol import check_count, magic_box
from treetensor.estimators._support import support_moves
from treetensor.estimators._variables import coordinates, log_prob_of, sample_of


@dataclasses.dataclass(frozen=True)
class LeaveOneOut:
    """A baseline for `ScoreFunction`: the mean cost of the other samples or elements.

    Args:
        over: A data plate that the draw lives in, such as episodes, or its name. The baseline is
            then the mean over that plate's other elements. By default it is the mean over the
            draw's other samples.

    Raises:
        PlateError: If `over` is not one plate or name.

    >>> from treetensor.estimators import LeaveOneOut, ScoreFunction
    >>> def loss(logit):
    ...     coin = torch.distributions.Bernoulli(logits=logit)
    ...     z = tt.sample("z", coin, ScoreFunction(4, baseline=LeaveOneOut()))
    ...     return tt.expectation(0 * z.value + 100, z)
    >>> bool(func.grad(loss)(torch.tensor(0.0)).abs() < 1e-4)
    True
    """

    __module__ = "treetensor.estimators"

    over: str | Plate | None = None

    def __post_init__(self) -> None:
        if not (self.over is None or isinstance(self.over, (str, Plate))):
            raise PlateError(f"LeaveOneOut takes one plate or its name, not {self.over!r}.")


_BASELINES = (int, float, Tensor, Plated, LeaveOneOut)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoreFunction:
    """Average over `n` samples, weighted so that derivatives of every order are unbiased.

    Args:
        n: The number of samples.
        baseline: `LeaveOneOut`, or a number, tensor or `Plated`, which counts once against the
            draw's whole downstream cost. A good baseline lowers the variance, and none changes the
            expectation.

    Raises:
        ValueError: If `n` is not an int of 1 or more.
        TypeError: If `baseline` has another type.
        PlateError: If `baseline` is `LeaveOneOut()` and `n` is 1.

    >>> from treetensor.estimators import ScoreFunction
    >>> z = tt.sample("z", torch.distributions.Poisson(3.0), ScoreFunction(8, baseline=3.0))
    >>> z.value
    Plated(float32[], plates={'z': 8})
    """

    __module__ = "treetensor.estimators"

    n: int = 1
    baseline: float | Tensor | Plated | LeaveOneOut | None = None

    def __post_init__(self) -> None:
        check_count(self, "n")
        baseline = self.baseline
        if baseline is not None and not isinstance(baseline, _BASELINES):
            raise TypeError(
                f"A baseline is a number, a tensor, a Plated or LeaveOneOut(), not {baseline!r}."
            )
        if self._uses_other_samples and self.n < 2:
            raise PlateError(
                "LeaveOneOut() needs 2 or more samples, but n is 1. Raise n, or name a data plate "
                "of independent episodes, as in LeaveOneOut(over='episode')."
            )

    @property
    def _uses_other_samples(self) -> bool:
        return isinstance(self.baseline, LeaveOneOut) and self.baseline.over is None

    def draw(self, dist: Distribution) -> tuple[Tensor, Tensor]:
        """Take `n` independent samples, through which no gradient flows.

        Args:
            dist: A plain distribution whose batch axes are the plates.

        Returns:
            The outcomes, shaped `(n, *batch, *event)`, and their log-probabilities, `(n, *batch)`.

        Raises:
            ValueError: If the support can move with a differentiated parameter.
        """
        if support_moves(dist):
            raise ValueError(
                f"The support of this {type(coordinates(dist)[0]).__name__} can move with a "
                "differentiated parameter, so ScoreFunction would give a biased gradient. Use "
                "Pathwise, or draw from a fixed support and transform the value in the cost."
            )
        is_transformed = isinstance(coordinates(dist)[0], TransformedDistribution)
        value = (sample_through_caches if is_transformed else sample_of)(dist, self.n)
        return value, log_prob_of(dist, value)

    def weights(self, dist: Distribution, value: Tensor, log_prob: Tensor) -> Tensor:
        """Weight each sample by `magic_box(log_prob) / n`, adjusted for `LeaveOneOut()`.

        The other baselines need plates, so `expectation` applies them.

        Args:
            dist: The distribution that was passed to `draw`.
            value: The outcomes that `draw` returned.
            log_prob: Their log-probabilities.

        Returns:
            A tensor that broadcasts to `(n, *batch)`.
        """
        if not self._uses_other_samples:
            return magic_box(log_prob) / self.n
        # Each cost's coefficient in the mean of box * cost + (1 - box) * (mean of the other costs).
        excess = (log_prob - log_prob.detach()).expm1()
        return (excess - excess.mean(0)) / (self.n - 1) + 1 / self.n
