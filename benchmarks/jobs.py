"""Whole jobs, beside what their users would write without ndsparse. harness.py explains the output.

Every job computes gradients. `ragged` and `epoch` run on the graphs of a folder in the TU format
(`--graphs`), or else on synthetic ones with a like spread of sizes. For one more peer:
pip install torch_geometric.
"""

import functools
import sys
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse as sp
import workloads
from harness import Row
from peers import GPU, Jitted, tensor, torch
from workloads import normal, with_int32

import ndsparse as nd

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from tu_graphs import load_graphs

pyg = peers.optional("torch_geometric")
# The dense products of a GPU round to TF32 or bfloat16.
TOLERANCE = 2e-2
if torch:
    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX's products do by default


def averaging(m):
    """The matrix that takes each node to the mean of itself and its neighbours."""
    m = sp.csr_array(m + sp.eye_array(m.shape[0]))
    return with_int32(sp.diags_array(1 / m.sum(1)) @ m)


# Three graph convolutions


def gcn_weights(rng, width):
    return [normal(rng, width, width, scale=(2 / width) ** 0.5) for _ in range(3)]


def gcn_loss(weights, h, spread, relu=jax.nn.relu):
    for weight in weights:
        h = relu(spread(h @ weight))
    return (h * h).sum()


@jax.grad
def gcn_by_ndsparse(weights, a, h):
    return gcn_loss(weights, h, lambda z: a @ z)


@jax.grad
def gcn_by_segments(weights, rows, columns, values, h):
    total = functools.partial(jax.ops.segment_sum, num_segments=len(h), indices_are_sorted=True)
    return gcn_loss(weights, h, lambda z: total(values[:, None] * z[columns], rows))


def gcn_by_torch(weights, m, x):
    a, transpose, h = peers.torch_csr(m), peers.torch_csr(with_int32(m.T)), tensor(x)
    leaves = [tensor(weight).requires_grad_() for weight in weights]

    class Spread(torch.autograd.Function):
        """torch's own backward pass would build the transpose at every step."""

        forward = staticmethod(lambda _, z: a @ z)
        backward = staticmethod(lambda _, cotangent: transpose @ cotangent.contiguous())

    return lambda: torch.autograd.grad(gcn_loss(leaves, h, Spread.apply, torch.relu), leaves)


def gcn_peers(problem):
    """`problem()` gives the weights, one SciPy matrix and the features."""

    def segments():
        weights, m, x = problem()
        return Jitted(gcn_by_segments, weights, *m.tocoo().coords, m.data, x)

    return {
        "jax_segments": segments,
        "torch": torch and (lambda: gcn_by_torch(*problem())),
        "torch_graph": torch and GPU and (lambda: peers.as_cuda_graph(gcn_by_torch(*problem()))),
    }


def gcn(options):
    @functools.cache
    def problem():
        rng = np.random.default_rng(options.seed)
        m = averaging(workloads.powerlaw(options.scale, options.seed))
        return gcn_weights(rng, 128), m, normal(rng, m.shape[0], 128)

    def ours(prepare):
        weights, m, x = problem()
        return Jitted(gcn_by_ndsparse, weights, prepare(peers.bcsr(nd, m)), x)

    makers = {
        **gcn_peers(problem),
        "ndsparse": lambda: ours(nd.BCSR.prepare),
        "ndsparse_unprepared": lambda: ours(lambda a: a),
    }
    return [Row("gcn", "powerlaw", makers, tolerance=TOLERANCE)]


# Many small graphs


def synthetic_graphs(rng, count=600):
    """Chains with chords between near nodes, like proteins: about 32 nodes of degree 4."""
    for size in np.clip(rng.gamma(4.5, 7.2, count), 2, 128).astype(int):
        first = np.tile(np.arange(size), 2)
        second = first + np.concatenate([np.ones(size, int), rng.integers(2, 6, size)])
        ends = np.stack([first, second])[:, second < size]
        m = sp.coo_array((np.ones(ends.shape[1]), ends), (size, size))
        yield m + m.T


@functools.cache
def small_graphs(folder, seed):
    rng = np.random.default_rng(seed)
    graphs = [averaging(g) for g in (load_graphs(folder)[0] if folder else synthetic_graphs(rng))]
    return gcn_weights(rng, 64), graphs, [normal(rng, g.shape[0], 64) for g in graphs]


def name_of_graphs(options):
    return options.graphs.name if options.graphs else "synthetic"


