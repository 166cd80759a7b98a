"""The entries of an array of any split, as plain vectors."""

import jax

from ndsparse import _jax
from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.errors import CapacityError
from ndsparse._core.operation import operation
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import fit
from ndsparse._ops.common.split import widen


@operation
def list_entries(a: SparseArray) -> tuple[tuple[jax.Array, ...], jax.Array]:
    if not _jax.is_concrete(a.indices):
        raise CapacityError(
            "the number of entries is unknown while tracing: use data, to_bcoo().indices and "
            "stored_mask()"
        )
    flat = fit(entries.to_bcoo(widen(a, 0, 0)), None, "entries")
    return plain.unstack(flat.indices, axis=1), flat.data
