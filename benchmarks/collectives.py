"""Collectives on 200 leaves, against a loop. Run as `python -m benchmarks.collectives`.

Two gloo processes talk over loopback. The loop makes one collective for each leaf, and returns
new tensors as we do.
"""

import os
import socket
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import treetensor as tt

RANKS, LEAVES, ROUNDS = 2, 200, 21


def reduce_one(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def broadcast_one(x):
    x = x.clone()
    dist.broadcast(x, 0)
    return x


def gather_one(x):
    parts = [torch.empty_like(x) for _ in range(RANKS)]
    dist.all_gather(parts, x)
    return torch.cat(parts)


JOBS = {"all_reduce": reduce_one, "broadcast": broadcast_one, "all_gather": gather_one}


def timed(fn, *args):
    dist.barrier()
    start = time.perf_counter()
    result = fn(*args)
    dist.barrier()  # a sender may return before its data has arrived
    return 1000 * (time.perf_counter() - start), result


def compare(name, tree):
    """The median milliseconds of the loop and of our call, taken in turn."""
    times = []
    for _ in range(ROUNDS):
        loop, expected = timed(lambda: {key: JOBS[name](x) for key, x in tree.items()})
        ours, found = timed(getattr(tt.distributed, name), tree)
        times.append((loop, ours))
    torch.testing.assert_close(found, expected)
    return [statistics.median(side) for side in zip(*times)]


def run(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    tree = {f"layer{i}": torch.randn(32, 32) for i in range(LEAVES)}
    lines = [f"| {LEAVES} tensors (32, 32) | Loop | treetensor | Speed-up |", "|---|---|---|---|"]
    for name in JOBS:
        loop, ours = compare(name, tree)
        lines.append(f"| {name} | {loop:.1f} ms | {ours:.1f} ms | {loop / ours:.1f}x |")
    if rank == 0:
        print("\n".join(lines), flush=True)
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/store",), RANKS)


if __name__ == "__main__":
    main()
