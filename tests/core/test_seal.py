"""Arithmetic on index leaves raises, moving them works, and values stay in their cells."""

import io
import operator

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same
from jax import tree
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree
from stored_objects import OBJECTS, X, Y

import ndsparse as nd

V = np.float32([1, 10, 100])
BOTH = np.stack([X, Y])
modes = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])

ARITHMETIC = {
    "add": lambda x: tree.map(jnp.add, x, x),
    "scale": lambda x: tree.map(lambda leaf: 2 * leaf, x),
    "with paths": lambda x: tree.map_with_path(lambda _, leaf: leaf - leaf, x),
    "norm": optax.tree.norm,
    "total": lambda x: tree.reduce(operator.add, tree.map(jnp.sum, x)),
    "cast": lambda x: tree.map(lambda leaf: leaf.astype(np.int32), x),
    "flat": lambda x: ravel_pytree(x)[0],
    "optax": lambda x: optax.apply_updates(x, x),
    "psum": lambda x: jax.vmap(lambda _: jax.lax.psum(x, "i"), axis_name="i")(jnp.ones(2)),
    "odeint": lambda x: odeint(lambda y, _: y, x, jnp.arange(2.0)),
}


@pytest.mark.parametrize("name", [name for name in OBJECTS if "fixed" not in name])
def test_arithmetic_on_the_leaves_of_any_object_raises(name):
    x = OBJECTS[name][0]()
    for kind, program in ARITHMETIC.items():
        for run in (program, jax.jit(program)):
            with pytest.raises((TypeError, ValueError, NotImplementedError)) as error:
                run(x)
            # JAX alone words the error for an attribute, which this norm reads.
            assert ("abstract method" if kind == "norm" else "fix_pattern") in str(error.value), (
                kind
            )
    with pytest.raises(TypeError):
        [np.square(leaf) for leaf in tree.leaves(x)]


MOVES = [
    lambda x: x[::-1],
    lambda x: x[np.array([1, 0])],
    lambda x: jnp.concatenate([x, x])[1:],
    lambda x: jnp.stack([x, x])[1],
    lambda x: jnp.roll(x, 1, 0),
    lambda x: jnp.where(True, x, x[::-1]),
    lambda x: jnp.zeros((3, *x.shape), x.dtype).at[1].set(x)[1],
    lambda x: jnp.concatenate([jnp.zeros_like(x[:1]), x[1:]]),
]


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=3), st.booleans())
def test_moving_batch_elements_leaf_by_leaf_moves_them_as_in_numpy(cls, moves, is_jitted):
    def run(x):
        for move in moves:
            x = tree.map(move, x)
        return x

    moved = (jax.jit(run) if is_jitted else run)(cls.fromdense(BOTH, n_batch=1))
    assert_same(nd.validate(moved), run(BOTH))


@modes
def test_leaves_filled_with_a_constant_are_empty_or_raise(cls, mode):
    a = cls.fromdense(X)
    assert_same(
        mode(lambda a: tree.map(jnp.zeros_like, a).at[0, 0].add(1))(a), X == 1, dtype=X.dtype
    )
    assert nd.validate(tree.map(np.zeros_like, a)).count_stored() == 0
    with pytest.raises(Exception, match="with_data"):
        jax.block_until_ready(mode(lambda a: tree.map(jnp.ones_like, a) @ V)(a))


def test_a_seal_outlives_donation_and_deletion(cls):
    double = jax.jit(lambda a, b: (2 * a, 2 * b), donate_argnums=0)
    assert_same(double(cls.fromdense(X), cls.fromdense(Y)), (2 * X, 2 * Y))
    for leaf in tree.leaves(cls.fromdense(X)):
        leaf.delete()
    assert_same(double(cls.fromdense(X), cls.fromdense(Y)), (2 * X, 2 * Y))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_seal_is_sharded_with_its_batch(cls, kind):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("i",), axis_types=(kind,))
    a = nd.shard_batch(cls.fromdense(BOTH, n_batch=1), mesh, "i")
    shardings = tree.map(lambda leaf: leaf.sharding, a)
    double = jax.jit(lambda a: 2 * a, in_shardings=(shardings,), donate_argnums=0)
    with jax.set_mesh(mesh):
        each = lambda a: jax.vmap(lambda m: m @ V)(2 * a)
        assert_same([each(a), jax.jit(each)(a)], [2 * BOTH @ V] * 2, dense=True)
        assert_same(jax.jit(lambda a: jax.lax.fori_loop(0, 2, lambda _, a: 2 * a, a))(a), 4 * BOTH)
        pushed = jax.jit(lambda a: jax.jvp(lambda a: 2 * a, (a,), (nd.as_tangent(a),))[1])(a)
        assert_same(pushed, 2 * BOTH)
        assert_same(double(double(a)), 4 * BOTH)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("axis", [1, 2, -1, -2])
