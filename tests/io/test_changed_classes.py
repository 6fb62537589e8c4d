"""A class is defined again under its name, and reads what the first definition saved."""

import collections
import dataclasses
import io
import pickle
import sys

import pytest
import torch

import treetensor as tt

IDS, TOKENS = torch.tensor([[1, 2], [3, 4]]), [["a", "b"], ["c", "d"]]
REQUIRED = dataclasses.MISSING


@pytest.fixture
def define(monkeypatch):
    """Define the class `Record` of this module, from the default of each field."""

    def define(fields, bases=(tt.TensorWrapper,), options=None, **methods):
        defaults = {name: value for name, value in fields.items() if value is not REQUIRED}
        body = {"__annotations__": dict.fromkeys(fields, object), "__module__": __name__}
        cls = type("Record", bases, body | defaults | methods)
        if options is not None:
            cls = dataclasses.dataclass(cls, **options)
        monkeypatch.setattr(sys.modules[__name__], "Record", cls, raising=False)
        return cls

    return define


@pytest.fixture(params=["file", "json", "pickle", "torch"])
def store(request, tmp_path):
    """Save a value, and return a function that loads it."""

    def store(value):
        if request.param == "file":
            tt.save(value, tmp_path / "old")
            return lambda: tt.load(tmp_path / "old")
        if request.param == "json":
            text = tt.to_json(value)
            return lambda: tt.from_json(text)
        if request.param == "pickle":
            data = pickle.dumps(value)
            return lambda: pickle.loads(data)
        buffer = io.BytesIO()
        torch.save(value, buffer)
        return lambda: torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)

    return store


OLD = {"ids": REQUIRED, "tokens": REQUIRED}


def grown():
    return {
        "ids": REQUIRED,
        "weight": tt.field(default_factory=lambda: torch.ones(2), kw_only=True),
        "tokens": REQUIRED,
        "split": "train",
        "mask": None,
        "classes": tt.field(static=True, default_factory=lambda: ["x", "y", "z"]),
        "mixed": tt.field(default_factory=lambda: {"n": torch.zeros(2), "names": ["p", "q"]}),
        "log": tt.field(static=True, init=False, default_factory=dict),
    }


@pytest.mark.parametrize("options", [None, {"frozen": True, "slots": True}])
def test_a_wrapper_gains_fields(define, store, options):
    load = store(define(OLD, options=options)(IDS, TOKENS))
    expected = define(grown(), options=options)(IDS, TOKENS)
    found = load()
    assert found == expected and found.log == {} and found.classes is not load().classes
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    assert found.slice_batch([1]) == expected.slice_batch([1])
    assert found.slice_batch([1]).classes == ["x", "y", "z"]
    assert store(found)() == expected


def test_rows_and_batches_remember_what_they_are(define, store):
    rows = tt.unstack(define(OLD)(IDS, TOKENS))
    load = store([rows, tt.stack(rows)])
    expected = define(OLD | {"split": "train"})(IDS, TOKENS)
    rows, batch = load()
    assert tt.stack(rows) == expected and tt.pad([batch]) == expected
    assert rows[1][:1].tokens == ["c"]


def test_attributes_of_post_init_stay_beside_new_fields(define, store):
    def post_init(self):
        self.doubled = self.ids * 2

    load = store(define(OLD, __post_init__=post_init)(IDS, TOKENS))
    expected = define(OLD | {"split": "train"}, __post_init__=post_init)(IDS, TOKENS)
    assert load() == expected
    define({"tokens": REQUIRED, "inputs": None}, __post_init__=post_init)
    with pytest.raises(tt.FormatError, match=r"Declare \['ids'"):
        load()


@pytest.mark.parametrize("init", [True, False])
def test_the_last_field_renamed_in_a_class_with_post_init(define, store, init):
    def post_init(self):
        self.mask = self.ids > 1

    def fields(name):
        return OLD | {name: tt.field(default=None, init=init)}

    load = store(define(fields("mask"), __post_init__=post_init)(IDS, TOKENS))
    assert load().mask.equal(IDS > 1)
    define(fields("valid"), __post_init__=post_init)
    with pytest.raises(tt.FormatError, match=r"Declare \['mask'\]"):
        load()


def test_a_field_renamed_in_a_dataclass_with_post_init(define):
    def post_init(self):
        self.doubled = self.ids * 2

    def dataclass(name):
        return tt.register_dataclass(define(OLD | {name: None}, (), {}, __post_init__=post_init))

    text = tt.to_json(dataclass("mask")(IDS, TOKENS, IDS))
    dataclass("valid")
    with pytest.raises(tt.FormatError, match="field 'mask'"):
        tt.from_json(text)


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        (OLD | {"mask": REQUIRED}, r"Give \['mask'\] a default"),
        ({"ids": REQUIRED, "words": None}, r"Declare \['tokens'\]"),
    ],
)
def test_a_required_or_renamed_field_is_refused(define, store, fields, fix):
    load = store(define(OLD)(IDS, TOKENS))
    define(fields)
    with pytest.raises(tt.FormatError, match=fix):
        load()


def test_a_dataclass_that_became_a_wrapper_is_not_called_damaged(define):
    text = tt.to_json(tt.register_dataclass(define(OLD, (), {}))(IDS, TOKENS))
    define(OLD)
    with pytest.raises(tt.FormatError, match="as they were defined") as error:
        tt.from_json(text)
    assert "damaged" not in str(error.value)


def test_a_registered_dataclass_gains_fields(define, tmp_path):
    tt.save(tt.register_dataclass(define(OLD, (), {}))(IDS, TOKENS), tmp_path / "old")
    tt.register_dataclass(define(grown(), (), {}))
    found = tt.load(tmp_path / "old", device="meta")
    assert (found.tokens, found.split, found.classes) == (TOKENS, "train", ["x", "y", "z"])
    assert found.ids.is_meta and found.weight.is_meta


def test_defaults_go_to_the_device_of_the_load(define, tmp_path):
    tt.save(define(OLD)(IDS, TOKENS), tmp_path / "old")
    define(grown())
    leaves = tt.tree_leaves(tt.load(tmp_path / "old", device="meta"))
    assert [leaf.is_meta for leaf in leaves] == [True] * 3


def test_a_namedtuple_loads_as_its_new_class_while_the_old_one_lives(monkeypatch):
    old = collections.namedtuple("Again", "a")
    text = tt.to_json(old(1))
    new = collections.namedtuple("Again", "a b", defaults=[2])
    monkeypatch.setitem(globals(), "Again", new)
    assert type(tt.from_json(text)) is new and tt.from_json(text) == (1, 2)
    monkeypatch.setitem(globals(), "Other", old)
    assert type(tt.from_json(text)) is old


def test_a_namedtuple_gains_fields():
    cls = collections.namedtuple("Grown", "a b c", defaults=[2, 3])
    text = tt.to_json([cls(7, 8, 9)] * 2)
    found = tt.from_json(text.replace(',"b"', "").replace(",8", ""))
    assert found == [(7, 2, 9)] * 2 and type(found[1]) is cls
    for old in (text.replace(',"a"', "").replace(",7", ""), text.replace('"b"', '"renamed"')):
        with pytest.raises(tt.FormatError, match="give each new one a default"):
            tt.from_json(old)
