"""The GPU's product through panels in shared memory, also on matrices that it is not chosen for."""

import jax
import numpy as np
import pytest
from product_oracle import Structure, assert_same, check, every_form, make_operands, needs_gpu

import ndsparse
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import choose, primitives


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(choose, "_panels_pay", lambda *_: True)
    jax.clear_caches()
    with jax.enable_x64(True):
        yield
    jax.clear_caches()


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        ("bfloat16", 72),
        ("float16", 8),
        ("float32", 100),
        ("float64", 16),
        ("complex64", 18),
        ("complex128", 9),
    ],
)
def test_every_product_through_panels(dtype, width, always):
    rng = np.random.default_rng(0)
    structure = Structure.random(rng, (1030, 2900), 60_000, batch=(3,))
    operands = make_operands(rng, structure, dtype, width)
    operands[0][structure.rows == 1030] = np.nan
    check(structure, [operands], every_form(structure)[::3])


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_shared_pattern_with_full_rows(dtype, always):
    rng = np.random.default_rng(1)
    full = np.array([[0], [76], [77], [511], [599]]) * 2000 + np.arange(2000)
    cells = np.concatenate([rng.integers(600 * 2000, size=9000), full.ravel()])
    structure = Structure.from_cells([cells], (600, 2000), batch=(1, 1))
    operands = make_operands(rng, structure, dtype, 40, data_batch=(2, 1), dense_batch=(1, 3))
    check(structure, [operands], [structure.buffers("csr")])


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_columns_in_any_order_and_nan_in_an_absent_one(dtype, always):
    rng, shape = np.random.default_rng(2), (100, 3000)
    cells = rng.integers(300_000, size=5000)
    structure = Structure.from_cells([cells[cells % 3000 != 0]], shape)
    data, _, x = make_operands(rng, structure, dtype, 64)
    x[0] = np.nan
    want = structure.spmm(data, x, False)
    indices, indptr = structure.buffers("csr")
    for order in (slice(None), np.lexsort([rng.random(len(data)), structure.rows])):
        for name in ("auto", "portable"):
            with ndsparse.backend(name):
                got = primitives.spmm(data[order], x, Matrix(indices[order], indptr), shape)
            assert_same(got, want)
