"""Tracing a function on dense shapes, and running its jaxpr on sparse values."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ndsparse import _jax
from ndsparse._core.operation import operation
from ndsparse._jax import lenient
from ndsparse._ops.common.axes import inverse
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.elementwise.apply import is_constant
from ndsparse._transforms.sparsify import cellwise, control_flow, deferred
from ndsparse._transforms.sparsify.control_flow import Values
from ndsparse._transforms.sparsify.custom_derivatives import call_with_rule
from ndsparse._transforms.sparsify.rules import RULES

# Calls whose body runs in place, with the parameter that holds it.
_INLINED = {"jit": "jaxpr", "closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
_HIGHER_ORDER = {
    "remat2": control_flow.remat,
    "cond": control_flow.cond,
    "while": control_flow.while_loop,
    "scan": control_flow.scan,
    "custom_jvp_call": call_with_rule,
    "custom_vjp_call": call_with_rule,
    "call_hi_primitive": call_with_rule,
}
# Varying axes are restored wherever a value meets a dense equation.
_IDENTITIES = ("stage", "pvary")
_INDEX_SHAPING = ("concatenate", "stack", "reshape", "squeeze", "slice", "rev")

_jax.hide_from_source_lines(os.path.dirname(__file__))


def _is_plain(x: Any) -> bool:
    return not is_sparse(x) and not deferred.is_deferred(x)


def _may_make_mask(eqn: Any) -> bool:
    """Whether an equation gives something larger than any of its operands."""
    largest = lambda variables: max(
        (math.prod(getattr(var.aval, "shape", ())) for var in variables), default=0
    )
    return largest(eqn.outvars) > largest(eqn.invars)


def _deferred_result(eqn: Any, operands: Values) -> Any:
    """The result of an equation that need not build anything, or else None."""
    name, params = eqn.primitive.name, eqn.params
    if not eqn.outvars or not deferred.is_numeric(aval := eqn.outvars[0].aval):
        return None
    if name == "iota" and not operands:
        return deferred.iota(aval.shape, aval.dtype, params["dimension"])
    if name == "broadcast_in_dim":
        moved = deferred.move_axes(operands[0], params["broadcast_dimensions"], aval.ndim)
        return deferred.spread(deferred.core_of(moved), aval.shape)
    if name == "transpose" and deferred.is_deferred(operands[0]):
        return deferred.move_axes(operands[0], inverse(params["permutation"]), aval.ndim)
    if name in _IDENTITIES and (is_constant(operands[0]) or not _is_plain(operands[0])):
        return operands[0]
    return None


def _run_dense(eqn: Any, operands: Values) -> Values:
    arrays = [deferred.build(x) for x in operands]
    if eqn.primitive.name in _INDEX_SHAPING and deferred.can_fold(eqn, arrays):
        bind, aval = functools.partial(eqn.primitive.bind, **eqn.params), eqn.outvars[0].aval
        return [deferred.fold(bind, arrays, aval.shape, aval.dtype)]
    return _jax.bind_equation(eqn, *arrays)


def _run_equation(eqn: Any, operands: Values, caller: str) -> Values:
    name = eqn.primitive.name
    line = lambda: _jax.source_line(eqn) or caller
    has_sparse = any(map(deferred.holds_sparse, operands))
    is_ordinary = all(map(_is_plain, operands)) and not _may_make_mask(eqn)
    if name in _INLINED and (not is_ordinary or all(map(is_constant, operands))):
        return run(eqn.params[_INLINED[name]], operands, line())
    on_fixed_mask = any(map(deferred.is_deferred, operands)) and name == "custom_jvp_call"
    if name in _HIGHER_ORDER and (has_sparse or (on_fixed_mask and _jax.is_concrete(operands))):
        return _HIGHER_ORDER[name](functools.partial(run, caller=line()), eqn, operands)
    try:
        if (result := _deferred_result(eqn, operands)) is not None:
            return [result]
        if cellwise.is_cellwise(eqn) and (not is_ordinary or deferred.can_fold(eqn, operands)):
            return [cellwise.evaluate(eqn, operands)]
        if not has_sparse:
            return _run_dense(eqn, operands)
        result = RULES[name](*operands, **eqn.params) if name in RULES else NotImplemented
    except Exception as error:
        error.add_note(f"sparsify was running {name} from {line()}")
        raise
    if result is NotImplemented:
        what = f"this use of the primitive {name!r}" if name in RULES else f"the primitive {name!r}"
        raise NotImplementedError(
            f"sparsify has no rule for {what}, which gets a sparse operand at {line()}: apply "
            "ndsparse.todense to that operand first"
        )
    return result if eqn.primitive.multiple_results else [result]


def _live_equations(jaxpr: Any) -> list[tuple[Any, list[Any]]]:
    """The equations that matter, each with the variables that it is the last to read."""
    variables = lambda atoms: {atom for atom in atoms if not isinstance(atom, Literal)}
    needed, live = variables(jaxpr.outvars), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            live.append((eqn, list(variables(eqn.invars) - needed)))
            needed |= variables(eqn.invars)
    return live[::-1]


def _as_value(x: Any, aval: Any) -> Any:
    if is_sparse(x):
        return x if x.ndim else todense(x)
    if isinstance(x, jax.Array | np.generic) or not _is_plain(x) or not deferred.is_numeric(aval):
        return x
    return np.asarray(x, aval.dtype)


@lenient
def run(closed: Any, arguments: Values, caller: str = "") -> list[Any]:
    """Evaluate a jaxpr. `caller` is the line to blame for equations that have none of their own."""
    jaxpr, constants = _jax.open_jaxpr(closed)
    values: dict[Any, Any] = {}

    def read(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return values[atom]
        aval: Any = atom.aval
        return np.asarray(atom.val, aval.dtype)[()] if deferred.is_numeric(aval) else atom.val

    def write(variables: Values, results: Values) -> None:
        for var, result in zip(variables, results, strict=True):
            values[var] = _as_value(result, var.aval)

    write([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments])
    for eqn, finished in _live_equations(jaxpr):
        write(eqn.outvars, _run_equation(eqn, [read(atom) for atom in eqn.invars], caller))
        for var in finished:
            del values[var]
    return [read(atom) for atom in jaxpr.outvars]


def _dense_type(x: Any) -> Any:
    if not is_sparse(x):
        return x
    return _jax.type_with_shape(x._base.data, x.shape)


def _as_result(x: Any, aval: Any) -> Any:
    x = deferred.build(x)
    if is_sparse(x) or not deferred.is_numeric(aval):
        return x
    return _jax.vary_like(jnp.asarray(x), aval)


@operation
def _results_of(jaxpr: Any, *arrays: Any) -> list[Any]:
    return list(map(_as_result, run(jaxpr, arrays), jaxpr.out_avals))


def sparsify(f: Callable[..., Any], use_tracer: bool = False) -> Callable[..., Any]:
    """Let a function written with `jax.numpy` and `jax.lax` take sparse arrays.

    Inside `f` a sparse argument looks like a dense tracer, and `ndsparse.todense` makes a value
    dense. Results are sparse where the operations of this package would give sparse ones.

    Args:
        f: its arguments are pytrees. Arrays among their leaves are traced; all other leaves, such
            as Python numbers and functions, reach `f` as they are.
        use_tracer: accepted for programs written for `jax.experimental.sparse`; it changes nothing.

    Raises:
        NotImplementedError: when a sparse value reaches a primitive that has no rule.

    >>> import ndsparse
    >>> f = sparsify(lambda a, x: jnp.tril(jnp.sin(a) > 0) @ x)
    >>> f(ndsparse.eye(2), jnp.array([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_sparse)
        if not any(map(is_sparse, leaves)):
            return f(*args, **kwargs)
        is_array = lambda x: is_sparse(x) or isinstance(x, jax.Array | np.ndarray)
        arrays = list(filter(is_array, leaves))

        def on_dense(*tracers: Any) -> Any:
            remaining = iter(tracers)
            traced = [next(remaining) if is_array(x) else x for x in leaves]
            args, kwargs = jax.tree.unflatten(tree, traced)
            return f(*args, **kwargs)

        jaxpr, shapes = jax.make_jaxpr(on_dense, return_shape=True)(*map(_dense_type, arrays))
        return jax.tree.unflatten(jax.tree.structure(shapes), _results_of(jaxpr, *arrays))

    return wrapped
