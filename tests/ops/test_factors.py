"""Factors, plans, triangular solves and preconditioners, against NumPy and SuperLU."""

import gzip
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from helpers import assert_same, dense_values, sparse_from
from hypothesis import given
from hypothesis import strategies as st
from real_data import samples

import ndsparse as nd
from ndsparse.linalg import SolvePlan, factor, ic0, ilu0, solve, solve_triangular

pytestmark = pytest.mark.usefixtures("implicit_ranks")
FAILURES = (np.linalg.LinAlgError, ValueError, jax.errors.JaxRuntimeError)


def invertible(shape, dtype=np.float32, seed=0, roll=1):
    """Not symmetric; rolled, it needs pivoting."""
    dominant = dense_values(shape, dtype, 0.3, seed) + 40 * np.eye(shape[-1], dtype=dtype)
    return np.roll(dominant, roll, -1)


def grid(side, dtype=np.float32):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line), dtype=dtype)


def backward_error(matrix, x, b):
    x = np.asarray(x).astype(np.promote_types(x.dtype, "d"))
    return (
        abs(matrix @ x - b) / (abs(matrix) @ np.ones_like(b).real * abs(x).max() + abs(b))
    ).max()


def planned(a):
    return SolvePlan(a)(a)


@pytest.fixture
def superlu_calls(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *a, **k: calls.append(1) or splu(*a, **k)
    )
    return calls


@pytest.mark.parametrize("make", [factor, planned])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("transpose", [False, True])
def test_factors_solve_and_have_dense_gradients(make, dtype, transpose, backend):
    x, b = invertible((7, 7), dtype), dense_values((7, 2), dtype, 1)
    a = sparse_from(x, 0, 0, "bcsr" if transpose else "bcoo")
    ours = lambda a, b: make(a).solve(b, transpose=transpose)
    theirs = lambda x, b: jnp.linalg.solve(x.T if transpose else x, b)
    assert_same(ours(a, b), np.asarray(theirs(x, b)), dense=True)
    loss = lambda f: lambda *operands: (abs(f(*operands) + 1) ** 2).sum()
    for_a, for_b = nd.grad(loss(ours), (0, 1))(a, b)
    for_x, want = jax.grad(loss(theirs), (0, 1))(x, b)
    np.testing.assert_allclose(for_a.todense(), for_x * (x != 0), 1e-3, 1e-6)
    np.testing.assert_allclose(for_b, want, 1e-3, 1e-6)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((3, 5, 5), (5,)),
        ((2, 1, 5, 5), (3, 5, 2)),
        ((5, 5), (5, 0)),
        ((0, 0), (0,)),
        ((0, 2, 2), (2,)),
    ],
)
def test_factors_of_a_batch_broadcast(a_shape, b_shape):
    x, b = invertible(a_shape), dense_values(b_shape, density=1)
    assert_same(
        factor(sparse_from(x, len(a_shape) - 2)).solve(b), np.linalg.solve(x, b), dense=True
    )


def test_factors_are_a_pytree_that_needs_no_callback(superlu_calls):
    matrix, b = grid(6), np.ones((3, 36), "f")
    factors = pickle.loads(pickle.dumps(factor(nd.asarray(matrix))))

    def steps(factors, b):
        return jax.lax.scan(lambda u, _: (factors.solve(u), None), b, length=2)[0]

    run = jax.jit(jax.vmap(steps, (None, 0)))
    want = np.linalg.matrix_power(np.linalg.inv(matrix.toarray()), 2) @ b[0]
    np.testing.assert_allclose(run(factors, b)[2], want, 1e-4)
    slope = jax.jit(jax.grad(lambda b: run(factors, b).sum()))
    np.testing.assert_allclose(slope(b)[1], want, 1e-4)
    assert "callback" not in slope.lower(b).as_text() and len(superlu_calls) == 1


def test_vmap_over_the_factors_of_a_batch():
    x, b = invertible((3, 6, 6)), dense_values((3, 6), density=1)
    got = jax.vmap(lambda factors, b: factors.solve(b))(factor(sparse_from(x, 1)), b)
    assert_same(got, np.linalg.solve(x, b[..., None])[..., 0], dense=True)


