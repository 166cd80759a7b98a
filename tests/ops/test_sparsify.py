import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, sparse_from, to_numpy
from jax import lax

import ndsparse as nd

pytestmark = pytest.mark.jax_facing

X, Y = dense_values((4, 5)), dense_values((4, 5), seed=1)
W = dense_values((5, 3), density=1, seed=2)
FULL = dense_values((4, 5), density=1, seed=3)
ROWS = np.array([3, 0, 3])
HUGE = 2**30


def is_sparse(x):
    return isinstance(x, nd.SparseArray)


def check(f, *args, sparse=True):
    """Compare with `f` on dense arguments. `sparse` says whether all results are, or none."""
    got = jax.jit(nd.sparsify(f))(*args)
    want = jax.jit(f)(*(to_numpy(x) if is_sparse(x) else x for x in args))
    assert_same(got, want, dense=not sparse)
    return got


def check_gradient(f, a, *others):
    """The gradients of a weighted sum of `f`; the one for `a` lies on its pattern."""

    def loss(*args):
        result = nd.todense(f(*args))
        return (result * jnp.cos(jnp.arange(result.size)).reshape(result.shape)).sum()

    argnums = tuple(range(1 + len(others)))
    got = jax.jit(nd.grad(nd.sparsify(loss), argnums))(a, *others)
    want = jax.jit(jax.grad(loss, argnums))(to_numpy(a), *others)
    assert_same(got, (np.where(to_numpy(a), want[0], 0), *want[1:]), 1e-4, dense=argnums[1:])


def huge_matrix():
    cells = [[0, 0], [5, HUGE - 1], [7, 7], [HUGE - 1, 3]]
    return nd.BCOO((jnp.array([1.0, 2, 4, 8]), jnp.array(cells)), shape=(HUGE, HUGE))


