"""The names shared with `jax.experimental.sparse`: the same program runs on both libraries."""

import functools
import inspect
import warnings

import jax
import jax.experimental.sparse as reference
import jax.experimental.sparse.linalg
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from
from jax import lax

import ndsparse as nd
from ndsparse._ops.products import dtypes

MATMUL = (((1,), (0,)), ((), ()))
STACKED = (((2,), (1,)), ((0,), (0,)))
FOUR_ENTRIES = np.array([[0, 1, 2], [3, 0, 4]], np.float32)
ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))


def values(*shape, seed=1):
    return jax.device_put(dense_values(shape, density=1, seed=seed))


def listed(shape, n_batch=0, n_dense=0, seed=0):
    """BCOO buffers in no order, with a duplicate and a spare slot."""
    rng, extents = np.random.default_rng(seed), shape[n_batch : len(shape) - n_dense]
    indices = rng.integers(0, extents, (*shape[:n_batch], 8, len(extents)), np.int32)
    indices[..., 5, :], indices[..., 3, :] = indices[..., 0, :], extents
    data = dense_values((*shape[:n_batch], 8, *shape[len(shape) - n_dense :]), density=1, seed=seed)
    data[(slice(None),) * n_batch + (3,)] = 0
    return data, indices


def bcoo(sparse, *shape, **split):
    return sparse.BCOO(listed(shape, **split), shape=shape)


def compressed():
    """CSR buffers of shape (4, 5), unsorted, with a duplicate, an empty row and a spare slot."""
    indices, indptr = np.array([4, 0, 4, 2, 3, 1, 0], np.int32), np.array([0, 3, 3, 4, 6], np.int32)
    return np.append(dense_values((6,), density=1), np.float32(0)), indices, indptr


def bcsr(sparse):
    return sparse.BCSR(compressed(), shape=(4, 5))


def csr(sparse):
    return sparse.CSR(compressed(), shape=(4, 5))


def coo(sparse, **hints):
    data, indices = listed((4, 5))
    return sparse.COO((data, *indices.T), shape=(4, 5), **hints)


def without_duplicates(sparse):
    return sparse.BCOO.from_scipy_sparse(scipy.sparse.csc_array(dense_values((4, 5))))


def buffers_of(m):
    with nd.unsealed():
        return jax.tree.leaves(m)


def matrix_uses(m):
    facts = np.array([m.nse, m.ndim, m.size, len(m)])
    vector, block = values(m.shape[1]), values(m.shape[0], 2)
    return m, m.T, m @ vector, m.T @ block, facts, buffers_of(m), buffers_of(m.T)


def bcoo_uses(s):
    a, b, x = bcoo(s, 4, 5), bcoo(s, 4, 5, seed=1), values(4, 5)
    arithmetic = a - b, a / x, a**2, x @ a.T
    methods = a.astype(int), a.reshape(2, 10), a.sum()
    return arithmetic, methods, a[1]


def squares(m):
    return ((m @ values(5)) ** 2).sum()


def by_multiply_dense(s):
    a = bcoo(s, 4, 5)
    factors = values(4, 5), values(4, 1), jnp.float32(3)
    return [s.BCOO((s.bcoo_multiply_dense(a, v), a.indices), shape=a.shape) for v in factors]


def eigenvalues(s):
    x = dense_values((16, 16))
    a = s.BCOO.from_scipy_sparse(scipy.sparse.coo_array(x + x.T))
    return s.linalg.lobpcg_standard(lambda block: a @ block, values(16, 2))[0]


def direct_solution(s):
    a = scipy.sparse.csr_array(dense_values((4, 4)) + 20 * np.eye(4, dtype=np.float32))
    return s.linalg.spsolve(a.data, a.indices, a.indptr, values(4), tol=1e-6, reorder=1)


def random_facts(s):
    options = {"dtype": "float32", "nse": 0.3, "n_batch": 1, "n_dense": 1, "minval": 2, "maxval": 3}
    a = s.random_bcoo(jax.random.key(0), (2, 3, 4, 2), **options)
    return np.array([a.nse, a.n_batch, a.n_dense]), jnp.floor(a.todense()).sum((1, 2))


