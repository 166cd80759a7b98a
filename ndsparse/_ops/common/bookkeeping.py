"""The public functions that concern how an array is stored, rather than its cells."""

import jax

from ndsparse import _compat
from ndsparse._core import invariants
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import as_capacity
from ndsparse._ops.common import resize
from ndsparse._ops.common.operands import takes_sparse


@takes_sparse
def count_stored(a: SparseArray) -> jax.Array:
    """The number of entries in each batch element, padding excluded.

    >>> import ndsparse
    >>> count_stored(ndsparse.BCOO.fromdense(jax.numpy.tri(3), n_batch=1)).tolist()
    [1, 2, 3]
    """
    return resize.count_stored(a)


@takes_sparse
def compact(
    a: SparseArray, nse: int | None = None, *, remove_zeros: bool = False, check: bool = True
) -> SparseArray:
    """Change the capacity of an array.

    Args:
        a: a sparse array.
        nse: the new capacity; too small a one raises, under jit too. By default it is exact for
            concrete indices, and unchanged for traced ones.
        remove_zeros: first drop the entries that equal the fill value.
        check: if false, entries past `nse` are dropped without an error. That is for branches
            whose result is discarded, as in a `cond` under `vmap`; see `count_stored`.

    >>> import ndsparse
    >>> compact(ndsparse.BCOO.fromdense(jax.numpy.eye(3), nse=8)).nse
    3
    """
    if nse is None and not _compat.is_concrete(a if remove_zeros else a.indices):
        nse = a.nse
    a = resize.drop_fill_entries(a) if remove_zeros else a
    if not check and nse is not None and a.n_sparse:
        return resize.resize(a, True, nse=as_capacity(nse))
    return resize.fit(a, nse, "this array")


@takes_sparse
def validate(a: SparseArray) -> SparseArray:
    """Raise unless the indices of `a` are canonical, naming the rule that they break.

    Use it on arrays that were built from traced buffers, or whose leaves were edited. Under jit the
    error comes when the program runs, provided that it uses the values of the array returned.

    >>> import ndsparse
    >>> validate(ndsparse.eye(2)).shape
    (2, 2)
    """
    return invariants.require_canonical(a)
