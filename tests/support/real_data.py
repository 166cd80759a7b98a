"""Where tests find published graphs, matrices and tensors, which the repository does not hold."""

import os
from pathlib import Path

import pytest

_BESIDE_THE_CHECKOUT = Path(__file__).parents[3] / "shared/data"
FOLDER = Path(os.environ.get("NDSPARSE_TEST_DATA", _BESIDE_THE_CHECKOUT)).absolute()


def samples(pattern):
    """A test parameter for each path that matches, or else one that skips."""
    reason = f"no {pattern} in {FOLDER}; NDSPARSE_TEST_DATA names the folder"
    missing = pytest.param(None, marks=pytest.mark.skip(reason=reason))
    return [pytest.param(path, id=path.name) for path in sorted(FOLDER.glob(pattern))] or [missing]


def solvable_matrices():
    names = "bcsstk09", "add32", "mhd1280b"
    return [path for name in names for path in samples(f"matrices/{name}.mtx.gz")]
