"""Let our nodes through torch's own `cond`, `while_loop` and `scan`.

The compiler traces the functions of all three, even in eager code. It takes only Python's
containers as operands, and forgets the attributes of each object that a function builds before it
flattens the result. No code of ours runs before it refuses, so once a program has nodes, the hooks
go in as soon as the compiler is imported. They change no call that is free of our nodes.
"""

import dataclasses
import sys
from collections.abc import Container
from typing import Any

from torch.utils import _pytree

from treetensor._compat.dynamo.compiler import resume_record
from treetensor._compat.patches import when_imported, wrap

_OPERATORS = "torch._dynamo.variables.higher_order_ops"
_NEEDED = ("speculate_subgraph", "only_consist_of", "find_mismatched_vars", "_make_inlined")


def admit_to_control_flow(classes: Container[type]) -> None:
    """Admit the instances of `classes`, which may still grow. This does not import the compiler."""
    when_imported(_OPERATORS, lambda operators: _add_hooks(classes, operators))


def _add_hooks(classes: Container[type], operators: Any) -> None:
    if not all(hasattr(operators, name) for name in _NEEDED):
        return  # torch then refuses our nodes with its own error

    def are_nodes(variable: Any, allowed: Any = ()) -> list[bool]:
        """For each value inside Python's containers that is not `allowed`, whether it is ours."""
        found = operators.find_mismatched_vars(variable, allowed)
        return [type(getattr(x, "value", None)) in classes for x in found]

    def or_are_nodes(original: Any, variable: Any, types: Any, *args: Any, **kw: Any) -> bool:
        return original(variable, types, *args, **kw) or all(are_nodes(variable, types))

    def speculate_with_nodes(speculate: Any, tx: Any, f: Any, *args: Any, **options: Any) -> Any:
        name = getattr(options.get("source_target"), "__name__", None)
        if name not in ("cond", "while_loop", "scan"):
            return speculate(tx, f, *args, **options)
        flattened, record = [], tx.output.side_effects

        def call(*arguments: Any) -> Any:
            result = f.call_function(tx, list(arguments), {})
            if not any(are_nodes(result)):
                return result
            leaves, treedef = operators._make_inlined(tx, _pytree.tree_flatten)(result).items
            flattened.extend([treedef, tx.output.side_effects])
            return leaves

        function = sys.modules["torch._dynamo.variables"].LambdaVariable(call)
        (result, spec), *rest = speculate(tx, function, *args, **options)
        if flattened:
            treedef, effects = flattened
            _keep_new_objects(effects, tx.output.side_effects)
            resume_record(tx.output, record)
            if options.get("should_flatten_outputs"):
                spec = dataclasses.replace(spec, treespec=treedef)
            else:
                result = operators._make_inlined(tx, _pytree.tree_unflatten)(result, treedef)
        return (result, spec), *rest

    wrap(operators, "only_consist_of", or_are_nodes)
    wrap(operators, "speculate_subgraph", speculate_with_nodes)


def _keep_new_objects(inner: Any, outer: Any) -> None:
    """Tell the outer trace of the objects that a branch made, which its result's treedef holds."""
    is_new = sys.modules["torch._dynamo.variables.base"].AttributeMutationNew
    for item in inner.keepalive:
        variable = inner.id_to_variable.get(id(item))
        if item not in outer and isinstance(getattr(variable, "mutation_type", None), is_new):
            outer.id_to_variable[id(item)] = variable
            outer.keepalive.append(item)
            for record in ("store_attr_mutations", "attr_mutation_kinds"):
                if variable in getattr(inner, record, ()):
                    getattr(outer, record)[variable] = getattr(inner, record)[variable]
