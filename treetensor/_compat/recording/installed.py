"""Tell the user's Python modules from those of installed libraries."""

import os
import site
import sys
import sysconfig

import torch

IMPORTED = sys.modules
_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_PREFIXES = tuple(os.path.join(folder, "") for folder in (*_FOLDERS, *torch.__path__))


def is_installed(module: str) -> bool:
    """Whether the module of this name is part of Python, or lies among the installed packages."""
    file = getattr(IMPORTED.get(module), "__file__", None) or ""
    return module in sys.builtin_module_names or file.startswith(_PREFIXES)
