"""The two phases of a sparse product: a symbolic one on the indices, then a numeric one."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import to_device
from ndsparse._core.capacity import affordable, choose_capacity
from ndsparse._core.checks import depending_on
from ndsparse._core.errors import CapacityError
from ndsparse._core.pattern import Pattern
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.spgemm.portable import CORRUPT, TOO_MANY
from ndsparse._kernels.spgemm.primitives import Csr, count_product, fill_product, product_values
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common.fill import after_check, guard_dropped_fill, require_zero_fill
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._ops.products.labels import Labels
from ndsparse._ops.products.sparse_sparse import matrices
from ndsparse._ops.products.sparse_sparse.matrices import CsrForm
from ndsparse._ops.products.sparse_sparse.roles import Outline, Roles
from ndsparse._ops.shape.patterns import pattern_of, with_pattern
from ndsparse._run import staged

_WHAT = "a product of two sparse arrays"
CORRUPT_ROWS = "a matrix has corrupt indices: its rows must ascend from 0, and end within nse"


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
    matrices: tuple[CsrForm, CsrForm, CsrForm | None]
    pattern: Pattern | None = None

    def __call__(self, a: SparseArray, b: SparseArray, dtype: Any = None, ok: Any = True) -> Any:
        """The numeric phase. For a sparse result, the operands may have new leading batch axes.

        The result depends on `ok`, the flag of `require_zero_fills` and of any other checks.
        """
        a_data, b_data = (guard_dropped_fill(x.data, x, _WHAT) for x in (a, b))
        # Tying an array to `ok` costs a pass over it, and an operand is smaller than the result.
        # But if any buffer is empty, the result does not depend on the operand and is tied itself.
        if a_data.size and b_data.size and self.recipe.nse != 0:
            a_data, ok = depending_on(ok, a_data), True
        values = _multiply(a_data, b_data, self.matrices, recipe=self.recipe, dtype=dtype)
        if ok is not True and values.size:
            # These values are constant zeros, so a choice between them and zero would fold away.
            values, ok = jnp.where(ok, values, jnp.ones((), values.dtype)), True
        if self.pattern is None:
            return values
        return after_check(ok, with_pattern(self.pattern, values))


def require_zero_fills(a: SparseArray, b: SparseArray) -> Any:
    return require_zero_fill(a, "a product") & require_zero_fill(b, "a product")


def _working_dtype(dtype: Any) -> np.dtype:
    wide = accumulator_dtype(kernel_dtype(dtype))
    return np.dtype(f"i{wide.itemsize}") if wide.kind == "u" else wide


def ordered(values: jax.Array, source: Any) -> jax.Array:
    return values if source is None else take_entries(values, source)


def kernel_operands(a: jax.Array, b: jax.Array, forms: Any, roles: Roles, dtype: Any) -> Any:
    """The values in the order of their matrices, and those matrices, all with one batch rank."""
    wide = _working_dtype(jnp.promote_types(jnp.result_type(a, b), dtype))
    a = matrices.flatten(a, roles.left, roles.kernel_batch).astype(wide)
    b = matrices.flatten(b, roles.right, roles.kernel_batch).astype(wide)
    rank = max(x.ndim for x in jax.tree.leaves((a, b, forms)))
    a, b, forms = jax.tree.map(lambda x: x[(None,) * (rank - x.ndim)], (a, b, forms))
    return ordered(a, forms[0].source), ordered(b, forms[1].source), *forms


@staged
def _multiply(a: jax.Array, b: jax.Array, forms: Any, *, recipe: Recipe, dtype: Any) -> jax.Array:
    roles, columns, nse, masked = recipe
    dtype = dtype or jnp.result_type(a, b)
    a, b, left, right, result = kernel_operands(a, b, forms, roles, dtype)
    values = product_values(a, b, left.csr, right.csr, result and result.csr, columns, masked)
    if nse is not None:
        return matrices.unflatten(ordered(values, result.source).astype(dtype), roles, nse)
    have = roles.kernel_batch + roles.rows + roles.columns
    values = values.astype(dtype).reshape(roles.shape_of(have))
    return values.transpose([have.index(label) for label in roles.result.axes])


count_entries, _fill = staged(count_product), staged(fill_product)


def require_int32(nse: int) -> None:
    if nse >= TOO_MANY:
        raise CapacityError(
            f"{_WHAT} holds under 2**31 entries in each batch element, and this one needs {nse} or "
            "more: multiply blocks of rows one at a time"
        )


def _most_terms(a: Csr, b: Csr) -> float:
    """An entry of one factor meets at most the fullest line of the other, if that is concrete."""
    most = math.inf
    if _jax.is_concrete(b.indptr):
        most = a.indices.shape[-1] * int(np.diff(_jax.to_host(b.indptr)).max(initial=0))
    if _jax.is_concrete(a):
        columns, ends = np.broadcast_arrays(
            _jax.to_host(a.indices), _jax.to_host(a.indptr)[..., -1:]
        )
        stored = np.nonzero(np.arange(columns.shape[-1]) < ends)
        element = np.ravel_multi_index(stored[:-1], columns.shape[:-1]) if columns.ndim > 1 else 0
        counts = np.unique(element * 2**32 + columns[stored].astype(np.int64), return_counts=True)[
            1
        ]
        most = min(most, b.indices.shape[-1] * int(counts.max(initial=0)))
    return most


def _product_pattern(a: Csr, b: Csr, columns: int, nse: int | None) -> Csr:
    indptr, totals = count_entries(a, b, columns=columns)
    counts = _jax.to_host(totals) if _jax.is_concrete(totals) else totals
    rows, nse_a, nse_b = indptr.shape[-1] - 1, a.indices.shape[-1], b.indices.shape[-1]
    bound = min(rows, nse_a) * min(columns, nse_b)
    if nse is None and not _jax.is_concrete(counts):
        bound = int(min(bound, _most_terms(a, b)))
    cheap = affordable(bound * math.prod(counts.shape), a.indices.size + b.indices.size)
    ask = None if cheap else "pass nse= or plan= to ndsparse.matmul, or dense_output=True"
    is_sound = counts != CORRUPT, CORRUPT_ROWS
    nse, ok = choose_capacity(counts, nse, bound=bound, what=_WHAT, ask=ask, also=is_sound)
    require_int32(nse)
    indptr = depending_on(ok, indptr)
    return Csr(_fill(a, b, indptr, columns=columns, nse=nse), indptr)


def result_pattern(structure: Any, roles: Roles) -> Pattern:
    return pattern_of(
        structure, roles.shape_of(roles.result.sparse), roles.shape_of(roles.result.dense)
    )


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
    arrays = [a, b] if pattern is None else [a, b, pattern]
    dense_output = dense_output or not labels[2]
    arrangement = matrices.choose_arrangement(labels, tuple(map(Outline.of, arrays)), dense_output)
    roles, columns = arrangement.roles, arrangement.columns
    if not (dense_output or roles.result.sparse) and pattern is None:
        return plan_contraction(a, b, labels, pattern=_every_cell(roles))
    (left, right, *mask), tables = matrices.arrange(arrays, arrangement)
    if dense_output:
        return Contraction(Recipe(roles, columns), (left, right, None))
    if pattern is not None:
        sampled = result_pattern(pattern._buffers, roles)
        recipe = Recipe(roles, columns, pattern.nse, masked=True)
        return Contraction(recipe, (left, right, mask[0]), sampled)
    csr = _product_pattern(left.csr, right.csr, columns, nse)
    structure, source = matrices.to_structure(csr, tables, arrangement)
    found = result_pattern(structure, roles)
    return Contraction(
        Recipe(roles, columns, found.nse), (left, right, CsrForm(csr, source)), found
    )
