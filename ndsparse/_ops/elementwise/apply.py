"""Applying a function cell by cell to any mix of sparse arrays, dense arrays and scalars."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import zero_unless
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._jax import program_of
from ndsparse._kernels.structure import fused
from ndsparse._kernels.structure.coordinates import mask_for
from ndsparse._ops.common import ancestry, entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import common_split
from ndsparse._ops.elementwise import align, lines, padding
from ndsparse._ops.shape.broadcast import broadcast_shapes, with_sparse_shape
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged, uniform_fills
from ndsparse._run.replay import decide

Function = Callable[..., Any]

_COMPARISONS = (jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal)
_DECIDED_BY_SIGN = (*_COMPARISONS, jnp.add, jnp.subtract, jnp.maximum, jnp.minimum)


def is_constant(x: Any) -> bool:
    """Whether the structure of a result may depend on the value of `x`."""
    return isinstance(x, numbers.Number | np.generic)


def is_dense(x: Any) -> bool:
    return not is_sparse(x) and getattr(x, "ndim", 0) > 0


def shape_of(x: Any) -> tuple[int, ...]:
    return getattr(x, "shape", ())


def is_zero_where_absent(x: Any) -> bool:
    return x._fill is None if is_sparse(x) else is_constant(x) and bool(x == 0)


def _is_uniform_where_absent(x: Any) -> bool:
    return uniform_fills.is_uniform(x._base._fill if is_sparse(x) else x)


def cache_by_constants(function: Function) -> Function:
    """`lru_cache`, but it tells apart numbers that are equal, as 0, 0.0 and -0.0 are."""

    @functools.lru_cache(maxsize=4096)
    def cached(spellings: Any, *args: Any) -> Any:
        return function(*args)

    return lambda *args: cached(tuple(repr(x) for x in args if is_constant(x)), *args)


_call = staged(lambda *args, function: function(*args))
_is_zero = staged(lambda *args, function: (function(*args) == 0).all(), for_host=True)


@functools.cache
def _test_for_zero(function: Function) -> Function:
    """An operation, so that it is quick for a number that changes at every call."""
    return operation(lambda *scalars: bool(_is_zero(*scalars, function=function)))


def _scalars(dtypes_or_constants: Sequence[Any]) -> list[Any]:
    return [np.zeros((), x) if isinstance(x, np.dtype) else x for x in dtypes_or_constants]


@cache_by_constants
def _gives_zero(function: Function, *dtypes_or_constants: Any) -> bool:
    with jax.debug_nans(False), jax.debug_infs(False):
        return _test_for_zero(function)(*_scalars(dtypes_or_constants))


def _standing_for_its_sign(function: Function, known: Sequence[Any]) -> Function:
    """Spares a program for each new threshold: for these functions, ordinary floats are alike."""
    if function not in _DECIDED_BY_SIGN or not any(isinstance(x, float) for x in known):
        return lambda x: x
    dtype = next(x for x in known if isinstance(x, np.dtype))
    limits = jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.inexact) else np.float32)
    low, high = float(limits.tiny), float(limits.max)
    return lambda x: math.copysign(1, x) if type(x) is float and low <= abs(x) <= high else x


def _maps_zero_to_zero(function: Function, args: Sequence[Any], is_users: bool) -> bool:
    """For sparse arrays and constants. A replay asks again, with its own value of a float."""
    known = [x.dtype if is_sparse(x) else x for x in args]
    if not is_users:
        place = next((i for i, x in enumerate(known) if isinstance(x, float)), 0)
        before, after = known[:place], known[place + 1 :]
        alike = _standing_for_its_sign(function, known)
        return decide(lambda x: _gives_zero(function, *before, alike(x), *after), known[place])
    # A function that closes over traced values has no answer until the program runs.
    if not _jax.is_concrete(jax.make_jaxpr(function)(*_scalars(known)).consts):
        return False
    with jax.debug_nans(False), jax.debug_infs(False):
        return not np.asarray(staged(function, compile=False)(*_scalars(known))).any()


def masked(
    function: Function, stored: jax.Array, values: Sequence[Any], ndim: int, is_traced: bool
) -> jax.Array:
    """`function(stored, *values)`, and zero in the padding."""
    arrays = {i: x for i, x in enumerate(values) if not is_constant(x)}

    def run(stored: jax.Array, arrays: dict[int, Any]) -> jax.Array:
        # Masking the inputs as well keeps NaN in the padding out of the gradients.
        keep = lambda x: mask_for(stored, shape_of(x) or (1,) * ndim)
        given = (arrays.get(i, x) for i, x in enumerate(values))
        return zero_unless(
            stored, function(stored, *(jnp.where(keep(x), x, jnp.ones_like(x)) for x in given))
        )

    # A differentiated loop would otherwise keep every mask and masked copy, for each of its steps.
    return (jax.checkpoint(run, prevent_cse=False) if is_traced else run)(stored, arrays)


def on_cells(function: Function, stored: jax.Array, *values: jax.Array) -> jax.Array:
    """A user's `function`, which may close over what is differentiated, and may not be cellwise."""
    program = probe = program_of(function, *values)
    shape = jnp.broadcast_shapes(*map(jnp.shape, values))
    if stored.shape[-1] == 1:
        shape = (*shape[: stored.ndim - 1], 2, *shape[stored.ndim :])
        probe = program_of(function, *(jax.ShapeDtypeStruct(shape, x.dtype) for x in values))
    if primitive := padding.what_mixes(probe, shape):
        raise ValueError(
            f"elemwise needs a function of one cell at a time, but this one may mix cells (by "
            f"{primitive}): compute statistics outside it, or use map_values or with_data"
        )
    return padding.run_beside_padding(program, values, stored)[0]


