"""`func.checkpoint` around and inside blocks under `fully_shard`."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.distributed.world import on_each_rank
from treetensor import func


class Block(nn.Linear):
    def forward(self, x):
        return func.checkpoint(lambda x: nn.functional.linear(x, self.weight, self.bias).tanh())(x)


class Model(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = func.checkpoint(block)(x)
        return x * 1


@on_each_rank
def test_sharded_blocks_get_their_gradients(rank, size):
    alone, x = Model(nn.Linear(4, 4), Block(4, 4), nn.Linear(4, 4)), torch.randn(6, 4)
    model, mesh = copy.deepcopy(alone), init_device_mesh("cpu", (size,))
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh)
    alone[2](nn.Linear.forward(alone[1], alone[0](x)).tanh()).square().mean().backward()
    model(x.chunk(size)[rank]).square().mean().backward()
    found = [p.grad.full_tensor() for p in model.parameters()]
    torch.testing.assert_close(found, [p.grad for p in alone.parameters()])
