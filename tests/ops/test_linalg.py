"""Direct solves, eigenpairs, and sparse arrays as the operators of other libraries' solvers."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from
from real_data import solvable_matrices

import ndsparse as nd
from ndsparse._kernels.solvers import host_batch
from ndsparse.linalg import lobpcg_standard, solve, spsolve


def invertible(shape, dtype=np.float32, seed=0):
    """Not symmetric, and with zeros on the diagonal, so that pivoting matters."""
    dominant = dense_values(shape, dtype, 0.4, seed) + 30 * np.eye(shape[-1], dtype=dtype)
    return np.roll(dominant, 1, -1)


def path_laplacian(weights):
    degrees = np.pad(weights, (1, 0)) + np.pad(weights, (0, 1))
    return np.diag(degrees) - np.diag(weights, 1) - np.diag(weights, -1)


@pytest.mark.parametrize(
    ("n_batch", "n_dense", "format"),
    [(1, 0, "bcsr"), (0, 0, "bcoo"), (2, 0, "bcoo"), (0, 1, "bcsr")],
)
def test_solve_takes_any_layout(n_batch, n_dense, format):
    x, b = invertible((2, 4, 4)), dense_values((2, 4, 3), density=1)
    assert_same(
        solve(sparse_from(x, n_batch, n_dense, format), b), np.linalg.solve(x, b), dense=True
    )


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((4, 4), (4,)),
        ((2, 4, 4), (4,)),
        ((2, 1, 4, 4), (3, 4, 2)),
        ((4, 4), (4, 0)),
        ((0, 0), (0,)),
    ],
)
def test_solve_broadcasts_as_numpy(a_shape, b_shape):
    x, b = invertible(a_shape), dense_values(b_shape, density=1)
    assert_same(
        solve(sparse_from(x, x.ndim - 2, format="bcsr"), b), np.linalg.solve(x, b), dense=True
    )


@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [
        (np.float64, np.float64, 1e-14),
        (np.complex128, np.complex128, 1e-14),
        (np.int64, np.float64, 1e-14),
        (np.float16, np.float16, 1e-3),
    ],
)
def test_solve_keeps_the_precision(x64, dtype, result, tolerance):
    x, b = invertible((4, 4), dtype), dense_values((4,), dtype, 1)
    got = jax.jit(solve)(nd.BCSR.fromdense(x, index_dtype=np.int64), b)
    assert got.dtype == result
    assert_same(
        got,
        np.linalg.solve(x.astype(complex), b.astype(complex)),
        tolerance,
        dense=True,
        dtype=result,
    )


@pytest.mark.parametrize(("format", "dtype"), [("bcoo", np.float32), ("bcsr", np.complex64)])
def test_solve_has_the_gradients_of_the_dense_solve(format, dtype, implicit_ranks):
    x, b = invertible((2, 4, 4), dtype), dense_values((4, 2), dtype, 1)
    loss = lambda solver: lambda a, b: (abs(30 * solver(a, b) + 1) ** 2).sum()
    got = jax.jit(nd.grad(loss(solve), (0, 1)))(sparse_from(x, 1, format=format), b)
    for_a, for_b = jax.jit(jax.grad(loss(jnp.linalg.solve), (0, 1)))(x, b)
    assert_same(got, (for_a * (x != 0), for_b), 1e-3, dense=[1])


def test_solve_has_second_derivatives():
    a, b = nd.BCSR.fromdense(invertible((3, 3)) / 30), jnp.arange(3.0)
    hessian = lambda f: jax.jit(jax.hessian(lambda v: (f(a.with_data(v)) ** 2).sum()))(a.data)
    want = hessian(lambda m: jnp.linalg.solve(m.todense(), b))
    assert_same(hessian(lambda m: solve(m, b)), want, 1e-4, dense=True)


def test_one_factorisation_serves_all_right_hand_sides(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg,
        "splu",
        lambda m, *args, **options: calls.append(m) or splu(m, *args, **options),
    )
    x, b = invertible((2, 4, 4)), dense_values((5, 4), density=1)
    nested = jax.vmap(jax.vmap(solve, (0, None)), (None, 0))
    assert_same(
        nested(sparse_from(x, 1), b), np.linalg.solve(x, b[:, None, :, None])[..., 0], dense=True
    )
    assert sum(matrix.shape[0] for matrix in calls) == 2 * 4


def test_solve_under_shard_map_sums_the_gradient_of_a_shared_b():
    x, b = invertible((2, 4, 4)), dense_values((4,), density=1)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    sharded = jax.shard_map(solve, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
    a = jax.device_put(sparse_from(x, 1), jax.NamedSharding(mesh, jax.P("d")))
    got = jax.jit(jax.grad(lambda a, b: sharded(a, b).sum(), 1))(a, b)
    assert_same(got, np.linalg.inv(x).sum((0, 1)), dense=True)


SINGULAR = {
    "no entries": np.zeros((3, 3)),
    "by its pattern": [[1, 1, 1], [1, 0, 0], [1, 0, 0]],
    "zero pivot": [[1, 2, 0], [2, 4, 0], [0, 0, 1]],
    "pivot of rounding errors": np.arange(1, 10).reshape(3, 3) / 10,
    "floating graph": path_laplacian(np.random.default_rng(0).random(49)),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_matrix_is_reported(x64, name):
    a = nd.BCSR.fromdense(np.asarray(SINGULAR[name], float))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solve(a, np.ones(len(a)))


def test_a_singular_batch_element_is_reported_under_transformations():
    x, b = np.stack([np.eye(2), np.ones((2, 2))]), jnp.ones(2)
    a = nd.BCSR.fromdense(x, n_batch=1)
    with pytest.raises(np.linalg.LinAlgError, match=r"batch index \(1,\)"):
        solve(a, b)
    for transformed in (jax.vmap(solve, (0, None)), jax.grad(lambda a, b: solve(a, b).sum(), 1)):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="singular"):
            jax.jit(transformed)(a, b).block_until_ready()
    assert_same(solve(a, b, check=False), np.array([[1, 1], [np.nan, np.nan]]), dense=True)


@pytest.fixture(params=[1, 150, 10**6], ids=["singly", "in groups", "in one group"])
def grouping(request, monkeypatch):
    monkeypatch.setattr(host_batch, "_SLOTS_PER_GROUP", request.param)
    monkeypatch.setattr(host_batch.os, "cpu_count", lambda: 3)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_batch_on_the_host_has_the_values_and_gradients_of_numpy(x64, grouping, dtype):
    x = invertible((5, 1, 3, 6, 6), dtype) * np.logspace(-40, 40, 5)[:, None, None, None, None]
    b = dense_values((5, 2, 1, 6, 2), dtype, 1)
    a, want = sparse_from(x, 3, format="bcsr"), np.linalg.solve(x, b)
    got, pull_back = jax.vjp(lambda b: jax.jit(solve)(a, b), b)
    np.testing.assert_allclose(got, want, 1e-11)
    for_b = np.linalg.solve(x.mT, want).sum(2, keepdims=True)
    np.testing.assert_allclose(pull_back(got)[0], for_b, 1e-9)


@pytest.mark.parametrize("name", [*list(SINGULAR)[:4], "nan", "infinite side"])
def test_a_bad_system_spoils_no_other_of_its_batch(x64, grouping, name):
    x, b = invertible((30, 3, 3), float), np.ones((30, 3, 1))
    want, is_good = np.linalg.solve(x, b), np.arange(30) != 17
    if name == "infinite side":
        b[17] = np.inf
    else:
        x[17] = SINGULAR.get(name, np.nan)
    a = nd.BCSR.fromdense(x, n_batch=1)
    got = jax.jit(lambda a: solve(a, b, check=name not in SINGULAR))(a)
    np.testing.assert_allclose(got[is_good], want[is_good], 1e-12)
    if name in SINGULAR:
        with pytest.raises(np.linalg.LinAlgError, match=r"batch index \(17,\)"):
            solve(a, b)
    else:
        assert not np.isfinite(got[17]).any()


@pytest.mark.parametrize(
    ("buffer", "place", "value"), [(1, 0, 3), (1, 2, -1), (2, 0, 1), (2, 1, 3), (2, 3, 4)]
)
def test_corrupt_indices_never_join_the_matrices_of_a_batch(grouping, buffer, place, value):
    csr = [np.tile(x, (50, 1)) for x in (np.ones(3), np.arange(3), np.arange(4))]
    csr[buffer][30, place] = value
    with pytest.raises(ValueError, match=r"indices|indptr"):
        host_batch.HostBatch(csr, False).solve(csr, np.ones((50, 3, 1)), False, "label")


def test_factors_are_freed_by_the_thread_that_made_them(grouping, monkeypatch):
    """SciPy leaks them otherwise."""
    made, freed, splu = [], queue.SimpleQueue(), scipy.sparse.linalg.splu

    class Watched:
        def __init__(self, *args, **options):
            factors, self.maker = splu(*args, **options), threading.get_ident()
            self.solve, self.nnz, self.perm_c = factors.solve, factors.nnz, factors.perm_c
            made.append(self.maker)

        def __del__(self):
            freed.put(self.maker == threading.get_ident())

    monkeypatch.setattr(scipy.sparse.linalg, "splu", Watched)
    csr = [np.tile(x, (50, 1)) for x in (np.full(3, 2.0), np.arange(3), np.arange(4))]
    batch, b = host_batch.HostBatch(csr, True), np.ones((50, 3, 1))
    batch.solve(csr, b, False, "label")
    with ThreadPoolExecutor(1) as other:
        for label in ("label", "other"):
            assert (other.submit(batch.solve, csr, b, True, label).result().x == 0.5).all()
    del batch
    assert made and all(freed.get(timeout=60) for _ in made)


def test_bad_scaling_is_not_singularity(x64):
    x, rows, columns = (
        invertible((3, 3), float),
        np.array([1e30, 1, 1e-20]),
        np.array([1, 1e-25, 1]),
    )
    got = solve(nd.BCSR.fromdense(rows[:, None] * x * columns), rows)
    np.testing.assert_allclose(got, np.linalg.solve(x, np.ones(3)) / columns, rtol=1e-12)


def test_a_nan_entry_gives_nan():
    assert np.isnan(solve(nd.diags(np.array([1, np.nan])), np.ones(2))).all()


@pytest.mark.parametrize(
    ("a", "b_shape", "message"),
    [
        (lambda: nd.eye(3, 4), (3,), "square"),
        (lambda: nd.eye(3), (2, 3), r"b\[\.\.\., None\]"),
        (lambda: nd.eye(3) + 1, (3,), "fill value"),
    ],
)
def test_solve_refuses(a, b_shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(a(), np.ones(b_shape))


def test_spsolve_follows_the_order_of_its_buffers():
    # Row 0 is unsorted and repeats a column; the last slot is spare.
    rows, indices, indptr = np.array([0, 0, 0, 1]), np.array([1, 0, 1, 0, 0]), np.array([0, 3, 4])
    data, b = np.array([[1, 2, 3, 4, np.nan], [5, 1, 2, 3, np.nan]]), np.array([[1.0, 2], [3, 4]])

    def dense(data):
        matrix = jnp.zeros((2, 2, 2)).at[:, rows, indices[:4]].add(data[:, :4])
        return jnp.linalg.solve(matrix, b[..., None]).sum()

    sparse = jax.value_and_grad(lambda *buffers: spsolve(*buffers, b).sum())
    assert_same(
        jax.jit(sparse)(data, indices, indptr), jax.jit(jax.value_and_grad(dense))(data), dense=True
    )


@pytest.mark.parametrize("path", solvable_matrices())
def test_solve_on_published_matrices(x64, path):
    matrix = scipy.io.mmread(path, spmatrix=False)
    want = np.linspace(1, 2, matrix.shape[0])
    assert_same(
        solve(nd.BCSR.from_scipy_sparse(matrix), matrix @ want),
        want,
        1e-7,
        dense=True,
        dtype=matrix.dtype,
    )


@pytest.mark.parametrize(
    ("operator", "dtype", "n"),
    [
        (nd.BCSR.fromdense, np.complex64, 60),
        (lambda x: lambda block: sparse_from(x) @ block, np.float32, 60),
        (jnp.asarray, np.float32, 4),
    ],
)
def test_lobpcg_finds_the_largest_pairs(operator, dtype, n):
    x = dense_values((n, n), dtype, 0.2)
    x = x + x.conj().T
    start = np.random.default_rng(0).normal(size=(n, 3))
    values, vectors, count = jax.device_get(lobpcg_standard(operator(x), start))
    # The block and its spare vectors may span all of a small space from the start.
    assert (count > 0 or n == 4) and count < 100
    assert_same(values, np.linalg.eigvalsh(x)[:-4:-1], 1e-4, dense=True)
    assert_same(x @ vectors, vectors * values, 1e-3, dense=True)
    assert_same(vectors.conj().T @ vectors, np.eye(3), dense=True, dtype=dtype)


def test_lobpcg_survives_iterating_past_convergence():
    a = nd.diags(np.array([5.0, 5, -9, *[0] * 17]))
    values, _, count = lobpcg_standard(a, np.random.default_rng(0).normal(size=(20, 3)), 30, 0)
    assert_same(values, np.array([5, 5, 0]), dense=True, dtype=np.float32)
    assert count == 30


def test_lobpcg_does_not_stop_early_on_long_float32_vectors():
    diagonal = np.ones(500_000, np.float32)
    diagonal[7] = 1000
    values = lobpcg_standard(nd.diags(diagonal), np.ones((len(diagonal), 1), np.float32))[0]
    assert_same(values, np.array([1000]), 1e-2, dense=True, dtype=np.float32)


def test_lobpcg_refuses_mismatched_shapes():
    with pytest.raises(ValueError, match=r"needs A of shape \(4, 4\)"):
        lobpcg_standard(nd.eye(3), np.ones((4, 1)))
    with pytest.raises(ValueError, match="0 < k <= n"):
        lobpcg_standard(nd.eye(3), np.ones(3))
    with pytest.raises(ValueError, match="must keep the dtype"):
        lobpcg_standard(lambda block: block[:2], np.ones((3, 1)))


def lineax_cg(a, b):
    lineax = pytest.importorskip("lineax")
    tag = lineax.positive_semidefinite_tag
    operator = lineax.FunctionLinearOperator(lambda x: a @ x, jax.eval_shape(lambda: b), tag)
    return lineax.linear_solve(operator, b, lineax.CG(1e-6, 1e-6)).value


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres", "lineax"])
def test_krylov_solvers_take_a_sparse_operator(method):
    x, b = path_laplacian(np.arange(1.0, 6)) + 3 * np.eye(6), jnp.arange(6.0)
    from_jax = lambda a, b: getattr(jax.scipy.sparse.linalg, method)(a, b, tol=1e-6)[0]
    solver = lineax_cg if method == "lineax" else from_jax
    got = jax.jit(nd.value_and_grad(lambda a: solver(a, b)[0]))(sparse_from(x, format="bcsr"))
    inverse = np.linalg.inv(x)
    assert_same(got, (inverse[0] @ b, -np.outer(inverse[0], inverse @ b) * (x != 0)), 1e-4)
