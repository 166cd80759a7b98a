"""Operations in which only stored entries count, against NumPy's masked arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, sparse_from
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd

SHAPE = (2, 3, 4)
SPLITS = [(0, 0, "bcoo"), (1, 0, "bcsr"), (0, 1, "bcsr")]
REDUCTIONS = ["sum", "prod", "max", "min", "mean", "var", "any", "all"]
seeds = st.integers(0, 2**32)


def example(seed, n_batch, n_dense, format):
    """An array with stored zeros and a fill value, in one capacity; and its masked twin."""
    rng = np.random.default_rng(seed)
    stored = rng.random(SHAPE[: len(SHAPE) - n_dense] + (1,) * n_dense) < rng.random()
    stored = np.broadcast_to(stored, SHAPE)
    x = rng.integers(-2, 3, SHAPE).astype(np.float32)
    cells = int(np.prod(SHAPE[n_batch : len(SHAPE) - n_dense]))
    spare = cells - stored[..., 0 if n_dense else slice(None)].reshape(-1, cells).sum(-1).max()
    a = sparse_from(np.where(stored, x + 9, 0), n_batch, n_dense, format, spare + 1)
    return a._replace(data=a.data - 9).with_fill(7), np.ma.array(x, mask=~stored)


@functools.partial(jax.jit, static_argnums=1)
def every_reduction(a, axis):
    return [getattr(a, name)(axis, stored_only=True) for name in REDUCTIONS]


@pytest.mark.parametrize(
    ("split", "axis"), list(zip(SPLITS * 2, [None, 2, (1, 2), 0, (0, 1), 1], strict=True))
)
@given(seed=seeds)
def test_reductions(split, axis, seed):
    a, x = example(seed, *split)
    for name, result in zip(REDUCTIONS, every_reduction(a, axis), strict=True):
        expected = np.ma.filled(getattr(x, name)(axis), name in ("prod", "all"))
        assert_same(result, np.asarray(expected), dtype=result.dtype)


@jax.jit
def orderings(a):
    ranked = nd.top_k(a, 2, 1, stored_only=True)
    return *ranked, nd.keep_top_k(a, 2, 1).with_fill(None), a.argmax(1, stored_only=True)


@pytest.mark.parametrize("split", SPLITS)
@given(seed=seeds)
def test_the_largest_entries(split, seed):
    a, x = example(seed, *split)
    order = np.argsort(-x.filled(-np.inf), 1, stable=True)[:, :2]
    best, kept = np.take_along_axis(x, order, 1), np.zeros(SHAPE, np.float32)
    np.put_along_axis(kept, order, best.filled(0), 1)
    indices = np.where(best.mask, 0, order)
    results = orderings(a)
    assert_same(results, (best.filled(0), indices, kept, indices[:, 0]))
    assert results[0].count_stored().sum() == results[2].count_stored().sum() == best.count()


def test_nan_reductions_skip_absent_cells_too():
    a = nd.asarray(np.float32([[np.nan, -2, 0], [0, 0, 0]]))
    for function in (nd.nanmax, nd.nanmean, nd.nansum):
        assert_same(function(a, 1, stored_only=True), np.float32([-2, 0]))


def test_gradients_reach_the_entries_that_count():
    a = nd.asarray(np.float32([[-1, -3, 0], [0, 0, 0]]))
    loss = lambda a: (a.max(1, stored_only=True) + a.mean(1, stored_only=True)).sum()
    assert nd.grad(loss)(a).data.tolist() == [1.5, 0.5]
    assert nd.grad(lambda a: nd.keep_top_k(a, 1).sum())(a).data.tolist() == [1, 0]


def test_dropped_entries_no_longer_count(cls):
    a = cls.fromdense(np.float32([[1, 2, 2], [0, 3, 0]]), nse=6)
    by_slot = jax.jit(nd.drop)(a, jnp.array([True, False, False, True, False, True]))
    for dropped in (by_slot, nd.drop(a, a != 2), nd.drop(a, nd.asarray(nd.todense(a != 2)))):
        assert type(dropped) is cls and dropped.nse == 6
        assert_same(nd.softmax(dropped), np.float32([[0, 0.5, 0.5], [0, 0, 0]]))
    with pytest.raises(ValueError, match="slots"):
        nd.drop(a, np.zeros(5, bool))
    with pytest.raises(TypeError, match="booleans"):
        nd.drop(a, a.data)


def test_each_element_of_a_shared_pattern_drops_its_own(cls):
    family = cls.fromdense(np.eye(2)).with_data(jnp.ones((2, 2)))
    assert_same(
        nd.drop(family, np.eye(2, dtype=bool)), np.float32([np.diag([0, 1]), np.diag([1, 0])])
    )
    assert family.stored_mask().shape == (2, 2)


@pytest.mark.parametrize("spare", [0, 5])
def test_batch_norm_and_linear_maps_ignore_the_capacity(spare):
    x, weights = dense_values((3, 4, 2), density=0.4), np.float32([[1, 2, 3], [4, 5, 6]])
    a, sites = sparse_from(x, n_dense=1, spare=spare), (x != 0).any(-1)
    centred = a.map_values(lambda v: v - v.mean(0, keepdims=True, where=a.stored_mask()[:, None]))
    assert_same(centred, (x - x[sites].mean(0)) * sites[..., None])
    assert_same(a.map_values(lambda v: v @ weights), x @ weights)


def test_edge_features_on_a_pattern():
    edges, features = nd.Pattern([[1, 0], [0, 1], [1, 0]], (2, 2)), np.arange(12.0).reshape(3, 4)
    a = edges.with_data(features)
    assert a.n_dense == 1 and edges.with_data(features.T).n_batch == 1
    np.testing.assert_array_equal(a.todense()[1, 0], features[0] + features[2])
    assert edges.with_data(np.ones((3, 3)), n_dense=1).shape == (2, 2, 3)


@pytest.mark.parametrize("split", SPLITS)
def test_gather_from_a_sparse_array(split):
    x, y = dense_values(SHAPE), dense_values(SHAPE, seed=1)
    assert_same(jax.jit(nd.gather)(sparse_from(x, *split) + 1, sparse_from(y)), (x + 1) * (y != 0))
    pattern = sparse_from(y[0], format="bcsr").pattern
    assert_same(nd.gather(sparse_from(x, *split), pattern), x * (y[0] != 0))


def test_stack_to_a_given_shape(cls):
    graphs = [cls.fromdense(np.eye(n, dtype=np.float32)) for n in (1, 2)]
    expected = np.float32([np.diag([1, 0, 0]), np.diag([1, 1, 0])])
    assert_same(nd.stack(graphs, shape=(3, 3), nse=4), expected)
    with pytest.raises(ValueError, match="largest"):
        nd.stack(graphs, shape=(1, 3))


def test_joining_channels_on_equal_sites_keeps_the_capacity():
    x = dense_values((5, 5, 2), density=0.2)
    a, b = sparse_from(x, n_dense=1), sparse_from(2 * x, n_dense=1)
    join = lambda a, b: nd.concatenate([a, b], -1)
    for joined in (
        join(a, b),
        jax.jit(lambda v: join(a.with_data(v), b))(a.data),
        jax.jit(lambda a: join(a, 2 * a))(a),
    ):
        assert joined.nse == a.nse
        assert_same(joined, np.concatenate([x, 2 * x], -1))
