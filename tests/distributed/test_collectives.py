import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributions import Categorical, Independent, Normal

import treetensor as tt
from tests.corpus import CORPUS
from tests.distributed.world import on_each_rank
from tests.io.support import assert_same
from treetensor.distributed import all_gather, all_reduce, broadcast, shard


class Batch(tt.TensorWrapper):
    ids: torch.Tensor
    tokens: list
    scores: torch.Tensor = tt.field(batch=1, sequence=0)
    language: str = "en"


def batch_of(rows):
    ids = torch.tensor(rows, dtype=torch.long)[:, None] * 10 + torch.arange(2)
    return Batch(ids, [[f"é{i}" for i in row] for row in ids.tolist()], ids.T / 2)


def seeded(build, size):
    """The tree that each rank has."""
    return [(torch.manual_seed(rank), build())[1] for rank in range(size)]


def added(*values):
    return functools.reduce(lambda a, b: a + b, values)


@on_each_rank
def test_corpus(rank, size):
    for name, build in CORPUS.items():
        trees = seeded(build, size)
        before = tt.tree_map(torch.clone, trees[rank])
        total, expected = all_reduce(trees[rank]), tt.tree_map(added, *trees)
        assert tt.tree_structure(total) == tt.tree_structure(expected), name
        for a, b in zip(tt.tree_leaves(total), tt.tree_leaves(expected)):
            loose = {"atol": 0.05, "rtol": 0.05} if b.dtype is torch.bfloat16 else {}
            torch.testing.assert_close(a, b, **loose)
        assert_same(broadcast(trees[rank], src=size - 1), trees[-1])
        assert_same(all_gather(trees[rank]), tt.cat(trees))
        assert_same(trees[rank], before)


@on_each_rank
def test_each_op_on_each_dtype(rank, size):
    truths = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    values = torch.randint(4, (size, 20))
    for op, truth in truths.items():
        found = all_reduce([values[rank].to(dtype) for dtype in dtypes], op)
        assert_same(found, [truth(values, 0).to(dtype) for dtype in dtypes])
    assert all_reduce(torch.tensor(2**60 + 1)).item() == size * (2**60 + 1)


@on_each_rank
def test_a_nan_on_any_rank_is_the_min_and_the_max(rank, size):
    for source in range(size):
        values = torch.randn(size, 40)
        values[source, :30], values[:, -1], values[0, -2] = torch.nan, -torch.inf, torch.inf
        parts = [
            values.to(x) for x in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        ]
        for op, truth in {"min": torch.amin, "max": torch.amax}.items():
            found = all_reduce([x[rank] for x in parts], op)
            expected = [truth(x, 0) for x in parts]
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert all_reduce(torch.zeros(0), "max").shape == (0,)


class Counted(tt.TensorWrapper):
    x: torch.Tensor
    count: object = None
    version: int = tt.field(static=True, default=2)


@on_each_rank
def test_a_sum_or_a_product_refuses_python_numbers(rank, size):
    x = torch.ones(2)
    numbers = [{"x": x, "count": n} for n in (5, 0.5, np.int64(5))]
    for tree in (*numbers, Counted(x, 5), Counted(x, [5, 5])):
        for op in ("sum", "prod"):
            with pytest.raises(tt.StructureError, match=r"number at path \('count',\).*tensor"):
                all_reduce(tree, op)
        for op in ("mean", "min", "max"):
            assert_same(all_reduce(tree, op), tree)
    found = all_reduce([Counted(x, torch.tensor(5)), "name", True, None])
    assert_same(found, [Counted(x * size, torch.tensor(5 * size)), "name", True, None])


@on_each_rank
def test_no_tensor_waits_for_the_cycle_collector(rank, size):
    def refused(tree):
        try:
            all_reduce(tree, "median" if rank else "sum")
        except ValueError:
            return None

    def references(call):
        tree = [batch_of([1]), tt.TensorStruct({"p": Normal(torch.ones(2), 1.0)})]
        return [weakref.ref(x) for x in tt.tree_leaves([tree, call(tree)])]

    gc.disable()
    try:
        for call in (all_reduce, broadcast, all_gather, refused):
            assert not any([x() is not None for x in references(call)]), call
    finally:
        gc.enable()


@on_each_rank
def test_mean(rank, size):
    def tree(x):
        return [torch.tensor(x), torch.tensor([x * 1j]), np.array([x]), torch.tensor(6e4).half()]

    assert_same(all_reduce(tree(float(rank)), "mean"), tree((size - 1) / 2))


@on_each_rank
def test_keys_pair_by_name_and_keep_their_own_order(rank, size):
    items = [("a", torch.tensor([1.0])), ("b", torch.tensor([10.0]))][:: -1 if rank else 1]
    for kind in (dict, lambda items: tt.TensorStruct(dict(items))):
        tree = kind(items)
        assert list(all_reduce(tree).keys()) == list(tree.keys())
        assert all_reduce(tree)["b"].item() == 10 * size
        assert broadcast(tree)["b"].item() == 10
        assert all_gather(tree)["b"].tolist() == [10] * size


