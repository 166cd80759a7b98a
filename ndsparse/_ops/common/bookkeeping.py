"""The public functions that concern how an array is stored, rather than its cells."""

from collections.abc import Callable

import jax

from ndsparse import _jax
from ndsparse._core import fixed, invariants
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import as_capacity
from ndsparse._jax import lenient
from ndsparse._ops.common import entries, resize
from ndsparse._ops.common.ancestry import within
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._run import staged

_clean_data = staged(entries.clean_data, at_once=True)
_stored_mask = staged(lambda a, *, shape: jax.numpy.broadcast_to(entries.stored_mask(a), shape))


@takes_sparse
def count_stored(a: SparseArray) -> jax.Array:
    """The number of entries in each batch element, padding excluded.

    >>> import ndsparse
    >>> count_stored(ndsparse.BCOO.fromdense(jax.numpy.tri(3), n_batch=1)).tolist()
    [1, 2, 3]
    """
    return resize.entry_counts(a)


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
    if nse is None and not _jax.is_concrete(a if remove_zeros else a.indices):
        nse = a.nse
    kept = resize.drop_fill_entries(a) if remove_zeros else a
    if not check and nse is not None and a.n_sparse:
        return resize.resize(kept, True, nse=as_capacity(nse))
    return within(a, resize.fit(kept, nse, "this array"))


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


@lenient
def fix_pattern(a: SparseArray) -> SparseArray:
    if a._fixed is not None:
        return a._alias()
    if not _jax.is_concrete(a.indices, a._buffers.indptr):
        raise TypeError(
            "only concrete indices can be fixed: call fix_pattern() outside jit, scan and vmap"
        )
    # Norms and optimisers read every value, so the padding must hold zeros.
    return fixed.fix(a._replace(data=_clean_data(a)))


def unfix_pattern(a: SparseArray) -> SparseArray:
    if a._fixed is None:
        return a._alias()
    # Donating the result must not delete the buffers of the fixed pattern.
    return a._wrap(a._buffers.map_structure(jax.numpy.copy), a._sparse_shape)


@lenient
def keeping_fixed(convert: Callable[[SparseArray], SparseArray], a: SparseArray) -> SparseArray:
    """`convert(a)`, which stores the same entries in another way, and is fixed if `a` is."""
    result = convert(a._unfixed())
    if a._fixed is None:
        return result._alias()
    is_unchanged = result._has_pattern_of(a) and result._buffers.plan is a._buffers.plan
    return a._alias() if is_unchanged else fixed.fix(result)


@takes_sparse
def stored_mask(a: SparseArray) -> jax.Array:
    """Which slots of `a.data` hold entries rather than padding: `(*batch, nse)` booleans.

    >>> import ndsparse
    >>> stored_mask(ndsparse.eye(2).compact(3)).tolist()
    [True, True, False]
    """
    return _stored_mask(resize.structure_of(a), shape=(*a._batch_shape, a.nse))
