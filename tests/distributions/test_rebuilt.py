import gc
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D

import treetensor as tt
from tests.distributions.table import EVERYTHING, FAMILIES, assert_same, draw, each, normals, raw
from treetensor import func


def rebuilt(tree):
    return tt.tree_map(lambda x: x, tree)


def test_vmap_returns_an_independent_normal():
    dist = torch.func.vmap(lambda x: D.Independent(D.Normal(x, 1.0), 1))(torch.randn(5, 3))
    assert (dist.batch_shape, dist.event_shape) == ((5,), (3,))


def test_a_categorical_has_one_leaf_before_and_after_reading_probs():
    dist = D.Categorical(logits=torch.randn(3))
    before = tt.tree_structure(dist)
    assert dist.probs.shape == (3,)
    assert tt.tree_structure(dist) == before
    assert tt.tree_paths(dist) == [("logits",)]


def test_a_struct_cuts_the_normal_that_it_holds():
    struct = tt.TensorStruct({"pi": D.Normal(torch.arange(4.0), 1.0), "x": torch.zeros(4, 2)})
    assert_same(struct[1:3]["pi"], D.Normal(torch.tensor([1.0, 2.0]), 1.0))


def test_probs_and_logits_are_different_structures():
    with pytest.raises(tt.StructureError, match="logits"):
        tt.stack([D.Bernoulli(probs=0.5), D.Bernoulli(logits=0.0)])


