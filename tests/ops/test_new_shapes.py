"""Eager calls compile nothing for a new shape or offset, and repeated ones skip their Python."""

import contextlib
import itertools

import jax
import numpy as np
import pytest
from helpers import assert_same, elementwise_names
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd
from ndsparse._run import route, staging


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def on_cpu():
    """For calls that a GPU rounds in its own way, and so always compiles."""
    with jax.default_device("cpu"):
        yield


def cells(*shape):
    rng = np.random.default_rng(shape)
    return (rng.integers(1, 9, shape) * (rng.random(shape) < 0.4)).astype("f")


@settings(max_examples=80)
@given(st.data(), st.sampled_from([(0, 0), (1, 0), (0, 1), (1, 1), (2, 1)]), st.booleans())
def test_slices_with_any_step(data, split, is_compressed):
    dense = cells(4, 7, 6)
    a = nd.asarray(dense, n_batch=split[0], n_dense=split[1])
    a = a.to_bcsr() if is_compressed and a.n_sparse == 2 else a
    key = tuple(data.draw(st.slices(size)) for size in dense.shape)
    np.testing.assert_array_equal(a[key].todense(), dense[key], strict=True)


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("axis", range(4), ids=["batch", "rows", "columns", "dense"])
def test_windows_of_one_size_share_their_programs(cls, axis, step):
    dense = np.arange(1, 7**4 + 1, dtype="f").reshape(7, 7, 7, 7)
    a = cls.fromdense(dense, n_batch=1, n_dense=1)
    keys = [(slice(None),) * axis + (slice(i, i + 2 * step, step),) for i in (4, 5)]
    with route.forced("compiled"):
        a[keys[0]]
        with compilations() as found:
            results = [a[key] for key in keys]
    assert not found
    for key, result in zip(keys, results, strict=True):
        np.testing.assert_array_equal(result.todense(), dense[key])


def operands(cls, size):
    """A sparse matrix, its cells, a dense matrix and an ascending vector, none of them round."""
    rng = np.random.default_rng(size)
    a, x = rng.random((2, size, size), "f") + np.float32(0.5)
    a *= rng.random(a.shape) < 0.3
    return cls.fromdense(a), a, x, np.sort(np.append(a[0], x[0, :9]))


def pooled(reduce, a, x):
    terms = np.ma.masked_array(a[..., None] * x, np.dstack([a == 0] * len(x)))
    return getattr(terms, reduce)(1).filled(0).astype("f")


def assert_compiles_nothing_new(cls, ours, theirs):
    with route.forced("host"):
        a, _, *rest = operands(cls, 30)
        ours(a, *rest)
        a, dense, *rest = operands(cls, 31)
        with compilations() as found:
            got = ours(a, *rest)
    assert not found
    is_leaf = lambda x: nd.issparse(x) or isinstance(x, np.ndarray)
    pairs = zip(*(jax.tree.leaves(x, is_leaf) for x in (got, theirs(dense, *rest))), strict=True)
    for result, expected in pairs:
        np.testing.assert_allclose(nd.todense(result), expected, rtol=1e-5)


SET_FUNCTIONS = {
    "isin a few": lambda xp, a, x, v: xp.isin(a, [0, 2]),
    "isin many": lambda xp, a, x, v: xp.isin(a, v[v > 0].repeat(3), invert=True),
    "isin sparse": lambda xp, a, x, v: xp.isin(v, a),
    "unique": lambda xp, a, x, v: xp.unique(a, True, True, True),
    "unique_values": lambda xp, a, x, v: np.sort(xp.unique_values(a)),
    "searchsorted": lambda xp, a, x, v: xp.searchsorted(v, a, "right"),
    "searchsorted in sparse": lambda xp, a, x, v: xp.searchsorted(xp.sort(a[0]), v),
}


@pytest.mark.parametrize("name", SET_FUNCTIONS)
def test_set_functions_compile_nothing_for_a_new_shape(cls, name):
    call = SET_FUNCTIONS[name]
    assert_compiles_nothing_new(cls, lambda *x: call(nd, *x), lambda *x: call(np, *x))


@pytest.mark.parametrize("reduce", ["mean", "max", "min"])
def test_pooling_compiles_nothing_for_a_new_shape(cls, reduce, on_cpu):
    assert_compiles_nothing_new(
        cls,
        lambda a, x, _: (nd.matmul(a, x, reduce=reduce), nd.matmul(x, a, reduce=reduce)),
        lambda a, x, _: (pooled(reduce, a, x), pooled(reduce, a.T, x.T).T),
    )


