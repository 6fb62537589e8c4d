"""A round trip that changes no leaf changes nothing, and flattening copies nothing."""

import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import distributions as D
from torch.utils import _pytree

import treetensor as tt
from tests.distributions.stock_programs import largest_allocation, scaled_policy, tanh_policy
from tests.distributions.table import EVERYTHING, assert_same, draw, each, raw
from treetensor import func
from treetensor._compat.patches.broadcast_duals import STOCK_MAKE_DUAL

MAPS = pytest.mark.parametrize("tree_map", [tt.tree_map, _pytree.tree_map], ids=["ours", "stock"])
FLATTENS = pytest.mark.parametrize(
    "flatten", [tt.tree_flatten, _pytree.tree_flatten], ids=["ours", "stock"]
)


def same(x):
    return x


@each(EVERYTHING)
def test_stock_torch_gets_the_object_back_and_nothing_is_copied(make):
    dist = make(raw(5))
    assert _pytree.tree_map(same, dist) is dist
    if type(dist) is D.Chi2:  # torch keeps no `df`, but computes it at each read
        return
    wide = dist.expand((1000, 5))
    for leaves in (tt.tree_leaves(wide), _pytree.tree_leaves(wide)):
        assert all(leaf.untyped_storage().nbytes() < 8 * 1000 for leaf in leaves)


@each(EVERYTHING)
def test_only_the_users_attributes_are_passed_on(make):
    dist = make(raw(3))
    for name in dir(dist):  # fill every cache
        if name in ("probs", "logits", "scale_tril", "covariance_matrix", "precision_matrix"):
            getattr(dist, name)
    draw(dist)
    plain = set(vars(tt.tree_map(same, make(raw(3)))))
    dist.note, dist._step = "mine", 3
    assert set(vars(tt.tree_map(same, dist))) - plain == {"note", "_step"}
    assert tt.tree_structure(dist) == tt.tree_structure(make(raw(3)))
    row = tt.tree_index(tt.stack([dist, dist]), 0)
    assert (row.note, row._step) == ("mine", 3)


def test_an_attribute_with_tensors_is_kept_only_while_it_fits():
    dist = D.Normal(torch.arange(3.0), 1.0)
    dist.rows, dist.first = torch.arange(3), lambda: dist.loc[0]
    assert tt.tree_map(same, dist).rows is dist.rows
    assert _pytree.tree_map(torch.clone, dist).rows is dist.rows
    assert func.grad(lambda w, d: w * d.rows.sum())(torch.ones(()), dist) == 3
    for changed in (tt.tree_index(dist, [2, 0, 1]), _pytree.tree_map(lambda x: x[:2], dist)):
        assert not hasattr(changed, "rows") and not hasattr(changed, "first")


@MAPS
@pytest.mark.parametrize("make", [tanh_policy, scaled_policy])
def test_the_cache_of_a_transform_survives(tree_map, make):
    policy = make()
    value = policy.rsample()
    expected = policy.log_prob(value)
    policy = tree_map(same, tree_map(same, policy))
    assert expected.isfinite().all()
    torch.testing.assert_close(policy.log_prob(value), expected)
    mapped = func.vmap(lambda d, x: d.log_prob(value), (None, 0))(policy, torch.ones(1))
    torch.testing.assert_close(mapped[0], expected)


def shifted(shift):
    return D.TransformedDistribution(D.Normal(0.0, 1.0), D.AffineTransform(shift, 1.0, 0, 1))


@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
def test_a_cache_hides_no_gradient(grad):
    dist = shifted(torch.tensor(2.0))
    value = dist.sample()
    torch.testing.assert_close(
        tt.tree_leaves(grad(lambda d: d.log_prob(value))(dist))[2], value - 2
    )


def test_a_cache_is_not_served_after_a_write():
    dist = shifted(torch.zeros(2))
    value, struct = dist.sample(), tt.TensorStruct({"d": dist})
    struct[:] = {"d": shifted(torch.ones(2))}
    torch.testing.assert_close(struct["d"].log_prob(value), D.Normal(1.0, 1.0).log_prob(value))


@MAPS
def test_a_leaf_that_was_written_to_or_marked_counts_as_changed(tree_map):
    dist = D.Bernoulli(logits=torch.zeros(()))
    assert dist.probs == 0.5
    torch.testing.assert_close(tree_map(lambda x: x.add_(1), dist).probs, dist.logits.sigmoid())
    assert tree_map(torch.Tensor.requires_grad_, dist).probs.requires_grad


def test_a_structure_does_not_follow_a_later_change_of_its_object():
    dist = D.Normal(torch.zeros(2), torch.ones(2))
    leaves, spec = _pytree.tree_flatten(dist)
    dist.loc = torch.ones(2)
    assert _pytree.tree_unflatten(leaves, spec).mean.tolist() == [0, 0]


@FLATTENS
def test_a_structure_and_a_copy_keep_no_other_tensor_alive(flatten):
    dist = scaled_policy()
    dist.extra, value = torch.ones(2), dist.sample()
    held = [
        dist,
        dist.extra,
        dist.base_dist.loc,
        dist.transforms[0].inv(dist.transforms[1].inv(value)),
    ]
    references = [weakref.ref(x) for x in held]
    kept = flatten(dist)[1], tt.tree_map(torch.clone, dist)
    del dist, held, value
    gc.collect()
    assert kept and [reference() for reference in references] == [None] * 4


