"""Several devices and several processes, with the collectives read from the compiled program."""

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
from helpers import assert_same, compiled_text, dense_values, sparse_from, to_numpy

import ndsparse as nd

M, X = dense_values((4, 6, 5)), dense_values((4, 5, 3), density=1, seed=1)


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    kind = getattr(jax.sharding.AxisType, request.param)
    return jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu")[:4])


def collectives(text):
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", text))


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
    for wrapped, is_native in ((function, False), (nd.map_shards(function, mesh, "d"), True)):
        text = compiled_text(wrapped, *args)
        assert not collectives(text) and ('target="ndsparse_' in text) == is_native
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
    total = jax.jit(lambda a, b: ((a + b) @ jnp.ones(3)).sum())
    for _ in range(5):
        with pytest.raises(jax.errors.JaxRuntimeError, match="fill value of zero"):
            total(a, 1.0).block_until_ready()
        assert total(a, 0.0) == 3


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
