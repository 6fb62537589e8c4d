"""Tell that an assignment such as `s[0]["key"] = x` goes to an object which nothing holds.

As in pandas, the sign is the reference count.
"""

import opcode
import sys
from typing import Any


class _Temporary:
    """Counts the references that a temporary has within its `__setitem__`."""

    def __setitem__(self, key: Any, counts: list[int]) -> None:
        counts.append(sys.getrefcount(self))


_COUNTS: list[int] = []
_Temporary()[0] = _COUNTS


def is_temporary(references: int, obj: Any) -> bool:
    """Whether `obj` is freed after its `__setitem__`, which passes `sys.getrefcount(self)`."""
    if references > _COUNTS[0]:
        return False
    # Python takes no reference for a call by name, nor, from 3.14, for a local variable.
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_code.co_code[caller.f_lasti] != opcode.opmap["STORE_SUBSCR"]:
        return False
    return sys.version_info < (3, 14) or not any(x is obj for x in caller.f_locals.values())
