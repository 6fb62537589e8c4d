"""The nodes and other objects that each release has written to a `.pickle` and a `.pt` in data/."""

import functools
import types

import torch
from torch import distributions as D

import treetensor as tt
from tests.io.test_version1 import grid, version1_tree
from treetensor import estimators


def nodes():
    """One of each node type, all of which `torch.load` takes with `weights_only=True`."""
    tree = version1_tree()
    names = "struct bare_struct wrapper wrapper_row dataclass distributions plated terms draws"
    plated = tt.tag(grid(2, 1, 3), "data", "lone")
    return {
        **{name: tree[name] for name in names.split()},
        "rebuilt": tt.tree_index(D.Normal(grid(3), grid(3)), slice(2)),
        "plated_normal": D.Normal(plated, plated),
        "plated_gamma": D.Gamma(plated, plated),
    }


class Holder:
    def __init__(self):
        self.layer = torch.nn.Linear(2, 1)
        self.layer.load_state_dict({"weight": grid(1, 2), "bias": grid(1)})
        self.parts = (grid(2), [types.SimpleNamespace(x=grid(1))])
        self.bound = functools.partial(self.scaled, 2)

    def scaled(self, factor):
        return factor * self.parts[0]


def packer(obj):
    packed = tt.Packer(obj)
    packed.get_param_tensor()  # so that what it makes on demand is pickled too
    return packed


def refused_write():
    try:
        tt.tag(grid(2), "data").add_(1)
    except tt.PlateError as error:
        return error


def others():
    """Objects that are no nodes, and whose pickles name our private classes and functions."""
    modules = tt, tt.func, tt.estimators, tt.distributed
    return {
        "structure": tt.tree_structure(nodes()),
        "packer_of_nodes": packer(nodes()),
        "packer_of_object": packer(Holder()),
        "dice": tt.Dice(*version1_tree()["draws"][:1]),
        "estimator": estimators.ScoreFunction(2, estimators.LeaveOneOut("data")),
        "error": refused_write(),
        "names": {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__},
    }
