"""The transforms of torch.func, for trees that hold strings, numbers and other leaves too.

Each transform gives torch.func flat lists of tensors, and puts the other leaves back afterwards.
"""

from treetensor.func._checkpoint import checkpoint
from treetensor.func._control_flow import cond, switch, while_loop
from treetensor.func._custom import custom_jvp, custom_root, custom_vjp
from treetensor.func._derivatives import grad, grad_and_value, jvp, vjp
from treetensor.func._jacobians import hessian, jacfwd, jacrev
from treetensor.func._jit import jit
from treetensor.func._pure import pure
from treetensor.func._scan import scan
from treetensor.func._vmap import vmap

__all__ = [
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_root",
    "custom_vjp",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "pure",
    "scan",
    "switch",
    "vjp",
    "vmap",
    "while_loop",
]
