"""Direct solves on Laplacians: ndsparse beside SciPy's SuperLU, CHOLMOD and PARDISO.

Rows, in two and three dimensions:
  solve      one system from scratch
  steps      50 implicit steps, each a solve with factors that were made beforehand
  refactor   new values on a pattern that was analysed beforehand, and one solve
  batch      the same for many systems of 256 unknowns. The sparse peers get one block-diagonal
             matrix, and ndsparse_unplanned is `solve` with traced indices.

CHOLMOD (from cvxopt) and PARDISO (from pypardiso) use Cholesky factors, always in f64.

example: solvers.py --dtype f64 --only 'solve,steps'
"""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse as sp
import scipy.sparse.linalg
import workloads
from harness import Row
from peers import Jitted, bound

import ndsparse as nd

STEPS, SHIFT = 50, 0.01
cvxopt, cholmod, pypardiso = map(peers.optional, ("cvxopt", "cvxopt.cholmod", "pypardiso"))


class SuperLU:
    """Each peer converts the matrix when it is made, so that this is not timed."""

    def __init__(self, m):
        self.matrix = sp.csc_array(m)

    def analyse(self):
        """SciPy cannot do this alone."""

    def factorise(self):
        symmetric = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        self.solve = scipy.sparse.linalg.splu(self.matrix, **symmetric).solve


class Cholmod:
    def __init__(self, m):
        lower = sp.tril(m, format="coo").astype(np.float64)
        self.matrix = cvxopt.spmatrix(lower.data, *(axis.astype(int) for axis in lower.coords))

    def analyse(self):
        self.factors = cholmod.symbolic(self.matrix)

    def factorise(self):
        cholmod.numeric(self.matrix, self.factors)

    def solve(self, b):
        x = cvxopt.matrix(b.astype(np.float64))
        cholmod.solve(self.factors, x)
        return np.asarray(x).ravel()


class Pardiso:
    """pypardiso's public calls always analyse anew, so this asks for each phase by itself."""

    def __init__(self, m):
        self.matrix = sp.csr_matrix(sp.triu(m), dtype=np.float64)
        self.solver = pypardiso.PyPardisoSolver(mtype=2)
        # No defaults, a parallel nested dissection, and no refinement.
        for place, value in {1: 1, 2: 3, 8: 0}.items():
            self.solver.set_iparm(place, value)

    def run(self, phase, b=None):
        self.solver.set_phase(phase)
        side = np.zeros(self.matrix.shape[0]) if b is None else b.astype(np.float64)
        return self.solver._call_pardiso(self.matrix, side)

    def analyse(self):
        self.run(11)

    def factorise(self):
        self.run(22)

    def solve(self, b):
        return self.run(33, b)


PEERS = {"scipy": SuperLU, "cholmod": cholmod and Cholmod, "pardiso": pypardiso and Pardiso}


def peer_makers(work, problem):
    """`work(peer, b)` prepares and returns the call, for the matrix and side from `problem()`."""

    def make(peer):
        m, b = problem()
        return work(peer(m), b.ravel())

    return {name: peer and bound(make, peer) for name, peer in PEERS.items()}


def factorise_and_solve(peer, b):
    peer.factorise()
    return peer.solve(b)


def from_scratch(peer, b):
    def call():
        peer.analyse()
        return factorise_and_solve(peer, b)

    return call


def with_new_values(peer, b):
    peer.analyse()
    return bound(factorise_and_solve, peer, b)


def stepping(peer, b):
    peer.analyse()
    peer.factorise()

    def call():
        u = 0 * b
        for _ in range(STEPS):
            u = peer.solve(SHIFT * u + b)
        return u

    return call


def steps_with_factors(factors, b, check=True):
    step = lambda _, u: factors.solve(SHIFT * u + b, check=check)
    return jax.lax.fori_loop(0, STEPS, step, 0 * b)


def solve_with_plan(plan, a, b):
    return plan(a).solve(b)


def large_rows(side, rank, dtype, seed):
    @functools.cache
    def problem():
        m = workloads.laplacian(side, rank, SHIFT, dtype)
        return m, np.random.default_rng(seed).standard_normal(m.shape[0], dtype)

    a, b = functools.cache(lambda: peers.bcsr(nd, problem()[0])), lambda: problem()[1]
    factors = functools.cache(lambda: nd.linalg.factor(a()))
    unchecked = functools.partial(steps_with_factors, check=False)
    makers = {
        "solve": {
            **peer_makers(from_scratch, problem),
            "ndsparse": lambda: Jitted(nd.linalg.solve, a(), b()),
        },
        "steps": {
            **peer_makers(stepping, problem),
            "ndsparse": lambda: Jitted(steps_with_factors, factors(), b()),
            "ndsparse_unchecked": lambda: Jitted(unchecked, factors(), b()),
        },
        "refactor": {
            **peer_makers(with_new_values, problem),
            "ndsparse": lambda: Jitted(solve_with_plan, nd.linalg.SolvePlan(a()), a(), b()),
        },
    }
    return [Row(name, f"{side}^{rank}", columns) for name, columns in makers.items()]


def batch_row(count, dtype, seed):
    rng, m = np.random.default_rng(seed), workloads.laplacian(16, 2, dtype=dtype)
    rows, columns = m.tocoo().coords
    values = (m.data + (rows == columns) * rng.uniform(0, 4, (count, m.nnz))).astype(dtype)
    b = rng.standard_normal((count, m.shape[0], 1), dtype)

    @functools.cache
    def joined():
        blocks = [sp.csr_array((v, m.indices, m.indptr), m.shape) for v in values]
        return sp.block_diag(blocks), b

    typical = lambda: peers.bcsr(nd, m)
    family = lambda: typical().with_data(values)
    makers = {
        **peer_makers(with_new_values, joined),
        "jax_dense": lambda: Jitted(jnp.linalg.solve, family().todense(), b),
        "ndsparse": lambda: Jitted(solve_with_plan, nd.linalg.SolvePlan(typical()), family(), b),
        "ndsparse_unplanned": lambda: Jitted(nd.linalg.solve, family(), b),
    }
    return Row("batch", f"{count} of 16^2", makers)


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--dtype", choices=("f32", "f64"), default="f32")
    options = cli.parse_args()
    jax.config.update("jax_enable_x64", options.dtype == "f64")
    common = np.float64 if options.dtype == "f64" else np.float32, options.seed
    rows = [
        batch_row(max(2, round(128 * options.scale)), *common),
        *large_rows(round(128 * options.scale ** (1 / 2)), 2, *common),
        *large_rows(round(24 * options.scale ** (1 / 3)), 3, *common),
    ]
    harness.run(rows, options)


if __name__ == "__main__":
    main()
