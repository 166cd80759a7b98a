"""Graph and image layers, forward and backward: ndsparse beside what JAX and torch users write.

Rows:
  attention   4 heads of 16, against gathers and segment sums in JAX and in torch
  maximum     matmul(A, X, reduce="max") of width 64, against the same and torch.sparse.mm
  conv        submanifold 3x3x3 with 32 channels at 1% occupancy, against the dense convolution

The ndsparse column starts from the bare array, so for conv it includes the search for neighbours.

example: layers.py --edges Email-Enron.txt.gz --only attention --skip torch_compiled
"""

import functools
import gzip
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import peers
import workloads
from jax import lax
from peers import GPU, Jitted, torch

import ndsparse

HEADS, DEPTH, CHANNELS, OCCUPANCY = 4, 16, 32, 0.01


def edge_list(path, seed):
    """A graph from `source target` lines; any other line is skipped."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        pairs = [fields for line in lines if len(fields := line.split()) == 2]
    rows, columns = np.array([pair for pair in pairs if pair[0].isdigit()], np.int64).T
    shape = (max(rows.max(), columns.max()) + 1,) * 2
    return workloads.with_random_values(rows, columns, shape, np.random.default_rng(seed))


@functools.lru_cache(maxsize=4)
def features(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def with_gradients(function):
    """`function(structure, *inputs)`, then the gradients of all inputs."""

    def run(structure, cotangent, *inputs):
        out, pull = jax.vjp(functools.partial(function, structure), *inputs)
        return out, pull(cotangent)

    return run


def torch_with_gradients(function, structure, cotangent, *inputs):
    cotangent, inputs = peers.tensor(cotangent), [peers.tensor(x).requires_grad_() for x in inputs]

    def run():
        out = function(structure, *inputs)
        return out.detach(), torch.autograd.grad(out, inputs, cotangent)

    return run


def torch_edges(m):
    return [peers.tensor(x).long() for x in m.tocoo().coords]


def by_row(x, rows):
    return x.at[rows].get(mode="promise_in_bounds", indices_are_sorted=True)


def by_column(x, columns):
    return x.at[columns].get(mode="promise_in_bounds")


def segment_attention(edges, q, k, v):
    rows, columns = edges
    segments = {"num_segments": len(q), "indices_are_sorted": True, "mode": "promise_in_bounds"}
    scores = (by_row(q, rows) * by_column(k, columns)).sum(-1) * DEPTH**-0.5
    largest = jax.ops.segment_max(lax.stop_gradient(scores), rows, **segments)
    weights = jnp.exp(scores - by_row(largest, rows))
    weights /= by_row(jax.ops.segment_sum(weights, rows, **segments), rows)
    return jax.ops.segment_sum(weights[..., None] * by_column(v, columns), rows, **segments)


def torch_attention(edges, q, k, v):
    rows, columns = edges
    scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1) * DEPTH**-0.5
    zeros, spread = q.new_zeros(q.shape[:2]), rows[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, spread, scores.detach(), "amax", include_self=False)
    weights = (scores - largest.index_select(0, rows)).exp()
    weights = weights / zeros.index_add(0, rows, weights).index_select(0, rows)
    return torch.zeros_like(q).index_add_(0, rows, weights[..., None] * v.index_select(0, columns))


def attention_row(name, load):
    inputs = lambda: [features(seed, load().shape[0], HEADS, DEPTH) for seed in range(4)]
    attend = with_gradients(lambda a, *qkv: ndsparse.attention(*qkv, a))
    in_torch = lambda function: torch_with_gradients(function, torch_edges(load()), *inputs())
    makers = {
        "jax": lambda: Jitted(with_gradients(segment_attention), load().tocoo().coords, *inputs()),
        "torch": torch and (lambda: in_torch(torch_attention)),
        "torch_compiled": torch
        and (lambda: in_torch(torch.compile(torch_attention, dynamic=False))),
        "ndsparse": lambda: Jitted(attend, peers.bcsr(ndsparse, load()), *inputs()),
        "ndsparse_bcoo": lambda: Jitted(attend, peers.bcoo(ndsparse, load()), *inputs()),
        "ndsparse_prepared": GPU
        and (lambda: Jitted(attend, peers.bcsr(ndsparse, load()).prepare(), *inputs())),
    }
    return harness.Row("attention", name, makers)


def segment_maximum(edges, x):
    rows, columns, values = edges
    terms = values[:, None] * by_column(x, columns)
    best = jax.ops.segment_max(terms, rows, len(x), indices_are_sorted=True)
    return jnp.where(best == -jnp.inf, 0, best)


def torch_maximum(edges, x):
    rows, columns, values = edges
    terms = values[:, None] * x.index_select(0, columns)
    spread = rows[:, None].expand_as(terms)
    return torch.zeros_like(x).scatter_reduce(0, spread, terms, "amax", include_self=False)


def maximum_row(name, load):
    inputs = lambda: [features(seed, load().shape[0], HEADS * DEPTH) for seed in range(2)]
    edges = lambda: (*load().tocoo().coords, load().data)
    ours = with_gradients(lambda a, x: ndsparse.matmul(a, x, reduce="max"))

    def in_torch():
        if GPU:  # where torch.sparse.mm takes no reduction
            listed = (*torch_edges(load()), peers.tensor(load().data))
            return torch_with_gradients(torch_maximum, listed, *inputs())
        fused = lambda a, x: torch.sparse.mm(a, x, "amax")
        return torch_with_gradients(fused, peers.torch_csr(load()), *inputs())

    makers = {
        "jax": lambda: Jitted(with_gradients(segment_maximum), edges(), *inputs()),
        "torch": torch and in_torch,
        "ndsparse": lambda: Jitted(ours, peers.bcsr(ndsparse, load()), *inputs()),
    }
    return harness.Row("maximum", name, makers)


def scattered(side, rng):
    """Independent cells, so that most sites have no neighbour."""
    return rng.random((side,) * 3, np.float32)


def surface(side, rng):
    """The distance from a sphere, whose nearest cells have neighbours as a scanned object's do."""
    offsets = np.indices((side,) * 3, np.float32).T - side / 2 + rng.random(3, np.float32)
    radius = side * np.sqrt(side * OCCUPANCY / (4 * np.pi * 1.5))
    return np.abs(np.linalg.norm(offsets, axis=-1) - radius)


