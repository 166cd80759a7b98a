"""Every GPU kernel on shapes that overflow a grid's short axes, of 65,535 blocks each.

Values are small integers, made and compared on the device, where a test may take 15 GB.
"""

import functools

import jax
import jax.numpy as jnp
import kernel_families as families
import numpy as np
import pytest

import ndsparse as nd

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

# More than 65,535 blocks of 128 threads.
LONG = 8_500_000
BACKENDS = {"auto": {}, "vendor": {"name": "vendor"}, "deterministic": {"deterministic": True}}
# With so few entries, even wide transposed products add atomically.
MATRIX = np.float32([[0, 1, 0, 0], [0, 0, 0, 0], [0, -3, 0, 2]])


@pytest.fixture(autouse=True)
def room_on_the_device():
    if jax.devices()[0].memory_stats()["bytes_limit"] < 20e9:
        pytest.skip("needs 20 GB of device memory")


@functools.partial(jax.jit, static_argnums=(1, 2))
def small_integers(seed, shape, dtype=np.float32):
    return jax.random.randint(jax.random.key(seed), shape, -3, 4, np.int8).astype(dtype)


def assert_close(got, want):
    # Half precision may round a sum either way.
    tolerance = lambda x: max(1e-3, 2 * float(jnp.finfo(x.dtype).eps))
    close = jax.jit(lambda x, y: jnp.isclose(x, y, tolerance(x), tolerance(x)).all())
    with nd.unsealed():
        pairs = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True)
    for (path, x), y in pairs:
        assert x.shape == y.shape and x.dtype == y.dtype
        assert jnp.array_equal(x, y) if x.dtype.kind in "iu" else close(x, y), path


def assert_matches_portable_rules(function, operands, backend):
    with nd.backend(**BACKENDS[backend]):
        got = jax.jit(function)(*operands)
    with nd.backend("portable"):
        assert_close(got, jax.jit(function)(*operands))


class ExtremeLayout(families.Layout):
    def array(self, rng, extents=None, nse=None):
        """A large batch repeats seven patterns."""
        few = families.Layout(*self)._replace(batch=min(self.batch, 7)).array(rng, extents, nse)
        return jax.tree.map(lambda x: x[np.arange(self.batch) % len(x)], few)

    def dense(self, rng, *shape):
        """A short last axis saves memory."""
        width = shape[-1] if shape[-1] < 10 else 4
        return small_integers(rng.integers(2**31), (self.batch, *shape[:-1], width))


LAYOUTS = {
    "many": ExtremeLayout("bcsr", "int32", 70_001, 13, 9, 50),
    "tall": ExtremeLayout("bcsr", "int32", 1, LONG, 300, 20_000),
    "flat": ExtremeLayout("bcoo", "int32", 1, 300, LONG, 20_000),
}
FAMILIES = [
    (families.dense_products, "auto"),
    (families.dense_products, "vendor"),
    (families.dense_products, "deterministic"),
    (families.rearrangements, "auto"),
    (families.sparse_products, "auto"),
    (families.graph_layers, "auto"),
    (families.graph_layers, "deterministic"),
    (families.convolutions, "auto"),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("family", "backend"), FAMILIES)
def test_extreme_heights_and_batch_counts(family, backend, layout):
    function, operands = family(np.random.default_rng(0), LAYOUTS[layout])
    assert_matches_portable_rules(jax.vmap(function), operands, backend)


def test_contractions_of_an_extreme_batch():
    function, operands = families.contractions(np.random.default_rng(0), LAYOUTS["many"])
    assert_matches_portable_rules(jax.vmap(function), operands, "auto")


@pytest.mark.parametrize(
    ("width", "dtype", "backend"),
    [
        *[(LONG, "float32", backend) for backend in BACKENDS],
        (LONG + 1, "complex64", "auto"),
        (2**24 + 1, "float32", "auto"),
        (2**26 + 8, "float32", "auto"),
        (2**19, "float32", "vendor"),
    ],
)
def test_products_of_extreme_width(width, dtype, backend):
    a = nd.BCSR.fromdense(MATRIX.astype(dtype))
    x, y = small_integers(0, (4, width), dtype), small_integers(1, (3, width), dtype)

    def products(a, x, y):
        samples = nd.sampled_matmul(y, x.T, pattern=a).todense()
        return a @ x, y.T @ a, nd.addmm(y, a, x, alpha=2, beta=3), samples

    def by_broadcasting(a, x, y):
        forward, back = (a[..., None] * x[None]).sum(1), (a[..., None] * y[:, None]).sum(0)
        return forward, back.T, 2 * forward + 3 * y, (y[:, None] * x[None]).sum(-1) * (a != 0)

    with nd.backend(**BACKENDS[backend]):
        assert_close(jax.jit(products)(a, x, y), jax.jit(by_broadcasting)(a.todense(), x, y))


def test_reductions_of_extreme_width():
    a = nd.BCOO.fromdense(MATRIX)
    wide = a.with_data(small_integers(0, (a.nse, LONG)), n_dense=1)

    def function(a, wide, x):
        reduced = wide.sum(0).data, wide.max(1).data, nd.softmax(wide, axis=1).data
        return reduced, nd.matmul(a, x, reduce="max")

    assert_matches_portable_rules(function, (a, wide, small_integers(1, (4, LONG))), "auto")


# The most heads that the fused kernels take at this depth, and one more.
@pytest.mark.parametrize("heads", [8 * 65_535, 8 * 65_535 + 1])
def test_attention_with_an_extreme_number_of_heads(heads):
    q, k, v = (small_integers(seed, (n, heads, 4)) / 4 for seed, n in enumerate([3, 4, 4]))

    def function(a, *dense):
        return families.with_gradients(functools.partial(nd.attention, pattern=a), *dense)

    assert_matches_portable_rules(function, (nd.BCSR.fromdense(MATRIX), q, k, v), "auto")


@pytest.mark.parametrize("channels", [(2_200_000, 2), (2, 2_200_000)])
def test_convolution_with_an_extreme_number_of_channels(channels):
    sites = nd.BCOO.fromdense(MATRIX)

    def function(sites, data, kernel):
        layer = lambda data, kernel: (
            nd.conv(sites.with_data(data, n_dense=1), kernel, submanifold=True).data
        )
        return families.with_gradients(layer, data, kernel)

    data = small_integers(0, (sites.nse, channels[0]))
    kernel = small_integers(1, (3, 3, *channels))
    assert_matches_portable_rules(function, (sites, data, kernel), "auto")
