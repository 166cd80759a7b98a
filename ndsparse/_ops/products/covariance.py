"""Covariances and correlations, without centring the absent cells."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.building.assemble import atleast_2d, vstack
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.split import widen
from ndsparse._ops.elementwise.sites import read_at
from ndsparse._ops.products.matmul import matmul
from ndsparse._ops.reductions.statistics import mean
from ndsparse._run import staged


def _variables(x: Any, rowvar: bool) -> SparseArray:
    x = asarray(x)
    if x.ndim > 2:
        raise ValueError(f"variables and observations make a matrix, got shape {x.shape}")
    return widen(x.T if x.ndim == 2 and not rowvar else atleast_2d(x), 0, 0)


@staged
def _covariances(x: SparseArray, *, freedom: int, dtype: Any) -> jax.Array:
    """From the centred rows times their adjoint. Centring after the product would lose digits."""
    x = x.astype(accumulator_dtype(dtype))
    centre = todense(mean(x, 1))
    entry, absent = (
        x._replace(data=x.data - read_at(centre[:, None], x), fill=None),
        x.fill_value - centre,
    )
    stored = entry.with_data(entries.stored_mask(x).astype(int))
    times = lambda a, b: matmul(a, b.T, dense_output=True)
    counts = todense(stored.sum(1))
    both_absent = (x.shape[1] - counts[:, None]) - (counts - times(stored, stored))
    beside_absent = todense(entry.sum(1))[:, None] - times(entry, stored.astype(x.dtype))
    mixed = jnp.where(counts < x.shape[1], beside_absent * absent.conj(), 0)
    among_absent = both_absent * absent[:, None] * absent.conj()
    scatter = times(entry, entry.conj()) + mixed + mixed.T.conj() + among_absent
    return (scatter / freedom).astype(dtype).squeeze()


@staged
def _correlations(covariances: jax.Array, *, dtype: Any) -> jax.Array:
    covariances = jnp.atleast_2d(covariances)
    spreads = jnp.sqrt(jnp.diagonal(covariances).real)
    result = (covariances / spreads[:, None] / spreads).astype(dtype).squeeze()
    return result if dtype.kind == "c" else result.clip(-1, 1)


@takes_sparse
def cov(
    m: SparseArray, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> jax.Array:
    """The dense matrix of covariances between the rows, or else the columns, as `numpy.cov`.

    >>> import ndsparse
    >>> cov(ndsparse.asarray([[2, 0], [0, 4]])).tolist()
    [[2.0, -4.0], [-4.0, 8.0]]
    """
    x = _variables(m, rowvar)
    x = x if y is None else vstack([x, _variables(y, rowvar)])
    dtype = jnp.result_type(x.dtype, float)
    freedom = max(x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return _covariances(x, freedom=freedom, dtype=dtype)


@takes_sparse
def corrcoef(x: SparseArray, y: Any = None, rowvar: bool = True) -> jax.Array:
    """The dense matrix of Pearson's correlations, as `numpy.corrcoef`."""
    dtype = jnp.result_type(x.dtype, float, *([] if y is None else [asarray(y).dtype]))
    return _correlations(cov(x.astype(accumulator_dtype(dtype)), y, rowvar), dtype=dtype)
