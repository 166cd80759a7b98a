"""grad and its relatives, for pytrees that hold sparse arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core import canonical, pytree
from ndsparse._core.array import SparseArray
from ndsparse._core.base import has_data
from ndsparse._core.bcoo import coo
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._ops.common import entries
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.fill import after_check
from ndsparse._transforms.coloured_jacobian import ColouredJacobian
from ndsparse._transforms.values import map_arrays, rebuild

Argnums = int | Sequence[int]
Function = Callable[..., Any]


def as_tangent(tree: Any) -> Any:
    """Sparse arrays as JAX wants tangents: with float0 placeholders for their indices.

    Apply it to what you pass to `jax.jvp` as a tangent, or return as one from a `custom_jvp` rule,
    at that very place. A tangent on another pattern than its primal's raises: make one with
    `primal.with_data`. Other leaves of `tree` stay as they are.

    >>> import ndsparse
    >>> a = ndsparse.eye(2)
    >>> jax.jvp(lambda a: (a * a).sum(), (a,), (as_tangent(3 * a),))[1].item()
    12.0
    """
    convert = lambda a: pytree.tangent_from(a) if is_sparse(a) and a._fixed is None else a
    return jax.tree.map(convert, tree, is_leaf=is_sparse)


def _with_values(x: Any, values: Any) -> Any:
    return x._replace(data=values) if has_data(x) else values


def _values(tree: Any) -> Any:
    return map_arrays(lambda x: x.data if has_data(x) else x, tree)


def _of_values(fun: Function, argnums: Argnums, args: Any, kwargs: Any) -> tuple[Function, Any]:
    """`fun` as a function of the values in the chosen arguments, and those arguments."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if any(not -len(args) <= position < len(args) for position in positions):
        raise TypeError(f"argnums={argnums}, but the call has {len(args)} positional arguments")
    chosen = args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in positions)

    def call(values: Any) -> Any:
        rebuilt = rebuild(_with_values, chosen, values)
        updates = [rebuilt] if isinstance(argnums, int) else rebuilt
        full = list(args)
        for position, update in zip(positions, updates, strict=True):
            full[position] = update
        return fun(*full, **kwargs)

    return call, chosen


@operation
def _on_pattern(a: Any, derivative: jax.Array) -> Any:
    """A derivative `(*outputs, *a.data.shape)` as an array `(*outputs, *a.shape)`."""
    if not is_sparse(a) or derivative.dtype == jax.dtypes.float0:
        return _with_values(a, derivative)
    result = a.with_data(derivative)
    # A zero fill keeps the tree structure of `a`, as optimisers need.
    fill = None if a._fill is None else jnp.zeros_like(result._fill)
    return result._replace(data=entries.clean_data(result), fill=fill)


def value_and_grad(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any
) -> Function:
    """Like `jax.value_and_grad`; see `grad`."""

    @functools.wraps(fun)
    def wrapped(*args: Any, **fun_kwargs: Any) -> Any:
        call, chosen = _of_values(fun, argnums, args, fun_kwargs)
        value, gradient = jax.value_and_grad(call, has_aux=has_aux, **kwargs)(_values(chosen))
        return value, rebuild(_on_pattern, chosen, gradient)

    return wrapped


