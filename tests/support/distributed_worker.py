"""One of the two processes of test_devices.py. Arguments: a loopback port, and this one's rank."""

import sys

import jax
import numpy as np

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
print("agrees with NumPy")
