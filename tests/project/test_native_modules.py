"""Building and loading the compiled modules. None of this needs a GPU or nvcc."""

import importlib.util
import shutil
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import jaxlib.version
import numpy as np
import pytest

import ndsparse
from ndsparse._kernels import native

ROOT = Path(__file__).parents[2]
NO_IMAGE = "no kernel image is available for execution on the device"


@pytest.fixture
def machine(monkeypatch):
    """Sets the CUDA module, and for each GPU that JAX sees, what probing it gives."""

    def set_up(faults, is_built=True):
        gpus = [SimpleNamespace(local_hardware_id=i, device_kind="T4") for i in range(len(faults))]
        extension = SimpleNamespace(probe_device=faults.__getitem__, build_info=dict)
        built = native.Module("loaded", frozenset({"spmm"}), extension)
        module = built if is_built else native.Module("not built")
        monkeypatch.setitem(native.modules, "cuda", module)
        monkeypatch.setattr(native, "_local_gpus", lambda name: gpus if name == "cuda" else [])
        native._suits_devices.cache_clear()
        jax.clear_caches()

    yield set_up
    native._suits_devices.cache_clear()
    jax.clear_caches()


def lower_products_for_cuda():
    """Whether two different programs call a handler, and the warnings that they give."""
    # Making the array on a GPU would use up the one warning.
    with jax.default_device("cpu"):
        a = ndsparse.BCSR.fromdense(np.eye(3, dtype=np.float32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traces = [jax.jit(ndsparse.matmul).trace(a, np.ones((3, width))) for width in (2, 4)]
        texts = [trace.lower(lowering_platforms=("cuda",)).as_text() for trace in traces]
    return ["@ndsparse_spmm" in text for text in texts], [str(w.message) for w in caught]


@pytest.mark.parametrize("faults", [[], ["", ""]], ids=["no GPU", "two GPUs"])
def test_a_module_that_suits_every_gpu_is_used_quietly(machine, faults, capsys):
    machine(faults)
    assert lower_products_for_cuda() == ([True, True], [])
    ndsparse.show_config()
    assert "cuda: loaded" in capsys.readouterr().out


def test_a_module_that_cannot_run_gives_one_warning_and_the_portable_rules(machine, capsys):
    machine(["", NO_IMAGE])
    are_native, (message,) = lower_products_for_cuda()
    assert are_native == [False, False]
    assert NO_IMAGE in message
    ndsparse.show_config()
    assert f"cuda: built, but cannot run on the T4 ({NO_IMAGE})" in capsys.readouterr().out


def test_only_users_with_a_gpu_hear_of_a_missing_module(machine):
    machine([], is_built=False)
    assert lower_products_for_cuda() == ([False, False], [])
    machine([""], is_built=False)
    (message,) = lower_products_for_cuda()[1]
    assert "NDSPARSE_CUDA=ON" in message


def test_a_module_built_for_a_newer_jaxlib_is_left_out(monkeypatch):
    if native.modules["cpu"].extension is None:
        pytest.skip("the CPU module is not loaded")
    monkeypatch.setattr(jaxlib.version, "__version_info__", (0, 10, 1))
    module = native._load("cpu")
    assert "built for a newer jaxlib" in module.status
    assert not module.handlers


def put_on_path(monkeypatch, folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("nvidia_smi", "added"),
    [
        ("echo 7.5; echo 7.5; echo 12.0", ";75-real;120-real"),
        ("echo 8.6; echo 9.0", ""),
        ("echo 6.1; echo 13.0", ""),
        ("echo Failed with error 75; exit 9", ""),
    ],
)
def test_the_default_architectures_cover_the_gpus_present(nvidia_smi, added, tmp_path, monkeypatch):
    nvcc = "echo sm_75 sm_80 sm_86 sm_90 sm_120"
    put_on_path(monkeypatch, tmp_path, nvcc=nvcc, **{"nvidia-smi": nvidia_smi})
    (tmp_path / "ask.cmake").write_text(
        f'cmake_policy(VERSION 3.25)\ninclude("{ROOT}/cmake/nvcc.cmake")\n'
        'ndsparse_default_architectures(found)\nmessage(STATUS "${found}")\n'
    )
    command = ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", "-P", tmp_path / "ask.cmake"]
    assert subprocess.check_output(command, text=True) == f"-- 80-real;90{added}\n"


@pytest.mark.parametrize(
    ("choice", "release", "wheels"),
    [
        (None, "13.0", []),
        ("ON", "13.0", ["nvidia-cusparse>=12.6.2"]),
        ("AUTO", "12.8", ["nvidia-cusparse-cu12"]),
        ("AUTO", "11.5", []),
    ],
)
def test_the_build_asks_for_the_cusparse_of_its_nvcc(
    choice, release, wheels, tmp_path, monkeypatch
):
    pytest.importorskip("scikit_build_core")
    spec = importlib.util.spec_from_file_location("backend", ROOT / "tools/build_backend.py")
    backend = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(backend)
    put_on_path(monkeypatch, tmp_path, nvcc=f"echo Cuda compilation tools, release {release}, V")
    for name in ("CUDACXX", "NDSPARSE_CUDA"):
        monkeypatch.delenv(name, raising=False)
    if choice:
        monkeypatch.setenv("NDSPARSE_CUDA", choice)
    assert backend._cusparse_wheel() == wheels
