"""An outline as a plain HTML table, which needs no package and no script."""

import html
from collections.abc import Iterator

from treetensor._display.outline import Item

_CELL = "text-align:left;white-space:pre-wrap;padding:1px 1em 1px"


def table(root: Item) -> str:
    """The HTML table of an outline, with one row for each item."""
    rows = "".join(_rows(root, 0))
    return f'<table class="treetensor-table" style="font-family:monospace">{rows}</table>'


def _rows(item: Item, depth: int) -> Iterator[str]:
    text = f"{item.text}...{item.close}" if item.children or item.hidden else item.text + item.close
    yield _row(depth, item.key + text, "" if item.excerpt is None else item.excerpt.summary)
    for child in item.children:
        yield from _rows(child, depth + 1)
    if item.hidden:
        yield _row(depth + 1, f"... {item.hidden:,} more", "")


def _row(depth: int, text: str, numbers: str) -> str:
    return (
        f'<tr><td style="{_CELL} {0.5 + 1.5 * depth}em">{html.escape(text)}</td>'
        f'<td style="{_CELL};opacity:0.6">{numbers}</td></tr>'
    )
