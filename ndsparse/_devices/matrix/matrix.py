"""Products, sums and scaling of a distributed matrix."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import to_device
from ndsparse._core.checks import depending_on, require_unwrapped
from ndsparse._core.seal import unsealed
from ndsparse._core.validation import as_values
from ndsparse._devices.matrix.exchange import Fetch, Halo, Ring
from ndsparse._devices.matrix.line import DeviceLine
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._ops.common import entries
from ndsparse._ops.common.wrapping import is_narrower_than_numpys, product_unless_wrapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DistributedMatrix:
    """A matrix of which each device holds some rows; see `distribute`.

    `@` takes a dense vector or matrix on either side, and gives one that is sharded. `*` and `/`
    scale the stored entries by a scalar, a row or a column.
    """

    _blocks: tuple[SparseArray, ...]
    _exchange: Halo | Ring
    _line: DeviceLine = dataclasses.field(metadata={"static": True})
    # The rows and the columns that belong to each device, before any transpose.
    _shares: tuple[int, int] = dataclasses.field(metadata={"static": True})
    _is_transposed: bool = dataclasses.field(metadata={"static": True})

    ndim = 2
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, int]:
        """It includes the empty rows and columns that `pad=True` added."""
        rows, columns = (share * self._line.size for share in self._shares)
        return (columns, rows) if self._is_transposed else (rows, columns)

    @property
    def dtype(self) -> np.dtype:
        return self._blocks[0].dtype

    @property
    def T(self) -> "DistributedMatrix":
        """The transpose, on the same buffers."""
        return dataclasses.replace(self, _is_transposed=not self._is_transposed)

    @property
    def exchange(self) -> str:
        """`"halo"` or `"ring"`."""
        return "halo" if isinstance(self._exchange, Halo) else "ring"

    @property
    def rows_received(self) -> int:
        """How many rows of the dense operand each device receives in one product."""
        if isinstance(self._exchange, Halo):
            return sum(request.shape[-1] for request in self._exchange.requests)
        return (self._line.size - 1) * self._shares[1]

    @property
    def data(self) -> tuple[jax.Array, ...]:
        """The values, padding included, as sharded arrays."""
        return tuple(block.data for block in self._blocks)

    def with_data(self, data: Sequence[jax.Array]) -> "DistributedMatrix":
        """The same pattern with other values, shaped like `data`."""
        if [x.shape for x in data] != (shapes := [x.shape for x in self.data]):
            raise ValueError(f"expected values of shapes {shapes}, got {[x.shape for x in data]}")
        blocks = tuple(block.with_data(x) for block, x in zip(self._blocks, data, strict=True))
        return dataclasses.replace(self, _blocks=blocks)

    def __repr__(self) -> str:
        return f"DistributedMatrix({self.dtype}{list(self.shape)}, devices={self._line.size})"

    def __matmul__(self, x: Any) -> jax.Array:
        x = _dense(x)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {x.shape}{_PADDING}")
        return _product(self, x)

    def __rmatmul__(self, x: Any) -> jax.Array:
        return (self.T @ _dense(x).T).T

    def sum(self, axis: int | None = None, *, keepdims: bool = False) -> jax.Array:
        """Row or column sums as a sharded dense vector, or the sum of all entries."""
        if axis is None:
            return _total(self.sum(1, keepdims=keepdims), keepdims)
        axis = np.lib.array_utils.normalize_axis_index(axis, 2)
        sums = _row_sums(self if axis == 1 else self.T)
        return jnp.expand_dims(sums, axis) if keepdims else sums

    def _scaled(self, combine: Callable[..., Any], factor: Any) -> "DistributedMatrix":
        factor, (rows, columns) = _dense(factor), self.shape
        if factor.size == 1 and factor.ndim <= 2:
            return self.with_data([combine(x, factor.reshape(())) for x in self.data])
        if factor.shape not in ((rows, 1), (1, columns), (columns,)):
            raise ValueError(f"cannot scale shape {self.shape} by shape {factor.shape}{_PADDING}")
        by_rows = (factor.shape == (rows, 1)) != self._is_transposed
        return self.with_data(_scaled_data(self, factor.reshape(-1), combine, by_rows))

    def __mul__(self, factor: Any) -> "DistributedMatrix":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, factor: Any) -> "DistributedMatrix":
        return self._scaled(operator.truediv, factor)

    def own_entries(self) -> scipy.sparse.coo_array:
        """The entries on this process's devices, in the whole shape. All processes must call it."""
        line, found = self._line, []
        for buffers in _global_entries(self):
            parts = [line.own_parts(x) for x in buffers]
            for rank in line.own_ranks:
                *listed, is_stored = (part[rank] for part in parts)
                found.append([x[is_stored] for x in listed])
        data, rows, columns = map(np.concatenate, zip(*found, strict=True))
        data = data.astype(accumulator_dtype(data.dtype))  # SciPy has no half precision.
        coordinates = (columns, rows) if self._is_transposed else (rows, columns)
        return scipy.sparse.coo_array((data, coordinates), self.shape)


