"""Expressions written for pydata `sparse`, run by it and by `ndsparse.pydata`, in float64.

Groups of rows:
  large   arrays of about a million entries
  small   arrays of about a thousand entries, which show the cost of a call itself

example: pydata_programs.py --only large
"""

import functools

import harness
import numpy as np
import sparse
from harness import Row

import ndsparse.pydata

# x and y have three axes, A and B are COO matrices, and G is A as a GCXS.
EXPRESSIONS = [
    "sparse.COO(coords, values, x.shape)",
    "x + y",
    "x * y",
    "x * 2",
    "x > 0.5",
    "np.log1p(x)",
    "x * v",
    "x * column",
    "np.where(x > 0.5, x, y)",
    "x.sum(axis=0)",
    "x.max(axis=2)",
    "x.mean(axis=(0, 1))",
    "x.transpose((2, 0, 1))",
    "x.reshape((-1, len(v)))",
    "x[5, 6, 7]",
    "x[10:50, :, 5:]",
    "x[rows]",
    "sparse.concatenate([x, y], axis=1)",
    "sparse.tensordot(x, F, axes=1)",
    "sparse.einsum('ijk,k->ij', x, v)",
    "A @ B",
    "A @ X",
    "G @ X",
    "G + G",
]
# Enough calls for ndsparse to compile a shape that keeps coming back.
WARM_UPS = {"large": 4, "small": 30}


@functools.cache
def names(module, count, seed):
    """What an expression can use, with the operands in the classes of `module`."""
    rng, side, order = (
        np.random.default_rng(seed),
        max(64, round((100 * count) ** (1 / 3))),
        count // 5,
    )

    def draw(shape, count):
        coords, values = (
            rng.integers(np.array(shape)[:, None], size=(len(shape), count)),
            rng.random(count),
        )
        return coords, values, module.COO(coords, values, shape)

    coords, values, x = draw((side,) * 3, count)
    shapes = {"y": x.shape, "A": (order, order), "B": (order, order)}
    arrays = {name: draw(shape, count)[2] for name, shape in shapes.items()}
    return arrays | {
        "sparse": module,
        "np": np,
        "x": x,
        "coords": coords,
        "values": values,
        "G": arrays["A"].asformat("gcxs"),
        "column": draw((side, side, 1), side * side // 2)[2],
        "v": rng.random(side),
        "F": rng.random((side, 8)),
        "X": rng.random((order, 8)),
        "rows": rng.permutation(side)[: side // 4],
    }


def row(group, expression, count, seed):
    def make(module):
        code, given = compile(expression, expression, "eval"), names(module, count, seed)

        def call():
            result = eval(code, given)
            # Reading the values waits for them, and carries out a lazy transpose.
            return result, np.shape(result.data)

        return call

    def judged(results):
        return results[0].asformat("coo") if hasattr(results[0], "nnz") else results[0]

    makers = {"pydata": lambda: make(sparse), "ndsparse": lambda: make(ndsparse.pydata)}
    return Row(group, expression, makers, judged=judged, warm_ups=WARM_UPS[group])


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    counts = {"large": int(10**6 * options.scale), "small": 1000}
    rows = [row(group, x, n, options.seed) for group, n in counts.items() for x in EXPRESSIONS]
    harness.run(rows, options)