SPARSE_RESULTS = {
    "unary": lambda a, b: (
        jnp.sin(a),
        -abs(a),
        a**3,
        jnp.exp(a),
        a.astype(jnp.int8),
        (1j * a).imag,
    ),
    "binary": lambda a, b: (a + b, a * b, jnp.maximum(a, b), a - 2, a / 2, a < b, a == 0),
    "integer_division": lambda a, b: (lax.div(a.astype(int), 3), a.astype(int) // 3),
    "with_dense": lambda a, b: (a * FULL, a / FULL[:1], jnp.where(FULL > 0, a, 0)),
    "where": lambda a, b: (jnp.where(a > 0, FULL, 0), jnp.where(a > 0, b, -1), jax.nn.relu(a)),
    "masks": lambda a, b: (jnp.tril(a), a * jnp.eye(4, 5).T.T, jnp.where(jnp.tri(4, 5, 1), a, b)),
    "sparse_broadcast": lambda a, b: jnp.where((s := b.sum(1, keepdims=True)) > 0, a / s, 0),
    "reduce": lambda a, b: (a.sum(0), a.max(1), a.prod(0), (a > 0).any(1), a.argmin(1)),
    "shape": lambda a, b: (a.T, a.reshape(2, 10), a[::-1], jnp.broadcast_to(a[:, None], (4, 2, 5))),
    "cut": lambda a, b: (a[1:, ::2], a[2], jnp.split(a, [1], 1), jnp.unstack(a[:2])),
    "join": lambda a, b: (jnp.stack([a, b]), jnp.hstack([a, jnp.zeros((4, 2))]), jnp.tile(a, 2)),
    "pad": lambda a, b: (jnp.pad(a, 1), lax.pad(a, 0.0, [(-1, 2, 1), (1, -2, 0)])),
    "gather": lambda a, b: (a[ROWS], a[:, ROWS], jnp.diagonal(a)),
    "scatter": lambda a, b: (a.at[1:3].set(0), a.at[ROWS, 1].add(2.0), a.at[0].subtract(b[1])),
    "order": lambda a, b: (jnp.sort(a), lax.cumsum(a, 1, reverse=True), lax.top_k(a, 2)[0]),
    "product": lambda a, b: jax.device_put(a) @ b.T,
    "pool": lambda a, b: lax.reduce_window(a, -jnp.inf, lax.max, (2, 2), (1, 2), "SAME"),
}


@pytest.mark.parametrize("name", SPARSE_RESULTS)
def test_results_stay_sparse(name):
    formats = ["bcoo", "bcsr"][:: 1 if len(name) % 2 else -1]
    a, b = sparse_from(X, format=formats[0]), sparse_from(Y, format=formats[1])
    check(SPARSE_RESULTS[name], a, b)


def test_dense_results():
    def f(a, d):
        products = a @ W, d.T @ a, jnp.exp(a) * d
        return products, a + d, a + jnp.ones(a.shape), nd.todense(a), a.mean(), a[1, 2]

    check(f, sparse_from(X, format="bcsr"), FULL, sparse=False)


def test_masks_on_batch_and_dense_axes(implicit_ranks):
    def f(a, lengths):
        mask = jnp.arange(4)[:, None] < lengths[:, None, None] + jnp.arange(2)
        return jnp.where(mask, a, 0)

    check(f, sparse_from(dense_values((3, 4, 2)), 1, 1), jnp.array([1, 4, 0]))


def test_masks_are_never_built(implicit_ranks):
    def f(a, k):
        ahead = jnp.arange(HUGE)[:, None] - jnp.arange(HUGE)
        band = jax.nn.relu(ahead) + jax.nn.relu(-ahead) < k
        return jnp.trace(a), jnp.triu(a, 1).sum(), (a * ~band.T).sum(), jax.nn.relu(a - 3 * a).sum()

    assert_same(jax.jit(nd.sparsify(f))(huge_matrix(), 5), (5.0, 2.0, 10.0, 0.0))


def test_a_mask_over_a_fill_value_raises_instead_of_going_dense():
    with pytest.raises(ValueError, match="fill value of zero"):
        nd.sparsify(lambda a: jnp.tril(jnp.exp(a)))(huge_matrix())


def test_traced_indices_that_leave_the_array():
    def f(a, i):
        reads = a[i], a.at[i].get(mode="fill", fill_value=0), jnp.take_along_axis(a, i[:, None], 1)
        windows = lax.dynamic_slice(a, i[:2], (2, 3)), lax.dynamic_update_slice(a, W[:2], i[:2])
        return reads, windows, a[i[0]], a.at[i].max(FULL)

    check(f, sparse_from(X), jnp.array([9, -1, 1, 1]))


def test_a_slice_out_of_range_raises_for_an_array_without_capacity():
    take = jax.jit(nd.sparsify(lambda a, rows: jnp.take(a, rows, 0)))
    assert_same(take(nd.zeros((3, 4)), jnp.array([2])), np.zeros((1, 4)))
    with pytest.raises(Exception, match="fill_value=0"):
        jax.block_until_ready(take(nd.zeros((3, 4)), jnp.array([9])))


def test_concrete_indices_that_leave_the_array():
    a, rows = sparse_from(X), np.array([1, 9])
    f = lambda a: a.at[rows].add(1.0)
    assert_same(nd.sparsify(f)(a), f(jnp.asarray(X)))
    with pytest.raises(ValueError, match="fill_value=0"):
        nd.sparsify(lambda a: jnp.take(a, rows, 0))(a)


def test_concrete_indices_size_results_exactly_under_jit():
    a = sparse_from(X)
    rows = jax.eval_shape(lambda v: nd.sparsify(lambda a: a[ROWS])(a.with_data(v)), a.data)
    assert rows.nse == np.count_nonzero(X[ROWS])


def test_convolution():
    x, kernel = dense_values((2, 4, 6), density=0.2), dense_values((6, 2, 3), density=1)
    options = {"rhs_dilation": (2,), "feature_group_count": 2}
    f = lambda x: lax.conv_general_dilated(x, kernel, (2,), [(2, 1)], **options)
    check(f, sparse_from(x, 1))


def test_missing_rule_names_the_primitive_the_line_and_the_way_out():
    line = inspect.currentframe().f_lineno + 1
    f = lambda a: jnp.fft.fft(a)
    with pytest.raises(NotImplementedError, match=rf"'fft'.*test_sparsify.py:{line}.*todense"):
        nd.sparsify(f)(sparse_from(X))
    check(lambda a: f(jax.jit(nd.todense)(a)), sparse_from(X), sparse=False)
    with pytest.raises(NotImplementedError, match="this use of the primitive 'scatter"):
        nd.sparsify(lambda a: a.at[0].apply(jnp.cos))(sparse_from(X))


def test_arguments_are_pytrees_with_static_leaves():
    f = lambda p, *, axis: {"out": p["function"](p["a"]).sum(axis), "key": jax.random.key(0)}
    got = nd.sparsify(f, use_tracer=True)({"a": sparse_from(X), "function": jnp.abs}, axis=1)
    assert_same(got["out"], abs(X).sum(1))


def test_branches_may_differ_in_format_capacity_and_fill():
    branches = [lambda a, b: a, lambda a, b: jnp.cos(a + b), lambda a, b: jnp.zeros_like(a)]
    f = lambda i, a, b: lax.switch(i, branches, a, b)
    compiled, a, b = jax.jit(nd.sparsify(f)), sparse_from(X, format="bcsr"), sparse_from(Y, 1)
    for i, want in enumerate([X, np.cos(X + Y), 0 * X]):
        got = compiled(i, a, b)
        assert is_sparse(got)
        assert_same(got, want)
    check(lambda p, a: lax.cond(p, lambda: a, lambda: a + FULL), True, a, sparse=False)


KEEP_THE_PATTERN = {
    "cond": lambda a: lax.cond(a.sum() > 0, lambda: (a, 2 * a), lambda: (-a, jnp.zeros_like(a))),
    "while": lambda a: lax.while_loop(
        lambda c: abs(c[0]).sum() < 500, lambda c: (2 * c[0], c[0] + c[1]), (a, a)
    ),
    "scan": lambda a: lax.scan(lambda c, s: ((c[1], c[0] + s * a), None), (a, a), W[0])[0],
    "remat": jax.checkpoint(lambda a: (jnp.sin(a), a * a)),
}


@pytest.mark.parametrize("name", KEEP_THE_PATTERN)
def test_control_flow_returns_the_very_same_indices(name):
    a, f = sparse_from(X, format="bcsr"), KEEP_THE_PATTERN[name]
    got = nd.sparsify(f)(a)
    assert all(x.indices is a.indices and x.indptr is a.indptr for x in got)
    assert_same(got, jax.jit(f)(X))


def test_a_new_pattern_stays_shared_through_a_loop():
    def f(a):
        step = lambda _, c: (flipped := (c[0] * c[1])[::-1], flipped / 2)
        return lax.fori_loop(0, 3, step, (a / 4, a))

    first, second = nd.sparsify(f)(sparse_from(X))
    assert first.indices is second.indices
    assert_same((first, second), jax.jit(f)(X))


def test_carries_grow():
    square = sparse_from(np.eye(6, k=1, dtype=np.float32), spare=0)
    check(lambda a: lax.fori_loop(0, 3, lambda _, c: jnp.roll(c, 1, 0) + c, a), square)
    check(lambda a, n: lax.fori_loop(0, n, lambda _, c: jnp.cos(c.T), a), square, 2)


def test_a_huge_carry_gets_room_for_each_step_or_raises():
    shift = lambda c: lax.pad(c, 0.0, [(0, 0, 0), (1, -1, 0)])
    loop = nd.sparsify(lambda a, n: lax.fori_loop(0, n, lambda _, c: shift(c) + a, a).sum())
    assert loop(huge_matrix(), 9) == 10 * 13 + 2
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="loop carry"):
        jax.block_until_ready(loop(huge_matrix(), jnp.array(9)))


