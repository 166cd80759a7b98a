"""What the package leaves in the process, and what it must not read from it."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import ndsparse as nd
from ndsparse._kernels.entrywise.primitives import PER_ENTRY, entry_product


def test_pyarrow_is_imported_only_to_read_a_table():
    program = "import sys, ndsparse; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("platform", "sorts"), [("cpu", False), ("tpu", True)])
def test_the_platform_of_the_lowering_decides_on_atomics(platform, sorts):
    indices, x = np.int32([[0, 1], [1, 0], [1, 1]]), np.float32([[1, 2], [3, 4]])
    data = np.float32([[1], [2], [3]])
    product = lambda data, x: entry_product(indices, (2, 2), [data, x], [PER_ENTRY, 0], 1, 2)
    with nd.backend(deterministic=True):
        lowered = jax.jit(product).trace(data, x).lower(lowering_platforms=(platform,))
        assert ("stablehlo.sort" in lowered.as_text()) == sorts
        dense = np.float32([[0, 1], [2, 3]])
        result, back = jax.vjp(lambda x: product(data, x), x)
        np.testing.assert_array_equal(result, dense.T @ x)
        np.testing.assert_array_equal(back(x)[0], dense @ x)
