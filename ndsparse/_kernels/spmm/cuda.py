"""Products through our own CUDA kernels, in csrc/gpu/spmm. XLA allocates their workspaces."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels import native
from ndsparse._kernels.kernel import Spec, accumulator_dtype
from ndsparse._kernels.spmm import launch
from ndsparse._kernels.structure.take import take_entries

Factor = tuple[float, float]


class Layout(enum.IntEnum):
    CSR, COO, KEYS_AND_VALUES, KEYS = range(4)


class Matrix(NamedTuple):
    indices: jax.Array
    indptr: jax.Array
    shape: tuple[int, int]
    layout: Layout

    @classmethod
    def of(cls, indices: jax.Array, indptr: jax.Array, shape: tuple[int, int]) -> "Matrix":
        return cls(
            indices, indptr, shape, Layout.CSR if indices.ndim == indptr.ndim else Layout.COO
        )

    @property
    def batch(self) -> tuple[int, ...]:
        return np.broadcast_shapes(
            self.indices.shape[: self.indptr.ndim - 1], self.indptr.shape[:-1]
        )

    @property
    def nse(self) -> int:
        return self.indices.shape[len(self.batch)]

    @property
    def n_pointers(self) -> int:
        return self.shape[0] if self.layout == Layout.CSR else 0

    def attributes(self, plan: launch.Plan) -> dict[str, Any]:
        return {
            "n_batch": len(self.batch),
            "layout": int(self.layout),
            "plan": tuple(map(int, plan)),
        }


def _first_rows(batch: int, plan: launch.Plan) -> Spec:
    return Spec((batch, plan.n_tiles + 1), np.int32)


def fits(shape: tuple[int, int], batch: int, width: int) -> bool:
    """Offsets are 64-bit, but each of these counts is an `int`, and the grid limits the width."""
    return max(*shape, batch) < 2**31 - 1 and width <= 2**19


def can_order_by_column(matrix: Matrix) -> bool:
    """Whether the batch element and the column fit one 31-bit key, and the entries an `int`."""
    n_patterns = math.prod(matrix.batch)
    key_bits = (n_patterns - 1).bit_length() + matrix.shape[1].bit_length()
    return key_bits < 32 and n_patterns * matrix.nse < 2**31


def order_by_column(data: jax.Array, matrix: Matrix) -> tuple[jax.Array, Matrix]:
    """The transpose. It is a call of its own, so that XLA shares it among a matrix's products."""
    slots = (*matrix.batch, matrix.nse)
    carries_values = data.shape == slots and data.dtype.itemsize <= 4
    sorted_entries = [Spec((*slots, 2), np.int32), Spec(slots, np.int32)]
    # A generous bound on what CUB asks for; the handler fails cleanly should it not be.
    scratch = Spec((math.prod(slots) + 2**16,), np.uint8)
    batch = math.prod(matrix.batch)
    plan = launch.for_entries(matrix.nse, matrix.n_pointers, batch, width=1)
    payloads, keys, *_ = native.call(
        "by_column",
        [*sorted_entries, *sorted_entries, scratch, _first_rows(batch, plan)],
        matrix.indices,
        matrix.indptr,
        *[data] * carries_values,
        shape=matrix.shape,
        **matrix.attributes(plan),
    )
    transpose = Matrix(payloads, keys, (matrix.shape[1], matrix.shape[0]), Layout.KEYS_AND_VALUES)
    if carries_values:
        return data, transpose
    return take_entries(data, payloads[..., 1]), transpose._replace(layout=Layout.KEYS)


def multiply(
    result: Spec,
    c: jax.Array | None,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    transpose: bool,
    alpha: Factor,
    beta: Factor,
) -> jax.Array:
    """SpMM, or with `c` addmm. Transposed, it adds atomically."""
    batch, width = math.prod(result.shape[:-2]), result.shape[-1]
    wide = accumulator_dtype(result.dtype)
    sums: tuple[int, ...]
    for_sweep: list[Spec] = []
    if transpose:
        plan = launch.for_entries(matrix.nse, matrix.n_pointers, batch, width)
        sums = (0,) if wide == result.dtype else result.shape
    else:
        plan = launch.for_product(matrix.nse + matrix.shape[0], batch, width, result.dtype)
        sums = (batch, plan.n_tiles, 2, width)
        for_sweep = launch.sweep_workspace(matrix.nse, matrix.shape, batch, width, result.dtype)
        if for_sweep:
            plan = plan._replace(search_ahead=True)
    return native.call(
        "spmm" if c is None else "addmm",
        [result, _first_rows(batch, plan), Spec(sums, wide), *for_sweep],
        *[] if c is None else [jnp.broadcast_to(c, result.shape)],
        data,
        x,
        matrix.indices,
        matrix.indptr,
        aliases=None if c is None else {0: 0},
        transpose=transpose,
        alpha=alpha,
        beta=beta,
        **matrix.attributes(plan),
    )[0]


def sddmm(result: Spec, x: jax.Array, y: jax.Array, matrix: Matrix) -> jax.Array:
    batch = math.prod(result.shape[:-1])
    plan = launch.for_samples(matrix.nse, matrix.n_pointers, batch, x.shape[-1], x.dtype)
    operands = x, y, matrix.indices, matrix.indptr
    return native.call(
        "sddmm", [result, _first_rows(batch, plan)], *operands, **matrix.attributes(plan)
    )[0]
