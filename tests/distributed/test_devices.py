"""Which device the calls use, in a group of one. GPUs and NCCL are mocked."""

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import treetensor as tt
from tests.distributed.world import LOOPBACK
from treetensor.distributed import _channel, _shard, all_gather, all_reduce, broadcast, shard

GPU = torch.device("cuda:1")


class OnSecondGpu(TorchFunctionMode):
    """All tensors claim to be on `GPU`. Requests for a GPU are recorded, and served by the CPU."""

    def __init__(self):
        super().__init__()
        self.requested = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.device.__get__:
            return GPU
        if func == torch.Tensor.is_cpu.__get__:
            return False
        kwargs = {key: self.to_cpu(value) for key, value in (kwargs or {}).items()}
        return func(*map(self.to_cpu, args), **kwargs)

    def to_cpu(self, value):
        if isinstance(value, torch.device) and value.type == "cuda":
            self.requested.append(value)
            return torch.device("cpu")
        return value


@pytest.fixture
def nccl(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("call", [all_reduce, broadcast, all_gather])
def test_nccl_uses_only_the_device_of_the_tensors(nccl, call):
    tree = {"name": "a", "w": torch.arange(3.0)}
    with OnSecondGpu() as mode:
        found = call(tree)
    assert set(mode.requested) == {GPU} and found["w"].tolist() == [0, 1, 2]


def test_a_refusal_is_announced_on_the_device_of_the_tensors(nccl):
    with OnSecondGpu() as mode, pytest.raises(ValueError, match="op must be"):
        all_reduce([torch.ones(1)], "median")
    assert mode.requested == [GPU]


def test_a_tree_that_cannot_be_walked_is_still_announced(nccl):
    loop = []
    loop.append(loop)
    with OnSecondGpu() as mode, pytest.raises(tt.StructureError):
        all_reduce(loop)
    assert mode.requested == [torch.device("cuda")]


def test_a_tree_without_tensors_uses_the_device_of_the_group(nccl):
    dist.group.WORLD.bound_device_id = torch.device("cuda:2")
    with OnSecondGpu() as mode:
        assert broadcast({"step": 3}) == {"step": 3}
    assert set(mode.requested) == {torch.device("cuda:2")}


def test_digests_stay_on_the_cpu_if_a_backend_serves_it(nccl, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl")
    with OnSecondGpu() as mode:
        channel = _channel.Channel(None, [torch.ones(1)])
        channel.agree(lambda: (_channel.Offer({}, None), None))
        assert not mode.requested and channel.device_for([torch.ones(1)]) == GPU


class Rows(tt.TensorWrapper):
    x: torch.Tensor
    names: list


@pytest.mark.parametrize(("rank", "names"), [(0, ["a", "b"]), (1, ["c"])])
def test_shard_on_the_meta_device(monkeypatch, rank, names):
    monkeypatch.setattr(_shard, "position_in", lambda group: (rank, 2))
    x, scale = torch.ones(3, 4, device="meta"), torch.tensor(2.0)
    tree = [tt.tag(x, "data") * scale, tt.tag(Rows(x, ["a", "b", "c"]), "data"), scale]
    plated, wrapper, same = shard(tree, "data")
    wrapper = tt.untag(wrapper, "data")
    assert same is scale and wrapper.names == names
    for part in (tt.untag(plated, "data"), wrapper.x):
        assert part.is_meta and part.shape == (len(names), 4)
