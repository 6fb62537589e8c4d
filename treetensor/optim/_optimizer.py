"""The record of an optimizer's two functions, and `chain`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.registry import Node, register
from treetensor._tree.walk import is_node


class Optimizer:
    """A record of two pure functions, in optax's convention. It unpacks as `init, update = opt`.

    It is a node. The tensors among the settings of a built-in optimizer are its leaves, so a rate
    can be mapped, differentiated and passed to compiled code. Numbers and functions are static.

    Args:
        init: `init(params)` gives the first state, a tree of tensors.
        update: `update(grads, state, params)` gives `(updates, state)`. The updates are to be added
            to the parameters, as `tt.apply_updates` does.

    Raises:
        TypeError: If `init` or `update` is not callable.

    >>> from treetensor import optim
    >>> sign = optim.Optimizer(
    ...     lambda params: (), lambda grads, state, params: (tt.tree_map(torch.sign, grads), state)
    ... )
    >>> init, update = optim.chain(sign, optim.sgd(0.5))
    >>> params = [torch.zeros(2)]
    >>> update([torch.tensor([3.0, -7.0])], init(params), params)[0]
    [tensor([-0.5000,  0.5000])]
    """

    __module__ = "treetensor.optim"

    # All that the optimizer holds, by name, and the names of those values that are its children.
    # The second is remembered, because a transform may rebuild the node with ints as children.
    _settings: dict[str, Any]
    _child_names: tuple[str, ...]

    def __init__(self, init: Callable[..., Any], update: Callable[..., tuple[Any, Any]]) -> None:
        for name, function in (("init", init), ("update", update)):
            if not callable(function):
                raise TypeError(
                    f"An Optimizer's {name} must be a function, not {describe(function)}. Pass "
                    "init(params) and update(grads, state, params)."
                )
        self._keep(init=init, update=update)

    def _keep(self, **settings: Any) -> None:
        self._settings = settings
        self._child_names = tuple(
            [name for name, x in settings.items() if isinstance(x, Tensor) or is_node(x)]
        )

    @property
    def init(self) -> Callable[[Any], Any]:
        """The function from the parameters to the first state."""
        return self._settings["init"]

    @property
    def update(self) -> Callable[[Any, Any, Any], tuple[Any, Any]]:
        """The function from `(grads, state, params)` to `(updates, state)`."""
        return self._settings["update"]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def __repr__(self) -> str:
        settings = ", ".join([f"{name}={describe(x)}" for name, x in self._settings.items()])
        return f"{type(self).__name__}({settings})"


def register_optimizer(cls: type[Optimizer]) -> None:
    """Make a class of optimizers a node."""

    def flatten(optimizer: Optimizer) -> tuple[list[Any], Any]:
        settings, names = optimizer._settings, optimizer._child_names
        static = tuple([(name, x) for name, x in settings.items() if name not in names])
        return [settings[name] for name in names], (names, static)

    def unflatten(aux: Any, children: Any) -> Optimizer:
        optimizer = object.__new__(cls)
        optimizer._settings = dict([*zip(aux[0], children), *aux[1]])
        optimizer._child_names = aux[0]
        return optimizer

    register(Node(cls, f"treetensor.optim.{cls.__name__}", flatten, unflatten, lambda aux: aux[0]))


def check_state(state: Any, keys: tuple[str, ...], optimizer: Optimizer) -> None:
    """Refuse a state that is not a dict with these keys."""
    if not (
        isinstance(state, dict) and len(state) == len(keys) and all([k in state for k in keys])
    ):
        raise _state_error(state, f"a dict with the keys {list(keys)}", optimizer)


def _state_error(state: Any, expected: str, optimizer: Optimizer) -> StructureError:
    return StructureError(
        f"The state of {type(optimizer).__name__} is {expected}, not {describe(state)}. Call "
        "update(grads, state, params) with the state from this optimizer's init or last update."
    )


class OptimizerChain(Optimizer):
    """Optimizers in a row. The state is a tuple of their states."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self._keep(optimizers=optimizers)

    def init(self, params: Any) -> Any:
        return tuple([optimizer.init(params) for optimizer in self._settings["optimizers"]])

    def update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        optimizers = self._settings["optimizers"]
        if not (isinstance(state, (tuple, list)) and len(state) == len(optimizers)):
            raise _state_error(state, f"a tuple of {len(optimizers)} states", self)
        states = []
        for optimizer, part in zip(optimizers, state):
            grads, part = optimizer.update(grads, part, params)
            states.append(part)
        return grads, tuple(states)


def chain(*optimizers: Optimizer) -> Optimizer:
    """Compose optimizers: each takes the updates of the one before as its gradients.

    Args:
        *optimizers: The optimizers, in the order in which they act.

    Returns:
        An `Optimizer` whose state is a tuple of their states.

    Raises:
        TypeError: If an argument is not an `Optimizer`.

    >>> from treetensor import optim
    >>> opt = optim.chain(optim.clip_by_norm(1.0), optim.sgd(0.1))
    >>> params = {"w": torch.zeros(2)}
    >>> opt.update({"w": torch.tensor([3.0, 4.0])}, opt.init(params), params)[0]
    {'w': tensor([-0.0600, -0.0800])}
    """
    for position, optimizer in enumerate(optimizers):
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Argument {position} of chain is a {type(optimizer).__name__}. Pass each "
                "optimizer as an argument of its own, such as optim.sgd(0.1) or "
                "optim.Optimizer(init, update)."
            )
    return OptimizerChain(optimizers)


register_optimizer(Optimizer)
register_optimizer(OptimizerChain)
