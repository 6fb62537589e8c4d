import copy
import io
import pickle

import optree
import pytest
import torch
from torch import distributions as D
from torch.utils import _pytree

import treetensor as tt
from tests.distributions.table import EVERYTHING, FAMILIES, TRANSFORMS, assert_same, draw, each, raw


def rebuilt(tree):
    return tt.tree_map(lambda x: x, tree)


def torch_subclasses(base):
    found = {cls for cls in base.__subclasses__() if cls.__module__.startswith("torch.")}
    return found.union(*map(torch_subclasses, found))


def test_the_table_has_every_class_of_this_torch():
    concrete = torch_subclasses(D.Distribution) - {D.ExponentialFamily}
    assert {type(make(raw())) for make in FAMILIES.values()} == concrete
    assert {type(make(raw())) for make, _ in TRANSFORMS.values()} == torch_subclasses(D.Transform)


@each(EVERYTHING)
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_a_rebuilt_distribution_is_the_same(make, batch):
    dist = make(raw(*batch))
    leaves = tt.tree_leaves(dist)
    assert leaves
    assert all(leaf.shape[: len(batch)] == batch for leaf in leaves)
    twin = rebuilt(dist)
    assert_same(twin, dist)
    assert set(vars(dist)) <= set(vars(twin))
    assert_same(_pytree.tree_map(torch.clone, dist), dist)
    assert_same(optree.tree_map(torch.clone, dist, namespace=tt.NAMESPACE), dist)


@each(EVERYTHING)
def test_the_structure_ignores_reads_shapes_and_rebuilding(make):
    dist = make(raw(3))
    before = tt.tree_structure(dist)
    twin = rebuilt(dist)
    for obj in (dist, twin):
        for name in ("probs", "logits", "scale_tril", "covariance_matrix", "precision_matrix"):
            getattr(obj, name, None)
        for transform in getattr(obj, "transforms", ()):
            assert transform.inv.inv == transform
        draw(obj)
        assert tt.tree_structure(obj) == before
        assert hash(tt.tree_structure(obj)) == hash(before)
    assert tt.tree_structure(make(raw(2, 5))) == before


@each(EVERYTHING)
def test_stack_cat_and_index(make):
    x, y = raw(3), raw(3)
    assert_same(tt.stack([make(x), make(y)]), make(torch.stack([x, y])))
    assert_same(tt.stack([make(x), rebuilt(make(y))], -1), make(torch.stack([x, y], 1)))
    assert_same(tt.stack([make(x[0]), make(x[1])]), make(x[:2]))
    assert_same(tt.cat([make(x), make(y[:2])], -1), make(torch.cat([x, y[:2]])))
    for index in (1, slice(1, 3), [2, 0], torch.tensor([True, False, True]), None):
        assert_same(tt.tree_index(make(x), index), make(x[index]))
    assert_same(tt.tree_index(make(x[None]), (..., 2)), make(x[None, 2]))
    assert_same(tt.unstack(make(x))[2], make(x[2]))
    mask = torch.tensor([True, False, True])
    assert_same(tt.tree_where(mask, make(x), make(y)), make(torch.where(mask[:, None], x, y)))


@each(EVERYTHING)
def test_cast(make):
    x = raw(3, dtype=torch.float32)
    cast = tt.tree_to(make(x), torch.float64)
    assert {leaf.dtype for leaf in tt.tree_leaves(cast)} == {torch.float64}
    assert_same(cast, make(x.double()), rtol=1e-4, atol=1e-4)


@each(EVERYTHING)
def test_flatten_params_and_save(make, tmp_path):
    dist = make(raw(3))
    flat, unflatten = tt.flatten_params(dist)
    assert_same(unflatten(flat), dist)
    assert unflatten(torch.stack([flat, flat])).batch_shape == (2, 3)
    tt.save(dist, tmp_path / "file")
    loaded = tt.load(tmp_path / "file")
    assert tt.tree_structure(loaded) == tt.tree_structure(dist)
    assert_same(loaded, dist)


# torch's own pickle of an inverse loses the transform that it inverts.
@each({name: make for name, make in EVERYTHING.items() if name != "_InverseTransform"})
def test_an_unbuilt_distribution_can_be_copied_and_shown(make):
    dist = make(raw(3))
    assert_same(pickle.loads(pickle.dumps(rebuilt(dist))), dist)
    assert_same(copy.deepcopy(rebuilt(dist)), dist)
    assert_same(copy.copy(rebuilt(dist)), dist)
    file = io.BytesIO()
    torch.save(rebuilt(dist), file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), dist)
    assert "float64[3" in repr(rebuilt(dist))
    assert repr(tt.tree_map(lambda x: 0, dist)).startswith(type(dist).__name__)


@each(FAMILIES)
def test_an_unbuilt_distribution_expands(make):
    dist = make(raw(3))
    assert_same(rebuilt(dist).expand((2, 3)), dist.expand((2, 3)))


@each(EVERYTHING)
def test_in_and_out_of_stock_vmap(make):
    x = raw(4, 3)
    assert_same(torch.func.vmap(lambda d: d)(make(x)), make(x))
    assert_same(torch.func.vmap(lambda d: d, 1)(make(x)), make(x.transpose(0, 1)))

    def shapes(dist):
        assert (dist.batch_shape, dist.event_shape) == ((3,), make(x).event_shape)
        return dist

    assert_same(torch.func.vmap(shapes)(make(x)), make(x))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_a_node_by_itself(name, tmp_path):
    make, base = TRANSFORMS[name]
    x = raw(3)
    transform, value = make(x), base(x).sample()
    structure, expected = tt.tree_structure(transform), transform(value)
    back = transform.inv(expected)
    assert tt.tree_structure(transform) == structure
    tt.save(transform, tmp_path / "file")
    for twin in (rebuilt(transform), tt.load(tmp_path / "file")):
        assert type(twin) is type(transform)
        torch.testing.assert_close(twin(value), expected)
        torch.testing.assert_close(twin.inv(expected), back)
