"""Attention with a bias and dropout, against a dense softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import sparse_from

import ndsparse as nd

HEADS = 3


def problem(lead=(), of_keys=None, of_mask=None, queries=9, keys=7, density=0.5):
    rng = np.random.default_rng(0)
    of_keys, of_mask = (lead if x is None else x for x in (of_keys, of_mask))
    mask = rng.random((*of_mask, queries, keys)) < density
    mask[..., 2, :] = False
    shapes = (*lead, queries, HEADS, 4), (*of_keys, keys, HEADS, 4), (*of_keys, keys, HEADS, 5)
    return mask, *(rng.normal(size=shape).astype("f") for shape in shapes)


def dense(q, k, v, bias, mask, factors=1):
    scores = jnp.einsum("...qhd,...khd->...qkh", q, k, precision="highest") / 2 + bias
    allowed = jnp.broadcast_to(mask[..., None], scores.shape)
    weights = jax.nn.softmax(scores, -2, where=allowed) * factors
    return jnp.einsum("...qkh,...khd->...qhd", weights, v, precision="highest")


def assert_same_with_gradients(ours, theirs, *operands):
    def run(function):
        out, back = jax.vjp(function, *operands)
        return out, back(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    with jax.numpy_rank_promotion("allow"):
        want = jax.jit(run, static_argnums=0)(theirs)
    got = jax.jit(run, static_argnums=0)(ours)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=3e-5), got, want)


CASES = {
    "one": ({}, 0, (9, 7, HEADS)),
    "a matrix": ({}, 0, (9, 7)),
    "by key": ({}, 0, (1, 7, 1)),
    "a batch": ({"lead": (2,)}, 1, (2, 9, 7, HEADS)),
    "a shared bias": ({"lead": (2,)}, 1, (9, 7, HEADS)),
    "a batch of biases alone": ({}, 0, (2, 9, 7, 1)),
    "a sparse stack": ({"lead": (2,)}, 0, (2, 9, 7, HEADS)),
    "a sparse stack of one": ({"lead": (2,), "of_mask": (1,)}, 0, (2, 9, 7, HEADS)),
    "shared keys": ({"lead": (3,), "of_keys": (), "keys": 60, "density": 0.05}, 1, (9, 60, HEADS)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bias_and_its_gradient(case, backend):
    options, n_batch, shape = CASES[case]
    mask, q, k, v = problem(**options)
    a = sparse_from(mask.astype("f"), n_batch)
    bias = np.random.default_rng(1).normal(size=shape).astype("f")
    ours = lambda q, k, v, bias: nd.attention(q, k, v, a, bias=bias)
    theirs = lambda q, k, v, x: dense(q, k, v, x if x.ndim > 2 else x[..., None], mask)
    assert_same_with_gradients(ours, theirs, q, k, v, bias)


@pytest.mark.parametrize("format", ["bcoo", "bcsr"])
def test_sparse_biases_on_the_pattern_and_off_it(format, backend):
    mask, q, k, v = problem(queries=70, keys=50)
    a = sparse_from(mask.astype("f"), format=format)
    pattern, rng = nd.Pattern.of(a), np.random.default_rng(1)
    values = rng.normal(size=(a.nse, HEADS)).astype("f")
    ours = lambda q, values: nd.attention(q, k, v, pattern, bias=pattern.with_data(values))
    theirs = lambda q, values: dense(q, k, v, pattern.with_data(values).todense(), mask)
    assert_same_with_gradients(ours, theirs, q, values)
    curvature = lambda f: jax.jvp(jax.grad(lambda x: (f(q, x) ** 2).sum()), (values,), (values,))
    np.testing.assert_allclose(jax.jit(lambda: curvature(ours))(), curvature(theirs), atol=1e-4)

    other = (rng.normal(size=mask.shape) * (rng.random(mask.shape) < 0.3)).astype("f")
    got = nd.attention(q, k, v, a, bias=nd.asarray(other))
    np.testing.assert_allclose(got, dense(q, k, v, other[..., None], mask), atol=1e-5)


def test_minus_infinity_masks_and_absent_cells_are_never_read(backend):
    mask, q, k, v = problem()
    hidden = np.random.default_rng(1).random(mask.shape) < 0.4
    hidden[0] = True
    bias = np.where(mask, np.where(hidden, -np.inf, 0), np.nan).astype("f")
    a = sparse_from(mask.astype("f"))
    ours = lambda q, k, v: nd.attention(q, k, v, a, bias=bias)
    assert_same_with_gradients(ours, lambda *x: dense(*x, 0, mask & ~hidden), q, k, v)


@pytest.mark.parametrize("case", ["one", "a batch", "a sparse stack of one", "shared keys"])
def test_dropout_zeroes_some_weights_alike_in_both_passes(case, backend):
    options, n_batch, shape = CASES[case]
    mask, q, k, v = problem(**options)
    a, bias = sparse_from(mask.astype("f"), n_batch), np.ones(shape, "f")
    ours = lambda *x: nd.attention(*x[:3], a, bias=x[3], dropout=0.25, key=jax.random.key(3))
    # With unit vectors for values, the result is the weights.
    units = np.broadcast_to(np.eye(shape[-2], dtype="f")[:, None], (*v.shape[:-1], shape[-2]))
    keeps = np.asarray(ours(q, k, units, bias)).swapaxes(-1, -2) != 0
    allowed = np.broadcast_to(mask[..., None], keeps.shape)
    assert 0.6 < keeps[allowed].mean() < 0.9 and (keeps[..., 0] != keeps[..., 1]).any()
    assert keeps.ndim == 3 or (keeps[0] != keeps[1])[allowed[0] & allowed[1]].any()
    assert_same_with_gradients(ours, lambda *x: dense(*x, mask, keeps / 0.75), q, k, v, bias)


def test_half_precision_vmap_and_refusals():
    mask, q, k, v = problem()
    a, bias = nd.asarray(mask), np.linspace(-2, 2, mask.size, dtype="f").reshape(mask.shape)
    got = nd.attention(*(x.astype(jnp.bfloat16) for x in (q, k, v)), a, bias=bias)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(got.astype("f"), dense(q, k, v, bias[..., None], mask), atol=0.05)
    noisy = lambda key, rate=0.5: nd.attention(q, k, v, a, dropout=rate, key=key)
    keys = jax.random.split(jax.random.key(0), 3)
    np.testing.assert_allclose(jax.vmap(noisy)(keys), [noisy(x) for x in keys], atol=1e-6)
    assert not noisy(keys[0], 1).any()
    for options, message in [
        ({"dropout": 0.1}, "needs key="),
        ({"dropout": 1.5, "key": keys[0]}, "from 0 to 1"),
        ({"bias": np.ones((HEADS, 9, 7))}, "queries, keys, heads"),
        ({"bias": np.ones(7)}, "queries, keys, heads"),
        ({"bias": 1j * bias}, "real values"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            nd.attention(q, k, v, a, **options)
