"""Classify the nodes of a citation graph with two layers of graph attention."""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ndsparse

HEADS, DEPTH, DROPOUT = 8, 8, 0.6


def load_cora(folder):
    """Citations `(2, n)`, occurrences of words as (paper, word) `(2, n)`, and labels."""
    table = lambda name: np.loadtxt(Path(folder, name), int, delimiter=",", skiprows=1)
    papers = json.loads(Path(folder, "cora_features.json").read_text(encoding="utf-8"))
    words = [(int(paper), word) for paper, own in papers.items() for word in own]
    nodes, labels = table("cora_target.csv").T
    return table("cora_edges.csv").T, np.array(words).T, labels[np.argsort(nodes)]


def synthetic_papers(seed, count=600, topics=4, vocabulary=25):
    """Papers that mostly cite their own topic, and sometimes use its words."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, topics, count)
    citing, cited = rng.integers(0, count, (2, 10 * count))
    cites = rng.random(len(citing)) < np.where(labels[citing] == labels[cited], 0.9, 0.05)
    paper = np.repeat(np.arange(count), 10)
    topic = np.where(
        rng.random(len(paper)) < 0.3, labels[paper], rng.integers(0, topics, len(paper))
    )
    word = topic * vocabulary + rng.integers(0, vocabulary, len(paper))
    return np.stack([citing, cited])[:, cites], np.stack([paper, word]), labels


def as_sparse(citations, words, count):
    """The undirected graph with self loops, and each paper's share of every word."""
    ends = np.concatenate([citations, citations[::-1], [np.arange(count)] * 2], 1)
    graph = ndsparse.from_coords(tuple(ends), 1.0, (count, count), format="bcsr").compact()
    shares = 1 / np.bincount(words[0])[words[0]]
    shape = (count, int(words[1].max()) + 1)
    return graph, ndsparse.from_coords(tuple(words), shares, shape, format="bcsr")


def dropout(key, x):
    if key is None:
        return x
    if isinstance(x, ndsparse.SparseArray):
        return x.map_values(functools.partial(dropout, key))
    return x * jax.random.bernoulli(key, 1 - DROPOUT, x.shape) / (1 - DROPOUT)


def additive_layer(weights, graph, h, key):
    """The layer of Velickovic et al. (2018), from its parts. Heads are a batch axis."""
    h = h.swapaxes(0, 1)
    own, theirs = jnp.einsum("hnd,shd->shn", h, weights)
    ones = jnp.ones_like(own)
    # own[i] + theirs[j] is a product of rank two, needed only on the edges.
    left, right = jnp.stack([own, ones], -1), jnp.stack([ones, theirs], -2)
    scores = ndsparse.sampled_matmul(left, right, pattern=graph).map_values(jax.nn.leaky_relu)
    return (dropout(key, ndsparse.softmax(scores)) @ h).swapaxes(0, 1)


def dot_product_layer(weights, graph, h, key):
    """Transformer attention in one call, which never stores a score."""
    return ndsparse.attention(h * weights[0], h * weights[1], dropout(key, h), graph)


LAYERS = {"additive": additive_layer, "dot": dot_product_layer}


def initial_parameters(rng, words, classes):
    def glorot(*shape):
        return rng.normal(0, np.sqrt(2 / sum(shape[-2:])), shape).astype(np.float32)

    return [
        (glorot(words, HEADS * DEPTH), glorot(2, HEADS, DEPTH)),
        (glorot(HEADS * DEPTH, classes), glorot(2, 1, classes)),
    ]


def predict(parameters, layer, graph, x, key=None):
    keys = iter([None] * 4 if key is None else jax.random.split(key, 4))
    for projection, weights in parameters:
        h = (dropout(next(keys), x) @ projection).reshape(-1, *weights.shape[1:])
        logits = layer(weights, graph, h, next(keys)).reshape(len(h), -1)
        x = jax.nn.elu(logits)
    return logits


def train(layer, graph, features, labels, epochs, seed):
    """The test accuracy at the epoch of the lowest validation loss."""
    count, classes = len(labels), labels.max() + 1
    # On Cora these are the usual 140, 500 and 1,000 papers.
    training = slice(20 * classes)
    validation = slice(training.stop, training.stop + min(500, count // 4))
    test = slice(count - min(1000, count // 2), count)
    optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(5e-3))

    def loss(logits, part):
        return optax.softmax_cross_entropy_with_integer_labels(logits[part], labels[part]).mean()

    @jax.jit
    def step(parameters, state, graph, features, epoch):
        key = jax.random.fold_in(jax.random.key(seed), epoch)
        objective = lambda p: loss(predict(p, layer, graph, features, key), training)
        updates, state = optimizer.update(jax.grad(objective)(parameters), state, parameters)
        parameters = optax.apply_updates(parameters, updates)
        logits = predict(parameters, layer, graph, features)
        accuracy = (logits[test].argmax(-1) == labels[test]).mean()
        return parameters, state, (loss(logits, validation), accuracy)

    parameters = initial_parameters(np.random.default_rng(seed), features.shape[1], classes)
    state, history = optimizer.init(parameters), []
    for epoch in range(1, epochs + 1):
        parameters, state, scores = step(parameters, state, graph, features, epoch)
        history.append(tuple(map(float, scores)))
        if epoch % 50 == 0:
            print(f"epoch {epoch}: validation loss {history[-1][0]:.3f}")
    return min(history)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", help="a folder with Cora's three files (default: synthetic papers)"
    )
    parser.add_argument("--layer", choices=LAYERS, default="additive")
    parser.add_argument("--epochs", type=int, help="default: 400 on Cora, otherwise 100")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        citations, words, labels = (
            load_cora(args.data) if args.data else synthetic_papers(args.seed)
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))

    graph, features = as_sparse(citations, words, len(labels))
    print(f"graph {graph}\nfeatures {features}")
    epochs = args.epochs or (400 if args.data else 100)
    accuracy = train(LAYERS[args.layer], graph, features, labels, epochs, args.seed)
    print(f"test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
