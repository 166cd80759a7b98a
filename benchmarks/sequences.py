"""Work on patterns that change at every step, beside code by hand. harness.py explains the output.

`temporal graph` runs on a list of edges in order of time (`--edges`), or else on a synthetic one.
"""

import functools
import itertools
import sys
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import workloads
from harness import Row
from jax import lax
from jax.ops import segment_sum
from peers import GPU, Jitted
from scipy.spatial import cKDTree
from workloads import normal

import ndsparse as nd

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from edge_lists import read_edges

# The key that sorts after every cell.
LAST = np.iinfo(np.int32).max
# Thresholds would otherwise fall differently in each column.
jax.config.update("jax_default_matmul_precision", "highest")


def slope(function):
    """The gradient of the sum of the squared results, for the first argument."""
    return jax.grad(lambda *operands: (function(*operands) ** 2).sum())


def jitted(problem, function, pick=lambda *operands: operands):
    """A maker for `function` of the operands that `problem()` gives."""
    return lambda: Jitted(function, *pick(*problem()))


def cell_numbers(cells, grid):
    return jnp.ravel_multi_index(jnp.unstack(cells, axis=-1), grid, mode="clip")


def summed_by_key(keys, values):
    """The distinct keys in order, and the sum for each."""
    keys, values = lax.sort((keys, values), num_keys=1)
    group = jnp.cumsum(jnp.diff(keys, prepend=-1) != 0) - 1
    sums = segment_sum(values, group, len(keys), indices_are_sorted=True)
    return jnp.zeros_like(keys).at[group].set(keys), sums


def group_means(values, keys):
    """For each row, the mean of the rows with its key."""
    group = jnp.unique(keys, return_inverse=True, size=len(keys))[1]
    counts = jnp.bincount(group, length=len(keys)).clip(1)
    return (segment_sum(values, group, len(keys)) / counts[:, None])[group]


def first_layer(options):
    """Frames `(time, batch, pixels)` of 500 events, times one matrix of weights."""

    @functools.cache
    def problem():
        shape = (16, round(4 * options.scale), 128 * 128 * 2)
        frames = nd.random(jax.random.key(options.seed), shape, nse=500, n_batch=2)
        return normal(np.random.default_rng(options.seed), shape[-1], 128, scale=0.05), frames

    product = slope(lambda w, x: x @ w)
    gathered = slope(lambda w, x: (w[x.indices[..., 0]] * x.data[..., None]).sum(2))
    makers = {
        "jax_dense": jitted(problem, product, lambda w, x: (w, x.todense())),
        "jax_gather": jitted(problem, gathered),
        "ndsparse": jitted(problem, product),
    }
    return [Row("first", "layer", makers)]


@jax.custom_jvp
def spike(v):
    return (v > 1).astype(v.dtype)


spike.defjvps(lambda change, _, v: change / (1 + 5 * abs(v - 1)) ** 2)


