"""A recurrent spiking network that learns to classify event-camera recordings."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from nmnist import CLASSES, DURATION_US, SIDE, load_events, synthetic_events

import ndsparse

STEPS, NEURONS, LEAK, BATCH, MOST_SHIFT = 20, 192, 0.8, 20, 2
FRAME = (SIDE, SIDE, 2)


def as_frames(events, mask):
    """Counts of events `(clip, step, y, x, polarity)`, with a pattern for each frame."""
    step = np.minimum(events[..., 0] * STEPS // DURATION_US, STEPS - 1)
    cells = step, *np.moveaxis(events[..., 1:], -1, 0)
    clips = ndsparse.from_coords(cells, 1.0, (len(events), STEPS, *FRAME), mask=mask)
    return clips.update_layout(n_batch=2)


def jittered(key, clip):
    """The frames of one clip, all shifted alike. What leaves the sensor is dropped."""
    down, right = jax.random.randint(key, (2,), -MOST_SHIFT, MOST_SHIFT + 1)
    return ndsparse.map_indices(clip, lambda y, x, polarity: (y + down, x + right, polarity))


@jax.custom_jvp
def spike(potential):
    return (potential > 1).astype(potential.dtype)


@spike.defjvp
def surrogate_slope(primals, tangents):
    (potential,), (change,) = primals, tangents
    return spike(potential), change / (1 + 2 * abs(potential - 1)) ** 2


def initial_weights(rng):
    normal = lambda scale, *shape: rng.normal(0, scale, shape).astype(np.float32)
    return {
        "input": normal(0.03, *FRAME, NEURONS),
        "recurrent": normal(0.02, NEURONS, NEURONS),
        "output": normal(0.1, NEURONS, CLASSES),
    }


def predict(weights, frames):
    """The logits of each clip, and the share of the neurons that fire in a step."""
    # All frames share the input weights, whose gradient is summed inside one kernel.
    currents = ndsparse.einsum("btyxp,yxpn->tbn", ndsparse.log1p(frames), weights["input"])

    def step(state, current):
        potential, spikes = state
        # Unlike `fromdense`, `asarray` gives the silent neurons their gradient too.
        feedback = ndsparse.asarray(spikes, format="bcsr") @ weights["recurrent"]
        potential = LEAK * potential * (1 - jax.lax.stop_gradient(spikes)) + current + feedback
        return (potential, spike(potential)), spike(potential)

    _, spikes = jax.lax.scan(step, (jnp.zeros_like(currents[0]),) * 2, currents)
    return 4 * spikes.mean(0) @ weights["output"], spikes.mean()


@functools.partial(jax.jit, static_argnames="optimizer")
def train_step(weights, state, key, frames, labels, optimizer):
    def objective(weights):
        shifted = jax.vmap(jittered)(jax.random.split(key, len(frames)), frames)
        logits, rate = predict(weights, shifted)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + rate

    loss, gradient = jax.value_and_grad(objective)(weights)
    updates, state = optimizer.update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state, loss


def train(frames, labels, epochs, seed):
    """The weights after training on all the given clips."""
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    steps = max(len(labels) // BATCH, 1)
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, epochs * steps))
    weights = initial_weights(rng)
    state = optimizer.init(weights)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in rng.permutation(len(labels))[: steps * BATCH].reshape(steps, -1):
            key, draw = jax.random.split(key)
            inputs = draw, frames[batch], labels[batch]
            weights, state, loss = train_step(weights, state, *inputs, optimizer)
            losses.append(loss)
        if epoch % 5 == 0 or epoch == epochs:
            print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of N-MNIST recordings (default: synthetic clips)")
    parser.add_argument("--epochs", type=int, help="default: 60 on N-MNIST, otherwise 10")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        recordings = load_events(args.data) if args.data else synthetic_events(100, args.seed)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    events, mask, labels = recordings
    if len(labels) < 5:
        parser.error(f"{args.data} holds {len(labels)} recordings: at least 5 are needed")

    frames, cut = as_frames(events, mask), len(labels) - len(labels) // 5
    weights = train(frames[:cut], labels[:cut], args.epochs or (60 if args.data else 10), args.seed)
    logits, rate = jax.jit(predict)(weights, frames[cut:])
    accuracy = (logits.argmax(-1) == labels[cut:]).mean()
    print(f"test accuracy {accuracy:.3f} on {len(logits)} clips; {rate:.1%} of the neurons fire")


if __name__ == "__main__":
    main()