@pytest.mark.parametrize("n_batch", [0, 1])
def test_scan_over_sparse_slices(n_batch):
    def f(xs):
        step = lambda c, x: (jnp.maximum(c, x[0] * x[1]), (x[0] + x[1], c))
        return lax.scan(step, jnp.zeros(5), (xs, jnp.sin(xs)), reverse=True)

    check(f, sparse_from(X, n_batch))


def test_scan_keeps_the_pattern_of_its_slices():
    shared = sparse_from(X).with_data(dense_values((3, sparse_from(X).nse)))
    got = nd.sparsify(lambda xs: lax.map(jnp.tanh, xs))(shared)
    assert got.indices is shared.indices
    assert_same(got, np.tanh(to_numpy(shared)))


def test_scan_over_rows_too_many_to_pad():
    a = nd.eye(3000) * jnp.arange(3000.0)
    sums = jax.jit(nd.sparsify(lambda a: lax.map(jnp.sum, a)))(a)
    assert_same(sums, np.arange(3000), dense=True, dtype=np.float32)


def test_gradient_through_control_flow(implicit_ranks):
    def f(a, w):
        step = jax.checkpoint(lambda c, s: (jnp.sin(c) * s, (c @ w).sum()))
        carry, ys = lax.scan(step, a, w[0])
        return lax.cond(ys[0] > 0, lambda: carry, lambda: -carry) @ w + ys

    check_gradient(f, sparse_from(X), W)