def refused_layout(s):
    with pytest.raises(s.SparseEfficiencyError) as caught:
        bcoo(s, 4, 5).update_layout(n_dense=1)
    return np.array(isinstance(caught.value, ValueError))


def wasteful_layout(s):
    with pytest.warns(s.SparseEfficiencyWarning):
        return bcoo(s, 4, 5).update_layout(n_dense=1, on_inefficient="warn")


FORMATS = ("bcoo", "coo", "csr", "csc")
PROGRAMS = {
    "BCOO": bcoo_uses,
    "BCSR": lambda s: (
        bcsr(s) @ values(5),
        bcsr(s).to_bcoo(),
        s.BCSR.from_bcoo(bcoo(s, 4, 5)),
    ),
    "COO": lambda s: matrix_uses(coo(s)),
    "CSC": lambda s: matrix_uses(s.CSC(compressed(), shape=(5, 4))),
    "CSR": lambda s: matrix_uses(csr(s)),
    "JAXSparse": lambda s: np.array(
        [isinstance(x, s.JAXSparse) for x in (bcoo(s, 4, 5), bcsr(s), coo(s), csr(s).T, values(2))]
    ),
    "CuSparseEfficiencyWarning": lambda s: np.array(
        issubclass(s.CuSparseEfficiencyWarning, s.SparseEfficiencyWarning)
    ),
    "SparseEfficiencyError": refused_layout,
    "SparseEfficiencyWarning": wasteful_layout,
    "bcoo_broadcast_in_dim": lambda s: s.bcoo_broadcast_in_dim(
        bcoo(s, 4, 5), shape=(2, 4, 5, 1), broadcast_dimensions=(1, 2)
    ),
    "bcoo_concatenate": lambda s: s.bcoo_concatenate([bcoo(s, 4, 5), bcoo(s, 4, 2)], dimension=1),
    "bcoo_conv_general_dilated": lambda s: s.bcoo_conv_general_dilated(
        values(1, 1, 9), bcoo(s, 1, 1, 3), window_strides=(1,), padding="SAME"
    ),
    "bcoo_dot_general": lambda s: [
        s.bcoo_dot_general(bcoo(s, 2, 4, 5, n_batch=1), values(2, 5, 3), dimension_numbers=STACKED),
        s.bcoo_dot_general(values(3, 4), bcoo(s, 4, 5), dimension_numbers=MATMUL),
        s.bcoo_dot_general(bcoo(s, 5), bcoo(s, 5), dimension_numbers=(((0,), (0,)), ((), ()))),
    ],
    "bcoo_dot_general_sampled": lambda s: s.bcoo_dot_general_sampled(
        values(2, 4, 3), values(2, 3, 5), listed((2, 4, 5), 1)[1], dimension_numbers=STACKED
    ),
    "bcoo_dynamic_slice": lambda s: s.bcoo_dynamic_slice(bcoo(s, 4, 5), (-3, 4), (2, 3)),
    "bcoo_extract": lambda s: s.bcoo_extract(
        bcoo(s, 2, 4, 5, n_batch=1, n_dense=1), values(2, 4, 5)
    ),
    "bcoo_fromdense": lambda s: s.bcoo_fromdense(
        dense_values((2, 4, 3)), nse=5, n_batch=1, n_dense=1
    ),
    "bcoo_gather": lambda s: s.bcoo_gather(bcoo(s, 4, 5), jnp.array([[3], [0], [3]]), ROWS, (1, 5)),
    "bcoo_multiply_dense": by_multiply_dense,
    "bcoo_multiply_sparse": lambda s: s.bcoo_multiply_sparse(bcoo(s, 4, 5), without_duplicates(s)),
    "bcoo_reduce_sum": lambda s: [s.bcoo_reduce_sum(bcoo(s, 4, 5), axes=a) for a in ([0], [0, 1])],
    "bcoo_reshape": lambda s: s.bcoo_reshape(bcoo(s, 4, 5), new_sizes=(2, 10), dimensions=(1, 0)),
    "bcoo_rev": lambda s: s.bcoo_rev(bcoo(s, 4, 5), (1,)),
    "bcoo_slice": lambda s: s.bcoo_slice(
        bcoo(s, 4, 5), start_indices=(1, 0), limit_indices=(4, 5), strides=(1, 2)
    ),
    "bcoo_sort_indices": lambda s: s.bcoo_sort_indices(bcoo(s, 4, 5)),
    "bcoo_squeeze": lambda s: s.bcoo_squeeze(bcoo(s, 4, 1, 5), dimensions=(1,)),
    "bcoo_sum_duplicates": lambda s: buffers_of(s.bcoo_sum_duplicates(bcoo(s, 4, 5), 7)),
    "bcoo_todense": lambda s: s.bcoo_todense(bcoo(s, 4, 5)),
    "bcoo_transpose": lambda s: s.bcoo_transpose(
        bcoo(s, 2, 4, 5, n_batch=1), permutation=(0, 2, 1)
    ),
    "bcoo_update_layout": lambda s: s.bcoo_update_layout(
        bcoo(s, 4, 5), n_batch=1, on_inefficient=None
    ),
    "bcsr_broadcast_in_dim": lambda s: s.bcsr_broadcast_in_dim(
        bcsr(s), shape=(2, 4, 5), broadcast_dimensions=(1, 2)
    ),
    "bcsr_concatenate": lambda s: s.bcsr_concatenate([bcsr(s), bcsr(s)], dimension=0),
    "bcsr_dot_general": lambda s: s.bcsr_dot_general(
        bcsr(s), values(5, 2), dimension_numbers=MATMUL
    ),
    "bcsr_extract": lambda s: s.bcsr_extract(*map(jnp.asarray, compressed()[1:]), values(4, 5)),
    "bcsr_fromdense": lambda s: s.bcsr_fromdense(dense_values((2, 4, 5)), nse=18, n_batch=1),
    "bcsr_sum_duplicates": lambda s: s.bcsr_sum_duplicates(bcsr(s), nse=6),
    "bcsr_todense": lambda s: s.bcsr_todense(bcsr(s)),
    "coo_fromdense": lambda s: buffers_of(s.coo_fromdense(FOUR_ENTRIES, nse=4)),
    "coo_matmat": lambda s: s.coo_matmat(coo(s), values(4, 2), transpose=True),
    "coo_matvec": lambda s: s.coo_matvec(coo(s), values(5)),
    "coo_todense": lambda s: s.coo_todense(coo(s)),
    "csr_fromdense": lambda s: (
        buffers_of(s.CSC.fromdense(FOUR_ENTRIES, nse=4)),
        s.csr_fromdense(FOUR_ENTRIES, nse=6),
    ),
    "csr_matmat": lambda s: s.csr_matmat(csr(s), values(5, 2)),
    "csr_matvec": lambda s: s.csr_matvec(csr(s), values(4), True),
    "csr_todense": lambda s: s.csr_todense(csr(s)),
    "empty": lambda s: [s.empty((4, 5), "int32", "int32", name) for name in (*FORMATS, "bcsr")],
    "eye": lambda s: [s.eye(4, 5, -1, None, "int32", name) for name in FORMATS] + [s.eye(2, k=7)],
    "grad": lambda s: [s.grad(squares)(m) for m in (without_duplicates(s), coo(s), csr(s))],
    "jacfwd": lambda s: s.jacfwd(lambda m: m @ values(5))(without_duplicates(s)),
    "jacobian": lambda s: s.jacobian(lambda m, v: m @ v, 1)(without_duplicates(s), values(5)),
    "jacrev": lambda s: s.jacrev(lambda m: m @ values(5))(without_duplicates(s)),
    "linalg.lobpcg_standard": eigenvalues,
    "linalg.spsolve": direct_solution,
    "random_bcoo": random_facts,
    "sparsify": lambda s: [
        s.sparsify(lambda a, v: (jnp.sin(2 * a).T, a @ v), use_tracer)(
            without_duplicates(s), values(5)
        )
        for use_tracer in (False, True)
    ],
    "todense": lambda s: [s.todense(x) for x in (bcoo(s, 4, 5), coo(s), csr(s).T, values(2))],
    "value_and_grad": lambda s: s.value_and_grad(squares)(without_duplicates(s)),
}


