"""A tree as one JSON text. It holds the same document as a file, with the bytes as base64."""

from typing import Any

from treetensor._compat.levels import without_transforms
from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.arrays import pack
from treetensor._io.decode import Decoder, from_base64
from treetensor._io.encode import encode, to_base64
from treetensor._io.entries import starts_as_safetensors
from treetensor._io.unpacking import parse_record, unpack


def to_json(tree: Any) -> str:
    """Write a tree as JSON text. It takes whatever `save` takes, and is as exact.

    Args:
        tree: The tree to write.

    Returns:
        Strict, ASCII-only JSON, which `from_json` reads.

    Raises:
        FormatError: If the tree holds a value that cannot be saved, or is too deep or too large.

    >>> tt.to_json((1, float("nan")))
    '{"treetensor":2,"tree":["tuple",1,["float","nan"]],"arrays":[],"blocks":{}}'
    """
    encoded, arrays = encode(tree)
    records, blocks = pack(arrays)
    schema.check_size(sum(block.memory.nbytes for block in blocks.values()) * 4 // 3)
    texts = {name: to_base64(block.data) for name, block in blocks.items()}
    return schema.dumps(
        {"treetensor": schema.VERSION, "tree": encoded, "arrays": records, "blocks": texts}
    )


def from_json(text: str | bytes) -> Any:
    """Read the tree that `to_json` wrote.

    Args:
        text: The JSON text, as a str or as bytes in UTF-8, UTF-16 or UTF-32.

    Returns:
        The tree, with its tensors on the CPU.

    Raises:
        TypeError: If `text` is neither a string nor bytes.
        FormatError: If the text is malformed, too large or of a newer format, or holds a class or
            a dtype that this program cannot rebuild.

    >>> tt.from_json(tt.to_json({"x": torch.tensor([1.0, float("inf")]), "name": "a"}))
    {'x': tensor([1., inf]), 'name': 'a'}
    """
    if not isinstance(text, (str, bytes, bytearray)):
        raise TypeError(
            f"from_json takes JSON text as str or bytes, not a {type(text).__name__}. For a file, "
            "pass path.read_bytes()."
        )
    with schema.reading("the JSON text"), without_transforms():  # as in `load`
        schema.check_size(len(text))
        document = _parse(text)
        if type(document) is not dict or "treetensor" not in document:
            raise FormatError(
                'It has no "treetensor" key, so tt.to_json did not write it. Read other JSON with '
                "json.loads."
            )
        schema.check_version(document["treetensor"])
        blocks = {name: bytearray(from_base64(x)) for name, x in document["blocks"].items()}
        records = [parse_record(record) for record in document["arrays"]]
        return Decoder(unpack(records, blocks)).decode(document["tree"])


def _parse(text: str | bytes) -> Any:
    """The JSON value of `text`, or an error that says what else it is."""
    if not isinstance(text, str) and starts_as_safetensors(text):
        raise FormatError("It is a safetensors file. Pass its path to tt.load.")
    try:
        return schema.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except UnicodeDecodeError as error:
        raise FormatError(f"It is not Unicode text ({error}). Decode it to a str first.") from None
    except ValueError as error:
        raise FormatError(
            f"It is cut short, or is not strict JSON ({error}). Pass the whole text that "
            "tt.to_json gave, or for a file, path.read_bytes()."
        ) from None
