"""GPU products of so many tiles that a kernel of its own searches for them."""

import jax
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
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import launch, primitives

pytestmark = needs_gpu
SHAPE = 250_007, 260_003


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def pattern(kind, rng):
    n_rows, n_columns = SHAPE
    rows, columns = rng.integers(SHAPE, size=(6 * n_rows, 2)).T
    if kind == "banded":
        columns = rows + columns % 5
    if kind == "hot columns":
        columns = np.where(columns % 3, columns, columns % 100)
    if kind == "long row":
        rows[:5000] = n_rows - 30
    assert launch.for_product(len(rows) + n_rows, 1, 32, np.dtype("float32")).search_ahead
    return Structure.from_cells([rows * n_columns + columns], SHAPE, padding=1000)


def multiply(data, x, buffers):
    return np.asarray(primitives.spmm(data, x, Matrix(*buffers), SHAPE))


@pytest.mark.parametrize("kind", ["scattered", "banded", "hot columns", "long row"])
def test_each_kind_of_pattern_with_nan_in_the_padding(kind):
    rng = np.random.default_rng(0)
    structure = pattern(kind, rng)
    data, _, x = make_operands(rng, structure, "float32", 32)
    data[structure.rows == SHAPE[0]] = np.nan
    want = structure.spmm(data, x, False)
    for buffers in every_form(structure):
        assert_same(multiply(data, x, buffers), want)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 64), ("float64", 16), ("complex64", 16)])
def test_every_product_in_deterministic_mode(dtype, width):
    rng = np.random.default_rng(1)
    structure = pattern("scattered", rng)
    with ndsparse.backend(deterministic=True):
        check(structure, [make_operands(rng, structure, dtype, width)], [structure.buffers("csr")])


def test_a_product_repeats_bitwise():
    rng = np.random.default_rng(2)
    structure = pattern("long row", rng)
    data, x = (rng.random(shape, np.float32) for shape in (len(structure.rows), (SHAPE[1], 32)))
    assert len({multiply(data, x, structure.buffers("csr")).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize("form", FORMATS)
def test_corrupt_indices_leave_the_next_product_right(form):
    rng = np.random.default_rng(3)
    structure = pattern("scattered", rng)
    data, _, x = make_operands(rng, structure, "float32", 32)
    indices, indptr = structure.buffers(form)
    jittered = indptr + rng.integers(-9, 9, indptr.shape)
    broken = [(bad, indptr) for bad in corruptions(rng, indices)]
    broken += [(indices, bad) for bad in [*corruptions(rng, indptr), jittered] if form == "csr"]
    for buffers in broken:
        multiply(data, x, [part.astype(np.int32) for part in buffers])
    assert_same(multiply(data, x, (indices, indptr)), structure.spmm(data, x, False))