def shared_names():
    public = [name for name in vars(reference) if name[0] != "_" and not name.endswith("_p")]
    names = [name for name in public if callable(getattr(reference, name))]
    return sorted({*names, "linalg.lobpcg_standard", "linalg.spsolve"} - {"SparseTracer"})


def look_up(sparse, name):
    return getattr(sparse.linalg if "." in name else sparse, name.rpartition(".")[2])


def outcome(sparse, name):
    """The kind and the cells of each array that a program returns."""
    is_sparse = lambda x: isinstance(x, sparse.JAXSparse)

    def program():
        results = jax.tree.leaves(PROGRAMS[name](sparse), is_sparse)
        return results, [sparse.todense(x) for x in results]

    # One compiled program is far quicker than each of its steps.
    results, cells = jax.jit(program)()
    if sparse is nd:
        assert_same(
            cells,
            [
                x if isinstance(x, nd.SparseArray) else y
                for x, y in zip(results, cells, strict=True)
            ],
            dense=True,
        )
    # Only the functions named after a format promise a sparse array that has no axes.
    named = lambda x: is_sparse(x) and (x.ndim or name.startswith("bcoo"))
    kinds = [(type(x).__name__[-4:] if named(x) else None, x.dtype) for x in results]
    return kinds, cells


@pytest.mark.filterwarnings("ignore::jax.experimental.sparse.CuSparseEfficiencyWarning")
@pytest.mark.parametrize("name", shared_names())
def test_both_libraries_agree(name):
    kinds, cells = outcome(nd, name)
    # On a GPU the reference loses duplicate entries of a CSR matrix.
    with jax.default_device(jax.devices("cpu")[0]):
        wanted_kinds, wanted_cells = outcome(reference, name)
    assert kinds == wanted_kinds
    assert_same(cells, wanted_cells, 1e-4, dense=True)


