"""Sparse times sparse: ndsparse beside SciPy, MKL, and cuSPARSE through CuPy and torch.

Rows, each for A @ A at an eighth of the scale, or A @ A.T for a file that is not square:
  spgemm    everything, the symbolic phase included
  planned   with a ProductPlan, against the same peers. The column ndsparse_jit passes the plan
            and both arrays to a jitted function, which checks their patterns on every call.

With --survey, the rows are products of many shapes of pattern, at a fixed size that suits a GPU.

example: spgemm.py --only planned --need 3
"""

import functools
import operator

import harness
import numpy as np
import peers
import scipy.sparse as sp
import workloads
from peers import GPU, Jitted, bound, cupy, mkl, torch

import ndsparse


def random_rows(rows, columns, length, seed=0):
    rng = np.random.default_rng(seed)
    cells = np.repeat(np.arange(rows), length), rng.integers(0, columns, rows * length)
    return workloads.with_random_values(*cells, (rows, columns), rng)


def band(size, reach):
    m = sp.diags_array(
        [1.0] * (2 * reach + 1), offsets=range(-reach, reach + 1), shape=(size, size)
    ).tocoo()
    return workloads.with_random_values(m.row, m.col, m.shape, np.random.default_rng(0))


def one_hub(size=200_000):
    rows = random_rows(1, size, size // 2), random_rows(size - 1, size, 4, seed=1)
    return sp.vstack(rows, "csr"), random_rows(size, size, 4, seed=2)


# A single matrix is squared.
SURVEY = {
    "tiny": lambda: workloads.uniform(1 / 1024, degree=4),
    "degree_2": lambda: workloads.uniform(16, degree=2),
    "degree_3": lambda: workloads.uniform(8, degree=3),
    "degree_7": lambda: workloads.uniform(4, degree=7),
    "degree_32": lambda: workloads.uniform(1, degree=32),
    "small_powerlaw": lambda: workloads.powerlaw(1 / 16),
    "powerlaw": lambda: workloads.powerlaw(1 / 2),
    "large_stencil": lambda: workloads.stencil(16),
    "band_3": lambda: band(2_000_000, 1),
    "band_33": lambda: band(100_000, 16),
    "long_left": lambda: (random_rows(16, 200_000, 50_000), random_rows(200_000, 200_000, 8, 1)),
    "long_right": lambda: (random_rows(2000, 64, 4), random_rows(64, 10**6, 4000, 1)),
    "wide": lambda: (random_rows(20_000, 10**5, 32), random_rows(10**5, 2 * 10**7, 32, 1)),
    "one_hub": one_hub,
}


def rows(name, load):
    def product(function, convert):
        return lambda: bound(function, *map(convert, load(name)))

    def with_plan(call, function):
        a, b = map(ours, load(name))
        return call(function, ndsparse.ProductPlan(a, b), a, b)

    ours = functools.partial(peers.bcsr, ndsparse)
    rivals = {
        "scipy": not GPU and product(operator.matmul, lambda m: m),
        "mkl": mkl and product(mkl.dot_product_mkl, lambda m: m),
        "cupy": cupy and product(operator.matmul, peers.cupy_csr),
        "torch": torch and product(operator.matmul, peers.torch_csr),
    }
    whole = {
        "ndsparse": product(operator.matmul, ours),
        "ndsparse_bcoo": product(operator.matmul, functools.partial(peers.bcoo, ndsparse)),
    }
    planned = {
        "ndsparse": lambda: with_plan(bound, lambda plan, a, b: plan(a, b)),
        "ndsparse_jit": lambda: with_plan(Jitted, lambda plan, a, b: plan(a, b)),
    }
    return [
        harness.Row("spgemm", name, rivals | whole),
        harness.Row("planned", name, rivals | planned),
    ]


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--matrix", nargs="+", help="files or folders, instead of generated patterns")
    cli.add_argument("--survey", action="store_true", help="time many shapes of pattern")
    options = cli.parse_args()
    files = workloads.matrix_files(options.matrix or [])

    @functools.lru_cache(maxsize=1)
    def load(name):
        if name in files:
            m = workloads.from_file(files[name], options.seed)
            return m, m if m.shape[0] == m.shape[1] else m.T.tocsr()
        if not options.survey:
            return (workloads.SYNTHETIC[name](options.scale / 8, options.seed),) * 2
        made = SURVEY[name]()
        return made if isinstance(made, tuple) else (made, made)

    names = [*(SURVEY if options.survey else ()), *files] or ("uniform", "stencil")
    harness.run([row for name in names for row in rows(name, load)], options)


if __name__ == "__main__":
    main()
