"""What a newcomer writes by mistake is refused, or does what was meant."""

import dataclasses

import pytest
import torch

import treetensor as tt
from tests.wrappers import Pair

IDS = torch.arange(6).view(2, 3)
MASK = torch.tensor([False, True])


@pytest.mark.parametrize("data", [("p", "q"), (["p"] * 2, ["q"] * 2), {"n": (1, 2)}])
@pytest.mark.parametrize(
    "cut", [lambda w: w.select_active(MASK), lambda w: tt.tree_index([w], 0), tt.unstack]
)
def test_a_tuple_as_long_as_the_batch(data, cut):
    with pytest.raises(tt.StructureError, match=r"make it a list.*b = tt.field\(static=True\)"):
        cut(Pair(IDS, data))


def test_a_list_of_token_tuples(compiled):
    w = Pair(IDS, [("a", "b", "c"), ("d", "e", "f")])
    assert w.select_active(MASK).b == [("d", "e", "f")]
    for cut in (lambda: w[1:], lambda: tt.unstack(w)[0][1:], compiled(lambda: w[1:])):
        with pytest.raises(tt.StructureError, match=r"make it a list.*static=True"):
            assert cut().b


def test_other_tuples_pass():
    class Image(tt.TensorWrapper):
        ids: torch.Tensor
        size: tuple = tt.field(static=True)
        spans: list = tt.field(sequence=None)

    w = Image(IDS, (8, 8), [(0, 1, 2), (3, 4, 5)]).select_active(MASK)[1:]
    assert w.size == (8, 8) and w.spans == [(3, 4, 5)]
    assert Pair(IDS, (1, 2, 3)).select_active(MASK).b == (1, 2, 3)
    assert Pair(IDS, (IDS, "s")).select_active(MASK).b[0].shape == (1, 3)
    assert Pair(IDS[0], [(0, 1, 2)] * 3)[1:].b == [(0, 1, 2)] * 2


def test_a_new_list_does_not_reach_an_earlier_compiled_cut(compiled):
    w = Pair(IDS, ["p", "q"])
    first = compiled(lambda w: w.slice_batch(slice(1)))(w)
    w.b = w.b[::-1]
    assert first.b == ["p"]


def test_roles_are_inherited():
    class Base(tt.TensorWrapper):
        h: object = tt.field(batch=1)
        names: object = tt.field(static=True)

    class Narrow(Base):
        h: torch.Tensor
        names: list = None

    class Reset(Narrow):
        h: torch.Tensor = tt.field()

    w = Narrow(IDS, ["x"]).slice_batch(slice(1))
    assert w.h.shape == (2, 1) and w.names == ["x"]
    assert Reset(IDS, ["x"]).slice_batch(slice(1)).h.shape == (1, 3)


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass])
def test_a_dataclass_mixin(decorate):
    @dataclasses.dataclass
    class Mix:
        m: object

    @decorate
    class Mixed(Mix, tt.TensorWrapper):
        pass

    assert Mixed(IDS) == Mixed(IDS.clone()) and Mixed(IDS) != Mixed(IDS + 1)
    assert repr(Mixed(IDS)) == "Mixed(m=int64[2, 3])"


@pytest.mark.parametrize("body", [{}, {"to": "x"}])
def test_a_field_named_like_a_method(body):
    with pytest.raises(TypeError, match=r"'to' of Mail.*TensorWrapper\.to.*Rename"):
        type("Mail", (tt.TensorWrapper,), {"__annotations__": {"to": str}, **body})


def test_a_field_named_like_a_method_of_a_base():
    class Base(tt.TensorWrapper):
        def score(self):
            return 1

    with pytest.raises(TypeError, match=r"Base\.score"):
        type("Child", (Base,), {"__annotations__": {"score": float}})


def test_two_indices():
    with pytest.raises(tt.StructureError, match=r"write w\[1:\]"):
        Pair(IDS)[:, 1:]


def test_a_repr_is_bounded_in_total():
    data = IDS
    for _ in range(4):
        data = {f"k{i}": data for i in range(10)}
    for node in (tt.TensorStruct(data), Pair(data, tt.TensorStruct(data))):
        assert len(repr(node)) < 2100 and repr(node).endswith(", ...)")
