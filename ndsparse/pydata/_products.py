"""Products, in NumPy's dtypes and with pydata's choice between a sparse and a dense result."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from opt_einsum.parser import parse_einsum_input

import ndsparse
from ndsparse.pydata import _held
from ndsparse.pydata._base import sparse_operand, unwrap, wrap
from ndsparse.pydata._create import asarray, asnumpy
from ndsparse.pydata._gcxs import GCXS
from ndsparse.pydata._held import Held, in_64_bits


def _factors(*operands: Any) -> list[Any]:
    factors = _held.promoted(*map(unwrap, operands))
    is_zero = lambda x: isinstance(x, Held) and x.ndim and _held.fill_of(x) == 0
    return [_held.with_fill(x, 0) if is_zero(x) else x for x in factors]


def _sparse_result(result: Any, *operands: Any) -> Any:
    return wrap(_held.pruned(sparse_operand(result)), *operands)


@in_64_bits
def _product(name: str, a: Any, b: Any, *args: Any, return_type: Any = None) -> Any:
    """Dense if an operand is, unless `return_type` says otherwise."""
    is_sparse = [ndsparse.issparse(a), ndsparse.issparse(b)]
    if not any(is_sparse):
        return getattr(np, name)(a, b, *args)
    multiply: Callable[..., Any] = getattr(ndsparse, name)
    if return_type is np.ndarray or not (return_type or all(is_sparse)):
        result = multiply(*_factors(a, b), *args)
        cells = asnumpy(result) if isinstance(result, Held) else np.array(result)
        is_inner = name != "tensordot" and not cells.ndim
        return asarray(cells) if is_inner else cells
    options = {} if all(is_sparse) else {"sparse_output": True}
    compressed = [x for x in (a, b) if isinstance(x, GCXS)]
    result = _sparse_result(multiply(*_factors(a, b), *args, **options), *compressed)
    return result.asformat(return_type or (GCXS if compressed else "coo"))


def tensordot(a: Any, b: Any, axes: Any = 2, *, return_type: Any = None) -> Any:
    """`numpy.tensordot`. `return_type` is `COO`, `GCXS` or `numpy.ndarray`."""
    return _product("tensordot", a, b, axes, return_type=return_type)


def dot(a: Any, b: Any) -> Any:
    return _product("dot", a, b)


def matmul(a: Any, b: Any) -> Any:
    return _product("matmul", a, b)


def _is_finite(x: Any) -> bool:
    return bool(np.isfinite(_held.values_of(x._base) if isinstance(x, Held) else x).all())


def _einsum_by_broadcasting(terms: list[str], out: str, factors: list[Any]) -> Any:
    """Every term is formed, so that NaN times an absent cell is NaN, as in pydata's `einsum`."""
    labels = list(dict.fromkeys(out + "".join(terms)))
    aligned = []
    for term, x in zip(terms, factors, strict=True):
        own = "".join(label for label in labels if label in term)
        x = einsum(f"{term}->{own}", wrap(x))
        aligned.append(x.reshape([x.shape[own.index(k)] if k in own else 1 for k in labels]))
    products = functools.reduce(np.multiply, aligned)
    return products.sum(axis=tuple(range(len(out), len(labels))), dtype=products.dtype)


@in_64_bits
def einsum(*operands: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """`numpy.einsum`. The result is sparse if an operand is."""
    if not any(map(ndsparse.issparse, operands)):
        return np.einsum(*operands, dtype=dtype, **kwargs)
    inputs, out, arrays = parse_einsum_input(operands)
    factors = [x if dtype is None else _held.cast_to(dtype, x) for x in _factors(*arrays)]
    if len(factors) == 1 or all(map(_is_finite, factors)):
        result = ndsparse.einsum(f"{inputs}->{out}", *factors, sparse_output=True)
    else:
        result = _einsum_by_broadcasting(inputs.split(","), out, factors)
    return _sparse_result(result, *arrays)


@in_64_bits
def kron(a: Any, b: Any) -> Any:
    if not (ndsparse.issparse(a) or ndsparse.issparse(b)):
        raise ValueError("kron takes a sparse array, or its result would be dense: use NumPy's")
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return _sparse_result(ndsparse.kron(*_factors(sparse_operand(a), sparse_operand(b))))


def outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = (asarray(x, format="coo") if ndsparse.issparse(x) else np.asarray(x) for x in (a, b))
    return np.multiply.outer(a.flatten(), b.flatten(), out=out)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    x1, x2 = np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vectors of {x1.shape[-1]} and {x2.shape[-1]} cells have no dot product")
    products = (x1.conj() if x1.dtype.kind == "c" else x1) * x2
    return products.sum(axis=-1, dtype=products.dtype)
