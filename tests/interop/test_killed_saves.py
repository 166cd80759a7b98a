"""A save that gets SIGKILL at any step leaves the earlier content, and the next one works."""

import os
import subprocess
import sys

import killed_saves
import numpy as np
import pytest
from helpers import to_numpy
from killed_saves import CASES, NEW, OLD

import ndsparse as nd

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that runs JAX")


def as_zarr_shows(path):
    """The lengths that anndata goes by."""
    group = zarr.open_group(path, mode="r")
    return group.attrs["shape"][0] + 1, *(group[x].shape[0] for x in ("indptr", "indices", "data"))


def test_a_kill_at_each_step(tmp_path):
    command = [sys.executable, killed_saves.__file__, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    for case, (name, shape, options) in CASES.items():
        old, new = OLD.reshape(shape), NEW.reshape(shape)
        grown = lambda x: np.concatenate([x, new]) if "append" in options else new  # noqa: B023
        outcomes = []
        for step in range(len(list((tmp_path / case).iterdir())) - 1):
            path = tmp_path / case / str(step) / name
            if case == "zarr append":
                assert as_zarr_shows(path) in [(3, 3, 3, 3), (5, 5, 6, 6)]
            found = to_numpy(nd.load(path))
            outcomes.append(not np.array_equal(found, old))
            np.testing.assert_array_equal(found, grown(old) if outcomes[-1] else old, f"{path}")
            nd.save(path, nd.asarray(new), **options)
            np.testing.assert_array_equal(to_numpy(nd.load(path)), grown(found), f"{path}")
            assert list(path.parent.iterdir()) == [path]
        assert outcomes == sorted(outcomes) and not outcomes[0] and outcomes[-2], case
