"""Kinds of fault that users have met in other sparse libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiled_text, dense_values, sparse_from, stored_cells

import ndsparse as nd

pytestmark = pytest.mark.jax_facing


def scratch_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def band(n, width, format="bcoo"):
    return nd.diags([1.0] * width, range(width), (n, n), format=format)


def test_nonlinear_operations_see_the_sum_of_duplicates(cls):
    @jax.jit
    def uses(indices):
        a = nd.BCOO((jnp.array([3.0, 1, -5, 1]), indices), shape=(2, 2))
        a = nd.asarray(a, format=cls.format)
        return a * a, abs(a), a.max(), nd.bcoo_extract(a, a.todense())

    x = np.array([[0, 2], [-2, 0]])
    assert_same(
        uses(np.array([[1, 0], [0, 1], [1, 0], [0, 1]])), (x * x, abs(x), 2, x), dtype=np.float32
    )


def test_padding_extracts_nothing(cls):
    x = dense_values((2, 3, 4)) * np.array([0, 1], np.float32)[:, None, None]
    full = np.where(x != 0, 7, np.inf)
    got = nd.bcoo_extract(sparse_from(x, 1, format=cls.format), full)
    assert_same(got, 7 * (x != 0), dtype=np.float32)
    assert got.data.sum() == 7 * np.count_nonzero(x)


def test_padding_survives_division(cls):
    x, divisor = dense_values((3, 4)), dense_values((3, 4), density=1, seed=1)
    mean = nd.value_and_grad(lambda a: (a / divisor).mean())
    want = (x / divisor).mean(), (x != 0) / divisor / x.size
    assert_same(jax.jit(mean)(sparse_from(x, format=cls.format, spare=5)), want)


def test_nan_and_infinity_reach_only_the_cells_they_touch():
    a = sparse_from(np.array([[0, 2], [3, 0]], np.float32))
    x = np.array([[np.inf, 1], [0, np.nan]], np.float32)
    want = np.array([[0, np.nan], [np.inf, 3]])
    products = jax.jit(lambda a, x, b: (a @ x, a @ b))
    assert_same(products(a, x, sparse_from(x)), (want, want), dense=[0])


def test_a_sparse_product_has_reverse_derivatives_for_both_operands():
    x, y = dense_values((3, 4)), dense_values((4, 5), seed=1)
    loss = lambda a, b: (nd.todense(a @ b) ** 2).sum()
    got = jax.jit(nd.grad(loss, (0, 1)))(sparse_from(x), sparse_from(y, format="bcsr"))
    assert_same(got, (2 * x @ y @ y.T * (x != 0), 2 * x.T @ x @ y * (y != 0)))


def test_grad_takes_nested_arguments_of_mixed_kinds():
    x, v = dense_values((3, 3)), np.arange(3.0)
    tree = [{"layers": (sparse_from(x), sparse_from(x, format="bcsr"))}, v]
    got = jax.jit(nd.grad(lambda t: sum((a @ t[1]).sum() for a in t[0]["layers"])))(tree)
    assert_same(got, [(x != 0) * v, (x != 0) * v, 2 * x.sum(0)], dense=[2])


def test_a_batched_gradient_needs_no_dense_matrix():
    n = 30_000
    a = nd.stack([band(n, 1)] * 2)
    gradient = nd.grad(lambda a, x: ((a @ x) ** 2).sum())
    assert scratch_bytes(gradient, a, np.ones((2, n, 2))) < n * n // 50


def test_a_product_needs_no_row_of_scratch_for_each_entry(cls):
    a, x = band(1000, 100, cls.format), np.ones((1000, 128), np.float32)
    both_ways = lambda a, x: (a @ x, a.T @ x)
    assert scratch_bytes(both_ways, a, x) < a.nse * x[0].nbytes // 4


def test_sparse_operands_are_not_paired_entry_by_entry():
    a = band(10_000, 3)
    assert scratch_bytes(lambda a, b: (nd.matmul(a, b, nse=50_000), a * b), a, a) < a.nse**2 // 20


def test_reshape_counts_past_32_bits():
    cells = [(0, 0, 5), (2**20 - 1, 2**12 - 1, 2**10 - 2)]
    a = nd.BCOO((np.ones(2), np.array(cells, np.int32)), shape=(2**20, 2**12, 2**10))
    assert stored_cells(a.reshape(2**21, 2**21))[()] == [(0, 5), (2**21 - 1, 2**21 - 2)]


def test_random_cells_span_a_shape_past_64_bits():
    a = nd.random_bcoo(jax.random.key(1), (2**30,) * 3, nse=200)
    cells = np.array(stored_cells(a)[()])
    assert len(cells) == 200
    assert (cells.min(0) < 2**27).all() and (cells.max(0) > 2**30 - 2**27).all()


def test_vmap_takes_axes_made_by_tree_map(cls):
    x, v = dense_values((2, 3, 4)), np.arange(4.0)
    a = sparse_from(x, 1, format=cls.format)
    axes = jax.tree.map(lambda _: 0, a), None
    assert_same(jax.vmap(lambda a, v: a @ v, axes)(a, v), x @ v, dense=True)


def test_the_shape_follows_the_leaves(cls):
    x = dense_values((3, 4))
    a = sparse_from(x, format=cls.format)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, 2 * a)
    assert_same(stacked, np.stack([x, 2 * x]))
    assert_same(jax.lax.map(lambda m: m.T, stacked), np.stack([x.T, 2 * x.T]))


def test_shard_map_splits_and_returns_a_batch(cls):
    x = dense_values((4, 3, 2))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    a = jax.device_put(sparse_from(x, 1, format=cls.format), jax.NamedSharding(mesh, jax.P("d")))
    sharded = jax.shard_map(lambda a: a.mT, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert_same(jax.jit(sharded)(a), x.mT)


def test_spsolve_maps_over_matrices_with_different_patterns():
    x = dense_values((3, 4, 4)) + 20 * np.eye(4, dtype=np.float32)
    a, b = sparse_from(x, 1, format="bcsr"), np.arange(4.0)
    got = jax.vmap(nd.linalg.spsolve, (0, 0, 0, None))(a.data, a.indices, a.indptr, b)
    assert_same(got, np.linalg.solve(x, b), dense=True)


def test_conversion_keeps_batch_elements_of_unequal_length():
    x = dense_values((2, 2, 3, 4))
    x[0, 1], x[1, 0] = 0, 1
    rows = sparse_from(x, 2, format="bcsr")
    assert_same(jax.jit(lambda a: (a.to_bcoo(), a.to_bcoo().to_bcsr()))(rows), (x, x))


def test_extrema_count_absent_cells_but_not_padding(cls):
    x = np.array([[-3, -1, -2], [0, -4, 0], [5, 6, 7], [0, 0, 0]], np.float32)
    extrema = lambda a: (a.max(1), a.min(1), a.max())
    assert_same(jax.jit(nd.sparsify(extrema))(sparse_from(x, format=cls.format)), extrema(x))


def test_bcsr_has_arithmetic_and_stays_bcsr():
    x, y = abs(dense_values((3, 4))), dense_values((3, 4), seed=1)
    uses = lambda a, b: (a - b, a * b, a / 2, a**0.5, a**0.0, b.T)
    got = jax.jit(uses)(sparse_from(x, format="bcsr"), sparse_from(y, format="bcsr"))
    assert all(isinstance(result, nd.BCSR) for result in got)
    assert_same(got, uses(x, y))


def test_a_look_up_does_not_visit_every_entry():
    a, rows = band(5000, 4), np.arange(4000)
    columns = rows + rows % 8
    look_up = lambda a, rows, columns: a[rows, columns].todense()
    compiled = jax.jit(look_up).lower(a, rows, columns).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < a.nse * len(rows) // 50
    assert_same(compiled(a, rows, columns), rows % 8 < 4, dense=True, dtype=np.float32)


def test_a_vector_product_runs_as_a_native_kernel(cls):
    modules = nd._kernels.native.modules
    platforms = ["cpu"] if jax.default_backend() == "cpu" else ["cuda", "rocm"]
    if not any(modules[platform].handlers for platform in platforms):
        pytest.skip("no native module is loaded for this platform")
    text = compiled_text(lambda a, v: a @ v, band(100, 3, cls.format), np.ones(100))
    assert 'custom_call_target="ndsparse_' in text and " scatter(" not in text
