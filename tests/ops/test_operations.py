"""What the random chains do not reach: creation, the long tail of names, capacity and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from helpers import (
    assert_same,
    compiled_text,
    dense_values,
    elementwise_names,
    sparse_from,
    stored_cells,
    to_numpy,
)

import ndsparse as nd

M, OTHER = dense_values((2, 3, 4)), dense_values((2, 3, 4), seed=1)
WITH_NAN = np.where(OTHER > 1, np.nan, M)
WITH_NAN[0, 0] = np.nan


@pytest.mark.parametrize("arity", [1, 2])
def test_every_elementwise_function(arity):
    names = elementwise_names(arity)
    assert len(names) > 30
    integral = ("bitwise", "shift", "invert", "gcd", "lcm", "ldexp")

    def apply_all(xp, a, b):
        pick = lambda name, x: x.astype(np.int32) if any(word in name for word in integral) else x
        return [getattr(xp, name)(*(pick(name, x) for x in (a, b)[:arity])) for name in names]

    a = sparse_from(abs(M), 1, format="bcsr")
    b = a.with_data(a.data + 1)
    got = jax.jit(lambda v: apply_all(nd, a, a.with_data(v)))(b.data)
    want = jax.jit(lambda *x: apply_all(jnp, *x))(to_numpy(a), to_numpy(b))
    for name, x, y in zip(names, got, want, strict=True):
        assert isinstance(x, nd.BCSR) and x.dtype == y.dtype, name
        np.testing.assert_allclose(to_numpy(x), y, rtol=1e-5, atol=1e-6, err_msg=name)


CASES = {
    "nansum": lambda xp, a, b, n: (xp.nansum(n, 2), xp.nanprod(n, 0), xp.nancumsum(n, 1)),
    "nanmean": lambda xp, a, b, n: (xp.nanmean(n, 2), xp.nanvar(n, 2, ddof=1), xp.nanstd(n)),
    "nanmax": lambda xp, a, b, n: (xp.nanmax(n, 2), xp.nanmin(n, (0, 2)), xp.nanargmax(n, 2)),
    "nan wins": lambda xp, a, b, n: (n.max(2), n.argmax(1), n.argmin(2), xp.sort(n, 2)),
    "descending": lambda xp, a, b, n: xp.sort(n + 1, 1, descending=True),
    "std": lambda xp, a, b, n: ((a + 1e4).std(1, ddof=1), (a - 2).prod(2)),
    "norms": lambda xp, a, b, n: [
        xp.linalg.norm(a, o, axes)
        for o, axes in [(None, None), (1, 2), (0, 1), (-np.inf, 0), (np.inf, (2, 1)), (1, (1, 2))]
    ],
    "divide": lambda xp, a, b, n: (a / b, a / (OTHER + 9), 2 / a, a // 2, a**2, abs(a) ** 0.5),
    "kron": lambda xp, a, b, n: (xp.kron(a, b[0]), xp.kron(OTHER[0], a), xp.outer(a[0], b[1, 0])),
    "tensordot": lambda xp, a, b, n: (
        xp.tensordot(a, OTHER, ([2, 0], [2, 0])),
        xp.dot(a, OTHER.mT),
        xp.vecdot(a, b, axis=1),
    ),
    "einsum": lambda xp, a, b, n: (
        xp.einsum("ijk,jr,kr->ir", a, OTHER[0], OTHER[1].T @ OTHER[0]),
        xp.einsum("bij,jk,bik->bji", a, OTHER[0].T, OTHER[..., :3]),
        xp.einsum("...jj", a[..., :3]),
        xp.einsum(a, [0, 1, 2], b, [0, 3, 2], [0, 1, 3]),
    ),
    "trace": lambda xp, a, b, n: (xp.trace(a, 1, 1, 2), xp.roll(a, 5), xp.roll(a, (1, -1), (1, 2))),
    "unstack": lambda xp, a, b, n: (xp.unstack(a, axis=2), xp.repeat(a, np.array([2, 0, 1]), 1)),
    "pad": lambda xp, a, b, n: (
        xp.pad(a, 2, "reflect"),
        xp.diff(a, 2, prepend=0),
        a.reshape(6, 4, order="F"),
    ),
    "round": lambda xp, a, b, n: (
        xp.round(a / 3, 1),
        xp.nan_to_num(n),
        xp.modf(a / 3),
        xp.isclose(a, b),
    ),
    "interp": lambda xp, a, b, n: xp.interp(a, np.array([-1.0, 2.0]), np.array([3.0, 5.0])),
    "dense join": lambda xp, a, b, n: xp.concatenate([a, OTHER], 1),
    "sum of a transpose": lambda xp, a, b, n: (a.mT.sum(0), a.mT.max(1, keepdims=True)),
    "nanargmin": lambda xp, a, b, n: (
        xp.nanargmin(n, 2),
        xp.nanargmin(n, 0, keepdims=True),
        xp.nanargmin(n),
    ),
}
# The other cases move, add and multiply small whole numbers, which is exact.
TOLERANCES = {
    **dict.fromkeys(["nanmean", "norms", "divide", "round", "interp"], 1e-6),
    # The mean of cells near 1e4 is rounded to 1e-3, and the spread feels the square of that.
    "std": 1e-5,
}
DENSE_RESULTS = {"tensordot": [0, 1], "einsum": [0]}


@pytest.mark.parametrize("name", CASES)
def test_against_jax_numpy(name):
    arrays = (
        sparse_from(M, 1, format="bcsr"),
        sparse_from(OTHER),
        sparse_from(WITH_NAN, 0, 1, "bcsr"),
    )
    want = jax.jit(lambda *x: CASES[name](jnp, *x))(M, OTHER, WITH_NAN)
    got = jax.jit(lambda *x: CASES[name](nd, *x))(*arrays)
    assert_same(got, want, TOLERANCES.get(name, 0), dense=DENSE_RESULTS.get(name, False))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "mean", "var", "sort", "cumsum"])
def test_gradients_of_reductions(name, implicit_ranks):
    m = np.random.default_rng(0).normal(size=M.shape).astype(np.float32) * ((M != 0) | (OTHER != 0))
    loss = lambda xp: lambda a: jnp.sin(nd.todense(getattr(xp, name)(a, 1)) + np.arange(4)).sum()
    want = jax.jit(jax.grad(loss(jnp)))(m) * (m != 0)
    assert_same(jax.jit(nd.grad(loss(nd)))(sparse_from(m, 1)), want, 1e-4)


def test_the_spread_of_equal_cells_has_a_zero_gradient():
    a = sparse_from(np.float32([[2, 2], [1, 3]]))
    assert_same(nd.grad(lambda a: a.std(1).sum())(a), np.array([[0, 0], [-0.5, 0.5]]))


@pytest.mark.parametrize("axis", [1, 2])
def test_top_k_counts_absent_cells(axis):
    m = np.where(np.arange(4) == 1, -1, M) - 5 * (np.arange(3) == 1)[:, None] * (M != 0)
    m = m.astype(np.float32)
    m[:, 0] -= 9
    want = [np.moveaxis(x, -1, axis) for x in jax.lax.top_k(np.moveaxis(m, axis, -1), 3)]
    assert_same(nd.top_k(sparse_from(m, 1), 3, axis), want)


def test_creation():
    assert_same(nd.eye(3, 4, 1, format="bcsr"), np.eye(3, 4, 1))
    assert_same(
        nd.diags([[1, 2], 5], [-1, 0], (3, 3)),
        sp.diags_array([[1.0, 2], 5], offsets=[-1, 0], shape=(3, 3)).toarray(),
        dtype=np.int32,
    )
    a = sparse_from(M, 1, format="bcsr")
    assert_same(
        [nd.full_like(a, 3), nd.ones((2, 2)), nd.empty_like(a)], [M * 0 + 3, np.ones((2, 2)), M * 0]
    )
    assert jax.tree.structure(nd.zeros_like(a)) == jax.tree.structure(a)
    assert_same(
        nd.block_diag([sparse_from(M[0]), OTHER[0, :1], nd.eye(2)]),
        scipy.linalg.block_diag(M[0], OTHER[0, :1], np.eye(2)),
    )
    assert_same(nd.diagonalize(sparse_from(M[0, 0])), np.diag(M[0, 0]))


@pytest.mark.parametrize(("reduce", "want"), [("add", -7), ("max", -1), ("last", -2)])
def test_from_coords(reduce, want):
    rows, values = np.array([[1, 1, 99, 1], [0, 0, 0, 0]]), np.array([-4.0, -1.0, 8.0, -2.0])
    make = lambda rows: nd.from_coords(
        (rows, 0 * rows), values, (2, 2, 1), mask=(rows == 1), reduce=reduce
    )
    assert_same(
        [make(rows), jax.jit(make)(rows)],
        [np.array([[[0], [want]], [[0], [0]]])] * 2,
        dtype=np.float32,
    )
    with pytest.raises(Exception, match="lies outside"):
        jax.block_until_ready(jax.jit(lambda rows: nd.from_coords((rows,), 1.0, (2, 2)))(rows))


@pytest.mark.parametrize("nse", [20, 70])
def test_random_is_uniform_and_exact(nse):
    a = nd.random(jax.random.key(0), (400, 10, 10), nse=nse, n_batch=1)
    assert {len(cells) for cells in stored_cells(a).values()} == {nse}
    hits = (to_numpy(a) != 0).mean(0)
    assert abs(hits - nse / 100).max() < 0.1 and abs(hits[:5].mean() - hits[5:].mean()) < 0.02


def test_what_stays_sparse():
    a = sparse_from(M, 1, format="bcsr")
    assert all(
        isinstance(x, nd.BCSR) for x in (a * OTHER, a / OTHER, a + 1, nd.exp(a), a == 0, a[:, 1:])
    )
    assert isinstance(a + OTHER, jax.Array) and isinstance(a.sum(), jax.Array)
    assert (nd.sin(a) > 0)._fill is None and (a * 2).indices is a.indices
    assert_same(a * np.inf, np.where(M > 0, np.inf, np.where(M < 0, -np.inf, 0)))
    assert_same(nd.map_values(a, jnp.exp), np.where(M != 0, np.exp(M), 0))
    assert_same(jax.jit(lambda s: nd.elemwise(lambda v: v + s, a))(2.0), M + 2)
    sums = abs(M).sum(2, keepdims=True)
    assert_same(a / abs(a).sum(2, keepdims=True), M / np.maximum(sums, 1))


def test_traced_indices():
    a, rows = sparse_from(M[0], format="bcsr"), np.array([2, -3, 2])
    pick = lambda a, rows: (
        a[rows],
        a[rows, rows],
        a[:, rows[0]],
        a[rows[0], 1],
        nd.take(a, rows, 0, nse=12),
    )
    assert_same(
        jax.jit(pick)(a, rows), (M[0][rows], M[0][rows, rows], M[0][:, 2], M[0][2, 1], M[0][rows])
    )
    update = lambda a, rows: a.at[rows, 1:].add(1.0, mode="drop")
    assert_same(jax.jit(update)(a, np.array([2, 9, 2])), jnp.asarray(M[0]).at[2, 1:].add(2))
    assert_same(
        jax.jit(lambda a, i: nd.dynamic_slice(a, (i, i, 9), (1, 2, 2)))(sparse_from(M, 1), 1),
        M[1:, 1:, 2:],
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32])
def test_traced_offsets_of_any_integer_type(dtype):
    x = dense_values((300,))
    move = lambda a, i: (a[i[None]], nd.roll(a, i, 0), nd.dynamic_slice(a, (i,), (2,)))
    i = -5 if dtype is np.int8 else 100
    assert_same(jax.jit(move)(sparse_from(x), dtype(i)), (x[[i]], np.roll(x, i), x[i : i + 2]))


def test_a_bcsr_look_up_reads_only_its_rows():
    operands = sparse_from(M, 1, format="bcsr", spare=20_000), *np.indices(M.shape[1:], np.int32)
    look_up = jax.jit(lambda a, rows, columns: a[:, rows, columns]).lower(*operands).compile()
    assert_same(look_up(*operands), M)
    assert look_up.memory_analysis().temp_size_in_bytes < 20_000


def test_a_flip_can_be_one_branch_of_cond():
    either = lambda a, flag: jax.lax.cond(flag, lambda a: a[..., ::-1], lambda a: a, a)
    assert_same(jax.jit(either)(sparse_from(M, 1, spare=20), True), M[..., ::-1])


def test_masks_and_nonzero():
    a = sparse_from(M, 1)
    assert_same(
        [a[a > 0], nd.nonzero(a), nd.unique_counts(a + 1)],
        [M[M > 0], M.nonzero(), tuple(np.unique_counts(M + 1))],
        dense=[1, 2, 3, 4, 5],
    )
    assert_same(jax.jit(lambda a: nd.nonzero(a, size=24))(a), jnp.nonzero(M, size=24), dense=True)
    for traced, remedy in [
        (lambda a: a[a > 0], "size="),
        (nd.nonzero, "size="),
        (lambda a: a[: a.indices[0, 0, 0]], "dynamic_slice"),
    ]:
        with pytest.raises((IndexError, ValueError), match=remedy):
            jax.jit(traced)(a)
    with pytest.raises(IndexError, match="index 3 is out of range for axis 1"):
        a[0, 3]


def test_capacity():
    a, b = sparse_from(M, 1, spare=40), sparse_from(OTHER, 1)
    assert_same(a.count_stored(), np.count_nonzero(M, (1, 2)), dense=True)
    assert a.compact().nse == np.count_nonzero(M, (1, 2)).max()
    assert jax.jit(lambda a, b: nd.add(a, b, nse=12))(a, b).nse == 12
    with pytest.raises(nd.CapacityError, match="add needs"):
        nd.add(a, b, nse=2)
    assert a.compact(1, check=False).nse == 1


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-2, 1:], np.s_[1:, [2, 0]], np.s_[:, 1, 2:]])
def test_sparse_updates_keep_batch_and_dense_axes_out_of_the_capacity(key):
    x = dense_values((5, 40, 6), density=0.02)
    y = dense_values(x[key].shape, density=0.02, seed=1)
    a, values = sparse_from(x, 1, 1), sparse_from(y, 1, 1)
    got = jax.jit(lambda a, values: a.at[key].set(values))(a, values)
    x[key] = y
    assert_same(got, x)
    assert got.nse <= a.nse + values.nse


NEED_ZERO_FILL = {
    "sparse product": lambda a: a @ nd.eye(4),
    "scaling": lambda a: a * M[0],
    "triangle": nd.tril,
    "cumsum": lambda a: nd.cumsum(a, 0),
    "nonzero": lambda a: nd.argwhere(a, size=12),
    "pad": lambda a: nd.pad(a, 1),
}


@pytest.mark.parametrize("name", NEED_ZERO_FILL)
def test_a_fill_value_is_checked_even_without_capacity(name, cls):
    function = jax.jit(lambda a: nd.todense(NEED_ZERO_FILL[name](a)))
    empty = nd.zeros((3, 4), format=cls.format)
    assert not function(empty.with_fill(0)).any()
    with pytest.raises(Exception, match="fill value"):
        function(empty.with_fill(1)).block_until_ready()


def test_integer_operands_that_jax_would_wrap_are_refused():
    a, large = sparse_from(M), np.arange(4) * 2**40
    for function in (lambda: a + large, lambda: a @ large, lambda: a * large[1]):
        with pytest.raises(ValueError, match="does not fit int32"):
            function()
    assert_same(nd.asarray(large, np.float32), large, dtype=np.float32)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.reshape(M, -1),
        lambda xp: xp.var(M, 1, ddof=1),
        lambda xp: xp.histogram(M, 2, (-8, 8), True)[0],
        lambda xp: xp.linalg.norm(M, axis=1),
        lambda xp: xp.linalg.solve(np.diag([2.0, 4]), np.ones(2)),
        lambda xp: xp.stack([M, M], 1),
        lambda xp: xp.hstack([M, M]),
    ],
)
def test_dense_arguments_go_on_to_jax(call):
    assert isinstance(call(nd), jax.Array)
    np.testing.assert_allclose(call(nd), call(np), 1e-5)


def test_arguments_of_the_wrong_kind():
    foreign = sp.csr_array(M[0])
    got = nd.sum(foreign, 0), nd.transpose(foreign), nd.todense(foreign), nd.where(foreign)
    assert_same(got, (M[0].sum(0), M[0].T, M[0], np.where(M[0])), dense=[2, 3, 4])
    with pytest.raises(TypeError, match="compact takes a sparse array, not ndarray"):
        nd.compact(M)
    with pytest.raises(TypeError, match="key first"):
        nd.random(3, 4, density=0.5)


def test_order_keeping_operations_never_sort(backend):
    function = lambda a: (
        a[:, 1:, ::2],
        a[:, ::-1, ::-1],
        a.reshape(2, 2, 6),
        nd.tril(a),
        a + a[::-1],
    )
    text = compiled_text(function, sparse_from(M, 1, format="bcsr"))
    assert not any(word in text for word in (" sort(", '"ndsparse_sort', '"ndsparse_group'))


def test_every_function_of_pydata_sparse_has_a_namesake():
    sparse = pytest.importorskip("sparse")
    is_function = lambda x: callable(x) and not isinstance(x, type)
    assert not [
        n for n in sparse.__all__ if is_function(getattr(sparse, n)) and n not in nd.__all__
    ]
