"""A TensorDict, a lazy stack and a tensorclass follow tensordict's own rules."""

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass
from torch.testing import assert_close

import treetensor as tt
from tests.wrappers import Pair
from treetensor import func


@tensorclass
class Sample:
    x: torch.Tensor
    word: str
    step: torch.Tensor
    unset: torch.Tensor = None


def dense(words="xyz", start=0.0):
    x = torch.arange(6.0).view(3, 2) + start
    inner = TensorDict({"y": x + 1}, [3, 2])
    entries = {"x": x, "word": NonTensorStack(*words), "split": words, "inner": inner}
    return TensorDict({**entries, "step": torch.arange(3)}, [3])


def lazy(words="xyz", start=0.0):
    return lazy_stack(list(dense(words, start).unbind(0)))


def sample(words="xyz", start=0.0):
    td = dense(words, start)
    return Sample(td["x"], NonTensorStack(*words), td["step"], batch_size=[3])


@pytest.fixture(params=[dense, lazy, sample])
def build(request):
    return request.param


def content(td):
    """Every batch size and value, as Python data."""
    if isinstance(td, torch.Tensor) or type(td).__name__.startswith("NonTensor"):
        return td.tolist()
    return tuple(td.batch_size), {key: content(value) for key, value in td.items()}


MASK = torch.tensor([True, False, True])
INDICES = [[2, 0, 1], 1, slice(1, None), MASK, None, (..., 0), torch.tensor([[0, 2], [1, 1]])]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_index(build, index):
    assert content(tt.tree_index({"td": build()}, index)["td"]) == content(build()[index])


def test_the_strings_follow_their_rows():
    assert list(tt.tree_index(dense(), [2, 0, 1])["word"]) == ["z", "x", "y"]
    found = tt.tree_index(dense().exclude("step"), ([2, 0], 1))
    assert (list(found["word"]), found["x"].tolist()) == (["z", "x"], [5, 1])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_stack_and_unstack(build, dim):
    parts = [build(), build("pqr", 10), build("abc", 20), build()]
    joined = tt.stack(parts, dim)
    assert content(joined) == content(torch.stack(parts, dim))
    assert [content(x) for x in tt.unstack(joined, dim)] == [content(x) for x in parts]


def test_stack_of_three_has_the_batch_size_of_torch(build):
    assert tt.stack([build()] * 3).batch_size == (3, 3)
    assert content(tt.stack(tt.unstack(build()))) == content(build())


def test_cat_and_where(build):
    a, b = build(), build("pqr", 10)
    assert content(tt.cat([a, b])) == content(torch.cat([a, b]))
    assert type(tt.cat([a, b])) is type(a)
    assert content(tt.tree_where(MASK, a, b)) == content(torch.stack([a[0], b[1], a[2]]))
    assert content(tt.tree_where(False, a, b)) == content(b)


def test_keys_pair_in_any_order_and_names_follow():
    a = TensorDict({"p": torch.zeros(2), "q": torch.ones(2)}, [2], names=["row"])
    b = TensorDict({"q": torch.ones(2), "p": torch.zeros(2)}, [2], names=["row"])
    assert tt.cat([a, b])["q"].tolist() == [1] * 4
    assert tt.stack([a, b]).names == [None, "row"]


def test_axes_beyond_the_batch_are_those_of_the_entries():
    td = TensorDict({"x": torch.arange(6).view(3, 2)}, [])
    assert tt.tree_index(td, [2])["x"].tolist() == [[4, 5]]
    assert tt.cat([td, td])["x"].shape == (6, 2)
    td = TensorDict({"x": td["x"], "word": NonTensorStack(*"xyz")}, [3])
    wide = tt.cat([td, td], 1)
    assert (wide["x"].shape, list(wide["word"])) == ((3, 4), list("xyz"))


def test_no_tensor_at_all():
    td = TensorDict({"split": "train"}, [3])
    assert tt.cat([td, td]).batch_size == (6,)
    assert tt.stack([td, td]).batch_size == (2, 3)


def test_ragged_members():
    members = [TensorDict({"x": torch.ones(n)}, []) for n in (1, 2, 3)]
    td = lazy_stack(members)

    def sizes(rows):
        return [len(row["x"]) for row in rows]

    assert sizes(tt.tree_index(td, [2, 0]).unbind(0)) == [3, 1]
    assert sizes(tt.unstack(tt.cat([td, td]))) == [1, 2, 3] * 2
    with pytest.raises(tt.StructureError, match=r"td.unbind\(td.stack_dim\)"):
        func.vmap(lambda row: row["x"].sum())(td)
    assert sizes(td.unbind(td.stack_dim)) == [1, 2, 3]


def test_vmap(build):
    def double(row):
        assert row.batch_size == ()
        return row, 2 * row.get("x")

    same, doubled = func.vmap(double)(build())
    assert content(same) == content(build())
    assert_close(doubled, 2 * build().get("x"))


def test_vmap_refuses_strings_that_it_would_misplace():
    td = tt.stack([dense(), dense("pqr"), dense("abc")])
    with pytest.raises(tt.StructureError, match=r"td.filter_non_tensor_data\(\)"):
        func.vmap(lambda row: row, 0, 1)(td)
    found = func.vmap(lambda row: row, 0, 1)(td.filter_non_tensor_data())
    assert_close(found["x"], td["x"].transpose(0, 1))