def test_traced_values_are_factorised_on_the_device():
    a, b = nd.asarray(grid(5)), np.ones(25, "f")
    run = jax.jit(jax.grad(lambda t: factor(t * a).solve(b).sum()))
    np.testing.assert_allclose(run(2.0), -np.linalg.solve(a.todense(), b).sum() / 4, 1e-4)
    assert "callback" not in run.lower(2.0).as_text()
    with pytest.raises(ValueError, match="needs concrete indices"):
        jax.jit(factor)(a)


@given(seed=st.integers(0, 10**6), size=st.sampled_from([1, 2, 9, 30]), zeros=st.booleans())
def test_a_plan_covers_all_fill_in(seed, size, zeros):
    """The planned values hold stored zeros, which later values do not."""
    rng = np.random.default_rng(seed)
    strong = np.eye(size)[rng.permutation(size)] * 10 * size
    a = nd.BCSR.fromdense((strong + (rng.random((size, size)) < 2 / size)).astype("f"), nse=size**2)
    plan = SolvePlan(a.with_data(a.data * (a.data > 1)) if zeros else a)
    family = a.with_data(a.data * rng.uniform(1, 2, (3, a.nse)).astype("f"))
    b = rng.normal(size=(size, 1)).astype("f")
    factors = plan(family)
    unrefined = nd.linalg.Factors(factors._matrix, factors._values, factors._structure, "pivoted")
    np.testing.assert_allclose(
        unrefined.solve(b, check=False), np.linalg.solve(family.todense(), b), 1e-3, 1e-6
    )


@pytest.mark.parametrize(("side", "count"), [(5, 1100), (20, 3), (130, 1)])
def test_a_plan_at_the_sizes_of_each_kernel(side, count):
    matrix, rng = grid(side), np.random.default_rng(0)
    values = matrix.data * np.where(
        matrix.data > 0, rng.uniform(1, 2, (count, matrix.nnz)), 1
    ).astype("f")
    b, plan = rng.normal(size=(count, side**2, 1)).astype("f"), SolvePlan(nd.asarray(matrix))
    solve_one = lambda values, b: plan(values).solve(b, transpose=side == 20)
    for x in (jax.jit(solve_one)(values, b), jax.jit(jax.vmap(solve_one))(values, b)):
        for i in (0, count // 2, count - 1):
            own = scipy.sparse.csr_array((values[i], matrix.indices, matrix.indptr))
            assert backward_error(own, x[i], b[i]) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "count"),
    [("float32", 2203), ("float64", 301), ("complex64", 301), ("complex128", 301)],
)
def test_a_large_batch_with_long_rows_needs_no_refinement(dtype, count, x64):
    pattern = scipy.sparse.random_array((70, 70), density=0.08, rng=0) + scipy.sparse.eye_array(70)
    a = nd.asarray(pattern.tocsr())
    on_diagonal = np.asarray(a.indices) == np.repeat(np.arange(70), np.diff(a.indptr))
    values = dense_values((count, a.nse), np.dtype(dtype).type, 1) + 40 * on_diagonal
    family, b = a.with_data(values.astype(dtype)), dense_values((70, 1), np.dtype(dtype).type, 1)
    factors = SolvePlan(family)(family)
    unrefined = nd.linalg.Factors(factors._matrix, factors._values, factors._structure, "pivoted")
    residuals = np.asarray(family.todense()) @ np.asarray(unrefined.solve(b, check=False)) - b
    assert abs(residuals).max() < 30 * np.finfo(dtype).eps * abs(b).max()


def test_a_plan_from_a_pattern_takes_values_in_the_callers_order():
    plan = SolvePlan(nd.Pattern([[1, 0], [0, 1], [1, 0], [1, 1]], (2, 2)))
    assert plan(jnp.array([1.0, 4, 1, 2])).solve(jnp.array([4.0, 6])).tolist() == [2, 1]
    with pytest.raises(ValueError, match="make a new plan"):
        plan(nd.eye(2))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_poor_pivots_are_refined_or_refused(transform):
    plan, b = SolvePlan(nd.asarray([[4.0, 1], [1, 4]])), jnp.array([1.0, 2])
    run = transform(lambda values: plan(values).solve(b))
    values = np.float32([1e-5, 1.1, 1.3, 1e-5])
    np.testing.assert_allclose(run(values), np.linalg.solve(values.reshape(2, 2), b), 2e-6)
    for values in ([0, 1, 1, 0], [1, 2, 2, 4], [0.1, 0.3, 0.7, 2.1]):
        with pytest.raises(FAILURES, match="singular to working precision, or the pivots"):
            run(np.float32(values)).block_until_ready()
    assert np.isnan(run(np.float32([np.nan, 1, 1, 4]))).all()
    assert not np.isfinite(plan(np.float32([0, 1, 1, 0])).solve(b, check=False)).all()


