"""No way in wraps an integer round, or loses a float, without a word."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse as old

import ndsparse as nd

REFUSAL = (ValueError, jax.errors.JaxRuntimeError)
TWICE = np.int32([[0, 1], [0, 1]])

WAYS_IN = {
    "BCOO": lambda v: nd.BCOO((v, TWICE), shape=(1, 2)),
    "BCSR": lambda v: nd.BCSR((v, [1, 1], [0, 2]), shape=(1, 2)),
    "traced": jax.jit(lambda v, i=TWICE: nd.BCOO((v, jax.numpy.asarray(i) + 0), shape=(1, 2))),
    "from_coords": lambda v: nd.from_coords(TWICE, v, (1, 2)),
    "Pattern": lambda v: nd.Pattern(TWICE, (1, 2)).with_data(v),
    "SciPy": lambda v: nd.asarray(scipy.sparse.coo_array((v, TWICE.T), shape=(1, 2))),
    "pack": lambda v: nd.pack([scipy.sparse.coo_array((v, TWICE.T), shape=(1, 2))]).matrix,
}


@pytest.mark.parametrize("way", WAYS_IN)
@given(data=st.data())
def test_a_sum_of_duplicates_is_exact_or_raises(way, data):
    dtype = data.draw(st.sampled_from([np.uint8, np.int8, np.int32]))
    limits = np.iinfo(dtype)
    values = [data.draw(st.integers(int(limits.min), int(limits.max))) for _ in range(2)]
    build = lambda: nd.asnumpy(WAYS_IN[way](np.array(values, dtype))).tolist()
    if limits.min <= sum(values) <= limits.max:
        assert build() == [[0, sum(values)]]
    else:
        with pytest.raises(REFUSAL, match="does not fit"):
            build()


def of_library(name, values):
    if name == "torch":
        return pytest.importorskip("torch").sparse_coo_tensor(TWICE.T, values, (1, 2))
    if name == "pydata":
        options = {"shape": (1, 2), "has_duplicates": False}
        return pytest.importorskip("sparse").COO(TWICE.T, values, **options)
    if name == "jax":
        return old.BCOO((values, TWICE), shape=(1, 2))
    if name == "csr":
        return scipy.sparse.csr_array((values, [1, 1], [0, 2]), shape=(1, 2))
    return scipy.sparse.coo_array((values, TWICE.T), shape=(1, 2))


@pytest.mark.parametrize("library", ["coo", "csr", "torch", "pydata", "jax"])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_values_are_widened_before_they_are_summed(library, dtype):
    source = of_library(library, np.uint8([200, 100]))
    assert nd.asnumpy(nd.asarray(source, dtype)).tolist() == [[0, 300]]
    assert "uint8" in str(source.dtype)


def test_a_narrower_dtype_must_hold_the_values():
    for source in (np.array([[0, 300]]), of_library("coo", np.int32([200, 100]))):
        with pytest.raises(ValueError, match="300 does not fit uint8"):
            nd.asarray(source, np.uint8)


def test_fill_values_and_masked_coordinates_must_fit():
    with pytest.raises(ValueError, match="does not fit int32"):
        nd.full((2,), np.int64(2**40))
    masked = lambda mask: nd.from_coords((np.int64([2**32 + 1]),), [1.0], (3,), mask=mask)
    with pytest.raises(ValueError, match="does not fit int32"):
        jax.jit(masked)(np.array([True]))


def test_a_file_of_counts_that_overflow(tmp_path):
    path = tmp_path / "counts.mtx"
    line = "1 1 2000000000\n"
    path.write_text(f"%%MatrixMarket matrix coordinate integer general\n1 1 2\n{line}{line}")
    with pytest.raises(ValueError, match="does not fit int32"):
        nd.load(path)


@pytest.mark.parametrize(
    "build",
    [
        nd.asarray,
        lambda x: nd.asarray(scipy.sparse.csr_array(x)),
        lambda x: nd.eye(2).with_data(x[0]),
        lambda x: nd.BCOO((x[0], [[0], [1]]), shape=(2,)),
        lambda x: nd.asarray(x.tolist()),
        lambda x: nd.asarray(1j * x),
        lambda x: nd.diags(x[0]),
        lambda x: nd.full((2,), x[0, 0].item()),
        lambda x: nd.todense(scipy.sparse.csr_array(x)),
    ],
)
@pytest.mark.parametrize(("value", "fate"), [(1e-60, "underflow to zero"), (-1e60, "infinite")])
def test_a_value_that_narrowing_spoils_raises(build, value, fate):
    with pytest.raises(ValueError, match=fate):
        build(np.array([[value, 1.0]]))


@pytest.mark.parametrize("wrap", [np.array, scipy.sparse.csr_array, list])
def test_a_named_dtype_rounds_but_never_overflows(wrap):
    assert nd.asnumpy(nd.asarray(wrap([[1e-60, 1.0]]), np.float32)).tolist() == [[0, 1]]
    assert nd.asnumpy(nd.asarray(wrap([[1e-20, np.inf]]), np.float16)).tolist() == [[0, np.inf]]
    assert nd.asnumpy(nd.asarray(wrap([[2.0**24 + 1]]), np.int32)).tolist() == [[2**24 + 1]]
    for value, dtype in [(1e60, np.float32), (1e6, np.float16), (10**6, np.float16), (1e10, int)]:
        with pytest.raises(ValueError, match="does not fit"):
            nd.asarray(wrap([[value]]), dtype)


def test_a_dense_operand_must_stay_finite():
    assert (nd.eye(2) @ np.array([1e-60, 1])).tolist() == [0, 1]
    with pytest.raises(ValueError, match="infinite"):
        nd.eye(2) @ np.array([1e60, 1])


ASKING = {
    "asarray": lambda a, t: nd.asarray(a, t),
    "astype": lambda a, t: a.astype(t),
    "zeros": lambda a, t: nd.zeros(2, t),
    "full_like": lambda a, t: nd.full_like(a, 2, t),
    "eye": lambda a, t: nd.eye(2, dtype=t),
    "random": lambda a, t: nd.random(jax.random.key(0), (2,), nse=1, dtype=t),
    "stack": lambda a, t: nd.stack([a, a], dtype=t),
    "block": lambda a, t: nd.block([a, a], dtype=t),
    "einsum": lambda a, t: nd.einsum("ij->i", a, dtype=t),
    "ufunc": lambda a, t: np.add(a, a, dtype=t),
    **{
        name: lambda a, t, name=name: getattr(nd, name)(a, dtype=t)
        for name in ("sum", "prod", "mean", "var", "nanmean", "cumsum", "cumprod", "trace")
    },
}


@pytest.mark.parametrize("ask", ASKING)
def test_asking_for_64_bits_warns_as_jax_does(ask):
    with pytest.warns(UserWarning, match="float64 is not available") as caught:
        assert ASKING[ask](nd.eye(2), "float64").dtype == np.float32
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        ASKING[ask](nd.eye(2), float)


def test_issparse_reads_no_values():
    counts = np.array([[2**40]])
    assert nd.issparse(scipy.sparse.csr_array(counts)) and not nd.issparse(counts)
    assert nd.issparse(old.eye(2)) and nd.issparse(nd.eye(2, format="csr"))


def test_counts_fit_or_raise():
    absent = nd.eye(60_000) == 0
    for count in (
        lambda a: a.sum(dtype=int),
        nd.count_nonzero,
        jax.jit(lambda a: a[None].sum((1, 2))),
    ):
        with pytest.raises(REFUSAL, match="count does not fit int32"):
            jax.block_until_ready(count(absent))
    assert (~absent).sum() == 60_000 and absent.sum(0)[0] == 59_999
    assert np.isclose(nd.linalg.vector_norm(absent, ord=0), 60_000 * 59_999)


def test_pickles_from_64_bit_mode():
    with jax.enable_x64(True):
        small = pickle.dumps(nd.BCSR(([0.5], np.int64([1]), np.int64([0, 1])), shape=(1, 2)))
        too_wide = [
            pickle.dumps(x)
            for x in (
                nd.BCOO(([1.0], [[2**32 + 5]]), shape=(2**33,)),
                nd.asarray(np.int64([2**40])),
                nd.Pattern([[2**32 + 5]], (2**33,)),
                nd.COO((np.int64([2**40]), [0], [0]), shape=(1, 1)),
            )
        ]
        assert pickle.loads(too_wide[1]).data.tolist() == [2**40]
    assert pickle.loads(small).todense().tolist() == [[0, 0.5]]
    for stored in too_wide:
        with pytest.raises(ValueError, match="64-bit mode"):
            pickle.loads(stored)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda a, x: nd.ProductPlan(a, a)(a, a),
        lambda a, x: nd.sampled_matmul(x, x, pattern=a),
        lambda a, x: nd.addmm(0 * x, a, x),
        lambda a, x: nd.einsum("ij,i,j->", a, x[0] // x[0, 0], x[0]) * np.eye(2, dtype=x.dtype),
        lambda a, x: jnp.diag(jax.jit(lambda m: m @ x.diagonal())(nd.COO.fromdense(x))),
    ],
)
def test_every_integer_product_is_right_or_refused(multiply):
    fits, wraps = (np.int32([[value, 0], [0, value]]) for value in (2**15, 2**20))
    np.testing.assert_array_equal(nd.todense(multiply(nd.asarray(fits), fits)), fits @ fits)
    with pytest.raises(Exception, match="does not fit int32"):
        jax.block_until_ready(multiply(nd.asarray(wraps), wraps))
