"""Programs that between them use every native kernel, with sound operands."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse as nd
from ndsparse._kernels.solvers.primitives import label_rows
from ndsparse._kernels.spatial import primitives as spatial
from ndsparse._kernels.spmm import choose


def small_integers(rng, *shape):
    """Sums of these are exact in any order."""
    return rng.integers(-3, 4, shape, np.int8).astype(np.float32)


def sound_array(rng, format, index, batch, extents, nse):
    """Ragged, with padding in every element, a long first line and many empty ones."""
    indices = np.full((batch, nse, len(extents)), extents, index)
    for element in indices:
        count = rng.integers(nse * 7 // 8, nse)
        cells = rng.integers(extents, size=(count, len(extents)))
        cells[: count // 16, 0] = 0
        cells[count // 2 :, 0] //= 4
        cells = np.unique(cells[cells[:, 0] % 5 < 4], axis=0)
        element[: len(cells)] = cells
    data = np.where(indices[..., 0] < extents[0], small_integers(rng, batch, nse), 0)
    if format == "bcoo":
        return nd.BCOO((data, indices), shape=(batch, *extents))
    indptr = [np.searchsorted(rows, np.arange(extents[0] + 1)) for rows in indices[..., 0]]
    return nd.BCSR((data, indices[..., 1], np.array(indptr, index)), shape=(batch, *extents))


class Layout(NamedTuple):
    format: str
    index: str
    batch: int
    rows: int
    columns: int
    nse: int

    def __str__(self):
        return f"{self.format}-{self.index}-{self.batch}x{self.nse}"

    def array(self, rng, extents=None, nse=None):
        extents = extents or (self.rows, self.columns)
        return sound_array(rng, self.format, self.index, self.batch, extents, nse or self.nse)

    def dense(self, rng, *shape):
        return small_integers(rng, self.batch, *shape)


def with_gradients(function, *values):
    result, pull = jax.vjp(function, *values)
    return result, pull(jnp.ones_like(result))


# Each family gives a function of one batch element, and sound operands for the whole batch.


def dense_products(rng, layout):
    def function(a, prepared, dense):
        results = []
        for x, y in dense:
            b = a.astype(x.dtype)
            results += [b @ x, b.T @ y, nd.sampled_matmul(y, x.T, pattern=b)]
        x, y = dense[1]
        scaled = nd.addmm(y, a, x, alpha=2, beta=3), nd.addmm(x, a.T, y, alpha=2, beta=3)
        return results, scaled, prepared.T @ y, a @ jnp.stack([x, x])

    kinds = [(1, np.float32), (8, np.float32), (33, np.float32), (64, jnp.bfloat16)]
    sizes = layout.columns, layout.rows
    dense = [[layout.dense(rng, n, width).astype(dtype) for n in sizes] for width, dtype in kinds]
    return function, (layout.array(rng), layout.array(rng).prepare(), dense)


def tiled_layers(rng, layout):
    """A corrupt element sends the whole batch to the other kernels, so these must round alike."""

    def function(a, prepared, x, y):
        products = [
            (
                b @ x.astype(b.dtype),
                b.T @ y.astype(b.dtype),
                nd.sampled_matmul(y.astype(b.dtype), x.T.astype(b.dtype), b),
            )
            for b in (a, a.astype(jnp.bfloat16))
        ]
        q, k = (z[:, None, :16].astype(np.float16) / 16 for z in (y, x))
        terms = {"bias": a[..., None] / 8, "dropout": 0.25, "key": jax.random.key(0)}
        return products, [
            with_gradients(
                lambda *x, b=b, options=options: nd.attention(*x, b, **options) / 64, q, k, k
            )
            for b, options in ((a, terms), (prepared, {}))
        ]

    dense = layout.dense(rng, layout.columns, 72), layout.dense(rng, layout.rows, 72)
    return function, (layout.array(rng), layout.array(rng).prepare(), *dense)


def pruned_layers(rng, layout):
    """So full and so wide that a GPU passes the dense operand through shared memory."""

    def function(a, x, y):
        return a @ x, a.T @ y, nd.addmm(y, a, x, alpha=2, beta=3)

    dense = layout.dense(rng, layout.columns, 580), layout.dense(rng, layout.rows, 580)
    a = layout.array(rng)
    assert choose._panels_pay(choose.Sizes(a.shape[-2:], a.nse, 580, a.dtype, layout.batch))
    return function, (a, *dense)


def rearrangements(rng, layout):
    # A check would keep bad picks from the kernels.
    mode = "promise_in_bounds"

    def function(a, b, rows, columns):
        buffers = (a.data, a.indices, a.indptr) if a.format == "bcsr" else (a.data, a.indices)
        wide = a.with_data(jnp.repeat(a.data[:, None], 16, 1), n_dense=1)
        return {
            "constructed": type(a)(buffers, shape=a.shape, check=False),
            "converted": a.to_bcoo() if a.format == "bcsr" else a.to_bcsr(),
            "merged": (a + b, a * b, nd.maximum(a, b)),
            "sorted": (a.T, wide.transpose((1, 0, 2)), a.sum(0), wide.max(0)),
            "summed in place": nd.map_indices(wide, lambda i, j: (j // 2, i // 2)),
            "picked": (nd.take(a, rows, 0, nse=2 * a.nse, mode=mode), a[2:, 1:-2]),
            "reversed columns": a[:, np.arange(a.shape[1] - 1, -1, -1)],
            "cells": a.at[rows, columns].get(mode=mode),
            "submatrix": a.at[jnp.ix_(rows, columns)].get(mode="fill", nse=a.nse),
            "reduced": (a.sum(1), a.max(1), a.diagonal(), nd.tril(a)),
            "dense": nd.BCOO.fromdense(
                rows[:, None] % 3 * (columns[None, :5] % 2), nse=5 * len(rows)
            ),
            "laid out": a[:30, :30].todense(),
            "wide rows": nd.take(a.astype(np.int32), rows, 0, nse=2 * a.nse, mode=mode),
            "joined": (nd.concatenate([a, b]), nd.concatenate([a, b], 1)),
        }

    side = min(layout.rows, layout.columns)
    picks = rng.integers(1, side, (2, layout.batch, side // 3), layout.index)
    return function, (layout.array(rng), layout.array(rng), *picks)


def contractions(rng, layout):
    def function(a, x, y):
        edges = a.with_data(a.data[:, None] * jnp.ones((1, 8)), n_dense=1)

        def messages(data, x):
            return nd.einsum("ijc,jc->ic", edges.with_data(data), x)

        def blocks(size, width, dtype):
            data = jnp.tile(a.data[:, None, None], (1, size, size)).astype(dtype)
            wide = jnp.tile(x[:, :size, None], (1, 1, width)).astype(dtype)
            product = lambda data, x: nd.einsum("ijab,jbk->iak", a.with_data(data, n_dense=2), x)
            return with_gradients(product, data, wide)

        return (
            with_gradients(messages, edges.data, x),
            nd.einsum("ijc,ic,jc->ij", edges, y, x),
            [blocks(3, 1, np.float32), blocks(2, 33, np.float32), blocks(8, 8, jnp.bfloat16)],
            [blocks(4, 1, np.float32), blocks(5, 4, np.float32), blocks(5, 1, np.complex64)],
        )

    dense = layout.dense(rng, layout.columns, 8), layout.dense(rng, layout.rows, 8)
    return function, (layout.array(rng, nse=layout.nse // 2), *dense)


def prefetched_contractions(rng, layout):
    """A CPU reads indices ahead of their turn once the operands outgrow its caches."""

    def function(a, y):
        blocks = a.with_data(jnp.tile(a.data[:, None, None], (1, 8, 8)), n_dense=2)
        edges = a.with_data(blocks.data[:, 0], n_dense=1)
        return nd.einsum("ijab,ia->jb", blocks, y), edges.sum(0)

    return function, (layout.array(rng).prepare(), layout.dense(rng, layout.rows, 8))


def mini_batches(rng, layout):
    def take(batch, ids, x):
        chosen, h = batch.take(ids, x, rows=layout.rows, nse=layout.nse)
        return chosen.matrix, h

    def function(*operands):
        # The handler that chooses the graphs has no batch axes, so only a loop reaches it.
        return take(*operands), jax.custom_batching.sequential_vmap(take)(*operands)

    def packed():
        graphs = sound_array(rng, "bcsr", layout.index, 4, (layout.rows // 4,) * 2, layout.nse // 4)
        return nd.pack(graphs, rows=layout.rows, nse=layout.nse)

    batches = jax.tree.map(lambda *x: np.stack(x), *(packed() for _ in range(layout.batch)))
    ids = rng.integers(0, 4, (layout.batch, 3), layout.index)
    return function, (batches, ids, layout.dense(rng, layout.rows, 400))


def point_searches(rng, layout):
    """The kernels themselves, since the operations refuse bad groups and positions before them."""

    def function(points, others, groups, shifts, a):
        # The indices of `a` are what goes bad. They choose groups, and make positions of any bits.
        numbers = a.indices.reshape(a.nse, -1)[: len(points), -1]
        is_sound = (numbers >= 0) & (numbers < layout.columns)
        groups = jnp.where(is_sound, groups, numbers).astype(np.int32)
        noise = jax.lax.bitcast_convert_type(numbers.astype(np.int32) * 0x01234567, np.float32)
        points = jnp.where(is_sound[:, None], points, noise[:, None])
        sure, limit = jnp.full(2, 9, points.dtype), jnp.asarray(4, points.dtype)
        own = spatial.Search(points, groups, points, groups, shifts, sure)
        other = own._replace(queries=others, query_groups=groups[: len(others)])
        return [
            (
                *spatial.points_within(x, limit, x is own, 9 * len(points)),
                *spatial.nearest_points(x, x is own, k),
            )
            for x, k in ((own, 5), (other, 40))
        ]

    n, dtype = layout.nse // 40 + 9, np.dtype(layout.index.replace("int", "float"))
    points, others = (
        rng.integers(16, size=(layout.batch, m, 3)).astype(dtype) for m in (n, n // 2)
    )
    shifts = np.full((layout.batch, 2, 3, 32), np.inf, dtype)
    shifts[..., :27] = 16 * ((np.indices((3, 3, 3)).reshape(3, -1) + 1) % 3 - 1)
    groups = rng.integers(-1, 2, (layout.batch, n))
    return function, (points, others, groups, shifts, layout.array(rng))


def long_keys(rng, layout):
    """No machine word holds these coordinates, so sorts take several rounds."""

    def function(a, b):
        return a + b, a * b, a.transpose((2, 1, 0)), a.sum(1), a.max(1)

    return function, [layout.array(rng, (2**30, 2**29, 2**28)) for _ in range(2)]


def right_factor(rng, layout, columns):
    return layout.array(rng, (layout.columns, columns), layout.nse // 16 + 9)


def sparse_products(rng, layout):
    def function(a, b, mask, narrow):
        whole = nd.matmul(a, b, nse=8 * a.nse)
        sampled = lambda x, y: nd.sampled_matmul(a.with_data(x), b.with_data(y), pattern=mask).data
        dense = lambda x, y: nd.matmul(a.with_data(x), narrow.with_data(y), dense_output=True)
        return (
            whole,
            nd.matmul(a, b, top_k=3),
            with_gradients(sampled, a.data, b.data),
            with_gradients(dense, a.data, narrow.data),
        )

    factors = [right_factor(rng, layout, columns) for columns in (layout.columns, 24)]
    return function, (layout.array(rng), factors[0], layout.array(rng), factors[1])


def planned_products(rng, layout):
    """The plan itself goes bad. Terms that its pattern lacks may end up in any batch element."""

    def function(plan, x, y):
        return with_gradients(lambda x, y: plan(x, y).data, x, y)

    a, b = layout.array(rng), right_factor(rng, layout, layout.rows)
    plan = jax.jit(jax.vmap(functools.partial(nd.ProductPlan, nse=8 * a.nse)))(a, b)
    return function, (plan, a.data, b.data)


def graph_layers(rng, layout):
    def function(a, prepared, q, k, v):
        half = jnp.bfloat16
        attend = lambda pattern: functools.partial(nd.attention, pattern=pattern)
        return {
            "attention": [with_gradients(attend(x), q / 4, k / 4, v) for x in (a, prepared)],
            "biased attention": with_gradients(
                lambda q, edges: nd.attention(
                    q, k / 4, v, a, bias=edges, dropout=0.25, key=jax.random.key(0)
                ),
                q / 4,
                q[:, None, :, 0] * k[None, :, :, 0] / 16,
            ),
            "half attention": with_gradients(attend(a), *(x.astype(half) / 4 for x in (q, k, v))),
            "softmax": nd.softmax(a),
            "extremum": nd.matmul(a, v[:, 0], reduce="max"),
            "min-plus": nd.matmul(
                a.astype(half), v[:, 0].astype(half), reduce="min", combine="add"
            ),
        }

    sizes = layout.rows, layout.columns, layout.columns
    dense = [layout.dense(rng, n, 2, 16) for n in sizes]
    return function, (layout.array(rng), layout.array(rng).prepare(), *dense)


def convolutions(rng, layout):
    def function(a, kernel):
        x = a.with_data(jnp.repeat(a.data[:, None], 5, 1), n_dense=1)
        plan = nd.ConvPlan(x, (3, 3), submanifold=True)

        def gradients(kernel, dtype, groups=1):
            layer = lambda data, w: plan(x.with_data(data), w, feature_group_count=groups).data
            return with_gradients(layer, x.data.astype(dtype), kernel.astype(dtype))

        depthwise = gradients(kernel[:, :, :1, :5], np.float32, groups=5)
        wide = lambda data, w: plan(x.with_data(data), w).data
        widened = jnp.tile(x.data, (1, 8)), jnp.tile(kernel, (1, 1, 8, 8))
        return (
            gradients(kernel, np.float32),
            gradients(kernel, jnp.bfloat16),
            with_gradients(wide, *(z.astype(jnp.bfloat16) for z in widened)),
            depthwise,
        )

    return function, (layout.array(rng, nse=layout.nse // 4), layout.dense(rng, 3, 3, 5, 9))


def solvers(rng, layout):
    """Incomplete factors take the matrix's own indices, and a schedule that is made from them."""

    def function(a, b):
        rows = a.to_bcsr()
        rows, shift = rows.with_data(rows.data / 512), nd.eye(side, format="bcsr")
        options = {"unit_diagonal": True, "check": False}
        return (
            nd.linalg.solve_triangular(rows, b, lower=True, **options),
            nd.linalg.solve_triangular(rows, b[:, 0], transpose=True, **options),
            nd.linalg.ilu0(rows + shift, check=False).solve(b),
            # Without the shift most pivots are missing.
            jnp.isfinite(nd.linalg.ilu0(rows, check=False).solve(b)),
            label_rows(rows.indices, rows.indptr, above=True),
            label_rows(rows.indices, rows.indptr, above=False),
        )

    side = min(layout.rows, layout.columns)
    return function, (
        layout.array(rng, (side, side), min(layout.nse, side**2 // 2)),
        layout.dense(rng, side, 3),
    )
