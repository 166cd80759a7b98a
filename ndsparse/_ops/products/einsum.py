"""Tensor contractions in NumPy's notations."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from opt_einsum.parser import parse_einsum_input

from ndsparse._core.capacity import affordable
from ndsparse._core.operation import operation
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.converted import with_dense_derivative
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import array_operand, factor_operand
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.products.channels import mix_channels, mixes_only_channels
from ndsparse._ops.products.labels import label_sizes
from ndsparse._ops.products.matmul import contract_pair, dot_general_labels, sampled_matmul
from ndsparse._ops.products.over_entries import Spelling, contract_over_entries, fits_one_pass
from ndsparse._ops.shape.diagonal import diagonal
from ndsparse._ops.shape.reshape import expand_dims, with_rank
from ndsparse._ops.shape.transpose import moveaxis
from ndsparse._run import staged

# An array, and a label for each of its axes.
Term = tuple[Any, tuple[Any, ...]]


def _arranged(term: Term, labels: Sequence[Any]) -> Any:
    """The array with its axes in the order of `labels`, and size 1 for those that it lacks."""
    x, own = term
    order = tuple(own.index(label) for label in labels if label in own)
    missing = tuple(axis for axis, label in enumerate(labels) if label not in own)
    if is_sparse(x):
        return expand_dims(x.transpose(order), missing) if missing else x.transpose(order)
    return x if own == tuple(labels) else _arrange_dense(x, order=order, missing=missing)


_arrange_dense = staged(lambda x, *, order, missing: jnp.expand_dims(x.transpose(order), missing))


def _summed(term: Term, needed: set[Any]) -> Term:
    x, own = term
    axes = tuple(axis for axis, label in enumerate(own) if label not in needed)
    return (x.sum(axes, x.dtype) if axes else x), tuple(label for label in own if label in needed)


def _simplified(term: Term, sizes: dict[Any, int]) -> Term:
    """Without axes that broadcast, and with the diagonal of repeated labels."""
    x, own = term
    if unit := tuple(axis for axis, label in enumerate(own) if x.shape[axis] != sizes[label]):
        x, own = x.squeeze(unit), tuple(label for axis, label in enumerate(own) if axis not in unit)
    for label in own:
        while own.count(label) > 1:
            axes = [axis for axis, other in enumerate(own) if other == label][:2]
            x = (diagonal if is_sparse(x) else jnp.diagonal)(x, 0, *axes)
            own = (*(other for axis, other in enumerate(own) if axis not in axes), label)
    return x, own


def _times(term: Term, factor: Term) -> Term:
    labels = (*term[1], *(label for label in factor[1] if label not in term[1]))
    return ufuncs.multiply(_arranged(term, labels), _arranged(factor, labels)), labels


def _labels_in(terms: Sequence[Term], out: Sequence[Any]) -> set[Any]:
    return {*out, *(label for _, own in terms for label in own)}


def _merged(terms: Sequence[Term], labels: tuple[Any, ...]) -> Any:
    if len(terms) == 1 and {*terms[0][1]} == {*labels}:
        return _arranged(terms[0], labels)
    arrays, inputs = zip(*terms, strict=True)
    return _dense_einsum(arrays, inputs=inputs, labels=labels)


@staged
def _dense_einsum(arrays: Sequence[Any], *, inputs: Any, labels: tuple[Any, ...]) -> jax.Array:
    terms = list(zip(arrays, inputs, strict=True))
    numbers = {label: number for number, label in enumerate(_labels_in(terms, labels))}
    operands = [x for array, own in terms for x in (array, [numbers[label] for label in own])]
    return jnp.einsum(*operands, [numbers[label] for label in labels], precision="highest")


def _is_sampled_product(term: Term, dense: list[Term], out: tuple[Any, ...]) -> bool:
    """Whether this is `ij,ik,jk`, after any stacking axes, with `k` summed."""
    own = term[1]
    summed = _labels_in(dense, ()) - {*own}
    if len(dense) != 2 or len(own) < 2 or len(summed) != 1 or summed & {*out}:
        return False
    parts = {frozenset(labels) - {*own[:-2]} for _, labels in dense}
    return parts == {frozenset({label, *summed}) for label in own[-2:]}


def _sampled(term: Term, dense: list[Term]) -> Term:
    a, (*stacking, row, column) = term
    (summed,) = _labels_in(dense, ()) - {*term[1]}
    x, y = dense if row in dense[0][1] else dense[::-1]
    factors = _arranged(x, (*stacking, row, summed)), _arranged(y, (*stacking, summed, column))
    return ufuncs.multiply(a, sampled_matmul(*factors, pattern=a)), term[1]


def _one_for_each_index(term: Term, dense: list[Term], out: tuple[Any, ...], sizes: Any) -> Any:
    """Merge the dense terms that the same sparse axes index. None if that takes too much room."""
    a, own = term
    sparse = by_kind(a, own)[1]
    groups: dict[frozenset[Any], list[Term]] = {}
    for factor in dense:
        groups.setdefault(frozenset(factor[1]) & frozenset(sparse), []).append(factor)
    unindexed = groups.pop(frozenset(), [])
    if len(groups) < 2:
        return None
    for factor in unindexed:
        max(groups.values(), key=lambda g: len(_labels_in(g, ()) & {*factor[1]})).append(factor)
    merged, inputs = [], a.data.size + sum(x.size for x, _ in dense)
    for group in groups.values():
        others = [factor for other in groups.values() if other is not group for factor in other]
        needed = _labels_in(group, ()) & _labels_in([term, *others], out)
        labels = tuple(label for label in sizes if label in needed)
        if not affordable(math.prod(sizes[label] for label in labels), inputs):
            return None
        is_ready = len(group) == 1 and {*group[0][1]} == needed
        merged.append(group[0] if is_ready else (_merged(group, labels), labels))
    return merged


def _in_one_pass(
    term: Term, dense: list[Term], out: tuple[Any, ...], sizes: Any, stay_sparse: bool
) -> Any:
    """The result by a product over entries, or None where another way suits better."""
    a, own = term[0]._base, term[0]._base_labels(term[1])
    if stay_sparse and _labels_in(dense, own) <= {*out}:
        return None
    a = make_sparse(a, [axis for axis in range(a.n_batch) if own[axis] not in out])
    if (merged := _one_for_each_index((a, own), dense, out, sizes)) is None:
        return None
    factors, labels = zip(*merged, strict=True)
    spelling = Spelling(own, labels, out)
    if not fits_one_pass(a, factors, spelling, keeps_entries=stay_sparse):
        return None
    options: Any = {"spelling": spelling, "keeps_entries": stay_sparse}
    multiply = lambda a, *factors: contract_over_entries(a, factors, dtype=a.dtype, **options)
    result = product_unless_wrapped(multiply, a, *factors)
    if not stay_sparse:
        return result
    term = a._replace(data=result), own[: a.ndim - a.n_dense]
    return _arranged(_summed(term, set(out)), out)


def _with_mixed_channels(term: Term, dense: list[Term], out: tuple[Any, ...]) -> Any:
    """The term after its product with a factor along its dense axes, and the others; or None."""
    a, own = term
    sites = own[: a.ndim - a.n_dense]
    for number, (x, theirs) in enumerate(dense):
        others = dense[:number] + dense[number + 1 :]
        needed = dict.fromkeys((*out, *(label for _, labels in others for label in labels)))
        kept = (*sites, *(i for i in needed if i in (*own, *theirs) and i not in sites))
        if mixes_only_channels(a, x, (own, theirs, kept)):
            return (mix_channels(a, x, (own, theirs, kept)), kept), others
    return None


def _as_one_factor(term: Term, dense: list[Term], out: tuple[Any, ...], sizes: Any) -> list[Term]:
    """The dense terms merged, unless that takes too much room."""
    wanted = tuple(x for x in sizes if x in _labels_in(dense, ()) and x in (*term[1], *out))
    inputs = term[0].data.size + sum(x.size for x, _ in dense)
    fits = len(dense) == 1 or affordable(math.prod(sizes[x] for x in wanted), inputs)
    return [(_merged(dense, wanted), wanted)] if dense and fits else dense


def _with_dense(
    term: Term, dense: list[Term], out: tuple[Any, ...], sizes: Any, stay_sparse: bool
) -> Any:
    """One sparse term with any number of dense ones."""
    if is_sparse(term[0]) and len(dense) > 1 and not _is_sampled_product(term, dense, out):
        result = _in_one_pass(term, dense, out, sizes, stay_sparse)
        if result is not None:
            return result
    while dense:
        term = _summed(term, _labels_in(dense, out))
        a, own = term
        if not is_sparse(a):
            return _merged([term, *dense], out)
        if _is_sampled_product(term, dense, out):
            return _arranged(_summed(_sampled(term, dense), set(out)), out)
        if not stay_sparse and len(one := _as_one_factor(term, dense, out, sizes)) == 1:
            return contract_pair(a, one[0][0], (own, one[0][1], out))
        if mixed := _with_mixed_channels(term, dense, out):
            term, dense = mixed
            continue
        growth = lambda factor, own=own: math.prod(sizes[x] for x in factor[1] if x not in own)
        dense = sorted(dense, key=growth)
        term = _times(term, dense.pop(0))
    return _arranged(_summed(term, set(out)), out)


def _in_turn(sparse: list[Term], dense: Term, out: tuple[Any, ...], sizes: Any) -> Any:
    """Sparse terms that each map other axes of one dense term, as separable weights do; or None.

    Their product with each other would hold every pair of their entries.
    """
    labels = [label for _, own in sparse for label in own]
    summed = {*dense[1]} - {*out}
    if len(labels) > len({*labels}) or any(summed.isdisjoint(own) for _, own in sparse):
        return None
    cells = lambda own: math.prod(sizes[label] for label in own)
    growth = lambda term: cells({*term[1]} - {*dense[1]}) / max(cells({*term[1]} & summed), 1)
    sparse, steps, held = sorted(sparse, key=growth), [], dense[1]
    for number, (_, own) in enumerate(sparse[:-1], 1):
        needed = _labels_in(sparse[number:], out)
        held = tuple(label for label in dict.fromkeys(held + own) if label in needed)
        steps.append(held)
    if not affordable(max(map(cells, steps)), dense[0].size + cells(out)):
        return None
    for term, kept in zip(sparse, [*steps, out], strict=True):
        dense = todense(_with_dense(term, [dense], kept, sizes, stay_sparse=False)), kept
    return dense[0]


def _contract(
    terms: Sequence[Term], out: tuple[Any, ...], sparse_output: bool | None, nse: int | None
) -> Any:
    sizes = label_sizes(terms)
    dtype = jnp.result_type(*(x.dtype if is_sparse(x) else x for x, _ in terms))
    terms = [_simplified((ufuncs.astype(x, dtype), own), sizes) for x, own in terms]
    sparse, dense = ([t for t in terms if is_sparse(t[0]) is kind] for kind in (True, False))
    if not sparse:
        arrays, labels = zip(*dense, strict=True)
        multiply = lambda *arrays: _merged([*zip(arrays, labels, strict=True)], out)
        return product_unless_wrapped(multiply, *arrays)
    are_maps = len(sparse) > 1 and len(dense) == 1 and not sparse_output and nse is None
    if are_maps and (result := _in_turn(sparse, dense[0], out, sizes)) is not None:
        return result
    term = sparse.pop(0)
    while sparse:
        other = sparse.pop(0)
        needed = _labels_in([*sparse, *dense], out)
        (a, left), (b, right) = (
            _summed(term, needed | {*other[1]}),
            _summed(other, needed | {*term[1]}),
        )
        kept = tuple(
            x for x in (dict.fromkeys(left + right) if sparse or dense else out) if x in needed
        )
        if not (left and right):
            term = _times((a, left), (b, right))
        else:
            labels = left, right, kept
            term = contract_pair(a, b, labels, nse=nse, dense_output=sparse_output is False), kept
    stay_sparse = (not dense or {*term[1]} <= {*out}) if sparse_output is None else sparse_output
    if is_sparse(term[0]) and term[0]._base._fill is not None and not stay_sparse:
        dense = _as_one_factor(term, dense, out, sizes)
    if is_sparse(term[0]) and (len(dense) > 1 or (dense and stay_sparse)):
        term = without_fill(term[0], "a product"), term[1]
    result = _with_dense(term, dense, out, sizes, stay_sparse)
    return result if stay_sparse and out else todense(result)


@operation
@with_dense_derivative
def einsum(
    *operands: Any,
    dtype: Any = None,
    optimize: Any = True,
    order: str = "K",
    sparse_output: bool | None = None,
    nse: int | None = None,
) -> Any:
    """`numpy.einsum` with sparse operands, over any of their axes.

    Args:
        operands: the subscripts and the arrays, in either of NumPy's forms.
        dtype: cast the operands to this first.
        optimize: unused: the order of the products is always chosen.
        order: unused, as sparse arrays have no strides.
        sparse_output: by default the result is dense if an axis of a sparse operand is summed
            against dense ones, and sparse otherwise.
        nse: the capacity of a product of sparse operands.

    >>> import ndsparse
    >>> einsum("ij,i,j->", ndsparse.eye(3), jnp.ones(3), jnp.arange(3.0)).item()
    3.0
    """
    if not operands:
        raise ValueError("einsum needs subscripts and at least one array")
    first, step = (1, 1) if isinstance(operands[0], str) else (0, 2)
    listed = list(operands)
    last = len(listed) - (len(listed) % 2 if step == 2 else 0)
    cast = lambda x: x if dtype is None else x.astype(dtype)
    listed[first:last:step] = [cast(factor_operand(x)) for x in listed[first:last:step]]
    inputs, out, arrays = parse_einsum_input(listed)
    terms = [(x, tuple(own)) for x, own in zip(arrays, inputs.split(","), strict=True)]
    if wrong := [(x.shape, "".join(own)) for x, own in terms if x.ndim != len(own)]:
        raise ValueError("an array of shape {} does not fit the subscripts {!r}".format(*wrong[0]))
    return _contract(terms, tuple(out), sparse_output, nse)


@operation
@with_dense_derivative
def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    sparse_output: bool | None = None,
    nse: int | None = None,
    return_type: Any = None,
) -> Any:
    """Sum over pairs of axes, as `numpy.tensordot`. The options are those of `einsum`.

    `return_type` is pydata's way to say `sparse_output`: an array class, dense or sparse.
    """
    if return_type is not None:
        is_dense = return_type in (np.ndarray, jax.Array)
        result = tensordot(a, b, axes, sparse_output=not is_dense, nse=nse)
        return result.asformat(return_type) if is_sparse(result) else result
    a, b = factor_operand(a), factor_operand(b)
    paired = (
        [np.atleast_1d(x).tolist() for x in axes]
        if np.iterable(axes)
        else [range(-axes, 0), range(axes)]
    )
    left, right, out = dot_general_labels(a.shape, b.shape, (paired, ((), ())))
    return _contract([(a, left), (b, right)], out, sparse_output, nse)


@operation
def dot(a: Any, b: Any, *, sparse_output: bool | None = None, nse: int | None = None) -> Any:
    """`numpy.dot`. The options are those of `einsum`."""
    a, b = array_operand(a), array_operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return ufuncs.multiply(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)), sparse_output=sparse_output, nse=nse)


@operation
@with_dense_derivative
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The sum of `conj(x1) * x2` along an axis. The result is sparse."""
    x1, x2 = array_operand(x1), array_operand(x2)
    x1, x2 = ((moveaxis if is_sparse(x) else jnp.moveaxis)(x, axis, -1) for x in (x1, x2))
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vectors of sizes {x1.shape[-1]} and {x2.shape[-1]} have no dot product")
    terms = ufuncs.multiply(ufuncs.conj(x1), x2)
    return terms.sum(-1, terms.dtype)


@operation
def outer(a: Any, b: Any, *, nse: int | None = None) -> Any:
    """Every cell of `a` times every cell of `b`, as a sparse matrix."""
    a, b = array_operand(a), array_operand(b)
    return ufuncs.multiply(a.reshape(a.size, 1), b.reshape(1, b.size), nse=nse)


@operation
def kron(a: Any, b: Any, *, nse: int | None = None) -> Any:
    """The Kronecker product, which is sparse.

    >>> import ndsparse
    >>> kron(ndsparse.eye(2), jnp.ones((1, 2))).todense().tolist()
    [[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 1.0]]
    """
    a, b = array_operand(a), array_operand(b)
    a, b = (with_rank(x, max(a.ndim, b.ndim)) for x in (a, b))
    coarse = a.reshape(tuple(size for n in a.shape for size in (n, 1)))
    fine = b.reshape(tuple(size for n in b.shape for size in (1, n)))
    shape = tuple(m * n for m, n in zip(a.shape, b.shape, strict=True))
    result = ufuncs.multiply(coarse, fine, nse=nse).reshape(shape)
    return entries.like(a if is_sparse(a) else b, result) if is_sparse(result) else result
