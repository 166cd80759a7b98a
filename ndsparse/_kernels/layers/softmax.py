"""Softmax within runs of neighbouring values.

Values are `(*batch, n, width)`, and `ids (*batch, n)` are as for `segment_reduce`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import sum_to_operand
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._kernels.structure.take import take_entries


def _spread(values: jax.Array, ids: jax.Array, segments: int, op: str = "sum") -> jax.Array:
    return take_entries(segment_reduce(values, ids, segments, op), ids)


def _totals(values: jax.Array, ids: jax.Array, *, segments: int) -> Sequence[jax.Array]:
    return (_spread(values, ids, segments),)


# Its own transpose, whereas transposing the gather inside it would take a scatter.
_run_totals = DerivedKernel("run_totals", _totals, lambda values, ids, **_: [values])


@_run_totals.define_jvp
def _totals_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return _run_totals(*primals, **params), _run_totals(tangents[0], primals[1], **params)


@_run_totals.define_transpose
def _totals_transpose(cotangent: jax.Array, values: Any, ids: jax.Array, **params: Any) -> Any:
    return sum_to_operand(_run_totals(cotangent, ids, **params)[0], values, params["n_batch"]), None


def run_totals(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """For each value the sum of its run, and zero in the padding."""
    return _run_totals(values, ids, n_batch=ids.ndim - 1, segments=segments)[0]


def _is_entry(ids: jax.Array, segments: int) -> jax.Array:
    return ((ids >= 0) & (ids < segments))[..., None]


def _shifted(values: jax.Array, ids: jax.Array, segments: int) -> tuple[jax.Array, jax.Array]:
    """Values less the maximum of their run, and the sum of the exponentials of those."""
    largest = _spread(lax.stop_gradient(values), ids, segments, "max")
    shifted = values - jnp.maximum(largest, jnp.finfo(values.dtype).min)
    shifted = jnp.where(_is_entry(ids, segments), shifted, -jnp.inf)
    total = run_totals(jnp.exp(shifted), ids, segments)
    # The total is at least 1, unless nothing in the run is above -inf.
    return shifted, jnp.where(total == 0, 1, total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def run_softmax(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """Zero in the padding, and in runs that hold only -inf."""
    shifted, total = _shifted(values, ids, segments)
    return jnp.exp(shifted) / total


@run_softmax.defjvp
def _softmax_jvp(segments: int, primals: Any, tangents: Any) -> Any:
    ids = primals[1]
    weights, is_entry = run_softmax(*primals, segments), _is_entry(ids, segments)
    weighted = weights * jnp.where(is_entry, tangents[0], 0)
    return weights, jnp.where(is_entry, weighted - weights * run_totals(weighted, ids, segments), 0)


def run_log_softmax(values: jax.Array, ids: jax.Array, segments: int) -> jax.Array:
    """Zero in the padding."""
    shifted, total = _shifted(values, ids, segments)
    return jnp.where(_is_entry(ids, segments), shifted - jnp.log(total), 0)
