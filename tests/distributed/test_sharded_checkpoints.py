"""torch.distributed.checkpoint gives each rank its own shard back, or is refused."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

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
