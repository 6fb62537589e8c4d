"""Time several ways of doing one job, in turn, after checking that they agree."""

import dataclasses
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

ROUNDS = 31
SECONDS_PER_ROUND = 0.02


@dataclasses.dataclass
class Job:
    """`result` turns what any contender returns into tensors that can be compared."""

    name: str
    target: float | str
    by_hand: Callable
    ours: Callable
    peers: dict[str, Callable] = dataclasses.field(default_factory=dict)
    result: Callable = lambda value: value
    tolerance: float = 1e-4


def seconds(fn, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def compare(job):
    """A table row. Each ratio is the median over rounds in which all contenders take a turn."""
    contenders = {"by hand": job.by_hand, "treetensor": job.ours, **job.peers}
    results = {}
    for name, fn in contenders.items():
        fn()  # compile, and fill caches
        torch.manual_seed(0)
        results[name] = job.result(fn())
        torch.testing.assert_close(
            results[name],
            results["by hand"],
            rtol=job.tolerance,
            atol=job.tolerance,
            msg=lambda text, name=name: f"{job.name}: {name} differs. {text}",
        )
    calls = max(3, int(SECONDS_PER_ROUND / seconds(job.by_hand, 3)))
    rounds = [{name: seconds(fn, calls) for name, fn in contenders.items()} for _ in range(ROUNDS)]
    ratios = {
        name: statistics.median(r[name] / r["by hand"] for r in rounds) for name in contenders
    }
    base = statistics.median(r["by hand"] for r in rounds)
    peers = ", ".join(f"{name} {ratios[name]:.2f}" for name in job.peers)
    ours = ratios["treetensor"]
    return f"| {job.name} | {base * 1e6:,.0f} µs | {ours:.2f} | {job.target} | {peers} |"


def peak_bytes(fn):
    """The peak of Python's objects plus the peak of torch's tensors."""
    gc.collect()
    tracemalloc.start()
    fn()
    objects = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Without `acc_events`, torch 2.11 warns.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        fn()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return objects + int(torch.tensor([0, *changes]).cumsum(0).max())
