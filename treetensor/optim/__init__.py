"""Optimizers as pure functions over trees, in optax's convention."""

from treetensor.optim._adam import adam, adamw
from treetensor.optim._clip import clip_by_norm
from treetensor.optim._optimizer import Optimizer, chain
from treetensor.optim._sgd import sgd

__all__ = ["Optimizer", "adam", "adamw", "chain", "clip_by_norm", "sgd"]
