"""Calls whose batching rules in torch fail for some mix of mapped and unmapped operands."""

import itertools

import pytest
import torch
from torch.nn import functional as F

import treetensor as tt
from tests.plates.oracle import F64, arg, assert_agrees, assert_same, by_hand
from treetensor import func

SIZES = {"a": 2, "b": 3}
INDEX = torch.int64


def factors(x):
    return torch.linalg.lu_factor(x + 0.5 * torch.eye(3).flip(0))


def lower(x):
    return x.tril() + torch.eye(3)


# A function, and the shape of each operand. An index has its shape in a list.
CASES = {
    "index_select 0-D": (lambda x, i: x.index_select(0, i), (3,), []),
    "index_select last": (lambda x, i: torch.index_select(x, dim=-1, index=i), (2, 3), []),
    "index_select": (lambda x, i: x.index_select(1, i), (2, 3), [2]),
    "index_select of 0-D": (lambda x, i: x.index_select(0, i * 0), (), []),
    "index_select of 0-D by 1-D": (lambda x, i: x.index_select(0, i * 0), (), [1]),
    "index_fill": (lambda x, i, v: x.index_fill(0, i, v), (3,), [1], ()),
    "index_fill 0-D": (lambda x, i, v: torch.index_fill(x, -1, i, v), (2, 3), [], ()),
    "index_fill keywords": (lambda x, i, v: x.index_fill(0, index=i, value=v), (3, 2), [1], ()),
    "index_fill of 0-D": (lambda x, i, v: x.index_fill(0, i * 0, v), (), [], ()),
    "index_fill number": (lambda x, i: x.index_fill(1, i, 5.0), (2, 3), [2]),
    "index_fill number 0-D": (lambda x, i: x.index_fill(0, i, 5.0), (3,), []),
    "index_add": (lambda x, i, v: x.index_add(0, i, v), (3, 2), [2], (2, 2)),
    "index_add 0-D": (lambda x, i, v: x.index_add(0, i, v, alpha=2), (3,), [], (1,)),
    "index_add 0-D source": (lambda x, i, v: x.index_add(0, i * 0, v), (), [], ()),
    "index_copy": (lambda x, i, v: x.index_copy(1, i, v), (2, 3), [1], (2, 1)),
    "index_copy 0-D": (lambda x, i, v: x.index_copy(0, i, v), (3,), [], (1,)),
    "index_copy 0-D source": (lambda x, i, v: x.index_copy(0, i, v), (3,), [], ()),
    "index_put": (lambda x, i, v: x.index_put((i,), v), (3,), [1], ()),
    "select_scatter": (lambda x, v: torch.select_scatter(x, v, 0, 1), (2, 2), (2,)),
    "select_scatter last": (lambda x, v: x.select_scatter(v, -1, -1), (2, 3), (2,)),
    "select_scatter 0-D": (lambda x, v: x.select_scatter(v, 0, 1), (3,), ()),
    "slice_scatter": (lambda x, v: x.slice_scatter(v, 1, 1, 3), (2, 3), (2, 2)),
    "slice_scatter step": (lambda x, v: torch.slice_scatter(x, v, step=2), (3,), (2,)),
    "diagonal_scatter": (lambda x, v: x.diagonal_scatter(v), (3, 3), (3,)),
    "diagonal_scatter 1": (lambda x, v: torch.diagonal_scatter(x, v, 1), (3, 3), (2,)),
    "scatter": (lambda x, i, v: x.scatter(0, i, v), (3,), [1], (1,)),
    "scatter 0-D": (lambda x, i, v: x.scatter(0, i, v), (3,), [], ()),
    "scatter_add 0-D": (lambda x, i, v: x.scatter_add(0, i, v), (3,), [], ()),
    "gather 0-D": (lambda x, i: x.gather(0, i), (3,), []),
    "gather of 0-D": (lambda x, i: x.gather(0, i * 0), (), []),
    "gather of 0-D by 1-D": (lambda x, i: x.gather(0, i * 0), (), [2]),
    "take": (lambda x, i: x.take(i), (2, 3), [2]),
    "take 0-D": (lambda x, i: torch.take(x, i), (2, 3), []),
    "lu_solve": (lambda x, y: torch.linalg.lu_solve(*factors(x), y), (3, 3), (3, 3)),
    "lu_solve column": (lambda x, y: torch.linalg.lu_solve(*factors(x), B=y), (3, 3), (3, 1)),
    "lu_solve batch": (lambda x, y: torch.linalg.lu_solve(*factors(x), y), (3, 3), (2, 3, 2)),
    "solve": (lambda x, y: torch.linalg.solve(lower(x), y), (3, 3), (3, 3)),
    "solve vector": (lambda x, y: torch.linalg.solve(lower(x), y), (3, 3), (3,)),
    "solve batch": (lambda x, y: torch.linalg.solve(lower(x).mT.flip(0), y), (3, 3), (2, 3, 2)),
    "solve shared": (lambda x, y: torch.linalg.solve(x + torch.eye(3), y), (2, 3, 3), (3, 2)),
    "cholesky_solve batch": (lambda x, y: y.cholesky_solve(lower(x)), (3, 3), (2, 3, 2)),
    "cholesky_solve": (lambda x, y: y.cholesky_solve(lower(x)), (3, 3), (3, 3)),
    "solve_triangular": (
        lambda x, y: torch.linalg.solve_triangular(lower(x), y, upper=False),
        (3, 3),
        (3, 3),
    ),
    "roll 0-D": (lambda x, y: (x + y).roll(1), (), ()),
    "roll": (lambda x, y: torch.roll(x + y, 1), (2, 3), ()),
    "smoothed labels": (lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1), (2, 3), [2]),
    "smoothed label": (lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1), (3,), []),
    "padding": (lambda i, w: F.embedding(i, w, padding_idx=1), [4], (3, 2)),
    "padding from the end": (lambda i, w: F.embedding(i, w, -1), [], (3, 2)),
    "by frequency": (lambda i, w: F.embedding(i, w, 1, scale_grad_by_freq=True), [2, 3], (3, 2)),
    "clamp": (torch.clamp, (3,), (3,), (3,)),
    "where": (lambda x, y: torch.where(x > 0.5, x.float(), y), (3,), ()),
    "empty pinv": (lambda x, y: torch.linalg.pinv(x.detach(), rtol=y.detach()), (0, 0), ()),
    "gaussian loss": (lambda x, v: F.gaussian_nll_loss(x, x * x, v, True, 0.5), (2, 3), (2,)),
    "argmax": (lambda x: (x.argmax(keepdim=True), torch.argmin(x, None, True)), (3, 3)),
    "argmax flat": (lambda x: (x.argmax(), x.argmin(None)), (3, 3)),
    "argmax 0-D": (lambda x: x.argmax(keepdim=True), ()),
    "aminmax": (lambda x: tuple(x.detach().aminmax(keepdim=True)), (3, 3)),
    "aminmax flat": (lambda x: tuple(torch.aminmax(x.detach())), (3, 3)),
    "any of no axis": (lambda x: ((x > 0.5).any(dim=()), torch.all(x > 0.5, [])), (3, 3)),
    "any keepdim": (lambda x: (x > 0.8).any(dim=None, keepdim=True), (3, 3)),
    "all keepdim": (lambda x: (x > 0.2).all(dim=None, keepdim=True), (3, 3)),
    "sum keepdim": (lambda x: (x.sum(None, True), x.amax((), True), x.mean(())), (3, 3)),
    "std keepdim": (lambda x: (x.std(None, keepdim=True), x.norm(keepdim=True)), (3, 3)),
    "count_nonzero": (lambda x: x.count_nonzero(()), (3, 3)),
}


