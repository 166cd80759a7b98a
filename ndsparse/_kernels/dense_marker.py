"""An identity that records a call to `todense` in a jaxpr, where `sparsify` looks for it."""

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ndsparse import _jax

marker = Primitive("ndsparse_todense")
marker.def_impl(lambda x: x)
marker.def_abstract_eval(lambda x: x)
mlir.register_lowering(marker, lambda _, x: [x])
ad.deflinear2(marker, lambda cotangent, _: [cotangent])
batching.primitive_batchers[marker] = lambda args, axes: (marker.bind(*args), axes[0])


def mark_dense(x: jax.Array) -> jax.Array:
    # Also outside sparsify: jit may reuse this trace inside it.
    return x if _jax.is_concrete(x) else marker.bind(x)
