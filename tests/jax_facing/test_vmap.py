"""What `_jax/vmap_axes.py` assumes of vmap."""

import jax
import jax.numpy as jnp
import pytest

import ndsparse as nd
from ndsparse import _jax
from ndsparse._jax import vmap_axes

X = jax.ShapeDtypeStruct((2, 3), jnp.float32)


def axis_of(leaf):
    """As deep in the stack as the package's own call."""
    return _jax.vmap_axis_of(leaf) if hasattr(leaf, "ndim") else None


class Box:
    def __init__(self, leaf, axis=None):
        self.leaf, self.axis = leaf, axis


jax.tree_util.register_pytree_node(
    Box, lambda box: ([box.leaf], None), lambda _, leaves: Box(*leaves, axis_of(*leaves))
)


@pytest.mark.parametrize(("axis", "found"), [(0, None), (1, (1, True)), (-1, (-1, True))])
@pytest.mark.parametrize("per_leaf", [False, True])
def test_the_frame_of_vmap_holds_the_axis_of_each_argument(axis, found, per_leaf):
    seen = []
    mapped = jax.vmap(
        lambda box, _: seen.append(box.axis), (Box(axis) if per_leaf else axis, 1 - abs(axis))
    )
    jax.eval_shape(lambda x: mapped(Box(x), x.T), X)
    assert seen == [found]


@pytest.mark.parametrize(("axis", "found"), [(0, None), (1, (1, False)), (-1, (-1, False))])
def test_the_frame_of_vmap_holds_the_axis_of_each_result(axis, found):
    seen = []
    mapped = jax.vmap(lambda x: (Box(x), Box(-x)), out_axes=(0, axis))
    jax.eval_shape(lambda x: seen.extend(box.axis for box in mapped(x)), X)
    assert seen == [None, found]


def test_the_vmap_inside_jacfwd_is_known_by_its_caller():
    seen = []
    jax.eval_shape(lambda x: seen.append(jax.jacfwd(Box)(x).axis), X)
    assert seen == [None]


def test_a_walk_that_finds_nothing_raises(monkeypatch):
    a = nd.eye(2)
    monkeypatch.setattr(vmap_axes, "_axis_from", lambda frame, leaf: None)
    vmap_axes._check_walk.cache_clear()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="reading the axes from a call to vmap"):
            jax.tree.map(lambda x: x, a)


def test_the_walk_can_check_itself_inside_any_transformation():
    def rebuild(x):
        vmap_axes._check_walk.cache_clear()
        return jax.tree.map(lambda x: x, Box(x)).leaf.sum()

    mesh = jax.sharding.AbstractMesh((2,), ("d",))
    sharded = jax.shard_map(rebuild, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    for function in (jax.vmap(rebuild, 1), jax.grad(rebuild), sharded):
        jax.eval_shape(function, X)
    with jax.disable_jit():
        rebuild(jnp.ones(2))


def test_a_registered_type_maps_and_stacks_itself():
    class Own:
        def __init__(self, leaf):
            self.leaf, self.shape = leaf, leaf.shape

    _jax.register_vmappable(
        Own,
        lambda map_leaf, _, own, axis: Own(map_leaf(own.leaf, axis)),
        lambda stack_leaf, size, own, axis: Own(stack_leaf(size, own.leaf, axis)),
    )
    mapped = jax.vmap(lambda own: Own(own.leaf[None]), in_axes=1, out_axes=2)
    assert jax.eval_shape(lambda x: mapped(Own(x)).leaf, X).shape == (1, 2, 3)
