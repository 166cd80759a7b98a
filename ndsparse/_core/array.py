"""The NumPy face that BCOO and BCSR share. Every method delegates to an operation."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.operation import operation
from ndsparse._core.storage import Storage

Axes = int | Sequence[int] | None


@functools.cache
def _api() -> Any:
    # The one late import: operations are built on these classes.
    import ndsparse._methods

    return ndsparse._methods


def _is_spmatrix_star(frame: Any) -> bool:
    """For SciPy's old matrices `S * A` is a matrix product, but our `__rmul__` is not."""
    return frame.f_back.f_code.co_name != "__matmul__"


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: "SparseArray", other: Any) -> Any:
        other = _api().as_operand(other)
        if other is NotImplemented:
            return NotImplemented
        function = getattr(_api(), name)
        return function(other, self) if reflected else function(self, other)

    return method


def _method(name: str) -> Any:
    def method(self: "SparseArray", *args: Any, **kwargs: Any) -> Any:
        return getattr(_api(), name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"`ndsparse.{name}` of this array."
    return method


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
        mat: Any,
        *,
        nse: int | None = None,
        index_dtype: Any = np.int32,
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
    def from_numpy(cls, x: Any, fill_value: Any = None) -> Self:
        """Store the cells that differ from `fill_value`, as in pydata `sparse`."""
        return _api().from_numpy(x, fill_value, format=cls.format)

    @classmethod
    def from_scipy_sparse(
        cls, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0
    ) -> Self:
        """Copy a SciPy sparse array or matrix of any format, summing its duplicates."""
        return _api().from_scipy(mat, cls.format, index_dtype, n_batch, n_dense)

    def todense(self) -> jax.Array:
        """Every cell, as a JAX array."""
        return _api().todense(self)

    def to_scipy(self, *, copy: bool = True) -> Any:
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

    def copy(self) -> Self:
        """This array in buffers of its own, such as to keep it when the original is donated."""
        return jax.tree.map(jnp.copy, self)

    def to_bcoo(self) -> Any:
        """The same array as BCOO."""
        return _api().keeping_fixed(_api().to_bcoo, self)

    def to_bcsr(self) -> Any:
        """The same array as BCSR; it must have two sparse axes."""
        return _api().keeping_fixed(_api().to_bcsr, self)

    def update_layout(
        self,
        *,
        n_batch: int | None = None,
        n_dense: int | None = None,
        on_inefficient: str | None = "error",
        nse: int | None = None,
    ) -> Any:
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

    def sort_indices(self) -> Self:
        """The same array, as a new object: its entries are always sorted."""
        return self._alias()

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
    def pattern(self) -> Any:
        """The structure without the values."""
        return _api().Pattern.of(self)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """`ndsparse.reshape` of this array."""
        return _api().reshape(self, shape[0] if len(shape) == 1 else shape, order=order)

    def transpose(self, *order: Any, axes: Axes = None) -> Any:
        """`ndsparse.transpose` of this array."""
        return _api().transpose(self, order[0] if len(order) == 1 else order or axes)

    @property
    def T(self) -> Any:
        """All axes reversed. Products use a transposed matrix without building it."""
        return _api().transpose(self)

    @property
    def mT(self) -> Any:
        """The last two axes swapped."""
        return _api().matrix_transpose(self)

    @property
    def real(self) -> Any:
        return _api().real(self)

    @property
    def imag(self) -> Any:
        return _api().imag(self)

    @property
    def at(self) -> Any:
        """Functional updates: `A.at[key].set(v)`, `add`, `multiply`, `min`, `max` and `get`."""
        return _api().At(self)

    def __getitem__(self, key: Any) -> Any:
        return _api().getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("sparse arrays are immutable: use A = A.at[key].set(value)")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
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

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise BufferError("DLPack has no sparse arrays: export A.todense(), or use A.to_torch()")

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()  # type: ignore[attr-defined]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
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

    @property
    def device(self) -> Any:
        """The device that holds the values, or their sharding."""
        return self._base.data.device

    def to_device(self, device: Any, /, *, stream: None = None) -> Self:
        """`jax.device_put` of this array."""
        return jax.device_put(self, device)

    def __repr__(self) -> str:
        return _api().describe(self)

    def _repr_inline_(self, max_width: int) -> str:
        # The line that xarray shows for a variable, beside its dimensions and dtype.
        return f"{self.format.upper()}(nse={self.nse})"[:max_width]

    def _repr_html_(self) -> str | None:
        return _api().describe_in_html(self)

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    astype = _method("astype")
    clip = _method("clip")
    compact = _method("compact")
    conj = _method("conj")
    conjugate = _method("conjugate")
    count_stored = _method("count_stored")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    map_values = _method("map_values")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    prod = _method("prod")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    sort = _method("sort")
    squeeze = _method("squeeze")
    std = _method("std")
    stored_mask = _method("stored_mask")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")
    broadcast_to = _method("broadcast_to")
    cumprod = _method("cumprod")
    isinf = _method("isinf")
    isnan = _method("isnan")
    flatten, amax, amin, round_, to_scipy_sparse = ravel, max, min, round, to_scipy

    def matvec(self, x: Any) -> Any:
        """`self @ x`. With `rmatvec`, it lets SciPy's solvers take this array as an operator."""
        return self @ x

    def rmatvec(self, x: Any) -> Any:
        """`self.conj().mT @ x`."""
        return (self.conj() if self.dtype.kind == "c" else self).mT @ x

    rmatmat = rmatvec

    @property
    def nnz(self) -> Any:
        """The number of stored cells that differ from the fill value. Compare `nse`."""
        return _api().count_differing(self)

    @property
    def density(self) -> Any:
        """`nnz` as a share of all cells."""
        return self.nnz / float(self.size) if self.size else float("nan")

    @property
    def coords(self) -> tuple[jax.Array, ...]:
        """A vector for each axis, as in SciPy: where the values of `data` lie, up to its padding.

        Stored zeros count. All axes must be sparse, and the indices concrete.
        """
        return _api().stored_coordinates(self)

    def asformat(self, format: Any) -> Any:
        """The same array as "bcoo" or "bcsr". pydata's and SciPy's names choose the nearer one."""
        return _api().asformat(self, format)

    multiply = _Elsewhere("A * B")
    toarray = _Elsewhere("A.todense(), or ndsparse.asnumpy(A) for a NumPy array")
    tocoo = _Elsewhere("A.to_bcoo()")
    tocsr = _Elsewhere("A.to_bcsr()")

    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("invert")
    __eq__ = _operator("equal")
    __ne__ = _operator("not_equal")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __add__ = _operator("add")
    __radd__ = _operator("add", reflected=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", reflected=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__ = _operator("remainder")
    __rmod__ = _operator("remainder", reflected=True)
    __divmod__ = _operator("divmod")
    __rdivmod__ = _operator("divmod", reflected=True)
    __pow__ = _operator("power")
    __rpow__ = _operator("power", reflected=True)
    __matmul__ = _operator("matmul")
    __rmatmul__ = _operator("matmul", reflected=True)
    __and__ = _operator("bitwise_and")
    __rand__ = _operator("bitwise_and", reflected=True)
    __or__ = _operator("bitwise_or")
    __ror__ = _operator("bitwise_or", reflected=True)
    __xor__ = _operator("bitwise_xor")
    __rxor__ = _operator("bitwise_xor", reflected=True)
    __lshift__ = _operator("left_shift")
    __rlshift__ = _operator("left_shift", reflected=True)
    __rshift__ = _operator("right_shift")
    __rrshift__ = _operator("right_shift", reflected=True)
