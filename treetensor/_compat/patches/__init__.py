"""Every lasting change that treetensor makes to torch or optree. `table` lists them.

A function that makes such a change, in any package, is decorated with `patch` and its row's name.
`tests/compat/test_patches.py` compares torch before and after each trigger with the table.
"""

import functools
import importlib.machinery
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from treetensor._compat.dynamo.compiler import run_while_tracing
from treetensor._compat.patches.table import PATCHES

P = ParamSpec("P")


def patch(row: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Mark a function as making the change in this row of the table.

    It then runs only once for the same arguments, whichever thread or compiled code calls it.
    """
    if row not in PATCHES:
        raise KeyError(f"Add a row {row!r} to the table in _compat/patches/table.py.")

    def decorate(change: Any) -> Any:
        done, lock = set(), threading.Lock()

        @functools.wraps(change)
        def once(*args: Any) -> None:
            if args not in done:
                with lock:
                    if args not in done:
                        change(*args)
                        done.add(args)

        return run_while_tracing(once)

    return decorate


def with_hook(original: Any, hook: Callable[..., Any]) -> Any:
    """A function that calls `hook(original, ...)`, and pickles and scripts as `original` does."""

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    hooked.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return hooked


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replace a function of a module or class by one that calls `hook(original, ...)`."""
    setattr(owner, name, with_hook(getattr(owner, name), hook))


@patch("safe list")
def allow_loading(*objects: Any) -> None:
    """Let `torch.load(weights_only=True)` call these classes and functions."""
    torch.serialization.add_safe_globals(list(objects))


@patch("import hook")
def when_imported(name: str, change: Callable[[Any], None]) -> None:
    """Call `change(module)` now, or as soon as the program imports the module of this name."""
    if name in sys.modules:
        change(importlib.import_module(name))  # this waits if another thread is importing it
    else:
        sys.meta_path.insert(0, _ImportHook(name, change))


class _ImportHook:
    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self.name, self.change = name, change

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None:
            wrap(spec.loader, "exec_module", self._run_and_change)
        return spec

    def _run_and_change(self, run: Callable[[Any], None], module: Any) -> None:
        run(module)
        self.change(module)
        sys.meta_path.remove(self)
