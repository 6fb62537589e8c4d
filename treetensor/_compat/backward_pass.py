"""Whether autograd is running a backward pass, which torch tells by no public call."""

import torch


def in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
