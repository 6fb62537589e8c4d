"""Pure modules, optimizers, checkpoints, control flow and `func.jit`."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treetensor as tt
from tests.stand_in.device import counting_waits, no_float64, no_waits
from tests.stand_in.support import as_on_the_cpu, as_on_the_cpu_for, check, randn
from treetensor import func, optim, random


def training(device):
    """A whole step, and its first carry."""
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3), nn.Linear(4, 2)
    layers[0].bias = None  # beneath a norm its gradient is mere rounding, which Adam magnifies
    apply, params, state = func.pure(nn.Sequential(*layers).to(device))
    x, labels = randn(device, 8, 3), torch.randint(2, (8,)).to(device)
    decay = {"0": 0.1, "1": 0.0, "4": 0.01}
    adamw = optim.adamw(optim.cosine_schedule(0.1, 10, warmup=1), weight_decay=decay)
    opt = optim.skip_nonfinite(optim.chain(optim.clip_by_norm(1.0), adamw))

    def loss(params, state, key):
        logits, state = random.seeded(apply)(key, params, state, x)
        return F.cross_entropy(logits, labels), state

    def step(carry, key):
        params, state, opt_state = carry
        grads, state = func.grad(loss, has_aux=True)(params, state, key)
        updates, opt_state = opt.update(grads, opt_state, params)
        return tt.apply_updates(params, updates), state, opt_state

    return step, (params, state, opt.init(params))


WAYS = {
    "eager": (False, False),
    "mapped": (True, False),
    "jitted": (False, True),
    "mapped_and_jitted": (True, True),
}


@as_on_the_cpu_for(WAYS)
def a_train_step_needs_no_wait(device, way):
    (step, carry), (mapped, jitted) = training(device), way
    keys = random.split(random.key(0), 3)
    if mapped:
        step, carry, keys = func.vmap(step), tt.stack([carry] * 2), func.vmap(random.split)(keys)
    runs = []

    def counted(carry, key):
        runs.append(None)
        return step(carry, key)

    run = func.jit(counted) if jitted else counted
    with no_waits(), contextlib.nullcontext() if jitted else no_float64():
        for key in keys:
            carry = run(carry, key)
    assert len(runs) == (1 if jitted else 3)
    return carry


OPTIMIZERS = {
    "sgd": optim.sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": optim.adam(torch.tensor(0.1)),
    "adamw": optim.adamw({"a": 0.1, "b": 0.2}, weight_decay={"a": 0.1, "b": 0.0}),
    "lion": optim.lion(optim.linear_schedule(0.1, 0.0, 5)),
    "muon": optim.muon(0.1),
    "parts": optim.chain(
        optim.scale_by_adam(),
        optim.momentum(0.5),
        optim.add_decayed_weights(0.1),
        optim.scale_by_lr(optim.join_schedules([optim.linear_schedule(0.1, 0.2, 2)] * 2, [1])),
    ),
    "partition": optim.partition({"x": optim.adam(0.1), "y": optim.sgd(0.1)}, {"a": "x", "b": "y"}),
    "accumulate": optim.accumulate(optim.adam(0.1), 2),
}


@as_on_the_cpu_for(OPTIMIZERS)
def an_optimizer_needs_no_wait(device, opt):
    params = {"a": randn(device, 2, 3), "b": randn(device, 3, 2).bfloat16()}
    state = opt.init(params)
    with no_waits(), no_float64():
        for _ in range(2):
            updates, state = opt.update(tt.tree_map(torch.sin, params), state, params)
            params = tt.apply_updates(params, updates)
    tt.save(state, "state.safetensors", sync=False)
    return params, opt.update(params, tt.load("state.safetensors", device), params)


@as_on_the_cpu
def a_sweep_and_a_derivative_by_the_rate(device):
    params, rates = randn(device, 3), torch.tensor([0.1, 0.2]).to(device)

    def after_a_step(rate):
        opt = optim.adamw(rate)
        return tt.apply_updates(params, opt.update(params, opt.init(params), params)[0]).sum()

    with counting_waits() as waits:
        results = after_a_step(tt.tag(rates, "rate")), func.vmap(func.grad(after_a_step))(rates)
    assert len(waits) <= 2, waits  # an optimizer checks its rate when it is made
    return results


@contextlib.contextmanager
def pretending_to_have_cudnn():
    """A recurrent layer then asks for the addresses of its weights, as it does on a GPU."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: not x.is_cpu)),
        mock.patch("torch.backends.cudnn.is_acceptable", lambda x: True),
        mock.patch("torch.cuda.device_of", contextlib.nullcontext),
        mock.patch("torch._use_cudnn_rnn_flatten_weight", lambda: False),
    ):
        yield


