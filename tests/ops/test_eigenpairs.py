"""A few eigenpairs and singular triplets, and their derivatives, against the dense ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.csgraph
from helpers import dense_values, sparse_from
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd
from ndsparse.linalg import eigsh, ic0, lobpcg_standard, svds

pytestmark = pytest.mark.usefixtures("implicit_ranks", "x64")
CHOICES = {
    "LA": ({"which": "LA"}, lambda w: -w),
    "SA": ({"which": "SA"}, lambda w: w),
    "LM": ({}, lambda w: -abs(w)),
    "SM": ({"which": "SM"}, abs),
    "near": ({"sigma": 2.3}, lambda w: abs(w - 2.3)),
}


def hermitian(dtype, size=40):
    x = dense_values((size, size), dtype, 0.2) + np.diag(np.linspace(-3, 3, size))
    return x + x.conj().T


def measure(values, vectors):
    """It depends on both, but not on the vectors' signs."""
    weights = jnp.cos(jnp.arange(vectors.size)).reshape(vectors.shape)
    return (values * jnp.arange(1, len(values) + 1)).sum() + (weights * abs(vectors) ** 2).sum()


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_eigenpairs_and_their_gradients(name, dtype):
    (options, distance), x = CHOICES[name], hermitian(dtype)
    chosen = np.sort(np.argsort(distance(np.linalg.eigvalsh(x)))[:3])

    def dense(x):
        values, vectors = jnp.linalg.eigh(x)
        return measure(values[chosen], vectors[:, chosen])

    ours = lambda a: measure(*eigsh((a + a.conj().T) / 2, 3, **options))
    value, gradient = nd.value_and_grad(ours)(sparse_from(x))
    np.testing.assert_allclose(value, dense(x), 1e-9)
    np.testing.assert_allclose(gradient.todense(), jax.grad(dense)(x) * (x != 0), 1e-6, 1e-8)


def grid(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return nd.asarray(scipy.sparse.kronsum(line, line).astype("f"))


def test_repeated_eigenvalues_in_single_precision_under_jit():
    a = grid(20)
    want = np.linalg.eigvalsh(np.asarray(a.todense(), float))[:3]
    lowest = lambda t, **options: eigsh(t * a, 3, return_info=True, **options)
    counts = []
    for options in ({"which": "SA"}, {"which": "SA", "preconditioner": ic0(a)}, {"sigma": 0.0}):
        values, vectors, report = jax.jit(lambda t, options=options: lowest(t, **options))(
            np.float32(1)
        )
        np.testing.assert_allclose(values, want, 1e-3)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-4)
        assert report.converged.all() and values.dtype == np.float32
        counts.append(report.iterations)
    assert 20 > counts[1] > counts[2]
    slope = jax.grad(lambda t: lowest(t, which="SA")[0].sum())(np.float32(1))
    np.testing.assert_allclose(slope, want.sum(), 1e-3)


def test_a_failure_to_converge_raises_or_is_reported():
    a = grid(20)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        eigsh(a, 2, which="SA", maxiter=2)
    report = svds(a, 2, maxiter=2, return_info=True)[3]
    assert report.iterations == 2 and not report.converged.any() and (report.residuals > 0).all()


def test_second_derivatives_are_refused():
    top = lambda t: (
        eigsh(nd.asarray(hermitian(float, 9)) + t * nd.eye(9, k=0), 1, which="LA")[0][0] ** 2
    )
    with pytest.raises(ValueError, match="first derivatives only"):
        jax.grad(jax.grad(top))(1.0)


