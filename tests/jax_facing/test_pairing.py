"""What `_jax/pairing.py` assumes of the order in which JAX flattens and rebuilds."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ndsparse import _jax

X = jax.ShapeDtypeStruct((2,), jnp.float32)
INDICES = np.arange(2, dtype=np.int32)


class Event(NamedTuple):
    static: object
    is_tangent: bool
    trace: object


class Pair:
    """Values and indices, with a static part of its own for each flattening."""

    rebuilt: ClassVar = []

    def __init__(self, data, indices=INDICES):
        self.data, self.indices = data, indices

    def tree_flatten(self):
        return (self.data, self.indices), _jax.PairingStatic(())

    @classmethod
    def tree_unflatten(cls, static, children):
        if hasattr(children[1], "dtype"):
            is_tangent = children[1].dtype == jax.dtypes.float0
            cls.rebuilt.append(Event(static, is_tangent, _jax.trace_state()))
        return cls(*children)


jax.tree_util.register_pytree_node_class(Pair)


@pytest.fixture(autouse=True)
def forget():
    Pair.rebuilt.clear()


def assert_primal_then_tangent(events):
    *_, primal, tangent = events
    assert (primal.is_tangent, tangent.is_tangent) == (False, True)
    assert primal.static is tangent.static and primal.trace == tangent.trace


def test_jvp_rebuilds_the_primal_and_then_its_tangent():
    jax.eval_shape(lambda x: jax.jvp(Pair, (x,), (x,)) and None, X)
    assert_primal_then_tangent(Pair.rebuilt)


def test_linearize_rebuilds_the_primal_and_then_its_tangent():
    jax.eval_shape(lambda x: jax.linearize(Pair, x)[1](x) and None, X)
    assert_primal_then_tangent(Pair.rebuilt)


def test_a_custom_rule_gets_the_primal_and_then_its_tangent():
    seen = []
    function = jax.custom_jvp(lambda pair: pair.data)

    @function.defjvp
    def rule(primals, tangents):
        seen.extend(Pair.rebuilt)
        return primals[0].data, tangents[0].data

    jax.eval_shape(lambda x: jax.jvp(lambda x: function(Pair(x)), (x,), (x,)), X)
    assert_primal_then_tangent(seen)


def test_results_are_flattened_under_another_trace_than_their_tangents_are_rebuilt():
    """Or with none current, while the leaves are still tracers."""
    states = []

    class Result(Pair):
        def tree_flatten(self):
            if isinstance(self.data, jax.core.Tracer):
                states.append(_jax.trace_state() if _jax.is_tracing() else None)
                with _jax.in_trace_of(self.data):
                    assert _jax.is_tracing()
            return super().tree_flatten()

    jax.tree_util.register_pytree_node_class(Result)
    jax.jvp(Result, (1.0,), (1.0,))
    assert states and Pair.rebuilt[-1].trace not in states


def test_tree_definitions_compare_their_static_parts_by_equality():
    class Never(_jax.PairingStatic):
        __eq__, __ne__, __hash__ = lambda *_: False, lambda *_: True, tuple.__hash__

    class Tangent:
        pass

    jax.tree_util.register_pytree_node(Tangent, lambda _: ((), Never(())), lambda *_: Tangent())
    assert jax.tree.structure(Pair(1)) == jax.tree.structure(Pair(1))
    assert jax.tree.structure(Tangent()) != jax.tree.structure(Tangent())


def test_jit_rebuilds_later_results_by_the_one_definition_made_for_them():
    marks = []

    class Marked:
        def __init__(self, x):
            self.x = x

    def flatten(marked):
        return (marked.x,), _jax.is_called_for_jit_results()

    def unflatten(mark, children):
        marks.append(mark)
        return Marked(*children)

    jax.tree_util.register_pytree_node(Marked, flatten, unflatten)
    make, x = jax.jit(Marked), jnp.ones(2)
    jax.tree.map(lambda x: x, make(x))
    assert marks and not any(marks)
    make(x)
    assert marks[-1]
