"""`ndsparse.pydata` beside dense NumPy, and beside pydata `sparse` for its files and names."""

import copy
import io
import pickle
import subprocess
import sys

import jax
import numpy as np
import opt_einsum
import pytest
import scipy.sparse
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd
import ndsparse.pydata as sparse

SHAPE = (3, 4, 5)


def cells(shape=SHAPE, seed=0, dtype=float, fill=0):
    rng = np.random.default_rng(seed)
    values = (10 * rng.normal(size=shape)).astype(dtype)
    return np.where(rng.random(shape) < 0.4, values, np.array(fill, dtype))


def assert_same(got, expected, kind=sparse.SparseArray):
    """To a precision that float32 would miss."""
    assert isinstance(got, kind)
    if kind is not np.ndarray:
        dense, listed = got.todense(), got.asformat("coo")
        if got.ndim:
            np.testing.assert_array_equal(dense[tuple(listed.coords)], listed.data)
            assert listed.coords.shape == (got.ndim, got.nnz)
        got = dense
    assert type(got) is np.ndarray and got.flags.writeable
    np.testing.assert_allclose(got, expected, rtol=1e-13, atol=1e-13, strict=True)


# x and y are sparse, and so is the column c. n is x in int32, and d is dense.
SPARSE_RESULTS = """
    x + y; x * y; x - c; x * c; c * y[0, 0]; x * d; x * d[0, 0]; x / (1 + d * d); x + 1; n / 3
    n // 2; n * 2**20 * np.int64(2**20); x.astype("f4") + n; np.exp(x); x > y; np.where(c > 0, x, y)
    scipy.special.erf(x); np.divmod(n, 3)[1]; x.clip(-1, 2); x.round(1); np.real(x * 1j + y)
    x.sum(); x.sum(axis=(0, 2), keepdims=True); n.sum(axis=1); n.mean(axis=0); x.var(axis=1, ddof=1)
    np.max(x, axis=2); (x > 0).any(axis=0); np.argmax(x, axis=1); np.nanmean(x / x, axis=0)
    np.bitwise_or.reduce(n, axis=1); x / x.sum(); x.sum().reshape((1, 1)); x.T; x.reshape((-1, 5))
    x[1]; x[:, ::-1, 1:]; x[[0, 2], [1, 3]]; x[1, 2, 3, None]; np.moveaxis(x, 0, -1); np.triu(x)
    np.stack([x, y], 1); np.concatenate([x, n], 2); np.roll(x, 2, 1); np.pad(x, 1); np.diff(x, 2)
    np.sort(x, axis=1); np.broadcast_to(c, x.shape); np.take(x, [2, 0], axis=1); np.ones_like(n)
    x[0] @ y[0].T; np.tensordot(x, n, ((0, 1), (0, 1))); np.einsum("ijk,jk->i", x, d[0])
    np.kron(x[0], y[0]); np.outer(x[0, 0], d[0, 0]); x[0, 0] @ d[0, 0]; np.vecdot(x, y)
"""
DENSE_RESULTS = "x + d; x @ d[0].T; d[0] @ n[0].T; np.tensordot(x, d, 3); np.argwhere(x)"


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def both_ways(expression, format):
    operands = {"x": cells(), "y": cells(seed=1), "c": cells((3, 4, 1), 2), "n": cells(dtype="i4")}
    others = {"np": np, "scipy": scipy, "d": np.random.default_rng(3).normal(size=SHAPE)}
    converted = {name: sparse.asarray(x, format=format) for name, x in operands.items()}
    with np.errstate(invalid="ignore"):
        return eval(expression, converted | others), eval(expression, operands | others)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("expression", expressions(SPARSE_RESULTS))
def test_sparse_results_have_numpys_values_and_dtypes(expression):
    assert_same(*both_ways(expression, "coo"), sparse.COO)
    assert not jax.enable_x64.value


@pytest.mark.parametrize("expression", expressions(DENSE_RESULTS))
def test_dense_results_are_numpy_arrays(expression):
    assert_same(*both_ways(expression, "coo"), np.ndarray)


