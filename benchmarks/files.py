"""Save and load 1 GB, and many small tensors, against bare safetensors.

Run as `python -m benchmarks.files`.

safetensors maps a file by default and reads nothing until a tensor is used, so loading is
compared with its fastest way to get tensors that outlive the file, `backend="pread"`. Our
checksums run in a second thread, so a machine with no idle core shows them in the ratios.

safetensors does not wait for the disk, so saving is compared under `sync=False`. A row of its own
shows what the flush of a default `save` costs, against the same unflushed safetensors.
"""

import functools
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import treetensor as tt

BYTES = 2**30
SMALL_LEAVES = 40_000
ROUNDS = 5
SAVERS = (save_file, functools.partial(tt.save, sync=False))
LOADERS = (lambda path: load_file(path, backend="pread"), tt.load)


def make_tree(count):
    return {f"layer{i}": torch.rand(BYTES // 4 // count) for i in range(count)}


def seconds(fn, *args):
    start = time.perf_counter()
    _result = fn(*args)  # held, so that freeing it is not timed
    return time.perf_counter() - start


def rounds(calls, *args, before=lambda: None):
    """The seconds of each of two calls in several rounds, taken in turn."""
    times = [], []
    for turn in range(2 * ROUNDS):
        side = (turn + turn // 2) % 2  # neither always goes first
        before()
        times[side].append(seconds(calls[side], *args))
    return times


def best(calls, *args, **options):
    """The best seconds of two calls. Paging makes the other rounds vary."""
    return [min(side) for side in rounds(calls, *args, **options)]


def time_jobs(count, path):
    """One job at a time, so that both sides find the page cache in the same state."""
    tree = make_tree(count)
    times = {
        "save a new file, `sync=False`": best(SAVERS, tree, path, before=path.unlink),
        "save over a file, `sync=False`": best(SAVERS, tree, path),
        "save over a file, flushed": best((save_file, tt.save), tree, path),
    }
    tt.save(tree, path)
    assert all(torch.equal(tensor, tree[name]) for name, tensor in tt.load(path).items())
    return times | {"load": best(LOADERS, path)}


def time_small_leaves(path):
    """The median seconds, since the garbage collector's turns are part of this job."""
    tree = {f"layer{i}": torch.rand(4, 4) for i in range(SMALL_LEAVES)}
    plain = path.with_name("plain.safetensors")  # each side reads a file of its own making
    jobs = {
        "save, `sync=False`": (lambda: SAVERS[0](tree, plain), lambda: SAVERS[1](tree, path)),
        "load": (lambda: LOADERS[0](plain), lambda: LOADERS[1](path)),
    }
    times = {job: list(map(statistics.median, rounds(calls))) for job, calls in jobs.items()}
    assert all(torch.equal(tensor, tree[name]) for name, tensor in tt.load(path).items())
    return times


def peak_growth(job, count, path):
    """How far one call raises the peak memory of a fresh process, in multiples of the data."""
    args = (make_tree(count), path) if job == "save" else (path,)
    before = peak_kilobytes()
    getattr(tt, job)(*args)
    return (peak_kilobytes() - before) * 1024 / BYTES


def peak_kilobytes():
    """Linux's own count. That of `getrusage` would start at the peak of the parent process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def row(job, count, bare, ours):
    return f"| {job} | {count:,} | {bare:.2f} s | {ours:.2f} s | {ours / bare:.2f} |"


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tree.safetensors")
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            growth = [pool.apply(peak_growth, (job, 64, path)) for job in ("save", "load")]
        print("| Job | Tensors | safetensors | treetensor | Ratio |\n|---|---|---|---|---|")
        for count in (64, 1):
            for job, (bare, ours) in time_jobs(count, path).items():
                print(row(f"{job}, 1 GB", count, bare, ours))
        for job, (bare, ours) in time_small_leaves(path).items():
            print(row(f"{job}, tensors of (4, 4)", SMALL_LEAVES, bare, ours))
    print(f"\nPeak memory grows by {growth[0]:.2f} GB in save and by {growth[1]:.2f} GB in load.")


if __name__ == "__main__":
    main()