def beam(size, dtype):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    return scipy.sparse.csr_array(line @ line).toarray().astype(dtype)


@pytest.mark.parametrize("make", [factor, planned])
@pytest.mark.parametrize(("dtype", "transpose"), [(np.float32, False), (np.complex64, True)])
def test_ill_conditioned_systems_are_refined_or_refused(make, dtype, transpose):
    rng, size = np.random.default_rng(0), 400
    run = jax.jit(lambda factors, b: factors.solve(b, transpose=transpose))
    for span, scale in [(10, 1), (40, 1e-15), (80, 1e15), (200, 1), (400, 1)]:
        x = beam(size, dtype) * rng.uniform(1, 2, (size, 1)).astype("f") * np.float32(scale)
        x[np.arange(0, size, span), np.arange(0, size, span)] *= 2  # supports
        x = x * dtype(1 + 1j) if transpose else x
        exact = (x.T if transpose else x).astype(complex)
        b = (exact @ rng.normal(size=size)).astype(complex).real.astype("f")
        want = np.linalg.solve(exact, b)
        try:
            got = np.asarray(run(make(nd.asarray(x)), b))
        except FAILURES as error:
            # A span of 80 is at the edge of single precision, and a GPU adds in another order.
            assert span > (80 if jax.default_backend() == "cpu" else 40), error
            assert "too ill-conditioned" in str(error)
        else:
            assert abs(got - want).max() < 2e-4 * abs(want).max()


@pytest.mark.parametrize("make", [factor, planned])
def test_a_small_residual_does_not_pass_for_a_small_error(make):
    x, want = beam(2000, np.float32), np.random.default_rng(0).integers(-5, 5, 2000).astype("f")
    factors = make(nd.asarray(x))
    assert abs(factors.solve(x @ want, check=False) - want).max() > 1
    try:
        np.testing.assert_allclose(factors.solve(x @ want), want, atol=1e-3)
    except np.linalg.LinAlgError as error:
        assert "too ill-conditioned" in str(error)


def test_more_entries_than_superlu_takes(monkeypatch):
    monkeypatch.setattr("ndsparse._kernels.solvers.superlu._MOST_ENTRIES", 30)
    with pytest.raises(ValueError, match=r"at most 30 entries.* has 33"):
        factor(nd.asarray(grid(3)))


def test_singular_matrices_are_refused():
    x = np.float32([[[1, 2], [3, 4]], [[1, 2], [2, 4]]])
    with pytest.raises(np.linalg.LinAlgError, match=r"batch index \(1,\) is singular"):
        factor(sparse_from(x, 1))
    assert np.isnan(factor(sparse_from(x, 1), check=False).solve(np.ones(2, "f"))[1]).all()
    with pytest.raises(np.linalg.LinAlgError, match="every matrix on this pattern"):
        SolvePlan(nd.asarray([[1.0, 0], [1, 0]]))
    with pytest.raises(np.linalg.LinAlgError, match="diagonal has a zero"):
        solve_triangular(nd.asarray([[1.0, 1], [1, 0]]), np.ones(2))


@pytest.mark.parametrize("extreme", [-(2**31), -1, 399, 400, 5000, 2**31 - 1])
def test_corrupt_factors_and_plans_stay_within_bounds(extreme):
    a, rng = nd.asarray(grid(20)), np.random.default_rng(0)
    spoil = lambda x: jnp.where(rng.random(x.shape) < 0.1, extreme, x) if x.dtype.kind == "i" else x
    with nd.unsealed():
        plan, factors = jax.tree.map(spoil, (SolvePlan(a), factor(a)))
    run = jax.jit(lambda p, f, v, b: (p(v).solve(b, check=False), f.solve(b, transpose=True)))
    # A GPU has other kernels for many matrices, and for many right-hand sides.
    for batch, b in [
        ((), jnp.ones(400)),
        ((300,), jnp.ones((400, 4))),
        ((), jnp.ones((400, 1024))),
    ]:
        results = run(plan, factors, jnp.broadcast_to(a.data, (*batch, a.nse)), b)
        assert [np.asarray(x).shape for x in results] == [batch + b.shape, b.shape]
    assert backward_error(grid(20), factor(a).solve(np.ones(400)), np.ones(400)) < 1e-6


