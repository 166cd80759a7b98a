"""Predict the missing links of a large graph with GraphSAGE, sampling neighbours on the device.

Each node draws a fixed number of neighbours. So a step has one shape and compiles once, and its
cost depends neither on the size of the graph nor on its hubs.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from edge_lists import area_under_curve, read_edges
from tqdm import trange

import ndsparse


def synthetic_edges(rng, nodes=50_000, community=50, count=300_000):
    """Nine edges in ten stay within a community."""
    first = rng.integers(0, nodes, count)
    near = first - first % community + rng.integers(0, community, count)
    second = np.where(rng.random(count) < 0.9, near, rng.integers(0, nodes, count))
    return np.stack([first, second], 1)


@jax.jit
def smoothed(graph, x):
    """Node features where there are none: noise averaged over neighbours, and the degree."""
    for _ in range(4):
        x = ndsparse.matmul(graph, x, reduce="mean")
    x /= jnp.linalg.norm(x, axis=1, keepdims=True) + 1e-9
    return jnp.hstack([x, jnp.log1p(jnp.diff(graph.indptr))[:, None] / 4])


def draw_neighbours(key, graph, nodes, fanout):
    """`(len(nodes), fanout)`, with repeats. A node without any gets an index out of range."""
    first, end = graph.indptr[nodes, None], graph.indptr[nodes + 1, None]
    drawn = jax.random.randint(key, (len(nodes), fanout), first, end)
    return jnp.where(first < end, graph.indices[drawn], graph.shape[1])


def mean_of(h, chosen):
    """The mean of the distinct rows of `h` that each row of `chosen` names, and zero if none."""
    cells = jnp.repeat(jnp.arange(len(chosen)), chosen.shape[1]), chosen.ravel()
    shape, exists = (len(chosen), len(h)), cells[1] < len(h)
    block = ndsparse.from_coords(cells, 1.0, shape, mask=exists, reduce="max")
    return ndsparse.matmul(block, h, reduce="mean")


def embed(weights, key, graph, x, nodes, fanout):
    """Two layers. The first runs on `nodes` and on their neighbours, which the second reads."""
    near_key, far_key = jax.random.split(key)
    near = draw_neighbours(near_key, graph, nodes, fanout)
    frontier = jnp.concatenate([nodes, near.ravel()])
    far = draw_neighbours(far_key, graph, frontier, fanout)
    h = jax.nn.relu(jnp.hstack([x[frontier], mean_of(x, far)]) @ weights[0])
    places = jnp.arange(len(nodes), len(frontier)).reshape(near.shape)
    places = jnp.where(near < graph.shape[1], places, len(frontier))
    return jnp.hstack([h[: len(nodes)], mean_of(h, places)]) @ weights[1]


def score(weights, key, graph, x, edges, fanout):
    """Scores of the `edges`, and of as many pairs whose second node is random."""
    key, other_key = jax.random.split(key)
    others = jax.random.randint(other_key, (len(edges),), 0, graph.shape[0])
    nodes = jnp.concatenate([edges[:, 0], edges[:, 1], others])
    first, second, other = jnp.split(embed(weights, key, graph, x, nodes, fanout), 3)
    return (first * second).sum(1), (first * other).sum(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a file with an edge on each line (default: synthetic)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=256, help="in edges")
    parser.add_argument("--fanout", type=int, default=8)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.fanout, args.width) < 1:
        parser.error("--steps, --batch-size, --fanout and --width must be positive")
    rng = np.random.default_rng(args.seed)
    try:
        edges = read_edges(args.data, 2) if args.data else synthetic_edges(rng)
    except ValueError as error:
        parser.error(str(error))

    # An edge and its reverse are one link, so that no held-out link is in the graph.
    count = int(edges.max()) + 1
    links = np.unique(edges.min(1) * count + edges.max(1))
    edges = np.stack(np.divmod(rng.permutation(links), count), 1).astype(np.int32)
    if len(edges) < 10:
        parser.error("it takes ten links to hold one out")
    held_out, seen = np.split(edges, [len(edges) // 10])
    both_ways = np.concatenate([seen, seen[:, ::-1]])
    ones = np.ones(len(both_ways), "f")
    graph = ndsparse.BCOO((ones, both_ways), shape=(count, count)).to_bcsr()
    x = smoothed(graph, rng.standard_normal((count, args.width), "f"))
    print(f"{graph}; {len(held_out)} links held out")
    optimiser = optax.adam(1e-2)

    def loss(weights, *batch):
        real, fake = score(weights, *batch, args.fanout)
        return jax.nn.softplus(fake - real).mean(), (real, fake)

    @jax.jit
    def step(weights, state, number, *batch):
        key = jax.random.fold_in(jax.random.key(args.seed), number)
        (value, scores), gradients = jax.value_and_grad(loss, has_aux=True)(weights, key, *batch)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value, scores

    draw = lambda m: rng.normal(0, m**-0.5, (m, args.width)).astype("f")
    weights = jax.device_put([draw(2 * x.shape[1]), draw(2 * args.width)])
    state = jax.jit(optimiser.init)(weights)
    some = lambda edges: rng.choice(edges, args.batch_size)
    for number in (progress := trange(args.steps, unit="step")):
        weights, state, value, _ = step(weights, state, number, graph, x, some(seen))
        progress.set_postfix_str(f"loss {float(value):.3f}", refresh=False)
    # The same program scores the held-out links; its updates go unused.
    scores = [step(weights, state, number, graph, x, some(held_out))[3] for number in range(20)]
    print(f"held-out AUC {area_under_curve(*np.concatenate(scores, 1)):.3f}")


if __name__ == "__main__":
    main()
