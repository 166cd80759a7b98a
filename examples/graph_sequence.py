"""Predict who writes a message next, with a recurrent network over a sequence of graphs.

The sequence is one sparse array `(periods, nodes, nodes)`. `scan` walks along its batch axis, so
the whole sequence compiles once, however the periods differ in their numbers of messages.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from edge_lists import area_under_curve, read_edges
from tqdm import trange

import ndsparse


def synthetic_messages(rng, nodes=400, ticks=40):
    """Half of all messages make their receiver write one in the next tick."""
    parts, receivers = [], np.zeros(0, int)
    for tick in range(ticks):
        prompted = receivers[rng.random(len(receivers)) < 0.5]
        senders = np.concatenate([prompted, rng.integers(0, nodes, rng.integers(10, 50))])
        receivers = rng.integers(0, nodes, len(senders))
        parts.append(np.stack([senders, receivers, np.full_like(senders, tick)], 1))
    return np.concatenate(parts)


def as_sequence(messages, periods):
    """How many messages each node sent to each other one, in periods of equal length."""
    senders, receivers, times = messages.T
    period = ((times - times.min()) / (np.ptp(times) + 1) * periods).astype(int)
    nodes, ones = int(messages[:, :2].max()) + 1, np.ones(len(messages), "f")
    counts = ndsparse.from_coords((period, senders, receivers), ones, (periods, nodes, nodes))
    return ndsparse.asarray(counts, n_batch=1, format="bcsr")


def init_weights(rng, width):
    draw = lambda m, n: rng.normal(0, m**-0.5, (m, n)).astype("f")
    return {"cell": draw(3 * width + 3, 2 * width), "out": draw(width, 1), "bias": np.float32(-2)}


def predict(weights, sequence):
    """`(periods, nodes)`: after each period, the logit of each node writing in the next."""

    def advance(h, graph):
        ones = jnp.ones((len(h), 1))
        counts = jnp.log1p(graph @ ones), jnp.log1p(graph.T @ ones)
        heard = [ndsparse.matmul(g, h, reduce="mean") for g in (graph, graph.T)]
        gate, new = jnp.split(jnp.hstack([h, *heard, *counts, ones]) @ weights["cell"], 2, 1)
        h += jax.nn.sigmoid(gate) * (jnp.tanh(new) - h)
        return h, (h @ weights["out"])[:, 0] + weights["bias"]

    start = jnp.zeros((sequence.shape[1], len(weights["out"])))
    return jax.lax.scan(advance, start, sequence)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="lines of `sender receiver time` (default: synthetic)")
    parser.add_argument("--periods", type=int, default=40)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.periods < 3 or min(args.steps, args.width) < 1:
        parser.error("--periods must be at least 3, and --steps and --width positive")
    rng = np.random.default_rng(args.seed)
    try:
        messages = read_edges(args.data, 3) if args.data else synthetic_messages(rng)
    except ValueError as error:
        parser.error(str(error))

    sequence = as_sequence(messages, args.periods)
    sent = np.asarray(sequence @ np.ones(sequence.shape[2], "f"))
    writes, seen = sent[1:] > 0, (args.periods - 1) * 3 // 4
    print(f"{sequence}; the last {len(writes) - seen} periods held out")
    optimiser = optax.adam(2e-2)

    def loss(weights, sequence, writes):
        logits = predict(weights, sequence)[:-1]
        return optax.sigmoid_binary_cross_entropy(logits[:seen], writes[:seen]).mean(), logits

    @jax.jit
    def step(weights, state, *data):
        (value, logits), gradients = jax.value_and_grad(loss, has_aux=True)(weights, *data)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value, logits

    weights, labels = jax.device_put((init_weights(rng, args.width), writes))
    state = jax.jit(optimiser.init)(weights)
    for _ in (progress := trange(args.steps, unit="step")):
        weights, state, value, logits = step(weights, state, sequence, labels)
        progress.set_postfix_str(f"loss {float(value):.3f}", refresh=False)
    for name, scores in (("messages sent last period", sent[:-1]), ("network", logits)):
        scores, truth = np.asarray(scores)[seen:], writes[seen:]
        print(f"{name:25}  held-out AUC {area_under_curve(scores[truth], scores[~truth]):.3f}")


if __name__ == "__main__":
    main()
