"""Corrupt buffers reach every native kernel under jit, and harm nothing but their own results.

These tests see a crash, a hang, a write into another batch element, and any effect of padding.
Under a sanitizer (docs/limits.md) they also see every access outside a buffer.
"""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corruption import (
    CORRUPTIONS,
    corrupted,
    is_sparse,
    padding_of,
    small_integers,
    sound_array,
    with_junk_in_padding,
)

import ndsparse as nd
from ndsparse._kernels import native

BACKENDS = {"auto": {}, "vendor": {"name": "vendor"}, "deterministic": {"deterministic": True}}
# What a kernel may say in place of an unspecified result.
REFUSALS = ("corrupt indices", "pass a larger nse")


class Layout(NamedTuple):
    format: str
    index: str
    batch: int
    rows: int
    columns: int
    nse: int

    def __str__(self):
        return f"{self.format}-{self.index}-{self.batch}x{self.nse}"

    def array(self, rng, extents=None, nse=None):
        extents = extents or (self.rows, self.columns)
        return sound_array(rng, self.format, self.index, self.batch, extents, nse or self.nse)

    def dense(self, rng, *shape):
        return small_integers(rng, self.batch, *shape)


# From 2**15 entries on, threads share an element and a sort leaves the cache. A GPU cuts the
# large elements into many tiles, and puts several small ones in a block.
LAYOUTS = [
    Layout("bcsr", "int32", 3, 1500, 1100, 45_000),
    Layout("bcoo", "int32", 3, 1100, 1500, 45_000),
    Layout("bcsr", "int64", 1, 3000, 5000, 70_000),
    Layout("bcoo", "int64", 1, 5000, 3000, 70_000),
    Layout("bcsr", "int32", 41, 13, 9, 50),
    Layout("bcoo", "int32", 41, 9, 13, 50),
]


def with_gradients(function, *values):
    result, pull = jax.vjp(function, *values)
    return result, pull(jnp.ones_like(result))


# Each family gives a function of one batch element, and sound operands for the whole batch.


def dense_products(rng, layout):
    def function(a, prepared, dense):
        results = []
        for x, y in dense:
            b = a.astype(x.dtype)
            results += [b @ x, b.T @ y, nd.sampled_matmul(y, x.T, pattern=b)]
        x, y = dense[1]
        scaled = nd.addmm(y, a, x, alpha=2, beta=3), nd.addmm(x, a.T, y, alpha=2, beta=3)
        return results, scaled, prepared.T @ y, a @ jnp.stack([x, x])

    kinds = [(1, np.float32), (8, np.float32), (33, np.float32), (64, jnp.bfloat16)]
    sizes = layout.columns, layout.rows
    dense = [[layout.dense(rng, n, width).astype(dtype) for n in sizes] for width, dtype in kinds]
    return function, (layout.array(rng), layout.array(rng).prepare(), dense)


