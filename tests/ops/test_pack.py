"""Packed batches, against dense matrices put along a diagonal with NumPy."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_same, dense_values, sparse_from, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse as jax_sparse

import ndsparse as nd

SQUARE = [(3, 3), (0, 0), (4, 4), (1, 1), (2, 2)]
OBLONG = [(3, 2), (0, 3), (4, 5), (2, 0), (2, 2)]
WHEN_RUN = jax.errors.JaxRuntimeError, ValueError


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def graphs_of(shapes=SQUARE, dense=(), seed=0):
    graphs = [dense_values((*s, *dense), seed=seed + i, density=0.6) for i, s in enumerate(shapes)]
    graphs[3][:] = 0
    return graphs


def features_of(graphs, axis=0):
    return [dense_values((g.shape[axis], 2), density=1, seed=i) for i, g in enumerate(graphs)]


def diagonal(graphs, shape=None):
    shape = shape or [sum(g.shape[axis] for g in graphs) for axis in (0, 1)]
    out, row, column = np.zeros((*shape, *graphs[0].shape[2:]), graphs[0].dtype), 0, 0
    for g in graphs:
        out[row : row + g.shape[0], column : column + g.shape[1]] = g
        row, column = row + g.shape[0], column + g.shape[1]
    return out


def padded(arrays, shape):
    widths = lambda x: [(0, n - m) for n, m in zip(shape, x.shape, strict=False)]
    return np.stack([np.pad(x, widths(x) + [(0, 0)] * (x.ndim - len(shape))) for x in arrays])


def rows_of(features, rows):
    return padded([np.concatenate(features)], (rows,))[0]


def assert_holds(batch, graphs):
    """The matrix, the transpose that it carries, and the members."""
    matrix = batch.matrix
    assert isinstance(matrix, nd.BCSR) and len(batch) == len(graphs)
    assert_same(matrix, diagonal(graphs, matrix.shape[:2]))
    if plan := matrix._buffers.plan:
        data = np.asarray(matrix.data)[np.minimum(plan[2], matrix.nse - 1)]
        transpose = nd.BCSR((data, *plan[:2]), shape=(*matrix.shape[1::-1], *matrix.shape[2:]))
        assert_same(transpose, to_numpy(matrix).swapaxes(0, 1))
    ones = [np.ones((1, len(g)), matrix.dtype) for g in graphs]
    assert_same(batch.members, diagonal(ones, (len(graphs), matrix.shape[0])))
    assert batch.sizes.tolist() == [len(g) for g in graphs]


def with_duplicates(g):
    rows, columns = np.nonzero(g)
    twice = lambda x: np.tile(x[::-1], 2)
    return sp.coo_array((twice(g[rows, columns]) / 2, (twice(rows), twice(columns))), g.shape)


LIBRARIES = {
    "numpy": np.asarray,
    "csr": sp.csr_array,
    "csc": sp.csc_matrix,
    "duplicates": with_duplicates,
    "bcoo": sparse_from,
    "bcsr": functools.partial(sparse_from, format="bcsr"),
    "transposed": lambda g: sparse_from(g.T, format="bcsr").T,
    "jax": lambda g: jax_sparse.BCOO((g[g != 0], np.argwhere(g)), shape=g.shape),
    "torch": lambda g: pytest.importorskip("torch").tensor(g).to_sparse(),
    "pydata": lambda g: pytest.importorskip("sparse").COO.from_numpy(g),
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("shapes", [SQUARE, OBLONG], ids=["square", "oblong"])
def test_matrices_of_any_library(library, shapes):
    graphs = graphs_of(shapes)
    batch = nd.pack(map(LIBRARIES[library], graphs))
    assert_holds(batch, graphs)
    assert batch.matrix.nse == sum(map(np.count_nonzero, graphs))


@pytest.mark.parametrize("library", ["numpy", "csc", "duplicates", "bcoo", "bcsr", "transposed"])
def test_packing_compiles_nothing(library, caplog):
    graphs = graphs_of([(n, n) for n in range(11, 31)])
    given_graphs, features = [LIBRARIES[library](g) for g in graphs], features_of(graphs)
    with jax.log_compiles():
        batch = nd.pack(given_graphs, rows=431, nse=6007)
        parts = batch.unpack(batch.pack(features))
    assert "Compiling" not in caplog.text
    assert_same(parts, features, dense=True)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("shapes", [SQUARE, OBLONG], ids=["square", "oblong"])
def test_to_and_from_a_batched_array_with_edge_features(shapes, run, cls):
    graphs = graphs_of(shapes, dense=(2,))
    dense, x = padded(graphs, (5, 6)), padded(features_of(graphs), (5,))
    sizes = np.array(shapes)[:, 0] if shapes is SQUARE else np.array(shapes)

    def there_and_back(a, sizes, x):
        batch = nd.pack(a, sizes=sizes, rows=13, nse=40)
        h = batch.pack(x)
        return batch, h, batch.unpack(h), batch.to_batched()

    batch, h, *back = run(there_and_back)(sparse_from(dense, 1, 1, cls.format), sizes, x)
    assert_holds(batch, graphs)
    assert_same(h, rows_of(features_of(graphs), 13), dense=True)
    assert_same(back, [x, dense], dense=[0])


def test_a_shared_pattern_and_a_dense_batch():
    one = sparse_from(graphs_of()[0], format="bcsr")
    family = one.with_data(jnp.stack([one.data, 2 * one.data]))
    for batched in (family, to_numpy(family)):
        assert_holds(nd.pack(batched), list(to_numpy(family)))


def test_a_list_of_traced_graphs():
    graphs = graphs_of(OBLONG, dense=(2,))
    sparse = [sparse_from(g, n_dense=1) for g in graphs]
    assert_holds(jax.jit(nd.pack)(sparse), graphs)
    assert_holds(nd.pack(sparse, rows=12, columns=14, nse=40), graphs)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_spare_rows_never_count_in_pooling(reduce, backend):
    graphs = graphs_of()
    features, batch = features_of(graphs), nd.pack(graphs, rows=13)
    assert batch.node_mask.tolist() == [True] * 10 + [False] * 3
    h = batch.pack(features).at[10:].set(np.nan)
    pool = lambda h: nd.matmul(batch.members, h, reduce=reduce)
    want = np.stack([getattr(x, reduce)(0) if len(x) else np.zeros(2, "f") for x in features])
    assert_same(pool(h), want, dense=True)
    assert not jax.grad(lambda h: pool(h).sum())(h)[10:].any()


@jax.jit
def take_four(batch, ids, where, x, y):
    sizes = {"rows": 21, "columns": 21, "nse": 90}
    return batch.take(ids, {"x": x}, where=where, column_features=[y], **sizes)


@pytest.mark.parametrize("shapes", [SQUARE, OBLONG], ids=["square", "oblong"])
@given(
    ids=st.lists(st.integers(-5, 4), min_size=4, max_size=4),
    where=st.lists(st.booleans(), min_size=4, max_size=4),
    seed=st.integers(0, 99),
)
def test_take_with_traced_ids(shapes, ids, where, seed):
    graphs = graphs_of(shapes, dense=(2,), seed=seed)
    columns = None if shapes is SQUARE else 13
    whole = nd.pack(graphs, rows=12, columns=columns, nse=40)
    x, y = features_of(graphs), features_of(graphs, axis=1)
    packed_y = rows_of(y, whole.matrix.shape[1])
    batch, by_row, by_column = take_four(
        whole, np.where(where, ids, 99), np.array(where), whole.pack(x), packed_y
    )
    pick = lambda xs: [xs[i] if kept else xs[i][:0] for i, kept in zip(ids, where, strict=True)]
    assert_holds(batch, [g if k else g[:, :0] for g, k in zip(pick(graphs), where, strict=True)])
    assert_same((by_row["x"], by_column), [rows_of(pick(z), 21) for z in (x, y)], dense=True)


@pytest.mark.parametrize("ids", [[4, 0, 0, -3], [1], [3, 1]])
def test_concrete_ids_give_exact_sizes(ids, backend):
    graphs = graphs_of()
    batch, chosen = nd.pack(graphs).take(ids), [graphs[i] for i in ids]
    assert_holds(batch, chosen)
    assert batch.matrix.shape == diagonal(chosen).shape
    assert batch.matrix.nse == sum(map(np.count_nonzero, chosen))
    assert len(batch.take([])) == 0


def test_the_transpose_swaps_rows_and_columns():
    graphs = graphs_of(OBLONG)
    assert_holds(nd.pack(graphs).T, [g.T for g in graphs])
    assert_holds(nd.pack(graphs).T.take([2, 1, 0]), [graphs[i].T for i in (2, 1, 0)])


@pytest.mark.parametrize(
    "ids, sizes, message",
    [
        ([2, 2], {"rows": 7, "nse": 40}, "needs 8 rows, but rows=7"),
        ([2, 2], {"rows": 8, "nse": 3}, r"needs \d+ entries, but nse=3"),
        ([0, 5], {"rows": 8, "nse": 40}, "out of range for 5 graphs"),
        ([-6, 0], {"rows": 8, "nse": 40}, "out of range for 5 graphs"),
    ],
)
def test_what_does_not_fit_raises(ids, sizes, message, backend):
    whole = nd.pack(graphs_of())
    x = whole.pack(features_of(graphs_of()))
    with pytest.raises((nd.CapacityError, IndexError), match=message):
        whole.take(ids, **sizes)
    for part in (lambda b, x: x, lambda b, x: b.matrix.data, lambda b, x: b.sizes):
        with pytest.raises(WHEN_RUN, match=message):
            take = jax.jit(lambda ids, part=part: part(*whole.take(ids, x, **sizes)))
            jax.block_until_ready(take(np.array(ids)))


@pytest.mark.parametrize("shapes", [SQUARE, OBLONG], ids=["square", "oblong"])
@pytest.mark.parametrize("count", [33, 700, 2100])
def test_long_mini_batches(shapes, count):
    """A GPU sums the sizes in steps of 32, reads ids in steps of 256, and hands many to XLA."""
    rng, graphs = np.random.default_rng(0), graphs_of(shapes)
    whole, ids, where = nd.pack(graphs), rng.integers(-5, 5, count), rng.random(count) < 0.9
    capacity = whole.capacity([ids[where]])
    take = lambda **sizes: jax.jit(lambda b, i, w: b.take(i, where=w, **sizes))(whole, ids, where)
    matrix = take(**capacity).matrix
    assert (
        matrix.to_scipy() != sp.block_diag([sp.coo_array(graphs[i]) for i in ids[where]])
    ).nnz == 0
    name = "nse" if shapes is SQUARE else "columns"
    with pytest.raises(WHEN_RUN, match=f"needs {capacity[name]} .* larger {name}"):
        take(**capacity | {name: capacity[name] - 1}).matrix.block_until_ready()


def test_a_total_that_wraps_round_raises():
    whole = nd.pack([sp.csr_array((2**16, 2**16), dtype="f")])
    with pytest.raises(WHEN_RUN, match="but rows=8"):
        take = jax.jit(lambda ids: whole.take(ids, rows=8, nse=1).sizes)
        jax.block_until_ready(take(np.zeros(2**16, np.int32)))


def test_traced_sizes_are_checked():
    graphs = graphs_of()
    batched, sizes = sparse_from(padded(graphs, (4, 4)), 1), np.array(SQUARE)[:, 0]
    for run, message in [
        (lambda a, n: nd.pack(a, sizes=n, rows=9), "needs 10 (rows|columns)"),
        (lambda a, n: nd.pack(a, sizes=n, nse=2), "but nse=2"),
        (lambda a, n: nd.pack(a, sizes=n // 2), "cover every entry"),
        (lambda a, n: nd.pack(a, sizes=n + 1), "within the shape"),
        (lambda a, n: nd.pack(a, sizes=n).to_batched(shape=(3, 4)), "needs 4 rows"),
        (lambda a, n: nd.pack(a, sizes=n).to_batched(nse=1), "but nse=1"),
        (lambda a, n: nd.pack(a, sizes=n).pack(np.ones((5, 3))), "padded to 3"),
        (lambda a, n: nd.pack(a, sizes=n, rows=10).unpack(np.ones(10), size=3), "size is 3"),
    ]:
        for function in (run, jax.jit(run)):
            with pytest.raises(WHEN_RUN, match=message):
                jax.block_until_ready(function(batched, sizes))


def test_capacities_suffice_and_are_tight():
    graphs = graphs_of()
    whole, counts = nd.pack(graphs), [np.count_nonzero(g) for g in graphs]
    assert whole.capacity(2) == {"rows": 7, "nse": sum(sorted(counts)[-2:])}
    assert whole.capacity(9) == {"rows": 10, "nse": sum(counts)}
    assert whole.capacity(3, repeats=True) == {"rows": 12, "nse": 3 * max(counts)}
    assert whole.capacity([[0, 0], [4]]) == {"rows": 6, "nse": max(2 * counts[0], counts[4])}
    assert whole.capacity([[1]]) == {"rows": 1, "nse": 1}
    assert nd.pack(graphs_of(OBLONG)).capacity(2)["columns"] == 8


def test_gradients_reach_edge_values_and_features(backend):
    graphs, ids = graphs_of(), [2, 0, 2]
    sparse, features = [sparse_from(g) for g in graphs], features_of(graphs)

    def by_packing(values, features, ids):
        whole = nd.pack([a.with_data(v) for a, v in zip(sparse, values, strict=True)], rows=11)
        batch, h = whole.take(ids, whole.pack(features), rows=12, nse=40)
        return ((batch.matrix @ (batch.matrix @ h)) ** 2).sum()

    def one_by_one(values, features):
        dense = [a.with_data(v).todense() for a, v in zip(sparse, values, strict=True)]
        return sum(((dense[i] @ dense[i] @ features[i]) ** 2).sum() for i in ids)

    values = [a.data for a in sparse]
    got = jax.jit(jax.grad(by_packing, (0, 1)))(values, features, np.array(ids))
    assert_same(got, jax.jit(jax.grad(one_by_one, (0, 1)))(values, features), dense=True)


def test_an_epoch_under_scan_vmap_and_shard_map():
    graphs = graphs_of()
    features, whole = features_of(graphs), nd.pack(graphs)
    batches, x = np.array([[4, 0], [2, 3], [1, 0], [2, 4]]), whole.pack(features)
    take = lambda ids: whole.take(ids, x, **whole.capacity(batches))
    pool = lambda batch, h: batch.members @ (batch.matrix @ h)
    want = np.stack([(g @ z).sum(0) for g, z in zip(graphs, features, strict=True)])[batches]
    assert_same(jax.lax.map(lambda ids: pool(*take(ids)), batches), want, dense=True)
    stacked = jax.jit(jax.vmap(take))(batches)
    assert_same(pool(*stacked), want, dense=True)
    assert_same(jax.lax.map(lambda pair: pool(*pair), stacked), want, dense=True)
    with pytest.raises(ValueError, match="vmap or scan"):
        stacked[0].take([0])
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    each = jax.vmap(lambda ids: pool(*take(ids)))
    sharded = jax.shard_map(each, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert_same(jax.jit(sharded)(batches), want, dense=True)


def test_another_matrix_on_the_same_graphs():
    graphs = graphs_of()
    whole = nd.pack(graphs, rows=12)
    doubled = whole.with_matrix(whole.matrix.with_data(2 * whole.matrix.data))
    assert_holds(doubled.take([4, 2]), [2 * graphs[4], 2 * graphs[2]])
    squared = whole.with_matrix(whole.matrix @ whole.matrix)
    assert_holds(squared.take([2, 0]), [graphs[i] @ graphs[i] for i in (2, 0)])
    for stray in (nd.eye(12), nd.asarray(np.diag(np.arange(11) == 2, 1))):
        for replace in (nd.PackedBatch.with_matrix, jax.jit(nd.PackedBatch.with_matrix)):
            with pytest.raises(WHEN_RUN, match="joins two graphs"):
                jax.block_until_ready(replace(whole, stray))


@pytest.mark.jax_facing
def test_pickling_and_one_tree_structure_for_one_capacity():
    graphs = graphs_of()
    whole = nd.pack(graphs, rows=12, nse=40)
    assert_holds(pickle.loads(pickle.dumps(whole)), graphs)
    others = nd.pack(graphs_of(seed=9)[::-1], rows=12, nse=40), whole.take([0], rows=12, nse=40)
    assert all(jax.tree.structure(other) == jax.tree.structure(whole) for other in others)
    assert "5 graphs" in repr(whole) and repr(jax.tree.map(lambda _: None, whole))


@pytest.mark.jax_facing
def test_a_serialised_export():
    graphs = graphs_of()
    whole = nd.pack(padded(graphs, (4, 4)), sizes=np.array(SQUARE)[:, 0])
    with nd.backend("portable"):
        exported = jax.export.export(jax.jit(lambda b: b.T))(whole)
    batch = jax.export.deserialize(exported.serialize()).call(whole)
    assert_same(batch.to_batched(), padded(graphs, (4, 4)).swapaxes(1, 2))


def test_fixed_patterns():
    graphs = graphs_of()
    whole = nd.pack([sparse_from(g).fix_pattern() for g in graphs])
    assert_holds(whole.with_matrix(whole.matrix.fix_pattern()).take([2, 0]), [graphs[2], graphs[0]])


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.complex128])
def test_dtypes_and_wide_indices(dtype, x64):
    graphs = [g.astype(dtype) for g in graphs_of()]
    wide = nd.pack([nd.asarray(g, index_dtype=np.int64) for g in graphs[:1]] + graphs[1:])
    for whole in (nd.pack(graphs), wide):
        batch = jax.jit(lambda b, ids: b.take(ids, rows=9, nse=30))(whole, np.array([2, 0]))
        assert_holds(batch, [graphs[2], graphs[0]])
        assert_same(whole.to_batched(), padded(graphs, (4, 4)))
    assert batch.matrix.indices.dtype == np.int64


def test_bad_input_is_named():
    graphs = graphs_of()
    whole, corrupt = nd.pack(graphs), sp.csr_array(graphs[0])
    corrupt.indices[0] = 3
    for call, error, message in [
        (lambda: nd.pack([]), ValueError, "at least one"),
        (lambda: nd.pack(nd.eye(3)), ValueError, r"pass \[graph\]"),
        (lambda: nd.pack([np.ones(3)]), ValueError, "must be a matrix"),
        (lambda: nd.pack([corrupt]), ValueError, "ind"),
        (lambda: nd.pack([np.ones((2, 2)), np.ones((2, 2, 3))]), ValueError, "edge features"),
        (lambda: nd.pack([nd.eye(2) + 1]), ValueError, "fill value"),
        (lambda: nd.pack(graphs, sizes=[1] * 5), ValueError, "batched array"),
        (lambda: nd.pack(graphs, rows=9), nd.CapacityError, "needs 10 rows"),
        (lambda: nd.pack(graphs, nse=1), nd.CapacityError, "but nse=1"),
        (lambda: nd.pack(graphs, rows=12, columns=13), ValueError, "square"),
        (lambda: whole.pack(features_of(graphs)[::-1]), ValueError, "graph 0 has 3 nodes"),
        (lambda: whole.pack(features_of(graphs)[1:]), ValueError, "features for 4"),
        (lambda: whole.take([0], np.ones(5)), ValueError, "10 rows"),
        (lambda: whole.take([0.0]), TypeError, "integers"),
        (lambda: whole.take([[0]]), ValueError, "vector"),
        (lambda: jax.jit(whole.take)(np.array([0])), nd.CapacityError, "batch.capacity"),
        (lambda: jax.jit(lambda b: b.take([0], rows=9, nse=0))(whole), nd.CapacityError, "nse=0"),
        (lambda: jax.jit(lambda b: b.unpack(np.ones(10)))(whole), TypeError, "size="),
        (lambda: jax.jit(lambda b: b.capacity(2))(whole), TypeError, "outside jit"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lazy", [iter, lambda graphs: dict(enumerate(graphs)).values()])
def test_graphs_may_come_from_any_iterable(lazy):
    for size in (2, 2, 3):
        packed = nd.pack(lazy([nd.eye(size), nd.eye(1)]))
        np.testing.assert_array_equal(packed.matrix.todense(), np.eye(size + 1))
