"""A pure AdamW step against a stock one."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import treetensor as tt
from benchmarks.timing import Job
from treetensor import func, optim, random

MEMBERS = tt.Plate("model", 16)
OPT = optim.adamw(1e-3)


def mlp():
    layers = [[nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)] for _ in range(4)]
    model = nn.Sequential(*[layer for block in layers for layer in block], nn.Linear(64, 10))
    return model, (torch.randn(128, 64), torch.randint(10, (128,)))


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(100, 64), encoder, nn.Linear(64, 100), nn.Flatten(0, 1))
    return model, (torch.randint(100, (16, 16)), torch.randint(100, (256,)))


def stock_step(model, batch, compiled=False):
    """A function that takes one step and returns the loss. Compiling covers the optimizer too."""
    model = copy.deepcopy(model)
    opt = torch.optim.AdamW(model.parameters(), 1e-3)

    def loss():
        return F.cross_entropy(model(batch[0]), batch[1])

    forward, update = (
        (torch.compile(loss), torch.compile(opt.step)) if compiled else (loss, opt.step)
    )

    def step():
        opt.zero_grad()
        value = forward()
        value.backward()
        update()
        return value.detach()

    return step


def stock_fine_tuning(model, batch):
    """A step with a cosine schedule, clipping and decay on matrices, which skips a bad gradient."""
    model = copy.deepcopy(model)
    groups = [
        {
            "params": [x for x in model.parameters() if (x.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    opt = torch.optim.AdamW(groups, 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 10_000)

    def step():
        opt.zero_grad()
        value = F.cross_entropy(model(batch[0]), batch[1])
        value.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            opt.step()
            schedule.step()
        return value.detach()

    return step


def pure_step(apply, opt=OPT):
    def loss(params, state, key, batch):
        if key is None:
            logits, state = apply(params, state, batch[0])
        else:
            logits, state = random.seeded(apply)(key, params, state, batch[0])
        return F.cross_entropy(logits, batch[1]), state

    def step(params, state, opt_state, key, batch):
        grads, (value, state) = func.grad_and_value(loss, has_aux=True)(params, state, key, batch)
        updates, opt_state = opt.update(grads, opt_state, params)
        return tt.apply_updates(params, updates), state, opt_state, value

    return step


def looping(step, params, state, batch, keys=lambda count: None):
    """A function that takes the next step of a run, and returns the loss."""
    run, count = [params, state, OPT.init(params)], 0

    def advance():
        nonlocal count
        count += 1
        *run[:], value = step(*run, keys(count), batch)
        return value

    return advance


def jobs(device):
    """Contenders draw other dropout masks, so their losses agree only roughly."""
    root = random.key(0)
    for name, build in (("MLP", mlp), ("Transformer", transformer)):
        torch.compiler.reset()  # or the second model would be compiled for dynamic sizes
        model, batch = build()
        model, batch = model.to(device), tt.tree_to(batch, device)
        apply, params, state = func.pure(model)
        step = pure_step(apply)
        yield Job(
            f"{name}: AdamW step",
            1.05,
            stock_step(model, batch),
            looping(step, params, state, batch),
            {
                "ours with a key": looping(
                    step, params, state, batch, lambda i: random.fold_in(root, i)
                )
            },
            tolerance=0.05,
        )
        yield Job(
            f"{name}: compiled, against the eager stock step",
            0.6,
            stock_step(model, batch),
            looping(torch.compile(step, fullgraph=True), params, state, batch),
            {"stock compiled": stock_step(model, batch, compiled=True)},
            tolerance=0.05,
        )
    yield ensemble(device, root)


def ensemble(device, root):
    models, batch = [mlp()[0].to(device) for _ in range(MEMBERS.size)], tt.tree_to(mlp()[1], device)
    steps, step = [stock_step(x, batch) for x in models], pure_step(func.pure(models[0])[0])
    run = *tt.tag(tt.stack([func.pure(model)[1:] for model in models]), MEMBERS), batch
    return Job(
        "16 MLPs as one mapped step, each with its key",
        0.5,
        lambda: torch.stack([one() for one in steps]),
        looping(tt.vmap(step), *run, lambda i: random.split(random.fold_in(root, i), MEMBERS)),
        {"ours with no keys": looping(tt.stochastic(step), *run)},
        result=lambda losses: (tt.untag(losses) if tt.is_plated(losses) else losses).mean(),
        tolerance=0.05,
    )
