"""Sparse times sparse: ndsparse beside SciPy, MKL, and cuSPARSE through CuPy and torch.

Rows, each for A @ A at an eighth of the scale:
  spgemm    everything, the symbolic phase included
  planned   with a ProductPlan, against the same peers. The column ndsparse_jit passes the plan
            and both arrays to a jitted function, which checks their patterns on every call.

example: spgemm.py --only planned --need 3
"""

import functools
import operator

import harness
import numpy as np
import peers
import workloads
from peers import GPU, Jitted, bound, cupy, mkl, torch

import ndsparse


def rows(name, load):
    def square(function, convert):
        return lambda: bound(function, convert(load(name)), convert(load(name)))

    def with_plan(call, function):
        a, b = ours(load(name)), ours(load(name))
        return call(function, ndsparse.ProductPlan(a, b), a, b)

    def expected():
        ones = np.ones(load(name).shape[0])
        return ones @ (load(name) @ (load(name) @ ones))

    ours = functools.partial(peers.bcsr, ndsparse)
    rivals = {
        "scipy": not GPU and square(operator.matmul, lambda m: m),
        "mkl": mkl and square(mkl.dot_product_mkl, lambda m: m),
        "cupy": cupy and square(operator.matmul, peers.cupy_csr),
        "torch": torch and square(operator.matmul, peers.torch_csr),
    }
    whole = {
        "ndsparse": square(operator.matmul, ours),
        "ndsparse_bcoo": square(operator.matmul, functools.partial(peers.bcoo, ndsparse)),
    }
    planned = {
        "ndsparse": lambda: with_plan(bound, lambda plan, a, b: plan(a, b)),
        "ndsparse_jit": lambda: with_plan(Jitted, lambda plan, a, b: plan(a, b).data),
    }
    return [
        harness.Row("spgemm", name, rivals | whole, expected=expected),
        harness.Row("planned", name, rivals | planned, expected=expected),
    ]


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--matrix", nargs="+", help="files or folders, instead of generated patterns")
    options = cli.parse_args()
    files = workloads.matrix_files(options.matrix or [])

    @functools.lru_cache(maxsize=1)
    def load(name):
        if not files:
            return workloads.SYNTHETIC[name](options.scale / 8, options.seed)
        m = workloads.from_file(files[name], options.seed)
        m.resize((max(m.shape),) * 2)
        return m

    names = files or ("uniform", "stencil")
    harness.run([row for name in names for row in rows(name, load)], options)


if __name__ == "__main__":
    main()
