"""Convolution onto given sites, transposed and in groups, against lax on the dense array."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, sparse_from
from jax import lax

from ndsparse import BCOO, ConvPlan, asarray, attention, conv, conv_transpose, eye, pack, pool

NUMBERS = ("NHWC", "HWIO", "NHWC")
assert_close = functools.partial(assert_same, tolerance=2e-4)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def image(*shape):
    return normal(*shape) * (np.random.default_rng(shape).random((*shape[:-1], 1)) < 0.4)


def sites(dense, n_batch=1, format="bcoo"):
    return sparse_from(dense, n_batch, 1, format)


def dense_conv(x, kernel, stride=1, **options):
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=NUMBERS, **options
    )


def with_gradients(function, x, kernel):
    @jax.jit
    def run(x, kernel):
        y, pull = jax.vjp(lambda data, k: function(x.with_data(data), k), x.data, kernel)
        return y, pull(normal(*y.shape))

    return run(x, kernel)


@pytest.mark.parametrize(
    ("x_layout", "pattern_layout", "pattern_batch"),
    [((1, "bcoo"), (1, "bcsr"), 2), ((0, "bcoo"), (1, "bcoo"), 1), ((1, "bcsr"), (0, "bcoo"), 2)],
)
def test_onto_given_sites(x_layout, pattern_layout, pattern_batch):
    x, kernel = sites(image(2, 7, 6, 2), *x_layout), normal(3, 2, 2, 3)
    wanted = image(pattern_batch, 4, 3, 5)
    pattern = sites(wanted, *pattern_layout)

    def ours(x, kernel):
        y = conv(x, kernel, 2, pattern=pattern)
        assert y.indices is pattern.indices and y.format == pattern.format
        return y.todense()

    oracle = lambda x, kernel: dense_conv(x.todense(), kernel, 2) * wanted.any(-1, keepdims=True)
    assert_close(*(with_gradients(f, x, kernel) for f in (ours, oracle)), dense=True)


def test_given_sites_may_be_a_mask_a_pattern_shared_or_mapped():
    dense, kernel, wanted = image(2, 5, 6, 2), normal(3, 3, 2, 2), image(2, 5, 6, 1)
    full = dense_conv(dense, kernel)

    @jax.jit
    def run(x, mask, shared):
        assert conv(x, kernel, pattern=mask).indices is mask.indices
        mapped = jax.vmap(lambda x, mask: conv(x, kernel, pattern=mask))(x, mask)
        one_image = conv(
            shared.with_data(jnp.ones((shared.nse, 2)))[None], kernel, pattern=mask.pattern
        )
        return mapped, conv(x, kernel, pattern=shared), one_image

    one_image = dense_conv(np.repeat(np.float32(wanted[:1] != 0), 2, -1), kernel)
    assert_close(
        run(sites(dense), sparse_from(wanted[..., 0], 1), sites(wanted[0], 0)),
        (full * (wanted != 0), full * (wanted[:1] != 0), one_image * (wanted != 0)),
    )


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 3)
@hypothesis.given(
    window=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    strides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    dilation=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    padding=st.sampled_from(["SAME", "VALID", ((2, 3), (4, 2))]),
    flip=st.booleans(),
)
def test_transposed_in_any_geometry(window, strides, dilation, padding, flip):
    dense, kernel = image(2, 5, 4, 2), normal(*window, *((3, 2) if flip else (2, 3)))
    options = {"dilation": dilation, "transpose_kernel": flip}
    y = jax.jit(lambda x: conv_transpose(x, kernel, strides, padding, **options))(sites(dense))
    assert_close(y, lax.conv_transpose(dense, kernel, strides, padding, dilation, NUMBERS, flip))


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_onto_the_way_down_is_its_gradient_at_odd_sizes_too(groups):
    fine, kernel = sites(image(2, 7, 6, 4)), normal(2, 2, 4 // groups, 6)

    @jax.jit
    def both(fine):
        down = lambda data: conv(fine.with_data(data), kernel, 2, feature_group_count=groups)
        coarse = down(fine.data)
        (back,) = jax.vjp(lambda data: down(data).data, fine.data)[1](coarse.data)
        options = {"transpose_kernel": True, "feature_group_count": groups}
        return conv_transpose(coarse, kernel, 2, pattern=fine, **options), fine.with_data(back)

    assert_close(*both(fine))


def test_a_transposed_plan_is_an_argument_and_has_gradients():
    coarse, wanted, kernel = sites(image(2, 3, 4, 2)), image(2, 6, 8, 1), normal(3, 3, 2, 3)
    plan = ConvPlan(coarse, (3, 3), 2, pattern=sites(wanted), transpose=True)
    ours = lambda x, k: jax.jit(lambda plan: plan(x, k).todense())(plan)
    oracle = lambda x, k: lax.conv_transpose(x.todense(), k, (2, 2), "SAME") * (wanted != 0)
    assert_close(*(with_gradients(f, coarse, kernel) for f in (ours, oracle)), dense=True)


@pytest.mark.parametrize(
    ("channels", "out_channels", "groups"), [(6, 6, 6), (3, 6, 3), (4, 6, 2), (10, 6, 2)]
)
def test_groups(channels, out_channels, groups):
    x, kernel = sites(image(2, 6, 5, channels)), normal(3, 2, channels // groups, out_channels)
    ours = lambda x, k: conv(x, k, feature_group_count=groups).todense()
    oracle = lambda x, k: dense_conv(x.todense(), k, feature_group_count=groups)
    assert_close(*(with_gradients(f, x, kernel) for f in (ours, oracle)), dense=True)


def test_second_derivatives_of_depthwise_kernels_under_vmap():
    x, kernels = sites(image(1, 4, 3, 2)), normal(2, 2, 2, 1, 2)
    ours = lambda x, k: conv(x, k, feature_group_count=2).todense()
    oracle = lambda x, k: dense_conv(x.todense(), k, feature_group_count=2)

    def run(function, kernel):
        loss = lambda args: jnp.sin(function(x.with_data(args[0]), args[1])).sum()
        slope = lambda args: sum(jnp.sum(g**2) for g in jax.grad(loss)(args))
        return jax.grad(slope)((x.data, kernel))

    assert_close(
        *(jax.jit(jax.vmap(functools.partial(run, f)))(kernels) for f in (ours, oracle)), dense=True
    )


def test_half_precision_under_strict_promotion_and_debug_nans():
    dense = image(2, 6, 6, 4).astype(jnp.bfloat16)
    kernels = [normal(2, 2, width, 4).astype(jnp.bfloat16) for width in (4, 1)]

    def loss(kernels, x):
        coarse = conv(x, kernels[0], 2, precision="high")
        y = conv_transpose(coarse, kernels[1], 2, pattern=x, feature_group_count=4)
        return sum(pool(y, (1, 2, 2, 1), reduce).data.sum() for reduce in ("max", "mean"))

    x = BCOO.fromdense(dense, n_batch=1, n_dense=1)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        gradients = jax.jit(jax.grad(loss))(kernels, x)
    assert all(g.dtype == jnp.bfloat16 and g.any() for g in gradients)


def test_bad_arguments():
    x, kernel = sites(image(2, 6, 6, 4)), normal(3, 3, 2, 3)
    for function, options, message in [
        (conv, {"pattern": x, "strides": 2}, r"gives \(2, 3, 3\)"),
        (conv, {"pattern": sites(image(3, 6, 6, 1))}, r"gives \(2, 6, 6\)"),
        (conv, {"pattern": x, "nse": 5}, "leave out submanifold and nse"),
        (conv, {"pattern": x, "feature_group_count": 3}, "divide the 4 channels"),
        (conv, {"pattern": x, "feature_group_count": 2}, "3 output channels"),
        (conv, {"pattern": x, "feature_group_count": 4}, "in 4 groups needs"),
        (conv_transpose, {"pattern": x, "strides": 2}, r"gives \(2, 12, 12\)"),
        (conv_transpose, {"transpose_kernel": True}, "must end in the 4 channels"),
        (conv_transpose, {"padding": "SAME_LOWER"}, "unknown padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(x, kernel, **options)
    with pytest.raises(TypeError, match="a sparse array or a Pattern"):
        conv(x, kernel, pattern=np.ones((2, 6, 6)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_a_pooled_sum_that_does_not_fit_raises(dtype):
    most = np.iinfo(dtype).max
    total = lambda *values: pool(asarray(np.array(values, dtype)), (2,), "sum").data.tolist()
    assert total(most - 1, 1) == [most]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="does not fit"):
        total(most, 1)


def test_numpy_operands_that_narrowing_would_spoil_raise():
    x, huge = asarray(np.ones((1, 2, 1), "f"), n_batch=1, n_dense=1), np.full((1, 1, 1), 2**40)
    mixed = [asarray(np.uint32([[2**32 - 1]])), asarray(np.int32([[-1]]))]
    for call in (
        lambda: conv(x, huge),
        lambda: conv_transpose(x, huge),
        lambda: ConvPlan(x, (1,))(x, huge),
        lambda: attention(huge, huge, huge, eye(1)),
        lambda: pack(mixed),
    ):
        with pytest.raises(ValueError, match="does not fit"):
            call()
