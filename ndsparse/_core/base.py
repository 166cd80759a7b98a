"""The type that covers every sparse format."""

import abc
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ndsparse._core import validation
from ndsparse._core.array import SparseArray


class JAXSparse(abc.ABC):
    """What `isinstance` accepts for BCOO, BCSR, COO, CSR and CSC; the base of the last three.

    Args:
        args: the buffers, which a subclass stores itself.
        shape: the shape of the whole array.
    """

    data: jax.Array
    shape: tuple[int, ...]

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, args: Sequence[ArrayLike], *, shape: Sequence[int]) -> None:
        self.shape = validation.as_shape(shape)

    @abc.abstractmethod
    def tree_flatten(self) -> Any:
        """The buffers, `data` first, and the static part."""

    @classmethod
    @abc.abstractmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        """The inverse of `tree_flatten`."""

    @abc.abstractmethod
    def todense(self) -> jax.Array:
        """Every cell, as a JAX array."""

    @abc.abstractmethod
    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """Permute the axes; by default, reverse them."""

    @property
    @abc.abstractmethod
    def nse(self) -> int:
        """The capacity: stored entries plus padding."""

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells, stored or not."""
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({self.dtype}{list(self.shape)}, nse={self.nse})"
        except (AttributeError, TypeError):
            # JAX also puts specs and other placeholders in the place of buffers.
            return f"{type(self).__name__}{self.tree_flatten()[0]}"

    def _replace(self, *, data: Any) -> Self:
        buffers, static = self.tree_flatten()
        return self.tree_unflatten(static, (data, *buffers[1:]))

    def with_data(self, data: ArrayLike) -> Self:
        """The same indices with other values, given in the order of `self.data`."""
        data = jnp.asarray(validation.as_values(data))
        if data.shape != self.data.shape:
            raise ValueError(f"data has shape {data.shape}, but {self} takes {self.data.shape}")
        return self._replace(data=data)

    def block_until_ready(self) -> Self:
        jax.block_until_ready(self.tree_flatten()[0])
        return self


JAXSparse.register(SparseArray)


def has_data(x: object) -> bool:
    """True for a sparse array of any format, COO, CSR and CSC included."""
    return isinstance(x, JAXSparse)
