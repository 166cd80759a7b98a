"""Calls on concrete arrays: the host's rules against XLA's, and the choice between the two."""

import contextlib
import functools
import gc
import itertools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax import lax

import ndsparse as nd
from ndsparse import _jax
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._run import route, staged
from ndsparse._run.host import library
from ndsparse._run.host.agreement import NeedsCompiler
from ndsparse._run.host.interpreter import HostTrace

CPU = jax.devices("cpu")[0]
FLOATS = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -7, 3e9, -3e9, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 127, -128, 2**31 - 1, -(2**31)]


@pytest.fixture(autouse=True)
def by_history():
    route._history_of.cache_clear()
    with route.forced(None):
        yield


def bits(x):
    """All that tells two results apart, but for the payload of a NaN."""
    x = np.asarray(x.todense() if nd.issparse(x) else x).astype(complex)
    return np.where(np.isnan(x), np.nan, x).tobytes()


def assert_like_xla(function, *args):
    leaves, _ = HostTrace(CPU).run(function, args)
    wanted = jax.tree.leaves(jax.jit(function)(*jax.device_put(args, CPU)))
    for got, want in zip(leaves, wanted, strict=True):
        assert jax.typeof(got).update(sharding=None) == jax.typeof(want).update(sharding=None)
        assert bits(got.value) == bits(want), (got.value, want)


def edge_values(dtype):
    return np.array(FLOATS if jnp.issubdtype(dtype, jnp.floating) else INTEGERS).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("float32", "add sub mul div rem max min atan2 eq ne lt le gt ge"),
        ("bfloat16", "add mul div max lt"),
        ("bool", "bitwise_and bitwise_or bitwise_xor max min lt"),
        *[
            (dtype, "add mul div rem max shift_left shift_right_logical shift_right_arithmetic")
            for dtype in ("int32", "int8", "uint32")
        ],
    ],
)
def test_functions_of_two_operands_at_the_edges(dtype, names):
    x, y = np.meshgrid(*[edge_values(jnp.dtype(dtype))] * 2)
    function = lambda x, y: [getattr(lax, name)(x, y) for name in names.split()]
    assert_like_xla(function, x, y)


def test_functions_of_one_operand_at_the_edges():
    names = [*(library.NAMES - {"pow", "atan2"}), "sign", "is_finite", "round", "neg", "abs"]
    names += ["ceil", "floor", "sqrt", "square"]
    functions = [*(getattr(lax, name) for name in names), jnp.round, lambda x: x**3]
    functions += [lambda x: x**-2, lambda x: abs(x) ** x, lambda x: lax.clamp(-1.0, abs(x), 2.0)]
    x = np.append(edge_values(np.float32), np.random.default_rng(0).normal(size=99).astype("f"))
    assert_like_xla(lambda x: [f(x) for f in functions], x)


@pytest.mark.parametrize("dtype", ["float32", "int32", "bfloat16"])
def test_conversions_saturate(dtype):
    targets = "bool int8 uint8 int32 uint32 float16 float32 complex64"
    x = edge_values(jnp.dtype(dtype))
    assert_like_xla(lambda x: [x.astype(target) for target in targets.split()], x)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 2)])
def test_reductions(dtype, shape):
    # The host multiplies only such floats as no order can round.
    low, high = (0, 2) if dtype == "float32" else (-3, 4)
    x = np.random.default_rng(0).integers(low, high, shape).astype(dtype)
    reductions = [jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.any, jnp.all, jnp.argmax, jnp.argmin]
    running = [jnp.cumsum, jnp.cumprod, lambda x, i: lax.cummax(x * 1, i, reverse=True), jnp.sort]
    assert_like_xla(lambda x: [*(f(x, 1) for f in reductions + running), x.sum(0), x.all(0)], x)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (jnp.sign, [1e-40]),
        (jnp.square, [1e-20]),
        (jnp.max, [0.0, -0.0]),
        (lambda x: x + 0, [-0.0]),
        (jnp.sum, [1e8, 1, -1e8]),
        (jnp.cumsum, [3e38, 3e38, -3e38]),
        (jnp.prod, [1e30, 1e30, 1e-30]),
        (lambda x: x.at[np.zeros(2, int)].add(x[1:]), [1e8, 1, -1e8]),
        (lambda x: x * x - x[::-1], [0.1, 0.01]),
        (lambda x: x / 49, [49]),
        (lambda x: jnp.log(jnp.exp(x)), [100]),
        (lambda x: x.astype(jnp.bfloat16).astype("f"), [0.1]),
        (lambda x: jnp.sort(x.astype("F")), [np.nan, 1]),
    ],
)
def test_the_host_gives_up_where_xla_may_round_otherwise(function, values):
    with pytest.raises((NeedsCompiler, NotImplementedError)):
        HostTrace(CPU).run(function, [np.float32(values)])