def test_added_attributes_are_saved_or_refused():
    dist = D.Independent(D.Normal(torch.zeros(2), 1.0), 1)
    dist.note, dist.base_dist.has_rsample = {"by": ["me"]}, False
    text = tt.to_json(dist)
    loaded = tt.from_json(text)
    assert loaded.note == {"by": ["me"]} and not loaded.has_rsample and tt.to_json(loaded) == text
    for name in ("log_prob", "base_dist", "__class__", "_tt_stage"):
        with pytest.raises(tt.FormatError, match="no attribute"):
            tt.from_json(text.replace('"note"', f'"{name}"'))
    for value in (torch.ones(2), print):
        dist.extra = value
        with pytest.raises(tt.FormatError, match="'extra' that was added to this Independent"):
            tt.to_json(dist)


@pytest.mark.parametrize(
    "derivative",
    [
        torch.func.grad,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda fn: lambda d: torch.func.vjp(fn, d)[1](torch.ones(()))[0],
    ],
)
def test_a_stock_gradient_shows_its_leaves_as_they_are(derivative):
    def score(dist):
        return _pytree.tree_map(torch.clone, dist).log_prob(torch.tensor(0))

    assert derivative(score)(D.Categorical(logits=torch.zeros(2))).logits.tolist() == [0.5, -0.5]


@pytest.mark.parametrize("derivative", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
def test_a_distribution_beside_a_stock_gradient_stays_one(derivative):
    found = derivative(lambda x: (x.sum(), D.Categorical(logits=x)), has_aux=True)(torch.ones(2))
    assert found[1].probs.tolist() == [0.5, 0.5]


def test_what_is_remembered_is_not_saved():
    dist = scaled_policy()
    value = dist.sample()
    assert tt.to_json(dist) == tt.to_json(scaled_policy())
    dist.extra, dist.note = torch.ones(2), "mine"
    assert pickle.loads(pickle.dumps(tt.tree_structure(dist))) == tt.tree_structure(scaled_policy())
    assert pickle.loads(pickle.dumps(tt.tree_map(same, dist))).sample().shape == value.shape


def test_attributes_pass_through_compiled_code_without_a_recompile(compiled):
    step = compiled(lambda d: tt.tree_index(d, slice(1)))
    for _ in range(3):
        dist = tanh_policy()
        dist.note, dist.extra, _ = "mine", torch.rand(2), dist.sample()
        assert step(tt.tree_map(same, dist)).note == "mine"
    assert len(compiled.graphs) == 1


def test_a_shared_matrix_is_not_repeated_by_our_own_calls():
    assert largest_allocation(lambda f, x, d: f(x, tt.tree_index(d, slice(1, None))))
    assert largest_allocation(lambda f, x, d: func.grad(f)(x, d))


def test_a_shared_matrix_has_a_gradient_for_each_row():
    loc, value = torch.randn(3, 2), torch.randn(2)
    shared, dense = (
        D.MultivariateNormal(loc, m) for m in (torch.eye(2), torch.eye(2).repeat(3, 1, 1))
    )
    for derive in (func.grad, func.jacfwd, torch.func.grad, torch.func.jacfwd):
        found, expected = (derive(lambda d: d.log_prob(value).sum())(d) for d in (shared, dense))
        torch.testing.assert_close(tt.tree_leaves(found), tt.tree_leaves(expected))


def test_torch_still_refuses_a_broadcast_primal():
    """Once it does not, `_compat/broadcast_duals.py` can go."""
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="memory loc"):
        STOCK_MAKE_DUAL(torch.ones(()).expand(2), torch.rand(2))


def test_a_struct_writes_one_row_of_a_shared_parameter():
    scale = torch.ones(())
    struct = tt.TensorStruct({"d": D.Normal(torch.zeros(3), scale)})
    struct[0] = {"d": D.Normal(1.0, 2.0)}
    assert_same(struct["d"], D.Normal(torch.tensor([1.0, 0, 0]), torch.tensor([2.0, 1, 1])))
    assert scale == 1


@pytest.mark.slow
def test_stock_forward_mode_compiles_if_its_hook_came_before_the_compiler():
    code = """
import torch, treetensor
torch.utils._pytree.tree_flatten(torch.distributions.Normal(0.0, 1.0))
slope = lambda x: torch.func.jvp(torch.exp, (x,), (x + 2,))[1]
assert torch.compile(slope, fullgraph=True, backend="eager")(torch.zeros(())) == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


JOINS = {
    "stack": tt.stack,
    "cat": tt.cat,
    "where": lambda pair: tt.tree_where(torch.tensor([True, False]), *pair),
    "plate": lambda pair: tt.stack(pair, "k"),
    "struct": lambda pair: torch.stack([tt.TensorStruct({"d": d}) for d in pair])["d"],
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
@pytest.mark.parametrize("inner", [False, True])
def test_a_join_needs_equal_added_attributes(join, inner):
    def make(**added):
        dist = D.Normal(torch.zeros(2, 3), 1.0)
        vars(dist).update(added)
        return D.Independent(dist, 1) if inner else tt.tree_index(dist, (slice(None), 0))

    for a, b in [({"step": 1}, {"step": 2}), ({"step": 1}, {}), ({}, {"has_rsample": False})]:
        with pytest.raises(tt.StructureError, match="differ in the attribute"):
            join([make(**a), make(**b)])
    joined = join([make(step=1, has_rsample=True), tt.tree_map(same, make(step=1))])
    assert (joined.base_dist if inner else joined).step == 1