def grad(fun: Function, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Function:
    """Like `jax.grad`. The gradient for a sparse array has its pattern, and zeros in the padding.

    >>> import ndsparse
    >>> grad(lambda a: (a @ jnp.arange(2.0)).sum())(ndsparse.eye(2)).todense().tolist()
    [[0.0, 0.0], [0.0, 1.0]]
    """
    both = value_and_grad(fun, argnums, has_aux, **kwargs)

    @functools.wraps(fun)
    def wrapped(*args: Any, **fun_kwargs: Any) -> Any:
        value, gradient = both(*args, **fun_kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped


def _cell_coordinates(a: SparseArray) -> jax.Array:
    """The coordinates along every axis of each number in `a.data`; out of range in the padding."""
    listed = entries.pack(entries.cell_coordinates(a), jnp.ones(a.data.shape, bool), a.shape)
    return listed.reshape(a.data.size, a.ndim)


@operation
def _jacobian_block(output: Any, a: Any, derivative: Any) -> Any:
    if matrices := [x for x in (output, a) if has_data(x) and not is_sparse(x)]:
        raise TypeError(f"a Jacobian has more axes than {matrices[0]} can hold: use to_bcoo()")
    if not is_sparse(output):
        return _on_pattern(a, derivative)
    if not is_sparse(a):
        block = output._replace(data=derivative, fill=None)
        return block._replace(data=entries.clean_data(block))
    rows, columns = _cell_coordinates(output), _cell_coordinates(a)
    pairs = [jnp.repeat(rows, len(columns), 0), jnp.tile(columns, (len(rows), 1))]
    shape = output.shape + a.shape
    flat = derivative.reshape(derivative.size)
    return coo(*canonical.canonicalize(flat, jnp.concatenate(pairs, 1), shape), shape)


def _checked(ok: Any, block: Any) -> Any:
    return after_check(ok, block) if is_sparse(block) else depending_on(ok, block)


def _jacobian_of_values(transform: Any, function: Function, chosen: Any) -> tuple[Any, Any]:
    """`function` takes the values in `chosen`, and gives its outputs and an auxiliary result."""

    def with_outputs(values: Any) -> Any:
        outputs, aux = function(values)
        fills = [x._fill for x in jax.tree.leaves(outputs, is_leaf=is_sparse) if is_sparse(x)]
        return (_values(outputs), fills), (outputs, aux)

    (derivatives, of_fills), (outputs, aux) = transform(with_outputs, has_aux=True)(_values(chosen))
    blocks = lambda output, row: rebuild(functools.partial(_jacobian_block, output), chosen, row)
    jacobian = rebuild(blocks, outputs, derivatives)
    ok: Any = True
    for of_fill in jax.tree.leaves(of_fills):
        ok &= require(of_fill == 0, "the Jacobian of a fill value is dense: return A.todense()")
    if ok is not True:
        jacobian = rebuild(lambda block, _: _checked(ok, block), jacobian, _values(jacobian))
    return jacobian, aux


def _jacobian(
    transform: Any, fun: Function, argnums: Argnums, has_aux: bool, pattern: Any, kwargs: Any
) -> Function:
    evaluate: Function
    if pattern is None:
        evaluate = functools.partial(_jacobian_of_values, functools.partial(transform, **kwargs))
    elif kwargs:
        raise TypeError(f"a Jacobian with a pattern takes no {', '.join(kwargs)}")
    elif not isinstance(argnums, int):
        raise TypeError(f"one pattern describes one argument, but argnums={argnums}")
    else:
        evaluate = ColouredJacobian(pattern, is_forward=transform is jax.jacfwd)

    @functools.wraps(fun)
    def wrapped(*args: Any, **fun_kwargs: Any) -> Any:
        call, chosen = _of_values(fun, argnums, args, fun_kwargs)
        jacobian, aux = evaluate(call if has_aux else lambda x: (call(x), None), chosen)
        return (jacobian, aux) if has_aux else jacobian

    return wrapped


def jacfwd(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    pattern: Any = None,
    **kwargs: Any,
) -> Function:
    """Like `jax.jacfwd`. A block is sparse, `output.shape + input.shape`, if either of them is.

    With `pattern`, a sparse array or `Pattern` of that shape with concrete indices, `fun` maps one
    dense array to another. The Jacobian then lies on the pattern, and takes one product for each
    group of columns that share no row. A non-zero derivative that the pattern lacks raises.

    >>> import ndsparse
    >>> jacfwd(jnp.square, pattern=ndsparse.eye(3))(jnp.arange(3.0)).data.tolist()
    [0.0, 2.0, 4.0]
    """
    return _jacobian(jax.jacfwd, fun, argnums, has_aux, pattern, kwargs)


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    pattern: Any = None,
    **kwargs: Any,
) -> Function:
    """Like `jax.jacrev`; see `jacfwd`. With `pattern` it groups rows that share no column."""
    return _jacobian(jax.jacrev, fun, argnums, has_aux, pattern, kwargs)
