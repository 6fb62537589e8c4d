"""Pack the tensors of any object into one vector, and build the object again from one."""

from treetensor._packing.flatten import flatten_params
from treetensor._packing.packer import Packer

__all__ = ["Packer", "flatten_params"]
