"""What COO, GCXS and DOK share, and the way in and out of them."""

from __future__ import annotations

import copyreg
import functools
import math
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
import scipy.sparse
from numpy.lib.mixins import NDArrayOperatorsMixin

import ndsparse
from ndsparse._protocols.numpy_functions import _translate
from ndsparse.pydata import _cellwise, _held, _reduce
from ndsparse.pydata._held import Held, in_64_bits

# opt_einsum and its kin call the functions of the top-level package that an array's class names.
# Those of `ndsparse` would round to 32 bits, so the classes name this alias of `ndsparse.pydata`.
ALIAS = "ndsparse_pydata"
FORMATS: dict[str, Any] = {}


class _Format(type):
    """Lets a class be pickled by its true name, which a new process can import."""


def _pickled(cls: type) -> Any:
    if cls.__module__ != ALIAS:
        return cls.__qualname__
    return pkgutil.resolve_name, (f"ndsparse.pydata:{cls.__name__}",)


copyreg.pickle(_Format, _pickled)


def namespace() -> Any:
    return sys.modules["ndsparse.pydata"]


def unwrap(x: Any) -> Any:
    """A sparse array of any library as a held one, and a JAX array as NumPy's."""
    if isinstance(x, SparseArray):
        return x._array
    if isinstance(x, jax.Array):
        return np.asarray(x)
    return _held.hold(ndsparse.asarray(x).unfix_pattern()) if ndsparse.issparse(x) else x


def sparse_operand(x: Any) -> Held:
    """`unwrap`, but a dense array becomes sparse."""
    x = unwrap(x)
    return x if isinstance(x, Held) else _held.from_dense(np.asanyarray(x))


def wrap(result: Any, *operands: Any) -> Any:
    """A held result in the format of the operands if they agree, else as COO."""
    if isinstance(result, jax.Array):
        return np.array(result)
    if not isinstance(result, Held):
        return result
    models = [x for x in operands if isinstance(x, SparseArray)]
    if result.ndim and len({x.format for x in models}) == 1:
        return models[0]._like(_held.hold(result))
    return FORMATS["coo"]._holding(_held.hold(result))


def into(out: Any, result: Any) -> Any:
    """Carry out `out=`. Every name for that array sees the new cells."""
    out = out[0] if isinstance(out, tuple) else out
    if out is None:
        return result
    if not isinstance(out, SparseArray):
        raise TypeError(f"out must be a sparse array, got {type(out).__name__}")
    if out.shape != result.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {out.shape} doesn't match the broadcast "
            f"shape {result.shape}"
        )
    if not isinstance(result, SparseArray):
        raise ValueError("the result is dense, so it cannot go into a sparse array: use x = x + y")
    out._array = result.astype(out.dtype, copy=False)._array
    return out


def _is_operand(x: Any) -> bool:
    is_plain = isinstance(x, np.ndarray) and type(x).__array_ufunc__ is np.ndarray.__array_ufunc__
    is_plain = is_plain and not isinstance(x, np.ma.MaskedArray)
    return is_plain or np.isscalar(x) or isinstance(x, jax.Array) or ndsparse.issparse(x)


