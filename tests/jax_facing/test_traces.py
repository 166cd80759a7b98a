"""What `_jax/traces.py`, `forked_trace.py` and `value_trace.py` assume of traces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ndsparse import _jax
from ndsparse._jax import traces
from ndsparse._run.host.agreement import NeedsCompiler
from ndsparse._run.host.interpreter import HostTrace

X = np.float32([1, 2, 3])
EAGER = {
    "grad": lambda f: jax.grad(f)(1.0),
    "jvp": lambda f: jax.jvp(f, (1.0,), (1.0,)),
    "vmap": lambda f: jax.vmap(f)(X),
}


def seen_inside(transform, read):
    seen = []
    transform(lambda x: seen.append(read()) or x)
    return seen[0]


def on_host(function, *args):
    leaves, tree = HostTrace(jax.devices()[0]).run(function, args)
    return tree.unflatten(x.value for x in leaves)


def test_a_concrete_array_has_a_known_type():
    assert type(jnp.asarray(X)) is _jax.ConcreteArray


@pytest.mark.parametrize("name", EAGER)
def test_each_transformation_has_a_trace_state_of_its_own(name):
    assert not _jax.is_tracing() and _jax.trace_state() == _jax.trace_state()
    assert seen_inside(EAGER[name], _jax.is_tracing)
    assert seen_inside(EAGER[name], _jax.trace_state) != seen_inside(EAGER[name], _jax.trace_state)


@pytest.mark.parametrize("name", EAGER)
def test_jit_is_found_behind_other_traces(name):
    assert _jax.runs_at_once() and seen_inside(EAGER[name], _jax.runs_at_once)
    inside_jit = lambda f: jax.eval_shape(lambda: EAGER[name](f))
    assert not seen_inside(inside_jit, _jax.runs_at_once)


def test_a_search_for_jit_that_finds_nothing_raises(monkeypatch):
    monkeypatch.setattr(traces, "_is_inside_jit", lambda: False)
    traces._check_finding_jit.cache_clear()
    with pytest.raises(RuntimeError, match="finding jit"):
        jax.eval_shape(_jax.runs_at_once)


def test_a_call_can_step_outside_jit():
    read = lambda: _jax.is_concrete(_jax.outside_trace(jnp.negative, X))
    assert seen_inside(lambda f: jax.eval_shape(f, X), read)


def test_a_forked_trace_holds_only_what_depends_on_its_arguments():
    made = []

    def function(x):
        made.append(jnp.negative(X))
        return jax.nn.relu(lax.mul(x, made[0]))

    jaxpr, _ = _jax.open_jaxpr(_jax.program_of(function, X))
    assert _jax.is_concrete(made) and len(jaxpr.eqns) == 2


def _with_vjp(x):
    function = jax.custom_vjp(jnp.negative)
    function.defvjp(lambda x: (-x, None), lambda _, g: (-g,))
    return function(x)


ON_HOST = {
    "jit": jax.jit(lambda x: -x),
    "a jaxpr": lambda x: lax.cond(x[0] > 0, jax.jit(jnp.negative), jnp.abs, x),
    "switch": lambda x: lax.switch(x[2].astype(int), [jnp.abs, jnp.negative], x),
    "scan": lambda x: lax.scan(lambda c, x: (x, c), x[0], x)[1],
    "custom_jvp": jax.nn.relu,
    "custom_vjp": _with_vjp,
    "vmap": jax.vmap(jnp.negative),
    "an array of indices": lambda x: x[np.array([2, 0])],
    "an index that JAX clamps": lambda x: x[7],
    "a reshape to no axes": lambda x: x[:1].reshape(),
    "checkpoint": jax.checkpoint(jnp.abs),
    "a tuple of sizes": lambda x: x.reshape((-1, 1)),
}


@pytest.mark.parametrize("name", ON_HOST)
def test_a_value_trace_sees_through(name):
    np.testing.assert_array_equal(on_host(ON_HOST[name], X), jax.jit(ON_HOST[name])(X))


def _sharded(x):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(jnp.abs, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


COMPILED = {
    "while": lambda x: lax.while_loop(lambda x: x[0] < 2, lambda x: x + 1, x),
    "a scan of no steps": lambda x: lax.map(jnp.abs, x[:0]),
    "a gather in an empty batch": lambda x: jax.vmap(jnp.take)(x[None][:0], np.zeros(0, "i")),
    "shard_map": _sharded,
    "a callback": lambda x: jax.pure_callback(np.abs, jax.ShapeDtypeStruct((3,), "f"), x),
    "a new key": lambda x: x * jax.random.normal(jax.random.key(0)),
    "a key from outside": lambda x: jax.random.key_data(_jax.outside_trace(jax.random.key, 0)),
    "complex order": lambda x: jnp.sort(x.astype("F")),
    "a handler of JAX's": lambda x: jax.ffi.ffi_call("other", jax.ShapeDtypeStruct((), "f"))(x),
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_value_trace_gives_up_on(name):
    jax.eval_shape(COMPILED[name], X)
    with pytest.raises(NeedsCompiler):
        on_host(COMPILED[name], X)


FAULTS = {
    "reshape": lambda x: x.reshape(2, 2),
    "too many indices": lambda x: x[0, 0],
    "a slice of floats": lambda x: x[:1.5],
    "shapes that differ": lambda x: lax.add(x, x[:2]),
    "concatenate": lambda x: lax.concatenate([x, x[None]], 0),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_value_trace_raises_as_jit_does_for(name):
    on_host(lambda x: x + x, X)
    with pytest.raises((IndexError, TypeError, ValueError)) as traced:
        jax.eval_shape(FAULTS[name], X)
    with pytest.raises(traced.type) as interpreted:
        on_host(FAULTS[name], X)
    assert str(interpreted.value)[:30] == str(traced.value)[:30]


def test_an_array_that_is_taken_over_is_as_device_put_makes_it():
    values = np.arange(2**14, dtype="float32").reshape(-1, 2)
    device = jax.devices("cpu")[-1]
    beside = jax.device_put(values[:1], device)
    for is_committed in (False, True):
        memory = _jax.aligned_copy(values)
        x = _jax.take_over(memory, beside, is_committed)
        assert (x.device, x.committed, x.weak_type) == (device, is_committed, False)
        assert x.unsafe_buffer_pointer() == memory.ctypes.data
        np.testing.assert_array_equal(jax.jit(lambda x: -x, donate_argnums=0)(x), -values)
