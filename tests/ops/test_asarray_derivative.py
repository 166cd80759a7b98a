"""`asarray` is the identity, so its zeros have derivatives: dense ones, or an error."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values

import ndsparse as nd

X, W = dense_values((2, 3, 3), density=0.4), dense_values((3, 3), density=1, seed=1)
PRODUCTS = {
    "left": lambda xp, a, w: a @ w,
    "right": lambda xp, a, w: w @ a,
    "transposed": lambda xp, a, w: a.mT @ w,
    "flattened": lambda xp, a, w: a.mT.reshape(2, 9) @ w.ravel(),
    "vector": lambda xp, a, w: a @ w[0],
    "einsum": lambda xp, a, w: xp.einsum("bij,jk,i->bk", a, w, w[0]),
    "tensordot": lambda xp, a, w: xp.tensordot(a, w, 2),
    "dot": lambda xp, a, w: xp.dot(a, w),
    "addmm": lambda xp, a, w: nd.addmm(w[None], a, w, alpha=2),
    "todense": lambda xp, a, w: nd.todense(a) * w[None],
}
DERIVATIVES = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.grad(f, (0, 1))),
    "grad of jit": lambda f: jax.grad(jax.jit(f), (0, 1)),
    "hessian": jax.hessian,
}
SPLITS = [{}, {"n_batch": 1, "format": "bcsr"}, {"n_batch": 1, "nse": 9}, {"n_dense": 1}]


@pytest.mark.parametrize("name", PRODUCTS)
@hypothesis.settings(max_examples=4)
@hypothesis.given(st.sampled_from(list(DERIVATIVES)), st.sampled_from(SPLITS))
def test_products_have_the_dense_derivative(implicit_ranks, name, derivative, split):
    loss = lambda xp, a, w: jnp.sin(PRODUCTS[name](xp, a, w)).sum()
    derive = DERIVATIVES[derivative]
    got = derive(lambda x, w: loss(nd, nd.asarray(x, **split), w))(X, W)
    assert_same(got, derive(lambda x, w: loss(jnp, x, w))(X, W), dense=True)


def test_a_recurrent_network_of_spikes_learns_as_the_dense_one():
    spike = jax.custom_jvp(lambda v: (v > 0).astype(v.dtype))
    spike.defjvp(lambda v, t: (spike(*v), t[0] / (1 + abs(v[0])) ** 2))

    def slope(convert):
        step = lambda w, v, drive: (v / 2 + drive + convert(spike(v)) @ w, None)
        loss = lambda w: jax.lax.scan(lambda *a: step(w, *a), -W, X)[0].sum()
        return jax.jit(jax.grad(loss))(W)

    assert_same(slope(lambda s: nd.asarray(s, nse=9)), slope(lambda s: s), dense=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: a.sum(),
        lambda a: a.data.sum(),
        lambda a: ((2 * a) @ W).sum(),
        lambda a: (a @ a).sum(),
        lambda a: nd.matmul(a, W, reduce="max").sum(),
        jax.jit(lambda a: (a @ W).sum()),
    ],
)
@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd])
def test_other_uses_raise_and_fromdense_keeps_to_the_pattern(use, derive):
    with pytest.raises(Exception, match="fromdense"):
        jax.block_until_ready(derive(lambda x: use(nd.asarray(x)))(X[0]))
    on_pattern = nd.grad(use)(nd.asarray(X[0]))
    assert_same(derive(lambda x: use(nd.BCOO.fromdense(x)))(X[0]), on_pattern.todense(), dense=True)


def test_uses_that_are_not_differentiated_are_free():
    loss = lambda w, x: ((2 * nd.asarray(x)) @ w).sum()
    assert_same(jax.jit(jax.grad(loss))(W, X[0]), 2 * X[0].T @ np.ones((3, 3)), dense=True)
    counted = lambda x: x.sum() * nd.asarray(x).count_stored()
    assert_same(jax.grad(counted)(X[0]), np.full((3, 3), (X[0] != 0).sum(), "f"), dense=True)


def test_a_mixed_second_derivative_raises():
    slope = jax.grad(lambda w, x: (nd.asarray(x) @ w).sum())
    with pytest.raises(ValueError, match="fromdense"):
        jax.grad(lambda x: slope(W, x).sum())(X[0])
