"""Convolution and pooling, against lax on the dense array."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, sparse_from
from jax import lax

import ndsparse
from ndsparse import BCOO, BCSR, ConvPlan, conv, pool
from ndsparse._kernels.layers.convolution import convolve


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def image(*shape, density=0.3):
    return normal(*shape) * (np.random.default_rng(0).random((*shape[:-1], 1)) < density)


def sites(dense, cls=BCOO, n_batch=1):
    return sparse_from(dense, n_batch, 1, cls.format)


def dense_conv(x, kernel, strides=1, padding="SAME", dilation=1, input_dilation=1):
    rank = kernel.ndim - 2
    each, axes = lambda value: tuple(np.broadcast_to(value, rank).tolist()), "XYZ"[:rank]
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(
        x, kernel, each(strides), padding, each(input_dilation), each(dilation), numbers
    )


assert_close = functools.partial(assert_same, tolerance=2e-4)


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 2))
    each = lambda values: tuple(draw(values) for _ in range(rank))
    return each(st.integers(1, 4)), {
        "strides": each(st.integers(1, 4)),
        "padding": each(st.tuples(st.integers(-1, 3), st.integers(0, 3))),
        "dilation": each(st.integers(1, 3)),
        "input_dilation": each(st.integers(1, 2)),
    }


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 4)
@hypothesis.given(geometries())
def test_any_geometry(geometry):
    window, options = geometry
    dense, kernel = image(2, *(12, 11)[: len(window)], 2), normal(*window, 2, 3)

    @jax.jit
    def both(x):
        y = conv(x, kernel, **options)
        stored = y.with_data(jnp.ones_like(y.data)).todense() > 0
        reached = dense_conv(np.abs(dense), np.abs(kernel), **options) > 0
        return (y.todense(), stored), (dense_conv(dense, kernel, **options), reached)

    assert_close(*both(sites(dense)), dense=True)


@pytest.mark.parametrize(
    ("cls", "shape", "n_batch", "kernel_shape", "options"),
    [
        (BCOO, (2, 12, 12, 12), 1, (3, 3, 3, 32, 32), {"submanifold": True}),
        (BCSR, (2, 9, 8), 1, (2, 3, 37, 45), {"submanifold": True, "dilation": (1, 2)}),
        (BCOO, (2, 9, 8), 0, (3, 3, 1, 5), {"strides": 2, "padding": "VALID"}),
    ],
)
def test_values_and_gradients(cls, shape, n_batch, kernel_shape, options, backend):
    dense, kernel = image(*shape, kernel_shape[-2]), normal(*kernel_shape) / 8
    x = sites(dense, cls, n_batch)
    geometry = {key: value for key, value in options.items() if key != "submanifold"}
    mask = dense.any(-1, keepdims=True) if "submanifold" in options else True

    def run(function, x):
        y, pull = jax.vjp(lambda data, k: function(x.with_data(data), k), x.data, kernel)
        return y, pull(normal(*y.shape))

    def ours(x, kernel):
        y = conv(x, kernel, **options)
        assert type(y) is cls
        return y.todense()

    oracle = lambda x, kernel: dense_conv(x.todense(), kernel, **geometry) * mask
    assert_close(*(jax.jit(functools.partial(run, f))(x) for f in (ours, oracle)), dense=True)


def test_second_derivatives_of_convolution_and_pooling():
    x, kernel = sites(image(2, 8, 2, density=0.6)), normal(3, 2, 2)
    ours = lambda x, k: pool(conv(x, k), (1, 2, 1)).todense()
    oracle = lambda x, k: dense_conv(x.todense(), k).reshape(2, 4, 2, 2).max(2)

    def run(function, args):
        loss = lambda args: jnp.sin(function(x.with_data(args[0]), args[1])).sum()
        along = jax.tree.map(lambda z: normal(*z.shape), args)
        slope = lambda args: sum(map(jnp.vdot, jax.grad(loss)(args), along))
        return jax.jvp(jax.grad(loss), (args,), (along,)), jax.grad(slope)(args)

    assert_close(
        *(jax.jit(functools.partial(run, f))((x.data, kernel)) for f in (ours, oracle)), dense=True
    )


def test_a_plan_serves_many_layers_and_a_shared_pattern():
    dense, kernel = image(1, 6, 6, 2), normal(3, 3, 2, 2)
    x = sites(dense[0], n_batch=0)
    plan = ConvPlan(x, (3, 3), submanifold=True)
    both = x.with_data(np.stack([x.data, 2 * x.data]))
    y = jax.jit(lambda plan, x: plan(plan(x, kernel), kernel))(plan, both)
    layer = lambda z: dense_conv(z, kernel) * (dense != 0)
    assert y.indices.shape[0] == 1
    assert_close(y.todense(), layer(layer(np.concatenate([dense, 2 * dense]))), dense=True)


def test_a_plan_can_be_mapped_with_its_array():
    dense, kernel = image(2, 6, 2), normal(3, 2, 2)
    layer = jax.vmap(lambda plan, x: plan(x, kernel).todense())
    y = jax.jit(lambda x: layer(ConvPlan(x, (3,)), x))(sites(dense))
    assert_close(y, dense_conv(dense, kernel), dense=True)


def test_a_plan_refuses_another_pattern():
    x, other = (BCOO((np.ones((2, 1)), [[0], [last]]), shape=(4, 1)) for last in (1, 3))
    plan, kernel = ConvPlan(x, (3,)), np.ones((3, 1, 1))
    with pytest.raises(ValueError, match="not where this plan expects"):
        plan(other, kernel)
    with pytest.raises(Exception, match="not where this plan expects"):
        jax.jit(lambda x: plan(x, kernel))(other).block_until_ready()
    with pytest.raises(ValueError, match="this plan is for shape"):
        plan(other.compact(5), kernel)


def test_capacity_is_exact_or_checked():
    x, kernel = BCOO((np.ones((2, 1)), [[2], [3]]), shape=(9, 1)), np.ones((3, 1, 1))
    assert conv(x, kernel).nse == 4
    with pytest.raises(ValueError, match="needs 4 entries, but nse=3"):
        conv(x, kernel, nse=3)
    with pytest.raises(Exception, match="needs 4 entries, but nse=3"):
        jax.jit(lambda x: conv(x, kernel, nse=3).data)(x).block_until_ready()


def test_absent_neighbours_absorb_nan_on_a_huge_grid(backend):
    far = 2**30
    x = BCOO(
        (np.array([[1.0], [2], [4]]), [[0, far], [far, 5], [far, 6]]), shape=(far + 1,) * 2 + (1,)
    )
    kernel = np.array([[np.nan] * 3, [10, 1, 100], [np.inf] * 3])[..., None, None]
    assert conv(x, kernel, submanifold=True).data[:, 0].tolist() == [1, 402, 24]


def test_sparse_channels_integers_and_no_entries():
    x = sparse_from(np.array([[1, 0], [0, 2], [0, 0], [0, 0]], np.int8))
    kernel = np.arange(4, dtype=np.int8).reshape(2, 2, 1)
    y = jax.jit(lambda x: conv(x, kernel, padding="VALID").todense())(x)
    assert (y.dtype, y.tolist()) == (np.int8, [[6], [2], [0]])
    empty = sparse_from(np.zeros((4, 2), np.float32), n_dense=1, spare=0)
    assert not jax.jit(lambda x: pool(conv(x, normal(3, 2, 1)), (2, 1)).todense())(empty).any()


def test_corrupt_tables_are_skipped():
    x, weights = normal(5, 3), normal(2, 3, 4)
    sources = np.array([[-1, 2**31 - 1, 4], [5, -(2**31), 0]], np.int32)
    y, pull = jax.vjp(lambda w: convolve(x, w, sources, np.zeros((2, 5), np.int32)), weights)
    assert_close(
        y, np.stack([np.zeros(4), np.zeros(4), x[4] @ weights[0] + x[0] @ weights[1]]), dense=True
    )
    assert_close(pull(jnp.ones_like(y))[0][..., 0], x[[4, 0]], dense=True)


@pytest.mark.parametrize(
    ("cls", "reduce", "window", "strides", "padding", "stored_only"),
    [
        (BCSR, "max", (1, 2, 2, 1), None, "SAME", False),
        (BCOO, "min", (1, 3, 2, 1), (1, 2, 1, 1), "SAME", False),
        (BCOO, "mean", (1, 3, 3, 1), (1, 2, 2, 1), "SAME", False),
        (BCOO, "sum", (2, 1, 2, 3), None, "VALID", False),
        (BCSR, "mean", (1, 2, 3, 1), None, "VALID", True),
        (BCOO, "max", (1, 2, 2, 1), None, "VALID", True),
    ],
)
def test_pooling(cls, reduce, window, strides, padding, stored_only):
    dense = image(2, 7, 9, 3, density=0.7)
    operations = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min)}
    start, operation = operations.get(reduce, (0.0, lax.add))

    @jax.jit
    def both(x):
        slide = lambda z, *op: lax.reduce_window(z, *op, window, strides or window, padding)
        counts = slide((dense != 0).astype(np.float32), 0.0, lax.add)
        expected = slide(np.where(stored_only & (dense == 0), start, dense), start, operation)
        if reduce == "mean":
            expected /= jnp.maximum(counts, 1) if stored_only else np.prod(window)
        y = pool(x, window, reduce, strides=strides, padding=padding, stored_only=stored_only)
        return y.todense(), jnp.where(counts > 0, expected, 0)

    assert_close(*both(sites(dense, cls)), dense=True)


def test_pooling_counts_booleans():
    x = sparse_from(np.array([True, True, False, True]))
    assert jax.jit(lambda x: pool(x, (2,), "sum").todense())(x).tolist() == [2, 1]


def test_bad_arguments():
    x, kernel = sites(image(2, 8, 2)), normal(3, 2, 2)
    for options, message in [
        ({"strides": 2, "submanifold": True}, "keeps the pattern"),
        ({"strides": 0}, "strides must be a positive integer"),
        ({"padding": "FULL"}, "unknown padding"),
        ({"padding": [1, 1]}, "padding must be"),
        ({"input_dilation": 2}, "ambiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            conv(x, kernel, **options)
    with pytest.raises(ValueError, match="over 2 channels"):
        conv(x, normal(3, 5, 2))
    with pytest.raises(ValueError, match="fill value of zero"):
        conv(x.with_fill(1), kernel)
    with pytest.raises(ValueError, match="one size for each axis"):
        ndsparse.pool(x, (2,))
