"""What the package leaves in the process, and what it must not read from it."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import ndsparse as nd
from ndsparse._kernels.entrywise.primitives import PER_ENTRY, entry_product
from ndsparse._kernels.solvers import callback


@pytest.mark.parametrize(("room", "kept"), [(0.5, 0), (2.5, 2), (9, 4)])
def test_factors_kept_for_derivatives_are_bounded_by_bytes(monkeypatch, room, kept):
    cache = callback._for_derivatives
    csr = lambda scale: [scale * np.ones(50), np.arange(50, dtype="i"), np.arange(51, dtype="i")]
    solve = lambda scale, role: callback._solve_each(csr(scale), np.ones((1, 50, 1)), False, role)
    solve(9, "primal")
    monkeypatch.setattr(callback, "_MOST_BYTES", room * next(reversed(cache.values())).nbytes)
    while cache:
        cache.popitem()[1].close()
    for scale in range(1, 6):
        solve(scale, "primal")
    assert len(cache) == kept
    for scale in range(1, 6):
        np.testing.assert_allclose(solve(scale, "derivative")[0], 1 / scale)
    assert not cache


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