def require_no_table(function: Function, args: Sequence[Any], n_dense: int) -> None:
    """An array that `function` closes over would meet the slots, not the cells."""
    scalars = [jax.ShapeDtypeStruct((), x.dtype) if hasattr(x, "dtype") else x for x in args]
    shape = jax.eval_shape(lambda *scalars: function(*scalars), *scalars).shape
    if math.prod(shape[: max(0, len(shape) - n_dense)]) != 1:
        raise ValueError(
            f"elemwise needs a function of one cell at a time, but for scalars this one gives "
            f"shape {shape}: pass the arrays that it closes over as arguments"
        )


class _Fills(NamedTuple):
    """How to compute the fill value of a result."""

    # Whether to keep a NaN that no cell reads from the eyes of `jax_debug_nans`.
    hide_nan: bool
    may_be_differentiated: bool
    is_uniform: bool


def _is_smooth(function: Function, args: Sequence[Any]) -> Any:
    """Whether `function` and its first two derivatives are finite at `args`."""
    moving = [i for i, x in enumerate(args) if _is_inexact(x)]

    def moved(step: jax.Array) -> jax.Array:
        point = [
            jax.lax.stop_gradient(x) + step.astype(x.dtype) if i in moving else x
            for i, x in enumerate(args)
        ]
        return function(*point)

    one = np.float32(1)
    try:
        slopes = jax.jvp(lambda step: jax.jvp(moved, (step,), (one,))[1], (np.float32(0),), (one,))
        return jnp.isfinite(function(*args)) & jnp.isfinite(slopes[0]) & jnp.isfinite(slopes[1])
    except (TypeError, NotImplementedError):  # It has no derivative in forward mode.
        return False


