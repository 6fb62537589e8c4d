"""Each transform against a closed form or a loop, on every tree of the corpus."""

import pytest
import torch
from torch.testing import assert_close

import treetensor as tt
from tests.corpus import CORPUS, ROWS
from treetensor import func


def inexact(x):
    return x.is_floating_point() or x.is_complex()


def having(condition):
    """The trees that share no tensor, which can be variables, and whose leaves meet `condition`."""
    names = [name for name, make in CORPUS.items() if condition(tt.tree_leaves(make()))]
    return pytest.mark.parametrize("name", [name for name in names if "tied" not in name])


every_tree = having(lambda leaves: True)
with_rows = having(bool)
shared_too = pytest.mark.parametrize("name", [*with_rows.args[1], "tied", "struct_tied"])
real_trees = having(lambda leaves: not any(x.is_complex() for x in leaves))


def energy(tree):
    terms = [(x * x.conj()).real.sum() for x in tt.tree_leaves(tree) if inexact(x)]
    return sum([term.double() for term in terms], torch.zeros((), dtype=torch.float64))


def squares(tree):
    return [x * x if inexact(x) else x for x in tt.tree_leaves(tree)]


def entries(tree, derivative):
    return tt.tree_structure(tree).flatten_up_to(derivative)


def diagonal(values):
    return torch.diag(values.reshape(-1)).reshape(values.shape + values.shape)


@every_tree
def test_grad(name):
    tree = CORPUS[name]()
    leaves = tt.tree_leaves(tree)
    gradient, value = func.grad_and_value(energy)(tree)
    assert_close(value, energy(tree))
    assert type(gradient) is type(tree)
    assert_close(entries(tree, gradient), [2 * x if inexact(x) else None for x in leaves])


@every_tree
def test_jvp(name):
    tree = CORPUS[name]()
    output, tangent = func.jvp(squares, (tree,), (tree,))
    assert_close(output, squares(tree))
    assert_close(tangent, [2 * x if inexact(x) else None for x in squares(tree)])


@every_tree
def test_vjp(name):
    tree = CORPUS[name]()
    leaves = tt.tree_leaves(tree)
    output, pull = func.vjp(lambda t: t, tree)
    assert tt.tree_structure(output) == tt.tree_structure(tree)
    assert_close(entries(tree, pull(tree)[0]), [x if inexact(x) else None for x in leaves])


@real_trees
@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobian(name, jacobian):
    tree = CORPUS[name]()
    leaves = tt.tree_leaves(tree)
    rows = jacobian(squares)(tree)
    assert len(rows) == len(leaves)
    for y, row in zip(leaves, rows):
        if not inexact(y):
            assert row is None
            continue
        for x, block in zip(leaves, entries(tree, row)):
            expected = diagonal(2 * x) if x is y else torch.zeros(y.shape + x.shape)
            assert_close(block, expected if inexact(x) else None, check_dtype=False)


@real_trees
def test_hessian(name):
    tree = CORPUS[name]()
    leaves = tt.tree_leaves(tree)
    values, treedef = tt.tree_flatten(tree, tt.is_plated)
    for y, value, row in zip(leaves, values, treedef.flatten_up_to(func.hessian(energy)(tree))):
        if not inexact(y):
            assert row is None
            continue
        for x, block in zip(leaves, treedef.flatten_up_to(row)):
            if not inexact(x):
                assert block is None
                continue
            curvature = torch.full(x.shape, 2.0)
            expected = diagonal(curvature) if x is y else torch.zeros(y.shape + x.shape)
            (found,) = tt.tree_leaves(block)
            if tt.is_plated(value):  # its plates move to the end; test_plated.py checks where
                found, expected = found.flatten().sort()[0], expected.flatten().sort()[0]
            assert_close(found, expected, check_dtype=False)


@shared_too
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_vmap(name, chunk_size):
    tree = CORPUS[name]()
    same, values = func.vmap(lambda row: (row, energy(row)), chunk_size=chunk_size)(tree)
    assert tt.tree_paths(same) == tt.tree_paths(tree)
    assert_close(tt.tree_leaves(same), tt.tree_leaves(tree))
    assert_close(values, torch.stack([energy(tt.tree_index(tree, i)) for i in range(ROWS)]))


@with_rows
def test_vmap_of_grad(name):
    tree = CORPUS[name]()
    found = func.vmap(func.grad(energy))(tree)
    assert_close(tt.tree_leaves(found), tt.tree_leaves(func.grad(energy)(tree)))


@shared_too
def test_scan(name):
    tree = CORPUS[name]()
    last, same = func.scan(lambda _, row: (row, row), tt.tree_index(tree, 0), tree)
    assert_close(tt.tree_leaves(last), tt.tree_leaves(tt.tree_index(tree, ROWS - 1)))
    assert_close(tt.tree_leaves(same), tt.tree_leaves(tree))
