"""Train a graph convolutional network on shuffled mini-batches of graphs, sparse and dense."""

import argparse
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from tqdm import tqdm
from tu_graphs import load_graphs, synthetic_graphs

import ndsparse


def normalised(graph):
    """With self loops, and each entry divided by the root of both its nodes' degrees."""
    graph = scipy.sparse.coo_array(graph + scipy.sparse.eye_array(graph.shape[0], dtype="f"))
    scale = graph.sum(1) ** -0.5
    graph.data *= scale[graph.row] * scale[graph.col]
    return graph


def cut(ids, size):
    """Batches of one size, each with a mask that is false where the last one falls short."""
    count = -(-len(ids) // size)
    used = np.arange(count * size) < len(ids)
    return list(zip(np.resize(ids, (count, size)), used.reshape(count, size), strict=True))


def shuffled_batches(rng, ids, size, steps):
    batches = []
    while len(batches) < steps:
        batches += cut(rng.permutation(ids), size)
    return batches[:steps]


def init_layers(rng, sizes):
    draw = lambda m, n: rng.normal(0, (2 / m) ** 0.5, (m, n)).astype("f")
    return [(draw(m, n), np.zeros(n, "f")) for m, n in itertools.pairwise(sizes)]


def network(layers, adjacency, h, pool):
    for weight, bias in layers[:-1]:
        h = adjacency @ (h @ weight)
        h = jax.nn.relu(h + jnp.broadcast_to(bias, h.shape))
    weight, bias = layers[-1]
    return pool(h) @ weight + bias[None]


def packed_model(whole, x, capacity):
    """A function from graph numbers to logits, and the data that it reads."""

    def predict(layers, data, ids, used):
        whole, x = data
        batch, h = whole.take(ids, x, where=used, **capacity)
        pool = lambda h: ndsparse.matmul(batch.members, h, reduce="mean")
        return network(layers, batch.matrix, h, pool)

    return predict, (whole, x)


def dense_model(whole, x):
    """The same, with every graph padded to the size of the largest."""

    def predict(layers, data, ids, used):
        adjacency, h, sizes = (array[ids] for array in data)
        is_node = jnp.arange(h.shape[1])[None] < sizes[:, None]
        return network(layers, adjacency, h, lambda h: h.mean(1, where=is_node[..., None]))

    adjacency = whole.to_batched().todense()
    return predict, (adjacency, whole.unpack(x, size=adjacency.shape[1]), whole.sizes)


def train(name, layers, predict, data, classes, batches):
    """The trained layers, and the median seconds of a step. The step compiles once."""
    optimiser = optax.adamw(optax.cosine_decay_schedule(1e-2, len(batches)), weight_decay=1e-2)

    def loss(layers, data, ids, used, wanted):
        logits = predict(layers, data, ids, used)
        return optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean(where=used)

    @jax.jit
    def step(layers, state, *batch):
        value, gradients = jax.value_and_grad(loss)(layers, *batch)
        updates, state = optimiser.update(gradients, state, layers)
        return optax.apply_updates(layers, updates), state, value

    layers = jax.device_put(layers)
    state, seconds = jax.jit(optimiser.init)(layers), []
    for ids, used in (progress := tqdm(batches, name, unit="step")):
        start = time.perf_counter()
        layers, state, value = step(layers, state, data, ids, used, classes[ids])
        progress.set_postfix_str(f"loss {float(value):.3f}", refresh=False)
        seconds.append(time.perf_counter() - start)
    return layers, float(np.median(seconds))


def accuracy(layers, predict, data, classes, batches):
    guess = jax.jit(lambda *args: predict(*args).argmax(-1))
    right = [np.equal(guess(layers, data, ids, used), classes[ids])[used] for ids, used in batches]
    return np.concatenate(right).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder in the TU format (default: synthetic graphs)")
    parser.add_argument("--steps", type=int, help="of the optimiser (default: 1000, synthetic 60)")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    steps = args.steps or (1000 if args.data else 60)
    if min(steps, args.batch_size, args.width) < 1:
        parser.error("--steps, --batch-size and --width must be positive")
    try:
        graphs, features, classes = load_graphs(args.data) if args.data else synthetic_graphs()
    except ValueError as error:
        parser.error(str(error))
    if len(graphs) < 2:
        parser.error("it takes two graphs to hold one out")

    whole = ndsparse.pack(map(normalised, graphs))
    x = whole.pack(features)
    rng = np.random.default_rng(args.seed)
    seen, unseen = np.split(rng.permutation(len(graphs)), [len(graphs) * 4 // 5])
    training = shuffled_batches(rng, seen, args.batch_size, steps)
    held_out = cut(unseen, args.batch_size)
    capacity = whole.capacity([ids[used] for ids, used in training + held_out])
    initial = init_layers(rng, [x.shape[1], *[args.width] * 3, int(classes.max()) + 1])
    print(f"{whole} on {jax.devices()[0].device_kind}")
    print(f"mini-batches of {args.batch_size} fit {capacity}; {len(unseen)} graphs held out")
    models = {"sparse": packed_model(whole, x, capacity), "dense": dense_model(whole, x)}
    for name, model in models.items():
        layers, seconds = train(name, initial, *model, classes, training)
        share = accuracy(layers, *model, classes, held_out)
        print(f"{name:6}  held-out accuracy {share:.3f}  step {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
