"""Each write gives the same under inductor as in eager code, at sizes where inductor vectorises."""

import pytest
import torch

import treetensor as tt
from treetensor._compat.dynamo.compiler import TORCH_RELEASE

ROWS, COLUMNS = 64, 37
DTYPES = {"f": torch.float32, "b": torch.bool, "i": torch.int64, "h": torch.bfloat16}


def make(keys, seed=0):
    """Small whole numbers, so that no sum depends on its order or on rounding."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"f": (ROWS, COLUMNS), "b": (ROWS, COLUMNS), "i": (ROWS,), "h": (ROWS, ROWS)}
    draws = {key: torch.randint(7, shapes[key], generator=generator) for key in keys}
    return tt.TensorStruct({k: x < 2 if k == "b" else x.to(DTYPES[k]) for k, x in draws.items()})


def indices():
    order = torch.randperm(ROWS)
    return {"order": order, "some": order[:40] - 20, "twice": order // 4, "mask": order % 3 == 0}


def put(s, index, rows):
    s[index] = rows


def swap(s):
    s[0], s[1] = s[1].clone(), s[0].clone()


def read_then_write(s, t, index):
    old = s[index]
    s[index] = t[index]
    return old


def add_to_rows(s, index, rows):
    s[index] += rows


def write_then_read(s, t):
    s[1:] = s[:-1]
    s[0] = t[0]
    return s.flip(0)


def permuted(s, order):
    return s.at[order].set(s)


def crossed(s):
    return {"f": s["b"], "b": s["f"] > 3}


# For each write: the keys of the structs s and t, and a function of s, t and the indices.
IN_PLACE = {
    "int": ("fbi", lambda s, t, i: put(s, -3, t[5])),
    "two slices": ("b", lambda s, t, i: (put(s, slice(1, 50), t[:49]), put(s, slice(9), t[9]))),
    "int from itself": ("fb", lambda s, t, i: swap(s)),
    "slice": ("fb", lambda s, t, i: put(s, slice(3, 60, 2), t[:29])),
    "shift down": ("fbi", lambda s, t, i: put(s, slice(1, None), s[:-1])),
    "shift up": ("fb", lambda s, t, i: put(s, slice(None, -1), s[1:])),
    "shift, then read": ("fb", lambda s, t, i: write_then_read(s, t)),
    "slice of a union": ("b", lambda s, t, i: put(s, slice(1, None), t[1:] | s[:-1])),
    "own row to all": ("fb", lambda s, t, i: put(s, slice(None), s[7])),
    "flip": ("fb", lambda s, t, i: put(s, ..., s.flip(0))),
    "transpose": ("h", lambda s, t, i: put(s, slice(None), s.t())),
    "gather": ("fb", lambda s, t, i: put(s, slice(None), s[i["order"]])),
    "mask": ("fbi", lambda s, t, i: put(s, i["mask"], t[0])),
    "masked rows": ("fb", lambda s, t, i: put(s, i["mask"], t[i["mask"]])),
    "own mask": ("fb", lambda s, t, i: put(s, s["b"], {"f": -1.0, "b": False})),
    "positions": ("fbi", lambda s, t, i: put(s, i["some"], t[:40])),
    "permute": ("fbi", lambda s, t, i: put(s, i["order"], s)),
    "positions from a view": ("fb", lambda s, t, i: put(s, i["some"], s[:40])),
    "own positions": ("fi", lambda s, t, i: put(s, s["i"], t[0])),
    "repeated": ("fbi", lambda s, t, i: put(s, i["twice"], t)),
    "list": ("fb", lambda s, t, i: put(s, [5, 0, 9], s[:3])),
    "read, then write": ("fb", lambda s, t, i: read_then_write(s, t, i["some"])),
    "shift columns": ("fb", lambda s, t, i: put(s, (..., slice(1, None)), s[..., :-1])),
    "tuple": ("fb", lambda s, t, i: put(s, (i["order"], i["twice"]), s[:, 0])),
    "repeated columns": ("fb", lambda s, t, i: put(s, (slice(None), i["twice"][:COLUMNS]), t)),
    "crossed dtypes": ("fb", lambda s, t, i: put(s, slice(None), crossed(s))),
    "+= at positions": ("fb", lambda s, t, i: add_to_rows(s, i["twice"], t)),
    "+= at a mask": ("fb", lambda s, t, i: add_to_rows(s, i["mask"], t[0])),
    "+= at a slice": ("fb", lambda s, t, i: add_to_rows(s, slice(1, None), t[1:])),
}
COPIES = {
    f"at[{name}].{method}": (keys, lambda s, t, i, m=method, f=fn: apply(s, m, *f(s, t, i)))
    for method in ("set", "add")
    for name, (keys, fn) in {
        "int": ("fb", lambda s, t, i: (3, t[5])),
        "shift": ("fb", lambda s, t, i: (slice(1, None), s[:-1])),
        "mask": ("fb", lambda s, t, i: (i["mask"], t[0])),
        "permute": ("fb", lambda s, t, i: (i["order"], s)),
        "repeated": ("fbih", lambda s, t, i: (i["twice"], t)),
        "tuple": ("fb", lambda s, t, i: ((i["twice"], slice(2, 35)), True)),
        "crossed dtypes": ("fb", lambda s, t, i: (i["some"], crossed(s[:40]))),
    }.items()
}
METHODS = {
    "+=": ("fbih", lambda s, t, i: s.__iadd__(t)),
    "+= itself": ("fb", lambda s, t, i: s.__iadd__(s)),
    "*= its flip": ("fb", lambda s, t, i: s.__imul__(s.flip(0))),
    "+= its own tensor": ("fb", lambda s, t, i: s.__iadd__(s["b"])),
    "+= a copy of its row": ("fb", lambda s, t, i: s.__iadd__(s[0].clone())),
    "+= a copy of its transpose": ("h", lambda s, t, i: s.__iadd__(s.t().clone())),
    "^=": ("bi", lambda s, t, i: s.__ixor__(t)),
    "copy_ of a roll": ("fb", lambda s, t, i: s.copy_(s.roll(1, 0))),
    "add_ to a view": ("fb", lambda s, t, i: s[::2].add_(s[1::2])),
    "|= on a view": ("b", lambda s, t, i: s[1:].__ior__(t[1:])),
    "logical_and_ on a view": ("b", lambda s, t, i: s[:, 2:].logical_and_(t[:, 2:])),
    "logical_not_ on a view": ("b", lambda s, t, i: s[1:].logical_not_()),
    "copy_ to a view": ("b", lambda s, t, i: s[1:].copy_(t[1:] | t[:-1])),
    "zero_": ("fb", lambda s, t, i: s[5:].zero_()),
    "masked_fill_": ("fb", lambda s, t, i: s.masked_fill_(t["b"], 1)),
    "index_add_": ("fbi", lambda s, t, i: s.index_add_(0, i["twice"], t)),
    "index_copy_": ("fb", lambda s, t, i: s.index_copy_(0, i["order"], s.clone())),
    "index_put_": ("fb", lambda s, t, i: s.index_put_((i["twice"],), t, True)),
    "cumsum_": ("fi", lambda s, t, i: s.cumsum_(0)),
}
COPIES["at[permute].set of a result"] = "f", lambda s, t, i: permuted(s.cumsum(0), i["order"])
WRITES = IN_PLACE | COPIES | METHODS


def apply(s, method, index, rows):
    return s.at[index].set(rows) if method == "set" else s.at[index].add(rows)


def differing(names):
    """The writes whose compiled result, target or source differs. All share one graph."""
    cases, index = [WRITES[name] for name in names], indices()

    def run(pairs, index):
        return [fn(s, t, index) for (_, fn), (s, t) in zip(cases, pairs)]

    outcomes = []
    for fn in (run, torch.compile(run, fullgraph=True)):
        pairs = [(make(keys), make(keys, seed=1)) for keys, _ in cases]
        outcomes.append([tt.tree_leaves(x) for x in zip(fn(pairs, index), pairs)])
    return [name for name, *both in zip(names, *outcomes) if not all(map(same, *both))]


def same(a, b):
    return a is b or (a.dtype == b.dtype and torch.equal(a, b))


MENDED = ["permute", "index_copy_", "masked rows", "+= at a slice", "slice of a union"]
OTHERS = [name for name in WRITES if name not in MENDED]


@pytest.mark.slow
@pytest.mark.usefixtures("compiled")
def test_the_writes_that_need_help_compile():
    assert differing(MENDED) == []


@pytest.mark.slow
@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("part", range(4))
def test_all_other_writes_compile(request, part):
    if not request.config.getoption("sweep"):
        pytest.skip("takes a minute, so it runs with --sweep")
    assert differing(OTHERS[part::4]) == []


@pytest.mark.slow
@pytest.mark.usefixtures("compiled")
def test_arguments_that_overlap_compile():
    def write(s, t, order):
        s[:] = t
        s[order] = t

    found, expected, order = make("fb"), make("fb"), torch.randperm(ROWS - 1)
    torch.compile(write, fullgraph=True)(found[1:], found[:-1], order)
    write(expected[1:], expected[:-1], order)
    assert torch.equal(found, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("compiled")
@pytest.mark.skipif(TORCH_RELEASE != (2, 13), reason="records the faults of the pinned torch")
class TestStockInductor:
    """When one of these fails, remove its part of `_compat.dynamo.compiled_writes`."""

    def test_it_still_drops_a_needed_clone_when_compiling(self):
        x, order = make("f")["f"], indices()["order"]
        expected = x.index_copy(0, order, x)
        torch.compile(lambda x: x.index_copy_(0, order, x.clone()), fullgraph=True)(x)
        assert not torch.equal(x, expected)

    @pytest.mark.skipif(
        torch.backends.cpu.get_cpu_capability() != "AVX2", reason="was seen with AVX2"
    )
    def test_it_still_cannot_compile_a_union_on_a_slice(self):
        def unite(x, y):
            x[1:] += y[1:]

        x, y = make("b")["b"], make("b", seed=1)["b"]
        with pytest.raises(torch._inductor.exc.InductorError, match="C\\+\\+ compile error"):
            torch.compile(unite, fullgraph=True)(x, y)