def conv_row(shape_of, options, batch=2):
    side = 16 * max(1, round(4 * options.scale ** (1 / 3)))
    count, grid = int(OCCUPANCY * side**3), (side,) * 3
    kernel = features(0, 3, 3, 3, CHANNELS, CHANNELS) / CHANNELS
    values = lambda seed: features(seed, batch, count, CHANNELS)

    @functools.cache
    def sites():
        rng = np.random.default_rng(options.seed)
        cells = [np.argpartition(shape_of(side, rng), count, None)[:count] for _ in range(batch)]
        indices = np.stack(np.unravel_index(np.sort(cells), grid), -1).astype(np.int32)
        return ndsparse.BCOO((values(1), indices), shape=(batch, *grid, CHANNELS))

    def dense():
        def run(mask, cotangent, x, kernel):
            numbers = ("NXYZC", "XYZIO", "NXYZC")
            layer = lambda *a: lax.conv_general_dilated(*a, (1, 1, 1), "SAME", None, None, numbers)
            y, pull = jax.vjp(layer, x, kernel)
            for_x, for_kernel = pull(cotangent)
            return y * mask, for_x * mask, for_kernel

        spread = lambda data: sites().with_data(data).todense()
        mask = spread(np.ones((batch, count, 1), bool))
        return Jitted(run, mask, spread(values(2)), spread(values(1)), kernel)

    def sparse(plan):
        def layer(structure, data, kernel):
            x, plan = structure
            x = x.with_data(data)
            return (plan(x, kernel) if plan else ndsparse.conv(x, kernel, submanifold=True)).data

        return Jitted(with_gradients(layer), (sites(), plan), values(2), values(1), kernel)

    makers = {
        "jax_dense": dense,
        "ndsparse": lambda: sparse(None),
        "ndsparse_planned": lambda: sparse(ndsparse.ConvPlan(sites(), (3, 3, 3), submanifold=True)),
    }
    return harness.Row("conv", shape_of.__name__, makers, variant=f"{batch}x{side}^3")


def rows(options):
    graphs = {path.name.split(".")[0]: (edge_list, path) for path in options.edges}
    graphs["powerlaw"] = workloads.powerlaw, options.scale
    loaders = {
        name: functools.cache(peers.bound(*source, options.seed)) for name, source in graphs.items()
    }
    return [
        *(
            row(name, load)
            for row in (attention_row, maximum_row)
            for name, load in loaders.items()
        ),
        *(conv_row(shape_of, options) for shape_of in (scattered, surface)),
    ]


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--edges", type=Path, nargs="+", default=[], help="edge lists of more graphs")
    options = cli.parse_args()
    harness.run(rows(options), options)


if __name__ == "__main__":
    main()
