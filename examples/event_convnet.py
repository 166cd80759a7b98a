"""Classify event-camera recordings with a sparse convolutional network over time and space."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from nmnist import CLASSES, DURATION_US, SIDE, load_events, synthetic_events

import ndsparse

FRAMES, WINDOW, CHANNELS = 6, (3, 3, 3), (2, 16, 16, 32)
# Each pooling covers (batch, time, y, x, channel). The second leaves a grid of 1 x 5 x 5.
FIRST_POOL, SECOND_POOL, CELLS = (1, 2, 2, 2, 1), (1, 3, 4, 4, 1), 25
BATCH, MOST_SHIFT = 20, 2


def bin_events(events, mask, shifts, nse=None):
    """Sites (batch, time, y, x), with a channel for each polarity; `shifts` moves each clip."""
    frame = jnp.minimum(events[..., 0] * FRAMES // DURATION_US, FRAMES - 1)
    y, x = jnp.moveaxis(events[..., 1:3] + shifts[:, None], -1, 0)
    mask &= (jnp.minimum(y, x) >= 0) & (jnp.maximum(y, x) < SIDE)
    shape, polarity = (len(events), FRAMES, SIDE, SIDE, 2), jax.nn.one_hot(events[..., 3], 2)
    return ndsparse.from_coords((frame, y, x), polarity, shape, mask=mask, nse=nse)


def initial_parameters(rng):
    def he(*shape):
        return rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype(np.float32)

    kernels = [he(*WINDOW, *sizes) for sizes in itertools.pairwise(CHANNELS)]
    return kernels, np.zeros((CELLS * CHANNELS[-1], CLASSES), np.float32)


def predict(parameters, clips):
    (first, *others), classifier = parameters
    x = ndsparse.conv(clips.map_values(jnp.log1p), first, submanifold=True)
    x = ndsparse.pool(x.map_values(jax.nn.relu), FIRST_POOL)
    # Submanifold layers keep the sites, so one search for neighbours serves them all.
    plan = ndsparse.ConvPlan(x, WINDOW, submanifold=True)
    for kernel in others:
        x = plan(x, kernel).map_values(jax.nn.relu)
    x = ndsparse.pool(x, SECOND_POOL, padding="SAME")
    return x.todense().reshape(len(x), -1) @ classifier


def train(events, mask, labels, epochs, seed):
    """Train on four fifths of the clips, and return the accuracy on the rest."""
    rng, held_out = np.random.default_rng(seed), len(labels) // 5
    training = np.arange(len(labels) - held_out)
    still = np.zeros((len(labels), 2), np.int32)
    # Shifting a clip never adds sites, so this capacity serves every step.
    nse = int(jax.jit(lambda *args: bin_events(*args).count_stored().max())(events, mask, still))
    steps = max(len(training) // BATCH, 1)
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, epochs * steps))

    @jax.jit
    def step(parameters, state, events, mask, shifts, labels):
        def objective(parameters):
            logits = predict(parameters, bin_events(events, mask, shifts, nse))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, gradient = jax.value_and_grad(objective)(parameters)
        updates, state = optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    parameters = initial_parameters(rng)
    state = optimizer.init(parameters)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in rng.permutation(training)[: steps * BATCH].reshape(steps, -1):
            shifts = rng.integers(-MOST_SHIFT, MOST_SHIFT + 1, (len(batch), 2), np.int32)
            inputs = events[batch], mask[batch], shifts, labels[batch]
            parameters, state, loss = step(parameters, state, *inputs)
            losses.append(loss)
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    test = slice(len(training), None)
    classify = jax.jit(lambda parameters, *clips: predict(parameters, bin_events(*clips, nse)))
    logits = classify(parameters, events[test], mask[test], still[test])
    return (logits.argmax(-1) == labels[test]).mean(), held_out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of N-MNIST recordings (default: synthetic clips)")
    parser.add_argument("--epochs", type=int, help="default: 25 on N-MNIST, otherwise 4")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        recordings = load_events(args.data) if args.data else synthetic_events(100, args.seed)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(recordings[0]) < 5:
        parser.error(f"{args.data} holds {len(recordings[0])} recordings: at least 5 are needed")

    accuracy, count = train(*recordings, args.epochs or (25 if args.data else 4), args.seed)
    print(f"test accuracy {accuracy:.3f} on {count} clips")


if __name__ == "__main__":
    main()
