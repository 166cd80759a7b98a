"""Dask arrays with our chunks and with pydata's, on Dask's threads. harness.py explains the output.

Rows:
  rechunk     a matrix from square chunks to columns, and a cube from slabs to other slabs
  tensordot   each of them with a dense and with a sparse array
  regrid      conservative regridding of dense fields to a grid four times as coarse, with weights
              for both axes at once, or for each axis in turn as xarray-regrid has them
  reduce      a sum and a variance along the first axis

Chunks are in memory, and no two have the same number of entries, except in the regular weights. A
call builds the graph and computes it. It is timed after two earlier calls, which compile what
either library needs. --first prints the time and the compilations of our first call too.
"""

import functools
import math
import time

import dask.array as da
import harness
import jax
import numpy as np
import sparse
from harness import Row

import ndsparse as nd

CONVERTERS = {"pydata": lambda x: x, "ndsparse": nd.asarray}


def scattered(shape, entries, rng):
    cells = np.unique(rng.integers(0, math.prod(shape), int(entries)))
    return sparse.COO(np.unravel_index(cells, shape), rng.random(len(cells), "f"), shape)


def in_chunks(x, chunks, convert):
    return da.from_array(convert(x), chunks).persist()


def coarsening(size):
    """Weights that average each four cells of an axis."""
    fine = np.arange(size)
    return sparse.COO((fine, fine // 4), np.full(size, 0.25, "f"), (size, size // 4))


def whole(result):
    return result.compute() if isinstance(result, da.Array) else result


def rows(options):
    rng = np.random.default_rng(options.seed)
    matrix = scattered((8000, 8000), 640_000 * options.scale, rng)
    cube = scattered((200, 200, 200), 400_000 * options.scale, rng)
    along_y, along_x = coarsening(360), coarsening(720)
    both = (along_y.T[:, None, :, None] * along_x.T[None, :, None, :]).asformat("coo")
    dense = lambda shape, chunks: da.from_array(rng.random(shape, "f"), chunks).persist()
    tall, slab = dense((8000, 32), (2000, 32)), dense((200, 200, 8), (100, 100, 8))
    fields = dense((12, 360, 720), (12, 120, 120))

    def row(operation, workload, operands, work):
        def make(convert):
            arrays = [in_chunks(x, chunks, convert) for x, chunks in operands]
            return lambda: work(*arrays)

        makers = {name: functools.partial(make, f) for name, f in CONVERTERS.items()}
        return Row(operation, workload, makers, judged=whole, warm_ups=1)

    def regrid_at_once(convert):
        # The weights are cut within the call, as a regridder does for each data set.
        weights = convert(both)
        cut = lambda: da.from_array(weights, (-1, -1, 120, 120))
        return lambda: da.tensordot(fields, cut(), ((1, 2), (2, 3))).compute()

    m, c = [(matrix, 2000)], [(cube, (50, 100, 100))]
    at_once = {name: functools.partial(regrid_at_once, f) for name, f in CONVERTERS.items()}
    return [
        row("rechunk", "matrix", m, lambda x: x.rechunk((8000, 500)).persist()),
        row("rechunk", "cube", c, lambda x: x.rechunk((200, 25, 200)).persist()),
        row("tensordot", "matrix, dense", m, lambda x: da.tensordot(x, tall, 1).compute()),
        row("tensordot", "cube, dense", c, lambda x: da.tensordot(x, slab, 2).compute()),
        row("tensordot", "matrix, sparse", m, lambda x: x[:2000].dot(x[:, :2000]).persist()),
        row("tensordot", "cube, sparse", c, lambda x: da.tensordot(x, x, [(1, 2)] * 2).compute()),
        Row("regrid", "at once", at_once, warm_ups=1),
        row(
            "regrid",
            "axis by axis",
            [(along_y, 120), (along_x, 120)],
            lambda y, x: da.einsum("tyx,yY,xX->tYX", fields, y, x, optimize=True).compute(),
        ),
        row("reduce", "sum", m, lambda x: x.sum(0).compute()),
        row("reduce", "var", c, lambda x: x.var(0).compute()),
    ]


def print_first_calls(selected):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for row in selected:
        call = row.makers["ndsparse"]()
        events.clear()
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        compiled = sum(name.endswith("backend_compile_duration") for name in events)
        print(f"{row.name}: first call {seconds:.2f} s, {compiled} compilations")


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--first", action="store_true", help="also report our first calls")
    options = cli.parse_args()
    listed = rows(options)
    if options.first:
        print_first_calls(harness.select(listed, options))
    harness.run(listed, options)


if __name__ == "__main__":
    main()
