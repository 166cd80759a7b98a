"""The commonest pairs of a structure kernel and a move of values, each in one pass."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._kernels.backend import Backend, current_backend
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec, map_batch
from ndsparse._kernels.structure import compressed
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.merge import merge_entries, merged_capacity
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.segment import count_ids, scatter_reduce, sum_sorted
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
        self, *arguments: Any, n_values: int = 1, fits: Callable[..., bool] = lambda *_, **__: True
    ) -> None:
        def all_fit(platform: str, *operands: Any, **params: Any) -> bool:
            indices_fit = fits_index_handler(platform, *operands[:-n_values], **params)
            return indices_fit and fits(platform, *operands, **params)

        super().__init__(*arguments, fits=all_fit, is_linear=True)
        self._n_values = n_values

    def __call__(self, *operands: Any, n_batch: int, **params: Any) -> Sequence[jax.Array]:
        """Fused for scalar floating-point values, each with a pattern of its own."""
        values = operands[-self._n_values :]
        are_scalars = all(x.ndim == n_batch + 1 for x in values)
        are_floats = {x.dtype.name for x in values} in ({"float32"}, {"float64"})
        batches = {(x.shape[:n_batch], _jax.varying_axes(x)) for x in operands}
        if are_scalars and are_floats and len(batches) == 1 and not keep_indices_apart.value:
            return super().__call__(*operands, n_batch=n_batch, **params)
        params.setdefault("backend", current_backend())
        return self._without_handler(*operands, n_batch=n_batch, **params)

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


def _is_int32(platform: str, indices: Any, *_: Any, **__: Any) -> bool:
    return indices.dtype == "int32"


def _combined_types(a: Spec, b: Spec, data: Spec, _: Spec, *, extents: Extents, op: str) -> Any:
    nse = merged_capacity(a.shape[0], b.shape[0], op == "multiply")
    return [Spec((nse, len(extents)), a.dtype), Spec((nse,), data.dtype)]


@_Fusion.typed_by(_combined_types, rank=2, n_values=2)
def combine_entries(
    a: jax.Array, b: jax.Array, data_a: jax.Array, data_b: jax.Array, *, extents: Extents, op: str
) -> Sequence[jax.Array]:
    """Coordinates as from `merge_entries`, and their data. "multiply" takes the intersection."""
    merged, in_a, in_b = merge_entries(a, b, extents, intersect=op == "multiply")
    return merged, ARITHMETIC[op](take_entries(data_a, in_a), take_entries(data_b, in_b))


def _combined_row_types(a: Spec, indptr: Spec, b: Spec, *rest: Spec, columns: int, op: str) -> Any:
    nse = merged_capacity(a.shape[0], b.shape[0], op == "multiply")
    return [Spec((nse,), a.dtype), indptr, Spec((nse,), rest[-1].dtype)]


@_Fusion.typed_by(_combined_row_types, n_values=2, fits=_is_int32)
def combine_rows(*operands: jax.Array, columns: int, op: str) -> Sequence[jax.Array]:
    """`combine_entries` for the operands of `merge_rows`, and then the data of both matrices."""
    *structures, data_a, data_b = operands
    *merged, in_a, in_b = compressed.merge_rows(
        *structures, columns=columns, intersect=op == "multiply"
    )
    return *merged, ROW_ARITHMETIC[op](take_entries(data_a, in_a), take_entries(data_b, in_b))


def _sum_types(indices: Spec, data: Spec, *, axes: tuple[int, ...], **_: object) -> list[Spec]:
    return [Spec((indices.shape[0], len(axes)), indices.dtype), data]


@_Fusion.typed_by(_sum_types, rank=2)
def sum_groups(
    indices: jax.Array, data: jax.Array, *, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> Sequence[jax.Array]:
    """Coordinates as from `group_entries`, and the sum of each one's data."""
    unique, source, slot = group_entries(indices, extents, axes, n_keys)
    return unique, sum_sorted(data, source, slot, slot.shape[-1])


