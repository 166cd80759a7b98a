"""What the package leaves in the process, and what it must not read from it."""

import warnings

import jax
import numpy as np
import pytest

import ndsparse as nd
from ndsparse._interop.files import tables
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


@pytest.mark.parametrize("is_old_numpy", sorted({tables._CUTS_FRACTIONS, True}))
def test_reading_a_table_leaves_the_warning_filters_alone(monkeypatch, tmp_path, is_old_numpy):
    path, loadtxt, before = tmp_path / "a.mtx", np.loadtxt, list(warnings.filters)

    def checked(*args, **options):
        assert warnings.filters == before
        return loadtxt(*args, **options)

    def load(count, lines):
        header = f"%%MatrixMarket matrix coordinate integer general\n2 2 {count}\n"
        path.write_text(header + lines)
        return nd.load(path).todense().tolist()

    monkeypatch.setattr(np, "loadtxt", checked)
    monkeypatch.setattr(tables, "_CUTS_FRACTIONS", is_old_numpy)
    monkeypatch.setattr(tables, "_parse_plain", lambda *_: None)
    assert load(2, "1 2 3\n2.0 1 4e0\n") == [[0, 3], [4, 0]]
    assert load(0, "") == [[0, 0], [0, 0]]
    for line in ("1.5 2 3\n", "1 2 3.5\n", "1 2 1_0\n"):
        with pytest.raises(ValueError, match="line 3 should hold"):
            load(1, line)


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
