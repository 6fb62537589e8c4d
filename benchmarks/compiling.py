"""Cold compile times: the first call in a new process, with an empty cache for inductor."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import inference, training
from treetensor import func

SHORT, LONG = 10, 1000


def rnn(weight, xs):
    def step(h, x):
        h = torch.tanh(h @ weight + x)
        return h, h.square().mean()

    return func.scan(step, torch.zeros(16, 32), xs)[1].mean()


def scan(mode, steps):
    weight, xs = torch.randn(32, 32) / 8, torch.randn(int(steps), 16, 32)
    run = torch.compile(func.grad(rnn) if mode == "grad" else rnn, fullgraph=True)
    if mode == "backward":
        return lambda: run(weight.requires_grad_(), xs).backward()
    return lambda: run(weight, xs)


def vae(who):
    shapes = (64, 128), (128, 32), (32, 128), (128, 64)
    weights = [(torch.randn(shape) / shape[0] ** 0.5).requires_grad_() for shape in shapes]
    images = (torch.rand(128, 64) < 0.3).float()
    loss = inference.vae if who == "ours" else inference.vae_by_hand
    loss = torch.compile(loss, fullgraph=True)
    opt = torch.optim.SGD(weights, 1e-3)

    def step():
        loss(weights, images).backward()
        opt.step()

    return step


def mlp(who):
    model, batch = training.mlp()
    if who != "ours":
        return training.stock_step(model, batch, compiled=True)
    apply, params, state = func.pure(model)
    step = torch.compile(training.pure_step(apply), fullgraph=True)
    return training.looping(step, params, state, batch)


def time_first_call(name, *options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    call = {"scan": scan, "vae": vae, "mlp": mlp}[name](*options)
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)


def cold_seconds(*job):
    with tempfile.TemporaryDirectory() as cache:
        # Inductor keeps its precompiled headers in the temporary folder, apart from its cache.
        env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        command = [sys.executable, "-m", "benchmarks.compiling", *map(str, job)]
        root = Path(__file__).parents[1]
        output = subprocess.run(command, env=env, cwd=root, stdout=subprocess.PIPE, check=True)
    return float(output.stdout.split()[-1])


def print_row(name, baseline, ours, target=""):
    first, second = cold_seconds(*baseline), cold_seconds(*ours)
    print(
        f"| {name} | {first:.1f} s | {second:.1f} s | {second / first:.2f} | {target}", flush=True
    )


def main():
    print(f"| Cold compile of a `scan` | {SHORT} steps | {LONG:,} steps | Ratio | Target |")
    print("|---|---|---|---|---|")
    modes = {"forward": "Forward", "backward": "With `.backward()`", "grad": "With `func.grad`"}
    for mode, name in modes.items():
        print_row(name, ("scan", mode, SHORT), ("scan", mode, LONG), "2 |")
    print("\n| Cold compile of a train step | By hand | treetensor | Ratio |\n|---|---|---|---|")
    for job, name in {"vae": "Discrete VAE", "mlp": "MLP with AdamW"}.items():
        print_row(name, (job, "by hand"), (job, "ours"))


if __name__ == "__main__":
    time_first_call(*sys.argv[1:]) if sys.argv[1:] else main()
