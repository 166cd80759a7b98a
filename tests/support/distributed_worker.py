"""One of the two processes of test_devices.py. Arguments: a loopback port, and this one's rank."""

import sys

import jax
import numpy as np
import pytest

import ndsparse as nd

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.make_mesh((2,), ("d",))
rng = np.random.default_rng(0)
m = (rng.random((2, 12, 7)) * (rng.random((2, 12, 7)) < 0.4)).astype(np.float32)
x = rng.random((7, 3), np.float32)

batch = nd.shard_batch(nd.BCSR.fromdense(m, n_batch=1), mesh, "d")
product = jax.jit(nd.map_shards(nd.matmul, mesh, "d", replicated=1))
text = product.lower(batch, x).compile().as_text()
assert "ndsparse_spmm" in text and "all-gather" not in text and "all-reduce" not in text
np.testing.assert_allclose(product(batch, x).addressable_data(0)[0], m[rank] @ x, rtol=1e-5)

split = nd.split_rows(nd.BCSR.fromdense(m[0]), mesh, "d")
gradient = jax.jit(jax.grad(lambda x, a: ((a @ x) ** 2).sum()))
with jax.set_mesh(mesh):
    text = gradient.lower(x, split).compile().as_text()
    assert "all-gather" in text and "all-reduce" in text
    np.testing.assert_allclose(gradient(x, split), 2 * m[0].T @ m[0] @ x, rtol=1e-4)

whole = (rng.random((9, 9)) * (rng.random((9, 9)) < 0.4)).astype(np.float32)
padded, y = np.pad(whole, (0, 1)), rng.random((10, 2), np.float32)
own = slice(5 * rank, 5 * rank + 5)
by_rows = {"parts": nd.BCSR.fromdense(np.split(whole, [2])[rank]), "first_row": 2 * rank}
by_columns = {"parts": nd.BCOO.fromdense(whole * (np.arange(9) % 2 == rank))}
for given, exchange in ((by_rows, "halo"), (by_columns, "ring")):
    a = nd.distribute(mesh=mesh, axis_name="d", exchange=exchange, pad=True, **given)
    np.testing.assert_array_equal(a.own_entries().toarray()[own], padded[own])
    twice = jax.jit(lambda a, y: a.T @ (a @ y))(a, nd.shard_rows(y, mesh, "d"))
    np.testing.assert_allclose(twice.addressable_data(0), (padded.T @ padded @ y)[own], rtol=1e-4)

# Only process 1 has a fault, and process 0 must not be left waiting for it.
with pytest.raises(FileNotFoundError if rank else ValueError):
    nd.distribute(map(nd.load, ["absent.npz"]) if rank else nd.eye(2), mesh, "d")
crowded = nd.shard_rows(np.array([[1.0, 0, 0], [1, 1, 1]]), mesh, "d")
count = jax.jit(lambda x: nd.BCOO.fromdense(x, n_batch=1, nse=2).sum())
with pytest.raises(Exception, match="needs 3 entries"):
    count(crowded).block_until_ready()
assert float(jax.jit(lambda a: a.sum())(a)) == pytest.approx(whole.sum(), rel=1e-5)
print("agrees with NumPy")
