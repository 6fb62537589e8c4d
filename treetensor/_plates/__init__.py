"""Plates: named independent axes."""

from treetensor._plates.core.multi_frame_tensor import MultiFrameTensor
from treetensor._plates.core.plate import Plate
from treetensor._plates.core.plated import Plated, is_plated
from treetensor._plates.core.tagging import plates_of, tag, untag
from treetensor._plates.ops import tensor_methods  # noqa: F401  (gives Plated its tensor methods)
from treetensor._plates.transforms.broadcasting import (
    deterministic,
    make_left_broadcastable,
    reduce,
)
from treetensor._plates.transforms.loop import loop
from treetensor._plates.transforms.vmap import stochastic, vmap

__all__ = [
    "MultiFrameTensor",
    "Plate",
    "Plated",
    "deterministic",
    "is_plated",
    "loop",
    "make_left_broadcastable",
    "plates_of",
    "reduce",
    "stochastic",
    "tag",
    "untag",
    "vmap",
]
