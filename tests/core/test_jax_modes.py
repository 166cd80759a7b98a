"""JAX's strict modes, exports, negative axes, and what its errors and derivatives carry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values

import ndsparse as nd

X = np.float32([[1, 0, 2], [0, 0, 3], [4, 5, 0]])


def everyday_work(xp, a, v):
    mixed = xp.concatenate([a + a.T, a * a])[1:5].reshape(3, 4)
    totals = a.sum(1)
    return [
        xp.tril(xp.roll(mixed, 1, 1) @ mixed.T),
        xp.sort(xp.pad(xp.cumsum(a, 0), 1)),
        xp.stack([a, a]).var((0, 2)) + a.max(0) + a.mean(),
        totals / totals,
        (a / a.sum(1, keepdims=True)).at[0, 1].set(7.0),
        xp.einsum("ij,j->ij", a, v),
    ]


@pytest.mark.parametrize(
    "mode",
    [
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.debug_nans(True),
        lambda: jax.transfer_guard("disallow"),
    ],
    ids=["rank", "dtype", "nans", "transfers"],
)
def test_strict_modes(cls, mode):
    v, loss = jnp.arange(3.0), lambda a, v: nd.matmul(nd.softmax(a), v, reduce="max").sum()
    with jax.numpy_rank_promotion("allow"):
        expected = everyday_work(jnp, jnp.asarray(X), v)
    gradient = nd.grad(loss)(cls.fromdense(X), v)
    with mode():
        a = cls.fromdense(X)
        results = everyday_work(nd, a, v), jax.jit(nd.grad(loss))(a, v)
        assert "stored=5" in repr(a.T) and a.to_scipy().nnz == 5
    assert_same(results, (expected, gradient))


def test_strict_promotion_still_applies_to_the_users_operands():
    a, b = nd.asarray(X), nd.asarray(X, np.int32)
    with jax.numpy_dtype_promotion("strict"):
        for function in (nd.add, nd.multiply, nd.matmul):
            with pytest.raises(ValueError, match="strict"):
                function(a, b)


def test_vmap_refuses_a_negative_axis_that_it_would_misread(cls):
    x = dense_values((2, 2, 3, 3))
    a = cls.fromdense(x, n_batch=2)
    with pytest.raises(ValueError, match=r"negative axis|axis -3"):
        jax.vmap(lambda a: a.sum(), -3)(a)
    with pytest.raises(ValueError, match=r"negative axis|axis -3"):
        jax.vmap(lambda a: {"a": a}, out_axes={"a": -3})(a)
    beside = jax.vmap(lambda a, v: (a, a @ v), (1, -1), (1, -1))(a, jnp.ones((3, 2)))
    assert_same(beside, (x, np.moveaxis(x.sum(-1), 1, -1)), dense=[1])


def test_vmap_counts_from_the_end_of_a_shared_pattern(cls):
    a = cls.fromdense(X)
    family = a.with_data(jnp.ones((2, 4, a.nse)))
    assert jax.vmap(lambda a: a, -3, -4)(family).shape == (4, 2, 3, 3)


def test_exported_functions_serialise(cls):
    a = cls.fromdense(X)
    operands = a, a.prepare().fix_pattern(), a.with_data(a.data[None] * jnp.ones((2, 1))), a.pattern
    operands += (nd.ProductPlan(a, a), nd.CSR.fromdense(X))

    def function(a, fixed, shared, pattern, plan, legacy):
        return 2 * fixed, shared.mT, pattern.with_data(a.data), plan(a.data, a.data), legacy @ X

    with nd.backend("portable"):
        stored = jax.export.export(jax.jit(function))(*operands).serialize()
    results = jax.export.deserialize(stored).call(*operands)
    assert_same(results, (2 * X, np.stack([X.T, X.T]), X, X @ X, X @ X), dense=[4])


def test_an_export_may_have_a_symbolic_batch(cls):
    (size,) = jax.export.symbolic_shape("b")
    batch = cls.fromdense(np.stack([X, X.T]), n_batch=1)
    spec = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    with nd.backend("portable"):
        exported = jax.export.export(jax.jit(lambda a: a @ X))(spec)
    assert_same(exported.call(batch), np.stack([X, X.T]) @ X, dense=True)


def test_a_linearised_function_pairs_every_tangent(cls):
    a = cls.fromdense(X)
    primal, linear = jax.linearize(lambda a: 2 * a, a)
    assert_same(linear(nd.as_tangent(a)), 2 * X)
    del primal
    assert_same(linear(nd.as_tangent(3 * a)), 6 * X)


def test_a_cotangent_never_takes_another_arrays_indices(cls):
    identity, flipped = cls.fromdense(np.eye(2)), cls.fromdense(np.eye(2)[::-1])
    leaves, structure = jax.tree.flatten(identity)
    for derivative in (jax.grad(nd.sum, allow_int=True)(flipped), nd.as_tangent(flipped)):
        rebuilt = structure.unflatten(leaves)
        with pytest.raises(TypeError, match="holds no indices"):
            structure.unflatten(jax.tree.leaves(derivative)).todense()
        assert rebuilt.shape == (2, 2)


def test_a_loop_carry_that_grows_names_the_cure():
    with pytest.raises(TypeError, match=r"(?s)nse=5.*compact\(nse"):
        jax.lax.fori_loop(0, 2, lambda _, a: a + a.T, nd.asarray(X))


def test_scipy_is_named_only_where_it_asked():
    with pytest.raises(TypeError, match="todense") as error:
        np.asarray(nd.asarray(X))
    assert "SciPy" not in str(error.value)
    with pytest.raises(TypeError, match="SciPy"):
        scipy.sparse.csr_matrix(X) * nd.asarray(X)


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return "its own ufunc"

    def __array_function__(self, *args, **kwargs):
        return "its own function"


def test_subclasses_of_ndarray_keep_their_overrides():
    a, q = nd.asarray(X), X.view(WithUnits)
    assert a * q == a @ q == np.multiply(a, q) == "its own ufunc"
    assert np.concatenate([a, q]) == "its own function"
    for call in (lambda: nd.multiply(a, q), lambda: nd.asarray(q), lambda: a.with_data(q)):
        with pytest.raises(TypeError, match="WithUnits"):
            call()
    assert_same(a * X.view(np.recarray), X * X)
