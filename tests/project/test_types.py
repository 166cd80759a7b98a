"""Type checkers see the real types, and a method has the parameters of its function."""

import inspect
import subprocess
import sys
import types
import typing
from pathlib import Path

import pytest

import ndsparse as nd
from ndsparse._core import signatures
from ndsparse._core.array import _Method

HERE = Path(__file__).parent
SAME_AS_FUNCTIONS = [
    name
    for name, method in vars(nd.SparseArray).items()
    if (method.__doc__ == f"`ndsparse.{name}` of this array." or isinstance(method, _Method))
    and name not in ("reshape", "transpose", "flatten")
    and name in nd.__all__
]


def test_a_typed_program():
    pytest.importorskip("mypy")
    options = ["--warn-unused-ignores", "--follow-imports=silent", "--no-implicit-reexport"]
    command = [sys.executable, "-m", "mypy", *options, HERE / "typed_program.py"]
    child = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr


def parameters(function):
    return [(x.name, x.default) for x in inspect.signature(function).parameters.values()][1:]


@pytest.mark.parametrize("name", SAME_AS_FUNCTIONS)
def test_methods_declare_the_parameters_of_their_functions(name):
    declared = getattr(nd.SparseArray, name)
    if protocol := nd.SparseArray.__annotations__.get(name):
        # A stand-in replaces overloads, but the registry finds them by name.
        call = types.SimpleNamespace(
            __module__=signatures.__name__, __qualname__=f"{protocol}.__call__"
        )
        declared = (typing.get_overloads(call) or [signatures.Unary.__call__])[-1]
    assert parameters(declared) == parameters(getattr(nd, name))
