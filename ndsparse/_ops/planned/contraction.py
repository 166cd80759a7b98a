"""Contracting two sparse arrays: a symbolic phase on their indices, then a numeric one."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import to_device
from ndsparse._core.capacity import affordable, as_capacity, choose_capacity
from ndsparse._core.errors import CapacityError
from ndsparse._core.pattern import Pattern
from ndsparse._core.staging import staged
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels import spgemm
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.spgemm import Csr
from ndsparse._kernels.spgemm_portable import TOO_MANY
from ndsparse._kernels.take import take_entries
from ndsparse._ops import entries
from ndsparse._ops.axes import inverse
from ndsparse._ops.fill import depending_on, without_fill
from ndsparse._ops.planned import matrices
from ndsparse._ops.planned.matrices import Matrix
from ndsparse._ops.planned.patterns import pattern_of, with_pattern
from ndsparse._ops.planned.roles import Outline, Roles, assign_roles
from ndsparse._ops.product import Labels, kernel_dtype

_WHAT = "a product of two sparse arrays"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Contraction:
    """The outcome of the symbolic phase. A dense result has no `result` and no `pattern`."""

    left: Matrix
    right: Matrix
    result: Matrix | None
    pattern: Pattern | None
    roles: Roles = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    def __call__(self, a_data: jax.Array, b_data: jax.Array, dtype: Any = None) -> Any:
        """The numeric phase. The data may have more leading batch axes than were planned for."""
        static = {"roles": self.roles, "columns": self.columns, "dtype": dtype}
        if self.pattern is None:
            return _dense_values(a_data, b_data, self.left, self.right, **static)
        sides = self.left, self.right, self.result
        data = _sparse_values(a_data, b_data, *sides, nse=self.pattern.nse, **static)
        return with_pattern(self.pattern, data)


def _multiply(
    data: tuple[jax.Array, jax.Array], sides: Any, roles: Roles, columns: int, dtype: Any
) -> jax.Array:
    dtype = dtype or jnp.result_type(*data)
    wide = accumulator_dtype(kernel_dtype(jnp.promote_types(jnp.result_type(*data), dtype)))
    if wide.kind == "u":
        wide = np.dtype(f"i{wide.itemsize}")
    splits = roles.left, roles.right
    flat = [matrices.flatten(x, own, roles.riding) for x, own in zip(data, splits, strict=True)]
    rank = max(x.ndim for x in (*flat, *jax.tree.leaves(sides)))
    flat, sides = jax.tree.map(lambda x: x[(None,) * (rank - x.ndim)], (flat, sides))
    left, right, result = sides
    ordered = lambda x, side: x if side.source is None else take_entries(x, side.source)
    x, y = ordered(flat[0].astype(wide), left), ordered(flat[1].astype(wide), right)
    values = spgemm.product_values(x, y, left.csr, right.csr, result and result.csr, columns)
    return (values if result is None else ordered(values, result)).astype(dtype)


@staged
def _sparse_values(
    a: jax.Array, b: jax.Array, *sides: Matrix, roles: Roles, columns: int, dtype: Any, nse: int
) -> jax.Array:
    return matrices.unflatten(_multiply((a, b), sides, roles, columns, dtype), roles, nse)


@staged
def _dense_values(
    a: jax.Array, b: jax.Array, *sides: Matrix, roles: Roles, columns: int, dtype: Any
) -> jax.Array:
    values = _multiply((a, b), (*sides, None), roles, columns, dtype)
    values = values.reshape(*values.shape[:-2], *roles.shape_of(roles.rows + roles.columns))
    have = roles.riding + roles.rows + roles.columns
    return values.transpose([have.index(label) for label in roles.result.axes])


@staged
def _count(a: Csr, b: Csr, *, columns: int) -> Any:
    return spgemm.count_product(a, b, columns)


@staged
def _fill(a: Csr, b: Csr, indptr: jax.Array, *, columns: int, nse: int) -> jax.Array:
    return spgemm.fill_product(a, b, indptr, columns, nse)


def _product_pattern(a: Csr, b: Csr, columns: int, nse: int | None) -> Csr:
    indptr, counts = _compat.at_trace_time(_count, a, b, columns=columns)
    rows, nse_a, nse_b = indptr.shape[-1] - 1, a.indices.shape[-1], b.indices.shape[-1]
    bound = min(rows, nse_a) * min(columns, nse_b)
    cheap = affordable(bound * math.prod(counts.shape), a.indices.size + b.indices.size)
    ask = None if cheap else "pass nse= or plan= to ndsparse.matmul, or dense_output=True"
    nse, ok = choose_capacity(counts, nse, bound=bound, what=_WHAT, ask=ask)
    if nse >= TOO_MANY:
        raise CapacityError(
            f"{_WHAT} holds under 2**31 entries in each batch element, and this one needs {nse} or "
            "more: multiply blocks of rows one at a time"
        )
    indptr = depending_on(ok, indptr)
    return Csr(_compat.at_trace_time(_fill, a, b, indptr, columns=columns, nse=nse), indptr)


def _stored_form(a: SparseArray, labels: Labels) -> tuple[SparseArray, Labels]:
    """Skip a pending transpose: the entries get sorted once, in the order that the product needs."""
    if a._view is None:
        return a, labels
    return a._view.source, tuple(labels[axis] for axis in inverse(a._view.axes))


def _every_cell(roles: Roles) -> SparseArray:
    """The pattern of a result without sparse axes."""
    batch, dense = roles.shape_of(roles.result.batch), roles.shape_of(roles.result.dense)
    indices = to_device(np.zeros((*batch, 1, 0), np.int32))
    return coo(np.broadcast_to(False, (*batch, 1, *dense)), indices, ())


def plan_contraction(
    a: SparseArray,
    b: SparseArray,
    labels: tuple[Labels, Labels, Labels],
    *,
    nse: int | None = None,
    dense_output: bool = False,
    pattern: SparseArray | None = None,
) -> Contraction:
    """The symbolic phase, which runs at trace time if the indices are concrete."""
    if nse is not None and (dense_output or pattern is not None):
        reason = "dense_output=True" if dense_output else "a pattern"
        raise ValueError(f"nse={nse} has no meaning with {reason}: leave one of them out")
    nse = None if nse is None else as_capacity(nse)
    arrays = [a, b] if pattern is None else [a, b, pattern]
    roles = assign_roles(labels, tuple(map(Outline.of, arrays)))
    dense_output = dense_output or not labels[2]
    if not (dense_output or roles.result.sparse) and pattern is None:
        pattern = _every_cell(roles)
        arrays.append(pattern)
    numberings = matrices.choose_numberings(arrays, roles, dense_output)
    (left, right, *mask), tables = matrices.arrange(arrays, roles, numberings)
    columns = numberings[2].size
    if dense_output:
        return Contraction(left, right, None, None, roles, columns)
    extents, dense = roles.shape_of(roles.result.sparse), roles.shape_of(roles.result.dense)
    if pattern is not None:
        sampled = pattern_of(pattern._buffers, extents, dense)
        return Contraction(left, right, mask[0], sampled, roles, columns)
    csr = _product_pattern(left.csr, right.csr, columns, nse)
    dtype = index_dtype_for(extents, max(a.indices.dtype, b.indices.dtype))
    compressed = entries.keeps_bcsr(a, extents)
    structure, source = matrices.to_structure(csr, tables, roles, compressed, dtype)
    found = pattern_of(structure, extents, dense)
    return Contraction(left, right, Matrix(csr, source), found, roles, columns)


def contract_sparse(
    a: SparseArray,
    b: SparseArray,
    labels: tuple[Labels, Labels, Labels],
    dtype: Any = None,
    **options: Any,
) -> Any:
    """Sum over the labels that `a` and `b` share and the result lacks.

    The result has the format of `a` where it can, and is dense if it has no axes. `options`
    are those of `plan_contraction`.
    """
    a, left = _stored_form(a, labels[0])
    b, right = _stored_form(b, labels[1])
    a, b = without_fill(a, "a product"), without_fill(b, "a product")
    return plan_contraction(a, b, (left, right, labels[2]), **options)(a.data, b.data, dtype)
