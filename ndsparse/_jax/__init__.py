"""All that JAX does not promise. `tests/jax_facing` has a test for each assumption made here."""

# ruff: noqa: F401
from ndsparse._jax.config import (
    call_safely,
    default_device,
    has_strict_modes,
    lenient,
    lenient_modes,
    settings,
)
from ndsparse._jax.forked_trace import program_of
from ndsparse._jax.jaxprs import (
    bind_equation,
    custom_derivative_parts,
    hide_from_source_lines,
    open_jaxpr,
    replace_in_partial_eval,
    scan_operand_counts,
    source_line,
    wraps_a_call,
)
from ndsparse._jax.keys import inert_keys, key_kind
from ndsparse._jax.pairing import Indices, PairingStatic, is_called_for_jit_results
from ndsparse._jax.partitioning import (
    axes_that_may_vary,
    call_partitioned,
    can_call_partitioned,
    device_tiles,
    is_partitioned,
    is_sharding_error,
    lower_on_plain_types,
    on_every_device,
    tiled_sharding,
    type_with_shape,
    vary_alike,
    vary_like,
    varying_axes,
    with_stand_in_devices,
    without_mesh,
)
from ndsparse._jax.traces import (
    ConcreteArray,
    as_jax_array,
    in_trace_of,
    is_concrete,
    is_tracing,
    outside_trace,
    runs_at_once,
    to_host,
    trace_state,
)
from ndsparse._jax.value_trace import ValueTrace, ValueTracer, result_types
from ndsparse._jax.versions import jaxlib_version
from ndsparse._jax.vmap_axes import register_vmappable, vmap_axis_of
