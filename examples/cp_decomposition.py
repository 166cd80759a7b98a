"""Decompose a three-way tensor into a sum of outer products, by alternating least squares.

Each step is one `einsum` over the stored entries, with no temporary of entries by rank. The tensor
of WN18RR, heads by relations by tails, has 18 billion cells and 86,835 entries.
"""

import argparse
import tarfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse as nd

PRODUCTS = ["ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"]


def read_triples(path):
    """The training facts of a knowledge graph, as coordinates, from its `.tar.gz` archive."""
    with tarfile.open(path) as archive:
        words = np.loadtxt(archive.extractfile("train.txt"), str)
    entities = np.unique(words[:, ::2], return_inverse=True)[1].reshape(-1, 2)
    return entities[:, 0], np.unique(words[:, 1], return_inverse=True)[1], entities[:, 1]


def synthetic_triples(rng, entities=2000, groups=12):
    """Each group of heads stands in one relation to a group of tails."""
    members = lambda: rng.choice(entities, 15, replace=False)
    blocks = [np.meshgrid(members(), [group % 5], members()) for group in range(groups)]
    return tuple(np.concatenate([block[axis].ravel() for block in blocks]) for axis in range(3))


@jax.jit
def sweep(tensor, factors):
    """Solve for each factor in turn. Also gives the share of the squared norm that is explained."""
    factors = list(factors)
    for axis, subscripts in enumerate(PRODUCTS):
        first, second = factors[:axis] + factors[axis + 1 :]
        product = nd.einsum(subscripts, tensor, first, second)
        gram = (first.T @ first) * (second.T @ second)
        factor = product @ jnp.linalg.pinv(gram, hermitian=True)
        explained = 2 * (factor * product).sum() - (factor.T @ factor * gram).sum()
        # The next solve restores the scale.
        factors[axis] = factor / jnp.linalg.norm(factor, axis=0, keepdims=True).clip(1e-12)
    return factors, explained / (tensor * tensor).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="WN18RR.tar.gz; by default, a synthetic tensor")
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--sweeps", type=int, default=30)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    triples = read_triples(args.data) if args.data else synthetic_triples(rng)
    shape = tuple(int(axis.max()) + 1 for axis in triples)
    tensor = nd.from_coords(triples, np.ones(len(triples[0]), "f"), shape)
    print(tensor)

    factors, seconds = [rng.random((size, args.rank), "f") for size in shape], []
    with jax.default_matmul_precision("highest"):
        for number in range(1, args.sweeps + 1):
            start = time.perf_counter()
            factors, explained = jax.block_until_ready(sweep(tensor, factors))
            seconds.append(time.perf_counter() - start)
            if number % 10 == 0 or number == args.sweeps:
                print(f"sweep {number}: explains {explained:.1%} of the squared norm")
    print(f"median sweep: {1e3 * np.median(seconds):.1f} ms")


if __name__ == "__main__":
    main()
