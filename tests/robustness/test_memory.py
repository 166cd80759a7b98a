"""Calls leak nothing, and running out of memory is an exception."""

import ctypes
import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import kernel_families as families
import numpy as np
import pytest
from child_process import run_in_child
from kernel_families import Layout

import ndsparse as nd

ON_CPU = jax.default_backend() == "cpu"
LIBC = ctypes.CDLL(None)
CALLS = 10_000
# Caches and pools move these a little. One block lost in each call of one function is more.
SLACK = {"malloc bytes": 24_000, "Python blocks": 400, "arrays": 0, "device bytes": 0}
if not ON_CPU:
    # There JAX frees what it notes of each call in bulk, so its heap rises and falls by megabytes.
    SLACK["malloc bytes"] = 4_000_000
SMALL, THREADED = Layout("bcsr", "int32", 2, 13, 9, 50), Layout("bcsr", "int32", 1, 300, 300, 9000)

needs_glibc = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")
    )


def in_quiet_process(test):
    """Reruns a test alone, where nothing else moves the heap.

    What earlier tests free late would hide a leak. Blocks in glibc's per-thread caches count as in
    use, so those would look like one while they fill.
    """
    no_caches = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    if no_caches.items() <= os.environ.items():
        return test

    def rerun():
        assert "1 passed" in run_in_child(__file__, test.__name__, **no_caches)

    return rerun


@pytest.fixture(autouse=True)
def quick_collections():
    """Collections skip all that the imports have left."""
    gc.freeze()
    yield
    gc.unfreeze()


def memory_in_use():
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    heap, device = LIBC.mallinfo2(), jax.devices()[0].memory_stats()
    return {
        "malloc bytes": heap.in_use + heap.mapped,
        "Python blocks": sys.getallocatedblocks(),
        "arrays": len(jax.live_arrays()),
        "device bytes": device["bytes_in_use"] if device else 0,
    }


def leaks(functions):
    """What grows in both halves of the calls. A cache that fills does so in only one."""
    turns, readings = itertools.cycle(functions), []
    for calls in (100, CALLS // 2, CALLS // 2):
        for function in itertools.islice(turns, calls):
            jax.block_until_ready(function())
        readings.append(memory_in_use())
    growth = lambda name: min(b[name] - a[name] for a, b in itertools.pairwise(readings))
    return {name: growth(name) for name, slack in SLACK.items() if growth(name) > slack}


def compiled(family, backend_name="auto"):
    function, operands = family(np.random.default_rng(0), SMALL)
    operands = jax.device_put(operands)
    with nd.backend(backend_name):
        program = jax.jit(jax.vmap(function)).lower(*operands).compile()
    return lambda: program(*operands)


@needs_glibc
@in_quiet_process
def test_a_small_leak_would_be_seen():
    kept, size = [], 40 if ON_CPU else 10_000
    assert set(leaks([lambda: LIBC.malloc(size), *[tuple] * 6])) == {"malloc bytes"}
    assert "Python blocks" in leaks([lambda: kept.append(object()), *[tuple] * 6])


@needs_glibc
@in_quiet_process
def test_compiled_calls_leak_nothing():
    programs = [
        compiled(families.dense_products),
        compiled(families.rearrangements),
        compiled(families.sparse_products),
        compiled(families.graph_layers),
        compiled(families.convolutions),
    ]
    if not ON_CPU:
        programs.append(compiled(families.dense_products, "vendor"))
    assert not leaks(programs)


@needs_glibc
@in_quiet_process
def test_eager_threaded_and_failing_calls_leak_nothing():
    rng = np.random.default_rng(0)
    a, b, large = SMALL.array(rng), SMALL.array(rng).to_bcoo(), THREADED.array(rng)
    right, x = families.right_factor(rng, SMALL, 7), jax.device_put(THREADED.dense(rng, 300, 64))
    too_tight = jax.jit(lambda a, b: nd.matmul(a, b, nse=1))

    def overflow():
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="pass a larger nse"):
            too_tight(a, right).block_until_ready()

    eager = [lambda: a + b, lambda: a @ right, lambda: a[:, np.array([3, 1])], lambda: b.sum(1)]
    assert not leaks([*eager, lambda: large @ x, lambda: large.mT @ x, overflow])


def test_a_failed_allocation_is_an_exception():
    # On a GPU the worker fills a pool of its own, which leaves the rest of the card alone.
    pool = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"}
    run = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/starved_worker.py"],
        env=os.environ | pool | {"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc", "PJRT_NPROC": "4"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0 and "recovered every time" in run.stdout, run.stdout + run.stderr
