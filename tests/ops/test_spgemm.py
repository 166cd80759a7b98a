"""Products of two sparse arrays, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd
from ndsparse._ops.products.matmul import contract_pair

X, Y = dense_values((4, 5)), dense_values((5, 3), seed=1)
A, B = sparse_from(X, format="bcsr"), sparse_from(Y, format="bcsr")


def with_row_lengths(lengths, columns, seed=0):
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    cells = rows, rng.integers(0, columns, len(rows))
    values = rng.integers(1, 4, len(rows)).astype(np.float32)
    return sp.coo_array((values, cells), shape=(len(lengths), columns)).tocsr()


def bcsr(m):
    return nd.BCSR.from_scipy_sparse(m)


def values_at(m, pattern):
    """The cells of `m` at the entries of `pattern`, in their order."""
    return m.tocsr()[pattern.tocoo().coords]


def assert_matches(got, want):
    want.sort_indices()
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(got, name), getattr(want, name), name)


def skewed():
    """Rows with anything from no terms to tens of thousands, over several bitmap windows."""
    rng = np.random.default_rng(0)
    a = with_row_lengths([0, 300, 90, *rng.integers(0, 40, 60), *rng.integers(0, 4, 40), 0], 400)
    lengths = [9000, 700, 0, *rng.integers(0, 30, 397)]
    return a, with_row_lengths(lengths, 600_000, seed=1)


def short_rows():
    """Short on average, with a few long rows."""
    rng = np.random.default_rng(1)
    m = with_row_lengths([150, *rng.integers(0, 7, 3998), 80], 4000)
    return m, m


def repeating():
    """Blocks and bands, whose rows repeat in place or moved on; they also meet each other."""
    band = sp.diags_array([1, 2, 3, 4], offsets=[-30, -1, 0, 30], shape=(900, 900), dtype="f")
    blocks = sp.kron(with_row_lengths([3] * 40, 40), np.ones((3, 3), "f"), "csr")
    return sp.block_diag([blocks, band], "csr"), sp.block_diag([band, blocks], "csr")


def tiny_rows():
    m = with_row_lengths([300, 20, *np.random.default_rng(2).integers(0, 5, 2998)], 3000)
    return m, m


def wide_bands():
    """Rows with many terms in few columns, which repeat for longer than one run."""
    band = sp.diags_array([1, 2, 3] * 11, offsets=range(-16, 17), shape=(150, 150), dtype="f")
    return band.tocsr(), band.tocsr()


def scattered():
    """Rows with up to thousands of terms, and many columns for each."""
    a = with_row_lengths([2, 9, 25, 60, 150], 200)
    return a, with_row_lengths([30] * 200, 3_000_000, seed=1)


def long_rows():
    return with_row_lengths([5000, 4000], 6000), with_row_lengths([20] * 6000, 50, seed=1)


@pytest.mark.parametrize(
    ("matrices", "backend"),
    [
        (m, "auto")
        for m in (skewed, short_rows, tiny_rows, repeating, wide_bands, scattered, long_rows)
    ]
    + [(long_rows, "portable")],
)
def test_product_and_gradients_match_scipy(matrices, backend):
    x, y = matrices()
    a, b, product = bcsr(x), bcsr(y), x @ y
    product.sort_indices()
    weights = product.copy()
    weights.data = np.random.default_rng(0).integers(1, 3, product.nnz).astype(np.float32)
    # Spare capacity keeps the columns from being renumbered.
    b = b.compact(nse=b.nse + y.shape[1] // 8)

    @jax.jit
    def gradients(a_data, b_data):
        multiply = lambda u, v: (a.with_data(u) @ b.with_data(v)).data
        return jax.vjp(multiply, a_data, b_data)[1](weights.data)

    with nd.backend(backend):
        assert_matches(a @ b, product)
        for_a, for_b = gradients(a.data, b.data)
    np.testing.assert_array_equal(for_a, values_at(weights @ y.T, x))
    np.testing.assert_array_equal(for_b, np.pad(values_at(x.T @ weights, y), (0, b.nse - y.nnz)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_masked_and_dense_products_match_scipy(deterministic):
    x, y = with_row_lengths([200, 0, *[6] * 70], 300), with_row_lengths([900, *[9] * 299], 1100, 1)
    mask = with_row_lengths([1000, 5, 0, *[2] * 69], 1100, seed=2)
    a, b, m = bcsr(x), bcsr(y), bcsr(mask)

    @jax.jit
    def run(a_data, b_data):
        def both(u, v):
            left, right = a.with_data(u), b.with_data(v)
            masked = nd.sampled_matmul(left, right, pattern=m)
            return masked.data, nd.matmul(left, right, dense_output=True)

        products, pull_back = jax.vjp(both, a_data, b_data)
        return *products, *pull_back((m.data, 2 * m.todense()))

    with nd.backend(deterministic=deterministic):
        masked, dense, for_a, for_b = run(a.data, b.data)
    np.testing.assert_array_equal(masked, values_at(x @ y, mask))
    np.testing.assert_array_equal(dense, (x @ y).toarray())
    np.testing.assert_array_equal(for_a, 3 * values_at(mask @ y.T, x))
    np.testing.assert_array_equal(for_b, 3 * values_at(x.T @ mask, y))


@st.composite
def contractions(draw):
    names = "ijkl"[: draw(st.integers(2, 4))]
    sizes = {name: draw(st.sampled_from([3, 2, 4, 1])) for name in names}
    holders = {name: draw(st.sampled_from(["ab", "ac", "bc", "abc"])) for name in names}
    labels = [draw(st.permutations([x for x in names if own in holders[x]])) for own in "abc"]
    shapes = [tuple(sizes[x] for x in own) for own in labels]
    splits = [draw(st.sampled_from(layouts(len(own)))) for own in labels[:2]]
    return tuple(map(tuple, labels)), shapes, splits, draw(st.booleans())


@settings(max_examples=max(8, settings().max_examples // 3))
@given(contractions())
def test_any_labels_and_splits_match_einsum(case):
    labels, shapes, splits, dense_output = case
    x, y = dense_values(shapes[0]), dense_values(shapes[1], seed=1)
    multiply = jax.jit(lambda a, b: contract_pair(a, b, labels, dense_output=dense_output))
    got = multiply(sparse_from(x, *splits[0]), sparse_from(y, *splits[1]))
    assert isinstance(got, nd.SparseArray) == (bool(labels[2]) and not dense_output)
    want = np.einsum("{},{}->{}".format(*map("".join, labels)), x, y)
    assert_same(got, want, dense=dense_output)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (((2, 4, 5), 1, "bcsr"), ((5, 3), 0, "bcoo")),
        (((2, 1, 4, 5), 2, "bcoo"), ((3, 5, 3), 0, "bcoo")),
        (((5,), 0, "bcoo"), ((5, 3), 0, "bcsr")),
        (((4, 0), 0, "bcsr"), ((0, 3), 0, "bcsr")),
    ],
)
def test_matmul_broadcasts_as_numpy_does(left, right):
    x, y = dense_values(left[0]), dense_values(right[0], seed=1)
    a, b = sparse_from(x, left[1], 0, left[2]), sparse_from(y, right[1], 0, right[2])
    assert_same(jax.jit(nd.matmul)(a, b), x @ y)


def test_transposed_operands_and_exact_size(cls):
    got = cls.fromdense(Y).T @ A.T
    assert isinstance(got, cls)
    assert got.nse == np.count_nonzero(abs(X) @ abs(Y))
    assert_same(got, (X @ Y).T)


def test_operands_of_one_size_whose_products_differ_in_size():
    column, row = np.eye(3, dtype="f")[[0, 0, 0]], np.eye(3, dtype="f")[[0, 0, 0]].T
    # After two products of one size, an accelerator guesses: rightly, too high, too low.
    for x, y in 3 * [(column, row)] + 2 * [(row, column)] + [(column, row)]:
        got = nd.BCSR.fromdense(x) @ nd.BCSR.fromdense(y)
        assert got.nse == np.count_nonzero(x @ y)
        assert_same(got, x @ y)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint32, jnp.bfloat16, np.complex64])
def test_dtypes(dtype):
    x, y = dense_values((4, 5), dtype), dense_values((5, 3), dtype, seed=1)
    got = sparse_from(x, format="bcsr") @ sparse_from(y, format="bcsr")
    assert got.dtype == dtype
    assert_same(got, x @ y, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.complex128])
def test_wide_dtypes_keep_their_precision(x64, dtype):
    x, y = (X.astype(np.int64) * (2**40 + 1)).astype(dtype), Y.astype(dtype)
    got = nd.BCSR.fromdense(x, index_dtype=np.int64) @ sparse_from(y, format="bcsr")
    assert got.indices.dtype == np.int64
    np.testing.assert_array_equal(to_numpy(got), x @ y, strict=True)


def test_work_follows_the_entries_of_huge_shapes():
    n = 2**31 - 2
    a = nd.BCOO(([2.0, 3.0, 5.0], [[7, n - 1, 4], [7, 9, 9], [n - 1, n - 1, 4]]), shape=(n, n, n))
    b = nd.BCOO(([10.0, 100.0, 1.0], [[n - 1, 4, n - 2], [9, 9, 0], [9, 8, 1]]), shape=(n, n, n))
    got = contract_pair(a, b, (("i", "j", "k"), ("j", "k", "l"), ("l", "i")))
    assert got.indices.tolist() == [[0, 7], [n - 2, 7], [n - 2, n - 1]]
    assert got.data.tolist() == [300.0, 20.0, 50.0]


def test_capacity_under_jit():
    needed = np.count_nonzero(abs(X) @ abs(Y))
    multiply = jax.jit(nd.matmul, static_argnames="nse")
    got = multiply(A, B, nse=needed + 1)
    assert got.nse == needed + 1
    assert got.data[-1] == 0
    assert_same(got, X @ Y)
    with pytest.raises(Exception, match=f"needs {needed} entries, but nse={needed - 1}"):
        jax.block_until_ready(multiply(A, B, nse=needed - 1))


def test_large_traced_operands_need_a_capacity_but_concrete_indices_do_not():
    a = bcsr(sp.eye_array(3000, format="csr", dtype="f"))
    with pytest.raises(nd.CapacityError, match="pass nse= or plan="):
        jax.eval_shape(nd.matmul, a, a)
    assert jax.eval_shape(lambda v: a.with_data(v) @ a, a.data).nse == 3000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A.with_fill(1) @ B, "fill value of zero"),
        (lambda: A @ A, "cannot multiply shapes"),
        (lambda: nd.matmul(A, B, nse=1), "needs .* entries"),
        (lambda: nd.matmul(A, Y, nse=9), "with a dense operand"),
        (lambda: nd.matmul(A, B, nse=9, dense_output=True), "no meaning"),
        (lambda: nd.sampled_matmul(A, B, pattern=A), "pattern has shape"),
        (lambda: contract_pair(A, B, (("i", "k"), ("k", "j"), ("j",))), "no partner"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_absent_entries_absorb_nan_in_values_and_gradients(backend):
    a = sparse_from([[1.0, 2.0], [0.0, np.inf]], format="bcsr")
    b = sparse_from([[3.0, np.nan], [4.0, 0.0]], format="bcsr")
    corner = sparse_from([[1.0, 0.0], [0.0, 0.0]], format="bcsr")
    masked = lambda u, v: nd.sampled_matmul(a.with_data(u), b.with_data(v), pattern=corner).data
    value, gradients = jax.jit(jax.value_and_grad(lambda *x: masked(*x).sum(), (0, 1)))(
        a.data, b.data
    )
    assert value == 11
    assert [x.tolist() for x in gradients] == [[3, 4, 0, 0, 0], [1, 0, 2, 0, 0]]


@pytest.mark.parametrize("dense_output", [False, True])
def test_second_derivatives_with_a_large_shared_operand(dense_output):
    x, y = dense_values((3, 2, 12), density=0.15), dense_values((12, 4), density=0.9, seed=1)
    a, b = sparse_from(x, 1, format="bcsr"), sparse_from(y, format="bcsr")
    primals = jnp.nan_to_num(a.data), jnp.nan_to_num(b.data)

    def derivatives(multiply):
        loss = lambda u, v: (nd.todense(multiply(a.with_data(u), b.with_data(v))) ** 2).sum()
        gradient = jax.grad(loss, (0, 1))
        forward = jax.jvp(gradient, primals, tuple(u + 1 for u in primals))
        return forward, jax.vjp(gradient, *primals)[1](primals)

    ours = lambda a, b: nd.matmul(a, b, dense_output=dense_output)
    theirs = lambda a, b: a.todense() @ b.todense()
    assert_same(*jax.jit(lambda: (derivatives(ours), derivatives(theirs)))(), dense=True)


def test_gradient_for_a_shared_operand_is_not_formed_per_batch_element():
    b = bcsr(with_row_lengths([2] * 20_000, 8))
    a = nd.BCSR((np.ones((500, 1), "f"), np.arange(500)[:, None], [[0, 1]]), shape=(500, 1, 20_000))
    gradient = jax.jit(jax.grad(lambda v: (a @ b.with_data(v)).data.sum())).lower(b.data).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 20 * b.data.nbytes
    np.testing.assert_array_equal(gradient(b.data), np.arange(b.nse) < b.indptr[500])


def test_vmap_and_shared_patterns():
    x = dense_values((3, 4, 5))
    assert_same(jax.jit(jax.vmap(lambda a: a @ B))(sparse_from(x, 1, format="bcsr")), x @ Y)
    scales = np.array([1, 2, 3], np.float32)
    got = A.with_data(scales[:, None] * A.data[None]) @ B
    assert got.indices.shape[0] == 1
    assert_same(got, scales[:, None, None] * (X @ Y))


def test_sampling_with_a_dense_operand_or_a_pattern_in_another_split():
    mask = dense_values((4, 3), seed=2) != 0
    sample = jax.jit(lambda x, y, pattern: nd.sampled_matmul(x, y, pattern=pattern))
    assert_same(sample(A, Y, sparse_from(mask, n_batch=1)), mask * (X @ Y))
    blocks = sample(X, B, sparse_from(mask, n_dense=1).pattern)
    assert_same(blocks, mask.any(1, keepdims=True) * (X @ Y))


def test_reduce_reaches_the_aggregation():
    products = np.where(X[:, :, None] != 0, X[:, :, None] * Y, -np.inf)
    assert_same(nd.matmul(A, Y, reduce="max"), products.max(1), dense=True)


def test_corrupt_indices_stay_in_bounds(backend):
    a, rng = bcsr(with_row_lengths([70, 9, 3] * 20, 60)), np.random.default_rng(0)

    @jax.jit
    def run(bad):
        def total(u, v):
            left, right = bad.with_data(u), bad.with_data(v)
            return (
                nd.sampled_matmul(left, right, pattern=bad).data.sum() + (left @ right).data.sum()
            )

        return jax.value_and_grad(total, (0, 1))(a.data, a.data)

    wild = rng.choice([-1, -(2**31), 2**31 - 1, 60, *range(60)], a.nse).astype(np.int32)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(run(a._replace(indices=wild))))


@pytest.mark.parametrize(
    "multiply",
    [nd.matmul, nd.ProductPlan, jax.jit(lambda a, b: nd.matmul(a, b, nse=11))],
    ids=["eager", "plan", "jit"],
)
def test_corrupt_row_pointers_raise_wherever_the_size_is_read(backend, multiply):
    overlapping = jnp.resize(jnp.array([0, B.nse, 2**31 - 1, -5]), len(B.indptr))
    with pytest.raises(Exception, match="corrupt indices"):
        jax.block_until_ready(multiply(A, B._replace(indptr=overlapping)))
