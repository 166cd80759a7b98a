"""Array operations: ndsparse beside pydata sparse, torch, jax.experimental.sparse and SciPy.

Rows:
  ... events   a batch of event clips (batch, time, y, x) as BCOO: add, multiply, sum_time,
               transpose (y with x) and crop
  ... matrix   one BCSR matrix, on the CPU: construct (from unsorted triplets), add, transpose and
               take_rows (512 of them)

Every library is timed up to a sorted result without duplicates.

example: structure.py --only events --skip jax_bcoo
"""

import functools
import operator

import harness
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse as sp
import workloads
from jax.experimental import sparse as jax_sparse
from peers import GPU, Jitted, bound, torch

import ndsparse

# By name: as NumPy writes it, and as torch does.
EVENT_OPERATIONS = {
    "add": (operator.add, lambda a, b: (a + b).coalesce()),
    "multiply": (operator.mul, operator.mul),
    "sum_time": (lambda a, b: a.sum(1), lambda a, b: torch.sparse.sum(a, 1)),
    "transpose": (
        lambda a, b: a.transpose((0, 1, 3, 2)),
        lambda a, b: a.transpose(2, 3).coalesce(),
    ),
    "crop": (
        lambda a, b: a[:, :, 32:96, 32:96],
        lambda a, b: a.narrow_copy(2, 32, 64).narrow_copy(3, 32, 64),
    ),
}
ROWS_TAKEN = 512


class Clips:
    """One batch of event clips in each library's form."""

    def __init__(self, scale, seed):
        self.shape, self.indices, self.values = workloads.events(scale, seed)

    @functools.cached_property
    def coordinates(self):
        batch, count, rank = self.indices.shape
        clip = np.repeat(np.arange(batch, dtype=np.int32), count)
        return np.concatenate([clip[None], self.indices.reshape(-1, rank).T])

    def bcoo(self, library):
        buffers = jnp.asarray(self.values), jnp.asarray(self.indices)
        return library.BCOO(buffers, shape=self.shape, **peers.CANONICAL)

    @functools.cached_property
    def torch(self):
        buffers = peers.tensor(self.coordinates).long(), peers.tensor(self.values.ravel())
        return torch.sparse_coo_tensor(*buffers, self.shape).coalesce()

    @functools.cached_property
    def pydata(self):
        buffers = self.coordinates, self.values.ravel()
        return peers.optional("sparse").COO(*buffers, self.shape, sorted=True, has_duplicates=False)


def then_canonical(operation):
    def function(a, b):
        c = operation(a, b)
        is_canonical = c.indices_sorted and c.unique_indices
        return c if is_canonical else jax_sparse.bcoo_sum_duplicates(c, nse=c.nse)

    return function


def event_row(name, pair):
    numpy_style, torch_style = EVENT_OPERATIONS[name]
    bcoo = lambda library: [clips.bcoo(library) for clips in pair()]
    makers = {
        "pydata": not GPU
        and peers.optional("sparse")
        and (lambda: bound(numpy_style, *(clips.pydata for clips in pair()))),
        "torch": torch and (lambda: bound(torch_style, *(clips.torch for clips in pair()))),
        # Its product takes quadratic time.
        "jax_bcoo": name != "multiply"
        and (lambda: Jitted(then_canonical(numpy_style), *bcoo(jax_sparse))),
        "ndsparse": lambda: Jitted(numpy_style, *bcoo(ndsparse)),
    }
    return harness.Row(name, "events", makers, group="events")


def matrix_rows(scale, seed):
    matrix = functools.cache(lambda which=0: workloads.uniform(scale, seed + which))
    bcsr = lambda which=0: peers.bcsr(ndsparse, matrix(which))

    def triplets():
        m = matrix().tocoo()
        order = np.random.default_rng(seed).permutation(m.nnz)
        return m.data[order], m.row[order], m.col[order]

    def scipy_construct(values, rows, columns):
        return sp.coo_array((values, (rows, columns)), matrix().shape).tocsr()

    def construct(values, rows, columns):
        indices = jnp.stack([rows, columns], -1)
        return ndsparse.BCOO((values, indices), shape=matrix().shape).to_bcsr()

    picked = lambda: np.random.default_rng(seed).integers(
        matrix().shape[0], size=ROWS_TAKEN, dtype=np.int32
    )

    def take_rows(a, rows):
        return ndsparse.take(a, rows, axis=0, nse=capacity())

    capacity = lambda: 2 * ROWS_TAKEN * matrix().nnz // matrix().shape[0]
    makers = {
        "construct": {
            "scipy": lambda: bound(scipy_construct, *triplets()),
            "ndsparse": lambda: Jitted(construct, *triplets()),
        },
        "add": {
            "scipy": lambda: bound(operator.add, matrix(), matrix(1)),
            "ndsparse": lambda: Jitted(operator.add, bcsr(), bcsr(1)),
            "ndsparse_eager": lambda: bound(operator.add, bcsr(), bcsr(1)),
        },
        "transpose": {
            "scipy": lambda: bound(lambda m: m.T.tocsr(), matrix()),
            "ndsparse": lambda: Jitted(lambda a: a.T, bcsr()),
        },
        "take_rows": {
            "scipy": lambda: bound(operator.getitem, matrix(), picked()),
            "ndsparse": lambda: Jitted(take_rows, bcsr(), picked()),
            "ndsparse_eager": lambda: bound(operator.getitem, bcsr(), jnp.asarray(picked())),
        },
    }
    return [harness.Row(name, "matrix", makers[name], group="matrix") for name in makers]


def main():
    options = harness.parser(__doc__).parse_args()
    pair = functools.cache(lambda: [Clips(options.scale, options.seed + i) for i in (0, 1)])
    rows = [event_row(name, pair) for name in EVENT_OPERATIONS]
    harness.run(rows if GPU else [*rows, *matrix_rows(options.scale, options.seed)], options)


if __name__ == "__main__":
    main()
