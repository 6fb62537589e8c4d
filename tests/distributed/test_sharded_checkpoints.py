"""torch.distributed.checkpoint gives each rank its own shard back, or is refused."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import treetensor as tt
from tests.distributed.world import on_each_rank
from tests.wrappers import Pair


@on_each_rank
def test_a_node_of_shards_is_saved_as_its_dict(rank, size, tmp_path):
    whole, mesh = torch.arange(6.0), init_device_mesh("cpu", (size,))
    for number, kind in enumerate([lambda x: tt.TensorStruct({"in": {"x": x}}), Pair]):
        node, folder = kind(distribute_tensor(whole, mesh, [Shard(0)])), tmp_path / str(number)
        with pytest.raises(dcp.CheckpointException, match=r"one rank's shards.*to_dict"):
            dcp.save({"outer": {"node": node}}, checkpoint_id=folder / "refused")
        dcp.save({"node": node.to_dict()}, checkpoint_id=folder / "dict")
        loaded = tt.tree_zeros_like(pickle.loads(pickle.dumps(node)))
        dcp.load({"node": loaded.to_dict()}, checkpoint_id=folder / "dict")
        assert tt.tree_leaves(loaded)[0].full_tensor().equal(whole)
        dcp.save(
            {"node": kind(distribute_tensor(whole, mesh, [Replicate()]))},
            checkpoint_id=folder / "same",
        )


@on_each_rank
def test_any_tree_is_saved_as_its_leaves(rank, size, tmp_path):
    whole, mesh = torch.arange(6.0), init_device_mesh("cpu", (size,))
    params, adam = {"w": distribute_tensor(whole, mesh, [Shard(0)])}, tt.optim.adam(0.1)
    _, state = adam.update(params, adam.init(params), params)
    dcp.save({"state": tt.tree_leaves(state)}, checkpoint_id=tmp_path)
    loaded = adam.init(params)
    dcp.load({"state": tt.tree_leaves(loaded)}, checkpoint_id=tmp_path)
    _, expected = adam.update({"w": whole}, adam.init({"w": whole}), {"w": whole})
    found = [x.full_tensor() if isinstance(x, DTensor) else x for x in tt.tree_leaves(loaded)]
    torch.testing.assert_close(found, tt.tree_leaves(expected))
