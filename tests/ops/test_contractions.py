"""Products over entries and block products, against NumPy's einsum of the dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from, to_numpy
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd

SIZES = {"n": 2, "i": 7, "j": 5, "k": 6, "l": 3, "r": 19, "s": 2, "a": 3, "b": 4, "h": 2}
# Subscripts, the sparse operand's batch and dense axes, and the kernel that must do the work.
CASES = [
    ("ijk,jr,kr->ir", 0, 0, "entry_product"),
    ("ijk,ir,kr->jr", 0, 0, "entry_product"),
    ("ijk,ir,jr,r->rk", 0, 0, "entry_product"),
    ("ijk,j,k->i", 0, 0, "entry_product"),
    ("ijk,i,j->k", 0, 0, "entry_product"),
    ("ijk,ir,jr,kr->", 0, 0, "entry_product"),
    ("ijk,ir,jr,kr->ijk", 0, 0, "entry_product"),
    ("ijk,ja,kb->iab", 0, 0, "entry_product"),
    ("ijkl,jkr,lr->ir", 0, 0, "entry_product"),
    ("ijkl,kr,lr->jir", 0, 0, "entry_product"),
    ("ijk,jr->ikr", 0, 0, "entry_product"),
    ("nijk,njr,kr->nir", 1, 0, "entry_product"),
    ("nij,ir,jr->nr", 1, 0, "entry_product"),
    ("nij,nr,jr->ir", 1, 0, "entry_product"),
    ("ijr,jr->ir", 0, 1, "entry_product"),
    ("nijr,nir->njr", 1, 1, "entry_product"),
    ("ijr,ir,jr->ij", 0, 1, "entry_product"),
    ("ijab,jb->ia", 0, 2, "block_product"),
    ("ijab,jbr->iar", 0, 2, "block_product"),
    ("ijab,iar->jbr", 0, 2, "block_product"),
    ("nijab,njbs->nias", 1, 2, "block_product"),
    ("ijhab,jhb->iha", 0, 3, "block_product"),
    ("ijr,jr->i", 0, 1, "block_product"),
    ("ijkab,jb->kia", 0, 2, "block_product"),
]


def operands_of(subscripts, sizes=SIZES, dtype=np.float32):
    shapes = [[sizes[label] for label in own] for own in subscripts.split("->")[0].split(",")]
    factors = [dense_values(shape, dtype, 1, seed) for seed, shape in enumerate(shapes)]
    return dense_values(shapes[0], dtype, 0.3), factors[1:]


def with_gradients(function, *args):
    result, pull = jax.vjp(function, *args)
    weights = (jnp.arange(result.size) % 3 + 1).reshape(result.shape).astype(result.dtype)
    return result, pull(weights)


@pytest.mark.parametrize(("subscripts", "n_batch", "n_dense", "kernel"), CASES)
def test_values_and_gradients(subscripts, n_batch, n_dense, kernel, backend):
    dense, factors = operands_of(subscripts)
    a = sparse_from(dense, n_batch, n_dense, "bcsr" if backend == "auto" else "bcoo")
    product = lambda a, *factors: nd.todense(nd.einsum(subscripts, a, *factors))
    assert f"ndsparse_{kernel}" in str(jax.make_jaxpr(product)(a, *factors))
    ours = lambda data, *factors: product(a.with_data(data), *factors)
    theirs = lambda data, *factors: jnp.einsum(subscripts, a.with_data(data).todense(), *factors)
    got, want = (
        jax.jit(with_gradients, static_argnums=0)(f, a.data, *factors) for f in (ours, theirs)
    )
    assert_same(got[0], np.einsum(subscripts, dense, *factors), dense=True)
    assert_same(got, want, dense=True)


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, np.float16, np.float64, np.complex64, np.int8, bool]
)
@pytest.mark.parametrize("case", [0, 1, 6, 18], ids=lambda i: CASES[i][0])
def test_dtypes(case, dtype, x64):
    subscripts, n_batch, n_dense, _ = CASES[case]
    dense, factors = operands_of(subscripts, SIZES | {"r": 8}, dtype)
    a = nd.asarray(sparse_from(dense, n_batch, n_dense), index_dtype=np.int64)
    wide = [x.astype(np.complex128 if dtype is np.complex64 else float) for x in (dense, *factors)]
    if dtype is np.int8:
        wide = [x.astype(int) for x in wide]
    want = np.einsum(subscripts, *wide).astype(dtype)
    assert_same(nd.todense(nd.einsum(subscripts, a, *factors)), want, dense=True)


def large_tensor(shape, count):
    """Skewed, so that some rows are long, and with padding."""
    rng = np.random.default_rng(0)
    cells = np.stack([(n * rng.random(count) ** 3).astype(np.int32) for n in shape], 1)
    return nd.BCOO((rng.integers(-2, 3, count).astype(np.float32), cells), shape=shape)


@pytest.mark.parametrize("rank", [3, 32, 200])
@pytest.mark.parametrize("deterministic", [False, True])
def test_threads_and_chunks_share_a_large_tensor(rank, deterministic):
    t = large_tensor((900, 40_000, 50), 60_000)
    factors = [dense_values((n, rank), density=1, seed=n) for n in t.shape]
    count = int(t.count_stored())
    cells, values = np.asarray(t.indices)[:count], np.asarray(t.data)[:count]
    rows = [factor[column] for factor, column in zip(factors, cells.T, strict=True)]
    with nd.backend(deterministic=deterministic):
        for mode, subscripts in enumerate(["ijk,jr,kr->ir", "ijk,kr,ir->jr", "ijk,ir,jr->kr"]):
            want = np.zeros_like(factors[mode])
            np.add.at(want, cells[:, mode], values[:, None] * rows[mode - 1] * rows[mode - 2])
            got = nd.einsum(subscripts, t, factors[mode - 2], factors[mode - 1])
            np.testing.assert_array_equal(got, want)
        sampled = nd.einsum("ijk,ir,jr,kr->ijk", t, *factors)
    np.testing.assert_array_equal(sampled.data[:count], values * np.prod(rows, 0).sum(1))


@given(
    height=st.sampled_from([1, 2, 3, 4, 6, 16, 40]),
    depth=st.sampled_from([1, 2, 3, 4, 11, 24, 32]),
    width=st.sampled_from([1, 2, 5, 8, 37, 72, 264]),
    dtype=st.sampled_from([np.float32, jnp.bfloat16, np.float16]),
)
def test_blocks_of_any_size(height, depth, width, dtype):
    check_blocks(height, depth, width, dtype)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        *(((side, side, 1), np.float32) for side in [*range(2, 9), 12]),
        ((5, 5, 4), np.float32),
        ((4, 8, 8), np.float32),
        ((8, 4, 3), np.float32),
        ((12, 9, 12), np.float32),
        ((19, 7, 7), np.float32),
        ((17, 19, 2), np.float32),
        ((4, 4, 1), jnp.bfloat16),
        ((4, 6, 4), np.float16),
        ((1, 5, 5), np.float32),
        ((6, 3, 1), np.float32),
        ((5, 13, 2), np.float32),
        ((32, 32, 1), np.float32),
        ((32, 32, 512), jnp.bfloat16),
        ((40, 24, 72), np.float16),
        ((5, 7, 130), np.float32),
    ],
)
def test_each_block_kernel(sizes, dtype):
    check_blocks(*sizes, dtype, rows=300)


@pytest.mark.parametrize(("sizes", "columns"), [((3, 3, 1), 4000), ((5, 4, 4), 200)])
def test_long_rows_of_small_blocks(sizes, columns):
    check_blocks(*sizes, np.float32, columns=columns)


@pytest.mark.parametrize("sizes", [(2, 2, 1), (3, 3, 1), (4, 4, 5), (16, 16, 40), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_blocks_under_the_vendors_back_end(sizes, dtype):
    with nd.backend("vendor"):
        check_blocks(*sizes, dtype, rows=70)


@pytest.mark.parametrize("name", ["auto", "vendor"])
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
@pytest.mark.parametrize("subscripts", ["nijab,njbs->nias", "nijab,ias->njbs"])
def test_a_ragged_batch_of_square_blocks(subscripts, dtype, name, cls, x64):
    dense, (x,) = operands_of(subscripts, SIZES | {"a": 3, "b": 3}, dtype)
    dense[0, 1:] = 0
    with nd.backend(name):
        got = nd.einsum(subscripts, sparse_from(dense, 1, 2, cls.format), x)
    assert_same(got, np.einsum(subscripts, dense, x), dense=True)


def test_a_long_mesh_of_small_blocks():
    rng, n = np.random.default_rng(0), 200_003
    pattern = scipy.sparse.random_array((n, n), density=9 / n, format="csr", rng=rng, dtype="f")
    data = rng.integers(-3, 4, (pattern.nnz, 3, 3)).astype(np.float32)
    x = rng.integers(-3, 4, (n, 3)).astype(np.float32)
    matrix = scipy.sparse.bsr_array((data, pattern.indices, pattern.indptr), (3 * n, 3 * n))
    a = nd.BCSR.from_scipy_sparse(pattern).with_data(data, n_dense=2)
    np.testing.assert_array_equal(nd.einsum("ijab,jb->ia", a, x).ravel(), matrix @ x.ravel())


@pytest.mark.parametrize("subscripts", ["ijab,jb->ia", "ijab,iar->jbr"])
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [({}, np.complex64), ({"b": 3}, np.complex64), ({"a": 5, "b": 7, "r": 2}, np.complex128)],
)
def test_complex_blocks_and_their_gradients(subscripts, sizes, dtype, backend, x64):
    dense, (x,) = operands_of(subscripts, SIZES | sizes, dtype)
    a = sparse_from(dense, 0, 2)
    ours = lambda data, x: nd.einsum(subscripts, a.with_data(data), x)
    theirs = lambda data, x: jnp.einsum(subscripts, a.with_data(data).todense(), x)
    got, want = (jax.jit(with_gradients, static_argnums=0)(f, a.data, x) for f in (ours, theirs))
    assert_same(got[0], np.einsum(subscripts, dense, x), dense=True)
    assert_same(got, want, dense=True)


@pytest.mark.parametrize(("side", "width"), [(3, 1), (8, 1), (4, 8)])
def test_transposed_blocks_that_outgrow_the_cache(side, width):
    """From 24 MiB on, a CPU takes a few rows at a time. Some here are empty, and one is long."""
    rng, n = np.random.default_rng(0), 50_000
    count = 7_000_000 // side**2
    rows, columns = rng.integers(n, size=(2, count))
    columns[:1000], columns[columns % 7 == 3] = 5, n - 1
    pattern = scipy.sparse.csr_array((np.ones(count, np.float32), (rows, columns)), (n, n))
    data = rng.integers(-3, 4, (pattern.nnz, side, side)).astype(np.float32)
    assert data.nbytes > 24 << 20
    y = rng.integers(-3, 4, (n, side, width)).astype(np.float32)
    a = nd.BCSR.from_scipy_sparse(pattern).with_data(data, n_dense=2)
    matrix = scipy.sparse.bsr_array((data, pattern.indices, pattern.indptr), (n * side,) * 2)
    want = (matrix.T @ y.reshape(-1, width)).reshape(y.shape)
    np.testing.assert_array_equal(nd.einsum("ijab,iak->jbk", a, y), want)


def test_column_sums_of_channels_that_outgrow_the_cache():
    rng, n = np.random.default_rng(0), 20_000
    pattern = scipy.sparse.random_array((500, n), density=0.01, format="csr", rng=rng, dtype="f")
    data = rng.integers(-3, 4, (pattern.nnz, 11)).astype(np.float32)
    want = np.zeros((n, 11), np.float32)
    np.add.at(want, pattern.indices, data)
    a = nd.BCSR.from_scipy_sparse(pattern).with_data(data, n_dense=1)
    np.testing.assert_array_equal(to_numpy(a.sum(0)), want)


def check_blocks(height, depth, width, dtype, rows=9, columns=50):
    stored = dense_values((rows, columns), density=0.3) != 0
    stored[1] = False
    blocks = np.sign(dense_values((rows, columns, height, depth), density=1))
    blocks *= stored[..., None, None]
    x = np.sign(dense_values((columns, depth, width), density=1))
    a = sparse_from(blocks.astype(dtype), 0, 2, "bcsr")
    product = lambda data, x: nd.einsum("ijab,jbk->iak", a.with_data(data), x)
    y, (for_data, for_x) = jax.jit(with_gradients, static_argnums=0)(
        product, a.data, x.astype(dtype)
    )
    weights = (np.arange(y.size) % 3 + 1).reshape(y.shape).astype(np.float32)
    want = [
        np.tensordot(blocks, x, [(1, 3), (0, 1)]),
        np.tensordot(weights, x, (2, 2)).swapaxes(1, 2)[stored],
        np.tensordot(blocks, weights, [(0, 2), (0, 1)]),
    ]
    for got, expected in zip((y, for_data[: stored.sum()], for_x), want, strict=True):
        np.testing.assert_array_equal(got.astype("f"), expected.astype(dtype).astype("f"))
    assert not for_data[stored.sum() :].any()


@pytest.mark.jax_facing
@pytest.mark.parametrize("case", [1, 16, 18], ids=lambda i: CASES[i][0])
def test_second_derivatives_and_vmap(case):
    subscripts, _, n_dense, _ = CASES[case]
    dense, (first, *others) = operands_of(subscripts, SIZES | {"r": 2})
    a = sparse_from(dense, 0, n_dense)
    a = a.prepare() if a.n_sparse == 2 else a

    def curvature(product):
        loss = lambda data, x: (product(a.with_data(data), x) ** 2).sum() / 1000
        return jax.jit(jax.hessian(loss, (0, 1)))(a.data, first)

    got = curvature(lambda a, x: nd.todense(nd.einsum(subscripts, a, x, *others)))
    want = curvature(lambda a, x: jnp.einsum(subscripts, a.todense(), x, *others))
    assert_same(got, want, 1e-3, dense=True)


@pytest.mark.jax_facing
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_transposed_block_product_transposes_back(wrap):
    dense, (y,) = operands_of("ijab,ia->jb")
    a, x = sparse_from(dense, 0, 2, "bcsr"), dense_values((SIZES["j"], SIZES["b"]), density=1)
    pull = jax.linear_transpose(wrap(lambda y: nd.einsum("ijab,ia->jb", a, y)), y)
    assert_same(pull(x)[0], np.einsum("ijab,jb->ia", dense, x), dense=True)


def test_absent_entries_absorb_nan(backend):
    dense, (b, c) = operands_of("ijk,jr,kr->ir")
    dense[:, 0] = 0
    want = np.einsum("ijk,jr,kr->ir", dense, b, c)
    b[0] = np.nan
    assert_same(nd.einsum("ijk,jr,kr->ir", sparse_from(dense), b, c), want, dense=True)
    dense, (x,) = operands_of("ijab,jb->ia")
    dense[:, 0] = 0
    want = np.einsum("ijab,jb->ia", dense, x)
    x[0] = np.inf
    assert_same(nd.einsum("ijab,jb->ia", sparse_from(dense, 0, 2), x), want, dense=True)


@pytest.mark.parametrize("block", [(3, 3), (5, 5), (6, 6), (2, 3), (7, 9)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_nan_beside_a_small_block_or_its_vector_stays_out(block, dtype):
    pattern = nd.BCSR.fromdense(np.float32([[1, 0, 0, 0], [0, 0, 1, 0]]), nse=3)
    data, x = dense_values((3, *block), dtype, 1), dense_values((4, block[1]), dtype, 1)
    data[2], x[1::2] = np.nan, np.nan
    got = nd.einsum("ijab,jb->ia", pattern.with_data(data, n_dense=2), x)
    assert_same(got, np.stack([data[0] @ x[0], data[1] @ x[2]]), dense=True)


def test_complex_blocks_are_not_copied_on_a_cpu():
    pattern = nd.BCSR.fromdense(np.ones((100, 100), np.float32))
    with jax.default_device("cpu"):
        a = pattern.with_data(np.ones((pattern.nse, 4, 4), np.complex64), n_dense=2)
        product = jax.jit(lambda a, x: [nd.einsum(s, a, x) for s in ("ijab,jb->ia", "ijab,ia->jb")])
        memory = product.lower(a, np.ones((100, 4), np.complex64)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < a.data.nbytes / 2


def test_no_temporary_has_a_row_for_each_entry():
    t = large_tensor((300, 300, 300), 100_000)
    factors = [jnp.ones((300, 64))] * 3
    loss = lambda factors, t: (nd.einsum("ijk,ir,jr,kr->ijk", t, *factors).data ** 2).sum()
    memory = jax.jit(jax.grad(loss)).lower(factors, t).compile().memory_analysis()
    assert memory.temp_size_in_bytes < t.nse * 64 * 4 / 8


@pytest.mark.parametrize("n_batch", [0, 1])
def test_to_blocks_and_back(cls, n_batch):
    dense = dense_values((2, 6, 8), density=0.1)
    a = sparse_from(dense, n_batch, 0, cls.format)
    blocks = nd.to_blocks(a, (3, 2))
    want = dense.reshape(2, 2, 3, 4, 2).swapaxes(2, 3)
    assert (blocks.format, blocks.n_batch, blocks.n_dense) == (a.format, n_batch, 2)
    assert blocks.count_stored().sum() == want.any((3, 4)).sum()
    assert_same(blocks, want)
    assert_same(jax.jit(lambda a: nd.to_blocks(a, (3, 2), nse=12))(a), want)
    assert_same(nd.from_blocks(blocks), dense)
    assert nd.from_blocks(blocks).format == a.format


def test_other_libraries_keep_their_blocks():
    dense = dense_values((6, 8), density=0.1)
    matrix = scipy.sparse.bsr_array(dense, blocksize=(3, 2))
    blocks = nd.to_blocks(matrix)
    assert blocks.data.shape == matrix.data.shape
    np.testing.assert_array_equal(to_numpy(nd.from_blocks(blocks)), dense)
    assert nd.to_blocks(matrix, 2).shape == (3, 4, 2, 2)
    with pytest.raises(TypeError, match="pass block_shape"):
        nd.to_blocks(matrix.tocsr())
    with pytest.raises(ValueError, match="do not tile"):
        nd.to_blocks(matrix, 4)
