"""Calls that have their own derivative rule: the rule is interpreted as the call itself is."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import along_entries, zero_unless
from ndsparse._core.checks import depending_on, require
from ndsparse._core.storage import Buffers
from ndsparse._core.tangents import placeholder
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.resize import entry_counts
from ndsparse._ops.common.split import common_split, update_layout
from ndsparse._ops.reductions import reduce
from ndsparse._transforms.sparsify import deferred
from ndsparse._transforms.sparsify.boundary import Boundary, describe
from ndsparse._transforms.sparsify.control_flow import Run, Values, types_of

_OFF_PATTERN = (
    "a custom derivative rule gives a tangent outside the entries of its sparse result: apply "
    "ndsparse.todense to the arguments of the function that has the rule"
)
_NEEDS_ABSENT_CELLS = (
    "a custom_vjp rule may use the cotangent of cells that its sparse result does not store: apply "
    "ndsparse.todense to the arguments of the function that has the rule"
)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _replaced(values: Values, positions: Values, new: Values) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, x) for i, x in enumerate(values)]


def _data_on(pattern: SparseArray, x: Any) -> jax.Array:
    if deferred.holds_sparse(x):
        x = deferred.build(x)
        if x._has_pattern_of(pattern):
            return entries.clean_data(x)
        pattern, x = common_split(
            [pattern, update_layout(x, pattern.n_batch, pattern.n_dense, None)]
        )
    return zero_unless(entries.stored_mask(pattern), deferred.sample(x, pattern))


def _tangent_buffers(a: SparseArray, tangent: Any) -> Buffers:
    """The tangent of the values of `a`. It raises rather than leave out part of `tangent`."""
    if deferred.is_zero(tangent):
        return Buffers(a.data, None, fill=a._fill).map_values(jnp.zeros_like)
    if not deferred.holds_sparse(tangent):
        raise NotImplementedError(_OFF_PATTERN)
    tangent, ok = update_layout(deferred.build(tangent), a.n_batch, a.n_dense, None), True
    # Without capacity, the result has nothing that a run-time check could be tied to.
    if (tangent._fill is not None and a._fill is None) or (tangent.nse and not a.nse):
        raise NotImplementedError(_OFF_PATTERN)
    if not tangent._has_pattern_of(a):
        covered = _data_on(tangent, a._replace(data=jnp.ones(a.data.shape, bool), fill=None))
        padding = along_entries(~entries.stored_mask(tangent), covered.ndim)
        ok = require((covered | padding).all(), _OFF_PATTERN)
    fill = None if a._fill is None else jnp.broadcast_to(tangent.fill_value, a._batch_shape)
    return Buffers(depending_on(ok, _data_on(a, tangent)), None, fill=fill)


def _cotangent_array(a: SparseArray, cotangent: Buffers, unknown: float) -> SparseArray:
    """The cotangent of `a`. That of an absent cell is `unknown`, unless the fill value has none."""
    if a._fill is None:
        result = a._replace(data=cotangent.data)
        return result.with_fill(unknown) if unknown and a.n_sparse else result
    absent = float(math.prod(a._sparse_shape)) - entry_counts(a).astype(float)
    cells = jnp.maximum(absent * math.prod(a._dense_shape), 1)
    shares = jnp.where(cotangent.fill == 0, 0, cotangent.fill / cells + unknown)
    return a._replace(data=cotangent.data, fill=shares.astype(a.dtype))


def _cotangent_buffers(a: SparseArray, cotangent: Any) -> Buffers:
    data = _data_on(a, cotangent)
    if a._fill is None:
        return Buffers(data, None)
    total: Any = reduce.sum if deferred.holds_sparse(cotangent) else jnp.sum
    everywhere = todense(total(deferred.build(cotangent), tuple(range(a.n_batch, a.ndim))))
    return Buffers(data, None, fill=everywhere - data.sum(range(a.n_batch, data.ndim)))


class _Call:
    """One call, as a function of plain pytrees.

    JAX may run a rule after the trace that made the call has ended, so every traced operand is an
    argument, and only concrete ones are closed over.
    """

    def __init__(self, run: Run, eqn: Any, operands: Values, body: Any) -> None:
        self._run, self._eqn, self._body = run, eqn, body
        self._types, self._result_types = types_of(eqn.invars), types_of(eqn.outvars)
        self._traced = [i for i, x in enumerate(operands) if not _jax.is_concrete(x)]
        self._concrete = _replaced(operands, self._traced, [None] * len(self._traced))
        self._inexact = [i for i, aval in enumerate(self._result_types) if _is_inexact(aval)]
        traced = [operands[i] for i in self._traced]
        self._inputs = Boundary([self._types[i] for i in self._traced], describe(traced, ()), ())
        # Fixed by the first evaluation, which JAX makes before any derivative.
        self._result_forms: Any = None

    def apply(self, operands: Values, *, reverse_only: bool) -> Values:
        function: Any = (jax.custom_vjp if reverse_only else jax.custom_jvp)(self._evaluate)
        if reverse_only:
            function.defvjp(lambda x: (y := function(x), (x, y)), self._backward)
        else:
            rule = lambda x, t: (y := function(*x), self._forward(x[0], t[0], y))
            function.defjvp(rule, symbolic_zeros=True)
        packed = function(self._inputs.pack([operands[i] for i in self._traced]))
        return self._outputs(operands).unpack(packed)

    def _operands(self, packed: Values) -> list[Any]:
        return _replaced(self._concrete, self._traced, self._inputs.unpack(packed))

    def _outputs(self, operands: Values) -> Boundary:
        return Boundary(self._result_types, self._result_forms, operands)

    def _evaluate(self, packed: Values) -> Values:
        operands = self._operands(packed)
        results = self._run(self._body, operands)
        if self._result_forms is None:
            # A derivative may have cells where the result is zero, so zeros count as dense.
            built = [deferred.build(x) if deferred.is_zero(x) else x for x in results]
            self._result_forms = describe(built, operands)
        return self._outputs(operands).pack(results)

    def _run_derivative(
        self,
        derive: Callable[..., Any],
        operands: Values,
        moving: Values,
        seeds: Values,
        types: Any,
    ) -> Values:
        """Interpret `derive(call, primals, seeds)`, for the call as a function of some operands."""

        def dense_derivative(dense: Values, dense_seeds: Values) -> Any:
            def call(*primals: Any) -> list[Any]:
                results = _jax.bind_equation(self._eqn, *_replaced(dense, moving, primals))
                return [results[i] for i in self._inexact]

            return derive(call, [dense[i] for i in moving], dense_seeds)

        return self._run(jax.make_jaxpr(dense_derivative)(self._types, types), [*operands, *seeds])

    def _forward(self, packed: Values, packed_tangents: Values, packed_results: Values) -> Values:
        operands, tangents = self._operands(packed), {}
        given = dict(zip(self._traced, packed_tangents, strict=True))
        is_given = lambda t: t is not None and not isinstance(t, SymbolicZero)
        for i, x in enumerate(operands):
            if is_sparse(x) and _is_inexact(x):
                # Even a zero tangent is passed, since the one that JAX would make is dense.
                own = given.get(i, Buffers(None, None))
                data = own.data if is_given(own.data) else jnp.zeros_like(x.data)
                tangents[i] = x._replace(data=data, fill=own.fill if is_given(own.fill) else None)
            elif is_given(given.get(i)) and _is_inexact(x):
                tangents[i] = given[i]
        push = lambda call, primals, seeds: jax.jvp(call, primals, seeds)[1]
        types = [self._types[i] for i in tangents]
        found = self._run_derivative(push, operands, [*tangents], [*tangents.values()], types)
        results = self._outputs(operands).unpack(packed_results)
        outputs = jax.tree.map(lambda x: placeholder(x.shape), packed_results)
        for i, tangent in zip(self._inexact, found, strict=True):
            if is_sparse(results[i]):
                own = _tangent_buffers(results[i], tangent)
                outputs[i] = outputs[i]._replace(data=own.data, fill=own.fill)
            else:
                outputs[i] = deferred.build_dense(tangent)
        return outputs

    def _backward(self, saved: tuple[Values, Values], cotangents: Values) -> tuple[Values]:
        operands = self._operands(saved[0])
        results = self._outputs(operands).unpack(saved[1])
        moving = [i for i in self._traced if _is_inexact(operands[i])]
        pull = lambda call, primals, seeds: jax.vjp(call, *primals)[1](seeds)
        types = [self._result_types[i] for i in self._inexact]

        def pulled_back(unknown: float) -> dict[int, Any]:
            pairs = [(results[i], cotangents[i]) for i in self._inexact]
            seeds = [_cotangent_array(y, x, unknown) if is_sparse(y) else x for y, x in pairs]
            found = self._run_derivative(pull, operands, moving, seeds, types)
            return {
                i: _cotangent_buffers(operands[i], x)
                if is_sparse(operands[i])
                else deferred.build_dense(x)
                for i, x in zip(moving, found, strict=True)
            }

        by_operand = pulled_back(0)
        if any(is_sparse(results[i]) for i in self._inexact):
            # NaN in the cells whose cotangent is unknown shows whether the rule uses them.
            try:
                with jax.debug_nans(False):
                    probed = pulled_back(math.nan)
            except (ValueError, NotImplementedError) as error:
                raise NotImplementedError(_NEEDS_ABSENT_CELLS) from error
            is_unused = lambda x, probe: jnp.isnan(x) | (x == probe) | jnp.isclose(x, probe)
            tie = lambda x, probe: depending_on(
                require(is_unused(x, probe), _NEEDS_ABSENT_CELLS), x
            )
            by_operand = jax.tree.map(tie, by_operand, probed)
        return ([by_operand.get(i) for i in self._traced],)


def call_with_rule(run: Run, eqn: Any, operands: Values) -> Values:
    body, reverse_only = _jax.custom_derivative_parts(eqn)
    if _jax.is_concrete([x._base if is_sparse(x) else x for x in operands]):
        return run(body, operands)
    operands = [deferred.build(x) if deferred.holds_sparse(x) else x for x in operands]
    return _Call(run, eqn, operands, body).apply(operands, reverse_only=reverse_only)