def rearrangements(rng, layout):
    def function(a, b, rows, columns):
        buffers = (a.data, a.indices, a.indptr) if a.format == "bcsr" else (a.data, a.indices)
        wide = a.with_data(jnp.repeat(a.data[:, None], 16, 1), n_dense=1)
        return {
            "constructed": type(a)(buffers, shape=a.shape),
            "converted": a.to_bcoo() if a.format == "bcsr" else a.to_bcsr(),
            "merged": (a + b, a * b, nd.maximum(a, b)),
            "sorted": (a.T, wide.transpose((1, 0, 2)), a.sum(0), wide.max(0)),
            "picked": (nd.take(a, rows, 0, nse=2 * a.nse), a[rows, columns], a[2:, 1:-2]),
        }

    side = min(layout.rows, layout.columns)
    picks = rng.integers(1, side, (2, layout.batch, side // 3), layout.index)
    return function, (layout.array(rng), layout.array(rng), *picks)


def long_keys(rng, layout):
    """No machine word holds these coordinates, so sorts take several rounds."""

    def function(a, b):
        return a + b, a * b, a.transpose((2, 1, 0)), a.sum(1)

    return function, [layout.array(rng, (2**30, 2**29, 2**28)) for _ in range(2)]


def _right_factor(rng, layout, columns):
    return layout.array(rng, (layout.columns, columns), layout.nse // 16 + 9)


def sparse_products(rng, layout):
    def function(a, b, mask, narrow):
        whole = nd.matmul(a, b, nse=8 * a.nse)
        sampled = lambda x, y: nd.sampled_matmul(a.with_data(x), b.with_data(y), pattern=mask).data
        dense = lambda x, y: nd.matmul(a.with_data(x), narrow.with_data(y), dense_output=True)
        return (
            whole,
            with_gradients(sampled, a.data, b.data),
            with_gradients(dense, a.data, narrow.data),
        )

    factors = [_right_factor(rng, layout, columns) for columns in (layout.columns, 24)]
    return function, (layout.array(rng), factors[0], layout.array(rng), factors[1])


def planned_products(rng, layout):
    """The plan itself goes bad. Terms that its pattern lacks may end up in any batch element."""

    def function(plan, x, y):
        return with_gradients(lambda x, y: plan(x, y).data, x, y)

    a, b = layout.array(rng), _right_factor(rng, layout, layout.rows)
    plan = jax.jit(jax.vmap(functools.partial(nd.ProductPlan, nse=8 * a.nse)))(a, b)
    return function, (plan, a.data, b.data)


def graph_layers(rng, layout):
    def function(a, prepared, q, k, v):
        attend = lambda pattern: functools.partial(nd.attention, pattern=pattern)
        return {
            "attention": [with_gradients(attend(x), q / 4, k / 4, v) for x in (a, prepared)],
            "softmax": nd.softmax(a),
            "extremum": nd.matmul(a, v[:, 0], reduce="max"),
        }

    sizes = layout.rows, layout.columns, layout.columns
    dense = [layout.dense(rng, n, 2, 16) for n in sizes]
    return function, (layout.array(rng), layout.array(rng).prepare(), *dense)


def convolutions(rng, layout):
    def function(a, kernel):
        x = a.with_data(jnp.repeat(a.data[:, None], 5, 1), n_dense=1)
        layer = lambda data, kernel: nd.conv(x.with_data(data), kernel, submanifold=True).data
        return with_gradients(layer, x.data, kernel)

    return function, (layout.array(rng, nse=layout.nse // 4), layout.dense(rng, 3, 3, 5, 9))


FAMILIES = {
    dense_products: (LAYOUTS, ["auto", "vendor", "deterministic"]),
    rearrangements: (LAYOUTS, ["auto"]),
    long_keys: (LAYOUTS[1:4:2], ["auto"]),
    sparse_products: (LAYOUTS[:1] + LAYOUTS[3:5], ["auto", "deterministic"]),
    planned_products: ([x._replace(batch=1) for x in LAYOUTS[::4]], ["auto", "deterministic"]),
    graph_layers: (LAYOUTS[:5], ["auto", "deterministic"]),
    convolutions: (LAYOUTS[1:5:3], ["auto"]),
}


def cases(platform):
    # The other back ends change nothing on a CPU.
    return [
        pytest.param(family, layout, backend, id=f"{family.__name__}-{layout}-{backend}")
        for backend in (["auto"] if platform == "cpu" else BACKENDS)
        for family, (layouts, backends) in FAMILIES.items()
        for layout in layouts
        if backend in backends
    ]


@contextlib.contextmanager
def chosen(layout, backend_name):
    with jax.enable_x64(layout.index == "int64"), nd.backend(**BACKENDS[backend_name]):
        yield


def compile_with_own_buffers(function, operands):
    """XLA would lend a result's memory to smaller temporaries, and a sanitizer could not see where
    those end. Memory that holds a donated operand until the end cannot be lent.
    """
    function = jax.jit(jax.vmap(function))
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), function.eval_shape(*operands))
    add = lambda zeros, operands: jax.tree.map(jnp.add, zeros, function(*operands))
    program = jax.jit(add, donate_argnums=0)
    return lambda operands: jax.device_get(program(jax.device_put(zeros), operands))


def specified_parts(results, elements):
    """Flat arrays of those batch elements, without the padding of sparse results."""
    parts = []
    for x in jax.tree.leaves(results, is_sparse):
        if is_sparse(x):
            stored = ~padding_of(x)[elements]
            parts += [stored.sum(-1), x.data[elements][stored], x.indices[elements][stored]]
        else:
            parts.append(x[elements])
    return parts


def assert_unharmed(got, want, elements, label):
    for x, y in zip(specified_parts(got, elements), specified_parts(want, elements), strict=True):
        if not np.array_equal(x, y):
            np.testing.assert_allclose(x, y, 1e-3, 1e-3, equal_nan=False, err_msg=label)


def run_unless_refused(run, operands):
    try:
        return run(operands)
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not any(refusal in str(error) for refusal in REFUSALS):
            raise
        return None


def check_corruptions(rng, run, operands, corruptions):
    want, refused = run(operands), 0
    junk = jax.tree.map(functools.partial(with_junk_in_padding, rng), operands, is_leaf=is_sparse)
    assert_unharmed(run(junk), want, np.s_[:], "junk in the padding")
    for name in corruptions:
        got = run_unless_refused(run, corrupted(rng, junk, CORRUPTIONS[name]))
        if got is None:
            refused += 1
        else:
            assert_unharmed(got, want, np.s_[1::2], name)
    assert refused < len(corruptions), "no corrupt operand got as far as the last kernel"
    assert_unharmed(run(operands), want, np.s_[:], "sound operands again")


@pytest.mark.parametrize(("family", "layout", "backend_name"), cases(jax.default_backend()))
def test_corrupt_buffers_harm_only_their_own_results(family, layout, backend_name, request):
    rng = np.random.default_rng(0)
    with chosen(layout, backend_name):
        function, operands = family(rng, layout)
        run = compile_with_own_buffers(function, operands)
        check_corruptions(rng, run, operands, [*CORRUPTIONS] * request.config.option.draws)


def eager_product(operands):
    """Concrete operands have a kernel of their own, which compiles for each size of result."""
    return jax.device_get(operands[0] @ operands[1])


def test_corrupt_buffers_in_an_eager_sparse_product(request):
    rng, layout = np.random.default_rng(0), LAYOUTS[0]
    operands = layout.array(rng), _right_factor(rng, layout, layout.rows)
    check_corruptions(rng, eager_product, operands, [*CORRUPTIONS] * request.config.option.draws)


@pytest.mark.parametrize("platform", native.PLATFORMS)
def test_every_handler_is_reached(platform, monkeypatch):
    """Lowering tells, so this needs the platform's module but not its hardware."""
    unreached, call = set(native.modules[platform].handlers), native.call
    if not unreached:
        pytest.skip(f"the {platform} module is {native.modules[platform].status}")

    def note(target, *args, **kwargs):
        unreached.discard(target)
        return call(target, *args, **kwargs)

    monkeypatch.setattr(native, "call", note)
    rng = np.random.default_rng(0)
    # The cache of compiled programs would hide a product of a size that it has seen.
    nse = 23 + native.PLATFORMS.index(platform)
    eager_product([LAYOUTS[4].array(rng, (19, 19), nse) for _ in range(2)])
    by_turns = lambda case: FAMILIES[case[0]][0].index(case[1])
    for family, layout, backend_name in sorted((x.values for x in cases(platform)), key=by_turns):
        with chosen(layout, backend_name):
            function, operands = family(rng, layout)
            jax.jit(jax.vmap(function)).trace(*operands).lower(lowering_platforms=(platform,))
        if not unreached:
            break
    assert not unreached, "add an operation that uses each of these to a family"
