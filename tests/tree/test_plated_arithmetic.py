"""Updates and reductions with plates, against a loop over the elements."""

import pytest
import torch

import treetensor as tt
from treetensor import func


def tree(dtype=torch.float64):
    return {"w": torch.randn(3, 2).to(dtype), "b": [torch.randn(()).to(dtype)]}


def along(trees, plate="run"):
    return tt.tag(tt.stack(trees), plate)


def elements(plated, plate="run"):
    return tt.unstack(tt.untag(plated, plate))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("plated", range(1, 8))
def test_values_gain_the_plates_of_updates_and_scale(plated, dtype):
    columns = [[tree(dtype) for _ in range(3)] for _ in range(2)] + [list(torch.rand(3))]
    columns = [x if plated >> i & 1 else [x[0]] * 3 for i, x in enumerate(columns)]
    arguments = [along(x) if plated >> i & 1 else x[0] for i, x in enumerate(columns)]
    expected = [tt.apply_updates(*row) for row in zip(*columns)]
    torch.testing.assert_close(elements(tt.apply_updates(*arguments)), expected)


def test_plates_cross_and_holes_stay():
    values, ids = tt.tag(torch.randn(2, 4), "seed"), tt.tag(torch.arange(2), "seed")
    params = tt.TensorStruct({"a": values, "ids": ids, "frozen": torch.ones(1)})
    grads = tt.vmap(func.grad(lambda p: (p["a"] * p["a"]).sum()))(params).data()
    rates = torch.tensor([0.1, 0.2, 0.3])
    new = tt.apply_updates(params, {**grads, "frozen": None}, tt.tag(-rates, "rate"))
    expected = (1 - 2 * rates)[:, None, None] * tt.untag(values)
    torch.testing.assert_close(tt.untag(new["a"]), expected)
    assert new["ids"] is ids and new["frozen"] is params["frozen"]


def test_a_plated_gradient_of_none_is_no_update():
    params = tt.tag({"w": torch.ones(2), "ids": torch.arange(2)}, "run")
    grads = func.grad(lambda p: tt.tree_sum(p["w"], ()))(params)
    new = tt.apply_updates(params, grads, tt.tag(torch.tensor([1.0, 2.0]), "run"))
    assert tt.untag(new["w"]).tolist() == [2, 3] and new["ids"] is params["ids"]
    assert tt.untag(tt.tree_dot(params, grads, "run")).tolist() == [1, 1]


def test_plated_updates_that_do_not_fit():
    w, rows = torch.ones(2), tt.tag(torch.eye(2), "run")
    with pytest.raises(tt.StructureError, match=r"\('w',\) has elements of shape \(\)"):
        tt.apply_updates({"w": w}, {"w": tt.tag(w, "run")})
    with pytest.raises(tt.StructureError, match=r"scale has shape \(2,\).*\(0,\)"):
        tt.apply_updates([w[0]], [w[0]], rows)
    with pytest.raises(tt.StructureError, match="One tensor stands at both"):
        tt.apply_updates([w, w], [rows, tt.tag(torch.eye(2), "other")])
    with pytest.raises(tt.StructureError, match=r"would turn torch\.int64"):
        tt.apply_updates([torch.arange(2)], [rows])
    with pytest.raises(tt.PlateError, match="run"):
        tt.apply_updates([rows], [tt.tag(torch.ones(3, 2), "run")])


