"""Which pattern a derivative lies on, given that JAX puts float0 in the place of its indices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.checks import require
from ndsparse._jax import Indices
from ndsparse._kernels.structure.compressed import decompress
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._run import staged

_ANOTHER_PATTERN = (
    "a tangent lies on another pattern than its primal: make it with primal.with_data(values), or "
    "read it at the primal's entries with ndsparse.gather"
)


def is_placeholder(indices: Any) -> bool:
    return getattr(indices, "dtype", None) == jax.dtypes.float0


def placeholder(shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, jax.dtypes.float0)


def refuse_placeholder(indices: Any) -> Any:
    """A traced placeholder would cast to zeros, and so put every entry in the first cell."""
    if is_placeholder(indices):
        raise TypeError(
            "this array is a derivative from JAX, which holds no indices: put its values on the "
            "primal with A.with_data(derivative.data), or use ndsparse.grad"
        )
    return indices


class TreeStatic(_jax.PairingStatic):
    # A program's seals were checked when it was traced, and to read them would wait for the device.
    is_for_jit_results = False

    def __repr__(self) -> str:
        # JAX prints this when the two sides of a loop or a branch differ.
        sparse_shape, n_dense, nse, _ = self
        return (
            f"(sparse shape {sparse_shape}, n_dense={n_dense}, nse={nse}; to keep nse in a loop or "
            "a branch, reserve room with A.compact(nse=...) and pass nse= to operations that grow)"
        )


class TangentStatic(TreeStatic):
    """Of a derivative whose pattern is known. JAX compares it with that of the primal."""

    # Caches compare tree definitions too, so only one that the user has just made may add a check.
    may_check_at_run_time = False

    def __repr__(self) -> str:
        return f"(sparse shape {self[0]}, nse={self[2]}; if these agree, {_ANOTHER_PATTERN})"

    def __eq__(self, other: object) -> bool:
        if not tuple.__eq__(self, other) or not isinstance(other, TreeStatic):
            return False
        if self is other or isinstance(other, TangentStatic) or other.flattened is None:
            return True
        ours, theirs = self.known_indices(), other.known_indices()
        if any(a.indices is b.indices and a.indptr is b.indptr for a in ours for b in theirs):
            return True
        if not ours or not theirs or ours[0].indices.shape != theirs[0].indices.shape:
            return False
        if not self.may_check_at_run_time and not _jax.is_concrete(ours[0], theirs[0]):
            return False
        with _jax.lenient_modes():
            agree = same_entries(ours[0], theirs[0], extents=self[0])
            if _jax.is_concrete(agree):
                return bool(_jax.to_host(agree))
            # No result can be tied to this check. A branch with an effect keeps it in the program.
            ok = require(agree, _ANOTHER_PATTERN)
            jax.lax.cond(ok, lambda: None, lambda: jax.debug.callback(lambda: None))
        return True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


@staged(at_once=True)
def same_entries(a: Indices, b: Indices, *, extents: tuple[int, ...]) -> jax.Array:
    """For index buffers of either format and one capacity. Batch axes broadcast."""
    if a.indptr is not None and b.indptr is not None:
        is_padding = jnp.arange(a.indices.shape[-1]) >= a.indptr[..., -1:]
        return (a.indptr == b.indptr).all() & ((a.indices == b.indices) | is_padding).all()
    x, y = (z.indices if z.indptr is None else decompress(*z, extents=extents) for z in (a, b))
    return jnp.where(in_range(x, extents), (x == y).all(-1), ~in_range(y, extents)).all()
