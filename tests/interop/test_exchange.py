"""Other libraries' arrays, NumPy's protocols, xarray, pickle, Optax and Orbax."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy

import ndsparse as nd

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta state|implicitly disabled)")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="shares host memory")

MATRIX = dense_values((4, 6))
CUBE = dense_values((2, 4, 3), seed=1)
HUGE = (10**9,) * 3


@pytest.fixture
def pydata():
    return pytest.importorskip("sparse")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_optional_libraries_are_not_imported():
    names = {"sparse", "torch", "h5py", "matplotlib", "optax", "jax.experimental.sparse"}
    code = f"import sys, ndsparse._methods; print(sorted({names} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-Pc", code], text=True).strip() == "[]"


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sparse", None)
    with pytest.raises(ModuleNotFoundError, match=r"ndsparse\[pydata\]"):
        sparse_from(MATRIX).to_pydata()


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_from_every_scipy_format(name, kind):
    a = nd.asarray(getattr(scipy.sparse, f"{name}_{kind}")(MATRIX))
    assert (a.format, a.dtype) == ("bcsr" if name == "csr" else "bcoo", np.float32)
    assert_same(a, MATRIX)


@pytest.mark.parametrize("layout", layouts(3), ids=str)
def test_to_scipy_from_every_layout(layout):
    there = sparse_from(CUBE, *layout).to_scipy()
    assert there.dtype == CUBE.dtype
    np.testing.assert_array_equal(there.toarray(), CUBE)
    assert_same(nd.asarray(there), CUBE)


def test_asarray_takes_a_layout():
    a = nd.asarray(scipy.sparse.coo_array(CUBE), format="bcsr", n_batch=1)
    assert (a.format, a.n_batch) == ("bcsr", 1)
    assert_same(a, CUBE)


def test_a_shared_pattern_is_spread(cls):
    one = sparse_from(MATRIX, format=cls.format)
    both = one.with_data(jnp.stack([one.data, 2 * one.data]))
    np.testing.assert_array_equal(both.to_scipy().toarray(), [MATRIX, 2 * MATRIX])


@on_cpu
def test_scipy_gets_read_only_views_or_a_copy(cls):
    a = sparse_from(MATRIX, format=cls.format)
    view, copy = a.to_scipy(copy=False), a.to_scipy()
    assert view.format == cls.format[1:]
    assert view.data.ctypes.data == a.data.unsafe_buffer_pointer()
    with pytest.raises(ValueError, match="read-only"):
        view.data[0] = 9
    copy.data[:] = 9
    assert_same(a, MATRIX)


def test_scipy_algorithms_accept_the_views(x64):
    dense = abs(dense_values((5, 5), np.float64)) + 20 * np.eye(5)
    view = sparse_from(dense, format="bcsr").to_scipy()
    np.testing.assert_allclose(dense @ scipy.sparse.linalg.spsolve(view, np.ones(5)), 1)
    paths = scipy.sparse.csgraph.dijkstra
    np.testing.assert_allclose(paths(view), paths(dense))


def test_huge_shapes_cross_without_densifying(pydata):
    coords = np.array([[0, 10**9 - 1]] * 3)
    a = nd.asarray(scipy.sparse.coo_array(([1.0, 2.0], tuple(coords)), shape=HUGE))
    np.testing.assert_array_equal(a.to_scipy().coords, coords)
    back = nd.asarray(a.to_pydata())
    assert back.shape == HUGE
    np.testing.assert_array_equal(back.indices, coords.T)


def test_64_bit_values_narrow_but_never_wrap():
    wide = lambda value, size=2: scipy.sparse.coo_array(([value], ([size - 1],)), shape=(size,))
    assert nd.asarray(wide(0.1)).dtype == np.float32
    with pytest.raises(ValueError, match="does not fit int32"):
        nd.asarray(wide(2**40))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        nd.asarray(wide(1.0, 2**33))
    with jax.enable_x64(True):
        back = nd.asarray(wide(2**40, 2**33)).to_scipy()
    assert (back.data.tolist(), back.coords[0].tolist()) == ([2**40], [2**33 - 1])


def test_what_scipy_cannot_hold_is_refused():
    a = sparse_from(MATRIX)
    with pytest.raises(ValueError, match=r"no fill value.*read 3"):
        a.with_fill(3).to_scipy()
    with pytest.raises(TypeError, match="bfloat16"):
        a.astype(jnp.bfloat16).to_scipy()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda a: a.to_scipy())(a)


@pytest.mark.parametrize("fill", [0, 2, np.nan])
@pytest.mark.parametrize("name", ["coo", "dok", "gcxs"])
def test_pydata_round_trip(pydata, name, fill):
    dense = np.where(CUBE == 0, np.float32(fill), CUBE)
    a = nd.asarray(pydata.COO.from_numpy(dense, fill_value=np.float32(fill)).asformat(name))
    assert a.nse == np.count_nonzero(dense != fill if fill == fill else CUBE)
    assert_same(a, dense)
    back = a.to_pydata()
    assert back.dtype == np.float32
    np.testing.assert_equal(back.fill_value, fill)
    np.testing.assert_array_equal(back.todense(), dense)


def test_pydata_compressed_axes_and_ranks(pydata):
    for dense, axes in [(CUBE, (1,)), (CUBE, (0, 2)), (MATRIX, (1,)), (MATRIX[0], None)]:
        assert_same(nd.asarray(pydata.GCXS.from_numpy(dense, compressed_axes=axes)), dense)
    rows = sparse_from(MATRIX, format="bcsr").to_pydata()
    assert isinstance(rows, pydata.GCXS) and isinstance(nd.asarray(rows), nd.BCSR)
    np.testing.assert_array_equal(rows.todense(), MATRIX)
    scalar = nd.asarray(pydata.COO.from_numpy(np.array(3.0)))
    assert scalar.item() == scalar.to_pydata().todense() == 3


def test_pydata_holds_one_fill_value(pydata):
    with pytest.raises(ValueError, match="batch elements differ"):
        sparse_from(CUBE, 1).with_fill(jnp.array([1.0, 2.0])).to_pydata()


@pytest.mark.parametrize("layout", [x for x in layouts(3) if x != (1, 0, "bcsr")], ids=str)
def test_torch_round_trip(torch, layout):
    there = sparse_from(CUBE, *layout).to_torch()
    assert there.dense_dim() == layout[1]
    np.testing.assert_array_equal(there.to_dense().cpu(), CUBE)
    back = nd.asarray(there)
    assert (back.n_dense, back.format) == layout[1:]
    assert_same(back, CUBE)


@pytest.mark.parametrize("name", ["csr", "csc", "bsr", "bsc"])
def test_from_batched_compressed_torch(torch, name):
    dense = np.stack([MATRIX, -2 * MATRIX])
    block = {"blocksize": (2, 3)} if name[0] == "b" else {}
    a = nd.asarray(torch.tensor(dense).to_sparse(layout=getattr(torch, f"sparse_{name}"), **block))
    assert a.n_batch == 1
    assert_same(a, dense)


def test_batched_torch_csr_needs_equal_counts(torch):
    even = np.stack([MATRIX, MATRIX[::-1]])
    np.testing.assert_array_equal(sparse_from(even, 1, 0, "bcsr").to_torch().to_dense().cpu(), even)
    with pytest.raises(ValueError, match=r"to_bcoo\(\)"):
        sparse_from(np.stack([MATRIX, 0 * MATRIX]), 1, 0, "bcsr").to_torch()


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "bool", "int8"])
def test_torch_keeps_dtypes(torch, dtype):
    dense = dense_values((4, 6), jnp.dtype(dtype))
    back = nd.asarray(sparse_from(dense).to_torch())
    assert back.dtype == dense.dtype
    assert_same(back, dense)


def test_an_array_fetched_to_the_host_goes_to_torch(torch):
    there = jax.device_get(sparse_from(MATRIX)).to_torch()
    np.testing.assert_array_equal(there.to_dense().cpu(), MATRIX)


def test_unchecked_torch_tensors(torch):
    make = lambda *args, **options: torch.sparse_coo_tensor(*args, (3,), **options)
    assert_same(
        nd.asarray(make([[2, 0, 2]], [1.0, 2, 4], requires_grad=True)),
        np.array([2, 0, 5]),
        dtype=np.float32,
    )
    with pytest.raises(ValueError, match="index 3 on an axis of size 3"):
        nd.asarray(make([[3]], [1.0], check_invariants=False))
    with pytest.raises(ValueError, match="does not fit int32"):
        nd.asarray(make([[0]], [2**40]))


@on_cpu
def test_torch_shares_values_only_on_request(torch, cls):
    a = sparse_from(MATRIX, format=cls.format)
    assert a.to_torch(copy=False).values().data_ptr() == a.data.unsafe_buffer_pointer()
    a.to_torch().values().zero_()
    assert_same(a, MATRIX)


@pytest.mark.parametrize("layout", ["strided", "sparse_coo", "sparse_csr", "sparse_csc"])
def test_writing_to_a_tensor_leaves_what_was_made_of_it(torch, layout):
    tensor = torch.tensor(MATRIX)
    if layout != "strided":
        tensor = tensor.to_sparse(layout=getattr(torch, layout))
    a = nd.asarray(tensor)
    (tensor if layout == "strided" else tensor.values()).zero_()
    if layout == "sparse_csr":
        tensor.col_indices().zero_(), tensor.crow_indices().zero_()
    assert_same(a, MATRIX)


def test_from_jax_experimental_sparse():
    old = pytest.importorskip("jax.experimental.sparse")
    coo, csr, csc = (scipy.sparse.coo_array(MATRIX).asformat(f) for f in ("coo", "csr", "csc"))
    compressed = lambda x: (x.data, x.indices, x.indptr)
    for x in [
        old.COO((coo.data, coo.row, coo.col), shape=MATRIX.shape),
        old.CSR(compressed(csr), shape=MATRIX.shape),
        old.CSC(compressed(csc), shape=MATRIX.shape),
        old.BCSR(compressed(csr), shape=MATRIX.shape),
    ]:
        assert_same(nd.asarray(x), MATRIX)
    batched = sparse_from(CUBE, 1, 1)
    unsorted = old.BCOO((batched.data[:, ::-1], batched.indices[:, ::-1]), shape=CUBE.shape)
    traced = jax.jit(nd.asarray)(unsorted)
    assert (traced.n_batch, traced.n_dense) == (1, 1)
    assert_same([traced, batched + unsorted], [CUBE, 2 * CUBE])


@pytest.mark.parametrize("library", ["scipy", "sparse", "torch"])
def test_mixed_expressions_stay_sparse(library):
    pytest.importorskip(library)
    a = sparse_from(MATRIX, spare=0)
    other = {"scipy": a.to_scipy, "sparse": a.to_pydata, "torch": a.to_torch}[library]()
    results = [a + other, other + a, a * other, a.T @ other]
    assert all(isinstance(x, nd.SparseArray) for x in results)
    assert_same(results, [2 * MATRIX, 2 * MATRIX, MATRIX**2, MATRIX.T @ MATRIX])


def test_scipy_on_the_left_names_the_remedy():
    a, s = sparse_from(MATRIX), scipy.sparse.csr_array(MATRIX)
    for call in (lambda: s * a, lambda: scipy.sparse.csr_matrix(s) * a.T):
        with pytest.raises(TypeError, match=r"asarray\(S\)"):
            call()
    assert_same([nd.multiply(s, a), nd.matmul(s, a.T)], [MATRIX**2, MATRIX @ MATRIX.T])


@pytest.mark.parametrize("name", ["COO", "CSR", "CSC"])
def test_our_plain_matrices_are_operands(name):
    plain = getattr(nd, name).fromdense(MATRIX)
    assert_same([nd.asarray(plain), sparse_from(MATRIX, spare=0) + plain], [MATRIX, 2 * MATRIX])


NUMPY_CALLS = {
    "ufunc": lambda x: np.exp(x),
    "scalar first": lambda x: np.float32(2) * x,
    "dense first": lambda x: MATRIX * x,
    "reduce": lambda x: np.add.reduce(x),
    "outer": lambda x: np.multiply.outer(x, np.arange(2.0)),
    "options after out": lambda x: np.sum(x, 1, None, None, True),
    "synonym": lambda x: np.amax(x, axis=0),
    "renamed options": lambda x: np.clip(x, -1, 2),
    "list": lambda x: np.concatenate([x, x], 1),
    "hints": lambda x: np.einsum("ij->ji", x, optimize=True),
    "like": lambda x: np.zeros_like(x, np.int32),
    "where": lambda x: np.where(x > 0, x, 0),
}


@pytest.mark.parametrize("name", NUMPY_CALLS)
def test_numpy_functions_stay_sparse(name):
    result = NUMPY_CALLS[name](sparse_from(MATRIX))
    assert isinstance(result, nd.SparseArray)
    assert_same(result, NUMPY_CALLS[name](MATRIX))


def test_numpy_functions_with_dense_results():
    a = sparse_from(MATRIX)
    for call in (np.sum, np.linalg.norm, np.shape, np.size, lambda x: MATRIX.T @ x):
        assert_same(call(a), call(MATRIX), dense=True)


def test_a_numpy_scalar_on_the_left_adds_no_fill_value():
    a = sparse_from(MATRIX)
    assert jax.tree.structure(np.float32(0) < a) == jax.tree.structure(a > 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.asarray, "todense"),
        (np.fft.fft, "no sparse version"),
        (np.emath.sqrt, "no sparse version: call it on A.todense()"),
        (lambda a: np.gradient(nd.zeros((10**6, 10**6))), "would take 4,000 GB.*entries"),
        (np.isnat, "no sparse version: give ndsparse.elemwise"),
        (np.subtract.reduce, "no sparse version"),
        (lambda a: np.save("never_written.npz", a), "no sparse version"),
        (lambda a: np.sum(a, initial=1), "initial"),
        (lambda a: np.sum(a, 0, out=np.empty(6)), "in place"),
        (lambda a: MATRIX.copy().__iadd__(a), r"x = x \+ A"),
    ],
)
def test_numpy_never_densifies_or_ignores_an_option(call, message):
    with pytest.raises(TypeError, match=message):
        call(sparse_from(MATRIX))


def test_the_array_api_gives_tuples_and_python_floats():
    xp = nd.eye(2).__array_namespace__()
    info, limits = xp.__array_namespace_info__(), xp.finfo(nd.eye(2))
    for x in (xp.arange(2), xp.zeros(2)):
        assert type(xp.meshgrid(x, x)) is type(xp.broadcast_arrays(x, x)) is tuple
    assert info.devices()[-1:] == (jax.devices()[-1],) and "float32" in info.dtypes()
    assert type(limits.eps) is float and (limits.eps, limits.bits) == (2.0**-23, 32)


def test_array_api_code():
    def generic(x):
        xp = x.__array_namespace__(api_version="2023.12")
        blank = xp.zeros(x.shape, dtype=xp.float32, device=x.device)
        scale = xp.max(xp.abs(x @ xp.asarray(np.ones(6, np.float32)))) + xp.finfo(x.dtype).eps
        return xp.permute_dims(xp.concat([x / scale, blank], axis=0), (1, 0))

    result = generic(sparse_from(MATRIX))
    assert isinstance(result, nd.SparseArray)
    assert_same(result, generic(MATRIX))
    xp = result.__array_namespace__()
    assert xp.zeros(HUGE).nbytes == 0
    with pytest.raises(TypeError, match="no sparse version"):
        xp.gradient(result)
    with pytest.raises(ValueError, match="1999"):
        result.__array_namespace__(api_version="1999.01")


XARRAY_CALLS = {
    "arithmetic": lambda x: x * x.T + 1,
    "ufunc": np.exp,
    "sum": lambda x: x.sum("row"),
    "mean": lambda x: x.mean("row"),
    "label": lambda x: x.sel(row="c"),
    "where": lambda x: x.where(x > 0),
}


@pytest.mark.parametrize("name", XARRAY_CALLS)
def test_xarray_wraps_sparse_arrays(name):
    xarray = pytest.importorskip("xarray")
    wrap = lambda x: xarray.DataArray(x, dims=("row", "column"), coords={"row": list("abcd")})
    result = XARRAY_CALLS[name](wrap(sparse_from(MATRIX)))
    assert isinstance(result.data, nd.SparseArray)
    assert "BCOO(nse=" in repr(result.to_dataset(name="x"))
    assert_same(result.data, XARRAY_CALLS[name](wrap(MATRIX)).data)


def varied_arrays():
    rows = sparse_from(MATRIX, format="bcsr")
    return {
        "filled": sparse_from(CUBE, 1, 1).with_fill(2),
        "shared": rows.with_data(jnp.stack([rows.data] * 2)),
        "lazy": rows.T,
        "prepared": rows.prepare(),
    }


def test_pickle():
    arrays = varied_arrays()
    back = pickle.loads(pickle.dumps(arrays))
    assert jax.tree.structure(back) == jax.tree.structure(arrays)
    assert_same(back, arrays)


def test_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    arrays = varied_arrays() | {"empty": nd.zeros((2, 3), format="bcsr").compact(1)}
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", arrays)
        checkpointer.wait_until_finished()
        back = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, arrays))
    assert jax.tree.structure(back) == jax.tree.structure(arrays)
    assert_same(back, arrays)


def loss(params):
    return ((params["w"] @ jnp.arange(6.0) + params["b"]) ** 2).sum()


def test_optax_on_tree_data_matches_masked_dense_training(cls):
    optax = pytest.importorskip("optax")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.1))

    def train(data, rebuild):
        @jax.jit
        def step(data, state):
            grads = jax.grad(lambda data: loss(rebuild(data)))(data)
            updates, state = optimizer.update(grads, state, data)
            return optax.apply_updates(data, updates), state

        return rebuild(step(*step(data, optimizer.init(data)))[0])

    params = {"w": sparse_from(MATRIX, format=cls.format), "b": jnp.ones(4)}
    got = train(nd.tree_data(params), lambda data: nd.tree_with_data(params, data))
    want = train(params | {"w": MATRIX}, lambda p: p | {"w": p["w"] * (MATRIX != 0)})
    assert_same(got, want, dense=[0])
    assert abs(to_numpy(got["w"]) - MATRIX).max() > 0.1


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop", "lion", "adagrad"])
def test_optax_on_the_indices_is_refused(cls, name):
    optimizer = getattr(pytest.importorskip("optax"), name)(0.1)
    a = sparse_from(MATRIX, format=cls.format)
    # The class depends on whether optax first computes with the seal or promotes its dtype.
    with pytest.raises((TypeError, ValueError), match="fix_pattern"):
        jax.eval_shape(lambda a: optimizer.update(a, optimizer.init(a), a), a)


@pytest.mark.parametrize("name", ["COO", "CSR", "CSC", "Pattern"])
def test_float_indices_are_refused_in_every_class(name):
    x = nd.eye(2).pattern if name == "Pattern" else getattr(nd, name).fromdense(MATRIX)
    is_seal = lambda leaf: jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    with pytest.raises(TypeError, match="tree_data"):
        jax.tree.map(lambda leaf: leaf if is_seal(leaf) else 0.9 * leaf, x)


@pytest.mark.parametrize("name", ["COO", "CSR", "CSC"])
def test_tree_data_takes_plain_matrices(name):
    params = [getattr(nd, name).fromdense(MATRIX)]
    halved = jax.tree.map(lambda x: x / 2, nd.tree_data(params))
    assert_same(nd.tree_with_data(params, halved)[0].todense(), MATRIX / 2, dense=True)
    with pytest.raises(ValueError, match="data has shape"):
        params[0].with_data(halved[0][1:])


def test_trees_of_summaries_are_not_refused():
    norms = jax.tree.map(lambda x: jnp.float32(x.size), sparse_from(MATRIX))
    assert jax.tree.leaves(norms) == [12, 24, 1]


@pytest.mark.parametrize("layout", ["bsr", "bsc"])
def test_torch_keeps_its_blocks(layout):
    torch = pytest.importorskip("torch")
    dense = dense_values((6, 8), density=0.1)
    tensor = getattr(torch.tensor(dense), f"to_sparse_{layout}")((3, 2))
    blocks = nd.to_blocks(tensor)
    assert blocks.data.shape == tensor.values().shape
    assert_same(blocks, dense.reshape(2, 3, 4, 2).swapaxes(1, 2))
