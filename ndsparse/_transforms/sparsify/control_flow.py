"""Rules for remat, cond, while and scan: each is rebuilt through JAX's own function for it.

A rule takes `run(jaxpr, values)`, the equation and its operands. Bodies close over the operands
that do not change, so those keep their indices, concrete if they were.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._core.storage import Buffers
from ndsparse._ops.common import entries
from ndsparse._ops.common.split import update_layout
from ndsparse._ops.indexing.read import getitem
from ndsparse._transforms.sparsify import deferred
from ndsparse._transforms.sparsify.boundary import (
    DENSE,
    Boundary,
    Form,
    describe,
    first_with_pattern,
    join,
)

Values = Sequence[Any]
Run = Callable[[Any, Values], list[Any]]


def types_of(variables: Values) -> list[Any]:
    return [var.aval for var in variables]


def _forms_from(function: Callable[..., Values], outer: Values, *arguments: Any) -> list[Any]:
    """The forms of the results of `function`, found without computing them."""
    forms: list[Any] = []
    jax.eval_shape(lambda *args: forms.extend(describe(function(*args), outer)), *arguments)
    return forms


def remat(run: Run, eqn: Any, operands: Values) -> Values:
    boundaries = []

    def body() -> Values:
        results = run(eqn.params["jaxpr"], operands)
        boundaries.append(Boundary(types_of(eqn.outvars), describe(results, operands), operands))
        return boundaries[-1].pack(results)

    prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
    packed = jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])()
    return boundaries[-1].unpack(packed)


def cond(run: Run, eqn: Any, operands: Values) -> Values:
    index, *operands = operands
    branches = [functools.partial(run, jaxpr, operands) for jaxpr in eqn.params["branches"]]
    types = types_of(eqn.outvars)
    forms = join([_forms_from(branch, operands) for branch in branches], types)
    boundary = Boundary(types, forms, operands)
    packing = [lambda branch=branch: boundary.pack(branch()) for branch in branches]
    return boundary.unpack(lax.switch(index, packing))


def _room(held: int, growths: list[int], cells: int, steps: int | None, inputs: int) -> int:
    """The capacity of a carry that outgrew `held`; `growths` says by how much, trial by trial.

    Where no affordable capacity is safe, the carry keeps its own, which is checked as it runs.
    """
    if len(growths) == 1 or held + growths[-1] >= cells:
        return max(held, min(held + growths[-1], cells))
    bound = cells
    if steps is not None and growths[-1] <= growths[-2]:
        bound = min(cells, held + growths[-1] * steps) if len(growths) == 2 else held
    return bound if affordable(bound, inputs) else held


def _carry_boundary(
    step: Callable[..., Values], init: Values, types: Values, outer: Values, steps: int | None
) -> Boundary:
    """Forms that hold the carry before and after any step."""
    boundary = Boundary(types, describe(init, outer), outer)
    inputs = sum(x.nse * math.prod(x._batch_shape) for x in outer if entries.is_sparse(x))
    growths: list[list[int]] = [[] for _ in init]
    while any(form != DENSE for form in boundary.forms):
        carry = jax.eval_shape(functools.partial(boundary.pack, init))
        found = _forms_from(lambda packed, b=boundary: step(b.unpack(packed)), outer, carry)
        forms = join([boundary.forms, found], types)
        for i, (old, new) in enumerate(zip(boundary.forms, forms, strict=True)):
            same_split = isinstance(old, Form) and new != DENSE and old.extents == new.extents
            if same_split and new.nse > old.nse:
                growths[i].append(new.nse - old.nse)
                nse = _room(old.nse, growths[i], math.prod(new.extents), steps, inputs)
                forms[i] = new._replace(nse=nse)
        if forms == boundary.forms:
            break
        boundary = boundary._replace(forms=forms)
    return boundary


def while_loop(run: Run, eqn: Any, operands: Values) -> Values:
    first, second = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    for_test, for_body = operands[:first], operands[first : first + second]
    init = operands[first + second :]
    step = lambda carry: run(eqn.params["body_jaxpr"], [*for_body, *carry])
    boundary = _carry_boundary(step, init, types_of(eqn.outvars), operands, None)

    def test(packed: Values) -> Any:
        (go_on,) = run(eqn.params["cond_jaxpr"], [*for_test, *boundary.unpack(packed)])
        return deferred.build_dense(go_on)

    body = lambda packed: boundary.pack(step(boundary.unpack(packed)))
    return boundary.unpack(lax.while_loop(test, body, boundary.pack(init)))


def _batched_by_step(a: SparseArray) -> SparseArray:
    """`a` with a leading batch axis, unless giving each step the same capacity is too wasteful."""
    if a.n_batch or a.n_sparse < 2:
        return a
    length, widest = a.shape[0], min(a.nse, math.prod(a._sparse_shape[1:]))
    if _jax.is_concrete(a.indices):
        rows = np.asarray(entries.to_bcoo(a).indices)[:, 0]
        widest = int(np.bincount(rows[(rows >= 0) & (rows < length)]).max(initial=0))
    return update_layout(a, 1, None, None) if affordable(length * widest, a.nse) else a


class _Scanned:
    """The arrays whose slices a scan reads, one in each step."""

    def __init__(self, xs: Values, length: int) -> None:
        xs = [deferred.build_dense(x) if len(x.shape) == 1 else deferred.build(x) for x in xs]
        self._owners = [first_with_pattern(x, xs) if entries.is_sparse(x) else None for x in xs]
        self.arrays = [_batched_by_step(x) if entries.is_sparse(x) else x for x in xs]
        self.leaves = [self._leaves(x, length) for x in self.arrays]

    @staticmethod
    def _leaves(x: Any, length: int) -> Any:
        if not entries.is_sparse(x):
            return x
        if not x.n_batch:
            return jnp.arange(length)
        return x._buffers if x.indices.shape[0] == length else Buffers(x.data, None, fill=x._fill)

    def slices(self, leaves: Values) -> list[Any]:
        """The slices of one step, from its slice of `self.leaves`."""
        slices: list[Any] = []
        for x, own, owner in zip(self.arrays, leaves, self._owners, strict=True):
            if owner is not None and not x.n_batch:
                own = getitem(x, own, mode="promise_in_bounds")
            elif owner is not None:
                shared = x._buffers.map_structure(lambda z: z[0]) if own.indices is None else own
                own = x._wrap(shared._replace(data=own.data, fill=own.fill), x._sparse_shape)
            if owner is not None and owner < len(slices):
                own = slices[owner]._replace(data=own.data, fill=own._fill)
            slices.append(own)
        return slices

    def any_slices(self) -> list[Any]:
        """Slices of the right form, for a trial."""
        return self.slices(
            jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), self.leaves)
        )


def scan(run: Run, eqn: Any, operands: Values) -> Values:
    n_constants, n_carry = _jax.scan_operand_counts(eqn)
    constants, init = operands[:n_constants], operands[n_constants : n_constants + n_carry]
    length, types = eqn.params["length"], types_of(eqn.outvars)
    xs = _Scanned(operands[n_constants + n_carry :], length)
    step = lambda carry, slices: run(eqn.params["jaxpr"], [*constants, *carry, *slices])
    trial = lambda carry: step(carry, xs.any_slices())[:n_carry]
    carried = _carry_boundary(trial, init, types[:n_carry], operands, length)
    stacked = []

    def body(packed: list[Any], leaves: Values) -> tuple[list[Any], Values]:
        slices = xs.slices(leaves)
        results = step(carried.unpack(packed), slices)
        # A result on the pattern of a slice gets that of the whole array, if that is batched.
        batched = [
            x if getattr(whole, "n_batch", 0) else None
            for x, whole in zip(slices, xs.arrays, strict=True)
        ]
        ys = results[n_carry:]
        stacked.append(Boundary(types[n_carry:], describe(ys, batched), xs.arrays))
        return carried.pack(results[:n_carry]), stacked[-1].pack(ys)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(body, carried.pack(init), xs.leaves, **options)
    return [*carried.unpack(carry), *stacked[-1].unpack(ys)]
