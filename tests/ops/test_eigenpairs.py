"""A few eigenpairs and singular triplets, and their derivatives, against the dense ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import dense_values, sparse_from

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
    assert counts[0] > counts[1] > counts[2]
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
