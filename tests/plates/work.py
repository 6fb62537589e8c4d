"""Count the work of a call and of its backward pass, in ways that do not depend on a clock."""

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import treetensor as tt


class Operations(TorchDispatchMode):
    """Records the name of each kernel that runs, with the number of entries of its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.calls.append((func.overloadpacket.__name__, sum(sizes)))
        return result

    @property
    def entries(self):
        return sum(size for _, size in self.calls)


def largest_allocation(fn):
    """The most bytes that one tensor of `fn` takes, counting those that kernels make inside."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fn()
    events = profiler.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def constant_along(value, name, size):
    """`value` with one more plate, along which it is constant."""
    return tt.vmap(lambda x, _: x, name)(value, tt.tag(torch.empty(size, 0), name))
