"""What a node needs to pass through stock torch's own flattening unharmed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import _pytree


def set_stock_functions(
    cls: type,
    flatten: Callable[[Any], tuple[list[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
    names: Callable[[Any], Sequence[str]],
) -> None:
    """Give torch's Python pytree, which vmap, checkpoint and DDP use, other functions for `cls`.

    `unflatten` takes the children first, and `names` reads their attribute names from static data.
    """

    def flatten_with_keys(obj: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, aux = flatten(obj)
        return [(_pytree.GetAttrKey(key), x) for key, x in zip(names(aux), children)], aux

    _pytree.SUPPORTED_NODES[cls] = _pytree.SUPPORTED_NODES[cls]._replace(
        flatten_fn=flatten, unflatten_fn=unflatten, flatten_with_keys_fn=flatten_with_keys
    )