@_Fusion.typed_by(compressed.transposed_types)
def transpose_values(indices: Any, indptr: Any, data: Any, *, columns: int) -> Sequence[jax.Array]:
    """The `indices`, `indptr` and data of the transpose of compressed rows."""
    indices, indptr, source = compressed.transpose_rows(indices, indptr, columns=columns)
    return indices, indptr, take_entries(data, source)


@_Fusion.typed_by(lambda *operands, **_: operands)
def keep_rows(indices: Any, indptr: Any, data: Any, *, columns: int) -> Sequence[jax.Array]:
    """The same three buffers, without the entries whose column is out of range."""
    slots = jax.lax.broadcasted_iota(indptr.dtype, indices.shape, indices.ndim - 1)
    stored = jnp.where(slots < indptr[..., -1:], indices, -1)
    kept, source = compact_entries(stored[..., None], (columns,))
    indptr = count_preceding(source[..., None], indptr[..., None], indices.shape[-1:])
    return kept[..., 0], indptr, take_entries(data, source)


@_Fusion.typed_by(lambda indices, _, data, **__: [indices, data], fits=_is_int32)
def sort_rows(indices: Any, indptr: Any, data: Any, *, columns: int) -> Sequence[jax.Array]:
    """The `indices` and data of compressed rows, with the columns of each row in order."""
    extents = (indptr.shape[-1] - 1, columns)
    pairs = compressed.decompress(indices, indptr, extents=extents)
    pairs, source = sort_entries(pairs, extents, (0, 1), 2)
    return pairs[..., 1], take_entries(data, source)


def _found_types(ids: Spec, _: Spec, values: Spec, *, segments: int) -> list[Spec]:
    return [Spec((segments,), ids.dtype), Spec((segments,), values.dtype)]


def _fits_by_id(platform: str, *operands: Any, backend: Backend, **_: Any) -> bool:
    # A GPU's atomic additions come in any order.
    is_refused = platform != "cpu" and backend.deterministic
    return not is_refused and [x.dtype for x in operands] == ["int32", "int32", "float32"]


@_Fusion.typed_by(_found_types, fits=_fits_by_id)
def sum_by_id(ids: Any, used: Any, values: Any, *, segments: int) -> Sequence[jax.Array]:
    """Those of `0..segments-1` that occur, in order, and the sum of each one's values.

    Only the first `used (*batch, 1)` of `ids (*batch, n)` count. The results have the length
    `segments`, and are padded with `segments` and with zero.
    """
    is_used = jax.lax.broadcasted_iota(used.dtype, ids.shape, ids.ndim - 1) < used
    ids = jnp.where(is_used, ids, segments)
    occurs, sums = count_ids(ids, segments) > 0, scatter_reduce(values, ids, segments)
    numbers = jax.lax.broadcasted_iota(ids.dtype, occurs.shape, occurs.ndim - 1)
    found, source = compact_entries(jnp.where(occurs, numbers, segments)[..., None], (segments,))
    return found[..., 0], take_entries(sums, source)


@_Fusion.typed_by(compressed.picked_types, fits=_is_int32)
def pick_values(indices: Any, indptr: Any, rows: Any, data: Any, *, columns: int, nse: int) -> Any:
    """`pick_rows`, which gives data in place of `source`."""
    indices, indptr, source = compressed.pick_rows(indices, indptr, rows, columns=columns, nse=nse)
    return indices, indptr, take_entries(data, source)


def _dense_types(indices: Spec, indptr: Spec, data: Spec, *, columns: int) -> list[Spec]:
    return [Spec((indptr.shape[0] - 1, columns), data.dtype)]


@_Fusion.typed_by(_dense_types, fits=_is_int32)
def lay_out_rows(indices: Any, indptr: Any, data: Any, *, columns: int) -> Sequence[jax.Array]:
    """Compressed rows of scalars as a dense matrix, which is the one result."""

    def scatter(data: jax.Array, rows: jax.Array, indices: jax.Array) -> jax.Array:
        dense = jnp.zeros((indptr.shape[-1] - 1, columns), data.dtype)
        return dense.at[rows, indices].add(data, mode="drop", wrap_negative_indices=False)

    rows = expand_indptr(indptr, indices.shape[-1])
    return [map_batch(scatter, indptr.ndim - 1)(data, rows, indices)]
