"""`ndsparse.conv` with the arguments of `lax.conv_general_dilated`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._ops import entries, ufuncs
from ndsparse._ops.axes import inverse
from ndsparse._ops.concatenate import concatenate, split
from ndsparse._ops.convert import todense
from ndsparse._ops.learning.conv import conv
from ndsparse._ops.transpose import transpose


def bcoo_conv_general_dilated(
    lhs: Any,
    rhs: Any,
    *,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> SparseArray:
    """`lax.conv_general_dilated` with a sparse result. A sparse kernel `rhs` is made dense."""
    numbers = jax.lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, numbers
    # lax checks the arguments, and chooses the dtype.
    dtype = jax.eval_shape(
        lambda x, y: jax.lax.conv_general_dilated(
            x, y, *geometry, feature_group_count, batch_group_count, None, preferred_element_type
        ),
        *(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype)) for x in (lhs, rhs)),
    ).dtype
    channels_last = lambda spec: (spec[0], *spec[2:], spec[1])
    x = lhs if entries.is_sparse(lhs) else entries.whole(jnp.asarray(lhs), 0)
    x = transpose(x, channels_last(numbers.lhs_spec))
    kernel = todense(rhs).transpose(*numbers.rhs_spec[2:], *numbers.rhs_spec[1::-1])
    kernel = kernel.astype(jnp.promote_types(kernel.dtype, dtype))
    groups = feature_group_count * batch_group_count
    inputs = split(x, groups, 0 if batch_group_count > 1 else -1)
    spacing: Any = {"dilation": rhs_dilation or 1, "input_dilation": lhs_dilation or 1}
    outputs = [
        conv(part, weights, window_strides, padding, **spacing)
        for part, weights in zip(inputs, jnp.split(kernel, groups, -1), strict=True)
    ]
    result = ufuncs.astype(concatenate(outputs, -1), dtype)
    return transpose(result, inverse(channels_last(numbers.out_spec)))