def test_vmap_inside_and_outside():
    x, scales = dense_values((3, 4, 5)), W[0]
    f = lambda a, s: lax.cond(s > 0, lambda: jax.nn.relu(a * s), lambda: jnp.tril(a)) @ W
    a, want = sparse_from(x, 1), jax.jit(jax.vmap(f))(x, scales)
    assert_same(jax.jit(jax.vmap(nd.sparsify(f)))(a, scales), want, dense=True)
    assert_same(jax.jit(nd.sparsify(jax.vmap(f)))(a, scales), want, dense=True)


def test_grad_inside(implicit_ranks):
    loss = lambda w, a: jnp.tanh(jax.nn.relu(a) @ w).sum() + (a[ROWS] * w[:, 0]).sum()
    check(jax.grad(loss), W / 9, sparse_from(X), sparse=False)


def test_inside_shard_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    f = lambda a, w: lax.fori_loop(0, 2, lambda _, c: jnp.tril(2 * c), a) @ w + 1
    x = dense_values((2, 4, 5))
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
    sharded = jax.shard_map(nd.sparsify(f), mesh=mesh, **specs)
    assert_same(jax.jit(sharded)(sparse_from(x, 1), W), 4 * np.tril(x) @ W + 1, dense=True)


@jax.custom_jvp
def rounded_sum(a, b):
    return jnp.round(a + b)


rounded_sum.defjvp(lambda x, t: (rounded_sum(*x), x[0] * t[0] + 3 * t[1]))


@jax.custom_vjp
def clipped_scale(a, s):
    return a * s


clipped_scale.defvjp(
    lambda a, s: (a * s, (a, s)), lambda x, g: (jnp.clip(g * x[1], -0.5, 0.5), 2 * (g * x[0]).sum())
)


def test_custom_rules_are_kept():
    a, s = sparse_from(X), jnp.float32(1.5)
    check_gradient(lambda a, s: rounded_sum(a, a[::-1]) + jax.nn.softplus(a * s), a, s)
    check_gradient(lambda a, s: clipped_scale(a, s) + clipped_scale(a + s, s) * (a != 0), a, s)


@pytest.mark.parametrize(
    "rule",
    [lambda x, g: (g / jnp.linalg.norm(g), 0 * x[1]), lambda x, g: (g * x[1], g)],
    ids=["a norm", "a dense operand"],
)
def test_a_rule_that_needs_the_cotangent_of_absent_cells_raises(rule):
    scale = jax.custom_vjp(lambda a, d: a * d)
    scale.defvjp(lambda a, d: (a * d, (a, d)), rule)
    loss = nd.sparsify(lambda a, d: scale(a, d).sum())
    with pytest.raises(Exception, match="does not store"):
        jax.block_until_ready(nd.grad(loss, (0, 1))(sparse_from(X), jnp.ones(X.shape)))


def test_custom_rule_is_kept_under_grad_of_jit_and_in_second_derivatives():
    a = sparse_from(X)
    total = jax.jit(lambda v, a: nd.sparsify(lambda a: rounded_sum(a, 0 * a).sum())(v * a))
    assert_same(jax.jit(jax.grad(jax.grad(total)))(1.0, a), (X * X).sum())
    stored_zeros = a.with_data(jnp.zeros(a.nse))
    gradient = jax.jit(nd.grad(nd.sparsify(lambda a: jax.nn.relu(a).sum())))
    assert_same(gradient(stored_zeros), 0 * X)


