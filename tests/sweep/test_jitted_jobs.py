"""Replays against plain calls, on real architectures and on the gradients of the manual.

A fixed slice runs by default, and `--sweep` runs all.
"""

import sys
import types
import warnings

import numpy as np
import torch

import treetensor as tt
from tests.jit.support import assert_same, counted
from tests.peers import require_pyro
from tests.sweep.architectures import ARCHITECTURES, loss_of
from tests.test_docs import ROOT, blocks
from treetensor import func, optim, random
from treetensor._compat.recording.program import can_record

PAGES = "chains enumeration estimators expectations func training recipes".split()
# These draw from NumPy's generator, so they are called each time.
NOT_RECORDED = "hubert wav2vec2 wav2vec2-conformer wavlm".split()


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("sweep")
    if "name" in metafunc.fixturenames:
        metafunc.parametrize(
            "name", ARCHITECTURES if everything else ["gpt2", "llama+lora", "resnet"]
        )
    if "page" in metafunc.fixturenames:
        metafunc.parametrize("page", PAGES if everything else ["expectations", "func"])


def test_a_jitted_step_equals_the_plain_one(name):
    (apply, *run), opt = func.pure(ARCHITECTURES[name].build().train()), optim.sgd(0.01)

    def loss(params, state, batch):
        output, state = apply(params, state, **batch)
        return loss_of(output), state

    def step(params, state, opt_state, key, batch):
        gradient = func.grad(loss, has_aux=True)
        grads, state = random.seeded(gradient)(key, params, state, batch)
        updates, opt_state = opt.update(grads, opt_state, params)
        return tt.apply_updates(params, updates), state, opt_state

    step = torch.no_grad()(step)
    jitted, run = counted(step), (*run, opt.init(run[0]))
    calls = [(key, ARCHITECTURES[name].batch()) for key in random.split(random.key(0), 3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # A mixture of experts reads its routing, so only the repeated call must be a replay.
        for i, inputs in enumerate([*calls, calls[-1]]):
            results, count = [], len(jitted.runs)
            for fn in (jitted, step):
                np.random.seed(0)
                results.append(fn(*run, *inputs))
            assert_same(*results)
            run = results[0] if i < 2 else run
    causes = [str(x.message) for x in caught if "func.jit" in str(x.message)]
    assert bool(causes) == (name in NOT_RECORDED), causes
    assert causes or len(jitted.runs) == count


def test_the_gradients_of_a_page_are_replayed(page, tmp_path, monkeypatch):
    """The first call of each is recorded for other parameters, and replayed for those given."""
    checked, plain = {}, func.grad

    def grad(fn, argnums=0, has_aux=False):
        gradient = plain(fn, argnums, has_aux)

        def checking(*args, **kwargs):
            place = sys._getframe(1).f_code.co_filename, sys._getframe(1).f_lineno
            if can_record() and place not in checked and argnums == 0:
                jitted, outcomes = counted(gradient), []
                scaled = tt.tree_map(lambda x: x * 0.999 if is_floating(x) else x, args[0])
                # The first call may fill a cache, and then leaves no record.
                for contender, first in zip(
                    [jitted] * 3 + [gradient], [scaled] * 2 + [args[0]] * 2
                ):
                    with torch.random.fork_rng(devices=[]), torch.no_grad():
                        outcomes.append((contender(first, *args[1:], **kwargs), len(jitted.runs)))
                assert_same(outcomes[2][0], outcomes[3][0], rtol=1e-4, atol=1e-5)
                checked[place] = outcomes[2][1] == outcomes[1][1]
            return gradient(*args, **kwargs)

        return checking

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(func, "grad", grad)
    module = types.ModuleType(f"jitted_{page}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(torch, "compile", lambda fn=None, **options: fn or (lambda fn: fn))
    for number, block in enumerate(blocks(ROOT / "docs" / f"{page}.md"), 1):
        if "from pyro" in block:
            require_pyro()
        exec(compile(block, f"{page}, example {number}", "exec"), vars(module))
    assert set(checked.values()) == {True}, checked


def is_floating(x):
    return (torch.is_tensor(x) or tt.is_plated(x)) and x.dtype.is_floating_point