def test_vmap_refuses_other_axes_though_all_sizes_agree(cls, is_fixed, axis):
    # The batch, nse, rows + 1 and the dense axis are all 3.
    one = cls.fromdense(np.float32([[1, 0, 2], [0, 3, 0]]))
    for values, n_dense in ((jnp.ones((3, 3)), 0), (jnp.ones((3, 3, 3)), 1)):
        batch = one.with_data(values, n_dense=n_dense)
        batch = batch.fix_pattern() if is_fixed else batch.unshare()
        with pytest.raises(ValueError, match="vmap"):
            jax.vmap(nd.sum, axis)(batch)
        with pytest.raises(ValueError, match=r"vmap|axis"):
            jax.vmap(lambda a: 2 * a, out_axes=axis)(batch)


@modes
@pytest.mark.parametrize("move", MOVES[:2] + MOVES[4:5])
def test_a_batch_of_fixed_patterns_cannot_be_shuffled_leaf_by_leaf(cls, mode, move):
    batch = cls.fromdense(BOTH, n_batch=1).fix_pattern()
    with pytest.raises((IndexError, ValueError)):
        mode(lambda a: tree.map(move, a))(batch)
    with pytest.raises(IndexError, match="unfix_pattern"):
        mode(lambda a: tree.map(lambda x: x[0], a))(batch)
    stacked = tree.map(lambda x: jnp.stack([x, 2 * x]), batch)
    assert_same(mode(lambda a: tree.map(move, a))(stacked), np.stack([2 * BOTH, BOTH]))
    shifted = tree.map(lambda x: x + 1, batch)
    assert_same(optax.tree.norm(shifted), np.linalg.norm(shifted.data), dense=True)


