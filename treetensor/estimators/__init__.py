"""Ways to draw from a distribution so that an expected cost can be differentiated."""

from treetensor.estimators._baselines import LeaveOneOut
from treetensor.estimators._disarm import DisARM
from treetensor.estimators._enumerate import Enumerate
from treetensor.estimators._gumbel_softmax import GumbelSoftmax
from treetensor.estimators._pathwise import Pathwise
from treetensor.estimators._protocol import Estimator
from treetensor.estimators._rao_blackwell import RaoBlackwell
from treetensor.estimators._rebar import Rebar
from treetensor.estimators._relax import Relax
from treetensor.estimators._score_function import ScoreFunction
from treetensor.estimators._unordered_set import UnorderedSet
from treetensor.estimators._vimco import Vimco

__all__ = [
    "DisARM",
    "Enumerate",
    "Estimator",
    "GumbelSoftmax",
    "LeaveOneOut",
    "Pathwise",
    "RaoBlackwell",
    "Rebar",
    "Relax",
    "ScoreFunction",
    "UnorderedSet",
    "Vimco",
]
