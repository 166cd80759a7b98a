"""Several devices and several processes, with the collectives read from the compiled program."""

import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, collectives, compiled_text, dense_values, sparse_from, to_numpy

import ndsparse as nd

M, X = dense_values((4, 6, 5)), dense_values((4, 5, 3), density=1, seed=1)


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    kind = getattr(jax.sharding.AxisType, request.param)
    return jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu")[:4])


def batch(cls, shared):
    if not shared:
        return sparse_from(M, 1, format=cls.format)
    one = sparse_from(M[0], format=cls.format)
    return one.with_data(dense_values((4, one.nse), density=1))


@pytest.mark.parametrize("shared", [False, True])
def test_sharded_batches_need_no_communication(mesh, cls, shared):
    a = batch(cls, shared)
    m, args = to_numpy(a), nd.shard_batch((a, X), mesh, "d")
    function = lambda a, x: a.mT @ (abs(a) @ x)
    for wrapped in (function, nd.map_shards(function, mesh, "d")):
        text = compiled_text(wrapped, *args)
        assert not collectives(text) and 'target="ndsparse_spmm' in text
        assert_same(jax.jit(wrapped)(*args), function(m, X), dense=True)


@pytest.mark.parametrize("shared", [False, True])
def test_gradients_sum_over_shards(mesh, shared):
    a = batch(nd.BCSR, shared)
    m, a = to_numpy(a), nd.shard_batch(a, mesh, "d")
    loss = lambda product: lambda a, x: jnp.sin(product(a, x)).sum()
    gradient = nd.grad(loss(nd.map_shards(nd.matmul, mesh, "d", replicated=1)), (0, 1))
    for_a, for_x = jax.grad(loss(jnp.matmul), (0, 1))(m, X[0])
    with jax.set_mesh(mesh):
        assert_same(jax.jit(gradient)(a, X[0]), (for_a * (m != 0), for_x), 1e-4, dense=[1])
        assert collectives(compiled_text(gradient, a, X[0])) == {"all-reduce"}


ON_BATCHES = {
    "todense": lambda a, x: a.todense(),
    "top_k": lambda a, x: nd.top_k(a, 2)[0],
    "add": lambda a, x: nd.add(a, nd.flip(a, 1), nse=30),
    "attention": lambda a, x: nd.softmax(a) @ x,
    "sparse product": lambda a, x: nd.matmul(a, a.mT, nse=36).sum(1),
}


@pytest.mark.parametrize("name", ON_BATCHES)
def test_plain_jit_splits_operations_and_their_gradients(mesh, name):
    def function(a, x):
        result, pull_back = jax.vjp(
            lambda data, x: jax.tree.leaves(ON_BATCHES[name](a.with_data(data), x))[0], a.data, x
        )
        return result, pull_back(result)

    a = batch(nd.BCOO, False)
    args = nd.shard_batch((a, X), mesh, "d")
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*args).compile()
    assert not collectives(compiled.as_text())
    with nd.backend("portable"):
        assert_same(compiled(*args), jax.jit(function)(a, X), 1e-4, dense=True)


def test_columns_of_the_dense_operand_may_be_split(mesh):
    a, x = sparse_from(M[0], format="bcsr"), dense_values((5, 8), density=1)
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "d")))
    loss = lambda a, x: jnp.sin(a @ x).sum()
    for_a, for_x = jax.grad(loss, (0, 1))(M[0], x)
    with jax.set_mesh(mesh):
        text = compiled_text(lambda a, x: a.T @ (a @ x), a, split)
        assert not collectives(text) and 'target="ndsparse_spmm' in text
        gradient = jax.jit(nd.grad(loss, (0, 1)))
        assert collectives(compiled_text(gradient, a, split)) == {"all-reduce"}
        assert_same(gradient(a, split), (for_a * (M[0] != 0), for_x), 1e-4, dense=[1])


@pytest.mark.parametrize(
    ("batch_axes", "column_axes"), [("a", "b"), ("b", "a"), (("b", "a"), None), (None, "b")]
)
def test_two_mesh_axes_in_any_order(batch_axes, column_axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[2, 0, 3, 1]].reshape(2, 2), ("a", "b"))
    a, x = batch(nd.BCSR, True), dense_values((4, 5, 6), density=1)
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P(batch_axes, None, column_axes)))
    loss, m = lambda a, x: jnp.sin(a @ x).sum(), to_numpy(a)
    for_a, for_x = jax.grad(loss, (0, 1))(m, x)
    got = jax.jit(nd.grad(loss, (0, 1)))(a, split)
    assert_same(got, (for_a * (M[:1] != 0), for_x), 1e-4, dense=[1])


def test_splits_that_a_kernel_cannot_follow_still_give_its_result():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    a = sparse_from(M[:3], 1, format="bcsr")
    for spec in (jax.P("d"), jax.P(None, "d"), jax.P(None, None, "d")):
        split = functools.partial(
            jax.lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, spec)
        )
        whole = jax.NamedSharding(mesh, jax.P())
        product = jax.jit(lambda a, x, split=split: split(a @ split(x)) + 0, out_shardings=whole)
        assert_same(product(a, X[:3]), M[:3] @ X[:3], dense=True)


