"""Graphs from positions, against all pairs in NumPy and against SciPy's k-d tree."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_in_child
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.spatial import cKDTree

import ndsparse as nd
from ndsparse._kernels import native

SKEWED = np.float32([[8, 0, 0, 0], [3, 7, 0, 0], [-2, 2, 9, 0], [1, -3, 2, 8]])
BACKENDS = ["auto", "portable"]


def box_of(kind, d):
    lengths = np.float32([8, 7, 9, 6][:d])
    boxes = {"cube": 8.0, "lengths": lengths, "skewed": SKEWED[:d, :d], "open": None}
    return np.where(np.arange(d) == 0, np.inf, lengths) if kind == "slab" else boxes[kind]


def all_vectors(points, others, box, reach=2):
    """From each point to the nearest image of each other one, in float64."""
    vectors = np.float64(others)[None] - np.float64(points)[:, None]
    if box is None:
        return vectors
    d = vectors.shape[-1]
    cell = np.float64(box if np.ndim(box) == 2 else np.diag(np.broadcast_to(box, d)))
    cell[np.isinf(cell)] = 2.0**30
    vectors -= np.round(vectors @ np.linalg.inv(cell)) @ cell
    best = vectors
    for step in itertools.product(range(-reach, reach + 1), repeat=d):
        image = vectors + np.array(step) @ cell
        best = np.where(((image**2).sum(-1) < (best**2).sum(-1))[..., None], image, best)
    return best


def squared_distances(points, others=None, box=None, groups=None, other_groups=None):
    """Infinite between groups, and for a negative one."""
    squares = (all_vectors(points, points if others is None else others, box, 1) ** 2).sum(-1)
    if others is None:
        np.fill_diagonal(squares, np.inf)
    if groups is not None:
        other_groups = groups if others is None else other_groups
        squares[(groups[:, None] != other_groups) | (groups[:, None] < 0)] = np.inf
    return squares


def nearest(squares, k):
    ranks = squares.argsort(1, stable=True).argsort(1)
    return (ranks < k) & (squares < np.inf)


def assert_graph(graph, want):
    assert isinstance(graph, nd.BCSR)
    nd.validate(graph)
    np.testing.assert_array_equal(graph.todense(), want)


def on_grid(rng, n, d):
    """Every distance is exact, and many are equal. Some points lie outside any box."""
    return rng.integers(-8, 24, (n, d)).astype(np.float32) / 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("d", "kind", "n", "m"),
    [
        (1, "open", 70, None),
        (1, "cube", 33, 40),
        (2, "skewed", 300, None),
        (2, "slab", 17, 600),
        (3, "open", 50, 1100),
        (3, "lengths", 600, None),
        (3, "skewed", 90, 130),
        (4, "cube", 150, None),
        (4, "skewed", 120, None),
    ],
)
def test_exact_distances_with_ties_groups_and_masks(backend, d, kind, n, m):
    box, sets = box_of(kind, d), 1 if m is None else 2

    @jax.jit
    def graphs(points, masks, groups, radius):
        options = dict(zip(["mask", "other_mask"], masks, strict=False), box=box)
        options |= dict(zip(["groups", "other_groups"], groups, strict=False))
        return (
            nd.radius_graph(points[0], radius, *points[1:], **options),
            nd.knn_graph(points[0], 5, *points[1:], **options),
        )

    @settings(max_examples=8)
    @given(st.integers(0, 2**31), st.sampled_from([0, 0.5, 1.5, 2.5, 3]), st.integers(1, 3))
    def check(seed, radius, n_groups):
        rng = np.random.default_rng(seed)
        points = [on_grid(rng, size, d) for size in (n, m)[:sets]]
        groups = [rng.integers(n_groups, size=len(x)) for x in points]
        masks = [rng.random(len(x)) < 0.9 for x in points]
        live = [np.where(*x, -1) for x in zip(masks, groups, strict=True)]
        squares = squared_distances(*(*points, None)[:2], box, *live)
        padded = [np.where(mask[:, None], x, np.nan) for mask, x in zip(masks, points, strict=True)]
        with nd.backend(backend):
            within, closest = graphs(padded, masks, groups, np.float32(radius))
        assert_graph(within, squares <= radius**2)
        assert_graph(closest, nearest(squares, 5))

    check()


@pytest.mark.parametrize("box", [None, 50.0])
def test_a_scan_of_uneven_density_matches_scipy(box):
    rng = np.random.default_rng(0)
    points = (25 + rng.normal(size=(20_000, 3)) * 10 ** rng.uniform(-0.5, 1, (20_000, 1))) % 50
    tree = cKDTree(points, boxsize=box)
    with jax.enable_x64():
        within, closest = nd.radius_graph(points, 0.4, box=box), nd.knn_graph(points, 70, box=box)
    rows = tree.query_ball_point(points, 0.4, return_sorted=True)
    want = [j for i, row in enumerate(rows) for j in row if i != j]
    assert within.nse == len(want) and within.dtype == np.float64
    assert max(map(len, rows)) > 300 and min(map(len, rows)) == 1
    np.testing.assert_array_equal(within.indices, want)
    np.testing.assert_array_equal(np.diff(within.indptr), [len(row) - 1 for row in rows])
    np.testing.assert_array_equal(
        closest.indices, np.sort(tree.query(points, 71)[1][:, 1:]).ravel()
    )


@pytest.mark.parametrize("kind", ["open", "lengths", "skewed"])
def test_back_ends_break_rounded_ties_alike(kind):
    """On this lattice, rounding alone tells distances apart."""
    points = np.float32(np.indices((9, 9, 9)).reshape(3, -1).T * 0.7 + 0.1)
    box, results = box_of(kind, 3), []
    for backend in BACKENDS:
        with nd.backend(backend):
            results += [nd.radius_graph(points, 1.4, box=box), nd.knn_graph(points, 9, box=box)]
    for found, portable in zip(results[:2], results[2:], strict=True):
        assert_graph(found, portable.todense())
    assert nd.array_equal(results[0], results[0].T)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_images_at_one_distance_make_one_edge(backend):
    points = np.float32(np.indices((4, 4, 4)).reshape(3, -1).T)
    squares = squared_distances(points, box=4.0)
    with nd.backend(backend):
        assert_graph(nd.radius_graph(points, 2, box=4), squares <= 4)
        for k in (40, 63, 100):
            assert_graph(nd.knn_graph(points, k, box=4), nearest(squares, k))


@pytest.mark.parametrize("scale", [2.0**-100, 1, 2.0**100])
def test_squared_distances_neither_overflow_nor_vanish(scale):
    points = on_grid(np.random.default_rng(0), 80, 3)
    points[0] = 2.0**20
    squares = squared_distances(points)
    assert_graph(nd.radius_graph(points * scale, 3 * scale), squares <= 9)
    assert_graph(nd.knn_graph(points * scale, 4)[1:], nearest(squares, 4)[1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("far", [1e25, 3e38])
def test_a_far_point_leaves_the_other_edges_alone(backend, far):
    points = on_grid(np.random.default_rng(0), 80, 3) / 256
    points[0] = far
    with nd.backend(backend):
        assert_graph(nd.radius_graph(points, 3 / 256), squared_distances(points) <= 9 / 256**2)


def test_long_rows_and_equal_points():
    points = np.zeros((1500, 2), np.float32)
    points[::3] = on_grid(np.random.default_rng(0), 500, 2)
    squares = squared_distances(points)
    assert_graph(nd.radius_graph(points, 1.0), squares <= 1)
    assert_graph(nd.radius_graph(points[:40], np.inf), ~np.eye(40, dtype=bool))
    for k in (3, 32, 33, 1100):
        assert_graph(nd.knn_graph(points, k), nearest(squares, k))


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_set(isa):
    widest = native.modules["cpu"].extension.build_info()["simd"]
    if jax.default_backend() != "cpu" or widest not in ("avx512", "avx2") or widest == isa:
        pytest.skip("no narrower than the set that the other tests use")
    selection = "uneven or long_rows or (images and auto) or (alike and skewed)"
    assert f"simd {isa}" in run_in_child(__file__, selection, NDSPARSE_CPU_ISA=isa)


@pytest.mark.parametrize("d", [5, 40])
def test_features_of_many_dimensions(d):
    rng = np.random.default_rng(0)
    # A matrix product would lose the differences beside this offset.
    points, others = (np.float32(rng.integers(3, size=(2, n, d)) + 10**5) for n in (60, 45))
    groups = rng.integers(-1, 8, (2, 60))
    one = jax.jit(lambda x: nd.knn_graph(x, 7, mask=groups >= 0, groups=groups))(points)
    squares = [squared_distances(x, groups=g) for x, g in zip(points, groups, strict=True)]
    assert_graph(one, [nearest(x, 7) for x in squares])
    two = nd.knn_graph(points, 7, others[0])
    assert_graph(two, [nearest(squared_distances(x, others[0]), 7) for x in points])


@pytest.mark.parametrize("backend", BACKENDS)
def test_batch_axes_vmap_and_scan(backend):
    points = on_grid(np.random.default_rng(0), 6 * 40, 2).reshape(2, 3, 40, 2)
    boxes, radii = SKEWED[:2, :2] * np.float32([1, 2, 1.5])[:, None, None], np.float32([[2], [3]])
    squares = np.array(
        [[squared_distances(*x, box=b) for *x, b in zip(p, boxes, strict=True)] for p in points]
    )
    want = squares <= radii[..., None, None] ** 2
    build = lambda x, box, radius: nd.radius_graph(x, radius, box=box, nse=1200)
    with nd.backend(backend):
        assert_graph(build(points, boxes, radii), want)
        mapped = jax.vmap(build, (0, 0, None))
        scanned = jax.lax.map(lambda x: mapped(x[0], boxes, x[1]), (points, radii[:, 0]))
        assert_graph(scanned, want)
        shared = jax.vmap(lambda box: nd.knn_graph(points[0, 0], 4, box=box))(boxes)
    assert_graph(shared, [nearest(squared_distances(points[0, 0], box=b), 4) for b in boxes])


def test_a_packed_batch_with_a_box_for_each_graph():
    rng, sizes = np.random.default_rng(0), (30, 1, 50, 3)
    batch = nd.pack([nd.eye(n) for n in sizes], rows=100)
    parts = [on_grid(rng, n, 3) for n in sizes]
    boxes = np.stack([np.diag(np.float32([7, 8, 9]) + i) for i in range(3)] + [SKEWED[:3, :3]])

    @jax.jit
    def build(batch, points):
        options = {"box": boxes, "groups": batch}
        graph = batch.with_matrix(nd.radius_graph(points, 3.0, nse=900, **options)).matrix
        return graph, nd.knn_graph(points, 4, **options), nd.edge_vectors(graph, points, **options)

    squares, vectors = np.full((100, 100), np.inf), np.zeros((100, 100, 3))
    for start, x, box in zip(np.cumsum((0, *sizes)), parts, boxes, strict=False):
        block = (slice(start, start + len(x)),) * 2
        squares[block], vectors[block] = squared_distances(x, box=box), all_vectors(x, x, box)
    within, closest, edges = build(batch, batch.pack(parts))
    assert_graph(within, squares <= 9)
    assert_graph(closest, nearest(squares, 4))
    np.testing.assert_array_equal(edges.todense(), vectors * (squares <= 9)[..., None])


@pytest.mark.parametrize(("n", "m"), [(0, None), (1, None), (0, 3), (3, 0), (2, None)])
@pytest.mark.parametrize("d", [2, 6])
def test_few_points(n, m, d):
    points, others = np.ones((n, d), np.float32), None if m is None else np.ones((m, d), np.float32)
    want = squared_distances(points, others) < np.inf
    assert_graph(jax.jit(lambda x: nd.knn_graph(x, 3, others))(points), want)
    assert_graph(nd.knn_graph(points, 0, others), 0 * want)
    if d <= 4:
        assert_graph(nd.radius_graph(points, 1, others), want)
        assert_graph(jax.jit(lambda x: nd.radius_graph(x, 1, others, box=5))(points), want)


@pytest.mark.parametrize("dtype", [np.int16, np.uint8, np.int32, jnp.bfloat16, np.float16])
def test_dtypes(dtype):
    points = np.random.default_rng(0).integers(200, size=(90, 2))
    graph = nd.radius_graph(points.astype(dtype), 30)
    assert graph.dtype == jnp.result_type(dtype, float)
    assert_graph(graph.astype(np.float32), squared_distances(points) <= 900)


POINTS = on_grid(np.random.default_rng(1), 30, 2)
FAULTS = {
    "is not finite": lambda x: nd.radius_graph(x.at[3, 0].set(np.nan), 1),
    "not finite": lambda x: nd.knn_graph(x, 2, x.at[3, 0].set(np.inf)),
    "over half": lambda x: nd.radius_graph(x, 3.6, box=[8, 7]),
    "over half the width": lambda x: nd.radius_graph(x, 3.9, box=[[8, 0], [4, 8]]),
    "not negative": lambda x: nd.radius_graph(x, -1 - x[0, 0] ** 2),
    r"needs \d+ entries, but nse=9": lambda x: nd.radius_graph(x, 5, nse=9),
    "box is not valid": lambda x: nd.knn_graph(x, 2, box=[[1, 2], [2, 4]]),
    "lengths must be positive": lambda x: nd.edge_vectors(nd.eye(30), x, box=[-3, 1]),
    "has no box": lambda x: nd.knn_graph(x, 2, box=[np.eye(2)] * 2, groups=np.arange(30) % 3),
    "group is negative": lambda x: nd.radius_graph(x, 2, groups=np.arange(30) - 1),
    "integer coordinate": lambda x: nd.knn_graph(x.astype(np.int32) + 2**25, 2),
    "skewed box": lambda x: nd.knn_graph(x, 29, box=[[8, 0], [60, 7]]),
    "orders of magnitude": lambda x: nd.knn_graph(x.at[0].set(3e38), 2),
    "too many orders": lambda x: nd.knn_graph(jnp.tile(x.at[0].set(3e38), 3), 2),
    "the nearest apart": lambda x: nd.radius_graph(x.at[0].set(3e38), 0),
    "so far outside the box": lambda x: nd.radius_graph(x.at[0].set(1e9), 1, box=7),
    "must be real": lambda x: nd.knn_graph(x * 1j, 2),
    "for more, use knn_graph": lambda x: nd.radius_graph(jnp.tile(x, 3), 1),
    "differ in dimensions": lambda x: nd.knn_graph(x, 1, x[:, :1]),
    "box of shape": lambda x: nd.knn_graph(x, 1, box=np.ones(3)),
    "mask of shape": lambda x: nd.knn_graph(x, 1, mask=np.ones(3, bool)),
    "or neither": lambda x: nd.knn_graph(x, 1, x, groups=np.ones(30, int)),
    r"points\[:, None\]": lambda x: nd.knn_graph(x[:, 0], 1),
}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("message", FAULTS)
def test_faults_raise(message, transform):
    with pytest.raises((ValueError, TypeError, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(transform(lambda x: FAULTS[message](x).data)(jnp.asarray(POINTS)))


def test_capacity():
    count = int((squared_distances(POINTS) <= 25).sum())
    assert nd.radius_graph(POINTS, 5).nse == count
    for nse in (count - 1, count, 2000):
        ask = lambda x, nse=nse: nd.with_needed_nse(nd.radius_graph)(x, 5, nse=nse)
        for graph, needed in (ask(POINTS), jax.jit(ask)(POINTS)):
            assert (graph.nse, needed, graph.count_stored()) == (nse, count, count * (nse >= count))
    with pytest.raises(nd.CapacityError, match="pass nse="):
        jax.jit(lambda x: nd.radius_graph(x, 1.0))(np.zeros((5000, 3), np.float32))


@pytest.mark.parametrize("format", ["bcoo", "bcsr"])
@pytest.mark.parametrize(
    "box", [None, 8.0, [np.inf, 3], SKEWED[:2, :2], [[8, 0], [27, 2]]], ids=str
)
def test_edge_vectors_reach_the_nearest_image_of_any_pair(box, format):
    rng = np.random.default_rng(0)
    points, others = rng.normal(0, 9, (2, 12, 2)).astype("f"), rng.normal(0, 9, (9, 2)).astype("f")
    is_edge = rng.random((12, 9)) < 0.7
    graph = nd.asarray(is_edge, nse=110, format=format)
    vectors = jax.jit(lambda a, x: nd.edge_vectors(a, x, others, box=box))(graph, points)
    want = [all_vectors(x, others, box, 12) * is_edge[..., None] for x in points]
    assert vectors.format == format and vectors.n_dense == 1
    np.testing.assert_allclose(vectors.todense(), want, atol=1e-4)


@pytest.mark.parametrize("kind", ["cube", "lengths", "skewed"])
def test_an_energy_has_second_derivatives_for_the_points_and_the_box(kind):
    points = np.random.default_rng(0).uniform(-4, 12, (40, 3))

    @jax.jit
    def energy(points, box):
        graph = nd.radius_graph(points, 3.0, box=box, nse=600)
        lengths = nd.edge_vectors(graph, points, box=box).map_values(
            lambda v: jnp.sqrt((v**2).sum(-1))
        )
        return lengths.map_values(lambda r: (3 - r) ** 4 / r).sum()

    with jax.enable_x64():
        box = np.float64(box_of(kind, 3))
        lengths = np.sqrt(squared_distances(points, box=box))
        lengths = lengths[lengths <= 3]
        np.testing.assert_allclose(energy(points, box), ((3 - lengths) ** 4 / lengths).sum())
        check_grads(energy, (jnp.asarray(points), jnp.asarray(box)), 2, eps=1e-6)
