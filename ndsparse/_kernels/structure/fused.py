"""The commonest pairs of a structure kernel and a move of values, each in one pass."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec, map_batch
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.compressed import decompress, merge_rows, pick_rows, transpose_rows
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.merge import merge_entries, merged_capacity
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.segment import count_ids, scatter_reduce, segment_reduce
from ndsparse._kernels.structure.sort import group_entries, sort_entries
from ndsparse._kernels.structure.take import take_entries

ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
ROW_ARITHMETIC: dict[str, Any] = {**ARITHMETIC, "maximum": jnp.maximum, "minimum": jnp.minimum}


# Set while tracing a function whose index work is to run ahead of its work on values.
keep_indices_apart = jax.make_user_context(default_value=False)


class _Fusion(DerivedKernel):
    """Moves values along with the indices, which spares writing and reading their positions.

    The last `n_values` operands are values, as is the last result. The other results are indices.
    They do not depend on the values, but JAX assumes that every result of a primitive depends on
    every operand: `vmap` over the values would batch the indices, and `linear_transpose` would
    take them for linear. So under those the definition runs in place of the primitive.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Any],
        result_types: Callable[..., Any],
        n_values: int,
        fits: Callable[..., bool] = lambda *_, **__: True,
    ) -> None:
        def all_fit(platform: str, *operands: Any, **params: Any) -> bool:
            indices_fit = fits_index_handler(platform, *operands[:-n_values], **params)
            return indices_fit and fits(platform, *operands, **params)

        super().__init__(name, definition, result_types, fits=all_fit, is_linear=True)
        self._n_values = n_values

    def apply(self, *operands: Any, n_batch: int, **params: Any) -> Sequence[jax.Array]:
        """Fused for scalar floating-point values, each with a pattern of its own."""
        values = operands[-self._n_values :]
        are_scalars = all(x.ndim == n_batch + 1 for x in values)
        are_floats = {x.dtype.name for x in values} in ({"float32"}, {"float64"})
        batches = {(x.shape[:n_batch], _jax.varying_axes(x)) for x in operands}
        if are_scalars and are_floats and len(batches) == 1 and not keep_indices_apart.value:
            return self(*operands, n_batch=n_batch, **params)
        return self._portable(*operands, **params)

    def _batch(self, operands: Any, axes: Any, /, **params: Any) -> Any:
        if None not in axes:
            return super()._batch(operands, axes, **params)

        def indices_and_values(*operands: Any) -> Any:
            *indices, values = self._without_handler(*operands, **params)
            return indices, values

        is_shared = all(axis is None for axis in axes[: -self._n_values])
        index_axis = None if is_shared else 0
        indices, values = jax.vmap(indices_and_values, tuple(axes), (index_axis, 0))(*operands)
        return [*indices, values], [index_axis] * len(indices) + [0]


def _merge_then_take(a: Any, b: Any, data_a: Any, data_b: Any, *, extents: Extents, op: str) -> Any:
    merged, in_a, in_b = merge_entries(a, b, extents, intersect=op == "multiply")
    return merged, ARITHMETIC[op](take_entries(data_a, in_a), take_entries(data_b, in_b))


def _combine_types(
    a: Spec, b: Spec, data: Spec, _: Spec, *, extents: Extents, op: str
) -> list[Spec]:
    nse = merged_capacity(a.shape[0], b.shape[0], op == "multiply")
    return [Spec((nse, len(extents)), a.dtype), Spec((nse,), data.dtype)]


def _group_then_sum(indices: Any, data: Any, **params: Any) -> Any:
    unique, source, slot = group_entries(indices, **params)
    return unique, segment_reduce(take_entries(data, source), slot, slot.shape[-1])


def _sum_types(indices: Spec, data: Spec, *, axes: tuple[int, ...], **_: object) -> list[Spec]:
    return [Spec((indices.shape[0], len(axes)), indices.dtype), data]


def _transpose_then_take(indices: Any, indptr: Any, data: Any, *, columns: int) -> Any:
    indices, indptr, source = transpose_rows(indices, indptr, columns)
    return indices, indptr, take_entries(data, source)


