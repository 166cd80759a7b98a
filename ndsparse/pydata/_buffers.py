"""NumPy buffers such as `data` and `coords`, which programs may write to.

JAX's arrays cannot be written to. So an array lends out copies, and before each operation it looks
whether they have changed. Once the program has let go of them, that costs nothing.
"""

import sys
import threading
import weakref
from typing import Any, Self

import numpy as np

from ndsparse.pydata import _held
from ndsparse.pydata._base import SparseArray
from ndsparse.pydata._held import Held, in_64_bits

Buffers = dict[str, np.ndarray]

# Dask's threads share their chunks.
_LENDING = threading.RLock()


def _are_unchanged(lent: Buffers, own: Buffers) -> bool:
    """Values are compared by their bits, for the sake of NaN and of the sign of zero."""
    bits = lambda x: (x.dtype, x.shape, x.tobytes())
    is_same = lambda name, x: (
        bits(x) == bits(own[name]) if name == "data" else np.array_equal(x, own[name])
    )
    return all(is_same(name, x) for name, x in lent.items())


def buffer(name: str) -> Any:
    """The property that lends the buffer of this name."""

    def get(self: "Buffered") -> np.ndarray:
        with _LENDING:
            return self._lend(name)

    def replace(self: "Buffered", values: Any) -> None:
        with _LENDING:
            if values is not self._lend(name):
                self._lent = {**(self._lent or {}), name: np.array(values)}

    return property(get, replace)


class Buffered(SparseArray):
    """An array whose entries show as buffers. A format says how to list and to read them."""

    _current: Held
    _lent: Buffers | None = None
    _index_dtype: Any = np.intp

    def _list(self, a: Held) -> Buffers:
        """The buffers of `a`, which may be read-only."""
        raise NotImplementedError

    def _read(self, buffers: Buffers, shape: tuple[int, ...], fill: Any) -> Held:
        raise NotImplementedError

    @property
    def _array(self) -> Held:
        if self._lent is not None:
            with _LENDING:
                self._follow_writes()
        return self._current

    @_array.setter
    def _array(self, a: Held) -> None:
        self._current, self._lent = a, None

    @in_64_bits
    def _follow_writes(self) -> None:
        a, lent = self._current, self._lent or {}
        if not _are_unchanged(lent, own := self._list(a)):
            self._current = self._read(own | lent, a.shape, _held.fill_of(a))
            if not _are_unchanged(own | lent, self._list(self._current)):
                # They are out of order, and must go on lining up with each other.
                self._lent = {name: np.array(x) for name, x in own.items()} | lent
                return
        loans = {name: weakref.ref(x) for name, x in lent.items()}
        self._lent = lent = {}  # Only the program's references are left.
        self._lent = {name: x for name, loan in loans.items() if (x := loan()) is not None} or None

    def _lend(self, name: str) -> np.ndarray:
        if name not in (self._lent or {}):
            self._lent = {**(self._lent or {}), name: self._copy_of(name)}
        return self._lent[name]  # type: ignore[index]

    @in_64_bits
    def _copy_of(self, name: str) -> np.ndarray:
        dtype = None if name == "data" else self._index_dtype
        return np.array(self._list(self._current)[name], dtype, order="C")

    # These do not depend on what was written, which may be half done.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._current.shape

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype if "data" in (self._lent or {}) else self._current.dtype

    @property
    @in_64_bits
    def nnz(self) -> int:
        return len(self.data) if "data" in (self._lent or {}) else _held.count_of(self._current)

    @property
    @in_64_bits
    def fill_value(self) -> Any:
        return self.dtype.type(_held.fill_of(self._current))

    @fill_value.setter
    @in_64_bits
    def fill_value(self, value: Any) -> None:
        self._current = _held.with_fill(self._array, value)

    data = buffer("data")

    def _with_index_dtype(self, dtype: Any, largest: int) -> None:
        if dtype is not None and largest > np.iinfo(dtype).max:
            raise ValueError(
                f"cannot cast indices up to {largest} to {np.dtype(dtype)}: use a wider idx_dtype"
            )
        self._index_dtype = dtype or np.intp

    @in_64_bits
    def get_nodes(self) -> dict[str, Any]:
        """What `save_npz` and pickles store, under pydata's names. The arrays are read-only."""
        a = self._array
        return {
            "format": self.format,
            "shape": a.shape,
            "fill_value": _held.fill_of(a),
        } | self._list(a)

    @classmethod
    def from_nodes(cls, nodes: Any) -> Self:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        return type(self).from_nodes, (self.get_nodes(),)

    def __dask_tokenize__(self) -> Any:
        return sys.modules["dask.base"].normalize_token(self.get_nodes())
