"""Types for arguments and results, and for the methods that have one signature in common.

Types know no ranks, but an operation that leaves no axis gives a JAX scalar. Its result is
`SparseArray | Any`, which lets a program use it as a sparse array without a cast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, overload

import jax
import numpy as np
from jax.typing import DTypeLike

if TYPE_CHECKING:
    from ndsparse._core.array import SparseArray

Axes = int | Sequence[int] | None
Shape = int | Sequence[int]
Sizes = tuple[int, ...]
Dense = jax.Array | np.ndarray
# The flag of a check: see checks.py.
Ok = bool | jax.Array


class Unary(Protocol):
    def __call__(self) -> SparseArray: ...


class SparseOperator(Protocol):
    """Its result is sparse beside any operand."""

    def __call__(self, other: object, /) -> SparseArray: ...


class Operator(Protocol):
    """Beside a dense array its result is dense, unless that array has no axes."""

    @overload
    def __call__(self, other: SparseArray | complex | np.generic, /) -> SparseArray: ...
    @overload
    def __call__(self, other: Dense, /) -> jax.Array | Any: ...
    @overload
    def __call__(self, other: object, /) -> Any: ...


class MatrixProduct(Protocol):
    @overload
    def __call__(self, other: Dense, /) -> jax.Array: ...
    @overload
    def __call__(self, other: SparseArray, /) -> SparseArray | Any: ...
    @overload
    def __call__(self, other: object, /) -> Any: ...


class Reduction(Protocol):
    @overload
    def __call__(
        self, axis: None = None, *, stored_only: bool = False, where: object = None
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        stored_only: bool = False,
        where: object = None,
    ) -> SparseArray | Any: ...


class Extreme(Protocol):
    @overload
    def __call__(
        self,
        axis: None = None,
        *,
        stored_only: bool = False,
        where: object = None,
        initial: object = None,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        stored_only: bool = False,
        where: object = None,
        initial: object = None,
    ) -> SparseArray | Any: ...


class Accumulation(Protocol):
    @overload
    def __call__(
        self,
        axis: None = None,
        dtype: DTypeLike | None = None,
        *,
        stored_only: bool = False,
        where: object = None,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        stored_only: bool = False,
        where: object = None,
    ) -> SparseArray | Any: ...


class Spread(Protocol):
    @overload
    def __call__(
        self,
        axis: None = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        correction: float | None = None,
        stored_only: bool = False,
        where: object = None,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float | None = None,
        stored_only: bool = False,
        where: object = None,
    ) -> SparseArray | Any: ...