CALLS = {
    "sum": lambda a: a.sum(),
    "sum of rows": lambda a: a.sum(-1),
    "mean of columns": lambda a: a.mean(0),
    "prod": lambda a: a.prod(-1),
    "var": lambda a: a.var(-1),
    "exp2": nd.exp2,
    "log2": lambda a: nd.floor(nd.log2(abs(a))),
    "there and back": lambda a: nd.expm1(nd.log1p(abs(a))),
    "scale": lambda a: (a / 49 + 0.3) * a,
    "cube": lambda a: a**3,
    "square": lambda a: a @ a.mT,
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=3)
@given(
    seed=st.integers(0, 99),
    dtype=st.sampled_from(["float32", "bfloat16"]),
    split=st.sampled_from([{"format": "bcsr"}, {"n_batch": 1}, {"n_dense": 1}]),
)
def test_a_call_has_the_same_bits_on_either_route(name, seed, dtype, split):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 0, 0.1, 1, -1, 20, 49, 8192, 1e8, -1e8, 1e-30], (4, 6))
    a, results = nd.asarray(values.astype(jnp.dtype(dtype)), **split), []
    for way in ("host", "compiled"):
        with route.forced(way):
            results.append(nd.todense(CALLS[name](a)))
    if name == "scale" and jax.default_backend() != "cpu":
        # A GPU approximates quotients.
        np.testing.assert_allclose(*np.array(results, float), rtol=4 * float(jnp.finfo(dtype).eps))
    else:
        assert bits(results[0]) == bits(results[1])


def test_a_long_sum_is_divided_as_among_threads():
    values = np.ones(2**17, "f")
    values[[0, -1]] = 1e12, -1e12
    a = nd.asarray(values)
    assert len({bits(a.sum()) for _ in range(5)}) == 1


@pytest.mark.parametrize(("values", "agrees"), [([1e8, 1, -1e8], True), ([1e30, 1, -1e30], False)])
def test_a_sum_for_a_gpu_stays_on_the_host_only_if_exact(values, agrees):
    trace = HostTrace(types.SimpleNamespace(platform="gpu"))
    total = lambda x: segment_reduce(x, np.zeros(3, "i"), 1)
    with contextlib.nullcontext() if agrees else pytest.raises(NeedsCompiler):
        assert trace.run(total, [np.float32(values)])[0][0].value == 1


def test_moving_values():
    def function(x, start):
        return [
            lax.pad(x, x[0, 0], [(-1, 2, 1), (1, -2, 0)]),
            lax.dynamic_slice(x, (start, 1), (2, 2)),
            lax.dynamic_update_slice(x, -x[:2, :2], (start, -start)),
            lax.bitcast_convert_type(x, np.uint8),
            lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint16), np.int32),
            lax.reshape(x, (4, 3), (1, 0)),
            lax.select_n(start - 3, x, -x, 2 * x),
            lax.cond(start > 2, jnp.negative, jnp.square, x),
            *jnp.split(x, [1, 3], 1),
            *jnp.unstack(jnp.tile(x, (2, 1, 2))),
            jnp.flip(x, 0),
            x.T[::-2, None],
            start + 1,
        ]

    assert_like_xla(function, np.arange(12, dtype="f").reshape(3, 4), 5)


