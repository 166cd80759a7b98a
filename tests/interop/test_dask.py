"""Dask arrays of sparse chunks give NumPy's values, on threads and on a cluster."""

import contextlib
import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import dense_values, layouts, sparse_from, stored_cells
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd
from ndsparse._ops.common import in_numpy
from ndsparse._run import route

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

X = dense_values((6, 5), density=0.4)
X[:4, :3] = 0
WITH_NAN = np.where(np.arange(30).reshape(6, 5) % 7 == 0, np.nan, X)
WITH_NAN[:4, 1] = np.nan
W = dense_values((5, 2), density=1)
CHUNKS = (4, 3)


def chunked(dense, chunks=CHUNKS, **options):
    return da.from_array(nd.asarray(dense, **options), chunks)


def assert_equals(lazy, expected, is_sparse=True):
    result = lazy.compute()
    assert nd.issparse(result) == is_sparse
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(nd.asnumpy(result), expected, rtol=1e-5, atol=1e-5)


@pytest.fixture(autouse=True)
def on_threads():
    # Dask's threads would not see a context of this one.
    earlier = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "allow")
    with dask.config.set(scheduler="threads", num_workers=4):
        yield
    jax.config.update("jax_numpy_rank_promotion", earlier)


@pytest.fixture
def compilations():
    events = []
    listener = lambda name, *_, **__: events.append(name.endswith("backend_compile_duration"))
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield lambda: sum(events)
    jax.monitoring.unregister_event_duration_listener(listener)


SPARSE = {
    "sum": lambda x: x.sum(0),
    "sums with unlike fill values": lambda x: (x + 1).sum(0),
    "mean": lambda x: x.mean(1, keepdims=True),
    "var": lambda x: x.var(0, ddof=1),
    "var with a fill value": lambda x: (x + 1).var(0),
    "max": lambda x: x.max(0),
    "argmax": lambda x: x.argmax(0),
    "count": lambda x: (x > 0).sum(0),
    "tensordot": lambda x: np.tensordot(x, x, (0, 0)),
    "diagonal": lambda x: np.diagonal(x, 1),
    "times a whole array": lambda x: nd.asarray(X) * x if isinstance(x, da.Array) else X * x,
}
DENSE = {
    "total": lambda x: x.sum(),
    "std": lambda x: x.std(),
    "argmin": lambda x: x.argmin(),
    "tensordot": lambda x: np.tensordot(x, W, 1),
    "matmul": lambda x: x @ W,
    "einsum": lambda x: np.einsum("jk,ij->ki", W, x),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_results(name):
    assert_equals(SPARSE[name](chunked(X)), SPARSE[name](X))


@pytest.mark.parametrize("name", DENSE)
def test_dense_results(name):
    assert_equals(DENSE[name](chunked(X)), DENSE[name](X), is_sparse=False)


def test_higher_moments():
    assert_equals(da.moment(chunked(X), 3, axis=0), ((X - X.mean(0)) ** 3).mean(0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_xarray_skips_nan():
    xarray = pytest.importorskip("xarray")
    labelled = xarray.DataArray(chunked(WITH_NAN), dims=("time", "place"))
    assert_equals(labelled.mean("time").data, np.nanmean(WITH_NAN, 0))
    assert_equals(labelled.var("time").data, np.nanvar(WITH_NAN, 0))
    assert_equals(labelled[:4].mean("time").data, np.nanmean(WITH_NAN[:4], 0))


def test_statistics_cost_the_entries_and_not_the_cells():
    size, values = 10**6, np.float32([2, 6])
    a = nd.from_coords(([0, 3], [5, 5], [7, 7]), values, (4, size, size))
    x, column = da.from_array(a, (2, -1, -1)), np.float32([2, 0, 0, 6])
    for result, expected in (np.nanmean(x, 0), column.mean()), (x.var(0), column.var()):
        result = result.compute()
        assert result.nnz == 1 and result[5, 7] == pytest.approx(expected)


@pytest.mark.parametrize(("n_batch", "n_dense", "format"), layouts(2))
def test_rechunking_in_every_layout(n_batch, n_dense, format):
    x = da.from_array(sparse_from(X, n_batch, n_dense, format), CHUNKS)
    assert_equals(x.rechunk((6, 2)), X)


def test_chunks_of_a_fixed_pattern():
    x = da.from_array(nd.asarray(X), CHUNKS).map_blocks(lambda chunk: chunk.fix_pattern())
    assert_equals(x.rechunk((3, 5)), X)


def test_tensordot_does_not_join_the_summed_axis(monkeypatch):
    shapes, lookup = [], da.dispatch.tensordot_lookup
    multiply = lookup.dispatch(nd.BCOO)
    spy = lambda a, b, axes: shapes.append(a.shape) or multiply(a, b, axes=axes)
    monkeypatch.setitem(lookup._lookup, nd.BCOO, spy)
    assert_equals(da.tensordot(chunked(X), W, 1), X @ W, is_sparse=False)
    assert max(shapes) == CHUNKS


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="NumPy moves only chunks on a CPU")
def test_chunks_with_unlike_numbers_of_entries_share_their_programs(compilations):
    dense = dense_values((12 * 70, 70), density=0.2)
    x, weights = chunked(dense, (70, 35)), dense_values((70, 2), density=1)
    assert_equals(x.rechunk((100, 70)), dense)
    assert compilations() == 0
    with dask.config.set(scheduler="synchronous"):
        assert_equals(da.tensordot(x, weights, 1), dense @ weights, is_sparse=False)
        assert_equals(x.var(1), dense.var(1))
    assert compilations() < x.npartitions / 2


def test_separable_weights_never_meet_each_other():
    # Their product would have 2^40 entries.
    size = 2**10
    weights, field = nd.asarray(np.ones((size, size), "f")), dense_values((size, size))
    result = nd.einsum("yx,yY,xX->YX", field, weights, weights)
    np.testing.assert_array_equal(result, np.full((size, size), field.sum()))


def assert_alike(a, b):
    assert (type(a), a.shape, a.nse) == (type(b), b.shape, b.nse)
    assert stored_cells(a) == stored_cells(b)
    np.testing.assert_array_equal(a.todense(), b.todense())


@given(st.data())
def test_windows_and_joins_in_numpy_agree_with_the_programs(data):
    shape, n_dense, format = data.draw(
        st.sampled_from([((5, 6), 0, "bcsr"), ((5, 4, 3), 0, "bcoo"), ((5, 6, 2), 1, "bcsr")])
    )
    dense = dense_values(shape, density=0.3)
    a = sparse_from(dense, 0, n_dense, format)
    ends = lambda size: st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted)
    key = tuple(slice(*data.draw(ends(size) | st.just([0, size]))) for size in shape)
    axis = data.draw(st.integers(0, 1))

    def work():
        window = a[key]
        return window, nd.concatenate([a, a[(slice(None),) * axis + key[axis : axis + 1]]], axis)

    with route.forced("host"):
        window, joined = work()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(in_numpy, "_is_plain", lambda _: False)
            for ours, theirs in zip((window, joined), work(), strict=True):
                assert_alike(ours, theirs)
    np.testing.assert_array_equal(window.todense(), dense[key])
    part = dense[(slice(None),) * axis + key[axis : axis + 1]]
    np.testing.assert_array_equal(joined.todense(), np.concatenate([dense, part], axis))


def test_threads_share_the_caches_of_eager_calls():
    """One signature with many outcomes passes from the host to programs and to replays."""
    denses = [np.roll(X, shift) for shift in range(4)]
    arrays = [nd.asarray(x) for x in denses]

    def work(turn):
        i, j = turn % 4, turn // 4 % 4
        result = (arrays[i] * float(turn) + arrays[j]).sum(0)
        np.testing.assert_array_equal(result.todense(), (denses[i] * turn + denses[j]).sum(0))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(1, 200)))
    finally:
        sys.setswitchinterval(interval)


