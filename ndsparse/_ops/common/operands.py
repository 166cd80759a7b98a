"""What may stand beside a sparse array in an expression."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.base import JAXSparse
from ndsparse._core.capacity import affordable
from ndsparse._core.operation import Function, operation
from ndsparse._core.validation import as_values, overrides_numpy
from ndsparse._ops.common.convert import from_scipy

_READY = (SparseArray, np.ndarray, jax.Array, np.generic, numbers.Number)
_WIDE_DTYPES = frozenset(map(np.dtype, (np.int64, np.uint64, np.float64, np.complex128)))
_DENSE_HOMES = (jnp, jnp.linalg, jax.nn)

# For the arrays of optional libraries. Each returns NotImplemented for what it does not know.
CONVERTERS: list[Callable[[Any], Any]] = []
# Each tells whether an object is a sparse array of such a library, without reading it.
RECOGNISERS: list[Callable[[Any], bool]] = []


def as_operand(x: Any) -> Any:
    """A sparse array, a dense array or a scalar; NotImplemented if `x` is none of them."""
    if isinstance(x, np.ndarray | np.generic):
        if overrides_numpy(x):
            return NotImplemented
        if x.dtype in _WIDE_DTYPES:
            # JAX would wrap round, or make infinite, the values that do not fit 32 bits.
            as_values(x, may_underflow=True)
    if isinstance(x, _READY):
        return x
    if scipy.sparse.issparse(x):
        return from_scipy(x, "bcsr" if x.format == "csr" and x.ndim == 2 else "bcoo")
    if isinstance(x, JAXSparse) and hasattr(x, "_canonical"):
        # COO, CSR and CSC, which hold a BCOO or BCSR.
        return x._canonical()
    for convert in CONVERTERS:
        if (converted := convert(x)) is not NotImplemented:
            return converted
    return jnp.asarray(x) if isinstance(x, list | tuple) or hasattr(x, "aval") else NotImplemented


def operand(x: Any) -> Any:
    if (result := as_operand(x)) is NotImplemented:
        raise TypeError(f"expected an array or a number, got {type(x).__name__}")
    return result


def with_options_named(
    signature: inspect.Signature, args: Any, options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments for a namesake, whose options may sit elsewhere. Defaults are left out."""
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **options).arguments.items():
        parameter = signature.parameters[name]
        default = parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif parameter.kind is parameter.POSITIONAL_ONLY or default is parameter.empty:
            positional.append(value)
        elif not (value is default or (isinstance(value, str) and value == default)):
            named[name] = value
    return positional, named


def _dense_namesake(name: str) -> Any:
    return next((getattr(home, name) for home in _DENSE_HOMES if hasattr(home, name)), None)


def _with_sparse_first(function: Function) -> Function:
    """Convert a first argument that is another library's sparse array. Leave a dense one to JAX."""
    signature, dense = inspect.signature(function), _dense_namesake(function.__name__)
    first = next(iter(signature.parameters))

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        if not args and first not in options:
            return function(**options)
        given, args = (args[0], args[1:]) if args else (options.pop(first), ())
        if isinstance(a := as_operand(given), SparseArray):
            return function(a, *args, **options)
        has_sparse = any(isinstance(x, SparseArray) for x in (*args, *options.values()))
        if dense is None or a is NotImplemented or has_sparse:
            raise TypeError(
                f"{function.__name__} takes a sparse array, not {type(given).__name__}: convert it "
                "with ndsparse.asarray"
            )
        positional, named = with_options_named(signature, (jnp.asarray(a), *args), options)
        return dense(*positional, **named)

    return cast(Function, checked)


def takes_sparse(function: Function) -> Function:
    """An `operation` whose first argument is a sparse array of any library."""
    return operation(_with_sparse_first(function))


def takes_sparse_unreplayed(function: Function) -> Function:
    return operation(_with_sparse_first(function), replay=False)


def array_operand(x: Any) -> Any:
    """Like `operand`, but a scalar becomes an array without axes."""
    x = operand(x)
    return x if hasattr(x, "shape") else jnp.asarray(x)


def factor_operand(x: Any) -> Any:
    """`array_operand` for a product, in which a non-zero fill value makes every cell count.

    A vector of that kind, or a small constant array as `ones` makes, therefore enters as dense.
    A traced fill value may be zero, so it leaves the operand sparse, and the product checks it.
    """
    x = array_operand(x)
    if not isinstance(x, SparseArray) or (fill := x._base._fill) is None:
        return x
    if not _jax.is_concrete(fill):
        return x
    is_small = affordable(x.size, x.nse) and (x.ndim == 1 or x.nse == 0)
    return x.todense() if is_small and _jax.to_host(fill).any() else x
