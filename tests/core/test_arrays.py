"""Construction, conversion, layouts, patterns, stacking, and what bad input gets."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy

import ndsparse as nd

DTYPES = [bool, np.int8, np.uint32, np.int64, np.float16, jnp.bfloat16, np.float64, np.complex128]


@pytest.mark.parametrize(("n_batch", "n_dense", "format"), layouts(3))
def test_dense_round_trip(n_batch, n_dense, format):
    x = dense_values((2, 3, 4))
    a = (nd.BCSR if format == "bcsr" else nd.BCOO).fromdense(x, n_batch=n_batch, n_dense=n_dense)
    assert (a.n_batch, a.n_dense, a.format, a.shape) == (n_batch, n_dense, format, x.shape)
    assert_same([a, a.todense()], [x, x], dense=[1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_value_types_survive_assembly_and_products(dtype, x64):
    a = nd.BCOO((np.ones(3, dtype), [[1, 0], [0, 1], [1, 0]]), shape=(2, 2))
    x = np.array([[0, 1], [2, 0]]).astype(dtype)
    got = a @ np.ones((2, 3), dtype)
    assert a.dtype == got.dtype == dtype
    assert_same([a, got], [x, x @ np.ones((2, 3), dtype)], dense=[1], dtype=dtype)


@pytest.mark.parametrize("traced", [False, True])
def test_constructor_sorts_sums_and_wraps(traced, backend):
    data, indices = np.arange(1.0, 6.0), np.array([[2, 0], [0, -1], [3, 3], [2, 0], [0, 0]])
    make = lambda data, indices: nd.BCOO((data, indices), shape=(3, 3))
    a = (jax.jit(make) if traced else make)(data, indices)
    assert a.nse == 5
    assert_same(a, np.array([[5, 0, 2], [0, 0, 0], [5, 0, 0]]), dtype=np.float32)
    make = lambda *buffers: nd.BCSR(buffers, shape=(2, 3))
    a = (jax.jit(make) if traced else make)(data, np.array([2, 0, 2, 1, 9]), np.array([0, 3, 4]))
    assert_same(a, np.array([[2, 0, 4], [0, 4, 0]]), dtype=np.float32)


def test_a_false_promise_about_concrete_indices_is_harmless():
    promise = {"indices_sorted": True, "unique_indices": True}
    assert_same(nd.BCOO(([1, 2, 4], [[1], [0], [1]]), shape=(2,), **promise), np.array([2, 5]))


def test_concrete_indices_are_sorted_at_trace_time():
    indices = np.random.default_rng(0).integers(0, 9, (2, 30, 2))
    program = jax.make_jaxpr(lambda v: nd.BCOO((v, indices), shape=(2, 9, 9)))(np.ones((2, 30)))
    assert "ndsparse_group" not in str(program)


def test_narrow_indices_widen_and_wide_ones_stay(x64):
    a = nd.BCOO(([1.0, 2.0], np.array([[127], [-1]], np.int8)), shape=(200,))
    assert a.indices.dtype == np.int32 and a.indices.ravel().tolist() == [127, 199]
    wide = nd.BCOO(([1.0], np.array([[2**40]])), shape=(2**41,))
    assert wide.indices.tolist() == [[2**40]]


def test_the_callers_buffers_are_not_aliased():
    data = np.ones(1024, np.float32)
    a = nd.BCOO((data, np.arange(1024)[:, None]), shape=(1024,))
    data[:] = 7
    assert a.data.max() == 1


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 2), (2, 2)])
def test_empty_arrays(cls, shape):
    a = cls.fromdense(np.zeros(shape), n_batch=len(shape) - 2)
    assert a.nse == 0
    assert_same(a @ np.ones((shape[-1], 2)), np.zeros((*shape[:-1], 2)), dense=True)
    assert_same([a.mT, a.todense()], [np.zeros(shape).mT, np.zeros(shape)], dense=[1])


@pytest.mark.parametrize("format", ["coo", "csr", "csc", "dia", "lil"])
def test_from_scipy(cls, format):
    m = sp.coo_array(([1.0, 2.0, 3.0, 4.0], ([2, 0, 2, 0], [1, 3, 1, 0])), shape=(3, 4))
    assert_same(cls.from_scipy_sparse(m.asformat(format)), m.toarray())


def test_update_layout_reaches_every_split():
    x = dense_values((2, 3, 4))
    a = sparse_from(x, 1, 0, "bcsr")
    for n_batch, n_dense, _ in layouts(3):
        b = a.update_layout(n_batch=n_batch, n_dense=n_dense, on_inefficient=None)
        assert (b.n_batch, b.n_dense) == (n_batch, n_dense)
        assert_same(b, x)


def test_wasteful_layouts_must_be_asked_for():
    a = nd.eye(4)
    with pytest.raises(nd.SparseEfficiencyError, match="whole blocks"):
        a.update_layout(n_dense=1)
    with pytest.warns(nd.SparseEfficiencyWarning):
        a.update_layout(n_dense=1, on_inefficient="warn")
    with pytest.raises(nd.SparseEfficiencyError, match="nse="):
        jax.jit(lambda a: a.update_layout(n_batch=1))(a)
    assert_same(jax.jit(lambda a: a.update_layout(n_batch=1, nse=1))(a), np.eye(4))


def test_sum_duplicates_drops_zeros_and_shrinks(cls):
    a = cls.fromdense(np.eye(3), nse=5).with_data(np.array([1.0, 0.0, 2.0, 9.0, 9.0]))
    assert a.sum_duplicates().nse == 2 and a.sum_duplicates(remove_zeros=False).nse == 3
    assert_same(a.sum_duplicates(nse=4), np.diag([1, 0, 2]), dtype=np.float32)


@pytest.mark.parametrize("count", [3, 12])
def test_stack_pads_shapes_and_counts(cls, count):
    parts = [dense_values((2 + i % 4, 5 - i % 3), seed=i) for i in range(count)]
    a = nd.stack([sparse_from(x, format=cls.format) for x in parts], pad=True)
    rows = max(len(x) for x in parts)
    assert isinstance(a, cls) and a.n_batch == 1
    assert_same(
        a, np.stack([np.pad(x, [(0, rows - x.shape[0]), (0, 5 - x.shape[1])]) for x in parts])
    )
    with pytest.raises(ValueError, match="pad=True"):
        nd.stack([sparse_from(x) for x in parts])


@pytest.mark.parametrize("repeat", [[], [[0, 1]]])
def test_pattern_keeps_the_callers_order(cls, repeat):
    edges = np.array([[2, 0], [0, 1], [1, 1], *repeat])
    pattern, weights = nd.Pattern(edges, (3, 2), format=cls.format), np.arange(1.0, len(edges) + 1)
    assert_same(pattern.with_data(weights), sp.coo_array((weights, edges.T)).toarray())
    x = np.array([10.0, 20.0])
    loss = lambda w, pattern: (pattern.with_data(w) @ x).sum()
    assert_same(jax.jit(jax.grad(loss))(weights, pattern), x[edges[:, 1]], dense=True)
    assert not {"sort", "group"} & {
        word.removeprefix("ndsparse_")
        for word in str(jax.make_jaxpr(loss)(weights, pattern)).replace("[", " ").split()
    }
    gradient = nd.grad(lambda a: (a @ x).sum())(pattern.with_data(weights))
    assert_same(pattern.values_of(gradient), x[edges[:, 1]], dense=True)
    heads = pattern.with_data(np.stack([weights, 2 * weights]))
    assert heads.indices.shape[0] == 1
    assert_same(to_numpy(heads)[1], 2 * to_numpy(heads)[0], dense=True)


def test_values_of_refuses_another_pattern(cls):
    pattern = nd.Pattern([[1, 1], [0, 0], [1, 1]], (2, 2), format=cls.format)
    for format in ("bcoo", "bcsr"):
        same = sparse_from(np.diag([3.0, 4.0]), format=format, spare=1)
        assert pattern.values_of(same).tolist() == [4, 3, 4]
        with pytest.raises(ValueError, match="was not made from"):
            pattern.values_of(sparse_from(np.eye(2)[::-1], format=format, spare=1))


@pytest.mark.parametrize(
    "make",
    [
        lambda data, edges: nd.BCOO((data, edges), shape=(2, 2)),
        lambda data, edges: nd.BCOO((np.stack([0 * data, data]), edges[None]), shape=(2, 2, 2))[1],
        lambda data, edges: nd.COO((data, *edges.T), shape=(2, 2)).to_bcoo(),
        lambda data, edges: nd.Pattern(edges, (2, 2)).with_data(data),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_entry_outside_the_shape_is_not_lost_silently(make):
    data, want = np.array([1.0, 2.0]), np.diag([0, 1])
    for stray in ([1, 2], [2, 9]):
        with pytest.raises(ValueError, match=rf"entry \[{stray[0]}, {stray[1]}\] lies outside"):
            make(data, np.array([[1, 1], stray]))
    assert_same(make(data, np.array([[1, 1], [2, 2]])), want, dtype=np.float32)


@pytest.mark.filterwarnings("error")
def test_padding_that_holds_zero_may_be_marked_on_one_axis():
    assert_same(
        nd.BCOO(([1.0, 0.0], [[1, 1], [2, 0]]), shape=(2, 2)), np.diag([0, 1]), dtype=np.float32
    )


def test_values_of_either_byte_order():
    x = dense_values((2, 3))
    for dtype, result in [(">f4", np.float32), (">i8", np.int32), ("<f8", np.float32)]:
        assert_same(nd.asarray(x.astype(dtype)), x, dtype=result)


def test_new_data_keeps_a_fill_value_that_fits():
    to_integers = lambda a: a.with_data(jnp.array([5, 7]))
    assert_same(to_integers(nd.eye(2) + 2), np.array([[5, 2], [2, 7]]))
    assert_same(jax.jit(to_integers)(nd.eye(2) + 2), np.array([[5, 2], [2, 7]]))
    with pytest.raises(Exception, match="fill value does not fit"):
        jax.block_until_ready(jax.jit(to_integers)(nd.eye(2) + 0.5))


def test_a_copy_outlives_its_original(cls):
    a = cls.fromdense(np.tri(3))
    kept = a.copy()
    jax.tree.map(lambda leaf: leaf.delete(), a)
    assert_same(kept, np.tri(3))


def test_names_from_other_libraries_say_what_to_use(cls):
    with pytest.raises(AttributeError, match=f"{cls.__name__} has no 'tocsr': use A.to_bcsr"):
        _ = cls.fromdense(np.eye(2)).tocsr


def test_indices_are_immutable_and_arrays_pickle(cls):
    a = cls.fromdense(np.tri(3))
    with pytest.raises(AttributeError, match="with_data"):
        a.indices = a.indices
    assert_same(pickle.loads(pickle.dumps(a.T)), np.tri(3).T)


BAD = [
    (lambda: nd.BCOO(([1.0], [[0, 0], [1, 1]]), shape=(2, 2)), r"data has shape \(1,\)"),
    (lambda: nd.BCOO(np.eye(2), shape=(2, 2)), "got ndarray: ndsparse.asarray"),
    (lambda: nd.BCSR(([1.0], ([0], [0])), shape=(2, 2)), "got 2 items.*from_coords"),
    (lambda: nd.COO(([1.0], ([0], [0])), shape=(2, 2)), r"\(data, row, col\), got 2 items"),
    (lambda: nd.BCOO(([1.0, 2.0], ([0, 0], [1, 2])), shape=(3, 3)), "np.stack"),
    (lambda: nd.Pattern(np.nonzero(np.eye(2, 3, 1)), (3, 3)), "np.stack"),
    (lambda: nd.BCOO.fromdense(sp.eye_array(2)), "use ndsparse.asarray"),
    (lambda: nd.asarray(np.ma.masked_equal([1, 2], 2)), "filled"),
    (lambda: nd.asarray(np.ones(2, np.longdouble)), "cast the values"),
    (lambda: (nd.eye(2) + 0.5).with_data([1, 2]), "fill value does not fit the int32"),
    (lambda: (nd.eye(2) + 2).with_data([True, True]), "fill value does not fit the bool"),
    (lambda: (nd.eye(2) + 1j).with_data([1.0, 2.0]), "fill value does not fit the float32"),
    (lambda: nd.BCOO(([1.0], [0]), shape=(2,)), "one row of coordinates"),
    (lambda: nd.BCOO(([1.0], [[0.5]]), shape=(2,)), "must be integers"),
    (lambda: nd.BCOO((["a"], [[0]]), shape=(2,)), "must be numbers"),
    (lambda: nd.BCOO(([1.0], [[-3]]), shape=(2,)), "index -3 is out of range"),
    (lambda: nd.BCOO(([1.0], [[2**32 + 5]]), shape=(9,)), "4294967301 does not fit.*x64"),
    (lambda: nd.BCOO(([2**40], [[0]]), shape=(9,)), "1099511627776 does not fit.*x64"),
    (lambda: nd.BCOO(([1.0], [[0]]), shape=(2**31,)), "2147483648 does not fit"),
    (lambda: nd.BCOO(([1.0], [[0]]), shape=(-2,)), "negative"),
    (lambda: nd.BCSR(([1.0], [10**9], [0, 1]), shape=(1, 3)), "column index 1000000000"),
    (lambda: nd.BCSR(([1.0], [-1], [0, 1]), shape=(1, 3)), "column index -1"),
    (lambda: nd.BCSR(([1.0, 1.0], [0, 1], [0, 2, 1]), shape=(2, 3)), "falls from 2 to 1 at row 1"),
    (lambda: nd.BCSR(([1.0], [0], [1, 1]), shape=(1, 3)), "start at 0, got 1"),
    (lambda: nd.BCSR(([1.0], [0], [0, 5]), shape=(1, 3)), "ends at 5"),
    (lambda: nd.BCSR(([1.0], [0], [0, 1]), shape=(2, 3)), r"indptr has shape \(2,\)"),
    (lambda: nd.BCSR.fromdense(np.ones((2, 2, 2))), "two sparse axes"),
    (lambda: nd.BCOO.fromdense(np.eye(2), n_batch=3), "n_batch=3"),
    (lambda: nd.BCOO.fromdense(np.eye(3), nse=2), "needs 3 entries, but nse=2"),
    (lambda: nd.eye(3).sum_duplicates(nse=2), "needs 3 entries, but nse=2"),
    (lambda: nd.eye(3).with_data(np.ones(4)), r"shaped like \(3,\)"),
    (lambda: nd.eye(3) @ np.ones(4), r"\(3, 3\) and \(4,\)"),
    (lambda: (nd.eye(3) + 1) @ nd.eye(3), "fill value of zero"),
    (lambda: nd.from_coords(([0, 7],), 1.0, (5,)), "coordinate 7 lies outside"),
    (lambda: nd.backend("fast"), "unknown back end 'fast'"),
    (lambda: np.asarray(nd.eye(2)), "todense"),
]


@pytest.mark.parametrize(("call", "message"), BAD)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "too_small",
    [
        lambda x: nd.BCSR.fromdense(x, nse=2).indptr,
        lambda x: nd.BCOO.fromdense(x).compact(2).indices,
        lambda x: jax.vmap(jax.grad(lambda x: nd.BCOO.fromdense(x, nse=2).sum()))(x[None]),
    ],
)
def test_too_small_an_nse_raises_under_jit(too_small, backend):
    function = jax.jit(too_small)
    jax.block_until_ready(function(np.diag([1.0, 0.0, 1.0])))
    with pytest.raises(Exception, match="needs 3 entries, but nse=2"):
        jax.block_until_ready(function(np.eye(3)))


@pytest.mark.parametrize(
    "empty",
    [lambda a: a.compact(0), lambda a: nd.add(a, a.T, nse=0), lambda a: nd.asarray(a.data, nse=0)],
)
def test_no_capacity_at_all_raises_while_tracing(empty):
    with pytest.raises(nd.CapacityError, match="nse=0"):
        jax.eval_shape(empty, nd.eye(2))
    assert jax.eval_shape(empty, nd.zeros((2, 2))).nse == 0
