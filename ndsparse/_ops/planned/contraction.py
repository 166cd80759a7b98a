"""Contracting two sparse arrays: a symbolic phase on their indices, then a numeric one."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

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
from ndsparse._kernels import spgemm
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.spgemm import Csr
from ndsparse._kernels.spgemm_portable import TOO_MANY
from ndsparse._kernels.take import take_entries
from ndsparse._ops.axes import inverse
from ndsparse._ops.fill import depending_on, without_fill
from ndsparse._ops.planned import matrices
from ndsparse._ops.planned.matrices import Layout, Matrix
from ndsparse._ops.planned.patterns import pattern_of, with_pattern
from ndsparse._ops.planned.roles import Outline, Roles
from ndsparse._ops.product import Labels, kernel_dtype

_WHAT = "a product of two sparse arrays"


class Recipe(NamedTuple):
    """The static part of a contraction. A dense result has no `nse`."""

    roles: Roles
    columns: int
    nse: int | None = None
    masked: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Contraction:
    """The outcome of the symbolic phase. A dense result has neither a matrix nor a pattern."""

    recipe: Recipe = dataclasses.field(metadata={"static": True})
    matrices: tuple[Matrix, Matrix, Matrix | None]
    pattern: Pattern | None = None

    def __call__(self, a_data: jax.Array, b_data: jax.Array, dtype: Any = None) -> Any:
        """The numeric phase. For a sparse result, the data may have new leading batch axes."""
        values = _multiply(a_data, b_data, self.matrices, recipe=self.recipe, dtype=dtype)
        return values if self.pattern is None else with_pattern(self.pattern, values)


def _working_dtype(dtype: Any) -> np.dtype:
    wide = accumulator_dtype(kernel_dtype(dtype))
    return np.dtype(f"i{wide.itemsize}") if wide.kind == "u" else wide


def _ordered(values: jax.Array, source: Any) -> jax.Array:
    return values if source is None else take_entries(values, source)


def _kernel_operands(a: jax.Array, b: jax.Array, sides: Any, roles: Roles, dtype: Any) -> Any:
    """The values in the order of their matrices, and those matrices, all with one batch rank."""
    wide = _working_dtype(jnp.promote_types(jnp.result_type(a, b), dtype))
    a = matrices.flatten(a, roles.left, roles.riding).astype(wide)
    b = matrices.flatten(b, roles.right, roles.riding).astype(wide)
    rank = max(x.ndim for x in jax.tree.leaves((a, b, sides)))
    a, b, sides = jax.tree.map(lambda x: x[(None,) * (rank - x.ndim)], (a, b, sides))
    return _ordered(a, sides[0].source), _ordered(b, sides[1].source), *sides


@staged
def _multiply(a: jax.Array, b: jax.Array, sides: Any, *, recipe: Recipe, dtype: Any) -> jax.Array:
    roles, columns, nse, masked = recipe
    dtype = dtype or jnp.result_type(a, b)
    a, b, left, right, result = _kernel_operands(a, b, sides, roles, dtype)
    values = spgemm.product_values(
        a, b, left.csr, right.csr, result and result.csr, columns, masked
    )
    if nse is not None:
        return matrices.unflatten(_ordered(values, result.source).astype(dtype), roles, nse)
    have = roles.riding + roles.rows + roles.columns
    values = values.astype(dtype).reshape(roles.shape_of(have))
    return values.transpose([have.index(label) for label in roles.result.axes])


@staged
def _count(a: Csr, b: Csr, *, columns: int) -> Any:
    return spgemm.count_product(a, b, columns)


@staged
def _fill(a: Csr, b: Csr, indptr: jax.Array, *, columns: int, nse: int) -> jax.Array:
    return spgemm.fill_product(a, b, indptr, columns, nse)


def _require_int32(nse: int) -> None:
    if nse >= TOO_MANY:
        raise CapacityError(
            f"{_WHAT} holds under 2**31 entries in each batch element, and this one needs {nse} or "
            "more: multiply blocks of rows one at a time"
        )


def _product_pattern(a: Csr, b: Csr, columns: int, nse: int | None) -> Csr:
    indptr, counts = _compat.at_trace_time(_count, a, b, columns=columns)
    rows, nse_a, nse_b = indptr.shape[-1] - 1, a.indices.shape[-1], b.indices.shape[-1]
    bound = min(rows, nse_a) * min(columns, nse_b)
    cheap = affordable(bound * math.prod(counts.shape), a.indices.size + b.indices.size)
    ask = None if cheap else "pass nse= or plan= to ndsparse.matmul, or dense_output=True"
    nse, ok = choose_capacity(counts, nse, bound=bound, what=_WHAT, ask=ask)
    _require_int32(nse)
    indptr = depending_on(ok, indptr)
    return Csr(_compat.at_trace_time(_fill, a, b, indptr, columns=columns, nse=nse), indptr)


def _result_pattern(structure: Any, roles: Roles) -> Pattern:
    return pattern_of(
        structure, roles.shape_of(roles.result.sparse), roles.shape_of(roles.result.dense)
    )


@staged
def _finish(
    data: Any, sides: Any, tables: Any, indptr: jax.Array, *, layout: Layout, nse: int, dtype: Any
) -> SparseArray:
    """All that follows the count. Unless `nse` is exact, the result is empty and costs little."""
    roles, dtype = layout.roles, dtype or jnp.result_type(*data)
    indptr = jnp.where(indptr[..., -1].max(initial=0) == nse, indptr, 0)
    a, b, left, right = _kernel_operands(data[0], data[1], sides, roles, dtype)
    indices, values = spgemm.whole_product(a, b, left.csr, right.csr, indptr, layout.columns, nse)
    structure, source = matrices.to_structure(Csr(indices, indptr), tables, layout)
    values = matrices.unflatten(_ordered(values, source).astype(dtype), roles, nse)
    return with_pattern(_result_pattern(structure, roles), values)


@functools.lru_cache(maxsize=1024)
def _latest_size(layout: Layout, nse_a: int, nse_b: int) -> list[int]:
    """Where `_multiply_now` notes the size of a product of such operands."""
    return []


def _multiply_now(a: SparseArray, b: SparseArray, *, layout: Layout, dtype: Any) -> SparseArray:
    """The product of concrete arrays, as two compiled programs.

    The second needs the size that the first finds, and an accelerator would idle while the host
    reads it. So there it starts at once with the size of the latest such product, and again if
    that was wrong.
    """
    sides, tables = matrices.arrange((a, b), layout)
    indptr, counts = _count(sides[0].csr, sides[1].csr, columns=layout.columns)
    finish = functools.partial(
        _finish, (a.data, b.data), sides, tables, indptr, layout=layout, dtype=dtype
    )
    latest, guessed = _latest_size(layout, a.nse, b.nse), {}
    if jax.default_backend() != "cpu":
        counts.copy_to_host_async()
        guessed = {nse: finish(nse=nse) for nse in latest[:]}
    nse = int(np.asarray(counts).max(initial=0))
    _require_int32(nse)
    if nse in guessed:
        return guessed[nse]
    guessed.clear()
    latest[:] = [nse]
    return finish(nse=nse)


def _stored_form(a: SparseArray, labels: Labels) -> tuple[SparseArray, Labels]:
    """Skip a pending transpose: the product sorts the entries only if it has to."""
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
    dense_output = dense_output or not labels[2]
    layout = matrices.choose_layout(labels, tuple(map(Outline.of, arrays)), dense_output)
    roles, columns = layout.roles, layout.columns
    if not (dense_output or roles.result.sparse) and pattern is None:
        return plan_contraction(a, b, labels, pattern=_every_cell(roles))
    (left, right, *mask), tables = matrices.arrange(arrays, layout)
    if dense_output:
        return Contraction(Recipe(roles, columns), (left, right, None))
    if pattern is not None:
        sampled = _result_pattern(pattern._buffers, roles)
        recipe = Recipe(roles, columns, pattern.nse, masked=True)
        return Contraction(recipe, (left, right, mask[0]), sampled)
    csr = _product_pattern(left.csr, right.csr, columns, nse)
    structure, source = matrices.to_structure(csr, tables, layout)
    found = _result_pattern(structure, roles)
    return Contraction(Recipe(roles, columns, found.nse), (left, right, Matrix(csr, source)), found)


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
    labels = left, right, labels[2]
    has_options = any(value is not None and value is not False for value in options.values())
    if not has_options and _compat.is_concrete(a._buffers, b._buffers):
        layout = matrices.choose_layout(labels, (Outline.of(a), Outline.of(b)), False)
        if layout.roles.result.sparse:
            return _compat.at_trace_time(_multiply_now, a, b, layout=layout, dtype=dtype)
    return plan_contraction(a, b, labels, **options)(a.data, b.data, dtype)