def ragged(options):
    """One step on all the graphs. The peers too join them along a diagonal, and pad nothing."""

    def repeated():
        weights, graphs, features = small_graphs(options.graphs, options.seed)
        copies = max(1, round(options.scale))
        return weights, graphs * copies, features * copies

    @functools.cache
    def joined():
        weights, graphs, features = repeated()
        return weights, with_int32(sp.block_diag(graphs)), np.concatenate(features)

    def ours():
        weights, graphs, features = repeated()
        batch = nd.pack(graphs)
        return Jitted(gcn_by_ndsparse, weights, batch.matrix, batch.pack(features))

    makers = {**gcn_peers(joined), "ndsparse": ours}
    return [Row("ragged", name_of_graphs(options), makers, tolerance=TOLERANCE)]


def epoch_by_segments(weights, graphs, features, batches):
    """Each batch is joined on the host, and padded to one shape so that the step compiles once."""
    weights, step = jax.device_put(weights), jax.jit(gcn_by_segments)
    graphs = [g.tocoo() for g in graphs]
    rows = max(sum(graphs[i].shape[0] for i in ids) for ids in batches)
    nse = max(sum(graphs[i].nnz for i in ids) for ids in batches)

    def join(parts, length, spare=0):
        out = np.empty((length, *parts[0].shape[1:]), parts[0].dtype)
        used = sum(map(len, parts))
        np.concatenate(parts, out=out[:used])
        out[used:] = spare
        return out

    def gradients(ids):
        chosen = [graphs[i] for i in ids]
        starts = np.cumsum([0, *(g.shape[0] for g in chosen)]).tolist()
        shifted = lambda axis: [g.coords[axis] + s for g, s in zip(chosen, starts, strict=False)]
        ends = [join(shifted(axis), nse, rows - 1) for axis in (0, 1)]
        values, h = join([g.data for g in chosen], nse), join([features[i] for i in ids], rows)
        return step(weights, *ends, values, h)

    return lambda: list(map(gradients, batches))


def epoch_by_pyg(weights, graphs, features, batches):
    leaves = [tensor(weight).requires_grad_() for weight in weights]
    data = [
        pyg.data.Data(*map(torch.tensor, (x, np.array(g.tocoo().coords, np.int64), g.data)))
        for g, x in zip(graphs, features, strict=True)
    ]

    def gradients(ids):
        batch = pyg.data.Batch.from_data_list([data[i] for i in ids]).to(leaves[0].device)
        (rows, columns), values = batch.edge_index, batch.edge_attr[:, None]
        spread = lambda z: pyg.utils.scatter(values * z[columns], rows, dim_size=len(z))
        return torch.autograd.grad(gcn_loss(leaves, batch.x, spread, torch.relu), leaves)

    return lambda: list(map(gradients, batches))


def epoch_by_ndsparse(weights, graphs, features, batches):
    whole = nd.pack(graphs)
    weights, x, capacity = jax.device_put(weights), whole.pack(features), whole.capacity(batches)

    @jax.jit
    def gradients(weights, whole, x, ids):
        batch, h = whole.take(ids, x, **capacity)
        return gcn_by_ndsparse(weights, batch.matrix, h)

    return lambda: [gradients(weights, whole, x, ids) for ids in batches]


def epoch(options):
    """Shuffled mini-batches, with the time to put each one together."""

    def maker(run):
        weights, graphs, features = small_graphs(options.graphs, options.seed)
        size = min(60, len(graphs))
        order = np.random.default_rng(options.seed).permutation(len(graphs))
        return run(weights, graphs, features, order[len(order) % size :].reshape(-1, size))

    makers = {
        "jax_segments": lambda: maker(epoch_by_segments),
        "pyg": pyg and (lambda: maker(epoch_by_pyg)),
        "ndsparse": lambda: maker(epoch_by_ndsparse),
    }
    return [Row("epoch", name_of_graphs(options), makers, tolerance=TOLERANCE)]


# Additive attention, written with the general operations


def gat_by_ndsparse(inputs, graph):
    h, own, other = inputs
    ones = jnp.ones_like(own.T)
    left, right = jnp.stack([own.T, ones], -1), jnp.stack([ones, other.T], -2)
    scores = nd.sampled_matmul(left, right, pattern=graph).map_values(jax.nn.leaky_relu)
    return ((nd.softmax(scores) @ h.swapaxes(0, 1)) ** 2).sum()


def gat_by_segments(inputs, rows, columns):
    h, own, other = inputs
    by_row = {"segment_ids": rows, "num_segments": len(h), "indices_are_sorted": True}
    scores = jax.nn.leaky_relu(own[rows] + other[columns])
    scores -= jax.lax.stop_gradient(jax.ops.segment_max(scores, **by_row))[rows]
    shares = jnp.exp(scores) / jax.ops.segment_sum(jnp.exp(scores), **by_row)[rows]
    return (jax.ops.segment_sum(shares[..., None] * h[columns], **by_row) ** 2).sum()


