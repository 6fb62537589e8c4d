"""The example of each public name, with its data on the device and its 0-D tensors on the CPU."""

import ast
import contextlib
import doctest
import functools
import sys
import types

import torch

import treetensor as tt
from tests.stand_in.support import CHECKS, CPU, assert_same
from tests.test_docs import PUBLIC
from tests.test_docs_on_meta import MoveData
from treetensor import func


def run_example(source, device):
    """The value of each statement that has one."""

    def move(value):
        movable = isinstance(value, (torch.Tensor, torch.nn.Module, tt.TensorStruct))
        return value.to(device) if movable and getattr(value, "ndim", 1) else value

    module, values = types.ModuleType("example"), []
    vars(module).update(tt=tt, torch=torch, func=func, on_meta=move)
    torch.manual_seed(0)
    sys.modules["example"] = module  # dataclasses look for it
    with contextlib.redirect_stdout(None):
        for statement in ast.parse(source).body:
            text = ast.unparse(MoveData().visit(statement))
            if isinstance(statement, ast.Expr):
                values.append(eval(text, vars(module)))
            else:
                exec(text, vars(module))
    return values


def check_example(obj, device):
    source = "".join(x.source for x in doctest.DocTestParser().get_examples(obj.__doc__))
    assert_same(run_example(source, device), run_example(source, CPU))


for name, obj in PUBLIC.items():
    if ".distributed." not in name:  # gloo does not serve this device
        CHECKS[f"example-{name}"] = functools.partial(check_example, obj)
