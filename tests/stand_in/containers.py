"""Trees, structs, wrappers, packing, distributions, plates and files."""

import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import treetensor as tt
from tests.corpus import CORPUS, Batch
from tests.stand_in.device import no_waits
from tests.stand_in.support import as_on_the_cpu, as_on_the_cpu_for, assert_same, check, randn
from treetensor import func


@as_on_the_cpu_for(CORPUS)
def a_tree_is_cut_joined_mapped_and_saved(device, make):
    tree = tt.tree_to(make(), device)
    tt.save(tree, "tree.safetensors", sync=False)
    results = [tt.load("tree.safetensors", device), tt.tree_to(tt.tree_to(tree, "cpu"), device)]
    if any(isinstance(x, torch.Tensor) for x in tt.tree_leaves(tree)):
        results += [tt.tree_index(tree, torch.tensor([2, 0]).to(x)) for x in ("cpu", device)]
        with no_waits():
            results += [tt.cat([tree, tree]), tt.stack(tt.unstack(tree))]
            results += [func.vmap(lambda row: row)(tree), tt.tree_detach(tree)]
    return results


@as_on_the_cpu
def arithmetic_and_packing(device):
    tree = {"a": randn(device, 3), "b": [randn(device, 2, 2), randn(device)], "name": "text"}
    with no_waits():
        flat, unflatten = tt.flatten_params(tree)
        packer = tt.Packer(tree)
        return (
            tt.tree_norm(tree),
            tt.tree_dot(tree, unflatten(2 * flat)),
            tt.tree_sum(tree),
            tt.apply_updates(tree, tree, scale=torch.tensor(0.5)),
            tt.tree_where(flat[0] > 0, tree, tt.tree_zeros_like(tree)),
            packer.construct_from_tensor(packer.get_param_tensor() + 1),
        )


@as_on_the_cpu
def a_struct_as_a_replay_buffer(device):
    buffer = tt.TensorStruct.zeros({"obs": {"x": 2}, "reward": ()}, (5,), device=device)
    rows = tt.TensorStruct({"obs": {"x": randn(device, 2, 2)}, "reward": randn(device, 2)})
    index = torch.tensor([3, 1])
    buffer[index] = rows
    buffer[0] = {"obs": {"x": torch.ones(2)}, "reward": 5.0}
    buffer[index.to(device) + 1] = rows * 2
    added = buffer.at[index].add(rows)
    return buffer, added, buffer[[0, -1]], buffer[buffer["reward"] > 0], (buffer + 1).sum(0)


@as_on_the_cpu
def wrappers_are_padded_and_cut(device):
    parts = [Batch(randn(device, n, 2), randn(device), ["a"] * n) for n in (1, 3)]
    padded, mask = tt.pad(parts, side="left"), torch.tensor([False, True])
    batch = Batch(randn(device, 2, 3, 2), randn(device, 2), [["a"] * 3] * 2)
    cuts = [batch.select_active(mask.to(x)) for x in ("cpu", device)]
    return padded, cuts, batch[:2], batch.clone(), batch.numpy().torch().to(device)


@check
def a_loader_pins_a_wrapper_that_holds_an_expanded_tensor(device):
    batch = Batch(torch.ones(3, 1), torch.ones(3), [["a"]] * 3, D.Normal(torch.randn(3), 1.0))
    (pinned,) = DataLoader([batch], batch_size=None, collate_fn=lambda x: x, pin_memory=True)
    assert [x.is_pinned() for x in tt.tree_leaves(pinned) if torch.is_tensor(x)] == [True] * 4
    with no_waits():
        moved = pinned.to(device, non_blocking=True)
    assert moved.extra.scale.device == device
    assert_same(moved, batch)


FAMILIES = {
    "Normal": lambda x: D.Normal(x, 1.0),
    "Beta": lambda x: D.Beta(x.exp(), 2.0),
    "Poisson": lambda x: D.Poisson(x.exp()),
    "Categorical": lambda x: D.Categorical(logits=x),
    "Dirichlet": lambda x: D.Dirichlet(x.exp()),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x, scale_tril=x.exp().diag_embed()),
    "LogNormal": lambda x: D.Independent(D.LogNormal(x, 1.0), 1),
    "mixture": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(x, 1.0)),
}


@as_on_the_cpu_for(FAMILIES)
def a_plated_distribution(device, family):
    D.Distribution.set_default_validate_args(True)
    dist = family(tt.tag(randn(device, 3, 2), "data"))
    value = dist.sample()
    return value, dist.log_prob(value), dist.mean, tt.untag(dist).log_prob(tt.untag(value))


@as_on_the_cpu
def torch_calls_on_plates(device):
    x, y = tt.tag(randn(device, 3, 4), "data"), tt.tag(randn(device, 2, 4, 4), "model")
    labels, layer = tt.tag(torch.tensor([0, 3, 1]).to(device), "data"), nn.Linear(4, 4).to(device)
    with no_waits():
        return (
            (y @ x * torch.tensor(2.0)).logsumexp("model"),
            torch.where(x > 0, x, 0).mean("data"),
            F.cross_entropy(layer(x), labels),
            y[labels],
            F.layer_norm(x + y, (4,)),
            torch.cat([x, y[0]]).sort().values,
            tt.vmap(torch.outer)(x, x),
            tt.loop(torch.trace)(y),
        )


@as_on_the_cpu
def take_with_an_index_from_either_side(device):
    x, index = tt.tag(randn(device, 3, 4), "data"), tt.tag(torch.tensor([2, 2, 0, 1]), "pick")
    return tt.take(x, "data", index), tt.take(x, "data", index.to(device))
