import pytest
import torch
from torch.distributions import Bernoulli, Normal

import treetensor as tt
from tests.distributed.test_collectives import batch_of
from tests.distributed.world import on_each_rank
from tests.io.support import assert_same
from treetensor.distributed import all_gather, all_reduce, once, shard
from treetensor.estimators import Enumerate, Pathwise


@on_each_rank
def test_parts_cover_the_plate_and_share_its_total(rank, size):
    for rows in (0, 1, 2, 6, 7):
        for total in (None, 1, 100):
            x = torch.randn(4, rows, 2)
            part = shard(tt.tag(x, "model", tt.Plate("data", rows, total)), "data")
            expected = x.tensor_split(size, dim=1)[rank]
            assert torch.equal(tt.untag(part, "model", "data"), expected)
            share = expected.shape[1] / rows if rows else 0
            assert part.plates[0].total == pytest.approx((total or rows) * share)


@on_each_rank
def test_only_values_with_the_plate_are_cut(rank, size):
    x, plain = tt.tag(torch.arange(6), "data"), torch.arange(6)
    other = tt.tag(plain, "model")
    a, c, d, name = shard([x, plain, other, "name"], tt.Plate("data", 6, total=12))
    assert c is plain and d is other and name == "name"
    assert a.plates == (tt.Plate("data", 6 // size, total=12 // size),)


@on_each_rank
def test_tokens_follow_their_rows(rank, size):
    for rows in ([4], [1, 2], [1, 2, 3, 4, 5]):
        batch = batch_of(rows)
        part = tt.untag(shard({"batch": tt.tag(batch, "data")}, "data")["batch"])
        assert_same(part, batch_of(torch.tensor(rows).tensor_split(size)[rank].tolist()))
        assert_same(all_gather(part), batch)


@on_each_rank
def test_refusals(rank, size):
    x = tt.tag(torch.ones(4), "data")
    with pytest.raises(tt.PlateError, match="no 'rows' to shard"):
        shard(x, "rows")
    with pytest.raises(tt.PlateError, match="two plates"):
        shard(x, tt.Plate("data", 5))
    with pytest.raises(tt.PlateError, match="sample plate"):
        shard(tt.sample("z", Bernoulli(0.5), Enumerate()).value, "z")
    with pytest.raises(tt.PlateError, match="before you tag its sequence"):
        shard(tt.tag(batch_of([1, 2]), "data", "time"), "data")


def loss(params, x):
    z = tt.sample("z", tt.vmap(lambda x: Bernoulli(logits=params["w"] @ x))(x), Enumerate())
    cost = (z.value * params["b"] - x.sum()) ** 2
    return tt.expectation([cost, once(params["w"].square().sum())], z)


def loss_by_hand(params, x, total):
    p, target = torch.sigmoid(x @ params["w"]), x.sum(1)
    rows = p * (params["b"] - target) ** 2 + (1 - p) * target**2
    return rows.sum() * (total or len(x)) / len(x) + params["w"].square().sum()


@pytest.mark.parametrize(
    ("rows", "total"), [(6, None), (7, None), (1, None), (7, 100), (1, 9), (5, 1)]
)
@on_each_rank
def test_data_parallel_gradient_is_that_of_one_process(rank, size, rows, total):
    params = {"w": torch.randn(3).double(), "b": torch.randn(()).double()}
    x = torch.randn(rows, 3).double()
    part = shard(tt.tag(x, tt.Plate("data", rows, total)), "data")
    found = all_reduce(tt.func.grad_and_value(loss)(params, part))
    torch.testing.assert_close(found, torch.func.grad_and_value(loss_by_hand)(params, x, total))


@on_each_rank
def test_a_draw_is_sharded_with_its_rows(rank, size):
    logits = torch.randn(5)
    z = tt.sample("z", tt.vmap(lambda x: Bernoulli(logits=x))(tt.tag(logits, "data")), Enumerate())
    z = shard(z, "data")
    torch.testing.assert_close(all_reduce(tt.expectation(z.value, z)), logits.sigmoid().sum())


@on_each_rank
def test_derivatives_pass_through_shard(rank, size):
    def total(x):
        return tt.expectation(shard(tt.tag(x, "data"), "data") ** 2)

    x = torch.randn(5)
    compiled = torch.compile(
        tt.func.grad(lambda w, x: tt.expectation(w * x)), backend="eager", fullgraph=True
    )
    for gradient in (
        tt.func.grad(total),
        torch.func.grad(total),
        tt.func.grad(tt.func.checkpoint(total)),
    ):
        torch.testing.assert_close(all_reduce(gradient(x)), 2 * x)
    found = compiled(torch.ones(()), shard(tt.tag(x, "data"), "data"))
    torch.testing.assert_close(all_reduce(found), x.sum())


@on_each_rank
def test_a_term_outside_the_plate_counts_once_or_is_refused(rank, size):
    whole, prior = tt.tag(torch.arange(5.0), "data"), torch.tensor(2.0)
    rows = shard(whole, "data")
    assert tt.expectation([whole, prior]) == 12
    for reduce in (tt.expectation, tt.marginalize):
        for term in (rows, whole.mean("data") * 0 + rows, tt.vmap(torch.abs)(rows)):
            with pytest.raises(tt.PlateError, match=r"sharded plate 'data'.*once\(term\)"):
                reduce([term, prior])
        found = all_reduce(reduce([rows, 2 * once(prior), once({"a": 3})]))
        torch.testing.assert_close(found, torch.tensor(17.0))
    torch.testing.assert_close(
        all_reduce(tt.expectation([rows.sum("data"), once(prior)])), prior + 10
    )
    assert tt.expectation([whole, prior]) == 12


@on_each_rank
def test_a_marginal_likelihood_of_a_shard_is_a_share(rank, size):
    shift = tt.sample("shift", Normal(0.0, 1.0), Pathwise(2))  # the same on all ranks

    def likelihood(x, plates):
        z = tt.sample("z", Bernoulli(0.25), Enumerate(), plates=plates)
        return tt.marginalize(Normal(z.value + shift.value, 1.0).log_prob(x), z)

    whole = tt.tag(torch.randn(5), "data")
    rows = shard(whole, "data")
    found = tt.expectation([likelihood(rows, rows.plates), once(-shift.log_prob)], shift)
    expected = tt.expectation([likelihood(whole, whole.plates), -shift.log_prob], shift)
    torch.testing.assert_close(all_reduce(found), expected)
    with pytest.raises(tt.PlateError, match="once"):
        tt.expectation([likelihood(rows, rows.plates), -shift.log_prob], shift)
    with pytest.raises(tt.PlateError, match="share the draw 'z'"):
        likelihood(rows, ())


@on_each_rank
def test_each_rank_loads_its_own_rows(rank, size):
    params, x = {"w": torch.randn(3), "b": torch.randn(())}, torch.randn(7, 3)
    own = x.tensor_split(size)[rank]
    rows = tt.tag(own, tt.Plate("data", len(own), total=100 * len(own) / len(x)))
    found = all_reduce(tt.func.grad(loss)(params, rows))
    torch.testing.assert_close(found, torch.func.grad(loss_by_hand)(params, x, 100))
