"""No public call leaves a tensor to the cycle collector, which may not run for a long time."""

import doctest
import gc
import inspect

import torch

import treetensor as tt
from docs.make_reference import public_objects
from treetensor import func

PUBLIC = dict(public_objects())


def tensors_in_cycles(source):
    """Run the code with the collector off, drop its variables, and count tensors in cycles."""
    names = {"tt": tt, "torch": torch, "func": func, "__name__": "__main__"}
    gc.disable()
    gc.freeze()  # older objects are not searched, which keeps this quick
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        exec(source, names)
        names.clear()
        gc.collect()
        return sum(issubclass(type(x), torch.Tensor) for x in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        gc.enable()


def examples(obj):
    members = vars(obj).values() if inspect.isclass(obj) else []
    for text in [obj.__doc__, *[m.__doc__ for m in members if inspect.isfunction(m) and m.__doc__]]:
        parts = doctest.DocTestParser().get_examples(inspect.cleandoc(text))
        yield "".join(part.source for part in parts if part.exc_msg is None)


def test_a_cycle_is_found():
    assert tensors_in_cycles("held = [torch.ones(1)]") == 0
    assert tensors_in_cycles("held = [torch.ones(1)]; held.append(held)") == 1


def test_the_examples_of_all_public_names_leave_no_cycle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A first call may import parts of torch, whose frames form cycles. So only a second one counts.
    leaking = [
        name
        for name, obj in PUBLIC.items()
        for source in examples(obj)
        if tensors_in_cycles(source) and tensors_in_cycles(source)
    ]
    assert leaking == []
