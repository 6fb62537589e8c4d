"""What a record must know about each of torch's operators."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# These leave their result unfilled.
ALLOCATORS = frozenset(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()
)
# These read only the shape, strides, dtype and device of their first argument.
_SHAPED_LIKE = frozenset(
    "empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like "
    "rand_like randint_like randn_like zeros_like".split()
)
# These give what the signature has fixed already.
_DESCRIPTIONS = frozenset(
    "_fused_sdp_choice _has_compatible_shallow_copy_type is_same_size".split()
)
# The shapes of their results depend on values, though torch does not tag them so.
_UNTAGGED_DYNAMIC = frozenset(
    "_ctc_loss _embedding_bag _embedding_bag_forward_only _pack_padded_sequence _unique "
    "histogramdd _histogramdd_from_bin_cts linalg_lstsq".split()
)
# These make a workspace for the backward pass only where grad mode is on.
_READ_GRAD_MODE = frozenset(["mkldnn_rnn_layer"])
# Norms write to these without saying so in their schemas.
_STATISTICS = ("running_mean", "running_var")


class Traits(NamedTuple):
    """
    Attributes:
        names: The names of the arguments.
        written: The names of those that it writes to.
        is_known: Whether it is torch's or ours. Any other may do more than its schema says.
        is_composite: Whether it is written in other operators. Inference mode shows those.
    """

    name: str
    names: tuple[str, ...]
    written: tuple[str, ...]
    is_known: bool
    is_composite: bool
    is_description: bool
    is_random: bool
    is_shaped_like: bool
    has_dynamic_shape: bool
    changes_geometry: bool
    reads_grad_mode: bool


@functools.cache
def traits_of(operator: Any) -> Traits:
    name, arguments, tags = operator._opname, operator._schema.arguments, operator.tags
    written = [x.name for x in arguments if x.alias_info is not None and x.alias_info.is_write]
    if "backward" not in name:
        written += [x.name for x in arguments if x.name in _STATISTICS and x.name not in written]
    is_known = operator.namespace in ("aten", "prims", "treetensor")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_dispatched = torch._C._dispatch_has_kernel(operator.name())
    is_dynamic = torch.Tag.dynamic_output_shape in tags or name in _UNTAGGED_DYNAMIC
    return Traits(
        name=name,
        names=tuple(x.name for x in arguments),
        written=tuple(written),
        is_known=is_known,
        is_composite=is_dispatched and has_kernel(_COMPOSITE) and not has_kernel("CPU"),
        is_description=name in _DESCRIPTIONS or operator.namespace in ("prim", "profiler"),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_shaped_like=name in _SHAPED_LIKE,
        has_dynamic_shape=is_dynamic or not is_known,
        changes_geometry=torch.Tag.inplace_view in tags or name in ("resize_as_", "set_"),
        reads_grad_mode=name in _READ_GRAD_MODE or not is_known,
    )


def decompose(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def written_tensors(traits: Traits, given: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call with these named arguments changes."""
    if traits.changes_geometry:
        return []
    is_training = given.get("training") is not False
    values = [given.get(x) for x in traits.written if is_training or x not in _STATISTICS]
    flat = [x for value in values for x in (value if isinstance(value, (list, tuple)) else [value])]
    return [x for x in flat if x is not None]


def draws(traits: Traits, given: dict[str, Any]) -> bool:
    """Whether a call moves a generator. Attention and recurrent layers may have no dropout."""
    rate = next((name for name in ("dropout_p", "dropout") if name in traits.names), None)
    return traits.is_random and (rate is None or bool(given.get(rate)))


def shape_depends_on_values(operator: Any, traits: Traits, args: Any) -> bool:
    if operator is aten.index.Tensor:  # all indexing has the tag, but only masks need it
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return traits.has_dynamic_shape
