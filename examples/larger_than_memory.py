"""Statistics and a principal axis of a matrix that is larger than its workers' memory.

Dask holds the matrix as sparse chunks of rows, and its workers move those that do not fit to disk.
The defaults are tiny, so the workers are threads and only their chunks count against the limit.
This gives each of two processes 1 GB in all, for a matrix of 3 GB:

    python larger_than_memory.py --processes --limit 1000 --chunks 120 --entries 2000000
"""

import argparse
import tempfile

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster, futures_of, wait

import ndsparse

ROWS, COLUMNS = 100_000, 5_000


def make_chunk(number, entries):
    """Random counts, most of them in the first columns."""
    rng = np.random.default_rng(number)
    rows, columns = rng.integers(0, ROWS, entries), (COLUMNS * rng.random(entries) ** 2).astype(int)
    return ndsparse.from_coords((rows, columns), np.ones(entries, "float32"), (ROWS, COLUMNS))


def lazy_matrix(chunks, entries):
    meta = ndsparse.zeros((0, 0), "float32")
    tasks = [dask.delayed(make_chunk)(number, entries) for number in range(chunks)]
    return da.concatenate([da.from_delayed(task, (ROWS, COLUMNS), meta=meta) for task in tasks])


def principal_axis(matrix, steps):
    axis = np.ones(COLUMNS, "float32")
    for _ in range(steps):
        axis = ((matrix @ axis) @ matrix).compute()
        axis = axis / np.linalg.norm(axis)
    return axis


def analyse(client, options):
    matrix = lazy_matrix(options.chunks, options.entries).persist()
    wait(matrix)
    held = sum(client.nbytes([x.key for x in futures_of(matrix)], summary=False).values())
    on_disk = client.run(lambda dask_worker: dask_worker.data.spilled_total.memory)
    print(
        f"a matrix of shape {matrix.shape} takes {held / 1e6:.1f} MB; the workers may hold "
        f"{2 * options.limit:g} MB, and have moved {sum(on_disk.values()) / 1e6:.1f} MB to disk"
    )
    total, spread = dask.compute(matrix.sum(), matrix.std(axis=0))
    print(f"total {total:.0f}; deviation of the first column {spread[0]:.3f}")
    print(f"its weight in the principal axis {principal_axis(matrix, options.steps)[0]:.3f}")


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--chunks", type=int, default=8)
    cli.add_argument("--entries", type=int, default=30_000, help="in each chunk")
    cli.add_argument("--limit", type=float, default=1, help="of each worker, in MB")
    cli.add_argument("--steps", type=int, default=2, help="of the power iteration")
    cli.add_argument("--processes", action="store_true", help="give each worker a process")
    options = cli.parse_args()
    # Threads cannot tell their own memory from that of the whole process.
    unwatched = () if options.processes else ("spill", "pause", "terminate")
    with (
        tempfile.TemporaryDirectory() as scratch,
        dask.config.set({f"distributed.worker.memory.{name}": False for name in unwatched}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=options.processes,
            memory_limit=int(options.limit * 1e6),
            local_directory=scratch,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        analyse(client, options)


if __name__ == "__main__":
    main()