@pytest.mark.parametrize("shape", [(64, 3), (2, 64, 3), (2, 64, 1)])
@pytest.mark.parametrize("way", ["host", "compiled"])
def test_the_mean_of_ones_is_exact(way, shape, on_cpu):
    a = nd.BCSR.fromdense(np.tri(64, dtype="f"))
    with route.forced(way):
        means = nd.matmul(a, np.ones(shape, "f"), reduce="mean")
    np.testing.assert_array_equal(means, 1)


def test_mean_pooling_is_linear():
    a, x = nd.BCSR.fromdense(np.tri(2, dtype="f")), np.ones((2, 2), "f")
    (got,) = jax.linear_transpose(lambda x: nd.matmul(a, x, reduce="mean"), x)(x)
    np.testing.assert_array_equal(got, [[1.5, 1.5], [0.5, 0.5]])


# Only XLA can give their bits: it may regroup several roundings, or meets subnormal numbers.
COMPILED = {"floor_divide", "hypot", "logaddexp", "logaddexp2", "nextafter"}
FOR_FLOATS = [
    name
    for name in elementwise_names(2)
    if name not in COMPILED and "ff" in "".join(getattr(np, name).types)
]


@pytest.mark.parametrize("name", FOR_FLOATS)
def test_a_dense_operand_compiles_nothing_for_a_new_shape(name, request):
    if name in ("remainder", "mod", "fmod"):
        request.getfixturevalue("on_cpu")
    call = lambda xp: lambda a, x, _: (getattr(xp, name)(a, x), getattr(xp, name)(a, x[:1]))
    assert_compiles_nothing_new(nd.BCSR, call(nd), call(np))


NUMBERS = [-np.inf, -2, -0.0, 0, 0.5, 1, 3, np.inf, np.nan]


@given(
    st.lists(st.sampled_from(NUMBERS), max_size=50),
    st.sampled_from(["float32", "float16", "complex64", "int8", "uint32", "bool"]),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 1]),
)
def test_looking_up_edge_values(table, dtype, side, fill):
    def typed(values):
        values = np.array(values, "f")
        values = values if dtype[0] in "fc" else abs(values[np.isfinite(values)])
        return values.astype(dtype)

    table, a = np.sort(typed(table)), nd.asarray(typed(NUMBERS)[None], n_batch=1).with_fill(fill)
    dense = np.asarray(a.todense())
    assert_same(nd.isin(a, table), np.isin(dense, table))
    assert_same(nd.searchsorted(table, a, side), np.searchsorted(table, dense, side))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("name", ["add", "greater", "equal", "minimum"])
def test_a_float_decides_the_fill_value_as_it_is_rounded(name, dtype):
    dense = np.eye(2, dtype=dtype)
    a = nd.asarray(dense)
    for s in (0.25, -3.0, 0.0, 1e-9, -1e-9, -1e-60, 1e9, np.nan):
        assert_same(getattr(nd, name)(a, s), getattr(jax.numpy, name)(dense, s), tolerance=0)


REPEATED = {
    "A + X": lambda xp, a, x, s: a + x,
    "a changing threshold": lambda xp, a, x, s: a > s,
    "a changing term": lambda xp, a, x, s: a + s,
    "a changing factor": lambda xp, a, x, s: a * s,
    "a changing bound": lambda xp, a, x, s: xp.fmax(a, s),
    "A + A.T": lambda xp, a, x, s: a + a.T,
    "A.T + X": lambda xp, a, x, s: a.T + x,
    "einsum": lambda xp, a, x, s: xp.einsum("ij,kj->ik", a, x),
    "mean": lambda xp, a, x, s: a.mean(),
    "row sums": lambda xp, a, x, s: a.sum(1, keepdims=True),
    "norm": lambda xp, a, x, s: xp.linalg.norm(a),
    "isin": lambda xp, a, x, s: xp.isin(a, x),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_repeated_call_skips_its_python(name, monkeypatch):
    call, numbers = REPEATED[name], itertools.count(1)
    a, dense, x, _ = operands(nd.BCSR, 6)

    def check():
        # Both signs, and zero: they decide whether the result has a fill value.
        for sign in (1, -1, 0):
            s = sign * next(numbers) / 16
            got = call(nd, a, x, s)
            assert_same(got, call(np, dense, x, s), dense=not nd.issparse(got))

    with route.forced("compiled"):
        for _ in range(3):
            check()
        monkeypatch.delattr(staging._Program, "_run")
        check()