@pytest.mark.parametrize("shape", [(30, 12), (12, 30), (4, 3)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_singular_triplets_and_their_gradients(shape, dtype):
    x = dense_values(shape, dtype, 0.6)
    weights = np.sin(np.arange(x.size)).reshape(shape)
    loss = lambda u, s, vh: s[0] + (weights * ((u * s**2) @ vh)).sum().real

    def dense(x):
        u, s, vh = jnp.linalg.svd(x, full_matrices=False)
        return loss(u[:, 1::-1], s[1::-1], vh[1::-1])

    value, gradient = jax.jit(nd.value_and_grad(lambda a: loss(*svds(a, 2))))(sparse_from(x))
    np.testing.assert_allclose(value, dense(x), 1e-9)
    np.testing.assert_allclose(gradient.todense(), jax.grad(dense)(x) * (x != 0), 1e-6, 1e-7)


def test_singular_vectors_past_the_rank_are_orthonormal():
    u, s, vh = svds(nd.diags(np.array([3.0, 0, 0, 0, 0]), shape=(7, 5)), 3)
    np.testing.assert_allclose(s, [0, 0, 3], atol=1e-12)
    np.testing.assert_allclose([u.T @ u, vh @ vh.T], [np.eye(3)] * 2, atol=1e-12)


def test_lobpcg_takes_a_preconditioner_and_a_function_with_parameters():
    a, start = grid(20), np.random.default_rng(0).normal(size=(400, 1)).astype("f")
    values, _, plain = lobpcg_standard(-a, start, 500)
    again, _, quicker = lobpcg_standard(-a, start, 500, M=ic0(a))
    assert quicker < plain / 2 and np.isclose(values, again, 1e-3)
    slope = jax.grad(lambda t: lobpcg_standard(lambda x: -t * (a @ x), start, 500)[0][0])(
        np.float32(2)
    )
    np.testing.assert_allclose(slope, values[0], 1e-3)


SIZE = 120


def laplacian(parts, normed=False, spread=0):
    """Of a graph with so many components."""
    rng, graph = np.random.default_rng(parts), np.zeros((SIZE, SIZE))
    for nodes in np.array_split(np.arange(SIZE), parts):
        rows, columns = np.hstack([[nodes[:-1], nodes[1:]], rng.choice(nodes, (2, 3 * len(nodes)))])
        graph[rows, columns] = np.exp(spread * rng.normal(size=len(rows))) * (rows != columns)
    return scipy.sparse.csgraph.laplacian(np.maximum(graph, graph.T), normed=normed)


def with_penalty(size, *rows):
    line = 2 * np.eye(SIZE) - np.eye(SIZE, k=1) - np.eye(SIZE, k=-1)
    line[rows, rows] += size
    return line


def single(x):
    """Arrays of one capacity share their programs."""
    return nd.BCSR.fromdense(x.astype("f"), nse=2000)


HARD = {
    "connected": laplacian(1),
    "normalised": laplacian(1, normed=True),
    "three components": laplacian(3),
    "twelve components": laplacian(12, normed=True),
    "uneven weights": laplacian(2, spread=2),
    "isolated nodes": np.pad(laplacian(1)[:-2, :-2], (0, 2)),
    "first row penalised": with_penalty(1e6, 0),
    "rows penalised": with_penalty(1e8, 50, SIZE - 1),
    "clusters": np.diag(np.r_[1 + 1e-5 * np.arange(6), np.linspace(2, 3, SIZE - 12), [4] * 6]),
    "no entries": np.zeros((SIZE, SIZE)),
}


@pytest.mark.parametrize("which", ["SA", "LA", "SM", "svds"])
def test_hard_spectra_in_any_units(which):
    for (name, x), scale in itertools.product(HARD.items(), [1e-15, 1, 1e15]):
        a = single(x * scale)
        x = np.asarray(a.todense(), float) / scale
        exact, typical = np.linalg.eigvalsh(x), np.median(abs(x).sum(1))
        if which == "svds":
            u, values, vh = svds(a, 4)
            vectors, errors = vh.T, u * values / scale - x @ vh.T
        else:
            values, vectors = eigsh(a, 4, which=which)
            errors = vectors * values / scale - x @ vectors
        want = exact[:4] if which[0] == "S" else exact[-4:]
        np.testing.assert_allclose(values / scale, want, 1e-3, 1e-6 * typical + 1e-9, err_msg=name)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(4), atol=1e-5, err_msg=name)
        limits = 1e-3 * abs(want) + 1e-5 * (abs(x).sum(1, keepdims=True) + typical) + 1e-9
        assert (abs(errors) <= limits).all(), name


@pytest.mark.parametrize("traced", ["values", "indices", "shift"])
def test_a_singular_shift_under_jit(traced):
    x = laplacian(2)
    a, (exact, vectors) = nd.asarray(x.astype("f")), np.linalg.eigh(x)
    total = lambda a, sigma=0.0: eigsh(a, 3, sigma=sigma)[0].sum()
    if traced == "shift":
        value = jax.jit(lambda sigma: total(a, sigma))(np.float32(0))
    else:
        function = total if traced == "indices" else lambda v: total(a.with_data(v))
        value, slope = jax.jit(nd.value_and_grad(function))(a if traced == "indices" else a.data)
        slope = (slope if traced == "indices" else a.with_data(slope)).todense()
        np.testing.assert_allclose(slope, vectors[:, :3] @ vectors[:, :3].T * (x != 0), atol=1e-4)
    np.testing.assert_allclose(value, exact[:3].sum(), 1e-4)


@given(seed=st.integers(0, 1000), size=st.sampled_from([1e2, 1e4, 1e7]))
def test_a_large_column_hides_no_singular_value(seed, size):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(SIZE, SIZE)) * (rng.random((SIZE, SIZE)) < 0.05)
    x[:, rng.integers(SIZE)] = size * rng.random(SIZE)
    want = np.linalg.svd(x.astype("f").astype(float))[1][3::-1]
    np.testing.assert_allclose(svds(single(x), 4)[1], want, 1e-3)