def _is_inexact(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def _fill_of(
    function: Function, args: Sequence[Any], pattern: SparseArray, how: _Fills, is_users: bool
) -> Any:
    """`function` of the absent cells.

    Where every cell is stored, nothing reads the result, and it may well be 1 / 0. It must then
    bring no NaN into a derivative. Otherwise it keeps its own, for cells that `drop` or `pad` add.
    """
    cells = math.prod(pattern._sparse_shape)
    if cells > pattern.nse:
        return function(*args)
    counts = is_read = entries.stored_mask(pattern).sum(-1) < cells
    if how.is_uniform:
        counts = is_read.any()

    def constant_unless_it_counts(x: Any) -> Any:
        return jnp.where(counts, x, jax.lax.stop_gradient(x)) if _is_inexact(x) else x

    with jax.debug_nans(False), jax.debug_infs(False):
        # What a user's function closes over cannot be moved, so all of its arguments must be.
        args = [*map(jnp.asarray, args)] if is_users else args
        if how.may_be_differentiated and not (is_users and not all(map(_is_inexact, args))):
            counts = counts | _is_smooth(function, args)
        args = [*map(constant_unless_it_counts, args)]
        if is_users:
            shape = jnp.broadcast_shapes(counts.shape, *map(np.shape, args))
            *args, mask = (jnp.broadcast_to(x, shape) for x in (*args, counts))
            fill = padding.run_beside_padding(program_of(function, *args), args, mask)[0]
        else:
            fill = function(*args)
        if how.hide_nan:
            fill = jnp.where(~is_read & (fill != fill), jnp.zeros_like(fill), fill)
    return constant_unless_it_counts(fill)


def _evaluate(
    pattern: SparseArray,
    args: Sequence[Any],
    *,
    function: Function,
    own: Any,
    shape: Any,
    fills: _Fills | None,
    is_users: bool,
    is_traced: bool,
) -> tuple[jax.Array, Any]:
    """The data and fill of the result. The arguments at the positions `own` are just their data."""
    batch, _, dense = by_kind(pattern, shape)
    args = [
        with_rank(x, pattern.ndim) if i not in own and is_dense(x) else x
        for i, x in enumerate(args)
    ]
    values = [
        x[0] if i in own else align.sample(x, pattern) if shape_of(x) or is_sparse(x) else x
        for i, x in enumerate(args)
    ]
    stored = entries.searched_mask(pattern)
    on_values = functools.partial(on_cells, function) if is_users else lambda _, *x: function(*x)
    data = masked(on_values, stored, values, len(batch) + 1 + len(dense), is_traced)
    data = jnp.broadcast_to(data, (*batch, pattern.nse, *dense))
    if not fills:
        return data, None
    absent = [
        x[1] if i in own else x.reshape(x.shape[: len(batch)]) if shape_of(x) else x
        for i, x in enumerate(args)
    ]
    return data, jnp.broadcast_to(_fill_of(function, absent, pattern, fills, is_users), batch)


_staged_evaluate = staged(_evaluate)


def _is_plain_arithmetic(
    function: Function, arrays: Sequence[SparseArray], intersect: bool
) -> bool:
    """Whether one kernel can merge the patterns and compute the values."""
    unions = fused.ROW_ARITHMETIC if arrays[0].format == "bcsr" else fused.ARITHMETIC
    names = ["multiply"] if intersect else [name for name in unions if name != "multiply"]
    if not any(function is getattr(jnp, name) for name in names):
        return False
    a, b = arrays
    alike = (a.shape, a.dtype, a.format) == (b.shape, b.dtype, b.format)
    plain = all(x._fill is None and not x._shares_pattern for x in arrays)
    is_float = jnp.issubdtype(a.dtype, jnp.floating)
    return alike and plain and is_float and a.n_sparse > 0 and not a._has_pattern_of(b)


@staged
def _arithmetic(a: SparseArray, b: SparseArray, *, op: str) -> SparseArray:
    extents = a._sparse_shape
    if a.format == "bcoo":
        indices, data = fused.combine_entries(
            a.indices, b.indices, a.data, b.data, extents=extents, op=op
        )
        return entries.within_cells(coo(data, indices, extents))
    structures = a.indices, a._buffers.indptr, b.indices, b._buffers.indptr
    indices, indptr, data = fused.combine_rows(
        *structures, a.data, b.data, columns=extents[1], op=op
    )
    return entries.within_cells(a._wrap(Buffers(data, indices, indptr), extents))


def apply(
    function: Function,
    *args: Any,
    support: Sequence[int] | None = None,
    intersect: bool = False,
    nse: int | None = None,
    stage: bool = True,
) -> SparseArray:
    """A sparse result of `function`.

    Args:
        function: of arrays that broadcast.
        args: at least one is sparse. Without `support`, dense ones vary only along batch axes.
        support: the arguments outside whose entries the result is a structural zero. By default it
            takes the entries of all sparse arguments, and a fill value if it needs one.
        intersect: take only the entries that both supporting arguments have.
        nse: the capacity of the result.
        stage: compile `function`, which must then be the same object from call to call.
    """
    shape = broadcast_shapes(*map(shape_of, args))
    operands = list(args)
    sparse = [i for i, x in enumerate(args) if is_sparse(x)]
    for i, x in zip(
        sparse, common_split([with_rank(args[i], len(shape)) for i in sparse]), strict=True
    ):
        operands[i] = x
    own = [i for i in sparse if support is None or i in support]
    supporting = [operands[i] for i in own]
    extents = by_kind(supporting[0], shape)[1]
    name = getattr(function, "__name__", "this function")
    sized = functools.partial(_sized, supporting, intersect, nse, name)
    if len(own) == len(args) and _is_plain_arithmetic(function, supporting, intersect):
        return sized(_arithmetic(*supporting, op=name))

    if not stage:
        require_no_table(function, args, supporting[0].n_dense)
    fills = (
        support is None
        and bool(extents)
        and not (
            all(x._fill is None if is_sparse(x) else is_constant(x) for x in args)
            and _maps_zero_to_zero(function, args, is_users=not stage)
        )
    )
    is_whole_function = stage and support is None and len(own) == len(args)
    narrow = lines.broadcast_operand(supporting, extents) if is_whole_function else None
    fill_of_lines = None
    if narrow is not None and _may_skip_lines(function, supporting, nse):
        stored, fill_of_lines = lines.lines_to_store(supporting, function, narrow, fills, nse)
        own, fills = [1 - narrow], False
        aligned = align.on_union([supporting[1 - narrow], stored])[:1]
    elif intersect:
        aligned = align.on_intersection(supporting[0], supporting[1], nse)
    else:
        aligned = align.on_union([with_sparse_shape(x, extents) for x in supporting])
    pattern, on_pattern = aligned[0], dict(zip(own, aligned, strict=True))
    on_pattern |= {i: operands[i] for i in sparse if pattern._has_pattern_of(operands[i])}
    for i, x in on_pattern.items():
        operands[i] = (x.data, x.fill_value)

    is_traced = _jax.is_tracing()
    is_uniform = is_traced and support is None and all(map(_is_uniform_where_absent, args))
    evaluate = _staged_evaluate if stage else _evaluate
    data, fill = evaluate(
        pattern,
        operands,
        function=function,
        own=tuple(on_pattern),
        shape=shape,
        fills=_Fills(jax.debug_nans.value, is_traced, is_uniform) if fills else None,
        is_users=not stage,
        is_traced=is_traced,
    )
    fill = fill if fills else fill_of_lines
    result = pattern._replace(data=data, fill=uniform_fills.note(fill) if is_uniform else fill)
    if not any(args[i]._shares_pattern for i in sparse):
        result = result.unshare()
    return sized(entries.like(args[sparse[0]], result))


def _may_skip_lines(function: Function, arrays: Sequence[SparseArray], nse: int | None) -> bool:
    """A traced line of zeros may have a derivative, and the number of lines needs a bound."""
    if _jax.is_concrete(arrays) and not _jax.is_tracing():
        return True
    scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in arrays]
    return nse is not None and jax.eval_shape(function, *scalars).dtype == bool


