"""Softmax within runs of neighbouring values.

Values are `(*batch, n, width)`, and `ids (*batch, n)` are as for `segment_reduce`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._kernels.structure.take import take_entries


def _totals(values: jax.Array, ids: jax.Array, *, segments: int) -> Sequence[jax.Array]:
    return (take_entries(segment_reduce(values, ids, segments), ids),)


# Its own transpose, whereas transposing the gather inside it would take a scatter.
_run_totals = DerivedKernel("run_totals", _totals, lambda values, ids, **_: [values])
_run_totals.define_multilinear_jvp()
_run_totals.define_transpose(lambda back, _, ids, **params: _run_totals(back, ids, **params))


def run_totals(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """For each value the sum of its run, and zero in the padding."""
    return _run_totals(values, ids, n_batch=ids.ndim - 1, segments=segments)[0]


def _is_entry(ids: jax.Array, segments: int) -> jax.Array:
    return ((ids >= 0) & (ids < segments))[..., None]


def _spread(per_run: jax.Array, ids: jax.Array) -> jax.Array:
    """The padding gets any run's row. On a CPU, a mask here would make `exp` a scalar loop."""
    return jnp.take_along_axis(per_run, ids[..., None], -2, mode="clip")


def _shifted(values: jax.Array, ids: jax.Array, segments: int) -> tuple[jax.Array, jax.Array]:
    """Values less the maximum of their run, and for each run the sum of their exponentials."""
    runs = max(segments, 1)
    largest = jnp.maximum(segment_reduce(values, ids, runs, "max"), jnp.finfo(values.dtype).min)
    shifted = values - _spread(largest, ids)
    total = segment_reduce(jnp.exp(shifted), ids, runs)
    # The total is at least 1, unless nothing in the run is above -inf.
    return shifted, jnp.where(total == 0, 1, total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def run_softmax(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """Zero in the padding, and in runs that hold only -inf."""
    shifted, total = _shifted(values, ids, segments)
    return jnp.where(_is_entry(ids, segments), jnp.exp(shifted) / _spread(total, ids), 0)


@run_softmax.defjvp
def _softmax_jvp(segments: int, primals: Any, tangents: Any) -> Any:
    ids = primals[1]
    weights, is_entry = run_softmax(*primals, segments), _is_entry(ids, segments)
    weighted = weights * jnp.where(is_entry, tangents[0], 0)
    return weights, jnp.where(is_entry, weighted - weights * run_totals(weighted, ids, segments), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def run_log_softmax(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """Zero in the padding."""
    shifted, total = _shifted(values, ids, segments)
    return jnp.where(_is_entry(ids, segments), shifted - _spread(jnp.log(total), ids), 0)


@run_log_softmax.defjvp
def _log_softmax_jvp(segments: int, primals: Any, tangents: Any) -> Any:
    ids = primals[1]
    logs = run_log_softmax(*primals, segments)
    tangent = jnp.where(_is_entry(ids, segments), tangents[0], 0)
    return logs, tangent - run_totals(jnp.exp(logs) * tangent, ids, segments)