def test_tangent_outside_the_pattern_raises():
    product = jax.custom_jvp(lambda a, b: a * b)
    product.defjvp(lambda x, t: (product(*x), t[0] + t[1]))
    loss = nd.sparsify(lambda a, b: product(a, b).sum())
    for other in (sparse_from(Y), FULL):
        with pytest.raises((RuntimeError, ValueError), match="outside the entries"):
            jax.block_until_ready(jax.jit(nd.grad(loss))(sparse_from(X), other))


def test_tangent_of_a_result_without_capacity_raises():
    product = jax.custom_jvp(lambda a, b: a * b)
    product.defjvp(lambda x, t: (product(*x), t[1]))
    loss = nd.sparsify(lambda a, b: product(a, b).sum())
    with pytest.raises(NotImplementedError, match="outside the entries"):
        jax.jit(nd.grad(loss, 1))(nd.zeros(X.shape), sparse_from(X))


def test_tangent_is_a_sparse_array_in_a_plain_custom_jvp_rule(cls):
    difference = jax.custom_jvp(lambda a, b: (a - b) @ W)
    difference.defjvp(lambda x, t: (difference(*x), 2 * jax.jit(nd.matmul)(t[0] - t[1], W)))
    # Equal static parts, so that only the position in the tree tells the patterns apart.
    a, b = sparse_from(X, format=cls.format), sparse_from(X[::-1], format=cls.format)
    got = jax.jit(nd.grad(jax.jit(lambda a, b: difference(a, b).sum()), (0, 1)))(a, b)
    assert_same(got, (2 * W.sum(1) * (X != 0), -2 * W.sum(1) * (X[::-1] != 0)))


def test_a_rule_returns_a_sparse_tangent():
    rounded = jax.custom_jvp(lambda a: a.round())
    rounded.defjvp(lambda x, t: (rounded(*x), nd.as_tangent(3 * t[0])))
    assert_same(nd.grad(lambda a: rounded(a).sum())(sparse_from(X)), 3 * (X != 0), dtype=np.float32)


def test_other_float0_indices_are_left_alone():
    a = sparse_from(X)
    kept = []
    gradient = jax.grad(lambda a: kept.append(a) or a.sum(), allow_int=True)(a)
    assert jax.tree.leaves(gradient)[1].dtype == jax.dtypes.float0


def made_up(parameters):
    """Values for abstract parameters, since compiling a random initialiser is slow."""
    fill = lambda x: dense_values(x.shape, density=1) / 4 if hasattr(x, "shape") else x
    return jax.tree.map(fill, parameters)


def test_flax_mlp():
    nn = pytest.importorskip("flax.linen")
    model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
    params = made_up(jax.eval_shape(lambda: model.init(jax.random.key(0), X)))
    loss = lambda params, x: model.apply(params, x).var()
    check(jax.value_and_grad(loss), params, sparse_from(X), sparse=False)


def test_equinox_mlp():
    eqx = pytest.importorskip("equinox")
    model = made_up(eqx.filter_eval_shape(lambda: eqx.nn.MLP(5, 2, 8, 1, key=jax.random.key(0))))
    loss = lambda model, x: jax.vmap(model)(x).var()
    gradient = lambda f, x: eqx.filter_jit(eqx.filter_value_and_grad(f))(model, x)
    assert_same(
        gradient(nd.sparsify(loss), sparse_from(X, format="bcsr")), gradient(loss, X), dense=True
    )


def test_agrees_with_jax_experimental_sparse():
    theirs = pytest.importorskip("jax.experimental.sparse")

    def program(module):
        def f(a, b, w):
            doubled = lax.fori_loop(0, 2, lambda _, c: 2 * c, a)
            joined = jnp.concatenate([jnp.sqrt(abs(a)), b * doubled]).reshape(5, 8).T
            return joined @ w, (a + jnp.ones(a.shape)) @ w, module.todense(a - b), a.sum(0)

        def run(*arrays):
            results = module.sparsify(f)(*arrays, W)
            return [hasattr(x, "todense") for x in results], [module.todense(x) for x in results]

        listed = lambda x: (jnp.asarray(x[x != 0]), jnp.asarray(np.argwhere(x)))
        return jax.jit(run)(*(module.BCOO(listed(x), shape=x.shape) for x in (X, Y)))

    assert_same(program(nd), program(theirs), dense=True)
