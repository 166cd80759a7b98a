"""The product `A @ x` with a maximum or a minimum in place of the sum."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ndsparse._kernels import native
from ndsparse._kernels.kernel import Kernel, Spec, map_batch, zero_tangent
from ndsparse._kernels.layers.entry_list import entry_list, fits_entry_list
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm.portable import rows_and_columns, scan_chunks


def _portable(
    data: jax.Array, x: jax.Array, indices: jax.Array, indptr: jax.Array, *, rows: int, op: str
) -> Sequence[jax.Array]:
    (nse,), shape, width = data.shape, (rows, x.shape[0]), x.shape[1]
    nobody = jnp.full((rows, width), nse, indices.dtype)
    if data.size == 0 or x.size == 0:
        return jnp.zeros((rows, width), x.dtype), nobody
    entries = (
        *rows_and_columns(Matrix(indices, indptr), shape),
        data,
        jnp.arange(nse, dtype=nobody.dtype),
    )
    terms = lambda columns, values: values[:, None] * x.at[columns].get(mode="clip")

    def improve(best: jax.Array, chunk: Any) -> Any:
        return getattr(best.at[chunk[0]], op)(terms(*chunk[1:3]), mode="drop"), None

    def claim(winner: jax.Array, chunk: Any) -> Any:
        own = terms(*chunk[1:3])
        wins = (own == best.at[chunk[0]].get(mode="clip")) | (own != own)
        return winner.at[chunk[0]].min(jnp.where(wins, chunk[3][:, None], nse), mode="drop"), None

    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    low, high = (-np.inf, np.inf) if is_float else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    worst = jnp.full((rows, width), np.asarray(low if op == "max" else high, x.dtype))
    best = scan_chunks(improve, worst, entries, shape, width)[0]
    winner = scan_chunks(claim, nobody, entries, shape, width)[0]
    return jnp.where(winner < nse, best, 0), winner


def _result_types(data: Spec, x: Spec, indices: Spec, _: Spec, *, rows: int, op: str) -> list[Spec]:
    return [Spec((rows, x.shape[1]), x.dtype), Spec((rows, x.shape[1]), indices.dtype)]


def _fits(platform: str, data: Any, x: Any, *operands: Any, rows: int, **_: Any) -> bool:
    dtypes = (np.float32, np.float64) if platform == "cpu" else (np.float32,)
    return x.dtype in dtypes and fits_entry_list(Matrix(*operands), (rows, x.shape[-2]))


def _native(
    platform: str,
    results: Sequence[Spec],
    data: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    indptr: jax.Array,
    *,
    n_batch: int,
    rows: int,
    op: str,
    **_: Any,
) -> Sequence[jax.Array]:
    shape = results[0].shape
    workspace = [] if platform == "cpu" else [Spec((*shape, 2), np.uint32)]
    best, winner, *_unused = native.call(
        "extremum",
        [results[0], Spec(shape, np.int32), *workspace],
        data,
        x,
        *entry_list(Matrix(indices, indptr)),
        n_batch=n_batch,
        is_max=op == "max",
    )
    return best, winner.astype(indices.dtype)


_extremum = Kernel("extremum", _portable, _result_types, _native, fits=_fits)


def _winning_terms(data: Any, x: Any, indices: jax.Array, winner: jax.Array) -> jax.Array:
    found = winner < data.shape[0]
    columns = (indices if indices.ndim == 1 else indices[:, 1]).at[winner].get(mode="clip")
    values = data.at[winner].get(mode="clip")
    if x.size <= np.iinfo(columns.dtype).max:
        # One index for each value spares the gradient's scatter an array of pairs.
        flat = columns * x.shape[1] + jnp.arange(x.shape[1], dtype=columns.dtype)
        features = x.ravel().at[flat].get(mode="clip", wrap_negative_indices=False)
    else:
        features = jnp.take_along_axis(x, columns, 0, mode="clip")
    # Masking both factors keeps NaN out of the derivatives of empty rows.
    return jnp.where(found, values, 0) * jnp.where(found, features, 0)


@_extremum.define_jvp
def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    data, x, indices, _ = primals
    best, winner = _extremum(*primals, **params)
    product = map_batch(_winning_terms, params["n_batch"])
    terms = [
        product(a, b, indices, winner)
        for a, b in [(tangents[0], x), (data, tangents[1])]
        if data.size and x.size and not isinstance(a, ad.Zero) and not isinstance(b, ad.Zero)
    ]
    return [best, winner], [
        sum(terms[1:], terms[0]) if terms else zero_tangent(best),
        zero_tangent(winner),
    ]


def row_extremum(data: jax.Array, x: jax.Array, matrix: Matrix, rows: int, op: str) -> jax.Array:
    """The "max" or "min" of `value * x[column]` over each row, shaped as for `spmm`.

    An empty row gives zeros and NaN propagates. The first of tied entries takes the derivative.
    """
    return _extremum(
        data, x, matrix.indices, matrix.indptr, n_batch=data.ndim - 1, rows=rows, op=op
    )[0]