def test_validation_is_kept_but_is_no_part_of_the_structure(tmp_path):
    lax, strict = D.Bernoulli(0.5, validate_args=False), D.Bernoulli(0.5)
    assert tt.tree_structure(lax) == tt.tree_structure(strict)
    tt.save(lax, tmp_path / "file")
    for dist in (rebuilt(lax), rebuilt(rebuilt(lax)), tt.load(tmp_path / "file")):
        assert dist.log_prob(torch.tensor(0.3)).isfinite()
    with pytest.raises(ValueError, match="support"):
        rebuilt(strict).log_prob(torch.tensor(0.3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_use_without_gradients_loses_none_later(mode):
    logits = torch.randn(3, requires_grad=True)
    dist = tt.tree_map(lambda _: logits, D.Categorical(logits=torch.zeros(3)))
    with mode():
        assert dist.batch_shape == ()
    dist.log_prob(torch.tensor(0)).backward()
    torch.testing.assert_close(logits.grad, torch.eye(3)[0] - logits.softmax(0))


def test_a_first_use_inside_a_transform_spoils_nothing():
    logits = torch.randn(3, requires_grad=True)
    dist = tt.tree_map(lambda _: logits, D.Categorical(logits=torch.zeros(3)))
    for _ in range(2):
        found = func.vmap(func.grad(lambda w, k: w * dist.log_prob(k)))(
            torch.ones(3), torch.arange(3)
        )
        torch.testing.assert_close(found, logits.log_softmax(0))
    dist.log_prob(torch.tensor(0)).backward()
    torch.testing.assert_close(logits.grad, torch.eye(3)[0] - logits.softmax(0))


@each(FAMILIES)
def test_in_place_steps_are_followed_as_torch_follows_them(make, monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)  # the steps move some supports
    x = raw(2)
    target = tt.tree_leaves(make(x + 0.1))
    leaves, treedef = tt.tree_flatten(tt.tree_map(torch.clone, make(x)))
    early, late = treedef.unflatten(leaves), treedef.unflatten(leaves)
    value = draw(make(x))
    early.log_prob(value)
    theirs = built_by_torch(early, leaves)
    theirs.log_prob(value)
    for leaf, new in zip(leaves, target):
        leaf.copy_(new)
    torch.testing.assert_close(early.log_prob(value), theirs.log_prob(value), equal_nan=True)
    # One that has not been used yet follows in full, and so does one that is rebuilt again.
    assert_same(late, make(x + 0.1))
    assert_same(rebuilt(early), make(x + 0.1))


def built_by_torch(dist, leaves):
    cls, names = type(dist), [path[-1] for path in tt.tree_paths(dist)]
    arguments = dict(zip(names, leaves))
    if cls is D.MixtureSameFamily:
        return cls(D.Categorical(logits=leaves[0]), D.Normal(*leaves[1:]))
    if cls in (D.Independent, D.TransformedDistribution):
        return cls(D.Normal(*leaves), 1 if cls is D.Independent else [])
    if "temperature" in arguments and dist.event_shape:
        arguments["temperature"] = arguments["temperature"][0]
    constants = {D.LKJCholesky: {"dim": 3}, D.Multinomial: {"total_count": 4}}
    return cls(**arguments, **constants.get(cls, {}))


def test_an_optimizer_trains_a_normal_through_its_leaves():
    dist = tt.tree_map(torch.nn.Parameter, D.Normal(torch.zeros(2), 1.0))
    optimizer = torch.optim.SGD(tt.tree_leaves(dist), lr=0.1)
    data = 1 + 2 * torch.randn(100, 2)
    for _ in range(400):
        optimizer.zero_grad()
        (-dist.log_prob(data).mean(0).sum()).backward()
        optimizer.step()
    torch.testing.assert_close(dist.mean, data.mean(0), atol=1e-2, rtol=0)
    torch.testing.assert_close(dist.stddev, data.std(0, correction=0), atol=1e-2, rtol=0)


def test_a_broadcast_leaf_is_a_view_that_follows_its_source():
    source = torch.ones(())
    _, scale = tt.tree_leaves(D.Normal(torch.zeros(3), source))
    source.fill_(2)
    assert scale.tolist() == [2, 2, 2]
    shared = torch.ones((), requires_grad=True)
    dist = rebuilt(D.Normal(torch.zeros(3), shared))
    shared.data.fill_(5)
    assert dist.stddev.tolist() == [5, 5, 5]


@pytest.mark.parametrize("used", [False, True])
def test_setting_a_parameter_reaches_the_leaves(used):
    dist = rebuilt(D.Normal(torch.zeros(2), torch.ones(2)))
    if used:
        dist.sample()
    dist.loc = torch.full((2,), 3.0)
    assert dist.mean.tolist() == tt.tree_leaves(dist)[0].tolist() == [3, 3]


def test_holes_and_placeholders_can_be_read_but_not_used():
    dist = tt.tree_map(lambda x: x.shape, D.OneHotCategorical(logits=torch.zeros(2, 3)))
    assert dist.logits == (2, 3)
    assert not hasattr(dist, "shape")
    with pytest.raises(AttributeError, match="other than tensors"):
        dist.sample()
    whole = normals(raw(2))
    chosen, rest = tt.partition(whole)
    assert rest.base_dist.loc is None
    assert_same(tt.combine(chosen, rest), whole)


def test_threads_share_one_unbuilt_distribution():
    original, value = D.Categorical(logits=torch.randn(50, 7)), torch.zeros(50)
    dists, results = [rebuilt(original) for _ in range(100)], []
    barrier = threading.Barrier(4)

    def use():
        for dist in dists:
            barrier.wait(10)
            results.append(dist.log_prob(value))

    threads = [threading.Thread(target=use) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(torch.stack(results), original.log_prob(value).expand(400, 50))


@pytest.mark.parametrize("prepare", [rebuilt, lambda dist: tt.tag(dist, "data")])
def test_a_distribution_is_freed_without_the_garbage_collector(prepare):
    dist = prepare(D.Normal(torch.zeros(3), 1.0))
    dist.sample()
    reference = weakref.ref(dist)
    gc.disable()
    try:
        del dist
        assert reference() is None
    finally:
        gc.enable()


def test_shared_mixture_weights_are_spread_over_the_batch():
    weights, components = D.Categorical(torch.tensor([0.2, 0.3, 0.5])), normals(raw(4)).base_dist
    dist, value = D.MixtureSameFamily(weights, components), torch.randn(4)
    assert tt.tree_paths(dist)[0] == ("mixture_distribution", "probs")
    torch.testing.assert_close(
        tt.tree_index(dist, [3, 1]).log_prob(value[[3, 1]]), dist.log_prob(value)[[3, 1]]
    )


def test_relaxed_categoricals_with_several_temperatures():
    logits, value = torch.randn(3), torch.tensor([0.2, 0.3, 0.5])
    rows = [D.RelaxedOneHotCategorical(torch.tensor([t]), logits=logits) for t in (0.5, 2.0)]
    both, expected = tt.stack(rows), torch.cat([row.log_prob(value) for row in rows])
    torch.testing.assert_close(func.vmap(lambda d: d.log_prob(value))(both), expected)
    torch.testing.assert_close(tt.tree_index(both, 1).log_prob(value), expected[1])
    with pytest.raises(tt.StructureError, match="temperature"):
        both.log_prob(value)


def test_a_temperature_beyond_the_batch_is_refused():
    with pytest.raises(tt.StructureError, match=r"temperature .* \(4,\)"):
        tt.tree_leaves(D.RelaxedBernoulli(torch.ones(4), logits=torch.tensor(0.0)))


def test_a_cat_transform_keeps_its_axis_when_batch_axes_are_added():
    def make(x, dim):
        parts = [D.ExpTransform(), D.AffineTransform(x[..., 4:6], 2.0)]
        return D.TransformedDistribution(normals(x), D.CatTransform(parts, dim, [1, 2]))

    x = raw(3)
    assert_same(tt.stack([make(row, 0) for row in x]), make(x, 1))


def test_a_transform_that_splits_a_batch_axis_refuses_cuts():
    def make(loc):
        parts = [D.ExpTransform(), D.AffineTransform(loc[..., 0], 2.0)]
        return D.TransformedDistribution(D.Normal(loc, 1.0), D.StackTransform(parts, loc.ndim - 1))

    loc = torch.randn(3, 2)
    assert_same(torch.func.vmap(make)(loc), make(loc))
    for dist in (make(loc), D.Independent(make(loc), 1)):
        with pytest.raises(tt.StructureError, match="Independent"):
            tt.tree_index(dist, [1, 0])


def test_bare_affine_transforms_stack():
    transforms = [D.AffineTransform(torch.zeros(2), torch.tensor(s)) for s in (1.0, 3.0)]
    assert tt.stack(transforms)(torch.ones(2, 2)).tolist() == [[1, 1], [3, 3]]


STEPS = {
    "stack": lambda t: tt.stack([t, t], -1 if isinstance(t, D.Distribution) else -2),
    "cat": lambda t: tt.cat([t, tt.tree_index(t, slice(1))]),
    "shuffle": lambda t: tt.tree_index(t, [-1, 0]),
    "row": lambda t: tt.tree_index(tt.tree_index(t, -1), None),
    "vmap": lambda t: torch.func.vmap(lambda row: row)(t),
    "use": lambda t: (draw(t), t)[1] if isinstance(t, D.Distribution) else t,
}


@given(st.sampled_from(list(EVERYTHING)), st.lists(st.sampled_from(list(STEPS)), max_size=5))
def test_any_chain_of_cuts_and_joins_matches_torch(name, steps):
    x = raw(3)
    dist = EVERYTHING[name](x)
    for step in steps:
        x, dist = STEPS[step](x), STEPS[step](dist)
    assert_same(dist, EVERYTHING[name](x))


@pytest.mark.parametrize(
    ("old", "new"),
    [('"scale"', '"log_prob"'), ('"scale"', '"loc"'), ('"depth"', '"size"'), ("Normal", "Gamma")],
)
def test_a_file_with_other_arguments_is_refused(old, new):
    text = tt.to_json(D.Normal(0.0, 1.0))
    assert old in text
    with pytest.raises(tt.FormatError):
        tt.from_json(text.replace(old, new))


@pytest.mark.cuda
@each(FAMILIES)
def test_on_a_gpu(make):
    dist = make(raw(3))
    value, moved = draw(dist), tt.tree_to(dist, "cuda")
    torch.testing.assert_close(moved.log_prob(value.cuda()).cpu(), dist.log_prob(value))
    assert func.vmap(lambda d: d.sample(), randomness="different")(moved).is_cuda