_PADDING = "; ndsparse.shard_rows(..., pad=True) pads an array to the size of a padded matrix"


def _dense(x: Any) -> jax.Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex | list):
        raise TypeError(f"a distributed matrix takes dense operands, not {type(x).__name__}")
    return to_device(as_values(x)) if isinstance(x, np.ndarray | list) else jnp.asarray(x)


def _on_devices(function: Callable[..., Any], a: DistributedMatrix, *dense: jax.Array) -> Any:
    """`function(blocks, exchange, *dense)` on each device's part, without the device axis."""
    line = a._line
    if line.axis_name in line.mesh.explicit_axes:
        dense = jax.sharding.reshard(dense, line.sharding)

    def on_device(blocks: Any, exchange: Any, *parts: jax.Array) -> Any:
        return function(*jax.tree.map(lambda x: x[0], (blocks, exchange)), *parts)

    with _jax.lenient_modes(), unsealed():
        return line.map(on_device)(a._blocks, a._exchange, *dense)


@jax.jit(static_argnums=2)
def _product(a: DistributedMatrix, x: jax.Array, fetch: Fetch | None = None) -> jax.Array:
    def on_device(blocks: Any, exchange: Any, x: jax.Array) -> jax.Array:
        method = exchange.transposed_product if a._is_transposed else exchange.product
        multiply = lambda x, *blocks: method(fetch or a._line.fetch, blocks, x)
        dtype = jnp.result_type(a.dtype, x)
        # Sums of parts are added up again, and half precision would round each of them.
        wide = x.astype(accumulator_dtype(dtype))
        return product_unless_wrapped(multiply, wide, *blocks).astype(dtype)

    return _on_devices(on_device, a, x)


@jax.jit(static_argnums=1)
def _total(sums: jax.Array, keepdims: bool) -> jax.Array:
    total = sums.sum(keepdims=keepdims)
    if not is_narrower_than_numpys(total.dtype, None):
        return total
    estimate = sums.sum(dtype=np.float32, keepdims=keepdims)
    return depending_on(require_unwrapped(total, estimate, "this sum"), total)


@jax.jit
def _row_sums(a: DistributedMatrix) -> jax.Array:
    ones = jnp.ones(a.shape[1], jnp.zeros((), a.dtype).sum().dtype)
    # A device that holds whole rows needs only the others' ones, so nothing travels.
    return _product(a, ones, None if a._is_transposed else lambda x, _: jnp.ones_like(x))


@jax.jit(static_argnums=(2, 3))
def _scaled_data(
    a: DistributedMatrix, vector: jax.Array, combine: Callable[..., Any], by_rows: bool
) -> list[jax.Array]:
    def on_device(blocks: Any, exchange: Any, vector: jax.Array) -> list[jax.Array]:
        if by_rows:
            factors = exchange.at_rows(blocks, vector)
        else:
            factors = exchange.at_columns(a._line.fetch, blocks, vector)
        pairs = zip(blocks, factors, strict=True)
        return [combine(entries.clean_data(block), factor)[None] for block, factor in pairs]

    return _on_devices(on_device, a, vector)


@jax.jit
def _global_entries(a: DistributedMatrix) -> list[Any]:
    """For each block its values, rows and columns in the whole matrix, and which are stored."""

    def on_device(blocks: Any, exchange: Any) -> list[Any]:
        rank = jax.lax.axis_index(a._line.axis_name)
        own_rows, own_columns = (rank * share + jnp.arange(share) for share in a._shares)
        columns = exchange.at_columns(a._line.fetch, blocks, own_columns)
        data, masks = [block.data for block in blocks], map(entries.stored_mask, blocks)
        listed = list(zip(data, exchange.at_rows(blocks, own_rows), columns, masks, strict=True))
        return jax.tree.map(lambda x: x[None], listed)

    return _on_devices(on_device, a)
