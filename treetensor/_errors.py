"""The three errors that treetensor raises for a mismatch."""


class StructureError(ValueError):
    """Trees, fields or shapes that should match do not. The message names the key path.

    >>> try:
    ...     tt.tree_map(torch.add, {"a": torch.ones(1)}, {"b": torch.ones(1)})
    ... except tt.StructureError as error:
    ...     print("'b'" in str(error))
    True
    """


class PlateError(ValueError):
    """A plate is missing, has two sizes, or is used in a way that would be wrong.

    >>> x = tt.tag(torch.ones(3), "data")
    >>> try:
    ...     float(x)
    ... except tt.PlateError as error:
    ...     print("'data'" in str(error))
    True
    """


class FormatError(ValueError):
    """A file or JSON text cannot be read, or a tree cannot be written as one.

    >>> try:
    ...     tt.from_json("not json")
    ... except tt.FormatError:
    ...     print("refused")
    refused
    """
