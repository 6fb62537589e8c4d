"""Plates: named independent axes."""

from treetensor._plates import methods  # noqa: F401  (gives Plated its tensor methods)
from treetensor._plates.broadcasting import deterministic, make_left_broadcastable, reduce
from treetensor._plates.looping import loop
from treetensor._plates.mapping import stochastic, vmap
from treetensor._plates.plate import Plate
from treetensor._plates.plated import Plated, is_plated
from treetensor._plates.tagging import plates_of, tag, untag
from treetensor._plates.terms import MultiFrameTensor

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
