"""Real gloo processes on loopback, started once, that run test functions on each rank."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
TIMEOUT = 120

# Ranks are forked from a clean process that has paid for the imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["treetensor", "torch.distributed.fsdp", "pytest"])


def _serve(pipe, store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        module, name, arguments = pipe.recv()
        try:
            check = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            with warnings.catch_warnings(action="error"):
                check(rank, size, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")


class World:
    def __init__(self, size):
        self.size, self.processes = size, []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            args = theirs, f"{self.folder.name}/store", rank, self.size
            self.processes.append(_context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def stop(self):
        if self.processes:
            for process in self.processes:
                process.kill()
                process.join()
            self.folder.cleanup()
        self.processes = []

    def run(self, check, dying=(), **arguments):
        """Run `check(rank, size, **arguments)` on each rank, and wait for those not `dying`."""
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((check.__module__, check.__name__, arguments))
        waiting = [pipe for rank, pipe in enumerate(self.pipes) if rank not in dying]
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT)
                failure = ready[0].recv() if ready else "The ranks hang."
                if failure is not None:
                    pytest.fail(failure, pytrace=False)
                waiting.remove(ready[0])
        finally:
            if waiting or dying:  # the group is out of step
                self.stop()


def on_each_rank(check):
    """Turn `check(rank, size, ...)` into a test that runs in worlds of 2 and 3."""

    @functools.wraps(check)
    def test(world, **arguments):
        world.run(check, **arguments)

    names = ["world", *list(inspect.signature(check).parameters)[2:]]
    kind = inspect.Parameter.KEYWORD_ONLY
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return test
