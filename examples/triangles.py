"""Count the triangles of a graph with a masked sparse product, and check them against SciPy.

With each edge kept once, as L, the product L @ L counts the paths of two edges. Those that an edge
closes are triangles, so the product is needed only on the pattern of L and is never formed whole.

    python examples/triangles.py
    python examples/triangles.py --data Email-Enron.txt.gz
"""

import argparse
import gzip
import time
from pathlib import Path

import jax
import numpy as np
import scipy.sparse

import ndsparse


def read_edges(path):
    """An edge list with two node numbers on a line, as SNAP publishes them."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        fields = (line.split() for line in lines if not line.startswith("#"))
        return np.array([pair for pair in fields if len(pair) == 2], np.int32)


def random_edges(nodes, seed):
    """Eight edges a node, between ends whose popularity follows a power law."""
    popularity = np.arange(1, nodes + 1) ** -0.7
    rng = np.random.default_rng(seed)
    return rng.choice(nodes, (8 * nodes, 2), p=popularity / popularity.sum()).astype(np.int32)


def orient(edges):
    """Each edge once, pointing to its busier end, which keeps every row short."""
    rank = np.argsort(np.argsort(np.bincount(edges.ravel()))).astype(np.int32)
    ends = np.sort(rank[edges], axis=1)
    return np.unique(ends[ends[:, 0] < ends[:, 1]], axis=0), len(rank)


@jax.jit
def count_triangles(graph):
    return ndsparse.sampled_matmul(graph, graph, pattern=graph).sum()


def count_with_scipy(edges):
    """Without the orientation: the symmetric matrix meets each triangle six times."""
    loopless = edges[edges[:, 0] != edges[:, 1]].T
    graph = scipy.sparse.csr_array((np.ones(loopless.shape[1]), loopless), (edges.max() + 1,) * 2)
    graph = ((graph + graph.T) > 0).astype(np.int64)
    return (graph @ graph).multiply(graph).sum() // 6


def main(arguments=None):
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("--data", type=Path, help="an edge list, instead of a random graph")
    cli.add_argument("--nodes", type=int, default=5000, help="of the random graph")
    cli.add_argument("--seed", type=int, default=0)
    options = cli.parse_args(arguments)
    edges = read_edges(options.data) if options.data else random_edges(options.nodes, options.seed)

    oriented, nodes = orient(edges)
    ones = np.ones(len(oriented), np.int32)
    graph = ndsparse.BCOO((ones, oriented), shape=(nodes, nodes)).to_bcsr()
    int(count_triangles(graph))
    start = time.perf_counter()
    triangles = int(count_triangles(graph))
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"{nodes:,} nodes, {graph.nse:,} edges: {triangles:,} triangles in {milliseconds:.1f} ms")

    if triangles != (expected := count_with_scipy(edges)):
        raise SystemExit(f"SciPy counts {expected:,} triangles")
    print("SciPy agrees")


if __name__ == "__main__":
    main()
