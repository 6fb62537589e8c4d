"""Each step runs the same operators, so it can be replayed, and none makes the host wait."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import treetensor as tt
from tests.optim.support import BUILDERS, assert_close, is_matrix, make_params
from treetensor import func, optim


class Log(TorchDispatchMode):
    """Lists each operator with its arguments and results, of whose tensors it keeps the kind."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator imports the compiler

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        values = tt.tree_leaves((args, kwargs, result))
        kinds = [(x.device.type, x.shape) if torch.is_tensor(x) else x for x in values]
        self.calls.append((op, kinds))
        return result


def logged_steps(name, device, frozen):
    params = tt.tree_to({**make_params(), "narrow": torch.ones(2).bfloat16()}, device)
    rate = optim.join_schedules([optim.cosine_schedule(torch.tensor(0.1), 3, 1), 0.1], [3])
    inner = BUILDERS[name](rate, {key: i / 10 for i, key in enumerate(params)})
    opt = optim.skip_nonfinite(optim.chain(optim.clip_by_norm(torch.tensor(1.0)), inner))
    state, logs = opt.init(params), []
    for size in (1.0, torch.nan, 0.01, 3.0, 1.0):
        grads = {key: None if key == frozen else size * x for key, x in params.items()}
        with Log() as log:
            updates, state = opt.update(grads, state, params)
            params = tt.apply_updates(params, updates)
        logs.append(log.calls)
    return logs


@pytest.mark.parametrize("name", BUILDERS)
def test_no_changing_number_is_read_into_python(name):
    first, *later = logged_steps(name, "cpu", frozen="b")
    assert later == [first] * 4


@pytest.mark.parametrize("peak", [0.1, tt.tag(torch.tensor([0.1, 0.2]), "run")])
def test_a_jitted_step_is_recorded_once(peak):
    rate = optim.cosine_schedule(peak, 4, 1)
    hidden = optim.partition({True: optim.muon(rate), False: optim.adamw(rate)}, is_matrix)
    opt = optim.skip_nonfinite(optim.accumulate(optim.chain(optim.clip_by_norm(1.0), hidden), 2))

    def step(params, state, size):
        runs.append(None)
        updates, state = opt.update(tt.tree_map(lambda x: size * x, params), state, params)
        return tt.apply_updates(params, updates), state

    params = make_params()
    params = tt.tag(tt.stack([params] * 2), "run") if tt.is_plated(peak) else params
    sizes, results = torch.tensor([1.0, 0.01, torch.nan, 3.0, 1.0, torch.inf, 2.0, 1.0]), []
    for fn in (step, func.jit(step)):
        run, runs = (params, opt.init(params)), []
        for size in sizes:
            run = fn(*run, size)
        results.append(run)
    assert len(runs) == 1
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["chain", "gated"])
def test_nothing_is_copied_from_the_host(name):
    for op, kinds in logged_steps(name, "meta", frozen="b")[0]:
        tensors = [x for x in kinds if isinstance(x, tuple)]
        assert all(shape == () for device, shape in tensors if device == "cpu"), op
        if op is torch.ops.aten._to_copy.default:
            assert len({device for device, _ in tensors}) == 1