@pytest.mark.parametrize("name", [x for x in shared_names() if "Efficiency" not in x])
def test_the_signatures_agree(name):
    def parameters(sparse):
        found = inspect.signature(look_up(sparse, name)).parameters.values()
        # No call can tell the order of those that go by keyword only.
        found = sorted(found, key=lambda p: (p.kind, p.name if p.kind == p.KEYWORD_ONLY else ""))
        return [(p.name, p.kind, p.default) for p in found]

    ours, theirs = parameters(nd), parameters(reference)
    added = [x for x in ours if x not in theirs]
    assert [x for x in ours if x not in added] == theirs
    assert all(default is not inspect.Parameter.empty for *_, default in added)
    assert all(
        x[1] == inspect.Parameter.KEYWORD_ONLY or ours.index(x) >= len(theirs) for x in added
    )


@pytest.mark.parametrize(
    ("shapes", "numbers", "split"),
    [
        (((3, 4), (5, 3)), (((0,), (1,)), ((), ())), (0, 1)),
        (((4, 2, 3, 2), (3, 5, 2)), (((2,), (0,)), ((1,), (2,))), (0, 0)),
        (((4, 0), (0, 5)), MATMUL, (1, 0)),
    ],
)
def test_a_sampled_product_keeps_the_order_of_traced_indices(shapes, numbers, split):
    a, b = (values(*shape).astype(int) for shape in shapes)
    full = np.asarray(lax.dot_general(a, b, numbers))
    indices = listed(full.shape, *split)[1]
    sample = lambda *operands: nd.bcoo_dot_general_sampled(*operands, dimension_numbers=numbers)
    batch = [np.arange(len(full))[:, None]][: split[0]]
    padded = np.pad(full, [(0, int(axis < full.ndim - split[1])) for axis in range(full.ndim)])
    assert_same(
        jax.jit(sample)(a, b, indices), padded[(*batch, *np.moveaxis(indices, -1, 0))], dense=True
    )


