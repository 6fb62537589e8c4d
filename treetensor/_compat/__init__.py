"""Everything that knows torch's insides: its private names, its versions and its faults.

No other package may use a private name of torch, check its version or read a stack frame, and
`tests/compat/test_boundary.py` enforces that. So a new torch release breaks this package alone.
The names that most layers need are gathered here, and the rest are imported from their files.
"""

# ruff: noqa: F401
from treetensor._compat.dynamo.compiler import (
    bind_method,
    export_resumed,
    name_of,
    run_while_tracing,
)
from treetensor._compat.dynamo.instance_dicts import attributes, discard
from treetensor._compat.levels import (
    beneath_constant,
    beneath_grad,
    differentiating,
    forward_mode,
    has_tangent,
    in_any_transform,
    in_dual_level,
    in_plain_gradient,
    in_transform,
    is_at_top_level,
    is_batched,
    is_differentiated,
    is_eager,
    is_mapped,
    is_wrapped,
    outside_inference,
    physical,
    values_hidden,
    write_count,
)
from treetensor._compat.names import COLLATE_FUNCTIONS, all_true, assert_async, is_write
