"""torch's own DDP, FSDP2 and DTensor, with our nodes going in and out."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import treetensor as tt
from tests.distributed.world import on_each_rank
from treetensor.distributed import all_reduce, once, shard


class Features(tt.TensorWrapper):
    hidden: torch.Tensor
    names: list


# How to put a tensor in each kind of node, and how to get it out.
NODES = {
    "struct": (lambda x: tt.TensorStruct({"in": {"x": x}}), lambda node: node["in", "x"]),
    "wrapper": (lambda x: Features(x, ["row"] * len(x)), lambda node: node.hidden),
    "plated": (lambda x: tt.tag(x, "data"), tt.untag),
    "struct_of_distribution": (
        lambda x: tt.TensorStruct({"policy": torch.distributions.Normal(x, 1.0)}),
        lambda node: node["policy"].loc,
    ),
    "struct_of_wrapper": (
        lambda x: tt.TensorStruct({"f": Features(x, ["row"] * len(x))}),
        lambda node: node["f"].hidden,
    ),
}


class Block(nn.Module):
    def __init__(self, kind, unused):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(4, 4)
        self.unused = nn.Linear(4, 4) if unused else None

    def forward(self, node):
        wrap, unwrap = NODES[self.kind]
        return wrap(self.linear(unwrap(node)).tanh())


def train(model, kind, batches):
    wrap, unwrap = NODES[kind]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in batches:
        optimizer.zero_grad()
        (unwrap(model(wrap(x))) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", NODES)
@pytest.mark.parametrize("how", ["ddp", "ddp_unused", "fsdp"])
@on_each_rank
def test_training_matches_one_process(rank, size, how, kind):
    alone = nn.Sequential(*[Block(kind, unused=how == "ddp_unused") for _ in range(2)])
    model, batches = copy.deepcopy(alone), torch.randn(3, 6, 4)
    if kind == "plated":  # FSDP2 fears writes to a view, which a Plated refuses
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    if how == "fsdp":
        mesh = init_device_mesh("cpu", (size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, find_unused_parameters=how == "ddp_unused")
    train(alone, kind, batches)
    train(model, kind, batches.chunk(size, dim=1)[rank])
    found = [p.full_tensor() if how == "fsdp" else p for p in model.parameters()]
    torch.testing.assert_close(found, list(alone.parameters()))


class Objective(nn.Linear):
    def forward(self, rows, reduce, share=lambda term: term):
        logits = nn.functional.linear(rows, self.weight, self.bias)[0]
        z = tt.sample("z", torch.distributions.Bernoulli(logits=logits), tt.estimators.Enumerate())
        return reduce([z.value * rows.sum(), share(self.weight.square().sum())], z)


@pytest.mark.parametrize("how", ["ddp", "fsdp", "by hand"])
@on_each_rank
def test_the_backward_pass_of_a_shard_gives_the_gradient_of_one_process(rank, size, how):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    for reduce, count in [(tt.expectation, 7), (tt.marginalize, 7), (tt.expectation, 1)]:
        alone, rows = Objective(4, 1), tt.tag(torch.randn(count, 4), tt.Plate("data", count, 20))
        model = copy.deepcopy(alone)
        alone(rows, reduce).backward()
        with pytest.raises(tt.PlateError, match=r"averaged=True.*averaged=False"):
            model(shard(rows, "data"), reduce, once)
        with pytest.raises(tt.PlateError, match="without once"):
            model(shard(rows, "data", averaged=True), reduce, once)
        if how == "by hand":
            model(shard(rows, "data", averaged=False), reduce, once).backward()
            found = all_reduce([p.grad for p in model.parameters()])
        else:
            mesh = init_device_mesh("cpu", (size,))
            model = (
                fully_shard(model, mesh=mesh) if how == "fsdp" else DistributedDataParallel(model)
            )
            model(shard(rows, "data", averaged=True), reduce).backward()
            found = [p.grad.full_tensor() if how == "fsdp" else p.grad for p in model.parameters()]
        torch.testing.assert_close(found, [p.grad for p in alone.parameters()])


@on_each_rank
def test_the_expectation_of_a_shard_outside_ddp(rank, size):
    alone, rows = nn.Linear(4, 2), tt.tag(torch.randn(7, 4), "data")
    model, whole = DistributedDataParallel(copy.deepcopy(alone)), alone(tt.untag(rows)).sum()
    with torch.no_grad():
        found = all_reduce(tt.expectation(model(shard(rows, "data")).sum()))
    torch.testing.assert_close(found, whole)
    whole.backward()
    tt.expectation(model(shard(rows, "data", averaged=True)).sum()).backward()
    torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)
    with pytest.raises(tt.PlateError, match="averaged=True"):
        tt.expectation(model(shard(rows, "data")).sum())


class Doubled(tt.TensorWrapper):
    hidden: torch.Tensor

    def __post_init__(self):
        self.hidden = 2 * self.hidden


@on_each_rank
def test_fsdp_does_not_apply_post_init_twice_in_silence(rank, size):
    alone, given = Block("wrapper", unused=False), Doubled(torch.ones(2, 4, requires_grad=True))
    model = fully_shard(copy.deepcopy(alone), mesh=init_device_mesh("cpu", (size,)))
    if torch.__version__ < "2.12":  # its FSDP rebuilds a pytree node without calling the class
        torch.testing.assert_close(model(given).hidden, alone(given).hidden)
        return
    with pytest.raises(tt.StructureError, match=r"__post_init__.*'hidden'"):
        model(given)


def sharded(size):
    whole = torch.randn(6, 2)
    return whole, distribute_tensor(whole, init_device_mesh("cpu", (size,)), [Shard(0)])


@on_each_rank
def test_tree_functions_keep_dtensors(rank, size):
    whole, x = sharded(size)
    struct = tt.TensorStruct({"w": x})
    results = [
        tt.tree_map(lambda x: 2 * x, struct),
        struct + struct,
        tt.apply_updates(struct, struct),
        tt.tree_to(2 * struct, torch.float64),
        tt.func.grad(lambda s: s["w"].square().sum())(struct),
    ]
    for result in results:
        assert type(result["w"]) is DTensor and result["w"].placements == (Shard(0),)
        torch.testing.assert_close(result["w"].full_tensor().float(), 2 * whole)


@on_each_rank
def test_dtensors_are_not_sent_or_saved_in_part(rank, size):
    whole, x = sharded(size)
    tree = {"w": x}
    assert tt.from_json(tt.to_json(tt.tree_map(DTensor.full_tensor, tree)))["w"].equal(whole)
    assert all_reduce(x.full_tensor(), "max").equal(whole)
    for call in (all_reduce, tt.distributed.broadcast, tt.to_json):
        with pytest.raises(ValueError, match=r"DTensor at path \('w',\).*full_tensor"):
            call(tree)
