"""Segment scenes of two digits with a sparse U-Net: each pixel that fired is given its digit."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from nmnist import CLASSES, DURATION_US, SIDE, load_events, synthetic_events

import ndsparse

HEIGHT, WIDTH, FRAMES, BATCH = 40, 64, 4, 8
# Each recording lies up to JITTER pixels from its corner of the scene, so the two overlap.
CORNERS, JITTER = np.array([[0, 0], [0, 24]]), HEIGHT - SIDE
# The channels at each level of the network, and the strides from each to the next.
WIDTHS, STRIDES, UP_WIDTH = (8, 24, 64), (2, 4), 24
MOMENTUM = 0.9


def make_scenes(events, mask, labels, pairs, corners):
    """Sites (batch, y, x) that count events by frame and polarity, and the digit at each site."""
    events, mask = events[pairs], mask[pairs]
    frame = jnp.minimum(events[..., 0] * FRAMES // DURATION_US, FRAMES - 1)
    kind = jax.nn.one_hot(2 * frame + events[..., 3], 2 * FRAMES)
    owner = jnp.broadcast_to(jnp.eye(2)[:, None], (*mask.shape, 2))
    joined = lambda a: a.reshape(len(pairs), -1, *a.shape[3:])
    y, x = jnp.moveaxis(joined(events[..., 1:3] + corners[:, :, None]), -1, 0)
    values, shape = joined(jnp.concatenate([kind, owner], -1)), (len(pairs), HEIGHT, WIDTH)
    both = ndsparse.from_coords(
        (y, x), values, (*shape, values.shape[-1]), mask=joined(mask), nse=2 * SIDE**2
    )
    # A pixel belongs to the recording that gave it more events.
    digits = jnp.take_along_axis(labels[pairs], both.data[..., -2:].argmax(-1), 1)
    return both.with_data(jnp.log1p(both.data[..., :-2])), digits


def initial_parameters(rng):
    def layer(window, channels, out_channels):
        shape = (window, window, channels, out_channels)
        kernel = rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype(np.float32)
        scale = np.ones((1, 1, out_channels), np.float32)
        return kernel, scale, np.zeros_like(scale)

    layers = {"stem": layer(3, 2 * FRAMES, WIDTHS[0])}
    for level, (fine, coarse) in enumerate(itertools.pairwise(WIDTHS)):
        stride = STRIDES[level]
        layers[f"down{level}"] = layer(stride, fine, coarse)
        layers[f"mix{level}"] = layer(3, coarse, coarse)
        kernel, *norm = layer(1, coarse if coarse == WIDTHS[-1] else UP_WIDTH + coarse, UP_WIDTH)
        # Equal taps start as plain upsampling, which learns far sooner than random ones.
        layers[f"up{level}"] = np.tile(kernel, (stride, stride, 1, 1)), *norm
    return layers, np.zeros((UP_WIDTH + WIDTHS[0], CLASSES), np.float32)


def predict(parameters, x, running=None):
    """Logits at the sites of `x`, and each layer's statistics: `running`, or else this batch's."""
    (layers, classifier), statistics = parameters, {}

    def block(name, convolve, x, **options):
        kernel, scale, bias = layers[name]
        y = convolve(x, kernel, **options)
        # Padding must not count, or the statistics would depend on the capacity.
        over_sites = {"axis": (0, 1), "where": y.stored_mask()[..., None], "keepdims": True}
        own = y.data.mean(**over_sites), y.data.var(**over_sites)
        mean, variance = statistics[name] = running[name] if running else own
        factor = scale * jax.lax.rsqrt(variance + 1e-5)
        return y.map_values(lambda v: jax.nn.relu((v - mean) * factor + bias))

    x, skips = block("stem", ndsparse.conv, x, submanifold=True), []
    for level, stride in enumerate(STRIDES):
        skips.append(x)
        x = block(f"down{level}", ndsparse.conv, x, strides=stride)
        x = block(f"mix{level}", ndsparse.conv, x, submanifold=True)
    for level, skip in reversed(list(enumerate(skips))):
        x = block(f"up{level}", ndsparse.conv_transpose, x, strides=STRIDES[level], pattern=skip)
        x = ndsparse.concatenate([x, skip], -1)
    return x.data @ classifier, statistics


def draw_scenes(rng, recordings):
    """Batches in which each of `recordings` lies once on the left and once on the right."""
    pairs = np.stack([rng.permutation(recordings) for _ in CORNERS], -1)
    corners = CORNERS + rng.integers(0, JITTER + 1, (len(pairs), 2, 2))
    size = min(BATCH, len(pairs))
    starts = range(0, len(pairs) - size + 1, size)
    return [(pairs[i : i + size], corners[i : i + size]) for i in starts]


def train(events, mask, labels, epochs, seed):
    """Train on four fifths of the recordings, and return the accuracy on scenes of the rest."""
    rng, data = np.random.default_rng(seed), jax.device_put((events, mask, labels))
    training, held_out = np.split(np.arange(len(labels)), [len(labels) - len(labels) // 5])
    steps = epochs * max(len(training) // BATCH, 1)
    optimizer = optax.adamw(optax.cosine_decay_schedule(2e-2, steps), weight_decay=0.05)

    @jax.jit
    def step(parameters, state, running, data, batch):
        x, digits = make_scenes(*data, *batch)

        def objective(parameters):
            logits, statistics = predict(parameters, x)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, digits)
            return losses.mean(where=x.stored_mask()), statistics

        (loss, statistics), gradient = jax.value_and_grad(objective, has_aux=True)(parameters)
        updates, state = optimizer.update(gradient, state, parameters)
        running = optax.incremental_update(statistics, running, 1 - MOMENTUM)
        return optax.apply_updates(parameters, updates), state, running, loss

    @jax.jit
    def count_right(parameters, running, data, batch):
        x, digits = make_scenes(*data, *batch)
        is_right = predict(parameters, x, running)[0].argmax(-1) == digits
        return is_right.sum(where=x.stored_mask()), x.stored_mask().sum()

    parameters = initial_parameters(rng)
    state = optimizer.init(parameters)
    running = {name: (bias, scale) for name, (_, scale, bias) in parameters[0].items()}
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in draw_scenes(rng, training):
            parameters, state, running, loss = step(parameters, state, running, data, batch)
            losses.append(loss)
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    tests = [batch for _ in range(4) for batch in draw_scenes(rng, held_out)]
    right, pixels = np.sum([count_right(parameters, running, data, batch) for batch in tests], 0)
    return right / pixels, pixels, len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of N-MNIST recordings (default: synthetic clips)")
    parser.add_argument("--epochs", type=int, help="default: 40 on N-MNIST, otherwise 6")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        recordings = load_events(args.data) if args.data else synthetic_events(100, args.seed)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(recordings[0]) < 5:
        parser.error(f"{args.data} holds {len(recordings[0])} recordings: at least 5 are needed")

    epochs = args.epochs or (40 if args.data else 6)
    accuracy, pixels, count = train(*recordings, epochs, args.seed)
    print(f"test accuracy {accuracy:.3f} on {pixels} pixels, in scenes of {count} unseen clips")


if __name__ == "__main__":
    main()
