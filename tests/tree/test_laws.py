"""Each tree of the corpus obeys the pytree laws and passes through stock torch and optree."""

import copy
import io
import pickle

import optree
import pytest
import torch
from torch.utils import _pytree

import treetensor as tt
from tests.corpus import CORPUS, ROWS, Pair


def map_raw(fn, *trees):
    """Map over the leaves that stock torch sees, in which plates are axes."""
    return optree.tree_map(fn, *trees, namespace=tt.NAMESPACE)


@pytest.fixture(params=CORPUS)
def tree(request):
    return CORPUS[request.param]()


def assert_same(found, expected):
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    torch.testing.assert_close(tt.tree_leaves(found), tt.tree_leaves(expected))


def stock_accepts(tree):
    """torch.func takes None for a leaf, and refuses it, as it does a tree with no tensor."""
    leaves = _pytree.tree_leaves(tree)
    return bool(leaves) and all(leaf is not None for leaf in leaves)


def names(condition):
    return [name for name, build in CORPUS.items() if condition(build())]


MAPPABLE = pytest.mark.parametrize("tree", names(stock_accepts), indirect=True)


def real(tree):
    """The same structure with separate double leaves, as stock derivatives need."""
    return map_raw(lambda x: torch.rand(x.shape, dtype=torch.float64) + 0.5, tree)


def cubes(tree):
    return sum((i + 1) * (x**3).sum() for i, x in enumerate(tt.tree_leaves(tree)))


def diagonal(values):
    return torch.diag(values.flatten()).reshape(values.shape * 2)


def test_flatten_and_unflatten_are_inverses(tree):
    leaves, treedef = tt.tree_flatten(tree)
    again, same = tt.tree_flatten(tt.tree_unflatten(treedef, leaves))
    assert same == treedef and hash(same) == hash(treedef)
    assert len(again) == len(leaves) and all(x is y for x, y in zip(again, leaves))
    assert type(tt.tree_unflatten(treedef, leaves)) is type(tree)


@pytest.mark.parametrize("placeholder", [0, "text", object()], ids=["int", "str", "object"])
def test_unflatten_only_stores(tree, placeholder):
    treedef = tt.tree_structure(tree)
    rebuilt = tt.tree_unflatten(treedef, [placeholder] * treedef.num_leaves)
    assert tt.tree_flatten(rebuilt) == ([placeholder] * treedef.num_leaves, treedef)
    assert repr(rebuilt)


def test_maps_compose(tree):
    twice = tt.tree_map(lambda x: x * 3, tt.tree_map(lambda x: x + 1, tree))
    assert_same(twice, tt.tree_map(lambda x: (x + 1) * 3, tree))


def test_each_path_leads_to_its_leaf(tree):
    paths, leaves = tt.tree_paths(tree), tt.tree_leaves(tree)
    assert len(set(paths)) == len(leaves)
    for i, path in enumerate(paths):
        new = leaves[i].clone()
        found = tt.tree_leaves(tt.tree_at(tree, path, new))
        assert list(map(id, found)) == list(map(id, [*leaves[:i], new, *leaves[i + 1 :]]))


def test_partition_and_combine_are_inverses(tree):
    assert_same(tt.combine(*tt.partition(tree)), tree)
    assert_same(tt.combine(*tt.partition(tree, lambda x: x.ndim == 1)), tree)


def test_optree_and_torch_see_the_same_leaves(tree):
    leaves = list(map(id, tt.tree_leaves(tree)))
    assert list(map(id, optree.tree_leaves(tree, namespace=tt.NAMESPACE))) == leaves
    assert [id(x) for x in _pytree.tree_leaves(tree) if x is not None] == leaves
    assert [id(x) for _, x in _pytree.tree_leaves_with_path(tree) if x is not None] == leaves
    assert_same(optree.tree_map(torch.clone, tree, namespace=tt.NAMESPACE), tree)


def test_pickle_and_deepcopy(tree):
    assert_same(pickle.loads(pickle.dumps(tree)), tree)
    assert_same(copy.deepcopy(tree), tree)
    assert not set(map(id, tt.tree_leaves(copy.deepcopy(tree)))) & set(
        map(id, tt.tree_leaves(tree))
    )


def test_torch_load_with_weights_only(tree):
    file = io.BytesIO()
    torch.save(tree, file)
    file.seek(0)
    with torch.serialization.safe_globals([Pair]):
        assert_same(torch.load(file, weights_only=True), tree)


@MAPPABLE
def test_rows_cut_and_join(tree):
    rows = tt.unstack(tree)
    assert len(rows) == ROWS
    for i, row in enumerate(rows):
        torch.testing.assert_close(tt.tree_leaves(row), [x[i] for x in tt.tree_leaves(tree)])
        assert_same(tt.tree_index(tree, i), row)
    assert_same(tt.stack(rows), tree)
    assert_same(tt.cat([tt.tree_index(tree, slice(1)), tt.tree_index(tree, [1, 2])]), tree)


@MAPPABLE
def test_stock_vmap(tree):
    found = torch.func.vmap(lambda row: map_raw(lambda x: x * x.sum(), row))(tree)
    assert_same(found, map_raw(lambda x: torch.stack([r * r.sum() for r in x]), tree))


@MAPPABLE
def test_stock_grad(tree):
    tree = real(tree)
    found = torch.func.grad(cubes)(tree)
    assert tt.tree_structure(found) == tt.tree_structure(tree)
    expected = [3 * (i + 1) * x**2 for i, x in enumerate(tt.tree_leaves(tree))]
    torch.testing.assert_close(tt.tree_leaves(found), expected)


@MAPPABLE
def test_stock_jvp(tree):
    tree, tangent = real(tree), real(tree)
    value, found = torch.func.jvp(lambda t: map_raw(torch.sin, t), (tree,), (tangent,))
    assert_same(value, map_raw(torch.sin, tree))
    assert_same(found, map_raw(lambda x, v: x.cos() * v, tree, tangent))


def assert_block_diagonal(found, tree, diagonals):
    leaves, treedef = tt.tree_flatten(tree)
    for i, (x, block_row) in enumerate(zip(leaves, treedef.flatten_up_to(found), strict=True)):
        blocks = [x.new_zeros(x.shape + y.shape) for y in leaves]
        blocks[i] = diagonal(diagonals[i])
        assert_same(block_row, tt.tree_unflatten(treedef, blocks))


@MAPPABLE
def test_stock_jacrev(tree):
    tree = real(tree)
    found = torch.func.jacrev(lambda t: map_raw(torch.sin, t))(tree)
    assert_block_diagonal(found, tree, [x.cos() for x in tt.tree_leaves(tree)])


@MAPPABLE
def test_stock_hessian(tree):
    tree = real(tree)
    expected = [6 * (i + 1) * x for i, x in enumerate(tt.tree_leaves(tree))]
    assert_block_diagonal(torch.func.hessian(cubes)(tree), tree, expected)


@pytest.mark.parametrize("name", CORPUS)
def test_compile_once(name, compiled):
    def square(tree):
        return tt.tree_map(lambda x, y: x * y, tree, tree)

    fast = compiled(square)
    for _ in range(2):
        tree = CORPUS[name]()
        assert_same(fast(tree), square(tree))
    assert len(compiled.graphs) == bool(tt.tree_leaves(tree))
