"""The ways in which the buffers of a batch of sparse arrays can go bad."""

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse as nd


def is_sparse(x):
    return isinstance(x, nd.SparseArray)


def padding_of(a):
    if a.format == "bcsr":
        return np.arange(a.nse) >= np.asarray(a.indptr)[..., -1:]
    extents, indices = a.shape[a.n_batch : a.ndim - a.n_dense], np.asarray(a.indices)
    return ((indices < 0) | (indices >= extents)).any(-1)


def with_junk_in_padding(rng, a):
    """Still a sound array: only an index that is out of range marks BCOO's padding."""
    if not is_sparse(a):
        return a
    padding, data, indices = padding_of(a), np.array(a.data), np.array(a.indices)
    limits = np.iinfo(indices.dtype)
    data[padding] = rng.choice([np.nan, np.inf, 7], data[padding].shape)
    junk = rng.choice([0, 1, -1, limits.min, limits.max], indices[padding].shape)
    if a.format == "bcoo":
        axes = rng.integers(a.n_sparse, size=len(junk))
        junk[np.arange(len(junk)), axes] = rng.choice([limits.min, limits.max], len(junk))
    indices[padding] = junk
    return a._replace(data=data, indices=indices)


def _extremes(rng, x):
    limits, top = np.iinfo(x.dtype), int(x.max())
    # The last two look harmless once cut to 32 bits.
    wide = [2**32, 1 - 2**32] if x.dtype == np.int64 else []
    near = [-1, -top, top, min(top + 1, limits.max)]
    return rng.choice([*near, 10**9, limits.min, limits.max, *wide], x.shape)


def _sprinkled(rng, x, values):
    return np.where(rng.random(x.shape) < 3 / x.size + rng.choice([0, 0.02]), values, x)


def _at_the_ends(rng, x):
    ends = rng.choice([0, -1], 2)
    x[ends] = _extremes(rng, x)[ends]
    return x


def _any_bits(rng, x):
    return np.frombuffer(rng.bytes(x.nbytes), x.dtype).reshape(x.shape)


# Each takes one batch element of a buffer of coordinates, columns, row pointers or positions.
CORRUPTIONS = {
    "a few out of range": lambda rng, x: _sprinkled(rng, x, _extremes(rng, x)),
    "all out of range": _extremes,
    "the ends out of range": _at_the_ends,
    "any bits": _any_bits,
    "just too high": lambda rng, x: x + 1,
    "just too low": lambda rng, x: x - 1,
    "stretched": lambda rng, x: x * 3,
    "a few out of order": lambda rng, x: _sprinkled(rng, x, rng.permutation(x)),
    "shuffled": lambda rng, x: rng.permutation(x),
    "reversed": lambda rng, x: x[::-1],
    "rotated": lambda rng, x: np.roll(x, rng.integers(len(x)), 0),
    "repeated": lambda rng, x: x[np.arange(len(x)) // 7 * 7],
    "zigzag": lambda rng, x: x[rng.choice([0, len(x) // 2], len(x))],
}


def corrupted(rng, tree, corruption):
    """Some integer leaves go bad in every other batch element, from the first to the last.

    So a stray access soon leaves the buffer, or else lands in a sound element.
    """
    leaves, structure = jax.tree.flatten(tree)
    integers = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.integer)]
    for i in rng.choice(integers, rng.integers(1, len(integers) + 1), replace=False):
        leaves[i] = np.array(leaves[i])
        for element in leaves[i][::2]:
            element[...] = corruption(rng, element.copy())
    return structure.unflatten(leaves)