def spiking(options):
    """32 steps of a recurrent layer, in each of which about 2% of the neurons fire."""

    @functools.cache
    def problem():
        rng, n = np.random.default_rng(options.seed), round(2048 * options.scale**0.5)
        operands = normal(rng, n, n, scale=0.5 / n**0.5), normal(rng, 32, 4, n, scale=0.42)
        # These sum exactly in any order.
        return [np.round(x * 4096) / 4096 for x in operands]

    def rates(product, w, currents):
        def step(state, current):
            v = state[0] * (1 - state[1]) / 2 + current + product(state[1], w)
            return (v, spike(v)), spike(v)

        return lax.scan(step, (jnp.zeros_like(currents[0]),) * 2, currents)[1].mean(0)

    sparse = lambda s, w: nd.asarray(s, nse=s.size // 20, format="bcsr") @ w
    products = {"jax_dense": jnp.matmul, "ndsparse": sparse}
    makers = lambda wrap: {
        name: jitted(problem, wrap(functools.partial(rates, product)))
        for name, product in products.items()
    }
    return [
        Row("spiking", "forward", makers(lambda f: f)),
        Row("spiking", "training", makers(slope)),
    ]


def temporal(options):
    """96 periods, in which edges decay, arrive and die, and a network reads them."""
    periods, room, rng = 96, 4000, np.random.default_rng(options.seed)
    edges = read_edges(options.edges, 2) if options.edges else rng.zipf(1.3, (60_000, 2)) % 1900
    nodes, batch = int(edges.max()) + 1, max(1, round(options.scale))

    @functools.cache
    def problem():
        period = np.arange(len(edges)) * periods // len(edges)
        one = nd.from_coords((period, *edges.T), 1.0, (periods, nodes, nodes))
        sequence = nd.stack([nd.asarray(one, n_batch=1, format="bcsr")] * batch, 1)
        return normal(rng, 32, 32, scale=0.004), normal(rng, batch, nodes, 32), sequence

    def by_hand(w, start, sequence):
        def step(state, new):
            (keys, weights, h), (rows, columns) = state, new.indices.T
            listed = jnp.concatenate([keys, jnp.where(rows < nodes, rows * nodes + columns, LAST)])
            keys, group = jnp.unique(listed, return_inverse=True, size=room, fill_value=LAST)
            weights = segment_sum(jnp.concatenate([0.7 * weights, new.data]), group, room)
            keys, weights = (
                jnp.where(weights < 0.2, LAST, keys),
                jnp.where(weights < 0.2, 0, weights),
            )
            messages = segment_sum(weights[:, None] * h[keys % nodes], keys // nodes, nodes)
            return (keys, weights, jnp.tanh(h + messages @ w)), None

        one = lambda h, new: lax.scan(step, (jnp.full(room, LAST), jnp.zeros(room), h), new)[0][2]
        return jax.vmap(one, (0, 1))(start, sequence)

    def ours(w, start, sequence):
        def step(state, new):
            a = nd.add(0.7 * state[0], new, nse=room)
            a = nd.drop(a, a < 0.2)
            return (a, jnp.tanh(state[1] + a @ state[1] @ w)), None

        return lax.scan(step, (nd.zeros_like(sequence[0], nse=room), start), sequence)[0][1]

    makers = {
        "jax_segments": jitted(problem, slope(by_hand), lambda w, h, a: (w, h, a.to_bcoo())),
        "ndsparse": jitted(problem, slope(ours)),
    }
    return [Row("temporal", "graph", makers, tolerance=2e-2)]


def augment(options):
    """Each clip is shifted and mirrored at random, and its times halved."""
    grid = (16, 128, 128)

    @functools.cache
    def problem():
        shape, cells, values = workloads.events(options.scale / 2, options.seed)
        rng = np.random.default_rng(options.seed)
        draws = rng.integers(-8, 9, (shape[0], 2), np.int32), rng.random(shape[0]) < 0.5
        return nd.BCOO((values, cells), shape=shape), *draws

    def moved(shift, mirror, t, y, x):
        return t // 2, y + shift[0], jnp.where(mirror, 127 - x, x) + shift[1]

    def by_hand(clip, *draws):
        cells = jnp.stack(moved(*draws, *clip.indices.T), 1)
        inside = ((cells >= 0) & (cells < np.array(grid))).all(1)
        keys, sums = summed_by_key(
            jnp.where(inside, cell_numbers(cells, grid), LAST), clip.data * inside
        )
        return keys % 1000 * (sums != 0), sums

    def ours(clip, *draws):
        result = nd.map_indices(clip, functools.partial(moved, *draws), grid)
        return cell_numbers(result.indices, grid) % 1000 * (result.data != 0), result.data

    makers = {
        "jax_sort": jitted(problem, jax.vmap(by_hand)),
        "ndsparse": jitted(problem, jax.vmap(ours)),
    }
    return [Row("augment", "clips", makers)]


def lidar(options):
    """Layers on the voxels of a scan, with 32 channels."""

    @functools.cache
    def problem():
        rng = np.random.default_rng(options.seed)
        cells = np.unique(
            workloads.scan(rng, round(60_000 * options.scale)).astype(np.int32), axis=0
        )
        x = nd.BCOO((normal(rng, len(cells), 32), cells), shape=(*workloads.SCAN_GRID, 32))
        return x.data, x, normal(rng, 32, 32, scale=0.2)

    def centred_by_hand(v, x, _):
        return v - group_means(v, cell_numbers(x.indices[:, :2], x.shape[:2]))

    def centred(v, x, _):
        x = x.with_data(v)
        return nd.elemwise(
            jnp.subtract, x, x.mean(2, stored_only=True, keepdims=True), pattern=x
        ).data

    weights_first = lambda v, x, w: (w, x)
    mixed = slope(lambda w, x: nd.matmul(x, w, sparse_output=True).data)
    norm = {
        "jax_unique": jitted(problem, slope(centred_by_hand)),
        "ndsparse": jitted(problem, slope(centred)),
    }
    pointwise = {
        "jax_values": jitted(problem, slope(lambda w, x: x.data @ w), weights_first),
        "ndsparse": jitted(problem, mixed, weights_first),
    }
    return [Row("lidar", "pillar norm", norm), Row("lidar", "pointwise", pointwise)]


def voxels(options):
    """From the points of a scan to its voxels and back, with 32 channels."""
    grid, corners = workloads.SCAN_GRID, np.array(list(np.ndindex(2, 2, 2)))

    @functools.cache
    def problem():
        rng = np.random.default_rng(options.seed)
        points = workloads.scan(rng, round(60_000 * options.scale))
        cells = np.unique(points.astype(np.int32), axis=0)
        x = nd.BCOO((normal(rng, len(cells), 32), cells), shape=(*grid, 32))
        return normal(rng, len(points), 32), points, x

    def means_by_hand(features, points, _):
        keys = cell_numbers(points.astype(int), grid)
        return group_means(features, keys)

    def means(features, points, x):
        cells = points.astype(int)
        return nd.from_coords(cells, features, x.shape, reduce="mean")[*cells.T].todense()

    def means_by_slots(features, points, x):
        options = {"reduce": "mean", "return_slots": True}
        x, slots = nd.from_coords(points.astype(int), features, x.shape, **options)
        return x.data[slots]

    def interpolated_by_hand(values, points, x):
        keys = cell_numbers(x.indices, grid)
        wanted = cell_numbers(points.astype(int)[:, None] + corners, grid)
        places = jnp.searchsorted(keys, wanted, method="sort" if GPU else "scan")
        weights = jnp.where(corners, points[:, None] % 1, 1 - points[:, None] % 1).prod(-1)
        return (values[places] * (weights * (keys[places] == wanted))[..., None]).sum(1)

    interpolated = lambda values, points, x: nd.map_coordinates(x.with_data(values), points.T)
    of_voxels = lambda _, points, x: (x.data, points, x)
    averaging = {
        "jax_unique": jitted(problem, slope(means_by_hand)),
        "ndsparse": jitted(problem, slope(means)),
        "ndsparse_slots": jitted(problem, slope(means_by_slots)),
    }
    reading = {
        "jax_search": jitted(problem, slope(interpolated_by_hand), of_voxels),
        "ndsparse": jitted(problem, slope(interpolated), of_voxels),
    }
    return [Row("lidar", "voxel means", averaging), Row("lidar", "interpolation", reading)]


def by_radius(options):
    """The graph of a periodic liquid, times a vector."""
    rng, radius = np.random.default_rng(options.seed), 2.0
    positions, box = workloads.liquid(rng, round(16_384 * options.scale))
    n, side, room = len(positions), int(box // radius), 36 * len(positions)
    vector, around = (
        rng.random(n, np.float32),
        np.array(list(itertools.product((-1, 0, 1), repeat=3))),
    )
    cell_of = lambda p, step=0: cell_numbers(
        ((p * side / box).astype(int) + step) % side, (side,) * 3
    )

    def by_cells(fullest, p, v):
        cells, order = lax.sort((cell_of(p), jnp.arange(n)), num_keys=1)
        ranks = jnp.arange(n) - jnp.searchsorted(cells, cells)
        members = jnp.full((side**3, fullest), n).at[cells, ranks].set(order)
        candidates = members[cell_of(p[:, None], around)].reshape(n, -1)
        vectors = p[candidates] - p[:, None]
        is_near = ((vectors - box * jnp.round(vectors / box)) ** 2).sum(-1) <= radius**2
        is_near &= (candidates < n) & (candidates != jnp.arange(n)[:, None])
        rows, places = jnp.nonzero(is_near, size=room, fill_value=n)
        return segment_sum(v[candidates[rows, places]], rows, n, indices_are_sorted=True)

    def cell_list():
        fullest = int(np.bincount(cell_of(positions)).max())
        return Jitted(functools.partial(by_cells, fullest), positions, vector)

    def by_tree():
        i, j = cKDTree(positions, boxsize=box).query_pairs(radius, output_type="ndarray").T
        return np.bincount(i, vector[j], n) + np.bincount(j, vector[i], n)

    ours = lambda p, v: nd.radius_graph(p, radius, box=box, nse=room) @ v
    makers = {
        "jax_cells": cell_list,
        "scipy": not GPU and (lambda: by_tree),
        "ndsparse": lambda: Jitted(ours, positions, vector),
    }
    # A pair at the very radius may round either way.
    return [Row("neighbours", "by radius", makers, tolerance=2e-2)]


def by_count(options):
    """The graph of the 16 nearest points in a scan, times a vector."""
    rng = np.random.default_rng(options.seed)
    points = workloads.scan(rng, 8192 * max(1, round(options.scale / 2)))
    vector = rng.random(len(points), np.float32)

    def by_all_pairs(p, v):
        nearest = lambda q: lax.top_k(-((q - p) ** 2).sum(-1), 17)[1][1:]
        return v[lax.map(nearest, p, batch_size=1024)].sum(1)

    by_tree = lambda: vector[cKDTree(points).query(points, 17, workers=-1)[1][:, 1:]].sum(1)
    makers = {
        "jax_all_pairs": GPU and (lambda: Jitted(by_all_pairs, points, vector)),
        "scipy": not GPU and (lambda: by_tree),
        "ndsparse": lambda: Jitted(lambda p, v: nd.knn_graph(p, 16) @ v, points, vector),
    }
    return [Row("neighbours", "by count", makers, tolerance=2e-2)]


def forces(options):
    """Training on the forces of two continuous-filter convolutions in a liquid."""
    rng, radius = np.random.default_rng(options.seed), 2.0
    positions, box = workloads.liquid(rng, round(2048 * options.scale))
    n = len(positions)

    @functools.cache
    def problem():
        pairs = cKDTree(positions, boxsize=box).query_pairs(radius, output_type="ndarray")
        graph = nd.from_coords(np.concatenate([pairs, pairs[:, ::-1]]), 1.0, (n, n), format="bcsr")
        layers = [
            (normal(rng, 16, 64, scale=0.25), normal(rng, 64, 64, scale=0.01)) for _ in range(2)
        ]
        return layers, positions, normal(rng, n, 64), graph

    def filters(w, vectors):
        nearest = vectors - box * jnp.round(vectors / box)
        lengths = jnp.sqrt((nearest**2).sum(-1, keepdims=True))
        return jnp.exp(-8 * (lengths - jnp.linspace(0.8, radius, 16)) ** 2) @ w

    def by_hand(p, layers, h, graph):
        i, j = graph.indices.T
        for first, second in layers:
            messages = filters(first, p[i] - p[j]) * h[j]
            h += jnp.tanh(segment_sum(messages, i, n, indices_are_sorted=True) @ second)
        return h.sum()

    def ours(p, layers, h, graph):
        vectors = nd.elemwise(jnp.subtract, p[:, None], p, pattern=graph[..., None])
        for first, second in layers:
            on_edges = vectors.map_values(functools.partial(filters, first))
            h += jnp.tanh(nd.einsum("ijc,jc->ic", on_edges, h) @ second)
        return h.sum()

    training = lambda energy: slope(lambda layers, p, *rest: jax.grad(energy)(p, layers, *rest))
    makers = {
        "jax_segments": jitted(problem, training(by_hand), lambda *x: (*x[:3], x[3].to_bcoo())),
        "ndsparse": jitted(problem, training(ours)),
    }
    return [Row("forces", "training", makers, tolerance=2e-2)]


def selection(options):
    """64 small parts of a large graph, in one loop."""
    rng, weights = np.random.default_rng(options.seed), np.cos(np.arange(1024, dtype=np.float32))

    @functools.cache
    def problem():
        m = workloads.uniform(4 * options.scale**0.5, options.seed)
        seeds = [rng.choice(m.shape[0], 512, replace=False) for _ in range(64)]
        ids = [np.union1d(i, np.setdiff1d(m[i].indices, i)[:512]) for i in seeds]
        return np.int32(ids), m, int(np.diff(m.indptr).max())

    def rows_by_hand(a, i, longest):
        places = a.indptr[i, None] + jnp.arange(longest)
        return a.indices[places], jnp.where(places < a.indptr[i + 1, None], a.data[places], 0)

    def reached_by_hand(a, i, longest):
        columns, values = rows_by_hand(a, i[:128], longest)
        return (summed_by_key(columns.ravel(), values.ravel())[1] ** 2).sum()

    def reached(a, i, longest):
        frontier = nd.from_coords((i[:128],), 1.0, a.shape[:1])
        return (nd.matmul(frontier, a, nse=128 * longest) ** 2).sum()

    def reached_by_scipy(m, i):
        frontier = sp.csr_array((np.ones(128, np.float32), i[:128], [0, 128]), (1, m.shape[0]))
        return (frontier @ m).power(2).sum()

    def inside_by_hand(a, i, longest):
        columns, values = rows_by_hand(a, i, longest)
        places = jnp.searchsorted(i, columns, method="sort" if GPU else "scan")
        return (jnp.where(i[places] == columns, jnp.asarray(weights)[places], 0) * values).sum(1)

    inside = lambda a, i, _: a.at[jnp.ix_(i, i)].get(nse=4096) @ weights

    def looped(function):
        ids, m, longest = problem()
        return Jitted(
            lambda ids, a: lax.map(lambda i: function(a, i, longest), ids), ids, nd.asarray(m)
        )

    def in_scipy(function):
        ids, m, _ = problem()
        return lambda: np.array([function(m, i) for i in ids], np.float32)

    makers = lambda by_hand, by_scipy, ours: {
        "jax_gather": functools.partial(looped, by_hand),
        "scipy": not GPU and functools.partial(in_scipy, by_scipy),
        "ndsparse": functools.partial(looped, ours),
    }
    return [
        Row("selection", "frontier", makers(reached_by_hand, reached_by_scipy, reached)),
        Row(
            "selection",
            "subgraph",
            makers(inside_by_hand, lambda m, i: m[i][:, i] @ weights, inside),
        ),
    ]


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--edges", type=Path, help="a text file of edges, such as SNAP's CollegeMsg")
    options = cli.parse_args()
    jobs = first_layer, spiking, temporal, augment, lidar, forces, selection
    jobs += voxels, by_radius, by_count
    harness.run([row for job in jobs for row in job(options)], options)


if __name__ == "__main__":
    main()
