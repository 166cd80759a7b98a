"""Selections cost their entries, and traced results reserve no more than they can need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd

pytestmark = pytest.mark.usefixtures("implicit_ranks")
N = 50_000
FREE = np.arange(1, N - 1)


def laplacian(n=N):
    return scipy.sparse.diags_array(
        [-1, 2, -1], offsets=[-1, 0, 1], shape=(n, n), dtype="f"
    ).tocsr()


def assert_like_scipy(got, want):
    assert got.shape == want.shape and abs(got.to_scipy() - want).max() < 1e-5


ROWS, COLS = np.array([3, 0, 3, -1]), np.array([2, 2, 0])
OUTER_KEYS = {
    "ix": np.s_[ROWS[:, None], COLS, :],
    "crossed": np.s_[ROWS, COLS[:, None]],
    "apart": np.s_[ROWS[:, None], :, COLS],
    "three": np.ix_(ROWS, COLS, COLS),
    "pair and one": np.s_[COLS[:, None], ROWS, COLS[:, None]],
    "matrix and vector": np.s_[ROWS.reshape(2, 1, 2), None, COLS[:, None], 1],
    "spare axes": np.s_[1:, ROWS[None, :, None], COLS[None, None]],
    "single": np.s_[np.array([[1]]), ROWS[:, None], COLS],
}


@pytest.mark.parametrize("name", OUTER_KEYS)
@pytest.mark.parametrize("split", [(0, 0), (1, 0), (0, 1)])
def test_reading_and_writing_through_outer_keys(name, split):
    key, dense = OUTER_KEYS[name], dense_values((5, 4, 3), density=0.5)
    a, block = sparse_from(dense, *split), dense_values(dense[key].shape, density=0.5)
    assert_same(a[key], dense[key])
    assert_same(jax.jit(lambda a: a[key])(a), dense[key])
    for ufunc, op in [(np.add, "add"), (np.multiply, "multiply"), (np.maximum, "max")]:
        for values in (2, block, block[..., :1]):
            want = dense.copy()
            ufunc.at(want, key, values)
            assert_same(getattr(a.at[key], op)(values), want)
    for values in (0, block):
        want = dense.copy()
        want[key] = values
        assert_same(a.at[key].set(values), want)
    assert_same(a.at[key].set(nd.asarray(block)), want)


def test_outer_keys_cost_their_entries(cls):
    matrix, key = laplacian(), np.ix_(FREE, FREE)
    a, inner = cls.from_scipy_sparse(matrix), matrix[FREE][:, FREE]
    assert_like_scipy(a[key], inner)
    assert a[key].nse == inner.nnz and jax.eval_shape(lambda a: a[key], a).nse <= a.nse
    border = matrix - scipy.sparse.block_diag([[[0]], inner, [[0]]])
    assert_like_scipy(a.at[key].set(0), border)
    assert_like_scipy(a.at[key].multiply(3), 3 * matrix - 2 * border)
    assert_like_scipy(a.at[key].set(2 * a[key]), 2 * matrix - border)


@pytest.mark.parametrize("name", ["greater_equal", "less", "equal", "minimum", "subtract"])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_broadcast_sparse_operand(name, axis, shift, cls):
    dense = dense_values((2, 6, 7), density=0.3)
    dense[:, 2], dense[0, :, 3] = 0, 0
    a = sparse_from(dense, 1, 0, cls.format)
    a, dense = (a + shift if shift else a), dense + shift
    ours, theirs = (a, a.max(axis, keepdims=True)), (dense, dense.max(axis, keepdims=True))
    for order in (1, -1):
        want = getattr(np, name)(*theirs[::order])
        assert_same(getattr(nd, name)(*ours[::order]), want)
        assert_same(jax.jit(lambda *x: getattr(nd, name)(*x, nse=42))(*ours[::order]), want)


def test_comparing_with_the_row_maximum_costs_the_entries():
    a = nd.asarray(laplacian())
    is_top = lambda a, nse=None: nd.greater_equal(a, a.max(1, keepdims=True), nse=nse)
    for mask in (is_top(a), jax.jit(lambda a: is_top(a, a.nse))(a)):
        assert mask.nse <= a.nse
        assert_like_scipy(mask.astype("f"), scipy.sparse.eye_array(N))


@pytest.mark.parametrize("op", ["set", "add", "multiply", "min", "max"])
@pytest.mark.parametrize("value", [0, 3])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_updates_through_a_mask_that_is_true_where_absent(op, value, transform, cls):
    dense = dense_values((5, 6), density=0.4)
    a, rule = sparse_from(dense, 0, 0, cls.format), getattr(jnp.asarray(dense).at[dense < 2], op)
    got = transform(lambda a: getattr(a.at[a < 2], op)(value))(a)
    assert_same(got, np.asarray(rule(value)))
    assert got.nse == a.nse and (value or got._fill is None)


def test_constant_factors_and_rows_add_no_entries(cls):
    matrix, order = laplacian(), np.random.default_rng(0).permutation(N)
    a, shuffle = cls.from_scipy_sparse(matrix), nd.eye(N)[order]
    scale = np.linspace(1, 2, N, dtype="f")
    diagonal = scipy.sparse.diags_array(scale)
    for function, want in [
        (lambda a, d: nd.diags(d) @ a @ nd.diags(d), diagonal @ matrix @ diagonal),
        (lambda a, d: shuffle @ a @ shuffle.T, matrix[order][:, order]),
        (lambda a, d: a[order][:, order], matrix[order][:, order]),
    ]:
        got = jax.jit(function)(a, scale)
        assert got.nse <= a.nse
        assert_like_scipy(got, want)
    twice = np.array([5, 5 - N, *range(9, N)])
    assert_like_scipy(jax.jit(lambda a: a[twice])(a), matrix[twice])


def test_constant_indices_stay_exact_through_a_chain():
    matrix = laplacian()
    a, identity = nd.asarray(matrix), scipy.sparse.eye_array(N, dtype="f")

    def chain(values):
        k = (a.with_data(values) + nd.eye(N))[np.ix_(FREE, FREE)]
        return k.T @ k

    inner, got = (matrix + identity)[FREE][:, FREE], jax.jit(chain)(a.data)
    assert got.nse == (inner @ inner).nnz
    assert_like_scipy(got, inner.T @ inner)


STEPS = {
    "add": lambda xp, x, y: x + y,
    "multiply": lambda xp, x, y: x * y,
    "maximum": lambda xp, x, y: xp.maximum(x, y),
    "halve": lambda xp, x, y: x / 2,
    "lower": lambda xp, x, y: xp.tril(x),
    "transpose": lambda xp, x, y: x.T,
    "where": lambda xp, x, y: xp.where(x > 1, y, 0),
}


@given(
    st.lists(
        st.tuples(st.sampled_from([*STEPS]), *[st.integers(0, 20)] * 2), min_size=4, max_size=9
    ),
    st.sampled_from(["bcoo", "bcsr"]),
)
def test_a_bound_from_earlier_patterns_loses_no_entry(steps, format):
    def run(xp, *arrays):
        for name, i, j in steps:
            arrays += (STEPS[name](xp, arrays[~i % len(arrays)], arrays[~j % len(arrays)]),)
        return arrays

    dense = np.random.default_rng(0).integers(1, 3, (3, 12, 12)).astype("f")
    dense *= np.random.default_rng(1).random(dense.shape) < 0.15
    arrays = [nd.asarray(x, format=format) for x in dense]
    for got, want in zip(jax.jit(lambda *x: run(nd, *x))(*arrays), run(np, *dense), strict=True):
        assert_same(got, want)


def test_updates_within_one_pattern_keep_its_capacity(cls):
    def ten_steps(a, b):
        for _ in range(10):
            a = a + 0.1 * (a * b - nd.tril(a))
        return a

    a = cls.from_scipy_sparse(laplacian())
    assert jax.eval_shape(ten_steps, a, a).nse == a.nse


def test_a_bound_that_balloons_warns():
    def symmetrise(a, nse=None):
        for _ in range(6):
            a = nd.add(a, a.T, nse=nse)
        return a

    a = nd.asarray(laplacian())
    with pytest.warns(nd.SparseEfficiencyWarning, match="pass nse="):
        jax.eval_shape(symmetrise, a)
    assert jax.eval_shape(lambda a: symmetrise(a, a.nse), a).nse == a.nse


@pytest.mark.parametrize("nse", [2, 3, 4, 7])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_pattern_takes_a_capacity(nse, transform, cls):
    edges, values = np.array([[1, 0], [0, 1], [1, 0], [2, 2]]), np.arange(1, 5, dtype="f")
    make = lambda nse: transform(lambda x: nd.Pattern(x, (2, 2), format=cls.format, nse=nse))(edges)
    a = make(nse).with_data(values)
    assert a.nse == nse and a.todense().tolist() == [[0, 2], [4, 0]]
    assert make(nse).values_of(a.with_data(a.data + 1)).tolist() == [5, 3, 5, 0]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="needs 2 entries"):
        jax.block_until_ready(make(1))
