"""Everyday operations in every split of the axes, beside the same work by hand in `jax.numpy`.

harness.py explains the output. Each row is timed forward, and with the gradient for the values.
The hand-written code takes a list of coordinates, and gives a dense result where that is simpler.
With `--bandwidth`, the share of the roofline counts reading the array and writing as much again.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import compare
import harness
import jax
import jax.numpy as jnp
import numpy as np
from harness import Row
from peers import Jitted

import ndsparse as nd

WIDTH = 16


class Split(NamedTuple):
    extents: tuple[int, ...]
    format: str = "bcoo"
    batch: int = 0
    is_shared: bool = False
    channels: tuple[int, ...] = ()


def splits(scale):
    side = lambda base, rank: (round(base * scale ** (1 / rank)),) * rank
    matrix, elements = (round(16384 * scale),) * 2, round(64 * scale)
    return {
        "bcoo": Split(matrix),
        "bcsr": Split(matrix, "bcsr"),
        "batch": Split((256, 256), "bcsr", elements),
        "shared": Split((256, 256), "bcoo", elements, is_shared=True),
        "dense axes": Split(matrix, "bcsr", channels=(8,)),
        "3 axes": Split(side(192, 2)[:1] * 3),
        "4 axes": Split(side(32, 3)[:1] * 4),
    }


def random_array(split, scale, seed):
    rng, batch = np.random.default_rng(seed), (split.batch,) if split.batch else ()
    nse = round(2**18 * scale) // max(split.batch, 1)
    draw = lambda: np.sort(rng.choice(math.prod(split.extents), nse, replace=False))
    cells = np.stack([draw() for _ in range(1 if split.is_shared else max(split.batch, 1))])
    indices = np.stack(np.unravel_index(cells if batch else cells[0], split.extents), -1)
    data = rng.random((*batch, nse, *split.channels), np.float32)
    a = nd.BCOO((data, indices), shape=(*batch, *split.extents, *split.channels))
    return a.to_bcsr() if split.format == "bcsr" else a


def fibres(indices, extents, axis):
    """For each entry, its number among the cells of the other axes; and how many those are."""
    kept = [i for i in range(len(extents)) if i != axis % len(extents)]
    sizes = [extents[i] for i in kept]
    return jnp.ravel_multi_index([indices[:, i] for i in kept], sizes, "clip"), math.prod(sizes)


def per_entry(x, data):
    return x.reshape(x.shape + (1,) * (data.ndim - x.ndim))


def weights(size, *rest):
    return jnp.linspace(0.5, 1.5, size * math.prod(rest)).reshape(size, *rest)


def contract_by_hand(axis, data, indices, extents):
    terms = data[..., None] * weights(extents[axis], WIDTH)[per_entry(indices[:, axis], data)]
    return jax.ops.segment_sum(terms, *fibres(indices, extents, axis))


def softmax_by_hand(data, indices, extents):
    ids, count = fibres(indices, extents, -1)
    powers = jnp.exp(data - jax.lax.stop_gradient(jax.ops.segment_max(data, ids, count))[ids])
    return powers / jax.ops.segment_sum(powers, ids, count)[ids]


def transpose_by_hand(data, indices, extents):
    order = jnp.argsort(indices[:, -1], stable=True)
    return Listed(data[order], jnp.roll(indices[order], 1, -1), (extents[-1], *extents[:-1]))


def slice_by_hand(data, indices, extents):
    kept = jnp.flatnonzero(indices[:, -1] < extents[-1] // 2, size=len(data), fill_value=len(data))
    values = data.at[kept].get(mode="fill", fill_value=0)
    return Listed(values, indices.at[kept].get(mode="fill"), (*extents[:-1], extents[-1] // 2))


def add_flipped_by_hand(data, indices, extents):
    both = jnp.concatenate([indices, indices.at[:, 0].set(extents[0] - 1 - indices[:, 0])])
    order = jnp.lexsort(both.T[::-1])
    both, values = both[order], jnp.concatenate([data, data])[order]
    slots = jnp.cumsum((both != jnp.roll(both, 1, 0)).any(1)) - 1
    sums = jax.ops.segment_sum(values, slots, len(both))
    return Listed(sums, jnp.zeros_like(both).at[slots].set(both), extents)


def last(a):
    return a.n_batch + a.n_sparse - 1


def contract(axis, a):
    return nd.tensordot(a, weights(a.shape[axis], WIDTH), ([axis], [0]))


# By name: ndsparse's spelling, and the same for one batch element's data, indices and extents.
OPERATIONS = {
    "sum last": (
        lambda a: a.sum(last(a)),
        lambda d, i, n: jax.ops.segment_sum(d, *fibres(i, n, -1)),
    ),
    "sum first": (
        lambda a: a.sum(a.n_batch),
        lambda d, i, n: jax.ops.segment_sum(d, *fibres(i, n, 0)),
    ),
    "max last": (
        lambda a: a.max(last(a)),
        lambda d, i, n: jax.ops.segment_max(d, *fibres(i, n, -1)).clip(0),
    ),
    "scale": (
        lambda a: a * weights(a.shape[last(a)], *[1] * a.n_dense),
        lambda d, i, n: d * per_entry(weights(n[-1])[i[:, -1]], d),
    ),
    "tanh": (nd.tanh, lambda d, i, n: jnp.tanh(d)),
    "contract last": (lambda a: contract(last(a), a), functools.partial(contract_by_hand, -1)),
    "contract first": (lambda a: contract(a.n_batch, a), functools.partial(contract_by_hand, 0)),
    "softmax": (lambda a: nd.softmax(a, axis=last(a)), softmax_by_hand),
    "transpose": (lambda a: nd.moveaxis(a, last(a), a.n_batch), transpose_by_hand),
    "slice": (lambda a: a[(*[slice(None)] * last(a), slice(a.shape[last(a)] // 2))], slice_by_hand),
    "add": (lambda a: a + nd.flip(a, a.n_batch), add_flipped_by_hand),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Listed:
    """A sparse result by hand."""

    data: jax.Array
    indices: jax.Array
    extents: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def cells(name, result):
    """What is compared. Code by hand that keeps the pattern returns its values alone."""
    if isinstance(result, Listed):
        n_batch, shape = result.indices.ndim - 2, result.data.shape
        shape = (*shape[:n_batch], *result.extents, *shape[n_batch + 1 :])
        return compare.from_bcoo(result.data, result.indices, shape)
    keeps_pattern = name in ("scale", "tanh", "softmax")
    return result.data if keeps_pattern and isinstance(result, nd.SparseArray) else result


def prepared(function, data, operand, backward):
    def loss(data, operand):
        result = function(data, operand)
        return ((result if isinstance(result, jax.Array) else result.data) ** 2).sum()

    return Jitted(jax.value_and_grad(loss) if backward else function, data, operand)


def survey(options):
    array_of = functools.lru_cache(1)(
        lambda split: random_array(split, options.scale, options.seed)
    )

    def ours(function, split, backward):
        a = array_of(split)
        return prepared(lambda data, a: function(a.with_data(data)), a.data, a, backward)

    def by_hand(function, split, backward):
        a = array_of(split).to_bcoo()
        function = functools.partial(lambda f, d, i: f(d, i, split.extents), function)
        if split.batch:
            function = jax.vmap(function, (0, None if split.is_shared else 0))
        return prepared(function, a.data, a.indices[0] if split.is_shared else a.indices, backward)

    return [
        Row(
            name,
            label,
            {
                "by_hand": functools.partial(by_hand, theirs, split, backward),
                "ndsparse": functools.partial(ours, own, split, backward),
            },
            judged=functools.partial(cells, name),
            variant="backward" if backward else "forward",
            compulsory_bytes=lambda split=split: 2 * array_of(split).nbytes,
        )
        for label, split in splits(options.scale).items()
        for name, (own, theirs) in OPERATIONS.items()
        for backward in (False, True)
    ]


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    harness.run(survey(options), options)
