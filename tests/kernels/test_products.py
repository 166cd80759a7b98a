"""The native products against SciPy and the portable rules, on the default device."""

import functools

import jax
import numpy as np
import pytest
from child_process import run_in_child
from product_oracle import (
    FORMATS,
    Structure,
    all_products,
    assert_same,
    check,
    every_form,
    expected_products,
    make_operands,
    uneven_structure,
)

import ndsparse
from ndsparse._kernels import native
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import primitives

ON_CPU = jax.default_backend() == "cpu"
NATIVE = ["auto"] if ON_CPU else ["auto", "vendor"]
DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int32", "int64"]
# Up to, at and past each vector length and tile size.
WIDTHS = [1, 2, 3, 4, 7, 8, 9, 16, 23, 32, 33, 48, 56, 64, 65, 80, 96, 112, 128, 129, 260]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=NATIVE)
def backend(request):
    with ndsparse.backend(request.param):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_width(dtype, backend):
    rng = np.random.default_rng(0)
    structure = Structure.random(rng, (37, 29), 250, batch=(3,))
    widths = WIDTHS if ON_CPU or dtype == "float32" else [1, 3, 8, 33, 64, 260]
    operand_sets = [make_operands(rng, structure, dtype, width) for width in widths]
    check(structure, operand_sets, [structure.buffers("csr")])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spacing", [1, 40])
def test_every_row_length_with_a_vector(spacing, dtype, backend):
    """The mean length of nearby rows picks the loop, so empty rows between them change it."""
    lengths = np.zeros(43 * spacing, int)
    lengths[::spacing] = np.arange(43)
    cells = np.flatnonzero(np.arange(50) < lengths[:, None])
    structure = Structure.from_cells([cells], (len(lengths), 50), padding=0)
    operands = make_operands(np.random.default_rng(12), structure, dtype, 1)
    check(structure, [operands], every_form(structure))


@pytest.mark.parametrize("dtype", [*DTYPES, "uint32", "uint64"])
def test_every_format_and_index_type(dtype, backend):
    rng = np.random.default_rng(1)
    structure = Structure.random(rng, (700, 90), 3000, batch=(3,))
    operand_sets = [make_operands(rng, structure, dtype, width) for width in (1, 12)]
    check(structure, operand_sets, every_form(structure))


@pytest.mark.parametrize("name", [*NATIVE, "portable"])
def test_back_ends_agree_on_inexact_values(name):
    rng = np.random.default_rng(2)
    structure = Structure.random(rng, (60, 50), 700, batch=(3,))
    operands = [rng.normal(size=x.shape) for x in make_operands(rng, structure, "float64", 5)]
    compute = jax.jit(functools.partial(all_products, shape=structure.shape))
    for form in FORMATS:
        with ndsparse.backend(name):
            lowered = compute.lower(*operands, structure.buffers(form))
        assert ("custom_call @ndsparse_" in lowered.as_text()) == (name != "portable")
        got = lowered.compile()(*operands, structure.buffers(form))
        for key, want in expected_products(structure, *operands).items():
            np.testing.assert_allclose(got[key], want, atol=1e-12, err_msg=key)


@pytest.mark.parametrize(
    ("pattern", "values", "dense"),
    [
        ((2, 1, 3), (2, 1, 3), (2, 1, 3)),
        ((1, 1, 1), (2, 2, 3), (2, 2, 3)),
        ((1, 1, 1), (1, 1, 1), (2, 2, 3)),
        ((2, 2, 3), (2, 2, 3), (1, 1, 1)),
        ((2, 1, 3), (1, 2, 3), (2, 2, 1)),
    ],
)
def test_batch_axes_broadcast(pattern, values, dense, backend):
    rng = np.random.default_rng(3)
    structure = Structure.random(rng, (11, 13), 40, batch=pattern)
    operand_sets = [make_operands(rng, structure, "float32", k, values, dense) for k in (1, 8)]
    check(structure, operand_sets, [structure.buffers(form) for form in FORMATS])


