"""Train a graph convolutional network on a batch of graphs of unequal size, sparse and dense."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tu_graphs import load_graphs, synthetic_graphs

import ndsparse


def make_batch(graphs, features, classes):
    """One sparse array for all graphs, with self loops and symmetric normalisation."""
    adjacency = ndsparse.stack([ndsparse.BCSR.from_scipy_sparse(g) for g in graphs], pad=True)
    nodes = adjacency.shape[-1]
    is_node = np.arange(nodes) < np.array([len(x) for x in features])[:, None]
    adjacency = adjacency + ndsparse.eye(nodes) * is_node[:, None]
    scale = jax.lax.rsqrt(jnp.maximum(adjacency @ jnp.ones(nodes), 1))
    adjacency = (adjacency * scale[:, :, None] * scale[:, None, :]).compact()
    padded = np.stack([np.pad(x, ((0, nodes - len(x)), (0, 0))) for x in features])
    return adjacency, *jax.device_put((padded, is_node, classes))


def init_layers(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    draw = jax.nn.initializers.he_normal()
    return [
        (draw(k, (m, n)), jnp.zeros(n)) for k, m, n in zip(keys, sizes, sizes[1:], strict=False)
    ]


def predict(layers, adjacency, h, is_node):
    """The same code serves a sparse and a dense `adjacency`."""
    for weight, bias in layers[:-1]:
        h = jax.nn.relu(adjacency @ (h @ weight) + bias)
    pooled = h.mean(1, where=is_node[..., None])
    weight, bias = layers[-1]
    return pooled @ weight + bias


def train(layers, training, held_out, steps):
    """Held-out accuracy, and the median seconds of a step."""
    optimiser = optax.adamw(1e-2, weight_decay=1e-2)

    def loss(layers, *batch):
        logits = predict(layers, *batch[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[-1]).mean()

    @jax.jit
    def step(layers, state, batch):
        updates, state = optimiser.update(jax.grad(loss)(layers, *batch), state, layers)
        return optax.apply_updates(layers, updates), state

    state, seconds = optimiser.init(layers), []
    for _ in range(steps):
        start = time.perf_counter()
        layers, state = jax.block_until_ready(step(layers, state, training))
        seconds.append(time.perf_counter() - start)
    guesses = jax.jit(predict)(layers, *held_out[:-1]).argmax(-1)
    return float((guesses == held_out[-1]).mean()), float(np.median(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder in the TU format (default: synthetic graphs)")
    parser.add_argument("--steps", type=int, help="full-batch steps (default: 200, synthetic 40)")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        graphs, features, classes = load_graphs(args.data) if args.data else synthetic_graphs()
    except ValueError as error:
        parser.error(str(error))

    batch = make_batch(graphs, features, classes)
    order = np.random.default_rng(args.seed).permutation(len(graphs))
    parts = [tuple(x[chosen] for x in batch) for chosen in np.split(order, [len(order) * 4 // 5])]
    sizes = [features[0].shape[1], args.width, args.width, args.width, int(classes.max()) + 1]
    layers = init_layers(jax.random.key(args.seed), sizes)
    print(f"{batch[0]} on {jax.devices()[0].device_kind}; {len(parts[1][-1])} graphs held out")
    for name, convert in (("sparse", lambda a: a), ("dense", ndsparse.todense)):
        training, held_out = ((convert(adjacency), *rest) for adjacency, *rest in parts)
        accuracy, seconds = train(
            layers, training, held_out, args.steps or (200 if args.data else 40)
        )
        print(f"{name:6}  held-out accuracy {accuracy:.3f}  step {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