def test_a_sampled_product_has_gradients_and_never_forms_the_product():
    n, indices = 100_000, np.array([[99_999, 3], [0, 1], [99_999, 3]])
    loss = lambda a, b: nd.bcoo_dot_general_sampled(a, b, indices, dimension_numbers=MATMUL).sum()
    want = np.zeros((n, 1))
    want[[0, -1]] = [[1], [2]]
    assert_same(jax.jit(jax.grad(loss))(np.ones((n, 1)), np.ones((1, n))), want, dense=True)


@pytest.mark.parametrize(
    ("kernel_shape", "options"),
    [
        ((4, 1, 2, 3), {"feature_group_count": 2, "rhs_dilation": (2, 1)}),
        ((2, 3, 4, 3), {"dimension_numbers": ("WNHC", "HWIO", "CHNW"), "lhs_dilation": (1, 2)}),
    ],
)
def test_convolution_takes_the_options_of_lax(kernel_shape, options):
    x, kernel = dense_values((2, 2, 5, 4)), values(*kernel_shape)
    options = {"window_strides": (2, 1), "padding": [(1, 0), (1, 2)], **options}
    got = jax.jit(lambda a: nd.bcoo_conv_general_dilated(a, kernel, **options))(sparse_from(x))
    assert_same(got, lax.conv_general_dilated(x, kernel, **options))


@pytest.mark.parametrize("format", ["COO", "CSC"])
def test_spare_capacity_is_harmless_beside_infinity(format):
    x = np.array([[0, 2, 0], [0, 0, 3]], np.float32)

    @jax.jit
    def uses(x):
        m = getattr(nd, format).fromdense(x, nse=5)
        m.data = m.data.at[2:].set(np.nan)
        return m.todense(), m @ np.array([np.inf, 1, 1]), np.ones(2) @ m

    assert_same(uses(x), (x, np.array([2, 3]), x.sum(0)), dense=True, dtype=np.float32)


@pytest.mark.parametrize("format", ["COO", "CSR"])
def test_traced_products_take_long_unsorted_rows_with_duplicates(format):
    rng, nse = np.random.default_rng(0), 20_000
    data, row, col = (
        dense_values((nse,), density=1),
        rng.integers(0, 30, nse),
        rng.integers(0, 900, nse),
    )
    if format == "COO":
        m = nd.COO((data, row, col), shape=(30, 900))
    else:
        row.sort()
        m = nd.CSR((data, col, np.searchsorted(row, np.arange(31))), shape=(30, 900))
    x, v, block = np.zeros(m.shape), dense_values((900,)), dense_values((30, 8))
    np.add.at(x, (row, col), data)

    @jax.jit
    def uses(m):
        return m @ v, m.T @ block, block.T @ m, nd.grad(lambda m: (m @ v).sum())(m).data

    assert_same(uses(m), (x @ v, x.T @ block, block.T @ x, v[col]), dense=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.complex64])
def test_a_traced_coo_times_a_vector_in_each_kind_of_dtype(dtype):
    # A running sum of ones in bfloat16 would stop at 256.
    m = nd.COO((np.ones(512, dtype), np.zeros(512, int), np.arange(512)), shape=(2, 600))
    x, y = np.ones(600, dtype), np.ones(2, dtype)
    got = jax.jit(lambda m: (m @ x, y @ m))(m)
    assert got[0].dtype == got[1].dtype == dtype
    assert_same(
        got, (np.array([512, 0]).astype(dtype), np.arange(600) < 512), dense=True, dtype=dtype
    )


