"""Python threads run a program in which one kernel feeds ten independent ones.

The ten start on the pool's own threads, so a kernel that blocked on queued work would deadlock.
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import scipy.sparse as sp

import ndsparse as nd

m = sp.random_array((4000, 4000), density=0.005, format="csr", dtype=np.float32, rng=0)
a, x = nd.BCSR.from_scipy_sparse(m), np.ones((4000, 16), np.float32)


@jax.jit
def fan_out(a, x):
    y = a @ x
    products = [(a.T if i % 2 else a) @ (y + i) for i in range(10)]
    return products, (a + a.T).sum()


def agrees(_):
    products, total = fan_out(a, x)
    want = [(m.T if i % 2 else m) @ (m @ x + i) for i in range(10)]
    return np.allclose(products, want, rtol=1e-4) and np.isclose(total, 2 * m.sum(), rtol=1e-4)


assert agrees(None)
with ThreadPoolExecutor(8) as threads:
    assert all(threads.map(agrees, range(24)))
print("all threads agree")
