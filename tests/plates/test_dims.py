"""Each entry of the tables of functions with a `dim`, over element axes and over plates."""

import pytest
import torch
from torch.nn import functional

import treetensor as tt
from tests.plates.oracle import arg, assert_agrees, assert_same
from treetensor._plates.ops.dim_functions import REDUCTIONS, SCANS

# torch has no batching rule for quantiles, and says so as it loops.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop.*quantile")
SIZES = {"a": 3, "b": 3, "u": 1, "v": 1}
FIRST = {"kthvalue": 1, "quantile": 0.3, "nanquantile": 0.3, "norm": 3, "roll": 1}
FUNCTIONS = {
    "linalg_vector_norm": lambda x, dim, **kw: torch.linalg.vector_norm(x, 3, dim, **kw),
    "normalize": lambda x, dim: functional.normalize(x, 3, dim),
    "softmin": functional.softmin,
    "special_log_softmax": torch.special.log_softmax,
    "special_logsumexp": torch.special.logsumexp,
    "special_softmax": torch.special.softmax,
    "std_mean": lambda x, dim, **kw: torch.std_mean(x, dim, correction=0, **kw),
    "var_mean": lambda x, dim, **kw: torch.var_mean(x, dim, correction=0, **kw),
}
METHODS = {
    "aminmax": lambda x, dim, **kw: x.detach().aminmax(dim=dim, **kw),
    "std": lambda x, dim, **kw: x.std(dim, correction=0, **kw),
    "var": lambda x, dim, **kw: x.var(dim, correction=0, **kw),
}
SEVERAL = "all amax amin any count_nonzero flip logsumexp mean nanmean nansum norm std sum var"
# torch's parser never sees a name that goes to a method, or to a function written in Python.
NAMED = sorted({*REDUCTIONS, *SCANS} - set(FUNCTIONS) | {"normalize", "softmin"})


def caller(name):
    first = [FIRST[name]] if name in FIRST else []

    def method(x, dim, **options):
        return getattr(x, name)(*first, dim, **options)

    return FUNCTIONS.get(name) or METHODS.get(name, method)


@pytest.mark.parametrize("name", [*REDUCTIONS, *SCANS])
def test_a_number_counts_the_axes_of_one_element(name):
    call = caller(name)
    options = [{}, {"keepdim": True}] if name in REDUCTIONS and name != "count_nonzero" else [{}]
    for names, shape, constant in [("ba", (3, 3), ""), ("ua", (3, 1), "b"), ("u", (3,), "")]:
        x = arg(SIZES, names, shape, constant=constant)
        for dim in (0, -1):
            for kw in options:
                assert_agrees(lambda x, dim=dim, kw=kw: call(x, dim, **kw), [x], SIZES)


@pytest.mark.parametrize("name", sorted({*REDUCTIONS, *SCANS} - {"roll", "count_nonzero"}))
def test_elements_with_no_axis(name):
    for dim in (0, -1):
        assert_agrees(lambda x, dim=dim: caller(name)(x, dim), [arg(SIZES, "ab")], SIZES)


@pytest.mark.parametrize("name", sorted(set(REDUCTIONS) & set(dir(torch)) - {*FIRST, "logsumexp"}))
def test_without_a_dim_only_the_element_is_reduced(name):
    x = arg(SIZES, "ab", (3, 3))
    assert_agrees(lambda x: getattr(torch, name)(x.detach()), [x], SIZES)


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("plate", ["a", "b", "u"])
@pytest.mark.parametrize(("names", "constant"), [("abu", ""), ("au", "b")])
def test_a_name_acts_along_its_plate(name, plate, names, constant):
    x = arg(SIZES, names, (3,), constant=constant)
    full = x.data[:, None].expand(3, 3, 1, 3) if constant else x.data
    expected = tt.tree_leaves(caller(name)(full, "abu".index(plate)))
    left = [n for n in "abu" if n != plate or name in SCANS]
    result = tt.tree_leaves(caller(name)(x.plated(SIZES), plate), tt.is_plated)
    assert all([p.name for p in value.plates] == left for value in result)
    assert_same([tt.untag(value) for value in result], expected, [x.data])