def _transpose_types(indices: Spec, indptr: Spec, data: Spec, *, columns: int) -> list[Spec]:
    return [indices, Spec((columns + 1,), indices.dtype), data]


def _merge_rows_then_take(*operands: Any, columns: int, op: str) -> Any:
    *merged, in_a, in_b = merge_rows(
        operands[:2], operands[2:4], columns, intersect=op == "multiply"
    )
    return *merged, ROW_ARITHMETIC[op](
        take_entries(operands[4], in_a), take_entries(operands[5], in_b)
    )


def _combined_row_types(a: Spec, indptr: Spec, b: Spec, *rest: Spec, columns: int, op: str) -> Any:
    nse = merged_capacity(a.shape[0], b.shape[0], op == "multiply")
    return [Spec((nse,), a.dtype), indptr, Spec((nse,), rest[-1].dtype)]


def _compact_then_take(indices: Any, indptr: Any, data: Any, *, columns: int) -> Any:
    nse = indices.shape[-1]
    is_stored = (
        jax.lax.broadcasted_iota(indptr.dtype, indices.shape, indices.ndim - 1) < indptr[..., -1:]
    )
    kept, source = compact_entries(jnp.where(is_stored, indices, -1)[..., None], (columns,))
    indptr = count_preceding(source[..., None], indptr[..., None], (nse,))
    return kept[..., 0], indptr, take_entries(data, source)


def _sort_then_take(indices: Any, indptr: Any, data: Any, *, columns: int) -> Any:
    extents = (indptr.shape[-1] - 1, columns)
    pairs, source = sort_entries(decompress(indices, indptr, extents=extents), extents, (0, 1), 2)
    return pairs[..., 1], take_entries(data, source)


def _count_sum_and_compact(ids: Any, used: Any, values: Any, *, segments: int) -> Any:
    is_used = jax.lax.broadcasted_iota(used.dtype, ids.shape, ids.ndim - 1) < used
    ids = jnp.where(is_used, ids, segments)
    occurs, sums = count_ids(ids, segments) > 0, scatter_reduce(values, ids, segments)
    numbers = jax.lax.broadcasted_iota(ids.dtype, occurs.shape, occurs.ndim - 1)
    found, source = compact_entries(jnp.where(occurs, numbers, segments)[..., None], (segments,))
    return found[..., 0], take_entries(sums, source)


def _found_types(ids: Spec, _: Spec, values: Spec, *, segments: int) -> list[Spec]:
    return [Spec((segments,), ids.dtype), Spec((segments,), values.dtype)]


def _fits_by_id(platform: str, *operands: Any, backend: Backend, **_: Any) -> bool:
    # A GPU's atomic additions come in any order.
    is_refused = platform != "cpu" and backend.deterministic
    return not is_refused and [x.dtype for x in operands] == ["int32", "int32", "float32"]


def _pick_then_take(indices: Any, indptr: Any, rows: Any, data: Any, **params: Any) -> Any:
    indices, indptr, source = pick_rows(indices, indptr, rows, **params)
    return indices, indptr, take_entries(data, source)


def _picked_types(indices: Spec, _: Spec, rows: Spec, data: Spec, *, columns: int, nse: int) -> Any:
    pointers = Spec((rows.shape[0] + 1,), indices.dtype)
    return [Spec((nse,), indices.dtype), pointers, Spec((nse,), data.dtype)]


def _scatter_rows(indices: Any, indptr: Any, data: Any, *, columns: int) -> Any:
    def scatter(data: jax.Array, rows: jax.Array, indices: jax.Array) -> jax.Array:
        dense = jnp.zeros((indptr.shape[-1] - 1, columns), data.dtype)
        return dense.at[rows, indices].add(data, mode="drop", wrap_negative_indices=False)

    rows = expand_indptr(indptr, indices.shape[-1])
    return [map_batch(scatter, indptr.ndim - 1)(data, rows, indices)]


def _dense_types(indices: Spec, indptr: Spec, data: Spec, *, columns: int) -> list[Spec]:
    return [Spec((indptr.shape[0] - 1, columns), data.dtype)]


def _is_int32(platform: str, indices: Any, *_: Any, **__: Any) -> bool:
    return indices.dtype == "int32"


