"""The parameters of the primitives that the host has rules for.

Most rules pass over parameters that they do not name, so one that JAX adds could change a result
unseen. Each must be named by its rule, or be listed here with the reason why it cannot matter.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ndsparse import _jax
from ndsparse._kernels import native
from ndsparse._kernels.dense_marker import marker
from ndsparse._run.host import arithmetic, handlers, movement

RULES = {**arithmetic.REAL_RULES, **movement.RULES}

X, INTEGERS, AT = np.ones((2, 2), np.float32), np.ones((2, 2), np.int32), np.int32([0, 1])

PASSED_OVER = {
    # The host runs on one device.
    *("sharding", "out_sharding"),
    # JAX's own type rule says what the result is cast to.
    *("weak_type", "index_dtype", "input_dtype"),
    # Promises and hints for the compiler. The host always sorts stably.
    *("indices_are_sorted", "unique_indices", "is_stable"),
    # The name of a scatter says how it combines.
    *("update_jaxpr", "update_consts"),
}
# These change nothing while they have their default.
DEFAULTS = {"accuracy": None, "out_dtype": None}

SPECIAL_CALLS = {
    "and": lambda: lax.bitwise_and(AT, AT),
    "or": lambda: lax.bitwise_or(AT, AT),
    "xor": lambda: lax.bitwise_xor(AT, AT),
    **{
        f"scatter{suffix}": lambda method=method: getattr(jnp.asarray(X).at[AT], method)(X)
        for suffix, method in [("", "set"), *((f"-{m}", m) for m in ("add", "mul", "min", "max"))]
    },
    "not": lambda: lax.bitwise_not(AT),
    "add_any": lambda: jax.grad(lambda x: x * x)(1.0),
    "argmax": lambda: jnp.argmax(X),
    "argmin": lambda: jnp.argmin(X),
    "bitcast_convert_type": lambda: lax.bitcast_convert_type(X, np.int32),
    "broadcast_in_dim": lambda: lax.broadcast(X, [2]),
    "concatenate": lambda: lax.concatenate([X, X], 0),
    "convert_element_type": lambda: lax.convert_element_type(jnp.asarray(X) + 1, np.int32),
    "copy": lambda: jnp.copy(lax.neg(X)),
    "dynamic_slice": lambda: lax.dynamic_slice(X, list(AT), [1, 1]),
    "dynamic_update_slice": lambda: lax.dynamic_update_slice(X, X, list(AT)),
    "gather": lambda: jnp.take(X, AT, 0),
    "integer_pow": lambda: lax.integer_pow(X, 3),
    "iota": lambda: lax.iota(np.int32, 2),
    "ndsparse_todense": lambda: marker.bind(X),
    "pad": lambda: lax.pad(X, np.float32(0), [(1, 1, 0)] * 2),
    "reshape": lambda: lax.reshape(X, [4]),
    "rev": lambda: lax.rev(X, [0]),
    "select_n": lambda: lax.select(X > 0, X, X),
    "slice": lambda: lax.slice(X, [0, 0], [1, 1]),
    "split": lambda: lax.split(X, [1, 1]),
    "squeeze": lambda: lax.squeeze(X[None], [0]),
    "stack": lambda: jnp.stack([X, X]),
    "stop_gradient": lambda: lax.stop_gradient(lax.neg(X)),
    "tile": lambda: jnp.tile(X, (2, 2)),
    "transpose": lambda: lax.transpose(X, [1, 0]),
    "unstack": lambda: jnp.unstack(X),
}


def call_with_any_operands(name):
    """For a function of `lax` that takes arrays of one dtype, and perhaps axes."""
    function = getattr(lax, name)
    needed = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    is_bitwise = name.startswith("shift") or name in ("reduce_and", "reduce_or")
    x = X + 1j if name in ("real", "imag", "conj") else INTEGERS if is_bitwise else X
    return function(*((0,) if p.name == "axes" else x for p in needed))


class Recorder(_jax.ValueTrace):
    """Sees what the host's trace does, which is not always what a jaxpr holds."""

    def __init__(self):
        super().__init__()
        self.params = {}

    def tracer_for(self, x):
        aval = jax.typeof(x)
        return _jax.ValueTracer(self, np.asarray(x, aval.dtype), aval.weak_type)

    def apply(self, primitive, args, params):
        self.params[primitive.name] = params
        types = _jax.result_types(primitive, args, params)
        return [_jax.ValueTracer(self, np.zeros(x.shape, x.dtype), x.weak_type) for x in types]


def parameters_of(name, call):
    recorder = Recorder()
    recorder.call(call, ())
    return recorder.params[name]


@pytest.mark.parametrize("name", sorted(RULES))
def test_the_rule_knows_every_parameter_of(name):
    call = SPECIAL_CALLS.get(name, functools.partial(call_with_any_operands, name))
    params, signature = parameters_of(name, call), inspect.signature(RULES[name])
    named = {key for key, p in signature.parameters.items() if p.kind == p.KEYWORD_ONLY}
    assert named <= set(params)
    others = {key: x for key, x in params.items() if key not in named | PASSED_OVER}
    assert others.items() <= DEFAULTS.items()
    if not any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
        assert named == set(params)


def test_dimension_numbers_have_their_fields_in_order():
    assert " ".join(lax.GatherDimensionNumbers._fields) == (
        "offset_dims collapsed_slice_dims start_index_map operand_batching_dims "
        "start_indices_batching_dims"
    )
    assert " ".join(lax.ScatterDimensionNumbers._fields) == (
        "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
        "operand_batching_dims scatter_indices_batching_dims"
    )


def test_a_call_of_a_handler_shows_its_target_results_aliases_and_attributes():
    result = jax.ShapeDtypeStruct(X.shape, X.dtype)
    call = lambda: native.call("probe", [result], X, aliases={0: 0}, b=(1, 2), a="x", c=3)
    params = parameters_of("ffi_call", call)
    assert handlers.target_of(params) == "probe" and params["result_avals"][0].shape == X.shape
    assert tuple(params["input_output_aliases"]) == ((0, 0),)
    attributes = [(name, handlers._as_array(x).tolist()) for name, x in params["attributes"]]
    assert attributes == [("a", [ord("x")]), ("b", [1, 2]), ("c", 3)]
