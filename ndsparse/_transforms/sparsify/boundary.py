"""Passing values into and out of JAX's control flow, which wants plain arrays of fixed types.

A pattern crosses once however many values share it, and not at all if it came from outside. So
values that shared their indices before still hold the very same ones after.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.pattern import FORMATS
from ndsparse._core.storage import Buffers
from ndsparse._core.validation import index_dtype_for
from ndsparse._ops.building.create import zeros
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import fit
from ndsparse._ops.common.split import widen, with_index_dtype
from ndsparse._transforms.sparsify import deferred
from ndsparse._transforms.sparsify.deferred import Shape

# The forms of values that are not sparse. An array of zeros can take any other form.
DENSE, ZEROS = "dense", "zeros"
_CARRY = "a loop carry (reserve room before the loop with A.compact(nse=...))"


class Form(NamedTuple):
    """How a sparse value is stored."""

    format: str
    index_batch: Shape
    extents: Shape
    index_dtype: np.dtype
    nse: int
    has_fill: bool
    # Values that agree in these two share one pattern. If `is_outer`, it is the pattern of an array
    # that is in scope on both sides, and `pattern_from` is that array's position. If not, it is the
    # position of the first value with this pattern among those that cross.
    is_outer: bool
    pattern_from: int


def first_with_pattern(a: SparseArray, values: Sequence[Any]) -> int | None:
    # The static parts come first, because reading the indices of a transpose sorts them.
    matches = lambda x: entries.is_sparse(x) and x._static == a._static and x._has_pattern_of(a)
    return next((i for i, x in enumerate(values) if matches(x)), None)


def describe(values: Sequence[Any], outer: Sequence[Any]) -> list[Any]:
    """The form of each value. `outer` holds what is in scope on both sides."""
    values = [deferred.build(x) if deferred.holds_sparse(x) else x for x in values]

    def form_of(position: int, a: Any) -> Any:
        if not entries.is_sparse(a):
            return ZEROS if deferred.is_deferred(a) and deferred.is_zero(a) else DENSE
        outside = first_with_pattern(a, outer)
        inside = first_with_pattern(a, values[:position])
        pattern_from = next(i for i in (outside, inside, position) if i is not None)
        layout = a.format, a.indices.shape[: a.n_batch], a._sparse_shape, a.indices.dtype
        return Form(*layout, a.nse, a._fill is not None, outside is not None, pattern_from)

    return [form_of(position, a) for position, a in enumerate(values)]


def _common_form(forms: Sequence[Form], shape: Shape) -> Form:
    """A form that holds any of these; the caller decides whose pattern it has."""
    ends = [(len(form.index_batch), len(form.index_batch) + len(form.extents)) for form in forms]
    start, stop = min(first for first, _ in ends), max(last for _, last in ends)
    extents = shape[start:stop]
    nse = max(
        form.nse * math.prod(shape[start:first] + shape[last:stop])
        for form, (first, last) in zip(forms, ends, strict=True)
    )
    compressed = all(form.format == "bcsr" for form in forms) and len(extents) == 2
    return forms[0]._replace(
        format="bcsr" if compressed else "bcoo",
        index_batch=np.broadcast_shapes(*(form.index_batch[:start] for form in forms)),
        extents=extents,
        index_dtype=index_dtype_for([nse, *extents], max(form.index_dtype for form in forms)),
        nse=nse,
        has_fill=any(form.has_fill for form in forms),
    )


def join(alternatives: Sequence[Sequence[Any]], types: Sequence[Any]) -> list[Any]:
    """Forms that fit each of several lists of values, such as the results of all branches."""
    joined: list[Any] = []
    owners: dict[Any, int] = {}
    for position, forms in enumerate(zip(*alternatives, strict=True)):
        sparse = [form for form in forms if isinstance(form, Form)]
        if DENSE in forms or not sparse:
            joined.append(DENSE if DENSE in forms else ZEROS)
            continue
        common = _common_form(sparse, types[position].shape)
        if not common.is_outer or len({(form.is_outer, form.pattern_from) for form in sparse}) > 1:
            # Values share a pattern if they do in every alternative, and get the same layout.
            key = [(form.is_outer, form.pattern_from) if form in sparse else form for form in forms]
            pattern_from = owners.setdefault((*key, common.index_batch, common.extents), position)
            common = common._replace(is_outer=False, pattern_from=pattern_from)
        joined.append(common)
    return joined


class Boundary(NamedTuple):
    """The types and forms of the values that cross, and the values in scope on both sides."""

    types: Sequence[Any]
    forms: Sequence[Any]
    outer: Sequence[Any]

    def pack(self, values: Sequence[Any]) -> list[Any]:
        """Plain pytrees: an array for a dense value, and the buffers needed of a sparse one."""
        return [
            jax.tree.map(lambda leaf, i=i: _jax.vary_like(leaf, self.types[i]), self._pack(i, x))
            for i, x in enumerate(values)
        ]

    def _pack(self, position: int, x: Any) -> Any:
        form = self.forms[position]
        if not isinstance(form, Form):
            return deferred.build_dense(x) if form == DENSE else None
        a = _conform(x, form)
        if form.is_outer or form.pattern_from != position:
            return Buffers(a.data, None, fill=a._fill)
        spread = lambda z: jnp.broadcast_to(z, form.index_batch + z.shape[a.n_batch :])
        return a._buffers._replace(plan=()).map_structure(spread)

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        values = []
        for x, form, aval in zip(packed, self.forms, self.types, strict=True):
            if isinstance(form, Form):
                owner = form.pattern_from
                pattern = self.outer[owner]._buffers if form.is_outer else packed[owner]
                buffers = pattern._replace(data=x.data, fill=x.fill)
                x = FORMATS[form.format]._wrap(buffers, form.extents)
            elif form == ZEROS:
                zero = np.zeros((), aval.dtype)[()]
                x = deferred.Broadcast(zero, aval.shape, is_either_kind=True)
            values.append(x)
        return values


def _conform(x: Any, form: Form) -> SparseArray:
    n_batch = len(form.index_batch)
    n_dense = len(x.shape) - n_batch - len(form.extents)
    if deferred.holds_sparse(x):
        a = fit(widen(deferred.build(x), n_batch, n_dense), form.nse, _CARRY)
    else:
        shape = form.index_batch + x.shape[n_batch:]
        a = zeros(shape, x.dtype, n_batch=n_batch, n_dense=n_dense, nse=form.nse)
        a = a._replace(data=jnp.broadcast_to(a.data, x.shape[:n_batch] + a.data.shape[n_batch:]))
    if a.indices.dtype != form.index_dtype:
        a = with_index_dtype(a, form.index_dtype)
    a = entries.to_format(a, form.format)
    return a.with_fill(0) if form.has_fill and a._fill is None else a
