"""A sparse product of concrete arrays, which finds its columns and values together."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.storage import Buffers
from ndsparse._kernels.spgemm.primitives import (
    CORRUPT,
    Csr,
    whole_product,
)
from ndsparse._ops.plans.patterns import with_pattern
from ndsparse._ops.products.sparse_sparse import matrices
from ndsparse._ops.products.sparse_sparse.matrices import Arrangement
from ndsparse._ops.products.sparse_sparse.phases import (
    CORRUPT_ROWS,
    count_entries,
    kernel_operands,
    ordered,
    require_int32,
    result_pattern,
)
from ndsparse._run import staged
from ndsparse._run.arrays import validated_if_debugging


@staged
def _list_columns_and_values(
    data: Any,
    forms: Any,
    tables: Any,
    indptr: Any,
    *,
    arrangement: Arrangement,
    nse: int,
    dtype: Any,
) -> Buffers:
    roles, dtype = arrangement.roles, dtype or jnp.result_type(*data)
    a, b, left, right = kernel_operands(data[0], data[1], forms, roles, dtype)
    indices, values = whole_product(a, b, left.csr, right.csr, indptr, arrangement.columns, nse)
    structure, source = matrices.to_structure(Csr(indices, indptr), tables, arrangement)
    values = matrices.unflatten(ordered(values, source).astype(dtype), roles, nse)
    if arrangement.result_is_csr:
        # The caller has these row pointers already, and jit would copy them to return them.
        structure = structure._replace(indptr=None)
    return structure._replace(data=values)


@staged(for_host=True)
def _to_host(counts: jax.Array) -> jax.Array:
    """A program of its own, as it would commit the other results to their device."""
    return counts


def _read_size(counts: jax.Array) -> int:
    host = _to_host(counts)
    least, most = (host.min(initial=0), host.max(initial=0)) if host.ndim else (host.item(),) * 2
    if least == CORRUPT:
        raise ValueError(CORRUPT_ROWS)
    require_int32(most)
    return int(most)


def multiply_now(
    a: SparseArray, b: SparseArray, arrangement: Arrangement, dtype: Any
) -> SparseArray:
    """Count the entries of the product, then list them in buffers of just that size."""
    forms, tables = matrices.arrange((a, b), arrangement)
    indptr, counts = count_entries(forms[0].csr, forms[1].csr, columns=arrangement.columns)
    buffers = _list_columns_and_values(
        (a.data, b.data),
        forms,
        tables,
        indptr,
        arrangement=arrangement,
        nse=_read_size(counts),
        dtype=dtype,
    )
    if arrangement.result_is_csr:
        buffers = buffers._replace(indptr=indptr)
    return validated_if_debugging(
        with_pattern(result_pattern(buffers, arrangement.roles), buffers.data)
    )