@given(data=st.data(), mode=st.sampled_from(["fill", "clip"]), mapped=st.booleans())
def test_gathers_and_scatters(data, mode, mapped):
    shape = data.draw(hnp.array_shapes(max_dims=3, max_side=4))
    chosen = data.draw(
        st.lists(st.booleans(), min_size=len(shape), max_size=len(shape)).filter(any)
    )
    queries = (2, *data.draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)))
    indices = [data.draw(hnp.arrays("i", queries, elements=st.integers(-6, 6))) for _ in shape]

    def function(x, *indices):
        key = [
            i if use else slice(n // 2, n) for i, use, n in zip(indices, chosen, shape, strict=True)
        ]
        at = x.at[tuple(key)]
        found = at.get(mode=mode, fill_value=-1)
        updates = [f(found + 1, mode=mode) for f in (at.add, at.multiply, at.min, at.max)]
        window = lax.dynamic_slice_in_dim(x, indices[0].sum(), (len(x) + 1) // 2)
        return found, at.set(7, mode=mode), window, *updates

    x = np.arange(2 * np.prod(shape), dtype="i").reshape(2, *shape)
    operands = [x, *indices] if mapped else [y[0] for y in (x, *indices)]
    assert_like_xla(jax.vmap(function) if mapped else function, *operands)


@contextlib.contextmanager
def compilations():
    seen = []
    listen = lambda event, *_, **__: seen.append(1) if "backend_compile" in event else None
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def matrix(n, seed=0, density=0.1):
    return scipy.sparse.random_array((n, n), density=density, format="csr", dtype="f", rng=seed)


EVERYDAY = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b * 2,
    "sums": lambda a, b: a.sum(0) + b.mean(1),
    "slice": lambda a, b: a[1:, :-2],
    "mask": lambda a, b: a[np.arange(a.shape[0]) % 3 == 0][:, np.arange(7)],
    "product": lambda a, b: a @ b.T,
    "stack": lambda a, b: np.stack([a, b, a]).transpose(0, 2, 1).reshape(1, 3, -1),
    "concatenate": lambda a, b: np.concatenate([a, b.T], 1),
    "scale": lambda a, b: (a * np.arange(a.shape[0], dtype="f")).astype("int32"),
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_a_new_shape_compiles_nothing(name):
    for n in (53, 59, 61):
        operands = matrix(n), matrix(n, 1)
        with compilations() as seen:
            got = EVERYDAY[name](*map(nd.asarray, operands)).todense()
        want = EVERYDAY[name](*(x.toarray() for x in operands))
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)
        # A GPU reads the size of a product through one program for all shapes, and compiles a sum
        # that rounds.
        rounds_on_gpu = name == "sums" and jax.default_backend() != "cpu"
        assert rounds_on_gpu or len(seen) <= (name == "product" and n == 53)


def test_a_loop_is_compiled_once():
    a = nd.asarray(matrix(67))
    counts = []
    for _ in range(15):
        with compilations() as seen:
            a * 3
        counts.append(len(seen))
    assert counts == [0] * 10 + [1] + [0] * 4


@pytest.mark.parametrize("width", [(), (1,), (40,)])
@pytest.mark.parametrize("transpose", [False, True])
def test_products_have_the_same_bits_from_the_first_call_on(width, transpose):
    a = nd.asarray(matrix(1500, density=0.2))
    x = np.random.default_rng(0).normal(size=(1500, *width)).astype("f")
    with nd.backend(deterministic=transpose and jax.default_backend() != "cpu"):
        assert len({np.asarray((a.T if transpose else a) @ x).tobytes() for _ in range(12)}) == 1


@pytest.mark.parametrize("way", ["host", "compiled"])
def test_results_keep_their_device(way):
    device, a = jax.devices("cpu")[2], nd.asarray(matrix(9))
    with route.forced(way):
        assert not (a + a.T).data.committed
        result = jax.device_put(a, device) + a.T
        assert result.data.committed and result.indices.devices() == {device}
        with jax.default_device(device):
            assert (a * 2).data.devices() == {device}
        with pytest.raises(ValueError, match="incompatible devices"):
            jax.device_put(a, device) + jax.device_put(a.T, CPU)


def test_results_own_their_memory_and_can_be_donated():
    a, weights = nd.asarray(matrix(32)), np.ones(32, "f")
    result, want = a * weights, matrix(32).toarray()
    weights[:] = 2
    step = jax.jit(functools.partial(jax.tree.map, jnp.copy), donate_argnums=0)
    np.testing.assert_array_equal(step(result).todense(), want)


def test_a_function_of_the_values_sees_concrete_arrays_once():
    seen = []
    nd.asarray(matrix(9)).map_values(lambda values: seen.append(np.asarray(values)) or values)
    assert len(seen) == 1


def test_a_function_compiles_once_for_all_shapes():
    nd.log1p(nd.asarray(matrix(71)))
    with compilations() as seen:
        nd.log1p(nd.asarray(matrix(73)))
    assert not seen


def test_a_large_result_of_small_operands_is_compiled_at_its_second_call():
    count = staged(lambda *, size: jnp.arange(size))
    for expected in (0, 1):
        with compilations() as seen:
            count(size=2**20)
        assert len(seen) == expected


def test_a_compiled_call_keeps_no_numpy_operand():
    memory = np.ones(64 + 16, "f")
    # JAX keeps a NumPy buffer that starts on a 64-byte boundary.
    x = memory[-memory.ctypes.data % 64 // 4 :][:64]
    with route.forced("compiled"):
        result = staged(jax.device_put)(x).block_until_ready()
    x[:] = 0
    assert result.tolist() == [1] * 64


def interrupted(call, step):
    """The error if `call` is interrupted at that step within a context's entry or exit, if any."""
    steps = itertools.count()

    def interrupt(frame, event, _):
        if frame.f_code.co_name not in ("__enter__", "__exit__"):
            return None
        if next(steps) == step:
            raise KeyboardInterrupt
        return interrupt

    earlier = sys.gettrace()
    sys.settrace(interrupt)
    try:
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(earlier)
    return None


def test_ctrl_c_leaves_the_settings_as_they_were():
    double = staged(lambda x: x * staged(np.float32, compile=False)(2))
    settings_now = lambda: (
        _jax.is_tracing(),
        _jax.traces._sees_through_jit.get(),
        jax.config.jax_disable_jit,
        jax.numpy_rank_promotion.value,
        np.geterr(),
        (np.float32([1e-40]) * 2).tobytes(),
    )

    def try_each_step():
        before, x = settings_now(), jnp.ones(3)
        with route.forced("host"):
            for step in itertools.count():
                if (error := interrupted(lambda: double(x), step)) is None:
                    return step
                assert settings_now() == before
                del error
                gc.collect(0)
                assert settings_now() == before

    # An error from a trace function can leave its thread believing that it handles an exception.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(try_each_step).result() > 50


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_powers_of_two_are_exact(dtype, mode):
    exponents = np.r_[-100:0, 1:100].astype(dtype)
    powers = (2.0 ** exponents.astype(float)).astype(dtype)
    np.testing.assert_array_equal(mode(nd.exp2)(nd.asarray(exponents)).data, powers)
    np.testing.assert_array_equal(mode(nd.log2)(nd.asarray(powers)).data, exponents)