@pytest.mark.parametrize("scale", [1, -0.3])
def test_the_fused_update_is_the_general_one(scale):
    params, updates = [torch.randn(2, 3).T, torch.randn(())], [torch.randn(3, 2), torch.randn(())]
    new = tt.apply_updates(params, updates, scale)
    torch.testing.assert_close(new, [x + scale * y for x, y in zip(params, updates)])
    assert new[0].stride() == params[0].stride()


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.complex64, torch.int32], ids=str
)
@pytest.mark.parametrize(
    "reduce", [tt.tree_sum, tt.tree_norm, lambda x, **keep: tt.tree_dot(x, x, **keep)]
)
def test_kept_plates_stay(reduce, dtype):
    shared = [torch.ones(2), 2.0, "text", None, tt.tag(torch.rand(2), "other")]
    rows = [along([tree(dtype), tree(dtype)], "other") for _ in range(3)]
    whole = [along(rows), shared]
    expected = [reduce([row, shared], keep=()) for row in rows]
    for keep in ("run", ["run"], tt.Plate("run", 3)):
        torch.testing.assert_close(elements(reduce(whole, keep=keep)), expected)
    assert tt.untag(reduce(whole, keep=("run", "other"))).shape == (2, 3)
    assert type(reduce(whole, keep=())) is torch.Tensor
    with pytest.raises(tt.PlateError, match=r"keep=\(\).*keep=\('other', 'run'\)"):
        reduce(whole)


def test_the_trees_of_a_dot_may_differ_in_kept_plates():
    rows, other = [tree() for _ in range(3)], tree()
    expected = [tt.tree_dot(row, other) for row in rows]
    for pair in [(along(rows), other), (other, along(rows))]:
        torch.testing.assert_close(elements(tt.tree_dot(*pair, keep="run")), expected)
        with pytest.raises(tt.StructureError, match=r"\('w',\)"):
            tt.tree_dot(*pair, keep=())
        with pytest.raises(tt.PlateError, match="keep="):
            tt.tree_dot(*pair)
    with pytest.raises(tt.StructureError, match=r"\('w',\) has the plates \['other'\]"):
        tt.tree_dot(along(rows), along(rows, "other"), keep="run")


def test_a_reduction_under_vmap_needs_no_keep():
    rows = [tree() for _ in range(3)]
    found = elements(tt.vmap(tt.tree_norm)(along(rows)))
    torch.testing.assert_close(found, [tt.tree_norm(row) for row in rows])


def test_tree_map_acts_on_elements():
    def fn(x, rate):
        return rate * (x - x.mean())

    rows, rates = [tree() for _ in range(3)], torch.rand(3)
    expected = [tt.tree_map(lambda x, r=r: fn(x, r), row) for row, r in zip(rows, rates)]
    found = tt.tree_map(lambda x: fn(x, tt.tag(rates, "run")), along(rows))
    torch.testing.assert_close(elements(found), expected)
    shapes = tt.tree_map_with_path(lambda path, x: (path, x.shape), along(rows))
    assert shapes == {"w": (("w",), (3, 2)), "b": [(("b", 0), ())]}
    assert tt.tree_leaves(along(rows))[0].shape == (3, 2, 3)


def test_tree_map_sees_a_plated_gradient_of_none_as_none():
    params = tt.tag({"w": torch.ones(2), "ids": torch.arange(2)}, "run")
    grads = func.grad(lambda p: p["w"].sum("run"))(params)
    assert len(tt.tree_leaves(tt.tree_map(torch.neg, grads))) == 1
    assert tt.tree_map(lambda _, g: g is None, params, grads) == {"w": False, "ids": True}


def test_a_kept_norm_of_zero_has_gradient_zero():
    def total(x):
        return tt.tree_norm([tt.tag(x, "run")], keep="run").sum("run")

    x = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    torch.testing.assert_close(func.grad(total)(x), x / 5)


@pytest.mark.parametrize(
    ("keep", "message"), [("rnu", "no value"), (tt.Plate("run", 5), "size 2"), (0, "their names")]
)
def test_a_wrong_keep(keep, message):
    with pytest.raises(tt.PlateError, match=message):
        tt.tree_sum(along([tree(), tree()]), keep)


@pytest.mark.slow
def test_plated_arithmetic_compiles(compiled):
    def normalise(params, grads):
        return tt.apply_updates(params, grads, 1 / tt.tree_norm(grads, keep="run"))

    arguments = [torch.randn(2)], [tt.tag(torch.randn(3, 2), "run")]
    assert tt.tree_allclose(compiled(normalise)(*arguments), normalise(*arguments))
