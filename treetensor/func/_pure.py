"""An `nn.Module` as a pure function of its parameters and its state."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treetensor import _compat
from treetensor._compat.names import has_gradient_hooks
from treetensor._errors import PlateError, StructureError
from treetensor._struct.allowed_values import all_plain
from treetensor._struct.key_layout import KeyLayout
from treetensor._struct.store import Store, take_apart
from treetensor._struct.struct import TensorStruct
from treetensor._tree.describe import describe
from treetensor._tree.leaves import Lifted, is_lifted, show_path
from treetensor._tree.ties import same_values
from treetensor._tree.walk import Path, tree_leaves
from treetensor.func._module_calls import ModuleCaller, renormalises

Module = TypeVar("Module", bound=nn.Module)


def pure(
    module: Module, where: Callable[[Path, Tensor], bool] | None = None
) -> "tuple[Apply[Module], TensorStruct, TensorStruct]":
    """Split a module into a pure function, the parameters to train, and the rest of its tensors.

    `apply(params, state, *args, **kwargs)` returns `(output, state)`. It changes neither the module
    nor its arguments: what the module writes to its buffers comes back in the new state. Plated
    arguments are mapped, and each element has noise of its own.

    `apply` keeps the training modes that the module has now. `apply.eval()` and `apply.train()`
    return new functions, and `apply.module(params, state)` returns an ordinary module.

    Args:
        module: Any `nn.Module`. `apply` does not see later changes to its layers or modes.
        where: Picks the parameters to train, as `where(path, tensor)`. By default they are those
            that require grad. It must answer alike for all the paths of a tied tensor.

    Returns:
        `(apply, params, state)`. The state holds the other parameters and all buffers. Both are
        keyed as by `TensorStruct.from_module`, with a tied tensor once. Their tensors are detached
        and share the module's memory, so a write to one side shows on the other.

    Raises:
        TypeError: If `module` is not a module.
        StructureError: If a parameter is not initialised yet, or the module cannot be copied, as
            when one of its attributes is a function that has captured it.

    >>> apply, params, state = func.pure(torch.nn.BatchNorm1d(2))
    >>> output, state = apply(params, state, torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    >>> params.keys(), state["running_mean"]
    (['weight', 'bias'], tensor([0.2000, 0.4000]))
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"func.pure takes an nn.Module, not {describe(module)}.")
    trained, rest = _choose(module, where)
    params, state = _nested(trained), _nested(rest)
    tensors = [*params._values(), *state._values()]
    forms = [_form_of(tensor) for tensor in tensors]
    caller = ModuleCaller(module, tensors, [*params._layout.paths, *state._layout.paths])
    # `apply` gets new layout objects. If it shared them with `params`, compiled code would
    # recompile for any params that have an equal layout in another object.
    layouts = _nested(trained)._layout, _nested(rest)._layout
    return Apply(caller, *layouts, forms), params.detach(), state.detach()