def test_padding_stays_out_of_the_gradients_of_a_traced_coo():
    m = nd.COO(([2.0, np.nan], [0, 2], [0, 2]), shape=(2, 2))
    gradients = jax.jit(nd.grad(lambda m, v: (m @ v).sum(), (0, 1)))(m, jnp.array([3.0, np.inf]))
    assert (gradients[0].data.tolist(), gradients[1].tolist()) == ([3, 0], [2, 0])


def test_a_transpose_shares_its_buffers():
    m = csr(nd)
    assert isinstance(m.T, nd.CSC) and isinstance(m.T.T, nd.CSR)
    assert m.T.data is m.data and m.T.indices is m.indices and m.T.indptr is m.indptr
    assert not jax.make_jaxpr(lambda m: m.T)(m).eqns


@pytest.mark.parametrize("hint", ["rows_sorted", "cols_sorted"])
def test_a_false_hint_changes_nothing(hint):
    assert_same(jax.jit(nd.COO.to_bcoo)(coo(nd, **{hint: True})), coo(nd).todense())


def test_assigned_values_reach_the_next_product():
    m = coo(nd)
    before = m @ values(5)
    m.data = 2 * m.data
    assert_same(m @ values(5), 2 * before, dense=True)


def test_matrices_map_under_vmap():
    x = dense_values((3, 4, 5))
    stacked = jax.vmap(lambda x: nd.csr_fromdense(x, nse=20))(x)
    assert_same(jax.vmap(lambda m: m @ values(5))(stacked), x @ values(5), dense=True)


ONE_BASED = {
    "BCOO": ([[2, 1], [1, 3], [3, 4]],),
    "COO": ([2, 1, 3], [1, 3, 4]),
    "BCSR": ([3, 1, 0], [1, 2, 3]),
    "CSR": ([3, 1, 0], [1, 2, 3]),
    "CSC": ([2, 1, 0], [1, 2, 2, 3]),
}


@pytest.mark.parametrize("format", ONE_BASED)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_index_base_one(format, transform):
    make = lambda *buffers: getattr(nd, format)((np.ones(3), *buffers), shape=(2, 3), index_base=1)
    dense = transform(lambda *buffers: make(*buffers).todense())
    structure = [np.array(x, np.uint8) for x in ONE_BASED[format]]
    assert_same(dense(*structure), np.array([[0, 0, 1], [1, 0, 0]]), dense=True, dtype=np.float32)
    structure[0][0] = 0
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="below index_base=1"):
        dense(*structure).block_until_ready()


def test_a_pattern_takes_index_base():
    pattern = nd.Pattern([[2, 1], [1, 2]], (2, 2), index_base=1)
    assert_same(pattern.with_data(np.array([5, 7])), np.array([[0, 7], [5, 0]]))


def test_eye_and_empty_take_a_layout():
    assert_same(nd.eye(3, format="bcsr"), np.eye(3))
    assert nd.eye(3, format="bcsr").format == "bcsr" and nd.eye(3, n_batch=1).n_batch == 1
    assert nd.empty((2, 3, 4), n_dense=1, nse=5).data.shape == (5, 4)


@pytest.mark.parametrize(
    ("name", "format"), [("coo", "bcoo"), ("csr", "bcsr"), ("gcxs", "bcsr"), (nd.BCSR, "bcsr")]
)
def test_format_means_the_same_everywhere(name, format, tmp_path):
    a, cells = nd.eye(2), np.int32([[0, 0], [1, 1]])
    nd.save(tmp_path / "a.npz", a)
    identities = [
        a.asformat(name),
        nd.eye(2, format=name),
        nd.identity(2, format=name),
        nd.asarray(np.eye(2), format=name),
        nd.diags([1.0, 1.0], format=name),
        nd.from_coords(tuple(cells.T), np.ones(2), (2, 2), format=name),
        nd.Pattern(cells, (2, 2), format=name).ones(float),
        nd.vstack([a[:1], a[1:]], format=name),
        nd.load(tmp_path / "a.npz", format=name),
    ]
    for result in identities:
        assert result.format == format
        np.testing.assert_array_equal(result.todense(), np.eye(2))
    for make in (nd.empty, nd.zeros, nd.ones, functools.partial(nd.random, jax.random.key(0))):
        assert make((2, 2), format=name).format == format