def test_tag(build):
    plated = tt.tag(build(), "row")
    assert plated.batch_size == ()
    assert_close(tt.untag(tt.tree_leaves(plated, tt.is_plated)[0]), build().get("x"))


def test_scan(build):
    total, rows = func.scan(lambda c, row: (c + row.get("x"), row), torch.zeros(2), build())
    assert total.tolist() == [6, 9]
    assert content(rows) == content(build())


def test_grad_and_update(build):
    td = build()
    gradient = func.grad(lambda p: p.get("x").square().sum())(td)
    assert_close(gradient.get("x"), 2 * td.get("x"))
    assert gradient.batch_size == (3,)
    assert tt.tree_dot(gradient, td) == 110
    stepped = tt.apply_updates(td, gradient, -0.5)
    td.set("x", torch.zeros(3, 2))
    assert content(stepped) == content(td)


def test_the_derivatives_of_an_integer_entry_are_none():
    td = TensorDict({"w": torch.tensor([1.0, 2.0]), "step": torch.tensor(3)}, [])

    def cube(p):
        return (p["w"] ** p["step"]).sum()

    gradient = func.grad(cube)(td)
    assert (gradient["w"].tolist(), gradient["step"]) == ([3, 12], None)
    assert func.jvp(cube, (td,), (gradient,))[1] == 153
    assert func.vjp(cube, td)[1](torch.tensor(1.0))[0]["w"].tolist() == [3, 12]
    assert func.hessian(cube)(td)["w"]["w"].tolist() == [[6, 0], [0, 12]]


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobians(jacobian):
    of_sum = jacobian(lambda p: p["x"].sum(0))
    expected = torch.eye(2)[:, None].expand(2, 3, 2)
    assert_close(of_sum(dense())["x"], expected)
    with pytest.raises(tt.StructureError, match=r"td.contiguous\(\)"):
        of_sum(lazy())
    assert_close(of_sum(lazy().contiguous())["x"], expected)


def test_casts_partition_and_comparison(build):
    td = build()
    half = tt.tree_to(td, torch.half)
    assert (half.get("x").dtype, half.get("step").dtype) == (torch.half, torch.int64)
    assert content(half) == content(tt.combine(*tt.partition(td))) == content(td)
    assert tt.tree_allclose(td, tt.tree_detach(td))


def test_strings_that_differ_are_not_close():
    assert not tt.tree_allclose(sample(), sample("xyq"))


def test_numpy_masks_and_indices():
    assert list(tt.tree_where(np.array([True, False, True]), dense(), dense("pqr"))["word"]) == [
        *"xqz"
    ]


def test_a_compiled_gradient_with_an_integer_entry(compiled):
    gradient = compiled(func.grad(lambda p: p["x"].sum()))(dense().select("x", "step"))
    assert (gradient["x"].tolist(), gradient["step"]) == ([[1, 1]] * 3, None)


def test_a_tensordict_becomes_a_struct():
    td = dense().exclude("word", "split")
    s = tt.TensorStruct(td)
    assert s.keys() == ["x", ("inner", "y"), "step"] and s["inner", "y"] is td["inner", "y"]
    assert torch.equal(tt.TensorStruct(lazy_stack(list(td.unbind(0)))), s)
    written = s.clone()
    written[0] = td[2]
    assert torch.equal(written, s[[2, 1, 2]]) and torch.equal(s.at[0].set(td[2]), written)
    assert type(tt.TensorStruct({"held": td})["held"]) is TensorDict
    with pytest.raises(TypeError, match=r"str at path \('split',\)"):
        tt.TensorStruct(dense().exclude("word"))
    with pytest.raises(tt.StructureError, match=r"tt\.TensorStruct\(mapping\)"):
        tt.pad([td, td])


def test_a_wrapper_refuses_to_move_tensors_without_their_strings(build):
    with pytest.raises(tt.StructureError, match=r"'b'.*would not follow"):
        Pair(torch.ones(3, 2), build()).slice_batch([2, 0])
    with pytest.raises(tt.StructureError, match=r"'b', 'in'.*would not follow"):
        tt.cat([Pair(torch.ones(3, 2), {"in": build()})] * 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.flip(0),
        lambda s: s.at[0].set({"b": s["b"][1]}),
        lambda s: s.__setitem__(0, {"b": s["b"][1]}),
    ],
)
def test_a_struct_refuses_to_move_rows_within_the_members_of_a_lazy_stack(call):
    s = tt.TensorStruct({"b": lazy().select("x")})
    with pytest.raises(tt.StructureError, match=r"'b'.*would not follow"):
        call(s)
    assert s.double()["b"]["x"][:, 0].tolist() == [0, 2, 4]


def test_wrappers_and_structs_take_what_is_safe():
    class Holder(tt.TensorWrapper):
        x: torch.Tensor
        td: object = tt.field(batch=None)

    assert list(Holder(torch.ones(3, 2), dense()).slice_batch([0]).td["word"]) == ["x", "y", "z"]
    s = tt.TensorStruct({"b": dense().select("x")})
    assert s.flip(0)["b"]["x"][:, 0].tolist() == [4, 2, 0]
    s[:] = {"b": s["b"][[2, 1, 2]]}
    assert s["b"]["x"][:, 0].tolist() == [4, 2, 4]