def test_solve_factorises_once_for_its_derivatives(superlu_calls):
    a, b = sparse_from(invertible((5, 5))), np.ones(5, "f")
    jax.block_until_ready(jax.jit(nd.grad(lambda a, b: (solve(a, b) ** 2).sum(), (0, 1)))(a, b))
    assert len(superlu_calls) == 1
    jax.block_until_ready(jax.jit(nd.jacrev(solve))(a, b))
    assert len(superlu_calls) == 2


def test_solve_leaves_to_the_device_only_what_it_does_accurately(superlu_calls):
    a, b = nd.asarray(grid(4)), np.ones(16, "f")
    assert "callback" not in jax.jit(lambda b: solve(a, b)).lower(b).as_text()
    nearly_singular = a - np.float32(0.76393) * nd.eye(16)
    want = np.linalg.solve(np.asarray(nearly_singular.todense(), float), b)
    np.testing.assert_allclose(jax.jit(lambda b: solve(nearly_singular, b))(b), want, 1e-6)
    for shift, most_calls in [(0, 4), (0.76393, 50)]:
        family = a.with_data(a.data - np.linspace(0, shift, 20, dtype="f")[:, None] * (a.data > 0))
        want = np.linalg.solve(np.asarray(family.todense(), float), b)
        superlu_calls.clear()
        np.testing.assert_allclose(solve(family, b), want, 1e-5)
        total, slopes = jax.jit(jax.value_and_grad(lambda v: solve(a.with_data(v), b).sum()))(
            family.data
        )
        np.testing.assert_allclose(
            [total, -(slopes * family.data)[0].sum()], [want.sum(), want[0].sum()], 1e-4
        )
        assert len(superlu_calls) <= most_calls


@pytest.mark.jax_facing
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(kind):
    mesh = jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices("cpu"))
    x, b = invertible((4, 3, 3)), np.ones((4, 3, 1), "f")
    operands = jax.device_put((sparse_from(x, 1), b), jax.NamedSharding(mesh, jax.P("i")))
    compiled = jax.jit(solve).lower(*operands).compile()
    assert "all-gather" not in compiled.as_text()
    assert_same(compiled(*operands), np.linalg.solve(x, b), dense=True)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
def test_triangular_solves_and_their_gradients(lower, unit, transpose, backend):
    x, b = invertible((2, 6, 6), roll=0) / 20, dense_values((6, 3), density=1)
    ours = lambda a, b: solve_triangular(a, b, lower=lower, unit_diagonal=unit, transpose=transpose)
    theirs = jax.vmap(
        lambda x, b: jax.scipy.linalg.solve_triangular(x, b, int(transpose), lower, unit), (0, None)
    )
    a = sparse_from(x, 1, 0, "bcsr")
    assert_same(jax.jit(ours)(a, b), np.asarray(theirs(x, b)), dense=True)
    for_a, for_b = jax.jit(nd.grad(lambda *x: (ours(*x) ** 2).sum(), (0, 1)))(a, b)
    for_x, want = jax.grad(lambda *x: (theirs(*x) ** 2).sum(), (0, 1))(x, b)
    np.testing.assert_allclose(for_a.todense(), for_x * (x != 0), 1e-3, 1e-3)
    np.testing.assert_allclose(for_b, want, 1e-3, 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    ("size", "width"),
    [(3000, 1), (300, 3), (300, 7), (300, 13), (700, 33), (700, 70), (43, 1100), (1601, 1030)],
)
def test_large_triangular_solves(dtype, size, width, x64):
    matrix = scipy.sparse.random_array((size, size), density=min(60 / size, 1), dtype=dtype, rng=0)
    matrix = (matrix + 100 * scipy.sparse.eye_array(size, dtype=dtype)).tocsr()
    b = dense_values((size, width), np.dtype(dtype).type, 1)
    for lower, cut in [(True, scipy.sparse.tril), (False, scipy.sparse.triu)]:
        x = solve_triangular(nd.asarray(matrix), b, lower=lower)
        assert backward_error(cut(matrix), x, b) < 8 * np.finfo(dtype).eps


