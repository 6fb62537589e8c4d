import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

import treetensor as tt
from tests.corpus import CORPUS, Pair
from treetensor import func


def assert_same(found, expected):
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    assert_close(tt.tree_leaves(found), tt.tree_leaves(expected), rtol=0, atol=0)


def ties(tree):
    leaves = tt.tree_leaves(tree)
    return [[a is b for b in leaves] for a in leaves]


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_corpus_round_trips(name, requires_grad):
    tree = CORPUS[name]()
    flat, unflatten = tt.flatten_params(tree)
    assert flat.ndim == 1 and flat.is_floating_point()
    assert_same(unflatten(flat.requires_grad_(requires_grad)), tree)


@pytest.mark.parametrize("name", [name for name in CORPUS if "tied" not in name])
def test_like_gives_the_gradient_by_the_vector(name):
    def loss(tree):
        leaves = [x for x in tt.tree_leaves(tree) if x.is_floating_point() or x.is_complex()]
        return sum(((i + 1) * x.sin().real.sum() for i, x in enumerate(leaves)), torch.zeros(()))

    tree = CORPUS[name]()
    flat, unflatten = tt.flatten_params(tree)
    found = tt.flatten_params(func.grad(loss)(tree), like=tree)[0] if tree is not None else flat
    assert_close(found, func.grad(lambda flat: loss(unflatten(flat)))(flat))


DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int64]
TENSORS = st.builds(
    lambda shape, dtype: (
        (100 * torch.randn(shape, dtype=torch.complex128)).to(dtype)
        if dtype.is_complex
        else (100 * torch.randn(shape, dtype=torch.float64)).to(dtype)
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)


@st.composite
def trees(draw):
    pool = draw(st.lists(TENSORS, min_size=1, max_size=4))
    return draw(
        st.recursive(
            st.sampled_from([*pool, None]),
            lambda sub: (
                st.lists(sub, max_size=3)
                | st.builds(Pair, sub, sub)
                | st.dictionaries(st.sampled_from("cab"), sub)
            ),
            max_leaves=8,
        )
    )


@given(trees(), st.booleans())
def test_any_tree_round_trips(tree, unique):
    flat, unflatten = tt.flatten_params(tree, unique=unique)
    leaves = [x for x in tt.tree_leaves(tree) if x.dtype != torch.int64]
    packed = list({id(x): x for x in leaves}.values()) if unique else leaves
    assert len(flat) == sum(x.numel() * (1 + x.is_complex()) for x in packed)
    assert_same(unflatten(flat), tree)
    assert not unique or ties(unflatten(flat)) == ties(tree)


@given(trees())
def test_a_batch_of_vectors_matches_a_loop(tree):
    flat, unflatten = tt.flatten_params(tree)
    batch = torch.randn(2, 3, len(flat), dtype=flat.dtype)
    for found, row in zip(tt.tree_leaves(unflatten(batch)), tt.tree_leaves(unflatten(batch[1, 2]))):
        assert torch.equal(found if row.dtype == torch.int64 else found[1, 2], row)


def test_an_integer_is_not_rounded():
    flat, unflatten = tt.flatten_params({"step": torch.tensor(16777217), "w": torch.ones(2)})
    assert len(flat) == 2 and unflatten(flat)["step"].item() == 16777217


def test_a_tied_tensor_gets_the_total_gradient():
    w = torch.ones(2)
    flat, unflatten = tt.flatten_params({"a": w, "b": w})
    tree = unflatten(flat.requires_grad_())
    (tree["a"].sum() + 2 * tree["b"].sum()).backward()
    assert flat.grad.tolist() == [3, 3]


def test_order_and_complex_pairs():
    tree = {"z": torch.tensor(1.0), "a": (torch.tensor([2 + 3j]).conj(), torch.tensor([[4.0, 5]]))}
    assert tt.flatten_params(tree)[0].tolist() == [1, 2, -3, 4, 5]


def test_the_vector_is_a_copy_and_keeps_the_graph():
    w = torch.ones(2, requires_grad=True)
    flat, _ = tt.flatten_params(w)
    flat.sum().backward()
    assert flat.data_ptr() != w.data_ptr() and w.grad.tolist() == [1, 1]


def test_eight_bit_floats():
    tree = [torch.ones(2).to(torch.float8_e4m3fn), torch.ones(1, dtype=torch.float16)]
    flat, unflatten = tt.flatten_params(tree)
    assert [x.dtype for x in unflatten(flat)] == [x.dtype for x in tree]


def test_second_derivatives_in_both_modes():
    tree = [torch.randn(1, dtype=torch.float64), torch.randn(1, 2, dtype=torch.complex128)]
    flat, unflatten = tt.flatten_params(tree)

    def fn(flat):
        x, z = unflatten(flat)
        return (x * z.abs() ** 3).sum()

    flat.requires_grad_()
    assert torch.autograd.gradcheck(fn, flat, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fn, flat)
    assert_close(torch.func.hessian(fn)(flat), torch.autograd.functional.hessian(fn, flat))


def test_packing_under_vmap():
    def double(tree):
        flat, unflatten = tt.flatten_params(tree)
        return unflatten(2 * flat)

    tree = {"a": torch.randn(3, 2, 2), "b": torch.randn(3)}
    assert_close(torch.func.vmap(double)(tree), tt.tree_map(lambda x: 2 * x, tree))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_numpy_vector_is_copied(dtype):
    _, unflatten = tt.flatten_params([torch.zeros(2, dtype=dtype)])
    vector = np.array([1.0, 2.0])
    (found,) = unflatten(vector[::-1])
    vector[:] = 0
    assert found.dtype == dtype and found.tolist() == [2, 1]


def test_where_sees_the_paths_of_tree_paths():
    tree, seen = CORPUS["nodes_in_nodes"](), []
    tt.flatten_params(tree, where=lambda path, _: seen.append(path))
    assert seen == tt.tree_paths(tree)


def test_where_carries_the_rest_along():
    tree = {"w": torch.ones(2), "frozen": torch.ones(3)}
    flat, unflatten = tt.flatten_params(tree, where=lambda path, _: path != ("frozen",))
    assert len(flat) == 2 and unflatten(flat)["frozen"] is tree["frozen"]


@pytest.mark.parametrize("shared", [torch.ones(2), [[torch.ones(2)]]])
def test_where_must_agree_on_ties(shared):
    tree = {"a": shared, "b": shared}
    with pytest.raises(tt.StructureError, match=r"\('a',.*\('b',.* picks only one"):
        tt.flatten_params(tree, where=lambda path, _: path[0] == "a")
    flat, unflatten = tt.flatten_params(tree, unique=False, where=lambda path, _: path[0] == "a")
    assert [x.tolist() for x in tt.tree_leaves(unflatten(0 * flat))] == [[0, 0], [1, 1]]


def test_other_builtin_nodes():
    tree = [collections.deque([torch.ones(1)], 4), collections.defaultdict(list, b=torch.ones(1))]
    flat, unflatten = tt.flatten_params([*tree, torch.ones(2, 2).max(0)])
    queue, table, top = unflatten(2 * flat)
    assert (queue.maxlen, table.default_factory) == (4, list)
    assert queue[0] == table["b"] == top.values[0] == 2


def test_wrappers_and_distributions():
    class Words(tt.TensorWrapper):
        x: torch.Tensor
        tokens: list

    policy = Categorical(logits=torch.randn(2, 3))
    assert policy.probs.shape == (2, 3)  # now cached, but no second parameter
    flat, unflatten = tt.flatten_params([Words(torch.ones(2), ["a", "b"]), policy])
    words, found = unflatten(2 * flat)
    assert len(flat) == 8 and words == Words(torch.full((2,), 2.0), ["a", "b"])
    assert_close(found.probs, (2 * policy.logits).softmax(-1))
    assert unflatten(flat.expand(4, -1))[1].batch_shape == (4, 2)


def test_like_pairs_by_key_and_fills_none():
    w = torch.ones(2)
    params = {"a": w, "tied": w, "frozen": torch.ones(1), "in": [torch.ones(1)], "z": torch.ones(1)}
    grads = {
        "z": torch.tensor([5.0]),
        "in": None,
        "frozen": torch.ones(1),
        "a": 3 * w,
        "tied": None,
    }
    flat, unflatten = tt.flatten_params(grads, like=params, where=lambda p, _: p != ("frozen",))
    assert flat.tolist() == [3, 3, 0, 5]
    assert_same(unflatten(flat), grads)


def test_like_counts_the_grad_of_a_shared_parameter_once():
    w = torch.ones(2, requires_grad=True)
    params = {"a": w, "b": w}
    (params["a"] + params["b"]).sum().backward()
    grads = tt.tree_map(lambda x: x.grad, params)
    assert tt.flatten_params(grads, like=params)[0].tolist() == [2, 2]


def test_like_keeps_apart_gradients_that_happen_to_be_tied():
    params = [torch.ones(2), torch.ones(2)]
    grads = torch.func.grad(lambda p: (p[0] + p[1]).sum())(params)
    assert tt.flatten_params(grads, like=params)[0].tolist() == [1] * 4


W = torch.ones(2)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": W, "b": 2 * W, "c": W}, r"\('a',\) and path \('b',\) hold one tensor"),
        ({"a": W, "b": W, "c": W}, "a part or the total"),
        ({"a": W}, r"like= has a tensor at path \('c',\)"),
        ({"a": W, "c": W, "d": W}, r"tensor at path \('d',\)"),
        ({"a": W, "c": W[None]}, r"float32\[2\].*found float32\[1, 2\]"),
    ],
)
def test_like_refusals(grads, message):
    with pytest.raises(tt.StructureError, match=message):
        tt.flatten_params(grads, like={"a": W, "b": W, "c": 2 * W})