def test_sharded_programs_name_their_kernels_and_lower_without_devices(mesh):
    a, x = nd.shard_batch((sparse_from(M[:, :5], 1, format="bcsr"), X), mesh, "d")
    text = jax.jit(lambda a, x: a.mT @ x).lower(a, x).as_text()
    assert re.search(r"ndsparse = .spmm .*'transpose': True", text)
    abstract = jax.NamedSharding(mesh.abstract_mesh, jax.P("d"))
    types = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=abstract), (a, x)
    )
    assert jax.jit(nd.matmul).trace(*types).lower(lowering_platforms=("cpu",)).as_text()


def test_replicated_positions_count_from_either_end(mesh):
    a, scale = nd.shard_batch(batch(nd.BCOO, False), mesh, "d"), jnp.arange(4.0)
    scaled = lambda position: nd.map_shards(
        lambda a, s: a * s.sum(), mesh, "d", replicated=position
    )
    assert_same(jax.jit(scaled(-1))(a, scale), 6 * M)
    with pytest.raises(TypeError, match="has 2 arguments"):
        scaled(2)(a, scale)


def test_split_rows_converts_its_matrix_and_checks_its_axis(mesh):
    matrix = scipy.sparse.csr_array(M[0])
    assert nd.split_rows(matrix, mesh, "d").shape == matrix.shape
    with pytest.raises(ValueError, match="no axis 'rows'"):
        nd.split_rows(matrix, mesh, "rows")


def test_operations_work_inside_a_shard(mesh):
    def function(xp, a):
        joined = xp.concatenate([a + xp.flip(a, 1), xp.sort(a * a, 2)], 2)
        return joined[:, np.array([4, 0]), 1:].max(1), xp.cumsum(a, 2).var(1), a[:, 2, 3]

    a = nd.shard_batch(batch(nd.BCSR, False), mesh, "d")
    assert_same(
        jax.jit(nd.map_shards(lambda a: function(nd, a), mesh, "d"))(a), function(np, M), 1e-4
    )


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_failed_check_on_a_sharded_batch_raises(backend, axis_type):
    mesh = jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))
    x = np.zeros((4, 3), np.float32)
    x[2] = 1
    a = nd.shard_batch(nd.BCOO.fromdense(x, n_batch=1), mesh, "d")
    total = jax.jit(lambda a, b: ((a + b) * jnp.ones(3)).sum())
    for _ in range(5):
        with pytest.raises(jax.errors.JaxRuntimeError, match="fill value of zero"):
            total(a, 1.0).block_until_ready()
        assert total(a, 0.0) == 3


def test_a_failed_check_raises_without_the_compiled_modules():
    worker = Path(__file__).parents[1] / "support/pure_python_worker.py"
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "capture_output": True, "text": True}
    child = subprocess.run([sys.executable, worker], timeout=240, **options)
    assert child.returncode == 0 and "every check raised" in child.stdout, child.stderr[-3000:]


def test_a_shard_map_that_tracks_no_variance_raises_on_all(mesh):
    x = np.zeros((4, 3), np.float32)
    x[2] = 1
    count = lambda x: jax.lax.psum(nd.BCOO.fromdense(x, nse=2).sum(), "d")
    mapped = jax.shard_map(
        count, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P(), check_vma=False
    )
    with pytest.raises(Exception, match="needs 3 entries"):
        jax.jit(mapped)(nd.shard_batch(x, mesh, "d")).block_until_ready()


def test_an_overflow_on_one_shard_raises_on_all(mesh):
    x = np.zeros((4, 3), np.float32)
    x[2] = 1
    count = lambda x: jax.lax.psum(nd.BCOO.fromdense(x, nse=2).sum(), "d")[None]
    with pytest.raises(Exception, match="needs 3 entries"):
        jax.block_until_ready(
            jax.jit(nd.map_shards(count, mesh, "d"))(nd.shard_batch(x, mesh, "d"))
        )


def test_one_matrix_split_by_rows(mesh):
    m = dense_values((40, 9), density=1) * (np.arange(40)[:, None] < 10 + 30 * (np.arange(9) == 0))
    x, split = dense_values((9, 2), density=1), nd.split_rows(sparse_from(m), mesh, "d")
    counts = np.asarray(split.blocks.indptr)[:, -1]
    assert counts.sum() == np.count_nonzero(m) and counts.max() <= counts.mean() + 9
    assert_same(split @ x, m @ x, dense=True)
    assert collectives(compiled_text(lambda a, x: a @ x, split, x)) == {"all-gather"}
    loss = lambda a, x: jnp.sin(a @ x).sum()
    with jax.set_mesh(mesh):
        for_split, for_x = jax.jit(nd.grad(loss, (0, 1)))(split, x)
    blocks = zip(to_numpy(for_split.blocks), np.diff(split.bounds), strict=True)
    want_m, want_x = jax.grad(loss, (0, 1))(m, x)
    assert_same(
        [np.concatenate([b[:n] for b, n in blocks]), for_x],
        [want_m * (m != 0), want_x],
        1e-4,
        dense=True,
    )


def test_two_processes_over_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        str(Path(__file__).parents[1] / "support/distributed_worker.py"),
        str(port),
    ]
    options = {
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("agrees with NumPy" in output for output in outputs), outputs
