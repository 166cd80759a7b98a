"""The inner loops that this processor would not choose, against the plain ones in `simd`.

test_products.py runs the baseline's products through the installed module.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"
# A compiler, then any emulator.
NEON, BASELINE = ["aarch64-linux-gnu-g++", "qemu-aarch64"], ["g++"]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("tools", "check", "loops", "verdict"),
    [
        pytest.param(NEON, "products.cc", "kernels.cc", "neon agrees", id="neon products"),
        pytest.param(NEON, "layers.cc", "layers.cc", "the layers agree", id="neon layers"),
        pytest.param(BASELINE, "layers.cc", "layers.cc", "the layers agree", id="baseline layers"),
        pytest.param(NEON, "contractions.cc", "contractions.cc", "agree", id="neon contractions"),
    ],
)
def test_inner_loops_agree_with_plain_ones(tools, check, loops, verdict, tmp_path):
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")
    compiler = tools[0], "-std=c++17", f"-I{SOURCES}"
    compiled, program = tmp_path / "loops.o", tmp_path / "check"
    as_shipped = "-O3", "-ffp-contract=fast", "-DNDSPARSE_ISA=baseline"
    run(*compiler, *as_shipped, "-c", SOURCES / "cpu/simd" / loops, "-o", compiled)
    run(*compiler, "-O1", "-static", HERE / "simd" / check, compiled, "-o", program)
    assert verdict in run(*tools[1:], program)
