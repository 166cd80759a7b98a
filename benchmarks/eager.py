"""Everyday expressions on a CSR matrix without jit: ndsparse beside SciPy, or CuPy on a GPU.

Groups of rows:
  large   repeated calls on the `powerlaw` and `uniform` matrices
  small   repeated calls on 200 x 200 matrices of 800 entries, which show the cost of a call itself
  first   small matrices again, but every call is the first on its shape

example: eager.py --only small,first
"""

import functools
import itertools

import harness
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse as sp
import workloads
from harness import Row
from peers import GPU, cupy

import ndsparse as nd

# As ndsparse spells it, and as SciPy does if that differs. Sparse results end as sorted CSR.
EXPRESSIONS = {
    "A @ x": None,
    "x @ A": None,
    "A * 2": None,
    "A * x": "A.multiply(x[None]).tocsr()",
    "A * x[:, None]": "A.multiply(x[:, None]).tocsr()",
    "nd.log1p(A)": "A.log1p()",
    "A > 1": None,
    "A + B": None,
    "A * B": "A.multiply(B)",
    "A + A.T": None,
    "A.sum()": None,
    "A.sum(0)": None,
    "A.mean(1)": None,
    "A.max(1)": None,
    "B.argmax(1)": None,
    "A.var(0)": "A.power(2).mean(0) - A.mean(0) ** 2",
    "A.diagonal()": None,
    "A[i, j]": None,
    "A[rows, columns]": None,
    "A[10:half]": None,
    "A[:, 10:half]": None,
    "A[rows]": None,
    "A[:, columns]": "A[:, columns].sorted_indices()",
    "nd.tril(A)": "sparse.tril(A, format='csr')",
    "nd.vstack([A, B])": "sparse.vstack([A, B], format='csr')",
    "nd.hstack([A, B])": "sparse.hstack([A, B], format='csr')",
}
ON_SMALL = "A @ x", "A * 2", "A + B", "A.sum(0)", "A[i, j]", "A[10:half]", "A[rows]"
ON_FIRST = "A @ x", "A + B", "A.sum(0)", "A[10:half]"
# Enough calls for ndsparse to compile a shape that keeps coming back.
WARM_UPS = 30
# More shapes than one round of timing takes.
SHAPES = 128


def operands(a, b, seed):
    rng, n = np.random.default_rng(seed), a.shape[0]
    b.resize(a.shape)
    picks = lambda: rng.permutation(n)[: n // 4].astype(np.int32)
    i, j = (int(axis[a.nnz // 2]) for axis in a.tocoo().coords)
    arrays = {"x": rng.random(n, np.float32), "rows": picks(), "columns": picks()}
    return {"A": a, "B": b}, arrays, {"i": i, "j": j, "half": n // 2}


def small_operands(size, seed):
    a, b = (workloads.uniform(size / 65536, seed + i, degree=4) for i in (0, 1))
    return operands(a, b, seed)


def names_for(column, matrices, arrays, numbers):
    """The names that an expression can use, with the operands in one library's form."""
    matrix, array, modules = {
        "scipy": (sp.csr_array, np.asarray, {"sparse": sp}),
        "cupy": (peers.cupy_csr, cupy and cupy.asarray, {"sparse": peers.cupy_sparse}),
        "ndsparse": (functools.partial(peers.bcsr, nd), jnp.asarray, {"nd": nd}),
    }[column]
    converted = {name: matrix(m) for name, m in matrices.items()}
    return converted | {name: array(x) for name, x in arrays.items()} | numbers | modules


def row(group, expression, names, warm_ups):
    """Successive calls take their names from the list `names(column)`, in turn."""

    def make(column, text):
        code, turns = compile(text, text, "eval"), itertools.cycle(names(column))
        return lambda: eval(code, next(turns))

    peer = "cupy" if GPU else "scipy"
    makers = {
        peer: (cupy or not GPU) and (lambda: make(peer, EXPRESSIONS[expression] or expression)),
        "ndsparse": lambda: make("ndsparse", expression),
    }
    return Row(group, expression, makers, warm_ups=warm_ups)


def rows(options):
    scale, seed = options.scale, options.seed

    def names_of(build):
        built = functools.cache(build)
        return functools.cache(lambda column: [names_for(column, *each) for each in built()])

    matrices = lambda: (workloads.powerlaw(scale, seed), workloads.uniform(scale, seed))
    large = names_of(lambda: [operands(*matrices(), seed)])
    small = names_of(lambda: [small_operands(200, seed)])
    sizes = range(201, 201 + SHAPES * options.rounds)
    first = names_of(lambda: [small_operands(size, seed) for size in sizes])
    return [
        *(row("small", expression, small, WARM_UPS) for expression in ON_SMALL),
        *(row("first", expression, first, 0) for expression in ON_FIRST),
        *(row("large", expression, large, WARM_UPS) for expression in EXPRESSIONS),
    ]


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    harness.run(rows(options), options)
