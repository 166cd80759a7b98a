"""The random choices of a chain. Those that describe an array return a sampler of such arrays."""

import math

import numpy as np
from helpers import layouts

import ndsparse as nd
from ndsparse._core.storage import Buffers


def _values(rng, shape, dtype, density):
    """Small whole numbers, so that sums are exact and ties are common."""
    values = rng.integers(1, 5, shape)
    if dtype.kind != "u":
        values = np.where(rng.random(shape) < 0.5, values, -values)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.where(rng.random(shape) < density, values, 0).astype(dtype)


def _pattern(rng, batch, extents, nse):
    """Canonical coordinates `(*batch, nse, n_sparse)`, and which of them are entries."""
    cells = math.prod(extents)
    counts = np.minimum(rng.integers(0, nse + 2, (*batch, 1)), min(nse, cells))
    stored = np.arange(nse) < (counts if extents else np.ones_like(counts))
    shuffled = rng.random((*batch, cells)).argsort(-1)
    flat = np.concatenate([shuffled, np.zeros((*batch, nse), int)], -1)[..., :nse]
    flat = np.sort(np.where(stored, flat, cells), -1)
    table = np.array([*np.ndindex(extents), extents], int).reshape(cells + 1, len(extents))
    return table[flat], stored


class Draws:
    """A sampler takes a NumPy generator. Its arrays all fit one compiled program."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.x64 = self.flag()

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.pick([True, False])

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def axis(self, x):
        return self.between(-x.ndim, x.ndim - 1)

    def order(self, x):
        return tuple(self.rng.permutation(x.ndim).tolist())

    def axes(self, x):
        return self.order(x)[: self.between(0, x.ndim)]

    def broadcastable(self, shape):
        return tuple(self.pick([n, n, 1]) for n in shape)[self.between(0, len(shape)) // 2 :]

    def key(self, shape):
        """A valid index expression."""
        while True:
            key = self._any_key(shape)
            try:
                np.empty(shape)[key]
            except IndexError:
                continue
            return key

    def _any_key(self, shape):
        items, count = [], self.between(0, 3)
        for size in shape[: self.between(0, len(shape))]:
            bound = lambda size=size: self.pick([None, self.between(-size - 1, size + 1)])
            options = [slice(bound(), bound(), self.pick([1, 1, 2, -1, -2])), slice(None)]
            if size:
                options += [self.between(-size, size - 1), self.rng.integers(-size, size, count)]
                options += [self.rng.integers(0, size, (2, 1)), np.arange(size) == 0]
            items += [self.pick(options), *[None] * (self.between(0, 7) == 0)]
        return tuple(items)

    def integers(self, low, high, shape=()):
        return lambda rng: rng.integers(low, high, shape, np.int32)

    def dense(self, shape, dtype):
        return lambda rng: _values(rng, shape, np.dtype(dtype), rng.random())

    def either(self, shape, dtype):
        return self.pick([self.sparse, self.dense])(shape, dtype)

    def sparse(self, shape, dtype, fills=False):
        """Any split, format and capacity, with stored zeros, and with junk in the padding."""
        n_batch, n_dense, format = self.pick(layouts(len(shape)))
        first_dense, dtype = len(shape) - n_dense, np.dtype(dtype)
        batch, extents, block = shape[:n_batch], shape[n_batch:first_dense], shape[first_dense:]
        cells = math.prod(extents)
        nse = self.pick([0, 1, *[cells // 2 + 1] * 4, cells, cells + 2]) if extents else 1
        shares = self.between(0, 2) == 0
        own = tuple(1 if shares and n and self.between(0, 3) else n for n in batch)
        index_dtype = np.int64 if self.x64 and self.flag() else np.int32
        fill_shape = self.pick([(), (), batch]) if fills and extents else None
        junk = np.array(np.nan if dtype.kind in "fc" else 7).astype(dtype)

        def sample(rng):
            indices, stored = _pattern(rng, own, extents, nse)
            data = _values(rng, (*batch, nse, *block), dtype, 0.85)
            data = np.where(stored.reshape(stored.shape + (1,) * n_dense), data, junk)
            buffers = Buffers(data, indices.astype(index_dtype))
            if format == "bcsr":
                indptr = (indices[..., None, :, 0] < np.arange(extents[0] + 1)[:, None]).sum(-1)
                buffers = Buffers(data, buffers.indices[..., 1], indptr.astype(index_dtype))
            if fill_shape is not None:
                fill = np.broadcast_to(_values(rng, fill_shape, dtype, 0.7), batch)
                buffers = buffers._replace(fill=fill)
            return (nd.BCSR if format == "bcsr" else nd.BCOO)._wrap(buffers, extents)

        return sample
