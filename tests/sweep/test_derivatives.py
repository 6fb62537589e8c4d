"""Forward-mode and second derivatives of torch's operators and modules, against finite differences.

By default this runs the mended calls and a slice of the rest. `--sweep` runs them all.
"""

import collections

import pytest
import torch

from tests.sweep.derivative_checks import verdicts
from tests.sweep.derivative_samples import NAMES, points_of
from treetensor._compat.dynamo.compiler import TORCH_RELEASE

# torch's samples use deprecated calls, and vmap warns where it loops.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
# The lists record the pinned torch. With another, only a wrong result fails.
PINNED = TORCH_RELEASE == (2, 13)


def names(plain, functional=""):
    return {*plain.split(), *[f"nn.functional.{name}" for name in functional.split()]}


# Stock torch.func is wrong, not finite or raises for these, and ours agrees.
MENDED = names(
    """cholesky_inverse cumprod linalg.det linalg.householder_product linalg.slogdet linalg.solve
    linalg.solve_ex linalg.tensorsolve linalg.vander logdet masked.cumprod masked.logaddexp
    native_batch_norm native_layer_norm float_power polar pow qr renorm sinc
    linalg.qr nn.TransformerEncoderLayer""",
    """batch_norm glu hardsigmoid instance_norm layer_norm linear_cross_entropy.chunked
    linear_cross_entropy.chunked_none max_unpool1d max_unpool2d max_unpool3d normalize
    softshrink""",
)
# Stock torch.func is wrong for these, and ours refuses them.
REFUSED = names(
    "_batch_norm_with_update _native_batch_norm_legit as_strided_scatter scatter_reduce.prod"
)
# torch raises for these, mostly because it has no such derivative.
RAISES = names(
    """_segment_reduce.lengths _segment_reduce.offsets cdist cdouble cholesky double
    grid_sampler_2d grid_sampler_3d index_reduce.amax index_reduce.amin index_reduce.mean
    index_reduce.prod masked_select native_dropout_backward ormqr sparse.mm.reduce tensor_split to
    to_sparse triangular_solve nn.CTCLoss nn.MultiLabelMarginLoss nn.MultiMarginLoss
    nn.SoftMarginLoss""",
    """ctc_loss embedding_bag grid_sample multi_margin_loss multilabel_margin_loss pdist rrelu
    soft_margin_loss""",
)
# A second derivative is NaN: of the nuclear norm where singular values repeat, and otherwise by
# `jacrev` of `jacfwd` alone.
NOT_FINITE = names("linalg.eig linalg.eigh norm.nuc torch.ops.aten._safe_softmax.default")
# Nothing is compared for these: no output is dense float64, or no sample is smooth.
UNCHECKED = names(
    """bfloat16 cfloat chalf float half linalg.norm.subgradients_at_zero sparse.sampled_addmm"""
)


def pytest_generate_tests(metafunc):
    if metafunc.function is test_derivatives_agree_with_finite_differences:
        some = {*MENDED, *REFUSED, *NAMES[::50]}
        everything = metafunc.config.getoption("sweep")
        metafunc.parametrize("name", [name for name in NAMES if everything or name in some])


def test_derivatives_agree_with_finite_differences(name, record_property):
    found = collections.defaultdict(list)
    for label, fn, inputs in points_of(name):
        for transform, verdict in verdicts(fn, inputs).items():
            found[verdict.split(":")[0]].append(f"{transform}, {label}: {verdict}")
    record_property("verdicts", {verdict: len(cases) for verdict, cases in found.items()})
    assert found["wrong"] == []
    if PINNED:
        assert bool(found["raises"]) == (name in RAISES | REFUSED), found["raises"]
        assert bool(found["not finite"]) == (name in NOT_FINITE), found["not finite"]
        assert any(found.values()) == (name not in UNCHECKED)


@pytest.mark.skipif(not PINNED, reason="records the faults of the pinned torch")
@pytest.mark.parametrize("name", sorted(MENDED | REFUSED))
def test_stock_torch_still_fails(name):
    """When one of these fails, remove its formula or its refusal."""
    found = (v for _, *point in points_of(name) for v in verdicts(*point, torch.func).values())
    assert any(v == "wrong" if name in REFUSED else v != "agrees" for v in found)


@pytest.mark.skipif(not PINNED, reason="records the operators of the pinned torch")
def test_each_listed_name_exists():
    assert not (MENDED | REFUSED | RAISES | NOT_FINITE | UNCHECKED) - {*NAMES}