def ilu0_by_the_book(x):
    lu = x.astype(complex)
    for i in range(len(x)):
        for k in np.flatnonzero(x[i, :i]):
            lu[i, k] /= lu[k, k]
            lu[i, k + 1 :] -= lu[i, k] * lu[k, k + 1 :] * (x[i, k + 1 :] != 0)
    return (np.tril(lu, -1) + np.eye(len(x))) @ np.triu(lu)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_incomplete_factors(dtype, transform, backend):
    x, b = invertible((2, 9, 9), dtype, roll=0), dense_values((9, 1), dtype, 1)
    hermitian = np.tril(x[0], -1) + np.tril(x[0], -1).conj().T + 40 * np.eye(9, dtype=dtype)
    wanted = np.linalg.solve([*map(ilu0_by_the_book, [*x, hermitian])], b)
    close = lambda got, want: np.testing.assert_allclose(got, want, 1e-4, 1e-7)
    close(transform(lambda a: ilu0(a)(b))(sparse_from(x, 1)), wanted[:2])
    close(transform(lambda a: ilu0(a)(b))(sparse_from(x[0])), wanted[0])
    close(transform(lambda a: ic0(a)(b))(sparse_from(np.tril(hermitian))), wanted[2])
    back = transform(lambda a: ilu0(a).solve(b, transpose=True))(sparse_from(x[1]))
    close(back, np.linalg.solve(ilu0_by_the_book(x[1]).T, b))


def test_preconditioners_speed_up_krylov_solvers():
    a, b = nd.asarray(grid(20)), jnp.ones(400)
    error = lambda x: float(abs(a @ x - b).max())
    cg = jax.scipy.sparse.linalg.cg
    assert error(cg(a, b, M=ic0(a), maxiter=16)[0]) < 0.01 < 0.1 < error(cg(a, b, maxiter=16)[0])
    total = lambda t: cg(t * a, b, M=ic0(t * a))[0].sum()
    np.testing.assert_allclose(jax.jit(jax.grad(total))(1.0), -total(1.0), 1e-3)
    assert error(jax.scipy.sparse.linalg.bicgstab(a, b, M=ilu0(a), maxiter=16)[0]) < 0.01
    with pytest.raises(ValueError, match="no derivative for A"):
        jax.grad(lambda t: ilu0(t * a)(b).sum())(1.0)
    with pytest.raises(np.linalg.LinAlgError, match="not positive"):
        ic0(-a)
    with pytest.raises(np.linalg.LinAlgError, match="pivot that is zero"):
        ilu0(nd.asarray([[0.0, 1], [1, 0]]))


def test_scipy_solvers_take_our_arrays():
    x = invertible((12, 12), np.complex64, roll=0)
    a, b = sparse_from(x), np.ones(12, "F")
    np.testing.assert_allclose(scipy.sparse.linalg.lsqr(a, b)[0], np.linalg.solve(x, b), 1e-3, 1e-5)
    got = scipy.sparse.linalg.svds(a, 2, return_singular_vectors=False, rng=0)
    np.testing.assert_allclose(got, scipy.linalg.svdvals(x)[1::-1], 1e-4)


def read(path):
    if "triplet" not in path.name:
        return scipy.sparse.csr_array(scipy.io.mmread(path))
    with gzip.open(path) as file:
        rows, columns, values = np.loadtxt(file, unpack=True)
    return scipy.sparse.csr_array((values, (rows.astype(int), columns.astype(int))))


@pytest.mark.parametrize("path", samples("matrices/*.gz"))
@pytest.mark.parametrize("bits", [32, 64])
def test_backward_errors_on_real_matrices(path, bits, x64):
    matrix, rng = read(path), np.random.default_rng(0)
    if (size := matrix.shape[0]) != matrix.shape[1]:
        pytest.skip("not square")
    if (matrix.data == 1).all():  # A file that holds a pattern alone.
        matrix = scipy.sparse.diags_array(matrix.sum(1) + 1.0) - matrix
    dtype = np.dtype(f"c{bits // 4}" if matrix.dtype.kind == "c" else f"f{bits // 8}")
    matrix = scipy.sparse.csr_array(matrix, dtype=dtype)
    a, b = nd.asarray(matrix), matrix @ rng.normal(size=size).astype(dtype)
    theirs = backward_error(matrix, scipy.sparse.linalg.splu(matrix.tocsc()).solve(b), b)
    for x in (solve(a, b), factor(a).solve(b), planned(a).solve(b)):
        assert backward_error(matrix, x, b) < 4 * theirs + 16 * np.finfo(dtype).eps
