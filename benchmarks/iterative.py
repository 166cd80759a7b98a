"""Iterative solvers: ndsparse beside SciPy, MKL, torch, PyAMG, ARPACK and PROPACK.

Rows:
  cg        40 steps of conjugate gradients on a 3-D Laplacian: one loop on each library's product
  poisson   a 2-D or 3-D Laplacian in f64, to a residual of 1e-8 with the set-up included:
            conjugate gradients with `multigrid`, and with `ic0`, against PyAMG's own
  eigsh     the 10 largest eigenvalues of a power-law graph, and the 10 smallest of a mesh
  svds      the 10 largest singular values of a power-law matrix

All but `cg` run on the CPU alone. harness.py explains the output.
"""

import functools

import harness
import jax
import numpy as np
import peers
import scipy.sparse.linalg as scipy_linalg
import workloads
from harness import Row
from jax.experimental import sparse as jax_sparse
from peers import GPU, Jitted, bound, mkl, tensor, torch

import ndsparse as nd

STEPS, RESIDUAL, COUNT, EIGEN_TOLERANCE = 40, 1e-8, 10, 1e-4
pyamg = peers.optional("pyamg")


def cg_step(product, x, residual, direction, square):
    image = product(direction)
    length = square / (direction @ image)
    residual = residual - length * image
    new_square = residual @ residual
    return x + length * direction, residual, residual + new_square / square * direction, new_square


def cg_in_python(product, b):
    state = 0 * b, b, b, b @ b
    for _ in range(STEPS):
        state = cg_step(product, *state)
    return state[0]


def cg_in_jax(a, b):
    step = lambda _, state: cg_step(a.__matmul__, *state)
    return jax.lax.fori_loop(0, STEPS, step, (0 * b, b, b, b @ b))[0]


def laplacian_system(side, rank, dtype, seed):
    m = functools.cache(lambda: workloads.laplacian(side, rank, dtype=dtype))
    return m, lambda: np.random.default_rng(seed).standard_normal(side**rank, dtype)


def cg_row(side, seed):
    m, b = laplacian_system(side, 3, np.float32, seed)
    by_torch = lambda: bound(cg_in_python, peers.torch_csr(m()).matmul, tensor(b()))
    makers = {
        "scipy": not GPU and (lambda: bound(cg_in_python, m().dot, b())),
        "mkl": mkl and (lambda: bound(cg_in_python, lambda v: mkl.dot_product_mkl(m(), v), b())),
        "torch": torch and by_torch,
        "torch_graph": torch and GPU and (lambda: peers.as_cuda_graph(by_torch())),
        "jax_bcsr": GPU and (lambda: Jitted(cg_in_jax, peers.bcsr(jax_sparse, m()), b())),
        "ndsparse": lambda: Jitted(cg_in_jax, peers.bcsr(nd, m()), b()),
    }
    return Row("cg", f"{side}^3", makers)


def poisson_row(side, rank, seed):
    m, b = laplacian_system(side, rank, np.float64, seed)
    sweep = lambda way: ("gauss_seidel", {"sweep": way})
    usual = {"max_coarse": 500, "presmoother": sweep("forward"), "postsmoother": sweep("backward")}
    theirs = lambda m, b: pyamg.ruge_stuben_solver(m, **usual).solve(b, tol=RESIDUAL, accel="cg")
    cg = jax.jit(lambda a, b, M: jax.scipy.sparse.linalg.cg(a, b, tol=RESIDUAL, M=M)[0])
    ours = lambda a, b: cg(a, b, nd.linalg.multigrid(a))
    incomplete = lambda a, b: cg(a, b, nd.linalg.ic0(a))
    makers = {
        "pyamg": pyamg and (lambda: bound(theirs, m(), b())),
        "ndsparse": pyamg and (lambda: bound(ours, peers.bcsr(nd, m()), b())),
        "ndsparse_ic0": lambda: Jitted(incomplete, peers.bcsr(nd, m()), b()),
    }
    return Row("poisson", f"{side}^{rank}", makers, tolerance=1e-5)


def spectral_rows(scale, seed):
    """The values are compared. Vectors differ in sign, and within a repeated value."""
    graph = functools.cache(lambda: workloads.powerlaw(scale / 2, seed))
    symmetric = lambda: workloads.with_int32(graph() + graph().T)
    mesh = lambda: workloads.laplacian(round(128 * scale**0.5), 2)
    ours = lambda m: peers.bcsr(nd, m)

    def eigsh(library, a, **options):
        return lambda: library.eigsh(a, COUNT, **options)[0]

    def svds(library, a, **options):
        return lambda: library.svds(a, COUNT, **options)[1]

    largest = {"which": "LA", "tol": EIGEN_TOLERANCE}
    makers = {
        "eigsh largest": {
            "arpack": lambda: eigsh(scipy_linalg, symmetric(), **largest),
            "ndsparse": lambda: eigsh(nd.linalg, ours(symmetric()), **largest),
        },
        "eigsh sigma=0": {
            # At a looser tolerance than its default, ARPACK can miss a repeated value.
            "arpack": lambda: eigsh(scipy_linalg, mesh(), sigma=0.0),
            "ndsparse": lambda: eigsh(nd.linalg, ours(mesh()), sigma=0.0, tol=EIGEN_TOLERANCE),
        },
        "svds largest": {
            # SciPy gives ARPACK the square of this tolerance.
            "arpack": lambda: svds(scipy_linalg, graph(), tol=EIGEN_TOLERANCE**0.5),
            "propack": lambda: svds(scipy_linalg, graph(), tol=EIGEN_TOLERANCE, solver="propack"),
            "ndsparse": lambda: svds(nd.linalg, ours(graph()), tol=EIGEN_TOLERANCE),
        },
    }
    return [Row(*name.split(), columns, judged=np.sort) for name, columns in makers.items()]


def main():
    options = harness.parser(__doc__).parse_args()
    side = lambda at_scale_one, rank: round(at_scale_one * options.scale ** (1 / rank))
    rows = [cg_row(n, options.seed) for n in (32, min(128, side(100, 3)))]
    if not GPU:
        jax.config.update("jax_enable_x64", True)
        rows += [poisson_row(side(n, rank), rank, options.seed) for n, rank in ((512, 2), (64, 3))]
        rows += spectral_rows(options.scale, options.seed)
    harness.run(rows, options)


if __name__ == "__main__":
    main()