@in_64_bits
def elemwise(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply an elementwise NumPy function to every cell. `kwargs` go to it, except `dtype`."""
    if not all(map(_is_operand, args)):
        return NotImplemented
    if not any(map(ndsparse.issparse, args)):
        raise ValueError("None of the args is sparse: call the function itself")
    dtype = None if isinstance(func, np.ufunc) else kwargs.pop("dtype", None)
    function = functools.partial(func, **kwargs) if kwargs else func
    cast = function if dtype is None else lambda *x: np.asarray(function(*x)).astype(dtype)
    operands = [np.asarray(x) if isinstance(x, np.ndarray) else unwrap(x) for x in args]
    return wrap(_cellwise.evaluate(cast, operands), *args)


def _cells_of(x: Any) -> Any:
    """An index that may be, or hold, a sparse array."""
    if isinstance(x, tuple):
        return tuple(map(_cells_of, x))
    return x.todense() if isinstance(x, SparseArray) else x


def _check_cast(ufunc: np.ufunc, inputs: Sequence[Any], out: Any, options: Any) -> None:
    """NumPy's complaint, if the result of `ufunc` may not be cast to the dtype of `out`."""
    empty = [np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in inputs]
    ufunc(*empty, out=np.empty(0, out.dtype), **options)


class SparseArray(NDArrayOperatorsMixin, metaclass=_Format):  # type: ignore[metaclass]
    """The base class of `COO`, `GCXS` and `DOK`."""

    __module__ = ALIAS
    __array_priority__ = 12
    format: ClassVar[str]
    device = "cpu"
    # Each format provides these.
    _array: Any
    shape: Any
    dtype: Any
    nnz: Any
    fill_value: Any

    def __init_subclass__(cls) -> None:
        if "format" in vars(cls):
            FORMATS.setdefault(cls.format, cls)

    @classmethod
    def _holding(cls, a: Held) -> Self:
        self = object.__new__(cls)
        self._array = a
        return self

    def _like(self, a: Held) -> Any:
        """A result in this array's format."""
        return FORMATS[self.format]._holding(a)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def density(self) -> float:
        return self.nnz / self.size if self.size else math.nan

    @property
    @in_64_bits
    def nbytes(self) -> int:
        return self._array._base.nbytes

    def __sizeof__(self) -> int:
        return self.nbytes

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def _summary(self) -> str:
        return f"nnz={self.nnz}, fill_value={self.fill_value}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: shape={self.shape}, dtype={self.dtype}, {self._summary()}>"

    def _repr_inline_(self, max_width: int) -> str:
        # The line that xarray shows for a variable, beside its dimensions and dtype.
        return f"<{type(self).__name__}: {self._summary()}>"[:max_width]

    @in_64_bits
    def todense(self) -> np.ndarray:
        """Every cell, in a new NumPy array."""
        return _held.dense_of(self._array)

    def maybe_densify(self, max_size: int = 1000, min_density: float = 0.25) -> np.ndarray:
        """`todense`, unless the array is both larger and sparser than these limits."""
        if self.size > max_size and self.density < min_density:
            raise ValueError(
                f"{self} is too large and too sparse: raise max_size, or use todense()"
            )
        return self.todense()

    @in_64_bits
    def asformat(self, format: str | type, **kwargs: Any) -> Any:
        """As "coo", "gcxs", "csr", "csc" or "dok". GCXS takes `compressed_axes`."""
        name = getattr(format, "format", None) if isinstance(format, type) else format
        if name in ("csr", "csc"):
            if self.ndim != 2:
                raise ValueError(f"{name} is for matrices, not for shape {self.shape}: use gcxs")
            return self.asformat("gcxs", compressed_axes=(int(name == "csc"),), **kwargs)
        if name not in FORMATS:
            error = NotImplementedError if isinstance(format, str) else ValueError
            raise error(f"unknown format {format!r}: choose one of {(*FORMATS, 'csr', 'csc')}")
        if name == self.format and not kwargs:
            return self
        return FORMATS[name]._converted(self, **kwargs)

    @classmethod
    def _converted(cls, x: SparseArray) -> Self:
        return cls._holding(x._array)

    @in_64_bits
    def to_scipy_sparse(self, accept_fv: Any = None) -> Any:
        """A `coo_array`. The fill value must be zero, or among `accept_fv`, and becomes zero."""
        accepted = np.atleast_1d(0 if accept_fv is None else accept_fv)
        if not _held.equals(accepted, self.fill_value).any():
            raise ValueError(
                f"fill_value={self.fill_value} but should be in {accepted}: SciPy's is always zero"
            )
        return _held.with_fill(self._array, 0).to_bcoo().to_scipy()

    def tocsr(self) -> scipy.sparse.csr_array:
        return self.asformat("csr").to_scipy_sparse()

    def tocsc(self) -> scipy.sparse.csc_array:
        return self.asformat("csc").to_scipy_sparse()

    def to_device(self, device: Any, /, *, stream: None = None) -> Self:
        check_device(device)
        return self

    @in_64_bits
    def copy(self, deep: bool = True) -> Self:
        """An array that writes to this one leave alone, whatever `deep` is."""
        return self._like(self._array)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not int(os.environ.get("SPARSE_AUTO_DENSIFY", "0")):
            raise RuntimeError("a sparse array is never made dense implicitly: call todense()")
        return np.asarray(self.todense(), dtype)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"):
            raise ValueError(f"array API version {api_version!r} is not supported")
        return namespace()

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__
        ours = (SparseArray, Held, np.ndarray, jax.Array)
        is_known = lambda t: issubclass(t, ours) or t.__module__.startswith("sparse.")
        if func != getattr(np, name, None) or not all(map(is_known, types)):
            return NotImplemented
        # pydata's functions take their options in another order than NumPy's.
        args, kwargs = _translate(func, args, kwargs)
        if callable(function := getattr(namespace(), name, None)):
            return function(*args, **kwargs)
        if not (args and args[0] is self and hasattr(self, name)):
            return NotImplemented
        if callable(attribute := getattr(self, name)):
            return attribute(*args[1:], **kwargs)
        return attribute if len(args) == 1 and not kwargs else NotImplemented

    @in_64_bits
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", ())
        if not all(map(_is_operand, inputs)) or not all(isinstance(x, SparseArray) for x in out):
            return NotImplemented
        if "where" in kwargs:
            raise TypeError(f"{ufunc.__name__} takes no `where` with a sparse array: use where()")
        if method == "reduce":
            return into(out or None, inputs[0].reduce(ufunc, **kwargs))
        if method == "outer":
            left, right = (x if ndsparse.issparse(x) else np.asarray(x) for x in inputs)
            inputs = left.reshape(left.shape + (1,) * right.ndim), right
        elif method != "__call__" or (out and ufunc.nout > 1):
            return NotImplemented
        if ufunc.signature:
            product = getattr(namespace(), ufunc.__name__, None)
            return into(out or None, product(*inputs, **kwargs)) if product else NotImplemented
        if ufunc.nout > 1:
            part = lambda *x, which: ufunc(*x, **kwargs)[which]
            return tuple(elemwise(part, *inputs, which=i) for i in range(ufunc.nout))
        if out:
            _check_cast(ufunc, inputs, out[0], kwargs)
        return into(out or None, elemwise(ufunc, *inputs, **kwargs))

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
        if self.ndim:
            raise TypeError(f"only an array without axes is an index, not {self}")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else super().__format__(spec)

    @in_64_bits
    def __getitem__(self, key: Any) -> Any:
        key = _cells_of(key if isinstance(key, tuple) else (key,))
        result = self._array[key]
        if isinstance(result, Held) and result.n_sparse:
            # Where lists pick single cells, ndsparse stores the absent ones too.
            picks_cells = any(map(np.ndim, key))
            return wrap(_held.pruned(_held.hold(result)) if picks_cells else result, self)
        cells = ndsparse.asnumpy(result)
        if not cells.ndim and not any(x is ... for x in key):
            return cells[()]
        return self._like(_held.from_dense(cells, self.fill_value))

    @in_64_bits
    def _moved(self, move: Callable[..., Any], *args: Any) -> Any:
        """ndsparse's function `move`, which puts the same values in other cells."""
        result = move(self._array, *args)
        if not self.ndim:
            # The cell of an array without axes is its fill value.
            shape, fill = result.shape, self.fill_value
            result = _held.from_entries(
                [np.empty(0, int)] * len(shape), np.empty(0, self.dtype), shape, fill
            )
        return wrap(result if isinstance(result, Held) else _held.scalar(result), self)

    def reshape(self, shape: Any, order: str | None = "C") -> Any:
        if order not in ("C", None):
            raise NotImplementedError(f"reshape takes only order='C', got {order!r}")
        return self._moved(ndsparse.reshape, shape)

    def flatten(self, order: str | None = "C") -> Any:
        return self.T.reshape(-1) if order == "F" else self.reshape(-1, order)

    def transpose(self, axes: Any = None) -> Any:
        return self._moved(ndsparse.transpose, axes)

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        return self._moved(ndsparse.swapaxes, axis1, axis2)

    def squeeze(self, axis: Any = None) -> Any:
        return self._moved(ndsparse.squeeze, axis)

    def broadcast_to(self, shape: Any) -> Any:
        return self._moved(ndsparse.broadcast_to, shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        if self.ndim < 2:
            raise ValueError(f"a matrix transpose needs two axes, got shape {self.shape}")
        return self.swapaxes(-1, -2)

    @in_64_bits
    def nonzero(self) -> tuple[np.ndarray, ...]:
        if self.fill_value != 0 or not self.ndim:
            raise ValueError(f"nonzero needs an axis and a fill value of zero, got {self}")
        a = self._array
        return tuple(_held.coords_of(a)[:, _held.values_of(a) != 0].astype(np.intp, order="C"))

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> Any:
        if self.dtype == dtype:
            return self.copy() if copy else self
        return elemwise(lambda x: x.astype(dtype, casting=casting), self)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        return into(out, elemwise(np.round, self, decimals=decimals))

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        result = self.copy() if min is None else np.maximum(self, min)
        return into(out, result if max is None else np.minimum(result, max))

    @property
    def real(self) -> Any:
        return elemwise(np.real, self)

    @property
    def imag(self) -> Any:
        return elemwise(np.imag, self)

    def conj(self) -> Any:
        return np.conj(self)

    def isinf(self) -> Any:
        return np.isinf(self)

    def isnan(self) -> Any:
        return np.isnan(self)

    @in_64_bits
    def reduce(self, method: np.ufunc, axis: Any = 0, keepdims: bool = False, **kwargs: Any) -> Any:
        """`method.reduce` of this array."""
        return wrap(_reduce.by_ufunc(method, self._array, axis, keepdims, **kwargs), self)

    @in_64_bits
    def _reduced(self, name: str, axis: Any, keepdims: bool, out: Any, **options: Any) -> Any:
        return into(out, wrap(_reduce.named(name, self._array, axis, keepdims, **options), self))

    def sum(
        self, axis: Any = None, keepdims: Any = False, dtype: Any = None, out: Any = None
    ) -> Any:
        return self._reduced("sum", axis, keepdims, out, dtype=dtype)

    def prod(
        self, axis: Any = None, keepdims: Any = False, dtype: Any = None, out: Any = None
    ) -> Any:
        return self._reduced("prod", axis, keepdims, out, dtype=dtype)

    def mean(
        self, axis: Any = None, keepdims: Any = False, dtype: Any = None, out: Any = None
    ) -> Any:
        return self._reduced("mean", axis, keepdims, out, dtype=dtype)

    def max(self, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
        return self._reduced("max", axis, keepdims, out)

    def min(self, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
        return self._reduced("min", axis, keepdims, out)

    def any(self, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
        return self._reduced("any", axis, keepdims, out)

    def all(self, axis: Any = None, keepdims: bool = False, out: Any = None) -> Any:
        return self._reduced("all", axis, keepdims, out)

    def var(
        self,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        return self._reduced("var", axis, keepdims, out, dtype=dtype, ddof=ddof)

    def std(
        self,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        return self._reduced("std", axis, keepdims, out, dtype=dtype, ddof=ddof)

    amax, amin, round_ = max, min, round

    def dot(self, other: Any) -> Any:
        return namespace().dot(self, other)

    def matvec(self, x: np.ndarray) -> np.ndarray:
        """`self @ x`. With `rmatvec`, it lets SciPy's solvers take this array as an operator."""
        return self @ x

    def rmatvec(self, x: np.ndarray) -> np.ndarray:
        return (self.conj() if self.dtype.kind == "c" else self).mT @ x


def check_device(device: Any) -> None:
    if device not in ("cpu", None):
        raise ValueError(f"device must be 'cpu' or None, got {device!r}")
