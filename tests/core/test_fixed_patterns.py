"""Arrays whose only leaves are values, under the JAX tools that do arithmetic on every leaf."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from helpers import assert_same, dense_values, sparse_from
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree

import ndsparse as nd

X, Y = dense_values((4, 4)), dense_values((4, 4), seed=1)
STORED, V = X != 0, np.float32([1, 2, 3, 4])
half_square = lambda a: (a * a).sum() / 2
is_fixed = lambda a: all(leaf.dtype.kind != "i" for leaf in jax.tree.leaves(a))


@pytest.fixture(params=["bcoo", "bcsr"])
def plain(request):
    """With NaN in its padding, which no norm may see."""
    return sparse_from(X, format=request.param)


@pytest.fixture
def a(plain):
    return plain.fix_pattern()


def test_only_values_are_leaves(plain, a):
    assert [leaf.shape for leaf in jax.tree.leaves(a)] == [(a.nse,)]
    assert (
        isinstance(a, type(plain)) and a.fix_pattern().data is a.data and a.nbytes == plain.nbytes
    )
    assert repr(a) == repr(plain) and "None" in repr(jax.tree.map(lambda _: None, a))
    assert jax.tree.structure(a.unfix_pattern()) == jax.tree.structure(plain)
    for result in (a, a.unfix_pattern(), pickle.loads(pickle.dumps(a)), a.copy()):
        assert_same(result, X)
    assert jax.tree.structure(pickle.loads(pickle.dumps(a))) == jax.tree.structure(a)


def test_traced_indices_cannot_be_fixed(plain):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda a: a.fix_pattern())(plain)


def test_equal_patterns_share_one_compilation(cls):
    traces = []
    total = jax.jit(lambda a: traces.append(a) or (a @ V).sum())
    for x in (X, 2 * X, X.T):
        assert total(cls.fromdense(x, nse=12).fix_pattern()) == (x @ V).sum()
    assert len(traces) == 2


def test_padding_does_not_tell_patterns_apart():
    a, b = (nd.BCOO(([1.0, 0.0], [[0], [end]]), shape=(3,)).fix_pattern() for end in (3, 7))
    assert jax.tree.structure(a) == jax.tree.structure(b)


SAME_PATTERN = {
    "scale": (lambda a: 2 * a, 2 * X),
    "sum": (lambda a: a + a * a, X + X * X),
    "dense factor": (lambda a: a * Y, X * Y),
    "shift": (lambda a: a + 1, X + 1),
    "rows": (lambda a: a / (1 + abs(a).sum(1, keepdims=True)), X / (1 + abs(X).sum(1)[:, None])),
    "values": (lambda a: a.with_data(a.data - 1), (X - 1) * STORED),
    "map": (lambda a: a.map_values(jnp.cos), np.cos(X) * STORED),
    "twice transposed": (lambda a: a.T.T, X),
    "new axis": (lambda a: a[None], X[None]),
    "update": (lambda a: a.at[0].multiply(2), X * np.float32([[2], [1], [1], [1]])),
    "sampled": (lambda a: nd.sampled_matmul(Y, Y, a), Y @ Y * STORED),
    "masked product": (lambda a: nd.sampled_matmul(a, a, a), X @ X * STORED),
    "gather": (lambda a: nd.gather(Y, a), Y * STORED),
    "sparsify": (nd.sparsify(jnp.sin), np.sin(X)),
    "prepare": (lambda a: a.prepare(), X),
    "formats": (lambda a: a.to_bcsr().to_bcoo(), X),
    "own gradient": (nd.grad(half_square), X),
}


@pytest.mark.parametrize("name", SAME_PATTERN)
def test_results_on_the_same_pattern_stay_fixed(a, name):
    function, expected = SAME_PATTERN[name]
    for result in (function(a), jax.jit(function)(a)):
        assert is_fixed(result)
        assert_same(result, expected)


def test_index_work_happens_while_tracing(cls):
    a, b = (cls.fromdense(x).fix_pattern() for x in (X, Y))

    def chain(xp, a, b):
        mixed = xp.concatenate([a + b.T, a * b])[np.array([7, 0, 2, 2])]
        return xp.tril(xp.stack([mixed @ a, b]).reshape(8, 4)[1:6]).sum(0)

    traced = jax.jit(lambda a, b: chain(nd, a, b)).trace(a, b)
    kernels = set(re.findall(r"ndsparse_(\w+)", str(traced.jaxpr)))
    assert kernels <= {"take", "take_runs", "join", "segment_reduce", "scatter_reduce", "spgemm"}
    assert set(re.findall(r":(\w+)\[[\d,]*\] = ndsparse_", str(traced.jaxpr))) == {"f32"}
    assert_same(traced.lower().compile()(a, b), chain(np, X, Y))


def test_jax_differentiates_it_directly(a):
    assert_same(jax.grad(half_square)(a), X)
    np.testing.assert_array_equal(jax.hessian(half_square)(a).data.data, np.diag(a.stored_mask()))
    value, tangent = jax.jvp(lambda a: a * a, (a,), (a,))
    assert_same([value, tangent], [X * X, 2 * X * X])
    assert_same(jax.vjp(lambda a: a @ V, a)[1](jnp.ones(4))[0], STORED * V)


def test_arithmetic_on_leaves(a):
    assert_same(jax.tree.map(jnp.add, a, a), 2 * X)
    assert_same(jax.tree.map(jnp.zeros_like, a), 0 * X)
    flat, unravel = ravel_pytree({"a": a})
    assert_same(unravel(3 * flat)["a"], 3 * X)


def test_optax_with_clipping(a):
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1))
    updates, _ = jax.jit(optimiser.update)(jax.grad(half_square)(a), optimiser.init(a))
    assert_same(optax.apply_updates(a, updates), X - X / np.linalg.norm(X))


def test_flax(a):
    # Flax reaches into JAX, so it may not import until it has caught up with the newest one.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self):
            self.weights = nnx.Param(a)

    @nnx.jit
    def step(layer, optimiser):
        loss = lambda layer: half_square(layer.weights.get_value())
        optimiser.update(layer, nnx.grad(loss)(layer))

    layer = Layer()
    step(layer, nnx.Optimizer(layer, optax.sgd(0.5), wrt=nnx.Param))
    assert_same(layer.weights.get_value(), X / 2)


def test_equinox(a):
    import equinox as eqx

    class Layer(eqx.Module):
        weights: nd.SparseArray

    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: half_square(m.weights)))(Layer(a))
    assert_same(eqx.apply_updates(Layer(a), gradient).weights, 2 * X)
    ensemble = eqx.filter_vmap(lambda s: Layer(s * a))(jnp.arange(2.0))
    assert_same(
        eqx.filter_vmap(lambda m: m.weights @ V)(ensemble), np.stack([0 * V, X @ V]), dense=True
    )


def test_ode_solvers(a):
    import diffrax

    term = diffrax.ODETerm(lambda t, y, _: -y)
    solved = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.01, a).ys
    assert_same(solved, X[None] * np.exp(np.float32(-1)), 1e-3)
    assert_same(odeint(lambda y, t: -y, a, jnp.arange(2.0))[1], X * np.exp(np.float32(-1)), 1e-3)
    flow = lambda a: odeint(lambda y, t, a: a @ y / 8, V, jnp.arange(2.0), a)[1].sum()
    slope = scipy.linalg.expm_frechet(X / 8, X / 8, compute_expm=False) @ V
    assert np.isclose((jax.grad(flow)(a) * a).sum(), slope.sum(), rtol=1e-3)


@pytest.mark.parametrize("check_vma", [False, True])
def test_psum(a, check_vma):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("i",))
    share = lambda a, s: jax.lax.psum(s.sum() * a, "i")
    specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P()}
    summed = jax.shard_map(share, mesh=mesh, check_vma=check_vma, **specs)
    assert_same(jax.jit(summed)(a, np.ones(4, np.float32)), 4 * X)


def test_donation_spares_the_pattern(plain, a):
    kept, step = 2 * a, jax.jit(lambda a, b: (a + b, b), donate_argnums=(0, 1))
    assert_same(step(3 * a, 4 * a), (7 * X, 4 * X))
    for donated in (plain, kept.unfix_pattern()):
        jax.jit(lambda a: jax.tree.map(jnp.flip, a), donate_argnums=0)(donated)
    assert_same(a, X)


def test_checkpoints(a, tmp_path):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"a": a})
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "step", {"a": 0 * a})["a"], X)


def test_loops_and_batches_of_values(a):
    assert_same(jax.lax.fori_loop(0, 3, lambda _, b: b + jax.grad(half_square)(b), a), 8 * X)
    family = jax.vmap(lambda s: s * a)(jnp.arange(3.0))
    assert is_fixed(family)
    assert_same(jax.vmap(jax.grad(half_square))(family), np.stack([0 * X, X, 2 * X]))
    assert_same(
        jax.lax.scan(lambda h, m: (h + m @ V, None), 0 * V, family)[0], 3 * X @ V, dense=True
    )


def test_a_pattern_for_each_batch_element(cls):
    x = np.stack([X, Y, X, Y])
    batch = cls.fromdense(x, n_batch=1).fix_pattern()
    assert_same(jax.grad(half_square)(batch), x)
    assert_same(jax.vmap(lambda a: a @ V)(batch), x @ V, dense=True)
    assert is_fixed(jax.vmap(lambda s: s * batch)(jnp.ones(2)))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("i",))
    on_host = jax.device_get(batch)
    assert_same(nd.map_shards(lambda a: a @ V, mesh, "i")(on_host), x @ V, dense=True)
    with pytest.raises(ValueError, match="unfix_pattern"):
        jax.lax.map(lambda a: a @ V, batch)


def test_layers_take_it():
    x = nd.BCOO.fromdense(X[..., None], n_dense=1).fix_pattern()
    kernel = Y[:3, :3, None, None]
    expected = jax.lax.conv(X[None, None], Y[None, None, :3, :3], (1, 1), "SAME")[0, 0] * STORED
    layers = [
        lambda x: nd.conv(x, kernel, submanifold=True),
        lambda x: nd.conv(x, kernel, pattern=x),
        lambda x: nd.conv_transpose(x, kernel, pattern=x),
        lambda x: nd.ConvPlan(x, (3, 3), submanifold=True)(x, kernel),
    ]
    for layer in layers:
        for result in (layer(x), jax.jit(layer)(x)):
            assert is_fixed(result)
            assert_same(result, expected[..., None])
    pooled = jax.jit(lambda x: nd.pool(x, (2, 2, 1), "sum"))(x)
    assert_same(pooled, X.reshape(2, 2, 2, 2, 1).sum((1, 3)))
