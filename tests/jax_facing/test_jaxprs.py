"""What `_jax/jaxprs.py` and the readers of jaxprs assume of equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from ndsparse import _jax

X = np.float32([1, 2, 3])


def last_equation(function, *args):
    return _jax.open_jaxpr(jax.make_jaxpr(function)(*args))[0].eqns[-1]


def test_a_jaxpr_opens_with_its_constants():
    jaxpr, constants = _jax.open_jaxpr(jax.make_jaxpr(lambda x: x * jnp.asarray(X))(X))
    assert len(jaxpr.constvars) == len(constants)
    np.testing.assert_array_equal(jax.core.eval_jaxpr(jaxpr, constants, X)[0], X * X)


@pytest.mark.parametrize("function", [lax.neg, jax.jit(lax.neg), jax.nn.relu])
def test_an_equation_can_be_bound_again(function):
    (result,) = _jax.bind_equation(last_equation(function, X), X)
    np.testing.assert_array_equal(result, function(X))


def test_an_equation_knows_its_line():
    assert "test_jaxprs.py" in _jax.source_line(last_equation(lambda x: -x, X))


def test_a_scan_counts_its_constants_and_its_carry():
    scan = lambda k, x: lax.scan(lambda c, x: ((c[1], c[0] + k * x), x), (x[0], x[1]), x)
    assert _jax.scan_operand_counts(last_equation(scan, 2.0, X)) == (1, 2)


@pytest.mark.parametrize("is_reverse", [False, True])
def test_a_custom_derivative_shows_its_body_and_its_mode(is_reverse):
    if is_reverse:
        function = jax.custom_vjp(lax.sin)
        function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    else:
        function = jax.custom_jvp(lax.sin)
        function.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    eqn = last_equation(function, X)
    body, found = _jax.custom_derivative_parts(eqn)
    assert _jax.wraps_a_call(eqn) and found == is_reverse and "sin" in str(body)


CALLS = {
    "jit": (jax.jit(lax.sin), "jaxpr"),
    "remat2": (jax.checkpoint(lax.sin), "jaxpr policy prevent_cse"),
    "cond": (lambda x: lax.cond(x[0] > 0, lax.sin, lax.cos, x), "branches"),
    "scan": (lambda x: lax.map(lax.sin, x), "jaxpr length reverse unroll"),
    "while": (
        lambda x: lax.while_loop(jnp.any, lax.sin, x),
        "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_name_and_parameters_of(name):
    function, parameters = CALLS[name]
    eqn = last_equation(function, X)
    assert eqn.primitive.name == name and set(parameters.split()) <= set(eqn.params)


def test_a_partial_eval_rule_replaces_a_primitive_for_linear_transpose():
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    _jax.replace_in_partial_eval(double, lambda x: x + x)
    np.testing.assert_array_equal(jax.linear_transpose(double.bind, X)(X)[0], 2 * X)
