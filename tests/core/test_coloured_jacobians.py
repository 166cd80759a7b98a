"""Jacobians on a given pattern, against JAX's dense ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, sparse_from
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd

MODES = pytest.mark.parametrize("jacobian", [nd.jacfwd, nd.jacrev])


@MODES
@given(seed=st.integers(0, 1000), format=st.sampled_from(["bcoo", "bcsr"]))
def test_any_pattern(jacobian, seed, format):
    rng = np.random.default_rng(seed)
    weights = (rng.normal(size=(9, 7)) * (rng.random((9, 7)) < 0.25)).astype("f")
    function, x = lambda x: jnp.tanh(weights @ x), rng.normal(size=7).astype("f")
    pattern = nd.asarray(weights, format=format).compact(40)
    got = jacobian(function, pattern=pattern)(x)
    assert got.format == format and got.nse == 40
    assert_same(got, np.asarray(jax.jacfwd(function)(x)))


@MODES
def test_an_image_under_jit_with_other_arguments(jacobian, backend):
    def function(scale, image):
        return scale * jnp.diff(image, axis=0) ** 2, image.sum()

    image = np.random.default_rng(0).normal(size=(4, 3)).astype("f")
    want = np.asarray(jax.jacfwd(function, 1, has_aux=True)(2.0, image)[0])
    got, total = jax.jit(jacobian(function, 1, True, pattern=sparse_from(want != 0)))(2.0, image)
    assert_same(got, want)
    assert np.isclose(total, image.sum())


@MODES
def test_a_tridiagonal_jacobian_takes_three_products(jacobian):
    a = nd.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (500, 500)).fix_pattern()
    run = jacobian(lambda u: a @ u + u**3, pattern=a)
    program = str(jax.make_jaxpr(run)(jnp.ones(500)))
    assert "[3,500]" in program and "[500,500]" not in program
    assert nd.allclose(run(jnp.ones(500)), a + 3 * nd.eye(500))


def test_a_pattern_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="pattern's shape"):
        nd.jacfwd(jnp.sin, pattern=nd.eye(3))(jnp.ones(4))
    with pytest.raises(ValueError, match="concrete indices"):
        jax.jit(lambda a: nd.jacrev(jnp.sin, pattern=a)(jnp.ones(3)))(nd.eye(3))


@MODES
@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-15, 1.0, 1e15]))
def test_any_missing_derivative_is_noticed(jacobian, seed, scale):
    rng = np.random.default_rng(seed)
    held = (rng.random((9, 7)) < 0.25) | np.eye(9, 7, dtype=bool)
    weights = (scale * rng.uniform(0.5, 2, held.shape) * held).astype("f")
    held.flat[rng.choice(np.flatnonzero(held))] = False
    with pytest.raises(ValueError, match="derivative outside pattern"):
        jacobian(lambda x: weights @ x, pattern=nd.asarray(held).compact(40))(jnp.ones(7))


@MODES
def test_a_missing_corner_is_noticed_under_jit_and_vmap(jacobian):
    band = nd.diags([1.0, 1.0], [0, -1], (7, 7))
    of = lambda corner: jacobian(lambda u: u**2 + jnp.roll(u, 1).at[0].mul(corner), pattern=band)
    run = jax.jit(jax.vmap(lambda corner: of(corner)(jnp.ones(7)).data.sum()))
    assert run(jnp.zeros(2)).tolist() == [20, 20]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="outside pattern"):
        run(jnp.array([0, 0.1])).block_until_ready()