@pytest.mark.parametrize("name", SEVERAL.split())
def test_names_and_numbers_mix(name):
    x = arg(SIZES, "abuv", (3, 3))
    result = caller(name)(x.plated(SIZES), ("v", tt.Plate("b", 3), -1, "u"))
    assert_same([tt.untag(result)], [caller(name)(x.data, (3, 1, -1, 2))], [x.data])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.flip(0, -1),
        lambda x: x.flip(dims=[-1]),
        lambda x: x.roll((1, 2), (0, -1)),
        lambda x: x.roll(1),
        lambda x: x.sum(axis=-1),
        lambda x: x.sum(0, True),
        lambda x: x.sum([]),
        lambda x: x.sum(None, keepdim=True),
        lambda x: x.sum(-1, dtype=torch.float32),
        lambda x: x.std(False),
        lambda x: x.norm("nuc", (0, 1)),
        lambda x: x.sort(descending=True),
        lambda x: x.max(0).indices,
        lambda x: torch.max(x, x.T),
        lambda x: torch.sum(input=x, dim=-1),
        lambda x: torch.softmax(x, -2),
        lambda x: functional.log_softmax(x, dim=-1),
        lambda x: functional.normalize(x),
        lambda x: x.quantile(torch.tensor([0.2, 0.7], dtype=x.dtype), -1),
    ],
)
def test_other_ways_to_give_a_dim(fn):
    assert_agrees(fn, [arg(SIZES, "ab", (3, 3))], SIZES)


def test_a_scalar_rolls_onto_itself():
    assert_agrees(lambda x: x.roll(-1), [arg(SIZES, "ab")], SIZES)


def test_the_last_plate_leaves_a_plain_tensor_even_with_keepdim():
    data = torch.randn(3, 2, 4)
    x = tt.tag(data, "a")
    torch.testing.assert_close(x.sum("a", keepdim=True), data.sum(0))
    torch.testing.assert_close(x.sum(("a", 0), keepdim=True), data.sum((0, 1))[None])


def test_a_total_is_not_applied():
    assert tt.tag(torch.ones(3), tt.Plate("a", 3, total=30)).sum("a") == 3


def test_an_empty_plate():
    x = tt.tag(torch.ones(0, 2), "a")
    assert x.sum("a").tolist() == [0, 0]
    assert tt.untag((x * tt.tag(torch.ones(4), "b")).softmax(0)).shape == (0, 4, 2)
    assert tt.untag(x @ torch.ones(2, 5)).shape == (0, 5)
    assert tt.untag(tt.vmap(lambda x: x.sum(0, True) + torch.ones(3))(x)).shape == (0, 3)
    assert tt.untag(tt.deterministic(torch.neg, flatten_plates=True)(x)).shape == (0, 2)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    "name", "aminmax argmax argmin kthvalue max median min mode nanmedian prod quantile".split()
)
def test_a_reduction_of_one_axis_merges_several_plates(name, keepdim):
    x = arg(SIZES, "abuv", (2, 4))
    merged = x.data.permute(0, 3, 5, 1, 4, 2).flatten(3)
    expected = tt.tree_leaves(caller(name)(merged, -1))
    result = caller(name)(x.plated(SIZES), ("b", 0, "u"), keepdim=keepdim)
    found = [tt.untag(value, "a", "v") for value in tt.tree_leaves(result, tt.is_plated)]
    assert_same(found, [y.unsqueeze(2) if keepdim else y for y in expected], [x.data])


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
@pytest.mark.parametrize("dim", ["b", ("b", "u"), ("a", "b", "u")])
@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_a_tensor_of_quantiles(name, dim, shape, keepdim):
    x, q = arg(SIZES, "abu", (5,)), torch.rand(shape, dtype=torch.float64, requires_grad=True)
    left = [n for n in "abu" if n not in dim]
    data = tt.untag(x.plated(SIZES), *dim, *left).flatten(0, len(dim) - 1)
    found = tt.untag(getattr(x.plated(SIZES), name)(q, dim, keepdim=keepdim), *left)
    found = found.movedim(len(left), 0) if shape else found  # q's axis is the element's first
    assert_same([found], [getattr(data, name)(q, 0)], [x.data, q])


def test_plated_quantiles_are_refused():
    with pytest.raises(tt.PlateError, match="a plain q"):
        tt.tag(torch.ones(3), "a").quantile(tt.tag(torch.rand(2), "q"), "a")
