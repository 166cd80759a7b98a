"""The resident memory that a call adds, on Linux with glibc."""

import ctypes
import re
from pathlib import Path


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(call):
    """The call's result, and its peak, which includes what native kernels and NumPy allocate."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    result = call()
    return result, _status_bytes("VmHWM") - before
