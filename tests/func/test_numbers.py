"""Python numbers where tensors could stand, and axes with no rows."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

ONE = torch.tensor(1.0)


@pytest.mark.parametrize("x", [3.0, 3, np.array(3.0), np.float32(3), {"x": 3.0}])
def test_grad_by_no_tensor(x):
    with pytest.raises(tt.StructureError, match="holds no floating tensor"):
        func.grad(lambda x: tt.tree_leaves(x)[0] ** 2)(x)


@pytest.mark.parametrize("transform", [func.grad, func.jacrev, func.jacfwd, func.hessian])
def test_a_float_is_refused_although_the_result_is_a_tensor(transform):
    with pytest.raises(tt.StructureError, match="holds no floating tensor"):
        transform(lambda x: x * ONE)(3.0)


@pytest.mark.parametrize("k", [2.0, 2, torch.tensor(2), np.float32(2)])
@pytest.mark.parametrize("tangent", [1.0, ONE, np.array(1.0)])
def test_jvp_drops_no_tangent(k, tangent):
    with pytest.raises(tt.StructureError, match=r"\(1,\) the tangent is not zero"):
        func.jvp(torch.mul, (ONE, k), (ONE, tangent))
    assert func.jvp(lambda x, k: x * float(k), (ONE, k), (ONE, 0 * tangent))[1] == 2


@pytest.mark.parametrize("length", [1, 3])
def test_scan_stacks_a_number_as_the_first_carry(length):
    total, ys = func.scan(lambda c, x: (c + x, c), 0.0, torch.arange(float(length)))
    assert total == sum(range(length))
    assert_close(ys, torch.tensor([0.0, 0.0, 1.0])[:length])


def test_scan_stacks_numbers_in_the_dtype_beside_them():
    xs = torch.ones(3, dtype=torch.float64)
    _, ys = func.scan(lambda c, x: ((c[0] + x, c[1] + 1), (*c, True, "s")), (0.1, 0), xs)
    assert ys[0][0].item() == 0.1 and ys[0].dtype == torch.float64
    assert ys[1].tolist() == [0, 1, 2] and ys[2].tolist() == [True] * 3 and ys[3] == "s"


def test_scan_from_a_number_under_transforms(compiled):
    def total(xs):
        return func.scan(lambda c, x: (c + x, c), 0.0, xs)[1].sum()

    assert compiled(func.vmap(func.grad(total)))(torch.ones(2, 3)).tolist() == [[2, 1, 0]] * 2
    assert tt.untag(total(tt.tag(torch.ones(2, 3), "n")), "n").tolist() == [3, 3]


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "fn", [torch.sin, lambda x: x.sum() * 2, lambda x: {"y": x[0] + 1, "n": x.argmax(), "s": "s"}]
)
def test_vmap_over_an_empty_axis(fn, chunk_size):
    mapped = func.vmap(fn, 1, chunk_size=chunk_size)
    expected = tt.tree_index(mapped(torch.ones(3, 2)), slice(0))
    found = mapped(torch.ones(3, 0))
    assert tt.tree_allclose(found, expected)
    assert tt.tree_map(lambda x: getattr(x, "dtype", x), found) == tt.tree_map(
        lambda x: getattr(x, "dtype", x), expected
    )


def test_an_empty_axis_adds_nothing_to_a_gradient():
    def loss(w):
        return w + func.vmap(lambda x: w * (1 - x).log() * 2)(torch.ones(0)).sum()

    assert func.grad(loss)(ONE) == 1
