"""Statistical checks of draws, each at about five standard errors."""

from scipy import stats

N = 3000


def assert_same_law(found, expected):
    """Draws along axis 0 agree with torch's own in two moments and in distribution."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    # A bounded function of the draws has moments even where the draws have none.
    found, expected = (x.double().reshape(len(x), -1).atan() for x in (found, expected))
    for power in (1, 2):
        a, b = found**power, expected**power
        error = ((a.var(0) + b.var(0)) / len(a)).sqrt()
        assert ((a.mean(0) - b.mean(0)).abs() <= 5 * error + 1e-12).all()
    assert stats.ks_2samp(found, expected, method="asymp").pvalue.min() > 1e-6


def assert_uncorrelated(a, b):
    a, b = (x.double().reshape(len(x), -1).atan() for x in (a, b))
    covariance = ((a - a.mean(0)) * (b - b.mean(0))).mean(0)
    assert (covariance.abs() <= 5 * a.std(0) * b.std(0) / len(a) ** 0.5 + 1e-12).all()
