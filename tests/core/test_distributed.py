"""A matrix spread over devices, against dense NumPy. test_devices.py runs it in two processes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, collectives, compiled_text, dense_values
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd


def make_mesh(size=4, kind="Auto"):
    axis_types = (getattr(jax.sharding.AxisType, kind),)
    return jax.make_mesh((size,), ("d",), axis_types, devices=jax.devices("cpu")[:size])


def distribute(m, mesh, **options):
    """The distributed matrix, and `m` in its rounded shape."""
    a = nd.distribute(scipy.sparse.coo_array(m), mesh, "d", pad=True, **options)
    return a, np.pad(m, [(0, n) for n in np.subtract(a.shape, m.shape)])


@pytest.fixture(params=["halo", "ring"])
def exchange(request):
    return request.param


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    size=st.integers(1, 4),
    density=st.sampled_from([0.05, 0.3, 1]),
    dtype=st.sampled_from([np.float32, np.complex64, np.int32, bool]),
    exchange=st.sampled_from(["halo", "ring"]),
    kind=st.sampled_from(["Auto", "Explicit"]),
)
def test_products_and_sums_match_numpy(shape, size, density, dtype, exchange, kind):
    mesh = make_mesh(size, kind)
    a, m = distribute(dense_values(shape, dtype, density), mesh, exchange=exchange)
    x, y = dense_values((a.shape[1], 3), dtype, 1, 1), dense_values(a.shape[:1], dtype, 1, 2)
    function = lambda a, x, y: (a @ x, a.T @ y, a.sum(1), a.T.sum(-1), a.sum(keepdims=True))
    got = jax.jit(function)(a, *(nd.shard_rows(v, mesh, "d") for v in (x, y)))
    assert_same(got, function(m, x, y), 1e-4, dense=True)
    assert all(v.addressable_data(0).shape[0] * size == v.shape[0] for v in got[:4])
    np.testing.assert_array_equal(a.T.own_entries().toarray(), m.T)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_gradients_of_a_scaled_product(exchange, kind, implicit_ranks):
    mesh = make_mesh(kind=kind)
    a, m = distribute(dense_values((15, 10)), mesh, exchange=exchange)
    x, rows, columns = (1 + dense_values(s, density=1) ** 2 for s in ((12, 2), (16, 1), (12,)))

    def loss(a, x, rows, columns):
        b = 2 * (rows * a).T / columns[:, None]
        return jnp.sin(b @ jnp.tanh(b.T @ x)).sum() + (a.sum(0) ** 2).sum()

    want = jax.grad(loss, (0, 1, 2, 3))(m, x, rows, columns)
    dense = [nd.shard_rows(v, mesh, "d") for v in (x, rows, columns)]
    with jax.set_mesh(mesh):
        for_a, *others = jax.jit(nd.grad(loss, (0, 1, 2, 3)))(a, *dense)
    got = for_a.own_entries().toarray(), *others
    assert_same(got, (want[0] * (m != 0), *want[1:]), 1e-3, dense=True)


def test_empty_rows_and_unused_operand_rows_spread_no_nan(exchange):
    m = np.abs(dense_values((7, 7))) * (np.arange(7) > 0)[None]
    a, m = distribute(m, make_mesh(), exchange=exchange)
    x = np.where(m.any(0), 1, np.nan).astype(np.float32)
    assert_same((a / a.sum(1, keepdims=True)) @ x, m.any(1).astype(np.float32), dense=True)


def test_row_sums_need_no_communication(exchange):
    a, _ = distribute(dense_values((8, 12)), make_mesh(), exchange=exchange)
    assert not collectives(compiled_text(lambda a: a.sum(1), a))
    assert collectives(compiled_text(lambda a: a.sum(0), a)) == {"collective-permute"}


def test_vmap_and_a_dense_left_operand(exchange):
    a, m = distribute(dense_values((8, 12)), make_mesh(), exchange=exchange)
    x = dense_values((3, 12), density=1)
    assert_same((jax.vmap(lambda v: a @ v)(x), x @ a.T), (x @ m.T, x @ m.T), dense=True)


def stencil(side):
    line = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, "csr").astype(np.float32)


def test_a_stencil_exchanges_its_surface_and_serves_cg():
    mesh, m = make_mesh(), stencil(16)
    a, b = nd.distribute(m, mesh, "d"), nd.shard_rows(np.ones(256, np.float32), mesh, "d")
    text = compiled_text(lambda a, b: a @ b, a, b)
    assert a.exchange == "halo" and a.rows_received == 32 and 'target="ndsparse_spmm' in text
    assert collectives(text) == {"collective-permute"}
    assert re.findall(r"f32\[(\d+)[,1]*\]\S* collective-permute", text) == ["16", "16"]
    solve = lambda a, b: jax.scipy.sparse.linalg.cg(a, b, tol=1e-6)[0]
    assert collectives(compiled_text(solve, a, b)) == {"collective-permute", "all-reduce"}
    assert_same(m @ np.asarray(jax.jit(solve)(a, b)), np.ones(256), 1e-4, dense=True)


def test_a_pattern_that_needs_most_rows_takes_the_ring():
    a, _ = distribute(dense_values((16, 16)), make_mesh())
    assert a.exchange == "ring"
    text = compiled_text(
        lambda a, x: a.T @ (a @ x), a, nd.shard_rows(np.ones(16), make_mesh(), "d")
    )
    assert collectives(text) == {"collective-permute"}


def test_parts_may_be_files_or_rows_further_down(tmp_path):
    m, mesh = dense_values((8, 8)), make_mesh()
    for name, part in (("upper.npz", np.triu(m)), ("lower.mtx", np.tril(m, -1))):
        nd.save(tmp_path / name, nd.BCOO.fromdense(part))
    a = nd.distribute(map(nd.load, tmp_path.iterdir()), mesh, "d")
    assert_same(a.own_entries().toarray(), m, dense=True)
    low = nd.distribute(nd.BCSR.fromdense(m[5:7], nse=20), mesh, "d", first_row=5, shape=(8, 8))
    assert_same(low.own_entries().toarray(), m * np.isin(np.arange(8), [5, 6])[:, None], dense=True)


def test_a_cell_in_two_parts_is_summed_only_on_request():
    part, mesh = nd.eye(4, dtype=np.int8) * np.int8(50), make_mesh()
    with pytest.raises(ValueError, match=r"cell \(0, 0\) is in more than one part"):
        nd.distribute([part, part], mesh, "d")
    assert nd.distribute([part] * 2, mesh, "d", sum_duplicates=True).sum() == 400
    with pytest.raises(OverflowError):
        nd.distribute([part] * 3, mesh, "d", sum_duplicates=True)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        (lambda: np.eye(4), {}, "two sparse axes"),
        (lambda: nd.eye(4) + 1, {}, "fill value"),
        (lambda: [nd.eye(4), nd.eye(4, k=1, dtype=int)], {}, "one dtype"),
        (lambda: nd.eye(4), {"shape": (4, 4), "first_row": 1}, "outside shape"),
        (lambda: nd.eye(4), {"first_row": 2**31}, "int32"),
        (lambda: nd.eye(4), {"exchange": "all"}, "unknown exchange"),
    ],
)
def test_bad_parts_are_refused(parts, options, message):
    with pytest.raises(ValueError, match=message):
        nd.distribute(parts(), make_mesh(), "d", **options)


def test_operands_must_have_the_rounded_size():
    a, _ = distribute(dense_values((6, 6)), make_mesh())
    with pytest.raises(ValueError, match="pad=True"):
        a @ np.ones(6)
    x = nd.shard_rows(
        lambda start, stop: np.arange(start, stop), make_mesh(), "d", length=5, pad=True
    )
    assert x.tolist() == [0, 1, 2, 3, 4, 0, 0, 0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float64, np.int64])
def test_values_keep_their_dtype(exchange, dtype, x64):
    m = (dense_values((8, 8), np.int32) % 4).astype(dtype)
    a = nd.distribute(nd.BCSR.fromdense(m), make_mesh(), "d", exchange=exchange)
    product = a.T @ np.ones(8, dtype)
    assert a.dtype == product.dtype == dtype
    np.testing.assert_array_equal(np.asarray(product, float), m.astype(float).sum(0))
    np.testing.assert_array_equal(a.own_entries().toarray(), m.astype(float))


def test_half_precision_is_rounded_once(exchange):
    m = np.zeros((4, 4), jnp.bfloat16)
    m[0] = m[:, 0] = [256, 1, 1, -256]
    a = nd.distribute(nd.BCSR.fromdense(m), make_mesh(), "d", exchange=exchange)
    assert np.asarray(a.sum(0))[0] == np.asarray(a.sum(1))[0] == 2


@pytest.mark.parametrize("shape", [(10, 8), (8, 10), (0, 4)])
def test_the_shape_changes_only_on_request(shape):
    uneven = next(n for n in shape if n % 4 or not n)
    with pytest.raises(ValueError, match=f"{uneven} (rows|columns).*pad=True"):
        nd.distribute(nd.eye(*shape), make_mesh(), "d")
    with pytest.raises(ValueError, match=f"{uneven} rows.*pad=True"):
        nd.shard_rows(np.ones(uneven), make_mesh(), "d")


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_an_integer_sum_does_not_wrap(axis):
    m = np.eye(4, dtype=np.int32) if axis is None else np.ones((4, 4), np.int32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not fit int32"):
        nd.distribute(nd.asarray(m * 10**9), make_mesh(), "d").sum(axis).block_until_ready()


@pytest.mark.parametrize("shard", [nd.shard_rows, nd.shard_batch])
def test_sharded_arrays_own_their_memory(shard):
    memory = np.ones(128 + 16, np.float32)
    # JAX keeps a NumPy buffer that starts on a 64-byte boundary.
    x = memory[-memory.ctypes.data % 64 // 4 :][:128]
    sharded = shard(x, make_mesh(), "d").block_until_ready()
    x[:] = 0
    assert sharded.tolist() == [1] * 128


@pytest.mark.parametrize("transpose", [False, True])
def test_a_product_does_not_wrap_where_only_the_parts_of_devices_fit(exchange, transpose):
    m = np.zeros((2, 2), np.int32)
    m[0] = m[:, 0] = 2 * 10**9
    a = nd.distribute(nd.asarray(m), make_mesh(2), "d", exchange=exchange)
    a = a.T if transpose else a
    assert (a @ np.int32([1, -1])).tolist() == [0, 2 * 10**9]
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not fit int32"):
        (a @ np.int32([1, 1])).block_until_ready()
