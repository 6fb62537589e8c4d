"""An outline as treescope's folding tree. This is the only module that imports treescope.

It builds treescope's parts directly: its renderers have no bound on the size of a tree, and are
set up through global state.
"""

import collections
from typing import Any

import numpy as np
import treescope
from treescope import lowering
from treescope import rendering_parts as parts

from treetensor._display.outline import Item
from treetensor._display.table import table

MAX_PICTURES = 16
OPEN_PICTURES = 6
OPEN_LINES = 40

_FOLDS = {True: parts.ExpandState.EXPANDED, False: parts.ExpandState.COLLAPSED}
_COMMA = parts.fold_condition(collapsed=parts.text(", "))
# Where scripts do not run, as in a notebook that is not yet trusted, the table stays in view.
_HIDE_TABLE = "<style>treescope-container:defined ~ .treetensor-table {display:none}</style>"
# treescope writes axis labels into a script element as they are, where "</script>" would end it.
_INERT = str.maketrans("<>", "\u2039\u203a")


def page(root: Item) -> str:
    line = parts.build_full_line_with_annotations(part(root, None))
    tree = lowering.render_to_html_as_root(line, compressed=True)
    return f"<div>{tree}{_HIDE_TABLE}{table(root)}</div>"


def part(root: Item, path: str | None) -> Any:
    return _draw(root, _plan(root), path)


def _plan(root: Item) -> dict[int, bool]:
    """The items that fold, by id, and whether each starts open. The upper levels come first."""
    plan, lines, pictures = {}, 0, 0
    queue = collections.deque([(root, True)])
    while queue:
        item, visible = queue.popleft()
        if item.close:
            plan[id(item)] = visible and lines + len(item.children) <= OPEN_LINES
            lines += len(item.children) if plan[id(item)] else 0
            queue.extend((child, plan[id(item)]) for child in item.children)
        elif item.excerpt and item.excerpt.corner is not None and pictures < MAX_PICTURES:
            plan[id(item)] = visible and pictures < OPEN_PICTURES
            pictures += 1
    return plan


def _draw(item: Item, plan: dict[int, bool], path: str | None = None) -> Any:
    if not item.close:
        return _leaf(item, plan, path)
    children = [
        parts.siblings_with_annotations(_COMMA if i else "", child.key, _draw(child, plan))
        for i, child in enumerate(item.children)
    ]
    if item.hidden:
        children.append(parts.comment_color(parts.text(f" ... {item.hidden:,} more")))
    return parts.build_foldable_tree_node_from_children(
        item.text, children, item.close, path=path, expand_state=_FOLDS[plan[id(item)]]
    )


def _leaf(item: Item, plan: dict[int, bool], path: str | None) -> Any:
    if item.excerpt is None:
        return parts.build_one_line_tree_node(item.text, path)
    label = parts.siblings(
        parts.abbreviation_color(parts.text(item.text)),
        parts.comment_color(parts.text(f" {item.excerpt.summary}")),
    )
    if id(item) not in plan:
        return parts.build_one_line_tree_node(label, path)
    pictures = parts.indented_children(_pictures(item.excerpt.corner, item.excerpt.labels))
    folded = parts.fold_condition(expanded=pictures)
    return parts.build_custom_foldable_tree_node(folded, path, label, _FOLDS[plan[id(item)]])


def _pictures(values: Any, names: tuple[str, ...]) -> list[Any]:
    labels = {axis: name[-80:].translate(_INERT) for axis, name in enumerate(names)}
    if np.iscomplexobj(values):
        return ["real", _picture(values.real, labels), "imag", _picture(values.imag, labels)]
    return [_picture(values, labels)]


def _picture(values: np.ndarray, labels: dict[Any, str]) -> Any:
    axes = range(values.ndim)[::-1]
    # treescope draws in 32 bits: larger integers would wrap, and larger floats turn infinite.
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f" or (values.astype(np.int32) != values).any():
            values = values.astype(np.float32)
        figure = treescope.render_array(
            values, axis_labels=labels, columns=axes[::2], rows=axes[1::2]
        )
    return treescope.figures.treescope_part_from_display_object(figure)