def test_two_large_columns_of_unlike_size_hide_no_singular_value():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(SIZE, SIZE)) * (rng.random((SIZE, SIZE)) < 0.05)
        x[:, :2] = [1e12, 1e8] * rng.random((SIZE, 2))
        # At this range even a dense SVD in float64 blurs the small values.
        triangle = np.linalg.qr(x.astype("f").astype(float), "r")
        rest, whole = (scipy.linalg.svdvals(part)[1::-1] for part in (triangle[2:, 2:], triangle))
        np.testing.assert_allclose(svds(single(x), 4)[1], [*rest, *whole], 1e-5)


@pytest.mark.parametrize(("which", "size"), [("svds", 1e10), ("svds", 1e12), ("LA", 1e20)])
def test_a_trace_of_a_penalty_does_not_pass_for_a_value(which, size):
    """Whether a trace is left depends on the rounding, so this takes many starts."""
    a, rest = single(with_penalty(size, 50, SIZE - 1)), np.delete(np.arange(SIZE - 1), 50)
    want = [*np.linalg.eigvalsh(with_penalty(0)[np.ix_(rest, rest)])[-2:], size, size]
    solved = 0
    for v0 in np.random.default_rng(0).standard_normal((40, SIZE, 4), "f"):
        if which == "svds":
            _, values, _, report = svds(a, 4, v0=v0, return_info=True)
        else:
            values, _, report = eigsh(a, 4, which=which, v0=v0, return_info=True)
        if report.converged.all():
            np.testing.assert_allclose(values, want, 1e-3)
            solved += 1
    assert solved >= 36


def test_a_value_that_rounding_drowns_is_refused():
    x = with_penalty(0)
    x[50:52, 50:52] += 1e6 * np.array([[1, -1], [-1, 1]])
    with pytest.raises(np.linalg.LinAlgError, match="use float64"):
        eigsh(single(x), 4, which="SA")


def test_starting_vectors_of_other_eigenvalues_mislead_nothing():
    a, stale = single(np.diag(np.arange(SIZE) + 1.0)), np.eye(SIZE, dtype="f")[:, -5:-1]
    want = np.arange(SIZE - 3, SIZE + 1)
    np.testing.assert_allclose(eigsh(a, 4, which="LA", v0=stale)[0], want, 1e-4)
    np.testing.assert_allclose(lobpcg_standard(a, stale)[0], want[::-1], 1e-4)


def test_lobpcg_raises_under_jit_if_it_runs_out_of_steps():
    a, start = single(laplacian(1)), np.ones((SIZE, 4), "f")
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="did not converge"):
        jax.block_until_ready(jax.jit(lambda a: lobpcg_standard(a, start, 2))(a))
    assert not lobpcg_standard(a, start, 2, return_info=True)[3].converged.any()


def test_a_graph_with_hubs_and_more_components_than_vectors():
    rng, size = np.random.default_rng(0), 20_000
    ends = rng.integers(size, size=3 * size), (size * rng.random(3 * size) ** 3).astype(int)
    graph = scipy.sparse.csr_array((np.ones(3 * size, "f"), ends), (size, size))
    count, labels = scipy.sparse.csgraph.connected_components(graph)
    matrix = scipy.sparse.csgraph.laplacian(graph + graph.T)
    values, vectors = map(np.asarray, eigsh(nd.asarray(matrix), 8, which="SA", maxiter=300))
    assert count > 100 and abs(values).max() < 2e-5
    for vector in vectors.T:
        means = np.bincount(labels, vector) / np.bincount(labels)
        assert np.linalg.norm(vector - means[labels]) < 1e-2


def pencil(dtype, size=40):
    rough = dense_values((size, size), dtype, 0.1, seed=5)
    units = np.logspace(-1, 1, size).astype(dtype)
    mass = rough @ rough.conj().T / 20 + np.eye(size, dtype=dtype)
    return (units[:, None] * x * units for x in (hermitian(dtype, size), mass))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(float, {"which": "LA"}), (complex, {"which": "SA"}), (complex, {"sigma": 0.3})],
)
def test_a_mass_matrix_and_the_gradients_for_both(x64, dtype, options):
    x, m = pencil(dtype)
    x, m = (x + x.conj().T) / 2, (m + m.conj().T) / 2
    every = scipy.linalg.eigvalsh(x, m)
    distances = {"LA": -every, "SA": every}.get(options.get("which"), abs(every - 0.3))
    wanted = np.sort(np.argsort(distances)[:3])
    values, vectors, report = eigsh(
        sparse_from(x), 3, M=sparse_from(m), return_info=True, **options
    )
    np.testing.assert_allclose(values, every[wanted], 1e-9)
    np.testing.assert_allclose(vectors.conj().T @ m @ vectors, np.eye(3), atol=1e-10)
    residuals = np.linalg.norm(x @ vectors - m @ vectors * values[None], axis=0)
    np.testing.assert_allclose(report.residuals, residuals, atol=1e-11)
    assert residuals.max() < 1e-8

    def dense(x, m):
        inverse = jnp.linalg.inv(jnp.linalg.cholesky(m))
        values, vectors = jnp.linalg.eigh(inverse @ x @ inverse.conj().T)
        return measure(values[wanted], inverse.conj().T @ vectors[:, wanted])

    a, b = sparse_from(x), sparse_from(m)
    ours = nd.grad(lambda a, b: measure(*eigsh(a, 3, M=b, **options)), (0, 1))(a, b)
    for got, want, matrix in zip(ours, jax.grad(dense, (0, 1))(x, m), (x, m), strict=True):
        got = np.asarray(got.todense())
        np.testing.assert_allclose((got + got.conj().T) / 2, want * (matrix != 0), 1e-5, 1e-7)


