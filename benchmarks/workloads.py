"""Seeded sparse patterns, and matrices from files. `scale` multiplies the entry count."""

import functools
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse as sp


def normal(rng, *shape, scale=1.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def with_int32(m, dtype=np.float32):
    m = sp.csr_array(m, dtype=dtype).sorted_indices()
    return sp.csr_array((m.data, m.indices.astype("i"), m.indptr.astype("i")), m.shape)


def with_random_values(rows, cols, shape, rng):
    m = sp.coo_array((np.ones(len(rows), np.float32), (rows, cols)), shape=shape).tocsr()
    m.data = rng.uniform(0.5, 1.5, m.nnz).astype(np.float32)
    m.indices, m.indptr = m.indices.astype(np.int32), m.indptr.astype(np.int32)
    return m


def uniform(scale, seed=0, degree=16):
    rng, n = np.random.default_rng(seed), int(65536 * scale)
    rows, cols = rng.integers(0, n, n * degree), rng.integers(0, n, n * degree)
    return with_random_values(rows, cols, (n, n), rng)


def powerlaw(scale, seed=0):
    """R-MAT with the Graph500 probabilities, vertices shuffled."""
    rng = np.random.default_rng(seed)
    bits = round(np.log2(65536 * scale))
    n = 1 << bits
    rows, cols = np.zeros((2, n * 16), np.int32)
    for _ in range(bits):
        u = rng.random(n * 16, dtype=np.float32)
        rows = rows * 2 + (u >= 0.76)
        cols = cols * 2 + (((u >= 0.57) & (u < 0.76)) | (u >= 0.95))
    order = rng.permutation(n)
    return with_random_values(order[rows], order[cols], (n, n), rng)


def stencil(scale, seed=0):
    """The 7-point pattern on a cube."""
    side = round((150000 * scale) ** (1 / 3))
    line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    m = sp.kronsum(sp.kronsum(line, line), line).tocoo()
    return with_random_values(m.row, m.col, m.shape, np.random.default_rng(seed))


def laplacian(side, rank, shift=0.0, dtype=np.float32):
    """Second differences on a grid with fixed edges, plus `shift` on the diagonal."""
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    m = functools.reduce(sp.kronsum, [line] * rank)
    return with_int32(m + shift * sp.eye_array(side**rank), dtype)


def graph_batch(scale, seed=0, nodes=256, degree=8):
    """Sorted columns and values, both (batch, nodes, degree): each graph its own pattern."""
    rng, batch, band = np.random.default_rng(seed), int(512 * scale), nodes // degree
    cols = rng.integers(0, band, (batch, nodes, degree)) + np.arange(degree) * band
    return cols.astype(np.int32), rng.uniform(0.5, 1.5, cols.shape).astype(np.float32)


def events(scale, seed=0, frame=(32, 128, 128), count=16384):
    """Sorted unique (t, y, x) per clip: shape, indices (batch, count, 3), values."""
    rng, batch = np.random.default_rng(seed), int(64 * scale)
    flat = [np.sort(rng.choice(np.prod(frame), count, replace=False)) for _ in range(batch)]
    indices = np.stack(np.unravel_index(np.stack(flat), frame), -1).astype(np.int32)
    return (batch, *frame), indices, rng.uniform(0.5, 1.5, (batch, count)).astype(np.float32)


SCAN_GRID = (1024, 1024, 48)


def scan(rng, count):
    """Points of a LiDAR scan in units of voxels: ground and walls, densest near the sensor."""
    distance, bearing = (
        15 + rng.exponential(110, count).clip(0, 480),
        rng.uniform(0, 2 * np.pi, count),
    )
    is_wall = np.sin(9 * bearing) > 0.5
    distance = np.where(is_wall, 60 * np.ceil(distance / 60).clip(1, 8), distance)
    ground = 512 + distance * np.array([np.cos(bearing), np.sin(bearing)])
    return np.stack([*ground, 4 + is_wall * 30 * rng.random(count)], 1).astype(np.float32)


def liquid(rng, atoms):
    """Positions near a cubic lattice at a density of 0.8, and the side of their periodic box."""
    side, box = int(np.ceil(atoms ** (1 / 3))), (atoms / 0.8) ** (1 / 3)
    sites = rng.permutation(np.indices((side,) * 3).reshape(3, -1).T)[:atoms] + 0.5
    positions = (sites + normal(rng, atoms, 3, scale=0.1)) * box / side
    return (positions % (box - 1e-4)).astype(np.float32), box


SYNTHETIC = {"uniform": uniform, "powerlaw": powerlaw, "stencil": stencil}


def matrix_files(paths):
    """Matrix Market and triplet files by name, from paths of files or of folders."""
    files = []
    for path in map(Path, paths):
        inside = sorted([*path.glob("*.mtx*"), *path.glob("*.triplet*")])
        files += inside if path.is_dir() else [path]
    return {file.name.split(".")[0]: file for file in files}


def from_file(path, seed=0):
    """A file's pattern with random values. A triplet file has 0-based `row column value` lines,
    and stands for a symmetric matrix if they all lie in the lower triangle."""
    if ".triplet" in path.suffixes:
        rows, cols = np.loadtxt(path, usecols=(0, 1), dtype=np.int64, unpack=True)
        if (rows >= cols).all():
            rows, cols = np.concatenate([rows, cols]), np.concatenate([cols, rows])
        shape = (rows.max() + 1, cols.max() + 1)
    else:
        m = sp.coo_array(scipy.io.mmread(path))
        rows, cols, shape = m.row, m.col, m.shape
    return with_random_values(rows, cols, shape, np.random.default_rng(seed))
