"""Find the tensors that a function closes over, and put others in their place when it runs again.

A function mode sees the arguments of each torch call. A tensor that was neither passed to the
function nor returned by an earlier call comes from outside. Some uses are hidden from a mode, such
as that by an `autograd.Function`, so the graph of the outputs is searched for those.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from treetensor._compat import levels
from treetensor._compat.names import is_write

_NORMS = ("batch_norm", "instance_norm")  # these write to their running statistics
_CONTAINERS = (list, tuple)
_JOINS = {torch.cat, torch.concat, torch.concatenate, torch.stack, torch.hstack, torch.vstack}
# These read no values. We call them on unwrapped tensors, which must not count as closed over.
_DESCRIPTIONS = {
    *[getattr(Tensor, name).__get__ for name in "_version device dtype grad_fn ndim shape".split()],
    *[getattr(Tensor, name) for name in "dim is_inference size stride untyped_storage".split()],
    Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
}


def closure_error(problem: str) -> RuntimeError:
    return RuntimeError(
        f"The function of func.checkpoint {problem}, so its gradient would be lost. Pass that "
        "tensor as an argument."
    )


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative is taken through this very tensor, and not its stand-in."""
    with torch._C.DisableTorchFunction():
        return levels.is_differentiated(tensor)


class Substitution(TorchFunctionMode):
    """Replaces tensors by their stand-ins in every torch call.

    Attributes:
        stand_ins: For the id of a tensor, its stand-in. Someone must keep that tensor alive.
        met: The ids in `stand_ins` that have come up.
        joined: The sizes of what `cat` and its kin made, which show when a cache has grown.
    """

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins, self.met = stand_ins, set[int]()
        self.joined: set[int] = set()
        self.level = levels.current_level() or 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and not all([issubclass(cls, Tensor) for cls in types]):
            return NotImplemented  # a struct or a `Plated` will make the call with tensors
        if func in _DESCRIPTIONS:
            return func(self.stand_ins.get(id(args[0]), args[0]), *args[1:], **(kwargs or {}))
        kwargs = {key: self.replace(x) for key, x in kwargs.items()} if kwargs else {}
        result = self.call(func, self.replace(args), kwargs)
        if func in _JOINS:
            self.joined.add(result.shape.numel())
        return result

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def replace(self, value: Any) -> Any:
        """`value`, or the tensors in its lists and tuples, as the function is to see them."""
        if type(value) in _CONTAINERS:
            return type(value)([self.replace(x) for x in value])
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.stand_ins:
            self.met.add(id(value))
            return self.stand_ins[id(value)]
        if _functorch.maybe_get_level(value) <= self.level or self.is_outside(value):
            return self.unknown(value)
        # A transform inside the function has wrapped it, which no mode sees.
        beneath = _functorch.get_unwrapped(value)
        new = self.replace(beneath)
        if new is beneath:
            return value
        if levels.is_batched(value):
            dim, level = _functorch.maybe_get_bdim(value), _functorch.maybe_get_level(value)
            return _functorch._add_batch_dim(new, dim, level)
        with torch._C.DisableTorchFunction():
            is_variable = value.requires_grad or levels.has_tangent(value)
        if not is_variable:
            return new
        if levels.is_wrapped(beneath) or is_differentiated(beneath):
            raise closure_error("takes a derivative by a tensor that it closes over")
        return value

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether an outer checkpoint replaces `tensor`, whose level may have ended since."""
        return False

    def unknown(self, tensor: Tensor) -> Tensor:
        """What the function sees of a tensor that has no stand-in."""
        return tensor


class ClosureSearch(Substitution):
    """Notes each tensor that comes from outside, and what the function does to its inputs.

    Attributes:
        closed_over: The tensors that come from outside.
        inputs: What was given to `enter`, which ends with the present value of each of those.
        seen: For each input, what the function sees. If it is differentiated, that is an alias.
        versions: For each of `seen`, by id, its version at the start.
        originals: For each constant of `seen` that a call wrote to, by id, a copy from before.
        generators: The state of each generator that a call was given, from before the first.
    """

    def __init__(self) -> None:
        super().__init__({})
        self.closed_over: list[Tensor] = []
        self.inputs: list[Tensor] = []
        self.seen: list[Tensor] = []
        self.versions: dict[int, int] = {}
        self.originals: dict[int, Tensor] = {}
        self.generators: dict[torch.Generator, Tensor] = {}
        # Ids are enough: a tensor from outside is older than these, so it cannot reuse one.
        self._made: set[int] = set()
        self._first_node = torch.autograd._get_sequence_nr()
        modes = torch.overrides._get_current_function_mode_stack()
        self._outer = [mode for mode in reversed(modes) if isinstance(mode, Substitution)]

    def enter(self, tensor: Tensor) -> Tensor:
        """Make `tensor` an input, and return what the function is to see in its place."""
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            for outer in self._outer:
                tensor = outer.replace(tensor)
                if isinstance(outer, ClosureSearch):  # it has already asked the modes around it
                    break
            seen = tensor
            if levels.is_differentiated(tensor):
                is_dense = tensor.layout == torch.strided
                seen = tensor.view_as(tensor) if is_dense else tensor.clone()
            self.versions[id(seen)] = levels.write_count(seen)
        self.inputs.append(tensor)
        self.seen.append(seen)
        self._made.add(id(seen))
        return seen

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NORMS:
            self._keep_originals([*args[1:], *kwargs.values()])
        elif is_write(name) or kwargs.get("inplace"):
            self._keep_originals(args[:1])
        generator = kwargs.get("generator")
        if generator is not None and generator not in self.generators:
            with levels.without_transforms():
                self.generators[generator] = generator.get_state()
        result = func(*args, **kwargs)
        for tensor in result if isinstance(result, _CONTAINERS) else [result]:
            while isinstance(tensor, Tensor) and id(tensor) not in self.versions:
                self._made.add(id(tensor))
                tensor = _functorch.get_unwrapped(tensor) if levels.is_wrapped(tensor) else None
        return result

    def _keep_originals(self, values: Iterable[Any]) -> None:
        for x in values:
            if id(x) in self.versions and id(x) not in self.originals and not is_differentiated(x):
                self.originals[id(x)] = x.clone()

    def is_outside(self, tensor: Tensor) -> bool:
        return any([id(tensor) in outer.stand_ins for outer in self._outer])

    def unknown(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._made or any(map(self._is_new, _graph_nodes([tensor]))):
            return tensor
        self.stand_ins[id(tensor)] = self.enter(tensor)
        self.closed_over.append(tensor)
        return self.seen[-1]

    def _is_new(self, node: Any) -> bool:
        if hasattr(node, "variable"):  # the end of the graph, at a leaf
            return id(node.variable) in self._made
        return bool(node._sequence_nr() >= self._first_node)

    def check_graph(self, outputs: Sequence[Tensor]) -> None:
        """Raise if a derivative of `outputs` would flow anywhere but to the inputs."""
        visited, pending = {None, *_graph_nodes(self.seen)}, _graph_nodes(outputs)
        while pending:
            node = pending.pop()
            if node not in visited:
                if not self._is_new(node):
                    raise closure_error(
                        "hands a tensor that it closes over to an autograd.Function or to "
                        "compiled code"
                    )
                visited.add(node)
                pending += [parent for parent, _ in node.next_functions]


def _graph_nodes(tensors: Iterable[Tensor]) -> list[Any]:
    """The autograd nodes that made `tensors`, at each level that takes a derivative."""
    with torch._C.DisableTorchFunction():
        nodes = [x.grad_fn for tensor in tensors for x in levels.unwrapping(tensor)]
    return [node for node in nodes if node is not None]
