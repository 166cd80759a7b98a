"""Bin event-camera recordings into one sparse array, augment each clip, and draw the result."""

import argparse

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure
from nmnist import DURATION_US, SIDE, load_events, synthetic_events

import ndsparse

FRAMES, CROP, DECAY = 16, 28, 0.6


def bin_events(events, mask):
    """Event counts, as (batch, time, y, x, polarity)."""
    time, y, x, polarity = events.transpose(2, 0, 1)
    frame = time * FRAMES // max(DURATION_US, time.max() + 1)
    shape = (len(events), FRAMES, SIDE, SIDE, 2)
    return ndsparse.from_coords((frame, y, x, polarity), 1.0, shape, mask=mask).compact()


def augment(key, clip):
    """A random crop and a random left-right flip of one clip."""
    crop_key, flip_key = jax.random.split(key)
    top, left = jax.random.randint(crop_key, (2,), 0, SIDE - CROP + 1)
    clip = ndsparse.dynamic_slice(clip, (0, top, left, 0), (FRAMES, CROP, CROP, 2))
    flipped = jax.random.bernoulli(flip_key)
    return ndsparse.where(flipped, clip[:, :, ::-1], clip)


@jax.jit
def time_surfaces(frames):
    """After each frame, the events so far, the older ones faded. Time is the first batch axis."""

    def fade(surface, frame):
        surface = DECAY * surface + frame
        return surface, surface

    return jax.lax.scan(fade, jnp.zeros(frames.shape[1:]), frames)[1]


def draw(surfaces, labels, path):
    clips, moments = min(len(labels), 6), range(1, FRAMES, 2)
    figure = Figure(figsize=(1.2 * len(moments), 1.25 * clips), layout="constrained")
    grid = figure.subplots(clips, len(moments), squeeze=False)
    contrast = surfaces[:, :clips, ..., 1] - surfaces[:, :clips, ..., 0]
    limit = float(jnp.percentile(abs(contrast), 99.5))
    for clip, row in enumerate(grid):
        row[0].set_ylabel(f"class {labels[clip]}")
        for moment, axes in zip(moments, row, strict=True):
            axes.imshow(contrast[moment, clip], cmap="RdBu_r", vmin=-limit, vmax=limit)
            axes.set(xticks=[], yticks=[], title=f"frame {moment}" if clip == 0 else "")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of N-MNIST recordings (default: synthetic clips)")
    parser.add_argument("--out", default="event_clips.png")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        events, mask, labels = (
            load_events(args.data) if args.data else synthetic_events(16, args.seed)
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))

    clips = bin_events(events, mask)
    print(f"{mask.sum()} events in {clips}")
    keys = jax.random.split(jax.random.key(args.seed), len(clips))
    clips = jax.jit(jax.vmap(augment))(keys, clips)
    frames = ndsparse.moveaxis(clips.update_layout(n_batch=2), 1, 0)
    print(f"{clips.sum():.0f} events left after cropping, in {frames}")
    draw(time_surfaces(frames), labels, args.out)
    print(f"saved {args.out}")


if __name__ == "__main__":
    main()
