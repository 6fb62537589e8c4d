"""Trees in files and in JSON text. docs/files.md defines the format."""

from treetensor._io.files import load, save
from treetensor._io.text import from_json, to_json

__all__ = ["from_json", "load", "save", "to_json"]
