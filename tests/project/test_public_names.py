"""The API reference lists the public names, and NumPy reaches only those meant for it."""

import re
from pathlib import Path

import numpy as np

import ndsparse as nd
from ndsparse._protocols.numpy_functions import _counterpart

REFERENCE = [Path(__file__).parents[2] / "docs" / page for page in ("api.md", "synonyms.md")]

# A new export that NumPy also has becomes an overload. List it here if it means the same,
# and otherwise in `_UNRELATED` of `_protocols/numpy_functions.py`.
OVERLOADED = """
    absolute add all allclose amax amin angle any arccos arccosh arcsin arcsinh arctan arctan2
    arctanh argmax argmin argwhere around array_equal astype bitwise_and bitwise_count bitwise_or
    bitwise_xor broadcast_arrays broadcast_to can_cast cbrt ceil clip concatenate conjugate copysign
    cos cosh count_nonzero cumsum cumulative_sum deg2rad degrees diagonal diff divide divmod dot
    einsum empty_like equal exp exp2 expand_dims expm1 fabs flip float_power floor floor_divide fmax
    fmin fmod frexp full_like gcd greater greater_equal heaviside hypot i0 imag interp invert
    isclose iscomplex isfinite isinf isnan isneginf isposinf isreal kron lcm ldexp left_shift less
    less_equal log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or
    logical_xor matmul matrix_transpose max maximum mean min minimum modf moveaxis multiply
    nan_to_num nanargmax nanargmin nancumsum nanmax nanmean nanmin nanprod nanstd nansum nanvar
    negative nextafter nonzero not_equal ones_like outer pad positive power prod rad2deg radians
    ravel real reciprocal remainder repeat reshape result_type right_shift rint roll round sign
    signbit sin sinc sinh sort spacing split sqrt square squeeze stack std subtract sum swapaxes
    take tan tanh tensordot tile trace transpose tril triu trunc unique_counts unique_values unstack
    var vecdot where zeros_like linalg.norm linalg.solve linalg.vector_norm
    argsort atleast_1d atleast_2d average block cumprod cumulative_prod delete diag flatnonzero
    hstack inner isin median meshgrid searchsorted take_along_axis unique unique_all unique_inverse
    vdot vstack linalg.cross linalg.diagonal linalg.matmul linalg.matrix_norm linalg.matrix_power
    linalg.outer linalg.matrix_transpose linalg.tensordot linalg.trace linalg.vecdot
    bincount corrcoef cov histogram nanmedian nanpercentile nanquantile percentile quantile
"""


def test_the_reference_lists_each_public_name_once():
    text = "".join(page.read_text(encoding="utf-8") for page in REFERENCE)
    listed = re.findall(r"\bndsparse\.(\w+)", text)
    assert sorted(listed) == sorted(nd.__all__)


def overloads_in(module):
    """Among the functions that hand a foreign array over to its class."""
    dispatching = (np.ufunc, type(np.sum))
    functions = [getattr(module, name) for name in module.__all__]
    return {f.__name__ for f in functions if isinstance(f, dispatching) and _counterpart(f)}


def test_numpy_overloads_are_the_intended_ones():
    found = overloads_in(np) | {f"linalg.{name}" for name in overloads_in(np.linalg)}
    since_numpy_2_6 = {"top_k"} & set(np.__all__)
    assert found == set(OVERLOADED.split()) | since_numpy_2_6
