"""For test_memory.py: a call with too little room for XLA's buffers, and for the kernel's own."""

import contextlib
import resource
import time
from pathlib import Path

import jax
import numpy as np

import ndsparse as nd
from ndsparse._kernels.structure.segment import scatter_reduce

BATCH, NSE, CELLS = 4, 5_000_000, 2**30
# For one batch element. It is over the 64 MiB that malloc may hold in reserve for a thread.
WORKSPACE = 16 * NSE
ON_CPU = jax.default_backend() == "cpu"


@contextlib.contextmanager
def room_on_host(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + size, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@contextlib.contextmanager
def room_on_device(size):
    pool = jax.devices()[0].memory_stats()
    ballast = jax.device_put(np.zeros(pool["bytes_limit"] - pool["bytes_in_use"] - size, np.uint8))
    ballast.block_until_ready()
    yield
    ballast.delete()


descending = np.arange(NSE, dtype=np.int32)[::-1] * (CELLS // NSE)


def sort(data, indices):
    """Not the array, whose seal would stay in the middle of the free memory."""
    a = nd.BCOO((data, indices), shape=(BATCH, CELLS), check=False)
    return a.indices, a.data


def tally(data, indices):
    """A GPU sorts in XLA's buffers. This kernel allocates sums in double precision itself."""
    ids = indices[..., 0] // (CELLS // NSE)
    return (scatter_reduce(data[..., None], ids, NSE),)


operands = jax.device_put(
    (np.ones((BATCH, NSE), np.float32), np.tile(descending[:, None], (BATCH, 1, 1)))
)
function, expected = (sort, descending[::-1]) if ON_CPU else (tally, 1)
program = jax.jit(function).lower(*operands).compile()
needs = program.memory_analysis()
for_xla = needs.output_size_in_bytes + needs.temp_size_in_bytes


def check_with_enough_room():
    assert (np.asarray(program(*operands)[0][-1, :, 0]) == expected).all()


def error_with(room):
    # XLA frees a call's buffers just after its result is ready. If they still counted as in use,
    # they would add to the room.
    time.sleep(1)
    with (room_on_host if ON_CPU else room_on_device)(room):
        try:
            jax.block_until_ready(program(*operands))
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            return str(error)
    return "no error"


rooms = [(for_xla // 4, "XLA"), (for_xla + WORKSPACE // 2, "kernel")]
if ON_CPU:
    # The calling thread gets its workspace, and the threads that come to help do not.
    rooms.append((for_xla + WORKSPACE * 3 // 2, "kernel"))
check_with_enough_room()
for room, culprit in rooms:
    message = error_with(room)
    assert "out of memory" in message.lower(), (room, message)
    assert ("ndsparse: out of memory" in message) == (culprit == "kernel"), (room, message)
    check_with_enough_room()
print("recovered every time")
