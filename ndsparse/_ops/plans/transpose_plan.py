"""The sort behind a transpose, kept for reuse."""

from collections.abc import Sequence

import jax

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._core.signatures import Dense
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common.axes import as_axes, by_kind
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.common.split import make_sparse, widen
from ndsparse._ops.plans.base import Expected, Plan
from ndsparse._ops.shape.patterns import dummy_array, pattern_of, split_like, with_pattern
from ndsparse._ops.shape.transpose import plan_transpose
from ndsparse._run import staged


@staged
def _permuted_values(
    a: SparseArray, source: jax.Array, *, n_batch: int, n_dense: int
) -> tuple[jax.Array, jax.Array | None]:
    a = widen(a, n_batch, n_dense)
    return take_entries(a.data, source[(None,) * (n_batch + 1 - source.ndim)]), a._fill


class TransposePlan(Plan):
    """The permutation of entries that `a.transpose(axes)` needs, sorted once.

    Applying the plan costs one gather. For products, `a.prepare()` holds such a plan in the array.

    Args:
        a: a sparse array or a `Pattern`. Its values play no part.
        axes: the new order of the axes; by default they are reversed. Batch and dense axes that
            move become sparse, and `permutation` then refers to that layout.

    >>> import ndsparse
    >>> a = ndsparse.BCSR.fromdense(jax.numpy.array([[0.0, 1.0], [2.0, 0.0]]))
    >>> plan = TransposePlan(a)
    >>> plan(a).data.tolist(), plan.permutation.tolist()
    ([2.0, 1.0], [1, 0])
    """

    _child_fields = ("_a", "pattern", "permutation")
    _static_fields = ()
    pattern: Pattern
    """Where the entries of the result lie."""
    permutation: jax.Array
    """For each entry of the result, its position in `a.data`; `nse` in the padding."""

    @operation
    def __init__(self, a: SparseArray | Pattern, axes: Sequence[int] | None = None) -> None:
        model = dummy_array(a)
        axes = as_axes(range(model.ndim)[::-1] if axes is None else axes, model.ndim)
        if len(axes) != model.ndim:
            raise ValueError(f"axes {axes} are no permutation of the axes of shape {model.shape}")
        moved = [axis for i, axis in enumerate(axes) if axis != i]
        if not (moved or model.n_sparse):
            raise ValueError(f"axes {axes} leave {a} as it is, so there is nothing to plan")
        wide = staged(make_sparse, compile=False)(model, axes=moved)
        sparse = tuple(axis - wide.n_batch for axis in by_kind(wide, axes)[1])
        structure, self.permutation = plan_transpose(structure_of(wide), axes=sparse)
        extents = tuple(wide._sparse_shape[axis] for axis in sparse)
        self.pattern = pattern_of(structure, extents, wide._dense_shape)
        self._a = Expected.of(a, model.shape[wide.n_batch :], ())

    @operation
    def __call__(self, a: SparseArray | Dense) -> SparseArray:
        """The transpose of an array with the planned pattern, or of its values.

        Leading batch axes may be added. Anything else that does not fit the plan raises.
        """
        a = self._a.accept(a, "the operand")
        n_batch, n_dense = split_like(a, self.pattern)
        data, fill = _permuted_values(a, self.permutation, n_batch=n_batch, n_dense=n_dense)
        return with_pattern(self.pattern, data, fill)
