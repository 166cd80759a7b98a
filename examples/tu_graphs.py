"""Labelled graphs of unequal size: a folder in the TU format, or a seeded synthetic set."""

from pathlib import Path

import numpy as np
import scipy.sparse


def _table(folder, name, dtype, required=True):
    paths = sorted(Path(folder).glob(f"*_{name}.txt")) + sorted(
        Path(folder).glob(f"*_{name}.txt.gz")
    )
    if not paths:
        if required:
            raise ValueError(f"{folder} has no *_{name}.txt, which the TU format requires")
        return None
    try:
        return np.loadtxt(paths[0], dtype, delimiter=",", ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise ValueError(f"{paths[0]}: {error}") from error


def _one_hot(labels):
    kinds, index = np.unique(labels, return_inverse=True)
    return np.eye(len(kinds), dtype=np.float32)[index]


def _node_features(folder, nodes):
    parts = [np.ones((nodes, 1), np.float32)]
    if (labels := _table(folder, "node_labels", int, required=False)) is not None:
        parts.append(_one_hot(labels[:, 0]))
    if (values := _table(folder, "node_attributes", np.float32, required=False)) is not None:
        parts.append((values - values.mean(0)) / (values.std(0) + 1e-6))
    if other := {len(part) for part in parts} - {nodes}:
        raise ValueError(f"{folder} has {nodes} nodes, but features for {other.pop()}")
    return np.concatenate(parts, 1)


def load_graphs(folder):
    """Adjacency matrices, node features and classes, one of each for each graph."""
    owner = _table(folder, "graph_indicator", int)[:, 0] - 1
    edges, labels = _table(folder, "A", int) - 1, _table(folder, "graph_labels", int)[:, 0]
    if edges.shape[1] != 2 or edges.min() < 0 or edges.max() >= len(owner):
        raise ValueError(f"{folder}: each edge must be two node numbers from 1 to {len(owner)}")
    if set(owner) != set(range(len(labels))) or (owner[edges[:, 0]] != owner[edges[:, 1]]).any():
        raise ValueError(f"{folder}: the graph indicator fits neither the labels nor the edges")
    ones = np.ones(len(edges), np.float32)
    whole = scipy.sparse.csr_array((ones, edges.T), shape=(len(owner),) * 2)
    features = _node_features(folder, len(owner))
    members = [np.flatnonzero(owner == graph) for graph in range(len(labels))]
    classes = np.unique(labels, return_inverse=True)[1]
    return [whole[m][:, m] for m in members], [features[m] for m in members], classes


def synthetic_graphs(count=160, seed=0):
    """Rings with chords between nodes of the same colour (class 1) or of any colour (class 0)."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(0, 2, count)
    graphs, features = [], []
    for label in classes:
        nodes = np.arange(rng.integers(20, 200))
        colour = rng.integers(0, 3, len(nodes))
        ends = rng.integers(0, len(nodes), (2, 3 * len(nodes)))
        chords = ends[
            :, (colour[ends[0]] == colour[ends[1]]) if label else rng.random(ends.shape[1]) < 1 / 3
        ]
        edges = np.concatenate([[nodes, np.roll(nodes, 1)], chords], 1)
        graph = scipy.sparse.csr_array(
            (np.ones(edges.shape[1], np.float32), edges), shape=(len(nodes),) * 2
        )
        graphs.append((graph + graph.T).sign())
        features.append(np.eye(3, dtype=np.float32)[colour])
    return graphs, features, classes
