"""Give each part of a tree of parameters its own optimizer."""

from collections.abc import Mapping
from typing import Any

from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import show_path
from treetensor._tree.walk import paths_of, tree_flatten
from treetensor.optim._leaves import ParamLeaves
from treetensor.optim._optimizer import BuiltIn, Extras, Optimizer, checked_optimizer
from treetensor.optim._settings import as_node


@as_node
class Partition(BuiltIn):
    """`labels` is a function, or a tuple of `(path, label)` pairs."""

    _static_names = ("labels",)

    def _members(self) -> list[Optimizer]:
        return list(self._settings["optimizers"].values())

    def _labels(self, leaves: ParamLeaves) -> list[Any]:
        labels, keys = self._settings["labels"], list(self._settings["optimizers"])
        paths = paths_of(leaves.treedef)
        paths = [paths[i] for i in leaves.positions]
        if callable(labels):
            found = [labels(path, x) for path, x in zip(paths, leaves.tensors)]
        else:
            known = dict(labels)
            found = [_label_above(path, known) for path in paths]
        for path, label in zip(paths, found):
            if label not in keys:
                raise StructureError(
                    f"The parameter at {show_path(path)} has the label {describe(label)}, which "
                    f"has no optimizer. Label it with one of {keys}, or add an optimizer."
                )
        return found

    def _init(self, leaves: ParamLeaves) -> Any:
        labels = self._labels(leaves)
        return {
            key: opt._init(ParamLeaves(_only(leaves.tensors, key, labels, leaves), leaves.sweep))
            for key, opt in self._settings["optimizers"].items()
        }

    def _update(self, grads: Any, state: Any, leaves: ParamLeaves, extras: Extras) -> Any:
        self._check_state(state, list(self._settings["optimizers"]))
        labels, gradients = self._labels(leaves), leaves.read_gradients(grads)
        steps, states = {}, {}
        for key, opt in self._settings["optimizers"].items():
            own = ParamLeaves(_only(leaves.tensors, key, labels, leaves), leaves.sweep, leaves.gate)
            own_grads = _only(gradients, key, labels, leaves, is_gradient=True)
            updates, states[key] = opt._update(own_grads, state[key], own, extras)
            steps[key] = iter(own.read_gradients(updates))
        return leaves.build_updates([next(steps[label]) for label in labels]), states


def _label_above(path: tuple[Any, ...], labels: dict[Any, Any]) -> Any:
    found = [labels[path[:end]] for end in range(len(path) + 1) if path[:end] in labels]
    return found[0] if found else None


def _only(
    values: list[Any], key: Any, labels: list[Any], leaves: ParamLeaves, is_gradient: bool = False
) -> Any:
    """The tree of the values whose label is `key`, with None in place of the others."""
    kept = [x if label == key else None for x, label in zip(values, labels)]
    return leaves.build_updates(kept) if is_gradient else leaves.build(kept)


def partition(optimizers: Mapping[Any, Optimizer], labels: Any) -> Optimizer:
    """Make an optimizer that gives each parameter to one of several.

    Args:
        optimizers: A dict of optimizers. Each sees None in place of the others' parameters.
        labels: A prefix of the parameters that holds keys of that dict, or a function
            `(path, tensor) -> key`.

    Returns:
        An `Optimizer` whose state is a dict of their states.

    Raises:
        StructureError: From `init` and `update`, if a parameter's label has no optimizer.

    >>> from treetensor import optim
    >>> opt = optim.partition({"a": optim.sgd(0.5), "b": optim.adam(0.25)}, {"w": "a", "v": "b"})
    >>> params = {"w": torch.ones(1), "v": torch.ones(1)}
    >>> opt.update(params, opt.init(params), params)[0]
    {'w': tensor([-0.5000]), 'v': tensor([-0.2500])}
    """
    if not isinstance(optimizers, Mapping):
        raise TypeError(
            f"optimizers is {describe(optimizers)}. Give a dict from label to optimizer."
        )
    checked = {key: checked_optimizer(x, f"optimizers[{key!r}]") for key, x in optimizers.items()}
    if not callable(labels):
        keys, treedef = tree_flatten(labels)
        labels = tuple(zip(paths_of(treedef), keys))
    return Partition(optimizers=checked, labels=labels)
