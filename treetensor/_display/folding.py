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
MAX_UPRIGHT = 16
OPEN_PICTURES = 6
OPEN_LINES = 40

_FOLDS = {True: parts.ExpandState.EXPANDED, False: parts.ExpandState.COLLAPSED}
# Where scripts do not run, as in a notebook that is not yet trusted, the table stays in view.
_HIDE_TABLE = "<style>treescope-container:defined ~ .treetensor-table {display:none}</style>"
# treescope writes axis labels into a script element as they are, where "</script>" would end it.
_SAFE_BRACKETS = str.maketrans("<>", "\u2039\u203a")


def page(root: Item) -> str:
    """The HTML of an outline: the folding tree, and a table for where scripts do not run."""
    line = parts.build_full_line_with_annotations(part(root, None))
    tree = lowering.render_to_html_as_root(line, compressed=True)
    return f"<div>{tree}{_HIDE_TABLE}{table(root)}</div>"


def part(root: Item, path: str | None) -> Any:
    """An outline as a part that treescope can place in a larger rendering."""
    return _draw(root, _plan_folds(root), path)


def _plan_folds(root: Item) -> dict[int, bool]:
    """For each item that can fold, by id, whether it starts open.

    Only so many lines and pictures start open, and the upper levels get them first.
    """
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
    """The treescope part for an item and its children."""
    if not item.close:
        return _leaf(item, plan, path)
    count = len(item.children) + item.hidden
    brief = _faint({0: "", 1: "1 entry"}.get(count, f"{count:,} entries"))
    if not item.children:
        return parts.build_one_line_tree_node(parts.siblings(item.text, brief, item.close), path)
    lines = [parts.siblings_with_annotations(x.key, _draw(x, plan)) for x in item.children]
    if item.hidden:
        lines.append(_faint(f"... {item.hidden:,} more"))
    inside = parts.fold_condition(collapsed=brief, expanded=parts.indented_children(lines))
    return parts.build_custom_foldable_tree_node(
        parts.siblings(inside, item.close), path, parts.text(item.text), _FOLDS[plan[id(item)]]
    )


def _faint(text: str) -> Any:
    return parts.comment_color(parts.text(text))


def _leaf(item: Item, plan: dict[int, bool], path: str | None) -> Any:
    """The treescope part for a leaf: one line, which unfolds to pictures if it is in `plan`."""
    if item.excerpt is None:
        return parts.build_one_line_tree_node(item.text, path)
    text = parts.abbreviation_color(parts.text(item.text))
    label = parts.siblings(text, _faint(f" {item.excerpt.summary}"))
    if id(item) not in plan:
        return parts.build_one_line_tree_node(label, path)
    pictures = parts.indented_children(_pictures(item.excerpt.corner, item.excerpt.labels))
    folded = parts.fold_condition(expanded=pictures)
    return parts.build_custom_foldable_tree_node(folded, path, label, _FOLDS[plan[id(item)]])


def _pictures(values: Any, names: tuple[str, ...]) -> list[Any]:
    """One picture of an array, or two for the real and imaginary parts of a complex one."""
    labels = {axis: name[-80:].translate(_SAFE_BRACKETS) for axis, name in enumerate(names)}
    if np.iscomplexobj(values):
        return ["real", _picture(values.real, labels), "imag", _picture(values.imag, labels)]
    return [_picture(values, labels)]


def _picture(values: np.ndarray, labels: dict[Any, str]) -> Any:
    # Draw a tall matrix transposed, since a notebook has more room across than down.
    is_tall = values.ndim == 2 and len(values) > max(values.shape[1], MAX_UPRIGHT)
    axes = range(values.ndim)[:: 1 if is_tall else -1]
    # treescope draws in 32 bits: larger integers would wrap, and larger floats turn infinite.
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f" or (values.astype(np.int32) != values).any():
            values = values.astype(np.float32)
        figure = treescope.render_array(
            values, axis_labels=labels, columns=axes[::2], rows=axes[1::2]
        )
    return treescope.figures.treescope_part_from_display_object(figure)