def test_a_checkpoint_knows_its_sparse_shape(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as store:
        store.save(tmp_path / "w", {"w": nd.eye(5, k=3)})
        store.wait_until_finished()
        for target in (nd.eye(2), tree.map(ocp.utils.to_shape_dtype_struct, nd.eye(2))):
            with pytest.raises(ValueError, match="other sparse axes"):
                store.restore(tmp_path / "w", {"w": target})


def test_a_checkpoint_knows_its_fixed_pattern(cls, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as store:
        store.save(tmp_path / "w", {"w": cls.fromdense(X).fix_pattern()})
        store.wait_until_finished()
        assert_same(
            store.restore(tmp_path / "w", {"w": cls.fromdense(2 * X).fix_pattern()})["w"], X
        )
        with pytest.raises(ValueError, match="pattern_"):
            store.restore(tmp_path / "w", {"w": cls.fromdense(Y).fix_pattern()})


@modes
def test_a_tangent_must_lie_on_the_pattern_of_its_primal(cls, mode):
    a, other = cls.fromdense(X), cls.fromdense(Y)
    push = mode(lambda a, t: jax.jvp(lambda a: a @ V, (a,), (nd.as_tangent(t),))[1])
    pull = mode(lambda a, t: jax.vjp(lambda v: a.with_data(v), a.data)[1](nd.as_tangent(t))[0])
    assert_same(push(a, cls.fromdense(3 * X)), 3 * X @ V, dense=True)
    assert_same(pull(a, cls.fromdense(3 * X)), 3 * a.data, dense=True)
    for derive in (push, pull):
        with pytest.raises(Exception, match=r"another pattern|structures differ"):
            jax.block_until_ready(derive(a, other))
    with pytest.raises((TypeError, ValueError)):
        jax.jvp(nd.sum, (a,), (mode(jax.grad(nd.sum, allow_int=True))(other),))


@modes
def test_a_rule_returns_a_tangent_on_the_pattern_of_its_result(cls, mode):
    def slope(tangent_of):
        rounded = jax.custom_jvp(lambda a, b: a.round())
        rounded.defjvp(lambda x, t: (rounded(*x), nd.as_tangent(tangent_of(x, t))))
        gradient = mode(nd.grad(lambda a, b: rounded(a, b).sum()))
        return jax.block_until_ready(gradient(cls.fromdense(X), cls.fromdense(Y)))

    assert_same(slope(lambda x, t: 2 * t[0]), 2 * (X != 0), dtype=X.dtype)
    with pytest.raises(Exception, match="another pattern"):
        slope(lambda x, t: x[1].with_data(t[0].data))


def test_derivatives_made_and_applied_leaf_by_leaf(cls):
    a = cls.fromdense(X)
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    seed = tree.map(lambda x: x if is_float(x) else np.zeros(x.shape, jax.dtypes.float0), a)
    primal, tangent = jax.jvp(lambda a: (2 * a, cls.fromdense(Y)), (a,), (seed,))
    assert_same([primal, tangent], [(2 * X, Y), (2 * X, 0 * Y)])
    gradient = jax.grad(nd.sum, allow_int=True)
    for slope in (gradient(a), jax.jit(gradient)(a)):
        assert_same(tree.map(lambda p, g: p - g if is_float(g) else p, a, slope), X - (X != 0))


def test_copied_leaves_of_a_cotangent_take_no_other_indices(cls):
    leaves, structure = tree.flatten(cls.fromdense(X))
    copies = [np.array(x) for x in tree.leaves(jax.grad(nd.sum, allow_int=True)(cls.fromdense(Y)))]
    rebuilt = structure.unflatten(leaves)
    with pytest.raises(TypeError, match="holds no indices"):
        structure.unflatten(copies).todense()
    assert_same(rebuilt, X)
    assert jax.eval_shape(jax.grad(nd.sum, allow_int=True), rebuilt).data.shape == (5,)


@pytest.mark.parametrize("name", ["packed", "halo", "ring", "row blocks", "CSR"])
def test_tree_data_holds_values_alone(name):
    make, use, expected = OBJECTS[name]
    x = make()
    doubled = tree.map(lambda values: 2 * values, nd.tree_data(x))
    assert all(leaf.dtype == np.float32 for leaf in tree.leaves(doubled))
    np.testing.assert_allclose(use(nd.tree_with_data(x, doubled)), 2 * np.asarray(expected))


def test_equinox_opens_leaves_without_seals(cls):
    eqx = pytest.importorskip("equinox")
    file = io.BytesIO()
    for x in (
        cls.fromdense(X).data,
        cls.fromdense(X).indices,
        getattr(cls.fromdense(X), "indptr", None),
    ):
        eqx.tree_serialise_leaves(file, x)
    file.seek(0)
    with nd.unsealed():
        restored = eqx.tree_deserialise_leaves(file, cls.fromdense(Y))
    assert_same(restored, X)
    with pytest.raises(TypeError, match="fix_pattern"):
        tree.map(jnp.add, restored, restored)


def test_pattern_asks_which_axis_lists_the_entries():
    pattern, values = nd.Pattern(np.argwhere(X), X.shape), np.arange(25.0).reshape(5, 5)
    with pytest.raises(ValueError, match=r"n_dense=0.*n_dense=1"):
        pattern.with_data(values)
    assert pattern.with_data(values, n_dense=0).shape == (5, 3, 3)
    assert pattern.with_data(values, n_dense=1).shape == (3, 3, 5)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_assigning_to_any_result_leaves_its_operand(is_fixed):
    derivations = [
        lambda a: nd.split(a, 1)[0],
        lambda a: nd.atleast_2d(a, a)[1],
        nd.sparsify(lambda a: a),
        lambda a: nd.sparsify(lambda a: {"a": a})(a)["a"],
        lambda a: a.unfix_pattern(),
        lambda a: a.fix_pattern(),
        lambda a: a.T.T,
        lambda a: nd.CSR.fromdense(X).to_bcsr(),
    ]
    for derive in derivations:
        a = nd.asarray(X).fix_pattern() if is_fixed else nd.asarray(X)
        derive(a).data *= 5
        assert_same(a, X)
    matrix = nd.CSR.fromdense(X)
    matrix.transpose((0, 1)).data *= 5
    packed = nd.pack([nd.asarray(X)])
    a = packed.matrix._alias()
    again = packed.with_matrix(a)
    a.data *= 5
    assert_same([matrix.todense(), again.matrix.todense()], [X, X], dense=True)


@pytest.mark.parametrize("cls", [nd.BCOO, nd.BCSR])
def test_results_of_a_compiled_program_are_not_waited_for(cls, monkeypatch):
    a, double = cls.fromdense(X), jax.jit(lambda a: {"result": 2 * a})
    double(a)
    with monkeypatch.context() as patch:
        patch.delattr("ndsparse._core.seal.stamps_of")
        result = double(a)["result"]
    assert_same(result, 2 * X)


def test_a_tree_definition_that_is_used_again_checks_each_seal():
    leaves, definition = tree.flatten(jax.jit(lambda a: 2 * a)(nd.asarray(X)))
    assert_same(definition.unflatten([x.copy() for x in leaves]), 2 * X)
    with pytest.raises(ValueError, match="filled the indices"):
        definition.unflatten([jnp.ones_like(x) for x in leaves])