@on_each_rank
def test_shared_tensors_are_kept_and_counted_once(rank, size):
    x = torch.ones(2)
    for call in (all_reduce, broadcast, all_gather):
        a, b, equal = call([x, x.view(2), x.clone()])
        assert a is b and a is not equal
    assert all_reduce([x, x])[1].tolist() == [size, size]
    part = torch.ones(rank)
    a, b = all_gather([part, part[:]])
    assert a is b


@on_each_rank
def test_sharing_on_one_rank_only(rank, size):
    x = torch.ones(1)
    tree = [x, x * 2 if rank else x]
    assert [y.item() for y in all_reduce(tree)] == [size, 2 * size - 1]
    assert [y.tolist() for y in all_gather(tree)] == [[1] * size, [1] + [2] * (size - 1)]
    a, b = broadcast(tree, 0)
    assert a is b
    assert [y.item() for y in broadcast(tree, 1)] == [1, 2]


@on_each_rank
def test_results_share_nothing_with_each_other_or_the_input(rank, size):
    tree = [torch.ones(2), torch.ones(2)]
    for call in (all_reduce, broadcast, all_gather):
        weight, counter = call(tree)
        loss = weight.requires_grad_().square().sum()
        counter.add_(1)
        loss.backward()
        assert tree[1].tolist() == [1, 1]


@on_each_rank
def test_broadcast_carries_python_data_and_parameters(rank, size):
    def tree(rank):
        weight = torch.nn.Parameter(torch.full((2,), float(rank)))
        data = {"step": rank, "best": rank or None, "names": np.array(["x" * (rank + 1)])}
        return [batch_of([rank, 7]).replace(language=str(rank)), weight, data, torch.relu]

    assert_same(broadcast(tree(rank), src=1), tree(1))
    stacked = broadcast(tt.stack(tt.unstack(batch_of([rank, 7]))))
    assert tt.pad([stacked, stacked]).ids.shape == (4, 2)


@on_each_rank
def test_gather_uneven_and_empty_parts_with_their_tokens(rank, size):
    for parts in ([[], [1, 2], [3]], [[1], [2, 3, 4], []], [[], [], []]):
        whole = [row for part in parts[:size] for row in part]
        assert_same(all_gather(batch_of(parts[rank])), batch_of(whole))


@on_each_rank
def test_gather_distributions_and_plated_values(rank, size):
    def tree(x):
        plated = tt.tag(x.T, "model")
        return Independent(Normal(x, 1.0), 1), Categorical(probs=x), plated, x.numpy()

    whole = torch.ones(size * (size + 1) // 2, 2).cumsum(0)
    found = all_gather(tree(whole.split(list(range(1, size + 1)))[rank]))
    assert_same(found, tree(whole))
    assert found[0].batch_shape == (len(whole),)


@on_each_rank
def test_one_collective_for_each_dtype(rank, size):
    tree = [torch.ones(3, dtype=dtype) for dtype in (torch.float32, torch.int64) * 100]
    names = ["all_gather", "all_reduce", "broadcast"]
    # Each call begins with one all_gather of digests.
    for call, expected in {
        all_reduce: [1, 2, 0],
        broadcast: [1, 0, 1],
        all_gather: [2, 0, 0],
    }.items():
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
        with mock.patch.multiple(dist, **spies):
            call(tree)
        assert [spy.call_count for spy in spies.values()] == expected


@on_each_rank
def test_subgroup(rank, size):
    members = list(range(size))[-2:]
    group, x = dist.new_group(members), torch.tensor([rank])
    if rank not in members:
        with pytest.raises(ValueError, match="not in this group"):
            all_reduce(x, group=group)
        return
    assert all_reduce(x, group=group).item() == sum(members)
    assert broadcast(x, size - 1, group).item() == size - 1
    assert all_gather(x, group).tolist() == members
    part = tt.distributed.shard(tt.tag(torch.tensor(members), "data"), "data", group)
    assert tt.untag(part).tolist() == [rank]


@on_each_rank
def test_the_rows_of_a_sharded_plate_are_not_paired_across_ranks(rank, size):
    rows = torch.arange(6.0)
    part = shard(tt.tag(rows, "data"), "data")
    for call in (all_reduce, all_gather):
        with pytest.raises(tt.PlateError, match="untag"):
            call({"x": part})
    assert torch.equal(all_gather(tt.untag(part)), rows)
    assert all_reduce(part.sum("data")) == 15


@on_each_rank
def test_rows_are_padded_to_the_longest_on_any_rank(rank, size):
    row = torch.ones(1, rank + 1)
    length = all_reduce(torch.tensor(row.shape[1]), "max").item()
    padded = torch.nn.functional.pad(row, (0, length - row.shape[1]))
    assert all_gather(padded).equal(torch.ones(size, size).tril())


@on_each_rank
def test_each_thread_has_its_own_group(rank, size):
    def work(number, group):
        return [all_reduce(torch.full((number,), i), group=group).sum().item() for i in range(5)]

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, (1, 2), [dist.new_group(), dist.new_group()]))
    assert found == [[number * i * size for i in range(5)] for number in (1, 2)]
