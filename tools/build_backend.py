"""scikit-build-core, plus NVIDIA's cuSPARSE wheel when the CUDA module is going to be built."""

import os
import shlex
import shutil
import subprocess

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_CUSPARSE_WHEELS = {
    "release 12.": "nvidia-cusparse-cu12",
    "release 13.": "nvidia-cusparse>=12.6.2",
}


def _cusparse_wheel():
    # Some toolkits ship nvcc without cuSPARSE. CMake prefers the toolkit's own copy.
    wanted = os.environ.get("NDSPARSE_CUDA", "OFF").upper() not in ("OFF", "NO", "FALSE", "0", "")
    nvcc = shutil.which((shlex.split(os.environ.get("CUDACXX", "")) or ["nvcc"])[0])
    if not (wanted and nvcc):
        return []
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return [wheel for release, wheel in _CUSPARSE_WHEELS.items() if release in banner]


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + _cusparse_wheel()


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + _cusparse_wheel()
