"""Pickles and exports name nothing private, and old ones open in a process of their own."""

import copy
import importlib
import inspect
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from stored_objects import OBJECTS, ON_A_MESH, X, positive

import ndsparse as nd
from ndsparse import _stored

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOCAL = [name for name in OBJECTS if name not in ON_A_MESH]
PUBLIC = [getattr(module, name) for module in (nd, nd.linalg) for name in module.__all__]


def reloaded(x):
    # Protocol 3 spells out the module of every name.
    stored = pickle.dumps(x, protocol=3)
    assert b"ndsparse._" not in stored
    return pickle.loads(stored)


def exported(x):
    pytest.importorskip("flatbuffers")
    with nd.backend("portable"):
        return jax.export.export(jax.jit(lambda x: x))(x).serialize()


@pytest.mark.parametrize("name", LOCAL)
def test_objects_and_their_trees(name):
    x = OBJECTS[name][0]()
    structure = jax.tree.structure(x)
    assert jax.tree.structure(reloaded(x)) == jax.tree.structure(copy.deepcopy(x)) == structure
    assert reloaded(jax.tree.flatten(x))[1] == structure
    with nd.unsealed():
        assert reloaded(jax.tree.flatten(x))[1] == jax.tree.structure(x)
    assert b"ndsparse._" not in exported(x)


@pytest.mark.parametrize("name", LOCAL)
def test_flax_serialisation(name):
    flax = pytest.importorskip("flax.serialization", exc_type=ImportError)
    make, use, want = OBJECTS[name]
    stored = flax.to_bytes({"x": make()})
    assert b"ndsparse._" not in stored
    np.testing.assert_allclose(use(flax.from_bytes({"x": make()}, stored)["x"]), want, atol=1e-5)


def test_flax_restores_another_pattern_but_no_other_shape():
    flax = pytest.importorskip("flax.serialization", exc_type=ImportError)
    stored = flax.to_bytes(nd.asarray(X) + 1)
    np.testing.assert_array_equal(flax.from_bytes(nd.eye(3), stored).todense(), X + 1)
    with pytest.raises(ValueError, match="cannot be restored"):
        flax.from_bytes(nd.eye(4), stored)


@pytest.mark.parametrize(
    "modules", ["ndsparse, flax.serialization", "flax.serialization, ndsparse"]
)
def test_flax_may_be_imported_first_or_last(modules):
    pytest.importorskip("flax.serialization", exc_type=ImportError)
    program = f"import {modules}; flax.serialization.to_bytes(ndsparse.eye(2))"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_functions_classes_and_methods():
    for x in filter(callable, PUBLIC):
        assert reloaded(x) == x
        if inspect.isclass(x) and x.__module__.startswith("ndsparse"):
            for name, method in inspect.getmembers(x, callable):
                if not name.startswith("_") and "ndsparse" in getattr(method, "__module__", ""):
                    assert reloaded(method) == method
    assert reloaded(nd.asarray(X).todense)().tolist() == X.tolist()


def test_results_and_errors():
    a = nd.asarray(X)
    for x in (nd.unique_all(a), nd.unique_counts(a), nd.unique_inverse(a)):
        assert type(reloaded(x)) is type(x)
    assert reloaded(nd.CapacityError("full")).args == ("full",)


@pytest.mark.parametrize("extension", ["npz", "mtx"])
def test_unpickled_dtypes_are_ordinary_ones(extension, tmp_path):
    a = reloaded(jax.device_get(nd.asarray(X)))
    nd.save(tmp_path / f"a.{extension}", a)
    np.testing.assert_array_equal(nd.load(tmp_path / f"a.{extension}").todense(), X)
    np.testing.assert_array_equal(a.to_scipy().toarray(), X)


def test_floats_that_version_0_1_saved_as_bits(tmp_path):
    nd.save(path := tmp_path / "a.npz", nd.asarray(X))
    with np.load(path) as stored:
        members = dict(stored)
    np.savez(path, **members | {"data": members["data"].view(np.uint32)})
    np.testing.assert_array_equal(nd.load(path).todense(), X)


def test_a_newer_format_is_refused():
    with mock.patch.object(_stored, "VERSION", 2):
        pickled, export = pickle.dumps(nd.eye(2)), exported(nd.eye(2))
    for load in (lambda: pickle.loads(pickled), lambda: jax.export.deserialize(export)):
        with pytest.raises(ValueError, match=r"format 2.*upgrade ndsparse"):
            load()


def test_plans_and_factors_from_64_bit_mode():
    with jax.enable_x64(True):
        a = nd.asarray(positive(), np.float64, index_dtype=np.int64)
        plan, factors = map(pickle.dumps, (nd.ProductPlan(a, a), nd.linalg.factor(a)))
        too_wide = [
            pickle.dumps(x)
            for x in (
                nd.linalg.factor(a * 1e60),
                (a * 1e60).fix_pattern(),
                nd.BCOO(([1.0], [[5]]), shape=(2**33,)),
                nd.BCOO(([1.0], [[5]]), shape=(2**33,)).fix_pattern(),
                nd.Pattern([[5]], (2**33,)),
                nd.COO(([1.0], [0], [5]), shape=(1, 2**33)),
            )
        ]
    a, dense = positive(), np.asarray(positive().todense())
    np.testing.assert_allclose(pickle.loads(plan)(a, a).todense(), dense @ dense)
    np.testing.assert_allclose(pickle.loads(factors).solve(dense), np.eye(3), atol=1e-5)
    for stored in too_wide:
        with pytest.raises(ValueError, match="64-bit mode"):
            pickle.loads(stored)


def names_in_fixtures():
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    for path in FIXTURES.glob("*/*.pkl"):
        Listing(io.BytesIO(path.read_bytes())).load()
    return {(module, name) for module, name in found if module.startswith("ndsparse")}


def test_each_old_module_can_be_the_first_import():
    # Python imports the parents of a module first, so these must exist as well.
    for module, _ in names_in_fixtures():
        while module := module.rpartition(".")[0]:
            importlib.import_module(module)
    stored = b"cndsparse._transforms.distributed.build\ndistribute\n."
    code = f"import pickle; assert pickle.loads({stored}).__name__ == 'distribute'"
    path = os.pathsep.join([str(Path(nd.__file__).parents[1]), *sys.path])
    subprocess.run([sys.executable, "-Pc", code], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_no_live_module_answers_for_every_name():
    ours = [module for name, module in sys.modules.items() if name.startswith("ndsparse._")]
    assert not [m for m in ours if "__file__" in vars(m) and "__getattr__" in vars(m)]


def test_the_names_in_stored_files_stay():
    names = """
        BCOO BCSR Buffers COO CSC CSR Contraction ConvPlan Convergence Csr CsrForm Expected Factors
        FixedBCOO FixedBCSR FixedBatchBCOO FixedBatchBCSR FixedStatic Lines PackedBatch Pattern
        PatternStatic ProductPlan Recipe Roles Schedule SharedBCOO SharedBCSR SolvePlan Split Static
        Structure TransposePlan UnionPlan UniqueAll UniqueCounts UniqueInverse Level Multigrid
        OnHost
    """
    assert set(names.split()) == {*_stored._NODES, *_stored._RECORDS}
