"""Doing the work on concrete indices while tracing, so that the compiled program lacks it.

The compiler cannot fold a custom call, and a traced result would also lose its exact size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ndsparse import _jax
from ndsparse._kernels.structure.fused import keep_indices_apart
from ndsparse._run import route
from ndsparse._run.arrays import holds_indices


class _Stages(NamedTuple):
    """Two programs. The first takes the known inputs, and the second its results and all inputs.

    Each is a function and its jitted form.
    """

    early: tuple[Callable[..., Any], Callable[..., Any]]
    late: tuple[Callable[..., Any], Callable[..., Any]]
    # For each output: whether `early` gives it, and its position among that program's results.
    outputs: list[tuple[bool, int]]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _holds_indices(x: Any) -> bool:
    return getattr(getattr(x, "dtype", None), "kind", "") in ("i", "b")


def _needed_for(outputs: Sequence[Any], equations: Sequence[Any], given: set[Any]) -> list[Any]:
    needed, kept = set(_variables(outputs)) - given, []
    for eqn in reversed(equations):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            kept.append(eqn)
            needed |= set(_variables(eqn.invars)) - given
    return kept[::-1]


def _program(inputs: Sequence[Any], equations: Sequence[Any], outputs: Sequence[Any]) -> Any:
    def run(_: None, *arguments: Any) -> tuple[list[Any], None]:
        values = dict(zip(inputs, arguments, strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for eqn in equations:
            results = _jax.bind_equation(eqn, *map(read, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in outputs], None

    return run, jax.jit(run, static_argnums=0, inline=True)


@functools.lru_cache(maxsize=512)
def _split(jaxpr: Any, is_known: tuple[bool, ...]) -> _Stages | None:
    """None if there is nothing to do early.

    Only kernels and integer outputs run early, with what they need. The rest is cheap, and would
    turn into large constants.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    known_inputs = [var for var, known in zip(inputs, is_known, strict=True) if known]
    known, possible, wanted = set(known_inputs), [], []
    for eqn in jaxpr.eqns:
        if not eqn.effects and known.issuperset(_variables(eqn.invars)):
            known.update(eqn.outvars)
            possible.append(eqn)
            if eqn.primitive.name.startswith("ndsparse_"):
                wanted += [var for var in eqn.outvars if _holds_indices(var.aval)]
    early_outputs = [x for x in _variables(jaxpr.outvars) if x in known and _holds_indices(x.aval)]
    if not wanted and not early_outputs:
        return None
    late_outputs = [x for x in jaxpr.outvars if isinstance(x, Literal) or x not in early_outputs]
    late = _needed_for(late_outputs, jaxpr.eqns, {*wanted, *early_outputs})
    read_late = {var for eqn in late for var in _variables(eqn.invars)}
    handed_over = list(dict.fromkeys([*early_outputs, *(x for x in wanted if x in read_late)]))
    early = _program(known_inputs, _needed_for(handed_over, possible, set()), handed_over)
    outputs = [
        (True, handed_over.index(x)) if x in early_outputs else (False, late_outputs.index(x))
        for x in jaxpr.outvars
    ]
    return _Stages(early, _program([*handed_over, *inputs], late, late_outputs), outputs)


def known_leaves(args: Any) -> list[bool]:
    """Which leaves are concrete indices. Stored values never count, even integer ones."""
    flags: list[bool] = []
    for x in jax.tree.leaves(args, holds_indices):
        if not holds_indices(x):
            flags.append(type(x) in (bool, int) or (_holds_indices(x) and _jax.is_concrete(x)))
            continue
        # An array without values has empty ones.
        for leaf, is_index in zip(jax.tree.leaves(x), x._which_are_indices(), strict=True):
            is_bare = is_index or (isinstance(leaf, np.ndarray) and not leaf.size)
            flags.append(is_bare and _holds_indices(leaf) and _jax.is_concrete(leaf))
    return flags


def split_call(jitted: Any, call: Any, args: Any, operands: Any, is_known: Sequence[bool]) -> Any:
    """`jitted(call, *operands)`, with concrete outputs wherever concrete indices decide them."""
    arrays = filter(holds_indices, jax.tree.leaves(args, holds_indices))
    pairs = (zip(jax.tree.leaves(a), a._which_are_indices(), strict=True) for a in arrays)
    apart = _jax.is_concrete([x for pair in pairs for x, is_index in pair if is_index])
    with keep_indices_apart(apart):
        traced = jitted.trace(call, *operands)
    jaxpr, constants = _jax.open_jaxpr(traced.jaxpr)
    inputs, flags = [*constants, *operands], (*map(_jax.is_concrete, constants), *is_known)
    if (stages := _split(jaxpr, flags)) is None:
        with keep_indices_apart(apart):
            return jitted(call, *operands)
    known = [x for x, flag in zip(inputs, flags, strict=True) if flag]
    (early, _), _ = _jax.outside_trace(route.run, *stages.early, None, known)
    late, _ = stages.late[1](None, *early, *inputs)
    leaves = [early[i] if is_early else late[i] for is_early, i in stages.outputs]
    return traced.out_tree.unflatten(leaves)