def _sized(
    operands: Sequence[SparseArray],
    intersect: bool,
    nse: int | None,
    name: str,
    result: SparseArray,
) -> SparseArray:
    """`result`, which lies on the merged pattern of `operands`, in its final capacity."""
    floor = (min if intersect else max)(x.nse for x in operands)
    if result._has_pattern_of(operands[0]) or _jax.is_concrete(result.indices):
        return trim(result, nse, name, floor)
    # An intersection lies within any operand that is not broadcast.
    whole = [x for x in operands if x._sparse_shape == result._sparse_shape]
    is_covered = whole and (intersect or len(whole) == len(operands))
    origin = ancestry.of_merge(whole, intersect) if is_covered else None
    if nse is not None:
        result = trim(result, nse, name)
    else:
        if origin and max(origin.bound, floor) < result.nse:
            result = ancestry.shrink(result, max(origin.bound, floor), name)
        if not intersect:
            entries_in = origin.original_entries if origin else sum(x.nse for x in operands)
            ancestry.warn_if_ballooning(result, entries_in, name)
    if origin:
        ancestry.record(result, origin)
    return result


def varies_only_by_batch(args: Sequence[Any]) -> bool:
    """Whether a fill value can stand for the dense arguments: one value for each batch element."""
    ndim = max(len(shape_of(x)) for x in args)
    n_batch = min(x.n_batch + ndim - x.ndim for x in args if is_sparse(x))
    tail = lambda x: x.shape[max(0, n_batch - ndim + x.ndim) :]
    return all(size == 1 for x in args if is_dense(x) for size in tail(x))


def combine(function: Function, *args: Any, nse: int | None = None, stage: bool = True) -> Any:
    """`function` with NumPy's meaning: dense if an argument is a dense array, otherwise sparse."""
    args = tuple(map(operand, args))
    if any(map(is_dense, args)) or not any(map(is_sparse, args)):
        dense = [todense(x) if is_sparse(x) else x for x in args]
        return _call(*dense, function=function) if stage else function(*dense)
    return apply(function, *args, nse=nse, stage=stage)