_pick = _Fusion("pick_values", _pick_then_take, _picked_types, 1, _is_int32)
_lay_out = _Fusion("lay_out_rows", _scatter_rows, _dense_types, 1, _is_int32)
_by_id = _Fusion("sum_by_id", _count_sum_and_compact, _found_types, 1, _fits_by_id)
_combine_rows = _Fusion("combine_rows", _merge_rows_then_take, _combined_row_types, 2, _is_int32)
_sort = _Fusion("sort_rows", _sort_then_take, lambda *operands, **_: operands[::2], 1, _is_int32)
_keep = _Fusion("keep_rows", _compact_then_take, lambda *operands, **_: operands, n_values=1)
_combine = _Fusion("combine", _merge_then_take, _combine_types, n_values=2)
_sum = _Fusion("sum_groups", _group_then_sum, _sum_types, n_values=1)
_transpose = _Fusion("transpose_values", _transpose_then_take, _transpose_types, n_values=1)


def combine_entries(
    a: jax.Array, b: jax.Array, data_a: jax.Array, data_b: jax.Array, extents: Extents, op: str
) -> Sequence[jax.Array]:
    """Coordinates as from `merge_entries`, and their data. "multiply" takes the intersection."""
    return _combine.apply(a, b, data_a, data_b, n_batch=a.ndim - 2, extents=extents, op=op)


def sum_groups(
    indices: jax.Array, data: jax.Array, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> Sequence[jax.Array]:
    """Coordinates as from `group_entries`, and the sum of each one's data."""
    return _sum.apply(
        indices, data, n_batch=indices.ndim - 2, extents=extents, axes=axes, n_keys=n_keys
    )


def transpose_values(
    indices: jax.Array, indptr: jax.Array, data: jax.Array, columns: int
) -> Sequence[jax.Array]:
    """The `indices`, `indptr` and data of the transpose of compressed rows."""
    return _transpose.apply(indices, indptr, data, n_batch=indptr.ndim - 1, columns=columns)


def combine_rows(a: Sequence[Any], b: Sequence[Any], columns: int, op: str) -> Sequence[jax.Array]:
    """`combine_entries` for compressed rows. Each matrix is its `indices`, `indptr` and data."""
    return _combine_rows.apply(
        *a[:2], *b[:2], a[2], b[2], n_batch=a[1].ndim - 1, columns=columns, op=op
    )


def keep_rows(
    indices: jax.Array, indptr: jax.Array, data: jax.Array, columns: int
) -> Sequence[jax.Array]:
    """The same three buffers, without the entries whose column is out of range."""
    return _keep.apply(indices, indptr, data, n_batch=indptr.ndim - 1, columns=columns)


def sort_rows(indices: Any, indptr: Any, data: Any, columns: int) -> Sequence[jax.Array]:
    """The `indices` and data of compressed rows, with the columns of each row in order."""
    return _sort.apply(indices, indptr, data, n_batch=indptr.ndim - 1, columns=columns)


def sum_by_id(
    ids: jax.Array, used: jax.Array, values: jax.Array, segments: int
) -> Sequence[jax.Array]:
    """Those of `0..segments-1` that occur, in order, and the sum of each one's values.

    Only the first `used (*batch, 1)` of `ids (*batch, n)` count. The results have the length
    `segments`, and are padded with `segments` and with zero.
    """
    return _by_id.apply(ids, used, values, n_batch=ids.ndim - 1, segments=segments)


def pick_values(
    matrix: Sequence[Any], rows: jax.Array, columns: int, nse: int
) -> Sequence[jax.Array]:
    """`pick_rows` from `indices`, `indptr` and data, which gives data in place of `source`."""
    indices, indptr, data = matrix
    return _pick.apply(indices, indptr, rows, data, n_batch=rows.ndim - 1, columns=columns, nse=nse)


def lay_out_rows(indices: jax.Array, indptr: jax.Array, data: jax.Array, columns: int) -> jax.Array:
    """Compressed rows of scalars as a dense matrix."""
    return _lay_out.apply(indices, indptr, data, n_batch=indptr.ndim - 1, columns=columns)[0]
