"""The product `A @ x` with a maximum or a minimum in place of the sum, of products or of sums."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ndsparse._kernels import native
from ndsparse._kernels.chunks import scan_chunks
from ndsparse._kernels.kernel import Kernel, Spec, accumulator_dtype, map_batch, zero_tangent
from ndsparse._kernels.layers.entry_list import entry_list, fits_entry_list
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm.portable import rows_and_columns


def identity_of(op: str, dtype: Any) -> np.ndarray:
    """The value that never wins a "max" or a "min"."""
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.asarray(op == "min")
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    low, high = (-np.inf, np.inf) if is_float else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return np.asarray(low if op == "max" else high, dtype)


def _sum(a: jax.Array, b: jax.Array, op: str) -> jax.Array:
    """Integers have no infinity, so the identity stands for it, and sums stop at the limits."""
    total = a + b
    if jnp.issubdtype(total.dtype, jnp.floating):
        return total
    total = jnp.where((b > 0) & (total < a), identity_of("min", a.dtype), total)
    total = jnp.where((b < 0) & (total > a), identity_of("max", a.dtype), total)
    infinite = identity_of(op, a.dtype)
    if infinite == 0:
        return total
    return jnp.where((a == infinite) | (b == infinite), infinite, total)


def _portable(
    data: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    indptr: jax.Array,
    *,
    rows: int,
    op: str,
    adds: bool,
) -> Sequence[jax.Array]:
    (nse,), shape, width = data.shape, (rows, x.shape[0]), x.shape[1]
    nobody = jnp.full((rows, width), nse, indices.dtype)
    wide = accumulator_dtype(x.dtype)
    empty = identity_of(op, x.dtype) if adds else np.zeros((), x.dtype)
    if data.size == 0 or x.size == 0:
        return jnp.full((rows, width), empty), nobody
    numbers = jnp.arange(nse, dtype=nobody.dtype)
    entries = *rows_and_columns(Matrix(indices, indptr), shape), data, numbers

    def terms(columns: jax.Array, values: jax.Array) -> jax.Array:
        a, b = values[:, None].astype(wide), x.at[columns].get(mode="clip").astype(wide)
        return _sum(a, b, op) if adds else a * b

    def improve(best: jax.Array, chunk: Any) -> Any:
        return getattr(best.at[chunk[0]], op)(terms(*chunk[1:3]), mode="drop"), None

    def claim(winner: jax.Array, chunk: Any) -> Any:
        own = terms(*chunk[1:3])
        wins = (own == best.at[chunk[0]].get(mode="clip")) | (own != own)
        return winner.at[chunk[0]].min(jnp.where(wins, chunk[3][:, None], nse), mode="drop"), None

    worst = jnp.full((rows, width), identity_of(op, wide))
    best = scan_chunks(improve, worst, entries, width, sum(shape) * width)[0]
    winner = scan_chunks(claim, nobody, entries, width, sum(shape) * width)[0]
    return jnp.where(winner < nse, best.astype(x.dtype), empty), winner


def _result_types(
    data: Spec, x: Spec, indices: Spec, _: Spec, *, rows: int, **__: Any
) -> list[Spec]:
    return [Spec((rows, x.shape[1]), x.dtype), Spec((rows, x.shape[1]), indices.dtype)]


def _fits(platform: str, data: Any, x: Any, *operands: Any, rows: int, **_: Any) -> bool:
    dtypes = (np.float32, np.float64) if platform == "cpu" else (np.float32,)
    return accumulator_dtype(x.dtype) in dtypes and fits_entry_list(
        Matrix(*operands), (rows, x.shape[-2])
    )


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
    adds: bool,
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
        adds=adds,
    )
    return best, winner.astype(indices.dtype)


_extremum = Kernel("extremum", _portable, _result_types, _native, fits=_fits)


def _winning_values(data: jax.Array, winner: jax.Array) -> jax.Array:
    """Zero in empty rows, as below, which keeps NaN out of their derivatives."""
    return jnp.where(winner < data.shape[0], data.at[winner].get(mode="clip"), 0)


def _winning_features(x: jax.Array, indices: jax.Array, winner: jax.Array) -> jax.Array:
    columns = (indices if indices.ndim == 1 else indices[:, 1]).at[winner].get(mode="clip")
    if x.size <= np.iinfo(columns.dtype).max:
        # One index for each value spares the gradient's scatter an array of pairs.
        flat = columns * x.shape[1] + jnp.arange(x.shape[1], dtype=columns.dtype)[None]
        features = x.ravel().at[flat].get(mode="clip", wrap_negative_indices=False)
    else:
        features = jnp.take_along_axis(x, columns, 0, mode="clip")
    return jnp.where(winner < len(indices), features, 0)


@_extremum.define_jvp
def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    (data, x, indices, _), (data_dot, x_dot, *_) = primals, tangents
    best, winner = _extremum(*primals, **params)
    # Widening before the gathers makes their transposes, the scatters, sum in float32.
    wide = accumulator_dtype(x.dtype)
    batched = functools.partial(map_batch, n_batch=params["n_batch"])
    values = lambda z: batched(_winning_values)(z.astype(wide), winner)
    features = lambda z: batched(_winning_features)(z.astype(wide), indices, winner)
    terms = []
    if data.size and x.size and not isinstance(data_dot, ad.Zero):
        terms.append(values(data_dot) if params["adds"] else values(data_dot) * features(x))
    if data.size and x.size and not isinstance(x_dot, ad.Zero):
        terms.append(features(x_dot) if params["adds"] else values(data) * features(x_dot))
    best_dot = sum(terms[1:], terms[0]).astype(best.dtype) if terms else zero_tangent(best)
    return [best, winner], [best_dot, zero_tangent(winner)]


def row_extremum(
    data: jax.Array, x: jax.Array, matrix: Matrix, rows: int, op: str, *, adds: bool = False
) -> jax.Array:
    """The "max" or "min" of `value * x[column]` over each row, shaped as for `spmm`.

    An empty row gives zeros and NaN propagates. The first of tied entries takes the derivative.
    With `adds`, the terms are `value + x[column]`, and an empty row gives `identity_of(op)`.
    """
    operands = data, x, matrix.indices, matrix.indptr
    return _extremum(*operands, n_batch=data.ndim - 1, rows=rows, op=op, adds=adds)[0]
