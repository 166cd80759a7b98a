"""A NumPy function of every cell. ndsparse lines the entries up, and the function gets the values.

So any function will do, and its result has NumPy's dtype and NumPy's special values.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import ndsparse
from ndsparse import _jax
from ndsparse._core.operation import operation
from ndsparse._ops.elementwise import align
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged
from ndsparse.pydata import _held
from ndsparse.pydata._held import Held

Function = Callable[..., Any]

# One kernel merges the entries and computes these.
_FUSED = {np.add: ndsparse.add, np.subtract: ndsparse.subtract, np.multiply: ndsparse.multiply}

_on_union = operation(align.on_union)
_sample = staged(align.sample)


def _fused(function: Function, operands: Sequence[Any]) -> Held | None:
    """Arithmetic on two arrays of floats whose absent cells are zero."""
    if not isinstance(function, np.ufunc) or function not in _FUSED:
        return None
    if not all(isinstance(x, Held) and x.dtype.kind == "f" and x._fill is None for x in operands):
        return None
    # In ndsparse an absent cell absorbs NaN and infinities, and in pydata it does not.
    if function is np.multiply and not all(np.isfinite(_held.values_of(x)).all() for x in operands):
        return None
    if operands[0].shape != operands[1].shape:
        return None
    return _held.pruned(_FUSED[function](*_held.promoted(*operands)))


def _is_dense(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0


def _absent(x: Any) -> Any:
    return _held.fill_of(x) if isinstance(x, Held) else x


def _values_at(sites: Held, x: Any) -> Any:
    """The cells of an operand that broadcasts to the shape of `sites`, at their entries."""
    count = _held.count_of(sites)
    if _is_dense(x):
        return np.broadcast_to(x, sites.shape)[tuple(_held.coords_of(sites))]
    if not isinstance(x, Held):
        return x
    if not count:
        return np.empty(0, x.dtype)
    found = _jax.to_host(_sample(x, sites))
    return np.broadcast_to(found, sites.nse)[:count]


def _call(function: Function, values: Sequence[Any], count: int, dtype: Any) -> np.ndarray:
    result = np.asarray(function(*values), dtype)
    if result.shape not in ((count,), ()):
        raise ValueError(
            f"elemwise needs a function of one cell at a time, but for {count} cells this one "
            f"gives shape {result.shape}"
        )
    # Only a ufunc is sure to return memory that nothing else holds.
    is_new = isinstance(function, np.ufunc) and result.ndim
    return result if is_new else np.array(np.broadcast_to(result, count))


def _sites_of_broadcast_operands(
    function: Function, operands: Sequence[Any], shape: tuple[int, ...], fill: Any
) -> Iterator[Held]:
    """The cells that differ from `fill` although only operands that broadcast have entries there.

    Each choice of such operands is tried before it is broadcast, so `matrix * column` never
    spreads the column.
    """
    narrow = [i for i, x in enumerate(operands) if isinstance(x, Held) and x.shape != shape]
    marks = {i: _marks(operands[i]) for i in narrow}
    dense_shapes = [x.shape for x in operands if _is_dense(x)]
    for size in range(1, len(narrow) + 1):
        for chosen in itertools.combinations(narrow, size):
            probe = [x if i in chosen else _absent(x) for i, x in enumerate(operands)]
            sites = functools.reduce(ndsparse.logical_and, (marks[i] for i in chosen))
            sites = ndsparse.broadcast_to(
                sites, ndsparse.broadcast_shapes(sites.shape, *dense_shapes)
            )
            values = [_values_at(sites, x) for x in probe]
            with np.errstate(all="ignore"):
                cells = _call(function, values, _held.count_of(sites), fill.dtype)
            if (differs := ~_held.equals(cells, fill)).any():
                yield ndsparse.broadcast_to(_held.on_pattern(sites, differs, np.False_), shape)


def _marks(a: Held) -> Held:
    return _held.on_pattern(a, np.ones(_held.count_of(a), bool), np.False_)


def _fill_value(function: Function, operands: Sequence[Any]) -> tuple[Any, bool]:
    """`function` of absent cells, and whether it is the same beside all the dense values."""
    vectors = [np.atleast_1d(_absent(x)) if isinstance(x, Held) else x for x in operands]
    results = np.asarray(function(*vectors))
    if not results.size:
        return results.dtype.type(0), True
    fill = results.flat[0]
    if any(map(_is_dense, operands)) and fill == 0:
        # Whatever the sign of the first dense value was.
        fill = results.dtype.type(0)
    return fill, bool(_held.equals(results, fill).all())


def evaluate(function: Function, operands: Sequence[Any]) -> Held | np.ndarray:
    """Of held arrays, NumPy arrays and scalars. The result is dense only if an operand is."""
    operands = [_held.dense_of(x) if isinstance(x, Held) and not x.ndim else x for x in operands]
    if not any(isinstance(x, Held) for x in operands):
        return _held.scalar(cells) if not (cells := np.asarray(function(*operands))).ndim else cells
    if (result := _fused(function, operands)) is not None:
        return result
    shape = ndsparse.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
    fill, is_uniform = _fill_value(function, operands)
    if not is_uniform:
        if ndsparse.broadcast_shapes(*(x.shape for x in operands if _is_dense(x))) != shape:
            raise ValueError(
                "this mixed sparse-dense operation would result in a dense array larger than its "
                "dense operands: call todense() on the sparse ones, or make the dense ones sparse"
            )
        return function(*(_held.dense_of(x) if isinstance(x, Held) else x for x in operands))
    operands = [
        _held.hold(with_rank(x, len(shape))) if isinstance(x, Held) else x for x in operands
    ]
    whole = {i: x for i, x in enumerate(operands) if isinstance(x, Held) and x.shape == shape}
    patterns = [*whole.values(), *_sites_of_broadcast_operands(function, operands, shape, fill)]
    if not patterns or 0 in shape:
        return _held.with_fill(ndsparse.zeros(shape, fill.dtype), fill)
    aligned = _on_union(patterns) if len(patterns) > 1 else patterns
    sites, lined_up = aligned[0], dict(zip(whole, aligned, strict=False))
    values = [
        _held.values_of(lined_up[i]) if i in whole else _values_at(sites, x)
        for i, x in enumerate(operands)
    ]
    return _held.on_pattern(sites, _call(function, values, _held.count_of(sites), fill.dtype), fill)
