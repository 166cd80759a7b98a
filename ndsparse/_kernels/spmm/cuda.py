"""Products through our own CUDA kernels, in csrc/gpu/spmm. XLA allocates their workspaces."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels import native
from ndsparse._kernels.kernel import Spec, accumulator_dtype
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import launch
from ndsparse._kernels.spmm.launch import Launch
from ndsparse._kernels.structure.take import take_entries

Factor = tuple[float, float]


class Encoding(enum.IntEnum):
    """The last two are what `order_by_column` makes, with the values or with their positions."""

    CSR, COO, KEYS_AND_VALUES, KEYS = range(4)


class EncodedMatrix(NamedTuple):
    indices: jax.Array
    indptr: jax.Array
    shape: tuple[int, int]
    encoding: Encoding

    @classmethod
    def of(cls, matrix: Matrix, shape: tuple[int, int]) -> "EncodedMatrix":
        encoding = Encoding.COO if matrix.is_coo else Encoding.CSR
        return cls(matrix.indices, matrix.indptr, shape, encoding)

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
        return self.shape[0] if self.encoding == Encoding.CSR else 0

    def attributes(self, grid: Launch) -> dict[str, Any]:
        return {
            "n_batch": len(self.batch),
            "layout": int(self.encoding),
            "plan": tuple(map(int, grid)),
        }


def _first_rows(batch: int, grid: Launch) -> Spec:
    return Spec((batch, grid.n_tiles + 1), np.int32)


def fits(shape: tuple[int, int], batch: int, width: int) -> bool:
    """Offsets are 64-bit, but each of these counts is an `int`, and the grid limits the width."""
    return max(*shape, batch) < 2**31 - 1 and width <= 2**19


def can_order_by_column(matrix: EncodedMatrix) -> bool:
    """Whether the batch element and the column fit one 31-bit key, and the entries an `int`."""
    n_patterns = math.prod(matrix.batch)
    key_bits = (n_patterns - 1).bit_length() + matrix.shape[1].bit_length()
    return key_bits < 32 and n_patterns * matrix.nse < 2**31


def order_by_column(data: jax.Array, matrix: EncodedMatrix) -> tuple[jax.Array, EncodedMatrix]:
    """The transpose. It is a call of its own, so that XLA shares it among a matrix's products."""
    slots = (*matrix.batch, matrix.nse)
    carries_values = data.shape == slots and data.dtype.itemsize <= 4
    sorted_entries = [Spec((*slots, 2), np.int32), Spec(slots, np.int32)]
    # A generous bound on what CUB asks for; the handler fails cleanly should it not be.
    scratch = Spec((math.prod(slots) + 2**16,), np.uint8)
    batch = math.prod(matrix.batch)
    grid = launch.for_entries(matrix.nse, matrix.n_pointers, batch, width=1)
    payloads, keys, *_ = native.call(
        "by_column",
        [*sorted_entries, *sorted_entries, scratch, _first_rows(batch, grid)],
        matrix.indices,
        matrix.indptr,
        *([data] if carries_values else []),
        shape=matrix.shape,
        **matrix.attributes(grid),
    )
    transpose = EncodedMatrix(
        payloads, keys, (matrix.shape[1], matrix.shape[0]), Encoding.KEYS_AND_VALUES
    )
    if carries_values:
        return data, transpose
    return take_entries(data, payloads[..., 1]), transpose._replace(encoding=Encoding.KEYS)


def multiply(
    result: Spec,
    c: jax.Array | None,
    data: jax.Array,
    x: jax.Array,
    matrix: EncodedMatrix,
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
        grid = launch.for_entries(matrix.nse, matrix.n_pointers, batch, width)
        sums = (0,) if wide == result.dtype else result.shape
    else:
        grid = launch.for_product(matrix.nse + matrix.shape[0], batch, width, result.dtype)
        sums = (batch, grid.n_tiles, 2, width)
        for_sweep = launch.sweep_workspace(matrix.nse, matrix.shape, batch, width, result.dtype)
        if for_sweep:
            grid = grid._replace(search_ahead=True)
    return native.call(
        "spmm" if c is None else "addmm",
        [result, _first_rows(batch, grid), Spec(sums, wide), *for_sweep],
        *([] if c is None else [jnp.broadcast_to(c, result.shape)]),
        data,
        x,
        matrix.indices,
        matrix.indptr,
        aliases=None if c is None else {0: 0},
        transpose=transpose,
        alpha=alpha,
        beta=beta,
        **matrix.attributes(grid),
    )[0]


def sddmm(result: Spec, x: jax.Array, y: jax.Array, matrix: EncodedMatrix) -> jax.Array:
    batch = math.prod(result.shape[:-1])
    grid = launch.for_samples(matrix.nse, matrix.n_pointers, batch, x.shape[-1], x.dtype)
    operands = x, y, matrix.indices, matrix.indptr
    return native.call(
        "sddmm", [result, _first_rows(batch, grid)], *operands, **matrix.attributes(grid)
    )[0]
