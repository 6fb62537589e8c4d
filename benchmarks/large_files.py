"""Read parts of a 4 GB file, against tensordict's memmap.

Run as `python -m benchmarks.large_files`.

It needs 8 GB of disk for a while, and Linux. The page cache is left as the writing left it. Each
job of the first table runs in a new process, whose growth is measured. A mapped file's pages count
apart, since the system maps those around each one that is read, and can drop them at any time.
"""

import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tensordict import TensorDict

import treetensor as tt
from benchmarks.timing import seconds

ROWS, WIDTH, COLUMNS = 2**20, 128, 8  # float32, so each column has 512 MB
BATCH, ROUNDS, CALLS = 256, 31, 50


def write(folder):
    columns = {f"x{k}": torch.rand(ROWS, WIDTH) for k in range(COLUMNS)}
    params = {"w": torch.rand(512, 512)}
    tree = {"replay": tt.TensorStruct(columns), "params": params}
    tt.save(tree, folder / "tree.safetensors")
    TensorDict({"replay": TensorDict(columns, [ROWS]), "params": params}).memmap(folder / "td")


def ours(folder, **options):
    return tt.load(folder / "tree.safetensors", **options)


def theirs(folder, part=""):
    return TensorDict.load_memmap(folder / "td" / part)


def positions():
    return torch.randint(ROWS, (BATCH,))


JOBS = {
    "`load(mmap=True)`": lambda folder: ours(folder, mmap=True),
    "tensordict's `load_memmap`": theirs,
    f"`load(mmap=True)`, then {BATCH} rows (1 MB)": (
        lambda folder: ours(folder, mmap=True)["replay"][positions()]
    ),
    f"`load_memmap`, then {BATCH} rows": lambda folder: theirs(folder)["replay"][positions()],
    "`load(at=...)` of 1 MB": lambda folder: ours(folder, at="params"),
    "`load_memmap` of that part, copied": lambda folder: theirs(folder, "params").clone(),
    "`load(at=...)` of 512 MB": lambda folder: ours(folder, at=("replay", "x0")),
    "`load` of all": ours,
}


def megabytes():
    """The peak of all resident memory so far, and how much of it is not mapped from files now."""
    status = Path("/proc/self/status").read_text()
    return [int(re.search(rf"{key}:\s*(\d+)", status)[1]) / 1024 for key in ("VmHWM", "RssAnon")]


def measure(job, folder):
    torch.set_num_threads(1)
    before, start = megabytes(), time.perf_counter()
    _result = JOBS[job](folder)
    elapsed = time.perf_counter() - start
    return elapsed, *[after - old for after, old in zip(megabytes(), before)]


def time_rows(folder):
    """The median seconds for a batch of new random rows, on each side in turn."""
    sides = ours(folder, at="replay", mmap=True), theirs(folder)["replay"]
    index = positions()
    torch.testing.assert_close(sides[0][index].data(), sides[1][index].to_dict(), rtol=0, atol=0)
    times = [
        [seconds(lambda side=side: side[positions()], CALLS) for side in sides]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(column) for column in zip(*times)]


def main():
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, context.Pool(1, maxtasksperchild=1) as pool:
        folder = Path(name)
        pool.apply(write, (folder,))
        print("| Job on a file of 4 GB | Time | Own memory | Peak, with mapped pages |")
        print("|---|---|---|---|")
        for job in JOBS:
            elapsed, peak, own = pool.apply(measure, (job, folder))
            print(
                f"| {job} | {elapsed * 1e3:,.1f} ms | {own:,.0f} MB | {peak:,.0f} MB |", flush=True
            )
        mapped, memmap = time_rows(folder)
    print(
        f"\n{BATCH} random rows take {mapped * 1e6:,.0f} µs from a mapped struct, and "
        f"{memmap * 1e6:,.0f} µs from tensordict's memmap: a ratio of {mapped / memmap:.2f}."
    )


if __name__ == "__main__":
    main()
