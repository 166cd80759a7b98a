"""Attention in half precision, against dense attention in float32 on the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import sparse_from

import ndsparse as nd


def dense_attention(q, k, v, mask):
    scores = jnp.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])
    return jnp.einsum("hij,jhd->ihd", jax.nn.softmax(scores, where=mask), v)


@pytest.mark.parametrize(("dtype", "heads", "depth"), [(jnp.bfloat16, 4, 16), (np.float16, 3, 5)])
def test_values_and_gradients(dtype, heads, depth, backend):
    rng = np.random.default_rng(0)
    mask = rng.random((70, 900)) < 0.02
    mask[3], mask[5], mask[:, 7] = True, False, False
    pattern = sparse_from(mask, format="bcsr")
    *operands, g = (rng.normal(size=(n, heads, depth)).astype(dtype) for n in (70, 900, 900, 70))

    def run(function, dtype):
        out, pull = jax.vjp(function, *(x.astype(dtype) for x in operands))
        return out, *pull(g.astype(dtype))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(lambda: run(lambda *x: nd.attention(*x, pattern), dtype))()
    want = jax.jit(lambda: run(lambda *x: dense_attention(*x, mask), np.float32))()
    for ours, exact in zip(got, want, strict=True):
        assert ours.dtype == dtype
        error = np.abs(np.float32(ours) - exact).max() / np.abs(exact).max()
        assert error < 2 * float(jnp.finfo(dtype).eps)