def test_bad_vectors():
    _, unflatten = tt.flatten_params([torch.ones(2), torch.ones(3)])
    with pytest.raises(tt.StructureError, match="Expected a vector of length 5, found length 6"):
        unflatten(torch.ones(6))
    with pytest.raises(tt.StructureError, match="no axis"):
        unflatten(torch.ones(()))
    with pytest.raises(tt.StructureError, match="real vector"):
        unflatten(torch.ones(5) * 1j)
    with pytest.raises(TypeError, match="tensor or NumPy"):
        unflatten([1.0] * 5)


class Unregistered(Normal):
    pass


@pytest.mark.parametrize(
    ("leaf", "message"),
    [({W}, "set at path"), (W.to_sparse(), "sparse"), (Unregistered(W, W), "register_distrib")],
)
def test_what_cannot_be_packed(leaf, message):
    with pytest.raises(tt.StructureError, match=message):
        tt.flatten_params([leaf])


def test_unflatten_compiles(compiled):
    names = ("tied", "mixed_dtypes", "namedtuple", "ordered_dict", "nodes_in_nodes", "no_entries")
    flat, unflatten = tt.flatten_params([CORPUS[name]() for name in names] + [Normal(W, 2.0)])
    run = compiled(unflatten)
    for vector in (flat, 2 * flat):
        assert_same(run(vector), unflatten(vector))
    assert len(compiled.graphs) == 1


@pytest.mark.cuda
def test_each_device_is_restored():
    tree = [torch.ones(2, device="cuda"), torch.ones(1)]
    flat, unflatten = tt.flatten_params(tree)
    assert_same(unflatten(flat.cpu().numpy()), tree)
