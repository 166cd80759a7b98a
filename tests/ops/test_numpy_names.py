"""NumPy's and SciPy's compound functions, in every split, against NumPy on dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from, to_numpy

import ndsparse as nd

pytestmark = pytest.mark.usefixtures("implicit_ranks")
X = dense_values((3, 4, 4), density=0.6)
WEIGHTS = np.arange(1, 13, dtype="f").reshape(4, 3)
PICKS = np.random.default_rng(0).integers(-4, 4, (3, 2, 4))
SPLITS = [(0, 0, "bcoo"), (1, 0, "bcsr"), (0, 1, "bcsr"), (1, 1, "bcoo")]

# Each takes a sparse array or a dense one, since NumPy hands the former over.
ANY_FILL = {
    "vstack": lambda a: np.vstack([a[0], a[1, 2], a[2]], dtype="F"),
    "hstack": lambda a: np.hstack([a, a[:, :1]]),
    "hstack vectors": lambda a: np.hstack([a[0, 0], a[1, 1]]),
    "block": lambda a: np.block([[a, a[..., :1]], [a[:, :2, :3], a[:, 2:, 2:]]]),
    "atleast": lambda a: np.atleast_2d(a[0, 1], np.atleast_1d(a))[0],
    "delete": lambda a: np.delete(np.delete(a, [0, -1], 1), np.s_[::2], -1),
    "delete flat": lambda a: np.delete(a, 5),
    "diag": lambda a: np.diag(np.diag(a[1], -1), 2),
    "median": lambda a: np.median(a, 1),
    "median of two axes": lambda a: np.median(a, (2, 0), keepdims=True),
    "median of all": lambda a: np.median(a[:, 1:, 1:]),
    "average": lambda a: np.average(a, (0, 2)),
    "isin": lambda a: np.isin(a, np.array([0, 2, -3], "f"), invert=True),
    "argsort": lambda a: np.argsort(a, 1, stable=True),
    "take_along_axis": lambda a: np.take_along_axis(a, PICKS, 1),
    "take_along_axis broadcast": lambda a: np.take_along_axis(a, PICKS[:1, :, :1], 1),
    "searchsorted": lambda a: np.searchsorted(np.sort(a[1].ravel()), a, "right"),
    "meshgrid": lambda a: np.meshgrid(a[0, 0], a[1, 1, :2], a[2, 2, :3])[1],
    "ufunc dtype": lambda a: np.multiply(a.astype("int8"), 100, dtype="int32"),
    "linalg.trace": lambda a: np.linalg.trace(a, offset=1),
    "linalg.cross": lambda a: np.linalg.cross(a, a[::-1], axis=0),
}
ZERO_FILL = {
    "weighted average": lambda a: np.average(a, (2, 0), WEIGHTS),
    "average by itself": lambda a: np.average(a, None, abs(a), returned=True)[0],
    "cumprod": lambda a: np.cumprod(a, 1),
    "cumprod of batch": lambda a: np.cumprod(a, 0),
    "cumulative_prod": lambda a: np.cumulative_prod(a, axis=-1, include_initial=True),
    "inner": lambda a: np.inner(a, a[0]),
    "vdot": lambda a: np.vdot(1j * a, X[::-1].ravel()),
    "matrix_power": lambda a: np.linalg.matrix_power(a, 5),
    "identity power": lambda a: np.linalg.matrix_power(a, 0),
    "einsum": lambda a: np.einsum("bij->j", a, dtype="F", optimize="greedy"),
}
EXPRESSIONS = ANY_FILL | ZERO_FILL


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_like_numpy(name, split):
    function, a = EXPRESSIONS[name], sparse_from(X, *split)
    np.testing.assert_allclose(to_numpy(function(a)), function(X), 1e-5, 1e-6, strict=False)
    assert function(a).shape == np.shape(function(X))
    if name in ANY_FILL:
        np.testing.assert_allclose(to_numpy(function(a + 1)), function(X + 1), 1e-5, 1e-6)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_like_numpy_under_jit(name):
    got = jax.jit(EXPRESSIONS[name])(sparse_from(X, 1))
    np.testing.assert_allclose(to_numpy(got), EXPRESSIONS[name](X), 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["cumprod", "median"])
def test_gradients(name):
    x = X * np.linspace(1, 1.1, X.size, dtype="f").reshape(X.shape)
    got = nd.grad(lambda a: (getattr(nd, name)(a, 1).todense() ** 2).sum())(sparse_from(x))
    assert_same(got, jax.grad(lambda x: (getattr(jnp, name)(x, 1) ** 2).sum())(x) * (x != 0), 1e-4)


def test_a_median_with_nan_and_of_a_vast_axis():
    assert np.isnan(nd.median(nd.asarray([0, np.nan, 0, 0, 1])))
    assert nd.median(nd.eye(10**6, format="bcsr"), 1).count_stored() <= 10**6


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("shift", [0, 2])
def test_distinct_values(split, shift):
    x = X.copy()
    x[1, 2, 3] = np.nan
    a, x = sparse_from(x, *split) + shift, x + shift
    for function in (np.unique_all, np.unique_inverse, lambda x: np.unique(x, True, True, True)):
        for got, want in zip(function(a), function(x), strict=True):
            np.testing.assert_array_equal(to_numpy(got), want)
    np.testing.assert_array_equal(np.flatnonzero(sparse_from(X, *split)), np.flatnonzero(X))


def test_each_nan_is_a_value_of_its_own():
    got = nd.unique_all(nd.asarray([np.nan, 0, np.nan]))
    assert [x.tolist() for x in got[1:]] == [[1, 0, 2], [1, 0, 2], [1, 1, 1]]


def test_scipy_constructors():
    a, b = (scipy.sparse.random_array((n, n), density=0.5, dtype="f", rng=n) for n in (3, 4))
    assert_same(nd.kronsum(a, b), scipy.sparse.kronsum(a, b).toarray())
    got = nd.block([[a, None], [None, b]], format="csr")
    assert got.format == "bcsr" and nd.array_equal(got, nd.block_diag(a, b))
    assert_same(nd.identity(3, format="csr"), np.eye(3, dtype="f"))
    assert [nd.issparse(x) for x in (a, got, X, [1], 2)] == [True, True, False, False, False]
    with pytest.raises(ValueError, match="size is unknown"):
        nd.block([[a, None], [None, None]])


def test_a_sparse_vector_serves_as_a_vector_an_index_or_a_count():
    a, counts = nd.asarray(X[0]), nd.asarray([0, 2, 0, 1])
    assert_same(nd.diags(a.sum(1)), np.diag(X[0].sum(1)))
    assert_same(a[counts, 1:], X[0][[0, 2, 0, 1], 1:])
    assert_same(nd.repeat(a, counts, 0), np.repeat(X[0], [0, 2, 0, 1], 0))
    assert_same(nd.roll(a, counts[1:3], (0, 1)), np.roll(X[0], 2, 0))
    assert_same(nd.split(a, nd.asarray([0, 3]))[1], X[0][:3])
    assert_same(nd.from_coords((counts,), counts, (3,)), np.int32([0, 1, 2]))
    assert range(9)[nd.full((), 4)] == 4


def test_the_attributes_of_pydata():
    sparse = pytest.importorskip("sparse")
    for fill in (None, X.max()):
        ours, theirs = (cls.from_numpy(X, fill_value=fill) for cls in (nd.COO, sparse.COO))
        assert (ours.nnz, ours.density, ours.fill_value) == (
            theirs.nnz,
            theirs.density,
            theirs.fill_value,
        )
        np.testing.assert_array_equal(np.stack(ours.coords), theirs.coords)
        np.testing.assert_array_equal(ours.data, theirs.data)
    a = sparse_from(X, 1, 1)
    assert (a > 1).nnz == jax.jit(lambda a: (a > 1).nnz)(a) == (X > 1).sum()
    assert [nd.asarray(X[0]).asformat(x).format for x in ("gcxs", sparse.COO)] == ["bcsr", "bcoo"]
    assert isinstance(nd.tensordot(a, X[0], 1, return_type=sparse.COO), nd.BCOO)
    assert isinstance(nd.tensordot(a, a[0], 1, return_type=np.ndarray), jax.Array)
    assert_same(a.broadcast_to((2, *X.shape)).isnan(), np.zeros((2, *X.shape), bool))


def test_other_libraries_leave_products_to_us():
    matrix = scipy.sparse.csr_array(X[0])
    assert_same(matrix @ nd.asarray(X[1]), X[0] @ X[1])
    assert_same(scipy.sparse.coo_matrix(matrix) @ nd.asarray(X[1, 0]), X[0] @ X[1, 0])


def test_creation_takes_a_device_and_an_order():
    device = jax.devices("cpu")[1]
    a = nd.eye(2)
    for made in (
        nd.ones(2, device=device),
        nd.eye(2, device=device),
        nd.full_like(a, 2, order="F", device=device),
    ):
        assert made.indices.devices() == made.data.devices() == {device}


@pytest.mark.parametrize("prepare", [lambda a: a, lambda a: a.T, lambda a: a.fix_pattern()])
def test_assigning_data_changes_that_object_alone(prepare, cls):
    a = prepare(cls.fromdense(X[0]))
    before = to_numpy(a)
    others = (
        a.T.T,
        a.astype("f"),
        nd.asarray(a),
        a.sort_indices(),
        a.asformat(cls),
        a.reshape(a.shape),
    )
    view, (old, tree) = a.T, jax.tree.flatten(a)
    a.data = 2 * a.data
    assert_same([a, view, *others, tree.unflatten(old)], [2 * before, before.T, *[before] * 7])
    assert jax.tree.structure(a) == tree
    assert_same(a @ np.eye(4, dtype="f"), 2 * before, dense=True)
    for other in others:
        other.data = 0 * other.data
    assert_same([a, view], [2 * before, before.T])
    with pytest.raises(ValueError, match="takes values shaped like"):
        a.data = a.data[1:]


def test_the_submodules_of_the_old_package():
    from ndsparse.bcsr import BCSR, bcsr_fromdense
    from ndsparse.random import random_bcoo

    assert isinstance(bcsr_fromdense(X[0]), BCSR) and nd.random.random_bcoo is random_bcoo
    assert nd.transform.sparsify is nd.sparsify and nd.csr.csr_matvec is nd.csr_matvec
