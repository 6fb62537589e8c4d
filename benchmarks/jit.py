"""Jitted jobs against their rivals, with validation on and the work on trees included."""

import itertools
import statistics
import sys
import warnings

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import treetensor as tt
from benchmarks import estimators, inference, models, training
from benchmarks.timing import peak_bytes, seconds
from treetensor import func, optim, random

SECONDS_PER_JOB, FEWEST_ROUNDS = 2.0, 7


class TinyGpt(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 100, "n_positions": 16}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits.flatten(0, 1)


def tiny_gpt():
    return TinyGpt(), (torch.randint(100, (4, 16)), torch.randint(100, (64,)))


def with_keys(step, run, batch, split=lambda key: key, opt=training.OPT):
    """A function from a transform to a run of the transformed step."""
    keys = [split(key) for key in random.split(random.key(0), 100)]

    def start(transform):
        stepper, state, next_key = transform(step), [*run, opt.init(run[0])], itertools.cycle(keys)

        def advance():
            *state[:], value = stepper(*state, next(next_key), batch)
            return tt.untag(value).mean() if tt.is_plated(value) else value

        return advance

    return start


def step_jobs(device):
    """Each job is a name, a function from a transform to our run, the rivals and their targets."""
    for name, build, target in [
        ("MLP", training.mlp, 0.55),
        ("tiny GPT-2", tiny_gpt, 0.6),
        ("transformer", training.transformer, 0.9),
    ]:
        model, batch = build()
        rivals = {}
        if name == "MLP" and device.type == "cpu":
            from benchmarks import jax_rivals  # noqa: PLC0415 (only the bench extra has JAX)

            rivals["JAX"] = jax_rivals.mlp_step(model, batch), 1.0
        model, batch = model.to(device), tt.tree_to(batch, device)
        apply, *run = func.pure(model)
        rivals = {"torch.optim": (training.stock_step(model, batch), target), **rivals}
        yield f"AdamW step: {name}", with_keys(training.pure_step(apply), run, batch), rivals

    members = [training.mlp()[0].to(device) for _ in range(training.MEMBERS.size)]
    batch = tt.tree_to(training.mlp()[1], device)
    steps, step = (
        [training.stock_step(x, batch) for x in members],
        training.pure_step(func.pure(members[0])[0]),
    )
    run = tt.tag(tt.stack([func.pure(x)[1:] for x in members]), training.MEMBERS)
    ours = with_keys(tt.vmap(step), run, batch, lambda key: random.split(key, training.MEMBERS))
    stock = lambda: torch.stack([one() for one in steps]).mean()  # noqa: E731
    yield "16 MLPs as one mapped step", ours, {"16 stock steps": (stock, 0.4)}
    yield fine_tuning(members[0], batch)


def fine_tuning(model, batch):
    apply, *run = func.pure(model)
    decay = tt.tree_map(lambda x: 0.01 if x.ndim > 1 else 0.0, run[0].data())
    adamw = optim.adamw(optim.cosine_schedule(1e-3, 10_000), weight_decay=decay)
    opt = optim.skip_nonfinite(optim.chain(optim.clip_by_norm(1.0), adamw))
    ours = with_keys(training.pure_step(apply, opt), run, batch, opt=opt)
    name = "MLP with a schedule, clipping, `skip_nonfinite` and decay on matrices"
    return name, ours, {"torch.optim": (training.stock_fine_tuning(model, batch), 0.65)}


def gradient_jobs(device):
    for job in [next(inference.jobs(device)), *estimators.jobs(device)]:
        yield (
            job.name,
            lambda transform, job=job: transform(job.ours),
            {"by hand": (job.by_hand, 0.9)},
        )
    for name, model in models.MODELS.items() if device.type == "cpu" else ():
        ours, theirs = models.contenders(model)
        target = 0.3 if model in (models.eight_schools, models.crossed_effects) else 0.9
        yield name, lambda transform, ours=ours: transform(ours), {"Pyro": (theirs, target)}


def ratios(ours, others):
    """The time of `ours`, and its ratio to that of each other function, as medians over rounds."""
    calls, rounds = max(1, int(0.02 / seconds(ours))), []
    while len(rounds) < FEWEST_ROUNDS or sum(map(sum, rounds)) * calls < SECONDS_PER_JOB:
        rounds.append([seconds(fn, calls) for fn in (ours, *others)])
    found = [statistics.median(r[0] / r[i] for r in rounds) for i in range(1, len(others) + 1)]
    return statistics.median(r[0] for r in rounds), found


def row(name, start, rivals, device):
    start(lambda fn: fn)()  # so that neither first call pays for torch's own start
    eager, jitted = start(lambda fn: fn), start(func.jit)
    first = seconds(jitted) - seconds(eager)
    for fn, _ in rivals.values():
        fn()
    for _ in range(2):
        values = []
        for fn in (jitted, eager):
            torch.manual_seed(0)
            values.append(fn())
        torch.testing.assert_close(*values, rtol=1e-3, atol=1e-3)
    time, (of_eager, *found) = ratios(jitted, [eager, *[fn for fn, _ in rivals.values()]])
    pairs = zip(rivals.items(), found)
    against = ", ".join(
        f"{ratio:.2f} of {rival} ({target})" for (rival, (_, target)), ratio in pairs
    )
    memory = f"{peak_bytes(jitted) / peak_bytes(eager):.2f}" if device.type == "cpu" else ""
    return (
        f"| {name} | {time * 1e6:,.0f} µs | {against} | {of_eager:.2f} | {first:.2f} s | {memory} |"
    )


def fused():
    from benchmarks import jax_rivals  # noqa: PLC0415

    ours = func.jit(models.contenders(models.eight_schools)[0], backend="inductor")
    rival, first = jax_rivals.eight_schools(), seconds(ours)
    rival()
    time, (ratio,) = ratios(ours, [rival])
    against = f"{ratio:.2f} of NumPyro's jit (3)"
    return f"Eight schools with inductor: {time * 1e6:.0f} µs, {against}. First call {first:.0f} s."


def growth():
    def chain(x, count):
        for _ in range(count // 2):
            x = x.sin() + x
        return x

    times, x = [], torch.ones(4)
    for count in (10_000, 100_000):
        jitted = func.jit(chain)
        first = seconds(lambda: jitted(x, count))  # noqa: B023
        times.append((first, min(seconds(lambda: jitted(x, count)) for _ in range(5))))  # noqa: B023
    (record, replay), (long_record, long_replay) = times
    return (
        f"From 10,000 to 100,000 operators, recording grows {long_record / record:.1f} times, to "
        f"{long_record:.1f} s, and a replay {long_replay / replay:.1f} times."
    )


def main(device="cpu", only=""):
    device = torch.device(device)
    warnings.filterwarnings("error", "func.jit")  # a fallback must not pass for a replay
    print("| Job | Jitted | Of the rival (target) | Of eager | First call adds | Memory |")
    print("|---|---|---|---|---|---|")
    for job in itertools.chain(step_jobs(device), gradient_jobs(device)):
        if only in job[0]:
            print(row(*job, device), flush=True)
    if device.type == "cpu" and not only:
        print(f"\n{growth()}\n\n{fused()}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