def test_more_than_65535_elements(backend):
    rng = np.random.default_rng(4)
    cells = np.sort(np.where(rng.random((70_000, 6)) < 0.5, np.arange(6), 6), -1)
    structure = Structure(cells // 3, np.where(cells < 6, cells % 3, 3), (2, 3))
    operand_sets = [make_operands(rng, structure, "float32", width) for width in (1, 2)]
    check(structure, operand_sets, [structure.buffers(form) for form in FORMATS])


@pytest.mark.parametrize(
    "kind", ["huge rows", "huge column", "empty rows", "heavy element", "band", "scattered"]
)
def test_uneven_work(kind, backend):
    rng = np.random.default_rng(5)
    structure = uneven_structure(kind, rng)
    cases = [("float32", 1), ("float32", 9), ("bfloat16", 5)]
    operand_sets = [make_operands(rng, structure, *case) for case in cases]
    check(structure, operand_sets, [structure.buffers("csr"), structure.buffers("coo", "int64")])


@pytest.mark.parametrize("form", FORMATS)
def test_padding_and_absent_entries_absorb_nan(form, backend):
    rng = np.random.default_rng(6)
    cells = [rng.integers(1, 20, count) * 15 + rng.integers(1, 14, count) for count in (90, 0, 30)]
    structure = Structure.from_cells(cells, (21, 15), batch=(3,), padding=20)
    is_padding = structure.rows == 21
    operand_sets = [make_operands(rng, structure, "float32", width) for width in (1, 3, 33)]
    for data, by_row, by_column in operand_sets:
        data[is_padding] = np.nan
        by_row[:, [0, -1]], by_column[:, [0, -1]] = np.inf, np.nan
    indices, indptr = structure.buffers(form, "int64")
    markers = [0, -1, 2**32 + 1] if form == "csr" else [(0, 15), (21, 0), (-1, -1), (2**32 + 1, 1)]
    variants = [indices.copy() for _ in markers]
    for variant, marker in zip(variants, markers, strict=True):
        variant[is_padding] = marker
    check(structure, operand_sets, [(variant, indptr) for variant in variants])


def test_infinity_stays_infinite_at_every_width(backend):
    matrix = Structure.from_cells([[0]], (1, 1)).buffers("csr")
    for width in (3, 9, 33):
        rows = np.where(np.eye(width, dtype=bool), np.float32("inf"), np.float32(1))[:, None]
        samples = primitives.sddmm(rows, rows, Matrix(*(buffer[None] for buffer in matrix)))
        assert np.isposinf(samples[:, 0]).all()


def test_addmm_factors(backend):
    rng = np.random.default_rng(7)
    structure = Structure.random(rng, (9, 9), 30, batch=(2,))
    data, c, x = make_operands(rng, structure, "complex64", 5)
    for transpose in (False, True):
        product = structure.spmm(data, x, transpose)
        rest = data, x, Matrix(*structure.buffers("csr")), (9, 9), transpose
        assert_same(primitives.addmm(c, *rest, 1 + 2j, -1j), (1 + 2j) * product - 1j * c)
        assert_same(primitives.addmm(c * np.nan, *rest, 0.5, 0), 0.5 * product)
        assert_same(primitives.addmm(c * np.nan, *rest, 1, 0), product)


def test_addmm_with_a_shared_accumulator(backend):
    rng = np.random.default_rng(8)
    structure = Structure.random(rng, (6, 5), 12)
    data, c, x = make_operands(rng, structure, "float32", 4, dense_batch=(3,))
    add = lambda x: primitives.addmm(
        c[0], data, x, Matrix(*structure.buffers("csr")), (6, 5), False, 1, 1
    )
    assert_same(jax.vmap(add)(x), structure.spmm(data, x, False) + c[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_value_rounds_to_nearest_even(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, -1)
    # XLA flushes f32 subnormals, which those of bf16 are.
    x = np.where(np.abs(x.astype(np.float32)) < 1e-37, np.zeros_like(x), x)
    data = np.array([1, 1.5, 0.37], dtype)
    matrix = Structure.from_cells([[0, 1, 2]], (3, 1), padding=0).buffers("csr")
    with np.errstate(all="ignore"):
        want = data.astype(np.float32)[:, None] * x.astype(np.float32)
        assert_same(primitives.spmm(data, x, Matrix(*matrix), (3, 1)), want)


@pytest.mark.parametrize("form", FORMATS)
def test_results_repeat_bitwise(form):
    rng = np.random.default_rng(9)
    structure = uneven_structure("huge rows", rng)
    shapes = [x.shape for x in make_operands(rng, structure, "float32", 4)]
    operands = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    compute = jax.jit(functools.partial(all_products, shape=structure.shape))
    first, *others = [compute(*operands, structure.buffers(form)) for _ in range(6)]
    for name in first if ON_CPU else ["spmm", "sddmm", "addmm"]:
        for other in others:
            np.testing.assert_array_equal(other[name], first[name], name)


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_columns_out_of_range_are_dropped(index):
    rng = np.random.default_rng(10)
    structure = Structure.random(rng, (300, 4000), 9000)
    columns, indptr = structure.buffers("csr", index)
    is_bad = rng.random(columns.shape) < 0.1
    limits = np.iinfo(index)
    columns[is_bad] = rng.choice([-1, 4000, 10**9, limits.min, limits.max], is_bad.sum())
    structure.rows[is_bad] = 300
    operand_sets = [make_operands(rng, structure, "float32", width) for width in (1, 16)]
    check(structure, operand_sets, [(columns, indptr)])


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("form", FORMATS)
def test_corrupt_structure_stays_in_its_own_element(form, index):
    """The corrupt element's result is unspecified, but its neighbours' show any stray write."""
    rng = np.random.default_rng(11)
    structure = Structure.random(rng, (3000, 2000), 40_000, batch=(3,))
    indices, indptr = structure.buffers(form, index)
    limits, capacity = np.iinfo(index), indices.shape[1]
    victim = indptr if form == "csr" else indices
    top, shape = capacity if form == "csr" else 2000, victim[1].shape
    indices[1], indptr[1:2] = indices[0], indptr[0]
    corruptions = [
        victim[0][::-1],
        rng.integers(top, size=shape),
        rng.integers(limits.min, limits.max, shape),
        rng.choice([0, top - 1], shape),
        rng.choice([limits.min, -1, 0, top, limits.max], shape),
        np.where(rng.random(shape) < 0.01, rng.integers(-top, 2 * top, shape), victim[0]),
        victim[0] * 3,
    ]
    compute = jax.jit(functools.partial(all_products, shape=structure.shape))
    for width in (1, 8):
        operands = make_operands(rng, structure, "float32", width)
        expected = expected_products(structure, *operands)
        for corruption in corruptions:
            victim[1] = corruption
            for name, got in compute(*operands, (indices, indptr)).items():
                assert_same(np.asarray(got)[::2], expected[name][::2], name)


@pytest.mark.skipif(not ON_CPU, reason="tests the CPU module")
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_set(isa):
    narrower = {"avx512": ["baseline", "avx2"], "avx2": ["baseline"]}
    if isa not in narrower.get(native.modules["cpu"].extension.build_info()["simd"], []):
        pytest.skip("no narrower than the set that the other tests use")
    selection = "every_ or absorb or infinit or dropped or scattered"
    assert f"simd {isa}" in run_in_child(__file__, selection, NDSPARSE_CPU_ISA=isa)


@pytest.mark.skipif(not ON_CPU, reason="tests the CPU module")
def test_large_thread_pool():
    run_in_child(__file__, "uneven or repeat", PJRT_NPROC="13")
