"""Calling the CPU module's handlers on NumPy arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ndsparse._kernels import native

# XLA's numbers for the element types.
_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
_TYPE_NUMBERS = {
    **{np.dtype(name): number for number, name in enumerate(_TYPES, 1)},
    np.dtype("complex64"): 15,
    np.dtype(jax.numpy.bfloat16): 16,
    np.dtype("complex128"): 18,
}
DTYPES = frozenset(_TYPE_NUMBERS)


@functools.cache
def pool_size() -> int:
    """The threads that XLA gives a handler. A sum's rounding can depend on their number."""
    count = lambda: native.call("thread_count", [jax.ShapeDtypeStruct((), np.int32)])[0]
    with jax.core.eval_context(), jax.disable_jit(False), jax.default_device("cpu"):
        return int(jax.jit(count)())


def _describe(x: np.ndarray) -> tuple[int, int, tuple[int, ...]]:
    return x.ctypes.data, _TYPE_NUMBERS[x.dtype], x.shape


def _as_array(attribute: Any) -> np.ndarray:
    if isinstance(attribute, str):
        return np.frombuffer(attribute.encode(), np.uint8)
    # JAX wraps an array to make it hashable.
    return np.asarray(getattr(attribute, "val", attribute), order="C")


def target_of(params: Any) -> str:
    return params["target_name"].removeprefix("ndsparse_")


def call_handler(
    operands: Sequence[np.ndarray], params: Any, threads: int, flush_subnormals: bool
) -> list[np.ndarray]:
    """Evaluate JAX's `ffi_call` primitive, for one of our targets."""
    operands = [np.require(x, requirements=["C", "A"]) for x in operands]
    results = [np.empty(aval.shape, aval.dtype) for aval in params["result_avals"]]
    for operand, result in params["input_output_aliases"]:
        results[result] = operands[operand] = operands[operand].copy()
    values = [(name, isinstance(x, str), _as_array(x)) for name, x in params["attributes"]]
    native.modules["cpu"].extension.call_directly(
        target_of(params),
        list(map(_describe, operands)),
        list(map(_describe, results)),
        [(name, is_text, _describe(x)) for name, is_text, x in values],
        threads,
        flush_subnormals,
    )
    return results
