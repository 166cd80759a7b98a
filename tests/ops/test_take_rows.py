"""Picking rows or columns by one index array. `A[rows]` on BCSR has its own path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import dense_values, sparse_from, stored_cells

import ndsparse as nd

ROWS = np.array([4, -1, 0, 4, -5, 2])


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(("shape", "n_batch", "n_dense"), [((5, 4), 0, 0), ((2, 5, 4, 3), 1, 1)])
def test_rows_match_numpy(backend, shape, n_batch, n_dense):
    dense = dense_values(shape)
    a = sparse_from(dense, n_batch, n_dense, "bcsr")
    take = lambda a, rows: nd.take(a, rows, n_batch)
    with nd.backend(backend):
        results = [take(a, ROWS), take(a, jnp.asarray(ROWS)), jax.jit(take)(a, ROWS)]
        results.append(jax.jit(lambda a: take(a, ROWS))(a))
    for result in results:
        assert isinstance(result, nd.BCSR)
        most = max(map(len, stored_cells(result).values()))
        np.testing.assert_array_equal(result.todense(), dense.take(ROWS, n_batch))
    assert results[0].nse == most


def test_concrete_columns_inside_a_shard_map():
    mesh = jax.make_mesh((1,), ("graphs",), (jax.sharding.AxisType.Explicit,))
    dense, columns = dense_values((2, 5, 4)), jnp.array([3, 0, 2])
    a = nd.shard_batch(sparse_from(dense, 1, format="bcsr"), mesh, "graphs")
    with jax.set_mesh(mesh):
        picked = jax.jit(nd.map_shards(lambda a: a[..., columns], mesh, "graphs"))(a)
        np.testing.assert_array_equal(picked.todense(), dense[..., [3, 0, 2]])


def test_no_rows_and_empty_rows():
    a = sparse_from(np.diag([0.0, 1.0]).astype(np.float32), format="bcsr")
    assert a[np.zeros(0, int)].todense().shape == (0, 2)
    assert a[np.zeros(3, int)].todense().tolist() == [[0, 0]] * 3


def test_rows_out_of_range_raise_unless_a_mode_is_given():
    dense = dense_values((5, 4))
    a, rows = sparse_from(dense, format="bcsr"), jnp.array([5, -6])
    with pytest.raises(IndexError, match="out of range"):
        a[rows]
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        jax.jit(lambda r: a[r])(rows).block_until_ready()
    for mode in ("clip", "promise_in_bounds"):
        read = jax.jit(lambda r, mode=mode: a.at[r].get(mode=mode))
        np.testing.assert_array_equal(read(rows).todense(), dense[[4, 0]])


@pytest.mark.parametrize("part", ["data", "indices", "indptr"])
def test_too_small_a_capacity_raises_whichever_part_is_used(part):
    a = sparse_from(np.ones((5, 4), np.float32), format="bcsr")
    take = lambda a, rows: getattr(nd.take(a, rows, 0, nse=23), part)
    for function in (take, jax.jit(take)):
        with pytest.raises(Exception, match="needs 24 entries"):
            jax.block_until_ready(function(a, ROWS))


def test_rows_under_vmap_and_grad():
    a, rows = sparse_from(np.ones((5, 4), np.float32), format="bcsr", spare=0), ROWS.reshape(2, 3)
    total = lambda data: jax.vmap(lambda r: a.with_data(data)[r].sum())(jnp.asarray(rows)).sum()
    np.testing.assert_array_equal(jax.grad(total)(a.data), np.bincount(ROWS % 5).repeat(4))


@pytest.mark.parametrize("order", ["shuffled", "ascending", "repeated", "negative"])
@pytest.mark.parametrize("axis", [0, 1])
def test_long_index_arrays_on_the_device(order, axis, cls):
    rng, n = np.random.default_rng(0), 50_000
    matrix = scipy.sparse.random_array((n, n), density=3 / n, format="csr", rng=rng, dtype="f")
    picks = rng.permutation(n)[:40_000].astype(np.int32)
    picks = {
        "ascending": np.sort(picks),
        "repeated": picks // 2,
        "negative": picks - n * (picks % 2),
    }.get(order, picks)
    a = cls.from_scipy_sparse(matrix)
    want = matrix[:, picks] if axis else matrix[picks]
    assert (nd.take(a, jnp.asarray(picks), axis).to_scipy() != want).nnz == 0
    with jax.disable_jit():
        assert (nd.take(a, jnp.asarray(picks), axis).to_scipy() != want).nnz == 0
    for outside in (n, -n - 1):
        with pytest.raises(IndexError, match=f"index {outside} is out of range for axis {axis}"):
            nd.take(a, jnp.asarray(picks).at[77].set(outside), axis)
