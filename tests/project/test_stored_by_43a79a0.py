"""What the release 43a79a0 stored still opens, and so does what is stored today.

The fixtures were written by that release, with `stored_objects.py`, and must never be made again.
"""

import functools
import io
import operator
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_objects
from stored_objects import EXTENSIONS, ON_A_MESH, X, checkpoint_of

import ndsparse as nd

STORED = Path(__file__).parents[1] / "fixtures/43a79a0"
# That release had no multigrid.
OBJECTS = {name: x for name, x in stored_objects.OBJECTS.items() if name != "multigrid"}
LOCAL = [name for name in OBJECTS if name not in ON_A_MESH]


@functools.cache
def unpickled(name):
    return pickle.loads((STORED / f"{name}.pkl").read_bytes())


@functools.cache
def made(name):
    return OBJECTS[name][0]()


def check(name, restored):
    _, use, expected = OBJECTS[name]
    np.testing.assert_allclose(use(restored), expected, atol=1e-5)
    assert jax.tree.structure(restored) == jax.tree.structure(made(name))


def placed_like(leaves, model):
    return jax.device_put(leaves, [x.sharding for x in jax.tree.leaves(model)])


@pytest.mark.parametrize("name", LOCAL)
def test_pickles(name):
    leaves, structure = unpickled("flattened")[name]
    check(name, unpickled("objects")[name])
    check(name, structure.unflatten(map(jnp.asarray, leaves)))
    check(name, pickle.loads(pickle.dumps(made(name))))
    leaves, structure = pickle.loads(pickle.dumps(jax.tree.flatten(made(name))))
    check(name, structure.unflatten(leaves))


@pytest.mark.parametrize("name", OBJECTS)
def test_leaves_saved_by_position(name):
    with np.load(STORED / "leaves.npz") as stored, nd.unsealed():
        structure = jax.tree.structure(made(name))
        assert f"{name} {structure.num_leaves}" not in stored
        leaves = [stored[f"{name} {i}"] for i in range(structure.num_leaves)]
        restored = structure.unflatten(placed_like(leaves, made(name)))
    check(name, restored)


@pytest.mark.parametrize("name", LOCAL)
def test_leaves_saved_by_position_today(name):
    eqx = pytest.importorskip("equinox")
    leaves, structure = jax.tree.flatten(made(name))
    np.savez(file := io.BytesIO(), *leaves)
    file.seek(0)
    check(name, structure.unflatten(map(jnp.asarray, np.load(file).values())))
    eqx.tree_serialise_leaves(file := io.BytesIO(), made(name))
    file.seek(0)
    check(name, eqx.tree_deserialise_leaves(file, made(name)))


@pytest.mark.parametrize("name", LOCAL)
def test_exports(name):
    pytest.importorskip("flatbuffers")
    with nd.backend("portable"):
        today = jax.export.export(jax.jit(lambda x: x))(made(name)).serialize()
    check(name, jax.export.deserialize(today).call(made(name)))
    if "factors" in name or name == "solve plan":
        assert name not in unpickled("exports")
    elif jax.default_backend() == "cpu":
        with nd.unsealed():
            restored = jax.export.deserialize(bytearray(unpickled("exports")[name])).call(
                made(name)
            )
        check(name, restored)


@pytest.mark.parametrize("part", ["checkpoint_a", "checkpoint_b"])
def test_checkpoints(part, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    like = {name: made(name) for name in OBJECTS if checkpoint_of(name) == part}
    with ocp.StandardCheckpointer() as store:
        store.save(tmp_path / part, like)
        store.wait_until_finished()
        results = [store.restore(tmp_path / part, like)]
        if part == "checkpoint_a":
            results.append(store.restore(STORED / part, like))
        with nd.unsealed():
            results.append(store.restore(STORED / part, like))
    for restored in results:
        for name in like:
            check(name, restored[name])


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_files(extension):
    if extension == "h5":
        pytest.importorskip("h5py")
    np.testing.assert_array_equal(nd.load(STORED / f"matrix.{extension}").todense(), X)


def test_pickled_functions_and_classes_are_the_public_ones():
    for name, restored in unpickled("functions").items():
        assert restored is operator.attrgetter(name)(nd), name
