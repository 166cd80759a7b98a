"""Products with dense arrays, through the public API."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiled_text, dense_values, layouts, sparse_from, to_numpy
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd


def test_every_form_of_product(cls, backend):
    m, x = dense_values((3, 4, 5)), dense_values((3, 5, 2), density=1, seed=1)
    a, one = sparse_from(m, 1, format=cls.format), sparse_from(m[0], format=cls.format)
    shared = one.with_data(np.stack([one.data, 2 * one.data, 3 * one.data]))

    def forms(a, one, shared):
        y = a @ x
        return (
            y,
            a @ x[0],
            a @ x[0, :, 0],
            one @ x,
            shared @ x,
            a.mT @ y,
            one.T @ y,
            y.mT @ a,
            y[0, :, 0] @ one,
        )

    assert_same(jax.jit(forms)(a, one, shared), forms(m, m[0], to_numpy(shared)), dense=True)


@given(st.data())
def test_dot_general_takes_any_dimension_numbers(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    m = dense_values(shape)
    a = sparse_from(m, *data.draw(st.sampled_from(layouts(m.ndim))))
    axes = data.draw(st.permutations(range(m.ndim)))[: data.draw(st.integers(0, m.ndim))]
    cut, order = (
        data.draw(st.integers(0, len(axes))),
        data.draw(st.permutations(range(len(axes) + 1))),
    )
    sizes = [*(shape[axis] for axis in axes), 2]
    x, theirs = (
        dense_values([sizes[i] for i in order], seed=1),
        [order.index(i) for i in range(len(axes))],
    )
    numbers = ((axes[:cut], theirs[:cut]), (axes[cut:], theirs[cut:]))
    if data.draw(st.booleans()):
        assert_same(nd.dot_general(a, x, numbers), jax.lax.dot_general(m, x, numbers), dense=True)
    else:
        numbers = tuple(pair[::-1] for pair in numbers)
        assert_same(nd.dot_general(x, a, numbers), jax.lax.dot_general(x, m, numbers), dense=True)


@pytest.mark.parametrize(("n_batch", "n_dense", "format"), layouts(3)[:7])
def test_stacks_broadcast_in_any_split(n_batch, n_dense, format):
    m, x = dense_values((1, 3, 4)), dense_values((2, 5, 4, 2), seed=1)
    assert_same(sparse_from(m, n_batch, n_dense, format) @ x, m @ x, dense=True)
    m, x = dense_values((2, 3, 4)), dense_values((1, 2, 3), seed=1)
    assert_same(x @ sparse_from(m, n_batch, n_dense, format), x @ m, dense=True)


def test_absent_entries_absorb_nan(cls, backend):
    a = sparse_from(np.diag([2.0, 0.0]), format=cls.format)
    x = np.array([1.0, np.nan])
    assert_same([a @ x, a.T @ x], [np.array([2, 0])] * 2, dense=True, dtype=np.float32)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_f32(dtype, backend):
    a, x = nd.BCSR.fromdense(np.ones((1, 4096), dtype)), np.ones((4096, 2), dtype)
    assert (a @ x).dtype == dtype
    assert_same([a @ x, a.T.to_bcoo().T @ x], [np.full((1, 2), 4096)] * 2, dense=True, dtype=dtype)


@pytest.mark.parametrize(("n_batch", "n_dense", "format"), layouts(3)[:6])
def test_sampled_matmul(n_batch, n_dense, format):
    m, x, y = (
        dense_values((2, 3, 4)),
        dense_values((5, 2, 3, 6), seed=1),
        dense_values((6, 4), seed=2),
    )
    a = sparse_from(m, n_batch, n_dense, format)
    assert_same(nd.sampled_matmul(x, y, pattern=a), (x @ y) * to_numpy(a.pattern.ones()))


def test_addmm(cls, backend):
    m, b, c = dense_values((2, 3, 3)), dense_values((3, 4), seed=1), dense_values((2, 3, 4), seed=2)
    a = sparse_from(m, 1, format=cls.format)
    assert_same(nd.addmm(c, a, b, alpha=2, beta=-0.5), 2 * m @ b - 0.5 * c, dense=True)
    assert_same(nd.addmm(c[0, 0], a.mT, b, alpha=1j), 1j * m.mT @ b + c[0, 0], dense=True)
    assert_same(nd.addmm(c * np.nan, a, b, beta=0), m @ b, dense=True)
    assert_same(
        jax.jit(lambda s, t: nd.addmm(c, a, b, alpha=s, beta=t))(2.0, 3.0),
        2 * m @ b + 3 * c,
        dense=True,
    )


def native_calls(text):
    return re.findall(r'custom_call_target="ndsparse_(\w+)"', text)


def test_addmm_is_one_call_that_writes_over_c(cls):
    a, x = cls.fromdense(np.eye(3)), np.ones((3, 8), np.float32)
    function = jax.jit(lambda c, a, b: nd.addmm(c, a, b, alpha=2.0, beta=3.0), donate_argnums=0)
    text = function.lower(x, a, x).compile().as_text()
    assert len(native_calls(text)) == 1 and "output_to_operand_aliasing" in text
    assert not re.search(r" (multiply|add|copy)\(", text)


def test_the_lowered_program_shows_which_path_runs(cls):
    a, x = cls.fromdense(np.tri(3)), np.ones((3, 8), np.float32)
    step = nd.grad(lambda a, x: jnp.sin(a.T @ x).sum(), (0, 1))
    text = compiled_text(step, a, x)
    assert native_calls(text) and not {"sort", "group", "transpose"} & set(native_calls(text))
    assert " sort(" not in text and " scatter(" not in text
    with nd.backend("portable"):
        text = compiled_text(step, a, x)
    assert not native_calls(text) and " sort(" not in text


def test_a_prepared_matrix_needs_no_transposed_kernel(cls):
    m, x = dense_values((4, 5)), dense_values((5, 3), seed=1)
    gradient = nd.grad(lambda a, x: jnp.sin(a @ x).sum(), (0, 1))
    a = sparse_from(m, format=cls.format)
    assert "transpose=True" in str(jax.make_jaxpr(lambda a, y: a.T @ y)(a, m))
    assert "transpose=True" not in str(jax.make_jaxpr(gradient)(a.prepare(), x))
    assert_same(gradient(a.prepare(), x), gradient(a, x), dense=[1])


def test_portable_scratch_stays_under_the_operands():
    a = nd.random(jax.random.key(0), (2000, 2000), nse=100_000, format="bcsr")
    x = jnp.ones((2000, 128))
    with nd.backend("portable"):
        compiled = jax.jit(nd.grad(lambda a, x: (a @ x).sum(), (0, 1))).lower(a, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * (a.nbytes + 2 * x.nbytes)