@pytest.mark.parametrize("format", [sparse.GCXS, sparse.DOK])
@pytest.mark.parametrize("expression", ["x[0] * (y[0] > 1)", "x.sum(axis=1)", "x.T"])
def test_results_keep_the_format(expression, format):
    assert_same(*both_ways(expression, format), format)


@given(
    st.lists(st.sampled_from([(2, 3), (2, 1), (3,), ()]), min_size=3, max_size=3),
    st.lists(st.sampled_from([0, 0, 1, np.nan, np.inf]), min_size=3, max_size=3),
    st.integers(0, 99),
)
def test_any_function_of_operands_that_broadcast(shapes, fills, seed):
    function = lambda a, b, c: np.where(a > 0, a * b, np.fmin(b, c))
    dense = [cells(shapes[i], seed + i, fill=fills[i]) for i in range(3)]
    arrays = map(sparse.COO.from_numpy, dense, fills)
    with np.errstate(invalid="ignore"):
        assert_same(sparse.elemwise(function, *arrays), function(*dense))


def test_a_column_is_not_spread_over_a_huge_matrix():
    matrix = sparse.COO([[1, 5], [2, 10**11]], [2.0, 3.0], (10**12, 10**12))
    column = sparse.COO([[1, 7], [0, 0]], [-4.0, 5.0], (10**12, 1))
    product = matrix * column
    assert product.coords.tolist() == [[1], [2]] and product.data.tolist() == [-8]


def test_nan_times_an_absent_cell_is_nan():
    x, y = np.array([[np.nan, 1], [0, 2]]), np.array([[0, 3.0], [0, 4]])
    a, b = sparse.COO(x), sparse.COO(y)
    assert_same(a * b, x * y)
    assert_same(sparse.einsum("ij,kj->ki", a, b), np.einsum("ij,kj->ki", x, y))


def test_a_result_that_would_outgrow_its_dense_operand_is_refused():
    with pytest.raises(ValueError, match="dense"):
        sparse.COO(cells()) + np.arange(5)


def test_results_store_neither_padding_nor_the_fill_value():
    x = sparse.COO([[0, 2, 2, 3]], [1.0, 2.0, 3.0, 0.0], (5,))
    assert (x.nnz, x.coords.tolist(), x.data.tolist()) == (3, [[0, 2, 3]], [1, 5, 0])
    assert ((x - x).nnz, (x > 1).nnz, sparse.COO(x, prune=True).nnz) == (0, 1, 2)


