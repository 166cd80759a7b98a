"""Where fill values are merged, or come to be read, their gradient is the dense one or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ndsparse as nd

# The first element is full, so no cell of it reads its fill value.
BATCH = np.float32([[[1, 2], [3, -4]], [[0, -5], [0, 0]], [[-6, 0], [0, 7]]])
MODES = {"reverse": jax.grad, "forward": jax.jacfwd, "jit": lambda f: jax.jit(jax.grad(f))}
MERGES = {
    "ravel": lambda xp, a: a.ravel(),
    "max": lambda xp, a: a.max(0),
    "var": lambda xp, a: a.var(0),
    "reshape": lambda xp, a: xp.sin(a.reshape(1, 3, 2, 2)[:, 1:] * 2).reshape(4, 2),
    "transpose": lambda xp, a: a.transpose(1, 0, 2),
}


def weighted(result):
    flat = nd.todense(result).ravel()
    return flat @ np.cos(np.arange(flat.size, dtype="f"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MERGES)
def test_copies_of_one_scalar_merge(name, mode):
    loss = lambda xp, a: lambda b: weighted(MERGES[name](xp, xp.tanh(a / 8 + b)))
    found = MODES[mode](loss(nd, nd.asarray(BATCH, n_batch=1)))(0.5)
    assert_allclose(found, jax.grad(loss(jnp, BATCH))(0.5), 1e-4, 1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MERGES)
def test_fill_values_that_are_only_equal_do_not(name, mode):
    a = nd.asarray(BATCH, n_batch=1)
    loss = lambda b: weighted(MERGES[name](nd, jax.vmap(lambda x, b: x + b)(a, b)))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="derivatives may differ"):
        MODES[mode](loss)(jnp.zeros(3)).block_until_ready()


@pytest.mark.parametrize("join", [nd.concatenate, lambda parts: nd.stack(parts).reshape(4, 2)])
def test_cotangents_that_cancel_hide_nothing(join):
    a, signs = nd.asarray(BATCH[1]), np.float32([[1], [1], [-1], [-1]])
    loss = lambda b: (join([a + b[0], a + b[1]]).todense() * signs).sum()
    with pytest.raises(ValueError, match="derivatives may differ"):
        jax.grad(loss)(jnp.zeros(2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shift", [nd.add, lambda a, b: nd.elemwise(lambda v: v + b, a)])
def test_a_cell_dropped_from_a_full_array_reads_the_fill_values_derivative(shift, mode):
    loss = lambda b: nd.drop(shift(nd.asarray(BATCH[0]), b), np.arange(4) < 1).sum()
    assert MODES[mode](loss)(0.5) == 4
