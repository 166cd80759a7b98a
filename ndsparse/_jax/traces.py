"""Which trace is current, and stepping outside it."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core as extend_core
from jaxlib import xla_client

from ndsparse._jax.config import call_safely
from ndsparse._jax.versions import rely_on

ConcreteArray: Any = xla_client.ArrayImpl
_NO_MESH = jax.sharding.AbstractMesh((), ())
# XLA copies a buffer that starts elsewhere. For a small one that costs less than avoiding it.
_ALIGNMENT, _FEW_BYTES = 64, 2**15


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def to_host(x: Any) -> np.ndarray:
    """`x` in NumPy. `np.asarray` alone waits for ever on a buffer whose allocation failed."""
    return np.asarray(x.block_until_ready() if isinstance(x, jax.Array) else x)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that `device_put` takes over as it is on a CPU, and does not copy."""
    if (size := math.prod(shape) * dtype.itemsize) < _FEW_BYTES:
        return np.empty(shape, dtype)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def aligned_copy(x: np.ndarray) -> np.ndarray:
    copy = aligned_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


def take_over(x: np.ndarray, like: jax.Array, is_committed: bool) -> jax.Array:
    """`device_put` beside `like`, in a tenth of its time. Nobody may write to `x` afterwards."""
    aval = jax.core.ShapedArray(x.shape, x.dtype)
    return xla_client.batched_device_put(aval, like.sharding, [x], [like.device], is_committed)


def as_jax_array(x: Any) -> jax.Array:
    """`jnp.asarray`, which outside a trace would compile a copy for each shape."""
    if type(x) is np.ndarray and not is_tracing():
        return jax.device_put(x.copy())
    return jax.numpy.asarray(x)


def outside_trace(function: Callable[..., Any], *args: Any, **static: Any) -> Any:
    """Call `function` on concrete `args` inside a trace, so that its results are concrete too."""
    mesh = _concrete_context_mesh()
    with extend_core.set_current_trace(_EVAL_TRACE), jax.sharding.use_abstract_mesh(mesh):
        if not _sees_through_jit.get():
            return function(*args, **static)
        with jax.disable_jit(False):
            return function(*args, **static)


Trace: Any = jax.core.Trace
_sees_through_jit = contextvars.ContextVar("sees_through_jit", default=False)


@contextlib.contextmanager
def through_jit() -> Iterator[None]:
    """Hand the current trace the primitives inside jitted functions, with no jaxpr between."""
    token = _sees_through_jit.set(True)
    try:
        with jax.disable_jit():
            yield
    finally:
        _sees_through_jit.reset(token)


def _concrete_context_mesh() -> jax.sharding.AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    return _NO_MESH if mesh.manual_axes else mesh


def trace_state() -> Any:
    """A token that compares equal only within one trace."""
    try:
        return extend_core.get_opaque_trace_state()
    except AssertionError:  # Between two traces, newer versions have none.
        return object()


def in_trace_of(x: jax.core.Tracer) -> Any:
    """For `tree_flatten`, which JAX may call on the results of a trace that it has just left."""
    return extend_core.set_current_trace(x._trace)


with jax.core.eval_context():
    _NO_TRACE, _EVAL_TRACE = trace_state(), extend_core.find_top_trace(())


def is_tracing() -> bool:
    return trace_state() != _NO_TRACE


def runs_at_once() -> bool:
    """Unlike `grad` and `vmap`, `jit` reads its constants before its call returns."""
    if extend_core.find_top_trace(()) is _EVAL_TRACE:
        return True
    _check_finding_jit()
    return not _is_inside_jit()


def _is_inside_jit() -> bool:
    trace = extend_core.find_top_trace(())
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def run_probe(function: Callable[[], Any]) -> None:
    """Call `function` as if at the top level of a program, whatever is being traced."""

    def apart() -> None:
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
            function()

    call_safely(apart)


@functools.cache
def _check_finding_jit() -> None:
    found = []
    mapped = jax.vmap(lambda: found.append(_is_inside_jit()), axis_size=1)
    run_probe(lambda: (mapped(), jax.eval_shape(mapped)))
    rely_on(found == [False, True], "finding jit among the traces that are open")