def test_sizes_count_buffers_and_compute_nothing():
    from dask.sizeof import sizeof

    a = nd.asarray(np.ones((40, 50), "f"))
    transposed = a.T
    for x in (a, transposed, a.fix_pattern()):
        assert a.nbytes <= sizeof(x) < a.nbytes + 1000
    assert transposed._held is None
    assert sizeof(a.todense()) >= 40 * 50 * 4


def test_tokens_follow_the_contents():
    a = nd.asarray(X[:5])
    token = lambda x: dask.tokenize.tokenize(x, ensure_deterministic=True)
    assert token(a) == token(nd.asarray(X[:5])) == token(pickle.loads(pickle.dumps(a)))
    others = [a, 2 * a, a.T, a.with_fill(1), a.to_bcsr(), nd.pad(a, (0, 1)), a.astype("int32")]
    assert len(set(map(token, others))) == len(others)


def test_buffers_leave_without_a_copy_and_arrive_as_the_arrays_own():
    dense = dense_values((200, 200))
    a, buffers = nd.asarray(dense), []
    stream = pickle.dumps([a, 2 * a], 5, buffer_callback=buffers.append)
    addresses = [np.asarray(x).ctypes.data for x in buffers]
    assert len(stream) < 2000 and len(buffers) == 3
    if jax.default_backend() == "cpu":
        assert {a.data.unsafe_buffer_pointer(), a.indices.unsafe_buffer_pointer()} < {*addresses}
    received = [bytearray(x) for x in buffers]
    loaded, doubled = pickle.loads(stream, buffers=received)
    for x in received:
        x[:] = bytes(len(x))
    assert isinstance(loaded.data, jax.Array) and loaded.indices is doubled.indices
    np.testing.assert_array_equal(loaded.todense(), dense)
    assert copy.copy(a).data is a.data
    np.testing.assert_array_equal(copy.deepcopy(a).todense(), dense)


@contextlib.contextmanager
def client_of(folder, **options):
    distributed = pytest.importorskip("distributed")
    memory = {f"distributed.worker.memory.{x}": False for x in ("spill", "pause", "terminate")}
    with (
        dask.config.set(memory),
        distributed.LocalCluster(
            threads_per_worker=1,
            local_directory=folder,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_worker_process_spills_chunks(tmp_path):
    """This process imported ndsparse before Dask. The worker meets it later, in a pickle."""
    dense = dense_values((400, 100))
    with client_of(tmp_path, n_workers=1, processes=True, memory_limit=200_000) as client:
        x = chunked(dense, (100, 100)).persist()
        assert_equals(x, dense)
        assert sum(client.nbytes(summary=False).values()) >= 12 * np.count_nonzero(dense)
        assert sum(client.run(lambda dask_worker: len(dask_worker.data.slow)).values()) > 0
        assert_equals(x.mean(0), dense.mean(0))
        with jax.enable_x64(True):
            wide = nd.asarray(np.float64([[0, 1 + 1e-12]]))
            nd.save(tmp_path / "wide.h5", wide)
            lazy = nd.load(tmp_path / "wide.h5", chunks=1)
            for task in (client.submit(pickle.loads, pickle.dumps(wide)), client.compute(lazy)):
                with pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
                    task.result()


def test_workers_exchange_shards(tmp_path):
    with client_of(tmp_path, n_workers=2, processes=False):
        assert_equals(chunked(X, (2, 5)).rechunk((6, 2), method="p2p"), X)
