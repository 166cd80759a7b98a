"""The GPU's column sweep, on matrices far smaller than those it is chosen for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import (
    FORMATS,
    Structure,
    assert_same,
    check,
    corruptions,
    every_form,
    make_operands,
    needs_gpu,
)

import ndsparse
from ndsparse._kernels import native
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import cuda, launch

SHAPE = 250_007, 260_003


@pytest.fixture
def always_try(monkeypatch):
    monkeypatch.setattr(launch, "sweeping_pays", lambda *_: True)
    with jax.enable_x64(True):
        yield
    jax.clear_caches()


def pattern(kind, rng):
    n_rows, n_columns = SHAPE
    rows, columns = rng.integers(SHAPE, size=(3 * n_rows, 2)).T
    if kind == "banded":
        columns = rows + columns % 5
    if kind == "hot columns":
        columns = np.where(columns % 3, columns, columns % 100)
    if kind == "long row":
        rows[:5000] = n_rows - 30
    return Structure.from_cells([rows * n_columns + columns], SHAPE, padding=1000)


def multiply(data, x, matrix, monkeypatch):
    """The product, and whether the device chose to sweep."""
    call, results = native.call, []
    with monkeypatch.context() as patch:
        patch.setattr(native, "call", lambda *a, **k: results.extend(call(*a, **k)) or results)
        y = cuda.multiply(
            Spec((SHAPE[0], x.shape[1]), x.dtype),
            None,
            data,
            x,
            cuda.EncodedMatrix.of(Matrix(*map(jnp.asarray, matrix)), SHAPE),
            transpose=False,
            alpha=(1.0, 0.0),
            beta=(0.0, 0.0),
        )
    return y, bool(results[3][-1])


@pytest.mark.parametrize(
    ("n", "degree", "batch", "width", "dtype", "is_tried"),
    [
        (2**20, 16, 1, 64, "float32", True),
        (2**20, 16, 1, 32, "float64", True),
        (2**20, 16, 1, 32, "float32", False),
        (2**20, 16, 1, 33, "float32", False),
        (2**20, 16, 1, 64, "bfloat16", False),
        (2**20, 16, 2, 64, "float32", False),
        (2**20, 7, 1, 64, "float32", False),
        (2**18, 16, 1, 64, "float32", False),
    ],
)
def test_only_large_wide_products_get_a_workspace(n, degree, batch, width, dtype, is_tried):
    sizes = degree * n, (n, n), batch, width, jnp.dtype(dtype)
    assert bool(launch.sweep_workspace(*sizes)) == is_tried


@needs_gpu
@pytest.mark.parametrize("kind", ["scattered", "banded", "hot columns", "long row"])
def test_only_even_scattered_patterns_are_swept(kind, always_try, monkeypatch):
    rng = np.random.default_rng(0)
    structure = pattern(kind, rng)
    data, _, x = make_operands(rng, structure, "float32", 32)
    data[structure.rows == SHAPE[0]] = np.nan
    want = structure.spmm(data, x, False)
    for matrix in every_form(structure):
        y, is_swept = multiply(data, x, matrix, monkeypatch)
        assert is_swept == (kind == "scattered")
        assert_same(y, want)


@needs_gpu
@pytest.mark.parametrize(("dtype", "width"), [("float32", 64), ("float64", 16), ("complex64", 16)])
def test_every_product_through_the_sweep(dtype, width, always_try):
    rng = np.random.default_rng(1)
    structure = pattern("scattered", rng)
    with ndsparse.backend(deterministic=True):
        check(structure, [make_operands(rng, structure, dtype, width)], [structure.buffers("csr")])


@needs_gpu
def test_the_sweep_repeats_bitwise(always_try, monkeypatch):
    rng = np.random.default_rng(2)
    structure = pattern("scattered", rng)
    data, x = (rng.random(shape, np.float32) for shape in (len(structure.rows), (SHAPE[1], 32)))
    runs = [multiply(data, x, structure.buffers("csr"), monkeypatch) for _ in range(4)]
    for y, is_swept in runs:
        assert is_swept
        np.testing.assert_array_equal(y, runs[0][0])


@needs_gpu
@pytest.mark.parametrize("form", FORMATS)
def test_corrupt_indices_leave_the_next_product_right(form, always_try, monkeypatch):
    rng = np.random.default_rng(3)
    structure = pattern("scattered", rng)
    data, _, x = make_operands(rng, structure, "float32", 32)
    indices, indptr = structure.buffers(form)
    jittered = indptr + rng.integers(-9, 9, indptr.shape)
    broken = [(bad, indptr) for bad in corruptions(rng, indices)]
    broken += [(indices, bad) for bad in [*corruptions(rng, indptr), jittered] if form == "csr"]
    # Wrong columns that the search for the strips' first entries never meets, so that the sweep is
    # still chosen in either format.
    strays = indices.copy()
    columns = strays[:, 1] if form == "coo" else strays
    columns[:8] = -1
    broken.append((strays, indptr))
    were_swept = [
        multiply(data, x, [part.astype(np.int32) for part in matrix], monkeypatch)[1]
        for matrix in broken
    ]
    assert any(were_swept)
    y, _ = multiply(data, x, (indices, indptr), monkeypatch)
    assert_same(y, structure.spmm(data, x, False))
