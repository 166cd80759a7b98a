"""Everyday operations that work on the buffers as they are, at sizes that threads share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from

import ndsparse as nd

ASCENDING, SHUFFLED = np.arange(3, 300, 2), np.random.default_rng(0).permutation(400)[:250]
EXPRESSIONS = {
    "row sums": lambda xp, a: a.sum(-1),
    "column sums": lambda xp, a: a.sum(-2),
    "row maxima": lambda xp, a: a.max(-1),
    "column minima": lambda xp, a: a.min(-2),
    "row argmax": lambda xp, a: a.argmax(-1),
    "column variance": lambda xp, a: a.var(-2),
    "column any": lambda xp, a: (a > 3).any(-2),
    "row counts": lambda xp, a: (a > 1).sum(-1),
    "scaled by rows": lambda xp, a: a / (abs(a).sum(-1, keepdims=True) + 1),
    "scaled by columns": lambda xp, a: a * a.max(-2, keepdims=True),
    "diagonal": lambda xp, a: xp.diagonal(a, -3, -1, -2),
    "triangle": lambda xp, a: xp.tril(a, 5),
    "column range": lambda xp, a: a[..., 7:300:3],
    "ascending columns": lambda xp, a: a[..., ASCENDING],
    "stacked rows": lambda xp, a: xp.concatenate([a, a[..., :9, :], 2 * a], -2),
}


def uneven_matrices():
    dense = dense_values((2, 350, 400), density=0.3)
    dense[:, ::7], dense[:, :, ::5], dense[1, 200:] = 0, 0, 0
    return dense


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_value_and_no_sort(name, cls):
    expression, dense = EXPRESSIONS[name], uneven_matrices()
    a = sparse_from(dense, 1, 0, cls.format)
    traced = jax.jit(lambda a: expression(nd, a)).trace(a)
    assert not any(f"ndsparse_{x}" in str(traced.jaxpr) for x in ("sort", "group", "sum_groups"))
    got = traced.lower().compile()(a)
    assert_same(got, expression(np, dense), 1e-4)


@pytest.mark.parametrize("deterministic", [False, True])
def test_column_sums_of_a_wide_matrix(deterministic):
    matrix = scipy.sparse.random_array((40, 9000), density=0.2, dtype=np.float32, rng=0)
    with nd.backend(deterministic=deterministic):
        assert_same(nd.asarray(matrix).sum(0), matrix.toarray().sum(0))


def test_only_lines_with_entries_are_stored(cls):
    dense = uneven_matrices()[1]
    a = sparse_from(dense, 0, 0, cls.format)
    for axis in (0, 1):
        assert a.sum(axis).count_stored() == dense.any(axis).sum()


def test_sums_that_cancel_are_still_stored(cls):
    a = cls.fromdense(np.float32([[1, 0, 1], [-1, 0, 1], [1, 0, 1], [1, 0, 1]]))
    sums = a.with_data(np.float32([2, -0.0, -2, -0.0, 0, -0.0, 0, -0.0])).sum(0)
    assert sums.count_stored() == 2 and not sums.todense().any()


@pytest.mark.parametrize("name", ["sum", "max"])
def test_rows_of_very_uneven_length(name):
    lengths = np.array([0, 1, 3, 70, 0, 1024, 1025, 5000, 2] + [5, 200, 0] * 200 + [3000])
    dense = (np.arange(5000)[None] < lengths[:, None]) * dense_values(
        (len(lengths), 5000), density=1
    )
    assert_same(getattr(nd.BCSR.fromdense(dense), name)(1), getattr(dense, name)(1))


def test_long_columns_are_summed_accurately(backend):
    a = nd.BCSR.fromdense(jnp.full((300_000, 2), 0.1))
    np.testing.assert_allclose(a.sum(0).todense(), 300_000 * np.float64(np.float32(0.1)), 2e-5)


def test_columns_side_by_side_and_shuffled(cls):
    dense = uneven_matrices()
    a = sparse_from(dense, 1, 0, cls.format)
    assert_same(
        nd.concatenate([a, a[..., :9], a], -1), np.concatenate([dense, dense[..., :9], dense], -1)
    )
    assert_same(a[..., SHUFFLED], dense[..., SHUFFLED])
    assert a[..., SHUFFLED].nse == (dense[..., SHUFFLED] != 0).sum((1, 2)).max()


def test_a_long_list_is_checked_on_the_device():
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, 300, (2, 20_000), np.int32)
    values = rng.integers(1, 5, 20_000).astype(np.float32)
    want = scipy.sparse.coo_array((values, (rows, columns)), (300, 300)).toarray()
    rows, columns, values = map(jnp.asarray, (rows, columns, values))
    assert_same(nd.from_coords((rows, columns), values, (300, 300), format="bcsr"), want)
    with pytest.raises(ValueError, match="coordinate 300 lies outside"):
        nd.from_coords((rows.at[77].set(300), columns), values, (300, 300))
    with pytest.raises(ValueError, match="-301"):
        nd.from_coords((rows.at[77].set(-301), columns), values, (300, 300))


@pytest.mark.parametrize("axis", [0, 1])
def test_joins_and_windows_are_linear_in_the_values(axis):
    dense = dense_values((6, 5), density=0.5)
    a = nd.BCSR.fromdense(dense, nse=40)
    function = lambda data: nd.concatenate([a.with_data(data)] * 2, axis)[1:5].todense()
    weights = dense_values(function(a.data).shape, density=1)
    (want,) = jax.vjp(lambda x: jnp.concatenate([x, x], axis)[1:5], dense)[1](weights)
    for pull in (jax.linear_transpose(function, a.data), jax.vjp(function, a.data)[1]):
        assert_same(a.with_data(*pull(weights)), want * (dense != 0))
