"""Doing the work on concrete indices while tracing, so that the compiled program lacks it.

The compiler cannot fold a custom call, and a traced result would also lose its exact size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ndsparse import _compat
from ndsparse._core.storage import Storage, is_array
from ndsparse._eager.route import jit_when_worthwhile
from ndsparse._kernels.structure.fused import keep_indices_apart


class _Stages(NamedTuple):
    """Two programs. The first takes the known inputs, and the second its results and all inputs."""

    early: Callable[..., list[Any]]
    late: Callable[..., list[Any]]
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
    def run(*arguments: Any) -> list[Any]:
        values = dict(zip(inputs, arguments, strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for eqn in equations:
            results = _compat.bind_equation(eqn, *map(read, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in outputs]

    return jit_when_worthwhile(run)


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


def _known_leaves(args: Any) -> list[bool]:
    """Which leaves are concrete indices. Stored values never count, even integer ones."""
    is_known = lambda x: _holds_indices(x) and _compat.is_concrete(x)

    def flags(x: Any) -> Any:
        if not isinstance(x, Storage):
            return is_known(x) or type(x) in (bool, int)
        return x._buffers.map_values(lambda _: False).map_structure(is_known)

    return jax.tree.leaves([flags(x) for x in jax.tree.leaves(args, is_array)])


def has_concrete_indices(args: Any) -> bool:
    """Whether `call_with_early_index_work` could help. A mesh types even constants by device."""
    leaves = zip(jax.tree.leaves(args), _known_leaves(args), strict=True)
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return not has_mesh and any(is_known and np.ndim(x) for x, is_known in leaves)


def call_with_early_index_work(jitted: Any, args: Any, options: dict[str, Any]) -> Any:
    """`jitted(*args, **options)`, with concrete results wherever concrete indices decide them."""
    arrays = filter(is_array, jax.tree.leaves(args, is_array))
    apart = _compat.is_concrete([a._buffers.indices for a in arrays])
    with keep_indices_apart(apart):
        traced = jitted.trace(*args, **options)
    jaxpr, constants = _compat.open_jaxpr(traced.jaxpr)
    inputs = [*constants, *jax.tree.leaves(args)]
    is_known = (*map(_compat.is_concrete, constants), *_known_leaves(args))
    if (stages := _split(jaxpr, is_known)) is None:
        with keep_indices_apart(apart):
            return jitted(*args, **options)
    known = [x for x, flag in zip(inputs, is_known, strict=True) if flag]
    early = _compat.at_trace_time(stages.early, *known)
    late = stages.late(*early, *inputs)
    leaves = [early[i] if is_early else late[i] for is_early, i in stages.outputs]
    return traced.out_tree.unflatten(leaves)
