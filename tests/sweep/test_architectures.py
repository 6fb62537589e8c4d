"""Three pure steps of real architectures against torch.optim, of which the second evaluates.

A fixed slice runs by default, and `--sweep` runs all.
"""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

import treetensor as tt
from tests.sweep.architectures import ARCHITECTURES, loss_of
from treetensor import func, optim, random

SLICE = """gpt2 llama albert t5 mixtral mamba resnet levit wav2vec2-conformer whisper
    llama+lora""".split()
RATE = 1 / 16  # a power of two, so that both optimizers round alike
NEVER_EVALUATED = {"reformer"}  # its backward pass refuses evaluation mode


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", ARCHITECTURES if metafunc.config.getoption("sweep") else SLICE)


def with_noise(fn, step, keyed):
    """`fn` with the random numbers of this step."""
    torch.manual_seed(step)
    np.random.seed(step)  # the audio models mask with this stream
    return (lambda *args: random.seeded(fn)(random.key(step), *args)) if keyed else fn


def train_stock(model, batches, keyed):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step, (batch, training) in enumerate(batches):
        model.train(training).zero_grad()
        with_noise(lambda batch: loss_of(model(**batch)), step, keyed)(batch).backward()
        optimizer.step()


def train_purely(model, batches, keyed):
    apply, params, state = func.pure(model)
    opt = optim.sgd(RATE)
    opt_state = opt.init(params)

    def loss(params, state, batch, training):
        output, state = apply.train(training)(params, state, **batch)
        return loss_of(output), state

    for step, (batch, training) in enumerate(batches):
        gradient = func.grad(with_noise(loss, step, keyed), has_aux=True)
        grads, state = gradient(params, state, batch, training)
        updates, opt_state = opt.update(grads, opt_state, params)
        old = [weakref.ref(x.untyped_storage()) for x in params.values()]
        params = tt.apply_updates(params, updates)
        assert not any(x.requires_grad for x in tt.tree_leaves((grads, params, state)))
        assert not any(storage() is not None for storage in old), "a step kept its parameters"
    return params, state


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("keyed", [False, True], ids=["stream", "keyed"])
@pytest.mark.parametrize("recompute", [False, True], ids=["plain", "checkpointed"])
def test_three_steps_equal_stock_training(name, recompute, keyed):
    model = ARCHITECTURES[name].build()
    modes = True, name in NEVER_EVALUATED, True
    batches = [(ARCHITECTURES[name].batch(), training) for training in modes]
    if recompute and not model.supports_gradient_checkpointing:
        pytest.skip("it has no gradient checkpointing")
    stock, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    # The plain gradient is the truth, but a second forward pass moves running averages again.
    has_averages = any(key.endswith("running_mean") for key in start)
    for checkpointed in [model, stock][: 1 + has_averages] if recompute else ():
        checkpointed.activation_checkpointing_enable()
    train_stock(stock, batches, keyed)
    gc.disable()
    try:
        params, state = train_purely(model, batches, keyed)
    finally:
        gc.enable()
    expected = func.pure(stock)[1:]
    torch.testing.assert_close(params.to_dict(), expected[0].to_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(state.to_dict(), expected[1].to_dict(), rtol=1e-4, atol=1e-5)
    assert not tt.tree_allclose(params, func.pure(model)[1])
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)


def test_reversible_layers_with_dropout_are_refused_inside_seeded():
    """They reseed torch's stream to repeat their draws in the backward pass."""
    _, build, batch = ARCHITECTURES["reformer"]
    with pytest.raises(RuntimeError, match="leave seeded out"):
        train_purely(build(hidden_dropout_prob=0.1), [(batch(), True)], keyed=True)
