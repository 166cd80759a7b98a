"""The entries of an array of any split, as plain vectors."""

import jax

from ndsparse import _jax
from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.errors import CapacityError
from ndsparse._core.operation import operation
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import fit, structure_of
from ndsparse._ops.common.split import widen


def _without_padding(a: SparseArray, what: str) -> SparseArray:
    if not _jax.is_concrete(a.indices):
        raise CapacityError(
            "the number of entries is unknown while tracing: use to_bcoo().indices and "
            "stored_mask()"
        )
    return fit(entries.to_bcoo(a), None, what)


@operation
def list_entries(a: SparseArray) -> tuple[tuple[jax.Array, ...], jax.Array]:
    flat = _without_padding(widen(a, 0, 0), "entries")
    return plain.unstack(flat.indices, axis=1), flat.data


@operation
def stored_coordinates(a: SparseArray) -> tuple[jax.Array, ...]:
    if a.n_sparse != a.ndim:
        raise ValueError(
            f"with n_batch={a.n_batch} and n_dense={a.n_dense}, `data` is no list of cells for "
            "`coords` to line up with: call update_layout(n_batch=0, n_dense=0) first, or use "
            "ndsparse.nonzero"
        )
    return plain.unstack(_without_padding(structure_of(a), "coords").indices, axis=1)
