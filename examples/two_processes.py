"""One graph in two processes, neither of which holds all of it: solve on it, then train a GCN.

The graph is a square grid. Each process makes only its own rows of the adjacency matrix.

    python examples/two_processes.py                                 starts both on the local CPU
    python examples/two_processes.py --address HOST:PORT --rank 0    and rank 1 on another one
"""

import argparse
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import ndsparse as nd

PROCESSES, FEATURES, HIDDEN = 2, 8, 16


def grid_rows(side, start, stop):
    """These rows of the adjacency matrix, with a loop at each node."""
    nodes = np.arange(start, stop)
    steps = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0]])
    neighbours = np.stack(np.divmod(nodes, side), -1)[:, None] + steps
    rows, directions = np.nonzero(((neighbours >= 0) & (neighbours < side)).all(-1))
    columns = neighbours[rows, directions] @ [side, 1]
    ones = np.ones(len(rows), np.float32)
    return scipy.sparse.csr_array((ones, (rows, columns)), (len(nodes), side**2))


def labels_of(side, start, stop):
    """Stripes of +1 and -1."""
    return np.where(np.arange(start, stop) // side // 8 % 2, 1, -1).astype(np.float32)


def features_of(side, start, stop):
    """The label under so much noise that a node must ask its neighbours."""
    noise = np.random.default_rng(start).normal(size=(stop - start, FEATURES))
    return (0.2 * labels_of(side, start, stop)[:, None] + noise).astype(np.float32)


@jax.jit
def diffuse(adjacency, source):
    """The relative residual of `(I + L) x = source` after CG, for the graph's Laplacian `L`."""
    diagonal = 1 + adjacency.sum(1)
    operator = lambda x: diagonal * x - adjacency @ x
    x, _ = jax.scipy.sparse.linalg.cg(operator, source, tol=1e-6)
    return jnp.linalg.norm(operator(x) - source) / jnp.linalg.norm(source)


@jax.jit
def normalised(adjacency):
    scale = adjacency.sum(1) ** -0.5
    return scale[:, None] * adjacency * scale


@jax.jit
def train_step(weights, graph, features, labels):
    def loss(weights):
        scores = graph @ (jax.nn.relu((graph @ features) @ weights[0]) @ weights[1])
        # Rows of padding have the label 0, and are left out of the means.
        mean = lambda x: x.mean(where=labels != 0)
        return mean(jax.nn.softplus(-scores * labels)), mean(scores * labels > 0)

    gradient, accuracy = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradient), accuracy


def work(address, rank, side):
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("nodes",))
    report = print if rank == 0 else lambda *_: None

    n = side**2
    start, stop = n * rank // PROCESSES, n * (rank + 1) // PROCESSES
    layout = {"mesh": mesh, "axis_name": "nodes", "pad": True}
    adjacency = nd.distribute(grid_rows(side, start, stop), first_row=start, **layout)
    labels = nd.shard_rows(lambda *rows: labels_of(side, *rows), length=n, **layout)
    features = nd.shard_rows(lambda *rows: features_of(side, *rows), length=n, **layout)
    report(f"{adjacency}: each device receives {adjacency.rows_received} rows in a product")
    report(f"CG: relative residual {float(diffuse(adjacency, labels)):.1e}")

    rng, graph = np.random.default_rng(0), normalised(adjacency)
    weights = [0.3 * rng.standard_normal(s, np.float32) for s in ((FEATURES, HIDDEN), HIDDEN)]
    for _ in range(60):
        weights, accuracy = jax.block_until_ready(train_step(weights, graph, features, labels))
    report(f"GCN: training accuracy {float(accuracy):.2f}")


def start_both(side):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--address", address, "--side", str(side), "--rank"]
    # Two processes cannot share a GPU.
    options = {"env": {**os.environ, "JAX_PLATFORMS": "cpu"}, "stdout": subprocess.PIPE}
    workers = [
        subprocess.Popen([*command, str(rank)], text=True, **options) for rank in range(PROCESSES)
    ]
    for worker in workers:
        print(worker.communicate()[0], end="")
    if any(codes := [worker.returncode for worker in workers]):
        raise SystemExit(f"the processes ended with {codes}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=128, help="of the grid")
    parser.add_argument("--address", help="where the process of rank 0 listens")
    parser.add_argument("--rank", type=int, default=0)
    args = parser.parse_args()
    if args.address:
        work(args.address, args.rank, args.side)
    else:
        start_both(args.side)


if __name__ == "__main__":
    main()