@pytest.mark.parametrize("cls", [nd.COO, nd.CSR, nd.CSC])
def test_a_missing_operation_names_the_conversion(cls):
    a = nd.eye(2, sparse_format=cls.__name__.lower())
    assert type(a) is cls and type(nd.empty((2, 2), sparse_format=cls.__name__.lower())) is cls
    for use in ("a.sum()", "a + a", "2 * a", "np.ones(2) * a", "a > 0", "-a", "a[0]", "list(a)"):
        with pytest.raises((AttributeError, TypeError), match=r"to_bcsr\(\)"):
            eval(use)
    with pytest.raises(AttributeError, match="no attribute 'bogus'"):
        _ = a.bogus
    assert_same(a + nd.eye(2), 2 * np.eye(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nd.eye(2, format="csc"), "unknown format 'csc'"),
        (lambda: nd.eye(2, sparse_format="dia"), "unknown format 'dia'"),
        (lambda: nd.eye(2, sparse_format="csr", format="bcsr"), "contradicts"),
        (lambda: nd.empty((2, 2, 2), sparse_format="coo"), "two sparse axes"),
        (lambda: nd.BCOO(([1], [[2]]), shape=(3,), index_base=2), "0 or 1, got 2"),
        (lambda: nd.CSR(([1], [1], [2, 2]), shape=(1, 1), index_base=1), "start at 1"),
        (lambda: nd.CSR(([1], [5], [0, 1]), shape=(1, 2)), "index 5 is out of range"),
        (lambda: nd.COO(([1, 2], [0], [0]), shape=(1, 1)), "one value for each"),
        (lambda: nd.COO(([1], [0], [0, 0]), shape=(1, 1)), "pair up"),
        (lambda: nd.jacrev(squares)(csr(nd)), r"use to_bcoo\(\)"),
        (lambda: nd.coo_fromdense(np.eye(3), nse=2), "needs 3 entries"),
        (lambda: nd.csr_matvec(csr(nd), values(5, 1)), "expected a vector"),
        (lambda: nd.bcoo_sum_duplicates(nd.eye(3), nse=2), "needs 3 entries"),
        (lambda: nd.bcoo_extract(nd.eye(3), values(3, 1)), r"needs \(3, 3\)"),
        (lambda: nd.bcoo_multiply_dense(nd.eye(3), values(2, 3, 3)), "would enlarge"),
        (lambda: nd.bcoo_slice(nd.eye(3), start_indices=(0, 0), limit_indices=(4, 3)), "cannot"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_dtype_off_the_vendors_path_warns_once():
    dtypes._warn_off_vendor_path.cache_clear()
    # The warning comes while tracing, which another test may have done for these shapes.
    jax.clear_caches()
    a = nd.eye(3, dtype=np.int16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        a @ np.ones(3, np.int16)
        with nd.backend("vendor"):
            a @ np.ones(3, np.float32)
            assert not caught
            assert_same(a @ np.ones(3, np.int16), np.ones(3), dense=True, dtype=np.int16)
            a @ np.ones((3, 2), np.int16)
    assert [w.category for w in caught] == [nd.CuSparseEfficiencyWarning]
    assert "int16" in str(caught[0].message)


def test_debug_checks_accept_buffers_in_any_order():
    x, data = np.arange(4.0).reshape(2, 2), [1.0, 2.0]
    for a in (
        nd.COO((data, [0, 0], [1, 0]), shape=(2, 2)),
        nd.CSR((data, [1, 0], [0, 2, 2]), shape=(2, 2)),
    ):
        with nd.debug_checks():
            assert jax.jit(lambda a: a @ x)(a).tolist() == [[2, 5], [0, 0]]
    with nd.debug_checks():
        for extract in (nd.bcsr_extract, jax.jit(nd.bcsr_extract)):
            assert extract(np.array([1, 0]), np.array([0, 2, 2]), x).tolist() == [1, 0]
