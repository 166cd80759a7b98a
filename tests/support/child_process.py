"""Runs tests in a process of their own, for settings that are read only at its start."""

import os
import subprocess
import sys
from pathlib import Path

import ndsparse


def run_in_child(test_file, selection, **environment):
    root = Path(ndsparse.__file__).parents[1]
    path = os.pathsep.join([str(root), *sys.path])
    # show_config can start JAX's back ends, which conftest.py must first configure.
    code = (
        "import sys, ndsparse, pytest; status = pytest.main(sys.argv[1:]); "
        "ndsparse.show_config(); sys.exit(status)"
    )
    # Not -q: with another in PYTEST_ADDOPTS, it would hide the count of passed tests.
    options = ["--verbosity=-1", "-x", "-pno:cacheprovider", "-k", selection]
    command = [sys.executable, "-Pc", code, test_file, *options]
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout
