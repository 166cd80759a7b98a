"""The NumPy face that BCOO and BCSR share. Every method delegates to an operation."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

import jax
import numpy as np
import scipy.sparse
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from ndsparse._core.operation import operation
from ndsparse._core.signatures import (
    Accumulation,
    Axes,
    Dense,
    Extreme,
    MatrixProduct,
    Operator,
    Reduction,
    Shape,
    SparseOperator,
    Spread,
    Unary,
)
from ndsparse._core.storage import Storage

if TYPE_CHECKING:
    from ndsparse import _methods as methods
    from ndsparse._core.bcoo import BCOO
    from ndsparse._core.bcsr import BCSR
    from ndsparse._core.pattern import Pattern
    from ndsparse._methods import At


@functools.cache
def _api() -> Any:
    # The one late import: operations are built on these classes.
    import ndsparse._methods

    return ndsparse._methods


def _is_spmatrix_star(frame: Any) -> bool:
    """For SciPy's old matrices `S * A` is a matrix product, but our `__rmul__` is not."""
    return frame.f_back.f_code.co_name != "__matmul__"


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: SparseArray, other: object) -> Any:
        other = _api().as_operand(other)
        if other is NotImplemented:
            return NotImplemented
        function = getattr(_api(), name)
        return function(other, self) if reflected else function(self, other)

    return method


def _both_ways(name: str) -> tuple[Operator, Operator]:
    return _operator(name), _operator(name, reflected=True)


class _Method:
    """A public function as a method. It is looked up late, since operations import this class."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, array: Any, owner: type) -> Any:
        return getattr(_api(), self._name).__get__(array, owner)


class _Methods:
    def __getattr__(self, name: str) -> Any:
        return _Method(name)


# Type checkers see the functions themselves, unless a method declares a closer type.
_method: Any = _Method
if not TYPE_CHECKING:
    methods = _Methods()


class _Elsewhere:
    """A name from SciPy or pydata `sparse` that is no attribute here. Its error says what is."""

    def __init__(self, instead: str) -> None:
        self._instead = instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, array: Any, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no {self._name!r}: use {self._instead}")


class SparseArray(Storage):
    """The base class of `BCOO` and `BCSR`."""

    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def fromdense(
        cls,
        mat: ArrayLike,
        *,
        nse: int | None = None,
        index_dtype: DTypeLike = np.int32,
        n_dense: int = 0,
        n_batch: int = 0,
    ) -> Self:
        """Store the non-zero entries of `mat`. Too small an `nse` raises.

        >>> import ndsparse
        >>> ndsparse.BCOO.fromdense(np.eye(3)).nse
        3
        """
        return _api().fromdense(mat, cls.format, nse, index_dtype, n_batch, n_dense)

    @classmethod
    def from_numpy(cls, x: ArrayLike, fill_value: ArrayLike | None = None) -> Self:
        """Store the cells that differ from `fill_value`, as in pydata `sparse`."""
        return _api().from_numpy(x, fill_value, format=cls.format)

    @classmethod
    def from_scipy_sparse(
        cls,
        mat: scipy.sparse.sparray | scipy.sparse.spmatrix,
        *,
        index_dtype: DTypeLike | None = None,
        n_dense: int = 0,
        n_batch: int = 0,
    ) -> Self:
        """Copy a SciPy sparse array or matrix of any format, summing its duplicates."""
        return _api().from_scipy(mat, cls.format, index_dtype, n_batch, n_dense)

    def todense(self) -> jax.Array:
        """Every cell, as a JAX array."""
        return _api().todense(self)

    def to_scipy(self, *, copy: bool = True) -> scipy.sparse.csr_array | scipy.sparse.coo_array:
        """A `csr_array` for a BCSR matrix, and a `coo_array` for anything else.

        Args:
            copy: if false, the result holds read-only views of the buffers where it can.

        >>> import ndsparse
        >>> ndsparse.eye(3, format="bcsr").to_scipy().indptr.tolist()
        [0, 1, 2, 3]
        """
        return _api().to_scipy(self, copy)

    def to_pydata(self, *, copy: bool = True) -> Any:
        """A pydata `sparse.GCXS` for a BCSR matrix, and a `sparse.COO` for anything else.

        Args:
            copy: if false, the result holds read-only views of the buffers where it can.
        """
        return _api().to_pydata(self, copy)

    def to_torch(self, *, copy: bool = True) -> Any:
        """A torch CSR tensor for a BCSR, and a COO tensor for a BCOO. Dense axes stay dense.

        Args:
            copy: if false, the tensor may share memory, so that writing to it changes this array.
        """
        return _api().to_torch(self, copy)

    def to_bcoo(self) -> BCOO:
        """The same array as BCOO."""
        return _api().keeping_fixed(_api().to_bcoo, self)

    def to_bcsr(self) -> BCSR:
        """The same array as BCSR; it must have two sparse axes."""
        return _api().keeping_fixed(_api().to_bcsr, self)

    def update_layout(
        self,
        *,
        n_batch: int | None = None,
        n_dense: int | None = None,
        on_inefficient: str | None = "error",
        nse: int | None = None,
    ) -> SparseArray:
        """The same array with another split; BCOO unless two sparse axes remain.

        Args:
            n_batch: the new number of batch axes.
            n_dense: the new number of dense axes.
            on_inefficient: "error", "warn" or None, for a change that multiplies the storage:
                more dense axes, or more batch axes while tracing without `nse`.
            nse: the capacity of the result.
        """
        return _api().update_layout(self, n_batch, n_dense, on_inefficient, nse)

    def sum_duplicates(self, nse: int | None = None, remove_zeros: bool = True) -> Self:
        """Drop stored zeros and spare capacity. Duplicates were summed on construction."""
        return _api().compact(self, nse=nse, remove_zeros=remove_zeros)

    def prepare(self) -> Self:
        """This matrix with its transpose planned, for `A.T @ X` and for the gradient of `A @ X`.

        The plan is as large as the matrix, and `with_data` keeps it.
        """
        return _api().keeping_fixed(_api().prepare, self)

    def fix_pattern(self) -> Self:
        """This array with its pattern in the tree structure, and only its values as leaves.

        Optimisers, `jax.grad`, `psum` and donation then treat it like any dense parameter. Results
        on the same pattern stay fixed. jit compiles once for each distinct pattern.

        >>> import ndsparse
        >>> a = ndsparse.eye(2).fix_pattern()
        >>> jax.grad(lambda a: (a * a).sum())(a).todense().tolist()
        [[2.0, 0.0], [0.0, 2.0]]
        """
        return _api().fix_pattern(self)

    def unfix_pattern(self) -> Self:
        """This array with its indices as leaves again, so that jit serves any pattern."""
        return _api().unfix_pattern(self)

    with_data = operation(Storage.with_data)
    with_fill = operation(Storage.with_fill)
    unshare = operation(Storage.unshare)

    @property
    def pattern(self) -> Pattern:
        """The structure without the values."""
        return _api().Pattern.of(self)

    def reshape(self, *shape: Shape, order: str = "C") -> SparseArray:
        """`ndsparse.reshape` of this array."""
        return _api().reshape(self, shape[0] if len(shape) == 1 else shape, order=order)

    def transpose(self, *order: Axes, axes: Axes = None) -> SparseArray:
        """`ndsparse.transpose` of this array."""
        return _api().transpose(self, order[0] if len(order) == 1 else order or axes)

    @property
    def T(self) -> SparseArray:
        """All axes reversed. Products use a transposed matrix without building it."""
        return _api().transpose(self)

    @property
    def mT(self) -> SparseArray:
        """The last two axes swapped."""
        return _api().matrix_transpose(self)

    @property
    def real(self) -> SparseArray:
        return _api().real(self)

    @property
    def imag(self) -> SparseArray:
        return _api().imag(self)

    @property
    def at(self) -> At:
        """Functional updates: `A.at[key].set(v)`, `add`, `multiply`, `min`, `max` and `get`."""
        return _api().At(self)

    @overload
    def __getitem__(self, key: tuple[int, ...]) -> Any: ...
    @overload
    def __getitem__(self, key: object) -> SparseArray | Any: ...
    def __getitem__(self, key: object) -> Any:
        return _api().getitem(self, key)

    def __iter__(self) -> Iterator[SparseArray | Any]:
        return (self[i] for i in range(len(self)))

    def item(self) -> Any:
        """The value of an array of one cell, as a Python scalar."""
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is no scalar: use any() or all()")
        return self.todense().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only an integer array without axes is an index, not {self}")
        return self.item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        remedy, caller = "call A.todense()", sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("scipy."):
            if caller.f_code.co_name == "_matmul_dispatch" and not _is_spmatrix_star(caller):
                # This is how an operand tells SciPy to leave `S @ A` to its `__rmatmul__`.
                return np.empty((), object)
            remedy = "give SciPy A.to_scipy(), or write ndsparse.asarray(S) * A for S * A"
        raise TypeError(f"a sparse array is never made dense implicitly: {remedy}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _api().array_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _api().array_function(func, types, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return _api().array_namespace(api_version)

    __repr__, _repr_html_ = _method("describe"), _method("describe_in_html")

    def astype(self, dtype: DTypeLike, /, *, copy: bool = False) -> Self:
        """`ndsparse.astype` of this array."""
        return _api().astype(self, dtype, copy=copy)

    def clip(self, min: object = None, max: object = None) -> SparseArray | Any:
        """`ndsparse.clip` of this array."""
        return _api().clip(self, min, max)

    def dot(self, b: object, *, sparse_output: bool | None = None, nse: int | None = None) -> Any:
        """`ndsparse.dot` of this array."""
        return _api().dot(self, b, sparse_output=sparse_output, nse=nse)

    def compact(
        self, nse: int | None = None, *, remove_zeros: bool = False, check: bool = True
    ) -> Self:
        """`ndsparse.compact` of this array."""
        return _api().compact(self, nse, remove_zeros=remove_zeros, check=check)

    def map_values(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        """`ndsparse.map_values` of this array."""
        return _api().map_values(self, function)

    def round(self, decimals: int = 0) -> Self:
        """`ndsparse.round` of this array."""
        return _api().round(self, decimals)

    broadcast_to = methods.broadcast_to
    count_stored = methods.count_stored
    cumprod = methods.cumprod
    cumsum = methods.cumsum
    diagonal = methods.diagonal
    nonzero = methods.nonzero
    ravel = methods.ravel
    repeat = methods.repeat
    sort = methods.sort
    squeeze = methods.squeeze
    stored_mask = methods.stored_mask
    swapaxes = methods.swapaxes
    take = methods.take
    trace = methods.trace
    all: Reduction = _method("all")
    any: Reduction = _method("any")
    argmax: Reduction = _method("argmax")
    argmin: Reduction = _method("argmin")
    max: Extreme = _method("max")
    min: Extreme = _method("min")
    mean: Accumulation = _method("mean")
    prod: Accumulation = _method("prod")
    sum: Accumulation = _method("sum")
    std: Spread = _method("std")
    var: Spread = _method("var")
    conj: Unary = _method("conj")
    conjugate: Unary = _method("conjugate")
    isinf: Unary = _method("isinf")
    isnan: Unary = _method("isnan")
    amax: Extreme = max
    amin: Extreme = min
    flatten, round_, to_scipy_sparse = ravel, round, to_scipy

    def matvec(self, x: Dense) -> jax.Array:
        """`self @ x`. With `rmatvec`, it lets SciPy's solvers take this array as an operator."""
        return self @ x

    def rmatvec(self, x: Dense) -> jax.Array:
        """`self.conj().mT @ x`."""
        return (self.conj() if self.dtype.kind == "c" else self).mT @ x

    rmatmat = rmatvec

    @property
    def nnz(self) -> int | Any:
        """The number of stored cells that differ from the fill value. Compare `nse`."""
        return _api().count_differing(self)

    @property
    def density(self) -> float | Any:
        """`nnz` as a share of all cells."""
        return self.nnz / float(self.size) if self.size else float("nan")

    @property
    def coords(self) -> tuple[jax.Array, ...]:
        """A vector for each axis, as in SciPy: where the values of `data` lie, up to its padding.

        Stored zeros count. All axes must be sparse, and the indices concrete.
        """
        return _api().stored_coordinates(self)

    def entries(self) -> tuple[tuple[jax.Array, ...], jax.Array]:
        """The stored cells in row-major order: a vector of coordinates for each axis, and values.

        There is no padding, and stored zeros count. The indices must be concrete.

        >>> import ndsparse
        >>> (rows, columns), values = ndsparse.asarray([[0, 7], [8, 0]], n_batch=1).entries()
        >>> rows.tolist(), columns.tolist(), values.tolist()
        ([0, 1], [1, 0], [7, 8])
        """
        return _api().list_entries(self)

    def asformat(self, format: str | type) -> SparseArray:
        """The same array as "bcoo" or "bcsr". pydata's and SciPy's names choose the nearer one."""
        return _api().asformat(self, format)

    multiply = _Elsewhere("A * B")
    toarray = _Elsewhere("A.todense(), or ndsparse.asnumpy(A) for a NumPy array")
    tocoo = _Elsewhere("A.to_bcoo()")
    tocsr = _Elsewhere("A.to_bcsr()")

    __neg__: Unary = _method("negative")
    __pos__: Unary = _method("positive")
    __abs__: Unary = _method("abs")
    __invert__: Unary = _method("invert")
    __eq__: Operator = _operator("equal")
    __ne__: Operator = _operator("not_equal")
    __lt__: Operator = _operator("less")
    __le__: Operator = _operator("less_equal")
    __gt__: Operator = _operator("greater")
    __ge__: Operator = _operator("greater_equal")
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__: SparseOperator = _operator("multiply")
    __rmul__: SparseOperator = _operator("multiply", reflected=True)
    __truediv__: SparseOperator = _operator("divide")
    __rtruediv__: Operator = _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __divmod__: Callable[[object], tuple[Any, Any]] = _operator("divmod")
    __rdivmod__: Callable[[object], tuple[Any, Any]] = _operator("divmod", reflected=True)
    __pow__, __rpow__ = _both_ways("power")
    __matmul__: MatrixProduct = _operator("matmul")
    __rmatmul__: MatrixProduct = _operator("matmul", reflected=True)
    __and__: SparseOperator = _operator("bitwise_and")
    __rand__: SparseOperator = _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