def gat_by_pyg(inputs, m):
    rows, columns = (tensor(x).long() for x in m.tocoo().coords)
    h, own, other = leaves = [tensor(x).requires_grad_() for x in inputs]

    def gradients():
        scores = torch.nn.functional.leaky_relu(own[rows] + other[columns])
        shares = pyg.utils.softmax(scores, rows, num_nodes=len(h))
        out = pyg.utils.scatter(shares[..., None] * h[columns], rows, dim_size=len(h))
        return torch.autograd.grad((out**2).sum(), leaves)

    return gradients


def gat(options):
    """Four heads of width 32."""

    @functools.cache
    def problem():
        rng = np.random.default_rng(options.seed)
        m = averaging(workloads.powerlaw(options.scale / 2, options.seed))
        n = m.shape[0]
        return (1 + normal(rng, n, 4, 32), normal(rng, n, 4), normal(rng, n, 4)), m

    segments = lambda inputs, m: Jitted(jax.grad(gat_by_segments), inputs, *m.tocoo().coords)
    ours = lambda inputs, m: Jitted(jax.grad(gat_by_ndsparse), inputs, peers.bcsr(nd, m).prepare())
    makers = {
        "jax_segments": lambda: segments(*problem()),
        "pyg": pyg and (lambda: gat_by_pyg(*problem())),
        "ndsparse": lambda: ours(*problem()),
    }
    return [Row("gat", "powerlaw", makers, tolerance=TOLERANCE)]


# A submanifold convolution of 3 x 3 x 3 on a surface


def surface(scale):
    """The shape of a volume, and the sorted sites of a wavy sheet in it."""
    side = round(128 * scale**0.5)
    y, z = np.indices((side, side))
    x = (40 + 30 * np.sin(y / 19) * np.cos(z / 23)).astype(int)
    return (80, side, side), np.unique(np.stack([x, y, z], -1).reshape(-1, 3), axis=0).astype("i")


def conv_by_gathers(values, kernel, shape, sites):
    """A table of each site's 27 neighbours, one gather and one dense product for each pass."""
    numbers = np.full(np.add(shape, 2), len(sites), np.int32)
    numbers[tuple(sites.T + 1)] = np.arange(len(sites))
    table = np.stack([numbers[tuple((sites + tap).T)] for tap in np.ndindex(3, 3, 3)], 1)

    def gradients(values, kernel, table):
        patches = lambda v: jnp.pad(v, [(0, 1), (0, 0)])[table].reshape(len(v), -1)
        flat = lambda k: k.reshape(-1, k.shape[-1])
        cotangent = 2 * patches(values) @ flat(kernel)
        backwards = jnp.flip(kernel, (0, 1, 2)).mT
        return patches(cotangent) @ flat(backwards), patches(values).T @ cotangent

    return Jitted(gradients, values, kernel, table)


def conv_by_ndsparse(values, kernel, shape, sites):
    def loss(values, kernel, plan, x):
        return (plan(x.with_data(values), kernel).data.astype(np.float32) ** 2).sum()

    x = nd.BCOO((values, sites), shape=(*shape, values.shape[1]))
    plan = nd.ConvPlan(x, (3, 3, 3), submanifold=True)
    return Jitted(jax.grad(loss, (0, 1)), values, kernel, plan, x)


def conv(options):
    def maker(run, channels):
        rng, (shape, sites) = np.random.default_rng(options.seed), surface(options.scale)
        values = 1 + normal(rng, len(sites), channels)
        kernel = 0.01 + normal(rng, 3, 3, 3, channels, channels, scale=0.05)
        dtype = jnp.bfloat16 if GPU else jnp.float32
        return run(jnp.asarray(values, dtype), jnp.asarray(kernel, dtype), shape, sites)

    ways = {"jax_gather": conv_by_gathers, "ndsparse": conv_by_ndsparse}
    makers = lambda n: {name: functools.partial(maker, run, n) for name, run in ways.items()}
    return [Row("conv", f"{n} channels", makers(n), tolerance=TOLERANCE) for n in (32, 128)]


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--graphs", type=Path, help="a folder in the TU format, such as ENZYMES")
    options = cli.parse_args()
    harness.run([row for job in (ragged, epoch, gcn, gat, conv) for row in job(options)], options)


if __name__ == "__main__":
    main()
