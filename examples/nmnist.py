"""Event-camera recordings of digits: N-MNIST files, or a seeded stand-in."""

from pathlib import Path

import numpy as np

SIDE = 34
DURATION_US = 320_000
CLASSES = 10


def _padded(recordings, labels):
    """Events `(clips, longest, 4)` as (t, y, x, polarity), which of them are real, and labels."""
    lengths = np.array([len(events) for events in recordings])
    mask = np.arange(lengths.max()) < lengths[:, None]
    events = np.zeros((*mask.shape, 4), np.int32)
    events[mask] = np.concatenate(recordings)
    return events, mask, np.asarray(labels, np.int32)


def _read_recording(path):
    raw = np.fromfile(path, np.uint8).astype(np.int32)
    if raw.size % 5:
        raise ValueError(f"{path} has {raw.size} bytes, but an N-MNIST event takes 5")
    x, y, high, middle, low = raw.reshape(-1, 5).T
    return np.stack([(high & 0x7F) << 16 | middle << 8 | low, y, x, high >> 7], -1)


def load_events(folder):
    """Read `<sample>.bs2` recordings, with the labels in the folder's `train1K.txt`."""
    paths = sorted(Path(folder).glob("*.bs2"), key=lambda path: int(path.stem))
    if not paths:
        raise FileNotFoundError(f"no .bs2 recordings in {folder}")
    labels = dict(np.loadtxt(Path(folder, "train1K.txt"), int, ndmin=2, encoding="utf-8-sig"))
    return _padded([_read_recording(path) for path in paths], [labels[int(p.stem)] for p in paths])


def synthetic_events(count, seed=0):
    """A stroke that drifts across the sensor. Its angle is the label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, CLASSES, count)
    recordings = []
    for label in labels:
        size = rng.integers(1500, 3000)
        time = np.sort(rng.integers(0, DURATION_US, size))
        angle, phase = np.pi * label / CLASSES, 2 * np.pi * time / DURATION_US
        along, across = rng.uniform(-9, 9, size), rng.normal(0, 0.8, size)
        y = SIDE / 2 + along * np.sin(angle) + across * np.cos(angle) + 3 * np.sin(phase)
        x = SIDE / 2 + along * np.cos(angle) - across * np.sin(angle) + 3 * np.cos(phase)
        pixels = np.clip([y, x], 0, SIDE - 1).astype(np.int32)
        recordings.append(np.stack([time, *pixels, across > 0], -1))
    return _padded(recordings, labels)
