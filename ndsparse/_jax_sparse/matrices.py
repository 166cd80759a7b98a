"""COO, CSR and CSC: matrices that keep their buffers as given, and compute through BCOO or BCSR."""

import abc
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from ndsparse import _jax
from ndsparse._core import canonical, plain, seal, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.base import JAXSparse
from ndsparse._core.bcoo import BCOO, checked_coordinates, coo
from ndsparse._core.bcsr import BCSR, checked_structure
from ndsparse._core.operation import operation
from ndsparse._core.signatures import Dense
from ndsparse._core.storage import Buffers
from ndsparse._core.strays import without_strays
from ndsparse._kernels.backend import Backend, backend, current_backend
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._ops.building.create import MATRIX_FORMATS
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._ops.products.matmul import matmul
from ndsparse._run import staged
from ndsparse._run.arrays import checking


def _matrix_shape(cls: type, shape: Any) -> tuple[int, ...]:
    if len(shape := validation.as_shape(shape)) != 2:
        raise ValueError(f"{cls.__name__} has two axes, got shape {shape}: use BCOO")
    return shape


class _Matrix(JAXSparse):
    """Three vectors and a shape."""

    __array_priority__ = 1000
    _buffer_names: ClassVar[tuple[str, str, str]]
    _static_names: ClassVar[tuple[str, ...]] = ("shape",)
    # The canonical form, once it is known and concrete.
    _converted: SparseArray | None = None
    _received_seal: Any = seal.ABSENT

    def _store(self, data: Any, *structure: Any) -> None:
        buffers = (validation.as_values(data), *structure)
        for name, buffer in zip(self._buffer_names, buffers, strict=True):
            setattr(self, name, canonical.to_device(buffer))
        if self.data.shape != structure[0].shape:
            raise ValueError(
                f"data has shape {self.data.shape}, but there are {len(structure[0])} indices: "
                "pass one value for each"
            )
        if _jax.is_concrete(self):
            # Converting reports bad buffers here, and not at their first use.
            self._canonical()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # For pickles of version 0.1.
        self.__dict__.update(state)
        data, *structure = self._vectors
        if isinstance(data, jax.Array | np.ndarray):
            dtype = lambda x: validation.index_dtype_for(self.shape, x.dtype)
            checked = (
                validation.as_values(data),
                *(validation.as_indices(x, dtype(x)) for x in structure),
            )
            self.__dict__.update(
                zip(self._buffer_names, map(canonical.to_device, checked), strict=True)
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.update({"_converted": None, name: value})

    @abc.abstractmethod
    def _convert(self) -> SparseArray: ...

    @abc.abstractmethod
    def _as_given(self) -> SparseArray:
        """The buffers as an array that need not be canonical, for `_multiply_as_given` alone."""

    @classmethod
    @abc.abstractmethod
    def _from_array(cls, array: SparseArray) -> Self: ...

    @abc.abstractmethod
    def _swap_axes(self) -> "_Matrix": ...

    @operation
    def _canonical(self) -> SparseArray:
        if self._converted is not None:
            return self._converted
        array = staged(type(self)._convert, compile=False)(self)
        if _jax.is_concrete(self):
            self._converted = array
        return array

    @property
    def _vectors(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._buffer_names)

    def tree_flatten(self) -> Any:
        leaves = self._vectors
        if seal.is_sealing():
            leaves += (seal.seal_for(leaves[1], 1, self._received_seal),)
        return leaves, tuple(getattr(self, name) for name in self._static_names)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        seal.refuse_float_indices(children[1], 1)
        self = object.__new__(cls)
        self.__dict__.update(zip(cls._buffer_names, children[:3], strict=True))
        self.__dict__.update(zip(cls._static_names, static, strict=True))
        if len(children) > 3 and not seal.are_indices(children[1], 1):
            self.__dict__["_received_seal"] = children[3]
        return self

    @classmethod
    def fromdense(
        cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: DTypeLike = np.int32
    ) -> Self:
        """Store the non-zero entries of a matrix. Too small an `nse` raises."""
        _matrix_shape(cls, np.shape(mat))
        return cls._from_array(BCOO.fromdense(mat, nse=nse, index_dtype=index_dtype))

    @property
    def nse(self) -> int:
        return self.data.size

    def todense(self) -> jax.Array:
        return self._canonical().todense()

    def to_bcoo(self) -> BCOO:
        """This matrix as a BCOO, which has every operation."""
        return self._canonical().to_bcoo()

    def to_bcsr(self) -> BCSR:
        """This matrix as a BCSR, which has every operation."""
        return self._canonical().to_bcsr()

    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """The transpose, which shares the buffers."""
        order = (1, 0) if axes is None else as_axes(axes, 2)
        if len(order) != 2:
            raise ValueError(f"axes {axes} are no permutation of the 2 axes of this matrix")
        if order == (0, 1):
            return self._replace(data=self.data)
        swapped = self._swap_axes()
        if _jax.is_concrete(self):
            swapped._converted = self._canonical().T
        return swapped

    def _multiply_as_given(self, x: Any, reflected: bool) -> jax.Array:
        """The native products need the entries grouped by row, but no order within a row."""
        return matmul(x, self._as_given()) if reflected else matmul(self._as_given(), x)

    @operation
    def _multiply(self, other: Any, reflected: bool) -> Any:
        is_dense = isinstance(other, jax.Array | np.ndarray) and other.ndim <= 2
        is_traced = not _jax.is_concrete(self._vectors[1:])
        if is_dense and is_traced and current_backend() == Backend() and not checking.value:
            # Sorting on every call would cost several times as much as the product. But
            # `debug_checks` would take entries that are out of order for a corrupt array.
            return self._multiply_as_given(other, reflected)
        return matmul(other, self) if reflected else matmul(self, other)

    def __matmul__(self, other: Any) -> Any:
        return self._multiply(other, reflected=False)

    def __rmatmul__(self, other: Any) -> Any:
        return self._multiply(other, reflected=True)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("a sparse matrix is never made dense implicitly: call A.todense()")

    def _lacks(self, what: str) -> str:
        return f"{type(self).__name__} has no {what}: call to_bcsr() first, for every operation"

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(self._lacks("indexing, and no operator but @"))

    def _refuse_operator(self, other: Any) -> Any:
        # A BCOO or BCSR on the other side takes this matrix as an operand.
        if isinstance(other, numbers.Number | np.generic | np.ndarray | jax.Array | _Matrix):
            self._refuse()
        return NotImplemented

    if not TYPE_CHECKING:
        __getitem__ = __iter__ = __neg__ = __pos__ = __abs__ = __invert__ = _refuse
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_operator
        __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = _refuse_operator
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __xor__ = _refuse_operator

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in dir(BCSR) and not hasattr(type(self), name):
                raise AttributeError(self._lacks(repr(name)))
            return object.__getattribute__(self, name)


def _index_vectors(cls: type, *buffers: Any) -> list[Any]:
    vectors = [validation.as_buffer(x) for x in buffers]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(
            f"{cls.__name__} takes vectors of indices, got shapes {[x.shape for x in vectors]}: "
            "use BCOO or BCSR for a batch"
        )
    return vectors


@jax.tree_util.register_pytree_node_class
class COO(_Matrix):
    """A matrix as a list of entries in any order. Duplicates add up.

    Args:
        args: `(data, row, col)`, each of length `nse`. Too large an index marks padding.
        shape: the numbers of rows and columns.
        rows_sorted: a hint that the entries come row by row. A wrong hint only costs time.
        cols_sorted: a hint that they come column by column.
        index_base: 1 for buffers that count from one.

    >>> COO(([1.0, 2.0], [1, 0], [0, 1]), shape=(2, 2)).todense().tolist()
    [[0.0, 2.0], [1.0, 0.0]]
    """

    # For programs written for pydata `sparse`, whose COO has any number of axes.
    from_numpy = BCOO.from_numpy

    _buffer_names = ("data", "row", "col")
    _static_names = ("shape", "_sorted")
    row: jax.Array
    col: jax.Array

    @operation
    def __init__(
        self,
        args: Sequence[ArrayLike],
        *,
        shape: Sequence[int],
        rows_sorted: bool = False,
        cols_sorted: bool = False,
        index_base: int = 0,
    ) -> None:
        data, row, col = validation.unpack_buffers(COO, args, self._buffer_names)
        row, col = _index_vectors(COO, row, col)
        if row.shape != col.shape:
            raise ValueError(f"row has {len(row)} indices and col {len(col)}: they must pair up")
        self.shape, self._sorted = _matrix_shape(COO, shape), (rows_sorted, cols_sorted)
        xp: Any = np if _jax.is_concrete(row, col) else jnp
        pairs = checked_coordinates(xp.stack([row, col], -1), self.shape, index_base)[0]
        data = validation.as_values(data)
        if data.shape == row.shape:  # `_store` reports a mismatch.
            pairs, data = without_strays(pairs, self.shape, data)
        self._store(data, pairs[:, 0], pairs[:, 1])

    @classmethod
    def _from_array(cls, array: SparseArray) -> Self:
        pairs = array.to_bcoo().indices
        row, col = plain.unstack(pairs, axis=1)
        return cls.tree_unflatten((array.shape, (True, False)), (array.data, row, col))

    def _swap_axes(self) -> "COO":
        static = self.shape[::-1], self._sorted[::-1]
        return COO.tree_unflatten(static, (self.data, self.col, self.row))

    def _convert(self) -> SparseArray:
        if self._sorted == (False, True):
            return self._swap_axes()._convert().T
        xp: Any = np if _jax.is_concrete(self.row, self.col) else jnp
        return BCOO((self.data, xp.stack([self.row, self.col], -1)), shape=self.shape, check=False)

    def _as_given(self) -> SparseArray:
        return coo(self.data, jnp.stack([self.row, self.col], -1), self.shape)

    def _multiply_as_given(self, x: Any, reflected: bool) -> jax.Array:
        rows = self._swap_axes() if reflected else self
        if x.shape == rows.shape[1:] and x.size and jnp.result_type(self.dtype, x).kind not in "iu":
            return _times_vector(rows, x)
        # These entries are not even grouped by row.
        with backend("portable"):
            return super()._multiply_as_given(x, reflected)


@staged
def _times_vector(a: COO, x: jax.Array) -> jax.Array:
    """One gather and one scatter: a vector needs none of the portable product's chunks."""
    dtype = jnp.result_type(a.dtype, x)
    wide = accumulator_dtype(kernel_dtype(dtype))
    stored = (a.row >= 0) & (a.row < a.shape[0]) & (a.col >= 0) & (a.col < a.shape[1])
    factors = a.data, x.at[a.col].get(mode="clip", wrap_negative_indices=False)
    left, right = (canonical.zero_unless(stored, factor.astype(wide)) for factor in factors)
    sums = jnp.zeros(a.shape[0], wide).at[a.row]
    return sums.add(left * right, mode="drop", wrap_negative_indices=False).astype(dtype)


class _Compressed(_Matrix):
    _buffer_names = ("data", "indices", "indptr")
    indices: jax.Array
    indptr: jax.Array

    @operation
    def __init__(
        self, args: Sequence[ArrayLike], *, shape: Sequence[int], index_base: int = 0
    ) -> None:
        data, indices, indptr = validation.unpack_buffers(type(self), args, self._buffer_names)
        self.shape = _matrix_shape(type(self), shape)
        indices, indptr = _index_vectors(type(self), indices, indptr)
        extents = self.shape[::-1] if isinstance(self, CSC) else self.shape
        self._store(data, *checked_structure(indices, indptr, extents, index_base))


@jax.tree_util.register_pytree_node_class
class CSR(_Compressed):
    """A matrix stored row by row. The columns of a row may come in any order, and repeat.

    Args:
        args: `(data, indices, indptr)`. Entries past `indptr[-1]` are padding.
        shape: the numbers of rows and columns.
        index_base: 1 for buffers that count from one.

    >>> CSR(([2.0, 4.0], [1, 0], [0, 1, 2]), shape=(2, 2)).T
    CSC(float32[2, 2], nse=2)
    """

    @classmethod
    def _from_array(cls, array: SparseArray) -> Self:
        rows = array.to_bcsr()
        return cls.tree_unflatten((rows.shape,), (rows.data, rows.indices, rows.indptr))

    def _swap_axes(self) -> "CSC":
        return CSC.tree_unflatten((self.shape[::-1],), self._vectors)

    def _convert(self) -> SparseArray:
        return BCSR((self.data, self.indices, self.indptr), shape=self.shape, check=False)

    def _as_given(self) -> SparseArray:
        return BCSR._wrap(Buffers(self.data, self.indices, self.indptr), self.shape)


@jax.tree_util.register_pytree_node_class
class CSC(_Compressed):
    """A matrix stored column by column: the transpose of the `CSR` with the same buffers.

    >>> CSC(([2.0, 4.0], [2, 1], [1, 2, 3]), shape=(2, 2), index_base=1).todense().tolist()
    [[0.0, 4.0], [2.0, 0.0]]
    """

    @classmethod
    def _from_array(cls, array: SparseArray) -> Any:
        return CSR._from_array(array.T)._swap_axes()

    def _swap_axes(self) -> CSR:
        return CSR.tree_unflatten((self.shape[::-1],), self._vectors)

    def _convert(self) -> SparseArray:
        return self._swap_axes()._convert().T

    def _as_given(self) -> SparseArray:
        return self._swap_axes()._as_given().T


MATRIX_FORMATS.update(coo=COO._from_array, csr=CSR._from_array, csc=CSC._from_array)


def _apply(mat: _Matrix, x: Dense, ndim: int, transpose: bool) -> jax.Array:
    if np.ndim(x) != ndim:
        raise ValueError(
            f"expected a {'vector' if ndim == 1 else 'matrix'}, got shape {np.shape(x)}: use A @ x"
        )
    return (mat.T if transpose else mat) @ x


def coo_todense(mat: COO | CSR) -> jax.Array:
    """`mat.todense()`."""
    return mat.todense()


def coo_matvec(mat: COO | CSR, v: Dense, transpose: bool = False) -> jax.Array:
    """`mat @ v` or `mat.T @ v`, for a vector."""
    return _apply(mat, v, 1, transpose)


def coo_matmat(mat: COO | CSR, B: Dense, *, transpose: bool = False) -> jax.Array:
    """`mat @ B` or `mat.T @ B`, for a dense matrix."""
    return _apply(mat, B, 2, transpose)


coo_fromdense = COO.fromdense
csr_fromdense = CSR.fromdense
csr_matmat = coo_matmat
csr_matvec = coo_matvec
csr_todense = coo_todense