LSTM_TRANSFORMS = {
    "plain": lambda run, params: run(params),
    "vmap": lambda run, params: func.vmap(run)(tt.stack([params, params * 2])),
    "jacrev": lambda run, params: func.jacrev(run)(params),
    "jvp": lambda run, params: func.jvp(run, (params,), (params,)),
}


@as_on_the_cpu_for(LSTM_TRANSFORMS)
def a_pure_lstm(device, transform):
    apply, params, state = func.pure(nn.LSTM(2, 2).to(device))
    x = randn(device, 2, 1, 2)
    with pretending_to_have_cudnn():
        return transform(lambda params: apply(params, state, x)[0][0], params)


@as_on_the_cpu
def mapped_attention_with_a_shared_mask(device):
    x, mask = randn(device, 3, 1, 2, 4, 8), torch.ones(4, 4, device=device).tril().bool()
    gradient = func.grad(lambda x: F.scaled_dot_product_attention(x, x, x, mask).sum())
    with no_waits():
        return func.vmap(gradient)(x)


@as_on_the_cpu_for({"stream": False, "key": True})
def a_checkpoint_draws_the_same_again(device, keyed):
    drop = func.checkpoint(lambda x: F.dropout(x * x))
    if keyed:
        drop = functools.partial(random.seeded(drop), random.key(0))
    x = torch.ones(50, device=device, requires_grad=True)
    with no_waits():
        y = drop(x)
        y.sum().backward()
    assert torch.equal(x.grad, 2 * y)
    return y, func.grad(lambda x: drop(x).sum())(x.detach())


def root(a):
    return func.while_loop(lambda x: (x * x - a).abs() > 1e-3, lambda x: (x + a / x) / 2, a)


def halvings(a):
    rest, count = func.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (a, 0))
    return rest + count


FLOWS = {
    "cond": lambda a: func.cond(a > 3, torch.sqrt, lambda a: a * 2, a),
    "cond_of_numbers": lambda a: a * func.cond(a > 3, lambda: 1.0, lambda: 2.0),
    "switch": lambda a: func.switch((a > 3).long(), [torch.sin, torch.cos], a),
    "while_loop": root,
    "counter": halvings,
    "scan": lambda a: func.scan(lambda c, x: (c * a + x, c), 0.0, a.expand(3))[1].sum(),
}


@as_on_the_cpu_for(FLOWS)
def control_flow(device, fn):
    x, step = torch.tensor([2.0, 4.0]).to(device), func.grad_and_value(fn)
    jitted = func.jit(step)
    with no_float64():
        return func.vmap(step)(x), fn(tt.tag(x, "data")), [jitted(a) for a in (x[0] * 1, x[1] * 1)]


@check
def a_replay_still_validates(device):
    torch.distributions.Distribution.set_default_validate_args(True)
    score = func.jit(lambda scale: torch.distributions.Normal(scale, scale).entropy())
    score(torch.ones(2, device=device))
    with pytest.raises(ValueError, match="scale"):
        score(-torch.ones(2, device=device))


class ReadsAStruct(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"])


@check
def ddp_raises_for_a_struct_that_was_not_moved(device):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        module, batch = ReadsAStruct(2, 2).to(device), {"x": torch.ones(3, 2)}
        model = nn.parallel.DistributedDataParallel(module, device_ids=[0], init_sync=False)
        with torch.no_grad():
            with pytest.raises(RuntimeError, match="same device"):
                model(tt.TensorStruct(batch))
            assert torch.equal(model(tt.TensorStruct(batch).to(device)), model(batch))
    finally:
        torch.distributed.destroy_process_group()


@check
def the_stand_in_is_strict(device):
    x = torch.ones(2, device=device)
    with counting_waits() as waits:
        x.sum().item(), x.tolist(), x[x > 0], x[torch.tensor([0])], torch.ones(1).to(device)
    assert len(waits) == 5, waits
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with no_float64(), pytest.raises(TypeError, match="float64"):
        x.double()