def _choose(module: nn.Module, where: Any) -> tuple[dict[Path, Tensor], dict[Path, Tensor]]:
    """The tensors to train and all others, by path."""
    trained: dict[Path, Tensor] = {}
    rest: dict[Path, Tensor] = {}
    parameters = {id(x) for x in module.parameters()}
    buffers = [(name, x) for name, x in module.named_buffers() if id(x) not in parameters]
    paths: dict[int, list[Path]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        paths.setdefault(id(parameter), []).append(tuple(name.split(".")))
    rescaled = {id(part.weight) for part in module.modules() if renormalises(part)}
    for name, tensor in (*module.named_parameters(), *buffers):
        path = tuple(name.split("."))
        if nn.parameter.is_lazy(tensor):
            raise StructureError(
                f"The tensor at {show_path(path)} is not initialised yet. Call the module once "
                "before func.pure, so that its lazy layers learn their shapes."
            )
        train = id(tensor) in parameters
        train = train and (tensor.requires_grad if where is None else _picks(where, tensor, paths))
        if train and has_gradient_hooks(tensor):
            warnings.warn(
                f"The parameter at {show_path(path)} has a gradient hook, which apply does not "
                "run. Change the gradients that func.grad returns instead.",
                stacklevel=3,
            )
        if train and id(tensor) in rescaled:
            raise StructureError(
                f"The embedding at {show_path(path)} has max_norm, so each call would change a "
                "parameter that is trained. Remove max_norm and call renorm after each update, or "
                "freeze the weight."
            )
        (trained if train else rest)[path] = tensor
    return trained, rest


def _picks(where: Any, tensor: Tensor, paths: dict[int, list[Path]]) -> bool:
    """What `where` says of a parameter, under each of its names."""
    answers = {bool(where(path, tensor)): path for path in paths[id(tensor)]}
    if len(answers) > 1:
        raise StructureError(
            f"where picks {show_path(answers[True])} but not {show_path(answers[False])}, which "
            "is the same tensor. Pick both or neither, or untie them in the module."
        )
    return True in answers


def _nested(tensors: dict[Path, Tensor]) -> TensorStruct:
    data: dict[str, Any] = {}
    for (*parents, last), tensor in tensors.items():
        level = data
        for key in parents:
            level = level.setdefault(key, {})
        level[last] = tensor
    return TensorStruct(data)


class Apply(Generic[Module]):
    """What `pure` makes of a module: `apply(params, state, *args, **kwargs) -> (output, state)`.

    Attributes:
        _forms: For each tensor, those of `params` first, a meta tensor of its shape and kind.
        _modes: The results of `train` and `eval`. A new object for each call would recompile.
    """

    def __init__(
        self, caller: ModuleCaller, params: KeyLayout, state: KeyLayout, forms: list[Tensor]
    ) -> None:
        self._caller, self._params, self._state, self._forms = caller, params, state, forms
        self._parameters = [i for i, form in enumerate(forms) if isinstance(form, nn.Parameter)]
        self._shapes = [forms[i].shape for i in self._parameters]
        self._modes: dict[bool, Apply[Module]] = {}

    def __call__(self, params: Any, state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        tensors = self._tensors(params, state)
        plain = all_plain([*tensors, *args]) and not kwargs
        leaves = [] if plain else [*tensors, *tree_leaves((args, kwargs), is_lifted)]
        plated = [leaf for leaf in leaves if isinstance(leaf, Lifted)]
        if plated:
            output, tensors = self._mapped(plated[0], tensors, args, kwargs)
        else:
            output, tensors, _ = self._caller.run(tensors, args, kwargs)
        layout = state._layout if _has_layout(state, self._state) else self._state
        return output, TensorStruct._new(layout, tensors[self._params.size :])

    def _mapped(self, plated: Lifted, tensors: list[Any], args: Any, kwargs: Any) -> Any:
        """The output and the new tensors, of which only those that were written gain plates."""
        caller, after = self._caller, list(tensors)

        def element(own: list[Tensor], args: Any, kwargs: Any) -> Any:
            output, new, copies = caller.run(own, args, kwargs)
            written = {}
            for i in caller.scratch:
                known = i in caller.averages or i in caller.counters or new[i] is not copies[i]
                if known or _may_differ(new[i], own[i]):
                    written[i] = new[i]
                elif _compat.values_hidden():  # not mapped, so any write was the same for all
                    after[i] = new[i]
            return output, written

        output, written = plated._call_per_element(element, tensors, args, kwargs)
        return output, [written.get(i, tensor) for i, tensor in enumerate(after)]

    def _tensors(self, params: Any, state: Any) -> list[Any]:
        """The values of both structs in one list, checked against the module's."""
        tensors = [*_values(params, self._params, "params"), *_values(state, self._state, "state")]
        paths = self._caller.paths
        for i, tensor in enumerate(() if all_plain(tensors) else tensors):
            if not isinstance(tensor, (Tensor, Lifted)):
                raise StructureError(
                    f"The module needs a tensor at {show_path(paths[i])}, but found "
                    f"{describe(tensor)}. Pass the params and state of func.pure, or their updates."
                )
        for i, shape in zip(self._parameters, self._shapes):
            if tensors[i].shape != shape:
                raise StructureError(
                    f"The module has shape {tuple(shape)} at {show_path(paths[i])}, but found "
                    f"{tuple(tensors[i].shape)}. Pass the tensors of this model. For a stack of "
                    "models, tag it, as in tt.tag(params, 'model'), or map over it."
                )
        return tensors

    def train(self, mode: bool = True) -> "Apply[Module]":
        """Return this function with the modes that `module.train(mode)` sets."""
        self._prepare_mode(mode)
        return self._modes[mode]

    @_compat.run_while_tracing
    def _prepare_mode(self, mode: bool) -> bool:
        """Let the module set its modes itself, as a class may keep some layers in evaluation."""
        if mode not in self._modes:
            forms, old = [_form_of(form) for form in self._forms], self._caller
            module = old.copier.build(forms)[old.copier.plan.root]
            with _RefuseWrites():
                module.train(mode)
            caller = ModuleCaller(module, forms, old.paths)
            self._modes.setdefault(mode, Apply(caller, self._params, self._state, self._forms))
        return True

    def eval(self) -> "Apply[Module]":
        """Return this function with the modes that `module.eval()` sets."""
        return self.train(False)

    def module(self, params: Any, state: Any) -> Module:
        """Return an ordinary module with copies of these tensors, and the original's ties."""
        tensors = self._tensors(params, state)
        for tensor, path in zip(tensors, self._caller.paths):
            if isinstance(tensor, Lifted):
                raise PlateError(
                    f"A module holds one model, but {show_path(path)} has {tensor!r}. Pick one "
                    "first, as in tt.untag(params, 'model')[0], and likewise for the state."
                )
        copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        for i in self._parameters:
            copies[i] = nn.Parameter(copies[i], self._forms[i].requires_grad)
        return self._caller.copier.plan.isolated().build(copies)


def _form_of(tensor: Tensor) -> Tensor:
    form = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(form, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else form


def _has_layout(given: Any, layout: KeyLayout) -> bool:
    return isinstance(given, Store) and given._layout.text == layout.text


def _values(given: Any, layout: KeyLayout, name: str) -> list[Any]:
    if _has_layout(given, layout):
        return given._values()
    try:
        return layout.arrange(*take_apart(given))
    except StructureError as error:
        raise StructureError(
            f"The tensors in {name} do not fit this module. {error} Call apply(params, state, ...) "
            "with those that func.pure returned for this model."
        ) from None


def _may_differ(copy: Tensor, original: Tensor) -> bool:
    """Whether a buffer's copy was written. If values are hidden: whether it is mapped."""
    if _compat.values_hidden():
        return _compat.is_batched(copy)
    return _compat.write_count(copy) != 0 or not same_values(copy, original)


class _RefuseWrites(TorchFunctionMode):
    """Some low-rank adapters merge themselves into a weight when the mode changes."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if _compat.is_write(name) and name != "requires_grad_":
            raise RuntimeError(
                "This module writes to its tensors when its mode changes. Call eval() or train() "
                "on apply.module(params, state), and pass that to func.pure."
            )
        return func(*args, **(kwargs or {}))
