"""Dense contractions of the values of each entry, in which padding takes no part.

Two factors and the result have `labels` for the axes after the batch, as in `einsum`. Each label
is in two of them or in all three, and `SLOT` comes first. So the derivative for a factor is the
same contraction, with that factor and the result changing places.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec, shared_axes
from ndsparse._kernels.structure.coordinates import mask_for

SLOT = 0


def _definition(stored: Any, a: Any, b: Any, *, labels: Any, summed: Any = ()) -> Any:
    first = 1 + max(itertools.chain(*labels))
    batch = range(first, first + stored.ndim - 1)
    kept = [label for axis, label in enumerate(batch) if axis not in summed]
    masked = lambda x: jnp.where(mask_for(stored, x.shape), x, jnp.zeros((), x.dtype))

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        operands: Any = a, [*batch, *labels[0]], b, [*batch, *labels[1]], [*kept, *labels[2]]
        return jnp.expand_dims(jnp.einsum(*operands, precision="highest"), summed)

    if SLOT in labels[2]:
        return [masked(product(a, b))]

    # A mask on the cotangent `b` fuses with what computes it, but one on `a` is a copy. Beside
    # zeros, the padding of `a` matters only if it makes the result non-finite.
    b = masked(b)
    safely = lambda: product(masked(a), b)

    def unless_finite() -> jax.Array:
        quick = product(a, b)
        return jax.lax.cond(jnp.isfinite(quick).all(), lambda: quick, safely)

    return [jax.lax.platform_dependent(cpu=unless_finite, default=safely)]


def _result_types(stored: Spec, a: Spec, b: Spec, *, labels: Any) -> list[Spec]:
    sizes = dict(zip((*labels[0], *labels[1]), (*a.shape, *b.shape), strict=True))
    return [Spec(tuple(sizes[label] for label in labels[2]), a.dtype)]


_contract = DerivedKernel("contract_channels", _definition, _result_types)
_contract.define_multilinear_jvp()


@_contract.define_sum
def _summed(
    platform: str | None, stored: Any, a: Any, b: Any, *, labels: Any, **params: Any
) -> Any:
    is_per_slot = SLOT in labels[2]
    return (
        None if is_per_slot else _definition(stored, a, b, labels=labels, summed=params["summed"])
    )


@_contract.define_transpose
def _transpose(cotangent: Any, stored: Any, a: Any, b: Any, *, labels: Any, **params: Any) -> Any:
    wanted = 0 if ad.is_undefined_primal(a) else 1
    params["summed"] = shared_axes((a, b)[wanted], cotangent, params["n_batch"])
    swapped = labels[1 - wanted], labels[2], labels[wanted]
    (back,) = _contract(stored, (b, a)[wanted], cotangent, labels=swapped, **params)
    return None, *[None] * wanted, back


def contract_channels(stored: jax.Array, a: jax.Array, b: jax.Array, labels: Any) -> jax.Array:
    """The factors have one dtype. `stored (*batch, nse)` is false in the padding."""
    return _contract(stored, a, b, n_batch=stored.ndim - 1, labels=labels)[0]
