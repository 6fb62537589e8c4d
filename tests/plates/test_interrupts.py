"""Ctrl-C at any moment of a mapped call leaves torch as it was."""

import itertools
import sys

import pytest
import torch

import treetensor as tt


def interrupted(fn, moment):
    """Whether `fn` lasts until that moment. Python takes signals as calls begin and C calls end."""
    moments = itertools.count()

    def profile(frame, event, arg):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        fn()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fn", [torch.matmul, torch.linalg.solve, tt.vmap(torch.matmul)])
def test_no_level_or_mode_stays_open(fn):
    x, y = tt.tag(torch.eye(3).repeat(2, 1, 1), "a"), tt.tag(torch.ones(4, 3), "b")
    fn(x, y)
    for moment in itertools.count():
        if not interrupted(lambda: fn(x, y), moment):
            break
        assert torch._C._functorch.get_dynamic_layer_stack_depth() == 0, moment
        assert torch._C._len_torch_function_stack() == 0, moment
    assert moment > 50
