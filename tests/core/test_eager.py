"""Calls on concrete arrays: the host's rules against XLA's, and the choice between the two."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax import lax

import ndsparse as nd
from ndsparse._eager import arithmetic, route
from ndsparse._eager.interpreter import HostTrace

CPU = jax.devices("cpu")[0]
FLOATS = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -7, 3e9, -3e9, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 127, -128, 2**31 - 1, -(2**31)]


@pytest.fixture(autouse=True)
def by_history():
    route._history_of.cache_clear()
    with route.forced(None):
        yield


def assert_like_xla(function, *args, rtol=0):
    leaves, _ = HostTrace(CPU).run(function, args)
    wanted = jax.tree.leaves(jax.jit(function)(*jax.device_put(args, CPU)))
    for got, want in zip(leaves, wanted, strict=True):
        assert jax.typeof(got).update(sharding=None) == jax.typeof(want).update(sharding=None)
        np.testing.assert_allclose(
            got.value.astype(complex), np.asarray(want, complex), rtol, 1e-37
        )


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
    assert_like_xla(function, x, y, rtol=1e-6 * (dtype == "float32"))


def test_functions_of_one_operand_at_the_edges():
    names = [*arithmetic._UNARY.split(), "sign", "rsqrt", "logistic", "is_finite", "round", "neg"]
    names += ["abs", *(f"a{name}" for name in arithmetic._INVERTIBLE)]
    others = [
        jnp.round,
        lambda x: x**3,
        lambda x: x**1.5,
        lambda x: 2**x,
        lambda x: x**-2,
        lambda x: lax.clamp(-1.0, x, 2.0),
    ]
    functions = [*(getattr(lax, name) for name in names), *others]
    assert_like_xla(lambda x: [f(x) for f in functions], edge_values(np.float32), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int32", "bfloat16"])
def test_conversions_saturate(dtype):
    targets = "bool int8 uint8 int32 uint32 float16 float32 complex64"
    x = edge_values(jnp.dtype(dtype))
    assert_like_xla(lambda x: [x.astype(target) for target in targets.split()], x)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 2)])
def test_reductions(dtype, shape):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)
    reductions = [jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.any, jnp.all, jnp.argmax, jnp.argmin]
    running = [jnp.cumsum, jnp.cumprod, lambda x, i: lax.cummax(x * 1, i, reverse=True), jnp.sort]
    assert_like_xla(lambda x: [*(f(x, 1) for f in reductions + running), x.sum(0), x.all(0)], x)


def test_subnormal_numbers_count_as_zeros_on_a_cpu():
    assert_like_xla(lambda x: (x != 0, x * 1e20), np.float32([1e-40, -1e-40, 1e-30]))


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
        # A GPU reads the size of a product through one program for all shapes.
        assert len(seen) <= (name == "product" and n == 53)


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
