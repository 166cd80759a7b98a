"""Reducing the values that share an id: neighbours, the rows of a matrix, or any."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Kernel, Spec, accumulator_dtype, map_batch
from ndsparse._kernels.structure import workspace
from ndsparse._kernels.structure.coordinates import as_int32, is_native_index
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.sort import sort_entries, unsorted
from ndsparse._kernels.structure.take import take_entries

_SCATTERS = {
    "sum": jax.ops.segment_sum,
    "prod": jax.ops.segment_prod,
    "max": jax.ops.segment_max,
    "min": jax.ops.segment_min,
}
_SUM_BLOCK = 1024
# Narrower rows are quicker to sum once they are in order.
_FEWEST_TO_SUM_IN_PLACE = 8


def _portable(values: jax.Array, ids: jax.Array, *, segments: int, op: str) -> Sequence[jax.Array]:
    wide = values.astype(accumulator_dtype(values.dtype))
    size = ids.shape[0]
    if op == "sum" and size > _SUM_BLOCK and jnp.issubdtype(wide.dtype, jnp.inexact):
        # Summing blocks first keeps the rounding error of a long run small.
        starts = (jnp.arange(size) % _SUM_BLOCK == 0) | (ids != jnp.roll(ids, 1))
        block = jnp.cumsum(starts, dtype=ids.dtype) - 1
        wide = jax.ops.segment_sum(wide, block, size)
        ids = jnp.full_like(ids, segments).at[block].set(ids)
    return (_SCATTERS[op](wide, ids, segments).astype(values.dtype),)


def _result_types(values: Spec, ids: Spec, *, segments: int, op: str) -> list[Spec]:
    return [Spec((segments, values.shape[1]), values.dtype)]


def _handler_dtype(dtype: np.dtype, op: str) -> np.dtype | None:
    """The type in which a handler can reduce `dtype` exactly, if there is one."""
    if jnp.issubdtype(dtype, jnp.floating):
        return accumulator_dtype(dtype) if dtype.itemsize > 1 else None
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return np.dtype(np.int32)
    if dtype.kind == "i" or (dtype.kind == "u" and op in ("sum", "prod")):
        return np.dtype(f"i{dtype.itemsize}")
    return None


def _fits(platform: str, values: jax.Array, ids: jax.Array, *, op: str, **_: Any) -> bool:
    is_complex_sum = values.dtype.kind == "c" and op == "sum"
    return is_native_index(ids) and (is_complex_sum or _handler_dtype(values.dtype, op) is not None)


def _call_handler(
    name: str,
    result: Spec,
    values: jax.Array,
    ids: jax.Array,
    n_batch: int,
    op: str,
    **options: Any,
) -> Sequence[jax.Array]:
    def reduce(values: jax.Array) -> jax.Array:
        spec = Spec(result.shape, values.dtype)
        return native.call(name, [spec], values, ids, n_batch=n_batch, op=op, **options)[0]

    if values.dtype.kind == "c":
        return [lax.complex(reduce(values.real), reduce(values.imag))]
    reduced = reduce(values.astype(_handler_dtype(values.dtype, op)))
    if op in ("max", "min") and reduced.dtype.kind == "i" and reduced.dtype != values.dtype:
        # Empty segments hold the identity of the wider type.
        reduced = reduced.clip(np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    return [reduced.astype(values.dtype)]


def _native(platform: str, results: Any, *operands: Any, n_batch: int, op: str, **_: Any) -> Any:
    values, ids = operands
    elements = math.prod(results[0].shape[:n_batch])
    spare = 0 if platform == "cpu" else workspace.for_segments(elements, *values.shape[-2:])
    return _call_handler("segment_reduce", results[0], values, ids, n_batch, op, workspace=spare)


def _sort_then_reduce(values: jax.Array, ids: jax.Array, *, segments: int, op: str) -> Any:
    ordered, source = sort_entries(ids[..., None], (segments,), (0,), 1)
    values = jnp.broadcast_to(values, (*values.shape[:-2], ids.shape[-1], values.shape[-1]))
    return [segment_reduce(take_entries(values, source), ordered[..., 0], segments, op)]


def _fits_scatter(platform: str, values: Any, ids: Any, *, backend: Backend, **params: Any) -> bool:
    # A GPU's atomic additions come in any order.
    could_vary = platform != "cpu" and params["op"] == "sum" and values.dtype.kind not in "iu"
    is_refused = params["segments"] >= 2**31 - 1 or (could_vary and backend.deterministic)
    return not is_refused and _fits(platform, values, ids, **params)


def _native_scatter(
    platform: str, results: Any, values: Any, ids: Any, *, n_batch: int, op: str, **_: Any
) -> Any:
    return _call_handler("scatter_reduce", results[0], values, as_int32(ids), n_batch, op)


def _take_then_sum(values: jax.Array, source: jax.Array, ids: jax.Array, *, segments: int) -> Any:
    return [segment_reduce(take_entries(values, source), ids, segments)]


def _sorted_sum_types(values: Spec, source: Spec, ids: Spec, *, segments: int) -> list[Spec]:
    return _result_types(values, ids, segments=segments, op="sum")


def _native_sorted_sum(platform: str, results: Any, *operands: Any, n_batch: int, **_: Any) -> Any:
    elements, (values, _source, ids) = math.prod(results[0].shape[:n_batch]), operands
    spare = workspace.for_segments(elements, ids.shape[-1], values.shape[-1]) * (platform != "cpu")
    return native.call("sum_sorted", results, *operands, n_batch=n_batch, workspace=spare)


def _expand_then_reduce(values: jax.Array, indptr: jax.Array, *, op: str) -> Any:
    rows = expand_indptr(indptr, values.shape[-1])
    return [segment_reduce(values, rows, indptr.shape[-1] - 1, op)]


def _row_types(values: Spec, indptr: Spec, *, op: str) -> list[Spec]:
    return [Spec((indptr.shape[0] - 1,), values.dtype)]


def _fits_rows(platform: str, values: jax.Array, indptr: jax.Array, **params: Any) -> bool:
    return indptr.dtype == np.int32 and _fits(platform, values, indptr, **params)


def _native_rows(
    platform: str, results: Any, values: Any, indptr: Any, *, n_batch: int, op: str, **_: Any
) -> Any:
    return _call_handler("row_reduce", results[0], values, indptr, n_batch, op)


_segment = Kernel("segment_reduce", _portable, _result_types, _native, fits=_fits)
_scatter = DerivedKernel(
    "scatter_reduce", _sort_then_reduce, _result_types, _native_scatter, fits=_fits_scatter
)
_sorted_sum = DerivedKernel(
    "sum_sorted",
    _take_then_sum,
    _sorted_sum_types,
    _native_sorted_sum,
    fits=lambda platform, values, source, ids, **_: (
        is_native_index(ids) and source.dtype == ids.dtype
    ),
)
_sorted_sum.define_multilinear_jvp()
_rows = DerivedKernel("row_reduce", _expand_then_reduce, _row_types, _native_rows, fits=_fits_rows)


def segment_scan(
    combine: Callable[[Any, Any], Any], values: jax.Array, ids: jax.Array
) -> jax.Array:
    """Accumulate `values (*batch, n, *rest)`, afresh in each run of `ids (*batch, n)`."""
    axis, size = ids.ndim - 1, ids.shape[-1]

    def double_reach(level: jax.Array, running: jax.Array) -> jax.Array:
        reach = 1 << level
        joins = (jnp.arange(size) >= reach) & (jnp.roll(ids, reach, axis) == ids)
        joins = jnp.expand_dims(joins, range(ids.ndim, values.ndim))
        extend = lambda x: jnp.where(joins, combine(jnp.roll(x, reach, axis), x), x)
        return lax.cond(joins.any(), extend, lambda x: x, running)

    # `lax.associative_scan` unrolls its levels, and takes seconds to compile.
    return lax.fori_loop(0, max(size - 1, 0).bit_length(), double_reach, values)


def _product_of_others(values: jax.Array, ids: jax.Array) -> jax.Array:
    """For each value, the product of the rest of its run. No division, so zeros are no trouble."""

    def before(values: jax.Array, ids: jax.Array) -> jax.Array:
        running = segment_scan(jnp.multiply, values, ids)
        continues = (ids == jnp.roll(ids, 1)).at[:1].set(False)
        return jnp.where(continues[:, None], jnp.roll(running, 1, 0), 1)

    return before(values, ids) * before(values[::-1], ids[::-1])[::-1]


def _jvp(kernel: Kernel, primals: Any, tangents: Any, *, op: str, **params: Any) -> Any:
    (values, ids), tangent = primals, tangents[0]
    (result,) = kernel(values, ids, op=op, **params)
    total = lambda terms: kernel(terms, ids, op="sum", **params)[0]
    if op == "sum":
        return [result], [total(tangent)]
    if op == "prod":
        others = map_batch(_product_of_others, params["n_batch"])(values, ids)
        return [result], [total(tangent * others)]
    # Ties share the derivative equally, as in jnp.max.
    wins = values == take_entries(result, ids)
    ties = jnp.maximum(total(wins.astype(values.dtype)), 1)
    return [result], [total(jnp.where(wins, tangent, 0)) / ties]


_segment.define_jvp(functools.partial(_jvp, _segment))
_scatter.define_jvp(functools.partial(_jvp, _scatter))


@_segment.define_transpose
@_scatter.define_transpose
def _transpose(cotangent: jax.Array, values: Any, ids: jax.Array, **_: Any) -> Any:
    return [take_entries(cotangent, ids)]


@_sorted_sum.define_transpose
def _transpose_sorted_sum(
    cotangent: jax.Array, values: Any, source: Any, ids: Any, **_: Any
) -> Any:
    return [take_entries(cotangent, unsorted(ids, source, values.aval.shape[-2], -1))]


@_rows.define_transpose
def _transpose_rows(cotangent: jax.Array, values: Any, indptr: jax.Array, **_: Any) -> Any:
    return _transpose(cotangent, values, expand_indptr(indptr, values.aval.shape[-1]))


def _reduce_with(kernel: Kernel, values: jax.Array, ids: jax.Array, op: str, **params: Any) -> Any:
    if values.dtype == bool:
        op = "max" if op in ("sum", "max") else "min"
        return _reduce_with(kernel, values.astype(jnp.uint8), ids, op, **params) > 0
    n_batch = ids.ndim - 1
    lead, rest = values.shape[: n_batch + 1], values.shape[n_batch + 1 :]
    flat = values if kernel is _rows else values.reshape(*lead, math.prod(rest))
    (reduced,) = kernel(flat, ids, n_batch=n_batch, op=op, **params)
    return reduced.reshape(*reduced.shape[: n_batch + 1], *rest)


def segment_reduce(values: jax.Array, ids: jax.Array, segments: int, op: str = "sum") -> jax.Array:
    """Reduce `values (*batch, n, *rest)` to `(*batch, segments, *rest)` by `ids (*batch, n)`.

    `ids` ascend, but for a tail that is out of range and is ignored. `op` is "sum", "prod", "max"
    or "min". An empty segment gets the identity, and NaN propagates.
    """
    return _reduce_with(_segment, values, ids, op, segments=segments)


def sum_sorted(values: jax.Array, source: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """`segment_reduce` of `take_entries(values, source)`, with no copy of the values in between.

    `source` comes from a sort: it names no row twice, and none outside but in the tail of `ids`.
    """
    n_batch = ids.ndim - 1
    lead, rest = values.shape[: n_batch + 1], values.shape[n_batch + 1 :]
    if math.prod(rest) < _FEWEST_TO_SUM_IN_PLACE or values.dtype not in (np.float32, np.float64):
        return _take_then_sum(values, source, ids, segments=segments)[0]
    flat = values.reshape(*lead, math.prod(rest))
    (sums,) = _sorted_sum(flat, source, ids, n_batch=n_batch, segments=segments)
    return sums.reshape(*sums.shape[:-1], *rest)


def scatter_reduce(values: jax.Array, ids: jax.Array, segments: int, op: str = "sum") -> jax.Array:
    """`segment_reduce` for `ids` in any order, and any `op` but "prod"."""
    return _reduce_with(_scatter, values, ids, op, segments=segments)


def count_ids(ids: jax.Array, segments: int) -> jax.Array:
    """How often each of `0..segments-1` occurs in `ids (*batch, n)`."""
    return scatter_reduce(jnp.ones((1,) * ids.ndim, ids.dtype), ids, segments)


def row_reduce(values: jax.Array, indptr: jax.Array, op: str = "sum") -> jax.Array:
    """`segment_reduce` for the rows under `indptr (*batch, rows + 1)`."""
    if values.ndim == indptr.ndim:
        return _reduce_with(_rows, values, indptr, op)
    rows = expand_indptr(indptr, values.shape[indptr.ndim - 1])
    return segment_reduce(values, rows, indptr.shape[-1] - 1, op)
