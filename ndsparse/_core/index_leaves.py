"""What JAX and optimisers put in the place of the index leaves of a pytree."""

import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat


def refuse_float_indices(indices: Any, rank: int) -> None:
    """Optimisers cast their result back to integers, so unflattening is the last chance to notice.

    A leaf with fewer than `rank` axes is a summary, such as a norm, and passes.
    """
    if (
        isinstance(dtype := getattr(indices, "dtype", None), np.dtype)
        and dtype.kind != "i"
        and jnp.issubdtype(dtype, jnp.inexact)
        and getattr(indices, "ndim", 0) >= rank
    ):
        raise TypeError(
            f"the indices of a sparse array became {dtype}: an optimiser or a tree.map took "
            "them for parameters. Hand it ndsparse.tree_data(params), and put the result back "
            "with ndsparse.tree_with_data(params, data)"
        )


def is_placeholder(indices: Any) -> bool:
    return getattr(indices, "dtype", None) == jax.dtypes.float0


def refuse_placeholder(indices: Any) -> Any:
    """A traced placeholder would cast to zeros, and so put every entry in the first cell."""
    if is_placeholder(indices):
        raise TypeError(
            "this array is a derivative from JAX, which holds no indices: put its values on the "
            "primal with A.with_data(derivative.data), or use ndsparse.grad"
        )
    return indices


class PairingStatic(tuple[Any, ...]):
    """The static part of one array in one tree definition. It compares as a plain tuple.

    The tangent of an index is a float0 placeholder. For a `custom_jvp` rule and for the result of
    `jax.jvp`, JAX rebuilds the primal and then its tangent from one tree definition, in one thread
    and one trace. So the tangent finds its indices here.
    """

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)

    def pair_up(self, array: Any, buffers: Any) -> Any:
        """The buffers for `array`: with the indices of its primal, if it is such a tangent."""
        # One primal for each thread. An `__init__` to make this would slow every flattening.
        primals: dict[Any, Any] = self.__dict__
        thread = threading.get_ident()
        if not is_placeholder(buffers.indices):
            # Weakly, since jit keeps tree definitions for as long as its programs.
            primals[thread] = weakref.ref(array), _compat.trace_state()
            return buffers
        reference, trace = primals.pop(thread, (None, None))
        primal = reference() if reference and trace == _compat.trace_state() else None
        if primal is None or getattr(primal.indices, "shape", None) != buffers.indices.shape:
            return buffers
        return primal._buffers._replace(data=buffers.data, fill=buffers.fill)
