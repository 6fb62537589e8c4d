"""Make equal static data from files one object.

If two inputs of a compiled function share an object, the compiler demands that of later calls too.
So a loaded tree must share whatever the saved one may have shared, or it would compile anew.
"""

import weakref
from typing import Any, TypeVar

T = TypeVar("T")
_loaded: weakref.WeakValueDictionary[tuple[type, str], Any] = weakref.WeakValueDictionary()


def shared(value: T, text: str) -> T:
    """An object of this type that was loaded from the same `text` and still lives, or `value`."""
    found: T = _loaded.setdefault((type(value), text), value)
    return found
