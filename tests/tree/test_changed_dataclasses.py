"""A dataclass loads what was saved before its fields changed."""

import dataclasses
import json

import pytest
import torch

import treetensor as tt


def define(*fields):
    return tt.register_dataclass(dataclasses.make_dataclass("Changing", fields))


def static(name, **options):
    return name, str, tt.field(static=True, **options)


@pytest.fixture(params=["json", "file"])
def keep(request, tmp_path):
    """Save a tree, and give the function that loads it."""

    def keep(tree):
        text, path = tt.to_json(tree), tmp_path / "tree.safetensors"
        tt.save(tree, path)
        return lambda: tt.from_json(text) if request.param == "json" else tt.load(path)

    return keep


def test_new_fields_get_their_defaults(keep):
    load = keep(define("w", "b")(torch.ones(2), 3))
    items = ("items", list, dataclasses.field(default_factory=lambda: [1]))
    cls = define("b", "w", ("rate", float, 0.5), static("mode", default="fast"), items)
    found = load()
    assert tt.tree_allclose(found, cls(3, torch.ones(2)))
    assert tt.tree_structure(found) == tt.tree_structure(cls(3, torch.ones(2)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["w", "odd"], ["w"]),
        (["odd", "w"], ["w"]),
        (["w", static("odd")], ["w"]),
        (["w"], ["w", "odd"]),
        (["w"], ["w", static("odd")]),
    ],
)
def test_a_field_that_does_not_fit_is_named(keep, before, after):
    load = keep(define(*before)(*range(len(before))))
    define(*after)
    with pytest.raises(tt.FormatError, match="'odd'") as caught:
        load()
    assert "damaged" not in str(caught.value)


def test_attributes_that_are_no_fields_load_from_old_and_new_text():
    saved = define("w")(1)
    saved.note = 2
    text = json.dumps(json.loads(tt.to_json(saved)))
    old = text.replace(', ["tuple", "note"]', "")
    assert old != text
    define("w", ("rate", float, 0.5))
    assert vars(tt.from_json(text)) == vars(tt.from_json(old)) == {"w": 1, "rate": 0.5, "note": 2}
