"""Failed checks on sharded arrays, with the compiled modules hidden. See test_devices.py."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# Python then finds no such modules.
sys.modules.update(dict.fromkeys(f"ndsparse._kernels._{x}" for x in ("cpu", "cuda", "rocm")))
jax.config.update("jax_num_cpu_devices", 4)
with pytest.warns(RuntimeWarning, match="portable rules"):
    import ndsparse as nd


def total(x):
    return nd.BCOO.fromdense(x, n_batch=1, nse=2).sum()


def check(function, mesh, spec):
    crowded = np.zeros((4, 3), np.float32)
    crowded[2] = 1
    bad, good = jax.device_put([crowded, np.tril(crowded, -1)], jax.NamedSharding(mesh, spec))
    program = jax.jit(function)
    for _ in range(3):
        with pytest.raises(Exception, match="needs 3 entries"):
            program(bad).block_until_ready()
        assert program(good) == 2


for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    line = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices()[::-1])
    check(total, line, jax.P("a"))
    with jax.set_mesh(line):
        check(lambda x: jax.lax.map(total, jnp.stack([x, 0 * x])).sum(), line, jax.P("a"))
    grid = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    check(total, grid, jax.P("b"))
    for manual in ({"a"}, {"a", "b"}):
        options = {"mesh": grid, "in_specs": jax.P("a"), "out_specs": jax.P(), "axis_names": manual}
        with jax.set_mesh(grid):
            check(jax.shard_map(lambda x: jax.lax.psum(total(x), "a"), **options), grid, jax.P("a"))
print("every check raised")
