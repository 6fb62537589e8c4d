"""Peak memory and time of the gradient of a 1,000-step ODE, with and without checkpoints."""

import statistics

import torch

from benchmarks.timing import peak_bytes, seconds
from treetensor import func

BLOCKS, STEPS_PER_BLOCK = 40, 25


def backward(loss):
    def gradient(params):
        leaves = [x.detach().requires_grad_() for x in params]
        loss(leaves).backward()
        return [x.grad for x in leaves]

    return gradient


ROUTES = {"`.backward()`": backward, "`func.grad`": func.grad, "`torch.func.grad`": torch.func.grad}


def ode_gradient(route, wrap, blocks=BLOCKS, steps=STEPS_PER_BLOCK):
    """Euler steps of a two-layer field, for 256 states of width 64. `wrap` gets a block."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(256, 64, generator=generator)
    params = [torch.randn(64, 64, generator=generator) / 8 for _ in range(2)]

    def block(params, state):
        for _ in range(steps):
            state = state + (state @ params[0]).tanh() @ params[1] / (blocks * steps)
        return state

    def loss(params):
        run = wrap(block)
        end, _ = func.scan(lambda state, _: (run(params, state), None), start, length=blocks)
        return end.square().mean()

    return lambda: ROUTES[route](loss)(params)


def main():
    print("| Gradient by | Peak without | With `func.checkpoint` | Ratio | Target | Time ratio |")
    print("|---|---|---|---|---|---|")
    for route in ROUTES:
        without, with_it = ode_gradient(route, lambda fn: fn), ode_gradient(route, func.checkpoint)
        torch.testing.assert_close(with_it(), without())
        time = statistics.median(seconds(with_it) / seconds(without) for _ in range(5))
        large, small = peak_bytes(without) / 1e6, peak_bytes(with_it) / 1e6
        peaks = f"{large:.0f} MB | {small:.1f} MB | {small / large:.3f}"
        print(f"| {route} | {peaks} | 0.1 | {time:.2f} |")


if __name__ == "__main__":
    main()
