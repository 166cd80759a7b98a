"""Products along the dense axes of a sparse array, which keep its sites."""

from typing import Any

import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._kernels.entrywise.channels import SLOT, contract_channels
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._ops.products.labels import Labels
from ndsparse._run import staged


def mixes_only_channels(a: SparseArray, x: Any, labels: tuple[Labels, Labels, Labels]) -> bool:
    """Whether a dense axis of `a` is summed against `x`, which is the same at every site."""
    own, theirs, out = labels
    batch, sparse, dense = by_kind(a, own)
    varying = {label for label, size in zip(theirs, x.shape, strict=True) if size != 1}
    keeps_sites = out[: len(batch) + len(sparse)] == (*batch, *sparse) and {*dense} <= {
        *theirs,
        *out,
    }
    return keeps_sites and varying.isdisjoint(sparse) and bool({*dense} & {*theirs} - {*out})


@staged
def _mix(a: SparseArray, x: Any, *, labels: tuple[Labels, Labels, Labels]) -> Any:
    (batch, sparse, dense), theirs, out = by_kind(a, labels[0]), *labels[1:]
    channels = out[len(batch) + len(sparse) :]
    dtype = jnp.result_type(a.dtype, x)
    x = jnp.asarray(x).astype(kernel_dtype(dtype))
    order = [label for label in (*batch, *dict.fromkeys((*dense, *channels))) if label in theirs]
    x = x.sum([axis for axis, label in enumerate(theirs) if label not in order], x.dtype)
    x = x.transpose([[label for label in theirs if label in order].index(label) for label in order])
    x = jnp.expand_dims(x, [axis for axis, label in enumerate(batch) if label not in theirs])
    numbers = {label: SLOT + 1 + i for i, label in enumerate(dict.fromkeys((*dense, *channels)))}
    of_a, of_x, of_result = (
        tuple(numbers[i] for i in own if i in numbers) for own in (dense, order, channels)
    )
    numbered = (SLOT, *of_a), of_x, (SLOT, *of_result)
    return contract_channels(entries.searched_mask(a), a.data.astype(x.dtype), x, numbered).astype(
        dtype
    )


def mix_channels(a: SparseArray, x: Any, labels: tuple[Labels, Labels, Labels]) -> SparseArray:
    """The product, on the index buffers of `a`."""
    multiply = lambda a, x: a._replace(data=_mix(a, x, labels=labels))
    result = product_unless_wrapped(multiply, without_fill(a, "a product"), x)
    return result if a._shares_pattern else result.unshare()
