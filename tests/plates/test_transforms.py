"""Plated values as nodes: in tree functions, transforms, pickles and threads."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributions

import treetensor as tt
from tests.plates.oracle import F64, arg, assert_agrees, by_hand, sample_plate
from treetensor import func

SIZES = {"a": 3, "b": 3, "u": 1}
LAYOUTS = pytest.mark.parametrize(("names", "constant"), [("ba", ""), ("u", ""), ("ua", "b")])


def running(x, y):
    return func.scan(lambda carry, row: (carry * row, carry + row), y[0], x)


@LAYOUTS
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: tt.stack([{"v": x}, {"v": y}]),
        lambda x, y: tt.stack([x, y], -1),
        lambda x, y: tt.stack([x[0, 0], y[0, 0]]),
        lambda x, y: tt.cat([[x], [y]], -1),
        lambda x, y: tt.unstack([x, y], -1),
        lambda x, y: tt.tree_index([x, y], (..., slice(1, 3))),
        lambda x, y: tt.tree_index([x, y], torch.tensor([2, 0])),
        lambda x, y: tt.tree_where(torch.tensor([True, False, True]), [x], [y]),
        lambda x, y: tt.TensorStruct({"x": x, "y": y}).sum(-1).data(),
        lambda x, y: tt.TensorStruct({"x": x, "y": y})[..., 1].data(),
        lambda x, y: (x * tt.TensorStruct({"y": y})).data(),
        lambda x, y: func.vmap(torch.dot)(x, y),
        lambda x, y: func.vmap(torch.mul, (-1, 0), -1)(x, y),
        lambda x, y: torch.func.vmap(torch.outer)(x, y),
        running,
    ],
)
def test_tree_functions_count_element_axes(fn, names, constant):
    assert_agrees(fn, [arg(SIZES, names, (3, 3), constant=constant) for _ in range(2)], SIZES)


def test_the_raw_leaf_ends_in_the_plates():
    data = torch.randn(4, 1, 2, 5)
    x = tt.tag(data, "b", "u", "a")
    assert torch.equal(tt.tree_leaves(x)[0], data[:, 0].permute(2, 1, 0))
    assert tt.tree_leaves(x, tt.is_plated)[0] is x


def test_the_structure_does_not_show_that_a_value_is_constant():
    constant, full = arg(SIZES, "a", constant="b").plated(SIZES), arg(SIZES, "ab").plated(SIZES)
    assert tt.tree_structure(constant) == tt.tree_structure(full)
    assert tt.tree_leaves(constant)[0].shape == (3, 3)


@LAYOUTS
@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
def test_the_gradient_by_a_plated_value_is_plated(grad, names, constant):
    def loss(x):
        return (x * x.flip(0).exp()).sum()

    lifted = grad(lambda x: loss(x).sum(list(names + constant)))
    x = arg(SIZES, names, (3,), constant=constant)
    assert_agrees(grad(loss), [x], SIZES, lifted)
    assert_agrees(grad(loss), [x], SIZES, tt.vmap(grad(loss)))


@LAYOUTS
@pytest.mark.parametrize("derivative", [func.jacrev, func.jacfwd, func.hessian])
def test_derivatives_of_a_plated_output_by_a_plain_argument(derivative, names, constant):
    args = [arg(SIZES, "", (3,)), arg(SIZES, names, (3, 3), constant=constant)]
    assert_agrees(derivative(lambda w, x: (x @ w).sin() * w), args, SIZES)


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("name", ["b", "u"])
def test_an_arguments_own_plate_stays_a_plate(jacobian, name):
    def fn(w, x):
        return (x @ w).sin()

    args = [arg(SIZES, name, (3,)), arg(SIZES, "a", (3, 3))]
    assert_agrees(jacobian(fn), args, SIZES, jacobian(lambda w, x: fn(w, x).sum(name)))


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("name", ["a", "u"])
def test_a_plate_on_both_sides_becomes_the_last_axis(jacobian, name):
    def fn(x):
        return x.cumsum(0).sin()

    x = arg(SIZES, name, (3,))
    (blocks,) = by_hand(jacobian(fn), [x], SIZES)
    expected = torch.einsum("aij,ac->aijc", blocks, torch.eye(SIZES[name], dtype=F64))
    torch.testing.assert_close(tt.untag(jacobian(fn)(x.plated(SIZES))), expected)


@LAYOUTS
@pytest.mark.parametrize("jvp", [func.jvp, torch.func.jvp])
def test_forward_mode(jvp, names, constant):
    args = [arg(SIZES, names, (3,), constant=constant) for _ in range(2)]
    assert_agrees(lambda x, t: jvp(lambda x: x.outer(x).exp(), (x,), (t,)), args, SIZES)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        copy.deepcopy,
        through_torch_save,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: tt.from_json(tt.to_json(x)),
    ],
)
def test_copies_keep_values_totals_and_draws(clone):
    x = tt.tag(torch.randn(3, 2, 1, 4), tt.Plate("a", 3, 30), sample_plate("z", 2, "a"), "u")
    x = tt.vmap(lambda x, _: x)(x, tt.tag(torch.ones(5), "b"))
    for back in (clone(x), clone(tt.MultiFrameTensor(x)).items()[0][1]):
        assert back.plates == x.plates
        assert torch.equal(tt.untag(back), tt.untag(x))


def test_a_plate_survives_torch_save():
    plate = sample_plate("z", 2, "a")
    assert through_torch_save(plate) == plate


def test_threads_share_values_but_not_plates():
    shared = tt.tag(torch.ones([1] * 10 + [3, 2]), *[f"s{i}" for i in range(10)], "a")

    def work(worker):
        x = shared
        for step in range(20):
            y = tt.tag(torch.full((1, 2), float(worker)), f"w{worker}_{step}")
            x = tt.vmap(torch.add)(x, y)
        own = {plate.name.split("_")[0] for plate in x.plates if plate.name[0] == "w"}
        return own, len(x.plates), tt.untag(x).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    assert results == [({f"w{i}"}, 31, [1 + 20 * i]) for i in range(8)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: distributions.kl_divergence(
            distributions.Binomial(3, x), distributions.Binomial(3, y)
        ),
        lambda x, y: distributions.StudentT(4 * x, y).variance,
        lambda x, y: distributions.Dirichlet(2 * x * y).mode,
        lambda x, y: distributions.MultivariateNormal(x[0], (y[0] + 1).diag()).entropy(),
        lambda x, y: distributions.Normal(x + y, 2.0).scale,
    ],
)
def test_torchs_distribution_code_runs_on_plated_values(fn):
    args = [arg(SIZES, name, (3, 3)) for name in "ab"]
    assert_agrees(fn, [x._replace(data=x.data.detach()) for x in args], SIZES)


@pytest.mark.cuda
def test_a_number_joins_a_plated_parameter_on_its_device():
    dist = distributions.Normal(tt.tag(torch.zeros(3, 2, device="cuda"), "a"), 1.0)
    assert dist.scale.is_cuda
    assert dist.log_prob(dist.rsample()).is_cuda


def test_a_plated_inside_a_plated_is_refused():
    tree, lr = {"w": tt.tag(torch.ones(3, 2), "model")}, tt.tag(torch.arange(3.0), "model")
    with pytest.raises(tt.PlateError, match=r"another Plated.*tt\.tree_map"):
        torch.utils._pytree.tree_map(lambda p: p * lr, tree)
    product = tt.tree_map(lambda p: p * lr, tree, is_leaf=tt.is_plated)
    assert tt.untag(product["w"]).tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_a_stock_jacobian_still_nests_plated_values(jacobian):
    (block,) = tt.tree_leaves(jacobian(lambda x: 2 * x)(tt.tag(torch.ones(3), "data")))
    assert torch.equal(block, 2 * torch.eye(3))
