"""What `_jax/partitioning.py` assumes of meshes and of lowering."""

import jax
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import ndsparse as nd
from ndsparse import _jax
from ndsparse._run import staged

X = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.fixture
def mesh():
    return jax.make_mesh(
        (2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )


def lowered_by(rule):
    """An identity in its types, for which `rule(ctx, x)` makes the code."""
    primitive = Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, rule)
    return primitive.bind


def split(mesh):
    return jax.device_put(X, jax.NamedSharding(mesh, jax.P("a")))


def mapped(function, mesh, **options):
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"), **options)


def test_a_lowering_rule_can_tell_whether_its_program_is_partitioned(mesh):
    seen = []
    probe = lowered_by(lambda ctx, x: seen.append(_jax.is_partitioned(ctx)) or [x])
    jax.jit(probe).lower(X)
    for function in (probe, mapped(probe, mesh), mapped(probe, mesh, axis_names={"a"})):
        jax.jit(function).lower(split(mesh))
    assert seen == [False, True, False, True]


def test_stand_in_devices_let_a_lowering_rule_call_custom_partitioning(mesh):
    def rule(ctx, x):
        ctx, devices = _jax.with_stand_in_devices(ctx)

        def partition(_, operands, results):
            tiles = _jax.device_tiles(operands[0].sharding, 2, len(devices))
            shardings = (_jax.tiled_sharding(tiles, devices),)
            count_rows = lambda part: (part * 0 + len(part),)
            return jax.sharding.Mesh(np.array(devices), ("all",)), count_rows, shardings, shardings

        call = lambda x: _jax.call_partitioned(lambda x: [x], partition, [["i", None]] * 2, "", [x])
        return _jax.lower_on_plain_types(call, ctx, x)

    assert _jax.can_call_partitioned()
    np.testing.assert_array_equal(jax.jit(lowered_by(rule))(split(mesh)), np.full((4, 4), 2))


def test_an_export_gets_no_stand_in_devices(mesh):
    seen = []
    probe = lowered_by(lambda ctx, x: seen.append(_jax.with_stand_in_devices(ctx)) or [x])
    jax.export.export(jax.jit(probe))(split(mesh))
    assert seen == [None]


@pytest.mark.parametrize("is_partly_manual", [False, True])
def test_a_lowering_rule_can_run_a_function_on_every_device(mesh, is_partly_manual):
    manual = []

    def function(x):
        manual.append(jax.sharding.get_abstract_mesh())
        return [-x]

    rule = lambda ctx, x: _jax.lower_on_plain_types(_jax.on_every_device(function, ctx), ctx, x)
    probe = lowered_by(rule)
    probe = mapped(probe, mesh, axis_names={"a"}) if is_partly_manual else probe
    jax.jit(probe).lower(split(mesh))
    assert manual[0].size == 4 and set(manual[0].manual_axes) == set(manual[0].axis_names)


@pytest.mark.parametrize("spec", [jax.P(), jax.P("a"), jax.P("b", "a"), jax.P(None, ("b", "a"))])
def test_tiles_describe_a_sharding(mesh, spec):
    sharding, devices = jax.NamedSharding(mesh, spec), list(mesh.devices.flat)
    again = _jax.tiled_sharding(_jax.device_tiles(sharding, 2, 4), devices)
    assert again.devices_indices_map(X.shape) == sharding.devices_indices_map(X.shape)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_types_tell_along_which_axes_they_vary(mesh, is_tracked):
    def function(x):
        assert _jax.axes_that_may_vary(x) == ({"a"} if is_tracked else {"a", "b"})
        constant = jax.numpy.ones(3)
        aval = _jax.type_with_shape(x, (3,))
        for y in (_jax.vary_alike([constant, x])[0], _jax.vary_like(constant, aval)):
            assert _jax.varying_axes(y) == _jax.varying_axes(x)
        return x

    jax.eval_shape(mapped(function, mesh, check_vma=is_tracked), X)


UNTYPABLE = {
    "gather": lambda x: x[x.astype(int)],
    "concatenate": lambda x: jax.numpy.concatenate([x, x.T]),
    "vmap": lambda x: jax.vmap(jax.numpy.add)(x, x.T),
    "repeat": lambda x: jax.numpy.repeat(x, np.arange(4), 0),
}


@pytest.fixture
def explicit():
    return jax.make_mesh(
        (4,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )


@pytest.mark.parametrize("name", UNTYPABLE)
def test_an_error_of_explicit_sharding_can_be_told_for(explicit, name):
    x = split(explicit)
    with jax.set_mesh(explicit), pytest.raises(Exception) as raised:
        jax.eval_shape(UNTYPABLE[name], x)
    assert _jax.is_sharding_error(raised.value)


def test_no_other_error_is_retried(explicit):
    calls = []

    def faulty(a):
        calls.append(a)
        return a.data.reshape(7)

    a = nd.shard_batch(nd.BCOO.fromdense(X, n_batch=1), explicit, "a")
    with pytest.raises(TypeError, match="reshape"):
        jax.eval_shape(staged(faulty), a)
    assert len(calls) == 1


def test_entries_that_number_as_many_as_the_batch_are_not_split(explicit):
    a = nd.shard_batch(nd.BCOO.fromdense(X + 1, n_batch=1), explicit, "a")

    @staged
    def untypable(a):
        data = a.data[a.indices[0, :, 0]]
        return a.with_data(data), nd.BCOO.fromdense(data[0], nse=4)

    batch, one = jax.eval_shape(untypable, a)
    assert batch.data.sharding.spec[0] == "a" and not any(one.data.sharding.spec)
