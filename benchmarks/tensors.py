"""Products with blocks, three-way tensors and pruned layers. harness.py explains the output.

Rows:
  blocks 32x32   a layer with 5% of its blocks, times a wide operand
  blocks 3x3     a 27-point mesh with three unknowns a node, times a vector
  mttkrp         the three products of a CP sweep at rank 32, on skewed coordinates
  pruned         a square layer with 1%, 5% or 10% of its weights, times a wide operand

On a GPU the layers are in bf16, as they would be served.
"""

import functools
import operator

import harness
import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse as sp
from harness import Row
from peers import GPU, Jitted, bound, mkl, tensor, torch
from workloads import normal, with_int32

import ndsparse as nd

LAYER_DTYPE = jnp.bfloat16 if GPU else np.float32
LAYER_TOLERANCE = 2e-2 if GPU else 1e-3
RANK = 32


def csr_peers(problem):
    """`problem()` gives a SciPy matrix and the dense operand, whose dtype is the product's."""

    def by_torch():
        m, x = problem()
        return bound(operator.matmul, peers.torch_csr(with_int32(m), x.dtype), tensor(x))

    def by_mkl():
        m, x = problem()
        return bound(mkl.dot_product_mkl, with_int32(m), x)

    return {"torch": torch and by_torch, "mkl": mkl and by_mkl}


def dense_product(m, x):
    return Jitted(operator.matmul, m.toarray().astype(x.dtype), x)


def block_peers(problem):
    def by_torch(product):
        m, x = problem()
        buffers = map(tensor, (m.indptr, m.indices, m.data.astype(x.dtype)))
        return bound(product, torch.sparse_bsr_tensor(*buffers, m.shape), tensor(x))

    triton = GPU and torch and peers.optional("torch.sparse._triton_ops")
    return {
        "torch_bsr": torch and (lambda: by_torch(operator.matmul)),
        "torch_triton": triton and (lambda: by_torch(triton.bsr_dense_mm)),
    }


def block_product(m, x):
    rows, columns = np.floor_divide(m.shape, m.blocksize).tolist()
    buffers = m.data.astype(x.dtype), m.indices, m.indptr
    a = nd.BCSR(buffers, shape=(rows, columns, *m.blocksize))
    product = lambda a, x: nd.einsum("ijpq,jqk->ipk", a, x)
    return Jitted(product, a, x.reshape(columns, m.blocksize[1], -1))


def with_blocks(pattern, side, rng):
    pattern = with_int32(pattern)
    buffers = normal(rng, pattern.nnz, side, side), pattern.indices, pattern.indptr
    return sp.bsr_array(buffers, shape=tuple(side * n for n in pattern.shape))


def block_layer(options):
    @functools.cache
    def problem():
        rng, count = np.random.default_rng(options.seed), round(64 * options.scale**0.5)
        m = with_blocks(rng.random((count, count)) < 0.05, 32, rng)
        return m, normal(rng, m.shape[1], round(256 * options.scale)).astype(LAYER_DTYPE)

    makers = {
        "jax_dense": lambda: dense_product(*problem()),
        **csr_peers(problem),
        **block_peers(problem),
        "ndsparse": lambda: block_product(*problem()),
    }
    return Row("blocks", "32x32", makers, tolerance=LAYER_TOLERANCE)


def block_mesh(options):
    @functools.cache
    def problem():
        rng, side = np.random.default_rng(options.seed), round(24 * options.scale ** (1 / 3))
        line = sp.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side))
        m = with_blocks(sp.kron(line, sp.kron(line, line, "csr"), "csr"), 3, rng)
        return m, normal(rng, m.shape[1])

    makers = {
        **csr_peers(problem),
        "torch_bsr": block_peers(problem)["torch_bsr"],
        "scipy_bsr": not GPU and (lambda: bound(operator.matmul, *problem())),
        "ndsparse": lambda: block_product(*problem()),
    }
    return Row("blocks", "3x3", makers)


def mttkrp_by_segments(values, coords, factors):
    def product(axis):
        first, second = (factors[i][coords[i]] for i in range(3) if i != axis)
        terms = values[:, None] * first * second
        is_sorted = axis == 0
        return jax.ops.segment_sum(terms, coords[axis], len(factors[axis]), is_sorted)

    return [product(axis) for axis in range(3)]


def mttkrp_by_einsum(t, factors):
    subscripts = "ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"
    return [nd.einsum(s, t, *factors[:i], *factors[i + 1 :]) for i, s in enumerate(subscripts)]


def mttkrp(options):
    shape = tuple(round(extent * options.scale) for extent in (8000, 4000, 2000))

    @functools.cache
    def problem():
        rng = np.random.default_rng(options.seed)
        draws = [(n * rng.random(round(2**20 * options.scale)) ** 3).astype(int) for n in shape]
        cells = np.sort(np.ravel_multi_index(draws, shape))
        cells = cells[np.diff(cells, prepend=-1) > 0]
        coords = [axis.astype(np.int32) for axis in np.unravel_index(cells, shape)]
        return normal(rng, len(cells)), coords, [normal(rng, n, RANK) for n in shape]

    def ours():
        values, coords, factors = problem()
        t = nd.BCOO((values, np.stack(coords, -1)), shape=shape, **peers.CANONICAL)
        return Jitted(mttkrp_by_einsum, t, factors)

    makers = {"jax_segments": lambda: Jitted(mttkrp_by_segments, *problem()), "ndsparse": ours}
    return Row("mttkrp", f"rank {RANK}", makers)


def pruned(density, options):
    @functools.cache
    def problem():
        rng, side = np.random.default_rng(options.seed), round(1024 * options.scale**0.5)
        weights = normal(rng, side, side) * (rng.random((side, side), np.float32) < density)
        return with_int32(weights), normal(rng, side, side).astype(LAYER_DTYPE)

    ours = lambda m, x: Jitted(operator.matmul, peers.bcsr(nd, m, x.dtype), x)
    makers = {
        "jax_dense": lambda: dense_product(*problem()),
        **csr_peers(problem),
        "ndsparse": lambda: ours(*problem()),
    }
    return Row("pruned", f"{density:.0%}", makers, tolerance=LAYER_TOLERANCE)


def main():
    options = harness.parser(__doc__).parse_args()
    rows = [row(options) for row in (block_layer, block_mesh, mttkrp)]
    harness.run([*rows, *(pruned(density, options) for density in (0.01, 0.05, 0.1))], options)


if __name__ == "__main__":
    main()
