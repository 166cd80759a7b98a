"""Running a user's function on values among which is padding.

Discarding its results in the padding is not enough. A statistic would count the padding, and the
zero cotangent there, times an infinite slope, would put NaN in the gradient of whatever the
function closes over. So its jaxpr is run here, with marks on what depends on the padding.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ndsparse import _jax
from ndsparse._kernels.structure.coordinates import mask_for
from ndsparse._ops.elementwise import axis_flow
from ndsparse._ops.elementwise.axis_flow import Mixed, Place

_PRODUCTS = ("dot_general", "conv_general_dilated", "scatter")


class _Mark(NamedTuple):
    """`clean` is false where a value depends on the padding. Its axes lie at `places` of it."""

    clean: Any
    places: tuple[Place, ...]
    # A choice has put something else in those elements. They now matter only if they are counted.
    is_hidden: bool = False


class _Value(NamedTuple):
    array: Any
    marks: tuple[_Mark, ...] = ()


def _places_of(shape: Sequence[int]) -> tuple[Place, ...]:
    return tuple(Place(axis, size) for axis, size in enumerate(shape) if size > 1)


def _mark_of(clean: Any) -> _Mark:
    """For a mask whose axes are the leading ones of a value."""
    return _Mark(clean, _places_of(clean.shape))


def _keys(marks: Sequence[_Mark]) -> dict[Any, _Mark]:
    return {(id(mark.clean), mark.places, mark.is_hidden): mark for mark in marks}


def _placed(mark: _Mark, shape: Sequence[int]) -> Any:
    """The mask, shaped to broadcast against a value of `shape`."""
    places = mark.places
    order = sorted(range(len(places)), key=lambda i: (places[i].axis, -places[i].stride))
    narrow, wide, merged = [], [], [1] * len(shape)
    for axis in sorted({place.axis for place in places}):
        left = merged[axis] = shape[axis]
        for _, size, stride in (places[i] for i in order if places[i].axis == axis):
            narrow += [1, size]
            wide += [left // (size * stride), size]
            left = stride
        narrow.append(1)
        wide.append(left)
    clean = mark.clean.reshape([place.size for place in places]).transpose(order)
    return (clean if narrow == wide else jnp.broadcast_to(clean.reshape(narrow), wide)).reshape(
        merged
    )


def _mask(marks: Sequence[_Mark], shape: Sequence[int]) -> Any:
    masks = [_placed(mark, shape) for mark in marks if not mark.is_hidden]
    return functools.reduce(operator.and_, masks or [np.ones((1,) * len(shape), bool)])


def _vector_mask(marks: Sequence[_Mark], shape: Sequence[int]) -> Any:
    """`_mask`, in the form under which a CPU keeps vector code."""
    clean = _mask(marks, shape)
    rank = max((place.axis + 1 for place in _places_of(clean.shape)), default=0)
    return mask_for(clean.reshape(clean.shape[:rank]), shape) if rank else clean


def _marks_after(eqn: Any, operands: Sequence[_Value]) -> list[tuple[_Mark, ...]]:
    found: list[list[_Mark]] = [[] for _ in eqn.outvars]
    for i, operand in enumerate(operands):
        for clean, places, is_hidden in operand.marks:
            only = lambda place: [place if j == i else None for j in range(len(operands))]  # noqa: B023
            flows = [axis_flow.through(eqn, only(place)) for place in places]
            for marks, *moved in zip(found, *flows, strict=True):
                if None in moved:
                    continue
                mixed = tuple(k for k, flow in enumerate(moved) if isinstance(flow, Mixed))
                if mixed and is_hidden:
                    continue
                left = clean.reshape([p.size for p in places]).all(mixed) if mixed else clean
                marks.append(
                    _Mark(left, tuple(p for p in moved if isinstance(p, Place)), is_hidden)
                )
    return [tuple(_keys(marks).values()) for marks in found]


def _marks_of_choice(which: _Value, cases: Sequence[_Value]) -> tuple[_Mark, ...]:
    """A case that is not chosen does not count, which is how `where=` hides the padding."""
    shape = np.shape(cases[0].array)
    choices = ((which.array == i) & _mask(x.marks, shape) for i, x in enumerate(cases))
    hidden = _keys([mark._replace(is_hidden=True) for x in cases for mark in x.marks])
    return (*which.marks, _mark_of(functools.reduce(operator.or_, choices)), *hidden.values())


def _may_have_slope(x: Any) -> bool:
    return not _jax.is_concrete(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def _held_unless(clean: Any, x: Any) -> Any:
    """`x`, without a derivative where `clean` is false. Unlike a factor, a choice stops NaN."""
    if not _may_have_slope(x):
        return x
    if jax.typeof(clean).sharding.mesh.explicit_axes:
        clean = clean & jnp.ones_like(x, bool)
        x = jax.sharding.reshard(x, jax.typeof(clean).sharding)
    return jnp.where(clean, x, jax.lax.stop_gradient(x))


def _zeros_at_marks(x: _Value) -> Any:
    if not x.marks or not jnp.issubdtype(x.array.dtype, jnp.inexact):
        return x.array
    return jnp.where(_vector_mask(x.marks, x.array.shape), x.array, np.zeros((), x.array.dtype))


def _copies_at_marks(x: _Value) -> Any:
    """`x`, with its first clean element in place of the marked ones."""
    if not x.array.size or jnp.issubdtype(x.array.dtype, jax.dtypes.extended):
        return x.array
    is_first = clean = _mask(x.marks, x.array.shape)
    axes = [place.axis for place in _places_of(clean.shape)]
    for axis in axes:
        position = jnp.indices(clean.shape, np.int32, sparse=True)[axis]
        is_first = is_first & (position == jnp.where(is_first, position, clean.shape[axis]).min())
    # A sum, unlike a slice, can cross a sharded axis.
    alone = jnp.where(is_first, jax.lax.stop_gradient(x.array), np.zeros((), x.array.dtype))
    return jnp.where(clean, x.array, alone.sum(axes, keepdims=True).astype(alone.dtype))


def _for_closed_call(operands: Sequence[_Value], mixes: bool) -> list[Any]:
    """No choice can be put inside a loop or a custom derivative, so it gets only real values."""
    has_entries = next(mark for x in operands for mark in x.marks).clean.any()

    def prepared(x: _Value) -> Any:
        if x.marks:
            return _copies_at_marks(x)
        keeps_type = _jax.varying_axes(has_entries) <= _jax.varying_axes(x.array)
        return _held_unless(has_entries, x.array) if keeps_type and not mixes else x.array

    return [*map(prepared, operands)]


def _is_closed_call(eqn: Any) -> bool:
    name = eqn.primitive.name
    is_solver = name in axis_flow.ON_MATRICES or name == "custom_linear_solve"
    return is_solver or name in ("scan", "while", "cond") or axis_flow.body_of(eqn) is not None


def _run_cellwise(eqn: Any, operands: Sequence[_Value], mixes: bool) -> _Value:
    shape = eqn.outvars[0].aval.shape
    if mixes and eqn.primitive.name == "select_n":
        marks = _marks_of_choice(operands[0], operands[1:])
    else:
        (marks,) = _marks_after(eqn, operands)

    def prepared(x: _Value) -> Any:
        if not _may_have_slope(x.array) or _keys(x.marks).keys() == _keys(marks).keys():
            return x.array
        return _held_unless(_vector_mask(marks, shape), jnp.broadcast_to(x.array, shape))

    return _Value(_jax.bind_equation(eqn, *map(prepared, operands))[0], marks)


def _run_equation(eqn: Any, operands: Sequence[_Value], mixes: bool) -> list[_Value]:
    name, arrays = eqn.primitive.name, [x.array for x in operands]
    # Only where padding meets something else can it reach another derivative.
    meets = mixes or any(not x.marks and _may_have_slope(x.array) for x in operands)
    if not meets or not any(x.marks for x in operands):
        return [*map(_Value, _jax.bind_equation(eqn, *arrays), _marks_after(eqn, operands))]
    if name == "jit":
        return _run(eqn.params["jaxpr"], operands, mixes)
    if name == "remat2":
        return _run_checkpointed(eqn, operands, mixes)
    if name in axis_flow.CELLWISE:
        return [_run_cellwise(eqn, operands, mixes)]
    if _is_closed_call(eqn):
        arrays = _for_closed_call(operands, mixes)
    elif mixes or name.startswith(_PRODUCTS):
        arrays = [*map(_zeros_at_marks, operands)]
    if mixes and (body := axis_flow.body_of(eqn)) is not None:
        # The call keeps its custom derivative. Its body is run only to see what `where=` hides.
        held = [_Value(jax.lax.stop_gradient(x.array), x.marks) for x in operands]
        marks = [x.marks for x in _run(body, held, mixes)]
    else:
        marks = _marks_after(eqn, operands)
    results = zip(_jax.bind_equation(eqn, *arrays), marks, strict=True)
    return [
        _Value(_held_unless(_vector_mask(own, y.shape), y) if own else y, own) for y, own in results
    ]


def _run_checkpointed(eqn: Any, operands: Sequence[_Value], mixes: bool) -> list[_Value]:
    if mixes:  # New marks would be tracers of the inner trace.
        return _run(eqn.params["jaxpr"], operands, mixes)
    body = lambda: [x.array for x in _run(eqn.params["jaxpr"], operands, mixes)]
    arrays = jax.checkpoint(body, policy=eqn.params["policy"])()
    return [*map(_Value, arrays, _marks_after(eqn, operands))]


def _sums_of_means(jaxpr: Any) -> set[Any]:
    """The sums that are divided by their number of terms, which would count hidden padding too."""
    sums, found = {}, set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if not eqn.invars or isinstance(x := eqn.invars[0], Literal):
            continue
        if name == "reduce_sum":
            terms = math.prod(x.aval.shape[axis] for axis in eqn.params["axes"])
            sums[eqn.outvars[0]] = eqn.outvars[0], terms
        elif x in sums and name in ("broadcast_in_dim", "convert_element_type", "reshape"):
            sums[eqn.outvars[0]] = sums[x]
        elif x in sums and name == "div" and isinstance(divisor := eqn.invars[1], Literal):
            total, terms = sums[x]
            found |= {total} if divisor.val == terms else set()
    return found


def _run(program: Any, inputs: Sequence[_Value], mixes: bool) -> list[_Value]:
    jaxpr, constants = _jax.open_jaxpr(program)
    values = dict(zip(jaxpr.constvars, map(_Value, constants), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))
    read = lambda atom: _Value(atom.val) if isinstance(atom, Literal) else values[atom]
    means = _sums_of_means(jaxpr) if mixes else set()
    for eqn in jaxpr.eqns:
        operands = [*map(read, eqn.invars)]
        if means.intersection(eqn.outvars):
            ((array, marks),) = operands
            operands = [_Value(array, tuple(mark._replace(is_hidden=False) for mark in marks))]
        results = _run_equation(eqn, operands, mixes)
        values.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def what_mixes(program: Any, shape: Sequence[int]) -> str | None:
    """The primitive, if any, by which `program` mixes elements along leading axes of `shape`."""
    for place in _places_of(shape):
        has_axis = lambda x: x.shape[place.axis : place.axis + 1] == (place.size,)  # noqa: B023
        (flow,) = axis_flow.follow(
            program, [place if has_axis(x) else None for x in program.in_avals]
        )
        if flow not in (place, None):
            return flow.by if isinstance(flow, Mixed) else "transpose"
    return None


def run_beside_padding(
    program: Any, args: Sequence[Any], stored: Any, mixes: bool = False
) -> tuple[jax.Array, Any]:
    """The result of `program`, whose arguments have the leading axes of the mask `stored`.

    If it `mixes` slots, a mask comes too. Where that is false, the result depends on the padding
    and must not be used. Elsewhere the padding reaches neither it nor its derivatives.
    """
    marks = (_mark_of(stored),)
    (result,) = _run(program, [_Value(x, marks) for x in args], mixes)
    array = jnp.asarray(result.array)
    return array, _mask(result.marks, array.shape) if mixes else None
