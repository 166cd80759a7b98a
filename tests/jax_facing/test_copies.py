"""What `_jax/copies.py` assumes of tracers and their equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

from ndsparse import _jax

X = jnp.arange(6).reshape(2, 3)


def with_jvp(function):
    function = jax.custom_jvp(function)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents))
    return function


def with_vjp(function):
    function = jax.custom_vjp(function)
    function.defvjp(lambda *x: (function(*x), None), lambda _, cotangents: cotangents)
    return function


def then(copy):
    return lambda function: lambda *x: tuple(map(copy, function(*x)))


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "stop_gradient": then(jax.lax.stop_gradient),
    "name": then(lambda x: checkpoint_name(x, "kept")),
    "nested": lambda function: jax.jit(jax.checkpoint(then(jax.lax.stop_gradient)(function))),
}


@pytest.mark.parametrize("outer", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_value_is_followed_through(wrapper, outer):
    seen = []

    def look(x, y):
        changed, copy = WRAPPERS[wrapper](lambda x, y: (y + 1, x))(x, y)
        seen.extend(_jax.are_copies(z, own) for z in (changed, copy) for own in (x, y))

    outer(look)(X, -X)
    assert seen == [False, False, True, False]


def test_two_axes_of_one_array_are_no_copies():
    seen, square = [], np.arange(4).reshape(2, 2)
    look = lambda x, y: seen.append(_jax.are_copies(x, y))
    jax.jit(lambda x: jax.vmap(look, (0, 1))(x, x))(square)
    jax.jit(lambda x: jax.vmap(lambda y: jax.vmap(lambda z: look(y, z))(x))(x))(square)
    assert seen == [False, False]
