"""Each private name that serves speed alone can vanish from torch, and only speed is lost."""

import multiprocessing
from pathlib import Path

import pytest

from tests.compat import without_name
from treetensor._compat import fast_paths

TESTS = Path(__file__).parent.parent
# The tests that run the code which uses a name, by a part of that name.
AFFECTED = {
    "_foreach_copy_": ["struct/test_struct_writes.py", "-k", "by_key or autograd or shifting"],
    "_foreach_norm": ["optim", "-k", "clip and not compil"],
    "_fused_adam_": ["optim", "-k", "adam and torch"],
    "_foreach_": ["struct/test_struct_math.py", "-k", "fused"],
    "_any_requires_grad": ["struct/test_struct_math.py", "-k", "fused or derivatives"],
    "_AutoDispatch": ["struct/test_struct_writes.py", "-k", "by_key or autograd or shifting"],
    "dense_tensors": ["packing/test_flatten.py", "-k", "corpus_round or is_a_copy"],
    "function_mode": ["compat/test_callers.py", "-k", "new_tensor or rewritten"],
    "_functorch": ["plates/test_vmap.py", "-k", "not (hand_loop or nesting or not_mapped)"],
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(set(fast_paths.OPTIONAL_NAMES)))
def test_the_affected_tests_pass_without_a_name(path):
    file, *options = next(tests for part, tests in AFFECTED.items() if part in path)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest"])
    process = context.Process(target=without_name.run, args=(path, [str(TESTS / file), *options]))
    process.start()
    process.join()
    assert process.exitcode == 0
