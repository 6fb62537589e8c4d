"""Ctrl-C at any moment of a mapped call leaves torch as it was."""

import itertools
import sys

import pytest
import torch
from torch.nn import functional as F

import treetensor as tt
from treetensor._compat.interrupts import NO_MODE, run_under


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
    except RuntimeError as error:  # torch's own vmap closes a level that it has not yet opened
        assert isinstance(error.__context__, KeyboardInterrupt)
        return True
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "fn",
    [
        torch.matmul,
        torch.linalg.solve,
        tt.vmap(torch.matmul),
        # torch takes the mode off while a function that is written in Python calls it.
        tt.vmap(lambda x, y: F.softmax(x, 0)),
        lambda x, y: tt.func.vmap(lambda r: F.softmax(r, 0))(torch.ones(2, 3)),
        lambda x, y: run_under(NO_MODE, torch.func.vmap(torch.sin), torch.ones(2)),
    ],
)
def test_no_level_or_mode_stays_open(fn):
    x, y = tt.tag(torch.eye(3).repeat(2, 1, 1), "a"), tt.tag(torch.ones(4, 3), "b")
    fn(x, y)
    for moment in itertools.count():
        if not interrupted(lambda: fn(x, y), moment):
            break
        assert torch._C._functorch.get_dynamic_layer_stack_depth() == 0, moment
        assert torch._C._len_torch_function_stack() == 0, moment
    assert moment > 50
