"""Sparse arrays under JAX's transformations."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, sparse_from, to_numpy
from jax.test_util import check_grads

import ndsparse as nd

M, X = dense_values((2, 3, 4, 5)), dense_values((2, 3, 5, 2), density=1, seed=1)


def test_vmap_over_plain_nested_and_mapped_axes(cls):
    a = sparse_from(M, 2, format=cls.format)
    assert_same(jax.vmap(jax.vmap(nd.matmul))(a, X), M @ X, dense=True)
    assert_same(jax.vmap(nd.matmul, (1, None), 1)(a, X[:, 0]), M @ X[:, :1], dense=True)
    assert_same(
        jax.vmap(nd.matmul, (None, 3), 3)(a, X[..., None, :].transpose(0, 1, 2, 4, 3)),
        (M @ X)[..., None],
        dense=True,
    )
    axes = jax.tree.map(lambda _: 0, (a, X))
    assert_same(jax.vmap(nd.matmul, axes)(a, X), M @ X, dense=True)
    assert_same(jax.vmap(lambda a: a.mT)(a), M.mT)


def test_vmap_never_copies_a_shared_pattern(cls):
    one = sparse_from(M[0, 0], format=cls.format)
    a = one.with_data(dense_values((2, 3, one.nse), density=1))
    product = jax.vmap(jax.vmap(nd.matmul))
    assert_same(product(a, X), to_numpy(a) @ X, dense=True)
    assert f"i32[2,3,{one.nse}" not in str(jax.make_jaxpr(product)(a, X))
    assert_same(jax.vmap(lambda a: a * 2, 1, 1)(a), 2 * to_numpy(a))
    assert_same(jax.lax.map(lambda a: a @ X[0], a.unshare()), to_numpy(a) @ X[0], dense=True)


@pytest.mark.parametrize("in_axis", [0, 1])
def test_mapping_the_entry_axis_is_refused(in_axis):
    a = sparse_from(M[0, 0]) if in_axis == 0 else sparse_from(M[0], 1)
    # The seal has only the batch axes, so JAX itself refuses the others.
    with pytest.raises(ValueError, match=f"along axis {in_axis}"):
        jax.vmap(nd.todense, in_axis)(a)
    with pytest.raises(ValueError, match="only map batch axes"):
        jax.vmap(nd.todense, in_axis)(a.fix_pattern())


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_derivatives_to_second_order(cls, dtype, x64):
    a = sparse_from(dense_values((2, 3, 4), dtype), 1, format=cls.format)
    values, x = dense_values(a.data.shape, dtype, 1), dense_values((4, 2), dtype, 1, seed=1)

    @jax.jit
    def function(values, x):
        b = a.with_data(values)
        y = nd.addmm(x[:3], b, x, alpha=2.0, beta=0.5)
        return nd.sampled_matmul(y, x.T, pattern=b).mT @ y

    check_grads(function, (values / 4, x / 4), order=2, eps=1e-6, rtol=1e-4)


@pytest.mark.parametrize("width", [1, 8])
def test_gradients_live_on_the_pattern(cls, backend, width):
    m, x = dense_values((4, 5), density=0.8), dense_values((3, 5, width), density=1, seed=1)
    a = sparse_from(m, format=cls.format)
    loss = lambda tree: jnp.sin(tree["a"] @ tree["x"]).sum()
    value, got = nd.value_and_grad(loss)({"a": a, "x": x})
    want_value, want = jax.value_and_grad(loss)({"a": m, "x": x})
    assert_same(
        [value, got["a"], got["x"]], [want_value, want["a"] * (m != 0), want["x"]], 1e-4, dense=[2]
    )
    assert got["a"].indices is a.indices and not got["a"].data[-2:].any()


def test_integer_arrays_may_sit_among_the_parameters():
    loss = lambda tree: (tree["a"] @ tree["x"]).sum()
    got = nd.grad(loss, allow_int=True)({"a": nd.eye(2, dtype=int), "x": jnp.ones(2)})
    assert got["a"].dtype == jax.dtypes.float0 and got["x"].tolist() == [1, 1]


def test_a_cotangent_from_jax_names_the_way_to_its_indices(cls):
    a = sparse_from(M[0, 0], format=cls.format)
    (cotangent,) = jax.vjp(nd.sum, a)[1](jnp.float32(2))
    uses = [nd.todense, nd.sum, lambda g: g @ X[0, 0], lambda g: a - g, lambda g: nd.stack([a, g])]
    uses += [lambda g: g.to_bcsr().sum(), lambda g: g.mT.data]
    for use in (*uses, *map(jax.jit, uses), type(a).to_scipy):
        with pytest.raises(TypeError, match=r"with_data\(derivative.data\)"):
            use(cotangent)
    assert f"nse={a.nse}" in repr(cotangent)
    assert_same(a.with_data(cotangent.data), 2 * (M[0, 0] != 0), dtype=np.float32)


def test_a_tangent_never_takes_the_indices_of_another_threads_primal():
    ours, theirs = sparse_from(np.eye(2)), sparse_from(np.eye(2)[::-1])
    # As after `jvp`: flattened in one trace, and rebuilt in another.
    trees = []
    jax.eval_shape(lambda a: trees.append(jax.tree.structure(a)), ours)
    (tree,) = trees
    primal = tree.unflatten(jax.tree.leaves(ours))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(tree.unflatten, jax.tree.leaves(theirs)).result()
    tangent = tree.unflatten(jax.tree.leaves(nd.as_tangent(ours)))
    assert_same([primal, tangent, other], [ours, ours, theirs])


def test_padding_keeps_nan_out_of_gradients():
    a = sparse_from(np.diag([4.0, 9.0]))
    gradient, scale = nd.grad(lambda a, s: (nd.sqrt(a) * s).sum(), (0, 1))(a, 2.0)
    assert_same([gradient.data, scale], [np.array([1 / 2, 1 / 3, 0, 0]), 5.0], dense=True)


@pytest.mark.parametrize("jacobian", [nd.jacfwd, nd.jacrev])
def test_jacobians(jacobian):
    m, x = dense_values((2, 3, 2), density=0.7), dense_values((2,), density=1, seed=1)
    function = lambda a, x: (a @ x, a * x[None, None])
    got = jax.jit(jacobian(function, (0, 1)))(sparse_from(m, 1, format="bcsr"), x)
    want = jax.jacfwd(function, (0, 1))(m, x)
    assert_same(got, [(np.asarray(for_a) * (m != 0), for_x) for for_a, for_x in want], dense=[1])


@pytest.mark.parametrize("nse", [0, 1])
def test_the_jacobian_of_a_fill_value_raises_under_jit(nse):
    jacobian = jax.jit(nd.jacfwd(lambda s, a: a + s))
    with pytest.raises(Exception, match="Jacobian of a fill value"):
        jax.block_until_ready(jacobian(1.0, nd.zeros((2, 2), nse=nse)))


def test_scan_remat_and_loop_carries(cls):
    m = dense_values((3, 4, 4))
    a, x = sparse_from(m, 1, format=cls.format), np.ones(4, np.float32)
    chain = lambda a: jax.lax.scan(jax.checkpoint(lambda h, s: (jnp.tanh(s @ h / 4), None)), x, a)[
        0
    ].sum()
    assert_same(nd.grad(chain)(a), jax.grad(chain)(m) * (m != 0))
    assert_same(jax.lax.fori_loop(0, 3, lambda _, a: a.mT, a), m.mT)


def test_gradient_descent_is_a_valid_carry(cls):
    m = dense_values((4, 4))
    descend = lambda _, a: a - 0.25 * nd.grad(lambda a: (a * a).sum())(a)
    a = sparse_from(m, format=cls.format)
    assert descend(0, a).nse == a.nse
    assert_same(jax.lax.fori_loop(0, 3, descend, a), m / 8)


def test_a_lazy_transpose_leaks_no_tracer():
    a = sparse_from(M[0, 0])
    view = a.T
    with jax.checking_leaks():
        assert_same(jax.jit(lambda s: view * s)(2.0), 2 * M[0, 0].T)
        twice = jax.jit(lambda a: (t := a.T, jax.lax.map(lambda s: (t * s).sum(), jnp.ones(2)))[0])
        assert_same([view, twice(a)], [M[0, 0].T] * 2)


def test_the_back_end_is_part_of_the_jit_cache_key():
    function, args = jax.jit(nd.matmul), (nd.eye(3), np.ones(3, np.float32))
    assert "@ndsparse_" in function.lower(*args).as_text()
    with nd.backend("portable"):
        assert "@ndsparse_" not in function.lower(*args).as_text()


def test_export_with_the_portable_back_end(cls):
    a, x = sparse_from(M[0], 1, format=cls.format), X[0]
    leaves, tree = jax.tree.flatten(a)
    function = jax.jit(lambda leaves, x: (jax.tree.unflatten(tree, leaves).mT * 2).mT @ x)
    with nd.backend("portable"):
        exported = jax.export.export(function)(leaves, x)
    assert_same(exported.call(leaves, x), 2 * M[0] @ x, dense=True)