def test_laplacian_eigenmaps_with_every_kind_of_mass():
    x = laplacian(2).astype("f")
    a, degrees = nd.asarray(x), x.diagonal()
    want = scipy.linalg.eigvalsh(x.astype(float), np.diag(degrees))[:4]
    for found in (
        jax.jit(lambda a, m: eigsh(a, 4, M=m, sigma=0.0))(a, nd.diags(degrees)),
        jax.jit(lambda d: eigsh(a, 4, M=nd.diags(d), which="SM"))(degrees),
        eigsh(a, 4, M=np.diag(degrees), which="SA", v0=np.ones(SIZE)),
        eigsh(a, 4, M=nd.diags(degrees), which="SA", preconditioner=ic0(a + nd.eye(SIZE))),
        eigsh(lambda v: a @ v, 4, M=lambda v: degrees[:, None] * v, which="SA", shape=a.shape),
    ):
        np.testing.assert_allclose(found[0], want, atol=2e-5)
    for mass in (
        nd.diags(degrees * (np.arange(SIZE) != 3)),
        nd.asarray(2 * np.diag(degrees) - 1.5 * x),
    ):
        with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
            eigsh(a, 4, M=mass, which="LA")
    with pytest.raises(ValueError, match="shape of A"):
        eigsh(a, 4, M=nd.eye(3))


@pytest.mark.parametrize("copies", [1, 3, 4, 5, 9])
@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3])
def test_a_narrow_block_hides_no_copy_of_an_eigenvalue(copies, spread):
    """At this size Lanczos finds the start, unless there are many copies."""
    spectrum = np.linspace(-1, 1, 900) ** 3 * 0.9 + 1
    spectrum[-copies:] = 3 + spread * np.arange(copies)
    spectrum[:12] = 2 + np.arange(12) / 20
    turn = scipy.sparse.kron(scipy.sparse.eye_array(450), [[0.6, 0.8], [-0.8, 0.6]]).tocsr()
    order = np.random.default_rng(copies).permutation(900)
    a = (turn @ scipy.sparse.diags_array(spectrum[order]) @ turn.T).toarray().astype("f")
    a = nd.BCSR.fromdense(a, nse=1800)
    want = np.sort(spectrum)[-10:]
    values, _, report = eigsh(a, 10, return_info=True)
    assert report.converged.all() and (copies > 3 or report.iterations <= 4)
    for got in (values, eigsh(a, 10, sigma=3.2)[0], svds(a, 10)[1]):
        np.testing.assert_allclose(got, want, 2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_large_spectra_that_break_lanczos_down(x64, dtype):
    columns = dense_values((600, 3), dtype, 0.05)
    low_rank, mixed = columns @ columns.conj().T, hermitian(dtype, 600)
    heavy = mixed + np.diag(1e9 * (np.arange(600) == 7)).astype(dtype)
    for x, which in [
        (low_rank, "LA"),
        (np.eye(600, dtype=dtype), "LA"),
        (mixed, "SA"),
        (heavy, "SA"),
    ]:
        every = np.linalg.eigvalsh(x.astype(complex))
        got = eigsh(nd.asarray(x), 5, which=which)[0]
        np.testing.assert_allclose(got, every[-5:] if which == "LA" else every[:5], 1e-4, 1e-3)


@pytest.mark.jax_facing
def test_each_device_finds_the_values_of_its_own_matrix():
    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    spectra = np.outer([1, 3], 0.9 ** np.arange(500)).astype("f")
    largest = lambda x: eigsh(nd.diags(x[0]), 2)[0][None]
    got = jax.jit(jax.shard_map(largest, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))(
        spectra
    )
    np.testing.assert_allclose(got, spectra[:, 1::-1], 1e-5)
