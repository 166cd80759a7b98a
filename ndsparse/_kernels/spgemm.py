"""Sparse times sparse: the pattern of a product, and its values on any pattern.

Matrices are CSR with int32 indices. Values have one dtype of 32 bits or more, and integers are
signed. The sum of `a[i, k] * b[k, j] * c[i, j]` is linear in each of its three matrices, and one
kernel computes its derivative for whichever is `wanted`. For `c` that is the product, sampled on
the pattern of `c`; the other two are the product's gradients. So the kernel is its own transpose.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ndsparse._kernels import spgemm_portable
from ndsparse._kernels.kernel import Kernel, Spec, sum_to_operand
from ndsparse._kernels.products import _bilinear_jvp

A, B, C = range(3)


class Csr(NamedTuple):
    indices: Any
    indptr: Any


def _with_safe_rows(*buffers: jax.Array) -> list[jax.Array]:
    """Pairs of indices and indptr, emptied if corrupt: overlapping rows would multiply the work."""
    safe = []
    for indices, indptr in zip(buffers[::2], buffers[1::2], strict=True):
        before = jnp.concatenate([jnp.zeros_like(indptr[..., :1]), indptr[..., :-1]], -1)
        is_valid = ((before <= indptr) & (indptr <= indices.shape[-1])).all(-1, keepdims=True)
        safe += [indices, jnp.where(is_valid, indptr, 0)]
    return safe


def _portable_count(*matrices: jax.Array, columns: int) -> Sequence[jax.Array]:
    return spgemm_portable.count(*_with_safe_rows(*matrices), columns=columns)


def _portable_fill(*matrices: jax.Array, columns: int, nse: int) -> Sequence[jax.Array]:
    return spgemm_portable.fill(*_with_safe_rows(*matrices[:4]), columns=columns, nse=nse)


def _portable_values(x: jax.Array, y: jax.Array, *matrices: jax.Array, **params: Any) -> Any:
    (result,) = _values_types(x, y, *matrices, **params)
    return (spgemm_portable.values(x, y, *_with_safe_rows(*matrices), result=result, **params),)


def _count_types(a_indices: Spec, a_indptr: Spec, *_: Spec, columns: int) -> list[Spec]:
    return [a_indptr, Spec((), np.int32)]


def _fill_types(*_: Spec, columns: int, nse: int) -> list[Spec]:
    return [Spec((nse,), np.int32)]


def _values_types(x: Any, y: Any, *matrices: Any, columns: int, wanted: int, dense: bool) -> Any:
    if dense and wanted == C:
        return [Spec((matrices[1].shape[0] - 1, columns), x.dtype)]
    return [Spec(matrices[2 * wanted].shape, x.dtype)]


_count = Kernel("spgemm_count", _portable_count, _count_types)
_fill = Kernel("spgemm_fill", _portable_fill, _fill_types)
_values = Kernel("spgemm", _portable_values, _values_types)
_bilinear_jvp(_values)


@_values.define_transpose
def _transpose(
    cotangent: jax.Array, x: Any, y: Any, *matrices: Any, wanted: int, **params: Any
) -> Any:
    roles = [x, y]
    roles.insert(wanted, cotangent)
    unknown = next(role for role in (A, B, C) if ad.is_undefined_primal(roles[role]))
    operand = roles.pop(unknown)
    (back,) = _values(*roles, *matrices, wanted=unknown, **params)
    back = sum_to_operand(back, operand, params["n_batch"])
    return *((back, None) if operand is x else (None, back)), *[None] * len(matrices)


def count_product(a: Csr, b: Csr, columns: int) -> Sequence[jax.Array]:
    """The indptr of `a @ b`, and its number of entries: `TOO_MANY` if that overflows."""
    return _count(*a, *b, n_batch=a.indices.ndim - 1, columns=columns)


def fill_product(a: Csr, b: Csr, indptr: jax.Array, columns: int, nse: int) -> jax.Array:
    """The sorted column indices of `a @ b`, given its `indptr`, which ends at `nse` or before."""
    return _fill(*a, *b, indptr, n_batch=a.indices.ndim - 1, columns=columns, nse=nse)[0]


def product_values(
    a_data: jax.Array, b_data: jax.Array, a: Csr, b: Csr, c: Csr | None, columns: int
) -> jax.Array:
    """`a @ b` at the entries of `c`, or as `(*batch, rows, columns)` if `c` is None."""
    n_batch, dense = a_data.ndim - 1, c is None
    c = c or Csr(*np.zeros((2,) + (1,) * a_data.ndim, np.int32))
    params = {"n_batch": n_batch, "columns": columns, "wanted": C, "dense": dense}
    return _values(a_data, b_data, *a, *b, *c, **params)[0]