def test_every_form_of_constructor():
    dense = cells((4, 5), dtype="i8") * (2**40 + 1)
    coords, data = np.array(dense.nonzero())[:, ::-1], dense[dense != 0][::-1]
    pairs, csc = list(zip(map(tuple, coords.T), data, strict=True)), scipy.sparse.csc_array(dense)
    with jax.enable_x64(True):
        own = nd.asarray(dense, n_batch=1)
    for x in (
        *(sparse.COO(source) for source in (dense, csc, own, sparse.DOK(dense))),
        *(sparse.COO(items, shape=(4, 5)) for items in (pairs, dict(pairs), (data, tuple(coords)))),
        sparse.COO(coords, data, (4, 5)),
        sparse.COO.from_iter(iter(pairs), (4, 5)),
        sparse.COO.from_numpy(dense, fill_value=data[0]),
        sparse.GCXS((csc.data, csc.indices, csc.indptr), (4, 5)),
        sparse.GCXS.from_scipy_sparse(csc),
        sparse.DOK((4, 5), dict(pairs)),
    ):
        np.testing.assert_array_equal(x.todense(), dense, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.COO([[0, 3]], [1, 2], (3,)),
        lambda: sparse.COO([[0, -1]], [1, 2], (3,)),
        lambda: sparse.COO([[0.5, 1]], [1, 2], (3,)),
        lambda: sparse.COO([[0, 1]], [1, 2, 3], (3,)),
        lambda: sparse.COO([[0, 1]], [1, 2], (3, 3)),
        lambda: sparse.COO([[0]], [1], (300,), idx_dtype="u1"),
        lambda: sparse.GCXS(([1], [2], [0, 1, 1]), (2, 2)),
        lambda: sparse.GCXS(np.eye(2), compressed_axes=(0, 1)),
        lambda: sparse.concatenate([sparse.eye(2), sparse.eye(2) + 1]),
        lambda: sparse.random((2, 2), density=0.5, nnz=1),
        lambda: (sparse.eye(2) + 1).to_scipy_sparse(),
    ],
)
def test_bad_input_raises(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize("state", [0, np.random.default_rng(0), np.random.RandomState(0)])
def test_random(state):
    draw = lambda **options: sparse.random((20, 10), random_state=copy.deepcopy(state), **options)
    assert draw(density=0.1).nnz == 20
    assert_same(draw(nnz=7), draw(nnz=7).todense(), sparse.COO)
    x = draw(nnz=7, data_rvs=lambda n: np.arange(1, n + 1), format="gcxs", fill_value=-1)
    assert isinstance(x, sparse.GCXS) and x.sum() == 28 - 193


def test_in_place_operators_change_the_array_but_not_its_copies():
    x = other_name = sparse.COO(cells())
    copied, transposed = x.copy(), x.T
    x += x
    x *= 2
    assert_same(other_name, 4 * cells())
    assert_same(copied, cells())
    assert_same(transposed, cells().T)
    whole = sparse.COO(cells(dtype="i4"))
    with pytest.raises(TypeError, match="cast"):
        whole /= 2


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_writes_to_the_values_are_followed(format):
    dense = cells((4, 5))
    x = sparse.asarray(dense, format=format)
    earlier, view = x.copy(), x.data[:]
    for factor in (2, 4):
        view *= 2
        assert_same(x.T, factor * dense.T)
    x.data[x.data < 0] = 0
    assert_same(x, 4 * dense.clip(0))
    x.data, x.fill_value = np.ones(x.nnz, "i1"), 7
    assert_same(x, np.where(dense != 0, 1, 7).astype("i1"))
    assert_same(earlier, dense)


def test_writes_to_the_coordinates_are_followed():
    dense = cells((4, 5))
    x = sparse.COO(dense)
    x.coords[0] = 3 - x.coords[0]
    assert_same(x, dense[::-1])
    keep = x.data > 0
    x.coords = x.coords[:, keep]
    x.data = x.data[keep]
    assert_same(x, dense[::-1].clip(0))


def test_assignment_to_a_dok():
    x, dense = sparse.DOK(SHAPE, dtype="i8"), np.zeros(SHAPE, "i8")
    for key, value in [
        ((1, -1, 2), 2**40),
        (np.s_[:2, 1, ::-2], [1, 2, 3]),
        (([0, 2], [3, 3], [1, 4]), [5, 6]),
        (np.s_[..., 4], 0),
    ]:
        x[key] = dense[key] = value
    assert_same(x, dense, sparse.DOK)
    assert (x.nnz, x[1, 3, 2], x[2, 2, 2]) == (np.count_nonzero(dense), 2**40, 0)
    with pytest.raises(IndexError):
        x[3, 0, 0] = 1


@pytest.mark.parametrize("format", ["coo", "gcxs", "dok"])
@pytest.mark.parametrize("shape", [SHAPE, (4,), ()])
def test_pickles_keep_64_bits(format, shape):
    dense = cells(shape, fill=0.1)
    x = sparse.COO.from_numpy(dense, 0.1).asformat(format)
    assert_same(pickle.loads(pickle.dumps(x)), dense, type(x))


def test_a_new_process_opens_a_pickle_and_keeps_its_settings():
    program = (
        "import pickle, sys, jax; cls, x = pickle.load(sys.stdin.buffer); "
        "loaded = {'sparse', 'dask'} & {*sys.modules}; "
        "print(isinstance(x, cls), x.dtype, jax.enable_x64.value, loaded)"
    )
    stored = pickle.dumps((sparse.COO, sparse.eye(2)))
    done = subprocess.run([sys.executable, "-c", program], input=stored, capture_output=True)
    assert done.stdout.strip() == b"True float64 False set()", done.stderr


@pytest.mark.parametrize("axes", [None, (0, 2)])
def test_files_and_buffers_are_pydatas(axes):
    pydata = pytest.importorskip("sparse")
    dense, there, back = cells(fill=0.5), io.BytesIO(), io.BytesIO()
    x = sparse.COO.from_numpy(dense, 0.5)
    x = x.asformat("gcxs", compressed_axes=axes) if axes else x
    sparse.save_npz(there, x)
    theirs = pydata.load_npz(io.BytesIO(there.getvalue()))
    pydata.save_npz(back, theirs)
    ours = sparse.load_npz(io.BytesIO(back.getvalue()))
    assert_same(ours, dense, type(x))
    if axes:
        rows = scipy.sparse.csr_array((dense - 0.5).transpose(0, 2, 1).reshape(15, 4))
        assert ours.compressed_axes == theirs.compressed_axes == axes
        np.testing.assert_array_equal(ours.indptr, rows.indptr)
        np.testing.assert_array_equal(ours.indices, rows.indices)


def test_every_name_of_pydata_is_here():
    pydata = pytest.importorskip("sparse")
    assert set(pydata.__all__) <= set(sparse.__all__)
    for name in ("COO", "GCXS", "DOK"):
        public = {x for x in dir(getattr(pydata, name)) if not x.startswith("_")}
        missing = public - set(dir(getattr(sparse, name)(np.eye(2))))
        assert missing == ({"get_nodes", "from_nodes"} if name == "DOK" else set())


@pytest.mark.parametrize("name", ["coo", "gcxs", "csr", sparse.COO, sparse.GCXS])
def test_ndsparse_takes_the_format_names_wherever_it_takes_a_format(name):
    expected = nd.eye(2).asformat(name).format
    made = nd.asarray(np.eye(2), format=name), nd.eye(2, format=name, sparse_format=expected)
    assert [a.format for a in made] == [expected, expected]


def test_ndsparse_takes_these_arrays_with_its_usual_checks():
    own = nd.asarray(sparse.COO(cells()).T)
    assert isinstance(own, nd.BCOO)
    np.testing.assert_array_equal(own.todense(), cells().T.astype("f4"), strict=True)
    with pytest.raises(ValueError, match="does not fit int32"):
        nd.asarray(sparse.COO(np.array([0, 2**40])))


def test_opt_einsum_keeps_64_bits():
    x, b, c = cells(), cells((4, 2), 1, fill=1), cells((5, 2), 2, fill=1)
    result = opt_einsum.contract("ijk,jr,kr->ir", sparse.COO(x), b, c)
    np.testing.assert_allclose(sparse.asnumpy(result), np.einsum("ijk,jr,kr->ir", x, b, c), 1e-12)


@pytest.mark.parametrize(
    "expression",
    ["x.mean(axis=0)", "np.nanmean(x, axis=1)", "np.tensordot(x, x.T, 1)", "(x * x)[[3, 0]]"],
)
def test_as_chunks_of_dask(expression):
    da = pytest.importorskip("dask.array")
    dense = cells((4, 6))
    chunked = da.from_array(sparse.COO(dense), chunks=(2, 3))
    lazy = eval(expression, {"np": np, "x": chunked})
    assert_same(lazy.compute(scheduler="threads"), eval(expression, {"np": np, "x": dense}))


def test_dask_sees_the_contents_and_the_size():
    dask = pytest.importorskip("dask")
    x, tokenize = sparse.eye(1000), dask.base.tokenize
    assert tokenize(x) == tokenize(sparse.eye(1000)) != tokenize(2 * x)
    assert dask.sizeof.sizeof(x) >= 1000 * 16


def test_in_xarray():
    xr = pytest.importorskip("xarray")
    work = lambda x: (lambda a: a.where(a > 0, 0).mean("a").T.data)(xr.DataArray(x, dims=[*"abc"]))
    assert_same(work(sparse.COO(cells())), work(cells()))