def operands(shapes, plates):
    return [
        arg(SIZES, names, tuple(shape), INDEX if isinstance(shape, list) else F64)
        for shape, names in zip(shapes, plates)
    ]


# Where torch has no rule it loops, and says so.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("how", ["lifted", "tt.vmap", "func.vmap"])
@pytest.mark.parametrize("case", CASES)
def test_each_mix_of_plates_agrees_with_a_loop(case, how):
    fn, *shapes = CASES[case]
    choices = ["", "b"] if how == "func.vmap" else ["", "a", "b", "ab"][: 6 - len(shapes)]
    for plates in filter(any, itertools.product(choices, repeat=len(shapes))):
        args = operands(shapes, plates)
        if how != "func.vmap":
            assert_agrees(fn, args, SIZES, tt.vmap(fn) if how == "tt.vmap" else None)
            continue
        found = func.vmap(fn, tuple(0 if x else None for x in plates))(*[x.data for x in args])
        inputs = [x.data for x in args if x.data.requires_grad]
        assert_same(tt.tree_leaves(found), by_hand(fn, args, SIZES), inputs)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("lift", [lambda fn: fn, tt.vmap])
def test_the_rules_compile(compiled, lift):
    def fn(x, i, v):
        return [
            x.index_select(0, i),
            x.index_fill(0, i[None], v),
            torch.select_scatter(x, x[0] * v, 0, 1),
            x.argmax(keepdim=True),
            (x > v).any(),
            x[0, 0].roll(1),
            F.mse_loss(x[0, 0], v),
            F.cross_entropy(x[0], i),
        ]

    args = operands([(3, 3), [], ()], ["ab", "b", "b"])
    assert_agrees(fn, args, SIZES, compiled(lambda *args: lift(fn)(*args)))


def test_bad_calls_still_raise():
    x = tt.tag(torch.ones(2, 3), "a")
    with pytest.raises(IndexError):
        x.select_scatter(x[0], 0, 3)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        x.index_fill(0, torch.tensor([3]), x[0])
