"""Trees and plates on torch.distributed: pure calls that return new trees."""

from treetensor.distributed._collectives import all_gather, all_reduce, broadcast
from treetensor.distributed._shard import once, shard

__all__ = ["all_gather", "all_reduce", "broadcast", "once", "shard"]
