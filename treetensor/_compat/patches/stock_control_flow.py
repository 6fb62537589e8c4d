"""Let our nodes through torch's own `cond`, `while_loop` and `scan`.

The compiler traces the functions of all three, even in eager code. It takes only Python's
containers as operands, and forgets the attributes of each object that a function builds before it
flattens the result. No code of ours runs before it refuses, so once a program has nodes, the hooks
go in as soon as the compiler is imported. They change no call that is free of our nodes.
"""

import dataclasses
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Container
from typing import Any

from torch.utils import _pytree

from treetensor._compat.dynamo.compiler import resume_record

_OPERATORS = "torch._dynamo.variables.higher_order_ops"
_NEEDED = ("speculate_subgraph", "only_consist_of", "find_mismatched_vars", "_make_inlined")
_admitted = False


def admit_to_control_flow(classes: Container[type]) -> None:
    """Admit the instances of `classes`, which may still grow. This does not import the compiler."""
    global _admitted
    if _admitted:
        return
    _admitted = True
    if _OPERATORS in sys.modules:
        _add_hooks(classes, sys.modules[_OPERATORS])
    else:
        sys.meta_path.insert(0, _AfterImport(functools.partial(_add_hooks, classes)))


class _AfterImport:
    """A finder that hands the module of the operators to `callback` once it has been run."""

    def __init__(self, callback: Callable[[Any], None]) -> None:
        self.callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == _OPERATORS and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        run = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            run(module)
            self.callback(module)
            sys.meta_path.remove(self)

        spec.loader.exec_module = exec_module
        return spec


def _add_hooks(classes: Container[type], operators: Any) -> None:
    if not all(hasattr(operators, name) for name in _NEEDED):
        return  # torch then refuses our nodes with its own error
    speculate, only_consist_of = operators.speculate_subgraph, operators.only_consist_of

    def are_nodes(variable: Any, allowed: Any = ()) -> list[bool]:
        """For each value inside Python's containers that is not `allowed`, whether it is ours."""
        found = operators.find_mismatched_vars(variable, allowed)
        return [type(getattr(x, "value", None)) in classes for x in found]

    @functools.wraps(only_consist_of)
    def consist_of_nodes_too(variable: Any, types: Any, *args: Any, **kwargs: Any) -> bool:
        return only_consist_of(variable, types, *args, **kwargs) or all(are_nodes(variable, types))

    @functools.wraps(speculate)
    def speculate_with_nodes(tx: Any, f: Any, *args: Any, **options: Any) -> Any:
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

    operators.only_consist_of = consist_of_nodes_too
    operators.speculate_subgraph = speculate_with_nodes


def _keep_new_objects(inner: Any, outer: Any) -> None:
    """Copy the record of the objects that a function built. Its result's structure holds some."""
    is_new = sys.modules["torch._dynamo.variables.base"].AttributeMutationNew
    for item in inner.keepalive:
        variable = inner.id_to_variable.get(id(item))
        if item not in outer and isinstance(getattr(variable, "mutation_type", None), is_new):
            outer.id_to_variable[id(item)] = variable
            outer.keepalive.append(item)
            for record in ("store_attr_mutations", "attr_mutation_kinds"):
                if variable in getattr(inner, record, ()):
                    getattr(outer, record)[variable] = getattr(inner, record)[variable]
