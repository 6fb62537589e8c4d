"""Run any function with its randomness taken from a key."""

from collections.abc import Callable
from typing import Any

from treetensor._compat.keyed import operators, python_samplers
from treetensor._compat.keyed.stream import Stream, refuse_compiled
from treetensor._plates import Plated, plates_of, vmap
from treetensor._tree.describe import describe
from treetensor.func._flat_calls import named_after
from treetensor.random._keys import check_key
from treetensor.random._operators import draw_given, draw_seeded


def seeded(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function whose randomness depends on a key alone.

    That covers `torch.rand` and its kin, dropout wherever it occurs, `nn.init`, every distribution
    and `tt.sample`. torch's global stream is neither read nor moved. With keys that are mapped or
    plated, each element gets the numbers that it would get alone.

    Args:
        fn: Any function or module.

    Returns:
        A function of a key, followed by the arguments of `fn`. A plated key maps `fn` over the
        key's plates, as `tt.vmap` does.

    Raises:
        TypeError: If `fn` is not callable. At the call, if the first argument is not one key.
        RuntimeError: At the call, in compiled code, and for a random call that the key cannot
            serve, such as one with `generator=`.

    >>> drop, key = tt.random.seeded(torch.nn.Dropout(0.5)), tt.random.key(0)
    >>> torch.equal(drop(key, torch.ones(100)), drop(key, torch.ones(100)))
    True
    """
    if not callable(fn):
        raise TypeError(f"seeded needs a function, not {describe(fn)}. Write seeded(fn)(key, ...).")

    def with_key(key: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        refuse_compiled()
        check_key(key, "A seeded function")
        if isinstance(key, Plated):
            return vmap(with_key, plates_of(key))(key, *args, **kwargs)
        operators.install()
        stream = Stream(key, draw_seeded, draw_given)
        with python_samplers.mapped_buffers(stream):
            return stream.run(fn, *args, **kwargs)

    return named_after(fn, with_key)
