"""Optimizers as pure functions over trees, in optax's convention."""

from treetensor.optim._adam import adam, adamw, scale_by_adam
from treetensor.optim._clip import clip_by_norm
from treetensor.optim._from_torch import from_torch
from treetensor.optim._leafwise import add_decayed_weights, scale_by_lr
from treetensor.optim._lion import lion
from treetensor.optim._muon import muon
from treetensor.optim._optimizer import Optimizer, chain
from treetensor.optim._partition import partition
from treetensor.optim._schedules import cosine_schedule, join_schedules, linear_schedule
from treetensor.optim._sgd import momentum, sgd
from treetensor.optim._some_steps import accumulate, skip_nonfinite

__all__ = [
    "Optimizer",
    "accumulate",
    "adam",
    "adamw",
    "add_decayed_weights",
    "chain",
    "clip_by_norm",
    "cosine_schedule",
    "from_torch",
    "join_schedules",
    "linear_schedule",
    "lion",
    "momentum",
    "muon",
    "partition",
    "scale_by_adam",
    "scale_by_lr",
    "sgd",
    "skip_nonfinite",
]
