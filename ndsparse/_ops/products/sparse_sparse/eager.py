"""A sparse product of concrete arrays, which finds its columns and values together."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.invariants import checked_if_debugging
from ndsparse._core.staging import staged
from ndsparse._core.storage import Buffers
from ndsparse._kernels.spgemm import primitives
from ndsparse._kernels.spgemm.primitives import Csr
from ndsparse._ops.plans.patterns import with_pattern
from ndsparse._ops.products.sparse_sparse import matrices
from ndsparse._ops.products.sparse_sparse.matrices import Layout
from ndsparse._ops.products.sparse_sparse.phases import (
    CORRUPT_ROWS,
    count_entries,
    kernel_operands,
    ordered,
    require_int32,
    result_pattern,
)


@staged
def _finish(
    data: Any, sides: Any, tables: Any, indptr: jax.Array, *, layout: Layout, nse: int, dtype: Any
) -> Buffers:
    """All that follows the count. It leaves out `indptr` if that would be a copy of its own."""
    roles, dtype = layout.roles, dtype or jnp.result_type(*data)
    a, b, left, right = kernel_operands(data[0], data[1], sides, roles, dtype)
    indices, values = primitives.whole_product(
        a, b, left.csr, right.csr, indptr, layout.columns, nse
    )
    structure, source = matrices.to_structure(Csr(indices, indptr), tables, layout)
    values = matrices.unflatten(ordered(values, source).astype(dtype), roles, nse)
    return structure._replace(data=values, indptr=None if layout.is_matrix[2] else structure.indptr)


@functools.lru_cache(maxsize=1024)
def _latest_sizes(layout: Layout, nse_a: int, nse_b: int) -> collections.deque[int | None]:
    """Where `multiply_now` notes the sizes of the last two products of such operands."""
    return collections.deque([None, None], 2)


@jax.jit
def _to_host(counts: jax.Array) -> jax.Array:
    """A copy in the device's own queue, which takes a fraction of the time of an ordinary read.

    It is a program of its own because it would commit the other results to their device.
    """
    return jax.device_put(counts, jax.memory.Space.Host)


def _read_size(counts: jax.Array) -> int:
    host = np.asarray(counts)
    least, most = (host.min(initial=0), host.max(initial=0)) if host.ndim else (host.item(),) * 2
    if least == primitives.CORRUPT:
        raise ValueError(CORRUPT_ROWS)
    require_int32(most)
    return int(most)


def multiply_now(a: SparseArray, b: SparseArray, layout: Layout, dtype: Any) -> SparseArray:
    """The product of concrete arrays, as a count and then the rest.

    The rest needs the size that the count finds, and an accelerator would idle while the host
    reads it. So if the last two such products had one size, it starts at once with that, and again
    if that was wrong.
    """
    sides, tables = matrices.arrange((a, b), layout)
    indptr, counts = count_entries(sides[0].csr, sides[1].csr, columns=layout.columns)
    finish = functools.partial(
        _finish, (a.data, b.data), sides, tables, indptr, layout=layout, dtype=dtype
    )
    sizes, buffers = _latest_sizes(layout, a.nse, b.nse), None
    guess = sizes[1] if sizes[0] == sizes[1] else None
    if counts.devices().pop().platform != "cpu":
        counts = _to_host(counts)
        buffers = None if guess is None else finish(nse=guess)
    sizes.append(nse := _read_size(counts))
    if buffers is None or nse != guess:
        del buffers  # A wrong guess need not hold on to its memory.
        buffers = finish(nse=nse)
    if layout.is_matrix[2]:
        buffers = buffers._replace(indptr=indptr)
    return checked_if_debugging(with_pattern(result_pattern(buffers, layout.roles), buffers.data))
